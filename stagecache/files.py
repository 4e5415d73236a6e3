"""A file at the source, its record in the cache, and the JSON lines that carry both."""

from __future__ import annotations

import json
from typing import Generic, Literal, TypeVar

import msgspec

from stagecache.errors import Code

T = TypeVar("T")
Verdict = Literal["provider_checksum", "user_checksum", "size_only"]
_BY_CONTENT = "blake3:"


class RemoteFile(msgspec.Struct, omit_defaults=True, gc=False):
    path: str
    size: int | None  # None if the source will not say.
    # Changes whenever the bytes do. Without one, a file is never resumed or reused.
    tag: str = ""
    # The provider's name for the bytes themselves, such as "md5:...", wherever they lie.
    content: str = ""
    # Whatever else the source needs in order to read the file. Stored, so never a secret.
    ref: str = ""
    packed: Packed | None = None
    stored_as: str = ""  # For an archive, which is no part of the tree.

    @property
    def place(self) -> str:
        """Its path in the workspace."""
        return self.stored_as or self.path

    @property
    def is_inside_another(self) -> bool:
        return self.tag.startswith(_BY_CONTENT)


class Packed(msgspec.Struct, omit_defaults=True, gc=False):
    """Where in a pack or a peer's offer a file lies, and what it counts as checked against."""

    shard: RemoteFile
    offset: int
    blake3: str
    verified: Verdict
    checked_against: str
    encoding: str
    peer: int | None = None  # The number of the offer.
    otherwise: Packed | None = None  # Where to turn from the peer, if the source is a pack.


def by_content(path: str, size: int, blake3: str) -> RemoteFile:
    """A file that lies inside another, and so has no tag of its own."""
    return RemoteFile(path, size, _BY_CONTENT + blake3, _BY_CONTENT + blake3)


class Finding(msgspec.Struct, gc=False):
    """What a content check has against a file."""

    reason: str
    offset: int | None
    bad: bool  # Else it is only odd.
    full: bool  # Only the full check finds it.


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    path: str
    size: int
    blake3: str
    verified: Verdict
    checked_against: str
    # Together these name the copy on disk, and stay the same in every tree that shares it.
    inode: int
    mtime_ns: int
    tag: str = ""
    content: str = ""
    ref: str = ""
    encoding: str = ""  # The Content-Encoding under which the source stores it.
    checked: str = "none"  # The strictest content check that it has had.
    flaw: Finding | None = None
    user: str = ""  # The user's own checksum that it matches.

    @property
    def is_inside_another(self) -> bool:
        return self.tag.startswith(_BY_CONTENT)

    @property
    def verdict(self) -> Verdict:
        return "user_checksum" if self.user else self.verified

    def remote(self) -> RemoteFile:
        return RemoteFile(self.path, self.size, self.tag, self.content, self.ref)

    def is_copy_of(self, file: RemoteFile) -> bool:
        return self.tag == file.tag != "" and file.size in (self.size, None)


class Arrivals(msgspec.Struct):
    """Verified files of an unfinished tree. `next` is the offset to ask for after these."""

    folder: str
    records: list[Record]
    next: int
    more: bool = False


class Problem(msgspec.Struct):
    """An entry that cannot be staged. One without a code never fails a staging."""

    path: str
    reason: str
    code: Code | None = "bad_content"
    hint: str = ""
    offset: int | None = None


class Lines(Generic[T]):
    """JSON lines. msgspec is fast, but only json can carry names that are not UTF-8."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._decode = msgspec.json.Decoder(kind).decode
        self._encode = msgspec.json.Encoder().encode

    def encode(self, value: T) -> bytes:
        try:
            return self._encode(value) + b"\n"
        except UnicodeEncodeError:
            return json.dumps(msgspec.to_builtins(value)).encode() + b"\n"

    def decode(self, line: bytes) -> T:
        """Raises ValueError for a line that is torn or of another kind."""
        try:
            return self._decode(line)
        except msgspec.DecodeError:
            try:
                return msgspec.convert(json.loads(line), self._kind)
            except msgspec.ValidationError as error:
                raise ValueError(str(error)) from None


REMOTE_FILES = Lines(RemoteFile)
RECORDS = Lines(Record)
