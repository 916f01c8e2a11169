"""The master's part of a rollout: fetch the push, clear its caches, and sync its own modules."""

from __future__ import annotations

import concurrent.futures
import contextlib
import fcntl
import math
import os
import pathlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import salt.fileserver
import salt.utils.minions
from salt.exceptions import CommandExecutionError, SaltInvocationError, SaltRunnerError

from . import _rollout_git as git
from ._rollout_arguments import RolloutSettings, flag, master_option
from ._rollout_caches import PillarCache, clear_file_lists, clear_foreign_bytecode
from ._rollout_engine import import_engine
from ._rollout_replies import some
from ._rollout_served import Served
from ._rollout_steps import Use
from ._rollout_target import Ping, Target
from ._rollout_workers import Workers

_GIT_LOCK_SECONDS = 120
# For the master's own sync. It ends the trial of a module that hangs as it loads.
_SYNC_SECONDS = 300
# How many pillars one process compiles, within that same time, to see which code they use.
_PILLARS_IN_A_PROCESS = 25
# The module types whose stock sync function is not named after their folder.
_FOLDERS = {"proxymodules": "proxy", "eauth_tokens": "tokens"}


Uninterrupted = Callable[[], contextlib.AbstractContextManager[None]]


class MasterRefusal(SaltRunnerError):  # type: ignore[misc]
    """The master will not run the modules that it serves."""


class Master:
    def __init__(
        self, opts: dict[str, Any], settings: RolloutSettings, stock_functions: Collection[str]
    ) -> None:
        """Refuse the arguments that this master's configuration rules out."""
        uses_git = git.uses_gitfs(opts) or bool(git.pillar_configs(opts))
        if settings.commit and not uses_git:
            raise SaltInvocationError(
                "commit needs gitfs or git_pillar, and this master uses neither"
            )
        # With the last of these, Salt's file client does not fetch from every backend again.
        self._local_opts = {**opts, "file_client": "local", "__fs_update": True}
        self._engine = import_engine(self._local_opts)
        if problems := self._engine.problems(uses_git):
            raise SaltRunnerError(
                f"saltutil-wait does not support this Salt: {'; '.join(problems)}"
            )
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
        self._pillar_cache: PillarCache
        # Not by a target that matches everything: after 3008.6 that names the resources too.
        self._keys = set(salt.utils.minions.CkMinions(opts)._pki_minions())
        self.target = Target(opts, self._keys)

    def ping(self) -> Ping:
        return self.target.ping(self._settings.target, self._settings.tgt_type)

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
        clear_foreign_bytecode(opts)
        self._sync_own_modules(uninterrupted)
        if not any(self.changes.values()):
            self._dry_runs_turn.close()
        for saltenv in (self._settings.saltenv or "base").split(","):
            self.served.learn(saltenv)
        self._pillar_cache = PillarCache(opts, self._keys)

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
        cache = PillarCache(self.opts, self._keys)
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
                raise MasterRefusal(str(exc)) from exc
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
            raise MasterRefusal(
                f"pillar calls a module that would not load on the master: {'; '.join(faults)}. So "
                f"the master keeps the modules that it had. Give its user '{self.opts['user']}' "
                "what the module needs, or read that inside a function"
            )

    def _used_by_pillar(self, folder: str, how: str, paths: set[str]) -> list[str]:
        """Name some of *paths* that a targeted minion's pillar uses, if it uses any."""
        if not paths:
            return []
        minions = sorted(self._keys.intersection(self.ping().expected))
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


def _forms(stock_functions: Collection[str]) -> list[str]:
    """Name the module types that this Salt's master syncs."""
    prefix = "saltutil.sync_"
    kinds = {name.removeprefix(prefix) for name in stock_functions if name.startswith(prefix)}
    return sorted(_FOLDERS.get(kind, kind) for kind in kinds - {"all"})
