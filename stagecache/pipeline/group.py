"""The workers of one job, as its coordinator sees them: itself, and its helpers."""

from __future__ import annotations

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice
from operator import attrgetter
from typing import Any, Generic, TypeVar

from stagecache.auth.policy import take_reached
from stagecache.core.credentials import Remote
from stagecache.core.files import REMOTE_FILES, RemoteFile
from stagecache.core.locations import Location
from stagecache.core.tasks import Tasks, wait_at_most
from stagecache.pipeline.fetch import Fetcher
from stagecache.pipeline.job import (
    ENOUGH_HELPERS,
    Daemon,
    JobSpec,
    KeyRange,
    TaskErrors,
    helpers_among,
)
from stagecache.pipeline.peers import Readers
from stagecache.pipeline.space import Task, TaskSpace
from stagecache.sources import connector_for
from stagecache.sources.protocol import Access, Context, Cursor, Page
from stagecache.sources.reader import Reader, SharedSignIn
from stagecache.workers.channel import Channel

T = TypeVar("T")

_FILES_IN_A_RANGE, _MOST_FILES_IN_A_RANGE, _BYTES_IN_A_RANGE = 128, 512, 16 << 20
_PACKED_FILES_IN_A_RANGE = 4096  # These come many to a request.
_FILES_FOR_A_HELPER, _BYTES_FOR_A_HELPER = 200, 32 << 20  # What makes one worth its start.
_SECONDS_BETWEEN_LOOKS = 0.5


def key_ranges(files: list[RemoteFile], earlier: int) -> Iterator[KeyRange]:
    """Cut them into units of work: by key, after those that go by where a pack or peer has them.

    The ranges grow with the number of `earlier` files, since each costs the coordinator a call.
    """
    usual = min(_MOST_FILES_IN_A_RANGE, max(_FILES_IN_A_RANGE, earlier // 64))
    packed = sorted([file for file in files if file.packed], key=_where_it_lies)
    loose = sorted([file for file in files if not file.packed], key=attrgetter("path"))
    for some, most in ((packed, _PACKED_FILES_IN_A_RANGE), (loose, usual)):
        before, start = [0, *accumulate([file.size or 0 for file in some])], 0
        while start < len(some):
            end = min(start + most, bisect_left(before, before[start] + _BYTES_IN_A_RANGE))
            yield KeyRange.of(some[start:end])
            start = end


def _where_it_lies(file: RemoteFile) -> tuple[int, str, int]:
    assert file.packed
    return file.packed.peer or 0, file.packed.container.path, file.packed.offset


@dataclass
class _Call(Generic[T]):
    number: int
    call: Callable[[], T]

    def run(self, job: JobSpec, space: TaskSpace) -> T:
        return self.call()


class WorkerGroup:
    """Helpers call `next_ranges` and `sign_in` over their own connection to the coordinator."""

    def __init__(
        self,
        job: JobSpec,
        remotes: dict[str, Remote],
        daemon: Daemon,
        accept: Callable[[object], Awaitable[Channel]],
    ) -> None:
        """`accept` takes up the connection to a helper that the daemon has just added."""
        self.daemon = daemon
        self.background = Tasks()  # A failure of one ends the pass, and the pass's end ends all.
        self._job, self._remotes, self._accept = job, remotes, accept
        self._sign_ins = [self._sign_in_to(place) for place in (job.location, job.pack) if place]
        self.readers = Readers(job, self.sign_in, daemon)
        self.most_fetchers = 1  # As far as the source is known.
        self.usable = job.workers  # For fetching. A stream leaves some cores to its consumers.
        self._helpers: list[Channel] = []
        self._idle: list[Channel] = []
        self._fetching: deque[Channel] = deque()  # They stay so until the listing has ended.
        self._ranges: deque[KeyRange] = deque()
        self._waiting_requests = self._waiting_bytes = 0
        self._more_ranges, self._has_all_ranges = asyncio.Event(), False
        self._has_grown = asyncio.Event()
        self._fetchers: list[asyncio.Task[TaskErrors]] = []
        self.on_taken: Callable[[KeyRange], object] = lambda _: None

    def close(self) -> None:
        self.readers.close()
        for helper in self._helpers:
            helper.close()

    def reader_for(self, place: Location) -> Reader:
        """For a place beside the source, such as a checksum list."""
        return Reader(self._sign_in_to(place), place.name, self._job.settings)

    async def list_part(self, cursor: Cursor) -> Page:
        """Parsing is the largest cost that a file has here, so the helpers do that too."""
        source = self.readers.source
        if len(self._fetching) < ENOUGH_HELPERS or not source.access.concurrency.shares_listing:
            return await source.list_part(cursor)
        self._fetching.rotate()
        listed: tuple[Page, bytes] = await self._fetching[0].call("list_part", cursor)
        return replace(listed[0], files=REMOTE_FILES.decode_all(listed[1]))

    def fetch(self, ranges: Iterable[KeyRange]) -> None:
        """In this order, by whichever worker has room."""
        for key_range in ranges:
            self._ranges.append(key_range)
            self._waiting_requests += key_range.requests
            self._waiting_bytes += key_range.size
        if self._ranges and not self._fetchers:
            own = Fetcher(self._job, self.readers, self.daemon).run(self._own_ranges)
            self._fetchers.append(self.background.spawn(own, background=True))
            self.background.spawn(self._add_fetchers(), background=True)
        self._more_ranges.set()
        self._has_grown.set()

    @property
    def queued(self) -> int:
        """The ranges that no worker has taken yet."""
        return len(self._ranges)

    async def finish_fetching(self) -> TaskErrors:
        self._has_all_ranges = True
        self._more_ranges.set()
        errors = TaskErrors()
        for fetcher in self._fetchers:  # The list may still grow.
            errors.add(await fetcher)
        errors.reached += take_reached()
        return errors

    async def run_all(
        self, tasks: Iterable[Task[T]], then: Callable[[Any, T], Awaitable[None]]
    ) -> None:
        """A worker takes its next task only after `then` has dealt with its last one's result."""

        async def work(helper: Channel) -> None:
            for task in pending:
                await then(task, await helper.call("run_task", task, self._job))
            self._idle.append(helper)

        async def work_here() -> None:
            while len(helping) < ENOUGH_HELPERS and (task := next(pending, None)):
                await then(task, await run_task(task, self._job, self.daemon))

        async def add_worker() -> None:
            if helper := await self._helper():
                helping.append(working.spawn(work(helper)))

        rest = iter(tasks)
        first = [*islice(rest, self._job.workers)]
        pending, helping = chain(first, rest), list[object]()
        working = Tasks(work_here())
        for _ in range(helpers_among(len(first))):
            if self._idle:
                helping.append(working.spawn(work(self._idle.pop())))
            else:  # If the work is done before this helper has started, nobody waits for it.
                working.spawn(add_worker(), background=True)
        await working.join()

    async def call_all(
        self, calls: Iterable[Callable[[], T]], take: Callable[[T], object] = lambda _: None
    ) -> None:
        """As tasks that need no space. `take` gets their results in the order of the calls."""
        early: dict[int, T] = {}
        due = 0

        async def put_in_order(task: _Call[T], result: T) -> None:
            nonlocal due
            early[task.number] = result
            while due in early:
                take(early.pop(due))
                due += 1

        await self.run_all((_Call(*each) for each in enumerate(calls)), put_in_order)

    async def on_a_helper(self, function: Callable[..., T], *arguments: object) -> T | None:
        """None if there is no helper to be had."""
        if not (helper := await self._helper()):
            return None
        result: T = await helper.call("call", function, *arguments)
        self._idle.append(helper)
        return result

    async def next_ranges(self, requests: int) -> list[KeyRange]:
        """One, and more if they are small and that many requests are wanted. Empty at the end."""
        while not self._ranges and not self._has_all_ranges:
            self._more_ranges.clear()
            await self._more_ranges.wait()
        taken, room = list[KeyRange](), 2 * _BYTES_IN_A_RANGE
        while self._ranges and (not taken or (requests > 0 and self._ranges[0].size <= room)):
            taken.append(key_range := self._ranges.popleft())
            requests, room = requests - key_range.requests, room - key_range.size
            self._waiting_requests -= key_range.requests
            self._waiting_bytes -= key_range.size
            self.on_taken(key_range)
        return taken

    async def _own_ranges(self, requests: int) -> list[KeyRange]:
        return [] if len(self._fetching) >= ENOUGH_HELPERS else await self.next_ranges(requests)

    async def sign_in(self, rejected: Access | None, to_pack: bool) -> Access:
        """One sign-in serves all the workers."""
        return await self._sign_ins[to_pack](rejected)

    def _sign_in_to(self, place: Location) -> SharedSignIn:
        job = self._job
        mounts = job.mounts if place == job.location else ()
        context = Context.of(job.settings, job.location, mounts)
        context = replace(context, misdescribed=job.misdescribed, lists_once=job.stream is not None)
        return SharedSignIn(connector_for(place, self._remotes), context)

    async def _add_fetchers(self) -> None:
        starting = 0

        async def fetch_on(helper: Channel) -> TaskErrors:
            self._fetching.append(helper)
            errors: TaskErrors = await helper.call("fetch", self._job)
            self._idle.append(helper)
            return errors

        async def add() -> None:
            nonlocal starting
            helper = await self._helper()
            starting -= 1
            if helper and (self._ranges or not self._has_all_ranges):
                self._fetchers.append(self.background.spawn(fetch_on(helper), background=True))
            elif helper:
                self._idle.append(helper)

        await asyncio.sleep(0.002)  # This process takes its own range first.
        while self._ranges or not self._has_all_ranges:
            useful = self._waiting_requests // _FILES_FOR_A_HELPER
            useful += self._waiting_bytes // _BYTES_FOR_A_HELPER
            wanted = min(1 + useful, 1 + len(self._ranges), self.usable, self.most_fetchers)
            for _ in range(helpers_among(wanted) - len(self._fetchers[1:]) - starting):
                starting += 1
                self.background.spawn(add(), background=True)
            self._has_grown.clear()
            # The daemon may have more to spare.
            await wait_at_most(_SECONDS_BETWEEN_LOOKS, self._has_grown)

    async def _helper(self) -> Channel | None:
        async def add() -> None:
            if await self.daemon.add_helper():
                self._helpers.append(await self._accept(self))
                self._idle.append(self._helpers[-1])

        if not self._idle:  # Shielded, since a helper that nobody waits for any more is still ours.
            await asyncio.shield(self.background.spawn(add(), background=True))
        return self._idle.pop() if self._idle else None


async def run_task(task: Task[T], job: JobSpec, daemon: Daemon) -> T:
    space = TaskSpace(daemon)
    result = await asyncio.to_thread(task.run, job, space)
    await asyncio.to_thread(space.settle)
    return result
