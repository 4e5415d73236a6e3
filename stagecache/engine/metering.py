"""One transfer's share of the node's bandwidth."""

from __future__ import annotations

import asyncio

from stagecache.engine.sharing import Bandwidth
from stagecache.engine.tasks import Gate

_SLICES_A_SECOND = 8


class Meter:
    """Books only a moment ahead, so that a newcomer gets its turn and a cancel wastes little."""

    def __init__(self, bandwidth: Bandwidth, background: bool) -> None:
        self._bandwidth, self._background = bandwidth, background
        self._slice = max(1, (bandwidth.limit or 0) // _SLICES_A_SECOND)
        self._booked = Gate(self._slice)
        self._turn = asyncio.Lock()

    async def permit(self, size: int) -> None:
        if not self._bandwidth.limit:
            await self._bandwidth.permit(size, self._background)
            return
        async with self._turn:
            while size > self._slice:
                await self._bandwidth.permit(self._slice, self._background)
                size -= self._slice
            await self._booked.enter(size)
        try:
            await self._bandwidth.permit(size, self._background)
        finally:
            self._booked.leave(size)
