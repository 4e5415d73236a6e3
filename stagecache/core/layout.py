"""What clients, the daemon and its workers agree on: the release, and the names in a root."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from stagecache.core.errors import invalid

RELEASE = "0.2.0"

# Raised when a client of one release can no longer talk to a daemon of another.
PROTOCOL = 2
PROTOCOL_HEADER, RELEASE_HEADER = "stagecache-protocol", "stagecache-release"
WRITES_HEADER = "stagecache-writes-trees"  # 1 or 0: see Caller.
LACKS_THE_LOCK = 428  # The status of a reply on which a client sends its lock, and asks again.
LARGEST_LOCK = 512 << 20
STOPPING = "The daemon is stopping."  # On which a client waits, and starts another.
STOP_REFUSED = (
    "No client stops the system daemon.",
    "An admin can, with `systemctl stop stagecache` or SIGTERM.",
)

TREES, WORK, TRASH, KEPT = "trees", "work", "trash", "kept"
STREAMS = "streams"
VIEWS, OUTPUTS = "views", "outputs"
_VERSION_ID = "[0-9a-f]{12}-[0-9a-f]{12}"  # It begins with its dataset's id.
TREE_NAME = rf"{_VERSION_ID}(?:-\d+)?"
# Of a folder in views/UID. It begins with the id of the version that it shows.
VIEW_NAME = rf"({_VERSION_ID})(-\d{{1,9}})?(\.removing)?"
CLAIMS = ".stagecache-claims"  # In a folder of copies or views.
DATA = "data"  # In a tree's folder: the staged path.
MARKER = "stagecache-format"
LOCK = "daemon.lock"
SOCKET = "daemon.sock"
INFO = "daemon.json"
LOG = "daemon.log"
TOKEN = "token"
TICKET_KEY = "tickets.key"
SYSTEM = "system-daemon"  # Marks a root whose daemon no client starts, or hands credentials.
PARTIAL = ".partial"  # At a destination, it ends the name of a file while that is written.

SYSTEM_CONFIG = Path("/etc/stagecache/config.toml")
SYSTEM_ROOT = Path("/var/cache/stagecache")

# On Linux /dev/fd is a link that init makes, and a bare /dev lacks it.
DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"

_LONGEST_SOCKET_PATH = 100


def signpost() -> Path:
    """A link to the system daemon's root."""
    return Path(os.environ.get("STAGECACHE_RUNTIME_DIR") or "/run/stagecache", "root")


def offered_root() -> Path | None:
    try:
        return Path(os.readlink(signpost()))
    except OSError:
        return None


def is_system(root: Path) -> bool:
    return os.path.exists(root / SYSTEM)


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
