"""What a push is measured against: which modules it brings, and how they did before.

As a rule that is what the machine holds. But a highstate may install a bad push before the rollout
comes, and then the push would look like an old broken file, which blocks nothing. So each good
rollout leaves a *record*, a zip file with a copy of its modules, and the next is judged by that.
"""

from __future__ import annotations

import json
import logging
import os
import zipfile
from collections.abc import Collection

import salt.utils.atomicfile

from ._saltutil_core_data import Opts
from ._saltutil_core_files import file_hash, form_of, live_files, module_names
from ._saltutil_core_notes import cache_path, read_note, write_note
from ._saltutil_core_own import SALTUTIL, UNSYNCED_MARK, is_own
from ._saltutil_sync_engine import Sync
from ._saltutil_sync_install import Overtaken
from ._saltutil_sync_verdict import Baseline

log = logging.getLogger(__name__)

_INDEX = "index.json"
# What reading a record raises if it is missing, cut short, or of another release's making.
_UNREADABLE = (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile)


def held_baseline(opts: Opts, sync: Sync, held: Collection[str], own_form: str) -> Baseline:
    """Measure *sync* against the paths that the machine has *held*.

    A machine's first sync has nothing to lose, and its files are no push: they may be years old.
    *own_form* is the module type that brings saltutil-wait to such a machine.
    """
    baseline = Baseline(sync.workspace.folder, sync.arriving)
    if UNSYNCED_MARK in held and not has_users_files(held):
        held = []
    # Some minions fetch their grains as they start, so those show no whole sync either.
    held_forms = set(map(form_of, held))
    if held_forms - {own_form, "grains"} or read_note(opts, "synced"):
        return baseline

    pushed = [name for name in sync.arriving if name.partition(".")[0] in held_forms]
    if SALTUTIL.removeprefix("_") in held:
        # The stock sync that has brought saltutil-wait from base has left the other environments.
        in_base = [path.removeprefix("_") for path in sync.source.listed_so_far("base")]
        known = module_names([*held, *in_base])
        pushed = [name for name in pushed if name in known]
    return baseline._replace(pushed=pushed)


def has_users_files(held: Collection[str]) -> bool:
    return any(path != UNSYNCED_MARK and not is_own(f"_{path}") for path in held)


def note_whole_sync(opts: Opts) -> None:
    """Under pip, the sync of a tree without custom modules leaves no file to show for it."""
    write_note(opts, "synced", {"all": []})


def recorded_baseline(opts: Opts, sync: Sync, candidate: str) -> Baseline | None:
    """Measure the code in the folder *candidate* against the record. None without a whole one."""
    workspace = sync.workspace
    new = _digests(candidate)
    live = new if candidate == workspace.folder else _digests(workspace.folder)
    try:
        with zipfile.ZipFile(_record_path(opts)) as record:
            index = json.loads(record.read(_INDEX))
            working = [*index["working"]]
            # A file that is not served has been put here by hand, and is no part of any push.
            by_hand = {path: new[path] for path in new if f"_{path}" not in sync.served}
            old = {**index["digests"], **by_hand}
            differing = [path for path in old if old[path] != live.get(path)]
            writes = {path: record.extract(path, workspace.scratch_folder()) for path in differing}
    except _UNREADABLE as exc:
        log.info("There is no record of an earlier rollout: %r", exc)
        return None

    folder = workspace.folder
    if old != live:
        folder = workspace.build_tree(writes, live.keys() - old.keys(), "baseline")
    pushed = module_names([path for path in new if new[path] != old.get(path)])
    return Baseline(folder, pushed, in_rollout=True, is_recorded=True, working=working)


def write_record(opts: Opts, sync: Sync, working: Collection[str]) -> None:
    """Record the served files that *sync* has made live, and the modules that are *working*."""
    folder = sync.workspace.folder
    try:
        live = _digests(folder)
        digests = {path: live[path] for path in sorted(live) if f"_{path}" in sync.served}
        index = json.dumps({"digests": digests, "working": sorted(working)}).encode()
        if _is_recorded(opts, index):
            return
        with (
            salt.utils.atomicfile.atomic_open(_record_path(opts), "wb") as file,
            zipfile.ZipFile(file, "w", strict_timestamps=False) as record,
        ):
            for path in digests:
                record.write(os.path.join(folder, path), path)
            record.writestr(_INDEX, index)
            sync.workspace.check()  # Another sync may have brought files that nobody has judged.
    except (OSError, Overtaken) as exc:
        log.warning("The record of the last good rollout stays as it was: %r", exc)


def _is_recorded(opts: Opts, index: bytes) -> bool:
    try:
        with zipfile.ZipFile(_record_path(opts)) as record:
            return record.read(_INDEX) == index and record.testzip() is None
    except _UNREADABLE:
        return False


def _digests(folder: str) -> dict[str, str | None]:
    paths = live_files(folder)
    return {path: file_hash(os.path.join(folder, path), "sha256") for path in paths}


def _record_path(opts: Opts) -> str:
    return cache_path(opts, "rollout", ".zip")
