"""The master's own sync, for the runner: a minion's plan, trial and install, from ``base``.

A master's folder also holds modules that were put there by hand. So this deletes only what an
earlier sync has seen the file server serve.

The runner uses nothing else of the execution modules.
"""

from __future__ import annotations

import contextlib
import filecmp
import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping

import salt.loader
from salt.exceptions import CommandExecutionError

from .. import _saltutil_compat as compat
from .. import _saltutil_expect as expect
from .._saltutil_child import Deadline, Tree
from .._saltutil_data import Grains, Opts
from .._saltutil_errors import Failure, Fault
from .._saltutil_grains import Reading
from .._saltutil_imports import form_of
from .._saltutil_preview import Question
from .._saltutil_protocol import Request
from .engine import Sync
from .files import listing, live_files, module_name, source_of
from .judge import Judge, Verdict
from .own import comes_with_install
from .record import Baseline, held_baseline, read_index, recorded_baseline, write_record
from .server import FileServer
from .trial import NOT_FOR_MINIONS, Module, Modules
from .workers import Workers as Workers  # The runner uses it.
from .workers import trace_pillar_compiles
from .workspace import Overtaken, Workspace

log = logging.getLogger(__name__)


_WAY_OUT = (
    "Fix what is named. To accept it regardless, roll out once with 'saltutil.keep_last_good: "
    "False' in the master's configuration, which needs no restart; each minion still judges it"
)
# Minions sync these too, but as a rule only the master runs them.
_FOR_THE_MASTER = ("pillar", "tops", *NOT_FOR_MINIONS)


def problems(uses_git: bool = True) -> list[str]:
    """Name each assumption of a rollout that this master's Salt breaks."""
    needed = [each for each in compat.ON_A_MASTER if uses_git or each is not compat.GIT]
    return compat.problems(*needed)


def check_expect(conditions: object) -> None:
    """Refuse conditions that every minion would refuse."""
    expect.parse(conditions)


def digest(opts: Opts, saltenv: str) -> str:
    """Give the digest that a minion has once it has synced *saltenv* from this master."""
    with contextlib.closing(FileServer(opts)) as server:
        return server.digest(saltenv)


def used_by_pillar(
    opts: Opts, folder: str, minions: list[str], seconds: float
) -> dict[str, list[str]]:
    """Compile the pillars of *minions* with the code in *folder*, and name the files they need.

    Salt's loaders have run those under "loaded", and Python's ``import`` those under "imported".
    """
    tree = Tree(opts, None, Deadline(seconds)).at(folder)
    return tree.run(trace_pillar_compiles, minions, waiting_for="a pillar to compile")


class MasterSync(contextlib.ExitStack):
    """One sync of the module types in *forms*. *opts* are those of a local file client."""

    def __init__(self, opts: Opts, forms: Iterable[str]) -> None:
        super().__init__()
        self.synced: list[str] = []
        self.removed: list[str] = []
        self.broken: list[str] = []  # The modules that raise as they load, and were let pass.
        self.refuses = True  # The runner turns this off to accept a push as it is.
        self.lacks_record = False  # Whether it held synced modules, but no record of them.
        # By path, why a module that is meant for minions is not put on this machine.
        self.left_out: dict[str, str] = {}
        # Folders with the code before and after the push. They last until this is closed.
        self.before = self.after = str(opts["extension_modules"])
        self._opts = opts
        self._forms = list(forms)
        self._dry_run: Sync | None = None

    def run(
        self, seconds: float, dry_run: bool, before_install: Callable[[], None] = lambda: None
    ) -> None:
        """Install what is served, or raise and change nothing. Closing undoes a dry run."""
        deadline = Deadline(seconds)
        while True:
            workspace = Workspace(self._opts["extension_modules"], deadline)
            sync = Sync(self._opts, FileServer(self._opts), workspace)
            self.callback(sync.workspace.close)
            try:
                sync.workspace.open()
                served = self._plan(sync)
                if self._judge(sync, served, deadline):
                    before_install()
                    self._install(sync, dry_run)
                    return
            except Overtaken:
                if not deadline.left:
                    raise deadline.expired("another sync on the master") from None

    def undo(self) -> bool:
        """Put back what a dry run has changed. False if nothing was, or another sync has come."""
        sync, self._dry_run = self._dry_run, None
        if sync is None or not sync.changed_modules:
            return False
        undone = sync.undo()
        if sync.errors:
            raise CommandExecutionError("; ".join(sync.errors))
        return undone

    def _plan(self, sync: Sync) -> list[str]:
        """Find out what would change. Return the paths that are to count as served afterwards."""
        seen = set(read_index(self._opts).get("digests", ()))
        served = []
        with contextlib.closing(sync.server):
            if sync.server.has_environment("base"):
                for form in self._forms:
                    sync.plan(form, "base")
                served = [path.removeprefix("_") for path in sync.server.listing("base")]
            _raise_if_any(sync.errors)
            seen.update(filter(self._was_downloaded, sync.surplus))
            kept = {source_of(path) for path in sync.surplus} - seen
            sync.surplus = [path for path in sync.surplus if source_of(path) not in kept]
            if sync.surplus and not served and not sync.server.client.file_list("base"):
                _raise_if_any(["saltenv 'base' has no files at all; is its root there?"])
        _leave_out_new_grains(sync)
        self._leave_out(sync)
        return sorted(seen.union(served) - kept)

    def _was_downloaded(self, path: str) -> bool:
        """Tell a file that another sync has installed from one that was put here by hand."""
        cached = os.path.join(self._opts["cachedir"], "files", "base", f"_{path}")
        live = os.path.join(self._opts["extension_modules"], path)
        return all(map(os.path.isfile, (cached, live))) and filecmp.cmp(cached, live, shallow=False)

    def _leave_out(self, sync: Sync) -> None:
        for path in self.left_out:
            if sync.writes.pop(path, None):
                sync.synced.remove(module_name(path))
        # With its bytecode, from which Salt's loader would go on loading it.
        for form in {form_of(path) for path in self.left_out}:
            paths = (
                f"{form}/{name}" for name in listing(os.path.join(sync.workspace.folder, form))
            )
            sync.surplus += [path for path in paths if source_of(path) in self.left_out]

    def _judge(self, sync: Sync, served: list[str], deadline: Deadline) -> bool:
        """Raise if the push is refused. False if more is left out, which takes a new plan."""
        self.after = sync.build_tree() or sync.workspace.folder
        baseline = self._baseline(sync, served)
        self.before = baseline.folder
        tree = Tree(self._opts, None, deadline).at(self.after)
        verdict = Verdict()
        if self.after != self.before:
            # Pillar is compiled with each minion's grains. The master's own stand in for those.
            grains = tree.at(self.before).run(_own_grains, waiting_for="the master's grains")
            tree.opts = {**self._opts, "grains": grains}
            question = Question(Request(), reading=Reading(grains))
            verdict = Judge(tree, sync.forms, baseline, on_master=True).verdict(question)
        if misplaced := _misplaced(tree, verdict, served):
            self.left_out.update(misplaced)
            return False
        faults = [fault.text for fault in verdict.faults]
        missing, lost = self._failing_ext_pillars(tree)
        for name in lost:
            trial = verdict.trials.get(f"pillar.{name}")
            reason = trial.reason if trial else "it is missing, or its __virtual__ declines"
            faults.append(f"the master's ext_pillar '{name}' would not load: {reason}")
        if faults and self.refuses:
            # What is left out may be the import that another module lacks.
            faults += [f"_{path} is left out: it {why}" for path, why in self.left_out.items()]
            _raise_if_any(faults, _WAY_OUT)
        self.broken = sorted({*verdict.broken, *(f"pillar.{name}" for name in missing)})
        for name in self.broken:
            log.warning("Going on, although the master cannot load %s", name)
        return True

    def _baseline(self, sync: Sync, served: list[str]) -> Baseline:
        if baseline := recorded_baseline(self._opts, sync, self.after):
            return baseline
        # What was put here by hand, or by the installer, is no sign of an earlier sync.
        held = set(live_files(sync.workspace.folder)).intersection(served)
        held = {path for path in held if not comes_with_install(f"_{path}")}
        self.lacks_record = any(form_of(path) != "runners" for path in held)
        return held_baseline(self._opts, sync, sync.arriving, held, "runners")

    def _failing_ext_pillars(self, tree: Tree) -> tuple[list[str], list[str]]:
        """Name the external pillars that would not load, and those of them that do now.

        Salt compiles without such a one and reports no error, so its data would vanish.
        """
        if not self._opts.get("ext_pillar"):
            return [], []
        waiting_for = "the master's ext_pillars"
        missing = tree.run(_missing_ext_pillars, waiting_for=waiting_for)
        before = missing
        if missing and self.after != self.before:
            before = tree.at(self.before).run(_missing_ext_pillars, waiting_for=waiting_for)
        return missing, [name for name in missing if name not in before]

    def _install(self, sync: Sync, dry_run: bool) -> None:
        sync.back_up()
        sync.install()
        if sync.errors and sync.undo():
            _raise_if_any(sync.errors)
        self.synced = sync.synced
        self.removed = sync.removed
        if dry_run:
            self._dry_run = sync
            self.callback(self.undo)
        if sync.errors:
            raise CommandExecutionError("; ".join(sync.errors))
        if not dry_run:
            write_record(self._opts, sync, working=())


def _leave_out_new_grains(sync: Sync) -> None:
    """Grains are meant for minions, and the master would run them at every salt-run.

    So it only keeps those up to date that it holds, with their packages and private helpers.
    """

    def module(relative: str) -> str:
        return module_name(relative.partition("/")[0])

    files = live_files(sync.workspace.folder)
    held = {module(path.removeprefix("grains/")) for path in files if form_of(path) == "grains"}
    for path in [path for path in sync.writes if form_of(path) == "grains"]:
        name = module(path.removeprefix("grains/"))
        if name not in held and not (held and name.startswith("_")):
            del sync.writes[path]
            sync.synced.remove(module_name(path))


def _misplaced(tree: Tree, verdict: Verdict, served: Collection[str]) -> dict[str, str]:
    """Find the minions' modules that need something which this machine or its user lacks.

    An OSError, as for a file that only root may read, says nothing about how a module does on a
    minion. But Salt's loaders let that error through, so on the master it would break its grains,
    or whatever else loads every module.
    """
    modules = Modules(tree.folder)
    reasons = {}
    for name, trial in verdict.trials.items():
        path = modules[name].path.removeprefix("_")
        if path in served and _is_for_minions(modules[name]) and trial.is_os_error:
            reasons[path] = str(trial.reason)
    return reasons


def _is_for_minions(module: Module) -> bool:
    return module.form in expect.FORMS.split("|") and module.form not in _FOR_THE_MASTER


def _raise_if_any(faults: list[str], *ways_out: str) -> None:
    if faults:
        raise Failure(
            map(Fault, faults), ["So the master keeps the modules that it had", *ways_out]
        )


# These three run in a child process.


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
