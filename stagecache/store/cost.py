"""What things take on disk."""

from __future__ import annotations

from dataclasses import dataclass

_BLOCK = 4096
# A file's folder entry, its line in the journal and then the manifest, and its rows in the index.
_BOOKKEEPING = 900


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
