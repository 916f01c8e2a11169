"""The hook inside the minion daemon: the other half of the story in ``_saltutil_wait.py``.

Salt's own completion event is of no use to a waiting job. It does not say which request it answers,
and it reports success even if the pillar never arrived. So the hook wraps four methods of
``Minion``: ``handle_event``, ``module_refresh``, ``pillar_refresh`` and
``pillar_schedule_refresh``. It answers each request itself::

    job                     hook                                 Salt's own methods
     |-- PROBE ----------->  _act
     |<-- HELLO -----------   |
     |-- REQUEST --------->  _serve, for each master
     |                        | wait for a turn, in _saltutil_queue.py
     |                        |----------------------------------> pillar_refresh
     |                        | judge it, in _saltutil_refresh.py   ... and store it
     |<-- DONE ------------  with the request's id and the outcome

Refreshes that Salt starts go through the same queue. Otherwise a slow one that began earlier could
end later, and put its old pillar back after the job has reported success.

Everything here runs on the daemon's event loop. So nothing may block but what blocks in stock Salt
too: reading the grains, and loading modules. Releases hand over to each other through
``Minion.handle_event.saltutil_wait``. Therefore ``Hook.build``, ``Hook.busy`` and ``Hook.remove``
must keep their meaning in every release.
"""

from __future__ import annotations

import collections
import datetime
import logging
import math
import os
import re
import weakref
from collections.abc import Awaitable, Callable
from typing import cast

import salt.defaults.events
import salt.payload
import salt.utils
import salt.utils.event
from salt.minion import Minion, MinionManager

from . import _saltutil_compat as compat
from . import _saltutil_expect as expect
from . import _saltutil_protocol as protocol
from ._saltutil_compat import gen
from ._saltutil_data import EventData, Opts, changed_keys, dropped_keys, fingerprint, snapshot
from ._saltutil_grains import SOURCES
from ._saltutil_imports import renew_imports, restart_needed
from ._saltutil_overlay import Methods
from ._saltutil_protocol import Done, Hello, MasterStatus, Outcome, Request
from ._saltutil_queue import Mode, Policy
from ._saltutil_refresh import Connection, Superseded, named_arguments, reload_with, state_of

log = logging.getLogger(__name__)

_OUR_TAGS = tuple(f"{tag}{salt.utils.event.TAGEND}".encode() for tag in protocol.TO_HOOK)

# Gives the saltutil.keep_last_good option of a connection, or None where it is not set.
KeepOption = Callable[[Opts], bool | None]


def install(release: str, path: str, manager: MinionManager, keep_option: KeepOption) -> None:
    """Hook the daemon, taking over from any other build unless that one has work in hand."""
    installed = compat.installed_hook()
    if installed is not None:
        # Its queue would go with it, and its callers would never get an answer.
        if installed.build == __package__ or installed.busy():
            return
        installed.remove()
    Hook(release, path, manager, keep_option)
    log.info("Installed the saltutil-wait %s hook", release)
    # Not at once: with several masters, the other Minion objects still need the entry.
    manager.io_loop.call_later(0, _remove_install_entries, manager)


def _remove_install_entries(manager: MinionManager) -> None:
    # By hand, because Salt's own delete publishes the whole schedule, pillar's included.
    for minion in manager.minions:
        for each in (minion, *getattr(minion, "deltaproxy_objs", {}).values()):
            entries = each.schedule.opts.get("schedule", {})
            for name in [name for name in entries if str(name).startswith(protocol.ENTRY_PREFIX)]:
                del entries[name]


class _Call:
    """A job's request, for as long as some connection works on it."""

    def __init__(self, data: EventData, minions: list[Minion]) -> None:
        self.data = data
        self.has_left = False
        self.stale = list(minions)  # The connections that do not have its code and grains yet.


class Hook:
    """Is in force from its creation until ``remove``. After that, its wrappers only pass on."""

    build: str | None = __package__

    def __init__(
        self, release: str, path: str, manager: MinionManager, keep_option: KeepOption
    ) -> None:
        self._release = release
        self._path = path
        self._manager = manager
        self._keep_option = keep_option
        self._connections: dict[Minion, Connection] = {}
        # Weak, so that a request is forgotten as soon as the last connection has answered it.
        self._calls: weakref.WeakValueDictionary[str, _Call] = weakref.WeakValueDictionary()
        self._is_current = True
        self._outbox: collections.deque[tuple[str, EventData]] = collections.deque()
        ours: Methods = {
            "handle_event": self._handle_event,
            "module_refresh": self._module_refresh,
            "pillar_refresh": self._pillar_refresh,
            "pillar_schedule_refresh": self._pillar_schedule_refresh,
        }
        self._wrappers = {name: self._wrapper(name, method) for name, method in ours.items()}
        self._stock = _patch(self, self._wrappers)

    def busy(self) -> bool:
        return any(connection.queue.waiting for connection in self._connections.values())

    def remove(self) -> None:
        _unpatch(self._wrappers, self._stock)
        self._wrappers = {}

    def _wrapper(self, name: str, ours: Callable[..., object]) -> Callable[..., object]:
        def wrapper(minion: Minion, *args: object, **kwargs: object) -> object:
            # Other code may have wrapped this in turn, and then remove could not take it off.
            if not self._wrappers:
                return self._stock[name](minion, *args, **kwargs)
            return ours(minion, *args, **kwargs)

        return wrapper

    def _handle_event(self, minion: Minion, package: object, *args: object, **kw: object) -> object:
        if isinstance(package, bytes):
            if package.startswith(_OUR_TAGS):
                # It is started here, because some point releases of Salt never await the result.
                return gen.convert_yielded(self._handle(minion, package))
            if package.startswith(protocol.MODULES.encode()):
                self._leave_if_uninstalled()
        return self._stock["handle_event"](minion, package, *args, **kw)

    def _module_refresh(self, minion: Minion, *args: object, **kwargs: object) -> None:
        arguments = named_arguments(self._stock["module_refresh"], args, kwargs)
        self._connection(minion).live.reload_modules(
            self._plain_policy(minion, arguments), **arguments
        )

    def _pillar_refresh(self, minion: Minion, *args: object, **kwargs: object) -> object:
        arguments = named_arguments(self._stock["pillar_refresh"], args, kwargs)
        known = ("force_refresh", "clean_cache")
        unknown = {name: value for name, value in arguments.items() if name not in known}
        policy = self._plain_policy(minion, arguments)
        return self._connection(minion).refresh_pillar(policy, unknown)

    def _pillar_schedule_refresh(self, minion: Minion, *args: object, **kwargs: object) -> object:
        # Refreshes from the queue bypass this wrapper. So this one began before the hook came, and
        # must not replace a newer pillar.
        if state_of(minion).get("stored"):
            minion.io_loop.call_later(0, self._connection(minion).repair_master)
            raise Superseded
        return self._stock["pillar_schedule_refresh"](minion, *args, **kwargs)

    def _plain_policy(self, minion: Minion, arguments: EventData) -> Policy:
        """Choose the policy of a refresh that came as one of Salt's own events."""
        keep = bool(self._keep_option(minion.opts))
        return Policy(
            Mode.KEEPING if keep else Mode.PLAIN,
            force_refresh=bool(arguments.get("force_refresh")),
            clean_cache=bool(arguments.get("clean_cache")),
            strict=keep,
        )

    def _request_policy(self, minion: Minion, request: Request) -> Policy:
        # A waiting job says what it wants. For any other, the daemon's own option decides.
        if not request.get("keep", self._keep_option(minion.opts)):
            mode = Mode.CHECKED
        elif protocol.is_awaited(request) and not request.get("at_once"):
            mode = Mode.STAGED
        else:
            mode = Mode.KEEPING
        return Policy(
            mode,
            force_refresh=bool(request.get("force_refresh")),
            clean_cache=bool(request.get("clean_cache")),
            strict=not request.get("lenient"),
            conditions=frozenset(request.get("guards", ())),
        )

    def _leave_if_uninstalled(self) -> None:
        """Nothing tells the hook of an uninstall, so it looks for its own file at each refresh."""
        if self._wrappers and not self.busy() and not os.path.exists(self._path):
            self.remove()
            for minion in self._connections:
                cast(dict[str, object], state_of(minion)).clear()
            log.info("Removed the saltutil-wait hook: %s is gone", self._path)

    def _connection(self, minion: Minion) -> Connection:
        def ended(aborted: bool) -> None:
            if aborted:  # Other programs wait for this event of Salt's.
                tag = salt.defaults.events.MINION_PILLAR_REFRESH_COMPLETE
                self._publish(tag, {"complete": False})
            self._leave_if_uninstalled()

        if minion not in self._connections:
            self._connections[minion] = Connection(minion, self._stock, ended)
        return self._connections[minion]

    async def _handle(self, minion: Minion, package: bytes) -> None:
        try:
            # Every connection sees every event. The first one acts for all.
            if minion is self._manager.minions[0]:
                self._act(*salt.utils.event.SaltEvent.unpack(package))
        except Exception:
            log.exception("The saltutil-wait hook could not handle an event")

    def _act(self, tag: str, data: object) -> None:
        minions = list(self._manager.minions)
        if not isinstance(data, dict) or not isinstance(data.get("id"), str):
            log.warning("Ignoring a malformed %s event", tag)
            return
        if not _has_token(minions[0], data):
            log.warning("Ignoring a %s event that lacks the minion's IPC token", tag)
            return
        if "proxy_target" in data:  # Deltaproxy has one Minion object for each sub-proxy.
            minions = [minions[0].deltaproxy_objs[data["proxy_target"]]]
        if tag == protocol.INSTALL_LOAD and data.get("build") != self.build:
            self._make_way(minions[0])
        elif tag == protocol.PROBE:
            self._publish(protocol.HELLO, protocol.stamped(self._hello(minions, data), data["id"]))
        elif tag == protocol.SUSPECT and data.get("protocol") == protocol.VERSION:
            state_of(minions[data["slot"]])["suspect"] = True
        elif tag == protocol.WITHDRAW and (call := self._calls.get(data["id"])):
            call.has_left = True
        elif tag == protocol.REQUEST:
            call = _Call(data, minions)
            self._calls[data["id"]] = call
            for connection_index, minion in enumerate(minions):
                gen.convert_yielded(self._serve(call, connection_index, minion))

    def _make_way(self, minion: Minion) -> None:
        """Let the build that is on disk take over, unless callers still wait for this one."""
        self._is_current = not self.busy()
        if not self._is_current:
            return
        reload_with(minion, self._stock["module_refresh"], minion.opts["grains"])
        # Looking the function up loads the files now on disk, and they take over.
        if "saltutil.refresh_pillar" not in minion.functions:
            log.warning("The minion cannot load saltutil; the old hook stays")

    def _hello(self, minions: list[Minion], probe: EventData) -> Hello:
        masters: list[MasterStatus] = []
        for minion in minions:
            master = MasterStatus(
                name=str(minion.opts["master"]),
                uri=minion.opts.get("master_uri"),
                suspect=state_of(minion).get("suspect", False),
                last_refresh=state_of(minion).get("last_refresh"),
                waiting=self._connection(minion).queue.waiting,
                kept=state_of(minion).get("kept", {}),
            )
            if probe.get("snapshot"):
                key = protocol.digest_key(minion.opts, probe["id"])
                master["snapshot"] = snapshot(minion.opts, key)
            masters.append(master)
        return Hello(
            protocol=protocol.VERSION,
            release=self._release,
            pid=os.getpid(),
            masters=masters,
            absent=self._absent([master["name"] for master in masters]),
            build=self.build,
            is_current=self._is_current,
        )

    def _absent(self, connected: list[str]) -> list[str]:
        """Name the masters that are all to be active, but have never answered."""
        configured = self._manager.opts["master"]
        if not isinstance(configured, list) or self._manager.opts["master_type"] != "str":
            return []
        # Connecting drops the port, and any brackets, from a master's name.
        spellings = tuple(f"{name}:" for name in connected)
        bare = {name: re.sub(r"[][]", "", f"{name}:") for name in configured}
        return [name for name in configured if not bare[name].startswith(spellings)]

    async def _serve(self, call: _Call, connection_index: int, minion: Minion) -> None:
        data = call.data
        request = cast(Request, data)
        master = str(minion.opts["master"])
        done = Done(slot=connection_index, name=master, outcome="", cause=None, changed={})
        try:
            outcome = _if_not_understood(data) or await self._refresh(minion, call, done)
        except Exception as exc:
            log.exception("The saltutil-wait hook could not serve a request")
            outcome = Outcome(protocol.FAILED, f"the hook raised {type(exc).__name__}")
        done["outcome"] = outcome.outcome
        done["cause"] = outcome.cause
        if outcome.outcome != protocol.FRESH:
            done["unchanged"] = outcome.unchanged
            done["unmet"] = list(outcome.unmet)
            done["kind"] = outcome.kind
        if protocol.is_awaited(request):  # Only a waiting caller may see the master's own text.
            done["detail"] = outcome.detail
        # On every exit, even after a crash: otherwise the job would sit out its whole timeout.
        self._publish(protocol.DONE, protocol.stamped(done, data["id"]))
        self._leave_if_uninstalled()
        if isinstance(function := request.get("notify"), str):
            await self._notify(minion, function, outcome)

    async def _refresh(self, minion: Minion, call: _Call, done: Done) -> Outcome:
        """Carry out a request, and put what it asks to be told into *done*."""
        request = cast(Request, call.data)
        connection = self._connection(minion)
        if request.get("resend_grains"):
            return await connection.refresh_pillar(Policy(Mode.RESEND, clean_cache=True))
        policy = self._request_policy(minion, request)
        if not minion.opts.get(SOURCES):
            minion.opts[SOURCES] = request.get("grain_sources")
        # Before the grains are read, because a custom grain may import a changed _utils module.
        old_code = renew_imports(minion.opts)
        if request.get("same_grains"):  # The job has undone its install.
            connection.follow_undo(request.get("installed_at", math.inf))
            return Outcome(protocol.FRESH)
        is_about_code = request.get("new_code") or policy.force_refresh
        wants_code = is_about_code and protocol.is_awaited(request)
        if wants_code and (cause := old_code or restart_needed(minion.opts)):
            return Outcome(protocol.FAILED, cause)
        before = snapshot(minion.opts) if request.get("details") else None
        outcome = await connection.refresh(request["steps"], policy, lambda: call.has_left)
        if outcome.outcome == protocol.FRESH:
            if policy.is_staged and protocol.PILLAR in request["steps"]:
                self._reload_the_others(minion, call, policy)
            done["unmet"] = expect.unmet_matches(minion.opts, request.get("expect", []))
            if before is not None:
                after = snapshot(minion.opts)
                changed = changed_keys(before, after)
                done["changed"] = changed
                done["dropped"] = dropped_keys(changed, after)
            if request.get("fingerprint"):
                key = protocol.digest_key(minion.opts, call.data["id"])
                done["fingerprint"] = fingerprint(minion.opts.get("pillar"), key)
        return outcome

    def _reload_the_others(self, fresh: Minion, call: _Call, policy: Policy) -> None:
        """Give the other connections the code and the grains that one of them has found good.

        The call can succeed although their masters are down, and then no pillar ever comes.
        """
        others = [minion for minion in call.stale if minion is not fresh]
        call.stale = []
        for minion in others:
            self._connection(minion).live.reload_modules(policy)
            minion.matchers_refresh()

    async def _notify(self, minion: Minion, function: str, outcome: Outcome) -> None:
        event = protocol.master_event(minion.opts["id"], function, outcome.cause)
        # A sub-proxy's events travel on the control proxy's connection.
        sender = self._manager.minions[0] if minion.opts.get("subproxy") else minion
        try:
            await _send_to_master(sender, self._stock, event)
        except Exception:
            log.exception("Could not send %s to the master", event["tag"])

    def _publish(self, tag: str, data: EventData) -> None:
        if not _publish_directly(self._manager, tag, data):
            self._outbox.append((tag, data))
            if len(self._outbox) == 1:
                self._manager.io_loop.call_later(0, self._fire_one)

    def _fire_one(self) -> None:
        # One per turn of the loop: the daemon is the listener too, and has to accept each.
        tag, data = self._outbox.popleft()
        if self._outbox:
            self._manager.io_loop.call_later(0, self._fire_one)
        try:
            with salt.utils.event.get_event("minion", opts=self._manager.opts, listen=False) as bus:
                if not bus.fire_event(dict(data), tag):
                    log.error("Could not send %s: the minion's event bus is closed", tag)
        except Exception:
            log.exception("Could not send %s", tag)


def _if_not_understood(request: EventData) -> Outcome | None:
    steps = request.get("steps")
    if request.get("protocol") != protocol.VERSION:
        return Outcome(protocol.FAILED, f"the hook speaks only protocol {protocol.VERSION}")
    if not (isinstance(steps, list) and steps and all(step in protocol.STEPS for step in steps)):
        return Outcome(protocol.FAILED, "the hook does not know this kind of refresh")
    return None


# The daemon's private parts.


def _patch(hook: object, wrappers: Methods) -> Methods:
    """Put *wrappers* in place of the methods of ``Minion``, and return those."""
    stock = {name: getattr(Minion, name) for name in wrappers}
    vars(wrappers["handle_event"])["saltutil_wait"] = hook
    for name, wrapper in wrappers.items():
        vars(wrapper)["__wrapped__"] = stock[name]
        setattr(Minion, name, wrapper)
    return stock


def _unpatch(wrappers: Methods, stock: Methods) -> None:
    """Restore Salt's methods. A wrapper that others have wrapped in turn has to stay."""
    for name, wrapper in wrappers.items():
        if getattr(Minion, name) is wrapper:
            setattr(Minion, name, stock[name])


def _has_token(minion: Minion, data: EventData) -> bool:
    """With ``ipc_mode: tcp`` any local user can fire events, so 3008 asks for a token."""
    token = minion.opts.get("ipc_write_token")
    return not token or data.get("_ipc_token") == token


def _send_to_master(minion: Minion, stock: Methods, event: EventData) -> Awaitable[object]:
    """Have this one connection forward an event. One that is fired would go to every master."""
    data = {**event, "_ipc_token": minion.opts.get("ipc_write_token")}
    sending: Awaitable[object] = stock["handle_event"](minion, _packed("fire_master", data))
    return sending


def _publish_directly(manager: MinionManager, tag: str, data: EventData) -> bool:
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
