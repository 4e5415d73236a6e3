"""Blocking calls that may never return."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_Call = tuple[Callable[[], Any], "asyncio.Future[Any]"]


class Threads:
    """Unlike an executor, it has no size for hung calls to use up, and never joins a thread."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._started = 0
        self._busy = 0

    async def run(self, call: Callable[[], T]) -> T:
        """Cancelling abandons the call; its result is then dropped."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._busy += 1
        if self._busy > self._started:
            threading.Thread(target=self._serve, daemon=True).start()
            self._started += 1
        self._calls.put((call, future))
        return await future

    def close(self) -> None:
        for _ in range(self._started):
            self._calls.put(None)

    def _serve(self) -> None:
        while item := self._calls.get():
            self._call(*item)

    def _call(self, call: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        try:
            outcome = (call(), None)
        except Exception as error:
            outcome = (None, error)  # type: ignore[assignment]
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(self._settle, future, *outcome)

    def _settle(self, future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
        self._busy -= 1
        if future.done():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)
