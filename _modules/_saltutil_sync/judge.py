"""Judge code, grains and pillar together, as they would be, before any of them is live.

Waiting syncs, their dry runs, guarded highstates and the master's own sync all come here. The judge
takes a preview (``_saltutil_preview.py``) in a child process that has only the new code, and has
that child load each module too (``trial.py``):

1. First without a compile, by the pillar that the minion has. The master targets by what it
   compiled last, so whatever no pillar could cure is refused before any compile.
2. Then with the new pillar. If the top file chooses other environments by that, the plan is
   outdated. The modules are loaded again only if one of them has read the pillar.

A module that does not load is then tried with the code from before the push, to learn whether it
worked there. ``is_fault`` has the rule.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from salt.exceptions import CommandExecutionError
from salt.loader.lazy import LazyLoader

from .._saltutil_child import Timeout, Tree
from .._saltutil_data import Opts, differs
from .._saltutil_errors import Failure, Fault
from .._saltutil_grains import READING_GRAINS, SOURCES, Reading
from .._saltutil_preview import Compiled, Question, grains_for_job, look_ahead, with_data
from .._saltutil_protocol import Request
from .engine import Sync
from .record import Baseline, note_proven_modules, proven_modules
from .top import Top, chosen_environments
from .trial import (
    NOT_FOR_MINIONS,
    Module,
    Modules,
    Trial,
    changes_own_files,
    own_faults,
    try_loading,
)

log = logging.getLogger(__name__)

_OLD_CODE = "the modules as they were before the push"


def is_fault(now: Trial, before: Trial | None, pushed: bool) -> bool:
    """Tell whether a module that does not load is a reason to refuse. A new one has no *before*.

    It is if it loaded before, and would now raise or lack an import. And it is if it raises, and
    this push adds or changes it. One that declines never is. Nor is one that was broken already,
    and that this push leaves alone.
    """
    would_be_lost = before is not None and before.reason is None
    if now.raises:
        return would_be_lost or pushed
    return would_be_lost and now.lacks_import


class Verdict(NamedTuple):
    """A preview, and what the new code does with its data."""

    faults: Sequence[Fault] = ()
    data: Compiled | None = None  # None unless all that the function refreshes was fetched.
    unmet: Sequence[str] = ()
    reading: Reading = Reading({})
    environments: list[str] | None = None  # What the top file chooses, if it was read.
    trials: Mapping[str, Trial] = {}
    newly_not_loaded: Sequence[str] = ()

    @property
    def broken(self) -> list[str]:
        return sorted(name for name, trial in self.trials.items() if trial.raises)

    @property
    def working(self) -> list[str]:
        """Name the modules that work, and that other grains or another pillar could break."""
        passed = [name for name, trial in self.trials.items() if not trial.reason]
        return [name for name in passed if self.trials[name].reads or name.startswith("grains.")]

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


class Judge:
    """Judges the code in *tree* against *baseline*. The module types in *forms* are synced."""

    def __init__(
        self, tree: Tree, forms: Collection[str], baseline: Baseline, on_master: bool = False
    ) -> None:
        self.tree = tree
        self._forms = forms
        self._baseline = baseline
        self._on_master = on_master
        self._opts = tree.opts
        self._modules = Modules(tree.folder)
        self._baseline_trials: dict[str, Trial] = {}
        # These were seen to load without a look at grains or pillar, so they will do so again
        # until a file changes. Otherwise each sync of an unchanged tree would load all modules.
        self._proven = proven_modules(self._opts) if tree.is_live else set()
        if baseline.in_rollout:
            # A grain may raise by the new pillar. If a plain refresh has lost it already, the
            # daemon's own refresh would see nothing wrong.
            self._proven = {name for name in self._proven if not name.startswith("grains.")}

    def has_modules_to_try(self, names: Sequence[str]) -> bool:
        return bool(names or self._baseline.pushed or self._untried(()))

    def verdict(
        self,
        question: Question,
        names: Sequence[str] = (),
        top: Top | None = None,
        must_compile: bool = True,
    ) -> Verdict:
        """Answer *question*. This runs the code, changes no live file, and raises only at timeout.

        *names* are the modules in ``expect``. *top* is what the top file has chosen, if it has.
        Without *must_compile*, the pillar is compiled only if the verdict may depend on it.
        """
        try:
            verdict = self._verdict(question, names, top, must_compile)
            if top and self._may_leave_a_broken_branch(question, top, verdict):
                by_live_code = self._examine(self.tree.at(None), question, [], top)
                if by_live_code.environments not in (None, top.environments):
                    return by_live_code
        except Timeout:
            raise
        except CommandExecutionError as exc:
            return Verdict(Failure.of(exc).faults)
        return verdict

    def warn_of(self, verdict: Verdict) -> None:
        """Log the modules that do not load, and that are no reason to refuse the push."""
        for name in verdict.broken:
            fault = self._fault(name, verdict.trials[name])
            log.warning("Going on, because it was broken before: %s", fault.text)
        for name in verdict.newly_not_loaded:
            if (trial := verdict.trials[name]).lacks_import:
                path = self._modules[name].path
                log.warning("%s is synced, but does not load here: %s", path, trial.reason)

    def remember(self, verdict: Verdict, sync: Sync) -> None:
        """Note what is proven, once *sync* has made this the live code."""
        proven = {name for name, trial in verdict.trials.items() if trial == Trial()}
        if proven and not sync.errors:
            note_proven_modules(self._opts, proven | self._proven, sync.workspace.stamp)

    def _verdict(
        self, question: Question, names: Sequence[str], top: Top | None, must_compile: bool
    ) -> Verdict:
        tree = self.tree
        if changes_own_files(self._baseline.folder, tree.folder):
            faults = tree.run(own_faults, waiting_for="the new saltutil-wait to load")
            if faults:
                return Verdict(faults)
        modules = self._untried(names)
        # Step 1 stands apart only where it can spare a compile.
        if not question.views or (must_compile and tree.is_live):
            return self._weighed(self._examine(tree, question, modules, top), names)

        first = self._examine(tree, question._replace(views=(), matches=(), branch=None), modules)
        faults = [] if first.reading.may_need_new_pillar else list(first.faults)
        first = first._replace(faults=faults, data=None)
        # A module that has read no data will do the same by any pillar. But if it has failed in
        # its __virtual__, that may come of another module which needs the new pillar to load.
        settled = {name: trial for name, trial in first.trials.items() if not trial.reads}
        certain = {name: trial for name, trial in settled.items() if trial.is_final}
        if self._weighed(first._replace(trials=certain), names).faults:
            return self._weighed(first._replace(trials=settled), names)

        has_new_grains = differs("grains", self._opts["grains"], first.reading.grains)
        is_unmet = self._modules.unmet(names, first.trials)
        if not (must_compile or first.needs_pillar or has_new_grains or is_unmet):
            return self._weighed(first, names)
        if not first.needs_pillar:
            settled = dict(first.trials)
            modules = []
        second = self._examine(tree, question._replace(reading=first.reading), modules, top)
        return self._weighed(second._replace(trials={**settled, **second.trials}), names)

    def _may_leave_a_broken_branch(self, question: Question, top: Top, verdict: Verdict) -> bool:
        """Tell whether the new pillar might take the minion away from the code that is refused.

        The old pillar has chosen a branch whose code is broken, so the trial has stopped before it
        read the top file by the new one. No change of pillar could get the minion off that branch.
        """
        has_stopped = verdict.faults and not verdict.data and not self.tree.is_live
        pillar_is_broken = any(fault.kind == "pillar" for fault in verdict.faults)
        in_a_branch = top.environments != ["base"]
        return bool(has_stopped and in_a_branch and question.views and not pillar_is_broken)

    def _untried(self, names: Sequence[str]) -> list[Module]:
        """Return the modules that need a trial. A changed file may break a module of any type."""
        needed = self._modules.deciding(names)
        for key, module in self._modules.items():
            if key not in self._proven and (module.form in self._forms or not self.tree.is_live):
                needed.add(key)
        modules = [self._modules[key] for key in sorted(needed)]
        return [each for each in modules if self._on_master or each.form not in NOT_FOR_MINIONS]

    def _examine(
        self, tree: Tree, question: Question, modules: list[Module], top: Top | None = None
    ) -> Verdict:
        if tree.lacks_proxy and question.reading is None:
            question = question._replace(reading=self._grains_with_proxy(tree, question))
        verdict = tree.run(examine, question, modules, top, waiting_for=READING_GRAINS)
        if verdict.reading.blamed and self._learn_about_live_grains():
            question = question._replace(reading=None)
            return tree.run(examine, question, modules, top, waiting_for=READING_GRAINS)
        return verdict

    def _grains_with_proxy(self, tree: Tree, question: Question) -> Reading:
        """Read the grains with the live code, which alone has the proxy's connection."""
        if not tree.is_live:
            return Reading(dict(self._opts["grains"]))
        grains_only = Question(question.request)
        reading = tree.run_with_proxy(look_ahead, grains_only, waiting_for=READING_GRAINS).reading
        return Reading(reading.grains, reading.certain_fault)

    def _learn_about_live_grains(self) -> bool:
        """Find out which module gives which grain now, unless that is known. Tell if it is news.

        Without it, the grains of a module that is retired would be blamed on any that is broken.
        """
        if self.tree.is_live or self._opts.get(SOURCES):
            return False
        live = self.tree.at(None).run(look_ahead, Question(Request()), waiting_for=READING_GRAINS)
        if live.faults or not live.reading.sources:
            return False
        self._opts[SOURCES] = live.reading.sources
        return True

    def _weighed(self, verdict: Verdict, names: Sequence[str]) -> Verdict:
        """Decide which of the modules that do not load are new, and which of them are faults."""
        trials = {
            name: trial
            for name, trial in verdict.trials.items()
            if not self._may_be_unfair(self._modules[name], trial)
        }
        failing = {name: trial for name, trial in trials.items() if trial.reason}
        before = self._trials_before(failing, verdict)
        pushed = self._modules.deciding(self._baseline.pushed)
        # The fault about lost grains names these already.
        named = {f"grains.{each.module}" for each in verdict.reading.blamed if verdict.faults}
        faults = self._modules.syntax_faults(self._baseline.pushed)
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
            unmet=[*self._modules.unmet(names, trials), *verdict.unmet],
            newly_not_loaded=newly_not_loaded,
        )

    def _may_be_unfair(self, module: Module, trial: Trial) -> bool:
        """Tell whether a ``__virtual__`` may have raised only for lack of what it will be given."""
        if self.tree.lacks_proxy or module.form in NOT_FOR_MINIONS:
            return trial.raises and trial.imported
        return self._on_master and trial.may_lack_data

    def _trials_before(self, failing: dict[str, Trial], verdict: Verdict) -> dict[str, Trial]:
        """Tell how the *failing* modules did before the push. A new module has no trial."""
        by_data = [name for name in failing if failing[name].reads]
        has_read_news = by_data and (verdict.data is None or _is_news(verdict.data, self._opts))
        before = failing  # With the same code and data, each has failed in the same way before.
        if self._baseline.folder != self.tree.folder or has_read_news:
            before = self._try_baseline(failing)
        # The data that they worked by may be gone too, if a plain refresh has come first.
        return {**before, **{name: Trial() for name in by_data if name in self._baseline.working}}

    def _try_baseline(self, failing: dict[str, Trial]) -> dict[str, Trial]:
        known = self._baseline_trials
        in_a_grain = {name: trial for name, trial in failing.items() if trial.in_a_grain}
        if not self._baseline.is_recorded:
            # Then the minion's own grains show what such a one would lose: see is_to_blame.
            known.update(in_a_grain)
        held = Modules(self._baseline.folder)
        untried = [held[name] for name in failing if name in held and name not in known]
        tree = self.tree.at(self._baseline.folder)
        if any(module.key in in_a_grain for module in untried):
            question = Question(Request())
            known.update(tree.run(examine, question, untried, None, waiting_for=_OLD_CODE).trials)
        elif untried:
            known.update(tree.run(try_loading, untried, waiting_for=_OLD_CODE))
        return known

    def _fault(self, name: str, trial: Trial) -> Fault:
        path = self._modules[name].path
        if trial.lacks_import:
            return Fault(f"{path} used to load, but would fail to import: {trial.reason}", "file")
        return Fault(f"{path} {trial.reason}", "file")


# The child process.


def examine(
    opts: Opts, proxy: LazyLoader | None, question: Question, modules: list[Module], top: Top | None
) -> Verdict:
    """Take the preview, read the top file by it, and load *modules* with its data."""
    verdict = Verdict(**look_ahead(opts, proxy, question)._asdict())
    reading = verdict.reading
    if verdict.faults and not reading.fault:  # The pillar is broken.
        return verdict
    # With broken grains the modules are tried even so, to name all that is wrong in one round.
    future = with_data(opts, verdict.data or Compiled(grains_for_job(reading.grains, opts), [], {}))
    # A top file that has failed may have lacked one of the new modules.
    if top and verdict.data and (top.fault or _is_news(verdict.data, opts)):
        verdict = verdict._replace(environments=chosen_environments(future))
        if verdict.environments not in (None, top.environments):
            return verdict

    trials = try_loading(future, proxy, modules, reading.reads_pillar)
    reads = ("pillar",) if reading.reads_pillar else ()
    for each in reading.losing_no_grain:  # Such a module loads, but one of its functions raises.
        name = f"grains.{each.module}"
        if each.in_a_grain and name in trials:
            trials[name] = Trial(each.message, raises=True, reads=reads, in_a_grain=True)
    return verdict._replace(trials=trials)


def _is_news(data: Compiled, opts: Opts) -> bool:
    """Tell whether the grains, or the pillar that is judged by, differ from those in *opts*."""
    if differs("grains", opts.get("grains"), data.grains):
        return True
    return data.judged_by is not None and differs("pillar", opts.get("pillar"), data.judged_by)
