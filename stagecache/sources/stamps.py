"""Making a file's time a safe tag."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable

_COARSE_TICK = 2.0  # FAT and SMB; SFTP and HTTP count whole seconds.
_FINE_TICK = 0.02  # The kernel's clock moves in jiffies.


async def outwait(stamps: Iterable[float]) -> None:
    """Wait until the tick of every stamp is over.

    A rewrite within one tick leaves size and time as they were. Whatever is read after the tick
    includes such a rewrite, and any later one changes the time.
    """
    now, wait = time.time(), 0.0
    for stamp in stamps:
        tick = _COARSE_TICK if stamp.is_integer() else _FINE_TICK
        if stamp < now + tick:  # One far in the future was set by hand.
            wait = max(wait, min(tick, stamp + tick - now))
    if wait:
        await asyncio.sleep(wait)
