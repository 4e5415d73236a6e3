"""Keeping one user's jobs from taking every lane."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from stagecache.callers import Caller

MOST_RUNNING_FOR_A_USER = 6


class Fairness:
    def __init__(self) -> None:
        self._running: Counter[int] = Counter()
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def turn(self, waiting: set[Caller]) -> AsyncIterator[None]:
        """A job runs on the share of any who waits for it. Call `stir` after adding one."""
        while not (sponsor := next(filter(self._has_room, waiting), None)):
            await self._changed.wait()
        self._running[sponsor.uid] += 1
        try:
            yield
        finally:
            self._running[sponsor.uid] -= 1
            self.stir()

    def stir(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _has_room(self, caller: Caller) -> bool:
        return caller.admin or self._running[caller.uid] < MOST_RUNNING_FOR_A_USER
