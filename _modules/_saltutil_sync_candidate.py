"""Judge code, grains and pillar together, as they would be, before any of them is live.

All of it happens in child processes that have only the candidate's code:

1. Read the grains and load the modules, by the pillar that the minion has. The master targets by
   what it compiled last, so whatever no pillar could cure is refused before any compile.
2. Compile the pillar, and go round again while that changes a grain.
3. Read the top file by both. If it now chooses other environments, stop: the plan is outdated.
4. If the pillar matters to any module, load them again. Check the conditions of ``expect``.

A module that does not load is then tried with the code of the baseline, to learn whether it worked
before. ``is_fault`` in ``sync_verdict`` has the rule.
"""

from __future__ import annotations

import functools
import logging
import os
import pathlib
import sys
from collections.abc import Collection, Mapping, Sequence

import salt.version
from salt.exceptions import CommandExecutionError

from ._saltutil_core_changes import differs
from ._saltutil_core_data import Grains
from ._saltutil_core_deadline import Timeout
from ._saltutil_core_faults import Failure, Fault, syntax_error
from ._saltutil_core_files import (
    SUFFIXES,
    code_stamp,
    file_hash,
    live_files,
    loaded_as,
    loaders_folder,
    module_name,
)
from ._saltutil_core_notes import read_note, write_note
from ._saltutil_core_reading import Reading
from ._saltutil_salt_grains import READING_GRAINS, SOURCES, read_grains
from ._saltutil_salt_self_check import own_faults
from ._saltutil_salt_tree import Tree
from ._saltutil_salt_trial import NOT_FOR_MINIONS, Module, Trial, try_loading
from ._saltutil_sync_examine import examine
from ._saltutil_sync_verdict import Baseline, Question, Verdict, is_fault

log = logging.getLogger(__name__)

_OLD_CODE = "the modules as they were before the push"


class Modules(dict[str, Module]):
    """The modules that Salt's loaders would find in a folder of synced code, by their keys."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        # By their synced names, the files that no loader runs, but that other code can import.
        self._parts: dict[str, str] = {}
        # For each synced name, the module whose loading decides. A part has its package's.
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
            source = pathlib.Path(self._folder, path).read_bytes()
            if error := syntax_error(f"_{path}", source):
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
    """The code in *tree*, which is the live code if no file changes.

    Without a *baseline* it is measured against the live code, and nothing counts as pushed.
    """

    def __init__(
        self, tree: Tree, baseline: Baseline | None = None, on_master: bool = False
    ) -> None:
        self.tree = tree
        self.baseline = baseline or Baseline(tree.opts["extension_modules"])
        self._on_master = on_master
        self._opts = tree.opts
        self._baseline_trials: dict[str, Trial] = {}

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

        They will do so again until a file changes, so they need no trial. Without this, every
        waiting sync of an unchanged tree would start a process and load all custom modules.
        """
        if not self.tree.is_live:
            return set()
        proven = set(read_note(self._opts, "loaded").get(_note_key(self._stamp), ()))
        if self.baseline.in_rollout:
            # A grain may raise by the new pillar. If a plain refresh has lost it already, the
            # daemon's own refresh would see nothing wrong.
            return {name for name in proven if not name.startswith("grains.")}
        return proven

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
            if self._changes_our_own_files():
                faults = self.tree.run(own_faults, waiting_for="the new saltutil-wait to load")
                if faults:
                    return Verdict(faults)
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
            log.warning("Going on, because it was broken before: %s", fault.text)
        proven = {name for name, trial in verdict.trials.items() if trial == Trial()}
        if proven:
            key = _note_key(stamp or self._stamp)
            write_note(self._opts, "loaded", {key: sorted(proven | self._proven)})

    def _changes_our_own_files(self) -> bool:
        def ours(folder: str) -> dict[str, str | None]:
            paths = [path for path in live_files(folder) if "saltutil" in path]
            return {path: file_hash(os.path.join(folder, path), "sha256") for path in paths}

        if self.tree.folder == self.baseline.folder:
            return False
        return ours(self.tree.folder) != ours(self.baseline.folder)

    def _judge(self, question: Question) -> Verdict:
        modules = self.untried(question.forms, question.names)
        # Step 1 stands apart only where it can spare a compile.
        if not question.views or (question.must_compile and self.tree.is_live):
            return self._weighed(self._examine(question, modules), question)

        without_pillar = question._replace(views=(), matches=(), environments=None)
        first = self._examine(without_pillar, modules)._replace(data=None, has_new_data=True)
        first = first._replace(faults=[] if first.reading.may_need_new_pillar else first.faults)
        # A module that has read no data will do the same by any pillar. But if it has failed in
        # its __virtual__, that may come of another module which needs the new pillar to load.
        settled = {name: trial for name, trial in first.trials.items() if not trial.reads}
        certain = {name: trial for name, trial in settled.items() if trial.is_final}
        if self._weighed(first._replace(trials=certain), question).faults:
            return self._weighed(first._replace(trials=settled), question)

        unmet = self._modules.unmet(question.names, first.trials)
        has_new_grains = differs("grains", self._opts["grains"], first.reading.grains)
        for_the_grains = question.compiles_for_new_grains and has_new_grains
        if not (question.must_compile or first.needs_pillar or unmet or for_the_grains):
            return self._weighed(first, question)
        if not first.needs_pillar:
            settled = dict(first.trials)
            modules = []
        second = self._examine(question, modules, first.reading)
        return self._weighed(second._replace(trials={**settled, **second.trials}), question)

    def _examine(
        self, question: Question, modules: list[Module], reading: Reading | None = None
    ) -> Verdict:
        verdict = self.tree.run(examine, question, modules, reading, waiting_for=READING_GRAINS)
        if verdict.reading.blamed and self._learn_about_live_grains():
            return self.tree.run(examine, question, modules, None, waiting_for=READING_GRAINS)
        return verdict

    def _grains_with_proxy(self, question: Question) -> Grains:
        """Read the grains with the live code, which alone has the proxy's connection."""
        if not self.tree.is_live:
            return dict(self._opts["grains"])
        arguments = self._opts.get("pillar") or {}, question.force_grains
        reading = self.tree.run_with_proxy(read_grains, *arguments, waiting_for=READING_GRAINS)
        if reading.certain_fault:
            raise Failure([reading.certain_fault])
        return reading.grains

    def _learn_about_live_grains(self) -> bool:
        """Find out which module gives which grain now, unless that is known. Tell if it is news.

        Without it, the grains of a module that is retired would be blamed on any that is broken.
        """
        if self.tree.is_live or self._opts.get(SOURCES):
            return False
        pillar = self._opts.get("pillar") or {}
        live = self.tree.at(None).run(read_grains, pillar, True, True, waiting_for=READING_GRAINS)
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
        pushed = self._modules.deciding(self.baseline.pushed)
        # The fault about lost grains names these already.
        named = {f"grains.{each.module}" for each in verdict.reading.blamed if verdict.faults}
        faults = self._modules.syntax_faults(self.baseline.pushed)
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
        """Tell how the *failing* modules did before the push. A new module has no trial."""
        before = self._try_baseline(failing, verdict)
        # The data that they worked by may be gone too, if a plain refresh has come first.
        by_data = [name for name in failing if failing[name].reads]
        return {**before, **{name: Trial() for name in by_data if name in self.baseline.working}}

    def _try_baseline(self, failing: dict[str, Trial], verdict: Verdict) -> dict[str, Trial]:
        has_same_code = self.baseline.folder == self.tree.folder
        has_read_new_data = verdict.has_new_data and any(each.reads for each in failing.values())
        if has_same_code and not has_read_new_data:
            return failing
        known = self._baseline_trials
        in_a_grain = {name: trial for name, trial in failing.items() if trial.in_a_grain}
        if not self.baseline.is_recorded:
            # Then the minion's own grains show what such a one would lose. See salt_grains.
            known.update(in_a_grain)
        held = Modules(self.baseline.folder)
        untried = [held[name] for name in failing if name in held and name not in known]
        if not untried:
            return known
        tree = self.tree.at(self.baseline.folder)
        if any(module.key in in_a_grain for module in untried):
            question = Question(force_grains=True)
            known.update(tree.run(examine, question, untried, None, waiting_for=_OLD_CODE).trials)
        else:
            known.update(tree.run(try_loading, untried, waiting_for=_OLD_CODE))
        return known

    def _fault(self, name: str, trial: Trial) -> Fault:
        path = self._modules[name].path
        if trial.lacks_import:
            return Fault(f"{path} used to load, but would fail to import: {trial.reason}", "file")
        return Fault(f"{path} {trial.reason}", "file")


def _note_key(stamp: str) -> str:
    return f"proven for {stamp} {salt.version.__version__} {sys.hexversion}"
