"""Renew what no refresh of Salt's does: plain imports, and names that are gone.

Salt's loader runs a module's file again at each refresh. But if that file says ``import kit``,
Python hands it the ``_utils/kit.py`` that the daemon imported long ago. And because the loader runs
the new source in the old module object, a function that was deleted from the file lives on.

Importing everything anew would lose whatever such a module keeps, such as a connection. So only
those are renewed that have changed, or that import one which has. A *unit* is one file or package
at the top of a synced folder, such as ``utils/kit``.
"""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.util
import inspect
import logging
import os
import pathlib
import re
import symtable
import sys
import zipimport
from collections.abc import Collection, Iterator
from typing import Any

import salt.config
import salt.loader
from salt.loader.lazy import LOADED_BASE_NAME

from . import _saltutil_salt_origin as origin
from ._saltutil_core_data import Opts
from ._saltutil_core_files import code_files

log = logging.getLogger(__name__)

# For each top-level name in each folder, such as "utils/kit", the size and time of its files.
Versions = dict[str, set[tuple[str, int, int]]]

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
# Our helpers and the runner's. A new build has a package of a new name, so none needs renewing.
_OUR_PACKAGES = ("_saltutil_wait_", "_saltutil_rollout_")
_ANYTHING = "*"
_IMPORT_FUNCTIONS = ("import_module", "__import__")
# The files of one sync arrive within this many seconds, before any of them is imported.
_ONE_INSTALL = 0.5
_MAKES_NAMES = re.compile(r"\bimport\s*\*|\b(exec|globals|locals|setattr|vars)\(")
# Per folder of synced code, what it held when this process last renewed its imports from it.
_renewed: dict[str, Versions] = {}


def renew_imports(opts: Opts) -> str | None:
    """Bring this process up to the synced code on disk. Say so if a module has to stay old."""
    # Salt does this as it starts, but only for a folder that exists by then.
    salt.config.insert_system_path(opts, opts["utils_dirs"])
    folder = os.path.join(opts["extension_modules"], "")
    now = _versions(folder)
    before = _renewed.get(folder)
    if now == before:
        return None
    _forget_listings(folder)
    stale = _with_importers(folder, _outdated(folder))
    changed = _changed(before, now) if before is not None else _written_since_start(folder)
    for name, members in _imports_from(folder).items():
        unit = _unit(folder, members)
        if "__salt_loader__" in members:
            # Our own public names are not spelled out in our source.
            if unit in changed and unit != "modules/saltutil":
                _drop_removed_names(members, folder)
        elif _is_loaders(name) and unit in stale:  # It is part of a package that Salt loads.
            _unimport(name)

    errors = _import_again(folder, stale)
    stuck = sorted(errors)
    # With no files, they differ from the folder at the next call, which therefore tries again.
    _renewed[folder] = {**now, **{unit: set() for unit in stuck}}
    if not stuck:
        return None
    return (
        f"the old _{stuck[0]} stays in use, because the new one raises {errors[stuck[0]]}. "
        "If it can run only once in a process, the minion needs a restart"
    )


def import_from_now_on(opts: Opts, new: str) -> None:
    """Make this child process import its synced code from the folder *new*."""
    renew_imports(opts)
    live = os.path.join(opts["extension_modules"], "")
    # An imported module that is the same in both stays, as it will in the daemon.
    changed = _changed(_versions(live), _versions(new))
    stale = _with_importers(live, changed)
    for name, members in _imports_from(live).items():
        if _is_loaders(name) or _unit(live, members) in stale:
            _unimport(name)
    _forget_listings(live)
    sys.path[:] = [path.replace(live, new) for path in sys.path]


def _versions(folder: str) -> Versions:
    versions: Versions = {}
    for path, status in code_files(folder):
        version = path.removeprefix(folder), status.st_size, status.st_mtime_ns
        versions.setdefault(_unit_of(folder, path), set()).add(version)
    return versions


def _changed(before: Versions, now: Versions) -> set[str]:
    return {unit for unit in {*before, *now} if before.get(unit) != now.get(unit)}


def _written_since_start(folder: str) -> set[str]:
    written = _write_times(folder)
    return {_unit_of(folder, path) for path in written if written[path] > origin.PYTHON_STARTED}


def _write_times(folder: str) -> dict[str, float]:
    times = {}
    for path, _ in code_files(folder):
        with contextlib.suppress(FileNotFoundError):  # Another sync has just removed it.
            times[path] = origin.last_written(path)
    return times


def _outdated(folder: str) -> set[str]:
    """Name the imported modules for which an import would now find other files."""
    modules = _imported_modules(folder)
    written = _write_times(folder)
    files = {name: origin.file_of(members) for name, members in modules.items()}
    unused = written.keys() - files.values()
    outdated = set()
    for name, path in files.items():
        if path is None:
            continue
        unit = _unit_of(folder, path)
        # It may have looked for a file that has come since, as in "try: import extra".
        imported = max(origin.import_began(name), written.get(path, 0) + _ONE_INSTALL)
        newer = {_unit_of(folder, each) for each in unused if written[each] > imported}
        has_changed = not origin.is_current(name, modules[name]) or unit in newer
        if has_changed or imports_any(_location(modules[name]), _names_in_utils(newer)):
            outdated.add(unit)
    return outdated


def _with_importers(folder: str, changed: Collection[str]) -> set[str]:
    """Add the imported modules that import a changed one. They may hold its old values."""
    modules = {name: _location(members) for name, members in _imported_modules(folder).items()}
    units = {name: _unit_of(folder, path) for name, path in modules.items()}
    stale: set[str] = set()
    found = set(changed)
    while found:
        stale |= found
        names = _names_in_utils(found)
        for name, unit in units.items():
            if unit in found and not _is_loaders(name):
                names.add(name.partition(".")[0])
        others = [name for name in modules if units[name] not in stale]
        found = {units[name] for name in others if imports_any(modules[name], names)}
    return stale


def _names_in_utils(units: Collection[str]) -> set[str]:
    """Return the names by which any code can import these, as far as they are on the path."""
    return {unit.removeprefix("utils/") for unit in units if unit.startswith("utils/")}


def imports_any(path: str, names: Collection[str], if_unclear: bool = True) -> bool:
    """Tell whether a file imports one of these top-level names."""
    if not names or os.path.isdir(path) or path.endswith(".so"):
        return False
    try:
        source = importlib.util.decode_source(pathlib.Path(path).read_bytes())
        # Parsing takes a thousand times as long as this look, and the daemon's loop waits for it.
        lines = _import_lines(source)
        if not any(word in lines for word in (*names, *_IMPORT_FUNCTIONS)):
            return False
        imported = _imported_by(source)
    except (OSError, SyntaxError, ValueError):  # It lies in a zip file, or it has changed.
        return if_unclear
    return not imported.isdisjoint(names) or (if_unclear and _ANYTHING in imported)


def _import_lines(source: str) -> str:
    lines = source.replace("\\\n", " ").split("\n")
    return "\n".join(line for line in lines if "import" in line)


def _imported_by(source: str) -> set[str]:
    """Return the top-level names that code imports, or ``_ANYTHING`` where that does not show."""
    names: set[str] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(str(node.module))
        elif getattr(node, "attr", getattr(node, "id", "")) in _IMPORT_FUNCTIONS:
            names.add(_ANYTHING)
    return {name.partition(".")[0] for name in names}


def _is_in_use(folder: str, unit: str) -> bool:
    others = (path for path, _ in code_files(folder) if _unit_of(folder, path) != unit)
    name = unit.partition("/")[2]
    return any(imports_any(path, [name], if_unclear=False) for path in others)


def _import_again(folder: str, stale: Collection[str]) -> dict[str, str]:
    """Replace the *stale* modules. One that raises keeps its old code, as in stock Salt.

    Return the name of each one's exception. They go in the order in which their imports ended, so
    what one of them imports is ready by then.
    """
    old: dict[str, dict[str, Any]] = {}
    for name, members in _imports_from(folder).items():
        unit = _unit(folder, members)
        if unit in stale and not _is_loaders(name):
            old[unit] = {**old.pop(unit, {}), name: sys.modules.pop(name)}
    errors = {}
    for unit, modules in old.items():
        # Salt's loader puts a module's own folder on the path while it loads.
        beside = os.path.join(folder, unit.partition("/")[0])
        sys.path.append(beside)
        try:
            for name, module in modules.items():
                _import_if_there(name, origin.file_digest(vars(module)))
        except (Exception, SystemExit) as exc:
            if not _is_in_use(folder, unit):
                log.warning("Dropping _%s: it raises %s, and is unused", unit, type(exc).__name__)
                continue
            log.warning("Keeping the imported _%s: it raises %s", unit, type(exc).__name__)
            errors[unit] = type(exc).__name__
            sys.modules.update(modules)
            for module in modules.values():
                origin.mark(vars(module), None)
        finally:
            sys.path.remove(beside)
    return errors


def _import_if_there(name: str, digest: str | None) -> None:
    """Import a module whose file has just had this *digest*, or was missing."""
    try:
        with _writing_no_bytecode():
            module = importlib.import_module(name)
    except ModuleNotFoundError as exc:
        if not f"{name}.".startswith(f"{exc.name}."):
            raise
        return
    if digest and digest == origin.file_digest(getattr(module, "__dict__", {})):
        origin.mark(vars(module), digest)


@contextlib.contextmanager
def _writing_no_bytecode() -> Iterator[None]:
    """A trial comes before the daemon, for which the old bytecode is a sign of the old file."""
    before = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def restart_needed(opts: Opts) -> str | None:
    """Say so if this process runs an old build of a synced extension, which nothing can unload."""
    if sys.platform != "linux":
        return None
    folder = os.path.join(os.path.realpath(opts["extension_modules"]), "")
    # A sync replaces a file by renaming, so Linux lists the old one as deleted.
    for line in os.fsdecode(pathlib.Path("/proc/self/maps").read_bytes()).splitlines():
        name = line.partition(folder)[2].removesuffix(" (deleted)")
        if name and line.endswith(" (deleted)") and os.path.exists(folder + name):
            return f"Python cannot replace _{name} in a running process: the minion needs a restart"
    return None


def _imports_from(folder: str) -> dict[str, dict[str, Any]]:
    """Return the globals of each imported module from *folder*, but for our own helpers."""
    found = {}
    for name, module in sys.modules.copy().items():
        members = getattr(module, "__dict__", {})
        if _location(members).startswith(folder) and not name.startswith(_OUR_PACKAGES):
            found[name] = members
    return found


def _imported_modules(folder: str) -> dict[str, dict[str, Any]]:
    """Leave out of the imports those that Salt's loader runs again by itself."""
    imports = _imports_from(folder)
    return {name: members for name, members in imports.items() if "__salt_loader__" not in members}


def _location(members: dict[str, Any]) -> str:
    # A package without an __init__.py has a path, but no file.
    paths = getattr(members.get("__path__"), "_path", None) or [""]
    return str(members.get("__file__") or paths[0])


def _unit(folder: str, members: dict[str, Any]) -> str:
    return _unit_of(folder, _location(members))


def _unit_of(folder: str, path: str) -> str:
    form, _, rest = path.removeprefix(folder).partition(os.sep)
    first = rest.partition(os.sep)[0]
    return f"{form}/{first.partition('.')[0]}"


def _is_loaders(name: str) -> bool:
    """Tell a module that Salt's loader has loaded from one that was imported."""
    members = getattr(sys.modules.get(name), "__dict__", {})
    return name.startswith(LOADED_BASE_NAME) or "__salt_loader__" in members


def _unimport(name: str) -> None:
    sys.modules.pop(name, None)
    # "from package import name" looks at the package's attributes first.
    parent, _, short = name.rpartition(".")
    getattr(sys.modules.get(parent), "__dict__", {}).pop(short, None)


def _forget_listings(folder: str) -> None:
    """Python also remembers what each folder and each zip file holds."""
    for cache in (sys.path_importer_cache, vars(zipimport)["_zip_directory_cache"]):
        for path in cache.copy():
            if str(path).startswith(folder):
                cache.pop(path, None)


def _drop_removed_names(members: dict[str, Any], folder: str) -> None:
    """Salt runs new source in the old module object, where removed names would live on.

    The object itself has to stay: through it, Salt tells running jobs of a dry run.
    """
    path = members["__file__"]
    if not path.endswith(".py"):
        return
    try:
        source = importlib.util.decode_source(pathlib.Path(path).read_bytes())
        symbols = symtable.symtable(source, path, "exec").get_symbols()
    except (OSError, SyntaxError, ValueError):  # Salt will not load this file, and says why.
        return
    bound = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    makes_names = _MAKES_NAMES.search(source)
    unbound = {name: value for name, value in members.copy().items() if name not in bound}
    for name, value in unbound.items():
        if name in _LOADER_NAMES:
            members.pop(name, None)
        elif not name.startswith("_") and inspect.isfunction(value):
            code = getattr(inspect.unwrap(value), "__code__", value.__code__)
            # Where source makes names as it runs, only a function of a plain def is surely gone.
            is_plain_def = code.co_filename == path and "<" not in value.__qualname__
            if code.co_filename.startswith(folder) and (is_plain_def or not makes_names):
                members.pop(name, None)
