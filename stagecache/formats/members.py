"""What the readers of all archive formats have in common: members, volumes and streams."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple

import msgspec
from zlib_ng.zlib_ng import crc32

from stagecache.formats.content import Data

Kind = Literal["file", "folder", "symlink", "hardlink", "special"]

LARGEST_CHUNK = 4 << 20
LONGEST_NAME = 1 << 16
_KINDS: dict[int, Kind] = {
    0o040000: "folder",
    0o120000: "symlink",
    0o010000: "special",
    0o020000: "special",
    0o060000: "special",
    0o140000: "special",
}
PIECE = 1 << 18
Stream = Iterator[bytes]  # In pieces of any length.
# Well under the limit, so that a chunk is still in the processor's cache when it is hashed.
_CHUNK = 1 << 20


class BadArchive(Exception):
    """The archive cannot be read. `offset` counts from the start of its first volume."""

    def __init__(self, reason: str, offset: int | None = None) -> None:
        super().__init__(reason, offset)
        self.reason = reason
        self.offset = offset

    def __str__(self) -> str:
        return self.reason if self.offset is None else f"{self.reason} (at byte {self.offset})"


class Unsupported(BadArchive):
    """It cannot be read from what is at hand, which does not show that it is damaged."""


class Unclosed(BadArchive):
    """A tar that ends after a whole member. Its writer may have finished, or have been killed."""


class Member(msgspec.Struct):
    """One entry of an archive. Its name and target may point anywhere: the caller judges them."""

    name: str
    kind: Kind
    size: int = 0
    target: str = ""
    _read: Callable[[Member, Any], Iterator[bytes]] | None = None
    _place: Any = None  # What `_read` needs to find its bytes.
    executable: bool = False

    def chunks(self) -> Iterator[bytes]:
        """A file's bytes: exactly one chunk up to 4 MiB, else several of at most that size.

        Call it once and, except in a zip, before taking the next member.
        """
        return self._read(self, self._place) if self._read else iter(())

    def peek(self) -> bytes:
        """The first chunk, which `chunks` will still yield."""
        rest = self.chunks()
        first = next(rest, b"")

        def replay(_member: Member, _place: None) -> Iterator[bytes]:
            yield first
            yield from rest

        self._read = replay
        return first

    def __repr__(self) -> str:
        return f"Member({self.name!r}, {self.kind!r}, {self.size})"


class Slice(NamedTuple):
    """A run of a zip's members, with which another process need not add up the directory again."""

    position: int  # Of its first entry in the directory.
    offset: int  # Of its first member.
    members: int
    true_sizes: dict[int, int]  # By the position of each entry that misstates its size.
    code_page: str


class Archive:
    declared: tuple[int, int] | None = None
    """Members and their bytes, where a directory tells."""

    def members(self) -> Iterator[Member]:
        """The archive is known to be whole only once this has run to its end, for every slice."""
        raise NotImplementedError

    def slices(self, count: int) -> list[Slice]:
        """Of about equal work, for `open_archive`. There are none if it must be read in one go."""
        return []

    def close(self) -> None:
        pass

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def tidy(name: str) -> str:
    """Without a leading / or ./, or a trailing /. The archive's own top folder becomes empty."""
    if "\0" in name:
        raise BadArchive("a member's name holds a zero byte")
    name = name.strip("/")
    if name[:1] != ".":
        return name
    while name[:2] == "./":
        name = name[2:].lstrip("/")
    return "" if name == "." else name


def require_folder(kind: Kind) -> None:
    """Only the top folder may go without a name."""
    if kind != "folder":
        raise BadArchive("a member has no name")


def kind_of_mode(mode: int) -> Kind:
    return _KINDS.get(mode & 0o170000, "file")


def link_of(member: Member) -> Member:
    """Zip and 7z store a symbolic link as a file that holds the target."""
    if member.size > LONGEST_NAME:
        raise BadArchive(f"the link {member.name} has a target of {member.size} bytes")
    target = b"".join(member.chunks())
    if b"\0" in target:
        raise BadArchive(f"the target of the link {member.name} holds a zero byte")
    return Member(member.name, "symlink", 0, target.decode(errors="surrogateescape"))


class Volumes:
    """Holds one file open at a time, since there may be thousands."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        *self.starts, self.size = accumulate(map(os.path.getsize, paths), initial=0)
        self._open: tuple[int, int] | None = None

    def read(self, offset: int, count: int) -> bytes:
        """Fewer than `count` bytes only at the end."""
        parts = []
        end = min(offset + count, self.size)
        while 0 <= offset < end:
            index = bisect_right(self.starts, offset) - 1
            part = os.pread(self._descriptor(index), end - offset, offset - self.starts[index])
            if not part:
                raise OSError(f"{self._paths[index]} shrank while it was being read")
            parts.append(part)
            offset += len(part)
        return b"".join(parts)

    def pieces(self, offset: int, count: int) -> Iterator[bytes]:
        end = min(offset + count, self.size)
        for start in range(offset, end, PIECE):
            yield self.read(start, min(PIECE, end - start))

    def _descriptor(self, index: int) -> int:
        if self._open is None or self._open[0] != index:
            self.close()
            self._open = index, os.open(self._paths[index], os.O_RDONLY)
        return self._open[1]

    def close(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = None


class OneVolume(Volumes):
    """The first `size` bytes of the data."""

    def __init__(self, data: Data, size: int) -> None:
        self._data, self.starts, self.size, self._open = data, [0], size, None

    def read(self, offset: int, count: int) -> bytes:
        return self._data[offset : min(offset + count, self.size)] if offset >= 0 else b""


class BeforeTail(Exception):
    def __init__(self, offset: int) -> None:
        self.offset = offset


class Tail(Volumes):
    """The last bytes of volumes that are not on disk."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__([])
        *self.starts, self.size = accumulate(sizes, initial=0)
        self.data = b""

    @property
    def start(self) -> int:
        return self.size - len(self.data)

    def read(self, offset: int, count: int) -> bytes:
        if offset < 0:
            return b""
        if offset < self.start:
            raise BeforeTail(offset)
        return self.data[offset - self.start : offset - self.start + count]


class Reader:
    """Reads counts of bytes from a stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._piece = b""
        self._used = 0
        self.position = 0

    def read(self, count: int) -> bytes:
        """Fewer than `count` bytes only at the end."""
        data = self._piece[self._used : self._used + count]
        self._used += len(data)
        if len(data) < count:
            parts, wanted = [data], count - len(data)
            for piece in self._stream:
                parts.append(piece[:wanted])
                self._piece, self._used = piece, len(parts[-1])
                wanted -= self._used
                if not wanted:
                    break
            data = b"".join(parts)
        self.position += len(data)
        return data

    def skip_to(self, position: int) -> bool:
        """False if the stream ends before that."""
        while self.position < position:
            if not self.read(min(position - self.position, _CHUNK)):
                return False
        return True

    def chunks(self, name: str, size: int, crc: int | None, offset: int | None) -> Stream:
        """The next `size` bytes as a member's chunks. The last is held back if the CRC is wrong."""
        step = size if size <= LARGEST_CHUNK else _CHUNK
        found = 0
        while True:
            wanted = min(step, size)
            chunk = self.read(wanted)
            if len(chunk) < wanted:
                raise BadArchive(f"cut short inside {name}", offset)
            size -= wanted
            if crc is not None:
                found = crc32(chunk, found)
                if not size and found != crc:
                    raise BadArchive(f"{name} fails its CRC check", offset)
            yield chunk
            if not size:
                return


def peek(stream: Stream, count: int) -> tuple[bytes, Stream]:
    """The first `count` bytes, and the whole stream."""
    head = b""
    for piece in stream:
        head += piece
        if len(head) >= count:
            break
    return head[:count], chain((head,), stream)
