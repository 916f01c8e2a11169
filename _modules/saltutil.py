"""Salt's ``saltutil``, with refreshes and syncs that can wait until the change is live.

The code is in three layers. Each builds on the one before, and the first is complete by itself:

* the refresh: this file, the ``_saltutil_*.py`` files beside it, and ``_states/``;
* the sync, in ``_saltutil_sync/`` and, on the master, ``_fileserver/``. It loads new code in a
  child process before it installs any, which is called the *trial*;
* the *rollout*, in ``_runners/``, by which the master runs a waiting sync on many minions.

The files and folders whose names start with ``_saltutil_`` are called *helpers*.

**To see how a call waits, read these next.** ``_dispatch`` in this file leads to the first::

    _saltutil_call.py       the steps of a call
    _saltutil_wait.py       the job's half: listen, make sure of the hook, fire, block
    _saltutil_protocol.py   what the two halves say to each other
    _saltutil_hook.py       the daemon's half: hear the request, refresh, answer
    _saltutil_queue.py      the order of the daemon's refreshes
    _saltutil_refresh.py    one of them, and the judgement whether its data are live

This file hides the stock module, and Salt has no fallback if it fails to load. It therefore
needs none of its helpers to load, and every stock function works without them: an operator can
always sync a fix.

For the same reason it is written for Python 3.6, on which SUSE ships Salt. The helpers need 3.10,
so on an older Python every plain call is stock's.

It has three parts: the functions, their arguments, and the bootstrap. The three main functions are
written out. Every other ``refresh_*`` and ``sync_*`` gets the same arguments from ``_publish``.
"""

import contextlib
import filecmp
import functools
import glob
import hashlib
import importlib
import importlib.util
import inspect
import logging
import math
import os
import pathlib
import platform
import re
import shutil
import sys
import time
import types
import uuid
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Dict,
    Iterator,
    List,
    Mapping,
    MutableMapping,
    NamedTuple,
    Optional,
    Tuple,
    TypeVar,
)

import salt.defaults.exitcodes
import salt.fileclient
import salt.modules.saltutil as _stock
import salt.utils.atomicfile
from salt.exceptions import CommandExecutionError, SaltException, SaltInvocationError

T = TypeVar("T")
Opts = MutableMapping[str, Any]
Namespace = Dict[str, Any]

if TYPE_CHECKING:
    from salt.loader.context import NamedLoaderContext

    __opts__: Opts
    __grains__: NamedLoaderContext
    __pillar__: NamedLoaderContext
    __salt__: NamedLoaderContext
    __context__: NamedLoaderContext

__version__ = "5.0.0"

_log = logging.getLogger(__name__)


def _keywords_win(function: Callable[..., object]) -> Callable[..., object]:
    """Let a keyword stand, although the same argument has come by position with its default.

    Old-style ``module.run`` passes every named argument by position, and then all of ``kwargs``.
    """

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        signature = inspect.signature(call)
        given = signature.bind_partial(*args).arguments
        typed = {
            key: given[key] for key in given if given[key] != signature.parameters[key].default
        }
        return function(**typed, **kwargs)

    vars(call)["__signature__"] = inspect.signature(function)
    return call


def refresh_pillar(
    wait: object = None,
    timeout: object = None,
    clean_cache: object = True,
    details: object = False,
    notify_master: object = False,
    expect: object = None,
) -> object:
    """
    Have the minion fetch its pillar from the master again. It also rereads its grains and reloads
    its modules.

    wait
        Return only once the change is live, in the minion and in the rest of the calling job.
        Otherwise fail and say why. Defaults to the ``saltutil.wait`` option, or False. If you
        pass False, the minion takes whatever it gets, even with ``saltutil.keep_last_good``.

    timeout
        Seconds that a waiting call may take in all, or 0 for no limit. Defaults to the
        ``saltutil.timeout`` option, or 30.

    details : False
        With ``wait``, return a dictionary that also says what has changed.

    notify_master : False
        When the refresh ends, send ``salt/minion/<id>/refresh/complete`` or
        ``salt/minion/<id>/refresh/failed`` to the master.

    expect
        A synced name such as ``modules.foo``, a compound match such as ``I@db:host:*``, or a list
        of them. The call repeats until they hold or ``timeout`` passes. Implies ``wait``.

    clean_cache : True
        Have the master compile the pillar anew, even if it has ``pillar_cache`` on.

    CLI Examples:

    .. code-block:: bash

        salt '*' saltutil.refresh_pillar wait=True
        salt '*' saltutil.refresh_pillar expect='I@db:host:*' timeout=60
    """
    asked = _Asked(wait, timeout, details, notify_master, expect)
    return _dispatch(_own_opts(), "refresh_pillar", asked, {"clean_cache": clean_cache})


@_keywords_win
def refresh_grains(
    wait: object = None,
    timeout: object = None,
    details: object = False,
    notify_master: object = False,
    expect: object = None,
    **kwargs: object,
) -> object:
    """
    Have the minion read its grains again, and fetch the pillar that goes with them. This syncs no
    file; for a new or changed ``_grains`` module, use ``saltutil.sync_all``.

    wait
        Return only once the change is live, in the minion and in the rest of the calling job.
        Otherwise fail and say why. Defaults to the ``saltutil.wait`` option, or False. If you
        pass False, the minion takes whatever it gets, even with ``saltutil.keep_last_good``.

    timeout
        Seconds that a waiting call may take in all, or 0 for no limit. Defaults to the
        ``saltutil.timeout`` option, or 30.

    details : False
        With ``wait``, return a dictionary that also says what has changed.

    notify_master : False
        When the refresh ends, send ``salt/minion/<id>/refresh/complete`` or
        ``salt/minion/<id>/refresh/failed`` to the master.

    expect
        A synced name such as ``modules.foo``, a compound match such as ``I@db:host:*``, or a list
        of them. The call repeats until they hold or ``timeout`` passes. Implies ``wait``.

    refresh_pillar : True
        With False, the minion keeps the pillar that it has.

    clean_pillar_cache : False
        Have the master compile the pillar anew, even if it has ``pillar_cache`` on. A waiting
        call always does.

    CLI Examples:

    .. code-block:: bash

        salt '*' saltutil.refresh_grains wait=True
        salt '*' saltutil.refresh_grains expect=G@role:web
    """
    asked = _Asked(wait, timeout, details, notify_master, expect)
    return _dispatch(_own_opts(), "refresh_grains", asked, kwargs)


def sync_all(
    saltenv: object = None,
    refresh: object = True,
    extmod_whitelist: object = None,
    extmod_blacklist: object = None,
    clean_pillar_cache: object = False,
    wait: object = None,
    timeout: object = None,
    details: object = False,
    notify_master: object = False,
    expect: object = None,
    served: object = None,
) -> object:
    """
    Copy the custom modules of every type from the file server to the minion, and then refresh its
    modules, grains and pillar. Returns, for each type, the modules that were copied. A waiting
    call tries the new code first, and installs nothing if that is broken, unless the minion has
    ``saltutil.keep_last_good: False`` or ``saltutil.stock_sync``. It does install a new module
    whose ``import`` fails, as for lack of a library, and all of a minion's very first sync.

    saltenv
        The environment to sync from, or several with commas between them. By default, those that
        the top file gives this minion, or else ``base``.

    refresh : True
        With False, the files are copied but the minion does not load them yet.

    extmod_whitelist, extmod_blacklist
        The only modules to sync, or the modules to leave out, in place of the minion options of
        the same names.

    clean_pillar_cache : False
        Have the master compile the pillar anew, even if it has ``pillar_cache`` on. A waiting
        call always does.

    wait
        Return only once the change is live, in the minion and in the rest of the calling job.
        Otherwise fail and say why. Defaults to the ``saltutil.wait`` option, or False. If you
        pass False, the minion takes whatever it gets, even with ``saltutil.keep_last_good``.

    timeout
        Seconds that a waiting call may take in all, or 0 for no limit. Defaults to the
        ``saltutil.timeout`` option, or 30.

    details : False
        With ``wait``, return a dictionary that also says what has changed.

    notify_master : False
        When the refresh ends, send ``salt/minion/<id>/refresh/complete`` or
        ``salt/minion/<id>/refresh/failed`` to the master.

    expect
        A synced name such as ``modules.foo``, a compound match such as ``I@db:host:*``, or a list
        of them. The call repeats until they hold or ``timeout`` passes. Implies ``wait``.

    served
        Only for ``saltutil.rollout``, which passes the digests of the modules that it serves.

    CLI Examples:

    .. code-block:: bash

        salt '*' saltutil.sync_all wait=True
        salt '*' saltutil.sync_all saltenv=base,dev expect=modules.fresh
    """
    asked = _Asked(wait, timeout, details, notify_master, expect, served)
    stock_arguments = {
        "saltenv": saltenv,
        "refresh": refresh,
        "extmod_whitelist": extmod_whitelist,
        "extmod_blacklist": extmod_blacklist,
        "clean_pillar_cache": clean_pillar_cache,
    }
    return _dispatch(_own_opts(), "sync_all", asked, stock_arguments)


def hook_status() -> Dict[str, object]:
    """
    Report the loaded saltutil-wait release and its path, whether it supports this Salt, whether
    the minion daemon has the hook, the last refresh per master, whether a waiting sync gets fresh
    file lists, and any push that the option ``saltutil.keep_last_good`` has refused. Refreshes
    nothing.

    CLI Example:

    .. code-block:: bash

        salt '*' saltutil.hook_status
    """
    if _daemon_loop() is not None:
        raise CommandExecutionError("saltutil.hook_status cannot run on the minion's own loop")
    status: Dict[str, object] = {
        "release": __version__,
        "path": __file__,
        "hook": None,
        "masters": {},
    }
    problems: List[str] = []
    try:
        compat = _helper("compat")
        problems += compat.problems(*compat.ON_A_MINION)
        status.update(_helper("wait").daemon_status(_own_opts()))
        if not _is_salt_ssh(_own_opts()):
            status.update(_helper("sync.record").refusal_status(_own_opts()))
            status.update(_helper("sync.server").lists_status(_own_opts()))
    except CommandExecutionError as exc:
        status["daemon"] = "unknown"
        problems.append(str(exc))
    return {**status, "problems": problems}


def pending(
    saltenv: object = None,
    timeout: object = None,
    expect: object = None,
    function: str = "sync_all",
    kwarg: Optional[Mapping[str, object]] = None,
    served: object = None,
) -> object:
    """
    Name the pillar keys, grains and modules that a waiting ``sync_all`` would change here, and
    fail where it would. Changes nothing in the daemon or among the synced modules.

    saltenv, timeout
        As for ``sync_all``.

    expect
        Also name, under ``unmet``, those of these conditions that would not hold.

    function, kwarg
        Ask about another ``refresh_*`` or ``sync_*`` function, with these stock arguments.

    served
        For ``saltutil.rollout``, as in ``sync_all``.

    CLI Example:

    .. code-block:: bash

        salt '*' saltutil.pending
    """
    if not str(function).startswith(("refresh_", "sync_")) or not hasattr(_stock, function):
        raise SaltInvocationError("function must be one of saltutil's refresh_* or sync_*")
    kwarg = kwarg or {}
    if not isinstance(kwarg, Mapping) or kwarg.keys() & _NEW_ARGUMENTS:
        raise SaltInvocationError("kwarg must be a dictionary of the stock function's arguments")
    arguments = dict(kwarg)
    if saltenv is not None:
        arguments["saltenv"] = saltenv
    try:
        inspect.signature(getattr(_stock, function)).bind(**arguments)
    except TypeError as exc:
        raise SaltInvocationError(f"saltutil.{function} {exc}") from None
    asked = _Asked(wait=True, timeout=timeout, expect=expect, served=served, dry_run=True)
    return _dispatch(_own_opts(), function, asked, arguments)


def rerun(
    mods: object = None, timeout: object = None, expect: object = None, test: bool = False
) -> object:
    """
    Do the work of the ``saltutil.apply`` state, and only from within a state run: make code,
    grains and pillar live, then render and run the highstate or ``mods`` anew. Returns the
    ``refresh`` and the ``states``, or None inside a run that it has started itself.

    CLI Example:

    .. code-block:: bash

        salt '*' state.single saltutil.apply name=again
    """
    opts = _own_opts()
    # In the dry run of a prereq, only the calling state knows that it is one.
    opts["test"] = bool(test or opts["test"])

    def sync(saltenv: object) -> object:
        asked = _Asked(True, timeout, details=True, expect=expect, dry_run=opts["test"])
        return _dispatch(opts, "sync_all", asked, {"saltenv": saltenv})

    return _checked_helper("sync.apply", opts).rerun(opts, __salt__, mods, expect, sync)


# The arguments.

_DEFAULT_TIMEOUT = 30
_NEW_ARGUMENTS = ("wait", "timeout", "details", "notify_master", "expect")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Asked(NamedTuple):
    """The new arguments of one call, as they were typed.

    None stands for "not given": module.run passes every default as if the user had typed it.
    """

    wait: object = None
    timeout: object = None
    details: object = False
    notify_master: object = False
    expect: object = None
    served: object = None
    dry_run: bool = False


class Settings(NamedTuple):
    """The new arguments and the options of one call, checked, and with their defaults."""

    wait: bool
    # It waits only because of the option, so a pillar that was broken already does not fail it.
    waits_by_option: bool
    # It waits by the option, and one of Salt's own functions has called it beside its real work.
    is_side_effect: bool
    timeout: float
    details: bool
    names_grains: bool  # The caller reads the grains among the changes.
    notify: bool
    expect: List[str]
    # The saltutil.keep_last_good option. Bad data and code are refused by every call if it is True,
    # only by waiting calls if it is None, and by no call if it is False.
    keep: Optional[bool]
    forces: bool  # It was given wait=False, which takes a push as it is, whatever that option says.
    stock_sync: bool
    saltenv: object  # Stock's argument, as it was typed.
    refresh: Optional[bool]  # Whether stock is to refresh. None where it does not by default.
    served: Optional[Mapping[str, str]]  # By saltenv, the digests of a rollout. None outside one.
    dry_run: bool
    on_loop: bool
    # It has asked for what stock cannot give, so it fails on a Salt that we do not support.
    is_explicit: bool

    @property
    def is_guarded(self) -> bool:
        """Tell whether even a sync that does not wait has to judge the push."""
        return bool(self.keep) and not self.forces

    @property
    def runs_stocks_sync(self) -> bool:
        """Tell whether Salt's own code copies the files. It has no dry run, so that one is ours."""
        return self.stock_sync and not self.dry_run


class Invocation(NamedTuple):
    """One call, as the helpers get it. They have no dunders of their own."""

    name: str
    settings: Settings
    stock: Callable[..., object]  # Runs the stock function, with the given globals replaced.
    opts: Opts
    functions: MutableMapping[str, Callable[..., object]]
    pillar: Mapping[str, object]
    context: MutableMapping[str, object]
    proxy: object

    @property
    def syncs(self) -> bool:
        return self.name.startswith("sync_")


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


def _option(name: str, opts: Opts, grains: object, pillar: Mapping[str, object]) -> object:
    """Look ``saltutil.<name>`` up, flat or nested, in the order that ``config.option`` uses."""
    for source in (opts, grains, pillar, pillar.get("master")):
        if not isinstance(source, Mapping):
            continue
        value = source.get(f"saltutil.{name}")
        section = source.get("saltutil")
        if value is None and isinstance(section, Mapping):
            value = section.get(name)
        if value is not None:
            return value
    return None


def _checked_option(
    name: str, value: object, check: Callable[[str, object], T], strict: bool
) -> Optional[T]:
    """Check an option's value. Unless *strict*, a bad one counts as unset.

    It may come from the pillar, and then it takes a plain refresh to deliver the corrected one.
    """
    if value is None:
        return None
    try:
        return check(f"the option saltutil.{name}", value)
    except SaltInvocationError as exc:
        if strict:
            raise
        _log.error("Ignoring an option: %s", exc)
        return None


def _keep_option(minion_opts: Opts, strict: bool = False) -> Optional[bool]:
    pillar = minion_opts.get("pillar") or {}
    value = _option("keep_last_good", minion_opts, minion_opts.get("grains"), pillar)
    return _checked_option("keep_last_good", value, _flag, strict)


def _keep_option_of_the_minion(opts: Opts, name: str, strict: bool) -> Optional[bool]:
    # Not by the job's pillar, or a run with another pillarenv would take the protection away.
    own = _minions_own_opts(opts)
    keep = _keep_option(own, strict)
    # The push may have broken the very pillar file that has the option.
    may_be_lost = keep is None and "_errors" in (own.get("pillar") or {})
    if may_be_lost and name.startswith("sync_") and _was_guarded(opts):
        return True
    return keep


def _was_guarded(opts: Opts) -> bool:
    try:
        return bool(_helper("sync.record").was_guarded(opts))
    except CommandExecutionError as exc:
        _log.debug("Cannot tell whether this minion was guarded: %s", exc)
        return False


def _settings(opts: Opts, name: str, asked: _Asked, stock_kwargs: Namespace) -> Settings:
    """Validate the new arguments and fill their defaults in, before anything has happened."""
    on_loop = _daemon_loop() is not None
    expect = asked.expect
    # The refresh_pillar state asks for that much, and is spared the search for volatile grains.
    pillar_only = asked.details == "pillar"
    details = pillar_only or (asked.details is not None and _flag("details", asked.details))
    notify = asked.notify_master is not None and _flag("notify_master", asked.notify_master)
    typed_wait = None if asked.wait is None else _flag("wait", asked.wait)
    asks_to_wait = bool(typed_wait or expect is not None or details)

    def option(key: str, check: Callable[[str, object], T]) -> Optional[T]:
        value = _option(key, opts, __grains__, __pillar__)
        return _checked_option(key, value, check, strict=asks_to_wait)

    waits_by_option = False
    if typed_wait is not None:
        wait = typed_wait
    elif expect is not None:
        wait = True
    elif on_loop or _called_by_salt_itself():
        wait = False
    elif name == "refresh_modules" and "async" in stock_kwargs:
        wait = not stock_kwargs["async"]
    else:
        wait = bool(option("wait", _flag))
        waits_by_option = wait
    keep = _keep_option_of_the_minion(opts, name, strict=asks_to_wait)
    timeout = None
    if asked.timeout is not None:
        timeout = _seconds("timeout", asked.timeout)
    elif wait or keep:
        timeout = option("timeout", _seconds)
    if details and not wait:
        raise SaltInvocationError("details=True needs wait=True")
    if expect is not None and not wait:
        raise SaltInvocationError("expect needs wait=True")
    served = asked.served
    if served is not None and not (wait and isinstance(served, Mapping)):
        raise SaltInvocationError("served is only for saltutil.rollout to pass")
    if wait and on_loop:
        raise CommandExecutionError(
            f"saltutil.{name} cannot wait here: it runs on the minion's own event loop (a beacon "
            "or a foreground schedule), and that loop has to do the refresh. Pass wait=False."
        )
    return Settings(
        wait=wait,
        waits_by_option=waits_by_option,
        is_side_effect=waits_by_option and _is_side_effect(name),
        timeout=_DEFAULT_TIMEOUT if timeout is None else timeout,
        details=details,
        names_grains=not pillar_only,
        notify=notify,
        expect=[] if expect is None else _helper("expect").parse(expect),
        keep=keep,
        forces=typed_wait is False,
        stock_sync=bool(option("stock_sync", _flag)),
        saltenv=stock_kwargs.get("saltenv"),
        refresh=_refreshes(name, stock_kwargs),
        served=served,
        dry_run=asked.dry_run,
        on_loop=on_loop,
        is_explicit=asks_to_wait or notify,
    )


def _refreshes(name: str, stock_kwargs: Namespace) -> Optional[bool]:
    if not name.startswith("sync_"):
        return True
    parameter = inspect.signature(getattr(_stock, name)).parameters.get("refresh")
    # Where refresh is off by default, False is no opt-out: a waiting call must go live.
    if parameter is None or not parameter.default:
        return None
    return bool(stock_kwargs.get("refresh", True))


def _dispatch(opts: Opts, name: str, asked: _Asked, stock_kwargs: Namespace) -> object:
    """Carry a call out. If it fails, see to it that its caller learns the cause and no more."""
    try:
        return _call(opts, name, asked, stock_kwargs)
    except SaltInvocationError as exc:
        error = SaltInvocationError(str(exc))
    except CommandExecutionError as exc:
        error = CommandExecutionError(str(exc))
    # A proxy that did not start could never be sent the fix.
    if _calling_function().endswith(_START_UP):
        _log.error("Starting with the modules that this minion has: %s", error)
        return None
    # Salt gives no return code to a function that raises in a compound job, and "salt" exits 0.
    if _calling_function().endswith("thread_multi_return"):
        __context__["retcode"] = salt.defaults.exitcodes.EX_GENERIC
        return f"ERROR: {error}"
    # Out here it has no chain of earlier exceptions, all of which module.run would print.
    raise error


def _call(opts: Opts, name: str, asked: _Asked, stock_kwargs: Namespace) -> object:
    settings = _settings(opts, name, asked, stock_kwargs)
    if _is_salt_ssh(opts):
        opts["clean_dynamic_modules"] = False
    # By now, wait says whether to block, in place of this argument of refresh_modules.
    arguments = {key: value for key, value in stock_kwargs.items() if key != "async"}
    # A sync that does not wait is ours too, because it must not delete saltutil-wait.
    fetches = name.startswith("sync_") and not _is_salt_ssh(opts)
    if not (fetches or settings.wait or settings.notify or (settings.keep and settings.forces)):
        return _call_stock(name, arguments, {"__opts__": opts})
    try:
        # The trial, which tells whether a module in expect loads, is a part of the sync.
        needs_sync = fetches or _helper("expect").synced_names(settings.expect)
        layer = _checked_helper("sync.call" if needs_sync else "call", opts)
        return _call_ours(layer, opts, name, settings, arguments)
    except CommandExecutionError as exc:
        if not _may_fall_back(name, settings, exc):
            raise
        if settings.wait:
            _log.error("saltutil.%s cannot wait, and does what stock Salt does: %s", name, exc)
        elif settings.is_guarded:
            _log.error("saltutil.%s ignores saltutil.keep_last_good here: %s", name, exc)
        elif sys.version_info >= _OLDEST_PYTHON:  # An old Python is no news at every highstate.
            _log.warning("Falling back to stock saltutil.%s: %s", name, exc)
    # With its "async": stock's False blocks too, so a program that relies on it goes on working.
    return _call_stock_sparing_us(name, stock_kwargs, {"__opts__": opts})


def _may_fall_back(name: str, settings: Settings, error: Exception) -> bool:
    """Tell whether stock's function may do a call that has failed. It neither waits nor judges."""
    if settings.is_explicit:
        return False
    if getattr(error, "is_unsupported", False):
        return True
    must_wait = settings.waits_by_option and not settings.is_side_effect
    must_judge = settings.is_guarded and name.startswith("sync_")
    return isinstance(error, _OurFault) and not must_wait and not must_judge


def _call_ours(
    layer: types.ModuleType, opts: Opts, name: str, settings: Settings, stock_kwargs: Namespace
) -> object:
    def stock(**overrides: object) -> object:
        call_stock = _call_stock_sparing_us if settings.runs_stocks_sync else _call_stock
        return call_stock(name, stock_kwargs, {"__opts__": opts, **overrides})

    proxy = globals()["__proxy__"].value() if "__proxy__" in globals() else None
    invocation = Invocation(name, settings, stock, opts, __salt__, __pillar__, __context__, proxy)
    try:
        return layer.run(invocation)
    except SaltException:
        raise
    except Exception as exc:
        _log.exception("saltutil-wait failed in saltutil.%s", name)
        # The system's words for an error cannot quote pillar. Those of any other may.
        cause = exc if isinstance(exc, OSError) else "see the minion log"
        raise _OurFault(
            f"saltutil-wait {__version__} hit an unexpected {type(exc).__name__}: {cause}. To do "
            "what stock Salt does, pass wait=False"
        ) from exc


def _is_salt_ssh(opts: Opts) -> bool:
    """Such a target has the modules that were shipped to it, and no way to ask for any.

    So its sync is only a refresh, and must delete nothing. Nor is it shipped our sync's folder.
    """
    in_thin_dir = os.path.basename(os.path.normpath(opts["root_dir"])) == "running_data"
    return bool(in_thin_dir and opts["file_client"] == "local")


# The bootstrap. It has to touch Salt's private parts itself, because the helpers may be missing.

_OLDEST_PYTHON = (3, 10)
_PACKAGE_PREFIX = "_saltutil_wait_"
# In the repository, "python tests/stamp.py" writes these two. The names are here because the
# master's file list may be too old to show them. By the digest, a highstate knows the helpers
# without asking for each one.
_HELPERS = """
    bus call child compat data errors expect grains hook imports job overlay preview protocol queue
    refresh report resources wait sync/__init__ sync/apply sync/call sync/engine sync/files
    sync/judge sync/master sync/own sync/push sync/record sync/restart sync/server sync/top
    sync/trial sync/wanted sync/workers sync/workspace
"""
_HELPERS_DIGEST = "306a6699e234100f1debdadc6bc220c819a5577773c94c6848c34ff1d06023c5"
_UNSYNCED_MARK = "modules/.unsynced"  # See _saltutil_sync/own.py.
# The state engine's reloads, and a highstate's sync.
_HOUSEKEEPING = ("salt.state.module_refresh", "salt.state.load_dynamic")
# The syncs that a proxy makes as it starts, and salt-call for a proxy.
_START_UP = ("post_master_init", "salt.minion.gen_modules")
# What stands between a function and the code that has called it.
_CALL_MACHINERY = re.compile(
    r"salt\.loader\.lazy\..*|contextvars\..*|.*\.executor\..*|salt\.minion\._execute_job_function"
)
_NEW_DOC = """

.. rubric:: Added by saltutil-wait

wait
    Return only once the change is live, in the minion and in the rest of the calling
    job; otherwise fail and say why. Defaults to the ``saltutil.wait`` option, or False. If
    you pass False, the minion takes whatever it gets, even with ``saltutil.keep_last_good``.

timeout
    Seconds that a waiting call may take in all, or 0 for no limit. Defaults to the
    ``saltutil.timeout`` option, or 30.

details
    With ``wait``, return a dict: the usual result under ``return``, the seconds taken,
    what changed, and the outcome per master.

notify_master
    When the refresh ends, send ``salt/minion/<id>/refresh/complete`` or
    ``salt/minion/<id>/refresh/failed`` to the master.

expect
    A condition, or a list of them, that must hold before the call succeeds: a synced name
    such as ``modules.foo``, or a compound match such as ``I@db:host:*``. The call repeats
    its work until they hold or ``timeout`` passes. Implies ``wait``.

CLI Example:

.. code-block:: bash

    salt '*' saltutil.{name} wait=True timeout=60"""


class _OurFault(CommandExecutionError):  # type: ignore[misc]
    """saltutil-wait is damaged, or has met an error that it did not expect."""


class _Unsupported(CommandExecutionError):  # type: ignore[misc]
    """saltutil-wait is known not to work here. The helpers' own errors have the same mark."""

    is_unsupported = True


def _own_opts() -> Opts:
    """Copy the options of the loader that is calling.

    ``__opts__`` is that of whichever loader last read this file, such as another sub-proxy's.
    """
    loader = __salt__.loader()
    opts = __opts__ if loader is None else loader.opts
    copy: Opts = opts.from_parent(opts) if hasattr(opts, "from_parent") else dict(opts)
    return copy


# Calling the stock functions.


def _stock_globals() -> Namespace:
    """Copy the stock module, so that its functions can be given our dunders.

    A plain import would not do: Salt's loader gives ``__salt__`` and the others only to the module
    that it has loaded. In the copy, the stock functions call each other, and never our wrappers.
    Its names stay apart from those of this file, so a new one in Salt cannot replace one of ours.
    """
    namespace = dict(vars(_stock))
    namespace.update(_rebound(vars(_stock), namespace), **_dunders(globals()))
    return namespace


def _dunders(namespace: Namespace) -> Namespace:
    members = list(namespace.items())  # Another thread may be loading this file again.
    return {name: value for name, value in members if name[:2] == name[-2:] == "__"}


def _rebound(members: Mapping[str, Any], namespace: Namespace) -> Namespace:
    """Copy stock's functions and classes among *members*, with *namespace* for their globals."""
    copies: Namespace = {}
    for name, member in members.items():
        stock = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
        if inspect.isfunction(stock) and stock.__globals__ is vars(_stock):
            bound = types.FunctionType(
                stock.__code__, namespace, name, stock.__defaults__, stock.__closure__
            )
            bound.__kwdefaults__ = stock.__kwdefaults__
            copies[name] = bound if stock is member else type(member)(bound)
        elif inspect.isclass(stock) and stock.__module__ == _stock.__name__:
            copies[name] = type(name, (stock,), _rebound(vars(stock), namespace))
    return copies


def _call_stock(name: str, kwargs: Namespace, overrides: Namespace) -> object:
    namespace = _stock_globals()  # A copy for each call, because the overrides are its own.
    namespace.update(overrides)
    return namespace[name](**kwargs)


# Finding out who calls.


def _callers() -> Iterator[Tuple[str, types.FrameType]]:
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
    """Return the daemon's MinionManager if this code runs on its event loop, else None.

    Salt has no flag for that. It matters twice: a call that blocked there would wait for the very
    loop that it holds up, and there alone can the hook be installed.
    """
    for module, frame in _callers():
        if module == "salt.minion" and frame.f_code.co_name == "tune_in":
            owner = frame.f_locals.get("self")
            if hasattr(owner, "minions"):
                return owner
    return None


def _minions_own_opts(opts: Opts) -> Opts:
    """Return the options of the loader that began this job, with the minion's grains and pillar.

    Those of a state run have the run's pillar, which ``pillarenv`` and ``pillar=`` change. Unlike
    ``_callers`` this looks past a fork, because a parallel state is forked from its run.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_run_as":
            opts = getattr(frame.f_locals.get("self"), "opts", opts)
        frame = frame.f_back
    return opts


def _direct_caller() -> Optional[Tuple[str, types.FrameType]]:
    """Return the module name and frame of the code that has asked Salt's loader for this call."""
    for module, frame in _callers():
        if not _CALL_MACHINERY.fullmatch(f"{module}.{frame.f_code.co_name}"):
            return module, frame
    return None


def _calling_function() -> str:
    caller = _direct_caller()
    if caller is None:
        return ""
    module, frame = caller
    return f"{module}.{frame.f_code.co_name}"


def _is_side_effect(name: str) -> bool:
    """Tell whether a module of Salt's calls us of its own accord, as ``grains.setvals`` does.

    Its code then names the function. That of ``module.run``, which calls for the user, does not.
    """
    caller = _direct_caller()
    if caller is None:
        return False
    module, frame = caller
    is_salts = ".int." in module and not module.endswith(".saltutil")
    return is_salts and f"saltutil.{name}" in frame.f_code.co_consts


def _called_by_salt_itself() -> bool:
    """Tell whether waiting by default would slow Salt's own housekeeping, or recurse into it."""
    if _calling_function().endswith(_HOUSEKEEPING):
        return True
    for module, frame in _callers():
        function = frame.f_code.co_name
        if module == "salt.pillar":
            return True
        # The states that saltutil.apply runs are the user's own.
        if module.startswith(_PACKAGE_PREFIX) and function != "rerun":
            return True
        # With parallel_startup, 3006 runs this in a thread while the daemon's loop waits for it.
        if function == "subproxy_post_master_init":
            return True
    return False


# Keeping our own files through Salt's own sync, and through its clear_cache.


def _call_stock_sparing_us(name: str, kwargs: Namespace, overrides: Namespace) -> object:
    """Call a stock function, and put back those of our files that it should not have deleted.

    Stock's sync deletes saltutil-wait if its saltenv or its whitelist lacks that, and the next
    ``wait=True`` would silently be stock's. This way relies on no part of Salt, and on no helper.
    """
    opts = overrides["__opts__"]
    folder = pathlib.Path(opts["extension_modules"])
    groups = {
        "modules/saltutil.py": [f"modules/{helper}" for helper in _helper_files()],
        "states/saltutil_refresh.py": [],
    }
    held = {}
    for main, helpers in groups.items():
        if (folder / main).is_file():
            paths = [folder / each for each in (*helpers, main) if (folder / each).is_file()]
            held[main] = {path: (path.read_bytes(), path.stat()) for path in paths}
    try:
        return _call_stock(name, kwargs, overrides)
    finally:
        for main, files in held.items():
            if (folder / main).exists():
                # If it was upgraded, it fetches the helpers that go with it by itself.
                stays = (folder / main).read_bytes() == files[folder / main][0]
            else:
                blacklist = kwargs.get("extmod_blacklist")
                stays = name == "clear_cache" or _is_still_wanted(opts, main, blacklist)
            for path, (content, status) in files.items():
                if stays and not path.exists():
                    _restore(path, content, status)


def _is_still_wanted(opts: Opts, path: str, blacklist: object) -> bool:
    form, _, module = os.path.splitext(path)[0].partition("/")
    rule = opts["extmod_blacklist"] if blacklist is None else blacklist
    listed = rule.get(form) if isinstance(rule, Mapping) else str(rule).split(",")
    if module in (listed or ()):
        return False
    try:
        with salt.fileclient.get_file_client(opts) as client:
            saltenvs = dict.fromkeys([*_likely_saltenvs(opts), *client.envs()])
            return any(client.hash_file(f"salt://_{path}", saltenv) for saltenv in saltenvs)
    except SaltException as exc:
        _log.warning("Keeping _%s, since the file server cannot say it is retired: %s", path, exc)
        return True


def _restore(path: pathlib.Path, content: bytes, status: os.stat_result) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with salt.utils.atomicfile.atomic_open(str(path), "wb") as file:
        file.write(content)
    # With its old time it belongs to the same build, so the daemon's hook stays.
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


# Fetching and importing the helpers.


def _likely_saltenvs(opts: Opts) -> List[str]:
    """Name the environments that have ever served this minion a ``saltutil.py``, and base."""
    cache = os.path.join(opts["cachedir"], "files", "")
    copies = glob.iglob(glob.escape(cache) + "**/_modules/saltutil.py", recursive=True)
    saltenvs = [os.path.relpath(f"{path}/../..", cache).replace(os.sep, "/") for path in copies]
    return list(dict.fromkeys([*saltenvs, "base"]))


def _helper_files() -> List[str]:
    return [f"_saltutil_{name}.py" for name in _HELPERS.split()]


def _missing_helpers(with_sync: bool = True) -> List[str]:
    folder = os.path.dirname(__file__)
    needed = [name for name in _helper_files() if with_sync or "/" not in name]
    return [name for name in needed if not os.path.exists(os.path.join(folder, name))]


def _fetch_helpers() -> None:
    """Fetch helpers that a sync has left out, as one under an ``extmod_whitelist`` does."""
    opts = _own_opts()
    folder = os.path.dirname(__file__)
    if os.path.normpath(folder) != os.path.normpath(f"{opts['extension_modules']}/modules"):
        return  # This copy was not synced.
    missing = _missing_helpers()
    if missing == _helper_files():  # A rollout has just copied this file here.
        _mark_as_unsynced(opts)
    blacklist = (opts["extmod_blacklist"] or {}).get("modules") or ()
    # A dead master must not hold the call up for minutes before its own time limit has begun.
    opts.update(request_channel_timeout=5, request_channel_tries=1, auth_timeout=5, auth_tries=1)
    with salt.fileclient.get_file_client(opts) as client:
        for saltenv in _likely_saltenvs(opts):
            # Only the environment that serves this very file has the helpers that go with it.
            served = client.cache_file("salt://_modules/saltutil.py", saltenv)
            if not served or not filecmp.cmp(served, __file__, shallow=False):
                continue
            for name in missing:
                if os.path.splitext(name)[0].replace("/", ".") in blacklist:
                    continue
                cached = client.cache_file(f"salt://_modules/{name}", saltenv)
                if cached:
                    staged = shutil.copy(cached, f"{folder}/_{uuid.uuid4().hex}.tmp")
                    shutil.copymode(__file__, staged)
                    target = os.path.join(folder, name)
                    os.makedirs(os.path.dirname(target), mode=0o700, exist_ok=True)
                    os.replace(staged, target)
            return


def _mark_as_unsynced(opts: Opts) -> None:
    mark = pathlib.Path(opts["extension_modules"], _UNSYNCED_MARK)
    if mark.with_name("saltutil.py").exists():  # Under pip, no file of ours is there.
        mark.touch()


def _helper(name: str) -> types.ModuleType:
    """Import a helper, through a package that is named after the files now on disk.

    Python never imports a name twice, and jobs are forked from the daemon with all its imports. So
    under a fixed name, the old helpers would outlive an upgrade until the minion restarts. The
    runner calls this too, to get the master's own sync.
    """
    if sys.version_info < _OLDEST_PYTHON:
        raise _Unsupported(
            f"saltutil-wait needs Python {'.'.join(map(str, _OLDEST_PYTHON))} or later, and this "
            f"minion has {platform.python_version()}. Only calls that do not wait work here"
        )
    folder = os.path.dirname(__file__)
    try:
        with_sync = name.startswith("sync.")
        missing = _missing_helpers(with_sync)
        if missing and _daemon_loop() is None:
            _fetch_helpers()
            missing = _missing_helpers(with_sync)
        if missing:
            raise ImportError(f"{missing[0]} is missing")
        paths = [os.path.join(folder, each) for each in ("saltutil.py", *_helper_files())]
        statuses = {path: os.stat(path) for path in paths if os.path.exists(path)}
        files = [(path, each.st_size, each.st_mtime_ns) for path, each in statuses.items()]
        build = _PACKAGE_PREFIX + hashlib.sha256(ascii(files).encode()).hexdigest()[:12]
        if build not in sys.modules:
            package = types.ModuleType(build)
            package.__path__ = [folder]
            # Python remembers what the folder held, and would not find a helper that is new.
            for each in (folder, os.path.join(folder, "_saltutil_sync")):
                sys.path_importer_cache.pop(each, None)
            sys.modules.setdefault(build, package)
        return _import_past_damage(f"{build}._saltutil_{name}", folder)
    except Exception as exc:
        if isinstance(exc, ImportError) and str(exc.name).startswith("salt."):
            raise _Unsupported(
                f"saltutil-wait {__version__} does not support this Salt: {exc}. Upgrade it, or "
                "pass wait=False"
            ) from exc
        raise _OurFault(
            f"saltutil-wait {__version__} in {folder} is incomplete or broken "
            f"({type(exc).__name__}: {exc}). Install it on the master again, take its files out of "
            "extmod_blacklist, and run 'saltutil.sync_modules wait=False'."
        ) from exc


def _import_past_damage(name: str, folder: str) -> types.ModuleType:
    """Import a helper, even if a power loss has cut the bytecode of any of them short."""
    try:
        return importlib.import_module(name)
    except (EOFError, ValueError) as exc:  # As Python's marshal module raises them.
        _log.warning("Removing the bytecode of saltutil-wait, which may be damaged: %s", exc)
    for pattern in ("__pycache__/_saltutil_*.pyc", "_saltutil_sync/__pycache__/*.pyc"):
        for path in pathlib.Path(folder).glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # Another job is doing the same.
                path.unlink()
    return importlib.import_module(name)


def _flush_own_bytecode() -> None:
    """Get this file's new bytecode onto the disk. If that is cut, no sync is left to remove it."""
    try:
        path = importlib.util.cache_from_source(__file__)
        # The system writes anything older by itself, and each flush makes this job wait.
        if time.time() - os.path.getmtime(path) < 1:
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
    except OSError as exc:
        _log.debug("Not flushing the bytecode of %s: %s", __file__, exc)


def _checked_helper(name: str, opts: Opts) -> types.ModuleType:
    """Import a helper that leans on Salt's private parts, if the core's are as it assumes."""
    compat = _helper("compat")
    compat.require(*compat.core(opts))
    return _helper(name)


# What happens as Salt loads this file.

_NEW_PARAMETERS = {
    name: inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
    for name, default in _Asked._field_defaults.items()
}


def _waitable(name: str, stock: Callable[..., object]) -> Callable[..., object]:
    """Build the public function for one stock ``refresh_*`` or ``sync_*`` function."""
    parameters = dict(inspect.signature(stock).parameters)
    new_arguments = [*_NEW_ARGUMENTS, "served"] if name == "sync_all" else _NEW_ARGUMENTS
    parameters.update({argument: _NEW_PARAMETERS[argument] for argument in new_arguments})
    signature = inspect.Signature(sorted(parameters.values(), key=lambda each: each.kind))
    rest = next((key for key, each in parameters.items() if each.kind is each.VAR_KEYWORD), "")

    def function(*args: object, **kwargs: object) -> object:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        arguments.update(arguments.pop(rest, {}))
        asked = _Asked(**{key: arguments.pop(key) for key in new_arguments if key in arguments})
        return _dispatch(_own_opts(), name, asked, arguments)

    function.__name__ = function.__qualname__ = name
    # Stock refresh_pillar describes a wait, a timeout and a result that ours replace.
    replaced = r"(?m)^ *:(return|(param|type) (wait|timeout)):.*\n"
    stock_doc = re.sub(replaced, "", inspect.getdoc(stock) or "")
    function.__doc__ = stock_doc + _NEW_DOC.format(name=name)
    vars(function)["__signature__"] = signature
    return _keywords_win(function) if rest else function


def _unchanged(name: str, stock: Callable[..., object]) -> Callable[..., object]:
    """Build the public function for a stock one. Salt's loader takes none of another module's."""

    def function(*args: object, **kwargs: object) -> object:
        _STOCK_GLOBALS.update(_dunders(globals()))  # The loader sets them after this file has run.
        return _STOCK_GLOBALS[name](*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = stock.__doc__
    vars(function)["__signature__"] = inspect.signature(stock)
    return function


def _clear_cache() -> object:
    """Spare our own files, or the next ``wait=True`` would silently be stock's."""
    result = _call_stock_sparing_us("clear_cache", {}, {"__opts__": __opts__})
    _mark_as_unsynced(__opts__)
    return result


def _keeping_failures(stock_cmd: Callable[..., Any]) -> Callable[..., object]:
    """Give a failed call of ours its return code in a batch, so that ``salt.function`` fails.

    Salt's client has dropped the codes before ``cmd`` sees them, so go by what was returned.
    """

    @functools.wraps(stock_cmd)
    def cmd(tgt: object, fun: object, *args: object, **kwargs: object) -> object:
        returns = stock_cmd(tgt, fun, *args, **kwargs)
        if not (kwargs.get("batch") and _is_ours(str(fun))):
            return returns
        failed = [name for name, each in returns.items() if _is_failure(each["ret"])]
        # If a good return and a failure arrive together, a failhard batch on 3008 ends after the
        # good one. The only sign of that is a minion which is up, and has no return.
        may_drop_failures = importlib.util.find_spec("salt.utils.batch_state") is not None
        if kwargs.get("failhard") and may_drop_failures and returns and not failed:
            answering = stock_cmd(tgt, "test.ping", tgt_type=kwargs.get("tgt_type", "glob"))
            failed = [name for name in answering if name not in returns]
        for name in failed:
            entry = returns.setdefault(name, {"ret": "The batch has ended without its return"})
            entry["retcode"] = salt.defaults.exitcodes.EX_GENERIC
        return returns

    return cmd


def _is_failure(returned: object) -> bool:
    """Know Salt's forms for an error and for silence. None of our functions succeeds with them."""
    return isinstance(returned, str) or returned == {}


def _can_wait(name: str) -> bool:
    return name.startswith(("refresh_", "sync_")) or name.endswith("_refresh")


def _is_ours(function: str) -> bool:
    module, _, name = function.partition(".")
    return module == "saltutil" and (_can_wait(name) or name in ("pending", "hook_status"))


def _publish(*written_out: Callable[..., object]) -> None:
    """Offer all that the stock module offers, in one step: other threads share these globals."""
    # Such as __proxyenabled__, which tells Salt's loader where the module may be used.
    python_own = set(vars(types.ModuleType(""))) | {"__file__", "__cached__", "__builtins__"}
    offered = {key: value for key, value in _dunders(vars(_stock)).items() if key not in python_own}
    for name, stock in vars(_stock).items():
        is_stocks_own = inspect.isfunction(stock) and stock.__module__ == _stock.__name__
        if name.startswith("_") or not is_stocks_own:
            continue
        offered[name] = _unchanged(name, stock)
        if name == "clear_cache" and not inspect.signature(stock).parameters:
            _clear_cache.__name__ = name
            _clear_cache.__doc__ = stock.__doc__
            offered[name] = _clear_cache
        elif name == "cmd":
            offered[name] = _keeping_failures(offered[name])
        elif _can_wait(name):
            try:
                offered[name] = _waitable(name, stock)
            except (TypeError, ValueError):
                _log.exception("saltutil.%s stays as in stock Salt: it cannot wait", name)
    for written in written_out:
        # Salt 3006.0 lacks some of their arguments, and a later release may add one. The function
        # that was built from the installed one then stays, so that stock's calls go on working.
        if _parameters(written) == _parameters(offered[written.__name__]):
            offered[written.__name__] = written
    globals().update(offered)


def _parameters(function: Any) -> List[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in parameters]


def _hook_the_daemon() -> None:
    """Install the hook if it is the daemon that loads this file, as a waiting call makes it do."""
    try:
        manager = _daemon_loop()
        # Missing helpers are left to the next job to fetch: the daemon's loop must not block.
        if manager is not None and not _missing_helpers(with_sync=False):
            hook = _checked_helper("hook", manager.opts)
            hook.install(__version__, __file__, manager, _keep_option)
            # Forked jobs inherit the import and the check, and save their time.
            _helper("call")
            compat = _helper("compat")
            for problem in compat.problems(*compat.ON_A_MINION):
                _log.warning("saltutil-wait %s: %s", __version__, problem)
    except Exception:
        _log.exception("Could not install the saltutil-wait hook")


_STOCK_GLOBALS = _stock_globals()
_flush_own_bytecode()
_publish(refresh_pillar, refresh_grains, sync_all)
if sys.version_info >= _OLDEST_PYTHON:
    _hook_the_daemon()
