"""The job's side of the protocol: reach the hook, ask it for a refresh, and collect the answers.

With several masters, the connection that the job came through must become fresh. Where there is
none, as for ``salt-call``, any one will do. Other masters may be dead, but a live one must not be
left stale.
"""

from __future__ import annotations

import contextlib
import socket
import sys
import time
import urllib.parse
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from salt.exceptions import CommandExecutionError

from . import _saltutil_core_protocol as protocol
from ._saltutil_core_faults import Failure, Fault
from ._saltutil_core_protocol import Done, Hello, Master, Opts, Request, Snapshot
from ._saltutil_core_timebox import TICK, Deadline
from ._saltutil_salt_bus import Event, NoDaemon, Sender, Subscription
from ._saltutil_salt_loader import copy_opts
from ._saltutil_salt_minion import digest_key, installed_hook

# One round of events installs the hook and the next one finds it. The first two rounds do without
# a module refresh, which would reread the grains unguarded. The last one allows for a race.
_ROUNDS = 5
_FIRST_WITH_RELOAD = 2
_MAX_SILENCE = 4.0
_STATUS_TIMEOUT = 5
_SILENT_DAEMON = (
    "the minion daemon, which runs but does not answer: it is frozen, busy, or not yet connected "
    "to a master"
)


class Refused(Failure):
    """The daemon has answered that its refresh failed."""

    def __init__(self, faults: list[Fault], answers: list[Done]) -> None:
        super().__init__(faults)
        self.unchanged = all(each.get("unchanged") for each in answers)
        self.unmet = [match for each in answers for match in each.get("unmet", ())]


def status(opts: Opts) -> dict[str, object]:
    """Ask the daemon about its hook, without installing one."""
    try:
        link = open_link(opts, Deadline(_STATUS_TIMEOUT), in_daemon=False)
        if link is None:
            return {"daemon": "not running"}
        with contextlib.closing(link):
            hello = link.probe()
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


def open_link(opts: Opts, deadline: Deadline, in_daemon: bool) -> Link | None:
    """Return a link to the daemon, or None if there is none. *in_daemon* says that there was."""
    if opts.get("__role") == "master":  # An orchestration. The pid file there is the master's.
        return None
    try:
        return Link(opts, deadline)
    except NoDaemon as exc:
        if in_daemon:
            raise CommandExecutionError(
                "the minion daemon that started this job is gone, or its sockets in "
                f"{opts['sock_dir']} are; restart the minion"
            ) from exc
        return None


class Link:
    """One call's conversation with the daemon. Raises ``NoDaemon`` if there is none."""

    hello: Hello  # The hook's, once ensure_hook has returned.

    def __init__(self, opts: Opts, deadline: Deadline) -> None:
        self.has_asked = False
        self.may_still_land = False  # Some connection has not answered the latest request.
        self._opts = copy_opts(opts)
        self._deadline = deadline
        self._hooked = False
        self._id = uuid.uuid4().hex
        self._entry = protocol.ENTRY_PREFIX + self._id
        self._bus = Subscription(self._opts, deadline)
        self._sender = Sender(self._opts)
        self.check = self._bus.check

    def close(self) -> None:
        self._withdraw()
        self._sender.close()
        self._bus.close()

    @property
    def key(self) -> bytes:
        """Return the key of the digests in the answer to the latest message."""
        return digest_key(self._opts, self._id)

    def probe(self, snapshot: bool = False) -> Hello | None:
        """Return the hook's hello, or None from a daemon without the hook."""
        self._begin_exchange()
        self._send(self._probe_event(snapshot))
        return self._greeting(self._deadline.left, None)

    def snapshot(self, master: str) -> Snapshot | None:
        """Return what the daemon holds from *master*, or None if it has no hook that tells."""
        try:
            hello = self.probe(snapshot=True)
        except TimeoutError:
            raise self._deadline.expired("the minion daemon, which does not answer") from None
        if hello is None or not _is_up_to_date(hello):  # Another build may digest in another way.
            return None
        named = [each for each in hello["masters"] if each["name"] == master]
        connection = (named or hello["masters"])[0]
        return connection.get("snapshot")

    def ensure_hook(
        self, before_reload: Callable[[], None] | None = None, of_any_build: bool = False
    ) -> None:
        """Return once the hook has said hello, installing it if need be."""
        if self._hooked:
            return
        round_: int | None = 0
        # If this job was forked from a daemon with this very hook, the probe alone will do.
        if getattr(installed_hook(), "build", None) == __package__:
            round_ = None
        silence = 1.0
        waiting_for = _SILENT_DAEMON
        while self._deadline.left:
            self._send(*self._install_events(round_), self._probe_event())
            try:
                hello = self._greeting(silence, round_)
            except TimeoutError:  # It is busy, or not ready yet and dropping events.
                silence = min(silence * 2, _MAX_SILENCE)
                continue
            if hello is not None and (of_any_build or _is_up_to_date(hello)):
                return self._accept(hello)
            if hello is not None:
                # It would ignore whatever this job asks that is new to it. Once its own callers
                # have their answers, the same events make it give way.
                waiting_for = f"the busy hook of release {hello.get('release')} to give way"
                round_ = 0
                time.sleep(self._deadline.tick)
                continue
            round_ = 0 if round_ is None else round_ + 1
            try:
                if round_ == _FIRST_WITH_RELOAD and before_reload is not None:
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
        raise self._deadline.expired(waiting_for)

    def master_address(self) -> dict[str, str]:
        """Return the options that name one of the daemon's masters: a live one, if it can tell."""
        master = min(self.hello["masters"], key=lambda each: each["suspect"])
        return {"master": master["name"], "master_uri": master["uri"]}

    def refresh(self, request: Request, origin: str | None) -> list[Done]:
        self.request(request)
        return self.outcomes(origin)

    def request(self, request: Request) -> None:
        self._begin_exchange()
        if not self._send((protocol.REQUEST, request)):
            self.check()
            raise CommandExecutionError("the minion daemon does not take events")
        self.has_asked = True
        self.may_still_land = "notify" not in request

    def outcomes(self, origin: str | None) -> list[Done]:
        """Wait for the answer of every connection whose master lives; raise unless all is well.

        *origin* is the master that sent the job.
        """
        masters = self.hello["masters"]
        needed = needed_connections(masters, origin)
        answers: dict[int, Done] = {}
        alive: set[int] = set()
        loop_turns: bool | None = None
        while awaited := [index for index in range(len(masters)) if index not in answers]:
            tag, data = self._bus.read(self._deadline.tick) or ("", {})
            if data.get("id") == self._id and tag == protocol.DONE:
                answers[data["slot"]] = cast(Done, data)
                self.may_still_land = len(awaited) > 1
                if faults := failure(answers, needed):
                    raise Refused(faults, list(answers.values()))
                continue
            if data.get("id") == self._id:
                loop_turns = True
            elif loop_turns is None and self._deadline.left <= 3 * TICK:
                # If the call times out, this tells a blocked daemon from a slow master.
                loop_turns = not self._send(self._probe_event())
            if is_satisfied(answers, needed) and not (tag and self._deadline.left):
                answers.update(self._skipped(awaited, alive))
            late = [masters[index]["name"] for index in awaited if index not in answers]
            if late and not self._deadline.left:
                raise self._timeout(", ".join(late), loop_turns is False)
        absent = [_unreachable(name, "it has never answered") for name in self.hello["absent"]]
        return [*(answers[index] for index in sorted(answers)), *absent]

    def _timeout(self, masters: str, blocked: bool) -> CommandExecutionError:
        cause = "which is slow or down"
        if blocked:
            cause = "while the daemon was busy, most likely reading slow grains"
        return self._deadline.expired(f"the minion's refresh from master {masters}, {cause}")

    def _begin_exchange(self) -> None:
        self._withdraw()
        self._id = uuid.uuid4().hex  # A late answer to an earlier message must not count.

    def _withdraw(self) -> None:
        if self.may_still_land:
            self._send((protocol.WITHDRAW, {}))
        self.may_still_land = False

    def _skipped(self, awaited: list[int], alive: set[int]) -> dict[int, Done]:
        skipped = {}
        for index in awaited:
            master = self.hello["masters"][index]
            try:
                if _greets(master["uri"], self._opts["transport"], self._deadline):
                    alive.add(index)
                cause = reason_to_skip(master, index in alive, not self._deadline.left)
            except OSError as exc:
                cause = f"it is down ({exc})"
            else:
                if cause:
                    self._send((protocol.SUSPECT, {"slot": index}))
            if cause:
                skipped[index] = _unreachable(master["name"], cause)
        return skipped

    def _greeting(self, seconds: float, round_: int | None) -> Hello | None:
        until = time.monotonic() + seconds
        while (left := min(until - time.monotonic(), self._deadline.tick)) > 0:
            tag, data = self._bus.read(left) or ("", {})
            if tag == protocol.HELLO and data.get("id") == self._id:
                return cast(Hello, data)
            if tag == protocol.STOCK_ANSWER and self._is_our_entry(data.get("data"), round_):
                return None
        raise TimeoutError

    def _is_our_entry(self, entry: object, round_: int | None) -> bool:
        """Salt echoes the entry that the probe names, which tells its answer from others'."""
        if not isinstance(entry, dict):
            return False
        if round_ is None:  # No entry was added, so none comes back.
            return "name" not in entry
        return entry.get("name") == self._entry and entry.get("knock") == round_

    def _accept(self, hello: Hello) -> None:
        if hello.get("protocol") != protocol.VERSION:
            raise CommandExecutionError(
                f"the daemon's hook (release {hello.get('release')}) speaks protocol "
                f"{hello.get('protocol')} and this job speaks {protocol.VERSION}; run the call "
                "again, and restart the minion if that does not help"
            )
        self.hello = hello
        self._hooked = True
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
        events: list[Event] = []
        if round_ >= _FIRST_WITH_RELOAD:
            events.append((protocol.INSTALL_RELOAD, {}))
        add = {"func": "reload", "schedule": {self._entry: entry}}
        load = {"func": "run_job", "name": self._entry, "build": __package__}
        return [*events, (protocol.INSTALL_ENTRY, add), (protocol.INSTALL_LOAD, load)]

    def _probe_event(self, snapshot: bool = False) -> Event:
        probe = {"func": "job_status", "name": self._entry, "fire_event": True}
        return protocol.PROBE, {**probe, "snapshot": snapshot}

    def _send(self, *events: Event) -> bool:
        return self._sender.fire((tag, protocol.stamped(data, self._id)) for tag, data in events)


def _is_up_to_date(hello: Hello) -> bool:
    """The files on disk may be newer than this job's, if another sync has just replaced them."""
    return hello.get("build") == __package__ or hello.get("is_current", False)


def needed_connections(masters: Sequence[Master], origin: str | None) -> list[int]:
    """Return the indexes of the connections of which one must become fresh."""
    everyone = list(range(len(masters)))
    return [index for index in everyone if masters[index]["name"] == origin] or everyone


def is_satisfied(answers: Mapping[int, Done], needed: list[int]) -> bool:
    """Tell whether only masters that the call can do without are still awaited."""
    return any(answers[index]["outcome"] == protocol.FRESH for index in needed if index in answers)


def failure(answers: Mapping[int, Done], needed: list[int]) -> list[Fault]:
    """Say why the call has failed, if the answers so far decide that."""
    lost = [answer for answer in answers.values() if answer["outcome"] == protocol.FAILED]
    down = [index for index in answers if answers[index]["outcome"] == protocol.UNREACHABLE]
    if set(needed) <= set(down):
        lost += [answers[index] for index in needed]
    return [_fault_in(answer) for answer in lost]


def _fault_in(answer: Done) -> Fault:
    """Name the master only where it has a part in the failure. Grains are the minion's own."""
    kind = answer.get("kind", "other")
    cause = str(answer["cause"])
    if kind != "pillar" and answer["outcome"] != protocol.UNREACHABLE:
        return Fault(cause, kind)
    master = f"master {answer['name']}: "
    return Fault(master + cause, kind, master + (answer.get("detail") or cause))


def reason_to_skip(master: Master, seen_alive: bool, time_is_up: bool) -> str | None:
    """Say why a master that has not answered is not worth waiting for, if it is not."""
    if seen_alive:
        return None
    if master["suspect"]:
        return "it has been silent since an earlier call"
    if time_is_up:
        return "it was silent until the timeout"
    return None


def _unreachable(name: str, cause: str) -> Done:
    return Done(slot=-1, name=name, outcome=protocol.UNREACHABLE, cause=cause, changed={})


def _greets(uri: str, transport: str, deadline: Deadline) -> bool:
    """Tell whether a master shows life; raise OSError if it is certainly down.

    A ZeroMQ master greets a new connection even while all its workers are busy. Silence proves
    nothing: the host may be frozen or cut off, or its transport may not greet.
    """
    address = urllib.parse.urlsplit(uri)
    seconds = TICK / 2
    if sys.platform == "win32":  # It reports a refused connection only after about 2 s.
        seconds += min(deadline.left, 3)
    try:
        with socket.create_connection((address.hostname, address.port or 0), seconds) as sock:
            sock.settimeout(TICK / 2)
            return transport == "zeromq" and bool(sock.recv(1))
    except TimeoutError:
        return False
