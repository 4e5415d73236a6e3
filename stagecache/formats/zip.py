"""The members of a zip archive."""

from __future__ import annotations

import stat
from collections.abc import Iterator
from itertools import islice, pairwise
from struct import Struct
from typing import NamedTuple

from zlib_ng import zlib_ng

from stagecache.formats import codecs
from stagecache.formats.members import (
    Archive,
    BadArchive,
    Kind,
    Member,
    Reader,
    Slice,
    Stream,
    Volumes,
    kind_of_mode,
    link_of,
    require_folder,
    tidy,
)
from stagecache.formats.zip_directory import LOCAL_MAGIC, WRAP, Directory, Entry, extra_field
from stagecache.formats.zip_names import Sample, decoded

_LOCAL = Struct("<4s22xHH")
_ENCRYPTED, _UTF8 = 0x41, 0x800
_STORED, _DEFLATE, _DEFLATE64, _LZMA = 0, 8, 9, 14
_DECODERS = {
    _DEFLATE: codecs.deflate,
    _DEFLATE64: codecs.deflate64,
    12: codecs.bzip2,
    95: codecs.xz,
}
_ZSTD = (20, 93)
_METHODS = frozenset([_STORED, _LZMA, *_ZSTD, *_DECODERS])
_OTHER_METHODS = {1: "Shrink", 6: "Implode", 96: "JPEG", 97: "WavPack", 98: "PPMd"}
_WINDOWS = frozenset([0, 6, 10, 11, 14])
_UNIX = frozenset([3, 19])
_UNICODE_PATH = b"up"
_REGULAR, _DOS_FOLDER = 8, 0x10
# Small members are cut from one shared read, and inflated in one call that takes no limit.
# Deflate expands 1032-fold at most, which bounds that.
_WINDOW = 1 << 16
_SMALL = 1 << 14
# Making a file costs about as much as unpacking this many bytes.
_MEMBER_WORK = 1 << 14
_MARKS = 4096


class _Mark(NamedTuple):
    """A place in the directory where a slice can start."""

    work: int
    number: int
    position: int
    offset: int


def _declared_name(entry: Entry) -> str | None:
    """None if the entry does not say how it is encoded."""
    flags, raw, extra = entry[3], entry[8], entry[9]
    if not flags & _UTF8 and extra.find(_UNICODE_PATH) >= 0:  # Quicker than `in`.
        field = extra_field(extra, _UNICODE_PATH)
        # The checksum tells whether a tool that knows nothing of this field changed the name.
        if field[5:] and field[:5] == b"\1" + zlib_ng.crc32(raw).to_bytes(4, "little"):
            raw, flags = field[5:], _UTF8
    return raw.decode(errors="surrogateescape") if flags & _UTF8 or raw.isascii() else None


def _name_of(entry: Entry, code_page: str = "") -> str:
    return _declared_name(entry) or decoded(entry[8], code_page, entry[6] in _UNIX)


def has_plain_crc(entry: Entry) -> bool:
    """Whether it is stored or deflated, and not encrypted. PyTorch can leave CRCs at zero."""
    return bool(entry[5]) and not entry[3] & _ENCRYPTED and entry[4] in (_STORED, _DEFLATE)


def _kind_of(system: int, attributes: int, size: int) -> Kind:
    if system in _UNIX:
        kind = kind_of_mode(attributes >> 16)
    else:
        kind = "folder" if attributes & _DOS_FOLDER else "file"
    # What zip read from a pipe is recorded as a pipe, with contents.
    return "file" if size and kind != "symlink" else kind


def _same_name(local: bytes, central: bytes) -> bool:
    """Some tools write the two copies with different separators or code pages."""
    if not local.isascii() and not central.isascii():
        return True
    return local.replace(b"\\", b"/") == central.replace(b"\\", b"/")


def _size_has_wrapped(packed: int, size: int, method: int) -> bool:
    """Whether the size is too small to be true, as macOS states it for a file over 4 GB."""
    return method == _DEFLATE and size < WRAP < packed * 1032 and packed > size + size // 4


class ZipArchive(Archive):
    def __init__(
        self,
        volumes: Volumes,
        may_have_prefix: bool,
        only: Slice | None,
        code_page: str = "",
        needs_crcs: bool = True,
    ) -> None:
        self._code_page = only.code_page if only else code_page
        self._volumes = volumes
        self._directory = Directory(volumes, may_have_prefix)
        self._contents = Contents(volumes, needs_crcs)
        self._marks: list[_Mark] = []
        self._true_sizes = only.true_sizes if only else {}
        if only is None:
            self._survey()
        self._own = only or self._between(self._marks[0], self._marks[-1])

    def _survey(self) -> None:
        """Add up the directory, and refuse what cannot be read before anything is unpacked."""
        directory = self._directory
        most_members = (directory.end - directory.start) // 46
        step = (self._volumes.size + most_members * _MEMBER_WORK) // _MARKS
        number = nameless = total = total_packed = next_mark = 0
        sample = Sample()
        for entry in directory.entries(directory.start):
            offset, packed, size, flags, method, _, system, _, name, _, position = entry
            if flags & _ENCRYPTED:
                raise BadArchive(f"{_name_of(entry)} is encrypted", offset)
            if method not in _METHODS:
                method_name = _OTHER_METHODS.get(method, f"method {method}")
                what = _name_of(entry)
                raise BadArchive(f"{what} uses {method_name}, which is unsupported", offset)
            if not (name.isascii() or self._code_page or _declared_name(entry)):
                sample.add(name, system in _UNIX)
            work = total + total_packed + number * _MEMBER_WORK
            if work >= next_mark:
                self._marks.append(_Mark(work, number, position, offset))
                next_mark = work + step
            number += 1
            total_packed += packed
            if total_packed > directory.start or offset + packed > directory.start:
                raise BadArchive("the zip's members overlap or lie outside it", position)
            if packed > size and _size_has_wrapped(packed, size, method):
                size = self._true_sizes[position] = self._measure(entry)
            total += size
            if not size and not name.strip(b"./\\") and not self._member(entry).name:
                nameless += 1
        if not directory.agrees_with(number):
            reason = f"the zip's directory lists {number} members of {directory.count}"
            raise BadArchive(reason, directory.start)
        work = total + total_packed + number * _MEMBER_WORK
        self._marks.append(_Mark(work, number, directory.end, 0))
        self.declared = number - nameless, total
        self._code_page = self._code_page or sample.code_page()

    def _measure(self, entry: Entry) -> int:
        name = _name_of(entry)
        size = sum(map(len, self._contents.unpacked(name, entry, entry[1] * 1032)))
        if size % WRAP != entry[2]:
            raise BadArchive(f"{name} is not of its stated size", entry[0])
        return size

    def slices(self, count: int) -> list[Slice]:
        def boundary(index: int) -> _Mark:
            work = self._marks[-1].work * index
            return min(self._marks, key=lambda mark: abs(mark.work * count - work))

        # Slices are runs of the directory, so that processes seldom write to the same folder.
        return [self._between(*ends) for ends in pairwise(map(boundary, range(count + 1)))]

    def _between(self, first: _Mark, last: _Mark) -> Slice:
        members = last.number - first.number
        return Slice(first.position, first.offset, members, self._true_sizes, self._code_page)

    def members(self) -> Iterator[Member]:
        own = self._own
        for entry in islice(self._directory.entries(own.position, own.offset), own.members):
            member = self._member(entry)
            if member.name:
                yield member
            else:
                require_folder(member.kind)

    def file_sizes(self) -> Iterator[tuple[str, int]]:
        """By name. Unlike `members`, it reads nothing but the directory."""
        for entry in self._directory.entries(self._directory.start):
            name, size = self._name(entry), self._true_sizes.get(entry[-1], entry[2])
            if name[-1:] != "/" and _kind_of(entry[6], entry[7], size) == "file":
                yield tidy(name), size

    def _name(self, entry: Entry) -> str:
        name = _name_of(entry, self._code_page)
        return name.replace("\\", "/") if entry[6] in _WINDOWS else name

    def _member(self, entry: Entry) -> Member:
        offset, _, size, _, _, _, system, attributes, raw_name, _, position = entry
        name = self._name(entry)
        kind = "file" if attributes >> 28 == _REGULAR else _kind_of(system, attributes, size)
        if kind == "folder" or kind == "special" or name[-1:] == "/":
            self._contents.find_data(name, offset, raw_name, 0)
            return Member(tidy(name), "special" if kind == "special" else "folder")
        size = self._true_sizes.get(position, size)
        runs = system in _UNIX and bool(attributes >> 16 & stat.S_IXUSR)
        member = Member(tidy(name), "file", size, "", self._contents.read, entry, runs)
        return link_of(member) if kind == "symlink" else member

    def close(self) -> None:
        self._volumes.close()


class Contents:
    """The members' own headers and data."""

    def __init__(self, volumes: Volumes, needs_crcs: bool = True) -> None:
        """Unless it `needs_crcs`, a CRC of zero stands for none."""
        self._volumes, self._needs_crcs = volumes, needs_crcs
        self._window = b""
        self._window_start = 0

    def located(self, entry: Entry, before: int) -> Member:
        """The entry as a file, once its header has been found and its data has room."""
        offset, packed, size = entry[:3]
        name = _name_of(entry)
        if self.find_data(name, offset, entry[8], 0) + self._window_start + packed > before:
            raise BadArchive(f"{name} is not where the zip's directory says", offset)
        return Member(name, "file", size, "", self.read, entry)

    def find_data(self, name: str, offset: int, raw_name: bytes, wanted: int) -> int:
        """Where a member's data starts in the window, which is moved to hold `wanted` bytes."""
        at = offset - self._window_start
        if at < 0 or at + 30 > len(self._window):
            self._window, self._window_start, at = self._volumes.read(offset, _WINDOW), offset, 0
            if len(self._window) < 30:
                raise BadArchive(f"cut short inside {name}", offset)
        magic, name_length, extra_length = _LOCAL.unpack_from(self._window, at)
        length = 30 + name_length + extra_length
        if at + length + wanted > len(self._window):
            self._window = self._volumes.read(offset, max(_WINDOW, length + wanted))
            self._window_start, at = offset, 0
        local_name = self._window[at + 30 : at + 30 + name_length]
        if magic != LOCAL_MAGIC or not (local_name == raw_name or _same_name(local_name, raw_name)):
            raise BadArchive(f"the header of {name} is damaged", offset)
        data_at: int = at + length
        return data_at

    def read(self, member: Member, entry: Entry) -> Stream:
        offset, packed, size, _, method, crc, _, _, raw_name, _, _ = entry
        if packed <= _SMALL and size <= _WINDOW and method in (_DEFLATE, _STORED):
            at = self.find_data(member.name, offset, raw_name, packed)
            data = self._window[at : at + packed]
            if method and packed:
                try:
                    data = zlib_ng.decompress(data, -15, size + 1)
                except zlib_ng.error as error:  # type: ignore[misc]
                    raise BadArchive(f"{member.name} is damaged: {error}", offset) from error
            if len(data) != size or (zlib_ng.crc32(data) != crc and (crc or self._needs_crcs)):
                raise BadArchive(f"{member.name} fails its CRC check", offset)
            return iter((data,))
        return self._read_large(member, entry)

    def _read_large(self, member: Member, entry: Entry) -> Stream:
        offset, packed, size, _, method = entry[:5]
        crc = entry[5] if entry[5] or self._needs_crcs else None
        # LZMA need not mark its end, so asking it for more could yield noise.
        limit = member.size + (method != _LZMA)
        reader = Reader(self.unpacked(member.name, entry, limit))
        excess = f"{member.name} is larger than its stated size"
        if method == _DEFLATE and size < WRAP < packed * 1032:
            excess += " (macOS misstates sizes over 4 GB; pack it with tar instead)"
        try:
            yield from reader.chunks(member.name, member.size, crc, offset)
        except BadArchive:
            if reader.position < member.size or not reader.read(1):
                raise
            raise BadArchive(excess, offset) from None
        if reader.read(1):
            raise BadArchive(excess, offset)

    def unpacked(self, name: str, entry: Entry, limit: int) -> Stream:
        offset, packed, _, _, method = entry[:5]
        at = self.find_data(name, offset, entry[8], 0)
        start = self._window_start + at
        if method == _STORED or not packed:
            return self._volumes.pieces(start, packed)
        if method in _ZSTD:
            return codecs.decoded_frames(codecs.zstd, self._volumes.pieces(start, packed), start)
        if method == _LZMA:
            decoder = codecs.lzma1(self._volumes.read(start + 4, 5), limit)
            start, packed = start + 9, packed - 9
        else:
            decoder = _DECODERS[method]()
        return codecs.decoded(decoder, self._volumes.pieces(start, packed), limit, offset, name)
