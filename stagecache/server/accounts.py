"""Who is at the other end of a Unix socket, as the kernel tells."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pwd
import socket
import struct
import sys
from typing import NamedTuple

_SO_PEERGROUPS = 59
_UINT = ctypes.c_uint32


class Account(NamedTuple):
    uid: int
    groups: frozenset[int]


def account_of(connection: socket.socket) -> Account:
    if sys.platform == "linux":
        record = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, uid, gid = struct.unpack("iII", record)
        groups = _groups_of_the_process(connection.fileno())
    else:
        user, group, groups = _UINT(), _UINT(), None
        if ctypes.CDLL(None).getpeereid(connection.fileno(), *map(ctypes.byref, (user, group))):
            raise OSError("getpeereid failed")
        uid, gid = user.value, group.value
    return Account(uid, frozenset([gid, *(_listed_groups(uid, gid) if groups is None else groups)]))


def _groups_of_the_process(descriptor: int) -> list[int] | None:
    """Through libc, since Python's getsockopt has room for only 256 groups."""
    size = _UINT(1024)
    for _ in range(2):  # A first try that fails sets the size that is needed.
        groups = (_UINT * (size.value // 4))()
        asked = (descriptor, socket.SOL_SOCKET, _SO_PEERGROUPS, groups, ctypes.byref(size))
        if _LIBC.getsockopt(*asked) == 0:
            return [*groups[: size.value // 4]]
    return None


def _listed_groups(uid: int, gid: int) -> list[int]:
    with contextlib.suppress(KeyError, OSError):
        return os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
    return []


_LIBC = ctypes.CDLL(None)
