"""The master's own sync, for the runner: a minion's plan, trial and install, from ``base``.

A master's folder also holds modules that were put there by hand. So this deletes only what an
earlier sync has seen the file server serve.

What the folder holds is no baseline for a push, since ``salt-run saltutil.sync_all`` or a dry run
may have put the push there already. So each good sync leaves a record: a copy of its files.

The runner may be of another release than this file. It uses nothing else of ours, so the public
names here, and what they mean, stay as they are. ``INTERFACE`` rises whenever they gain something.
"""

from __future__ import annotations

import builtins
import contextlib
import filecmp
import io
import logging
import os
import pathlib
import re
import sys
import tempfile
import types
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import salt.loader
import salt.pillar
import salt.utils.atomicfile
import salt.utils.minions
from salt.exceptions import CommandExecutionError

from . import _saltutil_core_expect as expect
from . import _saltutil_salt_contract as contract
from ._saltutil_core_changes import read_note, write_note
from ._saltutil_core_faults import Failure, Fault
from ._saltutil_core_protocol import Grains, Opts
from ._saltutil_core_timebox import Deadline, announce
from ._saltutil_salt_code import NOT_FOR_MINIONS, Module, Tree, Trial
from ._saltutil_sync_candidate import Candidate, Modules, Question, Verdict
from ._saltutil_sync_engine import Sync, module_name
from ._saltutil_sync_install import Overtaken, form_of, listing, live_files, source_of
from ._saltutil_sync_source import Source

log = logging.getLogger(__name__)

INTERFACE = 3

Files = dict[str, bytes]  # The content of synced files, by paths such as "modules/app.py".

_WAY_OUT = (
    "Fix what is named. To accept it regardless, roll out once with 'saltutil.keep_last_good: "
    "False' in the master's configuration, which needs no restart; each minion still judges it"
)
# Minions sync these too, but as a rule only the master runs them.
_FOR_THE_MASTER = ("pillar", "tops", *NOT_FOR_MINIONS)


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


def used_by_pillar(
    opts: Opts, folder: str, minions: list[str], seconds: float
) -> dict[str, list[str]]:
    """Compile the pillars of *minions* with the code in *folder*, and name the files they need.

    Salt's loaders have run those under "loaded", and Python's ``import`` those under "imported".
    """
    tree = Tree(opts, None, Deadline(seconds), folder)
    return tree.run(_used_by_pillar, minions, waiting_for="a pillar to compile")


class MasterSync(contextlib.ExitStack):
    """One sync of the module types in *forms*. *opts* are those of a local file client."""

    def __init__(self, opts: Opts, forms: Iterable[str]) -> None:
        super().__init__()
        self.synced: list[str] = []
        self.removed: list[str] = []
        self.broken: list[str] = []  # The modules that raise as they load, and were let pass.
        self.replaced: list[str] = []  # The paths of the files that had other content before.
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
            sync = Sync(self._opts, deadline)
            self.callback(sync.workspace.close)
            try:
                sync.workspace.open()
                served = self._plan(sync)
                if self._judge(sync, served, deadline):
                    before_install()
                    self._install(sync, served, dry_run)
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
        seen = set(read_note(self._opts, "master").get("served", ()))
        served = []
        with contextlib.closing(sync.source):
            if sync.source.has_environment("base"):
                for form in self._forms:
                    sync.sync_form(self._opts, form, "base")
                served = [path.removeprefix("_") for path in sync.source.listing("base")]
            _raise_if_any(sync.errors)
            seen.update(filter(self._was_downloaded, sync.surplus))
            kept = {source_of(path) for path in sync.surplus} - seen
            sync.surplus = [path for path in sync.surplus if source_of(path) not in kept]
            if sync.surplus and not served and not sync.source.client.file_list("base"):
                _raise_if_any(["saltenv 'base' has no files at all; is its root there?"])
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
        tree, pushed = self._candidate(sync, served, deadline)
        verdict = Verdict()
        if not tree.is_live:
            # Pillar is compiled with each minion's grains. The master's own stand in for those.
            grains = tree.live().run(_own_grains, waiting_for="the master's grains")
            tree.opts = {**self._opts, "grains": grains}
            question = Question(sync.forms, pushed, grains=grains)
            verdict = Candidate(tree, on_master=True).judge(question)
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

    def _candidate(
        self, sync: Sync, served: list[str], deadline: Deadline
    ) -> tuple[Tree, list[str]]:
        """Give the code as it would be, and name the modules that the push adds or changes."""
        live = sync.workspace.folder
        self.before = live
        self.after = sync.build_tree() or live
        record = _read_record(self._opts)
        if record is None:
            # What was put here by hand is no sign of an earlier sync.
            held = set(live_files(live)).intersection(served)
            self.lacks_record = any(form_of(path) != "runners" for path in held)
            return Tree(self._opts, None, deadline, self.after), sync.pushed(held, "runners")

        files = _read_files(self.after)
        by_hand = {path: files[path] for path in files.keys() - set(served)}
        before = {**record, **by_hand}
        if self.after == live:
            if files == before:
                return Tree(self._opts, None, deadline), []
            # Live code is taken to be its own baseline, so judge a copy.
            self.after = sync.workspace.build_tree({}, ())
        folder = tempfile.TemporaryDirectory(prefix="saltutil-wait-", dir=self._opts["cachedir"])
        self.before = self.enter_context(folder)
        for path, content in before.items():
            pathlib.Path(self.before, path).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(self.before, path).write_bytes(content)
        pushed = [module_name(path) for path in files if files[path] != before.get(path)]
        return _Push(self._opts, deadline, self.after, self.before), pushed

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
        accepted = _read_files(self.after)
        sync.back_up()
        sync.install()
        if sync.errors and sync.undo():
            _raise_if_any(sync.errors)
        self.synced = sync.synced
        self.removed = sync.removed
        if dry_run:
            self._dry_run = sync
            self.callback(self.undo)
        else:
            present = [path for path in served if os.path.exists(live(path))]
            write_note(self._opts, "master", {"served": present})
        if sync.errors:
            raise CommandExecutionError("; ".join(sync.errors))
        if not dry_run:
            _write_record(self._opts, {path: accepted[path] for path in served if path in accepted})


class _Push(Tree):
    """The code in *folder*, to be weighed against that in *before* and not the live code."""

    def __init__(self, opts: Opts, deadline: Deadline, folder: str, before: str) -> None:
        super().__init__(opts, None, deadline, folder)
        self._before = before

    def live(self) -> Tree:
        return Tree(self.opts, None, self._deadline, self._before)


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
        if path in served and _is_for_minions(modules[name]) and _raises_os_error(trial):
            reasons[path] = str(trial.reason)
    return reasons


def _is_for_minions(module: Module) -> bool:
    return expect.is_form(module.form) and module.form not in _FOR_THE_MASTER


def _raises_os_error(trial: Trial) -> bool:
    named = re.match(r"raises (\w+)", trial.reason or "")
    error = named and getattr(builtins, named[1], None)
    return isinstance(error, type) and issubclass(error, OSError)


def _read_files(folder: str) -> Files:
    return {path: pathlib.Path(folder, path).read_bytes() for path in live_files(folder)}


def _record_path(opts: Opts) -> str:
    return os.path.join(opts["cachedir"], "saltutil-wait-master-record.zip")


def _read_record(opts: Opts) -> Files | None:
    """Give the files of the last good sync. None if the record is missing or damaged."""
    try:
        with zipfile.ZipFile(_record_path(opts)) as record:
            return {path: record.read(path) for path in record.namelist()}
    except (OSError, EOFError, zipfile.BadZipFile) as exc:
        log.info("The master has no record of an earlier rollout: %s", exc)
        return None


def _write_record(opts: Opts, files: Files) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as record:
        for path in files:
            record.writestr(path, files[path])
    with salt.utils.atomicfile.atomic_open(_record_path(opts), "wb") as file:
        file.write(content.getvalue())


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


def _used_by_pillar(opts: Opts, proxy: None, minions: list[str]) -> dict[str, list[str]]:
    folder = os.path.join(opts["extension_modules"], "")
    logging.disable()  # Salt logs the source of a pillar that fails to render.
    calls = _Calls(folder)
    for minion in minions:
        announce(f"the pillar of {minion} to compile")
        _, grains, _ = salt.utils.minions.get_minion_data(minion, opts)
        sys.settrace(calls.on_call)
        salt.pillar.Pillar(dict(opts), grains or {"id": minion}, minion, None).compile_pillar()
        sys.settrace(None)

    imported = set()
    for module in list(sys.modules.values()):
        members = getattr(module, "__dict__", {})
        path = str(members.get("__file__"))
        if path.startswith(folder) and "__salt_loader__" not in members:
            imported.add(path.removeprefix(folder))

    # A loader that looks for a function runs file after file until it finds it, and with each file
    # its imports. So an import counts if it is named in code that was called, or in none that ran.
    words = {path: _words(folder + path) for path in calls.ran | imported}

    def named_by(paths: Collection[str]) -> set[str]:
        return {each for each in imported for path in paths if _names(path, words[path], each)}

    used = calls.called | (imported - named_by(words))
    while more := named_by(used) - used:
        used |= more
    return {"loaded": sorted(calls.called), "imported": sorted(used & imported)}


def _words(path: str) -> set[str]:
    if not os.path.isfile(path):  # It lies in a zip file.
        return set()
    return set(re.findall(r"\w+", pathlib.Path(path).read_text(errors="replace")))


def _names(path: str, words: Collection[str], imported: str) -> bool:
    """Tell whether the file at *path*, which has *words*, may be what imports another."""
    package, module = (module_name(each).split(".")[1] for each in (path, imported))
    return path != imported and (module in words or module == package)


class _Calls:
    """Traces which files below *folder* run, and which of them are called once they are loaded."""

    def __init__(self, folder: str) -> None:
        self.ran: set[str] = set()
        self.called: set[str] = set()
        self._folder = folder
        self._loading = False

    def on_call(self, frame: types.FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if not code.co_filename.startswith(self._folder):
            return None
        path = code.co_filename.removeprefix(self._folder)
        self.ran.add(path)
        if self._loading:
            return None
        if code.co_name in ("<module>", "__init__", "__virtual__"):
            self._loading = True
            return self._while_loading
        self.called.add(path)
        return None

    def _while_loading(self, frame: types.FrameType, event: str, argument: object) -> Any:
        self._loading = event != "return"
        return self._while_loading
