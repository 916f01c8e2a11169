"""What a rollout tells people and programs: a line for each minion, the summary and the result."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ._rollout_arguments import Share
from ._rollout_delivery import is_own_module
from ._rollout_replies import mapping_under, names_under, refused_modules, some
from ._rollout_steps import MinionOutcome, Status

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
_STILL_SERVED = "The master still serves this push. If it is the cause, fix or revert it"
_UNGUARDED = "A highstate will install its modules on any minion that lacks saltutil.keep_last_good"

Result = dict[str, object]
Groups = Mapping[Status, Mapping[str, MinionOutcome]]


class Report:
    """What a rollout has found. Each step fills its part in, so an error loses none of it."""

    def __init__(self) -> None:
        self.test = False
        self.max_down = Share(0)
        self.outcomes: Mapping[str, MinionOutcome] = {}
        # By minion, all that has changed there, also if it has failed afterwards.
        self.changes: Mapping[str, Mapping[str, object]] = {}
        self.then: dict[str, list[dict[str, object]]] | None = None
        self.master: Mapping[str, Sequence[str]] = {"synced": [], "removed": []}
        self.release = ""  # Of the saltutil-wait that the master has synced.
        self.master_refused = False
        self.broken_on_master: Sequence[str] = ()
        self.left_out_on_master: Sequence[str] = ()
        self.without_record: list[str] = []  # Those that have no record of a good rollout.
        self.revisions: list[dict[str, object]] = []
        self.warnings: list[str] = []
        self.stopped: str | None = None
        self.error: str | None = None

    def result(self) -> Result:
        """Build the result. In a success, some minions ended well, and any others may be down."""
        good: Status = "pending" if self.test else "live"
        groups: dict[Status, dict[str, MinionOutcome]] = {status: {} for status in _WORDS}
        for minion, outcome in self.outcomes.items():
            groups[outcome.status][minion] = outcome
        if not self.outcomes:
            self.error = self.error or "no minion matches the target"
        if not groups["not_tried"] and not groups["unfinished"]:
            self.stopped = None  # Closing the window has stopped nothing.

        excused = min(self._down(), self.max_down.of(len(self.outcomes)))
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
        }
        result[good] = {minion: outcome.report for minion, outcome in groups[good].items()}
        for status in ("unfinished", "no_answer", "failed"):
            result[status] = {minion: each.explained() for minion, each in groups[status].items()}
        if self.then is not None:
            result["then"] = self.then
        return result

    def _down(self) -> int:
        return sum(outcome.is_down for outcome in self.outcomes.values())

    def _summary(self, groups: Groups, good: Status) -> list[str]:
        lines = []
        if self.outcomes:
            lines.append(_headline(groups, good, len(self.outcomes)))
        if self._down() and self.max_down.number:
            allowed = self.max_down.of(len(self.outcomes))
            lines.append(f"Down: {self._down()}, and max_down allows {allowed}")
        if changes := _changes(self.master, self.release):
            lines.append(
                f"Master, for this dry run: {changes}" if self.test else f"Master: {changes}"
            )
        lines += [f"Left out on the master: {each}" for each in self.left_out_on_master]
        lines += self._losses()
        lines += self._restarts()
        lines += self._states()
        broken = set(self.broken_on_master)
        for outcome in groups[good].values():
            broken.update(names_under(outcome.report, "broken"))
        if broken:
            lines.append(f"Already broken before this push: {some(sorted(broken))}")
        if self.without_record:
            lines.append(
                "No record of an earlier rollout, so compared with the modules it has now: "
                + some(self.without_record, _NAMES_IN_THE_SUMMARY)
            )
        if self.test and self.then is not None:
            lines.append("Then: not run, because of test=True")
        lines += [f"Warning: {warning}" for warning in self.warnings]
        if self.stopped:
            lines.append(f"Stopped: {self.stopped}")
        if self.master_refused or any(each.suspects_push for each in self.outcomes.values()):
            lines.append(_STILL_SERVED)
        if any(refused_modules(each.cause) for each in self.outcomes.values()):
            lines.append(_UNGUARDED)
        lines += _troubles(groups)
        if self.error:
            lines.append(f"Error: {self.error}")
        return lines

    def _losses(self) -> list[str]:
        """Name the keys that are gone. A mistake in a top file loses them without any error."""
        lines = []
        for kind, words in (("pillar", "Pillar keys"), ("grains", "Grains")):
            losers: collections.Counter[str] = collections.Counter()
            for changes in self.changes.values():
                losers.update(names_under(mapping_under(changes, "dropped"), kind))
            del losers["_errors"]  # Salt's mark on a broken pillar. It goes when that is fixed.
            if losers:
                lost = "that would be lost" if self.test else "lost"
                lines.append(f"{words} {lost}: {_on_how_many(losers)}")
        return lines

    def _restarts(self) -> list[str]:
        """Name the files whose old code runs on, such as an engine's."""
        minions: collections.Counter[str] = collections.Counter()
        for changes in self.changes.values():
            minions.update(names_under(changes, "needs_restart"))
        if not minions:
            return []
        return [f"Needs a restart: {_on_how_many(minions, limit=len(minions))}"]

    def _states(self) -> list[str]:
        if self.test and self.outcomes:
            return ["Only pillar, grains and modules were checked: states were not compared"]
        runs = []
        minions = set()
        for minion, calls in (self.then or {}).items():
            for call in calls:
                if states := mapping_under(call, "states"):
                    runs.append(states)
                    minions.add(minion)
        if not runs:
            return []
        return [f"States: {_state_counts(runs)}, on {_counted(len(minions), 'minion')}"]


def line(minion: str, outcome: MinionOutcome, then: Sequence[Mapping[str, object]] = ()) -> str:
    """Describe how one minion ended. *then* has the records of its functions."""
    if outcome.report is None:
        return f"{minion}: {_WORDS[outcome.status]}: {outcome.explained()}"
    changes = _changes(outcome.report)
    if outcome.status == "pending":
        if changes:
            return f"{minion}: pending: {changes}"
        return f"{minion}: no pillar, grain or module would change; states were not compared"
    parts = [changes] if changes else []
    if then:
        parts.append(f"passed {', '.join(map(_passed, then))}")
    return f"{minion}: live: {'; '.join(parts) or 'no changes'}"


def _passed(call: Mapping[str, object]) -> str:
    if states := mapping_under(call, "states"):
        return f"{call['function']} ({_state_counts([states])})"
    return str(call["function"])


def _state_counts(runs: Collection[Mapping[str, Any]]) -> str:
    kinds = ("succeeded", "changed", "failed")
    return ", ".join(f"{sum(run[kind] for run in runs)} {kind}" for kind in kinds)


def _on_how_many(minions: Mapping[str, int], limit: int = _NAMES_IN_THE_SUMMARY) -> str:
    """List names with their numbers of *minions*, the most widespread first."""
    names_by_count = collections.defaultdict(list)
    for name in sorted(minions):
        names_by_count[minions[name]].append(name)
    return "; ".join(
        f"{some(names_by_count[count], limit)} on {_counted(count, 'minion')}"
        for count in sorted(names_by_count, reverse=True)
    )


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _changes(report: Mapping[str, Any], release: str = "") -> str:
    parts = []
    for kind in _SHOWN:
        # A lost key comes first, so that a long list never hides it.
        dropped = report.get("dropped", {}).get(kind, [])
        names = [f"{name} (removed)" for name in dropped]
        names += [name for name in report.get(kind, ()) if name not in dropped]
        if names := _with_ours_as_one(kind, names, release):
            parts.append(f"{kind.replace('_', ' ')} {some(names)}")
    return "; ".join(parts)


def _with_ours_as_one(kind: str, names: list[str], release: str) -> list[str]:
    """Name saltutil-wait in place of its files, which are enough to bury the user's own."""
    others = [name for name in names if not is_own_module(name)]
    # An upgrade removes helpers too, and that is no news.
    is_upgrade = kind == "removed" and "modules.saltutil" not in names
    if others == names or is_upgrade:
        return others
    return [f"saltutil-wait {release}".rstrip(), *others]


def _headline(groups: Groups, good: Status, total: int) -> str:
    counts = [f"{len(groups[good])} of {total} {_WORDS[good]}"]
    if good == "pending":
        busy = [each for each in groups[good].values() if _changes(each.report or {})]
        counts.append(f"{len(busy)} with changes pending")
    for status, group in groups.items():
        if group and status != good:
            counts.append(f"{len(group)} {_WORDS[status]}")
    return "Minions: " + ", ".join(counts)


def _troubles(groups: Groups) -> list[str]:
    """List what did not end well, the failures last. Minions with one cause share an entry."""
    lines = []
    for status in ("not_tried", "unfinished", "no_answer", "failed"):
        by_cause = collections.defaultdict(list)
        for minion, outcome in groups[status].items():
            by_cause[outcome.cause].append(minion)
        for minions in by_cause.values():
            limit = _NAMES_IN_THE_SUMMARY if status == "not_tried" else len(minions)
            lines.append(f"{_WORDS[status].capitalize()}: {some(minions, limit)}")
            first = groups[status][minions[0]]
            text = first.explained()
            if first.jid and len(minions) > 1:
                text += f" of {minions[0]}"
            lines += [f"    {each}" for each in text.splitlines()]
    return lines
