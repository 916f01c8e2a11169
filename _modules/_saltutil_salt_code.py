"""Synced code in a process: run a tree of it apart, and load it on trial."""

from __future__ import annotations

import filecmp
import importlib
import importlib.util
import inspect
import logging
import os
import pickle
import traceback
import uuid
from collections.abc import Callable, Sequence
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
from ._saltutil_salt_imports import import_from_now_on, renew_imports
from ._saltutil_salt_loader import WatchedData, copy_opts, watched

log = logging.getLogger(__name__)

T = TypeVar("T")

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
        self.activities: list[str] = []  # All that its child processes have announced.
        self._proxy = proxy
        self._deadline = deadline

    def live(self) -> Tree:
        return Tree(self.opts, self._proxy, self._deadline)

    def run(self, function: Callable[..., T], *arguments: object, waiting_for: str) -> T:
        """Call *function* in a child process that has this code and no other."""
        proxy = None if self.lacks_proxy else self._proxy
        task = (self.folder, function, self.opts, proxy, *arguments)
        self.activities.append(waiting_for)
        result: T = run_apart(self._deadline, _run_in, *task, activities=self.activities)
        # A grain may hold the path of a synced file, and this folder is about to vanish.
        if not self.is_live and _mentions(result, self.folder):
            result = _replaced(result, self.folder, self.opts["extension_modules"])
        return result

    def run_with_proxy(self, function: Callable[..., T], *arguments: object, waiting_for: str) -> T:
        """Like ``run``. But where a child would lack the proxy, run the live code in a thread."""
        if not self.lacks_proxy:
            return self.run(function, *arguments, waiting_for=waiting_for)
        renew_imports(self.opts)
        return self._deadline.run(lambda: function(self.opts, self._proxy, *arguments), waiting_for)


def _mentions(value: object, text: str) -> bool:
    """Search a child's result as a whole. A walk through a large pillar would take seconds."""
    return text.encode(errors="surrogatepass") in pickle.dumps(value)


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
    live = os.path.join(opts["extension_modules"], "")
    new = os.path.join(folder, "")
    import_from_now_on(opts, new)
    own = copy_opts(opts, extension_modules=folder)
    own["utils_dirs"] = [path.replace(live, new) for path in opts["utils_dirs"]]
    salt.config.insert_system_path(own, own["utils_dirs"])
    return function(own, *arguments)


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
