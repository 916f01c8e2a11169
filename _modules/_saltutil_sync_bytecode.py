"""The bytecode of synced modules, which our sync keeps where Salt's deletes it."""

from __future__ import annotations

import importlib.util
import logging
import marshal
import os
import pathlib
import shutil
import types

from ._saltutil_core_files import forms_in, listing, once_free, source_of

log = logging.getLogger(__name__)

_BYTECODE_HEADER = 16


def remove_damaged_bytecode(folder: str) -> None:
    """Python trusts bytecode by its header. If a power loss has cut the rest, every import fails.

    Salt's sync deletes all bytecode, which costs each later job the time to compile again.
    """
    for form in forms_in(folder):
        for name in listing(os.path.join(folder, form)):
            # saltutil.py sees to that of its own helpers, as it imports them.
            if source_of(name) == name or name.startswith("__pycache__/_saltutil_"):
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
