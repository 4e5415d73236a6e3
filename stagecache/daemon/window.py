"""The daemon's side of a stream whose data does not fit: its space, and its rounds of fetching."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from stagecache.auth.callers import OverUserQuota
from stagecache.core.errors import StagecacheError
from stagecache.core.files import Fetched
from stagecache.core.inventory import StreamStatus
from stagecache.core.tasks import Tasks
from stagecache.core.units import format_size
from stagecache.daemon.lookup import Lookup
from stagecache.daemon.resources import Request, Resources, Tally
from stagecache.daemon.scheduler import Ticket
from stagecache.daemon.space_ledger import Reservation
from stagecache.daemon.transfer import Transfer, job_for
from stagecache.pipeline.job import NoRoom, PlanTotals, WindowNeeds, WindowUse
from stagecache.store.manifest import Cost
from stagecache.workers.channel import ChannelClosed
from stagecache.workers.pool import JobWorkers

_SHARE_OF_THE_ROOM = 0.8  # The rest is for other data, such as a second stream.
_MOST_LOST_WORKERS = _MOST_TRIES = 5


async def run_window(
    request: Request,
    resources: Resources,
    reservation: Reservation,
    tally: Tally,
    status: StreamStatus,
    save: Callable[[], None],
) -> None:
    """Until it fails or is cancelled. The reservation stays, since consumers may hold files."""
    assert request.stream
    lookup, ticket = Lookup(request, resources), Ticket(request.caller.uid)
    await lookup.identify()
    await lookup.confirm()
    workspace = request.stream.folder.window
    job = replace(
        job_for(request, resources, lookup),
        workspace=workspace,
        leftovers=[],
        siblings=[],
        base=None,
        is_first_contact=False,
    )
    if not workspace.exists():
        reservation.present += await resources.space.ledger.take_leftover(job.key, workspace.folder)
    for _ in range(_MOST_LOST_WORKERS):
        with contextlib.suppress(ChannelClosed):
            async with JobWorkers(resources.pool, request.credentials) as workers:
                window = _Window(
                    job,
                    request,
                    resources,
                    ticket,
                    workers,
                    reservation,
                    tally,
                    lookup,
                    status,
                    save,
                )
                await window.serve()
    message = "The stream's worker processes keep dying."
    raise StagecacheError("internal", message, "Check that the node has memory to spare.", True)


@dataclass(eq=False)
class _Window(Transfer):
    """The `WindowDaemon` that the stream's workers call."""

    _status: StreamStatus
    _save: Callable[[], None]
    _adding: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def serve(self) -> None:
        await self._coordinator.call("open_window", self._job)
        self._reservation.shrink = self._shrink
        try:
            await Tasks(self._coordinator.call("feed_window"), self._keep_fetching()).join()
        finally:
            self._reservation.surplus, self._reservation.shrink = 0, None

    async def _shrink(self, by: int) -> None:
        with contextlib.suppress(ChannelClosed):
            await self._coordinator.call("shrink_window", by)

    async def _keep_fetching(self) -> None:
        while True:
            await self._coordinator.call("wait_for_demand")
            async with self._scheduler.running(self._ticket, "large"):
                self._scheduler.may_fetch(self._ticket, "large")
                await self._coordinator.call("fetch_round")
                async with self._adding:
                    self._workers.release_helpers()

    async def add_helper(self) -> bool:
        async with self._adding:
            return await super().add_helper()

    async def size_for(self, needs: WindowNeeds) -> int:
        """An earlier attempt's size has stayed reserved, and its consumers rely on it."""
        self._needs = needs
        self._tally.files, self._tally.bytes = needs.files, needs.bytes
        size = self._status.window_bytes or await self._reserve_window(needs)
        self.totals = self._totals_for(size)
        self._reservation.missing = self.totals.missing
        self._planned.set()
        self._note_size(size)
        return size

    async def _reserve_window(self, needs: WindowNeeds) -> int:
        """The one that was asked for, or less if the cache has less room."""
        assert self._job.stream
        size = min(self._job.stream.terms.window or needs.all.bytes, needs.all.bytes)
        if size < needs.least:
            raise _too_small(self._job.location.name, needs.least)
        for tries_left in reversed(range(_MOST_TRIES)):
            if not (no_room := await self._reserve(size)):
                break
            self._reservation.leaving = False
            if size == needs.least or not tries_left:
                raise no_room.refusal
            size = max(needs.least, self._room_after(no_room, size))
        return size

    async def _reserve(self, size: int) -> NoRoom | None:
        """The forecast comes first, so that no mirror is stopped for a size that cannot be had."""
        for step in self._space.forecast, self._space.ask:
            if isinstance(answer := await step(self._reservation, self._totals_for(size)), NoRoom):
                return answer
        return None

    def _note_size(self, size: int) -> None:
        self._status.window_bytes = size
        self._save()

    def _room_after(self, no_room: NoRoom, size: int) -> int:
        """Most of what is free, and an equal part of what other windows can give."""
        lacking, inodes = no_room.lacking, self._totals_for(size).missing.inodes
        room: float = size - lacking.bytes
        if lacking.inodes:
            room = min(room, size * (1 - lacking.inodes / inodes))
        elif not isinstance(no_room.refusal, OverUserQuota):
            others = self._space.windows_beside(self._reservation)
            room += sum(other.surplus for other in others) / (len(others) + 1)
        return int(room * _SHARE_OF_THE_ROOM)

    def _totals_for(self, size: int) -> PlanTotals:
        whole = self._needs.all
        inodes = min(whole.inodes, 2 * whole.inodes * size // whole.bytes + 64)
        # What is in the window already has been taken from the disk.
        self._reservation.written += self._reservation.present
        self._reservation.present = Cost()
        return PlanTotals("linked", missing=Cost(size, inodes))

    async def occupy(self, use: WindowUse) -> None:
        reservation, granted = self._reservation, self._reservation.missing
        reservation.written = Cost(use.on_disk, granted.inodes * use.on_disk // granted.bytes)
        reservation.surplus = use.surplus
        if given := (self._status.window_bytes or 0) - use.size:
            reservation.missing -= Cost(given, granted.inodes * given // granted.bytes)
            self._note_size(use.size)

    async def swept(self, use: WindowUse) -> None:
        await self.occupy(use)
        self._space.ledger.doubt_leftovers()  # It may have shared files with them.
        self._reservation.overdrawn = True
        with contextlib.suppress(StagecacheError):  # What others hold is no reason to stop.
            await self.extend(Cost())
        self._reservation.leaving = self._reservation.overdrawn = False

    async def report(self, fetched: Fetched, from_source: bool) -> None:
        self._tally.fetched_files += fetched.files
        self._tally.fetched_bytes += fetched.bytes


def _too_small(source: str, least: int) -> StagecacheError:
    return StagecacheError(
        "no_space",
        f"The window of {source} needs at least {format_size(least)}, for its listing, its side "
        "files, and the samples that one consumer keeps.",
        "Give a larger window, or a smaller keep.",
        retryable=False,
    )
