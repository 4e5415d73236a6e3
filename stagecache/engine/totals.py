"""What the daemon has done since it started."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Protocol

from stagecache.model import Staging


class _Tally(Protocol):
    fetched_files: int
    fetched_bytes: int


class Totals:
    def __init__(self) -> None:
        self.ended: Counter[tuple[str, str]] = Counter()  # By state and error code.
        self.hits = 0  # Ready without a fetch.
        self.stale = 0
        self.on_end: list[Callable[[Staging, float], object]] = []  # Given its seconds.
        self._files = self._bytes = 0
        self._running: dict[int, _Tally] = {}

    @property
    def fetched_files(self) -> int:
        return self._files + sum(tally.fetched_files for tally in self._running.values())

    @property
    def fetched_bytes(self) -> int:
        return self._bytes + sum(tally.fetched_bytes for tally in self._running.values())

    @contextlib.contextmanager
    def counting(self, tally: _Tally) -> Iterator[None]:
        self._running[id(tally)] = tally
        try:
            yield
        finally:
            del self._running[id(tally)]
            self._files += tally.fetched_files
            self._bytes += tally.fetched_bytes

    def add(self, staging: Staging, seconds: float) -> None:
        self.ended[staging.state, staging.error.code if staging.error else ""] += 1
        self.hits += staging.state == "ready" and not staging.fetched_files
        self.stale += staging.stale
        for tell in self.on_end:
            tell(staging, seconds)
