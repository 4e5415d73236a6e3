"""Files that need no fetching, because a cached tree or an earlier attempt has them."""

from __future__ import annotations

import contextlib
import errno
import os
from array import array
from collections.abc import Iterator

import msgspec

from stagecache.engine.messages import Need, Order
from stagecache.files import RECORDS, Record, RemoteFile
from stagecache.store.cost import Cost, blocks
from stagecache.store.index import Index, proofs_of_equality
from stagecache.store.inspection import Damage, fault_of
from stagecache.store.manifest import BrokenManifest, RecordFile, Tree, read_records
from stagecache.store.root import INDEX

_RECORDS_PER_WRITE = 1000


class Reuse:
    """Its methods read the disk, so they run on a thread, one at a time.

    Linking waits until the listing is complete: if nothing has changed, there is nothing to link.
    """

    def __init__(self, order: Order, origin: str, need: Need) -> None:
        self._base, self._workspace = order.base, order.workspace
        self._origin, self._need, self._dry = origin, need, order.dry
        self._repair = order.repair
        self._index = Index(str(order.settings.root / INDEX), order.workspace.disk, order.trees)
        self._files = contextlib.ExitStack()
        self._files.callback(self._index.close)
        self.is_possible = bool(order.trees) or order.workspace.exists()
        self.donors: dict[str, Tree] = {}
        self.unlisted: dict[str, int] = {}  # Offsets of the base's files that are not seen yet.
        self.from_base = array("Q")
        self._from_others: dict[str, list[tuple[str, bytes]]] = {}  # Its path, and the new record.
        self._journal: dict[str, int] = {}

    def load(self) -> None:
        if self._base:
            with contextlib.suppress(BrokenManifest, OSError):
                self._manifest = self._open(self._base.manifest)
                self.unlisted = {record.path: at for at, record in read_records(self._base)}
        self._journal, self._synced_ns = self._workspace.read_journal()
        if self._journal:
            self._journal_file = self._open(self._workspace.journal)

    def _open(self, path: str) -> RecordFile:
        return self._files.enter_context(contextlib.closing(RecordFile(path)))

    def close(self) -> None:
        self._files.close()

    def sift(self, files: list[RemoteFile], single: bool) -> list[RemoteFile]:
        """Returns the files that must be fetched."""
        files = [file for file in files if not self._is_in_base(file)]
        proofs = [proofs_of_equality(self._origin, single, file) for file in files]
        found = self._index.find([proof for some in proofs for proof in some]) if files else {}
        rest = []
        for file, some in zip(files, proofs, strict=True):
            hits = (found[proof] for proof in some if proof in found)
            if hit := next((hit for hit in hits if self._can_lend(*hit)), None):
                tree, record = hit
                renamed = msgspec.structs.replace(
                    record, path=file.path, tag=file.tag, content=file.content, ref=file.ref
                )
                links = self._from_others.setdefault(tree.name, [])
                links.append((record.path, RECORDS.encode(renamed)))
                self._borrow(tree, record)
            elif not self._is_kept(file):
                rest.append(file)
        return rest

    def _is_in_base(self, file: RemoteFile) -> bool:
        offset = self.unlisted.pop(file.path, None)
        if offset is None or self._base is None:
            return False
        record = self._manifest.at(offset)
        if not self._repair and not record.is_copy_of(file):
            return False
        if not self._can_lend(self._base, record):
            return False
        self.from_base.append(offset)
        self._borrow(self._base, record)
        return True

    def _can_lend(self, tree: Tree, record: Record) -> bool:
        """A real pass finds out when it links, having looked at the whole tree."""
        return not self._dry or not fault_of(f"{tree.data}/{record.path}", record, tree.checked_ns)

    def _borrow(self, tree: Tree, record: Record) -> None:
        name, borrowed = tree.name, self._need.borrowed
        self.donors[name] = tree
        borrowed[name] = borrowed.get(name, Cost()) + Cost(blocks(record.size), 1)

    def _is_kept(self, file: RemoteFile) -> bool:
        offset = self._journal.pop(file.path, None)
        if offset is None:
            return False
        record, path = self._journal_file.at(offset), f"{self._workspace.data}/{file.path}"
        if not record.is_copy_of(file) or fault_of(path, record, self._synced_ns):
            return False
        mtime_ns = os.lstat(path).st_mtime_ns
        if mtime_ns != record.mtime_ns and not self._dry:  # A power cut kept the bytes alone.
            self._workspace.record([msgspec.structs.replace(record, mtime_ns=mtime_ns)])
        self._need.present += Cost(blocks(record.size), 1)
        return True

    def link(self, inspected: dict[str, Damage]) -> list[RemoteFile]:
        """Returns the files that must be fetched after all."""
        failed: list[RemoteFile] = []
        linked: list[Record] = []
        for tree, path, record in self._links():
            if self._link(tree, path, record, inspected.get(tree.name)):
                linked.append(record)
            else:
                self._need.borrowed[tree.name] -= Cost(blocks(record.size), 1)
                if not self._is_kept(record.remote()):
                    failed.append(record.remote())
            if len(linked) >= _RECORDS_PER_WRITE:
                self._workspace.record(linked)
                linked.clear()
        self._workspace.record(linked)
        return failed

    def _links(self) -> Iterator[tuple[Tree, str, Record]]:
        if self._base:
            for offset in sorted(self.from_base):
                record = self._manifest.at(offset)
                yield self._base, record.path, record
        for name, links in self._from_others.items():
            for path, line in links:
                yield self.donors[name], path, RECORDS.decode(line)

    def _link(self, tree: Tree, path: str, record: Record, damage: Damage | None) -> bool:
        source = f"{tree.data}/{path}"
        if damage is None or damage.broken_manifest:
            # The record itself may be what is wrong, and then only the bytes can tell.
            is_doubtful = tree.damaged or damage is not None
            if fault_of(source, record, 0 if is_doubtful else tree.checked_ns):
                return False
        elif path in damage.paths:
            return False
        target = f"{self._workspace.data}/{record.path}"
        try:
            if damage is None or damage.touched:  # Right bytes may have been given a new time.
                info = os.lstat(source)
                if info.st_mtime_ns != record.mtime_ns:
                    record.inode, record.mtime_ns = info.st_ino, info.st_mtime_ns
            self._workspace.disk.share(source, target)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            return False  # Evicted since, or linked too often.
        return True
