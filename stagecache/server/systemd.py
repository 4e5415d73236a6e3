"""Telling systemd how the daemon is, by the protocol of sd_notify(3)."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time


class Notifier:
    """Does nothing outside systemd. It takes its variables, so that no worker inherits them."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        period, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        is_watched = period.isdecimal() and pid in ("", str(os.getpid()))
        self._beat_seconds = int(period) / 4e6 if is_watched else 0

    def ready(self, status: str) -> None:
        self._send("READY=1", f"STATUS={status}")

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def keep_beating(self) -> None:
        """From the event loop, so that the beat stops when the loop hangs."""
        if self._beat_seconds:
            self._send("WATCHDOG=1")
            asyncio.get_running_loop().call_later(self._beat_seconds, self.keep_beating)

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        text = "\n".join(line.replace("\n", " ") for line in lines)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as to:
            to.settimeout(1)
            to.sendto(text.encode(errors="replace"), self._address)
