"""One time limit for a whole call, including the parts of Salt that have none."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import salt.loader.context
from salt.exceptions import CommandExecutionError

T = TypeVar("T")

# How long a wait goes on before it checks that the other side still lives. Answers end it at once.
TICK = 0.5
# Three years: the system's timer refuses much more.
_MAX_ALARM = 1e8


class _Alarm(BaseException):
    """Not an Exception, which Salt's loader would log before it carries on."""


class Deadline:
    """A limit of *seconds* from now; 0 means none."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return max(self._seconds - self.elapsed, 0) if self._seconds else math.inf

    @property
    def tick(self) -> float:
        return min(self.left, TICK)

    def expired(self, waiting_for: str) -> CommandExecutionError:
        return CommandExecutionError(
            f"timed out after {self._seconds:g} s waiting for {waiting_for}"
        )

    def run(
        self, work: Callable[[], T], waiting_for: str, check: Callable[[], None] | None = None
    ) -> T:
        """Do *work* in a thread and leave it behind at the deadline, or when *check* raises.

        A request to a dead master cannot be interrupted, and lasts minutes. Work that is left
        behind must therefore change nothing afterwards.
        """
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def target() -> None:
            try:
                # The channels of early 3007 releases expect their thread to have an event loop.
                with contextlib.closing(asyncio.new_event_loop()) as loop:
                    asyncio.set_event_loop(loop)
                    future.set_result(work())
            except BaseException as exc:
                future.set_exception(exc)

        # Salt's dunders resolve through its contextvars: under salt-ssh, ours may be a backport.
        context = salt.loader.context.contextvars.copy_context()
        threading.Thread(target=context.run, args=(target,), daemon=True).start()
        while not concurrent.futures.wait([future], self.tick).done:
            if check is not None:
                check()
            if not self.left:
                raise self.expired(waiting_for)
        return future.result()

    def run_here(self, work: Callable[[], T], waiting_for: str) -> T:
        """Like ``run``, for users' code: that may need the main thread, for signals or asyncio."""
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return self.run(work, waiting_for)
        if self.left > _MAX_ALARM or signal.getitimer(signal.ITIMER_REAL)[0]:  # the caller's own
            return work()

        def ring(*_: object) -> None:
            raise _Alarm

        previous = signal.signal(signal.SIGALRM, ring)
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, max(self.left, 0.001))
                return work()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _Alarm:
            raise self.expired(waiting_for) from None
        finally:
            signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)
