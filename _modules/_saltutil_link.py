"""Job side of the protocol: reach the hook, ask it for a refresh, and judge the answers."""

from __future__ import annotations

import contextlib
import socket
import time
import urllib.parse
import uuid
from typing import Any

from salt.exceptions import CommandExecutionError

from . import _saltutil_protocol as protocol
from ._saltutil_bus import NoDaemon, Subscription, fire
from ._saltutil_deadline import TICK, Deadline
from ._saltutil_protocol import Message
from ._saltutil_salt import installed_hook

# The first knock installs the hook and the second finds it. The third allows for a race.
_KNOCKS = 3
_MAX_SILENCE = 4.0
_STATUS_TIMEOUT = 5


def status(opts: Any) -> dict[str, Any]:
    """Ask the daemon about its hook, without installing one."""
    try:
        link = Link(opts, Deadline(_STATUS_TIMEOUT))
    except NoDaemon:
        return {"daemon": "not running", "hook": None, "masters": {}}
    with contextlib.closing(link):
        try:
            hello = link.probe()
        except TimeoutError:
            return {"daemon": "not answering", "hook": None, "masters": {}}
    if hello is None:
        return {"daemon": "running", "hook": None, "masters": {}}
    masters = {name: {"last_refresh": None, "waiting": 0} for name in hello.get("absent", [])}
    for master in hello.get("masters", []):
        masters[master["name"]] = {key: master[key] for key in ("last_refresh", "waiting")}
    hook = {key: hello.get(key) for key in ("release", "protocol", "pid")}
    return {"daemon": "running", "hook": hook, "masters": masters}


class Link:
    """One call's conversation with the daemon. Raises ``NoDaemon`` if there is none."""

    def __init__(self, opts: Any, deadline: Deadline) -> None:
        self._opts, self._deadline = opts, deadline
        self._id = uuid.uuid4().hex
        self._entry = protocol.ENTRY_PREFIX + self._id
        self._hello: Message = {}
        self._bus = Subscription(opts)
        self.check = self._bus.check
        self.close = self._bus.close

    def probe(self) -> Message | None:
        """Return the hook's hello, or None from a daemon without the hook."""
        self._send(self._probe_event())
        return self._greeting(self._deadline.left, None)

    def knock(self) -> None:
        """Return once the hook has said hello, installing it if need be."""
        # If this job was forked from a daemon with this very hook, the probe alone will do.
        knock = None if getattr(installed_hook(), "build", None) == __package__ else 0
        silence = 1.0
        while self._deadline.left:
            knocking = [] if knock is None else self._knock_events(knock)
            self._send(*knocking, self._probe_event())
            try:
                hello = self._greeting(silence, knock)
            except TimeoutError:  # busy, or not ready yet and dropping events
                silence = min(silence * 2, _MAX_SILENCE)
                continue
            if hello is not None:
                self._accept(hello)
                return
            knock = 0 if knock is None else knock + 1
            if knock == _KNOCKS:
                raise self._unhookable()
        raise self._deadline.expired(
            "the minion daemon, which runs but does not answer: it is frozen, busy, or not yet "
            "connected to a master. The refresh may still land"
        )

    def master_address(self) -> Message:
        """Return the options that name one of the daemon's masters: a live one, if it can tell."""
        master = min(self._hello["masters"], key=lambda each: each["suspect"])
        return {"master": master["name"], "master_uri": master["uri"]}

    def request(self, request: Message) -> None:
        if not self._send((protocol.REQUEST, request)):
            self.check()
            raise CommandExecutionError("the minion daemon does not take events")

    def outcomes(self, origin: str | None) -> list[Message]:
        """Wait for the answer of every connection whose master lives; raise unless all is well.

        *origin* is the master that sent the job. Its connection must be fresh; without one, any
        connection will do. Other masters may be dead, but a live one must not be left stale.
        """
        masters = self._hello["masters"]
        slots = range(len(masters))
        needed = [slot for slot in slots if masters[slot]["name"] == origin] or slots
        answers: dict[int, Message] = {}
        alive: set[int] = set()
        while pending := [slot for slot in slots if slot not in answers]:
            answer = self._answer()
            if answer is not None:
                answers[answer["slot"]] = answer
                _raise_if_lost(answers, needed)
            elif any(answers.get(slot, {}).get("outcome") == protocol.FRESH for slot in needed):
                for slot in pending:
                    cause = self._written_off(slot, alive)
                    if cause:
                        answers[slot] = _unreachable(masters[slot]["name"], cause)
            late = [masters[slot]["name"] for slot in slots if slot not in answers]
            if answer is None and late and not self._deadline.left:
                raise self._deadline.expired(
                    f"the minion's refresh from master {', '.join(late)}, which is slow or down. "
                    "The refresh may still land"
                )
        absent = [_unreachable(name, "it has never answered") for name in self._hello["absent"]]
        return [*(answers[slot] for slot in slots), *absent]

    def _written_off(self, slot: int, alive: set[int]) -> str | None:
        """Return why a master that has not answered is not worth waiting for, if it is not."""
        master = self._hello["masters"][slot]
        try:
            if _greets(master["uri"], self._opts["transport"]):
                alive.add(slot)
        except OSError as exc:
            return f"it is down ({exc})"
        if slot in alive:
            return None
        if master["suspect"]:
            return "it has been silent since an earlier call"
        if self._deadline.left:
            return None
        self._send((protocol.SUSPECT, {"slot": slot}))
        return "it was silent until the timeout"

    def _answer(self) -> Message | None:
        until = time.monotonic() + self._deadline.tick
        while event := self._bus.read(until - time.monotonic()):
            tag, data = event
            if tag == protocol.DONE and data.get("id") == self._id:
                return data
        return None

    def _greeting(self, seconds: float, knock: int | None) -> Message | None:
        until = time.monotonic() + seconds
        while (left := min(until - time.monotonic(), self._deadline.tick)) > 0:
            tag, data = self._bus.read(left) or ("", {})
            if tag == protocol.HELLO and data.get("id") == self._id:
                return data
            # Salt echoes the entry that the probe names, which tells this answer from others'.
            echo = {} if knock is None else {"name": self._entry, "knock": knock}
            entry = data.get("data")
            if (
                tag == protocol.STOCK_ANSWER
                and isinstance(entry, dict)
                and {key: entry[key] for key in ("name", "knock") if key in entry} == echo
            ):
                return None
        raise TimeoutError

    def _accept(self, hello: Message) -> None:
        if hello.get("protocol") != protocol.VERSION:
            raise CommandExecutionError(
                f"the daemon's hook (release {hello.get('release')}) speaks protocol "
                f"{hello.get('protocol')} and this job speaks {protocol.VERSION}; run the call "
                "again, and restart the minion if that does not help"
            )
        self._hello = hello
        self._bus.watch(hello["pid"])

    def _unhookable(self) -> CommandExecutionError:
        # Salt's delete publishes the whole schedule. If pillar has one, the inert entry stays.
        if not (self._opts.get("pillar") or {}).get("schedule"):
            delete = {"func": "delete", "name": self._entry, "persist": False}
            self._send((protocol.KNOCK_ENTRY, delete))
        return CommandExecutionError(
            "the minion daemon does not load the saltutil-wait hook. Run "
            "'saltutil.sync_modules wait=False' on it, check that whitelist_modules allows "
            "saltutil, and see the minion log"
        )

    def _knock_events(self, knock: int) -> list[tuple[str, Message]]:
        # To check that the entry's function exists, the daemon loads saltutil.py; being a dry
        # run, the entry starts nothing. Unlike "add", "reload" does not publish the schedule.
        entry = {
            "name": self._entry,
            "knock": knock,
            "function": "saltutil.refresh_pillar",
            "enabled": False,
            "dry_run": True,
            "jid_include": False,
        }
        return [
            (protocol.KNOCK_RELOAD, {}),
            (protocol.KNOCK_ENTRY, {"func": "reload", "schedule": {self._entry: entry}}),
            (protocol.KNOCK_LOAD, {"func": "run_job", "name": self._entry, "build": __package__}),
        ]

    def _probe_event(self) -> tuple[str, Message]:
        return protocol.PROBE, {"func": "job_status", "name": self._entry, "fire_event": True}

    def _send(self, *events: tuple[str, Message]) -> bool:
        return fire(self._opts, [(tag, stamped(data, self._id)) for tag, data in events])


def stamped(data: Message, request_id: str = "") -> Message:
    return {**data, "id": request_id, "protocol": protocol.VERSION}


def _unreachable(name: str, cause: str) -> Message:
    return {"name": name, "outcome": protocol.UNREACHABLE, "cause": cause, "changed": {}}


def _raise_if_lost(answers: dict[int, Message], needed: list[int] | range) -> None:
    lost = [answer for answer in answers.values() if answer["outcome"] == protocol.FAILED]
    if all(answers.get(slot, {}).get("outcome") == protocol.UNREACHABLE for slot in needed):
        lost += [answers[slot] for slot in needed]
    if lost:
        raise CommandExecutionError(
            "; ".join(f"master {answer['name']}: {answer['cause']}" for answer in lost)
        )


def _greets(uri: str, transport: str) -> bool:
    """Tell whether a master shows life; raise OSError if it is certainly down.

    A ZeroMQ master greets a new connection even while all its workers are busy. Silence proves
    nothing: the host may be frozen or cut off, or its transport may not greet.
    """
    address = urllib.parse.urlsplit(uri)
    try:
        with socket.create_connection((address.hostname, address.port or 0), TICK / 2) as sock:
            return transport == "zeromq" and bool(sock.recv(1))
    except TimeoutError:
        return False
