"""What lies in the root apart from running jobs: trees, abandoned workspaces and the trash."""

from __future__ import annotations

import asyncio

from stagecache.engine.trash import Trash
from stagecache.store.cost import Cost
from stagecache.store.manifest import Tree
from stagecache.store.shelf import Shelf
from stagecache.store.usage import Shares, families, measure_family, measure_folder, unshared


class Stock:
    """Until it is measured, a tree counts as if it shared no file."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self.trash = Trash(shelf, on_deleted=self._doubt_leftovers)
        self.leftovers: dict[str, Cost | None] = dict.fromkeys(shelf.workspace_keys())
        self._deletions = 0
        self._measured: dict[frozenset[str], Shares] = {}  # By the serials of a family.
        self._shares: tuple[list[str], Shares] = ([], {})

    @property
    def is_bounded(self) -> bool:
        """Whether the figures cover all that is on disk."""
        return None not in self.leftovers.values() and self.trash.is_counted

    def shares(self) -> Shares:
        serials = [tree.header.serial for tree in self._shelf.trees.values()]
        if serials != self._shares[0]:
            shares: Shares = {}
            for family in families(self._shelf.trees.values()):
                shares |= self._measured.get(_serials(family)) or unshared(family)
            self._shares = (serials, shares)
        return self._shares[1]

    async def take(self) -> None:
        """When this returns the figures are exact, until the caller next awaits."""
        while True:
            await self.trash.emptied()
            await self.measure()
            if self.trash.is_empty:
                return

    async def measure(self) -> None:
        while await self._measure_families() or await self.measure_leftovers():
            pass

    async def measure_leftovers(self) -> bool:
        """False if there was none to measure."""
        unknown = [key for key, cost in self.leftovers.items() if cost is None]
        for key in unknown:
            deletions = self._deletions
            cost = await asyncio.to_thread(measure_folder, self._shelf.workspace(key).folder)
            if key in self.leftovers and deletions == self._deletions:
                self.leftovers[key] = cost
        return bool(unknown)

    async def _measure_families(self) -> bool:
        related = {_serials(f): f for f in families(self._shelf.trees.values()) if len(f) > 1}
        self._measured = {k: v for k, v in self._measured.items() if k in related}
        new = {k: family for k, family in related.items() if k not in self._measured}
        if new:
            shares = await asyncio.to_thread(lambda: {k: measure_family(new[k]) for k in new})
            self._measured |= shares
            self._shares = ([], {})
        return bool(new)

    def _doubt_leftovers(self) -> None:
        """One of them may now have the last link to a file."""
        self._deletions += 1
        self.leftovers = dict.fromkeys(self.leftovers)


def _serials(family: list[Tree]) -> frozenset[str]:
    return frozenset(tree.header.serial for tree in family)
