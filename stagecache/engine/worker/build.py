"""One pass, in a job's lead worker: list, plan, reserve, link, and fetch its own share."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import time

from blake3 import blake3
from xxhash import xxh3_128_intdigest

from stagecache.engine.messages import (
    NamesDropped,
    Need,
    Order,
    Setbacks,
    Supervisor,
    Unchanged,
    Unsettled,
)
from stagecache.engine.tasks import Tasks
from stagecache.engine.worker.batches import Batches
from stagecache.engine.worker.fetch import LARGEST_BUFFERED, Fetcher
from stagecache.engine.worker.listing import list_source, pages_of
from stagecache.engine.worker.retry import Reader
from stagecache.engine.worker.reuse import Reuse
from stagecache.engine.worker.selection import Selection
from stagecache.engine.worker.signing_in import SharedSignIn
from stagecache.files import REMOTE_FILES, RemoteFile
from stagecache.model import Notice, Verified
from stagecache.options import Options
from stagecache.sources.protocol import Connector, Context, Cursor, Page
from stagecache.store import inspection, sealing
from stagecache.store.cost import Cost, blocks, bookkeeping
from stagecache.store.manifest import Header
from stagecache.store.workspace import PIECE, logged_pieces, part_name

_CHECKPOINT_SECONDS = 2.0
_ALARMING_LOSS = 0.2
# What the listing alone cannot tell about a tree.
_LASTING_WARNINGS = ("content_encoding", "shrunk")


class Build:
    def __init__(self, order: Order, connector: Connector, supervisor: Supervisor) -> None:
        self._order, self._supervisor, self._workspace = order, supervisor, order.workspace
        self.sign_in = SharedSignIn(connector, Context(str(order.settings.root), order.mounts))
        self.batches = Batches()
        self._began = time.time()
        self._need = Need(mounts=order.mounts)
        options = Options(keep_junk=True) if order.repair else order.options
        self._selection = Selection(options, order.dropped)
        self._reuse = Reuse(order, self._origin(), self._need)
        self._arrived: list[RemoteFile] = []
        self._news = asyncio.Event()
        self._listed = self._opened = False
        self._digest = self._name_bytes = 0
        self._to_write = Cost()
        self._parts: set[str] = set()
        self._resuming = self._workspace.exists()
        self._outcome: Unchanged | Setbacks = Setbacks()

    def _origin(self) -> str:
        """Shared by every prefix of one place. The part that may hold a secret is hashed."""
        place, mark, query = self._order.location.identity.partition("?")
        hidden = mark + blake3(os.fsencode(query)).hexdigest(16) if mark else ""
        return f"{self._order.endpoint} {place}{hidden}"

    async def plan(self) -> Need:
        """List and count, writing nothing."""
        with self._reading():
            await self._list_and_sift()
            if self._matches_base():
                self._need.missing = Cost()
        return self._need

    async def run(self) -> Unchanged | Setbacks:
        async def fetch() -> None:
            setbacks = await fetcher.run(self.batches.take)
            if not isinstance(self._outcome, Unchanged):
                self._outcome = setbacks

        with self._reading():
            fetcher = Fetcher(self._order, self._reader, self._supervisor)
            tasks = Tasks(self._prepare(), fetch())
            tasks.spawn(self._keep_syncing(), background=True)
            await tasks.join()
        return self._outcome

    def _reading(self) -> contextlib.ExitStack:
        self._reader = Reader(self.sign_in, self._order)
        stack = contextlib.ExitStack()
        stack.callback(self._reader.close)
        stack.callback(self._reuse.close)
        return stack

    async def _prepare(self) -> None:
        await self._list_and_sift()
        order = self._order
        inspected = await self._inspect_donors()
        if order.base and self._matches_base() and not inspected[order.base.name].paths:
            lasting = [n for n in order.base.header.warnings if n.code in _LASTING_WARNINGS]
            self._outcome = Unchanged(self._selection.warnings(self._empty_folders) + lasting)
        elif order.settled not in (None, listing := f"{self._digest:x}"):
            raise Unsettled(listing)
        else:
            await self._fill_workspace(inspected)
        self.batches.close()

    async def _list_and_sift(self) -> None:
        await Tasks(self._list(), self._sift()).join()
        selection = self._selection
        self._empty_folders = selection.empty_folders()
        if selection.clashes and self._order.options.on_bad != "fail":
            raise NamesDropped(*selection.clashes, *self._order.dropped)
        selection.expect_usable(self._order.location.name)
        self._count_space()

    async def _list(self) -> None:
        order = self._order
        if order.repair and order.base:
            for page in pages_of(order.base):
                self._take(page)
                await asyncio.sleep(0)
        else:
            await list_source(self._reader, not order.contacted, self._take)
        self._listed = True
        self._news.set()

    def _take(self, page: Page) -> list[Cursor]:
        self._arrived += self._selection.admit(page)
        if not self._order.repair:
            self._need.spreads = self._reader.access.spreads
        if page.mounts:
            self._need.mounts = tuple(page.mounts)
        self._news.set()
        return [cursor for cursor in page.more if self._selection.wants_folder(cursor.folder)]

    async def _sift(self) -> None:
        """Decide what to fetch as pages arrive, and start on it if its space is free."""
        need, reuse = self._need, self._reuse
        if reuse.is_possible:
            await asyncio.to_thread(reuse.load)
        while self._arrived or not self._listed:
            await self._news.wait()
            self._news.clear()
            files, self._arrived = self._arrived, []
            need.files += len(files)
            need.bytes += sum(file.size or 0 for file in files)
            self._name_bytes += sum(len(file.path) for file in files)
            if self._order.settled is not None:
                self._digest += sum(xxh3_128_intdigest(REMOTE_FILES.encode(f)) for f in files)
            if files and reuse.is_possible:
                single = self._selection.single_file is not None
                files = await asyncio.to_thread(reuse.sift, files, single)
            self._queue(files)
            self._count_space()
            if not self._order.dry:
                granted = await self._supervisor.reserve(need)
                if granted and self._order.settled is None and not self._selection.doomed:
                    self._release()

    def _queue(self, files: list[RemoteFile]) -> None:
        need, size, on_disk = self._need, 0, 0
        for file in files:
            rest = file.size or 0
            if rest > LARGEST_BUFFERED and self._resuming:
                pieces = logged_pieces(self._workspace, file)
                kept = sum(min(PIECE, rest - start) for start in pieces if 0 <= start < rest)
                need.present += Cost(kept)
                rest -= kept
            if file.size is None or file.size > LARGEST_BUFFERED:
                self._parts.add(part_name(file))
            size += rest
            on_disk += blocks(rest)
        need.fetch_files += len(files)
        need.fetch_bytes += size
        self._to_write += Cost(on_disk, len(files))
        if not self._order.dry:
            self.batches.add(files)

    def _count_space(self) -> None:
        self._need.missing = self._to_write + self._bookkeeping()

    def _bookkeeping(self) -> Cost:
        return bookkeeping(self._need.files, len(self._selection.folders), self._name_bytes)

    def _release(self) -> None:
        self._make_folders()
        self.batches.release()

    def _make_folders(self) -> None:
        if not self._opened:
            self._workspace.open()
            self._opened = True
        for folder in self._selection.new_folders:
            self._workspace.make_folder(folder)
        self._selection.new_folders.clear()

    def _matches_base(self) -> bool:
        base = self._order.base
        return (
            base is not None
            and len(self._reuse.from_base) == self._need.files == base.header.files
            and self._empty_folders == base.header.empty_folders
            and self._selection.single_file == base.header.single_file
        )

    async def _inspect_donors(self) -> dict[str, inspection.Damage]:
        """Look at the whole of each tree that lends much. Of the others, each file that is lent."""
        inspected = {}
        for name, tree in self._reuse.donors.items():
            is_base = tree.header.dataset == self._order.dataset
            if is_base or self._need.borrowed[name].inodes * 10 >= tree.header.files:
                inspected[name] = await asyncio.to_thread(inspection.inspect, tree)
                await self._supervisor.inspected(name, inspected[name])
        return inspected

    async def _fill_workspace(self, inspected: dict[str, inspection.Damage]) -> None:
        need, selection = self._need, self._selection
        if self._resuming:
            self._make_folders()
            sweep = self._workspace.sweep
            await asyncio.to_thread(sweep, selection.files, selection.folders, self._parts)
        if self._reuse.donors:
            need.step = "listed"
            if await self._supervisor.reserve(need):
                self._release()
            self._make_folders()
            self._queue(await asyncio.to_thread(self._reuse.link, inspected))
            self._count_space()
            # Linking gave the lenders' files a new ctime, which would have them all hashed again.
            with inspection.own_changes() as until:
                pass
            for name, damage in inspected.items():
                if not damage.paths:
                    await self._supervisor.inspected(name, inspection.Damage(checked_ns=until))
        need.step = "linked"
        await self._supervisor.reserve(need)
        self._release()

    async def _keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(_CHECKPOINT_SECONDS)
            if self._opened:
                await asyncio.to_thread(self._workspace.checkpoint)

    def seal(self, setbacks: Setbacks) -> Header:
        order, selection = self._order, self._selection
        if setbacks.problems:
            selection.leave_out(setbacks.problems)
            self._empty_folders = selection.empty_folders()
            selection.expect_usable(order.location.name)
            self._workspace.sweep(selection.files, selection.folders, ())
        serial = secrets.token_hex(8)
        lineage = {name for tree in self._reuse.donors.values() for name in tree.header.lineage}
        draft = Header(
            serial=serial,
            dataset=order.dataset,
            source=order.location.name,
            endpoint=order.endpoint,
            origin=self._origin(),
            options=order.options.shape(),
            version="",
            files=0,
            bytes=0,
            verified=Verified(),
            warnings=selection.warnings(self._empty_folders) + self._loss_warning(),
            empty_folders=self._empty_folders,
            single_file=selection.single_file,
            mounts=[*self._need.mounts],
            cost=self._bookkeeping(),
            lineage=sorted(lineage) or [serial],
            created=time.time(),
            listed=self._began,
        )
        if order.repair and order.base:
            warnings = order.base.header.warnings
            draft.warnings = [notice for notice in warnings if notice.code != "content_encoding"]
            draft.listed = order.base.validated
        return sealing.seal(self._workspace, selection.files, draft)

    def _loss_warning(self) -> list[Notice]:
        before = self._order.base.header.files if self._order.base else 0
        now = len(self._selection.files)
        if now >= before * (1 - _ALARMING_LOSS):
            return []
        message = (
            f"THE SOURCE HAS SHRUNK from {before:,} files to {now:,}. If you did not expect that, "
            "check it before you train; `stagecache ls` shows the earlier version."
        )
        return [Notice("shrunk", message)]
