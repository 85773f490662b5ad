"""The server of the key-value store through which Paddle's ranks find each other.

Paddle's own listens on every interface, with no setting to change that. This one listens on loopback, and
speaks to Paddle's own client. The commands and replies are the enums of its `tcp_store.h`.
"""

import socketserver
import struct
import threading
from contextlib import suppress

LOOPBACK = "127.0.0.1"
# A client that sets this key sees, from then on, only the keys of the clients that gave it the same value.
GROUP_KEY = "matrix-group"
_ADD, _GET, _CHECK, _SET, _WAIT = range(5)
_STOP_WAIT, _READY, _NOT_READY = range(1, 4)


class StoreServer(socketserver.ThreadingTCPServer):
    """Serves on a free port until the process ends."""

    daemon_threads = True
    request_queue_size = 128  # all ranks connect at once

    def __init__(self) -> None:
        super().__init__((LOOPBACK, 0), _Connection)
        self.values: dict[bytes, bytes] = {}
        self.changed = threading.Condition()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Connection(socketserver.StreamRequestHandler):
    server: StoreServer
    disable_nagle_algorithm = True
    _group = b""

    def handle(self) -> None:
        with suppress(struct.error, ConnectionError):  # the rank has ended
            while True:
                self.wfile.write(self._answer(command=self._number("i"), key=self._group + self._bytes()))

    def _answer(self, command: int, key: bytes) -> bytes:
        values = self.server.values
        changed = self.server.changed
        if command == _ADD:
            amount = self._number("q")
            with changed:
                total = int(values.get(key, 0)) + amount
                self._set(key, str(total).encode())
            return struct.pack("q", total)
        if command == _SET and key.endswith(GROUP_KEY.encode()):
            self._group = self._bytes()
            return b""
        if command == _SET:
            self._set(key, self._bytes())
            return b""
        if command == _GET:
            return struct.pack("N", len(values[key])) + values[key]
        if command == _CHECK:
            return struct.pack("i", _READY if key in values else _NOT_READY)
        if command == _WAIT:
            with changed:
                changed.wait_for(lambda: key in values)
            return struct.pack("i", _STOP_WAIT)
        raise ValueError(f"Paddle's store has no command {command}")

    def _set(self, key: bytes, value: bytes) -> None:
        with self.server.changed:
            self.server.values[key] = value
            self.server.changed.notify_all()

    def _number(self, code: str) -> int:
        return struct.unpack(code, self.rfile.read(struct.calcsize(code)))[0]

    def _bytes(self) -> bytes:
        return self.rfile.read(self._number("N"))
