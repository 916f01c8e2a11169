"""What saltutil-wait assumes about Salt's private parts, and the check of it.

While an assumption does not hold, waiting calls fail and name it, other calls are stock's, and
the hook stays out of the daemon. What can be seen in Salt's code is in the tables below. The rest
is confirmed by each call as it runs, through ``confirm``.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import salt.minion
from salt.exceptions import CommandExecutionError

# Each function that we wrap, call or read off the stack, with the names that its code must use.
_USES = {
    # The hook finds the daemon, takes its events, and steps in before a pillar is stored.
    "salt.minion:MinionManager.__init__": "minions io_loop",
    "salt.minion:MinionManager.tune_in": "self",
    "salt.minion:Minion.handle_event": "pillar_refresh module_refresh manage_schedule fire_master",
    "salt.minion:Minion.manage_schedule": "reload run_job job_status",
    "salt.minion:Minion.pillar_refresh": "force_refresh clean_cache module_refresh opts "
    "new_pillar pillar_schedule_refresh",
    "salt.minion:Minion.pillar_schedule_refresh": "current new",
    "salt.minion:Minion.module_refresh": "force_refresh _load_modules functions returners",
    "salt.minion:Minion._load_modules": "grains",
    "salt.minion:Minion.matchers_refresh": "matchers",
    "salt.minion:Minion.beacons_refresh": "beacons",
    # A call finds the job that it is part of on the stack.
    "salt.minion:Minion._thread_return": "opts",
    "salt.minion:Minion._thread_multi_return": "opts",
    "salt.utils.schedule:Schedule.handle_func": "",
    "salt.loader.lazy:LazyLoader._run_as": "self _func_or_method kwargs",
    "salt.state:State.call": "self low inject_globals",
    "salt.state:State.module_refresh": "saltutil.refresh_modules",
    "salt.state:BaseHighState.load_dynamic": "self matches saltutil.sync_all",
    "salt.state:BaseHighState.call_highstate": "whitelist load_dynamic",
    "salt.utils.templates:render_jinja_tmpl": "decoded_context",
    # It gives that job new data and code.
    "salt.state:State.__init__": "opts _pillar_override",
    "salt.state:State.load_modules": "data functions states",
    "salt.loader.lazy:LazyLoader.__init__": "opts pack tag _lock loaded_files loaded_modules "
    "missing_modules",
    "salt.loader.lazy:LazyLoader._load": "_dict",
    "salt.loader.lazy:LazyLoader._refresh_file_mapping": "file_mapping",
    # A run inside another shares its pauses.
    "salt.state:State.call_high": "call_listen jid state_pause",
    "salt.state:State.call_chunks": "check_pause kill",
    # It watches modules load, and grains being read.
    "salt.loader.lazy:LazyLoader._load_module": "missing_modules __salt_loader__",
    "salt.loader.lazy:LazyLoader._process_virtual": "run",
    "salt.loader.lazy:LoadedFunc.__call__": "loader run",
    "salt.loader:grains": "force_refresh proxy grain_funcs grains.cache.p",
    "salt.config:include_config": "_read_conf_file include_config",
    # It holds back the events of the stock functions, and syncs in their place.
    "salt.modules.saltutil:refresh_pillar": "__salt__ event.fire pillar_refresh",
    "salt.modules.saltutil:refresh_modules": "__salt__ event.fire module_refresh",
    "salt.modules.saltutil:refresh_beacons": "__salt__ event.fire beacons_refresh",
    "salt.modules.saltutil:refresh_matchers": "__salt__ event.fire matchers_refresh",
    "salt.modules.saltutil:_sync": "salt utils extmods sync _get_top_file_envs module_refresh",
    "salt.state:BaseHighState.get_top": "get_tops",
    "salt.utils.extmods:sync": "form saltenv extmod_whitelist extmod_blacklist os remove",
    "salt.utils.asynchronous:SyncWrapper.__init__": "obj io_loop",
    "salt.utils.asynchronous:SyncWrapper._wrap": "",
}
# The same for resources, where the installed Salt has them.
_RESOURCES_USE = {
    "salt.modules.saltutil:refresh_resources": "__salt__ event.fire resource_refresh",
    "salt.minion:Minion.pillar_refresh": "_register_resources_with_master",
    "salt.minion:Minion.gen_modules": "salt loader resource resource_funcs resource_loaders",
    "salt.minion:Minion._collect_resource_grains": "resource_funcs",
    "salt.minion:Minion._register_resources_with_master": "tok _resource_grains_cache",
    "salt.minion:Minion._send_req_async_main": "load timeout",
    "salt.minion:Minion._return_retry_timer": "",
}
# Up to 3008.6 they are discovered first, and then registered in one request.
_RESOURCES_AT_ONCE_USE = {
    "salt.minion:Minion.pillar_refresh": "_discover_resources",
    "salt.minion:Minion._discover_resources": "salt loader resource",
    "salt.minion:Minion._register_resources_with_master": "_collect_resource_grains "
    "_send_req_async_main",
}
# Later they are discovered while they are registered, in chunks.
_RESOURCES_IN_CHUNKS_USE = {
    "salt.utils.resources:enabled_resource_types": "opts",
    "salt.minion:Minion._iter_resource_ids": "resource_funcs",
    "salt.minion:Minion._register_resources_with_master": "_iter_resource_ids _send_register_chunk",
    "salt.minion:Minion._send_register_chunk": "_collect_resource_grains _send_req_async_main "
    "final chunk_rtype chunk_final",
}
# The same for the runner, which checks these on the master before it does anything.
_RUNNER_USES = {
    # It finds its job's tag, user and events among the globals of Salt's saltutil runner.
    "salt.client.mixins:SyncClientMixin.low": "__tag__ __user__ __jid_event__ __globals__",
    "salt.utils.event:NamespacedEvent.fire_event": "event fire_event",
    # It reads jobs off the master's bus, and guesses whom a target matches.
    "salt.client:LocalClient.pub": "jid minions",
    "salt.minion:SyndicManager._forward_events": "pretag syndic",
    "salt.utils.minions:CkMinions.check_minions": "minions missing",
    "salt.utils.minions:CkMinions._pki_minions": "",
    "salt.utils.minions:nodegroup_comp": "first_call",
    # It fetches each git remote by itself, and waits for the locks of the file lists.
    "salt.utils.gitfs:GitProvider.fetch": "gen_lock update _fetch",
    "salt.utils.gitfs:GitProvider.gen_lock": "lock_type timeout poll_interval",
    "salt.utils.gitfs:GitProvider.get_salt_working_dir": "",
    "salt.utils.gitfs:GitFS.envs": "ignore_cache env_cache",
    "salt.fileserver:check_file_list_cache": "w_lock",
    "salt.fileserver:Fileserver.clear_file_list_cache": "fsbackend file_lists",
    # It reads the master's files without a second fetch, and loads its external pillars.
    "salt.fileserver:FSChan.__init__": "__fs_update",
    "salt.loader:pillars": ".ext_pillar",
    "salt.pillar:PillarCache.clear_pillar": "cache",
}

# What each call confirms as it runs.
CALLED_BY_A_LOADER = "a function is called through LazyLoader._run_as"
STATES_RUN_IN_A_STATE = "a state function is called by a method of salt.state.State"
EVENTS_ARE_HELD = "stock saltutil fires its refresh events through __salt__['event.fire']"
EVENTS_ARE_KNOWN = "the only argument in stock saltutil's refresh events is clean_cache"
SYNCS_ARE_OURS = "stock saltutil syncs through salt.utils.extmods.sync"
GRAINS_ARE_WATCHED = "salt.loader.grains calls its functions through the loader of grain_funcs"
PILLAR_IS_STORED = "Minion.pillar_refresh stores new_pillar in self.opts"


class BrokenAssumption(CommandExecutionError):  # type: ignore[misc]
    """The installed Salt is not as this file says."""


def confirm(assumption: str, holds: object) -> None:
    if not holds:
        raise BrokenAssumption(
            f"saltutil-wait does not fit this Salt: it assumes that {assumption}. Upgrade it, or "
            "pass wait=False"
        )


def discovers_resources_first() -> bool:
    return hasattr(salt.minion.Minion, "_discover_resources")


@functools.cache
def problems(on_master: bool = False) -> tuple[str, ...]:
    """Name each assumption in the tables that the installed Salt breaks."""
    has_resources = hasattr(importlib.import_module("salt.modules.saltutil"), "refresh_resources")
    found = []
    uses = list(_USES.items())
    if has_resources:
        uses += _RESOURCES_USE.items()
        if discovers_resources_first():
            uses += _RESOURCES_AT_ONCE_USE.items()
        else:
            uses += _RESOURCES_IN_CHUNKS_USE.items()
    if on_master:
        uses += _RUNNER_USES.items()
    for target, names in uses:
        module, _, name = target.partition(":")
        code = _code_of(module, name)
        if code is None:
            found.append(f"this Salt has no {name} in {module}")
        elif missing := sorted(set(names.split()).difference(_names_in(code))):
            found.append(f"this Salt's {name} in {module} does not use {', '.join(missing)}")
    return tuple(found)


def _code_of(module: str, name: str) -> types.CodeType | None:
    """Find Salt's own code for a function, below any decorators and below the hook."""
    owner, _, short = name.rpartition(".")
    hook = getattr(getattr(salt.minion.Minion, "handle_event", None), "saltutil_wait", None)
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
                return each.__code__
            inner = inspect.getclosurevars(each).nonlocals.values()
            pending += [value for value in inner if callable(value) and value not in pending]
    return None


def _names_in(code: types.CodeType) -> Iterator[object]:
    yield from (*code.co_names, *code.co_varnames, *code.co_cellvars)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, tuple):
            yield from constant
        else:
            yield constant
