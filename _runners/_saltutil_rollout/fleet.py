"""Take each minion through its plan: which one starts when, and how long to wait for it.

* A minion takes a place only after it has answered the ping. One that is down therefore
  holds up nobody, and does not count as a failure of the change.
* At most ``batch`` minions work at a time, and each one that ends frees its place at once. A
  percentage is of those that have answered.
* A minion that fails or falls silent in its place counts towards ``max_failures``.
* Once the window is closed, no minion starts. Those in their places may finish.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from salt.exceptions import SaltClientError

from .arguments import Call, RolloutSettings, Share
from .bus import Bus, Forwarded, Return
from .plan import Job, Outcome, Plan, Steps
from .target import Target

# The longest that a request to stop goes unnoticed.
_TICK = 0.2
# How often in a row a minion may answer a check without a sign of its job.
_MISSES = 3
# A minion at its process_count_max answers no check before its job ends, and looks like one that
# has died. Without a time limit on the job, this is how long it may stay silent.
_QUEUED_SECONDS = 3600
# Each check takes a turn in that minion's queue afterwards, so they are few.
_QUEUED_PAUSE = 120


class Window:
    """The places in which minions work, and where each minion stands."""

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
        """Queue a minion that has answered the ping, even one that was not expected."""
        if minion not in self._answered:
            self._answered.add(minion)
            self.absent.discard(minion)
            heapq.heappush(self._ready, minion)

    def turn_away(self, minion: str) -> None:
        """Count a minion that has answered the ping, but will never get a place."""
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
    """One rollout's minions. Making it publishes the ping."""

    def __init__(
        self, opts: Mapping[str, Any], settings: RolloutSettings, bus: Bus, target: Target
    ) -> None:
        self.on_end: Callable[[str, Outcome], None] = lambda minion, outcome: None
        self.window = Window(settings.batch, settings.max_failures)
        self.plans: dict[str, Plan] = {}
        self.syndics: set[str] = set()  # Those that have passed the ping on.
        self.behind_syndics: set[str] = set()
        self.at_peers: set[str] = set()  # Those that have returned a job to a peer in the cluster.
        self.now = bus.now
        self._bus = bus
        # A silent minion gets as long as the salt command gives it.
        syndic_wait = opts["syndic_wait"] if opts["order_masters"] else 0
        self._first_check = opts["timeout"]  # Before asking whether a job is still running.
        self._ping_wait: float = (
            opts["timeout"] + opts["gather_job_timeout"]
        )  # For the next answer.
        self._answer_wait = opts["gather_job_timeout"] + syndic_wait  # For a return that is due.
        self._steps: dict[str, Steps[Outcome]] = {}
        self._due: list[tuple[str, Job]] = []
        self._awaited: dict[str, set[str]] = {}  # By jid, the minions that have not returned.
        # By the jid of a check and by minion, whether its answer showed a sign of the job.
        self._signs: dict[str, dict[str, bool]] = {}
        self._last_heard: dict[str, float] = {}  # By minion.
        self._with_limit: set[str] = set()  # The jobs that a timer gives up on.
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_numbers = itertools.count()

        self.window.expect(target.expected)
        self._ping = bus.publish(*target.ping)
        self._is_question = target.is_question
        self._last_arrival = bus.now()
        # Behind a syndic are minions that the master cannot list, so none of them is missed.
        self._open_until = bus.now() + opts["timeout"] + syndic_wait if opts["order_masters"] else 0

    def run(self, start: Callable[[str], Plan], interrupted: Callable[[], bool]) -> None:
        """Return once no minion is working and no more will start, or when interrupted."""
        wait = 0.0
        while True:
            # Read the clock first, so that nothing expires whose return is already here.
            now = self.now()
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
            if not self.window.working and not self._awaits_ping(now):
                break
            self._publish_due()
            wait = _TICK
        # Only now, so that a minion which is late can join for as long as others are working.
        if self._ping_is_over(now):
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

    def _ping_is_over(self, now: float) -> bool:
        return now >= self._last_arrival + self._ping_wait

    def _awaits_ping(self, now: float) -> bool:
        if self.window.closed_because:
            return False
        if now < self._open_until:
            return True
        return bool(self.window.absent) and not self._ping_is_over(now)

    def _take(self, heard: Return | Forwarded) -> None:
        if isinstance(heard, Forwarded):
            if heard.jid == self._ping:
                self._take_syndic(heard)
            return
        # salt-ssh answers for the hosts of its roster, even with an error for one that is down.
        # Such a host has no daemon to refresh, or else that daemon answers too.
        if heard.may_be_ssh and heard.minion not in self.behind_syndics:
            return
        self._last_heard[heard.minion] = self.now()
        if heard.via_peer:
            self.at_peers.add(heard.minion)
        if heard.jid == self._ping:
            self._take_ping(heard)
        elif heard.jid in self._signs:
            self._signs[heard.jid][heard.minion] = heard.ok and bool(heard.value)
        else:
            self._reply(heard)

    def _take_syndic(self, heard: Forwarded) -> None:
        self._last_arrival = self.now()
        # A syndic has a key like a minion's, but runs no job itself.
        self.window.absent.discard(heard.syndic)
        self.window.expect(heard.minions)
        self.syndics.add(heard.syndic)
        self.behind_syndics.update(heard.minions)

    def _take_ping(self, heard: Return) -> None:
        self._last_arrival = self.now()
        if not self._is_question or heard.value is True:
            self.window.arrive(heard.minion)
        elif not heard.value:
            self.window.absent.discard(heard.minion)
        else:
            self.window.turn_away(heard.minion)
            cause = f"it could not say whether it matches the target; see job {heard.jid}"
            self._end(heard.minion, Outcome("failed", cause))

    def _reply(self, reply: Return) -> None:
        """Pass a return on, if the minion still owes one to that job."""
        awaited = self._awaited.get(reply.jid, set())
        if reply.minion in awaited:
            awaited.remove(reply.minion)
            if not awaited:
                del self._awaited[reply.jid]
            self._advance(reply.minion, reply)

    def _advance(self, minion: str, reply: Return | None) -> None:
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
        timer = self.now() + seconds, next(self._timer_numbers), action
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
            limit = job.seconds + (self._answer_wait if job.is_sync else 0)
            silence = f"job {jid} did not return in {limit:g} s"
            self._with_limit.add(jid)
            self._after(limit, lambda: self._give_up(jid, minions, silence))
        if not (job.seconds and job.is_sync):
            self._after(self._first_check, lambda: self._check(jid, minions))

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

        self._after(self._answer_wait, judge)

    def _may_be_busy(self, minion: str, jid: str) -> bool:
        """Tell whether a check that got no answer may have queued behind the job itself."""
        silence = self.now() - self._last_heard[minion]
        is_in_time = jid in self._with_limit or silence < _QUEUED_SECONDS
        return self.plans[minion].queues_jobs and is_in_time

    def _give_up(self, jid: str, minions: Collection[str], silence: str) -> None:
        for minion in sorted(minions):
            self._reply(Return(jid, minion, ok=False, value=None, silence=silence))

    def _end(self, minion: str, outcome: Outcome) -> None:
        self._steps.pop(minion, None)
        self.window.end(minion, outcome)
        self.on_end(minion, outcome)
