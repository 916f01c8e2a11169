"""Drop what no Salt refresh drops of synced code: plain imports, and names that are gone."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

from . import _saltutil_files as files

# Besides public functions, what Salt's loader looks for in a module.
_LOADER_NAMES = (
    "__all__",
    "__func_alias__",
    "__init__",
    "__load__",
    "__outputter__",
    "__proxyenabled__",
    "__virtual__",
    "__virtual_aliases__",
    "__virtualname__",
)


def forget_imports(opts: Any) -> None:
    folder = os.path.join(opts["extension_modules"], "")
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if not str(names.get("__file__")).startswith(folder):
            continue
        if "__salt_loader__" in names:
            # Our own public names are not spelled out in our source.
            if not name.endswith(".module.saltutil"):
                _drop_removed_names(names)
        elif not name.startswith(("salt.", "_saltutil_wait_")):
            sys.modules.pop(name, None)


def _drop_removed_names(names: dict[str, Any]) -> None:
    """Salt runs new source in the old module object, where removed names would live on.

    The object itself has to stay: through it, Salt tells running jobs of a dry run.
    """
    path = names["__file__"]
    source = files.read(path) if path.endswith(".py") else None
    if source is None or names.get("_saltutil_source") == hash(source):
        return
    try:
        current = compile(source, path, "exec", dont_inherit=True).co_names
    except (SyntaxError, ValueError):  # Salt reports that as it loads the file
        return
    names["_saltutil_source"] = hash(source)
    for name, value in list(names.items()):
        if name not in current and (name in _LOADER_NAMES or _is_public_def(name, value, names)):
            names.pop(name, None)


def _is_public_def(name: str, value: Any, names: dict[str, Any]) -> bool:
    """Tell a public function of this module's top level from one that it imported or generated."""
    if name.startswith("_") or not inspect.isfunction(value):
        return False
    function = inspect.unwrap(value)
    return getattr(function, "__globals__", None) is names and "<" not in function.__qualname__
