"""The master's own sync, for the runner: a minion's plan, trial and install, from ``base``.

A master's folder also holds modules that were put there by hand. So this deletes only what an
earlier sync of its own has seen the file server serve.

The runner may be of another release than this file. It uses nothing else of ours, so the public
names here, and what they mean, stay as they are. ``INTERFACE`` rises whenever they gain something.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping

import salt.loader
from salt.exceptions import CommandExecutionError

from . import _saltutil_core_expect as expect
from . import _saltutil_salt_contract as contract
from ._saltutil_core_changes import read_note, write_note
from ._saltutil_core_faults import Failure, Fault
from ._saltutil_core_protocol import Grains, Opts
from ._saltutil_core_timebox import Deadline
from ._saltutil_salt_code import Tree
from ._saltutil_sync_candidate import Candidate, Question, Verdict
from ._saltutil_sync_engine import Sync
from ._saltutil_sync_install import Overtaken, live_files, source_of
from ._saltutil_sync_source import Source

log = logging.getLogger(__name__)

INTERFACE = 2

_WAYS_OUT = "Mend what is named, or leave it out with the master's extmod_blacklist"


def problems(uses_git: bool = True) -> list[str]:
    """Name each assumption of a rollout that this master's Salt breaks."""
    needed = [each for each in contract.ON_A_MASTER if uses_git or each is not contract.GIT]
    return contract.problems(*needed)


def check_expect(conditions: object) -> None:
    """Refuse conditions that every minion would refuse."""
    expect.parse(conditions)


def digest(opts: Opts, saltenv: str) -> str:
    """Give the digest that a minion has once it has synced *saltenv* from this master."""
    with contextlib.closing(Source(opts)) as source:
        return source.digest(saltenv)


class MasterSync(contextlib.ExitStack):
    """One sync of the module types in *forms*. *opts* are those of a local file client."""

    def __init__(self, opts: Opts, forms: Iterable[str]) -> None:
        super().__init__()
        self.synced: list[str] = []
        self.removed: list[str] = []
        self.broken: list[str] = []  # The modules that raise as they load, and were let pass.
        self.replaced: list[str] = []  # The paths of the files that had other content before.
        self._opts = opts
        self._forms = list(forms)
        self._sync: Sync | None = None

    def run(self, seconds: float, dry_run: bool) -> None:
        """Install what is served, or raise and change nothing. A dry run deletes nothing."""
        deadline = Deadline(seconds)
        while True:
            sync = Sync(self._opts, deadline)
            self.callback(sync.workspace.close)
            try:
                sync.workspace.open()
                served = self._plan(sync)
                self._judge(sync, served, deadline)
                self._install(sync, served, dry_run)
                return
            except Overtaken:
                if not deadline.left:
                    raise deadline.expired("another sync on the master") from None

    def undo(self) -> bool:
        """Put back what a dry run has replaced. False if nothing was, or another sync has come."""
        if self._sync is None or not self._sync.writes:
            return False
        undone = self._sync.undo()
        if self._sync.errors:
            raise CommandExecutionError("; ".join(self._sync.errors))
        return undone

    def _plan(self, sync: Sync) -> list[str]:
        """Find out what would change. Return the paths that are to count as served afterwards."""
        seen = set(read_note(self._opts, "master").get("served", ()))
        served = []
        with contextlib.closing(sync.source):
            if sync.source.has_environment("base"):
                for form in self._forms:
                    sync.sync_form(self._opts, form, "base")
                served = [path.removeprefix("_") for path in sync.source.listing("base")]
            _raise_if_any(sync.errors)
            kept = {source_of(path) for path in sync.surplus} - seen
            sync.surplus = [path for path in sync.surplus if source_of(path) not in kept]
            if sync.surplus and not served and not sync.source.client.file_list("base"):
                _raise_if_any(["saltenv 'base' has no files at all; is its root there?"])
        return sorted(seen.union(served) - kept)

    def _judge(self, sync: Sync, served: list[str], deadline: Deadline) -> None:
        tree = Tree(self._opts, None, deadline, sync.build_tree())
        verdict = Verdict()
        if not tree.is_live:
            # Pillar is compiled with each minion's grains. The master's own stand in for those.
            grains = tree.live().run(_own_grains, waiting_for="the master's grains")
            tree.opts = {**self._opts, "grains": grains}
            # What was put here by hand is no sign of an earlier sync.
            held = set(live_files(sync.workspace.folder)).intersection(served)
            question = Question(sync.forms, sync.pushed(held, "runners"), grains=grains)
            verdict = Candidate(tree, on_master=True).judge(question)
        faults = [fault.text for fault in verdict.faults]
        missing, lost = self._failing_ext_pillars(tree)
        for name in lost:
            trial = verdict.trials.get(f"pillar.{name}")
            reason = trial.reason if trial else "it is missing, or its __virtual__ declines"
            faults.append(f"the master's ext_pillar '{name}' would not load: {reason}")
        _raise_if_any(faults, _WAYS_OUT)
        self.broken = sorted({*verdict.broken, *(f"pillar.{name}" for name in missing)})
        for name in self.broken:
            log.warning("Going on, because it is no loss: the master cannot load %s", name)

    def _failing_ext_pillars(self, tree: Tree) -> tuple[list[str], list[str]]:
        """Name the external pillars that would not load, and those of them that do now.

        Salt compiles without such a one and reports no error, so its data would vanish.
        """
        if not self._opts.get("ext_pillar"):
            return [], []
        missing = tree.run(_missing_ext_pillars, waiting_for="the master's ext_pillars")
        before = missing
        if missing and not tree.is_live:
            before = tree.live().run(_missing_ext_pillars, waiting_for="the master's ext_pillars")
        return missing, [name for name in missing if name not in before]

    def _install(self, sync: Sync, served: list[str], dry_run: bool) -> None:
        def live(path: str) -> str:
            return os.path.join(sync.workspace.folder, path)

        self.replaced = [path for path in sync.writes if os.path.exists(live(path))]
        sync.may_delete = not dry_run
        sync.back_up()
        sync.install()
        if sync.errors and sync.undo():
            _raise_if_any(sync.errors)
        self.synced = sync.synced
        self.removed = sync.removed
        present = [path for path in served if os.path.exists(live(path))]
        write_note(self._opts, "master", {"served": present})
        if sync.errors:
            raise CommandExecutionError("; ".join(sync.errors))
        self._sync = sync


def _raise_if_any(faults: list[str], *ways_out: str) -> None:
    if faults:
        raise Failure(
            map(Fault, faults), ["So the master keeps the modules that it had", *ways_out]
        )


# All that follows runs in a child process.


def _own_grains(opts: Opts, proxy: None) -> Grains:
    grains: Grains = salt.loader.grains(opts)
    return grains


def _missing_ext_pillars(opts: Opts, proxy: None) -> list[str]:
    """Name the configured external pillars that do not load."""
    sources = [source for source in opts["ext_pillar"] if isinstance(source, Mapping)]
    names = [str(name) for source in sources for name in source]
    missing = _not_loading(opts, names, grains={})
    if missing:  # A real compile has grains. They take a second to read, and few need them.
        missing = _not_loading(opts, missing, _own_grains(opts, proxy))
    return missing


def _not_loading(opts: Opts, names: list[str], grains: object) -> list[str]:
    own = {**opts, "grains": grains}
    functions = salt.loader.minion_mods(own, utils=salt.loader.utils(own))
    loaded = salt.loader.pillars(own, functions)
    return [name for name in names if name not in loaded]
