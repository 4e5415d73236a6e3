"""The daemon's side of one pass: it grants space and helpers, counts, and publishes the tree."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass, replace

from stagecache.core.errors import StagecacheError
from stagecache.core.files import Fetched
from stagecache.core.model import Notice, Progress, State, Waiting, moment
from stagecache.daemon.lookup import Lookup
from stagecache.daemon.resources import Request, Resources, Tally
from stagecache.daemon.scheduler import Ticket, kind_of_transfer
from stagecache.daemon.space_ledger import Reservation
from stagecache.pipeline.job import Grant, JobSpec, NoRoom, Outcome, PlanTotals, helpers_among
from stagecache.store.inspection import Damage, inspect
from stagecache.store.manifest import Cost, Header, Tree
from stagecache.store.versions import worth_a_look
from stagecache.store.workspace import adopt
from stagecache.workers.pool import JobWorkers


def job_for(
    request: Request, resources: Resources, lookup: Lookup, repair: Tree | None = None
) -> JobSpec:
    """The request's first pass, as the cache is now."""
    store, fields = resources.store, lookup.job_fields(repair)
    cluster, stream = (None, None) if repair else (request.cluster, request.stream)
    if stream and stream.skips_cache:
        fields |= {"base": None, "siblings": []}
    earlier = stream or cluster  # Its listing stands in for a new one.
    listed = repair.validated if repair else earlier.listed if earlier else time.time()
    sequence = 1
    for latest in store.versions(fields["dataset"])[:1]:
        is_older = earlier and earlier.listed < latest.validated <= time.time()
        sequence = latest.header.sequence + (not is_older)
    leftovers = filter(lookup.owns_workspace, store.workspace_keys())
    return JobSpec(
        **fields,
        options=request.options,
        settings=resources.settings,
        workers=resources.pool.size,
        workspace=store.workspace(fields["key"]),
        leftovers=[store.workspace(key) for key in leftovers if key != fields["key"]],
        listed=listed,
        sequence=repair.header.sequence if repair else sequence,
        repair=repair is not None,
        is_locked=bool(request.lock and request.options.version and not repair),
        pack=request.pack,
        cluster=cluster,
        stream=stream,
        # No read-only mount covers the files that a stream hands out before its end.
        exposed=request.caller.writes_trees or (stream is not None and not request.caller.uid),
        metered=resources.scheduler.bandwidth_limit is not None,
    )


@dataclass(eq=False)
class Transfer:
    """The `Daemon` that the pass's workers call. It sees no file."""

    _job: JobSpec
    _request: Request
    _resources: Resources
    _ticket: Ticket
    _workers: JobWorkers
    _reservation: Reservation
    _tally: Tally
    _lookup: Lookup

    def __post_init__(self) -> None:
        resources = self._resources
        self._store, self._space = resources.store, resources.space
        self._scheduler, self._coordinator = resources.scheduler, self._workers.coordinator.channel
        self._coordinator.target = self
        self.totals: PlanTotals | None = None
        self.damage: dict[str, Damage] = {}
        self._done, self._extracted = Fetched(), Fetched()
        self._extending, self._planned = asyncio.Lock(), asyncio.Event()

    async def run(self) -> Outcome:
        self._space.ledger.begin_pass(self._reservation)
        outcome: Outcome = await self._coordinator.call("coordinate", self._job)
        return outcome

    async def lock(self) -> bytearray:
        assert self._request.lock
        return self._request.lock.text

    async def serving(self, samples: int, warnings: list[Notice]) -> None:
        assert self._request.on_feed
        self._request.on_feed(self._coordinator, samples, warnings)

    async def add_helper(self) -> bool:
        if self._workers.helpers >= helpers_among(self._scheduler.workers_for(self._ticket)):
            return False
        if helper := await self._workers.add_helper():
            helper.channel.target = self
            self._workers.coordinator.connect(helper)
            await helper.channel.call("help")
        return helper is not None

    async def reserve(self, totals: PlanTotals) -> Grant:
        was_listing = self.totals is None or self.totals.step == "listing"
        if self._job.leftovers and was_listing and totals.step != "listing":
            self._space.ledger.doubt_leftovers()  # It has just dropped the useless links.
        self.totals = totals
        self._show_progress(totals)
        if totals.step == "listing" and not totals.fetch_files:
            return "not yet"  # It may turn out that nothing has to be written at all.
        if totals.step == "listing" and self._job.leftovers:
            return "not yet"  # While it has links to all their files, they seem to take no room.
        kind = kind_of_transfer(totals.fetch_files, totals.fetch_bytes)
        if totals.fetch_files and not self._scheduler.may_fetch(self._ticket, kind):
            return "queued"
        answer = await self._space.ask(self._reservation, totals)
        if isinstance(answer, NoRoom):
            if self._job.stream:
                return answer
            raise answer.refusal
        if not answer:
            return "not yet"
        if totals.step == "linked":
            self._planned.set()
        if totals.fetch_files:
            self._tally.state = "copying"
        return "granted"

    async def has_room(self, cost: Cost) -> bool:
        return self._space.has_room(self._reservation, cost)

    async def extend(self, cost: Cost) -> None:
        await self._planned.wait()  # Until then, each reservation replaces the one before.
        async with self._extending:
            if self.totals:
                self.totals = replace(self.totals, missing=self._reservation.missing + cost)
                # What the mount has cached by now shows in the disk's free space.
                unread = max(0, self.totals.fetch_bytes - self._done.bytes)
                self.totals.mount_cache = min(self.totals.mount_cache, unread)
                await self._space.reserve(self._reservation, self.totals)

    async def deleted(self, archive: Cost) -> None:
        self._reservation.written += Cost(-archive.bytes)
        await self.extend(Cost(-archive.bytes))

    async def permit(self, size: int) -> None:
        await self._scheduler.permit(self._ticket, size)

    async def show(self, state: State) -> None:
        self._tally.state = state

    async def throttled(self, seconds: float) -> None:
        until, known = moment(time.time() + seconds + 1), self._tally.waiting
        if known is None or known.until < until:
            self._tally.waiting = Waiting("the source's rate limit", until)

    async def report(self, fetched: Fetched, from_source: bool) -> None:
        if from_source:
            self._tally.fetched_files += fetched.files
            self._tally.fetched_bytes += fetched.bytes
        self._done.files += fetched.files
        self._done.bytes += fetched.bytes
        reservation = self._reservation
        reservation.written += Cost(fetched.written, fetched.files)
        if totals := self.totals:
            self._show_progress(totals)

    async def extracted(self, members: Fetched) -> None:
        self._reservation.written += Cost(members.written, members.files)
        self._extracted.files += members.files
        self._extracted.bytes += members.bytes
        self._tally.files, self._tally.bytes = self._extracted.files, self._extracted.bytes
        self._tally.progress = Progress(self._extracted.files, self._extracted.bytes)

    async def inspected(self, tree: str, damage: Damage) -> None:
        if known := self._store.trees.get(tree):
            self._store.note(known, damage)
        self.damage[tree] = damage

    async def lender_serials(self) -> list[str]:
        return [tree.header.serial for tree in self._store.trees.values()]

    async def lenders(self, serials: list[str]) -> list[Tree]:
        return [*filter(self._may_lend, self._store.with_serials(serials))]

    def _may_lend(self, tree: Tree) -> bool:
        return tree is self._job.base or self._lookup.may_lend(tree)

    async def linking_from(self, lenders: list[str], files: int) -> list[Tree]:
        if self._store.disk.has_reflinks:
            return []
        trees = self._still_cached(lenders)
        return worth_a_look(
            [*trees, *filter(self._is_in_use, self._store.relatives(*trees))], files
        )

    def _is_in_use(self, tree: Tree) -> bool:
        """Or else each refresh would cost more than the last, for versions that nobody wants."""
        latest = self._store.versions(tree.header.dataset)[0]
        return tree is latest or tree.used > latest.header.created or self._store.is_held(tree)

    async def mark_untouched(self, trees: list[str], until: int) -> None:
        self._store.mark_untouched(self._still_cached(trees), until)

    def _still_cached(self, names: list[str]) -> list[Tree]:
        return [*filter(None, map(self._store.trees.get, names))]

    async def publish(self, header: Header, keep: contextlib.ExitStack) -> Tree:
        """Sync, one rename, sync. The tree is safe from eviction until `keep` is closed."""
        store, space, reservation = self._store, self._space, self._reservation
        worker, workspace = self._workers.coordinator, self._job.workspace
        twins = [t for t in store.versions(header.dataset) if t.header.version == header.version]
        for twin in twins:
            if twin.name in store.trees and await self._take_over(twin, header, keep):
                return twin
        store.guard(workspace.tree, header)  # So that the sync covers it.
        try:
            checked_ns = await worker.call(workspace.sync_sealed, header.cost.inodes)
        except StagecacheError:
            await asyncio.to_thread(workspace.drop_unsynced)
            raise
        for twin in twins:
            if twin.name in store.trees:
                space.evict(twin)  # Unless it is held, the clean tree takes over its path.
        tree = store.publish(workspace, header, checked_ns)
        reservation.become(Reservation(reservation.key, reservation.dataset, reservation.source))
        reservation.written = Cost()
        try:
            with store.using(tree):
                await store.sync_renames()
        except OSError:
            space.evict(tree)  # The next request would hand out a path that a power cut can undo.
            raise
        keep.enter_context(store.using(tree))
        space.abandon(reservation.key, Cost())
        return tree

    async def _take_over(self, twin: Tree, header: Header, keep: contextlib.ExitStack) -> bool:
        """The same bytes under new tags keep their path, on which trainers' own caches rely."""
        store, worker, workspace = self._store, self._workers.coordinator, self._job.workspace
        if twin.header.executables != header.executables:
            return False
        with store.using(twin):
            store.note(twin, await worker.call(inspect, twin))
            if twin.damaged:
                return False
            keep.enter_context(store.using(twin))
        if not header.restored:  # Else the twin may be the current version, and must stay so.
            sealed = Tree(workspace.tree, header, 0, 0, 0)
            store.relabel(twin, await worker.call(adopt, twin, sealed, workspace.disk))
            twin.validated = max(twin.validated, header.listed)
        reservation = self._reservation
        self._space.abandon(reservation.key, reservation.present + reservation.written)
        return True

    def _show_progress(self, totals: PlanTotals) -> None:
        tally = self._tally
        left = totals.fetch_bytes - self._done.bytes
        in_place = totals.bytes - (left if totals.unsized_files else max(0, left))
        tally.files, tally.bytes = totals.files, max(totals.bytes, in_place)
        tally.progress = Progress(
            files=totals.files - max(0, totals.fetch_files - self._done.files),
            bytes=in_place,
            listed=totals.step != "listing" and not totals.unsized_files,
            packed=0 if self._job.cluster else totals.packed_files,
        )
