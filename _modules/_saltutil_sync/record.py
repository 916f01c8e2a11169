"""What a sync keeps on disk for later ones, and what a push is measured against.

As a rule, a push is measured against what the machine holds. But a highstate may install a bad push
before the rollout comes, and then the push would look like an old broken file, which blocks
nothing. So each good rollout leaves a *record*, a zip file with a copy of its modules, and the next
is judged by that.

There is also the *note*, a small JSON file of names. It says whether the minion has had a whole
sync, whether it is guarded, what it refuses, and which modules need no new trial for as long as no
file changes.

Neither holds a pillar value. Anybody may delete or damage one, so each reader can do without.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import pathlib
import sys
import zipfile
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import salt.utils
import salt.utils.atomicfile
import salt.version

from .._saltutil_data import Opts, timestamp
from .._saltutil_imports import code_stamp, form_of
from .engine import Sync
from .files import file_hash, live_files, module_names
from .own import SALTUTIL, UNSYNCED_MARK, is_own
from .workspace import Overtaken

log = logging.getLogger(__name__)

_INDEX = "index.json"

Note = dict[str, list[str]]


class Baseline(NamedTuple):
    """The code that a push is measured against."""

    folder: str
    pushed: Sequence[str] = ()  # The synced names that the push adds or changes.
    in_rollout: bool = False
    is_recorded: bool = False  # It is the code of the last good rollout, and not the live code.
    working: Collection[str] = ()  # Modules that worked then, by the data of that time.


def held_baseline(
    opts: Opts, sync: Sync, arriving: Sequence[str], held: Collection[str], own_form: str
) -> Baseline:
    """Measure the modules that are *arriving* against the paths that the machine has *held*.

    A machine's first sync has nothing to lose, and its files are no push: they may be years old.
    *own_form* is the module type that brings saltutil-wait to such a machine.
    """
    if UNSYNCED_MARK in held and not has_users_files(held):
        held = []
    # Some minions fetch their grains as they start, so those show no whole sync either.
    held_forms = set(map(form_of, held))
    if held_forms - {own_form, "grains"} or "whole" in _read_note(opts):
        return Baseline(sync.workspace.folder, arriving)

    pushed = [name for name in arriving if name.partition(".")[0] in held_forms]
    if SALTUTIL.removeprefix("_") in held:
        # The stock sync that has brought saltutil-wait from base has left the other environments.
        in_base = [path.removeprefix("_") for path in sync.server.listed_so_far("base")]
        known = module_names([*held, *in_base])
        pushed = [name for name in pushed if name in known]
    return Baseline(sync.workspace.folder, pushed)


def has_users_files(held: Collection[str]) -> bool:
    return any(path != UNSYNCED_MARK and not is_own(f"_{path}") for path in held)


# The record of the last good rollout.


def recorded_baseline(opts: Opts, sync: Sync, candidate: str) -> Baseline | None:
    """Measure the code in the folder *candidate* against the record. None without a whole one."""
    index = read_index(opts)
    if not index:
        return None
    workspace = sync.workspace
    new = _digests(candidate)
    live = new if candidate == workspace.folder else _digests(workspace.folder)
    # A file that is not served has been put here by hand, and is no part of any push.
    by_hand = {path: new[path] for path in new if f"_{path}" not in sync.served}
    old = {**index["digests"], **by_hand}
    folder = workspace.folder
    if old != live:
        differing = [path for path in old if old[path] != live.get(path)]
        with zipfile.ZipFile(_record_path(opts)) as record:
            writes = {path: record.extract(path, f"{workspace.path}/old") for path in differing}
        folder = workspace.build_tree(writes, live.keys() - old.keys(), "baseline")
    pushed = module_names([path for path in new if new[path] != old.get(path)])
    return Baseline(folder, pushed, in_rollout=True, is_recorded=True, working=index["working"])


def read_index(opts: Opts) -> dict[str, Any]:
    """Return the record's ``digests`` by path and its ``working`` modules, if it is sound."""
    try:
        with zipfile.ZipFile(_record_path(opts)) as record:
            index = json.loads(record.read(_INDEX))
            for path in index["digests"]:
                record.read(path)  # This checks its CRC.
        return {"digests": dict(index["digests"]), "working": list(index["working"])}
    except Exception as exc:  # One flipped bit can make zipfile raise an error of almost any class.
        log.info("There is no record of an earlier rollout: %r", exc)
        return {}


def write_record(opts: Opts, sync: Sync, working: Collection[str]) -> None:
    """Record the served files that *sync* has made live, and the modules that are *working*."""
    folder = sync.workspace.folder
    try:
        live = _digests(folder)
        digests = {path: live[path] for path in sorted(live) if f"_{path}" in sync.served}
        index = {"digests": digests, "working": sorted(working)}
        if index == read_index(opts):
            return
        with (
            salt.utils.atomicfile.atomic_open(_record_path(opts), "wb") as file,
            zipfile.ZipFile(file, "w", strict_timestamps=False) as record,
        ):
            for path in digests:
                record.write(os.path.join(folder, path), path)
            record.writestr(_INDEX, json.dumps(index))
            sync.workspace.check()  # Another sync may have brought files that nobody has judged.
    except (OSError, Overtaken) as exc:
        log.warning("The record of the last good rollout stays as it was: %r", exc)


def _digests(folder: str) -> dict[str, str | None]:
    paths = live_files(folder)
    return {path: file_hash(os.path.join(folder, path), "sha256") for path in paths}


def _record_path(opts: Opts) -> str:
    return _cache_path(opts, "rollout", ".zip")


# The note. It is no part of the hook, because a highstate is guarded before that arrives.


def note_refusal(opts: Opts, sync: Sync, cause: str) -> None:
    note = _read_note(opts)
    note["since"] = note.get("since") or [timestamp()]
    _write_note(opts, {**note, "cause": [cause], "refused": sync.changed_modules})


def refusal_status(opts: Opts) -> dict[str, object]:
    """Return what ``hook_status`` shows of a refused push."""
    note = _read_note(opts)
    if "refused" not in note:
        return {}
    texts = {key: "".join(note.get(key, ())) for key in ("cause", "since")}
    return {"refused": {**texts, "modules": note["refused"]}}


def note_good_sync(opts: Opts, forms: Collection[str], is_whole: bool) -> None:
    note = _read_note(opts)
    # A sync of some module types says nothing about a push of others.
    if all(name.partition(".")[0] in forms for name in note.get("refused", ())):
        note = {key: note[key] for key in note if key not in ("refused", "cause", "since")}
    # Under pip, the sync of a tree without custom modules leaves no other file to show for it.
    if is_whole:
        note["whole"] = []
    _write_note(opts, note)


def note_guard(opts: Opts, is_guarded: bool) -> None:
    note = _read_note(opts)
    note.pop("guarded", None)
    if is_guarded:
        note["guarded"] = []
    _write_note(opts, note)


def was_guarded(opts: Opts) -> bool:
    """Tell whether ``saltutil.keep_last_good`` was on at the last sync."""
    return "guarded" in _read_note(opts)


def proven_modules(opts: Opts) -> set[str]:
    note = _read_note(opts)
    is_current = note.get("proven_for") == [_code_key(opts, None)]
    return set(note.get("proven", ())) if is_current else set()


def note_proven_modules(opts: Opts, names: Collection[str], stamp: str | None) -> None:
    proven = {"proven": sorted(names), "proven_for": [_code_key(opts, stamp)]}
    _write_note(opts, {**_read_note(opts), **proven})


def _code_key(opts: Opts, stamp: str | None) -> str:
    stamp = stamp or code_stamp(opts["extension_modules"])
    return f"{stamp} {salt.version.__version__} {sys.hexversion}"


def _read_note(opts: Opts) -> Note:
    """Return what was noted, or nothing if the note is missing, damaged or of another shape."""
    try:
        note = json.loads(pathlib.Path(_cache_path(opts, "sync", ".json")).read_bytes())
        return {key: [*map(str, names)] for key, names in note.items()}
    except (OSError, ValueError, TypeError, AttributeError) as exc:
        log.debug("Doing without the note on earlier syncs: %s", exc)
        return {}


def _write_note(opts: Opts, note: Note) -> None:
    if note == _read_note(opts):
        return
    try:
        with salt.utils.atomicfile.atomic_open(_cache_path(opts, "sync", ".json"), "w") as file:
            json.dump(note, file)
    except OSError as exc:
        log.warning("Could not write the note on this sync: %s", exc)


def _cache_path(opts: Opts, topic: str, suffix: str) -> str:
    # Proxy minions can share one cache folder.
    owner = hashlib.sha256(str(opts["id"]).encode()).hexdigest()[:10]
    return os.path.join(opts["cachedir"], f"saltutil-wait-{topic}-{owner}{suffix}")
