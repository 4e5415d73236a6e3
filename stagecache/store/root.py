"""Locking a folder as a cache root, and saying who may enter what in it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import struct
import sys
from pathlib import Path

from stagecache.auth.callers import Readers
from stagecache.core import layout
from stagecache.core.errors import StagecacheError, invalid
from stagecache.core.layout import TRASH, TREES, WORK
from stagecache.core.mounts import file_system, is_network
from stagecache.store.disk import Disk

FORMAT = 1
CATALOG, INDEX, MIRRORS = "catalog.db", "index.db", "mirrors.json"
DATABASES = {name + end for name in (CATALOG, INDEX) for end in ("", "-wal", "-shm", "-journal")}
# All that a daemon may replace or delete.
_OWN_NAMES = {
    *(layout.SYSTEM, layout.TICKET_KEY, f"{layout.TICKET_KEY}.new"),
    *(TREES, WORK, TRASH, layout.STREAMS, layout.SOCKET, layout.LOG, f"{layout.LOG}.1"),
    *DATABASES,
    *(name + end for name in (MIRRORS, layout.TOKEN, layout.INFO) for end in ("", ".new")),
}
_ELSEWHERE = "Set STAGECACHE_ROOT to a new or empty folder on a local disk."

# The kernel's encoding, from linux/posix_acl_xattr.h.
_ACCESS, _VERSION = "system.posix_acl_access", 2
_OWNER, _OWN_GROUP, _GROUP, _MASK, _OTHERS = 0x01, 0x04, 0x08, 0x10, 0x20
_NO_ID = 0xFFFFFFFF


class RootInUse(StagecacheError):
    pass


def lock_root(root: Path, disk: Disk) -> int:
    """Check the root, lock it, and set it up if it is new. Closing the result unlocks it."""
    kind = file_system(root)
    if is_network(kind):
        raise invalid(
            f"The root {root} is on a network file system ({kind}), where locks and syncs "
            "cannot be trusted and reads are as slow as those that the cache is meant to end.",
            _ELSEWHERE,
        )
    try:
        _adopt_remains(root, disk)
        _check_format(root)
        _make_durably(root, 0o700, disk)
        lock = _lock(root, disk)
        try:
            _set_up(root, disk)
            disk.look_for_reflinks(lock)
        except BaseException:
            os.close(lock)
            raise
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise invalid(f"Cannot use {root} as the root: {error.strerror}.", _ELSEWHERE) from None
    return lock


def open_root_to_users(root: Path, disk: Disk) -> None:
    """Let other users reach the socket."""
    if not layout.is_system(root):
        os.close(disk.open(str(root / layout.SYSTEM), os.O_WRONLY | os.O_CREAT, 0o644))
        disk.sync(str(root))
    for name in (WORK, TRASH):
        disk.chmod(str(root / name), 0o700)
    disk.chmod(str(root), 0o755)


def open_trees_to_users(root: Path, disk: Disk) -> None:
    """Whoever knows a tree's path may try to enter it. Nobody may list them."""
    disk.chmod(str(root / TREES), 0o711)


def _adopt_remains(root: Path, disk: Disk) -> None:
    """`rm -rf` leaves the trees that are mounted read-only, in a folder that is then no root.

    A daemon that was at work meanwhile may have made a database anew.
    """
    with contextlib.suppress(OSError):
        if {*os.listdir(root)} <= {TREES, WORK, TRASH, *DATABASES}:
            trees = os.listdir(root / TREES)
            if trees and all(re.fullmatch(layout.TREE_NAME, tree) for tree in trees):
                disk.save(str(root / layout.MARKER), f"{FORMAT}\n".encode(), 0o644)


def _check_format(root: Path) -> None:
    # Names first: a daemon that starts at the same time writes the marker before any of them.
    names = set(os.listdir(root)) if root.exists() else set()
    if (root / layout.MARKER).exists():
        found = (root / layout.MARKER).read_text(errors="replace").strip()
        if found != str(FORMAT):
            raise invalid(
                f"The root {root} has format {found[:20]}; this release knows format {FORMAT}.",
                "Upgrade stagecache, or set STAGECACHE_ROOT to another folder.",
            )
    elif taken := sorted(names & _OWN_NAMES):
        raise invalid(
            f"{root} is no stagecache root, and already holds {', '.join(taken)}.", _ELSEWHERE
        )


def _make_durably(folder: Path, mode: int, disk: Disk) -> None:
    if not folder.exists():
        _make_durably(folder.parent, 0o777, disk)
        with contextlib.suppress(FileExistsError):
            disk.make_folder(str(folder), mode)
        with contextlib.suppress(PermissionError):  # A shared scratch folder may be unreadable.
            disk.sync(str(folder.parent))


def _lock(root: Path, disk: Disk) -> int:
    lock = disk.open(str(root / layout.LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise RootInUse(
            "in_use",
            f"A daemon is already running for {root}.",
            "Use it, or end it first with `stagecache stop`.",
        ) from None
    return lock


def _set_up(root: Path, disk: Disk) -> None:
    if not (root / layout.MARKER).exists():
        disk.save(str(root / layout.MARKER), f"{FORMAT}\n".encode(), 0o644)
    for name in (TREES, WORK, TRASH):
        with contextlib.suppress(FileExistsError):
            disk.make_folder(str(root / name), 0o700)
    disk.sync(str(root))


def open_to(folder: str, readers: Readers, disk: Disk) -> None:
    """If this fails, the folder is left closed to all but the daemon's user."""
    if not readers:
        if readers is None:
            with contextlib.suppress(OSError):  # An earlier ACL would shut out the daemon's group.
                _set(folder, [(_OWNER, 7, _NO_ID), (_OWN_GROUP, 5, _NO_ID), (_OTHERS, 5, _NO_ID)])
        return disk.chmod(folder, 0o755 if readers is None else 0o700)
    entries = [(_OWNER, 7, _NO_ID), (_OWN_GROUP, 0, _NO_ID)]
    entries += [(_GROUP, 5, group) for group in sorted(readers)]
    entries += [(_MASK, 5, _NO_ID), (_OTHERS, 0, _NO_ID)]
    try:
        _set(folder, entries)
    except OSError as error:
        disk.chmod(folder, 0o700)
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise
        raise StagecacheError(
            "not_allowed",
            "The source is limited to a group, and the cache's disk takes no POSIX ACL for it.",
            "An admin can move the root to ext4 or XFS. Or pass --user for a daemon of your own.",
        ) from None


def _set(folder: str, entries: list[tuple[int, int, int]]) -> None:
    if sys.platform != "linux":
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
    acl = struct.pack("<I", _VERSION) + b"".join(struct.pack("<HHI", *e) for e in entries)
    os.setxattr(folder, _ACCESS, acl)
