"""The loop around `pipeline.run`: passes over a source, until one ends in a tree."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass, field, replace
from typing import TypeVar

import msgspec

from stagecache.core.errors import CacheChanged, DiskFull, StagecacheError, name_some
from stagecache.core.locations import Location
from stagecache.core.model import Notice
from stagecache.core.streams import INDEX
from stagecache.core.units import format_duration
from stagecache.daemon.lookup import Lookup
from stagecache.daemon.resources import Request, Resources, Tally
from stagecache.daemon.scheduler import Kind, Ticket, kind_of_transfer
from stagecache.daemon.space_ledger import Reservation
from stagecache.daemon.transfer import Transfer, job_for
from stagecache.pipeline.job import (
    JobSpec,
    NeedsStaging,
    NoRoom,
    Outcome,
    PlanTotals,
    Queued,
    Restart,
    Sealed,
    Unchanged,
    Unrepairable,
    Unsettled,
    Unstreamed,
)
from stagecache.sources.protocol import changed
from stagecache.store.inspection import Damage, inspect
from stagecache.store.manifest import MOST_NAMED, Tree
from stagecache.store.workspace import relabel
from stagecache.workers.pool import JobWorkers, Worker

T = TypeVar("T")

_MOST_PASSES = 5
_MOST_PASSES_OF_ONE_LISTING = 2  # A repair's, or a cluster's: waiting does not help.
_SLOW_REVALIDATION = 10.0


@dataclass
class Result:
    tree: Tree
    warnings: list[Notice]
    stale: bool = False


@dataclass
class _Learnt:
    """What earlier passes have found out."""

    kind: Kind
    is_pack: bool = False
    clashes: frozenset[str] = frozenset()
    suspects: frozenset[str] = frozenset()
    misdescribed: frozenset[str] = frozenset()
    mounts: tuple[str, ...] | None = None  # None until the source has answered.
    failures: int = 0
    # The paths, sizes and tags that every listing gave, and that could never be read.
    unserved: set[tuple[str, int | None, str]] = field(default_factory=set)
    found_disk_full: bool = False


class Passes:
    """One job's work in its workers. Its lookup must be identified first."""

    def __init__(self, request: Request, resources: Resources, settled: str | None) -> None:
        self._request, self._resources, self._settled = request, resources, settled
        self._store = resources.store
        self._workers: JobWorkers | None = None
        self.ticket = Ticket(request.caller.uid, is_mirror=settled is not None)
        self.lookup = Lookup(request, resources)
        self.keep = contextlib.ExitStack()  # Holds the results against eviction.
        self.tally = Tally()
        self.listed_at_uptime: float | None = None
        self.damage = Damage()
        self.damaged: Tree | None = None

    def offer(self, pack: Location) -> None:
        """Someone who has joined the job has a pack. A pass without it starts over."""
        if self._request.pack is None:
            self._request = replace(self._request, pack=pack)
            if self._workers and self.tally.state in ("listing", "copying"):
                self._workers.kill()

    def new_reservation(self, repair: Tree | None = None) -> Reservation:
        labels = repair.header if repair else self.lookup
        caller = self._request.caller  # A mirror acts as an admin, whoever owns it.
        user = None if caller.admin and not self.ticket.is_mirror else caller.uid
        source, spare = self._request.location.name, frozenset(self._request.options.beside.spare)
        return Reservation(labels.key, labels.dataset, source, user, spare)

    async def inspect(self, tree: Tree) -> Damage:
        async def look(workers: JobWorkers) -> Damage:
            self.tally.state = "checking"
            return await workers.coordinator.call(inspect, tree)

        with self._store.using(tree):
            damage = await self._resources.run(
                self.ticket, "query", self._request.credentials, look
            )
        self._store.note(tree, damage)
        self._note_damage(tree, damage)
        return damage

    async def plan(self, repair: Tree | None) -> PlanTotals:
        """A dry run, which takes no turn in the workspace."""
        await self.lookup.confirm()
        learnt = _Learnt("query")
        while True:
            outcome = await self._pass(self.new_reservation(repair), repair, learnt, dry_run=True)
            if isinstance(outcome, PlanTotals):
                return outcome
            if not (isinstance(outcome, Restart) and await self._learn(outcome, repair, learnt)):
                repair = None

    async def build(self, repair: Tree | None) -> Result | Unsettled | Unrepairable | Unstreamed:
        self.tally.state = "queued"
        await self.lookup.confirm()
        learnt = _Learnt("query" if repair or self.lookup.has_a_base() else "small")
        is_taken = self._resources.scheduler.is_taken(self.lookup.key)
        if is_taken and learnt.kind == "query" and not (repair or self.ticket.is_mirror):
            if result := await self._compare_only(learnt):
                return result
            self.tally.state = "queued"
        task = asyncio.current_task()
        while True:  # Once more whenever the source's path has come to reach another folder.
            reservation = self.new_reservation(repair)
            reservation.preempt = task.cancel if task and self.ticket.is_mirror else None
            async with (
                self._resources.scheduler.workspace(reservation.key, reservation.preempt),
                self._resources.space.reserving(reservation),
            ):
                while repair or self.lookup.key == reservation.key:
                    match outcome := await self._pass(reservation, repair, learnt):
                        case Result() | Unsettled() | Unrepairable() | NoRoom() | NeedsStaging():
                            return outcome
                        case Queued(totals):
                            self.tally.state = "queued"
                            learnt.kind = kind_of_transfer(totals.fetch_files, totals.fetch_bytes)
                        case Restart() if not await self._learn(outcome, repair, learnt):
                            return Unrepairable()

    async def _compare_only(self, learnt: _Learnt) -> Result | None:
        """While another job has the workspace: serve the base if the source is unchanged."""
        self.ticket.compares_only = True
        try:
            while True:
                outcome = await self._pass(self.new_reservation(), None, learnt)
                if not isinstance(outcome, Restart):
                    return outcome if isinstance(outcome, Result) else None
                await self._learn(outcome, None, learnt)
        finally:
            self.ticket.compares_only = False

    async def _learn(self, restart: Restart, repair: Tree | None, learnt: _Learnt) -> bool:
        """Get ready for the next pass. False if a repair has failed for good."""
        learnt.is_pack |= restart.is_pack
        learnt.clashes |= restart.clashes
        learnt.suspects |= restart.suspects
        learnt.misdescribed |= {file.path for file in restart.changed}
        if not (restart.because or restart.changed):
            return True
        versions = {(file.path, file.size, file.tag) for file in restart.changed if file.tag}
        learnt.unserved = learnt.unserved & versions if learnt.failures else versions
        learnt.failures += 1
        has_one_listing = repair or self._request.cluster or self._has_saved_listing()
        if learnt.failures >= (_MOST_PASSES_OF_ONE_LISTING if has_one_listing else _MOST_PASSES):
            if repair:
                return False
            if learnt.unserved and not has_one_listing:
                raise _not_served(sorted(path for path, _, _ in learnt.unserved))
            raise restart.because or changed(restart.changed[0].path)
        await asyncio.sleep(0.05 * 2**learnt.failures)
        if not has_one_listing and await self.lookup.has_moved():
            learnt.is_pack, learnt.clashes, learnt.suspects = False, frozenset(), frozenset()
        return True

    async def _pass(
        self, reservation: Reservation, repair: Tree | None, learnt: _Learnt, dry_run: bool = False
    ) -> Result | Outcome:
        async def run_and_publish(workers: JobWorkers) -> Result | Outcome:
            if self._is_replaced(repair):
                return Unrepairable()
            uptime, job = time.monotonic(), self._job(repair, learnt, dry_run)
            if self.ticket.compares_only:  # No listing is settled, so it ends before it writes.
                unused = self._store.workspace(os.urandom(8).hex())
                job = replace(job, workspace=unused, leftovers=[], settled="")
            self._workers, self.listed_at_uptime, self.tally.state = workers, uptime, "listing"
            transfer = Transfer(
                job,
                self._request,
                self._resources,
                self.ticket,
                workers,
                reservation,
                self.tally,
                self.lookup,
            )
            try:
                outcome = await transfer.run()
            finally:
                learnt.mounts = transfer.totals.mounts if transfer.totals else learnt.mounts
                if job.base:
                    self._note_damage(job.base, transfer.damage.get(job.base.name, Damage()))
            if isinstance(outcome, Sealed):
                result = await self._publish(outcome, job, transfer)
            elif isinstance(outcome, Unchanged):
                result = await self._confirm(outcome, job, workers.coordinator)
            else:
                if not isinstance(outcome, (PlanTotals, Unsettled)):
                    workers.kill()  # They may still be fetching.
                return outcome
            is_restored = isinstance(outcome, Sealed) and outcome.header.restored
            if isinstance(result, Result) and not (repair or job.cluster or is_restored):
                uptime -= time.time() - job.listed if job.stream else 0
                result.tree.validated, result.tree.validated_at_uptime = job.listed, uptime
                self._store.remember(result.tree)
            return result

        credentials = self._request.credentials
        try:
            return await self._resources.run(self.ticket, learnt.kind, credentials, run_and_publish)
        except StagecacheError as error:
            if error.code == "source_changed" or isinstance(error, CacheChanged):
                return Restart(because=error)
            if isinstance(error, DiskFull) and not learnt.found_disk_full:
                learnt.found_disk_full = True  # Someone else has filled it: reserve anew.
                return Restart()
            raise

    async def _publish(
        self, sealed: Sealed, job: JobSpec, transfer: Transfer
    ) -> Result | Restart | Unrepairable:
        if job.repair and job.base and sealed.header.version != job.base.header.version:
            return Unrepairable()  # Old files and new ones would be no version at all.
        if job.settings.allow != self._store.allow:
            return Restart()  # Its links were judged by the old allow list.
        tree = await transfer.publish(sealed.header, self.keep)
        self._resources.index_soon(self._request.credentials)
        return Result(tree, tree.header.warnings + sealed.warnings)

    async def _confirm(
        self, unchanged: Unchanged, job: JobSpec, worker: Worker
    ) -> Result | Restart:
        tree = job.base
        if tree is None or self._store.trees.get(tree.name) is not tree:
            return Restart()  # It was evicted while it was compared.
        self.keep.enter_context(self._store.using(tree))
        if job.repair:
            return Result(tree, unchanged.warnings)
        if job.cluster:
            tree.validated = max(tree.validated, job.listed)
        elif (took := time.time() - job.listed) > _SLOW_REVALIDATION:
            message = (
                f"Finding that nothing had changed took {format_duration(took)}. "
                "With --max-age 1h, requests within an hour of a check skip it."
            )
            unchanged.warnings.append(Notice("slow_revalidation", message))
        is_current = self.lookup.is_current(tree) and not unchanged.snapshot
        if not (is_current or self.ticket.compares_only):
            await self._make_current(tree, job, worker, unchanged.snapshot)
        return Result(tree, unchanged.warnings)

    async def _make_current(self, tree: Tree, job: JobSpec, worker: Worker, snapshot: str) -> None:
        """A link was flipped back to it, a later snapshot has it, or it is the first release's."""
        labels = ("dataset", "key", "endpoint", "origin", "sequence")
        header = msgspec.structs.replace(
            tree.header,
            serial=os.urandom(8).hex(),
            restored=False,
            snapshot=snapshot or tree.header.snapshot,
            **{name: getattr(job, name) for name in labels},
        )
        with contextlib.suppress(StagecacheError):  # A full disk must not fail a hit.
            await worker.call(relabel, tree, header, job.workspace)
            self._store.relabel(tree, header)
            self._resources.index_soon(self._request.credentials)
        self._resources.space.abandon(job.key, None)

    def _job(self, repair: Tree | None, learnt: _Learnt, dry_run: bool) -> JobSpec:
        job = job_for(self._request, self._resources, self.lookup, repair)
        return replace(
            job,
            dry_run=dry_run,
            metered=job.metered or self.ticket.is_mirror,
            settled=self._settled,
            is_first_contact=learnt.mounts is None,
            mounts=job.mounts if learnt.mounts is None else learnt.mounts,
            is_pack=learnt.is_pack,
            clashes=learnt.clashes,
            suspects=learnt.suspects,
            misdescribed=learnt.misdescribed,
        )

    def _has_saved_listing(self) -> bool:
        return self._request.stream is not None and self._request.stream.folder.has(INDEX)

    def _is_replaced(self, repair: Tree | None) -> bool:
        """Whether it was evicted, or another job has put its repaired twin beside it."""
        if repair is None:
            return False
        versions = self._store.versions(repair.header.dataset)
        sound = [tree.header.version for tree in versions if not tree.damaged]
        return repair not in versions or (repair.damaged and repair.header.version in sound)

    def _note_damage(self, tree: Tree, damage: Damage) -> None:
        if damage.paths:
            self.damage, self.damaged = damage, tree


def _not_served(paths: list[str]) -> StagecacheError:
    return StagecacheError(
        "source_not_found",
        f"The source keeps listing what it does not serve as listed: {name_some(paths)}.",
        "Upload those files again, or leave them out with --exclude.",
        details=[{"path": path, "reason": "not served as listed"} for path in paths[:MOST_NAMED]],
    )
