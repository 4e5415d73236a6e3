"""Writable views as they lie in a root, and the room that they take.

Clients and jobs write in them, and a daemon only reads. Whatever is there may be a link or a pipe,
so nothing is followed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

import msgspec

from stagecache.auth.callers import user_name
from stagecache.core.inventory import View
from stagecache.core.layout import CLAIMS, DATA, VIEW_NAME, VIEWS
from stagecache.store.disk import Disk
from stagecache.store.manifest import Cost

NAME = re.compile(VIEW_NAME)
NOTE = "view.json"  # Its time is that at which a copy was complete.
UPPER, SCRATCH, MOUNT = "upper", "work", "mount"  # Of an overlay. A copy is DATA.
_LARGEST_NOTE = 1 << 16
_DEEPEST = 200
_FEW_FILES = 10_000
REST = 20  # After a walk, its figures are trusted for this many times as long as it took.


class Note(msgspec.Struct):
    source: str = ""
    version: str = ""


@dataclass
class Measured:
    view: View
    whole: Cost
    written: Cost  # Since it was made.
    due: float  # For another walk.


def make_folder(root: str, uid: int, disk: Disk) -> str:
    """The folder of a user's views, which no other user may enter."""
    for folder in root, f"{root}/{VIEWS}", f"{root}/{VIEWS}/{uid}":
        with contextlib.suppress(FileExistsError):
            disk.make_folder(folder, 0o700)
            disk.sync(os.path.dirname(folder))
    return folder


def measure(root: str, has_reflinks: bool, earlier: Sequence[Measured]) -> list[Measured]:
    """It walks every view, but for large ones that were just walked. Call it on a thread."""
    found = []
    trusted = {
        each.view.path: each
        for each in earlier
        if each.view.writes and each.whole.inodes > _FEW_FILES and time.monotonic() < each.due
    }
    with contextlib.suppress(OSError):
        for user in sorted(filter(str.isdecimal, os.listdir(f"{root}/{VIEWS}"))):
            folder = f"{root}/{VIEWS}/{user}"
            with contextlib.suppress(OSError), _opened(folder) as descriptor:
                claimed = _claimed(descriptor)
                for name in sorted(filter(NAME.fullmatch, os.listdir(descriptor))):
                    with contextlib.suppress(OSError), _opened(name, descriptor) as view:
                        path = f"{folder}/{name}"
                        each = trusted.get(path) or _measure(view, path, int(user), has_reflinks)
                        each.view.in_use = name in claimed
                        found.append(each)
    return found


def _measure(folder: int, path: str, uid: int, has_reflinks: bool) -> Measured:
    note, made, names, start = Note(), 0, os.listdir(folder), time.monotonic()
    with contextlib.suppress(OSError, ValueError), _opened(NOTE, folder, flags=0) as file:
        note = msgspec.json.decode(os.read(file, _LARGEST_NOTE), type=Note)
        made = os.fstat(file).st_mtime_ns
    size = inodes = new_size = new_inodes = 0
    newest = (top := os.fstat(folder)).st_ctime
    for info in _below(folder, top.st_dev, _DEEPEST):
        size, inodes, newest = size + info.st_blocks * 512, inodes + 1, max(newest, info.st_ctime)
        if info.st_ctime_ns > made:
            new_size, new_inodes = new_size + info.st_blocks * 512, new_inodes + 1
    name, changed = os.path.basename(path), datetime.fromtimestamp(newest, timezone.utc)
    dataset = name.partition("-")[0]
    view = View(name, path, dataset, note.source, note.version, user_name(uid), changed, size)
    if UPPER in names:
        view.kind, view.writes = "overlay", f"{path}/{UPPER}/{DATA}"
    elif DATA in names:
        view.kind, view.writes = "reflink" if has_reflinks else "copy", f"{path}/{DATA}"
    due = start + (time.monotonic() - start) * REST
    return Measured(view, Cost(size, inodes), Cost(new_size, new_inodes), due)


def _below(folder: int, device: int, levels: int) -> Iterator[os.stat_result]:
    for name in os.listdir(folder):
        with contextlib.suppress(OSError):
            info = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if info.st_dev != device:  # A mounted overlay.
                continue
            yield info
            if levels and stat.S_ISDIR(info.st_mode):
                with _opened(name, folder) as inner:
                    yield from _below(inner, device, levels - 1)


def _claimed(folder: int) -> set[str]:
    """The views that a running job has."""
    names = set()
    with contextlib.suppress(OSError), _opened(CLAIMS, folder) as claims:
        for name in (name for name in os.listdir(claims) if name.endswith(".claim")):
            with contextlib.suppress(OSError), _opened(name, claims, flags=0) as claim:
                try:
                    fcntl.flock(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    names.add(name.partition(".")[0])
    return names


@contextlib.contextmanager
def _opened(name: str, folder: int | None = None, flags: int = os.O_DIRECTORY) -> Iterator[int]:
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
