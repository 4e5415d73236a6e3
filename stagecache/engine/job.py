"""Answering a request with a tree: from the cache, by a repair, or by passes over the source."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from blake3 import blake3

from stagecache.engine.channel import PeerLost, Signal
from stagecache.engine.messages import NamesDropped, Need, Order, Unchanged
from stagecache.engine.pool import Crew, Worker
from stagecache.engine.publishing import publish
from stagecache.engine.resources import Request, Resources
from stagecache.engine.sharing import BulkLaneFull, Ticket
from stagecache.engine.space import Claim
from stagecache.engine.transfer import Tally, Transfer
from stagecache.errors import StagecacheError, explain, hide, name_some
from stagecache.model import Notice
from stagecache.sources.protocol import changed
from stagecache.store.inspection import Damage, spot_check
from stagecache.store.manifest import Tree
from stagecache.units import count, format_duration

log = logging.getLogger(__name__)
T = TypeVar("T")

_MOST_PASSES = 5
_MOST_LOST_WORKERS = 5
_MOST_ENDPOINTS = 10_000
_SLOW_REVALIDATION = 10.0


@dataclass
class Result:
    tree: Tree
    warnings: list[Notice]
    stale: bool = False


class Job:
    """The result's tree cannot be evicted until the job is closed."""

    def __init__(self, request: Request, resources: Resources, settled: str | None = None) -> None:
        """With `settled` it is a mirror's job: see Order."""
        self._request, self._resources, self._settled = request, resources, settled
        self._options, self._shelf = request.options, resources.shelf
        self._ticket = Ticket(resources.lanes, background=settled is not None)
        self._crew = Crew(resources.pool, request.credentials)
        self._keep = contextlib.ExitStack()
        self._damage = Damage()
        self.tally = Tally()
        self.dataset: str | None = None
        self.identified = asyncio.Event()

    def close(self) -> None:
        self._keep.close()

    async def run(self) -> Result:
        with self._explaining():
            await self._identify()
            result = await self._produce()
        tree, wanted = result.tree, self._options.version
        if wanted not in (None, tree.header.version):
            raise self._version_mismatch(f"The source now holds {tree.header.version}")
        if self._damage.paths:
            result.warnings = [*result.warnings, _damage_notice(self._damage)]
        if self._settled is None:
            tree.used = time.time()
        self._shelf.remember(tree)
        return result

    async def plan(self) -> tuple[Claim, Need]:
        with self._explaining():
            await self._identify()
            tree = self._cached()
            if tree and not tree.damaged:
                need = Need(files=tree.header.files, bytes=tree.header.bytes)
            else:
                order = replace(self._order(tree), dry=True)
                try:
                    need = await self._with_lead(lambda lead: lead.does.plan(order))
                except NamesDropped as signal:
                    order = replace(order, dropped=signal.names)
                    need = await self._with_lead(lambda lead: lead.does.plan(order))
        return Claim(self._key, self._dataset, self._request.location.name), need

    async def _produce(self) -> Result:
        if tree := self._cached():
            if self._is_fresh(tree) and not tree.damaged and spot_check(tree):
                self._keep.enter_context(self._shelf.using(tree))
                return Result(tree, tree.header.warnings)
            if result := await self._serve(tree):
                return result
            if self._options.offline:
                raise self._not_cached("is damaged in the cache, and has changed at the source")
        try:
            return await self._build(repair=None)
        except StagecacheError as error:
            is_outage = error.code in ("source_unreachable", "source_throttled")
            if is_outage and self._options.max_age != 0 and not self._options.version:
                with contextlib.suppress(StagecacheError):
                    if result := await self._serve_stale(error):
                        return result
            raise

    async def _identify(self) -> None:
        location, endpoints = self._request.location, self._resources.endpoints
        asked = (location.identity, self._request.credentials.fingerprint)
        if len(endpoints) > _MOST_ENDPOINTS:
            endpoints.clear()
        if asked not in endpoints:
            endpoints[asked] = await self._with_lead(lambda lead: lead.does.endpoint(location))
        self._endpoint = endpoints[asked]
        self.dataset = self._dataset = _name(
            self._endpoint, location.identity, self._options.shape()
        )
        # Without on-bad, so that a failed attempt's files serve the one that skips.
        self._key = _name(self._endpoint, location.identity, self._options.filters())
        self.identified.set()

    def _cached(self) -> Tree | None:
        """The tree to serve without a listing, if the options allow one."""
        options, versions = self._options, self._shelf.versions(self._dataset)
        if options.version:
            matching = [tree for tree in versions if tree.header.version == options.version]
            if matching:
                return min(matching, key=lambda tree: tree.damaged)
            if options.offline and versions:
                raise self._version_mismatch(f"The cache holds {versions[0].header.version}")
        elif versions and (options.offline or self._is_fresh(versions[0])):
            return versions[0]
        if options.offline:
            raise self._not_cached("is not in the cache with these options")
        return None

    def _is_fresh(self, tree: Tree) -> bool:
        return 0 <= time.time() - tree.validated < (self._options.max_age or 0)

    async def _serve(self, tree: Tree) -> Result | None:
        """That version, repaired if need be. None if it can no longer be had."""
        with self._shelf.using(tree):
            damage = await self._with_lead(lambda lead: self._inspect(lead, tree))
        self._shelf.note(tree, damage)
        if not damage.paths:
            self._keep.enter_context(self._shelf.using(tree))
            return Result(tree, tree.header.warnings)
        self._damage = damage
        if damage.broken_manifest:
            return None
        try:
            result = await self._build(repair=tree)
        except StagecacheError as error:
            if error.code == "source_changed":
                return None
            error.message = f"The cached copy is damaged and needs its source. {error.message}"
            raise
        return result if result.tree.header.version == tree.header.version else None

    async def _inspect(self, lead: Worker, tree: Tree) -> Damage:
        self.tally.state = "checking"
        return await lead.does.inspect(tree)

    async def _serve_stale(self, error: StagecacheError) -> Result | None:
        versions = self._shelf.versions(self._dataset)
        if not versions or not (result := await self._serve(versions[0])):
            return None
        age = format_duration(max(0, time.time() - result.tree.validated))
        message = f"Using the copy that was last checked {age} ago. {self._hide(error.message)}"
        return Result(result.tree, [*result.warnings, Notice("stale", message)], stale=True)

    def _order(self, repair: Tree | None) -> Order:
        resources = self._resources
        base = repair or next(iter(self._shelf.versions(self._dataset)), None)
        return Order(
            location=self._request.location,
            options=self._options,
            settings=resources.settings,
            dataset=self._dataset,
            endpoint=self._endpoint,
            workspace=self._shelf.workspace(self._key),
            trees=[*self._shelf.trees.values()],
            base=base,
            repair=repair is not None,
            metered=self._settled is not None or resources.bandwidth.limit is not None,
            mounts=tuple(base.header.mounts) if base else (),
            settled=self._settled,
        )

    async def _build(self, repair: Tree | None) -> Result:
        task = asyncio.current_task()
        give_way = task.cancel if task and self._settled is not None else None
        self.tally.state = "queued"
        async with (
            self._resources.turns.take(self._key, give_way),
            self._resources.space.claim(self._key, self._dataset, self._name) as claim,
        ):
            self._learnt: dict[str, Any] = {}
            setbacks = full_disks = 0
            while True:
                try:
                    return await self._with_lead(lambda lead: self._pass(lead, claim, repair))
                except NamesDropped as signal:
                    self._learnt["dropped"] = signal.names
                except BulkLaneFull:
                    self.tally.state = "queued"
                except StagecacheError as error:
                    if error.code == "no_space" and not error.details and not full_disks:
                        full_disks += 1  # Someone else filled the disk: reserve anew.
                        continue
                    setbacks += 1
                    if error.code != "source_changed" or setbacks >= _MOST_PASSES:
                        raise
                    await asyncio.sleep(0.05 * 2**setbacks)

    async def _pass(self, lead: Worker, claim: Claim, repair: Tree | None) -> Result:
        began = time.time()
        order = replace(self._order(repair), **self._learnt)
        transfer = Transfer(order, self._resources, self._ticket, claim, self.tally)
        self.tally.state = "listing"
        try:
            outcome = await transfer.run(self._crew)
        finally:
            if transfer.need:
                self._learnt |= {"contacted": True, "mounts": transfer.need.mounts}
        if order.base and (damage := transfer.damage.get(order.base.name)) and damage.paths:
            self._damage = damage
        if isinstance(outcome, Unchanged):
            return self._confirm(order, outcome, began)
        if outcome.changed:
            raise changed(outcome.changed[0])
        self.tally.state = "checking"
        header = await lead.does.seal(outcome)
        if header is None:
            raise changed("the cache's own work folder")
        tree = await publish(header, claim, lead, self._resources, self._keep)
        self._resources.index_soon(self._request.credentials)
        return Result(tree, tree.header.warnings)

    def _confirm(self, order: Order, outcome: Unchanged, began: float) -> Result:
        tree = order.base
        if tree is None or self._shelf.trees.get(tree.name) is not tree:
            raise changed("the cached copy")  # Evicted while it was compared.
        self._keep.enter_context(self._shelf.using(tree))
        if not order.repair:
            tree.validated = began
        if (took := time.time() - began) > _SLOW_REVALIDATION and not order.repair:
            message = (
                f"Finding that nothing had changed took {format_duration(took)}. "
                "With --max-age 1h, requests within an hour of a check skip it."
            )
            outcome.warnings.append(Notice("slow_revalidation", message))
        return Result(tree, outcome.warnings)

    async def _with_lead(self, work: Callable[[Worker], Awaitable[T]]) -> T:
        for _ in range(_MOST_LOST_WORKERS):
            async with self._ticket:
                with contextlib.suppress(PeerLost), self._crew:
                    return await work(await self._crew.lead())
        raise StagecacheError(
            "internal",
            "The worker processes keep dying.",
            "Check that the node has memory to spare, and read the daemon's log.",
            retryable=True,
        )

    @property
    def _name(self) -> str:
        return self._request.location.name

    def _hide(self, text: str) -> str:
        request = self._request
        return hide(text, [*request.location.secrets, *request.credentials.secrets()])

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Signal:
            raise
        except Exception as failure:
            error = explain(failure)
            if error.code == "internal" and error.trace:
                log.error("Staging %s failed:\n%s", self._name, self._hide(error.trace))
            message, hint = self._hide(error.message), self._hide(error.hint)
            raise StagecacheError(
                error.code, message, hint, error.retryable, error.details
            ) from None

    def _not_cached(self, state: str) -> StagecacheError:
        hint = "Run it once without --offline. `stagecache ls` shows what is cached."
        return StagecacheError("not_cached", f"{self._name} {state}.", hint)

    def _version_mismatch(self, instead: str) -> StagecacheError:
        return StagecacheError(
            "version_mismatch",
            f"Version {self._options.version} of {self._name} cannot be had. {instead}.",
            "Restore the source, or accept the new data: drop --version, or delete the lock file.",
        )


def _name(endpoint: str, source: str, options: dict[str, Any]) -> str:
    return blake3(json.dumps([endpoint, source, options], sort_keys=True).encode()).hexdigest(6)


def _damage_notice(damage: Damage) -> Notice:
    paths = sorted(damage.paths)
    return Notice(
        "damaged",
        f"{count(len(paths), 'item')} in the cached copy had been changed, removed or added: "
        f"{name_some(paths)}. This tree is clean. If your job writes beside its data, give it a "
        "copy of its own with --copy-to.",
    )
