"""What a rollout tells people and programs: a line for each minion, the summary and the result."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from .arguments import RolloutSettings
from .plan import Outcome, Plan, Status

_WORDS: dict[Status, str] = {
    "live": "live",
    "pending": "checked",
    "not_tried": "not tried",
    "unfinished": "unfinished",
    "no_answer": "did not answer",
    "failed": "failed",
}
# What a minion's line shows. Modules that did not load before either would bury the rest.
_SHOWN = (
    "pillar",
    "grains",
    "modules",
    "synced",
    "removed",
    "newly_not_loaded",
    "needs_restart",
    "unreachable",
)
_NAMES_IN_THE_SUMMARY = 20
# Our own files, as a sync names them. An upgrade removes the _rollout_* of release 4.0.
_OWN_MODULE = re.compile(
    r"modules\.(saltutil|_saltutil_.+)|states\.saltutil_refresh"
    r"|runners\.(saltutil_rollout|_saltutil_.+|_rollout_\w+)"
)
# A job's error is only text. If a sync has refused modules, each fault starts with its file.
# The option does not protect the modules that the master runs, and a failed download is no push.
_REFUSED_MODULE = re.compile(r"(^|[;:] )_(?!pillar/|runners/|tops/)\w+/\S+\.\w+ (?!in saltenv )")

Result = dict[str, Any]
Groups = Mapping[Status, Mapping[str, Outcome]]


class Report:
    """What a rollout has found. Each step fills its part in, so an error loses none of it."""

    def __init__(self) -> None:
        self.settings = RolloutSettings("")
        self.outcomes: Mapping[str, Outcome] = {}
        self.plans: Mapping[str, Plan] = {}  # Of the minions that have started.
        self.revisions: list[dict[str, object]] = []
        self.master: dict[str, list[str]] = {"synced": [], "removed": []}
        self.master_refused = False
        self.master_lacks_record = False
        self.broken_on_master: Sequence[str] = ()  # Modules that raise, and cost it nothing.
        self.left_out_on_master: Sequence[str] = ()  # Those of the minions that cannot load there.
        self.warnings: list[str] = []
        self.stopped: str | None = None
        self.error: str | None = None

    def result(self) -> Result:
        """Build the result. In a success, some minions ended well, and any others may be down."""
        good: Status = "pending" if self.settings.test else "live"
        groups: dict[Status, dict[str, Outcome]] = {status: {} for status in _WORDS}
        for minion, outcome in self.outcomes.items():
            groups[outcome.status][minion] = outcome
        if not self.outcomes:
            self.error = self.error or "no minion matches the target"
        if not groups["not_tried"] and not groups["unfinished"]:
            self.stopped = None  # Closing the window has stopped nothing.

        excused = min(self._down(), self.settings.max_down.of(len(self.outcomes)))
        ended_well = groups[good] and len(groups[good]) + excused == len(self.outcomes)
        retcode = int(bool(self.error) or not ended_well)
        result: Result = {
            "retcode": retcode,
            "exit_code": retcode,  # The salt.parallel_runners state reads only this one.
            "error": self.error,
            "warning": ". ".join(self.warnings) or None,
            "stopped": self.stopped,
            "master": self.master,
            "revisions": self.revisions,
            "not_tried": list(groups["not_tried"]),
            "summary": "\n".join(self._summary(groups, good)),
            good: {minion: self.plans[minion].changes() for minion in groups[good]},
        }
        for status in ("unfinished", "no_answer", "failed"):
            result[status] = {minion: each.explained() for minion, each in groups[status].items()}
        if self.settings.then:
            result["then"] = {minion: plan.then for minion, plan in self.plans.items()}
        return result

    def _down(self) -> int:
        return sum(outcome.is_down for outcome in self.outcomes.values())

    def _summary(self, groups: Groups, good: Status) -> Iterable[str]:
        settings = self.settings
        changes = [plan.changes() for plan in self.plans.values()]
        if self.outcomes:
            yield self._headline(groups, good)
        if self._down() and settings.max_down.number:
            allowed = settings.max_down.of(len(self.outcomes))
            yield f"Down: {self._down()}, and max_down allows {allowed}"
        if words := _in_words(self.master):
            yield f"Master, for this dry run: {words}" if settings.test else f"Master: {words}"
        for module in self.left_out_on_master:
            yield f"Left out on the master: {module}"

        # A mistake in a top file loses keys without any error.
        for kind, words in (("pillar", "Pillar keys"), ("grains", "Grains")):
            keys = [key for each in changes for key in each.get("dropped", {}).get(kind, ())]
            # That is Salt's mark on a broken pillar. It goes when the pillar is fixed.
            if keys := [key for key in keys if key != "_errors"]:
                lost = "that would be lost" if settings.test else "lost"
                yield f"{words} {lost}: {_on_how_many(keys, _NAMES_IN_THE_SUMMARY)}"
        if files := [name for each in changes for name in each.get("needs_restart", ())]:
            yield f"Needs a restart: {_on_how_many(files, len(files))}"
        yield from self._states()

        broken = {name for each in changes for name in each.get("broken", ())}
        if broken := broken.union(self.broken_on_master):
            yield f"Already broken before this push: {some(sorted(broken))}"
        without_record = ["the master"] if self.master_lacks_record else []
        without_record += sorted(name for name, plan in self.plans.items() if plan.lacks_record)
        if without_record:
            yield (
                "No record of an earlier rollout, so compared with the modules it has now: "
                + some(without_record, _NAMES_IN_THE_SUMMARY)
            )
        for warning in self.warnings:
            yield f"Warning: {warning}"
        if self.stopped:
            yield f"Stopped: {self.stopped}"
        if self.master_refused or any(each.suspects_push for each in self.outcomes.values()):
            yield "The master still serves this push. If it is the cause, fix or revert it"
        causes = [self.error or "", *(each.cause for each in self.outcomes.values())]
        if any(map(_REFUSED_MODULE.search, causes)):
            yield "A highstate will install it on any minion that lacks saltutil.keep_last_good"
        yield from _troubles(groups)
        if self.error:
            yield f"Error: {self.error}"

    def _headline(self, groups: Groups, good: Status) -> str:
        counts = [f"{len(groups[good])} of {len(self.outcomes)} {_WORDS[good]}"]
        if good == "pending":
            busy = [minion for minion in groups[good] if _in_words(self.plans[minion].changes())]
            counts.append(f"{len(busy)} with changes pending")
        for status, group in groups.items():
            if group and status != good:
                counts.append(f"{len(group)} {_WORDS[status]}")
        return "Minions: " + ", ".join(counts)

    def _states(self) -> Iterable[str]:
        if self.settings.test and self.outcomes:
            yield "Only pillar, grains and modules were checked: states were not compared"
        if self.settings.test and self.settings.then:
            yield "Then: not run, because of test=True"
        runs = [
            (minion, call["states"])
            for minion, plan in self.plans.items()
            for call in plan.then
            if "states" in call
        ]
        if runs:
            minions, states = zip(*runs, strict=True)
            yield f"States: {_state_counts(states)}, on {_minions(len(set(minions)))}"


def line(minion: str, outcome: Outcome, plan: Plan | None) -> str:
    """Describe how one minion ended. One that has never started has no *plan*."""
    if plan is None or outcome.status not in ("live", "pending"):
        return f"{minion}: {_WORDS[outcome.status]}: {outcome.explained()}"
    changes = _in_words(plan.changes())
    if outcome.status == "pending":
        if changes:
            return f"{minion}: pending: {changes}"
        return f"{minion}: no pillar, grain or module would change; states were not compared"
    parts = [changes] if changes else []
    if plan.then:
        parts.append(f"passed {', '.join(map(_passed, plan.then))}")
    return f"{minion}: live: {'; '.join(parts) or 'no changes'}"


def some(names: Sequence[str], limit: int = 10) -> str:
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text


def _passed(call: Mapping[str, Any]) -> str:
    if "states" in call:
        return f"{call['function']} ({_state_counts([call['states']])})"
    return str(call["function"])


def _state_counts(runs: Collection[Mapping[str, int]]) -> str:
    kinds = ("succeeded", "changed", "failed")
    return ", ".join(f"{sum(run[kind] for run in runs)} {kind}" for kind in kinds)


def _on_how_many(names: list[str], limit: int) -> str:
    """List names that come once for each minion, with their numbers, the most widespread first."""
    names_by_count = collections.defaultdict(list)
    for name, count in collections.Counter(sorted(names)).most_common():
        names_by_count[count].append(name)
    return "; ".join(
        f"{some(group, limit)} on {_minions(count)}" for count, group in names_by_count.items()
    )


def _minions(number: int) -> str:
    return "1 minion" if number == 1 else f"{number} minions"


def _in_words(changes: Mapping[str, Any]) -> str:
    parts = []
    for kind in _SHOWN:
        # A lost key comes first, so that a long list never hides it.
        dropped = changes.get("dropped", {}).get(kind, [])
        names = [f"{name} (removed)" for name in dropped]
        names += [name for name in changes.get(kind, ()) if name not in dropped]
        if names := _with_ours_as_one(kind, names):
            parts.append(f"{kind.replace('_', ' ')} {some(names)}")
    return "; ".join(parts)


def _with_ours_as_one(kind: str, names: list[str]) -> list[str]:
    """Name saltutil-wait in place of its files, which are enough to bury the user's own."""
    others = [name for name in names if not _OWN_MODULE.fullmatch(name)]
    # An upgrade removes helpers too, and that is no news.
    is_upgrade = kind == "removed" and "modules.saltutil" not in names
    if others == names or is_upgrade:
        return others
    return ["saltutil-wait", *others]


def _troubles(groups: Groups) -> Iterable[str]:
    """List what did not end well, the failures last. Minions with one cause share an entry."""
    for status in ("not_tried", "unfinished", "no_answer", "failed"):
        by_cause = collections.defaultdict(list)
        for minion, outcome in groups[status].items():
            by_cause[outcome.cause].append(minion)
        for minions in by_cause.values():
            limit = _NAMES_IN_THE_SUMMARY if status == "not_tried" else len(minions)
            yield f"{_WORDS[status].capitalize()}: {some(minions, limit)}"
            first = groups[status][minions[0]]
            text = first.explained()
            if first.jid and len(minions) > 1:
                text += f" of {minions[0]}"
            yield from (f"    {each}" for each in text.splitlines())
