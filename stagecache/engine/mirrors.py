"""Mirrors: sources that the daemon keeps staged and fresh by itself."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from blake3 import blake3

from stagecache.engine.channel import PeerLost
from stagecache.engine.job import Job
from stagecache.engine.messages import Unsettled
from stagecache.engine.pool import Crew
from stagecache.engine.resources import Request, Resources
from stagecache.engine.tasks import Tasks
from stagecache.errors import StagecacheError, explain, invalid, to_info
from stagecache.location import Location, parse_location
from stagecache.model import Mirror, moment
from stagecache.options import Options, parse_options, suggest
from stagecache.store.root import MIRRORS
from stagecache.units import parse_duration

log = logging.getLogger(__name__)

MOST_MIRRORS = 100
_TIMES = {"every": 300.0, "settle": 10.0}
_FIELDS = ["source", *_TIMES, "include", "exclude", "keep_junk", "extract", "extract_nested"]
_FIELDS += ["on_bad", "check", "checksums"]
_SHORTEST_PERIOD = 1.0
_LONGEST_WAIT_AFTER_A_FAILURE = 60.0
_SHORTEST_REST = 0.5


class _Keeper:
    """Keeps one mirror fresh."""

    def __init__(self, fields: Mapping[str, Any], from_config: bool, resources: Resources) -> None:
        self._location, self._options, times = _parse(fields)
        shape = self._options.shape()
        name = blake3(json.dumps([self._location.identity, shape]).encode()).hexdigest(4)
        self.mirror = Mirror(
            name, self._location.name, shape | self._options.checks(), *times, from_config
        )
        self.has_secrets = bool(self._location.secrets)
        self._resources = resources
        self._stirred = asyncio.Event()

    def start(self) -> None:
        async def keep() -> None:
            watching = [self._watch()] if self._location.scheme == "file" else []
            await Tasks(self._keep_fresh(), *watching).join()

        self._hold_what_is_cached()
        self._task = asyncio.create_task(keep())

    def _hold_what_is_cached(self) -> None:
        """At once, since the first refresh may wait long for its turn."""
        mirror, shelf = self.mirror, self._resources.shelf
        for dataset, (tree, *_) in shelf.datasets().items():
            if (tree.header.source, tree.header.options) == (mirror.source, self._options.shape()):
                mirror.dataset = shelf.mirrored[mirror.id] = dataset
                mirror.version, mirror.path = tree.header.version, tree.path
                return

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._resources.shelf.mirrored.pop(self.mirror.id, None)

    async def stirred(self) -> None:
        self._stirred.set()

    async def _watch(self) -> None:
        while True:
            crew = Crew(self._resources.pool, self._resources.own_credentials())
            # Polling carries on if the folder is missing, or the system is out of watches.
            with contextlib.suppress(StagecacheError, PeerLost), crew:
                worker = await crew.lead()
                worker.channel.target = self
                await worker.does.watch(self._location.url)
            await asyncio.sleep(max(self.mirror.every, _LONGEST_WAIT_AFTER_A_FAILURE))

    async def _keep_fresh(self) -> None:
        mirror, seen = self.mirror, ""
        while True:
            self._stirred.clear()
            began = time.monotonic()
            try:
                refreshed = await self._refresh(seen)
            except Unsettled as unsettled:
                # A listing counts only when the next one, a while later, is the same.
                mirror.state, seen = "settling", unsettled.listing
                await asyncio.sleep(max(mirror.settle, _SHORTEST_REST))
                continue
            except Exception as failure:
                error = explain(failure)
                log.warning("Mirror of %s: %s: %s", mirror.source, error.code, error.message)
                mirror.state, mirror.error = "failed", to_info(error)
                pause = min(mirror.every, _LONGEST_WAIT_AFTER_A_FAILURE)
            else:
                pause = mirror.every if refreshed else _SHORTEST_PERIOD
            # Events without end, as from a log beside the data, must not mean listings without end.
            took = min(time.monotonic() - began, _LONGEST_WAIT_AFTER_A_FAILURE)
            await asyncio.sleep(rest := min(pause, max(took, _SHORTEST_REST)))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stirred.wait(), pause - rest)

    async def _refresh(self, seen: str) -> bool:
        """False if it gave way to a job that wants the same data, or its space."""
        mirror, resources = self.mirror, self._resources
        request = Request(self._location, self._options, resources.own_credentials())
        mirror.state = "refreshing"
        with contextlib.closing(Job(request, resources, settled=seen)) as job:
            running = asyncio.create_task(job.run())
            running.add_done_callback(lambda _: job.identified.set())
            try:
                await job.identified.wait()
                if job.dataset:
                    mirror.dataset = resources.shelf.mirrored[mirror.id] = job.dataset
                await asyncio.wait([running])
            finally:
                running.cancel()
                await asyncio.wait([running])
            if running.cancelled():
                return False
            tree = running.result().tree
        # Else a source that changes all day leaves thousands of versions that no job has seen.
        for old in resources.shelf.versions(tree.header.dataset)[2:]:
            if old.used == old.header.created:
                resources.space.evict(old)
        mirror.state, mirror.error, mirror.refreshed = "fresh", None, moment(time.time())
        mirror.version, mirror.path = tree.header.version, tree.path
        return True


class Mirrors:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._path = str(resources.settings.root / MIRRORS)
        self._keepers: dict[str, _Keeper] = {}
        self._turn = asyncio.Lock()
        self._saving: asyncio.Task[None] | None = None
        for fields in self._load():
            keeper = _Keeper(fields, False, resources)
            self._keepers[keeper.mirror.id] = keeper
        for fields in resources.settings.mirrors:
            try:
                keeper = _Keeper(fields, True, resources)
            except StagecacheError as error:
                error.message = f"[[mirrors]] in {resources.settings.config}: {error.message}"
                raise
            self._keepers[keeper.mirror.id] = keeper
        for keeper in self._keepers.values():
            keeper.start()

    def all(self) -> list[Mirror]:
        return [keeper.mirror for keeper in self._keepers.values()]

    async def add(self, fields: Mapping[str, Any]) -> Mirror:
        """Adding the same source and filter again changes its times."""
        keeper = _Keeper(fields, False, self._resources)
        if keeper.has_secrets:
            raise invalid(
                "A mirror is stored, and this URL holds a password or a query.",
                "Put the mirror in the config file, under [[mirrors]].",
            )
        async with self._turn:
            if len(self._keepers) >= MOST_MIRRORS and keeper.mirror.id not in self._keepers:
                message = f"A daemon keeps up to {MOST_MIRRORS} mirrors."
                raise StagecacheError("limit_exceeded", message, "Mirror a folder above several.")
            await self._replace(keeper.mirror.id, keeper)
        return keeper.mirror

    async def remove(self, name: str) -> Mirror:
        async with self._turn:
            if name not in self._keepers:
                message = f"There is no mirror {name[:80]!r}."
                raise StagecacheError("not_cached", message, "`stagecache mirror ls` lists them.")
            mirror = self._keepers[name].mirror
            await self._replace(name, None)
        return mirror

    async def close(self) -> None:
        if self._saving and self._saving.cancel():
            with contextlib.suppress(OSError):
                await self._save(self._keepers)
        for keeper in self._keepers.values():
            await keeper.stop()

    async def _replace(self, name: str, new: _Keeper | None) -> None:
        old = self._keepers.get(name)
        if old and old.mirror.from_config:
            raise invalid(
                f"The mirror of {old.mirror.source} is set in {self._resources.settings.config}.",
                "Change it there, then run `stagecache stop`.",
            )
        keepers = {other: keeper for other, keeper in self._keepers.items() if other != name}
        keepers |= {name: new} if new else {}
        try:
            await self._save(keepers)
        except OSError as error:
            # Removing a mirror is how its space is got back, so a full disk must not prevent it.
            if new or explain(error).code != "no_space":
                raise
            if self._saving is None or self._saving.done():
                self._saving = asyncio.create_task(self._save_once_there_is_room())
        self._keepers = keepers
        if old:
            await old.stop()
        if new:
            new.start()

    async def _save_once_there_is_room(self) -> None:
        while True:
            await asyncio.sleep(_SHORTEST_PERIOD)
            async with self._turn:
                with contextlib.suppress(OSError):
                    return await self._save(self._keepers)

    async def _save(self, keepers: dict[str, _Keeper]) -> None:
        stored = [
            {"source": m.source, "every": m.every, "settle": m.settle, **m.options}
            for m in (keeper.mirror for keeper in keepers.values())
            if not m.from_config
        ]
        save = self._resources.shelf.disk.save
        await asyncio.to_thread(save, self._path, json.dumps(stored, indent=1).encode())

    def _load(self) -> list[dict[str, Any]]:
        try:
            with open(self._path, "rb") as file:
                stored = [dict(fields) for fields in json.load(file)]
            for fields in stored:
                _parse(fields)
        except FileNotFoundError:
            return []
        except (ValueError, TypeError, StagecacheError):
            raise invalid(
                f"{self._path} is damaged.", "Delete it, and add its mirrors again."
            ) from None
        return stored


def _parse(given: Mapping[str, Any]) -> tuple[Location, Options, tuple[float, float]]:
    fields = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    for name in fields:
        if name not in _FIELDS:
            raise invalid(f"A mirror has no setting {name[:80]!r}.", suggest(name, _FIELDS))
    location = parse_location(fields.pop("source", None))
    try:
        every, settle = (parse_duration(fields.pop(name, usual)) for name, usual in _TIMES.items())
        if every < _SHORTEST_PERIOD:
            raise ValueError("every a second or more")
    except ValueError as expected:
        raise invalid("A mirror's every or settle is not valid.", f"Give {expected}.") from None
    return location, replace(parse_options(fields), max_age=0), (every, settle)
