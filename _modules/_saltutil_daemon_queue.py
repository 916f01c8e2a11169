"""Order the pillar refreshes of one master connection. No I/O and no Salt in here.

1. A request is answered by a run that starts after it, never by one already in flight.
2. Requests that arrive during a run share the next one, with the union of their flags.
3. The next run waits for the current one, but no longer than ``PATIENCE``: a request to a master
   that died holds on for minutes, and must not hold up the ones after the master is back.
4. A run may store its pillar only if no later run has. Storing takes over the waiters of the
   earlier runs, so a late answer can neither undo a success nor leave anyone waiting.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ._saltutil_core_protocol import Outcome

PATIENCE = 5.0

Waiter = Callable[[Outcome], None]


class Run:
    """One refresh, and those who wait for it."""

    def __init__(self) -> None:
        self.flags: set[str] = set()
        self.waiters: list[Waiter] = []
        self.superseded = False


class Queue:
    """Calls ``start(run)`` for each run; the owner answers with ``claim`` and ``finish``."""

    def __init__(
        self, start: Callable[[Run], object], later: Callable[[float, Callable[[], None]], object]
    ) -> None:
        self._start = start
        self._later = later
        self._next = Run()
        self._running: list[Run] = []
        self._blocker: Run | None = None

    @property
    def waiting(self) -> int:
        return sum(len(run.waiters) for run in (*self._running, self._next))

    def submit(self, flags: Iterable[str], waiter: Waiter) -> None:
        self._next.flags.update(flags)
        self._next.waiters.append(waiter)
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
        waiters = run.waiters
        run.waiters = []
        for waiter in waiters:
            waiter(outcome)
        self._unblock(run)

    def _unblock(self, run: Run) -> None:
        if self._blocker is run:
            self._blocker = None
            self._advance()

    def _advance(self) -> None:
        if self._blocker is not None or not self._next.waiters:
            return
        run = self._next
        self._next = Run()
        # This run may end up answering the waiters of those that it overtakes.
        run.flags.update(*(earlier.flags for earlier in self._running))
        self._running.append(run)
        self._blocker = run
        self._later(PATIENCE, lambda: self._unblock(run))
        self._start(run)
