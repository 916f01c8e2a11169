"""Tell whether an imported module came from the file that is on disk now.

Python keeps no record of that, and most modules were imported before we were. Any one of these
shows it. Without them, a module counts as old.

1. We have seen the module before, and have marked it with the digest of its file.
2. The file was last written before the import began.
3. It was imported before we were, at a time that nobody knows. But the file has had no other
   content since it was created, and nothing shows an earlier file of its name.
"""

from __future__ import annotations

import ast
import collections
import ctypes
import hashlib
import importlib.machinery
import importlib.util
import logging
import os
import pathlib
import struct
import sys
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any

Members = dict[str, Any]  # The globals of a module.

_MARK = "__saltutil_wait_origin__"
# The clock that stamps files moves in ticks, so it is up to this far behind.
_TICK = 0.01
# From the creation of a file to the end of its first write.
_FIRST_WRITE = 0.1

_RECORD = logging.makeLogRecord({})
# Salt imports logging before any synced code. A forked job inherits this time with the imports.
PYTHON_STARTED = _RECORD.created - _RECORD.relativeCreated / 1000


class _ImportClock:
    """A finder for ``sys.meta_path`` that finds nothing, and notes when each import begins."""

    def __init__(self) -> None:
        self.saltutil_wait_times: dict[str, float] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.saltutil_wait_times[name] = time.time()


def _import_times() -> dict[str, float]:
    """Start the clock, unless another build of ours has left one in this process."""
    clocks: list[Any] = [each for each in sys.meta_path if hasattr(each, "saltutil_wait_times")]
    clock: _ImportClock = clocks[0] if clocks else _ImportClock()
    if not clocks:
        # A new list, because another thread may be going through the old one.
        sys.meta_path = [clock, *sys.meta_path]
    return clock.saltutil_wait_times


_IMPORT_TIMES = _import_times()


def is_current(name: str, members: Members) -> bool:
    """Tell whether the module *name* came from the file on disk, and remember the answer."""
    path = file_of(members)
    if path is None:
        return True
    # The digest comes first. If a sync replaces the file meanwhile, the evidence then fails.
    digest = file_digest(members)
    if digest is None:
        return False
    if _MARK not in members:
        try:
            is_shown = last_written(path) < import_began(name)
            if not is_shown and name not in _IMPORT_TIMES:
                is_shown = _is_first_of_its_name(members)
        except FileNotFoundError:
            return False
        mark(members, digest if is_shown else None)
    return bool(members[_MARK] == digest)


def matches_its_file(members: Members) -> bool:
    """Tell whether a module has the functions and the plain constants of the file on disk."""
    loader = members.get("__loader__")
    if not isinstance(loader, importlib.machinery.SourceFileLoader):
        return True
    if not os.path.exists(loader.path) or not _has_same_functions(members, loader):
        return False
    tree = ast.parse(pathlib.Path(loader.path).read_bytes())
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assigned = collections.Counter(
        node.id for node in assignments if isinstance(node.ctx, ast.Store)
    )
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            name = ast.unparse(node.targets[0])
            # One that is assigned twice may have changed as the module ran.
            if assigned[name] == 1 and members.get(name) != node.value.value:
                return False
    return True


def mark(members: Members, digest: str | None) -> None:
    """Record what a module came from. With None, it counts as old for good."""
    members[_MARK] = digest


def file_digest(members: Members) -> str | None:
    """Digest the file that a module would come from now. None if there is none."""
    digest = hashlib.sha256()
    try:
        with open(file_of(members) or "", "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return digest.hexdigest()


def import_began(name: str) -> float:
    """Return a time before which the module *name* was not imported."""
    return _IMPORT_TIMES.get(name, PYTHON_STARTED)


def last_written(path: str) -> float:
    """Return a time since which a file has not changed."""
    status = os.stat(path)
    # Anybody can set the mtime, and our own install does. Windows has nothing better.
    return (status.st_mtime if sys.platform == "win32" else status.st_ctime) + _TICK


def file_of(members: Members) -> str | None:
    """Return a module's file, or its zip file. A package without ``__init__.py`` has none."""
    return getattr(members.get("__loader__"), "archive", None) or members.get("__file__")


def _is_first_of_its_name(members: Members) -> bool:
    """Tell whether a file that has arrived while this process ran has replaced no other."""
    path = str(file_of(members))
    # Salt's sync writes over a file, and ours gives its successor a later time than its creation.
    created = _created(path)
    if created is None or abs(os.path.getmtime(path) - created) > _FIRST_WRITE:
        return False
    # That leaves a file that was deleted or renamed away, and then created again.
    loader = members.get("__loader__")
    if not isinstance(loader, importlib.machinery.SourceFileLoader):
        return True
    return not _has_older_bytecode(path) and _has_same_functions(members, loader)


def _created(path: str) -> float | None:
    """Return the time at which a file was created, if the system knows."""
    if sys.platform != "linux":
        status = os.stat(path)
        return getattr(status, "st_birthtime", status.st_ctime if os.name == "nt" else None)
    # On Linux, os.stat leaves it out. These numbers are those of the manual page statx(2).
    at_fdcwd, statx_btime, btime_offset = -100, 0x800, 80
    answer = ctypes.create_string_buffer(256)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    if statx is None or statx(at_fdcwd, os.fsencode(path), 0, statx_btime, answer) != 0:
        return None
    (known,) = struct.unpack_from("I", answer)
    seconds, nanoseconds = struct.unpack_from("qI", answer, btime_offset)
    return seconds + nanoseconds / 1e9 if known & statx_btime else None


def _has_older_bytecode(path: str) -> bool:
    """Tell whether Python has last compiled another file of this name. See PEP 552."""
    try:
        with pathlib.Path(importlib.util.cache_from_source(path)).open("rb") as file:
            header = file.read(16)
    except FileNotFoundError:  # Every sync of Salt's own deletes it.
        return False
    status = os.stat(path)
    return header[8:] != struct.pack("<II", int(status.st_mtime), status.st_size)


def _has_same_functions(members: Members, loader: importlib.machinery.SourceFileLoader) -> bool:
    try:
        on_disk = set(_code_within(loader.get_code(loader.name)))
    except (SyntaxError, ValueError, EOFError, ImportError):  # So it was not imported from this.
        return False
    classes = [value for value in members.copy().values() if issubclass(type(value), type)]
    for namespace in (members, *map(vars, classes)):
        for code in _functions(list(namespace.values())):
            if code.co_filename == loader.path and code not in on_disk:
                return False
    return True


def _functions(values: Iterable[Any]) -> Iterator[types.CodeType]:
    return (value.__code__ for value in values if type(value) is types.FunctionType)


def _code_within(code: Any) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _code_within(constant)
