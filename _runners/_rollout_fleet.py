"""Find the minions, and take each through its plan.

The rules:

* A minion takes a place only after it has answered the roll call. One that is down therefore
  holds up nobody, and does not count as a failure of the change.
* At most ``batch`` minions work at a time, and each one that ends frees its place at once. A
  percentage is of those that have answered.
* A minion that fails or falls silent in its place counts towards ``max_failures``.
* Once the window is closed, no minion starts. Those in their places may finish.

``Window`` keeps those rules, ``Fleet`` runs the jobs, and ``Bus`` does all of the I/O.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import queue
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import salt.client
import salt.utils.args
import salt.utils.event
from salt.exceptions import SaltClientError, SaltException

from ._rollout_arguments import Call, Settings, Share
from ._rollout_plan import Job, Outcome, Plan, Steps
from ._rollout_replies import Reply

log = logging.getLogger(__name__)

# The longest that a request to stop goes unnoticed.
_TICK = 0.2
_CONNECT_SECONDS = 10
# A publish queues behind the pillar compiles of the minions that are already working.
_PUBLISH_SECONDS = 60
# Each syndic on the way up puts its own name in front. Before 3008, the rest is only the jid.
_FORWARDED = re.compile(
    r"(syndic/(?P<syndic>[^/]+)/)+(salt/job/)?(?P<jid>[0-9]{20}(_[0-9]+)?)(/new)?"
)
# How often in a row a minion may answer a check without a sign of its job.
_MISSES = 3
# A minion at its process_count_max answers no check before its job ends, and looks like one that
# has died. Without a time limit on the job, this is how long it may stay silent.
_QUEUED_SECONDS = 3600
# Each check takes a turn in that minion's queue afterwards, so they are few.
_QUEUED_PAUSE = 120
_NO_MASTER = "cannot reach the master's event bus; is the master running, and as this user?"


class RollCall(NamedTuple):
    """A job that changes nothing, and that the minions of the target answer."""

    target: str | list[str]
    tgt_type: str
    call: Call
    expected: Collection[str]  # The master only guesses. The minions decide whether they match.
    is_question: bool = False  # Other minions answer too, and the call asks whether they match.


class Waits(NamedTuple):
    """Seconds to allow."""

    roll_call: float  # For the next answer to the roll call.
    answer: float  # For a return that is due, or for word that a job is still running.
    first_check: float  # Before asking whether a job is still running.
    syndics: float = 0  # For minions that the master cannot list.


class Return(NamedTuple):
    jid: str
    minion: str
    ok: bool
    value: object
    may_be_ssh: bool = False  # It has come through either salt-ssh or a syndic.
    via_peer: bool = False  # It has come through another master of this cluster.


class Forwarded(NamedTuple):
    """A syndic has passed a job on, and expects these minions to answer."""

    jid: str
    syndic: str
    minions: Sequence[str]


class Window:
    """Which minion starts when."""

    def __init__(self, batch: Share, max_failures: int | None) -> None:
        self.absent: set[str] = set()
        self.working: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}
        self.closed_because: str | None = None
        self._answered: set[str] = set()
        self._ready: list[str] = []
        self._batch = batch
        self._max_failures = max_failures
        self._failures = 0

    @property
    def total(self) -> int:
        return len(self.absent) + len(self._answered)

    def expect(self, minions: Collection[str]) -> None:
        self.absent.update(set(minions) - self._answered)

    def arrive(self, minion: str) -> None:
        """Queue a minion that has answered the roll call, even one that was not expected."""
        if minion not in self._answered:
            self._answered.add(minion)
            self.absent.discard(minion)
            heapq.heappush(self._ready, minion)

    def turn_away(self, minion: str) -> None:
        """Count a minion that has answered the roll call, but will never get a place."""
        self._answered.add(minion)
        self.absent.discard(minion)

    def admit(self) -> list[str]:
        """Fill the free places in the order of the ids, and return the minions that got one."""
        admitted = []
        places = max(self._batch.of(len(self._answered)), 1)
        while self._ready and len(self.working) < places and not self.closed_because:
            minion = heapq.heappop(self._ready)
            self.working.add(minion)
            admitted.append(minion)
        return admitted

    def end(self, minion: str, outcome: Outcome) -> None:
        self.outcomes[minion] = outcome
        if minion not in self.working:
            return
        self.working.remove(minion)
        if outcome.status in ("failed", "no_answer"):
            self._failures += 1
        if self._failures == self._max_failures:
            self.close(f"max_failures={self._max_failures} was reached")

    def close(self, reason: str) -> None:
        self.closed_because = self.closed_because or reason

    def final_outcomes(self) -> dict[str, Outcome]:
        """Give every minion an outcome. Those without one so far were not tried."""
        known = sorted(self.absent | self._answered)
        return {name: self.outcomes.get(name, Outcome("not_tried")) for name in known}


class Fleet:
    """One rollout's minions. Making it publishes the roll call."""

    def __init__(
        self,
        settings: Settings,
        bus: Bus,
        waits: Waits,
        roll_call: RollCall,
        on_end: Callable[[str, Outcome, Window], None],
    ) -> None:
        self.window = Window(settings.batch, settings.max_failures)
        self.plans: dict[str, Plan] = {}
        self.syndics: set[str] = set()  # Those that have passed the roll call on.
        self.behind_syndics: set[str] = set()
        self.at_peers: set[str] = set()  # Those that have returned a job to a peer in the cluster.
        self._bus = bus
        self._waits = waits
        self._on_end = on_end
        self._steps: dict[str, Steps[Outcome]] = {}
        self._due: list[tuple[str, Job]] = []
        self._awaited: dict[str, set[str]] = {}  # By jid, the minions that have not returned.
        # By the jid of a check and by minion, whether its answer showed a sign of the job.
        self._signs: dict[str, dict[str, bool]] = {}
        self._last_heard: dict[str, float] = {}  # By minion.
        self._with_limit: set[str] = set()  # The jobs that a timer gives up on.
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_numbers = itertools.count()

        self.window.expect(roll_call.expected)
        self._roll_call = bus.publish(roll_call.target, roll_call.tgt_type, roll_call.call)
        self._is_question = roll_call.is_question
        self._called = bus.now()
        self._last_arrival = self._called

    def run(self, start: Callable[[str], Plan], interrupted: Callable[[], bool]) -> None:
        """Return once no minion is working and no more will start, or when interrupted."""
        wait = 0.0
        while True:
            # Read the clock first, so that nothing expires whose return is already here.
            now = self._bus.now()
            for heard in self._bus.receive(wait):
                self._take(heard)
            while self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[-1]()
            if interrupted():
                return
            for minion in self.window.admit():
                self.plans[minion] = start(minion)
                self._steps[minion] = self.plans[minion].steps()
                self._advance(minion, None)
            if not self.window.working and not self._awaits_roll_call(now):
                break
            self._publish_due()
            wait = _TICK
        # Only now, so that a minion which is late can join for as long as others are working.
        if self._roll_call_is_over(now):
            for minion in sorted(self.window.absent):
                self._end(minion, Outcome("no_answer", "it did not answer a ping", is_down=True))

    def abandon(self, reason: str) -> None:
        """Start no more minions, and record those that are still working as unfinished."""
        self.window.close(reason)
        causes = dict.fromkeys(self.window.working, "it needs another job")
        for jid, minions in self._awaited.items():
            causes.update(dict.fromkeys(minions, f"job {jid} goes on"))
        for minion in sorted(self.window.working):
            self._end(minion, Outcome("unfinished", causes[minion]))

    def _roll_call_is_over(self, now: float) -> bool:
        return now >= self._last_arrival + self._waits.roll_call

    def _awaits_roll_call(self, now: float) -> bool:
        if self.window.closed_because:
            return False
        if now < self._called + self._waits.syndics:
            return True
        return bool(self.window.absent) and not self._roll_call_is_over(now)

    def _take(self, heard: Return | Forwarded) -> None:
        # salt-ssh answers for the hosts of its roster, even with an error for one that is down.
        # Such a host has no daemon to refresh, or else that daemon answers too.
        if (
            isinstance(heard, Return)
            and heard.may_be_ssh
            and heard.minion not in self.behind_syndics
        ):
            return
        if isinstance(heard, Return):
            self._last_heard[heard.minion] = self._bus.now()
            if heard.via_peer:
                self.at_peers.add(heard.minion)
        if heard.jid == self._roll_call:
            self._take_roll_call(heard)
        elif isinstance(heard, Forwarded):
            return
        elif heard.jid in self._signs:
            self._signs[heard.jid][heard.minion] = heard.ok and bool(heard.value)
        else:
            self._reply(heard.minion, Reply(heard.jid, heard.ok, heard.value))

    def _take_roll_call(self, heard: Return | Forwarded) -> None:
        self._last_arrival = self._bus.now()
        if isinstance(heard, Forwarded):
            # A syndic has a key like a minion's, but runs no job itself.
            self.window.absent.discard(heard.syndic)
            self.window.expect(heard.minions)
            self.syndics.add(heard.syndic)
            self.behind_syndics.update(heard.minions)
        elif not self._is_question or heard.value is True:
            self.window.arrive(heard.minion)
        elif not heard.value:
            self.window.absent.discard(heard.minion)
        else:
            self.window.turn_away(heard.minion)
            cause = f"it could not say whether it matches the target; see job {heard.jid}"
            self._end(heard.minion, Outcome("failed", cause))

    def _reply(self, minion: str, reply: Reply) -> None:
        """Pass a reply on, if the minion still owes one to that job."""
        awaited = self._awaited.get(reply.jid, set())
        if minion in awaited:
            awaited.remove(minion)
            if not awaited:
                del self._awaited[reply.jid]
            self._advance(minion, reply)

    def _advance(self, minion: str, reply: Reply | None) -> None:
        steps = self._steps[minion]
        try:
            job = next(steps) if reply is None else steps.send(reply)
        except StopIteration as finished:
            self._end(minion, finished.value)
            return
        if job.pause:
            self._after(job.pause, lambda: self._due.append((minion, job)))
        else:
            self._due.append((minion, job))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        timer = self._bus.now() + seconds, next(self._timer_numbers), action
        heapq.heappush(self._timers, timer)

    def _publish_due(self) -> None:
        """Publish each distinct job once, because every publish goes to every minion."""
        groups: dict[str, tuple[Job, list[str]]] = {}
        for minion, job in self._due:
            groups.setdefault(repr(job), (job, []))[1].append(minion)
        self._due.clear()
        for job, minions in groups.values():
            self._publish(job, minions)

    def _publish(self, job: Job, minions: list[str]) -> None:
        try:
            jid = self._bus.publish(minions, "list", job.call)
            cause = "the master no longer has its key"
        except SaltClientError as exc:
            self.window.close("a job could not be published")
            jid = None
            cause = f"its job could not be published: {exc}"
        if not jid:
            for minion in minions:
                self._end(minion, Outcome("failed", cause))
            return
        self._awaited[jid] = set(minions)
        if job.seconds:
            # A sync stops itself in time, and its own error says more than we can.
            limit = job.seconds + (self._waits.answer if job.is_sync else 0)
            silence = f"job {jid} did not return in {limit:g} s"
            self._with_limit.add(jid)
            self._after(limit, lambda: self._give_up(jid, minions, silence))
        if not (job.seconds and job.is_sync):
            self._after(self._waits.first_check, lambda: self._check(jid, minions))

    def _check(self, jid: str, among: Collection[str], misses: int = 0) -> None:
        """Ask whether a job is still running, for as long as it is, as the salt command does.

        ``find_job`` does not see a job in Salt's state queue. Such a job waits only while another
        state run goes on, so after a miss we ask for any state run. Between two runs there is none
        for a moment, so one miss of that is no proof either.
        """
        minions = sorted(self._awaited.get(jid, set()).intersection(among))
        if not minions:
            return
        question = Call("state.running") if misses else Call("saltutil.find_job", [jid])
        check = self._bus.publish(minions, "list", question)
        signs: dict[str, bool] = {}
        self._signs[check] = signs

        def judge() -> None:
            self._signs.pop(check, None)
            seen = {minion for minion in signs if signs[minion]}
            doubted = signs.keys() - seen if misses + 1 < _MISSES else set()
            busy = {minion for minion in minions - signs.keys() if self._may_be_busy(minion, jid)}
            lost = set(minions) - seen - doubted - busy
            self._give_up(jid, lost, f"job {jid} did not return, and is not seen to run")
            self._check(jid, seen)
            self._check(jid, doubted, misses + 1)
            self._after(_QUEUED_PAUSE, lambda: self._check(jid, busy))

        self._after(self._waits.answer, judge)

    def _may_be_busy(self, minion: str, jid: str) -> bool:
        """Tell whether a check that got no answer may have queued behind the job itself."""
        silence = self._bus.now() - self._last_heard[minion]
        is_in_time = jid in self._with_limit or silence < _QUEUED_SECONDS
        return self.plans[minion].queues_jobs and is_in_time

    def _give_up(self, jid: str, minions: Collection[str], silence: str) -> None:
        for minion in sorted(minions):
            self._reply(minion, Reply(jid, ok=False, silence=silence))

    def _end(self, minion: str, outcome: Outcome) -> None:
        self._steps.pop(minion, None)
        self.window.end(minion, outcome)
        self._on_end(minion, outcome, self.window)


class Bus:
    """Publishes with Salt's client, and hears returns from its making until ``close``.

    A thread does the reading, with no time limit, because Salt 3007 reconnects after each read
    that times out and loses the events in between.
    """

    def __init__(self, opts: dict[str, Any]) -> None:
        self._opts = opts
        self._check_master()
        # Not a SimpleQueue: on Python 3.10, its get can block for ever when the timeout is short.
        self._heard: queue.Queue[Return | Forwarded | Exception] = queue.Queue()
        self._functions: set[str] = set()
        self._tag = f"saltutil-wait/rollout/{uuid.uuid4().hex}"
        self._listening = threading.Event()
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read, name=self._tag, daemon=True)
        self._reader.start()
        if not self._listening.wait(_CONNECT_SECONDS):
            self._closing.set()
            raise SaltClientError(_NO_MASTER)
        self.receive(0)  # This raises the reader's error, if it could not connect.
        self._events = salt.utils.event.get_master_event(opts, opts["sock_dir"], listen=False)
        self._client = salt.client.LocalClient(mopts=opts, listen=False)

    def close(self) -> None:
        self._closing.set()
        self.fire(self._tag, {})  # Any event wakes the reader.
        self._reader.join(1)
        self._client.destroy()
        self._events.destroy()

    def now(self) -> float:
        return time.monotonic()

    def fire(self, tag: str, data: dict[str, object]) -> None:
        """Fire an event. A master that cannot take it must not cost the caller the result."""
        try:
            self._events.fire_event(data, tag)
        except Exception as exc:
            log.warning("Could not fire %s: %s: %s", tag, type(exc).__name__, exc)

    def publish(self, target: str | list[str], tgt_type: str, call: Call) -> str:
        """Return the job's id, which is empty if no minion matches, or raise SaltClientError."""
        self._check_master()
        self._functions.add(call.function)
        words = salt.utils.args.condition_input(list(call.args), dict(call.kwargs))
        try:
            # Not run_job, which prints to standard output when nothing matches.
            answer = self._client.pub(
                target, call.function, words, tgt_type, timeout=_PUBLISH_SECONDS
            )
        except SaltException as exc:
            raise SaltClientError(str(exc) or "the master is not running") from exc
        if not answer or answer["jid"] == "0":
            raise SaltClientError("the master refused the job; see its log")
        return str(answer["jid"] or "")

    def receive(self, seconds: float) -> list[Return | Forwarded]:
        """Return all that has arrived, after waiting up to *seconds* for the first."""
        heard: list[Return | Forwarded] = []
        while True:
            try:
                item = self._heard.get(timeout=0 if heard else seconds)
            except queue.Empty:
                return heard
            if not isinstance(item, Exception):
                heard.append(item)
            elif heard:
                self._heard.put(item)  # For the next call: what came before it still counts.
                return heard
            else:
                raise SaltClientError(f"{_NO_MASTER} ({type(item).__name__}: {item})") from item

    def _check_master(self) -> None:
        """Fail at once if the master is down. Salt's client would keep trying for minutes."""
        host = self._opts["interface"]
        port = int(self._opts["ret_port"])
        try:
            socket.create_connection((host.strip("[]"), port), _CONNECT_SECONDS).close()
        except OSError as exc:
            raise SaltClientError(f"the master is not running on {host}:{port}: {exc}") from exc

    def _read(self) -> None:
        opts = self._opts
        try:
            with salt.utils.event.get_master_event(opts, opts["sock_dir"], listen=False) as events:
                if not events.connect_pub(timeout=_CONNECT_SECONDS):
                    raise ConnectionError("no connection")
                self._listening.set()
                while not self._closing.is_set():
                    event = events.get_event(wait=0, full=True)
                    if event is None:
                        raise ConnectionError("the connection was closed")
                    self._keep(event["tag"], event["data"])
        except Exception as exc:
            self._heard.put(exc)
            self._listening.set()

    def _keep(self, tag: str, data: object) -> None:
        if not isinstance(data, Mapping):
            return
        jid = str(data.get("jid"))
        minion = str(data.get("id"))
        if tag == f"salt/job/{jid}/ret/{minion}" and str(data.get("fun")) in self._functions:
            ok = data.get("retcode") == 0 and data.get("success", True) is True
            # Only a return that the minion itself has sent to this master has that key.
            may_be_ssh = self._opts["enable_ssh_minions"] and "cmd" not in data
            via_peer = "__peer_id" in data
            self._heard.put(Return(jid, minion, ok, data.get("return"), may_be_ssh, via_peer))
        elif (found := _FORWARDED.fullmatch(tag)) and isinstance(data.get("minions"), list):
            minions = [str(name) for name in data["minions"]]
            self._heard.put(Forwarded(found["jid"], found["syndic"], minions))
