"""Take each minion through its plan, inside the window. All I/O is behind ``Bus``."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from salt.exceptions import SaltClientError

from ._rollout_arguments import Settings
from ._rollout_plan import Job, Plan, Reply, Served, plan
from ._rollout_window import Outcome, Window

# The longest that a request to stop goes unnoticed.
_TICK = 0.2


class Return(NamedTuple):
    jid: str
    minion: str
    ok: bool
    value: object


class Missing(NamedTuple):
    """A name in a job's target that the master has no key for. It may be behind a syndic."""

    jid: str
    minion: str


class Published(NamedTuple):
    jid: str
    minions: list[str]


class Bus(Protocol):
    def now(self) -> float: ...

    def publish(
        self, target: str | list[str], tgt_type: str, function: str, arguments: dict[str, object]
    ) -> Published:
        """Publish a job, or raise SaltClientError."""

    def receive(self, seconds: float) -> list[Return | Missing]:
        """Return all that has arrived, after waiting up to *seconds* for the first."""


class Patience(NamedTuple):
    """Seconds of silence to allow. ``unexpected`` is for minions that the master cannot list."""

    roll_call: float
    after_timeout: float
    unexpected: float = 0


class _Working(NamedTuple):
    plan: Plan
    deadline: float


class _Awaited(NamedTuple):
    minions: set[str]
    published: float
    timeout: float


class Fleet:
    """One rollout's minions. Making it publishes the roll call, which changes nothing."""

    def __init__(
        self,
        settings: Settings,
        bus: Bus,
        patience: Patience,
        on_end: Callable[[str, Outcome, Window], None],
    ) -> None:
        self._settings, self._bus, self._patience, self._on_end = settings, bus, patience, on_end
        # The minions decide whether they match: the master only guesses, from cached data.
        self._roll_call, expected = bus.publish(settings.target, settings.tgt_type, "test.ping", {})
        self._called = self._last_arrival = bus.now()
        self.window = Window(expected, settings.batch.places(len(expected)), settings.max_failures)
        self._working: dict[str, _Working] = {}
        self._due: list[tuple[str, Job]] = []
        self._awaited: dict[str, _Awaited] = {}
        self._expiries: list[tuple[float, str]] = []

    def run(self, served: Served, interrupted: Callable[[], bool]) -> None:
        """Return once no minion is working and no more will start, or when interrupted."""
        wait = 0.0
        while True:
            # Read the clock first, so that nothing expires whose return is already here.
            now = self._bus.now()
            for each in self._bus.receive(wait):
                if isinstance(each, Return):
                    self._take(each)
                elif each.jid == self._roll_call:
                    self.window.expect(each.minion)
            self._expire(now)
            if interrupted():
                return
            for minion in self.window.admit():
                deadline = self._bus.now() + (self._settings.timeout or math.inf)
                self._working[minion] = _Working(plan(self._settings, served), deadline)
                self._due.append((minion, next(self._working[minion].plan)))
            if not self._working and not self._awaits_roll_call(now):
                break
            self._publish_due()
            wait = _TICK
        # Only now, so that a minion which is late can join for as long as others are working.
        if self._roll_call_is_over(now):
            for minion in sorted(self.window.absent):
                self._end(minion, Outcome("no_answer", "it did not answer a ping"))

    def abandon(self, reason: str) -> None:
        """Start no more minions, and record those that are still working as unfinished."""
        self.window.close(reason)
        jids = {minion: jid for jid, job in self._awaited.items() for minion in job.minions}
        for minion in sorted(self.window.working):
            cause = f"job {jids[minion]} goes on" if minion in jids else "it needs another job"
            self._end(minion, Outcome("unfinished", cause))

    def _roll_call_is_over(self, now: float) -> bool:
        return now >= self._last_arrival + self._patience.roll_call

    def _awaits_roll_call(self, now: float) -> bool:
        if self.window.closed_because:
            return False
        if now < self._called + self._patience.unexpected:
            return True
        return bool(self.window.absent) and not self._roll_call_is_over(now)

    def _take(self, returned: Return) -> None:
        jid, minion = returned.jid, returned.minion
        if jid == self._roll_call:
            self._last_arrival = self._bus.now()
            self.window.arrive(minion)
            return
        job = self._awaited.get(jid)
        if job is None or minion not in job.minions:
            return
        job.minions.remove(minion)
        if not job.minions:
            del self._awaited[jid]
        used_its_time = 0 < job.timeout <= self._bus.now() - job.published
        try:
            following = self._working[minion].plan.send(
                Reply(returned.ok, returned.value, used_its_time)
            )
        except StopIteration as finished:
            self._end(minion, finished.value)
            return
        if self._bus.now() < self._working[minion].deadline:
            self._due.append((minion, following))
        else:
            cause = f"timed out after {self._settings.timeout:g} s, with another job still to run"
            self._end(minion, Outcome("failed", cause))

    def _expire(self, now: float) -> None:
        while self._expiries and self._expiries[0][0] <= now:
            _, jid = heapq.heappop(self._expiries)
            if job := self._awaited.pop(jid, None):
                cause = f"job {jid} did not return in {now - job.published:.0f} s"
                for minion in sorted(job.minions):
                    self._end(minion, Outcome("no_answer", cause))

    def _publish_due(self) -> None:
        """Publish each distinct job once, because every publish goes to every minion."""
        due, self._due = self._due, []
        groups: dict[tuple[str, float], tuple[Job, list[str]]] = {}
        now, limit = self._bus.now(), self._settings.timeout
        for minion, job in due:
            left = self._working[minion].deadline - now
            seconds = min(max(math.ceil(left), 1), limit) if limit else 0
            groups.setdefault((repr(job), seconds), (job, []))[1].append(minion)
        for (_, seconds), (job, minions) in groups.items():
            self._publish(job, minions, seconds * (job.share or 1))

    def _publish(self, job: Job, minions: list[str], timeout: float) -> None:
        arguments = {**job.arguments, **({"timeout": timeout} if job.share else {})}
        started = self._bus.now()
        try:
            jid, _ = self._bus.publish(minions, "list", job.function, arguments)
            cause = "" if jid else "the master no longer has its key"
        except SaltClientError as exc:
            self.window.close("a job could not be published")
            cause = f"its job could not be published: {exc}"
        if cause:
            for minion in minions:
                self._end(minion, Outcome("failed", cause))
            return
        self._awaited[jid] = _Awaited(set(minions), started, timeout)
        if timeout:
            expiry = self._bus.now() + timeout + self._patience.after_timeout
            heapq.heappush(self._expiries, (expiry, jid))

    def _end(self, minion: str, outcome: Outcome) -> None:
        self._working.pop(minion, None)
        self.window.end(minion, outcome)
        self._on_end(minion, outcome, self.window)
