"""Which minion starts when. This file decides, and does no I/O.

The rules:

* A minion takes a place only after it has answered the roll call. One that is down therefore
  holds up nobody, and does not count as a failure of the change.
* At most *places* minions work at a time, and each one that ends frees its place at once.
* A minion that fails or falls silent in its place counts towards *max_failures*.
* Once the window is closed, no minion starts. Those in their places may finish.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

Status = Literal["live", "pending", "failed", "no_answer", "unfinished", "not_tried"]


class Outcome(NamedTuple):
    status: Status
    cause: str = ""
    report: Mapping[str, object] | None = None


class Window:
    def __init__(self, expected: Iterable[str], places: int, max_failures: int | None) -> None:
        self.absent = set(expected)
        self.working: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}
        self.closed_because: str | None = None
        self._known = set(self.absent)
        self._ready: list[str] = []
        self._places, self._max_failures, self._failures = places, max_failures, 0

    @property
    def total(self) -> int:
        return len(self._known)

    def expect(self, minion: str) -> None:
        if minion not in self._known:
            self._known.add(minion)
            self.absent.add(minion)

    def arrive(self, minion: str) -> None:
        """Queue a minion that has answered the roll call, even one that was not expected."""
        self.expect(minion)
        if minion in self.absent:
            self.absent.remove(minion)
            heapq.heappush(self._ready, minion)

    def admit(self) -> list[str]:
        """Fill the free places in the order of the ids, and return the minions that got one."""
        free = 0 if self.closed_because else self._places - len(self.working)
        admitted = [heapq.heappop(self._ready) for _ in range(min(free, len(self._ready)))]
        self.working.update(admitted)
        return admitted

    def end(self, minion: str, outcome: Outcome) -> None:
        self.outcomes[minion] = outcome
        self.absent.discard(minion)
        if minion in self.working:
            self.working.remove(minion)
            self._failures += outcome.status in ("failed", "no_answer")
            if self._failures == self._max_failures:
                self.close(f"max_failures={self._max_failures} was reached")

    def close(self, reason: str) -> None:
        self.closed_because = self.closed_because or reason

    def final_outcomes(self) -> dict[str, Outcome]:
        """Give every minion an outcome. Those without one so far were not tried."""
        return {name: self.outcomes.get(name, Outcome("not_tried")) for name in sorted(self._known)}
