"""Describe pillar and grains by names and digests, for a caller, a log or a later call.

Nothing that is made here gives a pillar value away, but for the master's own render-error text,
which is for the caller alone.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Container, Iterator, Mapping

from ._saltutil_core_deadline import plain
from ._saltutil_core_protocol import Changes, Opts, Snapshot

log = logging.getLogger(__name__)

# A small file in the minion's cache folder. It holds names only, and may be lost at any time.
Note = dict[str, list[str]]

RENDER_FAILED = "the pillar failed to render: "
# These describe the process that reads them, not the machine.
PROCESS_GRAINS = ("pid", "pythonpath")

# The daemon is the reader of its own events, so one that overfills the socket would block it.
_MAX_KEYS = 500
_MAX_KEY_LENGTH = 100
_MAX_ERRORS = 10
_MAX_ERROR_LENGTH = 400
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
        fields = _items(job) or {"": job}
        for field, value in fields.items():
            if not field.startswith("_"):
                pillar[_SCHEDULE_FIELD + digest((name, field))] = value
    grains = _machine_grains(opts.get("grains"))
    return {
        "pillar": {name: digest(value) for name, value in pillar.items()},
        "grains": {name: digest(value) for name, value in grains.items()},
    }


def schedule_fields(pillar: Mapping[str, object]) -> set[str]:
    """Name the fields of a pillar's scheduled jobs, as a snapshot does."""
    return set(snapshot({"pillar": {"schedule": pillar.get("schedule")}})["pillar"])


def only_fields(live: Snapshot, sent: Container[str]) -> Snapshot:
    """Leave out the fields that were not *sent*. The scheduler adds those at any moment."""
    pillar = {
        key: digest
        for key, digest in live["pillar"].items()
        if key in sent or not key.startswith(_SCHEDULE_FIELD)
    }
    return {**live, "pillar": pillar}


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


def dropped_keys(changed: Changes, after: Snapshot) -> Changes:
    """Name those of the *changed* keys that were removed."""
    held = {kind: {key[:_MAX_KEY_LENGTH] for key in keys} for kind, keys in after.items()}
    return {kind: [key for key in keys if key not in held[kind]] for kind, keys in changed.items()}


def differs(kind: str, before: object, after: object) -> bool:
    """Tell whether a ``pillar`` or the ``grains`` have changed."""
    changed = changed_keys(snapshot({kind: before}), snapshot({kind: after}))
    return bool(changed[kind])


def fingerprint(pillar: object, key: bytes) -> str:
    """Digest a whole pillar, but for the schedule, which the daemon edits."""
    unscheduled = {**_items(pillar), "schedule": None}
    digests = snapshot({"pillar": unscheduled}, key)["pillar"]
    return hashlib.sha256(_canonical(digests).encode()).hexdigest()[:16]


def render_errors(pillar: Mapping[str, object], full: bool = False) -> str | None:
    """Return the errors that came with *pillar*, if any, each up to its first colon unless *full*.

    With ``pillar_safe_render_error: False``, and from external pillars, what follows the colon is
    an exception's own text, which may quote any value.
    """
    errors = pillar.get("_errors")
    if not errors:
        return None
    if not isinstance(errors, list):
        errors = [errors]
    texts = [str(error) for error in errors[:_MAX_ERRORS]]
    if not full:
        texts = [_first_clause(text) for text in texts]
    return RENDER_FAILED + "; ".join(text[:_MAX_ERROR_LENGTH] for text in texts)


def is_broken_as_before(pillar: Mapping[str, object], held: Mapping[str, object]) -> bool:
    """Tell whether *pillar* has the very errors that the *held* one has, and log them if so."""
    errors = render_errors(pillar, full=True)
    if not errors or errors != render_errors(held, full=True):
        return False
    log.error("Going on, although as before %s", render_errors(pillar))
    return True


def short_form(message: str) -> str:
    """Cut the master's render-error text out of a message that is bound for a log or an event."""
    before, marker, errors = message.partition(RENDER_FAILED)
    return before + marker + _first_clause(errors)


def keep_render_errors_out_of_logs() -> None:
    """From now on, cut that text out of all that this process logs.

    Salt logs a function's error and a state's comment, and the text is in those.
    """
    for handler in logging.root.handlers:
        handler.addFilter(_shorten)


def masked(text: str, pillar: object) -> str:
    """Hide the pillar values in a text that a user's module has written."""
    values = {value for value in _scalars(pillar) if value in text}
    for value in sorted(values, key=len, reverse=True):
        pattern = re.escape(value)
        # A short value, such as "on", is hidden only where it stands as a word.
        if len(value) <= 5:
            pattern = rf"(?<!\w){pattern}(?!\w)"
        text = re.sub(pattern, "***", text)
    return text


def read_note(opts: Opts, topic: str) -> Note:
    """Return what was noted, or nothing if the note is missing, damaged or of another shape."""
    try:
        with open(_note_path(opts, topic), encoding="utf-8") as file:
            note = json.load(file)
        return {key: [*map(str, names)] for key, names in note.items()}
    except (OSError, ValueError, TypeError, AttributeError) as exc:
        log.debug("Doing without the note on %s: %s", topic, exc)
        return {}


def write_note(opts: Opts, topic: str, note: Note) -> None:
    if note == read_note(opts, topic):
        return
    path = _note_path(opts, topic)
    temporary = f"{path}.{uuid.uuid4().hex}"
    try:
        with open(temporary, "w", encoding="utf-8") as file:
            json.dump(note, file)
        os.replace(temporary, path)
    except OSError as exc:
        log.warning("Could not write %s: %s", path, exc)


def _note_path(opts: Opts, topic: str) -> str:
    # Proxy minions can share one cache folder.
    owner = hashlib.sha256(str(opts["id"]).encode()).hexdigest()[:10]
    return os.path.join(opts["cachedir"], f"saltutil-wait-{topic}-{owner}.json")


def _shorten(record: logging.LogRecord) -> bool:
    try:
        message = record.getMessage()
    except (TypeError, ValueError):  # The handler reports a malformed record by itself.
        return True
    if RENDER_FAILED in message:
        record.msg = short_form(message)
        record.args = ()
    # Salt has a second attribute, for tracebacks that only some log levels show.
    for name in ("exc_info", "exc_info_on_loglevel_instance"):
        exception = getattr(record, name, None)
        if exception and RENDER_FAILED in str(exception[1]):
            record.__dict__[name] = None
            record.exc_text = None
    return True


def _first_clause(error: str) -> str:
    head, *rest = re.split(r":\s|\n", error, maxsplit=1)
    if rest:
        return f"{head} (details in the master's log)"
    return head


def _items(value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        return {}
    return {str(plain(key)): item for key, item in value.items()}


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
    return ascii(plain(value))


def _scalars(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _scalars(item)
    elif value and not isinstance(value, bool):
        # Many exceptions quote a string through repr, or only one of its lines.
        text = str(value)
        yield repr(text)[1:-1]
        yield from filter(None, map(str.strip, text.splitlines()))
