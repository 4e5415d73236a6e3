"""What differs between two trees: a merge of their sorted manifests, a page at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import chain, islice

from stagecache.core.files import Record
from stagecache.core.inventory import Change, ChangeKind, ChangeTotals
from stagecache.store.manifest import BrokenManifest, Tree, read_records

Offsets = tuple[int, int]  # In the old manifest and the new. 0 is the first record.
_Pair = tuple[Offsets, Record | None, Record | None]


def diff_page(
    old: Tree, new: Tree, start: Offsets | None, limit: int
) -> tuple[list[Change], Offsets | None, ChangeTotals | None] | None:
    """The changes, where the next page starts, and on the first page the totals of all.

    None if a manifest cannot be read from there.
    """
    try:
        pairs = _differing(old, new, start or (0, 0))
        changes = [_change(before, after) for _, before, after in islice(pairs, limit)]
        following = next(pairs, None)
        totals = None
        if start is None:
            changes[:0] = _empty_folders(old, new)
            totals = ChangeTotals(bytes=new.header.bytes - old.header.bytes)
            kinds = [change.kind for change in changes]
            kinds += [_kind(*following[1:])] if following else []
            for kind in chain(kinds, (_kind(before, after) for _, before, after in pairs)):
                setattr(totals, kind, getattr(totals, kind) + 1)
    except (BrokenManifest, FileNotFoundError):
        return None
    return changes, following[0] if following else None, totals


def _differing(old: Tree, new: Tree, start: Offsets) -> Iterator[_Pair]:
    olds, news = read_records(old, start[0]), read_records(new, start[1])
    old_end, new_end = ((os.path.getsize(tree.manifest), None) for tree in (old, new))
    (at_old, before), (at_new, after) = next(olds, old_end), next(news, new_end)
    while before or after:
        if before and after and before.path == after.path:
            if before.blake3 != after.blake3:
                yield (at_old, at_new), before, after
            (at_old, before), (at_new, after) = next(olds, old_end), next(news, new_end)
        elif before and (not after or os.fsencode(before.path) < os.fsencode(after.path)):
            yield (at_old, at_new), before, None
            at_old, before = next(olds, old_end)
        else:
            yield (at_old, at_new), None, after
            at_new, after = next(news, new_end)


def _kind(before: Record | None, after: Record | None) -> ChangeKind:
    return "changed" if before and after else "removed" if before else "added"


def _change(before: Record | None, after: Record | None) -> Change:
    either = before or after
    assert either
    sizes = (each.size if each else None for each in (before, after))
    return Change(either.path, _kind(before, after), *sizes)


def _empty_folders(old: Tree, new: Tree) -> list[Change]:
    """They count in a version, and shift a loader's class numbers."""
    before, after = {*old.header.empty_folders}, {*new.header.empty_folders}
    return [
        Change(f"{path}/", "added" if path in after else "removed", None, None)
        for path in sorted(before ^ after)
    ]
