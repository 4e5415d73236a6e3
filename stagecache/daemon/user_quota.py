"""The quota of each user of a shared node.

It counts what a user keeps from eviction: the versions that they hold by a lease of any kind, a
pin or a mirror, and what is being staged for them. A file that several versions have counts once.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator
from weakref import WeakKeyDictionary

from stagecache.auth.callers import DAEMON, Caller, OverUserQuota, listed_groups, user_name
from stagecache.config.settings import Settings
from stagecache.config.values import Quota
from stagecache.core.units import format_size
from stagecache.daemon.space import Space
from stagecache.daemon.space_ledger import Reservation
from stagecache.daemon.tree_costs import CostByOwners, counted_once
from stagecache.pipeline.job import NoRoom
from stagecache.store.leases import Processes
from stagecache.store.manifest import MOST_NAMED, Cost, Tree
from stagecache.store.versions import VersionStore

_MOST_HOLDINGS_SHOWN = 5


class UserQuota:
    def __init__(self, store: VersionStore, space: Space, settings: Settings) -> None:
        self._store, self._space = store, space
        self.configure(settings)
        space.user_refusal = self.refusal
        self._handing: list[tuple[int, Tree]] = []
        self._inodes: WeakKeyDictionary[Tree, int] = WeakKeyDictionary()

    def configure(self, settings: Settings) -> None:
        self._quota, self._admin_group = settings.max_size_per_user, settings.admin_group

    @contextlib.asynccontextmanager
    async def handing(self, tree: Tree, caller: Caller) -> AsyncIterator[None]:
        """Raises unless the caller has room for the tree, which counts until the block ends."""
        if not self._would_add(tree, caller):
            yield
            return
        with self._store.using(tree):
            if no_room := await self._judge_tree(caller.uid, tree):
                raise no_room.refusal
            self._handing.append((caller.uid, tree))
            try:
                yield
            finally:
                self._handing.remove((caller.uid, tree))

    async def no_room_for(self, tree: Tree, caller: Caller) -> NoRoom | None:
        return await self._judge_tree(caller.uid, tree) if self._would_add(tree, caller) else None

    async def refusal(self, reservation: Reservation) -> NoRoom | None:
        if reservation.user is None or not self._applies_to(reservation.user):
            return None
        return await self._judge(reservation.user, reservation, None)

    def _would_add(self, tree: Tree, caller: Caller) -> bool:
        is_limited = not caller.admin and self._applies_to(caller.uid)
        return is_limited and tree not in self._held_by(caller.uid)

    def _applies_to(self, uid: int) -> bool:
        if self._quota == Quota() or uid in (0, DAEMON.uid):
            return False
        return not _is_in(self._admin_group, uid, minute=time.monotonic() // 60)

    async def _judge_tree(self, uid: int, tree: Tree) -> NoRoom | None:
        if self._space.end_unread_streams:
            await self._space.end_unread_streams()
        return await self._judge(uid, Reservation("", "", tree.header.source), tree)

    async def _judge(self, uid: int, wanted: Reservation, tree: Tree | None) -> NoRoom | None:
        disk = os.statvfs(self._store.root)
        quota = self._quota.of(disk.f_blocks * disk.f_frsize)
        for is_measured in (False, True):  # Counting each tree in full is mostly enough.
            shared = await self._space.ledger.costs() if is_measured else None
            held = self._held_by(uid, replacing=wanted.dataset if wanted.preempt else "")
            every = self._space.ledger.reservations.values()
            others = [r for r in every if r.user == uid and r.key != wanted.key]
            used = _cost([*held, *filter(None, [tree])], [*others, wanted], shared)
            if used <= quota:
                return None
        sizes = counted_once(held, shared or {})
        holdings = [(sizes[t], t.header.source, why) for t, why in held.items()]
        holdings += [(_cost([], [r], None), r.source, [r.why]) for r in others]
        in_use = _cost([*held], others, shared)
        refusal = _refusal(uid, wanted.source, quota, in_use, used, sorted(holdings, reverse=True))
        return NoRoom(refusal, Cost(used - quota))

    def _held_by(self, uid: int, replacing: str = "") -> dict[Tree, list[str]]:
        """With the reasons. A mirror's version does not stand in the way of its successor."""
        store = self._store
        reasons: list[tuple[Tree | None, str]] = []
        for file in store.lease_files.of(uid):
            tree = store.trees.get(os.path.basename(file.folder))
            reasons.append((tree, f"lease {file.id}" if file.id else "pin"))
        for mirror, dataset in store.mirrored.items():
            if store.mirror_owners.get(mirror) == uid and dataset != replacing:
                reasons += [(tree, f"mirror {mirror}") for tree in store.versions(dataset)[:1]]
        if locked := Processes().locked_by(uid):
            in_use = (tree for tree in store.trees.values() if self._inode(tree) in locked)
            reasons += [(tree, "a running job") for tree in in_use]
        reasons += [(tree, "being staged") for user, tree in self._handing if user == uid]
        held: dict[Tree, list[str]] = {}
        for tree, reason in reasons:
            if tree:
                held.setdefault(tree, []).append(reason)
        return held

    def _inode(self, tree: Tree) -> int | None:
        if tree not in self._inodes:
            with contextlib.suppress(OSError):
                self._inodes[tree] = os.stat(tree.data).st_ino
        return self._inodes.get(tree)


@functools.lru_cache(maxsize=4096)
def _is_in(group: int | None, uid: int, minute: float) -> bool:
    """Asked anew each minute, since memberships change."""
    return group in listed_groups(uid)


def _cost(trees: list[Tree], staged: list[Reservation], shared: CostByOwners | None) -> int:
    names = {tree.name for tree in trees}
    costs = [tree.header.cost for tree in trees]
    if shared is not None:
        costs = [cost for owners, cost in shared.items() if not names.isdisjoint(owners)]
    for each in staged:
        costs += [each.present, each.missing]
        costs += [cost for lender, cost in each.borrowed.items() if lender not in names]
    return sum(cost.bytes for cost in costs)


def _refusal(
    uid: int,
    source: str,
    quota: int,
    in_use: int,
    with_it: int,
    holdings: list[tuple[int, str, list[str]]],
) -> OverUserQuota:
    user = user_name(uid)
    message = (
        f"{source} needs at least {format_size(with_it - in_use)}, and {user} holds "
        f"{format_size(in_use)} of the {format_size(quota)} that each user may hold."
    )
    for size, held, reasons in holdings[:_MOST_HOLDINGS_SHOWN]:
        message += f"\n  {format_size(size)} held: {held} ({'; '.join(reasons[:3])})"
    let_go = "`stagecache release`, `unpin` or `mirror rm` what you no longer need, or "
    figures = {"needed_bytes": with_it - in_use, "lacking_bytes": with_it - quota}
    refusal = OverUserQuota(
        "no_space",
        message,
        f"You can {let_go * bool(holdings)}stage less with --include, or ask an admin to raise "
        "max_size_per_user.",
        details=[
            figures | {"lacking_inodes": 0, "quota_bytes": quota, "user": user},
            *(
                {"source": held, "bytes": size, "held_by": reasons[:MOST_NAMED]}
                for size, held, reasons in holdings[:MOST_NAMED]
            ),
        ],
    )
    refusal.uid = uid
    return refusal
