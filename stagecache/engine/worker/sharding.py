"""Splitting a listing into shards: largest first, each to the shard that is lightest so far.

Which file goes where is part of the contract, since it decides the shards' versions.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from xxhash import xxh3_128_intdigest

from stagecache.engine.messages import Order
from stagecache.engine.worker.recording import Recording
from stagecache.engine.worker.selection import fault_in
from stagecache.engine.worker.sieve import Sieve
from stagecache.errors import StagecacheError
from stagecache.sources.protocol import Page
from stagecache.units import count

_UNSELECTED, _MISNAMED, _ELSEWHERE, _OWN = range(4)
_NUMBER_BITS, _NAME_BITS = 32, 128


@dataclass
class Elsewhere:
    """What the other shards hold."""

    folders: set[str] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)  # Only if there is a checksum list to match.
    archives: bool = False


class Split:
    """It reads the whole listing, so make it on a thread. An archive's volumes stay together."""

    def __init__(self, order: Order, recording: Recording, index: int, shards: int) -> None:
        self._order, self._recording, self._index, self._shards = order, recording, index, shards
        self._fates = bytearray()  # Of each file, in the order of the listing.
        self._volumes: dict[int, list[int]] = {}  # By the number of an archive's first.
        self._sum = 0
        units = self._weigh()
        self._units = len(units)
        self._deal(units)

    @property
    def listing(self) -> str:
        """The same for all shards of the same data."""
        return f"l1-{self._sum % 2**128:032x}"

    @property
    def is_empty(self) -> bool:
        return self._units <= self._index

    def own_files(self) -> Recording:
        own = Recording(is_pack=self._recording.is_pack)
        for page, fates in self._pages():
            files = [file for file, fate in zip(page.files, fates, strict=True) if fate == _OWN]
            own.add(Page(files, single_file=page.single_file))
        return own

    def shard(self) -> tuple[Recording, Elsewhere]:
        """What is no selected file goes to the first, and what fails a staging to all."""
        if not self._units:
            return self._recording, Elsewhere()  # Each says why, as it would unsharded.
        self._expect_files()
        options, is_first = self._order.options, self._index == 0
        fails = options.on_bad == "fail"
        kept = {_OWN, _UNSELECTED if is_first else _OWN, _MISNAMED if is_first or fails else _OWN}
        own, elsewhere = Recording(is_pack=self._recording.is_pack), Elsewhere()
        for page, fates in self._pages():
            pairs = [*zip(page.files, fates, strict=True)]
            others = [file.path for file, fate in pairs if fate == _ELSEWHERE]
            elsewhere.folders.update(path.rpartition("/")[0] for path in others)
            if options.checksums:
                elsewhere.paths.update(others, (problem.path for problem in page.problems))
            if not is_first:
                problems = [problem for problem in page.problems if problem.code and fails]
                page = replace(page, folders=[], more=[], problems=problems)
            own.add(replace(page, files=[file for file, fate in pairs if fate in kept]))
        elsewhere.archives = any(self._fates[number] != _OWN for number in self._volumes)
        return own, elsewhere

    def _weigh(self) -> list[int]:
        """One number for each file or archive, which takes less memory than any tuple."""
        sieve, fates = Sieve(self._order), self._fates
        units: list[int] = []
        archives: dict[str, list[tuple[int, int]]] = {}
        for page in self._recording:
            selection = sieve.meet(page)
            for folder in filter(selection.wants_folder, page.folders):
                self._note(f"{folder}/")
            for file in page.files:
                kind = sieve.names.kind_of(file.path, selection)
                if isinstance(kind, tuple):
                    archives.setdefault(kind[0], []).append((len(fates), file.size or 0))
                elif not kind or not selection.wants(file.path, page.single_file):
                    fates.append(_UNSELECTED)
                    continue
                elif fault_in(file.path):
                    fates.append(_MISNAMED)
                    continue
                else:
                    units.append(_unit(file.size or 0, file.path, len(fates)))
                fates.append(_ELSEWHERE)
                self._note(f"{file.path}\0{file.size}\0{file.tag}")
        for path, volumes in archives.items():
            numbers, sizes = zip(*volumes, strict=True)
            self._volumes[numbers[0]] = [*numbers]
            units.append(_unit(sum(sizes), path, numbers[0]))
        return units

    def _note(self, entry: str) -> None:
        """A sum does not depend on the order of the listing."""
        self._sum += _hash(entry)

    def _deal(self, units: list[int]) -> None:
        units.sort(reverse=True)
        loads = [(0, shard) for shard in range(min(self._shards, len(units)))]
        for unit in units:
            load, shard = loads[0]
            heapq.heapreplace(loads, (load + (unit >> _NAME_BITS + _NUMBER_BITS), shard))
            if shard == self._index:
                first = unit & (1 << _NUMBER_BITS) - 1
                for number in self._volumes.get(first) or (first,):
                    self._fates[number] = _OWN

    def _pages(self) -> Iterator[tuple[Page, bytearray]]:
        start = 0
        for page in self._recording:
            yield page, self._fates[start : (start := start + len(page.files))]

    def _expect_files(self) -> None:
        """Every shard fails, so that no node starts alone."""
        if self._units < self._shards:
            whole = " Archives are not split." * bool(self._volumes)
            raise StagecacheError(
                "source_empty",
                f"Some of {self._shards} shards of {self._order.location.name} would be "
                f"empty: the selection is only {count(self._units, 'file')}.{whole}",
                "Use fewer shards, or stage all of it on every node.",
            )


def _unit(size: int, path: str, number: int) -> int:
    """Equal sizes are ordered by a hash of the path, which mixes the classes."""
    return (max(size, 1) << _NAME_BITS | _hash(path)) << _NUMBER_BITS | number


def _hash(text: str) -> int:
    return xxh3_128_intdigest(text.encode(errors="surrogateescape"))
