"""Mirrors: sources that the daemon keeps staged and fresh by itself."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from stagecache.callers import DAEMON, Caller
from stagecache.config import Settings
from stagecache.engine.mirror_keeper import Keeper, parse_mirror
from stagecache.engine.resources import Resources
from stagecache.errors import StagecacheError, explain, invalid
from stagecache.model import Mirror
from stagecache.store.root import MIRRORS

MOST_MIRRORS, MOST_MIRRORS_FOR_A_USER = 100, 10
_SECONDS_BETWEEN_SAVES = 1.0


class Mirrors:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._path = str(resources.settings.root / MIRRORS)
        self._turn = asyncio.Lock()
        self._saving: asyncio.Task[None] | None = None
        self._keepers = self._load() | self.configured_by(resources.settings)
        for keeper in self._keepers.values():
            keeper.start()

    def all(self, caller: Caller) -> list[Mirror]:
        return [keeper.mirror for keeper in self._keepers.values() if self._shows(keeper, caller)]

    async def add(self, fields: Mapping[str, Any], caller: Caller) -> Mirror:
        """Adding the same source and filter again changes its times."""
        location, options, _ = parse_mirror(fields)
        self._resources.settings.allow.admit(caller, location, options)
        if location.secrets:
            raise invalid(
                "A mirror is stored, and this URL holds a password or a query.",
                "Put the mirror in the config file, under [[mirrors]].",
            )
        keeper = Keeper(fields, caller.uid, self._resources)
        async with self._turn:
            if keeper.mirror.id not in self._keepers:
                self._expect_room_for(caller)
            await self._replace(keeper.mirror.id, keeper, caller)
        return keeper.mirror

    async def remove(self, name: str, caller: Caller) -> Mirror:
        async with self._turn:
            if name not in self._keepers or not self._shows(self._keepers[name], caller):
                message = f"There is no mirror {name[:80]!r}."
                raise StagecacheError("not_cached", message, "`stagecache mirror ls` lists them.")
            mirror = self._keepers[name].mirror
            await self._replace(name, None, caller)
        return mirror

    def configured_by(self, settings: Settings) -> dict[str, Keeper]:
        try:
            keepers = [Keeper(fields, None, self._resources) for fields in settings.mirrors]
        except StagecacheError as error:
            error.message = f"[[mirrors]] in {settings.config}: {error.message}"
            raise
        return {keeper.mirror.id: keeper for keeper in keepers}

    async def keep_configured(self, configured: dict[str, Keeper]) -> None:
        """Those that have not changed carry on undisturbed."""
        async with self._turn:
            for name, old in [*self._keepers.items()]:
                new = configured.get(name)
                is_same = new and (new.fields, new.owner) == (old.fields, old.owner)
                if (new or old.mirror.from_config) and not is_same:
                    await self._keepers.pop(name).stop()
            for name, keeper in configured.items():
                if self._keepers.setdefault(name, keeper) is keeper:
                    keeper.start()

    async def close(self) -> None:
        if self._saving and self._saving.cancel():
            with contextlib.suppress(OSError):
                await self._save(self._keepers)
        for keeper in self._keepers.values():
            await keeper.stop()

    def _shows(self, keeper: Keeper, caller: Caller) -> bool:
        allow = self._resources.settings.allow
        return keeper.owner == caller.uid or allow.shows(keeper.mirror.source, caller)

    def _expect_room_for(self, caller: Caller) -> None:
        own = sum(keeper.owner == caller.uid for keeper in self._keepers.values())
        if len(self._keepers) >= MOST_MIRRORS:
            message = f"A daemon keeps up to {MOST_MIRRORS} mirrors."
        elif own >= MOST_MIRRORS_FOR_A_USER and not caller.admin:
            message = f"A user can have up to {MOST_MIRRORS_FOR_A_USER} mirrors."
        else:
            return
        raise StagecacheError("limit_exceeded", message, "Mirror a folder above several.")

    async def _replace(self, name: str, new: Keeper | None, caller: Caller) -> None:
        if old := self._keepers.get(name):
            what = f"The mirror of {old.mirror.source}"
            if old.owner is None:
                raise invalid(
                    f"{what} is set in {self._resources.settings.config}.",
                    "Change it there, then reload or restart the daemon.",
                )
            caller.expect_to_own(what, old.owner)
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
            await asyncio.sleep(_SECONDS_BETWEEN_SAVES)
            async with self._turn:
                with contextlib.suppress(OSError):
                    return await self._save(self._keepers)

    async def _save(self, keepers: dict[str, Keeper]) -> None:
        stored = [
            {"source": m.source, "every": m.every, "settle": m.settle, "uid": uid, **m.options}
            for m, uid in ((keeper.mirror, keeper.owner) for keeper in keepers.values())
            if uid is not None
        ]
        save = self._resources.shelf.disk.save
        await asyncio.to_thread(save, self._path, json.dumps(stored, indent=1).encode())

    def _load(self) -> dict[str, Keeper]:
        try:
            with open(self._path, "rb") as file:
                stored = [dict(fields) for fields in json.load(file)]
            owners = [int(fields.pop("uid", DAEMON.uid)) for fields in stored]
            keepers = [Keeper(*each, self._resources) for each in zip(stored, owners, strict=True)]
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError, StagecacheError):
            raise invalid(
                f"{self._path} is damaged.", "Delete it, and add its mirrors again."
            ) from None
        return {keeper.mirror.id: keeper for keeper in keepers}
