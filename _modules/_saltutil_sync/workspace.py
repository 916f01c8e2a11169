"""Change the live files: each by a rename where that works, and never by an outdated plan.

1. A sync plans in a workspace of its own, and holds nobody up however long that takes.
2. It takes the folder's lock only to begin and to install. One that may not wait goes ahead
   without it after ``_MAX_LOCK_WAIT``, so a frozen process stops no highstate.
3. Under the lock it checks its plan again. If another sync has changed a live file since it began,
   it is *overtaken*, and plans again.
4. A newer sync overtakes it even by changing nothing. Say that this one has downloaded a push, the
   push is reverted, and a waiting sync then finds the minion up to date. This one must not install
   the push afterwards. So each install leaves a mark in the workspaces of the older syncs.
5. A workspace is locked for as long as its process lives. The next sync removes one that is not.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import pathlib
import shutil
import sys
import time
import uuid
from collections.abc import Collection, Iterator, Mapping

import salt.utils
import salt.utils.files

from .._saltutil_child import Deadline
from .._saltutil_imports import code_stamp, form_of
from .files import (
    copy_bytecode,
    file_hash,
    forms_in,
    live_files,
    once_free,
    remove_damaged_bytecode,
    source_of,
)

log = logging.getLogger(__name__)

_WORKSPACE = ".sync-"
_OVERTAKEN = ".overtaken"  # The mark of rule 4 is named after a module type, with this suffix.
_MAX_LOCK_WAIT = 3.0
# On Windows, Python turns 0o700 into an ACL that inherits nothing from Salt's own. Files that are
# renamed out of such a folder would take it along.
_FOLDER_MODE = 0o777 if sys.platform == "win32" else 0o700
_open_locks: set[int] = set()


class Overtaken(Exception):
    """Another sync came between this one's plan and its install."""


class Workspace:
    """Where one sync prepares its changes to *folder*. Paths are relative to that folder.

    With a *deadline*, it waits that long for the lock, and then fails.
    """

    def __init__(self, folder: str, deadline: Deadline | None) -> None:
        self.folder = folder
        self.path = os.path.join(folder, _WORKSPACE + uuid.uuid4().hex)
        self.stamp: str | None = None  # Of the live files as this sync knows them.
        self._deadline = deadline
        self._older: list[str] = []
        self._begun: set[str] = set()
        self._ignores_case = False
        self._life = contextlib.ExitStack()

    def open(self) -> None:
        os.makedirs(self.folder, mode=_FOLDER_MODE, exist_ok=True)
        with self._turn():
            for name in os.listdir(self.folder):
                path = os.path.join(self.folder, name)
                if name.startswith(_WORKSPACE) and os.path.isdir(path) and not _swept(path):
                    self._older.append(path)
            os.mkdir(self.path, _FOLDER_MODE)
            self._life.callback(_discard, self.path)
            self._life.enter_context(_lock(self.path))
        remove_damaged_bytecode(self.folder)
        shouted = os.path.basename(self.path).upper()
        self._ignores_case = os.path.exists(os.path.join(self.folder, shouted))

    def close(self) -> None:
        self._life.close()

    def begin(self, form: str) -> None:
        """Begin to plan a module type, before anything about it is read."""
        self.stamp = self.stamp or code_stamp(self.folder)
        # A sync that has installed by now, as one in the top file's Jinja may have, is no newer
        # than what this one is about to read.
        if form not in self._begun:
            pathlib.Path(self.path, form + _OVERTAKEN).unlink(missing_ok=True)
            self._begun.add(form)

    def identity(self, path: str) -> str:
        """Return a text that is the same for all spellings of one file."""
        if self._ignores_case:  # As on Windows and macOS.
            return path.lower()
        return path

    def spelling(self, path: str) -> str:
        """Spell each part of a path as the live folder has it, as far as it does."""
        if not self._ignores_case:
            return path
        parts: list[str] = []
        for part in path.split("/"):
            parent = os.path.join(self.folder, *parts)
            names = os.listdir(parent) if os.path.isdir(parent) else []
            spellings = {self.identity(name): name for name in names}
            parts.append(spellings.get(self.identity(part), part))
        return "/".join(parts)

    def has(self, path: str) -> bool:
        """Tell whether a file is live. Under another spelling, it is another module."""
        return os.path.lexists(os.path.join(self.folder, path)) and self.spelling(path) == path

    def live_digest(self, path: str, hash_type: str) -> str | None:
        if not self.has(path):
            return None
        return file_hash(os.path.join(self.folder, path), hash_type)

    def stage(self, source: str) -> str:
        """Copy a file in, and return where it is."""
        staged = os.path.join(self.path, uuid.uuid4().hex)
        _copy_privately(source, staged)
        return staged

    def back_up(self, path: str) -> str:
        """Stage a live file. It keeps its owner and mode, in case it is deleted and put back."""
        live = os.path.join(self.folder, path)
        staged = self.stage(live)
        _inherit_metadata(staged, os.stat(live))
        return staged

    def build_tree(
        self, writes: Mapping[str, str], removals: Collection[str], name: str = "candidate"
    ) -> str:
        """Return a copy of the live folder, as ``install`` would leave it."""
        tree = os.path.join(self.path, name)
        try:
            os.mkdir(tree)
            kept = set(live_files(self.folder)).difference(removals)
            for path in [*writes, *self._besides(kept, writes)]:
                source = writes.get(path) or os.path.join(self.folder, path)
                target = os.path.join(tree, path)
                os.makedirs(os.path.dirname(target), exist_ok=True)
                once_free(shutil.copy2, source, target)
                if path not in writes:
                    copy_bytecode(source, target)
            for path in _linked_folders(self.folder):
                target = os.path.join(tree, path)
                # A write that goes through the link would reach the live code.
                if not os.path.lexists(target):
                    os.makedirs(os.path.dirname(target), exist_ok=True)
                    os.symlink(os.path.join(self.folder, path), target)
        except FileNotFoundError:  # Another sync has just removed it.
            raise Overtaken from None
        return tree

    def check(self, paths: Collection[str] = ()) -> None:
        """Raise ``Overtaken`` if the plan is out of date, or may no longer change *paths*."""
        marks = {os.path.join(self.path, form_of(path) + _OVERTAKEN) for path in paths}
        if self.stamp not in (None, code_stamp(self.folder)) or any(map(os.path.exists, marks)):
            raise Overtaken

    def install(
        self, forms: Collection[str], writes: Mapping[str, str], removals: Collection[str]
    ) -> dict[str, OSError]:
        """Put the staged files of *writes* in place, then remove. Return the paths that failed.

        One failure stops no other write. But after a failed write, nothing is removed.
        """
        failures = {}
        with self._turn():
            for older in self._older:
                with contextlib.suppress(FileNotFoundError):  # That sync has ended.
                    for form in forms:
                        pathlib.Path(older, form + _OVERTAKEN).touch()
            self.check([*writes, *removals])
            for path, staged in writes.items():
                try:
                    self._write(path, staged)
                except OSError as exc:
                    failures[path] = exc
            doomed = [] if failures else self._besides(removals, writes)
            # Bytecode goes first: Salt's loader would go on loading a module from that alone.
            for path in sorted(doomed, key=lambda path: source_of(path) == path):
                try:
                    pathlib.Path(self.folder, path).unlink(missing_ok=True)
                except OSError as exc:
                    failures[path] = exc
            self.stamp = code_stamp(self.folder)
        return failures

    def _write(self, path: str, staged: str) -> None:
        target = os.path.join(self.folder, path)
        make_private_folder(os.path.dirname(target))
        try:
            _replace(staged, target)
        except OSError as exc:
            if exc.errno != errno.EXDEV:
                raise
            # No rename reaches beyond a mount point. If this copy stays behind, the next sync
            # deletes it like any file that is not served.
            beside = os.path.join(os.path.dirname(target), os.path.basename(self.path))
            _copy_privately(staged, beside)
            shutil.copymode(staged, beside)
            _replace(beside, target)
        parent = self.folder
        for actual, wanted in zip(self.spelling(path).split("/"), path.split("/"), strict=True):
            if actual != wanted:
                # In two steps, because some systems take a change of case alone for no change.
                aside = os.path.join(self.path, uuid.uuid4().hex)
                os.rename(os.path.join(parent, actual), aside)
                os.rename(aside, os.path.join(parent, wanted))
            parent = os.path.join(parent, wanted)

    def _besides(self, paths: Collection[str], writes: Collection[str]) -> list[str]:
        """Leave out the *paths* whose file is written, under whichever spelling."""
        written = set(map(self.identity, writes))
        return [path for path in paths if self.identity(path) not in written]

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold the folder's lock, or go ahead without it if this sync may not wait."""
        give_up = time.monotonic() + _MAX_LOCK_WAIT
        while True:
            with _lock(self.folder) as locked:
                impatient = self._deadline is None and time.monotonic() > give_up
                if locked is not False or impatient:
                    yield
                    return
            if self._deadline is not None and not self._deadline.left:
                raise self._deadline.expired("another sync on this minion")
            time.sleep(0.02)


def make_private_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        make_private_folder(os.path.dirname(folder))
        os.makedirs(folder, mode=_FOLDER_MODE, exist_ok=True)


def remove_empty_folders(folder: str) -> None:
    for parent, _, files in os.walk(folder, topdown=False):
        if not files:
            try:
                os.rmdir(parent)
            except OSError as exc:
                log.debug("Keeping %s: %s", parent, exc)


def _linked_folders(folder: str) -> Iterator[str]:
    """Yield the links to folders, such as a package that was put into utils by hand."""
    for form in forms_in(folder):
        for parent, names, _ in os.walk(os.path.join(folder, form)):
            paths = [os.path.join(parent, name) for name in names]
            yield from (os.path.relpath(path, folder) for path in paths if os.path.islink(path))


def _copy_privately(source: str, target: str) -> None:
    once_free(shutil.copyfile, source, target)
    os.chmod(target, 0o600)


def _replace(staged: str, target: str) -> None:
    if os.path.isfile(target):
        _inherit_metadata(staged, os.stat(target))
    try:
        os.replace(staged, target)
    except OSError as exc:
        if not isinstance(exc, PermissionError) and exc.errno != errno.EBUSY:
            raise
        # Stock overwrites, which works on a file that is open on Windows, that lies in a
        # read-only folder, or that is a mount point itself.
        shutil.copy2(staged, target)


def _inherit_metadata(path: str, old: os.stat_result) -> None:
    """Give a file the owner and mode of the one that it replaces, and a later time."""
    # Python trusts cached bytecode while the size and the whole second are unchanged.
    # And an mtime that is later than its ctime tells a running process that it had a forerunner.
    later = max(time.time(), old.st_mtime) + 1
    os.utime(path, (later, later))
    os.chmod(path, old.st_mode & 0o777)
    # Root may sync for a minion that runs as another user, who must still be able to read it.
    if sys.platform != "win32" and os.geteuid() == 0 and old.st_uid != 0:
        os.chown(path, old.st_uid, old.st_gid)


def _swept(workspace: str) -> bool:
    """Remove a workspace if its process has died, and tell whether it had."""
    try:
        with _lock(workspace) as locked:
            abandoned = bool(locked)
    except OSError as exc:  # It has just ended, or it belongs to another user.
        log.debug("Leaving %s alone: %s", workspace, exc)
        return False
    if abandoned:
        _discard(workspace)
    return abandoned


def _discard(workspace: str) -> None:
    # What cannot be removed now is harmless, and the next sync tries again.
    shutil.rmtree(workspace, ignore_errors=True)
    with contextlib.suppress(OSError):  # On Windows that has left the read-only files.
        salt.utils.files.rm_rf(workspace)
    with contextlib.suppress(OSError):  # Only Windows has this file.
        os.remove(f"{workspace}.lock")


@contextlib.contextmanager
def _lock(folder: str) -> Iterator[bool | None]:
    """Try to lock *folder*. Yield whether that worked, or None on a file system without locks."""
    if sys.platform == "win32":
        descriptor = os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT)
    else:
        descriptor = os.open(folder, os.O_RDONLY)
    _open_locks.add(descriptor)
    try:
        yield _try_locking(descriptor)
    finally:
        _open_locks.discard(descriptor)
        os.close(descriptor)


def _try_locking(descriptor: int) -> bool | None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as exc:
        if exc.errno in (errno.EAGAIN, errno.EACCES):
            return False
        log.warning("Syncing without a lock, which this file system refuses: %s", exc)
        return None
    return True


def _drop_inherited_locks() -> None:
    # A child that is forked during a sync would otherwise hold its locks for as long as it lives.
    while _open_locks:
        os.close(_open_locks.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
