"""Small notes in the minion's cache folder. They hold names only, and may be lost at any time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import uuid

from ._saltutil_core_types import Opts

log = logging.getLogger(__name__)

Note = dict[str, list[str]]


def code_stamp(folder: str) -> str:
    """Return a text that changes whenever a synced file below *folder* does."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__" and name[0] != "."]
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Another sync has just removed it.
                status = os.stat(os.path.join(parent, name))
                files.append((parent, name, status.st_ino, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()


def read_note(opts: Opts, topic: str) -> Note:
    """Return what was noted, or nothing if the note is missing, damaged or of another shape."""
    try:
        with open(_path(opts, topic), encoding="utf-8") as file:
            note = json.load(file)
        return {key: [*map(str, names)] for key, names in note.items()}
    except (OSError, ValueError, TypeError, AttributeError) as exc:
        log.debug("Doing without the note on %s: %s", topic, exc)
        return {}


def write_note(opts: Opts, topic: str, note: Note) -> None:
    path = _path(opts, topic)
    temporary = f"{path}.{uuid.uuid4().hex}"
    try:
        with open(temporary, "w", encoding="utf-8") as file:
            json.dump(note, file)
        os.replace(temporary, path)
    except OSError as exc:
        log.warning("Could not write %s: %s", path, exc)


def _path(opts: Opts, topic: str) -> str:
    # Proxy minions can share one cache folder.
    owner = hashlib.sha256(str(opts["id"]).encode()).hexdigest()[:10]
    return os.path.join(opts["cachedir"], f"saltutil-wait-{topic}-{owner}.json")
