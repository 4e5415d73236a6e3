"""The figures of disk space: what is taken, what is promised to each job, and what is left."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace

from stagecache.config.settings import Settings
from stagecache.core.inventory import Usage, View
from stagecache.core.layout import VIEWS
from stagecache.daemon.tree_costs import CostByOwners, TreeCosts
from stagecache.pipeline.job import PlanTotals
from stagecache.store import views
from stagecache.store.manifest import Cost, Tree, bookkeeping
from stagecache.store.trash import Deletion, Trash, measure_folder
from stagecache.store.versions import VersionStore

_RESERVE_FRACTION, _LARGEST_RESERVE = 0.05, 2_000_000_000
_RESERVED_INODES = 32  # Leases are files.


@dataclass
class Reservation:
    """The space of one workspace, while a job works in it."""

    key: str
    dataset: str
    source: str
    user: int | None = None  # Whose quota it counts against.
    spare: frozenset[str] = frozenset()  # As in Beside.
    why: str = "being staged"
    preempt: Callable[[], object] | None = None  # Ends a job that nobody waits for.
    present: Cost = field(default_factory=Cost)  # On disk when the pass began.
    missing: Cost = field(default_factory=Cost)  # Granted to the pass.
    written: Cost = field(default_factory=Cost)  # Of that.
    mount_cache: int = 0  # Left free on the disk for a Drive mount.
    borrowed: dict[str, Cost] = field(default_factory=dict)
    copied: dict[str, Cost] = field(default_factory=dict)
    swept: bool = False  # Of what an earlier attempt left, only `present` remains.
    overdrawn: bool = False  # It was promised space that is not free yet.
    next_try: float = 0.0
    leaving: bool = False
    surplus: int = 0  # What a stream's window could give back, by `shrink`.
    shrink: Callable[[int], Awaitable[None]] | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def grown_to(self, totals: PlanTotals) -> Reservation:
        grown = replace(
            self, present=totals.present, borrowed=totals.borrowed, copied=totals.copied
        )
        grown.missing = sum(totals.copied.values(), totals.missing)
        grown.mount_cache = totals.mount_cache
        grown.swept = totals.step != "listing"
        return grown

    def become(self, grown: Reservation) -> None:
        self.present, self.missing, self.borrowed = grown.present, grown.missing, grown.borrowed
        self.mount_cache = grown.mount_cache


class ViewCosts:
    """Of the writable views. Jobs write into them without telling the daemon."""

    def __init__(self, store: VersionStore) -> None:
        self._store = store
        self._measured: list[views.Measured] = []
        self._promised: dict[str, Cost] = {}  # To copies that clients are making.
        self._due = 0.0
        self._turn = asyncio.Lock()

    async def measure(self, at_once: bool = False) -> None:
        root = self._store.root
        is_due = at_once or time.monotonic() > self._due
        if not (is_due and (self._measured or os.path.exists(f"{root}/{VIEWS}"))):
            return
        async with self._turn:
            if not at_once and time.monotonic() < self._due:
                return
            start, earlier = time.monotonic(), set(self._promised)
            known = (self._store.disk.has_reflinks, self._measured)
            self._measured = await asyncio.to_thread(views.measure, root, *known)
            self._due = time.monotonic() + (time.monotonic() - start) * views.REST
            for each in self._measured:
                if each.view.in_use and each.view.kind == "unfinished":
                    earlier.discard(each.view.id)
            for key in earlier:
                del self._promised[key]

    async def all(self) -> list[View]:
        await self.measure(at_once=True)
        for each in self._measured:
            each.view.bytes = self._cost(each).bytes
        return [each.view for each in self._measured]

    def of_a_copy(self, whole: Cost, files: int) -> Cost:
        """Of a new view that is no overlay."""
        has_reflinks = self._store.disk.has_reflinks
        return Cost(bookkeeping(files, 0, 0).bytes, whole.inodes) if has_reflinks else whole

    def promise(self, name: str, cost: Cost) -> None:
        """It counts until the copy is complete, or its client has ended."""
        self._promised[name] = cost

    def used(self) -> int:
        """With what is promised."""
        return sum(self._cost(each).bytes for each in self._measured) + self.unwritten().bytes

    def unwritten(self) -> Cost:
        there = {each.view.id: each.whole for each in self._measured}
        return sum(
            (cost - there.get(name, Cost()) for name, cost in self._promised.items()), Cost()
        )

    def reflinked_from(self, tree: Tree) -> Cost:
        """What views keep on disk when that tree is evicted."""
        of_it = (tree.header.dataset, tree.header.version)
        own = (each for each in self._measured if (each.view.dataset, each.view.version) == of_it)
        return sum((each.whole - self._cost(each) for each in own), Cost())

    def _cost(self, each: views.Measured) -> Cost:
        """Reflinks take no room of their own while their tree is cached."""
        view = each.view
        is_cached = any(
            t.header.version == view.version for t in self._store.versions(view.dataset)
        )
        return each.written if view.kind == "reflink" and is_cached else each.whole


class SpaceLedger:
    """A leftover is a workspace in which no job is working."""

    def __init__(self, store: VersionStore, settings: Settings) -> None:
        self._store = store
        self.trash = Trash(store, on_deleted=self.doubt_leftovers)
        self.trees, self.views = TreeCosts(store, self.trash), ViewCosts(store)
        self.reservations: dict[str, Reservation] = {}
        self.sent_outputs: dict[str, Cost] = {}  # They go first, as leftovers do.
        self.look_at_outputs: Callable[[], Awaitable[None]] | None = None
        self.leftover_costs: dict[str, Cost | None] = dict.fromkeys(store.workspace_keys())
        self._doubts = 0
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.max_size = settings.max_size

    def quota(self) -> int:
        return self.limits(Reservation("", "", ""))[0]

    @contextlib.asynccontextmanager
    async def counting(self, reservation: Reservation) -> AsyncIterator[None]:
        """It takes over the leftover of its workspace, and may leave one."""
        key = reservation.key
        while self.leftover_costs.get(key, Cost()) is None:
            await self._measure_leftovers()
        self.reservations[key] = reservation
        reservation.present = self.leftover_costs.pop(key, None) or Cost()
        try:
            yield
        finally:
            del self.reservations[key]
            if self._store.workspace(key).exists():
                self.leftover_costs[key] = None
            reservation.ended.set()

    def begin_pass(self, reservation: Reservation) -> None:
        reservation.present += reservation.written + self._orphans(reservation)
        reservation.missing, reservation.written, reservation.borrowed = Cost(), Cost(), {}

    async def usage(self) -> Usage:
        await self.views.measure()
        await self._measure()
        nobody = Reservation("", "", "")
        used = self.used(nobody) + self._deleting(in_quota=True).bytes
        quota, on_disk, _ = self.limits(nobody)
        return Usage(
            used=used,
            quota=min(quota, used + max(0, on_disk)),
            free=max(0, min(quota - used, on_disk)),
            unfinished=sum(cost.bytes for cost in self.leftover_costs.values() if cost),
            deleting=self._deleting().bytes,
        )

    async def costs(self) -> CostByOwners:
        """By the names of the cached trees. Exact, until the caller next awaits."""
        while await self.trees.measure():
            pass
        return self.trees.by_names()

    def known_costs(self) -> CostByOwners | None:
        """None if manifests would have to be read, which takes seconds for a million files."""
        return self.trees.by_names() if self.trees.is_measured() else None

    async def leftovers(self) -> dict[str, Cost]:
        """By their keys. These figures and `costs` are exact, until the caller next awaits."""
        await self._measure()
        return self.leftovers_beside(Reservation("", "", ""))

    async def take_leftover(self, key: str, target: str) -> Cost:
        """Move it, if there is one, to a stream's window. The caller then counts its cost."""
        while self.leftover_costs.get(key, Cost()) is None:
            await self._measure_leftovers()
        if key in self.leftover_costs and self._store.workspace(key).exists():
            self._store.disk.rename(self._store.workspace(key).folder, target)
        return self.leftover_costs.pop(key, None) or Cost()

    def add_leftover(self, key: str, folder: str) -> bool:
        """Of a window that has ended. False if there is another workspace in its place."""
        if key in self.reservations or self._store.workspace(key).exists():
            return False
        self._store.disk.rename(folder, self._store.workspace(key).folder)
        self.leftover_costs[key] = None
        return True

    def is_bounded(self) -> bool:
        """Whether the figures cover all that counts against the quota."""
        deleting = [each.cost for each in self.trash.deletions if _is_in_quota(each)]
        return None not in [*self.leftover_costs.values(), *deleting]

    async def _measure(self) -> None:
        """When this returns the figures are exact, until the caller next awaits."""
        if self.look_at_outputs:
            await self.look_at_outputs()
        while await self.trees.measure() or not self.is_bounded():
            if not (await self._measure_leftovers() or self.is_bounded()):
                await self.trash.progress()

    async def measure_for(self, reservation: Reservation) -> None:
        while self.awaits_unmeasured_trash(reservation):
            await self.trash.progress()
        await self._measure()

    def awaits_unmeasured_trash(self, reservation: Reservation) -> bool:
        """Whether the disk lacks room that the trash may be about to give."""
        is_unmeasured = any(each.cost is None for each in self.trash.deletions)
        return is_unmeasured and min(self.limits(reservation)[1:]) < 0

    async def _measure_leftovers(self) -> bool:
        """False if there was none to measure."""
        unknown = [key for key, cost in self.leftover_costs.items() if cost is None]
        for key in unknown:
            doubts = self._doubts
            cost = await asyncio.to_thread(measure_folder, self._store.workspace(key).folder)
            if key in self.leftover_costs and doubts == self._doubts:
                self.leftover_costs[key] = cost
        return bool(unknown)

    def doubt_leftovers(self) -> None:
        """After a deletion, one of them may have the last link to a file."""
        self._doubts += 1
        self.leftover_costs = dict.fromkeys(self.leftover_costs)

    def reservations_with(self, reservation: Reservation) -> list[Reservation]:
        return [*(self.reservations | {reservation.key: reservation}).values()]

    def leftovers_beside(self, reservation: Reservation) -> dict[str, Cost]:
        every = self.leftover_costs | self.sent_outputs
        return {k: cost or Cost() for k, cost in every.items() if k != reservation.key}

    def _orphans(self, reservation: Reservation) -> Cost:
        """Files that it linked from trees which are gone."""
        trees = self._store.trees
        return sum(
            (cost for name, cost in reservation.borrowed.items() if name not in trees), Cost()
        )

    def covers(self, reservation: Reservation, wanted: Reservation) -> bool:
        """Whether it asks for nothing beyond what it was granted."""
        had, has = (each.present + self._orphans(each) for each in (reservation, wanted))
        return not (wanted.missing - reservation.missing or has - had)

    def used(self, reservation: Reservation) -> int:
        """Without the trash."""
        costs = [Cost(self.trees.total()), *self.leftovers_beside(reservation).values()]
        for other in self.reservations_with(reservation):
            costs += [other.present, other.missing, other.written - other.missing]
            costs.append(self._orphans(other))
        return sum(cost.bytes for cost in costs) + self.views.used()

    def limits(self, reservation: Reservation) -> tuple[int, int, int]:
        """The quota, and the bytes and inodes that the disk has beyond all that is promised."""
        disk = os.statvfs(self._store.root)
        size = disk.f_blocks * disk.f_frsize
        promised = sum(
            (other.missing - other.written for other in self.reservations_with(reservation)), Cost()
        )
        promised += Cost(sum(other.mount_cache for other in self.reservations_with(reservation)))
        promised += self.views.unwritten()
        reserve = min(int(size * _RESERVE_FRACTION), _LARGEST_RESERVE)
        useless = self._useless(reservation)
        inodes = disk.f_favail + useless.inodes - _RESERVED_INODES - promised.inodes
        return (
            self.max_size.of(size),
            disk.f_bavail * disk.f_frsize + useless.bytes - reserve - promised.bytes,
            inodes if disk.f_files else 0,
        )

    def _useless(self, reservation: Reservation) -> Cost:
        """What is in its workspace, and would be swept away if the reservation were final."""
        if reservation.swept:
            return Cost()
        actual = self.reservations.get(reservation.key)
        there = actual.present if actual else self.leftover_costs.get(reservation.key)
        return (there or Cost()) - reservation.present

    def _deleting(self, in_quota: bool = False) -> Cost:
        deletions = (each for each in self.trash.deletions if _is_in_quota(each) or not in_quota)
        return sum(map(self.trees.left_of, deletions), Cost())

    def shortfall(self, reservation: Reservation, once_deleted: bool = False) -> Cost:
        """Now, or once the trash is empty."""
        quota, on_disk, inodes = self.limits(reservation)
        over_quota = self.used(reservation) - quota
        if not once_deleted:
            over_quota += self._deleting(in_quota=True).bytes
        over_disk = Cost(-on_disk, -inodes) - (self._deleting() if once_deleted else Cost())
        return Cost(max(over_quota, over_disk.bytes), over_disk.inodes)


def _is_in_quota(deletion: Deletion) -> bool:
    """Not a workspace that an earlier daemon left, so that no staging waits for its measuring."""
    return deletion.tree is not None or not deletion.is_resumed
