"""The job's side of the protocol: reach the hook, ask it for a refresh, and collect the answers."""

from __future__ import annotations

import contextlib
import socket
import time
import urllib.parse
import uuid
from collections.abc import Callable
from typing import cast

from salt.exceptions import CommandExecutionError

from . import _saltutil_core_protocol as protocol
from . import _saltutil_job_masters as decide
from ._saltutil_core_deadline import TICK, Deadline
from ._saltutil_core_protocol import Done, Hello, Request
from ._saltutil_core_types import Opts
from ._saltutil_job_bus import Event, NoDaemon, Sender, Subscription
from ._saltutil_salt_loader import copy_opts
from ._saltutil_salt_minion import digest_key, installed_hook

# One round of events installs the hook and the next one finds it. The first two rounds do without
# a module refresh, which would reread the grains unguarded. The last one allows for a race.
_ROUNDS, _FIRST_WITH_RELOAD = 5, 2
_MAX_SILENCE = 4.0
_STATUS_TIMEOUT = 5


def status(opts: Opts) -> dict[str, object]:
    """Ask the daemon about its hook, without installing one."""
    try:
        with contextlib.closing(Link(opts, Deadline(_STATUS_TIMEOUT))) as link:
            hello = link.probe()
    except NoDaemon:
        return {"daemon": "not running"}
    except TimeoutError:
        return {"daemon": "not answering"}
    if hello is None:
        return {"daemon": "running"}
    idle: dict[str, object] = {"last_refresh": None, "waiting": 0, "kept": {}}
    masters = dict.fromkeys(hello["absent"], idle)
    for master in hello["masters"]:
        masters[master["name"]] = {key: master.get(key, value) for key, value in idle.items()}
    hook = {key: hello.get(key) for key in ("release", "protocol", "pid")}
    return {"daemon": "running", "hook": hook, "masters": masters}


class Link:
    """One call's conversation with the daemon. Raises ``NoDaemon`` if there is none."""

    hello: Hello  # The hook's, once ensure_hook has returned.

    def __init__(self, opts: Opts, deadline: Deadline) -> None:
        self._opts, self._deadline = copy_opts(opts), deadline
        self._id = uuid.uuid4().hex
        self._entry = protocol.ENTRY_PREFIX + self._id
        self._bus = Subscription(self._opts, deadline)
        self._sender = Sender(self._opts)
        self.check = self._bus.check

    def close(self) -> None:
        self._sender.close()
        self._bus.close()

    @property
    def key(self) -> bytes:
        """Return the key of the digests in the answer to the latest message."""
        return digest_key(self._opts, self._id)

    def probe(self, snapshot: bool = False) -> Hello | None:
        """Return the hook's hello, or None from a daemon without the hook."""
        self._id = uuid.uuid4().hex
        self._send(self._probe_event(snapshot))
        return self._greeting(self._deadline.left, None)

    def ensure_hook(self, before_reload: Callable[[], None]) -> None:
        """Return once the hook has said hello, installing it if need be."""
        # If this job was forked from a daemon with this very hook, the probe alone will do.
        round_ = None if getattr(installed_hook(), "build", None) == __package__ else 0
        silence = 1.0
        while self._deadline.left:
            self._send(*self._install_events(round_), self._probe_event())
            try:
                hello = self._greeting(silence, round_)
            except TimeoutError:  # It is busy, or not ready yet and dropping events.
                silence = min(silence * 2, _MAX_SILENCE)
                continue
            if hello is not None:
                return self._accept(hello)
            round_ = 0 if round_ is None else round_ + 1
            try:
                if round_ == _FIRST_WITH_RELOAD:
                    before_reload()
                elif round_ == _ROUNDS:
                    raise CommandExecutionError(
                        "the minion daemon does not load the saltutil-wait hook. Run "
                        "'saltutil.sync_modules wait=False' on it, check that whitelist_modules "
                        "allows saltutil, and see the minion log"
                    )
            except CommandExecutionError:
                self._remove_entry()
                raise
        raise self._deadline.expired(
            "the minion daemon, which runs but does not answer: it is frozen, busy, or not yet "
            "connected to a master"
        )

    def master_address(self) -> dict[str, str]:
        """Return the options that name one of the daemon's masters: a live one, if it can tell."""
        master = min(self.hello["masters"], key=lambda each: each["suspect"])
        return {"master": master["name"], "master_uri": master["uri"]}

    def request(self, request: Request) -> None:
        self._id = uuid.uuid4().hex  # A late answer to an earlier request must not count.
        if not self._send((protocol.REQUEST, request)):
            self.check()
            raise CommandExecutionError("the minion daemon does not take events")

    def outcomes(self, origin: str | None) -> list[Done]:
        """Wait for the answer of every connection whose master lives; raise unless all is well.

        *origin* is the master that sent the job.
        """
        masters = self.hello["masters"]
        needed = decide.needed(masters, origin)
        answers: dict[int, Done] = {}
        alive: set[int] = set()
        loop_turns: bool | None = None
        while awaited := [index for index in range(len(masters)) if index not in answers]:
            tag, data = self._bus.read(self._deadline.tick) or ("", {})
            if data.get("id") == self._id and tag == protocol.DONE:
                answers[data["slot"]] = cast(Done, data)
                if cause := decide.failure(answers, needed):
                    raise CommandExecutionError(cause)
                continue
            if data.get("id") == self._id:
                loop_turns = True
            elif loop_turns is None and self._deadline.left <= 3 * TICK:
                # If the call times out, this tells a blocked daemon from a slow master.
                loop_turns = not self._send(self._probe_event())
            if decide.is_satisfied(answers, needed) and not (tag and self._deadline.left):
                answers.update(self._skipped(awaited, alive))
            late = [masters[index]["name"] for index in awaited if index not in answers]
            if late and not self._deadline.left:
                raise self._timeout(", ".join(late), loop_turns is False)
        absent = [
            decide.unreachable(name, "it has never answered") for name in self.hello["absent"]
        ]
        return [*(answers[index] for index in sorted(answers)), *absent]

    def _timeout(self, masters: str, blocked: bool) -> CommandExecutionError:
        cause = "which is slow or down"
        if blocked:
            cause = "while the daemon was busy, most likely reading slow grains"
        return self._deadline.expired(
            f"the minion's refresh from master {masters}, {cause}. The refresh may still land"
        )

    def _skipped(self, awaited: list[int], alive: set[int]) -> dict[int, Done]:
        skipped = {}
        for index in awaited:
            master = self.hello["masters"][index]
            try:
                if _greets(master["uri"], self._opts["transport"]):
                    alive.add(index)
                cause = decide.reason_to_skip(master, index in alive, not self._deadline.left)
            except OSError as exc:
                cause = f"it is down ({exc})"
            else:
                if cause:
                    self._send((protocol.SUSPECT, {"slot": index}))
            if cause:
                skipped[index] = decide.unreachable(master["name"], cause)
        return skipped

    def _greeting(self, seconds: float, round_: int | None) -> Hello | None:
        until = time.monotonic() + seconds
        while (left := min(until - time.monotonic(), self._deadline.tick)) > 0:
            tag, data = self._bus.read(left) or ("", {})
            if tag == protocol.HELLO and data.get("id") == self._id:
                return cast(Hello, data)
            # Salt echoes the entry that the probe names, which tells this answer from others'.
            echo = {} if round_ is None else {"name": self._entry, "knock": round_}
            entry = data.get("data")
            if (
                tag == protocol.STOCK_ANSWER
                and isinstance(entry, dict)
                and {key: entry[key] for key in ("name", "knock") if key in entry} == echo
            ):
                return None
        raise TimeoutError

    def _accept(self, hello: Hello) -> None:
        if hello.get("protocol") != protocol.VERSION:
            raise CommandExecutionError(
                f"the daemon's hook (release {hello.get('release')}) speaks protocol "
                f"{hello.get('protocol')} and this job speaks {protocol.VERSION}; run the call "
                "again, and restart the minion if that does not help"
            )
        self.hello = hello
        self._bus.watch(hello["pid"])

    def _remove_entry(self) -> None:
        # Salt's delete publishes the whole schedule. If pillar has one, the inert entry stays.
        if not (self._opts.get("pillar") or {}).get("schedule"):
            delete = {"func": "delete", "name": self._entry, "persist": False}
            self._send((protocol.INSTALL_ENTRY, delete))

    def _install_events(self, round_: int | None) -> list[Event]:
        if round_ is None:
            return []
        # To check that the entry's function exists, the daemon loads saltutil.py; being a dry
        # run, the entry starts nothing. Unlike "add", "reload" does not publish the schedule.
        entry = {
            "name": self._entry,
            "knock": round_,
            "function": "saltutil.refresh_pillar",
            "enabled": False,
            "dry_run": True,
            "jid_include": False,
        }
        reload: list[Event] = [(protocol.INSTALL_RELOAD, {})]
        return [
            *(reload if round_ >= _FIRST_WITH_RELOAD else ()),
            (protocol.INSTALL_ENTRY, {"func": "reload", "schedule": {self._entry: entry}}),
            (protocol.INSTALL_LOAD, {"func": "run_job", "name": self._entry, "build": __package__}),
        ]

    def _probe_event(self, snapshot: bool = False) -> Event:
        probe = {"func": "job_status", "name": self._entry, "fire_event": True}
        return protocol.PROBE, {**probe, "snapshot": snapshot}

    def _send(self, *events: Event) -> bool:
        return self._sender.fire((tag, protocol.stamped(data, self._id)) for tag, data in events)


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
