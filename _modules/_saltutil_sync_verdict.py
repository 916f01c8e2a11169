"""What a sync asks about new code, what it learns, and the one rule by which it refuses a module.

Waiting syncs, their dry runs, guarded highstates and the master's own sync all use these.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ._saltutil_core_data import Compiled, Grains, View
from ._saltutil_core_faults import Fault
from ._saltutil_core_reading import Reading
from ._saltutil_salt_trial import Trial


class Baseline(NamedTuple):
    """The code that a push is measured against."""

    folder: str
    pushed: Sequence[str] = ()  # The synced names that the push adds or changes.
    in_rollout: bool = False
    is_recorded: bool = False  # It is the code of the last good rollout, and not the live code.
    working: Collection[str] = ()  # Modules that worked then, by the data of that time.


class Question(NamedTuple):
    """What is to be found out about a candidate."""

    forms: Sequence[str] = ()  # The module types that are synced.
    names: Sequence[str] = ()  # The synced names that expect has.
    matches: Sequence[str] = ()
    force_grains: bool = False
    grains: Grains | None = None  # If given, they stand in for those that the code would read.
    views: Sequence[View] = ()  # The pillars, if the function has any. The first one is judged by.
    clean_cache: bool = False
    allows_old_pillar_errors: bool = (
        False  # A pillar that has the very errors of the held one is no fault.
    )
    # If not, nothing is compiled unless a grain, a module or an unmet name may depend on it.
    must_compile: bool = True
    compiled: Compiled | None = None  # From an earlier candidate. It holds for the same grains.
    environments: list[str] | None = None  # Those of the plan, if it is the top file that chooses.
    top_may_be_stale: bool = False  # The top file is to be read even if the data are as they were.
    returns_pillar: bool = True  # A large one takes seconds to hand back from the child process.
    compiles_for_new_grains: bool = False  # Without must_compile, new grains are a reason too.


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


def is_fault(now: Trial, before: Trial | None, pushed: bool) -> bool:
    """Tell whether a module that does not load is a reason to refuse. A new one has no *before*.

    It is if it loaded before, and would now raise or lack an import. And it is if it raises, and
    this push adds or changes it. One that declines never is, nor is one that was broken already.
    """
    would_be_lost = before is not None and before.reason is None
    if now.raises:
        return would_be_lost or pushed
    return would_be_lost and now.lacks_import
