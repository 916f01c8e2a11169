"""How a job waits: listen, make sure of the hook, fire, block.

Stock Salt fires an event and returns, and the minion daemon refreshes some time later. We fire a
request with an id, and block until a hook inside the daemon answers that very request::

    job                                    minion daemon
     | 1. open the listener                     |
     | 2. PROBE ------------------------------> |  (loads the hook, if it has none)
     |    <------------------------------ HELLO |
     | 3. REQUEST, with an id ----------------> |
     | 4. block, until the timeout              |  refreshes grains, modules and pillar
     |    <---- DONE, with that id, for each master

The listener comes first because the bus keeps nothing: an answer that is sent before we listen is
lost.

``Daemon`` takes these four steps. ``Handshake`` is step 2, and ``Answers`` says when step 4 ends.
``_saltutil_hook.py`` tells the daemon's half.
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

from . import _saltutil_compat as compat
from . import _saltutil_protocol as protocol
from ._saltutil_bus import Event, Listener, NoDaemon, Sender
from ._saltutil_child import TICK, Deadline, Timeout
from ._saltutil_data import EventData, Opts, Snapshot
from ._saltutil_errors import Failure, Fault
from ._saltutil_overlay import copy_opts
from ._saltutil_protocol import Done, Hello, MasterStatus, Request

# One round of events installs the hook and the next one finds it. The first two rounds do without
# a module refresh, which would reread the grains unguarded. The last one allows for a race.
_ROUNDS = 5
_FIRST_WITH_RELOAD = 2
_MAX_SILENCE = 4.0
_SILENT_DAEMON = (
    "the minion daemon, which runs but does not answer: it is frozen, busy, or not yet connected "
    "to a master"
)
_STATUS_TIMEOUT = 5


class Daemon:
    """The minion daemon, as one call talks to it. Raises ``NoDaemon`` if none runs."""

    def __init__(self, opts: Opts, deadline: Deadline) -> None:
        self._opts = copy_opts(opts)
        self._deadline = deadline
        self._request_id = ""
        self.may_still_land = False  # Some connection has not answered the latest request.

        # 1. Open the listener, before anything is fired.
        self.listener = Listener(self._opts, deadline)
        self._sender = Sender(self._opts)
        self.handshake = Handshake(self._opts, deadline, self.listener, self._sender)

    def refresh(self, request: Request, origin: str | None) -> list[Done]:
        """Return once the daemon has refreshed, or raise. *origin* is the job's master."""
        # 2. Make sure of the hook. Without it, nobody would answer.
        self.handshake.ensure_hook()
        self.fire(request)
        return self.block(origin)

    def fire(self, request: Request) -> None:
        # 3. Fire, under a new id, so that a late answer to an earlier request does not count.
        self._withdraw()
        self._request_id = uuid.uuid4().hex
        if not self._sender.send(self._request_id, (protocol.REQUEST, request)):
            self.listener.check()
            raise CommandExecutionError("the minion daemon does not take events")
        self.may_still_land = protocol.is_awaited(request)

    def block(self, origin: str | None) -> list[Done]:
        # 4. Block until each master connection has answered, or the time is up.
        answers = Answers(self.handshake.hello, origin)
        while answers.awaited:
            tag, data = self.listener.read(self._deadline.tick) or ("", {})
            if tag == protocol.DONE and data.get("id") == self._request_id:
                # Before it is added, which may raise. So this very answer still counts as awaited.
                self.may_still_land = len(answers.awaited) > 1
                answers.add(cast(Done, data))  # This raises if the refresh has failed.
                continue
            self.handshake.watch_loop(data)
            # Probing a master takes time, so not while events wait: one may be its answer.
            if not tag or not self._deadline.left:
                self._skip_dead_masters(answers)
            if answers.awaited and not self._deadline.left:
                raise self._timeout(answers)
        return answers.all()

    def close(self) -> None:
        self._withdraw()
        self._sender.close()
        self.listener.close()

    @property
    def has_been_asked(self) -> bool:
        return bool(self._request_id)

    @property
    def fingerprint_key(self) -> bytes:
        """Return the key of the digests in the answers to the latest request."""
        return protocol.digest_key(self._opts, self._request_id)

    def _withdraw(self) -> None:
        """Tell the hook that nobody waits any more, or our conditions would bind other callers."""
        if self.may_still_land:
            self._sender.send(self._request_id, (protocol.WITHDRAW, {}))
        self.may_still_land = False

    def _skip_dead_masters(self, answers: Answers) -> None:
        for index in answers.skip_dead_masters(self._opts["transport"], self._deadline):
            self._sender.send(self._request_id, (protocol.SUSPECT, {"slot": index}))

    def _timeout(self, answers: Answers) -> Timeout:
        masters = ", ".join(master["name"] for master in answers.awaited.values())
        cause = "which is slow or down"
        if self.handshake.loop_is_blocked:
            cause = "while the daemon was busy, most likely reading slow grains"
        return self._deadline.expired(f"the minion's refresh from master {masters}, {cause}")


def find_daemon(opts: Opts, deadline: Deadline, in_daemon: bool) -> Daemon | None:
    """Return None if no daemon runs, as ``salt-call`` allows. *in_daemon* says that one did."""
    if opts.get("__role") == "master":  # An orchestration. The pid file there is the master's.
        return None
    try:
        return Daemon(opts, deadline)
    except NoDaemon as exc:
        if in_daemon:
            raise CommandExecutionError(
                "the minion daemon that started this job is gone, or its sockets in "
                f"{opts['sock_dir']} are; restart the minion"
            ) from exc
        return None


def daemon_status(opts: Opts) -> dict[str, object]:
    """Return what ``hook_status`` shows of the daemon. This installs no hook."""
    try:
        daemon = find_daemon(opts, Deadline(_STATUS_TIMEOUT), in_daemon=False)
        if daemon is None:
            return {"daemon": "not running"}
        with contextlib.closing(daemon):
            hello = daemon.handshake.probe()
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


class Handshake:
    """Make sure that the daemon has the hook, and of this very build.

    The daemon never imports a custom execution module by itself; only the jobs that it forks do.
    But before it runs a scheduled job, it looks that job's function up. So the job fires Salt's
    ordinary events for a disabled, dry-run schedule entry that names ``saltutil.refresh_pillar``.
    The lookup loads ``saltutil.py`` inside the daemon, and that file installs the hook as it loads.

    Each round ends with a probe, which is a ``schedule.job_status`` event. The hook answers it with
    a hello, and a daemon without the hook with Salt's own reply. So neither case has to time out.
    """

    hello: Hello  # The hook's, once ensure_hook has returned.

    def __init__(self, opts: Opts, deadline: Deadline, listener: Listener, sender: Sender) -> None:
        self.loop_is_blocked = False
        self._opts = opts
        self._deadline = deadline
        self._listener = listener
        self._sender = sender
        self._hooked = False
        self._is_watching_loop = False
        self._id = uuid.uuid4().hex
        self._entry = protocol.ENTRY_PREFIX + self._id

    @property
    def snapshot_key(self) -> bytes:
        """Return the key of the digests in the latest snapshot."""
        return protocol.digest_key(self._opts, self._id)

    def probe(self, snapshot: bool = False) -> Hello | None:
        """Return the hook's hello, or None from a daemon without the hook."""
        self._id = uuid.uuid4().hex  # A late answer to an earlier probe must not count.
        self._send(self._probe_event(snapshot))
        return self._greeting(self._deadline.left, None)

    def watch_loop(self, heard: EventData) -> None:
        """Probe again just before a timeout, to tell a blocked daemon from a slow master."""
        if heard.get("id") == self._id:
            self.loop_is_blocked = False
        elif not self._is_watching_loop and self._deadline.left <= 3 * TICK:
            self._is_watching_loop = True
            self.loop_is_blocked = self._send(self._probe_event())

    def snapshot(self, master: str) -> Snapshot | None:
        """Return what the daemon holds from *master*, or None if it has no hook that tells."""
        try:
            hello = self.probe(snapshot=True)
        except TimeoutError:
            raise self._deadline.expired("the minion daemon, which does not answer") from None
        if hello is None or hello.get("build") != __package__:  # It may digest in another way.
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
        # The daemon drops all events until it is connected, so each round may have to be repeated.
        # Rounds count from 0, and each sends the events that install the hook. None only probes.
        round_: int | None = 0
        # If this job was forked from a daemon with this very hook, the probe alone will do.
        if getattr(compat.installed_hook(), "build", None) == __package__:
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

    def _greeting(self, seconds: float, round_: int | None) -> Hello | None:
        until = time.monotonic() + seconds
        while (left := min(until - time.monotonic(), self._deadline.tick)) > 0:
            tag, data = self._listener.read(left) or ("", {})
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
        self._listener.watch(hello["pid"])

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
            "knock": round_,  # Salt echoes it, which tells this round's answer from an older one.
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
        return self._sender.send(self._id, *events)


def _is_up_to_date(hello: Hello) -> bool:
    """The files on disk may be newer than this job's, if another sync has just replaced them."""
    return hello.get("build") == __package__ or hello.get("is_current", False)


class Refused(Failure):
    """The daemon has answered that its refresh failed."""

    def __init__(self, faults: list[Fault], answers: list[Done]) -> None:
        super().__init__(faults)
        self.unchanged = all(each.get("unchanged") for each in answers)
        self.unmet = [match for each in answers for match in each.get("unmet", ())]


class Answers:
    """Collects the hook's answers to one request, one for each master, and judges them.

    With several masters, the connection to *origin*, which has sent the job, must become fresh.
    Where there is none, as for ``salt-call``, any one will do. Other masters may be dead, but a
    live one must not be left stale.
    """

    def __init__(self, hello: Hello, origin: str | None) -> None:
        self._masters = hello["masters"]
        self._absent = hello["absent"]
        self._needed = needed_connections(self._masters, origin)
        self._answers: dict[int, Done] = {}
        self._seen_alive: set[int] = set()

    @property
    def awaited(self) -> dict[int, MasterStatus]:
        everyone = enumerate(self._masters)
        return {index: master for index, master in everyone if index not in self._answers}

    def add(self, answer: Done) -> None:
        """Take one answer, and raise if the call has failed by it."""
        self._answers[answer["slot"]] = answer
        if faults := failure(self._answers, self._needed):
            raise Refused(faults, list(self._answers.values()))

    def skip_dead_masters(self, transport: str, deadline: Deadline) -> list[int]:
        """Stop waiting for masters that the call can do without, unless they show life.

        Return those that are merely silent, which later calls need not wait for again.
        """
        if not is_satisfied(self._answers, self._needed):
            return []
        silent = []
        for index, master in self.awaited.items():
            try:
                if _greets(master["uri"], transport, deadline):
                    self._seen_alive.add(index)
            except OSError as exc:
                self._answers[index] = _unreachable(master["name"], f"it is down ({exc})")
                continue
            if cause := reason_to_skip(master, index in self._seen_alive, not deadline.left):
                self._answers[index] = _unreachable(master["name"], cause)
                silent.append(index)
        return silent

    def all(self) -> list[Done]:
        absent = [_unreachable(name, "it has never answered") for name in self._absent]
        return [*(self._answers[index] for index in sorted(self._answers)), *absent]


def needed_connections(masters: Sequence[MasterStatus], origin: str | None) -> list[int]:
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


def reason_to_skip(master: MasterStatus, seen_alive: bool, time_is_up: bool) -> str | None:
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
