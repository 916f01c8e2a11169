"""The note on a push that a guarded minion has refused, which lasts until a good sync.

``hook_status`` shows it. It is a file and not a part of the hook, because a highstate has to be
guarded before any waiting call has installed that.
"""

from __future__ import annotations

import time
from collections.abc import Collection

from ._saltutil_core_data import Opts, timestamp
from ._saltutil_core_notes import read_note, write_note
from ._saltutil_sync_engine import Sync

_TOPIC = "refused"
# A refusal may also come of something on the machine that no key can name, such as a file that a
# grain reads. So after this many seconds, even the same push is judged again.
_VERDICT_LASTS = 3600


def note_refusal(opts: Opts, sync: Sync, cause: str, key: str | None = None) -> None:
    """Note why *sync* is refused. With a *key*, the same push is refused again for a while."""
    note = {
        "since": read_note(opts, _TOPIC).get("since") or [timestamp()],
        "cause": [cause],
        "modules": sync.changed_modules,
        "key": [key] if key else [],
        "judged at": [str(int(time.time()))],
    }
    write_note(opts, _TOPIC, note)


def earlier_cause(opts: Opts, key: str) -> str | None:
    """Say why the push that has this *key* was refused, if it was."""
    note = read_note(opts, _TOPIC)
    judged_at = "".join(note.get("judged at", ()))
    is_recent = judged_at.isdecimal() and 0 <= time.time() - int(judged_at) < _VERDICT_LASTS
    if note.get("key") != [key] or not is_recent:
        return None
    return "".join(note.get("cause", ())) or None


def clear_refusal(opts: Opts, forms: Collection[str]) -> None:
    """A sync of some module types says nothing about a push of others."""
    note = read_note(opts, _TOPIC)
    refused_forms = {name.partition(".")[0] for name in note.get("modules", ())}
    if note and refused_forms <= set(forms):
        write_note(opts, _TOPIC, {})


def refusal_status(opts: Opts) -> dict[str, object]:
    note = read_note(opts, _TOPIC)
    if not note:
        return {}
    refused: dict[str, object] = {key: "".join(note.get(key, ())) for key in ("cause", "since")}
    return {"refused": {**refused, "modules": note.get("modules", [])}}
