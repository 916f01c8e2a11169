"""A subscription to the minion's event bus that notices when the daemon is gone.

Firing goes through Salt. Reading does not: depending on the release, Salt's subscriber reports a
connection that it does not have, reconnects and loses events, or hangs on a dead daemon.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import salt.transport
import salt.utils
import salt.utils.event
import salt.utils.process
from salt.exceptions import CommandExecutionError, SaltDeserializationError

from . import _saltutil_compat as compat
from . import _saltutil_protocol as protocol
from ._saltutil_child import TICK, Deadline
from ._saltutil_data import EventData, Opts

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    import psutil


Event = tuple[str, EventData]

_WANTED = tuple(f"{tag}{salt.utils.event.TAGEND}".encode() for tag in protocol.TO_JOB)
_GONE = "the minion daemon stopped or restarted during the call; try again once it is up"
_HASH_TYPES = ("sha256", "sha512", "sha384", "sha224", "sha1", "md5")
# How long a closed subscription goes on reading, while the daemon has not yet hung up.
_LINGER = 2.0
# For how long after its start a daemon may still be about to open its bus.
_STARTING = 15.0


class NoDaemon(Exception):
    """No minion daemon runs here."""


class Sender:
    """Fires events over one connection, which 3007 takes 20 ms to make.

    It connects at its first event, so the daemon accepts it after any earlier subscription.
    """

    def __init__(self, opts: Opts) -> None:
        self._bus = salt.utils.event.get_event("minion", opts=opts, listen=False)

    def close(self) -> None:
        self._bus.destroy()

    def send(self, message_id: str, *events: Event) -> bool:
        """Fire events for the hook, which puts *message_id* into its answers."""
        return self.fire((tag, protocol.stamped(data, message_id)) for tag, data in events)

    def fire(self, events: Iterable[Event]) -> bool:
        try:
            return all(self._bus.fire_event(dict(data), tag, timeout=500) for tag, data in events)
        except OSError as exc:
            log.warning("Could not fire an event on the minion's bus: %s", exc)
            return False


def fire(opts: Opts, events: Iterable[Event]) -> bool:
    with contextlib.closing(Sender(opts)) as sender:
        return sender.fire(events)


class Listener:
    """Reads all the time, in a thread, because the daemon drops a subscriber that falls behind.

    It sets ``hash_type`` in *opts* to the one that the daemon runs with.
    """

    def __init__(self, opts: Opts, deadline: Deadline) -> None:
        # Not a SimpleQueue: on Python 3.10, its timed "get" can block for ever.
        self._events: queue.Queue[Event | None] = queue.Queue()
        self._closed_at: float | None = None
        self._socket = _find_bus(opts, deadline)
        pid = _listener_pid(self._socket)
        self._daemon = _running(pid) if pid else None
        threading.Thread(target=self._read_all, daemon=True).start()

    def close(self) -> None:
        # Only our half. If a write of the daemon's failed, it would log a slow subscriber.
        self._closed_at = time.monotonic()
        with contextlib.suppress(OSError):  # The daemon has hung up first.
            self._socket.shutdown(socket.SHUT_WR)

    def watch(self, pid: int) -> None:
        """Take *pid* as the daemon's, unless the system has told which that is."""
        self._daemon = self._daemon or _running(pid)

    def check(self) -> None:
        """Raise if the daemon has died. Its jobs would keep the socket open."""
        if self._daemon is not None and self._daemon != _running(self._daemon.pid):
            raise CommandExecutionError(_GONE)

    def read(self, seconds: float) -> Event | None:
        """Return the next event that is meant for a job, or None after *seconds*."""
        try:
            event = self._events.get(timeout=max(seconds, 0))
        except queue.Empty:
            self.check()
            return None
        if event is None:
            self._events.put(None)
            raise CommandExecutionError(_GONE)
        return event

    def _read_all(self) -> None:
        frames = compat.Frames()
        self._socket.settimeout(TICK)
        try:
            while self._closed_at is None or time.monotonic() < self._closed_at + _LINGER:
                with contextlib.suppress(TimeoutError):
                    chunk = self._socket.recv(1 << 16)
                    if not chunk:
                        return
                    for raw in frames.feed(chunk):
                        if isinstance(raw, bytes) and raw.startswith(_WANTED):
                            self._keep(raw)
        except OSError as exc:
            log.debug("The minion's event bus has closed: %s", exc)
        finally:
            self._socket.close()
            self._events.put(None)

    def _keep(self, raw: bytes) -> None:
        try:
            tag, data = salt.utils.event.SaltEvent.unpack(raw)
        except SaltDeserializationError:
            log.warning("Ignoring an event that cannot be decoded")
            return
        if isinstance(data, dict):
            self._events.put((tag, data))


def _find_bus(opts: Opts, deadline: Deadline) -> socket.socket:
    """Connect to the daemon. Raise ``NoDaemon`` only if nothing shows that one runs."""
    while (sock := _try_hash_types(opts)) is None:
        pid = salt.utils.process.get_pidfile(opts["pidfile"])
        # With --id, salt-call stands for another minion than the one in the pid file.
        other_id = any(word.partition("=")[0] == "--id" for word in sys.argv)
        if pid <= 0 or other_id:
            raise NoDaemon
        daemon = _running(pid)
        # A process that is younger than the file has merely been given the same number.
        if daemon is None or daemon.create_time() > os.path.getmtime(opts["pidfile"]) + 1:
            raise NoDaemon
        if time.time() > daemon.create_time() + _STARTING or not deadline.left:
            raise CommandExecutionError(
                f"the minion daemon runs (pid {pid}), but its event bus is not where the "
                "configuration says; if that was edited, restart the minion"
            )
        time.sleep(deadline.tick)
    return sock


def _try_hash_types(opts: Opts) -> socket.socket | None:
    """The socket is named after a hash of the id, and ``hash_type`` may have been edited."""
    configured = opts["hash_type"]
    hash_types = [configured]
    # A port has no hash in it, and Windows takes 2 s to refuse each connection.
    if opts["ipc_mode"] != "tcp":
        hash_types += _HASH_TYPES
    for hash_type in dict.fromkeys(hash_types):
        opts["hash_type"] = hash_type
        with contextlib.suppress(NoDaemon, ValueError):  # The latter is a hash that FIPS bans.
            sock = _connect(_address(opts))
            # The jobs of a killed daemon keep its socket open, so a connection proves nothing.
            pid = _listener_pid(sock)
            if not pid or _running(pid):
                return sock
            sock.close()
    opts["hash_type"] = configured
    return None


def _address(opts: Opts) -> str | tuple[str, int]:
    """Ask Salt where the minion publishes its events: a socket path, or a host and port."""
    if hasattr(salt.transport, "ipc_publish_server"):
        server = salt.transport.ipc_publish_server("minion", opts)
        server.close()
        address: str | tuple[str, int] = server.pub_path or (server.pub_host, server.pub_port)
        return address
    with salt.utils.event.get_event("minion", opts=opts, listen=False) as event:
        uri: str | int = event.puburi
    if isinstance(uri, int):
        return "127.0.0.1", uri
    return uri


def _sees_processes() -> bool:
    """In a chroot without /proc, every process would look dead."""
    return sys.platform != "linux" or os.path.exists("/proc/self")


def _running(pid: int) -> psutil.Process | None:
    if not _sees_processes():
        return None
    import psutil  # Salt requires it, but salt-ssh does not ship it.

    try:
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process
    except psutil.NoSuchProcess:
        log.debug("No process has the number %d", pid)
    return None


def _connect(address: str | tuple[str, int]) -> socket.socket:
    try:
        if isinstance(address, tuple):
            return socket.create_connection(address, timeout=5)
        os.stat(address)  # For a path too long to be a socket, connect would not say "missing".
        with contextlib.ExitStack() as on_error:
            sock = on_error.enter_context(socket.socket(socket.AF_UNIX))
            sock.settimeout(5)
            sock.connect(address)
            on_error.pop_all()
            return sock
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError) as exc:
        raise NoDaemon from exc
    except OSError as exc:
        raise CommandExecutionError(
            f"cannot connect to the minion daemon's event bus at {address}: {exc}"
        ) from exc


def _listener_pid(sock: socket.socket) -> int:
    """Return the pid that listens behind a Unix socket, or 0 where the system does not tell."""
    if sys.platform != "linux" or sock.family != socket.AF_UNIX or not _sees_processes():
        return 0
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid: int = struct.unpack("3i", credentials)[0]
    return pid
