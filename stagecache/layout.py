"""How a client finds the daemon of a root."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from stagecache.errors import invalid

# Raised when a client of one release can no longer talk to a daemon of another.
PROTOCOL = 1
PROTOCOL_HEADER, RELEASE_HEADER = "stagecache-protocol", "stagecache-release"
STOPPING = "The daemon is stopping."  # On which a client waits, and starts another.

LOCK = "daemon.lock"
SOCKET = "daemon.sock"
INFO = "daemon.json"
LOG = "daemon.log"
TOKEN = "token"

_LONGEST_SOCKET_PATH = 100


@contextlib.contextmanager
def socket_address(root: Path) -> Iterator[str]:
    """A name for the root's socket that fits the kernel's limit, however deep the root is."""
    if len(os.fsencode(root / SOCKET)) <= _LONGEST_SOCKET_PATH:
        yield str(root / SOCKET)
        return
    if not os.path.isdir("/proc/self/fd"):
        raise invalid(
            f"The path of {root} is too long for a socket.",
            "Set STAGECACHE_ROOT to a shorter path.",
        )
    folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET}"
    finally:
        os.close(folder)
