"""Grains and pillar as data: their shapes, and what has changed between two versions of them.

Changes are told by names and digests, and never by a value.
"""

from __future__ import annotations

import datetime
import hashlib
import marshal
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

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


PLAIN_TYPES = {type(None), bool, int, float, str, bytes, datetime.date, datetime.datetime}


def plain(value: object) -> Any:
    """Return data of built-in types, as it would reach the master.

    Users' data can be of any class, such as an Enum that only the reading process has.
    """
    kind = type(value)
    if kind in PLAIN_TYPES:
        return value
    # A large pillar is nearly all of these two, and a walk through it would take seconds.
    if kind in (list, dict) and _serialised(value):
        return value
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


def timestamp() -> str:
    """Give the present time, as ``hook_status`` shows it."""
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


# What has changed.


# These describe the process that reads them, not the machine.
PROCESS_GRAINS = ("pid", "pythonpath")

# The daemon is the reader of its own events, so one that overfills the socket would block it.
_MAX_KEYS = 500
_MAX_KEY_LENGTH = 100
# What Salt's scheduler notes in a job as it runs, besides the fields that start with "_".
_SCHEDULERS_OWN = ("func", "run", "run_explicit")


def snapshot(opts: Mapping[str, object], key: bytes = b"") -> Snapshot:
    """Digest each top-level value of pillar and grains. Give a secret *key* if it is to travel."""

    def digest(value: object) -> str:
        text = _canonical(value).encode()
        return hashlib.blake2b(text, key=key, digest_size=8).hexdigest()

    pillar = _items(opts.get("pillar"))
    # With pillar_opts, the master echoes the grains of the process that asked.
    echo = _items(pillar.get("master"))
    if "grains" in echo:
        pillar["master"] = {**echo, "grains": _machine_grains(echo["grains"])}
    jobs = _items(pillar.pop("schedule", None))
    if jobs:
        settings = {**jobs, **_items(opts.get("schedule"))}
        pillar["schedule"] = {name: as_written(name, job, settings) for name, job in jobs.items()}
    grains = _machine_grains(opts.get("grains"))
    return {
        "pillar": {name: digest(value) for name, value in pillar.items()},
        "grains": {name: digest(value) for name, value in grains.items()},
    }


def as_written(name: str, job: object, settings: Mapping[str, object]) -> object:
    """Leave out of a scheduled job what the scheduler adds to it, inside the daemon's own pillar.

    Some of that comes from the *settings* for the whole schedule.
    """
    if not isinstance(job, Mapping):
        return job
    defaults = {"name": name, "jid_include": True, "maxrunning": 1}
    defaults.update({field: settings.get(field) for field in ("splay", "skip_during_range")})
    return {
        field: value
        for field, value in _items(job).items()
        if not field.startswith("_")
        and field not in _SCHEDULERS_OWN
        and (field, value) not in defaults.items()
    }


def changed_keys(before: Snapshot, after: Snapshot) -> Changes:
    """Name the top-level keys that were added, removed or changed between two snapshots."""
    changed = {}
    for kind, new in after.items():
        old = before[kind]
        removed = sorted(old.keys() - new.keys())
        others = sorted(key for key in new if old.get(key) != new[key])
        # If the list has to be cut, a loss matters more than a change.
        changed[kind] = sorted(key[:_MAX_KEY_LENGTH] for key in [*removed, *others][:_MAX_KEYS])
    return changed


def dropped_keys(changed: Changes, after: Snapshot) -> Changes:
    """Name those of the *changed* keys that were removed."""
    held = {kind: {key[:_MAX_KEY_LENGTH] for key in keys} for kind, keys in after.items()}
    return {kind: [key for key in keys if key not in held[kind]] for kind, keys in changed.items()}


def changed_grains(before: object, after: object) -> list[str]:
    return changed_keys(snapshot({"grains": before}), snapshot({"grains": after}))["grains"]


def changed_leaves(before: object, after: object) -> set[tuple[object, ...]]:
    """Return the path of each innermost value that was added, removed or changed."""
    old = dict(_leaves(before, ()))
    new = dict(_leaves(after, ()))
    return {path for path in {*old, *new} if old.get(path) != new.get(path)}


def _leaves(value: object, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], str]]:
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        yield path, _canonical(value)
        return
    for key, item in value.items():
        yield from _leaves(item, (*path, key))


def differs(kind: str, before: object, after: object) -> bool:
    """Tell whether a ``pillar`` or the ``grains`` have changed."""
    old = _items(before)
    new = _items(after)
    for key in old.keys() & new.keys():
        # This is ten times as fast as a digest. If they differ, it may be only in their order.
        if (serialised := _serialised(old[key])) and serialised == _serialised(new[key]):
            del old[key], new[key]
    changed = changed_keys(snapshot({kind: old}), snapshot({kind: new}))
    return bool(changed[kind])


def _serialised(value: Any) -> bytes | None:
    """Serialise data of built-in types, at once. None if it holds anything of another class."""
    try:
        # Later versions of this format also tell which parts of a value are the same object.
        return marshal.dumps(value, 2)
    except ValueError:
        return None


def fingerprint(pillar: object, key: bytes) -> str:
    """Digest a whole pillar, but for the schedule, which the daemon edits."""
    unscheduled = {**_items(pillar), "schedule": None}
    digests = snapshot({"pillar": unscheduled}, key)["pillar"]
    return hashlib.sha256(_canonical(digests).encode()).hexdigest()[:16]


def _items(value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        return {}
    return {str(plain(key)): item for key, item in value.items()}


def _machine_grains(grains: object) -> dict[str, object]:
    return {key: value for key, value in _items(grains).items() if key not in PROCESS_GRAINS}


def _canonical(value: object) -> str:
    """Spell a value out. Unlike ``==``, this tells 1 from True, and takes NaN for itself."""
    # In the order of how common they are: a large pillar has millions of values.
    if type(value) in PLAIN_TYPES:
        return ascii(value)
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_canonical, value)) + "]"
    if isinstance(value, (dict, Mapping)):
        pairs = [f"[{_canonical(key)},{_canonical(item)}]" for key, item in value.items()]
        return "{" + ",".join(sorted(pairs)) + "}"
    if isinstance(value, (set, frozenset)):
        return "[" + ",".join(sorted(map(_canonical, value))) + "]"
    return ascii(plain(value))
