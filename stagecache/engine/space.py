"""The ledger of disk space: what is taken, what is promised, and what has to go to make room."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from stagecache.config import Quota
from stagecache.engine.messages import Need
from stagecache.engine.trash import Trash
from stagecache.errors import StagecacheError
from stagecache.model import Usage
from stagecache.store.cost import Cost
from stagecache.store.manifest import Tree
from stagecache.store.shelf import Shelf
from stagecache.store.usage import Shares, families, measure_family, measure_folder, unshared
from stagecache.units import format_size

_RESERVE_SHARE, _LARGEST_RESERVE = 0.05, 2_000_000_000
_RESERVED_INODES = 32  # Leases are files.
_SECONDS_BETWEEN_TRIES = 0.5

Victim = Tree | str  # A string is the key of an abandoned workspace.


@dataclass
class Claim:
    """The space of one workspace, while a job works in it."""

    key: str
    dataset: str
    source: str
    present: Cost = field(default_factory=Cost)  # On disk when the pass began.
    missing: Cost = field(default_factory=Cost)  # Granted to the pass.
    written: Cost = field(default_factory=Cost)  # Of that.
    borrowed: dict[str, Cost] = field(default_factory=dict)
    next_try: float = 0.0

    def begin_pass(self) -> None:
        self.present, self.missing, self.written = self.present + self.written, Cost(), Cost()

    def grown_to(self, need: Need) -> Claim:
        # Until the listing is complete, leftovers may turn out to be of no use, and still be there.
        present = need.present
        if need.step == "listing":
            present += self.present - need.present
        names = (self.key, self.dataset, self.source)
        return Claim(*names, present, need.missing, self.written, need.borrowed)

    def become(self, grown: Claim) -> None:
        self.present, self.missing, self.borrowed = grown.present, grown.missing, grown.borrowed


class Space:
    def __init__(self, shelf: Shelf, quota: Quota) -> None:
        self._shelf, self._quota = shelf, quota
        self.trash = Trash(shelf)
        self._claims: dict[str, Claim] = {}
        self._leftovers: dict[str, Cost | None] = dict.fromkeys(shelf.workspace_keys())
        self._measured: dict[frozenset[str], Shares] = {}  # By the serials of a family.
        self._shares: tuple[list[str], Shares] = ([], {})
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def claim(self, key: str, dataset: str, source: str) -> AsyncIterator[Claim]:
        workspace = self._shelf.workspace(key)
        await self._measure_leftovers()
        claim = self._claims[key] = Claim(key, dataset, source)
        claim.present = self._leftovers.pop(key, None) or Cost()
        try:
            yield claim
        finally:
            del self._claims[key]
            if workspace.exists():
                self._leftovers[key] = None

    async def reserve(self, claim: Claim, need: Need) -> bool:
        """While the listing runs, only free space is granted."""
        grown = claim.grown_to(need)
        if None not in self._leftovers.values() and not self._shortfall(grown):
            claim.become(grown)
            return True
        if need.step == "listing" and time.monotonic() < claim.next_try:
            return False
        async with self._turn:
            await self._take_stock()
            while short := self._shortfall(grown):
                victims = self._choose(grown, short, need.step == "listing")
                if need.step == "listing":
                    claim.next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
                    return False
                claim.become(grown)  # So that no other job takes what is freed.
                # A lender goes only after its files are linked.
                lenders = grown.borrowed if need.step == "listed" else {}
                now = [v for v in victims if isinstance(v, str) or v.name not in lenders]
                await self._evict(now)
                if len(now) < len(victims):
                    return False
            claim.become(grown)
        return True

    async def forecast(self, claim: Claim, need: Need) -> list[tuple[Victim, Cost]]:
        """What `reserve` would evict. Raises as it would."""
        await self._take_stock()
        need.step = "linked"
        grown = claim.grown_to(need)
        short = self._shortfall(grown) if need.missing else Cost()
        victims = self._choose(grown, short, False) if short else []
        return [
            (v, self._leftovers[v] or Cost() if isinstance(v, str) else v.header.cost)
            for v in victims
        ]

    async def usage(self) -> Usage:
        await self._measure_families()
        await self._measure_leftovers()
        nobody = Claim("", "", "")
        used, (quota, on_disk, _) = self._used(nobody), self._limits(nobody)
        free = max(0, min(quota - used, on_disk))
        return Usage(used, min(quota, used + max(0, on_disk)), free)

    def evict(self, tree: Tree) -> bool:
        """False if it is held."""
        relatives = next(f for f in families(self._shelf.trees.values()) if tree in f)
        if trashed := self._shelf.retire(tree):
            self.trash.add(trashed, tree.header.cost, [t for t in relatives if t is not tree])
        return trashed is not None

    def abandon(self, key: str, cost: Cost) -> None:
        self._leftovers.pop(key, None)
        self.trash.add(self._shelf.discard(self._shelf.workspace(key).folder), cost)

    def abandon_leftover(self, key: str) -> bool:
        if known := key in self._leftovers:
            self.abandon(key, self._leftovers[key] or Cost())
        return known

    async def _evict(self, victims: list[Victim]) -> None:
        for victim in victims:
            if isinstance(victim, str):
                self.abandon_leftover(victim)
            else:
                self.evict(victim)
        await self._take_stock()

    async def _take_stock(self) -> None:
        """Replace upper bounds by measurements."""
        await self.trash.emptied()
        await self._measure_families()
        await self._measure_leftovers()

    async def _measure_leftovers(self) -> None:
        while key := next((key for key, cost in self._leftovers.items() if cost is None), None):
            cost = await asyncio.to_thread(measure_folder, self._shelf.workspace(key).folder)
            if key in self._leftovers:
                self._leftovers[key] = cost

    async def _measure_families(self) -> None:
        while True:
            related = {_serials(f): f for f in families(self._shelf.trees.values()) if len(f) > 1}
            self._measured = {k: v for k, v in self._measured.items() if k in related}
            new = next((serials for serials in related if serials not in self._measured), None)
            if new is None:
                return
            shares = await asyncio.to_thread(measure_family, related[new])
            self._measured[new], self._shares = shares, ([], {})

    def _tree_shares(self) -> Shares:
        serials = [tree.header.serial for tree in self._shelf.trees.values()]
        if serials != self._shares[0]:
            shares: Shares = {}
            for family in families(self._shelf.trees.values()):
                shares |= self._measured.get(_serials(family)) or unshared(family)
            self._shares = (serials, shares)
        return self._shares[1]

    def _with(self, claim: Claim) -> list[Claim]:
        return [*(self._claims | {claim.key: claim}).values()]

    def _used(self, claim: Claim) -> int:
        costs = [*self._tree_shares().values(), self.trash.cost]
        costs += [cost for key, cost in self._leftovers.items() if cost and key != claim.key]
        for other in self._with(claim):
            orphans = [c for name, c in other.borrowed.items() if name not in self._shelf.trees]
            costs += [other.present, other.missing, other.written - other.missing, *orphans]
        return sum(cost.bytes for cost in costs)

    def _limits(self, claim: Claim) -> tuple[int, int, int]:
        """The quota, and the bytes and inodes that the disk has beyond all that is promised."""
        disk = os.statvfs(self._shelf.root)
        size = disk.f_blocks * disk.f_frsize
        promised = sum((other.missing - other.written for other in self._with(claim)), Cost())
        reserve = min(int(size * _RESERVE_SHARE), _LARGEST_RESERVE)
        inodes = disk.f_favail - _RESERVED_INODES - promised.inodes if disk.f_files else 0
        return (
            self._quota.of(size),
            disk.f_bavail * disk.f_frsize - reserve - promised.bytes,
            inodes,
        )

    def _shortfall(self, claim: Claim) -> Cost:
        quota, on_disk, inodes = self._limits(claim)
        return Cost(max(0, self._used(claim) - quota, -on_disk), max(0, -inodes))

    def _choose(self, claim: Claim, short: Cost, still_listing: bool) -> list[Victim]:
        victims: list[Victim] = []
        freed = Cost()
        for key, cost in self._leftovers.items():
            if key != claim.key and short - freed:
                victims.append(key)
                freed += cost or Cost()
        gone: set[str] = set()
        held: list[Tree] = []
        for tree in self._by_worth():
            if not short - freed:
                break
            mirrored = tree.header.dataset != claim.dataset and self._shelf.mirrors_of(tree)
            if mirrored or self._shelf.is_held(tree):
                held.append(tree)
                continue
            names = gone | {tree.name}
            shares = self._tree_shares().items()
            gain = sum(
                (c for owners, c in shares if tree.name in owners and owners <= names), Cost()
            )
            lent = sum(
                (other.borrowed.get(tree.name, Cost()) for other in self._with(claim)), Cost()
            )
            if gain.bytes >= lent.bytes:
                victims.append(tree)
                gone, freed = names, freed + (gain - lent)
        if short - freed:
            raise self._no_space(claim, short - freed, held, still_listing)
        return victims

    def _by_worth(self) -> list[Tree]:
        """Superseded versions first, and within each kind the least recently used."""
        ranked = [
            (tree is versions[0] and not tree.damaged, tree.used, tree.name)
            for versions in self._shelf.datasets().values()
            for tree in versions
        ]
        return [self._shelf.trees[name] for *_, name in sorted(ranked)]

    def _no_space(
        self, claim: Claim, lacking: Cost, held: list[Tree], still_listing: bool
    ) -> StagecacheError:
        quota, on_disk, _ = self._limits(claim)
        by_quota = self._used(claim) - quota >= -on_disk
        needed = claim.present + claim.missing
        at_least = "at least " * still_listing
        if lacking.bytes:
            limit = f"the quota of {format_size(quota)}" if by_quota else "the cache's disk"
            message = (
                f"{claim.source} needs {at_least}{format_size(needed.bytes)}, and {limit} is "
                f"{format_size(lacking.bytes)} short of that even with all unheld data evicted."
            )
        else:
            message = (
                f"{claim.source} needs {at_least}{needed.inodes:,} inodes, and the cache's disk is "
                f"{lacking.inodes:,} short of that even with all unheld data evicted."
            )
        holders = [
            (tree.header.cost.bytes, tree.header.source, [*map(str, self._shelf.leases(tree))])
            for tree in held
        ]
        for other in self._claims.values():
            if other.key != claim.key and (size := (other.present + other.missing).bytes):
                holders.append((size, other.source, ["being staged"]))
        holders.sort(reverse=True)
        for size, source, reasons in holders[:5]:
            message += f"\n  {format_size(size)} held: {source} ({'; '.join(reasons[:3])})"
        remedies = ["stage less with --include", "set STAGECACHE_ROOT to a larger disk"]
        if by_quota and lacking.bytes:
            remedies[1] = "raise STAGECACHE_MAX_SIZE and run `stagecache stop`"
        if holders:
            remedies.insert(0, "`stagecache release` or `unpin` what is no longer needed")
        figures = {"needed_bytes": needed.bytes, "lacking_bytes": lacking.bytes}
        figures |= {"lacking_inodes": lacking.inodes, "quota_bytes": quota}
        return StagecacheError(
            "no_space",
            message,
            f"You can {', or '.join(remedies)}. What was fetched is kept.",
            details=[figures, *({"source": s, "bytes": b, "held_by": r} for b, s, r in holders)],
        )


def _serials(family: list[Tree]) -> frozenset[str]:
    return frozenset(tree.header.serial for tree in family)
