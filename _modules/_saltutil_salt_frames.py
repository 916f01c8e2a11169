"""The framing of events on the minion's bus, which differs between releases of Salt."""

from __future__ import annotations

import salt.utils.msgpack


class Frames:
    """Cut a byte stream into events. Some releases put a length before each msgpack frame."""

    def __init__(self) -> None:
        self._prefixed: bool | None = None
        self._buffer = bytearray()
        self._unpacker = salt.utils.msgpack.Unpacker(raw=True)

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._prefixed is None:
            self._prefixed = chunk[0] < 0x80  # A frame is a map, and those start at 0x80.
        if self._prefixed:
            self._buffer += chunk
            while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:4], "big")):
                self._unpacker.feed(self._buffer[4:end])
                del self._buffer[:end]
        else:
            self._unpacker.feed(chunk)
        return [frame[b"body"] for frame in self._unpacker]
