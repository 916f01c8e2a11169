"""The signals that ask a rollout to end: Ctrl-C, SIGTERM, and SIGHUP from a dropped terminal."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupt:
    """Takes over the signals on which salt-run would end at once, and say nothing.

    While minions are working, the first signal only sets ``asked``, so that the rollout stops
    at a point where it knows how each of them stands.
    """

    def __init__(self) -> None:
        self.asked = False
        self.at_once = True
        self._is_held_back = False

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Let no signal cut a change to the master's modules short, not even a second one."""
        self._is_held_back = True
        try:
            yield
        finally:
            self._is_held_back = False
        if self.asked and self.at_once:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def handled(self) -> Iterator[Interrupt]:
        with contextlib.ExitStack() as restore:
            # Only the main thread can set handlers, and the reactor runs its runners in others.
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                    if signal.getsignal(number) is not signal.SIG_IGN:
                        former = signal.signal(number, self._handle)
                        restore.callback(signal.signal, number, former)
            yield self

    def _handle(self, number: int, frame: object) -> None:
        again = self.asked
        self.asked = True
        if (again or self.at_once) and not self._is_held_back:
            raise KeyboardInterrupt
