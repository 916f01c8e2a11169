"""Let syncs take turns, so that a stuck one stops no other and an older one undoes no newer one.

1. A sync waits for a lock on the folder. One that may not wait long goes ahead without it.
2. Every change passes through the sync's own workspace: a file is renamed out of it or into it.
3. A sync removes all other workspaces before it asks the master anything. From then on the file
   system refuses every change by an older sync, at whatever instruction that was stopped.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator

log = logging.getLogger(__name__)

_WORKSPACE, _REVOKED = ".sync-", ".revoked"
_open_locks: set[int] = set()


class Overtaken(Exception):
    """A newer sync has begun, so what this one knows of the master may be out of date."""


class Turn:
    """One sync's right to change *folder*. Another thread may ``close`` it at any time."""

    def __init__(self, folder: str, patience: float) -> None:
        self._folder, self._patience = folder, patience
        self._mutex = threading.Lock()
        self._lock: int | None = None
        self._workspace = ""
        self.closed = False
        self.exclusive = False  # It has the lock, and has not been seen to be overtaken.

    def begin(self) -> None:
        """Wait for the lock, for no longer than the patience. Do nothing if it has begun."""
        if self._workspace:
            return
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        give_up = time.monotonic() + self._patience
        while not self._try_lock() and not self.closed and time.monotonic() < give_up:
            time.sleep(0.02)
        self.become_newest()
        self.exclusive = self._lock is not None

    def become_newest(self) -> None:
        with self._mutex:
            if self.closed:
                raise Overtaken
            self._workspace = tempfile.mkdtemp(prefix=_WORKSPACE, dir=self._folder)
        for entry in list(os.scandir(self._folder)):
            if entry.name.startswith(_WORKSPACE) and entry.path != self._workspace:
                _revoke(entry.path)

    @contextlib.contextmanager
    def passage(self) -> Iterator[str]:
        """Yield a new path in the workspace for one change. Raise ``Overtaken`` if that is gone."""
        try:
            yield os.path.join(self._workspace, uuid.uuid4().hex)
        except FileNotFoundError:
            if os.path.isdir(self._workspace):
                raise
            self.exclusive = False
            raise Overtaken from None

    def close(self) -> None:
        with self._mutex:
            self.closed = True
            if self._workspace:
                _revoke(self._workspace)
            if self._lock is not None:
                _open_locks.discard(self._lock)
                os.close(self._lock)
                self._lock = None

    def _try_lock(self) -> bool:
        with self._mutex:
            if not self.closed:
                self._lock = _lock(self._folder)
            return self._lock is not None


def _lock(folder: str) -> int | None:
    """Return a descriptor that locks *folder* until it is closed, or None if another has one."""
    if sys.platform == "win32":
        descriptor = os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT)
    else:
        descriptor = os.open(folder, os.O_RDONLY)
    _open_locks.add(descriptor)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as exc:
        if exc.errno in (errno.EAGAIN, errno.EACCES):
            _open_locks.discard(descriptor)
            os.close(descriptor)
            return None
        log.warning("Syncing without a lock, which this file system refuses: %s", exc)
    return descriptor


def _revoke(workspace: str) -> None:
    # It is renamed first, because that takes effect at once, and whoever owns it.
    revoked = workspace.removesuffix(_REVOKED) + _REVOKED
    with contextlib.suppress(FileNotFoundError):
        os.rename(workspace, revoked)
    # What cannot be removed now is harmless, and the next sync tries again.
    shutil.rmtree(revoked, ignore_errors=True)


def _drop_inherited_locks() -> None:
    # A child that is forked during a sync would otherwise hold the lock for as long as it lives.
    while _open_locks:
        os.close(_open_locks.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
