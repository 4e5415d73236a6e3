"""Which two versions a caller wants compared. A worker compares them."""

from __future__ import annotations

import re

from stagecache.auth.callers import Caller
from stagecache.core.errors import StagecacheError, invalid
from stagecache.core.inventory import Diff
from stagecache.core.options import expect_one_version, parse_options
from stagecache.daemon.datasets import Datasets, bad_cursor
from stagecache.daemon.resources import Resources
from stagecache.store.diff import Offsets, diff_page
from stagecache.store.manifest import Tree


class Diffs:
    def __init__(self, resources: Resources, datasets: Datasets) -> None:
        self._resources, self._store, self._datasets = resources, resources.store, datasets

    async def page(
        self,
        name: str,
        old: str | None,
        new: str | None,
        cursor: str | None,
        limit: int,
        caller: Caller,
    ) -> Diff:
        """A cursor names both manifests, so that a refresh between two pages mixes no versions."""
        start: Offsets | None = None
        if cursor:
            before, after, start = self._resumed(cursor, caller)
        else:
            after = (
                self._datasets.trees(name, caller)[0]
                if new is None
                else self._meant(name, new, caller)
            )
            before = self._before(after, caller) if old is None else self._meant(name, old, caller)
        serials, resources = f"{before.header.serial}.{after.header.serial}", self._resources
        with self._store.using(before), self._store.using(after):
            work = (diff_page, before, after, start, limit)
            page = await resources.call(caller.uid, "query", resources.own_credentials(), *work)
        if page is None:
            hint = "`stagecache verify --repair` mends a version."
            raise bad_cursor() if cursor else invalid("One version's manifest is damaged.", hint)
        changes, rest, totals = page
        following = f"{serials}.{rest[0]}.{rest[1]}" if rest else None
        return Diff(before.header.version, after.header.version, changes, following, totals)

    def _resumed(self, cursor: str, caller: Caller) -> tuple[Tree, Tree, Offsets]:
        if parts := re.fullmatch(r"(\w+)\.(\w+)\.([0-9]{1,15})\.([0-9]{1,15})", cursor):
            found = (self._store.with_serials([serial])[:1] for serial in parts.group(1, 2))
            trees = [tree for each in found for tree in each if self._datasets.shows(tree, caller)]
            if len(trees) == 2:
                return trees[0], trees[1], (int(parts[3]), int(parts[4]))
        raise bad_cursor()

    def _meant(self, name: str, version: str, caller: Caller) -> Tree:
        """By the start of one of that dataset's versions, or else by any id."""
        own = self._datasets.trees(self._datasets.trees(name, caller)[0].header.dataset, caller)
        by_id = self._store.versions(version) or [*filter(None, [self._store.trees.get(version)])]
        if any(self._datasets.shows(tree, caller) for tree in by_id):
            return self._datasets.trees(version, caller)[0]
        hint = f"`stagecache log {own[0].header.dataset}` lists its versions."
        try:
            prefix = parse_options({"version": version}).version or ""
        except StagecacheError:
            raise invalid(f"{version[:80]!r} is no version.", hint) from None
        found = [tree for tree in own if tree.header.version.startswith(prefix)]
        expect_one_version(prefix, (tree.header.version for tree in found))
        if not found:
            message = f"No cached version of {own[0].header.source} begins with {prefix}."
            raise StagecacheError("not_cached", message, hint)
        return found[0]

    def _before(self, tree: Tree, caller: Caller) -> Tree:
        trees = self._datasets.trees(tree.header.dataset, caller)
        for earlier in trees[trees.index(tree) :]:
            if earlier.header.version != tree.header.version:
                return earlier
        raise StagecacheError(
            "not_cached",
            f"No version of {tree.header.source} before {tree.header.version[:15]} is cached.",
            "Stage it again once the source has changed, or name two versions to compare.",
        )
