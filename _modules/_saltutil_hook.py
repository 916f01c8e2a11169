"""Daemon side: wrap three ``Minion`` methods, and answer the jobs' messages.

Everything here runs on the daemon's event loop. Releases hand over to each other through
``Minion.handle_event.saltutil_wait``, so ``Hook.build``, ``Hook.busy`` and ``Hook.remove`` must
keep their meaning in every release.
"""

from __future__ import annotations

import collections
import logging
import os
import re
from collections.abc import Callable
from typing import Any

import salt.minion
import salt.utils.event

from . import _saltutil_protocol as protocol
from ._saltutil_connection import Connection, Outcome, Superseded, record
from ._saltutil_imports import forget_imports
from ._saltutil_protocol import Message
from ._saltutil_report import changed_keys, snapshot
from ._saltutil_salt import (
    HOOKED_METHODS,
    gen,
    installed_hook,
    pack_event,
    publish_directly,
)

log = logging.getLogger(__name__)

_OUR_TAGS = tuple(f"{tag}{salt.utils.event.TAGEND}".encode() for tag in protocol.TO_HOOK)


def install(release: str, path: str, find_manager: Callable[[], Any]) -> None:
    """Hook the daemon, taking over from any other build unless that one has work in hand."""
    installed = installed_hook()
    if installed is not None:
        if installed.build == __package__ or installed.busy():
            return
        installed.remove()
    Hook(release, path, find_manager).wrap()
    # Not at once: with several masters, the other Minion objects still need the knock's entry.
    manager = find_manager()
    manager.io_loop.call_later(0, _remove_knock_entries, manager)


def _remove_knock_entries(manager: Any) -> None:
    # By hand, because Salt's own delete publishes the whole schedule, pillar's included.
    for minion in manager.minions:
        for each in (minion, *getattr(minion, "deltaproxy_objs", {}).values()):
            entries = each.schedule.opts.get("schedule", {})
            for name in [name for name in entries if str(name).startswith(protocol.ENTRY_PREFIX)]:
                del entries[name]


class Hook:
    build = __package__

    def __init__(self, release: str, path: str, find_manager: Callable[[], Any]) -> None:
        self._release, self._path, self._find_manager = release, path, find_manager
        self._stock = {name: getattr(salt.minion.Minion, name) for name in HOOKED_METHODS}
        self._wrappers: dict[str, Any] = {}
        self._connections: dict[Any, Connection] = {}
        self._outbox: collections.deque[tuple[str, Message]] = collections.deque()

    def wrap(self) -> None:
        def handle_event(minion: Any, package: Any) -> Any:
            if isinstance(package, bytes) and self._wrappers:
                if package.startswith(_OUR_TAGS):
                    # Started here, because earlier point releases never await the result.
                    return gen.convert_yielded(self._handle(minion, package))
                if package.startswith(protocol.MODULES.encode()):
                    self._leave_if_uninstalled()
            return self._stock["handle_event"](minion, package)

        def pillar_refresh(
            minion: Any, force_refresh: bool = False, clean_cache: bool = False
        ) -> Any:
            if not self._wrappers:
                return self._stock["pillar_refresh"](minion, force_refresh, clean_cache)
            flags = _flags({"force_refresh": force_refresh, "clean_cache": clean_cache})
            return self._connection(minion).refresh_pillar(flags)

        def pillar_schedule_refresh(minion: Any, *args: Any) -> Any:
            # Only a refresh that began before the hook came gets here; the queue's go around.
            if self._wrappers and record(minion).get("stored"):
                minion.io_loop.call_later(0, self._connection(minion).repair_master)
                raise Superseded
            return self._stock["pillar_schedule_refresh"](minion, *args)

        vars(handle_event)["saltutil_wait"] = self
        for wrapper in (handle_event, pillar_refresh, pillar_schedule_refresh):
            self._wrappers[wrapper.__name__] = wrapper
            setattr(salt.minion.Minion, wrapper.__name__, wrapper)
        log.info("Installed the saltutil-wait %s hook", self._release)

    def busy(self) -> bool:
        return any(connection.queue.waiting for connection in self._connections.values())

    def remove(self) -> None:
        """Restore Salt's methods. A wrapper that others have wrapped in turn stays, inert."""
        wrappers, self._wrappers = self._wrappers, {}
        for name, wrapper in wrappers.items():
            if getattr(salt.minion.Minion, name) is wrapper:
                setattr(salt.minion.Minion, name, self._stock[name])

    def _leave_if_uninstalled(self) -> None:
        if self._wrappers and not self.busy() and not os.path.exists(self._path):
            self.remove()
            for minion in self._connections:
                record(minion).clear()
            log.info("Removed the saltutil-wait hook: %s is gone", self._path)

    def _connection(self, minion: Any) -> Connection:
        if minion not in self._connections:
            self._connections[minion] = Connection(minion, self._stock, self._leave_if_uninstalled)
        return self._connections[minion]

    async def _handle(self, minion: Any, package: bytes) -> None:
        try:
            manager = self._find_manager()
            # Every connection sees every event. The first one acts for all.
            if minion is manager.minions[0]:
                self._act(manager, *salt.utils.event.SaltEvent.unpack(package))
        except Exception:
            log.exception("The saltutil-wait hook could not handle an event")

    def _act(self, manager: Any, tag: str, data: Any) -> None:
        if not isinstance(data, dict) or not isinstance(data.get("id"), str):
            log.warning("Ignoring a malformed %s event", tag)
            return
        minions = list(manager.minions)
        if "proxy_target" in data:
            minions = [minions[0].deltaproxy_objs[data["proxy_target"]]]
        if tag == protocol.KNOCK_LOAD and data.get("build") != self.build and not self.busy():
            minions[0].module_refresh()
            # Looking the function up loads the files now on disk, and they take over.
            if "saltutil.refresh_pillar" not in minions[0].functions:
                log.warning("The minion cannot load saltutil; the old hook stays")
        elif tag == protocol.PROBE:
            self._say(protocol.HELLO, data, self._hello(manager, minions))
        elif tag == protocol.SUSPECT and data.get("protocol") == protocol.VERSION:
            record(minions[data["slot"]])["suspect"] = True
        elif tag == protocol.REQUEST:
            for slot, minion in enumerate(minions):
                gen.convert_yielded(self._serve(data, slot, minion))

    def _hello(self, manager: Any, minions: list[Any]) -> Message:
        masters = [
            {
                "name": str(minion.opts["master"]),
                "uri": minion.opts.get("master_uri"),
                "suspect": record(minion).get("suspect", False),
                "last_refresh": record(minion).get("last_refresh"),
                "waiting": self._connection(minion).queue.waiting,
            }
            for minion in minions
        ]
        configured = manager.opts["master"]
        all_active = isinstance(configured, list) and manager.opts["master_type"] == "str"
        # Connecting drops the port, and any brackets, from a master's name.
        spellings = tuple(f"{master['name']}:" for master in masters)
        return {
            "release": self._release,
            "pid": os.getpid(),
            "masters": masters,
            "absent": [
                name
                for name in (configured if all_active else ())
                if not re.sub(r"[][]", "", f"{name}:").startswith(spellings)
            ],
        }

    async def _serve(self, request: Message, slot: int, minion: Any) -> None:
        changed: dict[str, list[str]] = {}
        try:
            outcome = _refusal(request)
            if outcome is None:
                before = snapshot(minion.opts)
                if request.get("new_code"):
                    forget_imports(minion.opts)
                outcome = await self._connection(minion).refresh(request["steps"], _flags(request))
                if request.get("details"):
                    changed = changed_keys(before, snapshot(minion.opts))
        except Exception as exc:
            log.exception("The saltutil-wait hook could not serve a request")
            outcome = Outcome(protocol.FAILED, f"the hook raised {type(exc).__name__}")
        master = str(minion.opts["master"])
        answer = {"slot": slot, "name": master, "changed": changed, **outcome._asdict()}
        self._say(protocol.DONE, request, answer)
        self._leave_if_uninstalled()
        if isinstance(request.get("notify"), str):
            await self._notify(minion, request["notify"], outcome)

    async def _notify(self, minion: Any, function: str, outcome: Outcome) -> None:
        event = protocol.master_event(minion.opts["id"], function, outcome.cause)
        # A sub-proxy's events travel on the control proxy's connection.
        sender = self._find_manager().minions[0] if minion.opts.get("subproxy") else minion
        try:
            await self._stock["handle_event"](sender, pack_event("fire_master", event))
        except Exception:
            log.exception("Could not send %s to the master", event["tag"])

    def _say(self, tag: str, asked: Message, answer: Message) -> None:
        data = {**answer, "id": asked["id"], "protocol": protocol.VERSION}
        if not publish_directly(self._find_manager(), tag, data):
            self._outbox.append((tag, data))
            if len(self._outbox) == 1:
                self._send_one()

    def _send_one(self) -> None:
        # One per turn of the loop: the daemon is the listener too, and has to accept each.
        manager = self._find_manager()

        def send() -> None:
            tag, data = self._outbox.popleft()
            if self._outbox:
                self._send_one()
            try:
                with salt.utils.event.get_event("minion", opts=manager.opts, listen=False) as bus:
                    if not bus.fire_event(data, tag):
                        log.error("Could not send %s: the minion's event bus is closed", tag)
            except Exception:
                log.exception("Could not send %s", tag)

        manager.io_loop.call_later(0, send)


def _flags(data: Message) -> list[str]:
    return [flag for flag in ("force_refresh", "clean_cache") if data.get(flag)]


def _refusal(request: Message) -> Outcome | None:
    steps = request.get("steps")
    if request.get("protocol") != protocol.VERSION:
        return Outcome(protocol.FAILED, f"the hook speaks only protocol {protocol.VERSION}")
    if not (isinstance(steps, list) and steps and all(step in protocol.STEPS for step in steps)):
        return Outcome(protocol.FAILED, "the hook does not know this kind of refresh")
    return None
