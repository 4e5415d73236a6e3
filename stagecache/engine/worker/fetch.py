"""A worker's share of a transfer: it takes batches for as long as it has room for them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from blake3 import blake3

from stagecache.engine.messages import Fetched, Order, Setbacks, Supervisor
from stagecache.engine.tasks import Gate, Tasks
from stagecache.engine.worker.batches import unpack
from stagecache.engine.worker.checksums import holds_for, mismatch, record_of
from stagecache.engine.worker.large import LargeFile
from stagecache.engine.worker.retry import Call, Reader
from stagecache.engine.worker.selection import refusal
from stagecache.engine.worker.spans import Span
from stagecache.errors import StagecacheError
from stagecache.files import Record, RemoteFile
from stagecache.sources.protocol import Proof, Unusable
from stagecache.store.cost import blocks

LARGEST_BUFFERED = 8 << 20
_BUDGET = 128 << 20
# More than half, so that the next large file is left to another worker.
_BUDGET_OF_A_LARGE_FILE = 72 << 20
_MOST_LARGE_FILES = 16
_MOST_FETCHES = 4
_REPORT_SECONDS = 0.1
_REFUSALS_THAT_SAY_ENOUGH = 100


class Fetcher:
    def __init__(self, order: Order, reader: Reader, supervisor: Supervisor) -> None:
        self._order, self._reader, self._supervisor = order, reader, supervisor
        self._workspace = order.workspace
        self._budget = Gate(_BUDGET)
        self._large_files = Gate(_MOST_LARGE_FILES)
        self._records: list[Record] = []
        self._fetched = Fetched()
        self._setbacks = Setbacks()

    async def run(self, take: Callable[[], Awaitable[bytes | None]]) -> Setbacks:
        self._tasks = Tasks(self._dispatch(take))
        self._tasks.spawn(self._keep_reporting(), background=True)
        try:
            await self._tasks.join()
        except StagecacheError:
            self._workspace.record(self._records)
            raise
        await self._report()
        return self._setbacks

    async def _dispatch(self, take: Callable[[], Awaitable[bytes | None]]) -> None:
        while batch := await take():
            await self._reader.open()
            for file in unpack(batch):
                if file.size is not None and file.size <= LARGEST_BUFFERED:
                    await self._budget.enter(file.size)
                    await self._reader.pacer.enter()
                    self._tasks.spawn(self._fetch_small(file, file.size))
                else:
                    weight = min(file.size or _BUDGET // 16, _BUDGET_OF_A_LARGE_FILE)
                    await self._large_files.enter()
                    await self._budget.enter(weight)
                    self._tasks.spawn(self._fetch_large(file, weight))
            async with self._budget.passing(_BUDGET // 2):
                pass

    async def _fetch_small(self, file: RemoteFile, size: int) -> None:
        try:
            with self._noting_setbacks(file):
                data, proof = await self._download(file, size)
                info = self._workspace.put(file.path, data)
                digest = blake3(data).hexdigest()
                self._records.append(
                    record_of(file, proof, digest, size, info.st_ino, info.st_mtime_ns)
                )
                self._fetched.files += 1
                self._fetched.written += blocks(size)
        finally:
            self._reader.pacer.finished(size)
            self._budget.leave(size)

    async def _download(self, file: RemoteFile, size: int) -> tuple[bytes, Proof]:
        chunks: list[bytes] = []

        def take(offset: int, data: bytes) -> None:
            if not offset:
                chunks.clear()
            chunks.append(data)

        for _ in range(_MOST_FETCHES):
            if self._order.metered:
                await self._supervisor.permit(size)
            came_along = await Span(self._reader, file, None, take, self._fetched).read()
            proof = came_along or await self._proof(file, True)
            data = b"".join(chunks)
            if holds_for(proof.checksum, data):
                return data, proof
            if proof.checksum and proof.checksum.assumed:
                proof = await self._proof(file, False)
                if holds_for(proof.checksum, data):
                    return data, proof
        raise mismatch(file, proof.checksum)

    async def _proof(self, file: RemoteFile, assume: bool) -> Proof:
        call = Call(f"a request for the checksum of {file.path!r}")
        return await self._reader.retrying(call, lambda: self._reader.source.proof(file, assume))

    async def _fetch_large(self, file: RemoteFile, weight: int) -> None:
        def make_way() -> None:
            nonlocal weight
            self._budget.leave(weight)
            weight = 0

        permit = self._supervisor.permit if self._order.metered else None
        large = LargeFile(file, self._workspace, self._reader, self._fetched, permit, make_way)
        try:
            with self._noting_setbacks(file):
                await large.fetch(lambda assume: self._proof(file, assume))
                self._fetched.files += 1
        finally:
            make_way()
            self._large_files.leave()

    @contextlib.contextmanager
    def _noting_setbacks(self, file: RemoteFile) -> Iterator[None]:
        try:
            yield
        except Unusable as unusable:
            problems = self._setbacks.problems
            problems.append(unusable.problem)
            hopeless = self._order.options.on_bad == "fail" and unusable.problem.code
            if hopeless and len(problems) >= _REFUSALS_THAT_SAY_ENOUGH:
                raise refusal(problems, at_least=True) from None
        except StagecacheError as error:
            if error.code != "source_changed":
                raise
            self._setbacks.changed.append(file.path)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self._report()

    async def _report(self) -> None:
        # Journal first: a file that is reported as done survives a kill.
        self._workspace.record(self._records)
        self._records.clear()
        fetched = self._fetched
        news = Fetched(fetched.files, fetched.bytes, fetched.written)
        fetched.files = fetched.bytes = fetched.written = 0
        if news != fetched:
            await self._supervisor.report(news)
