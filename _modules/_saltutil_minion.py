"""The daemon's private parts: its methods, its event publisher, and its pillar refresh."""

from __future__ import annotations

import datetime
import functools
import inspect
import logging
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypedDict

import salt.payload
import salt.pillar
import salt.utils
import salt.utils.event
from salt.exceptions import SaltClientError
from salt.loader.lazy import LazyLoader
from salt.minion import Minion, MinionManager

from . import _saltutil_compat as compat
from ._saltutil_compat import gen
from ._saltutil_data import EventData, Grains, Pillar, as_written
from ._saltutil_overlay import Overlay, copy_opts, linked_loaders, rebind, shrink_opts

log = logging.getLogger(__name__)

_SCHEDULE_SETTINGS = {
    "enabled": True,
    "skip_during_range": None,
    "skip_function": None,
    "splay": None,
}

Methods = dict[str, Callable[..., Any]]


class ConnectionState(TypedDict, total=False):
    """What is known of a master connection. It is plain data, because it outlives upgrades."""

    stored: bool  # The hook has let a pillar in, so an older refresh must not store its own.
    suspect: bool
    last_refresh: dict[str, str | None]
    kept: dict[str, dict[str, str]]


def state_of(minion: Minion) -> ConnectionState:
    """Return the hook's state for one connection. It stays when the hook is upgraded."""
    known: ConnectionState = vars(minion).setdefault("_saltutil_wait", {})
    return known


def patch(hook: object, wrappers: Methods) -> Methods:
    """Put *wrappers* in place of the methods of ``Minion``, and return those."""
    stock = {name: getattr(Minion, name) for name in wrappers}
    vars(wrappers["handle_event"])["saltutil_wait"] = hook
    for name, wrapper in wrappers.items():
        vars(wrapper)["__wrapped__"] = stock[name]
        setattr(Minion, name, wrapper)
    return stock


def unpatch(wrappers: Methods, stock: Methods) -> None:
    """Restore Salt's methods. A wrapper that others have wrapped in turn has to stay."""
    for name, wrapper in wrappers.items():
        if getattr(Minion, name) is wrapper:
            setattr(Minion, name, stock[name])


def proxy_of(minion: Minion) -> LazyLoader | None:
    proxy = getattr(minion, "proxy", None)
    return proxy if isinstance(proxy, LazyLoader) else None


def reload_with(
    minion: Minion, module_refresh: Callable[..., object], grains: Grains, **arguments: object
) -> None:
    """Run Salt's module refresh with *grains*, where it would read them itself."""
    minion.opts["grains"] = grains
    load = functools.partial(minion._load_modules, grains=grains)
    module_refresh(Overlay(minion, _load_modules=load), **arguments)


async def run_pillar_refresh(
    minion: Minion,
    stock: Methods,
    arguments: Mapping[str, object],
    before_storing: Callable[[Pillar], None],
    staged_grains: Grains | None,
    replaced: Methods,
) -> None:
    """Run Salt's pillar refresh, with some of the minion's methods *replaced*.

    *before_storing* sees the new pillar, and may raise to keep it out. The pillar is compiled
    from *staged_grains* if there are any, while the minion still has its own.
    """

    # Salt calls this method only after a good fetch, and stores the pillar right after it. So this
    # is the one place to step in, and the new pillar is still only a local variable of its caller.
    def pillar_schedule_refresh(current: object, new: object) -> object:
        before_storing(sys._getframe(1).f_locals["new_pillar"])
        vars(overlay).pop("opts", None)  # From here on, Salt must store into the real options.
        return stock["pillar_schedule_refresh"](minion, _jobs_to_carry_on(minion, new), new)

    overlay = Overlay(minion, **replaced, pillar_schedule_refresh=pillar_schedule_refresh)
    if not hasattr(minion, "tok"):
        # A sub-proxy has no token. Up to 3008.6, registering would abort its refresh halfway.
        vars(overlay)["_register_resources_with_master"] = lambda: gen.sleep(0)
    staged = None
    if staged_grains is not None:
        staged = copy_opts(minion.opts, grains=staged_grains)
        vars(overlay)["opts"] = staged
    merges = minion.opts.get("ssh_merge_pillar")
    if minion.opts["file_client"] == "local":
        # A local compile would merge the old pillar in, with its removed keys and its errors.
        overlay.opts["ssh_merge_pillar"] = False
    try:
        await stock["pillar_refresh"](overlay, **arguments)
    finally:
        if staged is not None:  # The request's timer holds on to it for a minute.
            staged["grains"] = {}
            shrink_opts(staged)
        if merges:
            minion.opts["ssh_merge_pillar"] = merges


def _jobs_to_carry_on(minion: Minion, new: Any) -> dict[str, object]:
    """Choose, among the pillar's scheduled jobs, those that may keep their timers.

    Salt replaces a job that has a new or a changed field, but not one that has only lost a field.
    """
    current = minion.opts["pillar"].get("schedule", {})
    settings = {**new, **minion.opts.get("schedule", {})}
    # The scheduler also remembers a setting for the whole schedule after that is gone.
    for name, default in _SCHEDULE_SETTINGS.items():
        if name in current and name not in settings:
            setattr(minion.schedule, name, default)
    return {
        name: job
        for name, job in current.items()
        if isinstance(job, Mapping)
        and not _has_lost_a_field(as_written(name, job, settings), new.get(name))
    }


def _has_lost_a_field(old: object, new: object) -> bool:
    if not isinstance(old, Mapping):
        return False
    if not isinstance(new, Mapping):
        return True
    fields = [field for field in old if not str(field).startswith("_")]
    return any(field not in new or _has_lost_a_field(old[field], new[field]) for field in fields)


async def compile_only(minion: Minion, retargets: bool) -> bool:
    """Have the master compile a pillar from the live grains, drop that, and tell if it came."""
    opts = minion.opts
    arguments = {"pillarenv": opts.get("pillarenv"), "clean_cache": True}
    if "snapshot" in inspect.signature(salt.pillar.get_async_pillar).parameters:
        arguments["snapshot"] = retargets
    compiler = salt.pillar.get_async_pillar(
        opts, opts["grains"], opts["id"], opts["saltenv"], **arguments
    )
    try:
        await compiler.compile_pillar()
    except SaltClientError as exc:
        log.error("Could not send the master the minion's grains: %s", exc)
        return False
    finally:
        if hasattr(compiler, "aclose"):  # On a running loop, 3008.7 can close it only this way.
            await compiler.aclose()
        else:
            compiler.destroy()
    return True


def share_pillar(minion: Minion, pillar: Pillar) -> None:
    """Give the new pillar to the loaders that Salt built before it stored that pillar."""
    compat.confirm(compat.PILLAR_IS_STORED, minion.opts["pillar"] is pillar)
    for loader in (*linked_loaders([minion.functions, minion.returners]), proxy_of(minion)):
        if loader is not None:
            rebind(loader, {"pillar": pillar})


def named_arguments(
    method: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Name all the arguments of a call to one of Salt's methods, known to us or not."""
    names = list(inspect.signature(method).parameters)[1:]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def has_token(minion: Minion, data: EventData) -> bool:
    """With ``ipc_mode: tcp`` any local user can fire events, so 3008 asks for a token."""
    token = minion.opts.get("ipc_write_token")
    return not token or data.get("_ipc_token") == token


def send_to_master(minion: Minion, stock: Methods, event: EventData) -> Awaitable[object]:
    """Have this one connection forward an event. One that is fired would go to every master."""
    data = {**event, "_ipc_token": minion.opts.get("ipc_write_token")}
    sending: Awaitable[object] = stock["handle_event"](minion, _packed("fire_master", data))
    return sending


def publish_directly(manager: MinionManager, tag: str, data: EventData) -> bool:
    """Hand an event to the daemon's own publisher. False where Salt keeps that out of reach.

    Firing it would block the daemon's loop while it connects to itself.
    """
    stamp = datetime.datetime.now(datetime.timezone.utc).replace(tzinfo=None).isoformat()
    package = _packed(tag, {**data, "_stamp": stamp})
    publisher = getattr(manager, "event_publisher", None)
    publish = getattr(publisher, "publish_payload", None)
    if publish is not None:
        gen.convert_yielded(publish(package))
        return True
    publish = getattr(publisher, "handle_publish", None)
    return publish is not None and bool(publish(package, None))


def _packed(tag: str, data: EventData) -> bytes:
    """Serialise an event the way that ``Minion.handle_event`` receives it."""
    body: bytes = salt.payload.dumps(data, use_bin_type=True)
    return f"{tag}{salt.utils.event.TAGEND}".encode() + body
