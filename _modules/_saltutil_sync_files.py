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


def install(turn: Turn, copy: Copy, target: str) -> None:
    with turn.passage() as staged:
        shutil.copyfile(copy.path, staged)
        # Any job may download into the file cache, at any time.
        if digest(staged, copy.hash_type) != copy.digest:
            raise Overtaken
        os.chmod(staged, 0o600)
        if os.path.isfile(target):
            _inherit_metadata(staged, os.stat(target))
        _make_private_folder(os.path.dirname(target))
        os.replace(staged, target)


def remove(turn: Turn, folder: str, names: Collection[str]) -> None:
    """Remove files from *folder*, then every folder that is left empty."""
    # Bytecode goes first: Salt's loader would go on loading a module from that alone.
    for name in sorted(names, key=lambda name: source_of(name) == name):
        if os.path.lexists(path := os.path.join(folder, name)):
            with turn.passage() as bin_:
                os.replace(path, bin_)
    for parent, _, left in os.walk(folder, topdown=False):
        if not left:
            try:
                os.rmdir(parent)
            except OSError as exc:
                log.debug("Keeping %s: %s", parent, exc)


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
