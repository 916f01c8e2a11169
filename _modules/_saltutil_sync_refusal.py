"""The note on a push that a guarded minion has refused, which lasts until a good sync.

``hook_status`` shows it. It is a file and not a part of the hook, because a highstate has to be
guarded before any waiting call has installed that.
"""

from __future__ import annotations

from collections.abc import Collection

from ._saltutil_core_data import Opts, timestamp
from ._saltutil_core_notes import read_note, write_note
from ._saltutil_sync_engine import Sync

_TOPIC = "refused"


def note_refusal(opts: Opts, sync: Sync, cause: str) -> None:
    note = {
        "since": read_note(opts, _TOPIC).get("since") or [timestamp()],
        "cause": [cause],
        "modules": sync.changed_modules,
    }
    write_note(opts, _TOPIC, note)


def clear_refusal(opts: Opts, forms: Collection[str]) -> None:
    """A sync of some module types says nothing about a push of others."""
    note = read_note(opts, _TOPIC)
    refused_forms = {name.partition(".")[0] for name in note.get("modules", ())}
    if note and refused_forms <= set(forms):
        write_note(opts, _TOPIC, {})


def note_guard(opts: Opts, is_guarded: bool) -> None:
    write_note(opts, "guard", {"on": []} if is_guarded else {})


def was_guarded(opts: Opts) -> bool:
    """Tell whether the last sync was guarded."""
    return bool(read_note(opts, "guard"))


def refusal_status(opts: Opts) -> dict[str, object]:
    note = read_note(opts, _TOPIC)
    if not note:
        return {}
    refused: dict[str, object] = {key: "".join(note.get(key, ())) for key in ("cause", "since")}
    return {"refused": {**refused, "modules": note.get("modules", [])}}
