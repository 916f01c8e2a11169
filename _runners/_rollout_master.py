"""The master's part: whom it expects, what it serves, and the modules that it runs itself."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import fcntl
import functools
import glob
import hashlib
import importlib
import importlib.util
import math
import os
import pathlib
import re
import sys
import time
import types
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import salt.cache
import salt.fileclient
import salt.fileserver
import salt.pillar
import salt.utils.minions
import salt.utils.stringutils
from salt.exceptions import CommandExecutionError, SaltInvocationError, SaltRunnerError

from . import _rollout_git as git
from ._rollout_arguments import Call, Settings, expand_nodegroups, flag, master_option
from ._rollout_fleet import RollCall
from ._rollout_plan import Use
from ._rollout_replies import some
from ._rollout_workers import Workers

_DIGESTS_IN_A_JOB = 4
_GIT_LOCK_SECONDS = 120
# For the master's own sync. It ends the trial of a module that hangs as it loads.
_SYNC_SECONDS = 300
# How many pillars one process compiles, within that same time, to see which code they use.
_PILLARS_IN_A_PROCESS = 25
# A list that has been locked for longer was left by a process that died.
_LIST_LOCK_SECONDS = 30
# Not test.ping, which 3008 also sends to a minion's resources. They run no sync.
_PING = Call("saltutil.find_job", ["0"])
_TARGETS_BY_DATA = ("grain", "grain_pcre", "ipcidr", "pillar", "pillar_pcre")
# The one file of the execution modules that the runner uses.
_ENGINE = "_saltutil_sync_master"
_INTERFACE = 3
# The module types whose stock sync function is not named after their folder.
_FOLDERS = {"proxymodules": "proxy", "eauth_tokens": "tokens"}


Uninterrupted = Callable[[], contextlib.AbstractContextManager[None]]


class Refusal(SaltRunnerError):  # type: ignore[misc]
    """The master will not run the modules that it serves."""


class Master:
    def __init__(
        self, opts: dict[str, Any], settings: Settings, stock_functions: Collection[str]
    ) -> None:
        """Refuse the arguments that this master's configuration rules out."""
        uses_git = git.uses_gitfs(opts) or bool(git.pillar_configs(opts))
        if settings.commit and not uses_git:
            raise SaltInvocationError(
                "commit needs gitfs or git_pillar, and this master uses neither"
            )
        # With the last of these, Salt's file client does not fetch from every backend again.
        self._local_opts = {**opts, "file_client": "local", "__fs_update": True}
        self._engine = _import_engine(self._local_opts)
        if problems := self._engine.problems(uses_git):
            raise SaltRunnerError(f"saltutil-wait does not fit this Salt: {'; '.join(problems)}")
        if settings.expect:
            self._engine.check_expect(settings.expect)
        self.opts = opts
        # What prepare finds. If it fails, those that it has got to are still filled in.
        self.revisions: list[dict[str, object]] = []
        self.changes: dict[str, list[str]] = {"synced": [], "removed": []}
        self.broken: list[str] = []  # Its modules that raise as they load, and cost it nothing.
        self.left_out: list[str] = []  # The minions' modules that cannot load on this machine.
        self.lacks_record = False
        self.warnings: list[str] = []
        self.served: Served
        self._settings = settings
        self._sync = self._engine.MasterSync(self._local_opts, _forms(stock_functions))
        keeps = master_option(opts, "keep_last_good")
        self._sync.refuses = keeps is None or flag("saltutil.keep_last_good", keeps)
        self._dry_runs_turn = contextlib.ExitStack()
        self._remotes: list[git.Remote] = []
        self._pillar_cache: _PillarCache
        # Not by a target that matches everything: after 3008.6 that names the resources too.
        self._keys = set(salt.utils.minions.CkMinions(opts)._pki_minions())

    def roll_call(self) -> RollCall:
        """Choose the job that finds the minions of the target, and say which should answer."""
        target = self._settings.target
        tgt_type = self._settings.tgt_type
        if tgt_type == "nodegroup":
            target = f"N@{target}"
            tgt_type = "compound"
        if tgt_type == "compound":
            target = expand_nodegroups(str(target), self.opts["nodegroups"])
        if self.opts["minion_data_cache"] or tgt_type not in ("compound", *_TARGETS_BY_DATA):
            return RollCall(target, tgt_type, _PING, self._expected(target, tgt_type))

        # Without that cache, Salt takes such a target for every minion, or for none. So ask each
        # minion that its id does not rule out.
        ask = Call(f"match.{tgt_type}", kwargs={"tgt": target})
        by_id = _by_id_alone(str(target)) if tgt_type == "compound" else "*"
        expected = self._expected(by_id, "compound")
        if self.opts["order_masters"]:
            return RollCall(by_id, "compound", ask, expected, is_question=True)
        return RollCall(sorted(expected), "list", ask, expected, is_question=True)

    def syndics(self) -> set[str]:
        """Name the syndics that have ever returned a job here, and still have a key."""
        return {key for key in self._keys if os.path.exists(f"{self.opts['syndic_dir']}/{key}")}

    def prepare(self, uninterrupted: Uninterrupted = contextlib.nullcontext) -> None:
        """Return once the master serves, and compiles pillar with, all that was pushed before.

        Its modules change only inside *uninterrupted*: half an install could not be undone.
        """
        opts = self.opts
        lock_seconds = math.ceil(self._settings.timeout or _GIT_LOCK_SECONDS)
        self._remotes = git.fetch_all(opts, lock_seconds)
        self.revisions = [remote.revisions() for remote in self._remotes]
        self.check_commits(None)

        server = salt.fileserver.Fileserver(opts)
        if others := [name for name in opts["fileserver_backend"] if name not in git.GITFS_NAMES]:
            server.update(back=others)
        clear_file_lists(opts, server)
        self.served = Served(server, self._digest, self._withheld_commit)
        if self._settings.test:
            self._dry_runs_turn.enter_context(_one_dry_run_at_a_time(opts))
        self._sync_own_modules(uninterrupted)
        if not any(self.changes.values()):
            self._dry_runs_turn.close()
        for saltenv in (self._settings.saltenv or "base").split(","):
            self.served.learn(saltenv)
        self._pillar_cache = _PillarCache(opts, self._keys)

    def undo_dry_run(self) -> None:
        """Take back the modules that a dry run has put in place for the workers to compile with."""
        if not any(self.changes.values()):
            return
        if not self._sync.undo():
            self.warnings.append(
                "another sync changed the master's modules during the dry run, so they stay as "
                "that one left them"
            )
        # Any minion may have had its pillar compiled, and cached, in the meantime.
        cache = _PillarCache(self.opts, self._keys)
        for minion in self._keys:
            cache.clear(minion)

    def release(self) -> str:
        """Name the release among the master's synced modules. Under pip, there may be none."""
        path = pathlib.Path(self.opts["extension_modules"], "modules", "saltutil.py")
        if not path.is_file():
            return ""
        found = re.search(r'^__version__ = "(.+)"', path.read_text(errors="replace"), re.MULTILINE)
        return found[1] if found else ""

    def close(self) -> None:
        with self._dry_runs_turn:
            self._sync.close()

    def check_commits(self, uses: Collection[Use] | None) -> None:
        """Raise unless each ``commit`` is served to one of *uses*, or with None to anybody."""
        for commit in self._settings.commit:
            if git.serves(self._remotes, commit, uses):
                continue
            if uses is None:
                raise SaltRunnerError(
                    f"no gitfs or git_pillar remote has commit {commit} after a fetch, in any "
                    "environment that it serves; was it pushed?"
                )
            saltenvs = sorted({saltenv for use in uses for saltenv in use.saltenvs})
            raise SaltRunnerError(
                f"commit {commit} is not in what these minions are served, from saltenv "
                f"{some(saltenvs)} or as pillar; was it merged?"
            )

    def clear_pillar_cache(self, minion: str) -> None:
        self._pillar_cache.clear(minion)

    def _digest(self, saltenv: str) -> str:
        return str(self._engine.digest(self._local_opts, saltenv))

    def _withheld_commit(self, use: Use) -> str | None:
        for commit in self._settings.commit:
            if git.withholds(self._remotes, commit, use):
                return commit
        return None

    def _sync_own_modules(self, uninterrupted: Uninterrupted) -> None:
        sync = self._sync
        workers = Workers(self.opts)
        workers.note_live_files()
        stale: list[str] = []

        def before_install() -> None:
            self._refuse_what_pillar_would_lack()
            stale[:] = self._used_by_pillar(sync.after, "imported", workers.outdated(sync.after))
            # A real rollout installs first, or the restart would bring the old code again.
            if stale and self._settings.test:
                raise _needs_a_restart(stale, "Roll out, restart the master, and roll out again")
            installing.enter_context(uninterrupted())

        with contextlib.ExitStack() as installing:
            try:
                sync.run(_SYNC_SECONDS, self._settings.test, before_install)
            except CommandExecutionError as exc:
                raise Refusal(str(exc)) from exc
            finally:
                self.changes = {"synced": sync.synced, "removed": sync.removed}
                self.lacks_record = sync.lacks_record
            workers.note_live_files()
        self.broken = sync.broken
        self.left_out = [f"_{path} {why}" for path, why in sorted(sync.left_out.items())]
        if stale:
            raise _needs_a_restart(stale, "Restart the master, and roll out again")

    def _refuse_what_pillar_would_lack(self) -> None:
        sync = self._sync
        lost = {path for path in sync.left_out if os.path.exists(os.path.join(sync.before, path))}
        if sync.refuses and (needed := self._used_by_pillar(sync.before, "loaded", lost)):
            faults = [f"_{path} {sync.left_out[path]}" for path in needed]
            raise Refusal(
                f"pillar calls a module that would not load on the master: {'; '.join(faults)}. So "
                f"the master keeps the modules that it had. Give its user '{self.opts['user']}' "
                "what the module needs, or read that inside a function"
            )

    def _used_by_pillar(self, folder: str, how: str, paths: set[str]) -> list[str]:
        """Name some of *paths* that a targeted minion's pillar uses, if it uses any."""
        if not paths:
            return []
        minions = sorted(self._keys.intersection(self.roll_call().expected))
        size = _PILLARS_IN_A_PROCESS
        groups = [minions[first : first + size] for first in range(0, len(minions), size)]

        def used_by(group: list[str]) -> list[str]:
            used = self._engine.used_by_pillar(self._local_opts, folder, group, _SYNC_SECONDS)
            return sorted(paths.intersection(used[how]))

        pool = concurrent.futures.ThreadPoolExecutor(self.opts["worker_threads"])
        try:
            return next(filter(None, pool.map(used_by, groups)), [])
        except CommandExecutionError as exc:
            names = some([f"_{path}" for path in sorted(paths)])
            raise SaltRunnerError(f"could not tell whether pillar uses {names}: {exc}") from exc
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _expected(self, target: str | list[str], tgt_type: str) -> set[str]:
        guess = _guess(self.opts, target, tgt_type)
        # A resource has no key. A name that was asked for and has none may be behind a syndic.
        expected = self._keys.intersection(guess["minions"]).union(guess["missing"])
        # A syndic is silent if nothing behind it matches. If everything does, it must be down.
        if target != "*":
            expected -= self.syndics()
        return expected


def _needs_a_restart(paths: list[str], advice: str) -> SaltRunnerError:
    return SaltRunnerError(
        f"pillar uses {some([f'_{path}' for path in paths])}, which has changed since the master "
        f"started, and its workers keep the old code of what they have imported. {advice}"
    )


@contextlib.contextmanager
def _one_dry_run_at_a_time(opts: dict[str, Any]) -> Iterator[None]:
    """Wait for the lock. A second dry run would take the first one's modules for the master's."""
    with open(os.path.join(opts["cachedir"], "saltutil-wait-dry-run.lock"), "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough, if a fork has the file too.


def _guess(opts: dict[str, Any], target: str | list[str], tgt_type: str) -> dict[str, list[str]]:
    """Match a target as the master does when it publishes."""
    if tgt_type == "range":
        return {"minions": [], "missing": []}
    if tgt_type == "compound":
        # Salt reads a compound target only with this on, even one that needs no cached data.
        opts = {**opts, "minion_data_cache": True}
    guess: dict[str, list[str]] = salt.utils.minions.CkMinions(opts).check_minions(target, tgt_type)
    return guess


def _by_id_alone(compound: str) -> str:
    """Widen a compound target, by taking each term that needs a minion's data in its favour."""
    words = []
    # Whether "not" applies: to the whole, to each open bracket, and last to the next term.
    negated = [False, False]
    for word in compound.split():
        if word == "not":
            negated[-1] = not negated[-1]
        elif word == "(":
            negated.append(negated[-1])
        elif word not in ("and", "or"):
            if word == ")" and len(negated) > 2:
                negated.pop()
            elif salt.utils.minions.parse_target(word)["engine"] not in (None, "L", "E"):
                word = "E@^$" if negated[-1] else "*"
            negated[-1] = negated[-2]
        words.append(word)
    return " ".join(words)


def _import_engine(opts: dict[str, Any]) -> Any:
    """Import the sync that minions use, through a package that is named after its files."""
    for folder in _engine_folders(opts):
        paths = sorted(pathlib.Path(folder).glob("_saltutil_*.py"))
        files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        build = "_saltutil_wait_" + hashlib.sha256(ascii(files).encode()).hexdigest()[:12]
        package = types.ModuleType(build)
        package.__path__ = [folder]
        sys.path_importer_cache.pop(folder, None)
        sys.modules.setdefault(build, package)
        # It is an older release, or a whitelist has left files out. The next may be whole.
        with contextlib.suppress(ModuleNotFoundError):
            engine = importlib.import_module(f"{build}.{_ENGINE}")
            if getattr(engine, "INTERFACE", 1) >= _INTERFACE:
                return engine
    raise SaltRunnerError(
        "saltutil.rollout needs the _modules folder of its own release or a later one. Run "
        "'python -m saltutil_wait install' on the master, and do what it says is left"
    )


def _engine_folders(opts: dict[str, Any]) -> Iterator[str]:
    """Yield the folders that may hold it. The served one comes late: nobody has tried that yet."""
    parent = os.path.dirname(os.path.dirname(__file__))
    yield os.path.join(parent, "modules")  # Beside a runner that was synced, or installed by pip.
    yield os.path.join(parent, "_modules")  # In a clone of the repository.
    with salt.fileclient.get_file_client(opts) as client:
        for saltenv in _trusted_environments(opts):
            if cached := client.cache_file(f"salt://_modules/{_ENGINE}.py", saltenv):
                client.cache_dir("salt://_modules", saltenv, include_pat="*/_saltutil_*.py")
                yield os.path.dirname(cached)
    # The installer's copy of the runner hides the one that pip has put beside these modules.
    if package := importlib.util.find_spec("saltutil_wait"):
        for folder in package.submodule_search_locations or ():
            yield os.path.join(folder, "modules")


def _trusted_environments(opts: dict[str, Any]) -> list[str]:
    """Name base, and each environment that this master has synced the runner from.

    The master must run no code from any other: that may be a branch that anybody can push.
    """
    cache = pathlib.Path(opts["cachedir"], "files")
    copies = sorted(cache.glob("*/_runners/saltutil_rollout.py"))
    return ["base", *(path.parent.parent.name for path in copies)]


def _environments(server: Any) -> list[str]:
    """Name the environments, base first. It is one of those that ``__env__`` stands for."""
    names = set(server.envs())
    if "__env__" in names:
        names.add("base")
    return sorted(names, key=lambda name: (name != "base", name))


def _forms(stock_functions: Collection[str]) -> list[str]:
    """Name the module types that this Salt's master syncs."""
    prefix = "saltutil.sync_"
    kinds = {name.removeprefix(prefix) for name in stock_functions if name.startswith(prefix)}
    return sorted(_FOLDERS.get(kind, kind) for kind in kinds - {"all"})


class Served:
    """What the master's file server holds. *digest* gives that of one environment's modules."""

    def __init__(
        self,
        server: Any,
        digest: Callable[[str], str],
        withheld_commit: Callable[[Use], str | None],
    ) -> None:
        self.environments = _environments(server)
        self.rollout_id = uuid.uuid4().hex[:12]
        self._server = server
        # Many minions ask the same.
        self._find_file = functools.cache(server.find_file)
        self._text = functools.cache(self._read)
        self._withheld_commit = functools.cache(withheld_commit)
        self._digest = digest
        self._newest: dict[str, str] = {}
        # Each saltenv and digest that was served at some time during this rollout.
        self._served: set[tuple[str, str]] = set()
        self._learned_at: dict[str, float] = {}

    def has(self, saltenv: str, path: str) -> bool:
        return bool(self._find_file(path, saltenv)["path"])

    def sls(self, saltenvs: Sequence[str], name: str) -> str | None:
        # The name comes from a minion, and becomes a path.
        if not re.fullmatch(r"[\w-]{1,100}(\.[\w-]{1,100}){0,20}", name):
            return None
        stem = name.replace(".", "/")
        for saltenv in saltenvs:
            for path in (f"{stem}.sls", f"{stem}/init.sls"):
                if self.has(saltenv, path):
                    return self._text(saltenv, path)
        return None

    def _read(self, saltenv: str, path: str) -> str:
        """Read as much of a file as one request gives, which is 256 KiB by default."""
        chunk = self._server.serve_file({"path": path, "saltenv": saltenv, "loc": 0})
        return str(salt.utils.stringutils.to_unicode(chunk["data"], "utf-8", errors="replace"))

    def withheld_commit(self, use: Use) -> str | None:
        return self._withheld_commit(use)

    def learn(self, saltenv: str) -> None:
        self._newest[saltenv] = self._digest(saltenv)
        self._served.add((saltenv, self._newest[saltenv]))
        self._learned_at[saltenv] = time.monotonic()

    def digests_for_a_job(self) -> dict[str, str]:
        # Only a few, because every publish goes to every minion.
        return dict(list(self._newest.items())[:_DIGESTS_IN_A_JOB])

    def agrees(self, saltenv: str, digest: str) -> bool:
        # The environment may be new to this rollout, or a later push may have landed in it.
        # Many minions may differ at once, and each of them asks again after a pause.
        age = time.monotonic() - self._learned_at.get(saltenv, -math.inf)
        if (saltenv, digest) not in self._served and age > 1:
            self.learn(saltenv)
        return (saltenv, digest) in self._served


class _PillarCache:
    """The master's pillar cache. From 3008, a minion can clear only its own pillarenv's entry."""

    def __init__(self, opts: dict[str, Any], minions: Collection[str]) -> None:
        self._opts = opts
        self._minions = minions
        self._has_drivers = "pillar.cache_driver" in opts
        self._entries = collections.defaultdict(list)
        if opts["pillar_cache"] and self._has_drivers:
            self._cache = salt.cache.factory(opts, driver=opts["pillar.cache_driver"])
            self._bank = _pillar_bank()
            # Listed once: an entry that is made from now on has the new pillar.
            for entry in self._cache.list(self._bank):
                # The key is the minion's id, and after a colon the pillarenv if there is one.
                minion = entry if entry in minions else entry.rpartition(":")[0]
                self._entries[minion].append(entry)

    def clear(self, minion: str) -> None:
        # The id becomes a path, so it has to be one that the master has accepted.
        if not self._opts["pillar_cache"] or minion not in self._minions:
            return
        if self._has_drivers:
            for entry in self._entries.pop(minion, ()):
                self._cache.flush(self._bank, entry)
        else:
            salt.pillar.PillarCache(self._opts, {}, minion, None).clear_pillar()


def _pillar_bank() -> str:
    """Name the cache bank of compiled pillars, by seeing which one Salt flushes. It has changed."""
    banks: list[str] = []
    cache = types.SimpleNamespace(flush=lambda bank, key: banks.append(bank))
    salt.pillar.PillarCache.clear_pillar(types.SimpleNamespace(cache=cache, pillar_key=""))
    return banks[0]


def clear_file_lists(opts: dict[str, Any], server: Any) -> None:
    """Make the next list of every environment a new one. The installer calls this too."""
    folder = os.path.join(glob.escape(opts["cachedir"]), "file_lists")
    # A worker that began its list before the push would save it after we have cleared it.
    for lock in glob.glob(os.path.join(folder, "*", ".*.w")):
        with contextlib.suppress(FileNotFoundError):
            made = os.stat(lock).st_mtime
            while os.stat(lock).st_mtime == made and 0 <= time.time() - made < _LIST_LOCK_SECONDS:
                time.sleep(0.02)
    backends = list(opts["fileserver_backend"])
    if git.uses_gitfs(opts):
        # Its lists are filed under this name, even where the configuration calls it "git".
        backends.append("gitfs")
    server.clear_file_list_cache({"saltenv": None, "fsbackend": backends})
