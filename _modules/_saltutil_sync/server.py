"""The file server as one sync sees it: one client, one listing per environment, checked answers.

The ``roots`` backend caches each hash by the file's mtime. After ``cp -p``, ``rsync -t`` or a
reproducible build it therefore goes on giving the old hash, and only reading the file tells.

So a waiting sync reads each file once. Then it *stamps* the copy in the minion's file cache: it
sets that copy's mtime to a number that is made of the served file's ctime and inode. For as long
as the two agree, the copy is current.

The master also caches its file lists. A waiting sync gets past that cache with the help of
``_fileserver/saltutil_lists.py``, where the master has loaded that.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import pathlib
import stat
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import salt.channel.client
import salt.fileclient
import salt.utils
import salt.utils.url
from salt.exceptions import SaltException
from salt.utils.asynchronous import SyncWrapper
from salt.utils.stringutils import to_bytes, to_str

from .. import _saltutil_expect as expect
from .._saltutil_child import Deadline
from .._saltutil_compat import gen
from .._saltutil_data import Opts
from .._saltutil_imports import SUFFIXES, form_of
from .files import file_hash, once_free
from .own import LISTS_MODULE, SALTUTIL, helpers_digest, is_helper, stated_digest

log = logging.getLogger(__name__)

# gitfs fails a request when another worker makes one of its two cache folders at the same moment.
_ATTEMPTS = 3
# A digest has this many parts, each for its share of the names. One changed module therefore
# costs hash requests for only a few others. Releases compare digests, so their form never changes.
_PARTS = 16
_PART_LENGTH = 8
# The server gives times in whole seconds. A file this young may change again with the same ones.
_YOUNG = 2
# How many files are read before they are stamped, so that a sync which times out has got further.
_READS_AT_A_TIME = 100
# A master has no bulk request for hashes, and a channel carries one request at a time.
_MAX_CHANNELS = 4
_REQUESTS_PER_CHANNEL = 8
# What the master's saltutil_lists module adds to a list that it has made fresh.
_FRESH = "_/"
_CAN_BE_FRESH = {"roots", "gitfs", "minionfs"}
_WORKERS_TO_TRY = 10
_STATUS_TIMEOUT = 5
_NOT_FRESH = (
    "cached: the master has not loaded saltutil-wait's file server module, or has a backend other "
    "than roots, gitfs and minionfs. Run 'python -m saltutil_wait install' on the master. One "
    "without roots, or older than 3006.8, then needs a restart"
)
SERVER_ERROR = "the file server reported an error; see its log"


class SyncError(SaltException):  # type: ignore[misc]
    """The sync cannot go on."""


class Version(NamedTuple):
    """A file as one environment serves it."""

    path: str
    saltenv: str
    hash_type: str
    digest: str
    size: int | None = None  # Only where the hash may be out of date.
    stamp: int | None = None  # It changes whenever the file does. None if there is no such thing.


class Copy(NamedTuple):
    """A file in the minion's file cache, as it was when it was checked."""

    path: str
    hash_type: str
    digest: str


def sees_file_server(opts: Opts) -> bool:
    """Tell whether a missing file means that it was retired, and not that we are looking amiss."""
    if opts["file_client"] != "local":
        return True
    roots = [root for folders in opts["file_roots"].values() for root in folders]
    only_roots = list(opts["fileserver_backend"]) == ["roots"]
    return not only_roots or any("__env__" in root or os.path.isdir(root) for root in roots)


def can_store(path: str) -> bool:
    """Tell whether this process's locale can encode a file's name."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        return False
    return True


class FileServer:
    """If it *trusts_hashes*, as stock's sync does, it misses a change that kept a file's time."""

    def __init__(self, opts: Opts, trusts_hashes: bool = False) -> None:
        self._opts = opts
        self._trusts_hashes = trusts_hashes
        self._client: salt.fileclient.Client | None = None
        self._listings: dict[str, list[str]] = {}
        self._environments: list[str] | None = None
        self._wants_fresh_lists = False
        self._backends: list[str] = []
        self._fresh: set[str] = set()
        self._known: dict[str, bool] = {}
        # By saltenv and path, the versions that need no further request.
        self._versions: dict[str, dict[str, Version]] = {}
        # By saltenv, the digests that a rollout has sent. Cached files that fit one are current.
        self.known_digests: Mapping[str, str] = {}
        # Whether the digest in saltutil.py may stand in for the hashes of our helpers.
        self.trusts_helpers_digest = False

    @property
    def client(self) -> salt.fileclient.Client:
        if self._client is None:
            self._client = salt.fileclient.get_file_client(self._opts)
        return self._client

    def close(self) -> None:
        if self._client is not None:
            self._client.destroy()
            self._client = None

    def want_fresh_lists(self) -> None:
        """Get past the file list cache from now on, as far as the file server allows."""
        self._wants_fresh_lists = True
        if self._opts["file_client"] == "local":
            self.client.channel.send({"cmd": "clear_file_list_cache", "saltenv": None})

    def listing(self, saltenv: str) -> list[str]:
        """List the files of an environment whose path starts with an underscore."""
        if saltenv not in self._listings:
            listing = self._list(saltenv)
            if any(".." in path.replace("\\", "/").split("/") for path in listing):
                raise SyncError(f"saltenv '{saltenv}' lists a path that leaves its root")
            if _FRESH in listing:
                self._fresh.add(saltenv)
            self._listings[saltenv] = [path for path in listing if path != _FRESH]
        return self._listings[saltenv]

    def _list(self, saltenv: str) -> list[str]:
        if not self._wants_fresh_lists:
            return _expect_list(self.client.file_list(saltenv, prefix="_"))
        if self._opts["file_client"] == "local":  # Its cache has been cleared.
            return [_FRESH, *_expect_list(self.client.file_list(saltenv, prefix="_"))]
        self._backends = self._backends or _backends(self.client)
        in_turn = [*_lists_module(self._backends), *self._backends]
        load = {"cmd": "_file_list", "saltenv": saltenv, "prefix": "_", "fsbackend": in_turn}
        # A worker that was running before the install gets the module with its next pillar compile.
        # Workers take requests in turn, and they share the lists, so any one that has it will do.
        for _ in range(_WORKERS_TO_TRY):
            listing = _expect_list(self.client.channel.send(dict(load)))
            if _FRESH in listing or not _CAN_BE_FRESH.issuperset(self._backends):
                break
            if LISTS_MODULE not in (listing if saltenv == "base" else self.listing("base")):
                break
        return listing

    def is_fresh(self, saltenv: str) -> bool:
        """Tell whether the listing has every file that was served when it was asked for."""
        self.listing(saltenv)
        return saltenv in self._fresh

    def serves_by_name(self, saltenv: str, paths: Sequence[str]) -> list[str]:
        """Return those of *paths* that are served, although the cached listing lacks them."""
        if self.is_fresh(saltenv):  # What it lacks is hidden, as by file_ignore_glob.
            return []
        unlisted = [path for path in paths if path not in self.listing(saltenv)]
        return [version.path for version in self._ask(saltenv, unlisted) if version]

    def listed_so_far(self, saltenv: str) -> list[str]:
        return self._listings.get(saltenv, [])

    def environments(self) -> list[str]:
        if self._environments is None:
            self._environments = sorted(_expect_list(self.client.envs()))
        return self._environments

    def has_environment(self, saltenv: str) -> bool:
        if self.listing(saltenv) or saltenv in self.environments():
            return True
        # The master does not name the environments of __env__, nor the commits that gitfs serves.
        if saltenv not in self._known:
            self._known[saltenv] = bool(_expect_list(self.client.file_list(saltenv)))
        return self._known[saltenv]

    def serves_anywhere(self, path: str) -> bool:
        # With __env__ in file_roots the master cannot name its environments, but the cache can.
        cache = os.path.join(self._opts["cachedir"], "files")
        cached = os.listdir(cache) if os.path.isdir(cache) else []
        likely = [env for env in cached if os.path.exists(os.path.join(cache, env, path))]
        if any(path in self.listing(env) for env in [*self._listings, "base", *likely]):
            return True
        return any(path in self.listing(env) for env in self.environments())

    def versions(self, saltenv: str, paths: list[str]) -> dict[str, Version | None]:
        """Return the version of each listed path, or None where the server fails.

        A listing can be 20 s old, and can hold files that the server is told to ignore. A path
        that the server confirms that it does not serve is left out, here and from the listing.
        """
        if saltenv not in self._versions:
            self._versions[saltenv] = self._versions_by_known_digests(saltenv)
        known = self._versions[saltenv]
        if self.trusts_helpers_digest and SALTUTIL in paths:
            known.update(self._own_versions(saltenv))
        found = {path: known.get(path) for path in paths}
        for _ in range(_ATTEMPTS):
            paths = [path for path, version in found.items() if version is None]
            if not paths:
                break
            for path, version in zip(paths, self._ask(saltenv, paths), strict=True):
                if version is not None:
                    known[path] = version
                    found[path] = version
                elif confirms_absence(self.client, path, saltenv):
                    del found[path]
                    with contextlib.suppress(ValueError):  # It was found by its name.
                        self._listings[saltenv].remove(path)
        return found

    def fetch(self, version: Version) -> Copy | None:
        """Return the file's copy in the minion's file cache, or None if it does not arrive intact.

        The hash is compared with this environment's own copy, never with the synced file: the
        environments of ``__env__`` share one hash cache, so a hash may be another one's.
        """
        path = self._cached(version.saltenv, version.path)
        if file_hash(path, version.hash_type) == version.digest:
            return Copy(path, version.hash_type, version.digest)
        url = salt.utils.url.create(version.path)
        for _ in range(_ATTEMPTS):
            path = once_free(self.client.cache_file, url, version.saltenv)
            digest = file_hash(path, version.hash_type) if path else None
            # If it differs, either it was cut short, which Salt's client does not report, or the
            # hash is wrong. A second read that is seen to reach the end tells which.
            if digest and (digest == version.digest or digest == self._served_digest(version)):
                self._versions[version.saltenv][version.path] = version._replace(digest=digest)
                self._stamp_copy(version)
                return Copy(path, version.hash_type, digest)
        return None

    def digest(self, saltenv: str) -> str:
        """Name the version of an environment's modules, as this sync has been served them.

        It covers those that a whitelist leaves out, so that every minion gives the same one.
        """
        hashes = {}
        hash_type = ""
        for path, version in self.versions(saltenv, self._modules(saltenv)).items():
            digest = self._checked_digest(version) if version else None
            if version is None or digest is None:
                raise SyncError(download_error(path, saltenv))
            hashes[path] = digest
            hash_type = version.hash_type
        return f"{hash_type}:{''.join(_parts(hashes))}"

    def _checked_digest(self, version: Version) -> str | None:
        if not can_store(version.path):
            return self._served_digest(version)
        copy = self.fetch(version)
        return copy.digest if copy else None

    def _ask(self, saltenv: str, paths: list[str]) -> list[Version | None]:
        """Ask for the version of each path. None stands for a failure, or for no such file."""
        command = "_file_hash" if self._trusts_hashes else "_file_hash_and_stat"
        loads = [{"cmd": command, "path": path, "saltenv": saltenv} for path in paths]
        # A local file is as cheap to read as a note, and on Windows it has no ctime.
        settled = time.time() - _YOUNG if self._opts["file_client"] != "local" else 0
        versions = []
        for path, answer in zip(paths, _send_all(self.client, loads), strict=True):
            versions.append(_version(path, saltenv, answer, settled))
        corrected = self._corrected([each for each in versions if each and each.size is not None])
        return [corrected.get(path, each) for path, each in zip(paths, versions, strict=True)]

    def _corrected(self, versions: list[Version]) -> dict[str, Version | None]:
        """Give each version whose hash would keep a cached copy in use the file's real digest."""
        corrected: dict[str, Version | None] = {}
        unread = []
        for version in versions:
            held = self._cached_digest(version.saltenv, version.path, version.hash_type)
            if held and self._copy_has_stamp(version):
                corrected[version.path] = version._replace(digest=held)
            elif held == version.digest:  # Any other copy is downloaded again anyway.
                unread.append(version)
        for first in range(0, len(unread), _READS_AT_A_TIME):
            some = unread[first : first + _READS_AT_A_TIME]
            for version, digest in zip(some, self._served_digests(some), strict=True):
                corrected[version.path] = version._replace(digest=digest) if digest else None
                if digest == version.digest:
                    self._stamp_copy(version)
                elif digest:
                    # Salt's client downloads nothing while its copy fits the old hash.
                    with contextlib.suppress(FileNotFoundError):  # Another sync has seen it too.
                        once_free(os.remove, self._cached(version.saltenv, version.path))
        return corrected

    def _stamp_copy(self, version: Version) -> None:
        if version.stamp is not None:
            with contextlib.suppress(FileNotFoundError):  # Another job is downloading it again.
                os.utime(self._cached(version.saltenv, version.path), ns=(version.stamp,) * 2)

    def _copy_has_stamp(self, version: Version) -> bool:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self._cached(version.saltenv, version.path))
            return (status.st_mtime_ns, status.st_size) == (version.stamp, version.size)
        return False

    def _versions_by_known_digests(self, saltenv: str) -> dict[str, Version]:
        """Take the versions from the file cache, where they fit a part of the rollout's digest."""
        hash_type, _, served = str(self.known_digests.get(saltenv)).partition(":")
        if hash_type not in hashlib.algorithms_guaranteed:
            return {}
        hashes = {}
        for path in self._modules(saltenv):
            hashes[path] = self._cached_digest(saltenv, path, hash_type) or ""
        held = _parts(hashes)
        versions = {}
        for path, digest in hashes.items():
            part = _part_of(path)
            if served.startswith(held[part], part * _PART_LENGTH):
                versions[path] = Version(path, saltenv, hash_type, digest)
        return versions

    def _own_versions(self, saltenv: str) -> dict[str, Version]:
        """Ask for the version of ``saltutil.py``, and take its helpers' from the file cache.

        The master has no bulk request for hashes, so each of our files would cost it one request
        in every highstate. If any cached helper is not as the digest says, all are asked for.
        """
        (main,) = self._ask(saltenv, [SALTUTIL])
        if main is None:
            return {}
        versions = {SALTUTIL: main}
        paths = [SALTUTIL, *filter(is_helper, self.listing(saltenv))]
        try:
            cached = {
                path: pathlib.Path(self._cached(saltenv, path)).read_bytes() for path in paths
            }
        except OSError as exc:
            log.debug("Asking for each file of saltutil-wait: %s", exc)
            return versions
        digests = {path: hashlib.new(main.hash_type, cached[path]).hexdigest() for path in paths}
        helpers = {
            path.removeprefix("_modules/"): cached[path] for path in filter(is_helper, paths)
        }
        is_current = digests[SALTUTIL] == main.digest
        if is_current and stated_digest(cached[SALTUTIL]) == helpers_digest(helpers):
            for path in paths:
                versions[path] = Version(path, saltenv, main.hash_type, digests[path])
        return versions

    def _modules(self, saltenv: str) -> list[str]:
        """List the files of the module types that minions sync."""
        paths = [path for path in self.listing(saltenv) if path.endswith(SUFFIXES)]
        return [path for path in paths if form_of(path[1:]) in expect.FORMS.split("|")]

    def _cached(self, saltenv: str, path: str) -> str:
        return os.path.join(self._opts["cachedir"], "files", saltenv, path)

    def _cached_digest(self, saltenv: str, path: str, hash_type: str) -> str | None:
        return file_hash(self._cached(saltenv, path), hash_type) if can_store(path) else None

    def _served_digests(self, versions: list[Version]) -> list[str | None]:
        """Read files from the server. Most fit into one answer, so ask for those all at once."""
        loads = [{**_read_request(version), "loc": 0} for version in versions]
        digests: list[str | None] = []
        for version, chunk in zip(versions, _send_all(self.client, loads), strict=True):
            data = _data(chunk)
            if data is not None and len(data) == version.size:
                digests.append(hashlib.new(version.hash_type, data).hexdigest())
            else:
                digests.append(self._served_digest(version))
        return digests

    def _served_digest(self, version: Version) -> str | None:
        digest = hashlib.new(version.hash_type)
        size = 0
        while True:
            data = _data(self.client.channel.send({**_read_request(version), "loc": size}))
            if data is None:
                return None
            if not data:
                return digest.hexdigest()
            digest.update(data)
            size += len(data)


def lists_status(opts: Opts) -> dict[str, object]:
    """Return what ``hook_status`` shows of the file lists that a waiting sync gets."""

    def ask() -> str:
        with contextlib.closing(FileServer(opts)) as server:
            server.want_fresh_lists()
            return "fresh" if server.is_fresh("base") else _NOT_FRESH

    if opts["file_client"] == "local":
        return {"file_lists": "fresh"}
    try:
        return {"file_lists": Deadline(_STATUS_TIMEOUT).run(ask, "the master")}
    except (SaltException, OSError) as exc:
        return {"file_lists": f"unknown: {exc}"}


def _backends(client: salt.fileclient.Client) -> list[str]:
    answer = client.channel.send({"cmd": "_file_envs", "sources": True})
    if not isinstance(answer, Mapping):
        raise SyncError(SERVER_ERROR)
    return list(answer)


def _lists_module(backends: list[str]) -> list[str]:
    """Give the name by which a master with these *backends* would know saltutil_lists, if any.

    Without the module, it passes over that name in silence. For any other, it may log an error.
    """
    return [f"{name}.fresh" for name in backends if name in ("roots", "gitfs")][:1]


def _version(path: str, saltenv: str, answer: object, settled: float) -> Version | None:
    """Read the server's answer. A file that has last changed before *settled* gets a stamp."""
    status = None
    if isinstance(answer, (list, tuple)):
        answer, status = answer
    if not isinstance(answer, Mapping) or not answer.get("hsum"):
        return None
    # A local gitfs gives the hash as bytes.
    version = Version(path, saltenv, answer["hash_type"], to_str(answer["hsum"]))
    # gitfs gives only a mode. Its hashes go by the commit, and are never out of date.
    if not isinstance(status, Sequence) or len(status) <= stat.ST_CTIME:
        return version
    # The ctime as seconds, and the inode as microseconds, which every usual file system keeps.
    stamp = status[stat.ST_CTIME] * 10**9 + status[stat.ST_INO] % 10**6 * 1000
    is_settled = status[stat.ST_CTIME] < settled
    return version._replace(size=status[stat.ST_SIZE], stamp=stamp if is_settled else None)


def _read_request(version: Version) -> dict[str, Any]:
    return {"cmd": "_serve_file", "path": version.path, "saltenv": version.saltenv}


def _data(chunk: object) -> bytes | None:
    """Return a piece of a file, which is empty at its end. None if the server has failed."""
    if not isinstance(chunk, Mapping) or not chunk.get("dest"):
        return None
    return bytes(to_bytes(chunk["data"] or b"", "utf-8"))


def _part_of(path: str) -> int:
    return hashlib.sha256(ascii(path).encode()).digest()[0] % _PARTS


def _parts(hashes: Mapping[str, str]) -> list[str]:
    """Digest the names and hashes of the files in each part."""
    parts = [hashlib.sha256() for _ in range(_PARTS)]
    for path in sorted(hashes):
        parts[_part_of(path)].update(ascii((path, hashes[path])).encode())
    return [part.hexdigest()[:_PART_LENGTH] for part in parts]


def _expect_list(answer: object) -> list[str]:
    # After an exception, the master answers with an empty string.
    if not isinstance(answer, list):
        raise SyncError(SERVER_ERROR)
    return answer


def download_error(path: str, saltenv: str) -> str:
    return f"{path} in saltenv '{saltenv}' failed to download intact"


def confirms_absence(client: salt.fileclient.Client, path: str, saltenv: str) -> bool:
    """Tell whether the file server says that it does not serve a file, as opposed to failing."""
    if isinstance(client, salt.fileclient.FSClient):
        found = client.channel.fs.find_file(path, saltenv)
    else:
        found = client.channel.send({"cmd": "_file_find", "path": path, "saltenv": saltenv})
    # After an exception, the master answers with an empty string.
    return isinstance(found, Mapping) and not found.get("path")


def _send_all(client: salt.fileclient.Client, loads: list[dict[str, str]]) -> list[object]:
    """Send requests to the file server, several at a time. Return the answers in order."""
    wrapper = client.channel
    width = min(len(loads) // _REQUESTS_PER_CHANNEL, _MAX_CHANNELS)
    if width < 2 or not isinstance(wrapper, SyncWrapper):
        return [wrapper.send(load) for load in loads]
    answers: dict[int, object] = {}
    errors: list[Exception] = []
    pending = enumerate(loads)

    async def drain(channel: salt.channel.client.AsyncReqChannel) -> None:
        try:
            for index, load in pending:
                if errors:
                    return
                answers[index] = await channel.send(load)
        except Exception as exc:
            errors.append(exc)

    async def drain_all() -> None:
        # A channel takes the loop that is running, which here is the client's own. Salt keeps one
        # session for each loop, so these need not sign in or parse the minion's key again.
        extra = [salt.channel.client.AsyncReqChannel.factory(client.opts) for _ in range(width - 1)]
        await gen.multi([drain(channel) for channel in (wrapper.obj, *extra)])
        for channel in extra:
            if hasattr(channel, "close_async"):
                await channel.close_async()
            else:
                channel.close()

    wrapper.obj.saltutil_wait = drain_all
    wrapper._wrap("saltutil_wait")()
    if errors:
        raise errors[0]
    return [answers[index] for index in range(len(loads))]
