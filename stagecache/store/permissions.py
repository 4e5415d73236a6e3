"""Who may enter a tree. A POSIX ACL names groups that the daemon's user need not be in."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import sys

from stagecache.callers import Readers
from stagecache.errors import StagecacheError
from stagecache.store.disk import Disk

# The kernel's encoding, from linux/posix_acl_xattr.h.
_ATTRIBUTE, _VERSION = "system.posix_acl_access", 2
_OWNER, _OWN_GROUP, _GROUP, _MASK, _OTHERS = 0x01, 0x04, 0x08, 0x10, 0x20
_NO_ID = 0xFFFFFFFF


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
    os.setxattr(folder, _ATTRIBUTE, acl)
