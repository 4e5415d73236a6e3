"""The published trees of a root: finding, publishing and retiring them."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import logging
import os
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from weakref import WeakKeyDictionary

from stagecache.auth.callers import NOBODY, AllowAll, Readers, user_name
from stagecache.auth.policy import AllowList
from stagecache.core.errors import StagecacheError, cache_changed
from stagecache.core.hub_links import HubAddress
from stagecache.core.identity import ID_LENGTH
from stagecache.core.layout import TRASH, TREE_NAME, TREES, WORK
from stagecache.core.model import Lease, moment
from stagecache.store.databases import Catalog
from stagecache.store.disk import Disk
from stagecache.store.inspection import Damage, checked_until
from stagecache.store.leases import LeaseFile, LeaseFiles, Processes, is_leased, without_processes
from stagecache.store.manifest import MANIFEST, BrokenManifest, Header, Tree, read_header
from stagecache.store.root import open_to
from stagecache.store.workspace import Workspace

log = logging.getLogger(__name__)

IMMOVABLE = "it lies in a lower layer of the container's image, which cannot be changed"

_ALWAYS_WORTH_A_LOOK = 100_000  # Files.
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
# Whatever else lies in these folders is someone else's.
_OWN_NAMES = {
    TREES: re.compile(TREE_NAME),
    WORK: re.compile("[0-9a-f]{24}"),
    TRASH: re.compile(rf"({TREE_NAME}\.)?[0-9a-f]{{16}}"),
}


class VersionStore:
    """A folder in trees/ is published: it got there by one rename, after all in it was synced."""

    def __init__(self, root: Path, disk: Disk, catalog: Catalog) -> None:
        self.root, self.disk = str(root), disk
        self.lease_files = LeaseFiles(disk)
        self.allow: AllowList | AllowAll = AllowAll()
        self.trees: dict[str, Tree] = {}
        self.mirrored: dict[str, str] = {}  # The dataset that each mirror keeps.
        self.mirror_owners: dict[str, int | None] = {}
        self.damaged_paths: WeakKeyDictionary[Tree, dict[str, str]] = WeakKeyDictionary()
        self.immovable: set[str] = set()  # Trees that an eviction has failed to rename.
        self.changes = 0  # Counts the changes to `trees` and to their headers.
        self.drops = 0  # Counts those of them that add no tree.
        self.bytes = 0  # What the trees would take if they shared no file.
        self.unsynced: set[str] = set()  # Trees whose rename a power cut could still undo.
        self._catalog = catalog
        self._busy: Counter[str] = Counter()
        self._groups: dict[tuple[str, str], dict[str, Tree]] = {}  # See `_labels`.
        self._load()

    def enforce(self, allow: AllowList | AllowAll) -> None:
        """Open each tree to those who may read its source now, and to nobody else."""
        self.allow = allow
        for name in self._names(TREES) if isinstance(allow, AllowList) else ():
            folder, tree = f"{self.root}/{TREES}/{name}", self.trees.get(name)
            try:
                open_to(folder, self.readers(tree.header) if tree else NOBODY, self.disk)
            except (OSError, StagecacheError) as error:
                log.error("Cannot set who may read %s: %s", folder, error)

    def guard(self, folder: str, header: Header) -> None:
        if isinstance(self.allow, AllowList):
            open_to(folder, self.readers(header), self.disk)

    def readers(self, header: Header) -> Readers:
        """Those who may read a tree's source, and all that its links led to."""
        return self.allow.readers(header.source, *header.reached or ())

    def servable(self, dataset: str) -> list[Tree]:
        """The versions that all who may ask for the dataset may read."""
        versions = self.versions(dataset)
        return [
            t for t in versions if self.readers(t.header) == self.allow.readers(t.header.source)
        ]

    def relatives(self, *trees: Tree) -> list[Tree]:
        """The other trees that may have files in common with these."""
        lineage = {name for tree in trees for name in tree.header.lineage}
        found = {other: None for name in lineage for other in self._group("lineage", name)}
        own = {*trees}
        return [other for other in found if other not in own]

    def versions(self, dataset: str) -> list[Tree]:
        """The current one first."""
        return sorted(self._group("dataset", dataset), key=_rank)

    def named(self, source: str) -> list[Tree]:
        """Under any options, and from any endpoint."""
        return self._group("name", source)

    def siblings(self, key: str) -> list[Tree]:
        """The trees of that workspace's source, under any filter."""
        return self._group("source", key[:ID_LENGTH])

    def with_serials(self, serials: Iterable[str]) -> list[Tree]:
        return [tree for serial in serials for tree in self._group("serial", serial)]

    def datasets(self) -> dict[str, list[Tree]]:
        grouped: dict[str, list[Tree]] = {}
        for tree in sorted(self.trees.values(), key=_rank):
            grouped.setdefault(tree.header.dataset, []).append(tree)
        return grouped

    def workspace(self, key: str) -> Workspace:
        return Workspace(f"{self.root}/{WORK}/{key}", self.disk)

    def workspace_keys(self) -> list[str]:
        return self._names(WORK)

    def trash(self) -> list[str]:
        return [f"{self.root}/{TRASH}/{name}" for name in self._names(TRASH)]

    def relabel(self, tree: Tree, header: Header) -> None:
        """Its manifest has been written anew."""
        if is_published := self.trees.get(tree.name) is tree:
            self._drop(tree)
        tree.header = header
        if is_published:
            self._add(tree)
        self.remember(tree)
        self.guard(tree.folder, header)

    def remember(self, tree: Tree) -> None:
        if self.trees.get(tree.name) is tree:
            state = [tree.header.serial, tree.checked_ns, tree.validated, tree.used, tree.damaged]
            self._catalog.put("tree", tree.name, state)

    @contextlib.contextmanager
    def using(self, tree: Tree) -> Iterator[None]:
        """Keep a tree from eviction while the daemon itself works with it."""
        self._busy[tree.name] += 1
        try:
            yield
        finally:
            self._busy -= Counter([tree.name])

    def is_busy(self, tree: Tree) -> bool:
        return tree.name in self._busy

    def mirrors_of(self, tree: Tree) -> list[str]:
        keeping = [name for name, kept in self.mirrored.items() if kept == tree.header.dataset]
        is_kept = keeping and self.versions(tree.header.dataset)[0] is tree
        return keeping if is_kept and not tree.header.restored else []

    def leases(self, tree: Tree, processes: Processes | None = None) -> list[Lease]:
        """Every reason why the tree stays."""
        where = (tree.header.dataset, tree.header.version, tree.path)
        leases = [describe(file, tree) for file in self.lease_files.on(tree.folder)]
        for process, uid in (processes or Processes()).holding(tree.folder):
            user = None if uid is None else user_name(uid)
            leases.append(Lease("process", None, process, None, *where, user))
        leases += [Lease("mirror", None, name, None, *where) for name in self.mirrors_of(tree)]
        if self.is_busy(tree):
            leases.append(Lease("staging", None, "the daemon", None, *where))
        return leases

    def note(self, tree: Tree, damage: Damage) -> None:
        """Keep the result of an inspection."""
        tree.damaged, self.damaged_paths[tree] = bool(damage.paths), damage.paths
        for doubted in [tree, *self.relatives(tree)] if damage.leaves_no_trace else ():
            doubted.checked_ns = 0
            self.remember(doubted)
        if not tree.damaged:
            tree.checked_ns = max(checked_until(tree), damage.checked_ns)
        self.remember(tree)

    def mark_untouched(self, trees: Iterable[Tree], until: int) -> None:
        """They were untouched, and all changes since, up to that time, were the cache's own."""
        for tree in trees:
            if not tree.damaged:
                tree.checked_ns = max(checked_until(tree), until)
                self.remember(tree)

    def is_held(self, tree: Tree) -> bool:
        return tree.name in self.immovable or self.is_busy(tree) or is_leased(tree.folder)

    def publish(self, workspace: Workspace, header: Header, checked_ns: int) -> Tree:
        """The workspace must be synced. Call `sync_renames` before handing the tree out."""
        base = f"{self.root}/{TREES}/{header.dataset}-{header.version[3:15]}"
        folders = (f"{base}-{number}" if number > 1 else base for number in count(1))
        folder = next(folder for folder in folders if not os.path.lexists(folder))
        self.guard(workspace.tree, header)
        if not self._move(workspace.tree, folder):
            self.discard(workspace.folder)
            raise cache_changed("The cache's work folder")
        tree = Tree(folder, header, checked_ns, validated=header.listed, used=header.created)
        self._add(tree)
        self.unsynced.add(tree.name)
        self.remember(tree)
        return tree

    def retire(self, tree: Tree) -> str | None:
        """Move an unheld tree to the trash, and return where. `sync_renames` precedes deleting."""
        if self.is_busy(tree) or self.lease_files.on(tree.folder):
            return None
        with without_processes(tree.folder) as free:
            if not free:
                return None
            if not self._move(tree.folder, trashed := self._place_in_trash(tree.folder)):
                log.warning("%s is not evicted: %s", tree.folder, IMMOVABLE)
                self.immovable.add(tree.name)
                return None
        self._drop(tree)
        self._catalog.delete("tree", tree.name)
        return trashed

    def discard(self, workspace: str) -> str:
        """Returns where in the trash the folder is, if it is anywhere."""
        if not self._move(workspace, trashed := self._place_in_trash(workspace)):
            self.disk.remove(workspace)
        return trashed

    async def sync_renames(self) -> None:
        """Make the renames so far durable."""
        covered = set(self.unsynced)
        await asyncio.to_thread(self.disk.sync, f"{self.root}/{TREES}")
        self.unsynced -= covered

    def _place_in_trash(self, folder: str) -> str:
        above, name = os.path.split(folder)
        tree = f"{name}." if above.endswith(TREES) else ""
        return f"{self.root}/{TRASH}/{tree}{secrets.token_hex(8)}"

    def _move(self, folder: str, target: str) -> bool:
        """False for a folder in a lower layer, which overlayfs does not rename."""
        try:
            self.disk.rename(folder, target)
        except OSError as error:
            if error.errno == errno.EXDEV:
                return False
            if error.errno != errno.ENOENT or not target.startswith(f"{self.root}/{TRASH}/"):
                raise
        return True

    def _group(self, kind: str, name: str) -> list[Tree]:
        return [*self._groups.get((kind, name), {}).values()]

    def _add(self, tree: Tree) -> None:
        self.trees[tree.name] = tree
        for label in _labels(tree.header):
            self._groups.setdefault(label, {})[tree.name] = tree
        self.changes += 1
        self.bytes += tree.header.cost.bytes

    def _drop(self, tree: Tree) -> None:
        del self.trees[tree.name]
        for label in _labels(tree.header):
            del self._groups[label][tree.name]
            if not self._groups[label]:
                del self._groups[label]
        self.changes += 1
        self.drops += 1
        self.bytes -= tree.header.cost.bytes

    def _names(self, folder: str) -> list[str]:
        return [*filter(_OWN_NAMES[folder].fullmatch, os.listdir(f"{self.root}/{folder}"))]

    def _load(self) -> None:
        states = self._catalog.take("tree")
        for name in self._names(TREES):
            folder = f"{self.root}/{TREES}/{name}"
            try:
                header = read_header(f"{folder}/{MANIFEST}")
            except BrokenManifest as broken:
                cause = broken.__cause__
                if isinstance(cause, OSError) and cause.errno not in _NO_SUCH_FILE:
                    log.error("Leaving %s alone, and out of the quota: %s", folder, cause)
                    continue
                log.warning("%s has lost its manifest", folder)
                if not is_leased(folder):
                    self._move(folder, self._place_in_trash(folder))
                continue
            state = states.pop(name, None)
            if not isinstance(state, list) or len(state) != 5 or state[0] != header.serial:
                state = [header.serial, int(header.created * 1e9), header.listed, header.listed]
            self._add(Tree(folder, header, *state[1:]))
            self.lease_files.on(folder)  # So that they can be found by id and by user.
        for name in states:
            self._catalog.delete("tree", name)
        # The last daemon may have died between a rename and its sync.
        self.disk.sync(f"{self.root}/{TREES}")


def describe(file: LeaseFile, tree: Tree) -> Lease:
    user = user_name(file.uid)
    where = (tree.header.dataset, tree.header.version, tree.path)
    if file.id is None:
        return Lease("pin", None, user, None, *where, user)
    return Lease("timed", file.id, user, moment(file.expires), *where, user)


def worth_a_look(trees: Iterable[Tree], files: int) -> list[Tree]:
    """Which of these to `mark_untouched` when that many files are linked or unlinked.

    That gives the files a new ctime, which would have them hashed again in every tree that has
    them. Looking costs a stat for each file, so the most recently used trees go first.
    """
    chosen, allowance = [], max(10 * files, _ALWAYS_WORTH_A_LOOK)
    for tree in sorted(trees, key=lambda tree: -tree.used):
        if not tree.damaged and tree.header.files <= allowance:
            chosen.append(tree)
            allowance -= tree.header.files
    return chosen


def _labels(header: Header) -> set[tuple[str, str]]:
    """All that a tree is looked up by, so that no request has to walk the other trees."""
    # The first release kept a page on the Hub under its web address.
    page = HubAddress.of_page(header.source) if header.source.startswith("https:") else None
    return {
        ("dataset", header.dataset),
        ("name", f"hf://{page.rest}" if page else header.source),
        ("source", header.key[:ID_LENGTH]),
        ("serial", header.serial),
        *(("lineage", name) for name in header.lineage),
    }


def _rank(tree: Tree) -> tuple[bool, int, float, bool, float]:
    header = tree.header
    return header.restored, -header.sequence, -tree.validated, tree.damaged, -header.created
