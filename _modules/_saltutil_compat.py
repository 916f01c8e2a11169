"""What saltutil-wait assumes about Salt, which capability relies on each assumption, and the check.

A call asks for the capabilities that it needs before it changes anything, through ``require``. So
a change in Salt fails the calls that rely on it, by name, and no others. What Salt's code cannot
show is confirmed by each call as it runs, through ``confirm``.

A row names a function that we wrap, call or read off the stack, and the names that its code must
use. A name with "=" after it must be a parameter. When in doubt, a row belongs to the core.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import pathlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import salt.minion
import salt.transport
import salt.transport.frame
import salt.utils
import salt.utils.msgpack
import salt.utils.platform
import salt.version

from ._saltutil_data import Opts
from ._saltutil_errors import Failure, Fault

RELEASE: tuple[int, int] = tuple(salt.version.__saltstack_version__.info[:2])

# 3006 runs on its own copy of tornado, although the real one may be installed beside it.
gen = sys.modules.get("salt.ext.tornado.gen") or sys.modules["tornado.gen"]


Rows = Mapping[str, str]


class Capability:
    """Some assumptions, in tables of rows, and the *cost* if one of them is broken."""

    def __init__(self, cost: str, *tables: Rows) -> None:
        self.cost = cost
        self._rows = [row for table in tables for row in table.items()]

    @functools.cached_property
    def broken(self) -> list[str]:
        found = [_fault_of(target, names) for target, names in self._rows]
        if self is CORE and not _reads_frames():
            found.append("this Salt frames the events on the minion's bus in another way")
        return [each for each in found if each]


def _since(line: int, point: int, rows: Rows) -> Rows:
    return rows if (line, point) <= RELEASE else {}


def discovers_resources_first() -> bool:
    return hasattr(salt.minion.Minion, "_discover_resources")


# We watch a loader at work, and give it new data.
_LOADERS = {
    "salt.loader.lazy:LazyLoader.__init__": "opts pack tag loaded_modules missing_modules "
    "LOADED_BASE_NAME",
    "salt.loader.lazy:LazyLoader._load_module": "file_mapping missing_modules __salt_loader__ "
    "loaded_base_name",
    "salt.loader.lazy:LoadedFunc.__call__": "loader run",
}

CORE = Capability(
    "every waiting call fails, and the others are stock's",
    _LOADERS,
    {
        # The hook finds the daemon, takes its events, and steps in before a pillar is stored.
        "salt.minion:MinionManager.__init__": "minions io_loop",
        "salt.minion:MinionManager.tune_in": "self",
        "salt.minion:Minion.handle_event": "pillar_refresh module_refresh manage_schedule "
        "fire_master",
        "salt.minion:Minion.manage_schedule": "reload run_job job_status",
        "salt.minion:Minion.pillar_refresh": "force_refresh= clean_cache= module_refresh opts "
        "new_pillar pillar_schedule_refresh",
        "salt.minion:Minion.pillar_schedule_refresh": "current= new=",
        "salt.minion:Minion.module_refresh": "force_refresh= _load_modules functions returners",
        "salt.minion:Minion._load_modules": "grains=",
        "salt.minion:Minion.matchers_refresh": "matchers",
        "salt.minion:Minion.beacons_refresh": "beacons",
        # A call finds the job that it is part of on the stack.
        "salt.minion:Minion._thread_return": "opts",
        "salt.minion:Minion._thread_multi_return": "opts data",
        "salt.utils.schedule:Schedule.handle_func": "",
        "salt.loader.lazy:LazyLoader._run_as": "self _func_or_method kwargs",
        "salt.state:State.module_refresh": "saltutil.refresh_modules",
        "salt.state:BaseHighState.load_dynamic": "self matches saltutil.sync_all",
        # It reads the grains, and compiles a pillar.
        "salt.loader:grains": "force_refresh= proxy= grain_funcs grains.cache.p",
        "salt.config:include_config": "verbose= _read_conf_file include_config",
        "salt.config:insert_system_path": "opts= paths=",
        "salt.pillar:get_async_pillar": "pillar_override= pillarenv= clean_cache=",
        "salt.utils.asynchronous:SyncWrapper.__init__": "kwargs= async_methods=",
        # It holds back the events of the stock functions.
        "salt.modules.saltutil:refresh_pillar": "__salt__ event.fire pillar_refresh",
        "salt.modules.saltutil:refresh_modules": "__salt__ event.fire module_refresh",
        "salt.modules.saltutil:refresh_beacons": "__salt__ event.fire beacons_refresh",
        "salt.modules.saltutil:refresh_matchers": "__salt__ event.fire matchers_refresh",
    },
)
# These three are part of the core on the minions that their costs name.
_PROXIES = Capability(
    "every waiting call on a proxy minion fails",
    {
        "salt.metaproxy.proxy:thread_return": "opts",
        "salt.metaproxy.proxy:thread_multi_return": "opts",
        "salt.metaproxy.deltaproxy:thread_return": "opts",
        "salt.metaproxy.deltaproxy:thread_multi_return": "opts",
        "salt.metaproxy.deltaproxy:post_master_init": "deltaproxy_objs",
    },
    _since(3006, 1, {"salt.metaproxy.deltaproxy:subproxy_post_master_init": ""}),
)
_IPC_TOKEN = Capability(
    "every waiting call with ipc_mode: tcp fails",
    _since(3008, 6, {"salt.minion:Minion.handle_event": "ipc_write_token _ipc_token"}),
)
_REDACTION = Capability(
    "every waiting call with pillar_mask_output fails",
    _since(3008, 7, {"salt._logging.filters.pillar:register": ""}),
    _since(3008, 7, {"salt._logging.impl:setup_pillar_redacting_filter": ""}),
)

JOB = Capability(
    "a waiting call fails if its job goes on, as a state run does",
    {
        "salt.state:State.__init__": "opts _pillar_override _init_kwargs initial_pillar",
        "salt.state:State.call": "self low chunks= running= inject_globals cdata warnings",
        "salt.state:_gen_tag": "",
        "salt.modules.state:sls": "sync_mods= opts st_",
        "salt.state:State._call_parallel_target": "instance",
        "salt.state:State.load_modules": "data= functions states",
        "salt.utils.templates:render_jinja_tmpl": "decoded_context",
        "salt.loader.lazy:LazyLoader.clear": "_lock initial_load",
        "salt.loader.lazy:LazyLoader._load": "_dict",
        "salt.modules.saltutil:_get_top_file_envs": "__context__ saltutil._top_file_envs",
    },
)
SYNC = Capability(
    "waiting syncs and saltutil.pending fail, and other syncs are stock's",
    {
        "salt.modules.saltutil:_sync": "salt utils extmods sync _get_top_file_envs module_refresh",
        "salt.utils.extmods:sync": "form= saltenv= extmod_whitelist= extmod_blacklist=",
        "salt.fileclient:RemoteClient.file_list": "prefix=",
        "salt.fileclient:RemoteClient.__init__": "channel",
        "salt.utils.asynchronous:SyncWrapper.__init__": "obj io_loop",
        "salt.utils.asynchronous:SyncWrapper._wrap": "",
        # It reads the top file, and a highstate's a second time.
        "salt.state:HighState.__init__": "initial_pillar= client",
        "salt.state:BaseHighState.get_top": "get_tops",
        "salt.state:BaseHighState.top_matches": "",
        "salt.state:BaseHighState.call_highstate": "whitelist load_dynamic matches_whitelist "
        "render_highstate",
    },
)
TRIAL = Capability(
    "waiting syncs, saltutil.pending, a module in expect and the rollout fail",
    _LOADERS,
    {
        "salt.loader.lazy:LazyLoader._process_virtual": "run",
        "salt.loader.lazy:FilterDictWrapper.__init__": "_dict",
    },
    # A type without its function would count as one that Salt does not load.
    {
        f"salt.loader:{name}": "opts= loaded_base_name="
        for name in [
            *("beacons", "engines", "executors", "grain_funcs", "log_handlers", "matchers"),
            *("minion_mods", "outputters", "pillars", "proxy", "render", "returners", "runner"),
            *("sdb", "serializers", "states", "tops", "utils"),
        ]
    },
)
APPLY = Capability(
    "the saltutil.apply state fails",
    {
        # A run inside another shares its pauses.
        "salt.state:State.call_high": "call_listen jid state_pause",
        "salt.state:State.call_chunks": "check_pause kill",
    },
)

_RESOURCES = {
    "salt.modules.saltutil:refresh_resources": "__salt__ event.fire resource_refresh",
    "salt.loader:resource_modules": "resource_type=",
    "salt.minion:Minion.pillar_refresh": "_register_resources_with_master",
    "salt.minion:Minion.gen_modules": "salt loader resource resource_funcs resource_loaders",
    "salt.minion:Minion._collect_resource_grains": "resource_funcs",
    "salt.minion:Minion._register_resources_with_master": "tok _resource_grains_cache",
    "salt.minion:Minion._send_req_async_main": "load timeout",
    "salt.minion:Minion._return_retry_timer": "",
}
# Up to 3008.6 they are discovered first, and then registered in one request.
_AT_ONCE = {
    "salt.minion:Minion.pillar_refresh": "_discover_resources",
    "salt.minion:Minion._discover_resources": "salt loader resource",
    "salt.minion:Minion._register_resources_with_master": "_collect_resource_grains "
    "_send_req_async_main",
}
# Later they are discovered while they are registered, in chunks.
_IN_CHUNKS = {
    "salt.utils.resources:enabled_resource_types": "opts",
    "salt.minion:Minion._iter_resource_ids": "resource_funcs",
    "salt.minion:Minion._register_resources_with_master": "_iter_resource_ids _send_register_chunk",
    "salt.minion:Minion._send_register_chunk": "_collect_resource_grains _send_req_async_main "
    "final chunk_rtype chunk_final",
}
RESOURCES = Capability(
    "waiting calls fail on a minion that has resources",
    _since(3008, 0, _RESOURCES),
    _since(3008, 0, _AT_ONCE if discovers_resources_first() else _IN_CHUNKS),
)

RUNNER = Capability(
    "the rollout fails",
    {
        # It finds its job's tag, user and events among the globals of Salt's saltutil runner.
        "salt.client.mixins:SyncClientMixin.low": "__tag__ __user__ __jid_event__ __globals__",
        "salt.utils.event:NamespacedEvent.fire_event": "event fire_event print_func",
        # It reads jobs off the master's bus, and guesses whom a target matches.
        "salt.client:LocalClient.pub": "jid minions",
        "salt.minion:SyndicManager._forward_events": "pretag syndic",
        "salt.utils.minions:CkMinions.check_minions": "minions missing",
        "salt.utils.minions:CkMinions._pki_minions": "",
        "salt.utils.minions:nodegroup_comp": "first_call=",
        # It waits for the locks of the file lists.
        "salt.fileserver:check_file_list_cache": "w_lock",
        "salt.fileserver:Fileserver.clear_file_list_cache": "fsbackend file_lists",
        # It reads the master's files without a second fetch, and loads its external pillars.
        "salt.fileserver:FSChan.__init__": "__fs_update",
        "salt.loader:pillars": ".ext_pillar",
        "salt.pillar:PillarCache.clear_pillar": "cache",
        # It compiles a minion's pillar as a worker does, to see which modules that imports.
        "salt.pillar:Pillar.__init__": "opts= grains= minion_id= saltenv=",
        "salt.utils.minions:get_minion_data": "minion= opts= grains",
        # It reads an SLS file, to see which words of a failed state are no pillar value.
        "salt.fileserver:Fileserver.serve_file": "path loc saltenv",
    },
    # It tells a minion's own return from one of salt-ssh by this key.
    _since(3008, 7, {"salt.minion:Minion._prepare_return_pub": "cmd"}),
)
GIT = Capability(
    "the rollout fails on a master that uses gitfs or git_pillar",
    {
        # It fetches each remote by itself.
        "salt.utils.gitfs:GitProvider.fetch": "gen_lock update _fetch",
        "salt.utils.gitfs:GitProvider.gen_lock": "lock_type= timeout= poll_interval=",
        "salt.utils.gitfs:GitFS.envs": "ignore_cache= env_cache",
        # It has Salt check each clone of git_pillar out, and reads the commit there.
        "salt.utils.gitfs:GitProvider.get_cache_hash": "",
        "salt.utils.gitfs:GitProvider.get_cachedir": "",
        "salt.utils.gitfs:GitProvider.get_checkout_target": "opts pillarenv",
        "salt.utils.gitfs:GitProvider.checkout": "",
        "salt.utils.gitfs:GitProvider.enforce_git_config": "gitdir",
    },
)

ON_A_MINION = (CORE, _PROXIES, _IPC_TOKEN, _REDACTION, JOB, SYNC, TRIAL, APPLY, RESOURCES)
ON_A_MASTER = (TRIAL, RUNNER, GIT)

# What each call confirms as it runs.
CALLED_BY_A_LOADER = "a function is called through LazyLoader._run_as"
STATES_RUN_IN_A_STATE = "a state function is called by a method of salt.state.State"
EVENTS_ARE_HELD = "stock saltutil fires its refresh events through __salt__['event.fire']"
EVENTS_ARE_KNOWN = "the only argument in stock saltutil's refresh events is clean_cache"
SYNCS_ARE_OURS = "stock saltutil syncs through salt.utils.extmods.sync"
GRAINS_ARE_WATCHED = "salt.loader.grains runs each grain through grain_funcs, under its file's name"
PILLAR_IS_STORED = "Minion.pillar_refresh stores new_pillar in self.opts"


def core(opts: Opts) -> list[Capability]:
    """Return what every waiting call needs on this minion."""
    needed = [CORE]
    if salt.utils.platform.is_proxy() or "proxy" in opts:
        needed.append(_PROXIES)
    if opts.get("ipc_mode") == "tcp":
        needed.append(_IPC_TOKEN)
    if opts.get("pillar_mask_output"):
        needed.append(_REDACTION)
    return needed


def problems(*capabilities: Capability) -> list[str]:
    """Name each broken assumption of *capabilities*, with its cost. The first cost is the worst."""
    costs: dict[str, str] = {}
    for capability in capabilities:
        for fault in capability.broken:
            costs.setdefault(fault, capability.cost)
    return [f"{fault}, so {cost}" for fault, cost in costs.items()]


def require(*capabilities: Capability) -> None:
    if broken := [fault for capability in capabilities for fault in capability.broken]:
        raise unsupported_salt(*broken)


def confirm(assumption: str, holds: object) -> None:
    if not holds:
        raise unsupported_salt(f"it assumes that {assumption}")


def unsupported_salt(*causes: str) -> Failure:
    cause = "; ".join(dict.fromkeys(causes))
    text = f"saltutil-wait does not support this Salt: {cause}. Upgrade it, or pass wait=False"
    return Failure([Fault(text, "unsupported")])


def installed_hook() -> Any:
    """Return the hook in this process, of any release. A forked job has its daemon's."""
    return getattr(getattr(salt.minion.Minion, "handle_event", None), "saltutil_wait", None)


def has_master(opts: Opts) -> bool:
    return opts["file_client"] != "local" or bool(opts.get("use_master_when_local"))


def has_resources(opts: Opts, pillar: Mapping[str, object]) -> bool:
    """Tell whether resources are configured or synced, without asking Salt's code for them."""
    in_pillar = pillar.get(opts.get("resource_pillar_key") or "resources")
    synced = pathlib.Path(opts["extension_modules"], "resources").rglob("*.py")
    return bool(opts.get("resource_types") or isinstance(in_pillar, Mapping) or any(synced))


def _fault_of(target: str, names: str) -> str | None:
    module, _, name = target.partition(":")
    function = _function(module, name)
    if function is None:
        return f"this Salt has no {name} in {module}"
    parameters = (f"{each}=" for each in inspect.signature(function).parameters)
    missing = sorted(set(names.split()).difference(parameters, _names_in(function)))
    if missing:
        return f"this Salt's {name} in {module} does not use {', '.join(missing)}"
    return None


def _function(module: str, name: str) -> types.FunctionType | None:
    """Find Salt's own function, below any decorators and below the hook."""
    owner, _, short = name.rpartition(".")
    hook = installed_hook()
    try:
        function = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None
    if hook and owner == "Minion":
        function = hook._stock.get(short, function)
    pending: list[Any] = [function]
    for each in pending:
        each = inspect.unwrap(getattr(each, "__func__", each))
        if inspect.isfunction(each):
            if each.__code__.co_name == short and each.__globals__["__name__"] == module:
                return each
            inner = inspect.getclosurevars(each).nonlocals.values()
            pending += [value for value in inner if callable(value) and value not in pending]
    return None


def _names_in(function: types.FunctionType) -> Iterator[object]:
    """Yield the names and constants in a function's code, and the texts of its globals."""
    pending = [function.__code__]
    for code in pending:
        yield from (*code.co_names, *code.co_varnames, *code.co_cellvars)
        values = map(function.__globals__.get, code.co_names)
        yield from (value for value in values if type(value) is str)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                pending.append(constant)
            elif isinstance(constant, tuple):
                yield from constant
            else:
                yield constant


class Frames:
    """Cut a byte stream into events. Some releases put a length before each msgpack frame."""

    def __init__(self) -> None:
        self._prefixed: bool | None = None
        self._buffer = bytearray()
        self._unpacker = salt.utils.msgpack.Unpacker(raw=True)

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._prefixed is None:
            self._prefixed = chunk[0] < 0x80  # A frame is a map, and those start at 0x80.
        if self._prefixed:
            self._buffer += chunk
            while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:4], "big")):
                self._unpacker.feed(self._buffer[4:end])
                del self._buffer[:end]
        else:
            self._unpacker.feed(chunk)
        return [frame[b"body"] for frame in self._unpacker]


def _reads_frames() -> bool:
    """Tell whether our reader of the bus gets back an event that Salt has framed."""
    for name in ("frame_msg", "frame_msg_ipc"):
        try:
            if Frames().feed(getattr(salt.transport.frame, name)(b"event")) != [b"event"]:
                return False
        except (AttributeError, LookupError, TypeError, ValueError):
            return False
    return True
