"""A TCP relay in front of a master's request port, which can hold a pillar on its way back.

A gate inside the pillar would block a master worker, and Salt deals unrelated requests to a
blocked worker too. Held here, a pillar is compiled and late, and nothing else is affected.
"""

import contextlib
import socket
import threading

# A pillar reply is encrypted, but travels under this plain msgpack key.
PILLAR_REPLY = b"\xa6pillar"


class Gate:
    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()

    def reached(self):
        assert self._reached.wait(60), "no pillar came to the gate"

    def open(self):
        self._open.set()

    def _pass(self):
        self._reached.set()
        self._open.wait()


class Relay:
    def __init__(self, address, upstream):
        self.address, self._upstream = address, upstream
        self._armed, self._gates, self._sockets = [], [], set()
        self._lock = threading.Lock()

    def hold(self):
        """Return a gate for the next pillar that no earlier gate takes."""
        gate = Gate()
        with self._lock:
            self._armed.append(gate)
            self._gates.append(gate)
        return gate

    def open_gates(self):
        """Open them all, and tell whether there were any."""
        with self._lock:
            any_gates = bool(self._gates)
            self._armed.clear()
            while self._gates:
                self._gates.pop().open()
        return any_gates

    def start(self):
        listener = socket.create_server(self.address)
        self._sockets.add(listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def stop(self):
        self._hang_up(*self._sockets.copy())
        self.open_gates()

    def _hang_up(self, *sockets):
        for sock in sockets:
            self._sockets.discard(sock)
            with contextlib.suppress(OSError):  # the other direction got there first
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        while True:
            try:
                client, _ = listener.accept()
            except OSError:  # stopped
                listener.close()
                return
            try:
                server = socket.create_connection(self._upstream)
            except OSError:
                client.close()
                continue
            self._sockets.update((client, server))
            for sock in (client, server):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for pair in ((client, server, False), (server, client, True)):
                threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink, from_master):
        with contextlib.suppress(OSError):  # either end may hang up at any time
            while chunk := source.recv(1 << 16):
                if from_master and PILLAR_REPLY in chunk:
                    with self._lock:
                        gate = self._armed.pop(0) if self._armed else None
                    if gate:
                        gate._pass()
                sink.sendall(chunk)
        self._hang_up(source, sink)
        source.close()
