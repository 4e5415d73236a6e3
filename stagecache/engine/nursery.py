"""The process that workers are forked from, so that they share its imports and start at once."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

from stagecache._release import RELEASE
from stagecache.engine.channel import Channel, ChannelClosed
from stagecache.errors import StagecacheError

_SECONDS_WITHOUT_WORKERS = 3
_LONGEST_GREETING = 256


class Nursery:
    """It runs only while there are workers, which end with it. It never sees credentials."""

    def __init__(self) -> None:
        self._orders: socket.socket | None = None
        self._workers = 0
        self._closing: asyncio.TimerHandle | None = None

    async def spawn(self) -> tuple[Channel, Callable[[], None]]:
        """A new worker's channel, and what kills it. Call that once, also if the worker dies."""
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        self._count(+1)
        try:
            with theirs:
                self._order(theirs)
            ours.setblocking(False)
            pid = _pid_in(await loop.sock_recv(ours, _LONGEST_GREETING))
            _, channel = await loop.create_unix_connection(Channel, sock=ours)
        except BaseException:
            ours.close()
            self._count(-1)
            raise

        def kill() -> None:
            try:
                if not channel.closed.is_set():  # Else its id may be another process's by now.
                    os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                pass
            self._count(-1)

        return channel, kill

    def close(self) -> None:
        if self._orders:
            self._orders.close()
            self._orders = None

    def _count(self, change: int) -> None:
        self._workers += change
        if self._closing:
            self._closing.cancel()
        if not self._workers:
            loop = asyncio.get_running_loop()
            self._closing = loop.call_later(_SECONDS_WITHOUT_WORKERS, self.close)

    def _order(self, to_daemon: socket.socket) -> None:
        if not (os.path.exists(sys.executable) and os.path.exists(__file__)):
            raise _reinstalled()
        for _ in range(2):  # It may have been killed since the last order.
            self._orders = self._orders or _start()
            try:
                socket.send_fds(self._orders, [b"+"], [to_daemon.fileno()])
                return
            except ConnectionError:
                self.close()
        raise ChannelClosed


def _start() -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-X", "utf8", "-m", "stagecache.engine.worker"],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            cwd="/",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    threading.Thread(target=process.wait, daemon=True).start()
    return ours


def _pid_in(greeting: bytes) -> int:
    if not greeting:
        raise ChannelClosed
    pid, _, release = greeting.decode().partition(" ")
    if release != RELEASE:
        raise _reinstalled()
    return int(pid)


def _reinstalled() -> StagecacheError:
    return StagecacheError(
        "daemon_unavailable",
        f"stagecache was upgraded or removed while its daemon, of release {RELEASE}, was running.",
        "Run `stagecache stop`, then try again. Leases and unfinished stagings are kept.",
        retryable=False,
    )
