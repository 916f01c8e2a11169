"""The order of one master connection's refreshes, and the policy that each of them follows.

Nothing here does I/O or knows of Salt. The rules:

1. A caller is answered by a refresh that starts after it has asked, never by one in flight.
2. Callers who arrive during a refresh share the next one. Its policy is that of the most careful
   of those who still wait for it.
3. Sharing must cost nobody anything. So a shared refresh that succeeds answers all its callers,
   but one that fails answers only those who would have made it on the same terms. The others get
   a refresh of their own.
4. The next refresh waits for the current one, but no longer than ``PATIENCE``. A request to a
   master that died holds on for minutes, and must not hold up the ones after it is back.
5. So refreshes can overlap. One may store its pillar only if no later one has, and it takes over
   the callers of the earlier ones. A late answer neither undoes a success nor strands a caller.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Collection
from typing import NamedTuple

from . import _saltutil_protocol as protocol
from ._saltutil_protocol import Outcome

# The seconds for which one refresh may hold up the next.
PATIENCE = 5.0


class Mode(enum.IntEnum):
    """How careful a refresh is. Each mode does all that those with lower numbers do."""

    # These two store no pillar. They only compile, so that the master has the live grains again.
    RESEND = 1  # After a job's preview. Like that, it leaves the pillar of "salt -I" as it is.
    REPAIR = 2  # After a refresh that was dropped.
    PLAIN = 3  # As in stock Salt: whatever comes goes live.
    CHECKED = 4  # Broken grains or resources go live too, but somebody is told.
    KEEPING = 5  # Broken grains or a broken pillar do not replace good ones.
    STAGED = (
        6  # Nothing goes live before all of it is known to be good. A waiting call asks for it.
    )


class Policy(NamedTuple):
    """What one caller asks of a refresh."""

    mode: Mode
    force_refresh: bool = False  # These two are the arguments of Salt's method.
    clean_cache: bool = False
    strict: bool = False  # A pillar with errors fails it even if the held one has the same.
    conditions: frozenset[str] = frozenset()  # Compound matches that new data must meet to go live.

    @classmethod
    def merged(cls, policies: Collection[Policy]) -> Policy:
        """Return the policy that does all that any of *policies* asks for."""
        modes, *switches, conditions = zip(*policies, strict=True)
        return cls._make([max(modes), *map(any, switches), frozenset().union(*conditions)])

    def covers(self, other: Policy) -> bool:
        return Policy.merged([self, other]) == self

    @property
    def terms(self) -> Policy:
        """Leave out the two fields that only go past a cache, and so make no refresh fail."""
        return self._replace(force_refresh=False, clean_cache=False)

    @property
    def is_staged(self) -> bool:
        return self.mode == Mode.STAGED


class Waiter(NamedTuple):
    policy: Policy
    answer: Callable[[Outcome], None]
    has_left: Callable[[], bool] = lambda: False  # Its call has timed out, or ended otherwise.


def policy_of(waiters: Collection[Waiter]) -> Policy:
    """Derive a refresh's policy from the callers who still wait for it.

    If all have left, the refresh is still theirs alone, and lands only if it is as they asked.
    """
    present = [waiter for waiter in waiters if not waiter.has_left()]
    return Policy.merged([waiter.policy for waiter in present or waiters])


class Run:
    """One refresh, and those who wait for it."""

    def __init__(self, waiters: list[Waiter]) -> None:
        self.waiters = waiters
        self.began_with = policy_of(waiters)
        self.superseded = False
        self._decided_with = self.began_with

    def policy_now(self) -> Policy:
        """Return the policy to judge the new pillar by. Callers may have left since the start."""
        # It is too late to do more than it began with, for a caller that it has taken over.
        served = [waiter for waiter in self.waiters if self.began_with.covers(waiter.policy)]
        if served:
            self._decided_with = policy_of(served)
        return self._decided_with

    def answers(self, waiter: Waiter, outcome: Outcome) -> bool:
        """Tell whether *outcome* is one that *waiter* could have got from a refresh of its own."""
        if not self.began_with.covers(waiter.policy):
            return False
        if outcome.outcome == protocol.FRESH:
            return True
        return waiter.policy.terms == self.began_with.terms == self._decided_with.terms


class Queue:
    """Calls ``start(run)`` for each refresh. The owner answers with ``claim`` and ``finish``."""

    def __init__(
        self, start: Callable[[Run], object], later: Callable[[float, Callable[[], None]], object]
    ) -> None:
        self._start = start
        self._later = later
        self._arrivals: list[Waiter] = []
        # Callers who get a refresh of their own. No arrival joins them, or it could fail that too.
        self._set_apart: collections.deque[list[Waiter]] = collections.deque()
        self._running: list[Run] = []
        self._blocker: Run | None = None

    @property
    def waiting(self) -> int:
        groups = [self._arrivals, *self._set_apart, *(run.waiters for run in self._running)]
        return sum(map(len, groups))

    def submit(self, waiter: Waiter) -> None:
        self._arrivals.append(waiter)
        self._advance()

    def claim(self, run: Run) -> bool:
        """Tell whether *run* may store the pillar that it has just received."""
        if run.superseded:
            return False
        while self._running[0] is not run:
            earlier = self._running.pop(0)
            earlier.superseded = True
            run.waiters += earlier.waiters
            earlier.waiters = []
        return True

    def finish(self, run: Run, outcome: Outcome) -> None:
        if run.superseded:
            return
        self._running.remove(run)
        unanswered = []
        for waiter in run.waiters:
            if waiter.has_left() or run.answers(waiter, outcome):
                waiter.answer(outcome)
            else:
                unanswered.append(waiter)
        run.waiters = []
        self._give_own_refreshes(unanswered)
        self._unblock(run)

    def _give_own_refreshes(self, waiters: list[Waiter]) -> None:
        by_terms = collections.defaultdict(list)
        # The staged ones go first: if those fail, the minion is still as their callers found it.
        for waiter in sorted(waiters, key=lambda waiter: not waiter.policy.is_staged):
            by_terms[waiter.policy.terms].append(waiter)
        self._set_apart.extend(by_terms.values())

    def _lose_patience(self, run: Run) -> None:
        # A plain refresh reloads code and grains even if no pillar ever comes. This one has not.
        if run.began_with.is_staged:
            held_up = [waiter for waiter in run.waiters if not waiter.policy.is_staged]
            run.waiters = [waiter for waiter in run.waiters if waiter.policy.is_staged]
            self._give_own_refreshes(held_up)
        self._unblock(run)

    def _unblock(self, run: Run) -> None:
        if self._blocker is run:
            self._blocker = None
        self._advance()

    def _advance(self) -> None:
        if self._blocker is not None:
            return
        if self._set_apart:
            run = Run(self._set_apart.popleft())
        elif self._arrivals:
            run = Run(self._arrivals)
            self._arrivals = []
        else:
            return
        self._running.append(run)
        self._blocker = run
        self._later(PATIENCE, lambda: self._lose_patience(run))
        self._start(run)
