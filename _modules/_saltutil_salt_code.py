"""Synced code in a process: run a tree of it apart, load modules on trial, and drop old imports."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import inspect
import os
import pathlib
import re
import symtable
import sys
import uuid
import zipimport
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import salt.loader
from salt.loader.lazy import LazyLoader

from ._saltutil_core_deadline import Deadline, announce, can_fork
from ._saltutil_core_protocol import Opts
from ._saltutil_core_report import masked
from ._saltutil_salt_loader import WatchedData, copy_opts, watched

T = TypeVar("T")

# The files that Salt syncs.
SUFFIXES = (".py", ".pyx", ".so", ".zip")
# These are synced for salt-cloud, Thorium and salt-ssh. No minion loads them by itself.
NOT_FOR_MINIONS = ("clouds", "thorium", "wrapper")

# Where a loader's tag, by which modules are disabled, is not the name of its folder.
_TAGS = {
    "executors": "executor",
    "modules": "module",
    "renderers": "render",
    "returners": "returner",
    "tops": "top",
}
_WHITELISTS = {"module": "whitelist_modules", "states": "whitelist_state_modules"}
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
_MAKES_NAMES = re.compile(r"\bimport\s*\*|\b(exec|globals|locals|setattr|vars)\(")
_MAX_REASON_LENGTH = 400
# Per folder of synced code, its stamp when this process last dropped what it had of it.
_stamps: dict[str, str] = {}


def code_stamp(folder: str) -> str:
    """Return a text that changes whenever a synced file below *folder* does."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__" and name[0] != "."]
        for name in names:
            if name.endswith(SUFFIXES):
                with contextlib.suppress(FileNotFoundError):  # Another sync has just removed it.
                    status = os.stat(os.path.join(parent, name))
                    files.append((parent, name, status.st_ino, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()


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
        result: T = self._deadline.run_apart(_run_in, *task, waiting_for=waiting_for)
        if not self.is_live:
            # A grain may hold the path of a synced file, and this folder is about to vanish.
            result = _replaced(result, self.folder, self.opts["extension_modules"])
        return result

    def run_with_proxy(self, function: Callable[..., T], *arguments: object, waiting_for: str) -> T:
        """Like ``run``. But where a child would lack the proxy, run the live code in a thread."""
        if not self.lacks_proxy:
            return self.run(function, *arguments, waiting_for=waiting_for)
        forget_imports(self.opts)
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
    live = os.path.join(opts["extension_modules"], "")
    new = os.path.join(folder, "")
    for imported in _imports_from(live):
        _unimport(imported)
    _forget_listings(live)
    sys.path[:] = [path.replace(live, new) for path in sys.path]
    own = copy_opts(opts, extension_modules=folder)
    own["utils_dirs"] = [path.replace(live, new) for path in opts["utils_dirs"]]
    return function(own, *arguments)


# Loading modules on trial.


class Trial(NamedTuple):
    """How loading one module went."""

    reason: str | None = None  # Why it does not load, if it does not.
    raises: bool = False
    # On a mixed fleet, this is as normal as a __virtual__ that declines.
    lacks_import: bool = False
    imported: bool = True  # It came as far as its __init__ or __virtual__.
    reads: tuple[str, ...] = ()  # Which of "grains" and "pillar" those have read.
    lacks_key: bool = False  # It has raised a KeyError.

    @property
    def may_lack_data(self) -> bool:
        """Tell whether it might not have raised with other grains, pillar or options."""
        return self.raises and self.imported and (self.lacks_key or bool(self.reads))


def is_never_loaded(opts: Opts, form: str, module: str) -> bool:
    tag = _TAGS.get(form, form).removesuffix("s")
    disabled = opts.get(f"disable_{tag}s") or ()
    return form in NOT_FOR_MINIONS or module in disabled


def describe(error: BaseException, pillar: object) -> str:
    """Say what is wrong with a user's module, in words that follow its name and quote no pillar."""
    if isinstance(error, ImportError):
        return f"fails to import: {masked(str(error), pillar)}"[:_MAX_REASON_LENGTH]
    if isinstance(error, SyntaxError) and error.lineno:
        return f"has a syntax error on line {error.lineno}: {error.msg}"
    if isinstance(error, SyntaxError):
        return f"has a syntax error: {error.msg}"
    return f"raises {type(error).__name__}: {masked(str(error), pillar)}"[:_MAX_REASON_LENGTH]


def try_loading(
    opts: Opts, proxy: LazyLoader | None, names: list[str], virtual: bool = True
) -> dict[str, Trial]:
    """Load each of *names*, such as ``modules.foo``. Only a child process may do this."""
    if not names:
        return {}
    pillar = opts.get("pillar") or {}
    data = {"grains": WatchedData(opts.get("grains") or {}), "pillar": WatchedData(pillar)}
    opts = copy_opts(opts, **data)
    # Under a name of their own, because Salt runs new source in the module object that it has.
    base = f"salt.loaded.trial_{uuid.uuid4().hex}"
    dunders = _dunders(opts, proxy, base)
    raised: list[Exception] = []

    def watch(function: Callable[..., object], result: object) -> None:
        if isinstance(result, Exception) and function.__name__ in ("__virtual__", "__init__"):
            raised.append(result)

    loaders: dict[str, LazyLoader] = {}
    trials = {}
    for name in names:
        form, _, module = name.partition(".")
        if form not in loaders:
            loader = LazyLoader(
                [os.path.join(opts["extension_modules"], form)],
                opts,
                tag=_TAGS.get(form, form),
                pack={key: dunders[key] for key in dunders if _gets(form, key)},
                # Only their own tools give those types what their __virtual__ needs.
                virtual_enable=virtual and form not in NOT_FOR_MINIONS,
                extra_module_dirs=dunders["__utils__"].module_dirs,
                loaded_base_name=base,
            )
            loaders[form] = watched(loader, watch)
        announce(f"_{form}/{module} to load")
        raised.clear()
        _kinds_read(data)  # Up to here, only Salt has read them.
        trial = _load(loaders[form], module, raised, pillar)
        trials[name] = trial._replace(reads=_kinds_read(data))
    return trials


def _kinds_read(data: Mapping[str, WatchedData]) -> tuple[str, ...]:
    return tuple(kind for kind, values in data.items() if values.was_read())


def _gets(form: str, dunder: str) -> bool:
    """Tell whether Salt gives a module type a dunder. If in doubt, say yes: no would refuse it."""
    if dunder == "__salt__":
        return form not in ("grains", "utils")
    if dunder == "__states__":
        return form in ("renderers", "states")
    if dunder == "__serializers__":
        return form == "states"
    return True


def _dunders(opts: Opts, proxy: LazyLoader | None, base: str) -> dict[str, Any]:
    """Each kind of module gets some of these from Salt, and no others that it could load by."""
    utils = salt.loader.utils(opts, proxy=proxy, loaded_base_name=base)
    functions = salt.loader.minion_mods(opts, utils=utils, proxy=proxy, loaded_base_name=base)
    serializers = salt.loader.serializers(opts, loaded_base_name=base)
    states = salt.loader.states(opts, functions, utils, serializers, loaded_base_name=base)
    return {
        "__salt__": functions,
        "__wire_salt__": functions,
        "__utils__": utils,
        "__serializers__": serializers,
        "__states__": states,
        "__proxy__": proxy,
        **dict.fromkeys(("__ret__", "__runners__", "__resource__", "__resource_funcs__")),
    }


def _load(loader: LazyLoader, module: str, raised: list[Exception], pillar: object) -> Trial:
    """Load one module. Meanwhile, *raised* gets the error of its __init__ or __virtual__."""
    if module not in loader.file_mapping:
        return Trial("it is disabled, or Salt is not set to load such a file")
    known = set(loader.loaded_modules)
    cause: Any
    try:
        if loader._load_module(module):
            return Trial(_whitelist_fault(loader, set(loader.loaded_modules) - known))
        cause = loader.missing_modules.get(module)
    except BaseException as exc:  # Salt lets some through, such as an OSError or a sys.exit.
        cause = exc
    if raised:
        cause = raised[0]
    if isinstance(cause, ImportError):
        reason = masked(str(cause), pillar)
        return Trial(reason[:_MAX_REASON_LENGTH], lacks_import=True, imported=bool(raised))
    if isinstance(cause, BaseException):
        reason = describe(cause, pillar)
        lacks_key = isinstance(cause, KeyError)
        return Trial(reason, raises=True, imported=bool(raised), lacks_key=lacks_key)
    if cause:
        return Trial(masked(str(cause), pillar)[:_MAX_REASON_LENGTH])
    return Trial("its __virtual__ declines")


def _whitelist_fault(loader: LazyLoader, names: set[str]) -> str | None:
    option = _WHITELISTS.get(loader.tag, "")
    # After 3008.6 an entry may name one function, and then its module loads.
    modules_in = getattr(salt.loader.lazy, "_parse_whitelist", set)
    allowed = modules_in(loader.opts.get(option) or ())
    if names and allowed and names.isdisjoint(allowed):
        return f"{option} leaves it out"
    return None


# Dropping what no refresh of Salt's drops: plain imports, and names that are gone.


def forget_imports(opts: Opts) -> None:
    """Drop what this process has of the synced code, if that code has changed on disk."""
    folder = os.path.join(opts["extension_modules"], "")
    stamp = code_stamp(folder)
    if _stamps.get(folder) == stamp:
        return
    for name, members in _imports_from(folder).items():
        if "__salt_loader__" not in members:
            _unimport(name)
        # Our own public names are not spelled out in our source.
        elif not name.endswith(".module.saltutil"):
            _drop_removed_names(members, folder)
    _forget_listings(folder)
    _stamps[folder] = stamp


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
        # A package without an __init__.py has a path, but no file.
        paths = [members.get("__file__"), *getattr(members.get("__path__"), "_path", ())]
        synced = any(str(path).startswith(folder) for path in paths)
        if synced and not name.startswith("_saltutil_wait_"):
            found[name] = members
    return found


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
