"""The synced files on disk, and the names that Salt gives them.

Paths are relative to ``extension_modules`` and have forward slashes, as in ``modules/app.py``. On
the file server the same file is ``_modules/app.py``, and a sync reports it as ``modules.app``.
"""

from __future__ import annotations

import importlib.util
import logging
import marshal
import os
import pathlib
import re
import shutil
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import TypeVar

import salt.utils
import salt.utils.hashutils

from .._saltutil_imports import SUFFIXES

log = logging.getLogger(__name__)

T = TypeVar("T")

# The seconds for which Windows may deny a read, while another sync replaces the file.
_MAX_DENIAL = 2.0
_BYTECODE_HEADER = 16


def live_files(folder: str) -> Iterator[str]:
    """Yield the synced files: no workspaces, no bytecode and no dangling links."""
    for form in forms_in(folder):
        for name in listing(os.path.join(folder, form)):
            path = os.path.join(folder, form, name)
            # A master that is not root may hold files that only root can read. It runs none.
            if source_of(name) == name and os.path.isfile(path) and os.access(path, os.R_OK):
                yield f"{form}/{name}"


def forms_in(folder: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [name for name in names if not name.startswith(".")]


def listing(folder: str) -> Iterator[str]:
    """Yield each file below *folder*, relative to it and with forward slashes."""
    for parent, _, names in os.walk(folder):
        below = os.path.join(parent, "").removeprefix(os.path.join(folder, ""))
        for name in names:
            yield below.replace(os.sep, "/") + name


def source_of(relative: str) -> str:
    """Return the source that a bytecode file belongs to; any other file is its own."""
    *parents, name = relative.split("/")
    if parents[-1:] == ["__pycache__"] and ".pyc" in name:
        stem = name.partition(".pyc")[0].partition(".cpython")[0]
        return "/".join([*parents[:-1], f"{stem}.py"])
    return relative


def once_free(read: Callable[..., T], *arguments: object) -> T:
    """Call *read*. Windows denies it a file for a moment while another sync replaces that."""
    give_up = time.monotonic() + _MAX_DENIAL
    while sys.platform == "win32" and time.monotonic() < give_up:
        try:
            return read(*arguments)
        except PermissionError:
            time.sleep(0.02)
    return read(*arguments)


def module_name(relative: str) -> str:
    return os.path.splitext(relative)[0].replace("/", ".")


def module_names(paths: list[str]) -> list[str]:
    """Turn ``modules/app.py`` into ``modules.app``. Bytecode and data files have no such name."""
    return sorted({module_name(path) for path in paths if path.endswith(SUFFIXES)})


def loaders_folder(path: str) -> tuple[str, str]:
    """Split a synced path into the folder that one of Salt's loaders reads, and the rest."""
    found = re.fullmatch(r"(resources/(?:[^/]+/)?(?:modules|states)|[^/]+)/(.*)", path, re.DOTALL)
    assert found is not None
    return found[1], found[2]


def loaded_as(relative: str) -> str | None:
    """Name the module that Salt's loader makes of a file. A package's other files are none."""
    first, *rest = relative.split("/")
    if first.startswith(("_", ".")) or not relative.endswith(SUFFIXES):
        return None
    if not rest and relative.endswith(".so"):
        return first.partition(".")[0]
    if not rest:
        return module_name(first)
    if len(rest) == 1 and module_name(rest[0]) == "__init__":
        return first
    return None


def file_hash(path: str, hash_type: str) -> str | None:
    try:
        return str(once_free(salt.utils.hashutils.get_hash, path, hash_type))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


# Their bytecode, which our sync keeps where Salt's deletes it.


def remove_damaged_bytecode(folder: str) -> None:
    """Python trusts bytecode by its header. If a power loss has cut the rest, every import fails.

    Salt's sync deletes all bytecode, which costs each later job the time to compile again.
    """
    for form in forms_in(folder):
        for name in listing(os.path.join(folder, form)):
            # saltutil.py sees to that of its own helpers, as it imports them.
            if source_of(name) == name or name.removeprefix("__pycache__/").startswith(
                "_saltutil_"
            ):
                continue
            path = os.path.join(folder, form, name)
            try:
                if _is_damaged(pathlib.Path(path).read_bytes()):
                    log.warning("Removing %s, which is damaged", path)
                    os.remove(path)
            except FileNotFoundError:
                log.debug("Another sync has removed %s", path)
            except OSError as exc:
                log.warning("Could not check or remove %s: %s", path, exc)


def _is_damaged(bytecode: bytes) -> bool:
    if not bytecode.startswith(importlib.util.MAGIC_NUMBER):  # Python does without such a file.
        return False
    try:
        return not isinstance(marshal.loads(bytecode[_BYTECODE_HEADER:]), types.CodeType)
    except (EOFError, ValueError, TypeError, SystemError):
        return True


def copy_bytecode(source: str, target: str) -> None:
    """Spare a trial the compiling. The bytecode fits any copy that has the time of its source."""
    cached = importlib.util.cache_from_source(source)
    if source.endswith(".py") and os.access(cached, os.R_OK):  # It may be root's.
        copy = importlib.util.cache_from_source(target)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        once_free(shutil.copyfile, cached, copy)
