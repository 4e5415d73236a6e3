"""Granting disk space to jobs, and making room for them."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from dataclasses import replace

from stagecache.config.settings import Settings
from stagecache.config.values import Quota
from stagecache.core.tasks import wait_at_most
from stagecache.core.units import format_size
from stagecache.daemon.eviction import (
    Choice,
    Holder,
    Victim,
    by_worth,
    choose,
    holders_of,
    no_space,
)
from stagecache.daemon.space_ledger import Reservation, SpaceLedger
from stagecache.daemon.tree_costs import counted_once
from stagecache.pipeline.job import NoRoom, PlanTotals
from stagecache.store.manifest import Cost, Tree
from stagecache.store.trash import OF_AN_OUTPUT, Deletion
from stagecache.store.versions import VersionStore, worth_a_look

_HOLDS_A_VIEW = "kept until `stagecache view rm`"
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_TO_LEAVE = 10.0
_SECONDS_TO_REPORT, _MOST_WAITS_FOR_REPORTS = 0.3, 4


class Space:
    def __init__(self, store: VersionStore, settings: Settings) -> None:
        self._store = store
        self.ledger = SpaceLedger(store, settings)
        self.trash = self.ledger.trash
        self.evictions = 0
        self.user_refusal: Callable[[Reservation], Awaitable[NoRoom | None]] | None = None
        self.evict_output: Callable[[str], None] | None = None
        # Those whose processes have just ended, without a word.
        self.end_unread_streams: Callable[[], Awaitable[None]] | None = None
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def reserving(self, reservation: Reservation) -> AsyncIterator[None]:
        if self.end_unread_streams:
            await self.end_unread_streams()
        async with self.ledger.counting(reservation):
            yield

    async def reserve(self, reservation: Reservation, totals: PlanTotals) -> None:
        """For a caller that fails without the space."""
        if isinstance(answer := await self.ask(reservation, totals), NoRoom):
            raise answer.refusal

    async def ask(self, reservation: Reservation, totals: PlanTotals) -> bool | NoRoom:
        """False for not yet. While the listing runs, only free space is granted."""
        if totals.missing:
            await self.ledger.views.measure()
        grown = taken = reservation.grown_to(totals)
        if listing := totals.step == "listing":
            # What an earlier attempt left stays on disk until the listing shows it to be useless.
            taken = replace(grown, present=totals.present + (reservation.present - totals.present))
        is_granted = not reservation.overdrawn and self.ledger.covers(reservation, taken)
        if not is_granted:
            if no_room := await self._over_user_quota(grown):
                return no_room
            grown.written = taken.written = reservation.written
        if is_granted or (self.ledger.is_bounded() and not self.ledger.shortfall(taken)):
            reservation.become(taken)
            return True
        if listing and time.monotonic() < reservation.next_try:
            return False
        async with self._turn:
            if listing and self.ledger.awaits_unmeasured_trash(taken):
                return False
            if not listing or self._choose(grown).lacking:
                await self._await_reports(grown)
            while True:
                await self.ledger.measure_for(taken)
                grown.written = taken.written = reservation.written
                # Their other jobs have gone on meanwhile.
                if no_room := await self._over_user_quota(grown):
                    return no_room
                if not self.ledger.shortfall(taken):
                    break
                choice = self._choose(grown)
                if choice.lacking:
                    if await self._wait_for_others(reservation):
                        continue
                    if not self._windows_can_give(choice.lacking, reservation):
                        reservation.leaving = True
                        return self._no_room(grown, choice, listing)
                    if not listing:
                        if await self._shrink_a_window(choice.lacking, reservation):
                            continue
                        return self._no_room(grown, choice, listing)
                if listing:
                    reservation.next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
                    return False
                reservation.become(grown)  # So that no other job takes what is freed.
                reservation.overdrawn = True
                # A lender goes only after its files are linked.
                lenders = grown.borrowed if totals.step == "listed" else {}
                if not await self._make_room(reservation, choice, lenders):
                    return False
            reservation.become(taken)
            reservation.overdrawn = False
        return True

    def has_room(self, reservation: Reservation, cost: Cost) -> bool:
        return not self.ledger.shortfall(replace(reservation, missing=reservation.missing + cost))

    async def forecast(
        self, reservation: Reservation, totals: PlanTotals
    ) -> list[tuple[Victim, Cost]] | NoRoom:
        """What `ask` would evict, and what each would free."""
        if not totals.missing:
            return []
        await self.ledger.views.measure()
        grown = reservation.grown_to(totals)
        if no_room := await self._over_user_quota(grown):
            return no_room
        await self.ledger.measure_for(grown)
        choice = self._choose(grown)
        if choice.lacking and not self._windows_can_give(choice.lacking, reservation):
            return self._no_room(grown, choice, False)
        return choice.victims

    def evict(self, tree: Tree) -> bool:
        """False if it is held."""
        if trashed := self._store.retire(tree):
            self.evictions += 1
            self.trash.add_tree(trashed, tree)
        return trashed is not None

    def abandon(self, key: str, cost: Cost | None) -> None:
        """The workspace may have links to the files of its source's trees."""
        store = self._store
        lenders = [] if cost == Cost() else store.siblings(key)
        files = max((tree.header.files for tree in lenders), default=0)
        relatives = worth_a_look([*lenders, *store.relatives(*lenders)], files)
        self.ledger.leftover_costs.pop(key, None)
        self.trash.add(Deletion(store.discard(store.workspace(key).folder), cost, None, relatives))

    def abandon_leftover(self, key: str) -> None:
        if key in self.ledger.leftover_costs:
            self.abandon(key, self.ledger.leftover_costs[key])
        elif key in self.ledger.sent_outputs and self.evict_output:
            self.evict_output(key)

    def windows_beside(self, reservation: Reservation) -> list[Reservation]:
        """Those that could shrink."""
        return [other for other in self._others(reservation) if other.surplus]

    def _others(self, reservation: Reservation) -> list[Reservation]:
        return [each for each in self.ledger.reservations.values() if each.key != reservation.key]

    def _windows_can_give(self, lacking: Cost, reservation: Reservation) -> bool:
        surplus = sum(window.surplus for window in self.windows_beside(reservation))
        return lacking.bytes <= surplus and not lacking.inodes

    async def _shrink_a_window(self, lacking: Cost, reservation: Reservation) -> bool:
        """False if it gave nothing."""
        window = max(self.windows_beside(reservation), key=lambda window: window.surplus)
        before = window.missing
        if window.shrink:
            await window.shrink(min(lacking.bytes, window.surplus))
        return bool(before - window.missing)

    async def _make_room(
        self, reservation: Reservation, choice: Choice, lenders: Container[str]
    ) -> bool:
        """Evict, and wait until just enough is deleted. False if a lender has yet to go."""
        now = [v for v, _ in choice.victims if isinstance(v, str) or v.name not in lenders]
        for victim in now:
            if isinstance(victim, str):
                self.abandon_leftover(victim)
            else:
                self.evict(victim)
        are_all_gone = len(now) == len(choice.victims)
        while self.trash.deletions:
            # Each reads the disk's free space anew, which other programs change.
            short, in_the_end = (
                self.ledger.shortfall(reservation, later) for later in (False, True)
            )
            if not short or (in_the_end if are_all_gone else short == in_the_end):
                break
            await self.trash.progress()
        return are_all_gone

    async def _over_user_quota(self, reservation: Reservation) -> NoRoom | None:
        return await self.user_refusal(reservation) if self.user_refusal else None

    async def _await_reports(self, reservation: Reservation) -> None:
        """What is written but not yet reported counts twice: on the disk, and as promised."""
        _, on_disk, inodes = self.ledger.limits(reservation)
        if min(on_disk, inodes) >= 0:
            return
        for _ in range(_MOST_WAITS_FOR_REPORTS):
            writers = [
                (other, other.written)
                for other in self.ledger.reservations.values()
                if other.missing
            ]
            if writers:
                await asyncio.sleep(_SECONDS_TO_REPORT)
            if all(other.written == before for other, before in writers):
                return

    async def _wait_for_others(self, reservation: Reservation) -> bool:
        """Let jobs that were refused, and mirrors, give their space back. False if none did."""
        rivals = [other for other in self.ledger.reservations.values() if other is not reservation]
        for other in rivals:
            if other.preempt and other.missing and not reservation.preempt:
                other.leaving = True
                other.preempt()
        leaving = [other for other in rivals if other.leaving]
        for other in leaving:
            await wait_at_most(_SECONDS_TO_LEAVE, other.ended)
            other.leaving, other.preempt = False, None
        return bool(leaving)

    def _choose(self, reservation: Reservation) -> Choice:
        def is_held(tree: Tree) -> bool:
            # A mirror's version may make room for its own successor.
            mirrored = tree.header.dataset != reservation.dataset and self._store.mirrors_of(tree)
            return bool(mirrored) or self._store.is_held(tree) or is_spared(tree)

        def is_spared(tree: Tree) -> bool:
            header, spare = tree.header, reservation.spare
            is_current = header.source in spare and self._store.versions(header.dataset)[0] is tree
            return is_current or header.version.startswith((*spare,))

        lent: dict[str, Cost] = {}
        for other in self.ledger.reservations_with(reservation):
            for name, cost in other.borrowed.items():
                lent[name] = lent.get(name, Cost()) + cost
        short, trees = self.ledger.shortfall(reservation, once_deleted=True), by_worth(self._store)
        return choose(
            short,
            self.ledger.leftovers_beside(reservation),
            trees,
            is_held,
            self.ledger.trees.by_names(),
            lent,
        )

    def _no_room(self, reservation: Reservation, choice: Choice, still_listing: bool) -> NoRoom:
        ledger, others = self.ledger, self._others(reservation)
        outputs = [other for other in others if other.key.startswith(OF_AN_OUTPUT)]
        staged = [
            (each.source, each.present + each.missing, each.why)
            for each in others
            if each not in outputs
        ]
        held = counted_once(choice.held, self.ledger.trees.by_names())
        holders = holders_of(self._store, held, staged, reservation.copied, reservation.source)
        if in_outputs := sum((each.present + each.missing).bytes for each in outputs):
            holders.append(Holder(False, in_outputs, "outputs", [outputs[0].why]))
        if in_views := ledger.views.used():
            holders.append(Holder(False, in_views, "writable views", [_HOLDS_A_VIEW]))
        quota, on_disk, _ = ledger.limits(reservation)
        by_quota = ledger.max_size != Quota() and ledger.used(reservation) - quota >= -on_disk
        figures = (reservation.present + reservation.missing, choice.lacking, holders, quota)
        error = no_space(reservation.source, *figures, by_quota, still_listing)
        if reservation.mount_cache and not by_quota:
            size = format_size(reservation.mount_cache)
            error.message += f"\n  {size} more is needed for the Drive mount's own cache"
            error.hint += " A gdrive:// source does without the mount and its cache."
        return NoRoom(error, choice.lacking)
