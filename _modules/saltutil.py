"""Salt's ``saltutil``, with refreshes and syncs that can wait until the change is live.

This file hides the stock module, and Salt has no fallback if it fails to load. It therefore
imports none of its ``_saltutil_*`` siblings at load time, and every stock function works
without them: an operator can always sync a fix.
"""

from __future__ import annotations

import hashlib
import importlib
import inspect
import logging
import math
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import salt.modules.saltutil as _stock
from salt.exceptions import CommandExecutionError, SaltException, SaltInvocationError

if TYPE_CHECKING:
    __opts__: dict[str, Any]
    __grains__: dict[str, Any]
    __pillar__: dict[str, Any]
    __salt__: Any

__version__ = "1.0.0"

_log = logging.getLogger(__name__)

_DEFAULT_TIMEOUT = 30
# None stands for "not given": module.run passes every default as if the user had typed it.
_NEW_ARGUMENTS = {"wait": None, "timeout": None, "details": False, "notify_master": False}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_PACKAGE_PREFIX = "_saltutil_wait_"
# The state engine's reloads, a highstate's sync, and the one for sync_mods.
_HOUSEKEEPING = (
    ("salt.state", "module_refresh"),
    ("salt.state", "load_dynamic"),
    ("salt.loaded.int.module.state", "sls"),
)
_NEW_DOC = """

    .. rubric:: Added by saltutil-wait

    wait
        Return only once the change is live, in the minion and in the rest of the calling
        job; otherwise fail and say why. Defaults to the ``saltutil.wait`` option, or False.

    timeout
        Seconds that a waiting call may take in all, or 0 for no limit. Defaults to the
        ``saltutil.timeout`` option, or 30.

    details
        With ``wait``, return a dict: the usual result under ``return``, the seconds taken,
        what changed, and the outcome per master.

    notify_master
        When the refresh ends, send ``salt/minion/<id>/refresh/complete`` or
        ``salt/minion/<id>/refresh/failed`` to the master.

    CLI Example:

    .. code-block:: bash

        salt '*' saltutil.{name} wait=True timeout=60
    """


def hook_status() -> dict[str, Any]:
    """
    Report the loaded saltutil-wait release and its path, whether the minion daemon has the
    hook and at which release, and the last refresh per master. Changes nothing.

    CLI Example:

    .. code-block:: bash

        salt '*' saltutil.hook_status
    """
    if _daemon_loop() is not None:
        raise CommandExecutionError("saltutil.hook_status cannot run on the minion's own loop")
    return {"release": __version__, "path": __file__, **_sibling("link").status(_own_opts())}


def _own_opts() -> Any:
    """Copy the options of the loader that is calling.

    ``__opts__`` is that of whichever loader last read this file, such as another sub-proxy's.
    """
    loader = __salt__.loader()
    opts = __opts__ if loader is None else loader.opts
    # As _saltutil_salt.copy_opts does; this file has to work without it.
    return opts.from_parent(opts) if hasattr(opts, "from_parent") else dict(opts)


def _rebound(members: Mapping[str, Any], namespace: dict[str, Any]) -> dict[str, Any]:
    """Copy stock's functions and classes among *members*, with *namespace* for their globals."""
    copies: dict[str, Any] = {}
    for name, member in members.items():
        stock = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
        if inspect.isfunction(stock) and stock.__globals__ is vars(_stock):
            bound = types.FunctionType(
                stock.__code__, namespace, name, stock.__defaults__, stock.__closure__
            )
            bound.__kwdefaults__, bound.__doc__ = stock.__kwdefaults__, stock.__doc__
            vars(bound).update(vars(stock))
            copies[name] = bound if stock is member else type(member)(bound)
        elif inspect.isclass(stock) and stock.__module__ == _stock.__name__:
            copies[name] = type(name, (stock,), _rebound(vars(stock), namespace))
    return copies


def _call_stock(name: str, kwargs: dict[str, Any], overrides: dict[str, Any]) -> Any:
    # A namespace per call: there the stock functions call each other, never our wrappers.
    namespace = dict(globals())
    namespace.update(_rebound(vars(_stock), namespace), **overrides)
    return namespace[name](**kwargs)


def _clear_cache() -> Any:
    """Spare our own files, or the next ``wait=True`` would silently be stock's."""
    try:
        overrides = {"os": _sibling("sync").os_that_spares_own_files(__opts__)}
    except CommandExecutionError as exc:
        _log.warning("Clearing saltutil-wait along with the cache: %s", exc)
        overrides = {}
    return _call_stock("clear_cache", {}, overrides)


def _flag(name: str, value: object) -> bool:
    word = str(value).strip().strip("'\"").lower()
    if word not in _FLAGS:
        raise SaltInvocationError(f"{name} must be true, false, yes, no, 1 or 0")
    return _FLAGS[word]


def _seconds(name: str, value: object) -> float:
    try:
        seconds = float(str(value).strip().strip("'\""))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise SaltInvocationError(f"{name} must be a number of seconds, or 0 for no limit")
    return seconds


def _option(opts: Any, name: str, default: object) -> object:
    """Look ``saltutil.<name>`` up, flat or nested, in the order that ``config.option`` uses."""
    for source in (opts, __grains__, __pillar__, __pillar__.get("master")):
        if isinstance(source, Mapping):
            value, section = source.get(f"saltutil.{name}"), source.get("saltutil")
            if value is None and isinstance(section, Mapping):
                value = section.get(name)
            if value is not None:
                return value
    return default


def _callers() -> Iterator[tuple[str, types.FrameType]]:
    """Yield the module name and frame of each caller outside this file, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        # A forked job still has the daemon's frames below its own.
        if module == "multiprocessing.process":
            return
        if module != __name__:
            yield module, frame
        frame = frame.f_back


def _daemon_loop() -> Any:
    """Return the daemon's MinionManager if this code runs on its event loop, else None."""
    for module, frame in _callers():
        if module == "salt.minion" and frame.f_code.co_name == "tune_in":
            owner = frame.f_locals.get("self")
            if hasattr(owner, "minions"):
                return owner
    return None


def _called_by_salt_itself() -> bool:
    """Tell whether waiting by default would slow Salt's own housekeeping, or recurse into it."""
    callers = [(module, frame.f_code.co_name) for module, frame in _callers()]
    nearest = next((each for each in callers if not each[0].startswith("salt.loader.")), None)
    return nearest in _HOUSEKEEPING or any(
        module == "salt.pillar"
        or module.startswith(_PACKAGE_PREFIX)
        # With parallel_startup, 3006 runs this in a thread while the daemon's loop waits for it.
        or function == "subproxy_post_master_init"
        for module, function in callers
    )


def _sibling(name: str) -> Any:
    """Import a sibling file, through a package that is named after the files now on disk.

    An upgrade changes the name, so a running process never serves stale code from its cache.
    """
    folder = os.path.dirname(__file__)
    try:
        files = [
            (entry.path, entry.stat().st_size, entry.stat().st_mtime_ns)
            for entry in os.scandir(folder)
            if entry.name.startswith(("_saltutil_", "saltutil.")) and entry.name.endswith(".py")
        ]
        build = _PACKAGE_PREFIX + hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()[:12]
        if build not in sys.modules:
            package = types.ModuleType(build)
            package.__path__ = [folder]
            sys.path_importer_cache.pop(folder, None)
            sys.modules.setdefault(build, package)
        return importlib.import_module(f"{build}._saltutil_{name}")
    except Exception as exc:
        raise CommandExecutionError(
            f"saltutil-wait {__version__} in {folder} is incomplete, broken or does not fit this "
            f"Salt ({type(exc).__name__}: {exc}). Put every _modules/_saltutil_*.py file of the "
            "release on the master, allow them in extmod_whitelist, and run "
            "'saltutil.sync_modules wait=False'."
        ) from exc


def _settings(
    opts: Any, name: str, given: dict[str, Any], stock_kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Validate the new arguments and fill their defaults in, before anything has happened."""
    on_loop = _daemon_loop() is not None
    if given["wait"] is not None:
        wait = _flag("wait", given["wait"])
    elif on_loop or _called_by_salt_itself():
        wait = False
    elif name == "refresh_modules" and "async" in stock_kwargs:
        wait = not stock_kwargs["async"]
    else:
        wait = _flag("the option saltutil.wait", _option(opts, "wait", False))
    details, notify = (
        given[key] is not None and _flag(key, given[key]) for key in ("details", "notify_master")
    )
    timeout: float = _DEFAULT_TIMEOUT
    if given["timeout"] is not None:
        timeout = _seconds("timeout", given["timeout"])
    elif wait:
        timeout = _seconds("the option saltutil.timeout", _option(opts, "timeout", timeout))
    if details and not wait:
        raise SaltInvocationError("details=True needs wait=True")
    if wait and on_loop:
        raise CommandExecutionError(
            f"saltutil.{name} cannot wait here: it runs on the minion's own event loop (a beacon "
            "or a foreground schedule), and that loop has to do the refresh. Pass wait=False."
        )
    return dict(wait=wait, timeout=timeout, details=details, notify=notify, on_loop=on_loop)


def _dispatch(name: str, given: dict[str, Any], stock_kwargs: dict[str, Any]) -> Any:
    opts = _own_opts()

    def stock(**overrides: Any) -> Any:
        return _call_stock(name, stock_kwargs, {"__opts__": opts, **overrides})

    settings = _settings(opts, name, given, stock_kwargs)
    blocking_alias = name == "refresh_modules" and not stock_kwargs.pop("async", True)
    promised = settings["wait"] or settings["notify"]
    if not promised and not name.startswith("sync_"):
        return stock()
    try:
        call = _sibling("call")
    except CommandExecutionError as exc:
        if blocking_alias and given["wait"] is None and settings["wait"]:
            stock_kwargs["async"] = False
        elif promised:
            raise
        _log.warning("Falling back to stock saltutil.%s: %s", name, exc)
        return stock()
    # Where refresh is off by default, False is no opt-out: a waiting call must go live.
    refresh = inspect.signature(getattr(_stock, name)).parameters.get("refresh")
    files_only = bool(refresh and refresh.default and not stock_kwargs.get("refresh", True))
    dunders = {**globals(), "__opts__": opts}
    try:
        return call.run(name, stock, dunders, files_only=files_only, **settings)
    except SaltException:
        raise
    except Exception as exc:
        _log.exception("saltutil-wait failed in saltutil.%s", name)
        if promised:
            raise CommandExecutionError(
                f"saltutil-wait {__version__} hit an unexpected {type(exc).__name__}; see the "
                "minion log. It may not fit this Salt: upgrade it, or pass wait=False."
            ) from exc
        return stock()


def _waitable(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    """Build the public function for one stock ``refresh_*`` or ``sync_*`` function."""
    parameters = dict(inspect.signature(stock).parameters)
    for argument, default in _NEW_ARGUMENTS.items():
        parameters[argument] = inspect.Parameter(
            argument, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default
        )
    signature = inspect.Signature(sorted(parameters.values(), key=lambda each: each.kind))
    rest = next((key for key, each in parameters.items() if each.kind is each.VAR_KEYWORD), "")

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        arguments.update(arguments.pop(rest, {}))
        return _dispatch(name, {key: arguments.pop(key, None) for key in _NEW_ARGUMENTS}, arguments)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = (stock.__doc__ or "").rstrip() + _NEW_DOC.format(name=name)
    vars(function)["__signature__"] = signature
    return function


def _publish() -> None:
    """Offer all that the stock module offers, in one step: other threads share these globals."""
    python_own = set(vars(types.ModuleType(""))) | {"__file__", "__cached__", "__builtins__"}
    offered = {name: value for name, value in vars(_stock).items() if name not in python_own}
    for name, function in _rebound(vars(_stock), globals()).items():
        offered[name] = function
        if name == "clear_cache" and not inspect.signature(function).parameters:
            _clear_cache.__name__, _clear_cache.__doc__ = name, function.__doc__
            offered[name] = _clear_cache
        elif name.startswith(("refresh_", "sync_")) or name.endswith("_refresh"):
            try:
                offered[name] = _waitable(name, function)
            except (TypeError, ValueError):
                _log.exception("saltutil.%s stays as in stock Salt: it cannot wait", name)
    globals().update(offered)


def _hook_the_daemon() -> None:
    """Install the hook if it is the daemon that loads this file, as a waiting call makes it do."""
    try:
        if _daemon_loop() is not None:
            _sibling("hook").install(__version__, __file__, _daemon_loop)
            _sibling("call")  # forked jobs inherit the import, and save its time
    except Exception:
        _log.exception("Could not install the saltutil-wait hook")


_publish()
_hook_the_daemon()
