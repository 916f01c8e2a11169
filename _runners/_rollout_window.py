"""Which minion starts when.

* A minion takes a place only after it has answered the ping. One that is down therefore
  holds up nobody, and does not count as a failure of the change.
* At most ``batch`` minions work at a time, and each one that ends frees its place at once. A
  percentage is of those that have answered.
* A minion that fails or falls silent in its place counts towards ``max_failures``.
* Once the window is closed, no minion starts. Those in their places may finish.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection

from ._rollout_arguments import Share
from ._rollout_steps import MinionOutcome


class Window:
    def __init__(self, batch: Share, max_failures: int | None) -> None:
        self.absent: set[str] = set()
        self.working: set[str] = set()
        self.outcomes: dict[str, MinionOutcome] = {}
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

    def end(self, minion: str, outcome: MinionOutcome) -> None:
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

    def final_outcomes(self) -> dict[str, MinionOutcome]:
        """Give every minion an outcome. Those without one so far were not tried."""
        known = sorted(self.absent | self._answered)
        return {name: self.outcomes.get(name, MinionOutcome("not_tried")) for name in known}
