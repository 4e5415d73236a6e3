"""The daemon's side of one pass: it grants space, adds workers and counts. It sees no file."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from stagecache.engine.messages import Fetched, Need, Order, Setbacks, Unchanged
from stagecache.engine.metering import Meter
from stagecache.engine.pool import Crew, Worker
from stagecache.engine.resources import Resources
from stagecache.engine.sharing import Ticket
from stagecache.engine.space import Claim
from stagecache.engine.tasks import Tasks
from stagecache.model import Progress, State
from stagecache.store.cost import Cost
from stagecache.store.inspection import Damage

# What makes a further worker worth its start.
_FILES_FOR_A_HELPER, _BYTES_FOR_A_HELPER = 200, 32 << 20
_ROOM_FOR_AN_UNKNOWN_SIZE = Cost(16 << 20)


@dataclass
class Tally:
    """A job as its stagings show it."""

    state: State = "queued"
    files: int = 0
    bytes: int = 0
    fetched_files: int = 0
    fetched_bytes: int = 0
    progress: Progress | None = None


class Transfer:
    def __init__(
        self, order: Order, resources: Resources, ticket: Ticket, claim: Claim, tally: Tally
    ) -> None:
        self._order, self._resources = order, resources
        self._ticket, self._claim, self._tally = ticket, claim, tally
        self._background = order.settled is not None
        self._meter = Meter(resources.bandwidth, self._background)
        self.need: Need | None = None
        self.damage: dict[str, Damage] = {}
        self._done = Fetched()
        self._helpers = 0
        self._setbacks = Setbacks()
        self._unchanged: Unchanged | None = None

    async def run(self, crew: Crew) -> Unchanged | Setbacks:
        self._crew, self._lead = crew, await crew.lead()
        self._lead.channel.target = self
        self._resources.space.begin_pass(self._claim)
        self._tasks = Tasks(self._work(self._lead))
        try:
            await self._tasks.join()
        finally:
            self._resources.bandwidth.foreground.discard(self)
        crew.release(keep=1)
        return self._unchanged or self._setbacks

    async def _work(self, worker: Worker) -> None:
        does = worker.does
        outcome = await (does.lead if worker is self._lead else does.help)(self._order)
        if isinstance(outcome, Unchanged):
            self._unchanged = outcome
        else:
            self._setbacks.changed += outcome.changed
            self._setbacks.problems += outcome.problems

    async def reserve(self, need: Need) -> bool:
        self.need = need
        self._show(need)
        if need.step == "listing" and not need.fetch_files:
            return False  # It may turn out that nothing has to be written at all.
        self._ticket.suit(need)
        granted = await self._resources.space.reserve(self._claim, need)
        if granted and need.fetch_files and not self._background:
            self._tally.state = "copying"
            self._resources.bandwidth.foreground.add(self)
            self._add_helpers(need)
        return granted

    async def report(self, fetched: Fetched) -> None:
        self._tally.fetched_files += fetched.files
        self._tally.fetched_bytes += fetched.bytes
        self._done.files += fetched.files
        self._done.bytes += fetched.bytes
        claim = self._claim
        claim.written += Cost(fetched.written, fetched.files)
        if need := self.need:
            self._show(need)
            if self in self._resources.bandwidth.foreground:
                self._add_helpers(need)
            if need.step == "linked" and claim.written.bytes > claim.missing.bytes:
                grown = replace(need, missing=claim.written + _ROOM_FOR_AN_UNKNOWN_SIZE)
                await self._resources.space.reserve(claim, grown)

    async def permit(self, size: int) -> None:
        await self._meter.permit(size)

    async def inspected(self, tree: str, damage: Damage) -> None:
        if known := self._resources.shelf.trees.get(tree):
            self._resources.shelf.note(known, damage)
        self.damage[tree] = damage

    async def take(self) -> bytes | None:
        return await self._lead.does.take()

    async def access(self, rejected: bytes | None) -> bytes:
        return await self._lead.does.access(rejected)

    def _show(self, need: Need) -> None:
        tally = self._tally
        tally.files, tally.bytes = need.files, need.bytes
        tally.progress = Progress(
            files=need.files - max(0, need.fetch_files - self._done.files),
            bytes=need.bytes - max(0, need.fetch_bytes - self._done.bytes),
            listed=need.step != "listing",
        )

    def _add_helpers(self, need: Need) -> None:
        files, size = need.fetch_files - self._done.files, need.fetch_bytes - self._done.bytes
        useful = min(files - 1, files // _FILES_FOR_A_HELPER + size // _BYTES_FOR_A_HELPER)
        fair = math.ceil(self._resources.pool.size / len(self._resources.bandwidth.foreground)) - 1
        while need.spreads and self._helpers < min(useful, fair):
            self._helpers += 1
            # In the background: if the lead finishes first, nobody waits for this one to start.
            self._tasks.spawn(self._hire_helper(), background=True)

    async def _hire_helper(self) -> None:
        helper = await self._crew.hire()
        helper.channel.target = self
        self._tasks.spawn(self._work(helper))
