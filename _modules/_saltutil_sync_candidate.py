"""Judge code, grains and pillar together, as they would be, before any of them is live.

All of it happens in child processes that have only the candidate's code:

1. Read the grains and load the modules, by the pillar that the minion has. The master targets by
   what it compiled last, so whatever no pillar could cure is refused before any compile.
2. Compile the pillar, and go round again while that changes a grain.
3. Read the top file by both. If it now chooses other environments, stop: the plan is outdated.
4. If the pillar matters to any module, load them again. Check the conditions of ``expect``.

A module that does not load is then tried with the live code, to learn whether that is a loss.
``is_fault`` has the rule.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import salt.fileclient
import salt.version
from salt.exceptions import CommandExecutionError, SaltException
from salt.loader.lazy import LazyLoader

from ._saltutil_core_changes import SUFFIXES, code_stamp, differs, read_note, write_note
from ._saltutil_core_faults import Failure, Fault, syntax_error
from ._saltutil_core_protocol import Grains, Opts, Pillar
from ._saltutil_core_timebox import Timeout, announce
from ._saltutil_salt_code import NOT_FOR_MINIONS, Module, Tree, Trial, try_loading
from ._saltutil_salt_grains import SOURCES, Reading, Settling, read_grains
from ._saltutil_salt_loader import copy_opts, unmet_matches
from ._saltutil_salt_master import (
    Compiled,
    as_secret,
    compile_views,
    grains_for_job,
    settle,
    source_name,
)
from ._saltutil_salt_stack import View
from ._saltutil_salt_top import read_top, rereading
from ._saltutil_sync_engine import loaded_as, loaders_folder, module_name
from ._saltutil_sync_install import live_files

log = logging.getLogger(__name__)

READING_GRAINS = "this job's grains"
_SENDING_NEW_GRAINS = "a compile from the new grains"


class Question(NamedTuple):
    """What is to be found out about a candidate."""

    forms: Sequence[str] = ()  # The module types that are synced.
    pushed: Sequence[str] = ()  # The synced names that the push adds or changes.
    names: Sequence[str] = ()  # The synced names that expect has.
    matches: Sequence[str] = ()
    force_grains: bool = False
    grains: Grains | None = None  # If given, they stand in for those that the code would read.
    views: Sequence[View] = ()  # The pillars, if the function has any. The first one is judged by.
    clean_cache: bool = False
    lenient: bool = False  # A pillar that has the very errors of the held one is no fault.
    # If not, nothing is compiled unless a grain, a module or an unmet name may depend on it.
    must_compile: bool = True
    compiled: Compiled | None = None  # From an earlier candidate. It holds for the same grains.
    environments: list[str] | None = None  # Those of the plan, if it is the top file that chooses.
    doubts_top: bool = False  # The top file is to be read even if the data are as they were.
    returns_pillar: bool = True  # A large one takes seconds to hand back from the child process.
    top_reads_grains: bool = False  # New grains are a reason to compile, and to read it by both.


class Verdict(NamedTuple):
    """What was found out."""

    faults: Sequence[Fault] = ()
    # The grains, and each view's pillar. None unless all that the function refreshes was fetched.
    data: Compiled | None = None
    environments: list[str] | None = None  # What the top file chooses, if it was read.
    trials: Mapping[str, Trial] = {}
    unmet: Sequence[str] = ()
    newly_not_loaded: Sequence[str] = ()
    reading: Reading = Reading({})
    has_new_data: bool = True  # False only if it was seen to be that which the minion holds.

    @property
    def broken(self) -> list[str]:
        return sorted(name for name, trial in self.trials.items() if trial.raises)

    @property
    def needs_pillar(self) -> bool:
        """Tell whether another pillar could lead to another verdict."""
        by_a_module = any("pillar" in trial.reads for trial in self.trials.values())
        return by_a_module or self.reading.reads_pillar

    def not_loaded(self, forms: Collection[str]) -> dict[str, str]:
        """Give the reasons of the modules of *forms* that do not load, and of all that are new."""
        return {
            name: trial.reason
            for name, trial in self.trials.items()
            if trial.reason and (name.partition(".")[0] in forms or name in self.newly_not_loaded)
        }


def is_fault(now: Trial, before: Trial | None, pushed: bool) -> bool:
    """Tell whether a module that does not load is a reason to refuse. A new one has no *before*.

    It is if it loads now, and would raise or lack an import. And it is if it raises, and this push
    adds or changes it. One that declines never is, and nor is one that was broken already.
    """
    # What a grain that raises would lose is weighed by the grains themselves.
    would_be_lost = before is not None and before.reason is None and not now.in_a_grain
    if now.raises:
        return would_be_lost or pushed
    return would_be_lost and now.lacks_import


class Modules(dict[str, Module]):
    """The modules that Salt's loaders would find in a folder of synced code, by their keys."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        # By their synced names, the files that no loader runs, but that other code can import.
        self._parts: dict[str, str] = {}
        # For each synced name, the module whose loading decides. A helper has its package's.
        self._deciders: dict[str, str] = {}
        for path in live_files(folder):
            self._add(path)

    def deciding(self, names: Sequence[str]) -> set[str]:
        """Return the modules that have to load for the synced *names* to be there."""
        return self.keys() & {self._deciders.get(name, "") for name in names}

    def unmet(self, names: Sequence[str], trials: Mapping[str, Trial]) -> list[str]:
        """Return those of *names* that are missing or do not load, each with the reason."""
        unmet = []
        for name in names:
            if name not in self._deciders:
                unmet.append(f"{name} (not on the minion)")
            elif reason := trials.get(self._deciders[name], Trial()).reason:
                unmet.append(f"{name} ({reason})")
            else:
                unmet += [f"{name} ({fault.text})" for fault in self.syntax_faults([name])]
        return unmet

    def syntax_faults(self, names: Sequence[str]) -> list[Fault]:
        """Check the parts of packages among *names*. Some are imported only when they are used."""
        faults = []
        for path in filter(None, map(self._parts.get, names)):
            if error := syntax_error(f"_{path}", os.path.join(self._folder, path)):
                faults.append(Fault(error, "file"))
        return faults

    def _add(self, path: str) -> None:
        folder, relative = loaders_folder(path)
        if name := loaded_as(relative):
            module = Module(folder, name, f"_{path}")
            self[module.key] = module
            self._deciders[module.key] = module.key
            self._deciders[module_name(path)] = module.key
        elif relative.endswith(SUFFIXES):
            package = Module(folder, relative.partition("/")[0].partition(".")[0], "")
            self._deciders.setdefault(module_name(path), package.key)
            if self._is_importable(folder, relative):
                self._parts[module_name(path)] = path

    def _is_importable(self, folder: str, relative: str) -> bool:
        """Tell code from the data of a package, such as ``pack/templates/conf.py``."""
        parts = relative.removesuffix(".py").split("/")
        marker = os.path.join(self._folder, folder, *parts[:-1], "__init__.py")
        return all(map(str.isidentifier, parts)) and (len(parts) <= 2 or os.path.isfile(marker))


class Candidate:
    """The code in *tree*, which is the live code if no file changes."""

    def __init__(self, tree: Tree, on_master: bool = False) -> None:
        self.tree = tree
        self._on_master = on_master
        self._opts = tree.opts
        self._live_trials: dict[str, Trial] = {}

    # These three read the folder, which most refreshes have no need of.

    @functools.cached_property
    def _modules(self) -> Modules:
        return Modules(self.tree.folder)

    @functools.cached_property
    def _stamp(self) -> str:
        return code_stamp(self.tree.folder)

    @functools.cached_property
    def _proven(self) -> set[str]:
        """Name the modules that were seen to load without a look at grains or pillar.

        They will do so again until a file changes, so they need no trial.
        """
        if not self.tree.is_live:
            return set()
        return set(read_note(self._opts, "loaded").get(_note_key(self._stamp), ()))

    @property
    def has_sent_other_grains(self) -> bool:
        """The master targets by the grains of its last compile, even if that was only a trial."""
        return _SENDING_NEW_GRAINS in self.tree.activities

    def untried(self, forms: Collection[str], names: Sequence[str] = ()) -> list[Module]:
        """Return the modules that need a trial. A changed file may break a module of any type."""
        if self.tree.is_live and not forms and not names:
            return []
        needed = self._modules.deciding(names)
        for key, module in self._modules.items():
            if key not in self._proven and (module.form in forms or not self.tree.is_live):
                needed.add(key)
        modules = [self._modules[key] for key in sorted(needed)]
        return [each for each in modules if self._on_master or each.form not in NOT_FOR_MINIONS]

    def judge(self, question: Question) -> Verdict:
        """Answer *question*. This changes nothing, and raises only at the deadline."""
        try:
            if self.tree.lacks_proxy and question.grains is None:
                question = question._replace(grains=self._grains_with_proxy(question))
            return self._judge(question)
        except Timeout:
            raise
        except CommandExecutionError as exc:
            return Verdict(faults=Failure.of(exc).faults)

    def remember(self, verdict: Verdict, stamp: str | None = None) -> None:
        """Once this is the live code, log what is broken in it, and note what was proven.

        *stamp* is that after an install.
        """
        for name in verdict.broken:
            fault = self._fault(name, verdict.trials[name])
            log.warning("Going on, because it is no loss: %s", fault.text)
        proven = {name for name, trial in verdict.trials.items() if trial == Trial()}
        if proven:
            key = _note_key(stamp or self._stamp)
            write_note(self._opts, "loaded", {key: sorted(proven | self._proven)})

    def _judge(self, question: Question) -> Verdict:
        modules = self.untried(question.forms, question.names)
        # Step 1 stands apart only where it can spare a compile.
        if not question.views or (question.must_compile and self.tree.is_live):
            return self._weighed(self._examine(question, modules), question)

        without_pillar = question._replace(views=(), matches=(), environments=None)
        first = self._examine(without_pillar, modules)._replace(data=None, has_new_data=True)
        first = first._replace(faults=[] if first.reading.curable else first.faults)
        settled = {name: trial for name, trial in first.trials.items() if not trial.reads}
        certain = {name: trial for name, trial in settled.items() if trial.is_final}
        if self._weighed(first._replace(trials=certain), question).faults:
            return self._weighed(first._replace(trials=settled), question)

        unmet = self._modules.unmet(question.names, first.trials)
        may_move = question.top_reads_grains and differs(
            "grains", self._opts["grains"], first.reading.grains
        )
        if not (question.must_compile or first.needs_pillar or unmet or may_move):
            return self._weighed(first, question)
        if not first.needs_pillar:
            settled = dict(first.trials)
            modules = []
        second = self._examine(question, modules, first.reading)
        return self._weighed(second._replace(trials={**settled, **second.trials}), question)

    def _examine(
        self, question: Question, modules: list[Module], reading: Reading | None = None
    ) -> Verdict:
        verdict = self.tree.run(_examine, question, modules, reading, waiting_for=READING_GRAINS)
        if verdict.reading.blamed and self._learn_about_live_grains():
            return self.tree.run(_examine, question, modules, None, waiting_for=READING_GRAINS)
        return verdict

    def _grains_with_proxy(self, question: Question) -> Grains:
        """Read the grains with the live code, which alone has the proxy's connection."""
        if not self.tree.is_live:
            return dict(self._opts["grains"])
        arguments = self._opts.get("pillar") or {}, question.force_grains
        reading = self.tree.run_with_proxy(read_grains, *arguments, waiting_for=READING_GRAINS)
        if reading.incurable_fault:
            raise Failure([reading.incurable_fault])
        return reading.grains

    def _learn_about_live_grains(self) -> bool:
        """Find out which module gives which grain now, unless that is known. Tell if it is news.

        Without it, the grains of a module that is retired would be blamed on any that is broken.
        """
        if self.tree.is_live or self._opts.get(SOURCES):
            return False
        pillar = self._opts.get("pillar") or {}
        live = self.tree.live().run(read_grains, pillar, True, True, waiting_for=READING_GRAINS)
        if live.fault or not live.sources:
            return False
        self._opts[SOURCES] = live.sources
        return True

    def _weighed(self, verdict: Verdict, question: Question) -> Verdict:
        """Decide which of the modules that do not load are new, and which of them are faults."""
        trials = {
            name: trial
            for name, trial in verdict.trials.items()
            if not self._may_be_unfair(self._modules[name], trial)
        }
        failing = {name: trial for name, trial in trials.items() if trial.reason}
        before = self._trials_before(failing, verdict)
        pushed = self._modules.deciding(question.pushed)
        named = {f"grains.{each.module}" for each in verdict.reading.blamed if verdict.faults}
        faults = self._modules.syntax_faults(question.pushed)
        newly_not_loaded = []
        for name, trial in failing.items():
            if is_fault(trial, before.get(name), name in pushed) and name not in named:
                faults.append(self._fault(name, trial))
            is_news = name in pushed if trial.in_a_grain else not before.get(name, Trial()).reason
            if is_news:
                newly_not_loaded.append(name)
        return verdict._replace(
            faults=[*faults, *verdict.faults],
            trials=trials,
            unmet=[*self._modules.unmet(question.names, trials), *verdict.unmet],
            newly_not_loaded=newly_not_loaded,
        )

    def _may_be_unfair(self, module: Module, trial: Trial) -> bool:
        """Tell whether a ``__virtual__`` may have raised only for lack of what it will be given."""
        if self.tree.lacks_proxy or module.form in NOT_FOR_MINIONS:
            return trial.raises and trial.imported
        return self._on_master and trial.may_lack_data

    def _trials_before(self, failing: dict[str, Trial], verdict: Verdict) -> dict[str, Trial]:
        """Try the *failing* modules as the minion has them now. A new module has no trial."""
        if self.tree.is_live and not any(trial.reads for trial in failing.values()):
            return failing
        if self.tree.is_live and not verdict.has_new_data:
            return failing
        live = self.tree.live()
        held = Modules(live.folder)
        untried = [held[name] for name in failing if name in held and name not in self._live_trials]
        if untried:
            self._live_trials.update(live.run(try_loading, untried, waiting_for="the live modules"))
        return self._live_trials

    def _fault(self, name: str, trial: Trial) -> Fault:
        path = self._modules[name].path
        if trial.lacks_import:
            return Fault(f"{path} loads now, but would fail to import: {trial.reason}", "file")
        return Fault(f"{path} {trial.reason}", "file")


def _note_key(stamp: str) -> str:
    return f"proven for {stamp} {salt.version.__version__} {sys.hexversion}"


def _is_news(data: Compiled, opts: Opts) -> bool:
    """Tell whether the grains, or the pillar that is judged by, differ from those in *opts*."""
    if differs("grains", opts.get("grains"), data.grains):
        return True
    return any(differs("pillar", opts.get("pillar"), pillar) for pillar in data.pillars[:1])


# All that follows runs in the child process.


def _examine(
    opts: Opts,
    proxy: LazyLoader | None,
    question: Question,
    modules: list[Module],
    reading: Reading | None,
) -> Verdict:
    """Take the steps that *question* has. The *reading* of step 1 may be in hand."""

    def read(pillar: Pillar) -> Reading:
        if question.grains is not None:
            return Reading(question.grains)
        announce(READING_GRAINS)
        return read_grains(opts, proxy, pillar, question.force_grains, on_trial=True)

    def compile_from(grains: Grains) -> Compiled:
        return _compile(opts, question, grains)

    settling = Settling(read, opts.get("pillar") or {}, reading)
    data = Compiled(grains_for_job(settling.reading.grains, opts), [], {})
    if question.views and not settling.reading.incurable_fault:
        try:
            data = settle(opts, settling, compile_from, question.lenient)
        except Failure as exc:
            return Verdict(faults=exc.faults, reading=settling.reading)
    reading = settling.reading
    future = _with_data(opts, data)
    if reading.fault:  # The modules are tried even so, to name all that is wrong in one round.
        return Verdict(
            [reading.fault],
            trials=_load(future, proxy, modules, reading),
            reading=reading,
        )

    has_new_data = _is_news(data, opts)
    environments = None
    if question.environments is not None and (question.doubts_top or has_new_data):
        environments = _environments(future)
    if environments not in (None, question.environments):
        return Verdict(data=data, environments=environments)
    # Only a move or a doubt leads to another candidate, which could do without its own compile.
    if not question.returns_pillar and not question.doubts_top:
        data = Compiled(data.grains, [], {})
    return Verdict(
        data=data,
        has_new_data=has_new_data,
        environments=environments,
        trials=_load(future, proxy, modules, reading),
        unmet=unmet_matches(future, list(question.matches)),
        reading=reading,
    )


def _compile(opts: Opts, question: Question, grains: Grains) -> Compiled:
    earlier = question.compiled
    # A masterless pillar can also change with the synced code.
    remote = opts["file_client"] != "local"
    if earlier and remote and not differs("grains", earlier.grains, grains):
        return earlier
    if differs("grains", opts["grains"], grains):
        announce(_SENDING_NEW_GRAINS)
    announce(f"this job's pillar from {source_name(opts)}, which is slow or down")
    return compile_views(opts, grains, list(question.views), question.clean_cache)


def _with_data(opts: Opts, data: Compiled) -> Opts:
    future = copy_opts(opts, grains=data.grains)
    if data.pillars:
        future["pillar"] = as_secret(opts, data.pillars[0])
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


def _load(
    opts: Opts, proxy: LazyLoader | None, modules: list[Module], reading: Reading
) -> dict[str, Trial]:
    """Try *modules*. One of the grains has not passed if one of its functions has raised."""
    trials = try_loading(opts, proxy, modules, reading.reads_pillar)
    reads = ("pillar",) if reading.reads_pillar else ()
    for each in reading.harmless:
        name = f"grains.{each.module}"
        if each.in_a_grain and name in trials:
            trials[name] = Trial(each.message, raises=True, reads=reads, in_a_grain=True)
    return trials
