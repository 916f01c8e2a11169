"""Job side: a subscription to the minion's event bus that notices when the daemon is gone.

Firing goes through Salt. Reading does not: depending on the release, Salt's subscriber reports a
connection that it does not have, reconnects and loses events, or hangs on a dead daemon.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import socket
import struct
import sys
import time
from collections.abc import Iterable
from typing import Any

import salt.utils.event
import salt.utils.msgpack
from salt.exceptions import CommandExecutionError, SaltDeserializationError

from . import _saltutil_protocol as protocol
from ._saltutil_protocol import Message
from ._saltutil_salt import bus_address

log = logging.getLogger(__name__)

_WANTED = tuple(f"{tag}{salt.utils.event.TAGEND}".encode() for tag in protocol.TO_JOB)
_GONE = "the minion daemon stopped or restarted during the call; try again once it is up"


class NoDaemon(Exception):
    """Nothing listens on the minion's event bus."""


def fire(opts: Any, events: Iterable[tuple[str, Message]]) -> bool:
    """Fire *events* in order. A fresh connection is accepted after any earlier subscription."""
    try:
        with salt.utils.event.get_event("minion", opts=opts, listen=False) as bus:
            return all(bus.fire_event(dict(data), tag, timeout=500) for tag, data in events)
    except OSError as exc:
        log.warning("Could not fire an event on the minion's bus: %s", exc)
        return False


class Frames:
    """Cut a byte stream into events. Some releases put a length before each msgpack frame."""

    def __init__(self) -> None:
        self._prefixed: bool | None = None
        self._buffer = bytearray()
        self._unpacker = salt.utils.msgpack.Unpacker(raw=True)

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._prefixed is None:
            self._prefixed = chunk[0] < 0x80  # a frame is a map, and msgpack's start at 0x80
        if self._prefixed:
            self._buffer += chunk
            while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:4], "big")):
                self._unpacker.feed(self._buffer[4:end])
                del self._buffer[:end]
        else:
            self._unpacker.feed(chunk)
        return [frame[b"body"] for frame in self._unpacker]


class Subscription:
    def __init__(self, opts: Any) -> None:
        self._frames = Frames()
        self._events: collections.deque[tuple[str, Message]] = collections.deque()
        self._daemon: Any = None
        self._socket = _connect(bus_address(opts))
        # The jobs of a killed daemon keep its socket open, so a connection alone proves nothing.
        pid = _listener_pid(self._socket)
        if pid and not self.watch(pid):
            self.close()
            raise NoDaemon

    def close(self) -> None:
        self._socket.close()

    def watch(self, pid: int) -> bool:
        """Take *pid* as the daemon's, unless one is known. Tell whether the daemon runs."""
        import psutil  # Salt requires it, but salt-ssh does not ship it

        if self._daemon is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._daemon = psutil.Process(pid)
        try:
            return bool(
                self._daemon
                and self._daemon.is_running()
                and self._daemon.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.NoSuchProcess:
            return False

    def check(self) -> None:
        """Raise if the daemon has died."""
        if self._daemon is not None and not self.watch(self._daemon.pid):
            raise CommandExecutionError(_GONE)

    def read(self, seconds: float) -> tuple[str, Message] | None:
        """Return the next event that is meant for a job, or None after *seconds*."""
        until = time.monotonic() + seconds
        while not self._events:
            chunk = self._receive(until - time.monotonic())
            if chunk is None:
                self.check()
                return None
            for raw in self._frames.feed(chunk):
                if isinstance(raw, bytes) and raw.startswith(_WANTED):
                    self._keep(raw)
        return self._events.popleft()

    def _receive(self, seconds: float) -> bytes | None:
        if seconds <= 0:
            return None
        self._socket.settimeout(seconds)
        try:
            chunk = self._socket.recv(1 << 16)
        except TimeoutError:
            return None
        except OSError as exc:
            raise CommandExecutionError(_GONE) from exc
        if not chunk:
            raise CommandExecutionError(_GONE)
        return chunk

    def _keep(self, raw: bytes) -> None:
        try:
            tag, data = salt.utils.event.SaltEvent.unpack(raw)
        except SaltDeserializationError:
            log.warning("Ignoring an event that cannot be decoded")
            return
        if isinstance(data, dict):
            self._events.append((tag, data))


def _connect(address: str | tuple[str, int]) -> socket.socket:
    try:
        if isinstance(address, tuple):
            return socket.create_connection(address, timeout=5)
        os.stat(address)  # for a path too long to be a socket, connect would not say "missing"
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
    if sys.platform != "linux" or sock.family != socket.AF_UNIX:
        return 0
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid: int = struct.unpack("3i", credentials)[0]
    return pid
