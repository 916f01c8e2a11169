"""Notice grains that could not be read. Salt logs that, and carries on without them."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

import salt.grains.extra
import salt.utils.platform
import salt.utils.yaml

from . import _saltutil_files as files

_MAX_FAULTS = 10


@contextlib.contextmanager
def raising_grains() -> Iterator[list[str]]:
    """Collect the names of the custom grain functions that raise on this thread meanwhile."""
    names: list[str] = []
    thread, logger = threading.get_ident(), logging.getLogger("salt.loader")

    def note(record: logging.LogRecord) -> bool:
        if (
            threading.get_ident() == thread
            and str(record.msg).startswith("Failed to load grains defined in")
            and isinstance(record.args, tuple)
            and _is_custom_grain(record.args[-1])
        ):
            names.append(str(record.args[0]))
        return True

    logger.addFilter(note)
    try:
        yield names
    finally:
        logger.removeFilter(note)


def grain_errors(opts: Any, raised: list[str]) -> str | None:
    """Say why a read of the grains is incomplete, if it is. *raised* is from ``raising_grains``."""
    faults = [f"the custom grain {name} raised; see the minion log" for name in raised]
    faults = [*_static_file_faults(opts), *faults][:_MAX_FAULTS]
    return "the grains could not be read: " + "; ".join(faults) if faults else None


def _is_custom_grain(function: Any) -> bool:
    """Leave out Salt's own grains, and helpers that Salt calls without their arguments."""
    return ".ext.grains." in getattr(function, "__module__", "") and not any(
        each.default is each.empty
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and name not in ("proxy", "grains")
        for name, each in inspect.signature(function).parameters.items()
    )


def _static_file_faults(opts: Any) -> Iterator[str]:
    if "conf_file" not in opts:
        return
    folder = opts["conf_file"]
    if not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    if salt.utils.platform.is_proxy():
        folder = os.path.join(folder, "proxy.d", opts["id"])
    path = os.path.join(folder, "grains")
    # The parser that Salt uses for this file: since 3008, PyYAML's own.
    parser = getattr(salt.grains.extra, "yaml", salt.utils.yaml)
    try:
        grains = parser.safe_load(files.read(path) or b"")
    except OSError as exc:
        yield str(exc)
    except Exception as exc:  # not only YAMLError: a bad date is a ValueError
        mark = getattr(exc, "problem_mark", None)
        yield f"{path} is not valid YAML" + (f" near line {mark.line + 1}" if mark else "")
    else:
        if grains and not isinstance(grains, dict):
            yield f"{path} does not hold 'name: value' pairs"
