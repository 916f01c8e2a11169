"""Decide which masters a call still waits for, and whether it has failed. No I/O in here.

The connection that the job came through must become fresh. Where there is none, as for
``salt-call``, any one will do. Other masters may be dead, but a live one must not be left stale.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_protocol import Done, Master


def needed(masters: Sequence[Master], origin: str | None) -> list[int]:
    """Return the indexes of the connections of which one must become fresh."""
    everyone = list(range(len(masters)))
    return [index for index in everyone if masters[index]["name"] == origin] or everyone


def is_satisfied(answers: Mapping[int, Done], needed: list[int]) -> bool:
    """Tell whether only masters that the call can do without are still awaited."""
    return any(answers[index]["outcome"] == protocol.FRESH for index in needed if index in answers)


def failure(answers: Mapping[int, Done], needed: list[int]) -> str | None:
    """Say why the call has failed, if the answers so far decide that."""
    lost = [answer for answer in answers.values() if answer["outcome"] == protocol.FAILED]
    if all(
        index in answers and answers[index]["outcome"] == protocol.UNREACHABLE for index in needed
    ):
        lost += [answers[index] for index in needed]
    causes = (f"master {each['name']}: {each.get('detail') or each['cause']}" for each in lost)
    return "; ".join(causes) or None


def reason_to_skip(master: Master, seen_alive: bool, time_is_up: bool) -> str | None:
    """Say why a master that has not answered is not worth waiting for, if it is not."""
    if seen_alive:
        return None
    if master["suspect"]:
        return "it has been silent since an earlier call"
    return "it was silent until the timeout" if time_is_up else None


def unreachable(name: str, cause: str) -> Done:
    return Done(slot=-1, name=name, outcome=protocol.UNREACHABLE, cause=cause, changed={})
