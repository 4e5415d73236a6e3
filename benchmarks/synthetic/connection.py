"""Just enough HTTP/1.1: requests with no body, one at a time on each connection."""

import asyncio
from collections.abc import Iterator
from typing import cast

from benchmarks.synthetic.buckets import PERIOD
from benchmarks.synthetic.replies import Service

BYTES_A_SECOND = 80e6


class Connection(asyncio.Protocol):
    def __init__(self, service: Service, latency: float) -> None:
        self._service, self._latency = service, latency
        self._loop = asyncio.get_running_loop()
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if not self._received.endswith(b"\r\n\r\n"):
            return
        method, target, headers = self._received.decode("latin-1").split(" ", 2)
        self._received = b""
        status, headers, length, body = self._service.answer(method, target, headers.lower())
        head = f"HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\n\r\n".encode()
        if method == "HEAD":
            self._loop.call_later(self._latency, self._send, head)
        elif length <= PERIOD:
            self._loop.call_later(self._latency, self._send, b"".join([head, *body]))
        else:
            self._loop.call_later(self._latency, self._stream, head, iter(body))

    def _send(self, data: bytes | memoryview) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _stream(self, block: bytes | memoryview, rest: Iterator[bytes | memoryview]) -> None:
        if self._transport.is_closing():
            return
        pause, following = len(block) / BYTES_A_SECOND, None
        if self._transport.get_write_buffer_size() > PERIOD:
            following = block
        else:
            self._transport.write(block)
            following = next(rest, None)
        if following is not None:
            self._loop.call_later(pause, self._stream, following, rest)
