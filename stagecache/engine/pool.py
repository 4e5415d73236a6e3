"""Worker processes. Each serves one job at a time, so a job can always be ended by killing them."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from stagecache.credentials import Credentials
from stagecache.engine.channel import Channel, ChannelClosed
from stagecache.engine.nursery import Nursery

if TYPE_CHECKING:
    from stagecache.engine.worker.service import Service

_IDLE_SECONDS = 30


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as limit:
            quota, period = map(int, limit.read().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, -(-quota // period)))


class Worker:
    def __init__(self, channel: Channel, kill: Callable[[], None], caller: str) -> None:
        self._kill: Callable[[], None] | None = kill
        self.channel = channel
        self.caller = caller
        self.does = cast("Service", channel.peer)

    def kill(self) -> None:
        """Never waits: on a hung mount even SIGKILL does not end a process."""
        kill, self._kill = self._kill, None
        if kill:
            kill()
        self.channel.close()


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._nursery = Nursery()
        self._idle: dict[Worker, asyncio.TimerHandle] = {}

    async def hire(self, credentials: Credentials) -> Worker:
        # Cloud libraries remember credentials, so a worker never changes hands.
        fitting = [w for w in self._idle if w.caller == credentials.fingerprint]
        if fitting:
            self._idle.pop(fitting[-1]).cancel()
        worker = (
            fitting[-1]
            if fitting
            else Worker(*await self._nursery.spawn(), credentials.fingerprint)
        )
        try:
            await worker.does.act_for(credentials)
        except BaseException as error:
            worker.kill()
            if fitting and isinstance(error, ChannelClosed):
                return await self.hire(credentials)
            raise
        return worker

    def release(self, worker: Worker) -> None:
        worker.channel.target = None
        loop = asyncio.get_running_loop()
        self._idle[worker] = loop.call_later(_IDLE_SECONDS, self._dismiss, worker)
        if len(self._idle) > self.size + 2:
            self._dismiss(next(iter(self._idle)))

    def close(self) -> None:
        for worker in [*self._idle]:
            self._dismiss(worker)
        self._nursery.close()

    def _dismiss(self, worker: Worker) -> None:
        self._idle.pop(worker).cancel()
        worker.kill()


class Crew:
    """The workers of one job. The first is its lead, which lists, plans and signs in."""

    def __init__(self, pool: Pool, credentials: Credentials) -> None:
        self._pool, self._credentials = pool, credentials
        self._workers: list[Worker] = []

    def __enter__(self) -> Crew:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """After a failure, a worker may still be writing, or hang."""
        if failure:
            self.kill()
        self.release()

    async def lead(self) -> Worker:
        return self._workers[0] if self._workers else await self.hire()

    async def hire(self) -> Worker:
        self._workers.append(await self._pool.hire(self._credentials))
        return self._workers[-1]

    def release(self, keep: int = 0) -> None:
        """Only for workers that have finished. The lead goes last, and so is hired first."""
        while len(self._workers) > keep:
            self._pool.release(self._workers.pop())

    def kill(self) -> None:
        while self._workers:
            self._workers.pop().kill()
