"""Try a push of saltutil-wait's own files, which Salt's loader would pass however broken they are.

It loads only ``saltutil.py``, and that file is made to load without its helpers.
"""

from __future__ import annotations

import importlib
import pathlib
import sys
import types
import uuid

from ._saltutil_core_data import Opts
from ._saltutil_core_faults import Fault, describe


def own_faults(opts: Opts, proxy: object) -> list[Fault]:
    """Import each of our files from the code on trial. Only a child process may do this."""
    faults = []
    for form, main_file in (("modules", "saltutil.py"), ("runners", "saltutil_rollout.py")):
        folder = pathlib.Path(opts["extension_modules"], form)
        # Without its main file, it is being uninstalled.
        if (folder / main_file).exists() and (cause := _first_fault(folder)):
            faults.append(Fault(f"_{form}/{cause}", "file"))
    return faults


def _first_fault(folder: pathlib.Path) -> str | None:
    package = types.ModuleType(f"_saltutil_wait_on_trial_{uuid.uuid4().hex}")
    package.__path__ = [str(folder)]
    sys.modules[package.__name__] = package
    patterns = ("saltutil.py", "_saltutil_*.py", "_saltutil_*/*.py")
    for path in [path for pattern in patterns for path in sorted(folder.glob(pattern))]:
        relative = path.relative_to(folder).as_posix()
        name = relative.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        # This is what a full disk or a broken-off copy leaves, and it imports without an error.
        if not path.stat().st_size:
            return f"{relative} is empty"
        try:
            module = importlib.import_module(f"{package.__name__}.{name}")
        except Exception as exc:
            return f"{relative} {describe(exc, str(path), read_pillar=False)}"
        if hasattr(module, "_missing_helpers") and (missing := module._missing_helpers()):
            return f"{relative} needs {missing[0]}, which is missing"
    return None
