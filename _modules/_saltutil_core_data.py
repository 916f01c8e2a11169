"""The shapes of the data that all other files pass around, and how users' data becomes plain."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

Opts = MutableMapping[str, Any]
Grains = dict[str, object]
# The grains that each source gave, such as the function "rack.position". A broken one gave none.
GrainSources = dict[str, list[str]]
Pillar = dict[str, object]
# An event's data as it comes off the bus, before anything is known about it.
EventData = Mapping[str, Any]
# For "pillar" and for "grains": the digest of each top-level value, or the keys that changed.
Snapshot = dict[str, dict[str, str]]
Changes = dict[str, list[str]]


class View(NamedTuple):
    """What it takes to compile the pillar of one scope."""

    saltenv: str | None
    pillarenv: str | None
    override: Pillar | None
    held: Pillar | None  # With an override, the pillar that the scope has now.
    roster_grains: Grains


PLAIN_TYPES = {type(None), bool, int, float, str, bytes, datetime.date, datetime.datetime}


def plain(value: object) -> Any:
    """Rebuild data of built-in types, as it would reach the master.

    Users' data can be of any class, such as an Enum that only the reading process has.
    """
    kind = type(value)
    if kind in PLAIN_TYPES:
        return value
    # A large pillar is nearly all of these two, and the checks for other classes are slow.
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, (dict, Mapping)):
        return {plain(key): plain(item) for key, item in list(value.items())}
    # Both processes have our own functions and records.
    if str(getattr(value, "__module__", "")).startswith(f"{__package__}."):
        if callable(value):
            return value
        if isinstance(value, tuple):
            return kind(*map(plain, value))
    if isinstance(value, (tuple, set, frozenset)):
        container: Any = next(each for each in (tuple, set, frozenset) if each in kind.__mro__)
        return container(map(plain, value))
    if isinstance(value, str):
        return str.__str__(value)  # An Enum's own __str__ would give the member's name.
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    return str(value)


class Compiled(NamedTuple):
    """The pillars that were compiled from one set of grains."""

    grains: Grains
    pillars: list[Pillar]  # One for each view.
    last: Pillar  # Before 3008.7 the master targets by this one, until it compiles again.


def timestamp() -> str:
    """Give the present time, as ``hook_status`` shows it."""
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
