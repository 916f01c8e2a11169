"""Judge code, grains and pillar together, as they would be, before any of them is live.

All of it happens in child processes that have only the candidate's code:

1. Import the modules. The master targets by what it compiled last, so whatever can be refused
   without a compile is refused first.
2. Read the grains.
3. Compile the pillar from them, and go round again while that changes a grain.
4. Read the top file by both. If it now chooses other environments, stop: the plan is outdated.
5. Load the modules by both, and check the conditions of ``expect``.

A module that does not load is then tried with the live code, to learn whether that is a loss.
"""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import salt.fileclient
import salt.version
from salt.exceptions import CommandExecutionError, SaltException
from salt.loader.lazy import LazyLoader

from ._saltutil_core_deadline import Timeout, announce
from ._saltutil_core_protocol import Grains, Opts, Pillar
from ._saltutil_core_report import differs, read_note, write_note
from ._saltutil_salt_code import NOT_FOR_MINIONS, SUFFIXES, Tree, Trial, code_stamp, try_loading
from ._saltutil_salt_grains import GRAINS_FAILED, Manner, Reading, Settling, read_grains
from ._saltutil_salt_loader import copy_opts, unmet_matches
from ._saltutil_salt_master import (
    Compiled,
    compile_views,
    grains_for_job,
    read_top,
    rereading,
    settle,
    source_name,
)
from ._saltutil_salt_stack import View
from ._saltutil_sync_install import listing
from ._saltutil_sync_rules import loaded_as, module_name

log = logging.getLogger(__name__)

READING_GRAINS = "this job's grains"


class Question(NamedTuple):
    """What is to be found out about a candidate."""

    forms: Sequence[str] = ()  # The module types that are synced.
    names: Sequence[str] = ()  # The modules that expect names.
    matches: Sequence[str] = ()
    manner: Manner = Manner()
    grains: Grains | None = None  # If given, they stand in for those that the code would read.
    views: Sequence[View] = ()  # The pillars, if the function has any. The first one is judged by.
    clean_cache: bool = False
    # If not, nothing is compiled unless a grain, a module or an unmet name may depend on it.
    must_compile: bool = True
    compiled: Compiled | None = None  # From an earlier candidate. It holds for the same grains.
    environments: list[str] | None = None  # Those of the plan, if it is the top file that chooses.
    doubts_top: bool = False  # The top file is to be read even if the data are as they were.


class Verdict(NamedTuple):
    """What was found out."""

    faults: Sequence[str] = ()
    # The grains, and each view's pillar. None unless all that the function refreshes was fetched.
    data: Compiled | None = None
    environments: list[str] | None = None  # What the top file chooses, if it was read.
    trials: Mapping[str, Trial] = {}
    unmet: Sequence[str] = ()
    newly_not_loaded: Sequence[str] = ()

    def not_loaded(self, forms: Collection[str]) -> dict[str, str]:
        """Give the reasons of the modules of *forms* that do not load, and of all that are new."""
        return {
            name: trial.reason
            for name, trial in self.trials.items()
            if trial.reason and (_form_of(name) in forms or name in self.newly_not_loaded)
        }


class Modules:
    """The modules that Salt's loader would find in a folder of synced code."""

    def __init__(self, folder: str) -> None:
        self.paths: dict[str, str] = {}  # Of each module, as the file server has it.
        # For each synced name, the module whose loading decides. A helper has its package's.
        self._deciders: dict[str, str] = {}
        forms = os.listdir(folder) if os.path.isdir(folder) else []
        for form in forms:
            if not form.startswith("."):
                for relative in listing(os.path.join(folder, form)):
                    self._add(form, relative)

    def deciding(self, names: Sequence[str]) -> set[str]:
        """Return the modules that have to load for the synced *names* to be there."""
        return self.paths.keys() & {self._deciders.get(name, "") for name in names}

    def unmet(self, names: Sequence[str], trials: Mapping[str, Trial]) -> list[str]:
        """Return those of *names* that are missing or do not load, each with the reason."""
        unmet = []
        for name in names:
            if name not in self._deciders:
                unmet.append(f"{name} (not on the minion)")
            elif reason := trials.get(self._deciders[name], Trial()).reason:
                unmet.append(f"{name} ({reason})")
        return unmet

    def _add(self, form: str, relative: str) -> None:
        module = loaded_as(relative)
        if module:
            self.paths[f"{form}.{module}"] = f"_{form}/{relative}"
            self._deciders[f"{form}.{module}"] = f"{form}.{module}"
        if relative.endswith(SUFFIXES):
            package = relative.partition("/")[0].partition(".")[0]
            self._deciders.setdefault(f"{form}.{module_name(relative)}", f"{form}.{package}")


class Candidate:
    """The code in *tree*, which is the live code if no file changes."""

    def __init__(self, tree: Tree, on_master: bool = False) -> None:
        self.tree = tree
        self._on_master = on_master
        self.modules = Modules(tree.folder)
        self._opts = tree.opts
        self._live_trials: dict[str, Trial] = {}
        # Modules that were seen to load without a look at grains or pillar. They will do so
        # again until a file changes, so they need no trial.
        self._proven: set[str] = set()
        if tree.is_live:
            self._stamp = code_stamp(tree.folder)
            self._proven.update(read_note(tree.opts, "loaded").get(_note_key(self._stamp), ()))

    def untried(self, forms: Collection[str], names: Sequence[str]) -> list[str]:
        """Name the modules that need a trial. A changed file may break a module of any type."""
        needed = self.modules.deciding(names)
        for name in self.modules.paths:
            if name not in self._proven and (_form_of(name) in forms or not self.tree.is_live):
                needed.add(name)
        return sorted(n for n in needed if self._on_master or _form_of(n) not in NOT_FOR_MINIONS)

    def judge(self, question: Question) -> Verdict:
        """Answer *question*. This changes nothing, and raises only at the deadline."""
        try:
            if question.views and not self.tree.is_live:
                imports = self._with_faults(self._import(question), question)
                if imports.faults:
                    return imports
            return self._with_faults(self._examine(question), question)
        except Timeout:
            raise
        except CommandExecutionError as exc:
            return Verdict(faults=[str(exc)])

    def remember(self, verdict: Verdict, stamp: str | None = None) -> None:
        """Note what was proven, once this is the live code. *stamp* is that after an install."""
        proven = {name for name, trial in verdict.trials.items() if trial == Trial()}
        if proven:
            key = _note_key(stamp or self._stamp)
            write_note(self._opts, "loaded", {key: sorted(proven | self._proven)})

    def _import(self, question: Question) -> Verdict:
        """Find the modules that fail as they are imported, which no grain or pillar can cure."""
        names = self.untried(question.forms, question.names)
        # A grain's own faults are weighed by the grains that they cost, and named as such.
        names = [name for name in names if _form_of(name) != "grains"]
        trials = self.tree.run(try_loading, names, False, waiting_for="the modules to load")
        return Verdict(trials={n: t for n, t in trials.items() if not t.imported and not t.reads})

    def _examine(self, question: Question) -> Verdict:
        if self.tree.lacks_proxy and question.grains is None:
            question = question._replace(grains=self._grains_with_proxy(question.manner))
        names = self.untried(question.forms, question.names)
        try:
            return self.tree.run(_examine, question, names, waiting_for=READING_GRAINS)
        except CommandExecutionError as exc:
            if not str(exc).startswith(GRAINS_FAILED) or not self._learn_about_live_grains():
                raise
        return self.tree.run(_examine, question, names, waiting_for=READING_GRAINS)

    def _grains_with_proxy(self, manner: Manner) -> Grains:
        """Read the grains with the live code, which alone has the proxy's connection."""
        if not self.tree.is_live:
            return dict(self._opts["grains"])
        pillar = self._opts.get("pillar") or {}
        reading = self.tree.run_with_proxy(read_grains, manner, pillar, waiting_for=READING_GRAINS)
        if reading.incurable_fault:
            raise CommandExecutionError(reading.incurable_fault)
        return reading.grains

    def _learn_about_live_grains(self) -> bool:
        """Note which module gives which grain now, and tell whether that is news.

        Without it, the grains of a module that is retired would be blamed on any that is broken.
        """
        if self.tree.is_live:
            return False
        known = read_note(self._opts, "grains")
        manner = Manner(force=True, lenient=True)
        pillar = self._opts.get("pillar") or {}
        self.tree.live().run(read_grains, manner, pillar, waiting_for=READING_GRAINS)
        return read_note(self._opts, "grains") != known

    def _with_faults(self, verdict: Verdict, question: Question) -> Verdict:
        """Decide which of the modules that do not load are new, and which of them are faults."""
        trials = dict(verdict.trials)
        if self.tree.lacks_proxy:
            # It may have raised only because it looked for the connection.
            trials = {name: t for name, t in trials.items() if not (t.raises and t.imported)}
        if self._on_master:
            # It may have raised only because it looked for a minion's data, options or functions.
            trials = {name: t for name, t in trials.items() if not t.may_lack_data}
        failing = {name: trial for name, trial in trials.items() if trial.reason}
        before = self._trials_before(failing, verdict)
        faults = []
        newly_not_loaded = []
        for name, trial in failing.items():
            synced = _form_of(name) in question.forms
            if is_fault(trial, before.get(name), strict=synced and not question.manner.lenient):
                faults.append(self._fault(name, trial))
            elif trial.raises:
                log.warning("Going on, because it is no loss: %s", self._fault(name, trial))
            if name not in before or not before[name].reason:
                newly_not_loaded.append(name)
        return verdict._replace(faults=faults, trials=trials, newly_not_loaded=newly_not_loaded)

    def _trials_before(self, failing: dict[str, Trial], verdict: Verdict) -> dict[str, Trial]:
        """Try the *failing* modules as the minion has them now. A new module has no trial."""
        if self.tree.is_live and not any(trial.reads for trial in failing.values()):
            return failing
        if self.tree.is_live and verdict.data and not _is_news(verdict.data, self._opts):
            return failing
        live = self.tree.live()
        names = sorted(failing.keys() & Modules(live.folder).paths.keys())
        untried = [name for name in names if name not in self._live_trials]
        if untried:
            self._live_trials.update(live.run(try_loading, untried, waiting_for="the live modules"))
        return self._live_trials

    def _fault(self, name: str, trial: Trial) -> str:
        if trial.lacks_import:
            return f"{self.modules.paths[name]} loads now, but would fail to import: {trial.reason}"
        return f"{self.modules.paths[name]} {trial.reason}"


def is_fault(now: Trial, before: Trial | None, strict: bool) -> bool:
    """Tell whether a module that does not load is a reason to refuse. A new one has no *before*.

    A module that declines never is. One that lacks an import is if it used to load. One that
    raises is unless it did so already; and if *strict*, even then.
    """
    if now.lacks_import:
        return before is not None and before.reason is None
    if now.raises:
        return strict or before is None or not before.raises
    return False


def _form_of(name: str) -> str:
    return name.partition(".")[0]


def _note_key(stamp: str) -> str:
    return f"proven for {stamp} {salt.version.__version__} {sys.hexversion}"


def _is_news(data: Compiled, opts: Opts) -> bool:
    """Tell whether the grains, or the pillar that is judged by, differ from those in *opts*."""
    if differs("grains", opts.get("grains"), data.grains):
        return True
    return any(differs("pillar", opts.get("pillar"), pillar) for pillar in data.pillars[:1])


# All that follows runs in the child process.


def _examine(opts: Opts, proxy: LazyLoader | None, question: Question, names: list[str]) -> Verdict:
    settling = Settling(
        lambda pillar: _read(opts, proxy, question, pillar), opts.get("pillar") or {}
    )
    reading = settling.reading
    if reading.incurable_fault or (reading.fault and not question.views):
        raise CommandExecutionError(reading.fault)
    data = Compiled(grains_for_job(reading.grains, opts), [], {})

    if question.views and not question.must_compile and reading.from_pillar is None:
        # The daemon is about to compile. A second compile is worth it only if it can matter.
        verdict = _load(_with_data(opts, data), proxy, question, names)
        reads_pillar = any("pillar" in trial.reads for trial in verdict.trials.values())
        if not reads_pillar and not verdict.unmet:
            return verdict
    if question.views:
        lenient = question.manner.lenient
        data = settle(opts, settling, lambda grains: _compile(opts, question, grains), lenient)
    future = _with_data(opts, data)

    environments = None
    if question.environments is not None and (question.doubts_top or _is_news(data, opts)):
        environments = _environments(future)
    if environments not in (None, question.environments):
        return Verdict(data=data, environments=environments)

    verdict = _load(future, proxy, question, names)
    unmet = [*verdict.unmet, *unmet_matches(future, list(question.matches))]
    return verdict._replace(data=data, environments=environments, unmet=unmet)


def _read(opts: Opts, proxy: LazyLoader | None, question: Question, pillar: Pillar) -> Reading:
    if question.grains is not None:
        return Reading(question.grains)
    announce(READING_GRAINS)
    return read_grains(opts, proxy, question.manner._replace(on_trial=True), pillar)


def _compile(opts: Opts, question: Question, grains: Grains) -> Compiled:
    earlier = question.compiled
    # A masterless pillar can also change with the synced code.
    remote = opts["file_client"] != "local"
    if earlier and remote and not differs("grains", earlier.grains, grains):
        return earlier
    announce(f"this job's pillar from {source_name(opts)}, which is slow or down")
    return compile_views(opts, grains, list(question.views), question.clean_cache)


def _with_data(opts: Opts, data: Compiled) -> Opts:
    future = copy_opts(opts, grains=data.grains)
    if data.pillars:
        future["pillar"] = data.pillars[0]
    return future


def _environments(opts: Opts) -> list[str] | None:
    """Return what the top file chooses, or None if the pillar is too broken to go by."""
    # With an empty pillar, Salt would compile another. A daemon's always has this key.
    pillar = opts.get("pillar") or {"schedule": {}}
    if pillar.get("_errors"):
        return None
    announce(f"the top file from {source_name(opts)}, which is slow or down")
    try:
        with salt.fileclient.get_file_client(opts) as client, rereading():
            top = read_top(opts, pillar, client)
    except SaltException as exc:
        raise CommandExecutionError(f"{source_name(opts)}: {exc}") from exc
    if top.fault:
        raise CommandExecutionError(top.fault)
    return top.environments


def _load(opts: Opts, proxy: LazyLoader | None, question: Question, names: list[str]) -> Verdict:
    trials = try_loading(opts, proxy, names)
    unmet = Modules(opts["extension_modules"]).unmet(question.names, trials)
    return Verdict(trials=trials, unmet=unmet)
