"""The synced files on disk, and the names that Salt gives them.

Paths are relative to ``extension_modules`` and have forward slashes, as in ``modules/app.py``. On
the file server the same file is ``_modules/app.py``, and a sync reports it as ``modules.app``.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import pathlib
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import salt.utils.hashutils

log = logging.getLogger(__name__)

T = TypeVar("T")

# The files that Salt syncs.
SUFFIXES = (".py", ".pyx", ".so", ".zip")
# The seconds for which Windows may deny a read, while another sync replaces the file.
_MAX_DENIAL = 2.0


def code_stamp(folder: str) -> str:
    """Return a text that changes whenever a synced file below *folder* does."""
    files = [
        (path, each.st_ino, each.st_size, each.st_mtime_ns) for path, each in code_files(folder)
    ]
    return hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()


def code_files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__" and name[0] != "."]
        for name in names:
            if name.endswith(SUFFIXES):
                path = os.path.join(parent, name)
                with contextlib.suppress(FileNotFoundError):  # Another sync has just removed it.
                    yield path, os.stat(path)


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


def form_of(path: str) -> str:
    return path.partition("/")[0]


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


def drop_grains_cache(opts: Mapping[str, Any]) -> None:
    if opts.get("grains_cache"):
        try:
            pathlib.Path(opts["cachedir"], "grains.cache.p").unlink(missing_ok=True)
        except OSError as exc:  # On Windows, a reader may have it open.
            log.error("Could not remove the grains cache: %s", exc)


def file_hash(path: str, hash_type: str) -> str | None:
    try:
        return str(once_free(salt.utils.hashutils.get_hash, path, hash_type))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
