"""Looking after what is cached: listing, holding, verifying and evicting it."""

from __future__ import annotations

import asyncio
import os
from dataclasses import replace
from weakref import WeakKeyDictionary

import msgspec

from stagecache.auth.callers import Caller, not_allowed, user_name
from stagecache.core.credentials import Credentials
from stagecache.core.errors import StagecacheError, invalid, to_info
from stagecache.core.inventory import Dataset, Fault, Faults, Kept, Pruned, Verification, Version
from stagecache.core.layout import OUTPUTS
from stagecache.core.locations import parse_location
from stagecache.core.lock_format import LockedInput, encode_lock
from stagecache.core.model import File, FilePage, Lease, Plan, Victim, moment
from stagecache.core.options import parse_options
from stagecache.daemon.eviction import by_worth, freed_in_turn
from stagecache.daemon.job import Job, Jobs
from stagecache.daemon.resources import Request, Resources
from stagecache.daemon.space_ledger import Reservation
from stagecache.daemon.tree_costs import DiskUse
from stagecache.pipeline.job import NoRoom, PlanTotals
from stagecache.pipeline.lock_contents import contents_of
from stagecache.store import views
from stagecache.store.inspection import inspect, reread
from stagecache.store.leases import LeaseFile, Processes
from stagecache.store.manifest import MOST_NAMED, Cost, Tree, bad_files, bookkeeping, records_from
from stagecache.store.trash import OF_AN_OUTPUT, Deletion, kept_in
from stagecache.store.versions import IMMOVABLE, describe

_SECONDS_FOR_A_DELETION, _FEW_FILES = 0.5, 10_000


class Datasets:
    """Each `name` is a dataset's id, or the id of one of its versions.

    To a caller who may not read a tree, it does not exist.
    """

    def __init__(self, resources: Resources, jobs: Jobs) -> None:
        self._resources, self._store, self._jobs = resources, resources.store, jobs
        self._bad_files: WeakKeyDictionary[Tree, tuple[str, list[Fault], int]] = WeakKeyDictionary()

    def all(self, caller: Caller) -> list[Dataset]:
        processes, datasets = Processes(), self._store.datasets().values()
        shown = ([tree for tree in trees if self.shows(tree, caller)] for trees in datasets)
        use = self._disk_use()
        return [self._describe(trees, processes, use) for trees in shown if trees]

    async def kept(self, caller: Caller) -> list[Kept]:
        every = await asyncio.to_thread(kept_in, self._store.root)
        return [kept for kept in every if self._store.allow.shows(kept.source, caller)]

    async def open_views(self, name: str, copy: str | None, caller: Caller) -> str:
        """The folder of the views. With `copy`, that view is granted room for the tree."""
        if (
            self._resources.settings.system
        ):  # It could neither stop a job's writes nor see them all.
            raise not_allowed("The system daemon keeps no views.", "Upgrade the client.")
        header, space = self.trees(name, caller)[0].header, self._resources.space
        if copy is not None:
            if not views.NAME.fullmatch(copy):
                raise invalid(f"A view cannot be named {copy[:80]!r}.", "Upgrade the client.")
            cost = space.ledger.views.of_a_copy(header.cost, header.files)
            reservation = Reservation(os.urandom(12).hex(), "", header.source, None)
            await space.ledger.views.measure(at_once=True)
            async with space.reserving(reservation):
                try:
                    await space.reserve(reservation, PlanTotals("linked", missing=cost))
                except StagecacheError as error:
                    error.message = f"A writable copy of {error.message}"
                    error.hint += " --copy-to makes the copy on another disk."
                    raise
                space.ledger.views.promise(copy, cost)
        store = self._store
        return await asyncio.to_thread(views.make_folder, store.root, caller.uid, store.disk)

    def get(self, name: str, caller: Caller) -> Dataset:
        return self._describe(self.trees(name, caller), Processes(), self._disk_use())

    async def faults(self, name: str, caller: Caller) -> Faults:
        tree = self.trees(name, caller)[0]
        damaged = sorted(self._store.damaged_paths.get(tree, {}).items())
        return Faults(await asyncio.to_thread(bad_files, tree), [Fault(*each) for each in damaged])

    async def files(
        self, name: str, cursor: str | None, limit: int, caller: Caller, search: str = ""
    ) -> FilePage:
        """A cursor names its tree, so that a refresh between two pages mixes no versions."""
        tree_name, _, offset = (cursor or "").rpartition(".")
        tree = self.trees(tree_name or name, caller)[0]
        try:
            records, rest = await asyncio.to_thread(
                records_from, tree, int(offset or 0), limit, search
            )
        except (ValueError, OverflowError, OSError):
            raise bad_cursor() from None
        files = [
            File(r.path, r.size, r.blake3, r.verdict, r.user or r.checked_against) for r in records
        ]
        return FilePage(tree.header.version, files, f"{tree.name}.{rest}" if rest else None)

    async def contents(self, name: str, caller: Caller) -> str | None:
        """For a lock."""
        tree, resources = self.trees(name, caller)[0], self._resources
        with self._store.using(tree):
            credentials = resources.own_credentials()
            return await resources.call(caller.uid, "query", credentials, contents_of, tree)

    async def lock_file(self, name: str, caller: Caller) -> bytes:
        tree = self.trees(name, caller)[0]
        header, contents = tree.header, await self.contents(tree.name, caller)
        of_a_shard = (header.listing, header.samples, header.fewest_samples)
        locked = LockedInput(header.source, header.options, header.version, *of_a_shard)
        locked.contents = msgspec.Raw(contents or "")
        return b"".join(encode_lock({"": locked}))

    async def plan(self, request: Request) -> Plan:
        reservation, totals = await Job(request, self._resources).plan()
        counts = (totals.files, totals.bytes, totals.fetch_files, totals.fetch_bytes)
        plan = Plan(
            reservation.source, reservation.dataset, *counts, fits=True, evict=[], reason=None
        )
        plan.needed_bytes = totals.missing.bytes
        plan.unsized = totals.unsized_files + totals.unmeasured_archives
        if not totals.missing:  # What it would be served must not make room for the others.
            reservation.spare |= {request.options.version or reservation.source}
        if request.options.beside.copy:
            copy = await self._room_for_a_copy(plan)
            totals.missing += copy
            plan.needed_bytes += copy.bytes
        totals.missing += Cost(request.options.beside.bytes)
        victims = await self._resources.space.forecast(reservation, totals)
        if isinstance(victims, NoRoom):
            error = victims.refusal
            if request.options.beside.bytes:
                error.message = f"With the job's other inputs, {error.message}"
            plan.fits, plan.reason = False, to_info(error)
            return plan
        for victim, cost in victims:
            if isinstance(victim, str) or self.shows(victim, request.caller):
                plan.evict.append(self._victim(victim, cost))
        return plan

    async def _room_for_a_copy(self, plan: Plan) -> Cost:
        """Nothing if the cached version has a view that no job is using."""
        views = self._resources.space.ledger.views
        cached = [] if plan.fetch_files else self._store.versions(plan.dataset)[:1]
        idle = {(v.dataset, v.version) for v in await views.all() if v.writes and not v.in_use}
        if any((plan.dataset, tree.header.version) in idle for tree in cached):
            return Cost()
        whole = Cost(plan.bytes, plan.files) + bookkeeping(plan.files, 0, 0)
        return views.of_a_copy(cached[0].header.cost if cached else whole, plan.files)

    def _victim(self, victim: Tree | str, freed: Cost) -> Victim:
        if isinstance(victim, str) and victim.startswith(OF_AN_OUTPUT):
            folder = f"{self._store.root}/{OUTPUTS}/{victim.removeprefix(OF_AN_OUTPUT)}"
            return Victim("an output that is sent", None, folder, freed.bytes)
        if isinstance(victim, str):
            return Victim(None, None, self._store.workspace(victim).folder, freed.bytes)
        return Victim(victim.header.source, victim.header.version, victim.path, freed.bytes)

    async def pin(self, name: str, caller: Caller) -> Dataset:
        await self._resources.leasing.lease(self.trees(name, caller)[0], caller, None)
        return self.get(name, caller)

    def unpin(self, name: str, caller: Caller, holder: str = "", every: bool = False) -> Dataset:
        """By default the caller's own pins, or else those of the one user who has any."""
        pins = [pin for tree in self.trees(name, caller) for pin in self._pins(tree)]
        holders = sorted({user_name(pin.uid) for pin in pins})
        if holder:
            if not (pins := [pin for pin in pins if user_name(pin.uid) == holder]):
                hint = f"It is pinned by {', '.join(holders) or 'nobody at all'}."
                raise StagecacheError("not_cached", f"{holder[:80]!r} has no pin on it.", hint)
        elif not every:
            pins = [pin for pin in pins if pin.uid == caller.uid] or pins
            if caller.admin and len({pin.uid for pin in pins}) > 1:
                hint = "Pass --holder with one of these names, or --all (in REST, holder or all)."
                raise invalid(f"It is pinned by {', '.join(holders)}.", hint)
        for pin in pins:
            caller.expect_to_own("The pin", pin.uid)
        for pin in pins:
            self._store.lease_files.release(pin)
        return self.get(name, caller)

    def _pins(self, tree: Tree) -> list[LeaseFile]:
        return [file for file in self._store.lease_files.on(tree.folder) if file.id is None]

    async def evict(self, name: str, caller: Caller) -> Dataset:
        """All of its versions, or none."""
        space = self._resources.space
        earlier = {*space.trash.deletions}
        trees = self.trees(name, caller)
        dataset = self._describe(trees, Processes(), self._disk_use())
        leases = [lease for version in dataset.versions for lease in version.leases]
        # The latest goes last, since it can tell by their times that the files are its own.
        if leases or not all(space.evict(tree) for tree in reversed(trees)):
            if not leases and any(tree.name in self._store.immovable for tree in trees):
                hint = "Rebuild the image without it, or set STAGECACHE_ROOT to a volume."
                message = f"{dataset.source} cannot be evicted: {IMMOVABLE}."
                raise StagecacheError("in_use", message, hint)
            raise _in_use(dataset.source, leases)
        if name not in {tree.name for tree in trees}:
            space.abandon_leftover(trees[0].header.key)
        dataset.deleting = not await _finish_if_quick({*space.trash.deletions} - earlier)
        return dataset

    async def prune(
        self, name: str | None, keep_current: bool, dry_run: bool, caller: Caller
    ) -> Pruned:
        """Nothing tells whose an unfinished copy is, so only an admin's prune takes those."""
        store, space = self._store, self._resources.space
        leftovers, costs = await space.ledger.leftovers(), await space.ledger.costs()
        named = store.trees.values() if name is None else self.trees(name, caller)
        wanted = {tree for tree in named if self.shows(tree, caller)}
        if keep_current:
            wanted -= {versions[0] for versions in store.datasets().values()}
        jobs = space.ledger.reservations.values()
        lenders = {lender for job in jobs for lender in (*job.borrowed, *job.copied)}
        going = [
            tree
            for tree in by_worth(store)
            if tree in wanted
            if not (tree.name in lenders or store.mirrors_of(tree) or store.is_held(tree))
        ]
        if name is not None or not caller.admin:
            leftovers = {}
        earlier = {*space.trash.deletions}
        in_views = {tree.name: space.ledger.views.reflinked_from(tree) for tree in going}
        if not dry_run:
            for key in leftovers:
                space.abandon_leftover(key)
            going = [tree for tree in going if space.evict(tree)]
        victims = [self._victim(key, cost) for key, cost in leftovers.items()]
        victims += [self._victim(*each) for each in freed_in_turn(going, costs, in_views)]
        deleting = not await _finish_if_quick({*space.trash.deletions} - earlier)
        freed = sum(victim.bytes for victim in victims)
        return Pruned(dry_run, victims, freed, len(wanted) - len(going), deleting)

    async def abandon(self, request: Request) -> int:
        """Delete the unfinished copies of a source that no job is working in. Returns how many."""
        space, before = self._resources.space, self._store.workspace_keys()
        lookup = await Job(request, self._resources).lookup()
        earlier = {*space.trash.deletions}
        for key in before:
            if lookup.owns_workspace(key):
                space.abandon_leftover(key)
        gone = len({*before} - {*self._store.workspace_keys()})
        await _finish_if_quick({*space.trash.deletions} - earlier)
        return gone

    async def verify(
        self, name: str, repair: bool, credentials: Credentials | None, caller: Caller
    ) -> Verification:
        tree, resources = self.trees(name, caller)[0], self._resources
        header, credentials = tree.header, credentials or resources.own_credentials()
        with self._store.using(tree):
            damage = await resources.call(
                caller.uid, "large", credentials, reread, tree, self._store.disk
            )
        self._store.note(tree, damage)
        bad = [Fault(path, reason) for path, reason in sorted(damage.paths.items())]
        report = Verification(header.version, tree.path, header.files, header.bytes, bad)
        if bad:
            relatives = await self._damaged_relatives(tree, caller.uid, credentials)
            report.also_damaged = [other.path for other in relatives if self.shows(other, caller)]
        if bad and repair:
            if "share" in header.options:
                message = f"This is a node's share of {header.source}, which cannot be repaired."
                raise invalid(message, "Evict it. The next cluster operation fetches it again.")
            options = parse_options(
                header.options | {"version": header.version, "check": header.check}
            )
            request = resources.request(caller, parse_location(header.source), options, credentials)
            if not (await Job(request, self._resources).lookup()).can_repair(tree):
                raise invalid(
                    f"{header.source} is damaged, and was staged from another endpoint than is set "
                    "now, or with a secret in its URL.",
                    "Stage it again as you did before: that repairs it.",
                )
            with self._jobs.join(request) as (job, task):
                clean = (await asyncio.shield(task)).tree
                report.repaired, report.fetched_files = clean.path, job.tally.fetched_files
                for pin in self._pins(tree):  # They pass to it, whatever their owners' quotas.
                    owner = replace(caller, uid=pin.uid, admin=True)
                    await resources.leasing.lease(clean, owner, None)
        return report

    async def _damaged_relatives(
        self, tree: Tree, user: int, credentials: Credentials
    ) -> list[Tree]:
        """The other trees that share a damaged file."""
        relatives = self._store.relatives(tree)
        for other in relatives:
            with self._store.using(other):
                damage = await self._resources.call(user, "query", credentials, inspect, other)
            self._store.note(other, damage)
        return [other for other in relatives if other.damaged]

    def leases(self, caller: Caller) -> list[Lease]:
        processes = Processes()
        shown = (tree for tree in self._store.trees.values() if self.shows(tree, caller))
        return [lease for tree in shown for lease in self._store.leases(tree, processes)]

    async def renew(self, name: str, seconds: float, caller: Caller) -> Lease:
        file, tree = self._lease_file(name, caller)
        with self._store.using(tree):
            return describe(
                await asyncio.to_thread(self._store.lease_files.renew, file, seconds), tree
            )

    def release(self, name: str, caller: Caller) -> Lease:
        file, tree = self._lease_file(name, caller)
        self._store.lease_files.release(file)
        return describe(file, tree)

    def _lease_file(self, name: str, caller: Caller) -> tuple[LeaseFile, Tree]:
        file = self._store.lease_files.find(name)
        tree = file and self._store.trees.get(os.path.basename(file.folder))
        if file and tree and (file.uid == caller.uid or self.shows(tree, caller)):
            caller.expect_to_own(f"Lease {name}", file.uid)
            return file, tree
        raise StagecacheError(
            "not_cached",
            f"There is no lease {name[:80]!r}: it has ended, or was released.",
            "Stage the source again for a new one. `stagecache ls` shows those in force.",
        )

    def shows(self, tree: Tree, caller: Caller) -> bool:
        return caller.is_among(self._store.readers(tree.header))

    def trees(self, name: str, caller: Caller) -> list[Tree]:
        store = self._store
        trees = [store.trees[name]] if name in store.trees else store.versions(name)
        if trees := [tree for tree in trees if self.shows(tree, caller)]:
            return trees
        raise StagecacheError(
            "not_cached", f"There is no dataset {name[:80]!r}.", "`stagecache ls` lists them."
        )

    def _bad_files_of(self, tree: Tree) -> tuple[list[Fault], int]:
        """The first ones, and how many there are."""
        if tree not in self._bad_files or self._bad_files[tree][0] != tree.header.serial:
            bad = bad_files(tree)
            self._bad_files[tree] = (tree.header.serial, bad[:MOST_NAMED], len(bad))
        return self._bad_files[tree][1:]

    def _disk_use(self) -> DiskUse:
        return DiskUse(self._resources.space.ledger.known_costs())

    def _describe(self, trees: list[Tree], processes: Processes, use: DiskUse) -> Dataset:
        versions = [
            Version(
                id=tree.name,
                version=tree.header.version,
                path=tree.path,
                files=tree.header.files,
                bytes=tree.header.bytes,
                verified=tree.header.verified,
                summary=tree.header.summary,
                warnings=tree.header.warnings,
                created=moment(tree.header.created),
                validated=moment(tree.validated),
                used=moment(tree.used),
                damaged=tree.damaged,
                restored=tree.header.restored,
                leases=self._store.leases(tree, processes),
                bad_files=self._bad_files_of(tree)[0],
                bad_count=self._bad_files_of(tree)[1],
                freed_bytes=use.of([tree])[1],
            )
            for tree in trees
        ]
        header = trees[0].header
        dataset = Dataset(header.dataset, header.source, header.endpoint, header.options, versions)
        dataset.disk_bytes, dataset.freed_bytes = use.of(trees)
        return dataset


async def _finish_if_quick(deletions: set[Deletion]) -> bool:
    """Little data is gone when its eviction is answered, and what was kept of it can be named."""
    if deletions and sum(each.cost.inodes for each in deletions if each.cost) <= _FEW_FILES:
        await asyncio.wait([each.task for each in deletions], timeout=_SECONDS_FOR_A_DELETION)
    return all(each.task.done() for each in deletions)


def bad_cursor() -> StagecacheError:
    return invalid("The cursor is not valid, or no longer.", "Start without one.")


def _in_use(source: str, leases: list[Lease]) -> StagecacheError:
    remedies = {
        "timed": "`stagecache release` it",
        "pin": "`stagecache unpin` it",
        "mirror": "remove its mirror with `stagecache mirror rm`",
    }
    steps = dict.fromkeys(remedies.get(lease.kind, "wait for the job to end") for lease in leases)
    return StagecacheError(
        "in_use",
        f"{source} is held: {'; '.join(map(str, leases[:5])) or 'by a job that has just begun'}.",
        f"First {' and '.join(steps) or 'wait for the job to end'}. "
        "What another user holds, only they or an admin can end.",
        details=[{"path": lease.path, "reason": str(lease)} for lease in leases],
    )
