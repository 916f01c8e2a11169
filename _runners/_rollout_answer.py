"""What a minion answers to the rollout's sync or dry run, and the sum of its answers.

The minion's side is ``RolloutAnswer`` in ``_saltutil_job_report.py``. But a minion can return
anything, so each field is read with care, and one that is missing or of another shape is empty.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ._rollout_replies import mapping_under, name_under, names_under

_DATA = ("pillar", "grains")


class Answer(NamedTuple):
    # The names of what has changed: pillar, grains, synced and removed. A dry run has "modules" in
    # place of the last two.
    changed: Mapping[str, list[str]]
    dropped: Mapping[str, list[str]]  # The pillar keys and grains that are gone.
    unmet: list[str]
    not_loaded: Mapping[str, object]
    newly_not_loaded: list[str]
    broken: list[str]
    needs_restart: list[str]
    fresh_masters: list[str]
    unreachable_masters: list[str]
    digests: Mapping[str, object]  # By saltenv. There are none with the option saltutil.stock_sync.
    saltenv: str | None
    pillarenv: str | None
    has_record: bool
    queues_jobs: bool


def read_answer(value: object) -> Answer | None:
    """Read the ``details`` of a sync, or what is pending. None if *value* is neither."""
    if not isinstance(value, Mapping):
        return None
    if value.keys() >= {"changed", "synced", "removed"}:
        changed = {kind: names_under(value["changed"], kind) for kind in _DATA}
        changed.update({kind: names_under(value, kind) for kind in ("synced", "removed")})
    elif value.keys() >= {*_DATA, "modules"}:
        changed = {kind: names_under(value, kind) for kind in (*_DATA, "modules")}
    else:
        return None
    masters = mapping_under(value, "masters")
    fresh = [name for name in masters if name_under(masters[name], "outcome") == "fresh"]
    code = mapping_under(value, "code")
    return Answer(
        changed=changed,
        dropped={kind: names_under(value.get("dropped"), kind) for kind in _DATA},
        unmet=names_under(value, "unmet"),
        not_loaded=mapping_under(value, "not_loaded"),
        newly_not_loaded=names_under(value, "newly_not_loaded"),
        broken=names_under(value, "broken"),
        needs_restart=names_under(value, "needs_restart"),
        fresh_masters=fresh,
        unreachable_masters=[name for name in masters if name not in fresh],
        digests=mapping_under(code, "digests"),
        saltenv=name_under(code, "saltenv"),
        pillarenv=name_under(code, "pillarenv"),
        has_record=value.get("has_record") is not False,
        queues_jobs=bool(value.get("queues_jobs")),
    )


class Changes:
    """The names of all that changed on one minion, over all of its jobs."""

    def __init__(self) -> None:
        self._changed: dict[str, set[str]] = {}
        self._dropped: dict[str, set[str]] = {kind: set() for kind in _DATA}
        self._newly_not_loaded: set[str] = set()
        self._needs_restart: set[str] = set()
        self._latest: Answer | None = None

    def add_names(self, kind: str, names: list[str]) -> None:
        self._changed.setdefault(kind, set()).update(names)

    def add(self, answer: Answer) -> None:
        for kind, names in answer.changed.items():
            self.add_names(kind, names)
        for kind, dropped in self._dropped.items():
            # A key that an earlier job dropped is back if this one has changed it.
            dropped.difference_update(answer.changed[kind])
            dropped.update(answer.dropped[kind])
        self._newly_not_loaded.update(answer.newly_not_loaded)
        self._needs_restart.update(answer.needs_restart)
        self._latest = answer

    def report(self) -> dict[str, object]:
        report: dict[str, object] = {kind: sorted(names) for kind, names in self._changed.items()}
        if self._latest is None:
            return report
        not_loaded = self._latest.not_loaded
        notes = {
            "not_loaded": not_loaded,
            "newly_not_loaded": sorted(self._newly_not_loaded.intersection(not_loaded)),
            "broken": self._latest.broken,
            "needs_restart": sorted(self._needs_restart),
            "unreachable": self._latest.unreachable_masters,
        }
        report.update({key: note for key, note in notes.items() if note})
        if any(self._dropped.values()):
            report["dropped"] = {kind: sorted(keys) for kind, keys in self._dropped.items()}
        return report
