"""Deleting what was renamed into the trash, without keeping anyone waiting."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence

from stagecache.store.cost import Cost
from stagecache.store.inspection import is_untouched, own_changes
from stagecache.store.manifest import Tree
from stagecache.store.shelf import Shelf

log = logging.getLogger(__name__)


class Trash:
    def __init__(self, shelf: Shelf, on_deleted: Callable[[], None]) -> None:
        self._shelf, self._on_deleted = shelf, on_deleted
        self._pending: dict[asyncio.Task[None], Cost | None] = {}
        self._turn = asyncio.Lock()
        for path in shelf.trash():
            self.add(path, None)

    @property
    def cost(self) -> Cost:
        """At most this is still on disk, if all is counted."""
        return sum(filter(None, self._pending.values()), Cost())

    @property
    def is_counted(self) -> bool:
        return None not in self._pending.values()

    @property
    def is_empty(self) -> bool:
        return not self._pending

    def add(self, path: str, cost: Cost | None, relatives: Sequence[Tree] = ()) -> None:
        """`relatives` are the trees that may share files with it."""
        task = asyncio.create_task(self._delete(path, relatives))
        self._pending[task] = cost
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        if self._pending.pop(task) != Cost():
            self._on_deleted()

    async def emptied(self) -> None:
        while self._pending:
            await asyncio.wait([*self._pending])

    async def _delete(self, path: str, relatives: Sequence[Tree]) -> None:
        def delete() -> tuple[list[Tree], int]:
            # Unlinking gives shared files a new ctime, which would have them all hashed again.
            untouched = [tree for tree in relatives if is_untouched(tree)]
            self._shelf.disk.remove(path)
            if not untouched:
                return [], 0
            with own_changes() as until:
                return untouched, until

        async with self._turn:
            try:
                await self._shelf.settle()
                untouched, until = await asyncio.to_thread(delete)
            except OSError as error:
                log.warning("Cannot delete %s: %s", path, error)
                return
        for tree in untouched:
            tree.checked_ns = max(tree.checked_ns, until)
            self._shelf.remember(tree)
