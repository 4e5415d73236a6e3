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

from stagecache.auth.callers import DAEMON, Caller, user_name
from stagecache.config.settings import Settings
from stagecache.core.errors import StagecacheError, explain, invalid, to_info
from stagecache.core.inventory import Mirror
from stagecache.core.locations import Location, parse_location
from stagecache.core.model import moment
from stagecache.core.options import MIRROR_OPTIONS, MIRROR_TIMES, Options, parse_options, suggest
from stagecache.core.tasks import Tasks, wait_at_most
from stagecache.core.units import parse_duration
from stagecache.daemon.job import Job
from stagecache.daemon.resources import Request, Resources
from stagecache.pipeline.job import Unsettled
from stagecache.store.manifest import Tree
from stagecache.store.root import MIRRORS
from stagecache.workers.channel import ChannelClosed

log = logging.getLogger(__name__)

_TIMES = {name: option.default for name, option in MIRROR_TIMES.items()}
_FIELDS = ["source", *MIRROR_OPTIONS]
_SHORTEST_PERIOD = 1.0
_LONGEST_WAIT_AFTER_A_FAILURE = 60.0
_SHORTEST_REST = 0.5

MOST_MIRRORS, MOST_MIRRORS_FOR_A_USER = 100, 10
_SECONDS_BETWEEN_SAVES = 1.0


class MirrorTask:
    def __init__(self, fields: Mapping[str, Any], owner: int | None, resources: Resources) -> None:
        """One without an owner is from the config file."""
        self._location, self._options, times = parse_mirror(fields)
        shape = self._options.shape()
        name = blake3(json.dumps([self._location.identity, shape]).encode()).hexdigest(4)
        self.mirror = Mirror(
            name, self._location.name, shape | self._options.checks(), *times, owner is None
        )
        self.mirror.owner = None if owner is None else user_name(owner)
        self.fields, self.owner = fields, owner
        self._resources = resources
        self._changed = asyncio.Event()

    def start(self) -> None:
        async def keep() -> None:
            watching = [self._watch()] if self._location.scheme == "file" else []
            await Tasks(self._keep_fresh(), *watching).join()

        self._resources.store.mirror_owners[self.mirror.id] = self.owner
        self._hold_what_is_cached()
        self._task = asyncio.create_task(keep())

    def _hold_what_is_cached(self) -> None:
        """At once, since the first refresh may wait long for its turn."""
        mirror, store = self.mirror, self._resources.store
        if tree := self.cached():
            mirror.dataset = store.mirrored[mirror.id] = tree.header.dataset
            mirror.version, mirror.path = tree.header.version, tree.path

    def cached(self) -> Tree | None:
        store, shape = self._resources.store, self._options.shape()
        listed = (tree for tree in store.named(self.mirror.source) if not tree.header.restored)
        alike = [tree for tree in listed if tree.header.options == shape]
        latest = max(alike, key=lambda tree: (tree.header.sequence, tree.validated), default=None)
        return latest and store.versions(latest.header.dataset)[0]

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._resources.store.mirrored.pop(self.mirror.id, None)
        self._resources.store.mirror_owners.pop(self.mirror.id, None)

    async def changed(self) -> None:
        self._changed.set()

    async def _watch(self) -> None:
        # Until a refresh has passed the allow list, the path may lead anywhere.
        while self._resources.settings.system and not self.mirror.refreshed:
            await asyncio.sleep(_SHORTEST_PERIOD)
        while True:
            # Polling carries on if the folder is missing, or the system is out of watches.
            with contextlib.suppress(StagecacheError, ChannelClosed, OSError):
                worker = await self._resources.pool.take(self._resources.own_credentials())
                worker.channel.target = self
                try:
                    await worker.channel.call("watch", self._location.url)
                finally:
                    worker.kill()
            await asyncio.sleep(max(self.mirror.every, _LONGEST_WAIT_AFTER_A_FAILURE))

    async def _keep_fresh(self) -> None:
        mirror, seen = self.mirror, ""
        while True:
            self._changed.clear()
            began = time.monotonic()
            try:
                outcome = await self._refresh(seen)
            except Exception as failure:
                error = explain(failure)
                log.warning("Mirror of %s: %s: %s", mirror.source, error.code, error.message)
                mirror.state, mirror.error = "failed", to_info(error)
                pause = min(mirror.every, _LONGEST_WAIT_AFTER_A_FAILURE)
            else:
                if isinstance(outcome, Unsettled):
                    # A listing counts only when the next one, a while later, is the same.
                    mirror.state, seen = "settling", outcome.listing
                    await asyncio.sleep(max(mirror.settle, _SHORTEST_REST))
                    continue
                pause = mirror.every if outcome else _SHORTEST_PERIOD
            # Events without end, as from a log beside the data, must not mean listings without end.
            took = min(time.monotonic() - began, _LONGEST_WAIT_AFTER_A_FAILURE)
            await asyncio.sleep(rest := min(pause, max(took, _SHORTEST_REST)))
            await wait_at_most(pause - rest, self._changed)

    async def _refresh(self, seen: str) -> Tree | Unsettled | None:
        """None if it was preempted by a job that wants the same data, or its space."""
        mirror, resources = self.mirror, self._resources
        owner = DAEMON if self.owner is None else replace(DAEMON, uid=self.owner)
        request = Request(self._location, self._options, resources.own_credentials(), caller=owner)
        mirror.state = "refreshing"
        with contextlib.closing(Job(request, resources, settled=seen)) as job:
            running = asyncio.create_task(job.refresh())
            running.add_done_callback(lambda _: job.identified.set())
            try:
                await job.identified.wait()
                if job.dataset:
                    mirror.dataset = resources.store.mirrored[mirror.id] = job.dataset
                await asyncio.wait([running])
            finally:
                running.cancel()
                await asyncio.wait([running])
            if running.cancelled():
                return None
            if isinstance(outcome := running.result(), Unsettled):
                return outcome
            tree = outcome.tree
            await resources.leasing.lease(tree, owner, 0)  # Its path is shown, so root may write.
        # Else a source that changes all day leaves thousands of versions that no job has seen.
        for old in resources.store.versions(tree.header.dataset)[2:]:
            if old.used == old.header.created:
                resources.space.evict(old)
        mirror.state, mirror.error, mirror.refreshed = "fresh", None, moment(time.time())
        mirror.version, mirror.path = tree.header.version, tree.path
        return tree


def parse_mirror(given: Mapping[str, Any]) -> tuple[Location, Options, tuple[float, float]]:
    fields = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    for name in fields:
        if name not in _FIELDS:
            raise invalid(f"A mirror has no setting {name[:80]!r}.", suggest(name, _FIELDS))
    location = parse_location(fields.pop("source", None))
    if location.scheme == "urls":
        raise invalid(
            "A list of URLs cannot be mirrored, since the daemon neither reads nor keeps it.",
            "Run `stagecache stage` from a timer instead.",
        )
    try:
        every, settle = (parse_duration(fields.pop(name, usual)) for name, usual in _TIMES.items())
        if every < _SHORTEST_PERIOD:
            raise ValueError("every a second or more")
    except ValueError as expected:
        raise invalid("A mirror's every or settle is not valid.", f"Give {expected}.") from None
    return location, replace(parse_options(fields), max_age=0), (every, settle)


class Mirrors:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._path = str(resources.settings.root / MIRRORS)
        self._turn = asyncio.Lock()
        self._saving: asyncio.Task[None] | None = None
        self._tasks = self._load() | self.configured_by(resources.settings)
        for task in self._tasks.values():
            task.start()

    def all(self, caller: Caller) -> list[Mirror]:
        return [task.mirror for task in self._tasks.values() if self._shows(task, caller)]

    async def add(self, fields: Mapping[str, Any], caller: Caller) -> Mirror:
        """Adding the same source and filter again changes only the times that are given."""
        location, options, _ = parse_mirror(fields)
        self._resources.settings.allow.admit(caller, location, options)
        if location.secrets:
            raise invalid(
                "A mirror is stored, and this URL holds a password or a query.",
                "Put the mirror in the config file, under [[mirrors]].",
            )
        task = MirrorTask(fields, caller.uid, self._resources)
        async with self._turn, contextlib.AsyncExitStack() as stack:
            if old := self._tasks.get(task.mirror.id):
                kept = {name: vars(old.mirror)[name] for name in _TIMES if fields.get(name) is None}
                task = MirrorTask({**fields, **kept}, caller.uid, self._resources)
            else:
                self._expect_room_for(caller)
            if tree := task.cached():
                await stack.enter_async_context(self._resources.user_quota.handing(tree, caller))
            await self._replace(task.mirror.id, task, caller)
        return task.mirror

    async def remove(self, name: str, caller: Caller) -> Mirror:
        async with self._turn:
            if name not in self._tasks or not self._shows(self._tasks[name], caller):
                message = f"There is no mirror {name[:80]!r}."
                raise StagecacheError("not_cached", message, "`stagecache mirror ls` lists them.")
            mirror = self._tasks[name].mirror
            await self._replace(name, None, caller)
        return mirror

    def configured_by(self, settings: Settings) -> dict[str, MirrorTask]:
        try:
            tasks = [MirrorTask(fields, None, self._resources) for fields in settings.mirrors]
        except StagecacheError as error:
            error.message = f"[[mirrors]] in {settings.config}: {error.message}"
            raise
        return {task.mirror.id: task for task in tasks}

    async def keep_configured(self, configured: dict[str, MirrorTask]) -> None:
        """Those that have not changed carry on undisturbed."""
        async with self._turn:
            for name, old in [*self._tasks.items()]:
                new = configured.get(name)
                is_same = new and (new.fields, new.owner) == (old.fields, old.owner)
                if (new or old.mirror.from_config) and not is_same:
                    await self._tasks.pop(name).stop()
            for name, task in configured.items():
                if self._tasks.setdefault(name, task) is task:
                    task.start()

    async def close(self) -> None:
        if self._saving and self._saving.cancel():
            with contextlib.suppress(OSError):
                await self._save(self._tasks)
        for task in self._tasks.values():
            await task.stop()

    def _shows(self, task: MirrorTask, caller: Caller) -> bool:
        allow = self._resources.settings.allow
        return task.owner == caller.uid or allow.shows(task.mirror.source, caller)

    def _expect_room_for(self, caller: Caller) -> None:
        own = sum(task.owner == caller.uid for task in self._tasks.values())
        if len(self._tasks) >= MOST_MIRRORS:
            message = f"A daemon keeps up to {MOST_MIRRORS} mirrors."
        elif own >= MOST_MIRRORS_FOR_A_USER and not caller.admin:
            message = f"A user can have up to {MOST_MIRRORS_FOR_A_USER} mirrors."
        else:
            return
        raise StagecacheError("limit_exceeded", message, "Mirror a folder above several.")

    async def _replace(self, name: str, new: MirrorTask | None, caller: Caller) -> None:
        if old := self._tasks.get(name):
            what = f"The mirror of {old.mirror.source}"
            if old.owner is None:
                raise invalid(
                    f"{what} is set in {self._resources.settings.config}.",
                    "Change it there, then reload or restart the daemon.",
                )
            caller.expect_to_own(what, old.owner)
        tasks = {other: task for other, task in self._tasks.items() if other != name}
        tasks |= {name: new} if new else {}
        try:
            await self._save(tasks)
        except OSError as error:
            # Removing a mirror is how its space is got back, so a full disk must not prevent it.
            if new or explain(error).code != "no_space":
                raise
            if self._saving is None or self._saving.done():
                self._saving = asyncio.create_task(self._save_once_there_is_room())
        self._tasks = tasks
        if old:
            await old.stop()
        if new:
            new.start()

    async def _save_once_there_is_room(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
            async with self._turn:
                with contextlib.suppress(OSError):
                    return await self._save(self._tasks)

    async def _save(self, tasks: dict[str, MirrorTask]) -> None:
        stored = [
            {"source": m.source, "every": m.every, "settle": m.settle, "uid": uid, **m.options}
            for m, uid in ((task.mirror, task.owner) for task in tasks.values())
            if uid is not None
        ]
        save = self._resources.store.disk.save
        await asyncio.to_thread(save, self._path, json.dumps(stored, indent=1).encode())

    def _load(self) -> dict[str, MirrorTask]:
        try:
            with open(self._path, "rb") as file:
                stored = [dict(fields) for fields in json.load(file)]
            owners = [int(fields.pop("uid", DAEMON.uid)) for fields in stored]
            tasks = [
                MirrorTask(*each, self._resources) for each in zip(stored, owners, strict=True)
            ]
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError, StagecacheError):
            raise invalid(
                f"{self._path} is damaged.", "Delete it, and add its mirrors again."
            ) from None
        return {task.mirror.id: task for task in tasks}
