"""Sync the master's own modules, which pillar is compiled with.

The master judges a push by the same code as a minion. That code belongs to the execution modules,
which reach the master apart from the runner, or not at all. So it has to be found first.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import fcntl
import importlib.util
import logging
import os
import pathlib
import uuid
from collections.abc import Callable, Collection, Iterator
from typing import Any

import salt.fileclient
from salt.exceptions import CommandExecutionError, SaltInvocationError, SaltRunnerError

from . import git
from .arguments import flag, master_option
from .report import Report, some
from .served import PillarCache
from .target import Target

log = logging.getLogger(__name__)

# For the master's own sync. It ends the trial of a module that hangs as it loads.
_SYNC_SECONDS = 300
# How many pillars one process compiles, within that same time, to see which code they use.
_PILLARS_IN_A_PROCESS = 25
# The module types whose stock sync function is not named after their folder.
_FOLDERS = {"proxymodules": "proxy", "eauth_tokens": "tokens"}

Uninterrupted = Callable[[], contextlib.AbstractContextManager[None]]


class Master:
    """The master's modules during one rollout. What happens to them goes into *report*."""

    def __init__(
        self, opts: dict[str, Any], stock_functions: Collection[str], report: Report
    ) -> None:
        """Refuse the arguments that this master's configuration rules out."""
        settings = report.settings
        uses_git = git.uses_gitfs(opts) or bool(git.pillar_configs(opts))
        if settings.commit and not uses_git:
            raise SaltInvocationError(
                "commit needs gitfs or git_pillar, and this master uses neither"
            )
        # With the last of these, Salt's file client does not fetch from every backend again.
        self._opts = {**opts, "file_client": "local", "__fs_update": True}
        self._engine = _import_engine(self._opts)
        if problems := self._engine.problems(uses_git):
            raise SaltRunnerError(
                f"saltutil-wait does not support this Salt: {'; '.join(problems)}"
            )
        if settings.expect:
            self._engine.check_expect(settings.expect)
        self.target = Target(opts, settings.target, settings.tgt_type)
        self._report = report
        self._sync = self._engine.MasterSync(self._opts, _forms(stock_functions))
        keeps = master_option(opts, "keep_last_good")
        self._sync.refuses = keeps is None or flag("saltutil.keep_last_good", keeps)
        self._dry_runs_turn = contextlib.ExitStack()

    def digest(self, saltenv: str) -> str:
        """Give the digest that a minion has once it has synced *saltenv* from this master."""
        return str(self._engine.digest(self._opts, saltenv))

    def sync(self, uninterrupted: Uninterrupted = contextlib.nullcontext) -> None:
        """Install the served modules inside *uninterrupted*: half an install cannot be undone."""
        sync = self._sync
        report = self._report
        is_dry_run = report.settings.test
        if is_dry_run:
            self._dry_runs_turn.enter_context(_one_dry_run_at_a_time(self._opts))
        _set_foreign_bytecode_aside(self._opts["extension_modules"])
        workers = self._engine.Workers(self._opts)
        workers.note_live_files()
        stale: str | None = None

        def before_install() -> None:
            nonlocal stale
            self._refuse_what_pillar_would_lack()
            stale = self._old_code_in_use(workers)
            # A real rollout installs first, or the restart would bring the old code again.
            if stale and is_dry_run:
                raise _needs_a_restart(stale, "Roll out, restart the master, and roll out again")
            installing.enter_context(uninterrupted())

        with contextlib.ExitStack() as installing:
            try:
                sync.run(_SYNC_SECONDS, is_dry_run, before_install)
            except CommandExecutionError:
                report.master_refused = True
                raise
            finally:
                report.master = {"synced": sync.synced, "removed": sync.removed}
                report.master_lacks_record = sync.lacks_record
            workers.note_live_files()
        report.broken_on_master = sync.broken
        left_out = sorted(sync.left_out.items())
        report.left_out_on_master = [f"_{path} {why}" for path, why in left_out]
        if stale:
            raise _needs_a_restart(stale, "Restart the master, and roll out again")
        if not any(report.master.values()):
            self._dry_runs_turn.close()

    def undo_dry_run(self) -> None:
        """Take back the modules that a dry run has put in place for the workers to compile with."""
        if not self._report.settings.test or not any(self._report.master.values()):
            return
        if not self._sync.undo():
            self._report.warnings.append(
                "another sync changed the master's modules during the dry run, so they stay as "
                "that one left them"
            )
        # Any minion may have had its pillar compiled, and cached, in the meantime.
        cache = PillarCache(self._opts, self.target.keys)
        for minion in self.target.keys:
            cache.clear(minion)

    def close(self) -> None:
        with self._dry_runs_turn:
            self._sync.close()

    def _refuse_what_pillar_would_lack(self) -> None:
        sync = self._sync
        lost = {path for path in sync.left_out if os.path.exists(os.path.join(sync.before, path))}
        if sync.refuses and (needed := self._used_by_pillar(sync.before, "loaded", lost)):
            faults = [f"_{path} {sync.left_out[path]}" for path in needed]
            raise CommandExecutionError(
                f"pillar calls a module that would not load on the master: {'; '.join(faults)}. So "
                f"the master keeps the modules that it had. Give its user '{self._opts['user']}' "
                "what the module needs, or read that inside a function"
            )

    def _old_code_in_use(self, workers: Any) -> str | None:
        """Say who uses a file of which the workers may have an old version, if anybody does."""
        folder = self._sync.after
        if paths := workers.outdated_for_tops(folder):
            return f"master_tops uses {_served_names(paths)}"
        if paths := self._used_by_pillar(folder, "imported", workers.outdated(folder)):
            return f"pillar uses {_served_names(paths)}"
        return None

    def _used_by_pillar(self, folder: str, how: str, paths: set[str]) -> list[str]:
        """Name some of *paths* that a targeted minion's pillar uses, if it uses any."""
        if not paths:
            return []
        minions = sorted(self.target.keys & self.target.expected)
        size = _PILLARS_IN_A_PROCESS
        groups = [minions[first : first + size] for first in range(0, len(minions), size)]

        def used_by(group: list[str]) -> list[str]:
            used = self._engine.used_by_pillar(self._opts, folder, group, _SYNC_SECONDS)
            return sorted(paths.intersection(used[how]))

        pool = concurrent.futures.ThreadPoolExecutor(self._opts["worker_threads"])
        try:
            return next(filter(None, pool.map(used_by, groups)), [])
        except CommandExecutionError as exc:
            names = _served_names(paths)
            raise SaltRunnerError(f"could not tell whether pillar uses {names}: {exc}") from exc
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _served_names(paths: Collection[str]) -> str:
    return some([f"_{path}" for path in sorted(paths)])


def _needs_a_restart(use: str, advice: str) -> SaltRunnerError:
    return SaltRunnerError(
        f"{use}, which has changed since the master started, and its workers keep the old code of "
        f"what they have imported. {advice}"
    )


@contextlib.contextmanager
def _one_dry_run_at_a_time(opts: dict[str, Any]) -> Iterator[None]:
    """Wait for the lock. A second dry run would take the first one's modules for the master's."""
    # This folder is the master's alone, and on a local disk. A cluster may share its cachedir.
    folder = os.open(opts["sock_dir"], os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)  # Closing is not enough, if a fork has the folder too.
        os.close(folder)


def _set_foreign_bytecode_aside(folder: str) -> None:
    """Rename each ``__pycache__`` that the master's user cannot change.

    ``salt-run -d`` and ``salt --out`` load modules as root. The master's user cannot delete the
    bytecode that they leave, and from that alone Salt's loader would go on loading a retired
    module. The installer, which runs as root, removes these folders.
    """
    for cache in sorted(pathlib.Path(folder).glob("[!.]*/**/__pycache__")):
        if not os.access(cache, os.W_OK) and os.access(cache.parent, os.W_OK):
            with contextlib.suppress(FileNotFoundError):  # Another rollout has done the same.
                cache.rename(cache.with_name(f"__pycache__.{uuid.uuid4().hex}"))


def _forms(stock_functions: Collection[str]) -> list[str]:
    """Name the module types that this Salt's master syncs."""
    prefix = "saltutil.sync_"
    kinds = {name.removeprefix(prefix) for name in stock_functions if name.startswith(prefix)}
    return sorted(_FOLDERS.get(kind, kind) for kind in kinds - {"all"})


def _import_engine(opts: dict[str, Any]) -> Any:
    """Import the minions' sync, in the way that ``saltutil.py`` imports any of its helpers."""
    for folder in _engine_folders(opts):
        spec = importlib.util.spec_from_file_location("saltutil", folder / "saltutil.py")
        assert spec is not None and spec.loader is not None
        saltutil = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(saltutil)
            return saltutil._helper("sync.master")
        except Exception as exc:
            # It is missing, broken, older or the site's own, or a whitelist has left helpers out.
            log.info("Passing over the saltutil-wait in %s: %r", folder, exc)
    raise SaltRunnerError(
        "saltutil.rollout needs the _modules folder of its own release or a later one. Run "
        "'python -m saltutil_wait install' on the master, and do what it says is left"
    )


def _engine_folders(opts: dict[str, Any]) -> Iterator[pathlib.Path]:
    """Yield the folders that may hold it. The served one comes late: nobody has tried that yet."""
    parent = pathlib.Path(__file__).parents[2]
    yield parent / "modules"  # Beside a runner that was synced, or installed by pip.
    yield parent / "_modules"  # In a clone of the repository.
    # Only base, and the environments that this master has synced the runner from. It must run no
    # code from any other, which may be a branch that anybody can push.
    cache = pathlib.Path(opts["cachedir"], "files")
    runners = sorted(cache.glob("*/_runners/saltutil_rollout.py"))
    with salt.fileclient.get_file_client(opts) as client:
        for saltenv in ("base", *(path.parents[1].name for path in runners)):
            # The asterisks match slashes too, so this takes the files of a package.
            if client.cache_dir("salt://_modules", saltenv, include_pat="*/_saltutil_*.py"):
                client.cache_file("salt://_modules/saltutil.py", saltenv)
                yield cache / saltenv / "_modules"
    # The installer's copy of the runner hides the one that pip has put beside these modules.
    if package := importlib.util.find_spec("saltutil_wait"):
        for folder in package.submodule_search_locations or ():
            yield pathlib.Path(folder, "modules")
