"""One time limit for a whole call, including the parts of Salt that have none."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import warnings

# Salt's dunders resolve through this. Under salt-ssh, "contextvars" may be a backport.
from _contextvars import copy_context
from collections.abc import Callable
from typing import NoReturn, TypeVar

from salt.exceptions import CommandExecutionError

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long a wait goes on before it checks that the other side still lives. Answers end it at once.
TICK = 0.5


def can_fork() -> bool:
    """Tell whether this job has a process to itself, on a system where forking is safe."""
    own_process = threading.current_thread() is threading.main_thread()
    return own_process and sys.platform not in ("win32", "darwin")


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

        threading.Thread(target=copy_context().run, args=(target,), daemon=True).start()
        while not concurrent.futures.wait([future], self.tick).done:
            if check is not None:
                check()
            if not self.left:
                raise self.expired(waiting_for)
        return future.result()

    def run_apart(self, work: Callable[[], T], waiting_for: str) -> T:
        """Like ``run``, for users' code: in a child process where possible, else in a thread.

        Such code may need a main thread, and may swallow any signal or exception that is meant
        to stop it. A child process gives it the one, and can be killed regardless of the other.
        """
        if not can_fork():
            return self.run(work, waiting_for)
        reader, writer = multiprocessing.connection.Pipe(duplex=False)
        with warnings.catch_warnings():
            # Python warns of other threads. Ours only reads the bus, which the child never does.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            _serve_parent(work, writer.send)
        writer.close()
        try:
            while not reader.poll(self.tick):
                if not self.left:
                    raise self.expired(waiting_for)
            result: T | CommandExecutionError = reader.recv()
        except EOFError:
            raise CommandExecutionError(
                f"a process crashed while the call waited for {waiting_for}; see the minion log"
            ) from None
        finally:
            reader.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if isinstance(result, CommandExecutionError):
            raise result
        return result


def _serve_parent(work: Callable[[], object], send: Callable[[object], None]) -> NoReturn:
    try:
        try:
            send(work())
        except CommandExecutionError as exc:
            send(CommandExecutionError(str(exc)))
    except BaseException:
        log.exception("A child process of saltutil-wait failed")
    finally:
        os._exit(0)
