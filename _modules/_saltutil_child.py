"""Keep a call within its time limit, whatever it waits for.

Salt's request to a dead master cannot be interrupted, and lasts minutes. So such a request runs in
a thread, which is left behind when the time is up: ``Deadline.run``.

Users' code runs in a child process, which is killed when the time is up: ``Tree.run``. A thread
would not do. Such code may need a main thread, may swallow whatever is meant to stop it, and may
leave threads and imports behind, which the rest of the job would then run with.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import copy
import gc
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from _contextvars import copy_context
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

import salt._logging.impl
import salt.config
from salt.exceptions import CommandExecutionError
from salt.loader.lazy import LazyLoader

from . import _saltutil_compat as compat
from ._saltutil_data import Opts, plain
from ._saltutil_errors import Failure, Fault
from ._saltutil_imports import import_from_now_on, renew_imports
from ._saltutil_overlay import copy_opts

log = logging.getLogger(__name__)


if sys.platform == "win32":
    import ctypes

    # The first import prepares its own thread for COM, and that has to be the main one.
    import pythoncom  # noqa: F401

T = TypeVar("T")

# How long a wait goes on before it checks that the other side still lives. Answers end it at once.
TICK = 0.5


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


class Timeout(CommandExecutionError):  # type: ignore[misc]
    """The time is up."""


class Deadline:
    """A limit of *seconds* from now; 0 means none."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._start = time.monotonic()

    def restart(self) -> None:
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

    def run(self, work: Callable[[], T], waiting_for: str) -> T:
        """Do *work* in a thread. It may be left behind, so it must change nothing afterwards."""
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

        # Salt's dunders resolve through this context. It comes from _contextvars, because under
        # salt-ssh "contextvars" may be a backport.
        threading.Thread(target=copy_context().run, args=(target,), daemon=True).start()
        while not concurrent.futures.wait([future], self.tick).done:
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


class Tree:
    """One folder of synced code, at first the live one, and a way to run a function with it.

    Such a function is at the top level of a helper. It takes options and a proxy, and then its own
    arguments. Its result arrives as ``plain`` data.
    """

    def __init__(self, opts: Opts, proxy: object, deadline: Deadline) -> None:
        self.opts = opts
        self.proxy: LazyLoader | None = proxy if isinstance(proxy, LazyLoader) else None
        self.deadline = deadline
        self.folder: str = opts["extension_modules"]
        # A proxy's connection goes along into a fork, but not into a fresh process.
        self.lacks_proxy = self.proxy is not None and not can_fork()
        self.activities: list[str] = []  # All that its child processes have announced.

    @property
    def is_live(self) -> bool:
        return bool(self.folder == self.opts["extension_modules"])

    def at(self, folder: str | None) -> Tree:
        """Return the code in another folder, or with None the live code."""
        other = copy.copy(self)
        other.folder = folder or self.opts["extension_modules"]
        return other

    def run(
        self,
        function: Callable[..., T],
        *arguments: object,
        waiting_for: str,
        meanwhile: Callable[[], None] | None = None,
    ) -> T:
        """Call *function* in a child process that has this code and no other.

        *meanwhile* is called in this process, once the child calls ``let_parent_begin``.
        """
        proxy = None if self.lacks_proxy else self.proxy
        task = _Task(
            _run_in, (self.folder, function, self.opts, proxy, *arguments), self.deadline.left
        )
        self.activities.append(waiting_for)
        result: T = _run_apart(task, self.deadline, self.activities, meanwhile)
        # A grain may hold the path of a synced file, and this folder is about to vanish.
        if not self.is_live and _mentions(result, self.folder):
            result = _replaced(result, self.folder, self.opts["extension_modules"])
        return result

    def run_with_proxy(
        self,
        function: Callable[..., T],
        *arguments: object,
        waiting_for: str,
        meanwhile: Callable[[], None] | None = None,
    ) -> T:
        """Like ``run``. But where a child would lack the proxy, run the live code in a thread."""
        if not self.lacks_proxy:
            return self.run(function, *arguments, waiting_for=waiting_for, meanwhile=meanwhile)
        renew_imports(self.opts)
        if meanwhile is not None:
            meanwhile()
        return self.deadline.run(lambda: function(self.opts, self.proxy, *arguments), waiting_for)


def _mentions(value: object, text: str) -> bool:
    """Search a child's result as a whole. A walk through a large pillar would take seconds."""
    return text.encode(errors="surrogatepass") in pickle.dumps(value)


def _replaced(value: Any, old: str, new: str) -> Any:
    """Replace *old* in every text of a child's result."""
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        rebuild = getattr(value, "_make", type(value))  # A NamedTuple has its own way.
        return rebuild(_replaced(item, old, new) for item in value)
    return value


def _run_in(folder: str, function: Callable[..., T], opts: Opts, *arguments: object) -> T:
    """Make this child process take its synced code from *folder*, and call *function*."""
    # A fresh process has no log filter yet, and its parent's does not know a new pillar's values.
    if opts.get("pillar_mask_output") and compat.RELEASE >= (3008, 7):
        salt._logging.impl.setup_pillar_redacting_filter(opts)
    live = os.path.join(opts["extension_modules"], "")
    new = os.path.join(folder, "")
    import_from_now_on(opts, new)
    own = copy_opts(opts, extension_modules=folder)
    own["utils_dirs"] = [path.replace(live, new) for path in opts["utils_dirs"]]
    salt.config.insert_system_path(own, own["utils_dirs"])
    return function(own, *arguments)


def _run_apart(
    task: _Task, deadline: Deadline, activities: list[str], meanwhile: Callable[[], None] | None
) -> Any:
    """Do *task* in a child process. The last of *activities* says what it does first."""
    start_child = _forked if can_fork() else _spawned
    try:
        with start_child(task) as pipe:
            while True:
                kind, result = deadline.run(lambda: _listen(pipe, activities), activities[-1])
                if kind == "result":
                    break
                if meanwhile is not None:
                    meanwhile()
    except Timeout:
        raise deadline.expired(activities[-1]) from None
    pipe.close()  # Not earlier: that would wait for a thread that is left behind, and still reads.
    return result


def can_fork() -> bool:
    """Tell whether this job has a process to itself, on a system where forking is safe."""
    own_process = threading.current_thread() is threading.main_thread()
    return own_process and sys.platform not in ("win32", "darwin")


def announce(activity: str) -> None:
    """Tell the parent what this child does next, so that a timeout or a crash can name it."""
    _tell_parent("activity", activity)


def let_parent_begin() -> None:
    """Tell the parent that it may now do what it has to do *meanwhile*."""
    _tell_parent("begin", None)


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


def _listen(pipe: IO[bytes], activities: list[str]) -> tuple[str, Any]:
    """Read a child's messages, up to its result or its word that the parent may begin."""
    while True:
        try:
            kind, content = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            raise CommandExecutionError(
                f"a process crashed while the call waited for {activities[-1]}"
            ) from None
        if kind == "error":
            raise Failure(content)
        if kind == "activity":
            activities.append(content)
        elif kind == "log":
            name, level, text = content
            logging.getLogger(name).log(level, "%s", text)
        else:
            return kind, content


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
