"""One time limit for a whole call.

Salt's request to a dead master cannot be interrupted, and lasts minutes. So such a request runs in
a thread, which is left behind when the time is up. Users' code runs in ``core_child`` instead.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import math
import sys
import threading
import time
from _contextvars import copy_context
from collections.abc import Callable, Iterator
from typing import TypeVar

from salt.exceptions import CommandExecutionError

if sys.platform == "win32":
    import ctypes

    # The first import prepares its own thread for COM, and that has to be the main one.
    import pythoncom  # noqa: F401

T = TypeVar("T")

# How long a wait goes on before it checks that the other side still lives. Answers end it at once.
TICK = 0.5


class Timeout(CommandExecutionError):  # type: ignore[misc]
    """The time is up."""


class Deadline:
    """A limit of *seconds* from now; 0 means none."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        if not self._seconds:
            return math.inf
        return max(self._seconds - self.elapsed, 0)

    @property
    def tick(self) -> float:
        return min(self.left, TICK)

    def expired(self, waiting_for: str) -> Timeout:
        return Timeout(f"timed out after {self._seconds:g} s waiting for {waiting_for}")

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
                with contextlib.closing(asyncio.new_event_loop()) as loop, with_com():
                    asyncio.set_event_loop(loop)
                    result = work()
                future.set_result(result)
            except BaseException as exc:
                future.set_exception(exc)

        threading.Thread(target=copy_context().run, args=(target,), daemon=True).start()
        while not concurrent.futures.wait([future], self.tick).done:
            if check is not None:
                check()
            if not self.left:
                raise self.expired(waiting_for)
        return future.result()


@contextlib.contextmanager
def with_com() -> Iterator[None]:
    """Let users' code call COM here, as it can in a job's main thread on Windows."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            # Not through pythoncom, which does not count these calls in a main thread. There,
            # Salt's own grains would turn COM off as they end.
            ctypes.oledll.ole32.CoInitialize(None)
            stack.callback(ctypes.windll.ole32.CoUninitialize)
        yield
