"""A tree's manifest: one header line, then one record a line, sorted by the bytes of the path."""

from __future__ import annotations

import contextlib
import heapq
import mmap
import os
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, Protocol
from urllib.parse import unquote

import msgspec
from blake3 import blake3

from stagecache.core.files import DEEP_LINK, RECORDS, ZARR_METADATA, Lines, Record, RemoteFile
from stagecache.core.inventory import Fault
from stagecache.core.layout import DATA
from stagecache.core.model import Notice, Summary, Verified
from stagecache.store.disk import Disk

_BLOCK = 4096
# A file's folder entry, its line in the journal and then the manifest, and its rows in the index.
_BOOKKEEPING = 900

MANIFEST = "manifest.jsonl"
EXTRAS = "extras"  # The logs of archives, and bad files that were skipped.
_READ_SIZE, _WRITE_SIZE = 1 << 17, 1 << 20
_RECORDS_READ_TOGETHER = 16

VERSION_PREFIX = "v1-"
MOST_NAMED = 100
MISMATCH = "does not match your checksum"


@dataclass(frozen=True, slots=True)
class Cost:
    bytes: int = 0
    inodes: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.bytes + other.bytes, self.inodes + other.inodes)

    def __bool__(self) -> bool:
        return bool(self.bytes or self.inodes)

    def __sub__(self, other: Cost) -> Cost:
        return Cost(max(0, self.bytes - other.bytes), max(0, self.inodes - other.inodes))


def blocks(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def bookkeeping(files: int, folders: int, name_length: int) -> Cost:
    """What a tree takes besides its files' bytes. No other tree shares this."""
    own_entries = 7  # Its own folders, manifest and journal.
    size = files * _BOOKKEEPING + 3 * name_length + (folders + own_entries) * _BLOCK
    return Cost(size, folders + own_entries)


class Header(msgspec.Struct, kw_only=True):
    serial: str  # New each time a manifest is written.
    dataset: str
    key: str  # Of the workspace in which it was made.
    source: str
    endpoint: str
    origin: str  # Stands for the source's place, so that other prefixes can find its files.
    options: dict[str, Any]
    version: str
    files: int
    bytes: int
    verified: Verified
    warnings: list[Notice]
    empty_folders: list[str]
    single_file: str | None
    mounts: list[str]
    cost: Cost
    lineage: list[str]  # Trees with a name in common here may share files.
    created: float
    listed: float
    summary: Summary
    check: str
    checksums: str  # The BLAKE3 of the user's list, if one was enforced.
    checksums_from: str | None
    archives: list[str]  # The names of their logs.
    volumes: list[RemoteFile] | None = None  # Of the archives that were unpacked, for a lock.
    restored: bool = False  # Chosen by a lock, and so not what the source held when it was listed.
    rejected: list[Record] = []
    unread: list[str] = []  # Listed, and skipped when they could not be fetched.
    kept_mismatches: list[str] = []  # The first few: no record shows what the user expected.
    listing: str | None = None  # For a shard, the digest of all that was split.
    samples: int | None = None  # Of a shard.
    fewest_samples: int | None = None  # Of the smallest shard.
    sequence: int = 0  # Orders a dataset's versions, whatever the clock does.
    reached: list[str] | None = None  # Where links and redirects led, on a system daemon.
    snapshot: str = ""  # The source's own name for the state that was listed, such as a commit.
    glob: str = ""  # The end of `source`, if that was no literal name.
    executables: str = ""  # A digest of their paths, which the version does not cover.


_HEADERS = Lines(Header)


class BrokenManifest(Exception):
    pass


@dataclass(eq=False)
class Tree:
    """A published version."""

    folder: str
    header: Header
    checked_ns: int  # No file whose ctime is up to here was changed behind the cache's back.
    validated: float
    used: float
    damaged: bool = False
    validated_at_uptime: float | None = None  # If this daemon did it. No clock can be set back.

    @property
    def name(self) -> str:
        return os.path.basename(self.folder)

    @property
    def data(self) -> str:
        return f"{self.folder}/{DATA}"

    @property
    def extras(self) -> str:
        return f"{self.folder}/{EXTRAS}"

    @property
    def manifest(self) -> str:
        return f"{self.folder}/{MANIFEST}"

    @property
    def path(self) -> str:
        single = self.header.single_file
        return f"{self.data}/{single}" if single else self.data


def read_header(manifest: str) -> Header:
    try:
        with open(manifest, "rb") as lines:
            return _HEADERS.decode(lines.readline())
    except (OSError, ValueError) as error:
        raise BrokenManifest(manifest) from error


def open_tree(folder: str) -> Tree:
    """For a client, which knows nothing of earlier checks."""
    return Tree(folder, read_header(f"{folder}/{MANIFEST}"), 0, 0, 0)


def read_records(tree: Tree, offset: int = 0) -> Iterator[tuple[int, Record]]:
    """Each record with its offset in the manifest: all, or those from `offset` on."""
    count = 0
    try:
        with open(tree.manifest, "rb", _READ_SIZE) as file:
            start = file.seek(offset) if offset else len(file.readline())
            while lines := file.readlines(_READ_SIZE):
                records = RECORDS.decode_all(block := b"".join(lines))
                if len(records) != len(lines):
                    raise ValueError("a line is not one record")
                yield from zip(accumulate(map(len, lines), initial=start), records, strict=False)
                start += len(block)
                count += len(lines)
    except (OSError, ValueError) as error:
        raise BrokenManifest(tree.manifest) from error
    if count != tree.header.files and not offset:
        raise BrokenManifest(tree.manifest)


class RecordFile(contextlib.AbstractContextManager["RecordFile"]):
    """Records of a manifest or a journal, by offset."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "rb")  # noqa: SIM115

    def line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def at(self, offset: int) -> Record:
        return RECORDS.decode(self.line_at(offset))

    def lines_at(self, offsets: Sequence[int]) -> bytes:
        """They are read in the file's order, which mostly spares a system call for each."""
        seek, readline, lines = self._file.seek, self._file.readline, {}
        for offset in sorted(offsets):
            seek(offset)
            lines[offset] = readline()
        return b"".join([lines[offset] for offset in offsets])

    def all_at(self, offsets: Sequence[int]) -> list[Record]:
        return RECORDS.decode_all(self.lines_at(offsets))

    def close(self) -> None:
        self._file.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class RecordsByPath(contextlib.AbstractContextManager["RecordsByPath"]):
    """A manifest is sorted, so only the first path of each few records is kept in memory."""

    def __init__(self, tree: Tree) -> None:
        self._firsts: list[bytes] = []
        self._starts = array("Q")
        for offset, record in islice(read_records(tree), 0, None, _RECORDS_READ_TOGETHER):
            self._firsts.append(os.fsencode(record.path))
            self._starts.append(offset)
        self._file = open(tree.manifest, "rb")  # noqa: SIM115
        self._starts.append(self._file.seek(0, os.SEEK_END))

    def near(self, paths: Iterable[str]) -> dict[str, tuple[int, Record]]:
        """The records of these paths and of their neighbours, each with its offset."""
        offsets: list[int] = []
        lines: list[bytes] = []
        for after in sorted({bisect_right(self._firsts, os.fsencode(p)) for p in paths} - {0}):
            start = self._file.seek(self._starts[after - 1])
            read = self._file.read(self._starts[after] - start).splitlines(keepends=True)
            offsets += accumulate(map(len, read[:-1]), initial=start)
            lines += read
        records = RECORDS.decode_all(b"".join(lines))
        return {record.path: (at, record) for at, record in zip(offsets, records, strict=True)}

    def __exit__(self, *_: object) -> None:
        self._file.close()


def write_manifest(
    disk: Disk, path: str, header: Header, lines: Iterable[bytes], mode: int = 0o444
) -> None:
    descriptor = disk.create(path, mode)
    try:
        pending = bytearray(_HEADERS.encode(header))
        for line in lines:
            pending += line
            if len(pending) >= _WRITE_SIZE:
                disk.write(descriptor, bytes(pending))
                pending.clear()
        disk.write(descriptor, bytes(pending))
    finally:
        os.close(descriptor)


class Hashed(Protocol):
    @property
    def path(self) -> str: ...

    @property
    def blake3(self) -> str: ...


def version_of(records: Iterable[Hashed], empty_folders: Iterable[str]) -> str:
    """`records` must be in the manifest's order."""
    digest = blake3()
    for entry in version_entries(records, empty_folders):
        digest.update(entry)
    return VERSION_PREFIX + digest.hexdigest()


def version_entries(records: Iterable[Hashed], empty_folders: Iterable[str]) -> Iterator[bytes]:
    """What a version is the hash of, for any key range of a tree."""
    files = (b"f%b\0%b" % (os.fsencode(r.path), bytes.fromhex(r.blake3)) for r in records)
    folders = [b"d%b\0" % path for path in sorted(map(os.fsencode, empty_folders))]
    return heapq.merge(files, folders, key=lambda entry: entry[1:]) if folders else files


def records_from(tree: Tree, offset: int, limit: int, search: str) -> tuple[list[Record], int]:
    """Those whose paths hold `search` in any case, and the offset of the next one, or else 0.

    Offsets count from the first record, since the header's length can change.
    """
    found: list[Record] = []
    search = search.casefold()
    with open(tree.manifest, "rb") as lines:
        lines.seek(len(lines.readline()) + offset)
        for line in lines:
            if search in (record := RECORDS.decode(line)).path.casefold():
                if len(found) == limit:
                    return found, offset
                found.append(record)
            offset += len(line)
    return found, 0


def bad_files(tree: Tree) -> list[Fault]:
    has_kept = any(warning.code == "bad_kept" for warning in tree.header.warnings)
    records = _flawed(tree) if has_kept else iter(tree.header.rejected)
    reasons = {r.path: r.flaw.reason if r.flaw else MISMATCH for r in records}
    reasons |= dict.fromkeys(tree.header.kept_mismatches, MISMATCH)
    return [Fault(*fault) for fault in reasons.items()]


def _flawed(tree: Tree) -> Iterator[Record]:
    """Searches the manifest's bytes, since decoding a million records takes seconds."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(tree.manifest, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        end = text.find(b"\n")
        while end >= 0 and (found := text.find(b'"flaw":', end)) >= 0:
            start, end = text.rfind(b"\n", 0, found) + 1, text.find(b"\n", found)
            record = RECORDS.decode(text[start:end])
            flaw = record.flaw
            if flaw and flaw.bad and (tree.header.check == "full" or not flaw.full):
                yield record


def newer_rules(tree: Tree) -> list[str]:
    """The rules that gave it files which the first release staged otherwise, or not at all."""
    rules = set()
    if tree.header.listing:
        rules.add("the dealing rule gives shards equal counts of samples")
    if any(notice.code == "junk_left_out" for notice in tree.header.warnings):
        rules.add("the junk list has snapshot folders and .nfs files")
    if any(notice.code == "oddities" for notice in tree.header.warnings):
        rules.add("on-bad skip keeps flawed files that loaders read or pass over")
    if any(notice.code == "folder_markers" for notice in tree.header.warnings):
        rules.add("Hadoop's _$folder$ objects are folders")
    if tree.header.archives:
        rules.add("extract joins the parts of split, and unpacks absolute names and folder links")
    is_web = tree.header.source.startswith(("http://", "https://"))
    if is_web and (name := tree.header.single_file) and name not in unquote(tree.header.source):
        rules.add("a web file takes its name from the Content-Disposition of a GET")
    for _, record in read_records(tree):
        if tree.header.archives and not record.path.isascii():
            rules.add("a zip's names are read in their own code page")
        if record.stored_size:
            rules.add("an object with Content-Encoding: gzip is staged decoded")
        if is_web and record.ref == DEEP_LINK:
            rules.add("a web index is staged with its deep links and further pages")
        if is_web and record.ref == ZARR_METADATA:
            rules.add("a Zarr store on the web is staged with its dot files")
    return sorted(rules)
