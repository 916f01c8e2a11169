"""The file server as one sync sees it: one client, one listing per environment, checked answers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import salt.channel.client
import salt.fileclient
import salt.utils.asynchronous
import salt.utils.url
from salt.exceptions import SaltException
from salt.utils.stringutils import to_bytes, to_str

from . import _saltutil_files as files
from ._saltutil_salt import gen

# A master has no bulk request for hashes, and a channel carries one request at a time.
_MAX_CHANNELS, _REQUESTS_PER_CHANNEL = 4, 8
# gitfs fails a request when another worker makes one of its two cache folders at the same moment.
_HASH_ATTEMPTS = 3
SERVER_ERROR = "the file server reported an error; see its log"


class SyncError(SaltException):  # type: ignore[misc]
    """The sync cannot go on."""


def download_error(path: str, saltenv: str) -> str:
    return f"{path} in saltenv '{saltenv}' failed to download intact"


class Version(NamedTuple):
    """A file as one environment serves it."""

    path: str
    saltenv: str
    hash_type: str
    digest: str

    def matches(self, content: bytes | None) -> bool:
        return content is not None and files.digest(content, self.hash_type) == self.digest


class Source:
    def __init__(self, opts: Any) -> None:
        self._opts = opts
        self._client: Any = None
        self._listings: dict[str, list[str]] = {}
        self._environments: list[str] | None = None

    def __str__(self) -> str:
        if self._opts["file_client"] == "local":
            return "the local file server"
        return f"master {self._opts['master']}"

    @property
    def client(self) -> Any:
        if self._client is None:
            self._client = salt.fileclient.get_file_client(self._opts)
        return self._client

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.destroy()

    def listing(self, saltenv: str) -> list[str]:
        """List the files of an environment whose path starts with an underscore."""
        if saltenv not in self._listings:
            listing = _expect_list(self.client.file_list(saltenv, prefix="_"))
            if any(".." in path.replace("\\", "/").split("/") for path in listing):
                raise SyncError(f"saltenv '{saltenv}' lists a path that leaves its root")
            self._listings[saltenv] = listing
        return self._listings[saltenv]

    def environments(self) -> list[str]:
        if self._environments is None:
            self._environments = sorted(_expect_list(self.client.envs()))
        return self._environments

    def has_environment(self, saltenv: str) -> bool:
        if self.listing(saltenv):
            return True
        # The master does not name the environments of __env__, nor the commits that gitfs serves.
        return saltenv in self.environments() or bool(_expect_list(self.client.file_list(saltenv)))

    def serves_anywhere(self, path: str) -> bool:
        # With __env__ in file_roots the master cannot name its environments, but the cache can.
        cache = os.path.join(self._opts["cachedir"], "files")
        cached = os.listdir(cache) if os.path.isdir(cache) else []
        likely = [env for env in cached if os.path.exists(os.path.join(cache, env, path))]
        return any(path in self.listing(env) for env in [*self._listings, "base", *likely]) or any(
            path in self.listing(env) for env in self.environments()
        )

    def versions(self, saltenv: str, paths: list[str]) -> dict[str, Version]:
        """Return the version of each path that the server can read."""
        found: dict[str, Version] = {}
        for _ in range(_HASH_ATTEMPTS):
            loads = [{"cmd": "_file_hash", "path": path, "saltenv": saltenv} for path in paths]
            for path, answer in zip(paths, self._send_all(loads), strict=True):
                if isinstance(answer, Mapping) and answer.get("hsum"):
                    # A local gitfs gives the hash as bytes.
                    digest = to_str(answer["hsum"])
                    found[path] = Version(path, saltenv, answer["hash_type"], digest)
            paths = [path for path in paths if path not in found]
        return found

    def download(self, version: Version) -> bytes | None:
        """Return the file's content, or None if it does not arrive intact."""
        cached = self.client.cache_file(salt.utils.url.create(version.path), version.saltenv)
        content = files.read(cached) if cached else None
        if version.matches(content):
            return content
        # Either it was cut short, which Salt's client does not report, or the hash is wrong: the
        # file has just changed, or the master has cached a bad hash and will go on serving it.
        again = self._read_to_end(version)
        return again if version.matches(again) or (again and again == content) else None

    def _read_to_end(self, version: Version) -> bytes | None:
        load = {"cmd": "_serve_file", "path": version.path, "saltenv": version.saltenv}
        content = bytearray()
        while True:
            chunk = self.client.channel.send({**load, "loc": len(content)})
            if not isinstance(chunk, Mapping) or not chunk.get("dest"):
                return None
            if not chunk["data"]:
                return bytes(content)
            content += to_bytes(chunk["data"], "utf-8")

    def _send_all(self, loads: list[dict[str, str]]) -> list[Any]:
        wrapper = self.client.channel
        width = min(len(loads) // _REQUESTS_PER_CHANNEL, _MAX_CHANNELS)
        if width < 2 or not isinstance(wrapper, salt.utils.asynchronous.SyncWrapper):
            return [wrapper.send(load) for load in loads]
        answers: dict[int, Any] = {}
        errors: list[Exception] = []
        pending = enumerate(loads)

        async def drain(channel: Any) -> None:
            try:
                while not errors and (item := next(pending, None)):
                    answers[item[0]] = await channel.send(item[1])
            except Exception as exc:
                errors.append(exc)

        async def send_all() -> None:
            # On the client's own loop they share its session, and its key is not parsed again.
            factory = salt.channel.client.AsyncReqChannel.factory
            extra = [factory(self._opts, io_loop=wrapper.io_loop) for _ in range(width - 1)]
            await gen.multi([drain(channel) for channel in (wrapper.obj, *extra)])
            for channel in extra:
                if hasattr(channel, "close_async"):
                    await channel.close_async()
                else:
                    channel.close()

        wrapper.obj.saltutil_wait = send_all
        wrapper._wrap("saltutil_wait")()
        if errors:
            raise errors[0]
        return [answers[index] for index in range(len(loads))]


def _expect_list(answer: object) -> list[str]:
    # After an exception, the master answers with an empty string.
    if not isinstance(answer, list):
        raise SyncError(SERVER_ERROR)
    return answer
