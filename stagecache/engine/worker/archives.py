"""The lead's view of `extract`: which files are archives, and what becomes of each."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import msgspec
from blake3 import blake3
from pathspec import GitIgnoreSpec

from stagecache.content.archives import BadArchive, open_archive, role_of
from stagecache.engine.messages import Order
from stagecache.engine.worker.examining import has_digest
from stagecache.engine.worker.extraction import Extraction, expect_within_limits
from stagecache.engine.worker.members import (
    ENTRIES,
    Entry,
    archive_role,
    page_of,
    read_log,
    resolve,
)
from stagecache.engine.worker.selection import Selection
from stagecache.engine.worker.user_checksums import UserChecksums
from stagecache.files import Record, RemoteFile
from stagecache.options import Options
from stagecache.sources.protocol import Page, changed
from stagecache.store.cost import Cost, blocks
from stagecache.store.workspace import part_name

_BYTES_FOR_A_SHARE = 4 << 20
_WORTH_A_SYNC = 256 << 20  # A smaller archive is cheaper to fetch again after a power cut.


@dataclass
class Archive:
    path: str
    volumes: list[RemoteFile]
    key: str  # Names this version of it.
    user: str = ""
    logs: list[str] = field(default_factory=list)  # Of its shares.
    unfinished: int = 0
    lent: int = 0  # Bytes of it that a cached tree holds too, so that deleting frees nothing.

    @property
    def size(self) -> int:
        return sum(volume.size or 0 for volume in self.volumes)

    @property
    def vouched(self) -> str:
        """What its members record, if the user's list covers every volume."""
        return f"archive {self.user}" if len(self.user.split()) == len(self.volumes) else ""

    @property
    def freed(self) -> int:
        return sum(blocks(volume.size or 0) for volume in self.volumes) - self.lent


class Archives:
    def __init__(self, order: Order) -> None:
        self._order, self._workspace = order, order.workspace
        self._extracts = order.options.extract and not order.repair
        self._volumes: dict[str, dict[int, RemoteFile]] = {}
        self._named: GitIgnoreSpec | None = None
        self._logs: dict[str, str] = {}  # Where each archive's log lies, by key.
        self.pending: dict[str, Archive] = {}
        self.is_the_source = self.has_links = False
        if order.repair and order.base:
            self._logs = {key: f"{order.base.extras}/{key}" for key in order.base.header.archives}

    def narrow(self, options: Options, single_file: bool) -> Options:
        """In a folder, patterns that name archives choose among them. The rest choose files."""
        self.is_the_source = single_file and self._extracts
        if self._extracts and not single_file:
            naming = {p: role[0] for p in options.include if (role := role_of(p))}
            self._named = GitIgnoreSpec.from_lines(naming.values()) if naming else None
            options = replace(options, include=tuple(p for p in options.include if p not in naming))
        self._options = options
        return options

    def set_aside(self, page: Page, selection: Selection) -> Page:
        """Returns the page without its archives."""
        if not self._extracts:
            return page
        loose = []
        for file in page.files:
            role = archive_role(file.path)
            is_named = self._named is None or self._named.match_file(role[0] if role else file.path)
            if role is None and (is_named or self._options.include):
                loose.append(file)
            elif role and is_named and (page.single_file or selection.admits(role[0])):
                file.stored_as = self._workspace.aside(part_name(file))
                self._volumes.setdefault(role[0], {})[role[1]] = file
                selection.has_members = True
            else:
                selection.pass_over(file.path)
        return replace(page, files=loose)

    def volume_paths(self) -> list[str]:
        return [file.path for volumes in self._volumes.values() for file in volumes.values()]

    def listed(self) -> Iterator[Archive]:
        for path, by_order in sorted(self._volumes.items()):
            volumes = [by_order[number] for number in sorted(by_order)]
            names = (part_name(file) if file.tag else secrets.token_hex() for file in volumes)
            yield Archive(path, volumes, blake3(" ".join(names).encode()).hexdigest(16))

    def keys(self) -> list[str]:
        return sorted(self._logs.keys() | self.pending.keys())

    def headroom(self) -> Cost:
        """The least that unpacking needs beside the archives, each of which then goes."""
        sizes = (archive.size for archive in self.pending.values())
        return Cost(max(sizes, default=0) if self.pending and self._takes_all() else 0)

    def _takes_all(self) -> bool:
        return not (self._options.include or self._options.exclude)

    def growth(self, chores: list[Extraction]) -> Cost:
        """The same, from what the archives declare now that they are here."""
        sizes, freed = [], []
        for chore in chores:
            if chore.share == 0 and self._takes_all():
                sizes.append(_declared_size(chore))
                freed.append(self.pending[chore.key].freed)
        return Cost(sum(sizes)) - Cost(sum(freed) - min(freed, default=0))

    def recall(self, archive: Archive, checksums: UserChecksums) -> Page | None:
        """Its members, if it was unpacked before."""
        expected = [checksums.expected.get(volume.path, "") for volume in archive.volumes]
        archive.user = " ".join(filter(None, expected))
        siblings = [t.extras for t in self._order.trees if t.header.key == self._order.key]
        for log in (f"{folder}/{archive.key}" for folder in [self._workspace.extras, *siblings]):
            if entries := read_log(log):
                refused = entries[0].kind == "checksum_mismatch"
                if archive.user == entries[-1].note or not (archive.user or refused):
                    self._logs[archive.key] = log
                    return page_of(entries)
        return None

    def bring_logs(self) -> None:
        for key, log in self._logs.items():
            own = f"{self._workspace.extras}/{key}"
            if key not in self.pending and log != own:
                with contextlib.suppress(FileNotFoundError):  # Then the archive is fetched again.
                    self._workspace.disk.share(log, own)

    def chores(
        self, archive: Archive, record_at: Callable[[str], Record], checksums: UserChecksums
    ) -> list[Extraction]:
        """None if it fails the user's checksum."""
        records = [record_at(volume.stored_as) for volume in archive.volumes]
        paths = [f"{self._workspace.data}/{record.path}" for record in records]
        for volume, record, path in zip(archive.volumes, records, paths, strict=True):
            expected = checksums.expected.get(volume.path)
            if expected and not has_digest(path, expected):
                if record.verified == "size_only" and self._order.is_first_pass:
                    self._workspace.disk.remove(path)
                    raise changed(volume.path)  # It may have been damaged on the way.
                return []
        is_zip = archive.path.lower().endswith(".zip")
        workers = self._order.workers if is_zip and len(self.pending) < self._order.workers else 1
        size = sum(record.size for record in records)
        shares = archive.unfinished = min(workers, 1 + size // _BYTES_FOR_A_SHARE)
        archive.logs = [f"{self._workspace.parts}/{archive.key}.{n}" for n in range(shares)]
        weakest = min(records, key=lambda record: record.verified != "size_only")
        proof = (weakest.verified, f"archive {weakest.checked_against}")
        places = {volume.path: path for volume, path in zip(archive.volumes, paths, strict=True)}
        what = (archive.key, archive.path, places, size)
        return [
            Extraction(*what, share, shares, log, self._options, *proof, archive.vouched)
            for share, log in enumerate(archive.logs)
        ]

    def conclude(self, archive: Archive, record_at: Callable[[str], Record]) -> tuple[Page, Cost]:
        """Keep its log and delete it. Returns its members, and the space that is freed."""
        entries = [Entry("checksum_mismatch", archive.path, None, "does not match your checksum")]
        if archive.logs:
            logs = [read_log(log) for log in archive.logs]
            if None in logs:
                raise changed("the cache's own work folder")
            entries = [entry for log in logs for entry in (log or [])[:-1]]
            broken = [e for e in entries if e.kind == "bad_content" and e.path == archive.path]
            entries = broken[:1] or self._copy_links(entries, record_at)
        disk = self._workspace.disk
        lines = map(ENTRIES.encode, [*entries, Entry("end", note=archive.user)])
        disk.put(f"{self._workspace.extras}/{archive.key}", b"".join(lines), 0o444)
        if archive.size > _WORTH_A_SYNC:
            self._workspace.checkpoint()
        for path in [
            *archive.logs,
            *(f"{self._workspace.data}/{v.stored_as}" for v in archive.volumes),
        ]:
            disk.remove(path)
        return page_of(entries), Cost(archive.freed)

    def _copy_links(self, entries: list[Entry], record_at: Callable[[str], Record]) -> list[Entry]:
        """A staged tree holds no symlinks, so a link becomes the file that it leads to."""
        if all(entry.kind != "link" for entry in entries):
            return entries
        self.has_links = True
        by_path, workspace = {entry.path: entry for entry in entries}, self._workspace
        resolved, records = [], []
        for entry in entries:
            if entry.kind == "link" and (target := resolve(entry, by_path)):
                entry = msgspec.structs.replace(target, path=entry.path)
                with contextlib.suppress(FileExistsError, NotADirectoryError, KeyError):
                    record = msgspec.structs.replace(record_at(target.path), path=entry.path)
                    record.checked, record.flaw = "none", None  # Its own name decides the check.
                    names = entry.path.split("/")
                    for depth in range(1, len(names)):
                        workspace.add_folder("/".join(names[:depth]))
                    os.close(workspace.add(entry.path))
                    places = (f"{workspace.data}/{path}" for path in (target.path, entry.path))
                    workspace.disk.share(*places)
                    records.append(record)
            elif entry.kind == "link":
                entry = Entry("bad_content", entry.path, None, "a link to no selected file")
            resolved.append(entry)
        workspace.record(records)
        return resolved


def _declared_size(chore: Extraction) -> int:
    """0 for a tar, which has no directory. Damage is for the chore to report."""
    with (
        contextlib.suppress(BadArchive),
        open_archive(chore.path, [*chore.volumes.values()]) as archive,
    ):
        if declared := archive.declared:
            expect_within_limits(chore, *declared)
            return declared[1]
    return 0
