"""Notes: small files in the cache folder, in which one call tells a later one what it has seen.

A note holds names and digests, and never a pillar value. Anybody may delete it, and another release
may have written it, so every reader has to work without it.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import uuid

from ._saltutil_core_data import Opts

log = logging.getLogger(__name__)

Note = dict[str, list[str]]


def read_note(opts: Opts, topic: str) -> Note:
    """Return what was noted, or nothing if the note is missing, damaged or of another shape."""
    try:
        with open(cache_path(opts, topic), encoding="utf-8") as file:
            note = json.load(file)
        return {key: [*map(str, names)] for key, names in note.items()}
    except (OSError, ValueError, TypeError, AttributeError) as exc:
        log.debug("Doing without the note on %s: %s", topic, exc)
        return {}


def write_note(opts: Opts, topic: str, note: Note) -> None:
    if note == read_note(opts, topic):
        return
    path = cache_path(opts, topic)
    temporary = f"{path}.{uuid.uuid4().hex}"
    try:
        with open(temporary, "w", encoding="utf-8") as file:
            json.dump(note, file)
        os.replace(temporary, path)
    except OSError as exc:
        log.warning("Could not write %s: %s", path, exc)


def cache_path(opts: Opts, topic: str, suffix: str = ".json") -> str:
    # Proxy minions can share one cache folder.
    owner = hashlib.sha256(str(opts["id"]).encode()).hexdigest()[:10]
    return os.path.join(opts["cachedir"], f"saltutil-wait-{topic}-{owner}{suffix}")
