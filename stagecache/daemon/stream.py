"""One open stream: a job if its data fits, and else a window. It outlives the daemon."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import cast

from stagecache.auth.callers import Caller
from stagecache.core.errors import OUTAGES, StagecacheError, explain, from_info, to_info
from stagecache.core.files import Lines
from stagecache.core.inventory import StreamStatus
from stagecache.core.model import Notice
from stagecache.core.streams import INDEX, Opening, Take, Taken, Terms
from stagecache.core.tasks import wait_at_most
from stagecache.daemon.job import Job
from stagecache.daemon.passes import Result
from stagecache.daemon.resources import Request, Resources, Tally, explaining
from stagecache.daemon.space_ledger import Reservation
from stagecache.daemon.window import run_window
from stagecache.pipeline.job import NeedsStaging, NoRoom, StreamSpec, Unstreamed
from stagecache.pipeline.samples import index_tree
from stagecache.store.leases import is_locked
from stagecache.store.manifest import Cost, Tree, blocks
from stagecache.store.root import open_to
from stagecache.store.streams import STATE, StreamFolder
from stagecache.store.trash import Deletion
from stagecache.workers.channel import Channel, ChannelClosed

log = logging.getLogger(__name__)

_SECONDS_TO_LOCK = 10.0
_SHORT_LEASE = 120.0


@dataclass
class Saved:
    """What the next daemon knows of it, before a consumer brings the credentials."""

    status: StreamStatus
    caller: Caller
    listed: float
    access: str  # A digest of the credentials, and of what a local path reaches.
    opened: float | None = None
    key: str = ""  # Of its source's workspace.
    tree: str | None = None
    warnings: list[Notice] = field(default_factory=list)


SAVED = Lines(Saved)


class Stream:
    def __init__(self, folder: StreamFolder, saved: Saved, resources: Resources) -> None:
        self.folder, self.saved, self.status = folder, saved, saved.status
        self._resources, self._store = resources, resources.store
        self.request: Request | None = None
        self.needs_staging = False
        self.expected: deque[float] = deque()  # When those asked who have yet to take their flock.
        self._tally, self._keep = Tally(), contextlib.ExitStack()
        self._work: asyncio.Task[None] | None = None
        self._feed: Channel | None = None
        self._changed = asyncio.Event()
        self._tree: Tree | None = None
        user = None if saved.caller.admin else saved.caller.uid
        self._reservation = Reservation(
            self.status.id, "", self.status.source, user, why="being streamed"
        )
        resources.space.ledger.reservations[self.status.id] = self._reservation
        if tree := self._store.trees.get(saved.tree or ""):
            self._hold(tree)
        elif self.status.state != "failed":
            self.status.state = "opening"
        self._count_idle_space()

    @property
    def is_working(self) -> bool:
        return self._work is not None and not self._work.done()

    @property
    def is_finishing(self) -> bool:
        """All has been fetched, so it becomes a cached dataset even if its consumers leave."""
        return self.is_working and self.status.mode == "fits" and self._tally.state == "checking"

    @property
    def is_wanted(self) -> bool:
        is_expected = self.expected and time.monotonic() < self.expected[-1] + _SECONDS_TO_LOCK
        return bool(is_expected) or is_locked(self.folder.data)

    def view(self) -> StreamStatus:
        status, tally = self.status, self._tally
        if tally.files and not self._tree:
            status.files, status.bytes = tally.files, tally.bytes
        return replace(
            status,
            fetched_files=tally.fetched_files,
            fetched_bytes=tally.fetched_bytes,
            consumers=len(self.folder.cursors()),
        )

    def guard(self) -> None:
        """Its files are for those who may read its source, as a tree's are."""
        if self._resources.settings.system:
            open_to(
                self.folder.path, self._store.allow.readers(self.status.source), self.folder.disk
            )

    def start(self, request: Request, terms: Terms) -> None:
        self.request, self.status.state, self.status.error = request, "opening", None
        self._save()
        self._work = asyncio.create_task(self._run(request, terms))

    async def opening(self, wait: float) -> Opening:
        if self.status.state == "opening" and not self.needs_staging:
            await wait_at_most(wait, self._changed)
        if self.status.error:
            raise from_info(self.status.error)
        top = self.folder.window.data if self.status.mode == "window" else self.folder.data
        top = self._tree.data if self._tree else top
        shown = None if self.status.state == "opening" else top
        return Opening(
            self.view(), self.folder.path, shown, self.saved.warnings, self.needs_staging
        )

    async def take(self, asked: Take, wait: float) -> Taken:
        if self.status.error:
            raise from_info(self.status.error)
        if self._tree or not self.is_working:
            return Taken(is_served=False)
        with contextlib.suppress(ChannelClosed):
            if self._feed and (
                taken := await self._feed.call("take", self.folder.path, asked, wait)
            ):
                return cast(Taken, taken)
        if self.is_working and not self._tree:  # It is between two passes, or being published.
            await wait_at_most(min(wait, 0.1), self._changed)
        return Taken()

    def fail(self, error: StagecacheError) -> None:
        if self._work and self._work is not asyncio.current_task():
            self._work.cancel()
        log.warning("The stream of %s has failed: %s", self.status.source, error.message)
        self.status.state, self.status.error, self._feed = "failed", to_info(error), None
        self._count_idle_space()
        self._tell()

    async def stop(self) -> None:
        if self._work:
            self._work.cancel()
            await asyncio.wait([self._work])

    async def finish(self) -> None:
        if self._work and self.is_finishing:
            await asyncio.wait([self._work])

    async def end(self) -> None:
        """What it has fetched stays for the next stream or staging, until room is needed."""
        await self.stop()
        space, window = self._resources.space, self.folder.window
        self._count_idle_space()
        cost = self._reservation.present + self._reservation.missing
        if window.exists() and space.ledger.add_leftover(self.saved.key, window.folder):
            cost = self.folder.cost()
        # Deleting its links gives the tree's files a new ctime, which is no sign of damage.
        relatives = [self._tree] if self._tree and os.listdir(self.folder.data) else []
        space.trash.add(Deletion(self._store.discard(self.folder.path), cost, None, relatives))
        del space.ledger.reservations[self.status.id]
        self._reservation.ended.set()
        self._keep.close()

    async def _run(self, request: Request, terms: Terms) -> None:
        if self.folder.has(INDEX):  # No cached copy can stand in for its listing.
            request = replace(request, options=replace(request.options, offline=False, max_age=0))
        spec = StreamSpec(self.folder, terms, self.saved.listed)
        request = replace(request, stream=spec, on_feed=self._serve_from)
        try:
            if self.status.mode == "window":
                return await self._pass_through(request)
            match outcome := await self._stage(request, spec):
                case None:
                    self._count_idle_space()
                    self._opened()
                case NoRoom() | NeedsStaging() if self.status.mode:  # Its consumers have begun.
                    self.fail(outcome.refusal)
                case NoRoom():
                    await self._pass_through(request)
                case NeedsStaging():
                    self.needs_staging = True
                    self._tell()
        except Exception as failure:
            self.fail(explain(failure))

    async def _stage(self, request: Request, spec: StreamSpec) -> Unstreamed | None:
        """None once it is cached, and held."""
        resources, job = self._resources, Job(request, self._resources)
        self._tally, self._reservation.present = job.tally, self.folder.cost()
        with contextlib.closing(job):
            self.saved.key = (await job.lookup()).key
            if isinstance(result := await job.attempt(), Unstreamed):
                return result
            if result.stale and self.folder.has(INDEX):
                raise StagecacheError(OUTAGES[0], result.warnings[-1].message, "Try again later.")
            is_only_way = spec.skips_cache or self.status.mode or request.options.offline
            if is_only_way or not await resources.user_quota.no_room_for(
                result.tree, request.caller
            ):
                await self._serve_cached(result, request, spec)
                return None
        # A cached version that is more than its user may hold is no use, but the source is.
        spec = replace(spec, skips_cache=True)
        return await self._stage(replace(request, stream=spec), spec)

    async def _serve_cached(self, result: Result, request: Request, spec: StreamSpec) -> None:
        tree, caller, hold = result.tree, request.caller, request.options.hold
        lease = await self._resources.leasing.lease(tree, caller, hold or _SHORT_LEASE)
        if lease and not hold:  # By then each consumer has a lease of its own.
            self._keep.callback(self._store.lease_files.release, lease)
        of = (request.credentials, index_tree, spec, tree, bool(request.options.version))
        self.status.samples = await self._resources.call(caller.uid, "query", *of)
        self.saved.warnings = result.warnings
        self._hold(tree)

    async def _pass_through(self, request: Request) -> None:
        resources = self._resources
        self.status.mode = "window"
        with explaining(request, resources.settings.system), resources.totals.counting(self._tally):
            await run_window(
                request, resources, self._reservation, self._tally, self.status, self._save
            )

    def _serve_from(self, feed: Channel, samples: int, warnings: list[Notice]) -> None:
        self._feed, self.saved.warnings = feed, warnings
        self.status.state, self.status.samples = "streaming", samples
        self.status.mode = self.status.mode or "fits"
        if self.status.mode == "fits":
            self._reservation.present = self.folder.cost()
        self._opened()

    def _hold(self, tree: Tree) -> None:
        self._keep.enter_context(self._store.using(tree))
        self._tree, self._feed, self.saved.tree = tree, None, tree.name
        self.status.state, self.status.mode = "cached", "fits"
        self.status.files, self.status.bytes = tree.header.files, tree.header.bytes

    def _opened(self) -> None:
        self.saved.opened = self.saved.opened or time.time()
        self.view()
        self._save()
        self._tell()

    def _count_idle_space(self) -> None:
        """While no job counts it. The links to a workspace's files would outlast its eviction."""
        reservation, status = self._reservation, self.status
        if status.mode == "window":
            if not reservation.missing and status.window_bytes:
                reservation.missing = reservation.written = Cost(status.window_bytes)
        else:
            linked = (
                status.bytes + status.files * blocks(1) if status.mode and not self._tree else 0
            )
            reservation.present = self.folder.cost() + Cost(linked)

    def _save(self) -> None:
        self.folder.write(STATE, SAVED.encode(self.saved))

    def _tell(self) -> None:
        self._changed.set()
        self._changed.clear()
