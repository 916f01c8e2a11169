"""Renew what no refresh of Salt's does: plain imports, and names that are gone.

Salt's loader runs a module's file again at each refresh. But if that file says ``import kit``,
Python hands it the ``_utils/kit.py`` that the process imported long ago.

The rule: a synced module is imported anew if its files have been written since this process last
looked, if a library that it did without can be found now, or if it imports a module for which one
of these holds. Before the first look, the start of the process counts as the last one. Every other
module stays, and so does whatever it keeps, such as a connection. If the new import raises, the old
module stays in use, and the caller is told so unless nothing shows that the two differ.

A *unit* is one file or package at the top of a synced folder, such as ``utils/kit``. It is renewed
as a whole. Paths are relative to ``extension_modules``, as in ``utils/kit/part.py``.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import logging
import os
import pathlib
import re
import site
import symtable
import sys
import types
import zipimport
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import salt.config
import salt.utils.entrypoints
from salt.loader.lazy import LOADED_BASE_NAME

from ._saltutil_data import Opts

log = logging.getLogger(__name__)

Members = dict[str, Any]  # The globals of a module.
Versions = dict[str, set[tuple[str, int, int]]]  # By unit, the path, size and time of each file.

# Stands for the name of an import that the source does not show.
ANYTHING = "*"
_IMPORT_FUNCTIONS = ("import_module", "__import__", "find_spec")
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
# The files that Salt syncs.
SUFFIXES = (".py", ".pyx", ".so", ".zip")
_MAKES_NAMES = re.compile(r"\bimport\s*\*|\b(exec|globals|locals|setattr|vars)\(")
# Our helpers and the runner's. A new build has a package of a new name, so none needs renewing.
_OUR_PACKAGES = ("_saltutil_wait_", "_saltutil_rollout_")
# The clock that stamps files moves in ticks, so it is up to this many seconds behind.
_TICK = 0.01

# Salt imports logging before any synced code. A forked job inherits this time with the imports.
_RECORD = logging.makeLogRecord({})
_PYTHON_STARTED = _RECORD.created - _RECORD.relativeCreated / 1000

# What the last look has found: in each extension_modules, and in each folder of libraries.
_synced_seen: dict[str, Versions] = {}
_libraries_seen: dict[str, float] = {}


# The rule.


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


def form_of(path: str) -> str:
    return path.partition("/")[0]


def renew_imports(opts: Opts) -> str | None:
    """Bring this process up to the code on disk. Say so if a module has to stay old."""
    # Salt does this as it starts, but only for a folder that exists by then.
    salt.config.insert_system_path(opts, opts["utils_dirs"])
    folder = os.path.join(opts["extension_modules"], "")
    before = _synced_seen.get(folder)
    now = _versions(folder)
    has_new_libraries = _take_in_new_libraries(folder)
    if now == before and not has_new_libraries:  # The daemon's loop waits for no more than this.
        return None

    _forget_listings(folder)
    changed = _written_since_start(folder) if before is None else _changed(before, now)
    lacking = set(_lacking_a_library(folder)) if has_new_libraries else set()
    stale = _with_imported_importers(folder, changed | lacking)
    # A file that this process has not seen before may have come before its import, as it does at a
    # minion's first sync. Python does not record which version of a file it has imported.
    unseen = changed.difference(before or ())
    in_doubt = unseen.difference(_visibly_changed(folder, unseen))
    surely_stale = _with_imported_importers(folder, (changed - in_doubt) | lacking)

    _renew_for_salts_loader(folder, changed, stale)
    errors = _import_again(folder, stale, surely_stale)
    # With no files, they differ from the folder at the next look, which therefore tries again.
    _synced_seen[folder] = {**now, **{unit: set() for unit in errors}}
    if not errors:
        return None
    unit = min(errors)
    return (
        f"the old _{unit} stays in use, because the new one raises {errors[unit]}. "
        "If it can run only once in a process, the minion needs a restart"
    )


def import_from_now_on(opts: Opts, new: str) -> None:
    """Make this child process import its synced code from the folder *new*."""
    renew_imports(opts)
    live = os.path.join(opts["extension_modules"], "")
    # An imported module that is the same in both stays, as it will in the daemon.
    stale = _with_imported_importers(live, _changed(_versions(live), _versions(new)))
    for name, path in _modules_from(live).items():
        if _is_loaders(name) or unit_of(path) in stale:
            _unimport(name)
    _forget_listings(live)
    sys.path[:] = [path.replace(live, new) for path in sys.path]


def restart_needed(opts: Opts) -> str | None:
    """Say so if this process runs an old build of a synced extension, which nothing can unload."""
    folder = os.path.join(opts["extension_modules"], "")
    try:
        maps = os.fsdecode(pathlib.Path("/proc/self/maps").read_bytes())
    except OSError:  # This is not Linux, or it is a chroot without /proc.
        imported = {path for path in _modules_from(folder).values() if path.endswith(".so")}
        replaced = [path for path in imported if has_replaced_another(folder + path)]
    else:
        # A sync replaces a file by renaming, so Linux lists the old one as deleted.
        real = re.escape(os.path.join(os.path.realpath(folder), ""))
        deleted = re.findall(rf"{real}(.+) \(deleted\)$", maps, re.MULTILINE)
        replaced = [path for path in deleted if os.path.exists(folder + path)]
    if not replaced:
        return None
    return f"Python cannot replace _{replaced[0]} in a running process: the minion needs a restart"


# Reading imports.


class Import(NamedTuple):
    name: str  # "from a import b" gives "a.b", although b need not be a module.
    level: int = 0  # The number of leading dots.
    is_optional: bool = False  # The code may go on without it, as after "try: import a".


def read_imports(source: bytes) -> Iterator[Import]:
    """Yield all that code may import, by a statement or by a call such as ``import_module``."""
    if b"import" not in source:
        return
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        yield Import(ANYTHING)
        return
    guarded: set[ast.AST] = set()
    first_arguments: dict[ast.AST, str] = {}
    for node in ast.walk(tree):  # It comes to a node before the parts of that node.
        if isinstance(node, (ast.Try, ast.With)):
            guarded.update(part for statement in node.body for part in ast.walk(statement))
        elif isinstance(node, ast.Import):
            yield from (Import(alias.name, 0, node in guarded) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                parts = [part for part in (node.module, alias.name) if part and part != "*"]
                yield Import(".".join(parts), node.level, node in guarded)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            first_arguments[node.func] = str(node.args[0].value)
        elif getattr(node, "attr", getattr(node, "id", "")) in _IMPORT_FUNCTIONS:
            dotted = first_arguments.get(node, ANYTHING)
            name = dotted.lstrip(".")
            yield Import(name, len(dotted) - len(name), is_optional=True)


def imported_names(source: bytes) -> set[str]:
    """Return the top-level names that code imports. ``ANYTHING`` may be among them."""
    return {each.name.partition(".")[0] for each in read_imports(source) if not each.level}


def with_importers(
    folder: str, units: Collection[str], among: Collection[str], if_unclear: bool = False
) -> set[str]:
    """Add to *units* those *among* these paths that import one, if only through each other.

    *if_unclear* says whether a file counts that does not show what it imports.
    """
    # With a _utils/vault.py, "import vault" means that file, and never _modules/vault.py.
    taken = {_name_of(unit_of(path)) for path in among if form_of(path) == "utils"}
    result: set[str] = set()
    found = set(units)
    while found:
        result |= found
        in_utils = {_name_of(unit) for unit in found if form_of(unit) == "utils"}
        names = in_utils | (set(map(_name_of, found)) - taken)
        others = [path for path in among if unit_of(path) not in result]
        found = {
            unit_of(path) for path in others if _imports_any(f"{folder}/{path}", names, if_unclear)
        }
    return result


def unit_of(path: str) -> str:
    form, _, rest = path.partition("/")
    first = rest.partition("/")[0]
    return f"{form}/{first.partition('.')[0]}"


def _name_of(unit: str) -> str:
    return unit.partition("/")[2]


def _imports_any(path: str, names: set[str], if_unclear: bool) -> bool:
    source = _source(path)
    # Parsing takes a thousand times as long as this look, and the daemon's loop waits for it.
    if not any(os.fsencode(word) in source for word in (*names, *_IMPORT_FUNCTIONS)):
        return False
    imported = imported_names(source)
    return not imported.isdisjoint(names) or (if_unclear and ANYTHING in imported)


def _source(path: str) -> bytes:
    """Read a file of code. One that has gone, or lies in a zip file, may import anything."""
    unknown = b"__import__(unknown)"
    if not path.endswith(".py"):
        return unknown if path.endswith(".zip") else b""
    try:
        return pathlib.Path(path).read_bytes()
    except OSError:
        return unknown


# What has changed on disk.


def last_written(path: str) -> float:
    """Return a time since which a file or a folder has not changed. For a missing one, it is 0."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    # Anybody can set the mtime, and our own install does. Windows has nothing better.
    return (status.st_mtime if sys.platform == "win32" else status.st_ctime) + _TICK


def _versions(folder: str) -> Versions:
    versions: Versions = {}
    for full_path, status in code_files(folder):
        path = _relative(folder, full_path)
        versions.setdefault(unit_of(path), set()).add((path, status.st_size, status.st_mtime_ns))
    return versions


def _changed(before: Versions, now: Versions) -> set[str]:
    return {unit for unit in {*before, *now} if before.get(unit) != now.get(unit)}


def _written_since_start(folder: str) -> set[str]:
    """Name the units with a file that has been written or deleted while this process ran."""
    written = [path for path, _ in code_files(folder) if last_written(path) > _PYTHON_STARTED]
    deleted = [path for path in _modules_from(folder).values() if not os.path.exists(folder + path)]
    return {unit_of(_relative(folder, path)) for path in written + deleted}


def _visibly_changed(folder: str, units: Collection[str]) -> Iterator[str]:
    """Yield those of *units* of which something shows that they have changed since their import."""
    for name, path in plain_imports(folder).items():
        if unit_of(path) not in units:
            continue
        if has_replaced_another(folder + path) or not matches_its_file(_members(name)):
            yield unit_of(path)


def has_replaced_another(path: str, since: float = _PYTHON_STARTED) -> bool:
    """Our sync dates such a file a second ahead, so that Python does not trust the old bytecode."""
    if last_written(path) < since:
        return False
    status = os.stat(path)
    return status.st_mtime > status.st_ctime + 0.5


def matches_its_file(members: Members) -> bool:
    """Tell whether a module has the functions and the plain constants of the file on disk."""
    loader = members.get("__loader__")
    if not isinstance(loader, importlib.machinery.SourceFileLoader):
        return True
    try:
        tree = ast.parse(loader.get_data(loader.path))
        on_disk = set(_code_within(compile(tree, loader.path, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):  # So it was not imported from this.
        return False
    classes = [value for value in members.copy().values() if issubclass(type(value), type)]
    values = [value for each in (members, *map(vars, classes)) for value in list(each.values())]
    in_memory = [value.__code__ for value in values if type(value) is types.FunctionType]
    if any(code.co_filename == loader.path and code not in on_disk for code in in_memory):
        return False
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assigned = collections.Counter(node.id for node in names if isinstance(node.ctx, ast.Store))
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name not in members:
            return False
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            name = ast.unparse(node.targets[0])
            # One that is assigned twice may have changed as the module ran.
            if assigned[name] == 1 and members.get(name) != node.value.value:
                return False
    return True


def _code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _code_within(constant)


# Libraries.


def _take_in_new_libraries(folder: str) -> bool:
    """Tell whether a library may have been installed since the last look, and let Python see it."""
    site_folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        site_folders.append(site.getusersitepackages())
    has_changed = False
    for path in {*site_folders, *map(str, sys.path)}:
        written = last_written(path)
        is_new = written > _PYTHON_STARTED and written != _libraries_seen.get(path)
        if not is_new or path.startswith(folder):
            continue
        has_changed = True
        _libraries_seen[path] = written
        # Only as it starts does Python look for these folders, and follow the .pth files in them.
        links = [last_written(str(link)) for link in pathlib.Path(path).glob("*.pth")]
        has_new_link = max(links, default=0) > _PYTHON_STARTED
        if path in site_folders and (has_new_link or path not in sys.path):
            site.addsitedir(path)
    if has_changed:
        importlib.invalidate_caches()
        # For half a second, Salt remembers which extensions are installed.
        function = salt.utils.entrypoints.iter_entry_points
        while function is not None:
            if hasattr(function, "cache_clear"):
                function.cache_clear()
            function = getattr(function, "__wrapped__", None)
    return has_changed


def _lacking_a_library(folder: str) -> Iterator[str]:
    """Yield the imported units that have gone on without a library which is there now."""
    imports = plain_imports(folder)
    # A module moves to the end of sys.modules when its import ends. So all that it got is before
    # it, and a library that somebody else has imported since then is not.
    earlier = set(imports)  # Synced modules are no libraries, in whatever order they came.
    for name in sys.modules.copy():
        if name in imports:
            tried = read_imports(_source(folder + imports[name]))
            optional = [each.name for each in tried if each.is_optional and not each.level]
            if any(_is_found_now(each, earlier) for each in optional):
                yield unit_of(imports[name])
        earlier.add(name)


def _is_found_now(name: str, imported: Collection[str]) -> bool:
    """Look for the first part of a dotted name that is not *imported*. That runs no code."""
    parts = name.split(".")
    if parts[0] in sys.stdlib_module_names:
        return False
    for count in range(1, len(parts) + 1):
        module = ".".join(parts[:count])
        if module in imported:
            continue
        try:
            return module == ANYTHING or importlib.util.find_spec(module) is not None
        except (ImportError, ValueError):  # It is a name in a module, and not in a package.
            return False
    return False


# The modules in this process.


def _modules_from(folder: str) -> dict[str, str]:
    """Return the path of each module from *folder*, in the order in which their imports ended."""
    paths = {}
    for name in sys.modules.copy():
        members = _members(name)
        archive = getattr(members.get("__loader__"), "archive", None)
        # A package without an __init__.py has a folder, but no file.
        folders = getattr(members.get("__path__"), "_path", None) or [""]
        path = str(archive or members.get("__file__") or folders[0])
        if path.startswith(folder) and not name.startswith(_OUR_PACKAGES):
            paths[name] = _relative(folder, path)
    return paths


def plain_imports(folder: str) -> dict[str, str]:
    """Leave out the modules that Salt's loader runs again by itself."""
    modules = _modules_from(folder).items()
    return {name: path for name, path in modules if "__salt_loader__" not in _members(name)}


def _with_imported_importers(folder: str, changed: set[str]) -> set[str]:
    """Add the imported units that import a *changed* one. They may hold its old values."""
    imports = plain_imports(folder)
    # A file that only Salt's loader runs is in nobody's imports, not even in unclear ones.
    imported = {unit_of(path) for name, path in imports.items() if not _is_loaders(name)}
    importable = [unit for unit in changed if form_of(unit) == "utils" or unit in imported]
    return changed | with_importers(folder, importable, imports.values(), if_unclear=True)


def _members(name: str) -> Members:
    return getattr(sys.modules.get(name), "__dict__", {})


def _relative(folder: str, path: str) -> str:
    return path.removeprefix(folder).replace(os.sep, "/")


def _is_loaders(name: str) -> bool:
    """Tell a module that Salt's loader has loaded, or a part of one, from one that was imported."""
    return name.startswith(LOADED_BASE_NAME) or "__salt_loader__" in _members(name)


def _unimport(name: str) -> None:
    sys.modules.pop(name, None)
    # "from package import name" looks at the package's attributes first.
    parent, _, short = name.rpartition(".")
    _members(parent).pop(short, None)


def _forget_listings(folder: str) -> None:
    """Python also remembers what each folder and each zip file holds."""
    for cache in (sys.path_importer_cache, vars(zipimport)["_zip_directory_cache"]):
        for path in cache.copy():
            if str(path).startswith(folder):
                cache.pop(path, None)


def _import_again(folder: str, stale: set[str], surely_stale: set[str]) -> dict[str, str]:
    """Replace the *stale* modules. One that raises keeps its old code, as in stock Salt.

    Return the name of the exception for each of those that is *surely_stale*. The units go in the
    order in which their imports ended, so what one of them imports is ready by then.
    """
    old: dict[str, dict[str, Any]] = {}
    for name, path in _modules_from(folder).items():
        unit = unit_of(path)
        if unit in stale and not _is_loaders(name):
            old[unit] = {**old.pop(unit, {}), name: sys.modules.pop(name)}
    errors = {}
    for unit, modules in old.items():
        # Salt's loader puts a module's own folder on the path while it loads.
        beside = os.path.join(folder, form_of(unit))
        sys.path.append(beside)
        try:
            for name in modules:
                _import_if_there(name)
        except (Exception, SystemExit) as exc:
            error = type(exc).__name__
            if unit not in surely_stale:
                log.info("Keeping the imported _%s: it raises %s, but is the same", unit, error)
            elif _is_in_use(folder, unit):
                log.warning("Keeping the imported _%s: it raises %s", unit, error)
                errors[unit] = error
            else:
                log.warning("Dropping _%s: it raises %s, and is unused", unit, error)
                continue
            sys.modules.update(modules)
        finally:
            sys.path.remove(beside)
    return errors


def _import_if_there(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as exc:
        if not f"{name}.".startswith(f"{exc.name}."):  # It is there, and lacks something else.
            raise


def _is_in_use(folder: str, unit: str) -> bool:
    paths = [_relative(folder, path) for path, _ in code_files(folder)]
    return with_importers(folder, [unit], paths) != {unit}


def _renew_for_salts_loader(folder: str, changed: set[str], stale: set[str]) -> None:
    """Clear the way for the loader, which runs only a module's main file again."""
    for name, path in _modules_from(folder).items():
        if "__salt_loader__" in _members(name):
            # Our own public names are not spelled out in our source.
            if unit_of(path) in changed and path != "modules/saltutil.py":
                _drop_removed_names(_members(name), folder)
        elif _is_loaders(name) and unit_of(path) in stale:
            _unimport(name)


def _drop_removed_names(members: Members, folder: str) -> None:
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
