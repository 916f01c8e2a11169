"""Synced code in a process: run a tree of it apart, load it on trial, and renew its imports."""

from __future__ import annotations

import ast
import contextlib
import filecmp
import hashlib
import importlib
import importlib.util
import inspect
import logging
import os
import pathlib
import re
import symtable
import sys
import traceback
import uuid
import zipimport
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import salt._logging.impl
import salt.config
import salt.loader
from salt.exceptions import LoaderError
from salt.loader.lazy import LOADED_BASE_NAME, FilterDictWrapper, LazyLoader

from ._saltutil_core_faults import describe, missing_import, reason_to_decline
from ._saltutil_core_protocol import Opts
from ._saltutil_core_timebox import Deadline, announce, can_fork, run_apart
from ._saltutil_salt_contract import RELEASE
from ._saltutil_salt_loader import WatchedData, copy_opts, watched

log = logging.getLogger(__name__)

T = TypeVar("T")
# For each top-level name in each folder, such as "utils/kit", the size and time of its files.
Versions = dict[str, set[tuple[str, int, int]]]

# The files that Salt syncs.
SUFFIXES = (".py", ".pyx", ".so", ".zip")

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
_MAKES_NAMES = re.compile(r"\bimport\s*\*|\b(exec|globals|locals|setattr|vars)\(")
# Per folder of synced code, what it held when this process last renewed its imports from it.
_renewed: dict[str, Versions] = {}

# These are synced for salt-cloud, Thorium and salt-ssh. No minion loads them by itself.
NOT_FOR_MINIONS = ("clouds", "thorium", "wrapper")

# The function of salt.loader that builds each folder's loader, where it has another name.
_BUILDERS = {
    "grains": "grain_funcs",
    "modules": "minion_mods",
    "output": "outputters",
    "pillar": "pillars",
    "renderers": "render",
    "resources": "resource",
    "runners": "runner",
    "tokens": "eauth_tokens",
    "wheel": "wheels",
    "wrapper": "ssh_wrapper",
}


def code_stamp(folder: str) -> str:
    """Return a text that changes whenever a synced file below *folder* does."""
    files = [(path, each.st_ino, each.st_size, each.st_mtime_ns) for path, each in _files(folder)]
    return hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()


def _files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__" and name[0] != "."]
        for name in names:
            if name.endswith(SUFFIXES):
                path = os.path.join(parent, name)
                with contextlib.suppress(FileNotFoundError):  # Another sync has just removed it.
                    yield path, os.stat(path)


class Tree:
    """The synced code in *folder*, which is the live code by default, and a way to run it.

    A function that is run here takes options and a proxy, and then its own arguments.
    """

    def __init__(
        self, opts: Opts, proxy: LazyLoader | None, deadline: Deadline, folder: str | None = None
    ) -> None:
        self.opts = opts
        self.folder: str = folder or opts["extension_modules"]
        self.is_live = self.folder == opts["extension_modules"]
        # A proxy's connection goes along into a fork, but not into a fresh process.
        self.lacks_proxy = proxy is not None and not can_fork()
        self._proxy = proxy
        self._deadline = deadline

    def live(self) -> Tree:
        return Tree(self.opts, self._proxy, self._deadline)

    def run(self, function: Callable[..., T], *arguments: object, waiting_for: str) -> T:
        """Call *function* in a child process that has this code and no other."""
        proxy = None if self.lacks_proxy else self._proxy
        task = (self.folder, function, self.opts, proxy, *arguments)
        result: T = run_apart(self._deadline, _run_in, *task, waiting_for=waiting_for)
        if not self.is_live:
            # A grain may hold the path of a synced file, and this folder is about to vanish.
            result = _replaced(result, self.folder, self.opts["extension_modules"])
        return result

    def run_with_proxy(self, function: Callable[..., T], *arguments: object, waiting_for: str) -> T:
        """Like ``run``. But where a child would lack the proxy, run the live code in a thread."""
        if not self.lacks_proxy:
            return self.run(function, *arguments, waiting_for=waiting_for)
        renew_imports(self.opts)
        return self._deadline.run(lambda: function(self.opts, self._proxy, *arguments), waiting_for)


def _replaced(value: Any, old: str, new: str) -> Any:
    """Replace *old* in every text of a child's result."""
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        rebuild = getattr(value, "_make", type(value))  # A NamedTuple has its own way.
        return rebuild(_replaced(item, old, new) for item in value)
    return value


def _run_in(folder: str, function: Callable[..., T], opts: Opts, *arguments: object) -> T:
    """Make this child process take its synced code from *folder*, and call *function*."""
    # A fresh process has no log filter yet, and its parent's does not know a new pillar's values.
    if opts.get("pillar_mask_output") and RELEASE >= (3008, 7):
        salt._logging.impl.setup_pillar_redacting_filter(opts)
    renew_imports(opts)
    live = os.path.join(opts["extension_modules"], "")
    new = os.path.join(folder, "")
    # A helper that is the same in both stays, as it will in the daemon.
    stale = _with_importers(live, _changed(_renewed[live], _versions(new)))
    for name, members in _imports_from(live).items():
        if _is_loaders(name) or _unit(live, members) in stale:
            _unimport(name)
    _forget_listings(live)
    sys.path[:] = [path.replace(live, new) for path in sys.path]
    own = copy_opts(opts, extension_modules=folder)
    own["utils_dirs"] = [path.replace(live, new) for path in opts["utils_dirs"]]
    salt.config.insert_system_path(own, own["utils_dirs"])
    return function(own, *arguments)


# Renewing what no refresh of Salt's does: plain imports, and names that are gone.


def renew_imports(opts: Opts) -> str | None:
    """Bring this process up to the synced code on disk. Say so if a helper has to stay old."""
    # Salt does this as it starts, but only for a folder that exists by then.
    salt.config.insert_system_path(opts, opts["utils_dirs"])
    folder = os.path.join(opts["extension_modules"], "")
    now = _versions(folder)
    before = _renewed.get(folder, {})
    if folder in _renewed and now == before:
        return None
    _forget_listings(folder)
    for name, members in _imports_from(folder).items():
        if "__salt_loader__" not in members and _is_loaders(name):  # It is part of a package.
            _unimport(name)
        # Our own public names are not spelled out in our source.
        elif _is_loaders(name) and _unit(folder, members) != "modules/saltutil":
            _drop_removed_names(members, folder)

    changed = _changed(before, now)
    # A helper whose file is seen here for the first time may have been imported from that very
    # file. So it is no fault if that one can run only once in a process.
    outdated = _with_importers(folder, changed & before.keys())
    errors = _import_again(folder, _with_importers(folder, changed))
    stuck = sorted(errors.keys() & outdated)
    _renewed[folder] = {**now, **{unit: set() for unit in stuck}}
    if not stuck:
        return None
    return (
        f"the old _{stuck[0]} stays in use, because the new one raises {errors[stuck[0]]}. "
        "If it can run only once in a process, the minion needs a restart"
    )


def _versions(folder: str) -> Versions:
    versions: Versions = {}
    for path, status in _files(folder):
        version = path.removeprefix(folder), status.st_size, status.st_mtime_ns
        versions.setdefault(_unit_of(folder, path), set()).add(version)
    return versions


def _changed(before: Versions, now: Versions) -> set[str]:
    return {unit for unit in {*before, *now} if before.get(unit) != now.get(unit)}


def _with_importers(folder: str, changed: Collection[str]) -> set[str]:
    """Add the helpers that import a changed one. They may hold its old values."""
    imports: dict[str, set[str]] = {}
    known_as = {unit: {unit.partition("/")[2]} for unit in changed if unit.startswith("utils/")}
    for name, members in _imports_from(folder).items():
        if not _is_loaders(name):
            unit = _unit(folder, members)
            imports.setdefault(unit, set()).update(_imported_by(_location(members)))
            known_as.setdefault(unit, set()).add(name.partition(".")[0])
    stale = set(changed)
    while names := {name for unit in stale for name in known_as.get(unit, ())}:
        importers = {unit for unit in imports if imports[unit] & {*names, _ANYTHING}}
        if importers <= stale:
            break
        stale |= importers
    return stale


def _imported_by(path: str) -> set[str]:
    """Return the top-level names that a file imports, or ``_ANYTHING`` where that does not show."""
    if os.path.isdir(path) or path.endswith(".so"):
        return set()
    try:
        nodes = list(ast.walk(ast.parse(pathlib.Path(path).read_bytes())))
    except (OSError, SyntaxError, ValueError):  # It lies in a zip file, or it has changed.
        return {_ANYTHING}
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(str(node.module))
        elif getattr(node, "attr", getattr(node, "id", "")) in ("import_module", "__import__"):
            names.add(_ANYTHING)
    return {name.partition(".")[0] for name in names}


def _is_in_use(folder: str, unit: str) -> bool:
    others = (path for path, _ in _files(folder) if _unit_of(folder, path) != unit)
    return any(unit.partition("/")[2] in _imported_by(path) for path in others)


def _import_again(folder: str, stale: Collection[str]) -> dict[str, str]:
    """Replace the *stale* helpers. One that raises keeps its old code, as in stock Salt.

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
            for name in modules:
                _import_if_there(name)
        except (Exception, SystemExit) as exc:
            if not _is_in_use(folder, unit):
                log.warning("Dropping _%s: it raises %s, and is unused", unit, type(exc).__name__)
                continue
            log.warning("Keeping the imported _%s: it raises %s", unit, type(exc).__name__)
            errors[unit] = type(exc).__name__
            sys.modules.update(modules)
        finally:
            sys.path.remove(beside)
    return errors


def _import_if_there(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as exc:
        if not f"{name}.".startswith(f"{exc.name}."):
            raise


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
    """Tell a module that Salt's loader has loaded from a helper that was imported."""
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


# Loading modules on trial, each with the loader that Salt builds for its type.


class Module(NamedTuple):
    """A file or package that Salt's loader makes a module of."""

    folder: str  # Such as "states", or "resources/box/states".
    name: str
    path: str  # As the file server has it.

    @property
    def form(self) -> str:
        return self.folder.partition("/")[0]

    @property
    def key(self) -> str:
        """Name it as a sync does, such as ``states.app``."""
        return f"{self.folder}/{self.name}".replace("/", ".")


class Trial(NamedTuple):
    """How loading one module went."""

    reason: str | None = None  # Why it does not load, if it does not.
    raises: bool = False
    # On a mixed fleet, this is as normal as a __virtual__ that declines.
    lacks_import: bool = False
    imported: bool = True  # It came as far as its __init__ or __virtual__.
    reads: tuple[str, ...] = ()  # Which of "grains" and "pillar" it has read.
    lacks_key: bool = False  # It has raised a KeyError.
    in_a_grain: bool = False  # It does load, and it is one of its grains that raises.

    @property
    def is_final(self) -> bool:
        """Tell whether it has failed where no other module's loading could have had a part."""
        return self.in_a_grain or not self.imported

    @property
    def may_lack_data(self) -> bool:
        """Tell whether it might not have raised with other grains, pillar or options."""
        return self.raises and self.imported and (self.lacks_key or bool(self.reads))


def try_loading(
    opts: Opts, proxy: LazyLoader | None, modules: Sequence[Module], pillar_was_read: bool = False
) -> dict[str, Trial]:
    """Load each of *modules*, and return the trials by their keys. Only a child may do this.

    If a grain has read the pillar, say that the *pillar_was_read*: a helper may have kept a value.
    """
    if not modules:
        return {}
    bench = _Bench(opts, proxy, pillar_was_read)
    return {module.key: bench.load(module) for module in modules}


class _Bench:
    """Salt's loaders, with grains and pillar that notice being read."""

    def __init__(self, opts: Opts, proxy: LazyLoader | None, pillar_was_read: bool) -> None:
        self._data = {kind: WatchedData(opts.get(kind) or {}) for kind in ("grains", "pillar")}
        # Salt builds no loader for tops without this option, and takes its keys for a whitelist.
        self._opts = copy_opts(opts, master_tops={}, **self._data)
        self._proxy = proxy
        # A name of their own, because Salt runs new source in the module object that it has.
        self._base = f"{LOADED_BASE_NAME}.trial_{uuid.uuid4().hex}"
        self._loaders: dict[str, Any] = {}
        self._raised: list[Exception] = []
        self._pillar_was_read = pillar_was_read

    def load(self, module: Module) -> Trial:
        announce(f"{module.path.removesuffix('.py')} to load")
        try:
            loader = self._loader(module.folder)
        except LoaderError as exc:  # Salt insists on its default renderers.
            return Trial(f"keeps Salt from building its loader: {exc}", raises=True)
        if isinstance(loader, FilterDictWrapper):
            loader = loader._dict
        if not isinstance(loader, LazyLoader) or module.name not in loader.file_mapping:
            return Trial("it is disabled, or Salt is not set to load such a file")
        self._kinds_read()  # Up to here, only Salt has read them.
        if module.folder == "utils":
            return self._load_helper(loader, module.name)
        return self._load(loader, module.name)

    def _loader(self, folder: str) -> Any:
        """Have Salt build a loader. Its function's own parameters say what that is given."""
        if folder not in self._loaders:
            *parents, kind = folder.split("/")
            name = _BUILDERS.get(kind, kind)
            if parents and hasattr(salt.loader, f"resource_{kind}"):
                name = f"resource_{kind}"
            build = getattr(salt.loader, name, None)
            self._loaders[folder] = build and build(**self._arguments(build, parents))
        return self._loaders[folder]

    def _arguments(self, build: Callable[..., object], parents: list[str]) -> dict[str, object]:
        opts = self._opts
        if parents:  # The modules that serve every kind of resource are tried for a made-up one.
            opts = copy_opts(opts, resource_type=parents[-1])
        offers: dict[str, Callable[[], object]] = {
            "opts": lambda: opts,
            "resource_type": lambda: parents[-1],
            "loaded_base_name": lambda: self._base,
            "proxy": lambda: self._proxy,
            "utils": lambda: self._loader("utils"),
            "functions": lambda: self._loader("modules"),
            "serializers": lambda: self._loader("serializers"),
            "states": lambda: self._loader("states"),
            "dunder_salt": lambda: getattr(self._loader("modules"), "_dunder_salt", None),
        }
        if parents:
            offers["minion_mods"] = offers["functions"]
            offers["resource_funcs"] = lambda: self._loader("resources")
        arguments = {}
        for name, parameter in inspect.signature(build).parameters.items():
            if name in offers:
                arguments[name] = offers[name]()
            elif parameter.default is parameter.empty:
                arguments[name] = None
        return arguments

    def _load_helper(self, loader: LazyLoader, name: str) -> Trial:
        """Try a file of ``_utils``. It works if either ``import`` or ``__utils__`` takes it.

        The import comes first, because Python runs no file twice for that.
        """
        if name in loader.loaded_files and name not in loader.missing_modules:
            return Trial()  # Another module's trial has used it through __utils__.
        members = _imported(name, loader.file_mapping[name][0])
        if members is not None and "__virtual__" not in members:
            return Trial(reads=self._kinds_read())
        trial = self._load(loader, name)
        if members is not None and not trial.imported:
            return Trial(reads=trial.reads)
        return trial

    def _load(self, loader: LazyLoader, name: str) -> Trial:
        self._raised.clear()
        # Another module's lookup may have tried it. Older releases then overlook its __virtual__.
        loader.missing_modules.pop(name, None)
        known = set(loader.loaded_modules)
        cause: object
        try:
            loads = watched(loader, self._watch)._load_module(name)
            cause = loader.missing_modules.get(name)
        except BaseException as exc:  # Salt lets some through, such as an OSError or a sys.exit.
            log.error("Could not load %s %s", loader.tag, name, exc_info=True)
            loads = False
            cause = exc
        reads = self._kinds_read()
        self._pillar_was_read |= "pillar" in reads
        if loads:
            return Trial(_whitelist_fault(loader, set(loader.loaded_modules) - known), reads=reads)

        if self._raised:
            cause = self._raised[0]
        imported = bool(self._raised) or not isinstance(cause, BaseException)
        path = loader.file_mapping[name][0]
        # Other code may have kept a value. Only an error in the module's own top level is clear.
        is_clear = not imported and _is_from(cause, path)
        read_pillar = "pillar" in reads or (self._pillar_was_read and not is_clear)
        trial = Trial(imported=imported, reads=reads, lacks_key=isinstance(cause, KeyError))
        if isinstance(cause, ImportError):
            reason = missing_import(cause, path, read_pillar)
            return trial._replace(reason=reason, lacks_import=True)
        if isinstance(cause, BaseException):
            return trial._replace(reason=describe(cause, path, read_pillar), raises=True)
        return trial._replace(reason=reason_to_decline(cause, path, read_pillar))

    def _watch(self, function: Callable[..., object], result: object) -> None:
        if isinstance(result, Exception) and function.__name__ in ("__virtual__", "__init__"):
            self._raised.append(result)

    def _kinds_read(self) -> tuple[str, ...]:
        return tuple(kind for kind, values in self._data.items() if values.was_read())


def _is_from(error: Any, path: str) -> bool:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.line]
    return any(frame.filename.startswith(path) for frame in frames[-1:])


def _imported(name: str, path: str) -> dict[str, object] | None:
    """Import a helper, and return its globals. None if that fails, or reaches another file."""
    if os.path.isdir(path):
        path = os.path.join(path, "__init__.py")
    try:
        spec = importlib.util.find_spec(name)
        # By content, because a helper that the push leaves alone stays imported from the live code.
        if spec and spec.has_location and filecmp.cmp(str(spec.origin), path):
            return vars(importlib.import_module(name))
    except (Exception, SystemExit) as exc:
        log.debug("Importing %s raises %s. Trying Salt's loader", name, type(exc).__name__)
    return None


def _whitelist_fault(loader: LazyLoader, names: set[str]) -> str | None:
    # After 3008.6 an entry may name one function, and then its module loads.
    allowed = {str(entry).partition(".")[0] for entry in loader.whitelist or ()}
    if names and allowed and names.isdisjoint(allowed):
        option = "whitelist_state_modules" if loader.tag == "states" else "whitelist_modules"
        return f"{option} leaves it out"
    return None
