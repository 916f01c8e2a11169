"""Change the synced files on disk so that no reader sees half of one."""

from __future__ import annotations

import compileall
import contextlib
import errno
import hashlib
import logging
import os
import sys
import tempfile
from collections.abc import Collection, Iterator

log = logging.getLogger(__name__)


class FolderLock:
    """Keeps two syncs apart, across processes and threads. The system frees it with its owner."""

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        if sys.platform == "win32":
            self._fd = os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT)
        else:
            self._fd = os.open(folder, os.O_RDONLY)

    def try_acquire(self) -> bool:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(self._fd, msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as exc:
            if exc.errno in (errno.EAGAIN, errno.EACCES):
                return False
            log.warning("Syncing without a lock, which this file system refuses: %s", exc)
        return True

    def close(self) -> None:
        os.close(self._fd)


def digest(content: bytes, hash_type: str) -> str:
    return hashlib.new(hash_type, content, usedforsecurity=False).hexdigest()


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def write(path: str, content: bytes) -> None:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        _make_private_folder(folder)
    fd, temporary = tempfile.mkstemp(dir=folder, prefix="_", suffix=".tmp")
    try:
        with os.fdopen(fd, "wb") as file:
            file.write(content)
        if os.path.isfile(path):
            _succeed(temporary, os.stat(path))
        os.replace(temporary, path)
    except BaseException:
        os.remove(temporary)
        raise


def _succeed(path: str, old: os.stat_result) -> None:
    """Give a file the owner and mode of the one that it replaces, and a later time."""
    # Python trusts cached bytecode while the size and the whole second are unchanged.
    stamp = max(os.path.getmtime(path), old.st_mtime + 1)
    os.utime(path, (stamp, stamp))
    os.chmod(path, old.st_mode & 0o777)
    # Root may sync for a minion that runs as another user, who must still be able to read it.
    if sys.platform != "win32" and os.geteuid() == 0 and old.st_uid != 0:
        os.chown(path, old.st_uid, old.st_gid)


def _make_private_folder(folder: str) -> None:
    parent = os.path.dirname(folder)
    if not os.path.isdir(parent):
        _make_private_folder(parent)
    os.makedirs(folder, mode=0o700, exist_ok=True)


def syntax_error(content: bytes, name: str) -> str | None:
    try:
        compile(content, name, "exec", dont_inherit=True)
    except SyntaxError as exc:
        where = f" on line {exc.lineno}" if exc.lineno else ""
        return f"{name} has a syntax error{where}: {exc.msg}"
    except ValueError as exc:
        return f"{name} has a syntax error: {exc}"
    return None


def compiles(path: str) -> bool:
    """Tell cheaply, through the bytecode cache, whether a Python file is known to be sound."""
    return bool(compileall.compile_file(path, quiet=2))


def listing(folder: str) -> Iterator[str]:
    """Yield each file below *folder*, relative to it and with forward slashes."""
    for parent, _, names in os.walk(folder):
        relative = os.path.relpath(parent, folder).replace(os.sep, "/")
        yield from (name if relative == "." else f"{relative}/{name}" for name in names)


def source_of(relative: str) -> str:
    """Return the source that a bytecode file belongs to; any other file is its own."""
    *parents, name = relative.split("/")
    if parents[-1:] == ["__pycache__"] and ".pyc" in name:
        return "/".join([*parents[:-1], name.partition(".pyc")[0].split(".cpython")[0] + ".py"])
    return relative


def remove(folder: str, files: Collection[str]) -> None:
    """Remove *files* from *folder*, then every folder that is left empty."""
    # Bytecode first: Salt's loader would go on loading a module from that alone.
    for relative in sorted(files, key=lambda name: source_of(name) == name):
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(folder, relative))
    for parent, _, names in os.walk(folder, topdown=False):
        if not names:
            try:
                os.rmdir(parent)
            except OSError as exc:
                log.debug("Keeping %s: %s", parent, exc)
