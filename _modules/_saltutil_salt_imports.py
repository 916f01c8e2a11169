"""Drop what no Salt refresh drops of synced code: plain imports, and names that are gone."""

from __future__ import annotations

import inspect
import os
import pathlib
import sys
import zipimport
from typing import Any

from ._saltutil_core_cache import code_stamp
from ._saltutil_core_types import Opts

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
# Per folder of synced code, its stamp when this process last dropped what it had of it.
_stamps: dict[str, str] = {}


def forget_imports(opts: Opts) -> None:
    """Drop what this process has of the synced code, if that code has changed on disk."""
    stamp = code_stamp(opts["extension_modules"])
    if _stamps.get(opts["extension_modules"]) != stamp:
        _forget(os.path.join(opts["extension_modules"], ""))
        _stamps[opts["extension_modules"]] = stamp


def switch_code(opts: Opts, folder: str) -> None:
    """Make this process take its synced code from *folder*. Only a child process may do this."""
    old, new = (os.path.join(each, "") for each in (opts["extension_modules"], folder))
    _forget(old)
    sys.path[:] = [path.replace(old, new) for path in sys.path]
    opts["utils_dirs"] = [path.replace(old, new) for path in opts["utils_dirs"]]
    opts["extension_modules"] = folder


def restart_needed(opts: Opts) -> str | None:
    """Say so if this process runs an old build of a synced extension, which nothing can unload."""
    folder = os.path.join(os.path.realpath(opts["extension_modules"]), "")
    if sys.platform != "linux":
        return None
    # A sync replaces a file by renaming, so Linux lists the old one as deleted.
    for line in os.fsdecode(pathlib.Path("/proc/self/maps").read_bytes()).splitlines():
        name = line.partition(folder)[2].removesuffix(" (deleted)")
        if name and line.endswith(" (deleted)") and os.path.exists(folder + name):
            return f"Python cannot replace _{name} in a running process: the minion needs a restart"
    return None


def _forget(folder: str) -> None:
    # First find them all: a namespace package reads its path through its parent.
    synced = [(name, each) for name, each in sys.modules.copy().items() if _is_from(folder, each)]
    for name, module in synced:
        if "__salt_loader__" in vars(module):
            # Our own public names are not spelled out in our source.
            if not name.endswith(".module.saltutil"):
                _drop_removed_names(vars(module))
        elif not name.startswith("_saltutil_wait_"):
            sys.modules.pop(name, None)
            # "from package import name" looks at the package's attributes first.
            parent, _, short = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(short, None)
    # Python also remembers what each folder and each zip file holds.
    for cache in (sys.path_importer_cache, vars(zipimport)["_zip_directory_cache"]):
        for path in [path for path in cache.copy() if str(path).startswith(folder)]:
            cache.pop(path, None)


def _is_from(folder: str, module: object) -> bool:
    names = getattr(module, "__dict__", {})
    # A package without an __init__.py has a path, but no file.
    paths = getattr(names.get("__path__"), "_path", ())
    return any(str(path).startswith(folder) for path in (names.get("__file__"), *paths))


def _drop_removed_names(names: dict[str, Any]) -> None:
    """Salt runs new source in the old module object, where removed names would live on.

    The object itself has to stay: through it, Salt tells running jobs of a dry run.
    """
    path = names["__file__"]
    if not path.endswith(".py"):
        return
    try:
        current = compile(pathlib.Path(path).read_bytes(), path, "exec", dont_inherit=True).co_names
    except (OSError, SyntaxError, ValueError):  # Salt will not load this file, and says why.
        return
    for name, value in list(names.items()):
        if name not in current and (name in _LOADER_NAMES or _is_public_def(name, value, names)):
            names.pop(name, None)


def _is_public_def(name: str, value: object, names: dict[str, Any]) -> bool:
    """Tell a public function of this module's top level from one that it imported or generated."""
    if name.startswith("_") or not inspect.isfunction(value):
        return False
    function = inspect.unwrap(value)
    return getattr(function, "__globals__", None) is names and "<" not in function.__qualname__
