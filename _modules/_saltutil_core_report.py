"""Describe pillar and grains without giving a pillar value away."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping

from ._saltutil_core_protocol import Changes, Snapshot

RENDER_FAILED = "the pillar failed to render: "
# These describe the process that reads them, not the machine.
PROCESS_GRAINS = ("pid", "pythonpath")

# The daemon is the reader of its own events, so one that overfills the socket would block it.
_MAX_KEYS, _MAX_KEY_LENGTH = 500, 100
_MAX_ERRORS, _MAX_ERROR_LENGTH = 10, 400
_SCHEDULE_FIELD = "schedule\0"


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
    # The daemon adds fields of its own to scheduled jobs, so these are compared field by field.
    jobs = _items(pillar.pop("schedule", None))
    if jobs:
        pillar["schedule"] = sorted(jobs)
    for name, job in jobs.items():
        for field, value in (_items(job) or {"": job}).items():
            if not field.startswith("_"):
                pillar[_SCHEDULE_FIELD + digest((name, field))] = value
    kinds = {"pillar": pillar, "grains": _machine_grains(opts.get("grains"))}
    return {kind: {k: digest(v) for k, v in values.items()} for kind, values in kinds.items()}


def changed_keys(before: Snapshot, after: Snapshot) -> Changes:
    """Name the top-level keys that were added, removed or changed between two snapshots."""
    changed = {}
    for kind, new in after.items():
        old = before[kind]
        # Salt takes no notice of a field that was merely removed from a scheduled job.
        compared = {*new, *(key for key in old if not key.startswith(_SCHEDULE_FIELD))}
        keys = {key.partition("\0")[0] for key in compared if old.get(key) != new.get(key)}
        changed[kind] = sorted(key[:_MAX_KEY_LENGTH] for key in keys)[:_MAX_KEYS]
    return changed


def fingerprint(pillar: object, key: bytes) -> str:
    """Digest a whole pillar, but for the schedule, which the daemon edits."""
    digests = snapshot({"pillar": {**_items(pillar), "schedule": None}}, key)["pillar"]
    return hashlib.sha256(_canonical(digests).encode()).hexdigest()[:16]


def render_errors(pillar: Mapping[str, object], full: bool = False) -> str | None:
    """Return the errors that came with *pillar*, if any, each up to its first colon unless *full*.

    With ``pillar_safe_render_error: False``, and from external pillars, what follows the colon is
    an exception's own text, which may quote any value.
    """
    errors = pillar.get("_errors")
    if not errors:
        return None
    texts = [str(error) for error in (errors if isinstance(errors, list) else [errors])]
    shown = texts if full else [_first_clause(text) for text in texts]
    return RENDER_FAILED + "; ".join(text[:_MAX_ERROR_LENGTH] for text in shown[:_MAX_ERRORS])


def short_form(message: str) -> str:
    """Cut the master's render-error text out of a message that is bound for a log or an event."""
    before, marker, errors = message.partition(RENDER_FAILED)
    return before + marker + _first_clause(errors)


def masked(text: str, pillar: object) -> str:
    """Hide the pillar values in a text that a user's module has written."""
    values = sorted({value for value in _scalars(pillar) if value in text}, key=len, reverse=True)
    for value in values:
        # A short value, such as "on", is hidden only where it stands as a word.
        pattern = re.escape(value) if len(value) > 5 else rf"(?<!\w){re.escape(value)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return text


def _first_clause(error: str) -> str:
    head, *rest = re.split(r":\s|\n", error, maxsplit=1)
    return head + (" (details in the master's log)" if rest else "")


def _items(value: object) -> dict[str, object]:
    return {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else {}


def _machine_grains(grains: object) -> dict[str, object]:
    return {key: value for key, value in _items(grains).items() if key not in PROCESS_GRAINS}


def _canonical(value: object) -> str:
    """Spell a value out. Unlike ``==``, this tells 1 from True, and takes NaN for itself."""
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(map(_canonical, value.items()))) + "}"
    if isinstance(value, (set, frozenset)):
        return "[" + ",".join(sorted(map(_canonical, value))) + "]"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_canonical, value)) + "]"
    return ascii(value)


def _scalars(value: object) -> Iterator[str]:
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _scalars(item)
    elif value and not isinstance(value, bool):
        # Many exceptions quote a string through repr, or only one of its lines.
        yield from (repr(str(value))[1:-1], *filter(None, map(str.strip, str(value).splitlines())))
