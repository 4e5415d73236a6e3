"""JSON messages over TCP, between two processes that know one secret. Signed, not encrypted."""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import socket
import threading
from typing import Any

_GREETING_SECONDS = 20
_NONCE_BYTES = 16
_LONGEST_MESSAGE = 16 << 20
# A node that loses power closes nothing. These give it up after a minute of silence.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}


class Line:
    """Everything raises OSError if the other end is gone, or does not know the secret."""

    def __init__(self, connection: socket.socket, secret: str, accepted: bool) -> None:
        self._socket, self._reader = connection, connection.makefile("rb")
        self._sending = threading.Lock()
        self._sent = self._received = 0
        try:
            self.own_address = _plain(connection.getsockname()[0])
            self.other_address = _plain(connection.getpeername()[0])
            self._tune()
            self._greet(secret.encode(), accepted)
        except BaseException:
            self.close()
            raise

    def send(self, message: object) -> None:
        text = json.dumps(message).encode()
        with self._sending:
            self._socket.sendall(b"%b %b\n" % (_signature(self._own_key, self._sent, text), text))
            self._sent += 1

    def receive(self) -> Any:
        line = self._reader.readline(_LONGEST_MESSAGE)
        if not line.endswith(b"\n"):
            raise ConnectionError("The connection was closed")
        signature, _, text = line[:-1].partition(b" ")
        if not hmac.compare_digest(signature, _signature(self._other_key, self._received, text)):
            raise ConnectionError("What answers there does not belong to this job step")
        self._received += 1
        return json.loads(text)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is receiving.
        self._reader.close()
        self._socket.close()

    def _tune(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {"TCP_NODELAY": 1, **_KEEPALIVE}.items():
            if hasattr(socket, name):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def _greet(self, secret: bytes, accepted: bool) -> None:
        """Each direction of each connection gets its own key, so no message can be used twice."""
        self._socket.settimeout(_GREETING_SECONDS)
        self._socket.sendall(own := os.urandom(_NONCE_BYTES))
        other = self._reader.read(_NONCE_BYTES)
        self._own_key = hmac.digest(secret, bytes([accepted]) + own + other, "sha256")
        self._other_key = hmac.digest(secret, bytes([not accepted]) + other + own, "sha256")
        self.send("hello")
        self.receive()
        self._socket.settimeout(None)


def _signature(key: bytes, number: int, text: bytes) -> bytes:
    return hmac.digest(key, b"%d %b" % (number, text), "sha256").hex().encode()


def _plain(address: str) -> str:
    return address.removeprefix("::ffff:")
