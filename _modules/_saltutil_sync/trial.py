"""Load modules on trial, each with the loader that Salt builds for its type.

A plain ``import`` would give another verdict than the minion does later: Salt's loaders add the
dunders, put different folders on the path, and run ``__virtual__``.
"""

from __future__ import annotations

import filecmp
import functools
import importlib
import importlib.util
import inspect
import logging
import os
import pathlib
import sys
import traceback
import types
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import salt.loader
import salt.pillar
from salt.exceptions import LoaderError
from salt.loader.lazy import LOADED_BASE_NAME, FilterDictWrapper, LazyLoader

from .._saltutil_child import announce
from .._saltutil_data import Opts
from .._saltutil_errors import Fault, describe, missing_import, reason_to_decline, syntax_error
from .._saltutil_imports import SUFFIXES
from .._saltutil_overlay import WatchedData, copy_opts, watched
from .files import file_hash, live_files, loaded_as, loaders_folder, module_name

log = logging.getLogger(__name__)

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


class Modules(dict[str, Module]):
    """The modules that Salt's loaders would find in a folder of synced code, by their keys."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        # By their synced names, the files that no loader runs, but that other code can import.
        self._parts: dict[str, str] = {}
        # For each synced name, the module whose loading decides. A part has its package's.
        self._deciders: dict[str, str] = {}
        for path in live_files(folder):
            self._add(path)

    def deciding(self, names: Sequence[str]) -> set[str]:
        """Return the modules that have to load for the synced *names* to be there."""
        return self.keys() & {self._deciders.get(name, "") for name in names}

    def unmet(self, names: Sequence[str], trials: Mapping[str, Trial]) -> list[str]:
        """Return those of *names* that are missing or do not load, each with the reason."""
        unmet = []
        for name in names:
            if name not in self._deciders:
                unmet.append(f"{name} (not on the minion)")
            elif reason := trials.get(self._deciders[name], Trial()).reason:
                unmet.append(f"{name} ({reason})")
            else:
                unmet += [f"{name} ({fault.text})" for fault in self.syntax_faults([name])]
        return unmet

    def syntax_faults(self, names: Sequence[str]) -> list[Fault]:
        """Check the parts of packages among *names*. Some are imported only when they are used."""
        faults = []
        for path in filter(None, map(self._parts.get, names)):
            source = pathlib.Path(self._folder, path).read_bytes()
            if error := syntax_error(f"_{path}", source):
                faults.append(Fault(error, "file"))
        return faults

    def _add(self, path: str) -> None:
        folder, relative = loaders_folder(path)
        if name := loaded_as(relative):
            module = Module(folder, name, f"_{path}")
            self[module.key] = module
            self._deciders[module.key] = module.key
            self._deciders[module_name(path)] = module.key
        elif relative.endswith(SUFFIXES):
            package = Module(folder, relative.partition("/")[0].partition(".")[0], "")
            self._deciders.setdefault(module_name(path), package.key)
            if self._is_importable(folder, relative):
                self._parts[module_name(path)] = path

    def _is_importable(self, folder: str, relative: str) -> bool:
        """Tell code from the data of a package, such as ``pack/templates/conf.py``."""
        parts = relative.removesuffix(".py").split("/")
        marker = os.path.join(self._folder, folder, *parts[:-1], "__init__.py")
        return all(map(str.isidentifier, parts)) and (len(parts) <= 2 or os.path.isfile(marker))


class Trial(NamedTuple):
    """How loading one module went."""

    reason: str | None = None  # Why it does not load, if it does not.
    raises: bool = False
    # On a mixed fleet, this is as normal as a __virtual__ that declines.
    lacks_import: bool = False
    imported: bool = True  # It came as far as its __init__ or __virtual__.
    reads: tuple[str, ...] = ()  # Which of "grains" and "pillar" it has read.
    lacks_key: bool = False  # It has raised a KeyError.
    is_os_error: bool = False  # It has raised an OSError, as for a file that it may not read.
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

    If a grain has read the pillar, say that the *pillar_was_read*: an import may hold a value.
    """
    if not modules:
        return {}
    bench = _Bench(opts, proxy, pillar_was_read)
    # pillar.items has a new pillar compiled, and never looks at the one that is watched.
    get_pillar = salt.pillar.get_pillar
    salt.pillar.get_pillar = functools.partial(bench.as_a_read_of_pillar, get_pillar)
    try:
        return {module.key: bench.load(module) for module in modules}
    finally:
        salt.pillar.get_pillar = get_pillar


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
            return self._load_from_utils(loader, module.name)
        return self._load(loader, module.name)

    def as_a_read_of_pillar(self, function: Any, /, *args: object, **kwargs: object) -> object:
        self._data["pillar"].reads.append(function.__name__)
        return function(*args, **kwargs)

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

    def _load_from_utils(self, loader: LazyLoader, name: str) -> Trial:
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
            reason = describe(cause, path, read_pillar)
            return trial._replace(
                reason=reason, raises=True, is_os_error=isinstance(cause, OSError)
            )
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
    """Import a module, and return its globals. None if that fails, or reaches another file."""
    if os.path.isdir(path):
        path = os.path.join(path, "__init__.py")
    try:
        spec = importlib.util.find_spec(name)
        # By content, because one that the push leaves alone stays imported from the live code.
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


# The trial of saltutil-wait's own files.


def changes_own_files(before: str, after: str) -> bool:
    """Tell whether our files differ between two folders of synced code."""

    def ours(folder: str) -> dict[str, str | None]:
        # This is wider than is_own, because a master has the runner's files too.
        paths = [path for path in live_files(folder) if "saltutil" in path]
        return {path: file_hash(os.path.join(folder, path), "sha256") for path in paths}

    return before != after and ours(before) != ours(after)


def own_faults(opts: Opts, proxy: object) -> list[Fault]:
    """Import each of our files from the code on trial. Only a child process may do this.

    Salt's loader would pass them however broken they are. It loads only ``saltutil.py``, and that
    file is made to load without its helpers.
    """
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
