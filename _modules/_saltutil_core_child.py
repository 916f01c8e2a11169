"""Run users' code in a child process, which is killed when the time is up.

A thread would not do. Such code may need a main thread, may swallow whatever is meant to stop it,
and may leave threads and imports behind, which the rest of the job would then run with.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import warnings

# Salt's dunders resolve through this. Under salt-ssh, "contextvars" may be a backport.
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

from salt.exceptions import CommandExecutionError

from ._saltutil_core_data import plain
from ._saltutil_core_deadline import Deadline, Timeout, with_com
from ._saltutil_core_faults import Failure, Fault

log = logging.getLogger(__name__)

T = TypeVar("T")


# A fresh process gets the parent's surroundings, by which Salt tells a proxy from a minion.
_FRESH_PROCESS = """
import sys
sys.path[:] = filter(None, sys.path)  # Nothing is to be imported from the working directory.
import importlib, pickle, types
parent = pickle.load(sys.stdin.buffer)
sys.path[:] = parent["path"]
sys.argv[:] = parent["argv"]
__file__ = parent["script"]
package = sys.modules[parent["package"]] = types.ModuleType(parent["package"])
package.__path__ = [parent["folder"]]
importlib.import_module(parent["module"]).serve_as_fresh_process(parent["log level"])
"""
# In a child process, the pipe to its parent.
_to_parent: IO[bytes] | None = None


def run_apart(
    deadline: Deadline, function: Callable[..., T], *arguments: object, activities: list[str]
) -> T:
    """Call *function*, which is at the top level of a helper, in a child process.

    Its result arrives as ``plain`` data, and so do its *arguments* unless ``can_fork``. The last of
    *activities* says what it does first. All that it announces is added, even if it never returns.
    """
    task = _Task(function, arguments, deadline.left)
    start_child = _forked if can_fork() else _spawned
    try:
        with start_child(task) as pipe:
            result: T = deadline.run(lambda: _listen(pipe, activities), activities[-1])
    except Timeout:
        raise deadline.expired(activities[-1]) from None
    return result


def can_fork() -> bool:
    """Tell whether this job has a process to itself, on a system where forking is safe."""
    own_process = threading.current_thread() is threading.main_thread()
    return own_process and sys.platform not in ("win32", "darwin")


def announce(activity: str) -> None:
    """Tell the parent what this child does next, so that a timeout or a crash can name it."""
    _tell_parent("activity", activity)


# The parent's side of a child process.


class _Task(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[object, ...]
    seconds: float


@contextlib.contextmanager
def _forked(task: _Task) -> Iterator[IO[bytes]]:
    """Fork a child, yield the pipe from it, and kill it afterwards."""
    from_child, to_parent = os.pipe()
    from_parent, to_child = os.pipe()
    with warnings.catch_warnings():
        # Python warns of other threads. Ours only reads the bus, which the child never does.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        os.close(to_child)
        _serve(task, from_parent, to_parent)
    os.close(from_parent)
    os.close(to_parent)
    try:
        yield os.fdopen(from_child, "rb")
    finally:
        _kill(pid)
        os.waitpid(pid, 0)
        os.close(to_child)


@contextlib.contextmanager
def _spawned(task: _Task) -> Iterator[IO[bytes]]:
    """Start a fresh Python, yield the pipe from it, and kill it afterwards."""
    surroundings = {
        "path": sys.path,
        "argv": sys.argv,
        "script": getattr(sys.modules["__main__"], "__file__", ""),
        "package": __package__,
        "folder": os.path.dirname(__file__),
        "module": __name__,
        "log level": logging.root.getEffectiveLevel(),
    }
    portable = task._replace(arguments=plain(task.arguments))
    message = pickle.dumps(plain(surroundings)) + pickle.dumps(portable)
    command = [sys.executable, "-c", _FRESH_PROCESS]
    child: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        child.stdin.write(message)
        child.stdin.flush()
        yield child.stdout
    finally:
        _kill(child.pid)
        child.wait()
        child.stdin.close()


def _listen(pipe: IO[bytes], activities: list[str]) -> Any:
    """Read a child's messages up to its result."""
    with pipe:
        while True:
            try:
                kind, content = pickle.load(pipe)
            except (EOFError, pickle.UnpicklingError):
                raise CommandExecutionError(
                    f"a process crashed while the call waited for {activities[-1]}"
                ) from None
            if kind == "result":
                return content
            if kind == "error":
                raise Failure(content)
            if kind == "activity":
                activities.append(content)
            if kind == "log":
                name, level, text = content
                logging.getLogger(name).log(level, "%s", text)


def _kill(pid: int) -> None:
    """Kill a child, with the commands that it has started."""
    if sys.platform == "win32":
        with contextlib.suppress(OSError):  # It has ended by itself.
            os.kill(pid, signal.SIGTERM)
        return
    with contextlib.suppress(OSError):  # It has no group yet, or nothing is left in that.
        os.killpg(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):  # Another thread has seen it end.
        os.kill(pid, signal.SIGKILL)


# The child's side.


class _LogThroughParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            _tell_parent("log", (record.name, record.levelno, self.format(record)))
        except (TypeError, ValueError):
            self.handleError(record)


def serve_as_fresh_process(log_level: int) -> NoReturn:
    """Do the task that waits on the standard input."""
    # The pipes move out of the way of users' code, which may read and print.
    from_parent = os.dup(0)
    to_parent = os.dup(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 1)
    task = pickle.load(sys.stdin.buffer)
    os.dup2(nowhere, 0)
    logging.root.handlers[:] = [_LogThroughParent()]
    logging.root.setLevel(log_level)
    _serve(task, from_parent, to_parent)


def _serve(task: _Task, from_parent: int, to_parent: int) -> NoReturn:
    global _to_parent
    try:
        _to_parent = os.fdopen(to_parent, "wb")
        _never_outlive(from_parent, task.seconds)
        # Or each search for garbage would go through the parent's objects, and copy their memory.
        gc.freeze()
        with with_com():
            _tell_parent("result", task.function(*task.arguments))
    except CommandExecutionError as exc:
        _tell_parent("error", Failure.of(exc).faults)
    except BaseException as exc:
        _tell_parent("error", [Fault(_explained(exc))])
    finally:
        os._exit(0)


def _never_outlive(from_parent: int, seconds: float) -> None:
    """See to it that this child ends even if its parent is killed."""

    def watch_parent() -> None:
        os.read(from_parent, 1)  # Nothing more is ever sent, so this waits for the parent's end.
        _kill(os.getpid())

    if sys.platform != "win32":
        os.setpgid(0, 0)
        # For code that never lets another thread run. It is later than the parent's own limit.
        if seconds < 2**30:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(math.ceil(seconds) + 1)
    threading.Thread(target=watch_parent, daemon=True).start()


def _explained(exc: BaseException) -> str:
    origin = traceback.extract_tb(exc.__traceback__)[-1].filename
    short = "/".join(origin.split(os.sep)[-2:])
    log.error("A child process of saltutil-wait failed", exc_info=exc)
    # The exception's own text could quote pillar. The system's words for an error cannot.
    if isinstance(exc, OSError) and exc.errno:
        return f"{short} raised {type(exc).__name__}: {os.strerror(exc.errno)}"
    return f"{short} raised {type(exc).__name__}; see the minion log"


def _tell_parent(kind: str, content: object) -> None:
    if _to_parent is not None:
        _to_parent.write(pickle.dumps((kind, plain(content))))
        _to_parent.flush()
