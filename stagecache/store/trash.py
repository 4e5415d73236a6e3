"""Emptying the trash. What a job wrote into a tree is not deleted: it moves to kept/, for good."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from stagecache.auth.callers import user_name
from stagecache.core.files import RECORDS, Record
from stagecache.core.inventory import Kept
from stagecache.core.layout import DATA, KEPT
from stagecache.core.model import moment
from stagecache.store import readonly
from stagecache.store.disk import Disk
from stagecache.store.inspection import end_of_own_changes, fault_of, is_untouched
from stagecache.store.leases import LEASE_NAME
from stagecache.store.manifest import (
    EXTRAS,
    MANIFEST,
    BrokenManifest,
    Cost,
    Tree,
    blocks,
    open_tree,
    read_header,
)
from stagecache.store.sharing import is_mark
from stagecache.store.versions import VersionStore, worth_a_look

T = TypeVar("T")

log = logging.getLogger(__name__)

OF_AN_OUTPUT = "output-"  # Begins its name in the trash, and its key in the ledger of space.
_NOTE = "stagecache-kept.json"
_TRIES_TO_UNMOUNT = 100  # Without the right, it waits for the guard.
# An unlink mostly waits for the disk: to read the inode, and to discard the blocks.
_THREADS = 8
_BATCH_FILES, _BATCH_BYTES = 128, 16 << 20
_DELETIONS_AT_ONCE = 2  # They take turns step by step, and leave the loop's other threads free.
_HASHED_IN_AN_UNLINK = 20_000  # Bytes.

# A file's path and size. With a record, it is deleted only if it still matches that.
_File = tuple[str, int, Record | None]


@dataclass(eq=False)
class Deletion:
    """A folder in the trash. It was a workspace, unless it has a tree."""

    path: str
    cost: Cost | None  # Until it is measured. A tree's includes the files that it shares.
    tree: Tree | None = None
    relatives: Sequence[Tree] = ()  # They may have hard links to its files.
    is_resumed: bool = False  # An earlier daemon began it.
    gone: Cost = field(default_factory=Cost)  # The files whose last link is known to be gone.
    task: asyncio.Task[str | None] = field(init=False)  # Its result is where files were kept.


class Trash:
    """Deletes on threads, in short steps, so that its progress can be counted and waited for."""

    def __init__(self, store: VersionStore, on_deleted: Callable[[], None]) -> None:
        self._store, self._on_deleted = store, on_deleted
        self.deletions: list[Deletion] = []  # Those under way, the oldest first.
        self._evicted: WeakKeyDictionary[Tree, asyncio.Task[str | None]] = WeakKeyDictionary()
        self._turns = asyncio.Semaphore(_DELETIONS_AT_ONCE)
        self._stepped = asyncio.Event()
        for path in store.trash():
            tree = _tree_in(path)
            deletion = self.add_tree(path, tree) if tree else self.add(Deletion(path, None))
            deletion.is_resumed = True

    def add_tree(self, path: str, tree: Tree) -> Deletion:
        relatives = worth_a_look(self._store.relatives(tree), tree.header.files)
        deletion = self.add(Deletion(path, tree.header.cost, tree, relatives))
        self._evicted[tree] = deletion.task
        return deletion

    def add(self, deletion: Deletion) -> Deletion:
        lineage = _lineage(deletion)
        earlier = [each.task for each in self.deletions if lineage & _lineage(each)]
        deletion.task = asyncio.create_task(self._delete(deletion, earlier))
        self.deletions.append(deletion)
        return deletion

    async def progress(self) -> None:
        """Returns when a deletion has made a step, or has ended. One must be under way."""
        await self._stepped.wait()

    async def emptied(self) -> None:
        while self.deletions:
            await self.progress()

    async def kept_from(self, tree: Tree) -> str | None:
        """Where the files are that a job wrote into an evicted tree, once that is deleted."""
        return await asyncio.shield(self._evicted[tree]) if tree in self._evicted else None

    async def done_with(self, tree: Tree) -> None:
        """Wait while links to its files are deleted, if that is quicker than hashing it anew."""
        worth = tree.header.files + tree.header.bytes // _HASHED_IN_AN_UNLINK
        for each in [*self.deletions]:
            if each.tree and tree in each.relatives and each.tree.header.files <= 2 * worth:
                await asyncio.wait([each.task])

    def as_it_lies(self, tree: Tree) -> Tree:
        return next((replace(tree, folder=d.path) for d in self.deletions if d.tree is tree), tree)

    async def _delete(self, deletion: Deletion, earlier: list[asyncio.Task[Any]]) -> str | None:
        """Trees that share files go one by one, since the last link decides what is kept."""
        store, path, kept = self._store, deletion.path, None
        try:
            await store.sync_renames()
            if deletion.cost is None:
                deletion.cost = await self._step(measure_folder, path)
            if earlier:
                await asyncio.wait(earlier)
            # Unlinking gives shared files a new ctime, which would have them all hashed again.
            untouched = [other for other in deletion.relatives if await self._is_untouched(other)]
            steps = self._steps(deletion)
            while (gone := await self._step(next, steps, None)) is not None:
                deletion.gone += gone
            if _is_a_tree(path):
                kept = await self._step(_delete_or_keep_the_rest, path, store.disk)
            if untouched:
                store.mark_untouched(untouched, await self._step(end_of_own_changes))
        except (OSError, RuntimeError) as error:  # The latter if the system refuses a thread.
            log.warning("Cannot delete %s: %s", path, error)
        finally:
            self.deletions.remove(deletion)
            if deletion.cost != Cost():
                self._on_deleted()
            self._tell_of_progress()
        if kept:
            log.warning("What a job wrote into an evicted tree is kept in %s", kept)
        return kept

    async def _step(self, function: Callable[..., T], *arguments: object) -> T:
        async with self._turns:
            result = await asyncio.to_thread(function, *arguments)
        self._tell_of_progress()
        return result

    def _tell_of_progress(self) -> None:
        self._stepped.set()
        self._stepped.clear()

    async def _is_untouched(self, tree: Tree) -> bool:
        lying = self.as_it_lies(tree)
        if await self._step(is_untouched, lying):
            return True
        is_evicted_meanwhile = self.as_it_lies(tree).folder != lying.folder
        return is_evicted_meanwhile and await self._step(is_untouched, self.as_it_lies(tree))

    def _steps(self, deletion: Deletion) -> Iterator[Cost]:
        path, disk = deletion.path, self._store.disk
        if _is_a_tree(path):
            _unmount(path, self._store.root)
            checked_ns = deletion.tree.checked_ns if deletion.tree else 0
            yield from _delete_files(_recorded_files(path, disk), checked_ns, disk)
        elif os.path.basename(path).startswith(OF_AN_OUTPUT):
            shutil.rmtree(path)  # Its user may swap a folder for a link, which this withstands.
        else:
            yield from _delete_files(_all_files(path, disk), 0, disk)
            disk.remove(path)


def measure_folder(top: str) -> Cost:
    """What deleting a folder would free."""
    size = inodes = 0
    links: Counter[int] = Counter()
    for folder, _, files in os.walk(top):
        for path in (folder, *(f"{folder}/{name}" for name in files)):
            with contextlib.suppress(OSError):
                info = os.lstat(path)
                if info.st_nlink > 1:
                    links[info.st_ino] += 1
                if path is folder or info.st_nlink in (1, links[info.st_ino]):
                    size += info.st_blocks * 512
                    inodes += 1
    return Cost(size, inodes)


def kept_in(root: str) -> list[Kept]:
    """It walks every folder, since their owners take files away. Call it on a thread."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(f"{root}/{KEPT}")):
            folder = f"{root}/{KEPT}/{name}"
            try:
                with open(f"{folder}/{_NOTE}", "rb") as note:
                    source = str(json.load(note)["source"])
            except (OSError, ValueError, KeyError, TypeError):
                source = ""
            if files := [*_files_in(folder)]:
                size, newest = sum(f.st_size for f in files), max(files, key=lambda f: f.st_ctime)
                facts = (len(files), size, user_name(newest.st_uid), moment(newest.st_ctime))
                found.append(Kept(folder, name.partition("-")[0], source, *facts))
    return found


def _files_in(top: str) -> Iterator[os.stat_result]:
    for folder, folders, files in os.walk(top):
        for name in {*folders, *files} - ({_NOTE, MANIFEST} if folder == top else set()):
            with contextlib.suppress(OSError):
                if not stat.S_ISDIR((info := os.lstat(f"{folder}/{name}")).st_mode):
                    yield info


def _is_a_tree(path: str) -> bool:
    """Or else it was a workspace, into which no job has written."""
    return "." in os.path.basename(path)


def _tree_in(path: str) -> Tree | None:
    if _is_a_tree(path):
        with contextlib.suppress(BrokenManifest):
            tree = open_tree(path)
            return replace(tree, checked_ns=int(tree.header.created * 1e9))
    return None


def _lineage(deletion: Deletion) -> set[str]:
    trees = [deletion.tree] if deletion.tree else deletion.relatives
    return {name for tree in trees for name in tree.header.lineage}


def _unmount(folder: str, root: str) -> None:
    for _ in range(_TRIES_TO_UNMOUNT):
        readonly.unprotect(folder)
        if readonly.can_protect() or folder not in readonly.protected_trees(root):
            return
        time.sleep(0.1)


def _delete_files(files: Iterator[_File], checked_ns: int, disk: Disk) -> Iterator[Cost]:
    """Each step deletes a batch on every thread, and yields what has lost its last link."""

    def delete(batch: list[_File]) -> Cost:
        size = inodes = 0
        for path, length, record in batch:
            try:
                info = os.lstat(path)
                if record is None or _is_own(path, info, record, checked_ns):
                    disk.unlink(path)
                if info.st_nlink > 1:
                    continue
            except FileNotFoundError:
                pass
            size += blocks(length)
            inodes += 1
        return Cost(size, inodes)

    batches, helpers = _batches(files), 0
    with ThreadPoolExecutor(_THREADS) as threads:
        for own in batches:
            others = threads.map(delete, [*islice(batches, helpers)])
            gone = delete(own)
            # Any link but the last goes at once, and threads would only contend for the GIL.
            helpers = _THREADS - 1 if gone.inodes * 4 > len(own) else 0
            yield sum(others, gone)


def _batches(files: Iterator[_File]) -> Iterator[list[_File]]:
    batch, size = [], 0
    for file in files:
        batch.append(file)
        size += file[1]
        if len(batch) == _BATCH_FILES or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _all_files(top: str, disk: Disk) -> Iterator[_File]:
    for folder in _folders(top, disk):
        with os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if not stat.S_ISDIR((info := entry.stat(follow_symlinks=False)).st_mode):
                        yield entry.path, min(info.st_size, info.st_blocks * 512), None


def _recorded_files(folder: str, disk: Disk) -> Iterator[_File]:
    opened = {folder: True}

    def can_enter(path: str) -> bool:
        """Not if a job has put a link or a mount in the place of it, or of a folder above."""
        if path not in opened:
            opened[path] = can_enter(path.rpartition("/")[0]) and _open_folder(path, disk)
        return opened[path]

    for record in _readable_records(f"{folder}/{MANIFEST}"):
        path = f"{folder}/{DATA}/{record.path}"
        if "/../" not in path[len(folder) :] and can_enter(path.rpartition("/")[0]):
            yield path, record.size, record


def _is_own(path: str, info: os.stat_result, record: Record, checked_ns: int) -> bool:
    if (info.st_size, info.st_mtime_ns) == (record.size, record.mtime_ns) and (
        info.st_ctime_ns <= checked_ns or info.st_nlink > 1  # The last link decides.
    ):
        return stat.S_ISREG(info.st_mode)
    return not fault_of(path, record, 0)


def _readable_records(manifest: str) -> Iterator[Record]:
    """Of a file that no record names, nobody can tell who wrote it."""
    with contextlib.suppress(FileNotFoundError), open(manifest, "rb") as lines:
        lines.readline()
        for line in lines:
            try:
                record = RECORDS.decode(line)
            except ValueError:
                continue
            yield record


def _open_folder(path: str, disk: Disk) -> bool:
    try:
        info = os.lstat(path)
        if not stat.S_ISDIR(info.st_mode) or os.path.ismount(path):
            return False
        if info.st_mode & 0o700 != 0o700:
            disk.chmod(path, stat.S_IMODE(info.st_mode) | 0o700)
    except (FileNotFoundError, PermissionError):
        return False
    return True


def _folders(top: str, disk: Disk) -> list[str]:
    """Each is made writable, and comes before those in it."""
    pending, entered = [top], []
    while pending:
        if _open_folder(folder := pending.pop(), disk):
            entered.append(folder)
            with contextlib.suppress(PermissionError), os.scandir(folder) as entries:
                pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    return entered


def _delete_or_keep_the_rest(folder: str, disk: Disk) -> str | None:
    """Of a tree whose own files are gone. Returns where the rest is kept, if there is any.

    The manifest goes last, so that after a crash all can be done again.
    """
    if not os.path.lexists(folder):
        return None
    for below in reversed(_folders(f"{folder}/{DATA}", disk)):
        with contextlib.suppress(PermissionError):
            with os.scandir(below) as entries:
                is_empty = not any(entries)
            if is_empty:
                disk.remove_folder(below)
    for name in os.listdir(folder):
        if name == EXTRAS or is_mark(name) or LEASE_NAME.fullmatch(name):
            disk.remove(f"{folder}/{name}")
    if {*os.listdir(folder)} - {MANIFEST, _NOTE}:
        return _keep(folder, disk)
    disk.sync(folder)
    disk.remove(folder)
    return None


def _keep(folder: str, disk: Disk) -> str:
    trash, name = os.path.split(folder)
    root = os.path.dirname(trash)
    with contextlib.suppress(BrokenManifest, OSError):  # The files matter, and not the note.
        header = read_header(f"{folder}/{MANIFEST}")
        note = {"source": header.source, "version": header.version}
        disk.put(f"{folder}/{_NOTE}", json.dumps(note).encode(), 0o644)
    with contextlib.suppress(FileExistsError):
        disk.make_folder(f"{root}/{KEPT}", 0o700)
    disk.sync(root)
    disk.rename(folder, kept := f"{root}/{KEPT}/{name}")
    disk.sync(f"{root}/{KEPT}")
    disk.remove(f"{kept}/{MANIFEST}")
    return kept
