"""What a stream's client, daemon and workers agree on: the order, the index, and their messages."""

from __future__ import annotations

import hashlib
import os
import struct
import weakref
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import isqrt
from typing import Annotated

from msgspec import Meta

from stagecache.core.errors import StagecacheError
from stagecache.core.inventory import StreamStatus
from stagecache.core.model import Notice
from stagecache.core.options import MOST_KEPT, StreamOptions

# In a stream's folder. docs/format.md says what each holds.
INDEX, SKIPPED, CURSORS = "index", "skipped", "cursors"
_Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
_Positive = Annotated[int, Meta(ge=1, le=(1 << 63) - 1)]
_ROUNDS, _SHORTEST_SIDE = 8, 16  # Fewer, or a smaller grid, would favour some orders.
_HEAD, _SPAN = struct.Struct("<16sQ"), struct.Struct("<2Q")


@dataclass(frozen=True)
class Terms:
    """What a stream is asked for, beyond a staging's options."""

    seed: _Count | None = 0  # None for the listing's own order.
    group: bool = StreamOptions.group
    side_files: tuple[str, ...] = ()
    window: _Positive | None = None
    keep: Annotated[int, Meta(ge=0, le=MOST_KEPT)] = StreamOptions.keep


@dataclass
class Follow:
    """A consumer asks after a stream that it has opened."""

    id: str
    has_just_locked: bool = False
    retries: bool = False  # If it has failed, it is to go on from where it was.


@dataclass(frozen=True)
class Turn:
    """The part of an epoch that one consumer takes."""

    seed: _Count | None
    number: _Count = 0
    rank: _Count = 0
    ranks: _Positive = 1
    start: _Count = 0
    step: _Positive = 1
    batch: _Positive = 1  # Of every `step` batches, it takes the first.


@dataclass
class Take:
    """A consumer asks for the samples from `position` on. It needs none before `done` any more."""

    cursor: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    turn: Turn
    position: _Count
    done: _Count
    stops: bool = False  # It wants no further sample.


@dataclass
class Taken:
    """The numbers of samples that are in place. Without any, ask again."""

    samples: list[int] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)  # Of the first few bad files.
    is_locked: bool = True  # Else the consumer must first lock its cursor's file.
    is_served: bool = True  # Else the stream must be opened again: it is cached, or was lost.


@dataclass
class Opening:
    """Until it is open, ask again."""

    stream: StreamStatus
    folder: str
    top: str | None = None  # The folder that the names are relative to, once it is open.
    warnings: list[Notice] = field(default_factory=list)
    needs_staging: bool = False  # It will not open. Stage it, and stream that version.


class _Shuffle:
    """A permutation of range(size) that takes no memory to speak of: a Feistel network on a grid.

    It rests on SHAKE-256 alone, since `random` may shuffle otherwise in another Python.
    """

    def __init__(self, size: int, key: str) -> None:
        self._size = size
        side = self._side = max(_SHORTEST_SIDE, isqrt(size) + 1)
        noise = hashlib.shake_256(key.encode()).digest(4 * side * _ROUNDS)
        tables = [*struct.iter_unpack(f"<{side}I", noise)]
        self._tables = [*zip(tables[::2], tables[1::2], strict=True)]

    def __getitem__(self, number: int) -> int:
        side = self._side
        while True:
            row, column = divmod(number, side)
            for down, across in self._tables:
                row = (row + down[column]) % side
                column = (column + across[row]) % side
            if (number := row * side + column) < self._size:
                return number


class Order:
    """The samples of a turn, by their numbers in the index."""

    def __init__(self, turn: Turn, samples: int) -> None:
        self._samples, key = samples, f"{turn.seed} {turn.number}"
        self._shuffle = range(samples) if turn.seed is None else _Shuffle(samples, key)
        self._spares = _Shuffle(samples, f"{key} spares")
        padded = -(-samples // turn.ranks) * turn.ranks
        self._places = range(turn.rank, padded, turn.ranks)[turn.start :]
        self._batch, self._stride = turn.batch, turn.batch * turn.step

    def __len__(self) -> int:
        batches, rest = divmod(len(self._places), self._stride)
        return batches * self._batch + min(rest, self._batch)

    def sample(self, position: int, skipped: Container[int]) -> int:
        """What stands in for a skipped sample depends only on its place in the whole epoch."""
        batches, rest = divmod(position, self._batch)
        place, samples = self._places[batches * self._stride + rest], self._samples
        if (sample := self._shuffle[place % samples]) not in skipped:
            return sample
        for later in range(place, place + samples):
            if (sample := self._spares[later % samples]) not in skipped:
                return sample
        message = "Every sample of the stream has a bad file."
        raise StagecacheError("bad_content", message, "Fix them, or pass on_bad='keep'.")


def encode_index(entries: Sequence[Sequence[str]]) -> bytes:
    """Of each sample's files and, as the last entry, the side files."""
    lines = [os.fsencode("\0".join(entry)) for entry in entries]
    ends = accumulate(map(len, lines), initial=_HEAD.size + 8 * (len(lines) + 1))
    body = struct.pack(f"<{len(lines) + 1}Q", *ends) + b"".join(lines)
    return _HEAD.pack(hashlib.sha256(body).digest(), len(lines) - 1) + body


class Index:
    """Reads an entry when it is asked for, so that no process holds a million names."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        digest, samples = _HEAD.unpack(os.pread(self._descriptor, _HEAD.size, 0))
        self.digest: str = digest.hex()
        self.samples: int = samples

    def files(self, sample: int) -> list[str]:
        """With the number of samples, the side files."""
        span = os.pread(self._descriptor, _SPAN.size, _HEAD.size + 8 * sample)
        start, end = _SPAN.unpack(span)
        line = os.pread(self._descriptor, end - start, start)
        return os.fsdecode(line).split("\0") if line else []

    def __iter__(self) -> Iterator[list[str]]:
        return map(self.files, range(self.samples))
