"""Put a rollout into words and into its result. This file does no I/O."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from ._rollout_extmods import Changes
from ._rollout_window import Outcome, Status

_WORDS: dict[Status, str] = {
    "live": "live",
    "pending": "checked",
    "not_tried": "not tried",
    "unfinished": "unfinished",
    "no_answer": "did not answer",
    "failed": "failed",
}
_NAMES_IN_A_LINE = 10
_NAMES_IN_THE_SUMMARY = 20

Result = dict[str, object]


def line(minion: str, outcome: Outcome) -> str:
    """Describe how one minion ended."""
    if outcome.report is None:
        return f"{minion}: {_WORDS[outcome.status]}: {outcome.cause}"
    parts = [
        f"{kind.replace('_', ' ')} {_some(list(names), _NAMES_IN_A_LINE)}"
        for kind, names in outcome.report.items()
        if names and isinstance(names, (list, Mapping))
    ]
    if outcome.status == "pending":
        return f"{minion}: " + (f"pending: {'; '.join(parts)}" if parts else "nothing is pending")
    return f"{minion}: live: {'; '.join(parts) or 'no changes'}"


def result(
    outcomes: Mapping[str, Outcome],
    *,
    test: bool = False,
    error: str | None = None,
    stopped: str | None = None,
    master: Changes | None = None,
) -> Result:
    """Build the result. It is a success only if there are minions and each one ended well."""
    synced, removed, imported = master or Changes()
    good: Status = "pending" if test else "live"
    groups: dict[Status, dict[str, Outcome]] = {status: {} for status in _WORDS}
    for minion, outcome in outcomes.items():
        groups[outcome.status][minion] = outcome
    if not outcomes:
        error = error or "no minion matches the target"
    # Closing the window has stopped nothing if no minion was left to start.
    stopped = stopped if groups["not_tried"] or groups["unfinished"] else None
    built: Result = dict(
        retcode=int(bool(error) or len(groups[good]) < len(outcomes)),
        error=error,
        warning=None,
        stopped=stopped,
        master={"synced": list(synced), "removed": list(removed)},
        not_tried=list(groups["not_tried"]),
    )
    built[good] = {minion: outcome.report for minion, outcome in groups[good].items()}
    for status in ("unfinished", "no_answer", "failed"):
        built[status] = {minion: outcome.cause for minion, outcome in groups[status].items()}
    lines = [_headline(groups, good, len(outcomes))] if outcomes else []
    if imported:
        built["warning"] = (
            f"{_some(imported, _NAMES_IN_A_LINE)} changed, and the master's workers keep the old "
            "code of what they have loaded with 'import'. If pillar depends on it, restart the "
            "master and roll out again"
        )
        lines.append(f"Warning: {built['warning']}")
    lines += [f"Stopped: {stopped}"] if stopped else []
    lines += _troubles(groups)
    lines += [f"Error: {error}"] if error else []
    built["summary"] = "\n".join(lines)
    return built


def _headline(groups: Mapping[Status, Mapping[str, Outcome]], good: Status, total: int) -> str:
    counts = [f"{len(groups[good])} of {total} {_WORDS[good]}"]
    if good == "pending":
        busy = sum(any((each.report or {}).values()) for each in groups[good].values())
        counts.append(f"{busy} with changes pending")
    counts += [
        f"{len(group)} {_WORDS[status]}"
        for status, group in groups.items()
        if group and status != good
    ]
    return "Minions: " + ", ".join(counts)


def _troubles(groups: Mapping[Status, Mapping[str, Outcome]]) -> list[str]:
    """List what did not end well, the failures last. Minions with one cause share an entry."""
    lines = []
    for status in ("not_tried", "unfinished", "no_answer", "failed"):
        by_cause = collections.defaultdict(list)
        for minion, outcome in groups[status].items():
            by_cause[outcome.cause].append(minion)
        for cause, minions in by_cause.items():
            limit = _NAMES_IN_THE_SUMMARY if status == "not_tried" else len(minions)
            lines.append(f"{_WORDS[status].capitalize()}: {_some(minions, limit)}")
            lines += [f"    {text}" for text in cause.splitlines()]
    return lines


def _some(names: Sequence[str], limit: int) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
