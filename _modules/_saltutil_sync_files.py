"""Change the synced files on disk so that no reader sees half of one, and none is held whole."""

from __future__ import annotations

import logging
import os
import pathlib
import shutil
import sys
from collections.abc import Collection, Iterator
from typing import NamedTuple

import salt.utils.hashutils

from ._saltutil_salt_trial import describe
from ._saltutil_sync_rules import source_of
from ._saltutil_sync_turn import Overtaken, Turn

log = logging.getLogger(__name__)


class Copy(NamedTuple):
    """A file in the minion's file cache, as it was when it was checked."""

    path: str
    hash_type: str
    digest: str


def digest(path: str, hash_type: str) -> str | None:
    try:
        return str(salt.utils.hashutils.get_hash(path, hash_type))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


class Journal:
    """Makes the changes of one sync. If *undoable*, it keeps the old files until the turn ends."""

    def __init__(self, turn: Turn, undoable: bool) -> None:
        self._turn, self._undoable = turn, undoable
        self._old: list[tuple[str, str | None]] = []  # Each changed path, and where its file went.

    def install(self, copy: Copy, target: str) -> None:
        with self._turn.passage() as staged, self._turn.passage() as backup:
            shutil.copyfile(copy.path, staged)
            # Any job may download into the file cache, at any time.
            if digest(staged, copy.hash_type) != copy.digest:
                raise Overtaken
            os.chmod(staged, 0o600)
            replaces = self._undoable and os.path.isfile(target)
            if replaces:
                shutil.copyfile(target, backup)
            _put(staged, target)
        self._old.append((target, backup if replaces else None))

    def remove(self, folder: str, names: Collection[str]) -> None:
        """Remove files from *folder*, then every folder that is left empty."""
        # Bytecode goes first: Salt's loader would go on loading a module from that alone.
        for name in sorted(names, key=lambda name: source_of(name) == name):
            if os.path.lexists(path := os.path.join(folder, name)):
                with self._turn.passage() as backup:
                    os.replace(path, backup)
                self._old.append((path, backup))
        for parent, _, left in os.walk(folder, topdown=False):
            if not left:
                try:
                    os.rmdir(parent)
                except OSError as exc:
                    log.debug("Keeping %s: %s", parent, exc)

    def undo(self) -> None:
        """Put the files back as they were. Raise ``Overtaken`` if a newer sync has them now."""
        changes, self._old = self._old, []
        for path, backup in reversed(changes):
            if backup is None:
                folder, name = os.path.split(path)
                self.remove(folder, [each for each in listing(folder) if source_of(each) == name])
            else:
                with self._turn.passage():
                    _put(backup, path)


def syntax_error(copy: Copy, name: str) -> str | None:
    try:
        compile(pathlib.Path(copy.path).read_bytes(), name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as exc:
        return f"{name} {describe(exc, None)}"
    return None


def listing(folder: str) -> Iterator[str]:
    """Yield each file below *folder*, relative to it and with forward slashes."""
    for parent, _, names in os.walk(folder):
        relative = os.path.relpath(parent, folder).replace(os.sep, "/")
        yield from (name if relative == "." else f"{relative}/{name}" for name in names)


def _put(staged: str, target: str) -> None:
    if os.path.isfile(target):
        _inherit_metadata(staged, os.stat(target))
    _make_private_folder(os.path.dirname(target))
    os.replace(staged, target)


def _inherit_metadata(path: str, old: os.stat_result) -> None:
    """Give a file the owner and mode of the one that it replaces, and a later time."""
    # Python trusts cached bytecode while the size and the whole second are unchanged.
    stamp = max(os.path.getmtime(path), old.st_mtime + 1)
    os.utime(path, (stamp, stamp))
    os.chmod(path, old.st_mode & 0o777)
    # Root may sync for a minion that runs as another user, who must still be able to read it.
    if sys.platform != "win32" and os.geteuid() == 0 and old.st_uid != 0:
        os.chown(path, old.st_uid, old.st_gid)


def _make_private_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_private_folder(os.path.dirname(folder))
        os.makedirs(folder, mode=0o700, exist_ok=True)
