"""The open streams: finding the one that a request means, and ending those that nobody reads."""

from __future__ import annotations

import asyncio
import hashlib
import secrets
import time
from dataclasses import replace

from stagecache.auth.callers import Caller
from stagecache.core.errors import StagecacheError, invalid
from stagecache.core.inventory import StreamStatus
from stagecache.core.layout import STREAMS
from stagecache.core.locations import parse_location
from stagecache.core.options import Options
from stagecache.core.streams import Follow, Opening, Take, Taken, Terms
from stagecache.daemon.resources import Request, Resources
from stagecache.daemon.stream import SAVED, Saved, Stream
from stagecache.store.streams import STATE, StreamFolder, stream_names
from stagecache.store.trash import Deletion

MOST_STREAMS, MOST_STREAMS_FOR_A_USER = 1000, 256
# Each keeps a coordinator for as long as it is open.
MOST_FETCHING, MOST_FETCHING_FOR_A_USER = 32, 16
_SECONDS_TO_JOIN = 300.0  # A job's ranks have started by then. A later job lists for itself.
_SECONDS_BETWEEN_LOOKS = 1.0


class Streams:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._store = resources, resources.store
        self._open: dict[str, Stream] = {}
        self._ending: set[asyncio.Task[None]] = set()
        self._watching: asyncio.Task[None] | None = None
        self.waited_seconds = 0.0
        resources.space.end_unread_streams = self._end_unwanted_now
        for name in stream_names(self._store.root):
            folder = self._folder(name)
            try:
                self._add(folder, SAVED.decode(folder.read(STATE)))
            except (OSError, ValueError):
                resources.space.trash.add(Deletion(self._store.discard(folder.path), None))
        self._end_unwanted()

    @property
    def busy(self) -> bool:
        return bool(self._open or self._ending)

    def all(self, caller: Caller) -> list[StreamStatus]:
        shows = self._resources.settings.allow.shows
        return [
            stream.view()
            for stream in self._open.values()
            if stream.saved.caller.uid == caller.uid or shows(stream.status.source, caller)
        ]

    async def open(self, request: Request, terms: Terms) -> Opening:
        """Its caller then locks it, and follows it until it is open."""
        subject = _subject(request, terms)
        await self._end_unwanted_now()
        if not (stream := self._joinable(subject, request)):
            stream = self._create(subject, request)
            if not stream.status.error:
                stream.start(request, terms)
        stream.expected.append(time.monotonic())
        return Opening(stream.view(), stream.folder.path)

    async def follow(self, request: Request, terms: Terms, asked: Follow, wait: float) -> Opening:
        """For a stream that the caller has opened, under this daemon or an earlier one."""
        stream = self._open.get(asked.id)
        if stream is None or not asked.id.startswith(_subject(request, terms)):
            raise invalid("The stream has been closed.", "Open it again.")
        if asked.has_just_locked and stream.expected:
            stream.expected.popleft()
        state = stream.status.state
        is_due = state == "opening" or (state == "failed" and asked.retries)
        if is_due and not (stream.is_working or stream.needs_staging):
            stream.start(request, terms)
        return await stream.opening(wait)

    async def take(self, name: str, asked: Take, caller: Caller, wait: float) -> Taken:
        if (stream := self._own(name, caller)) is None:
            return Taken(is_served=False)
        began = time.monotonic()
        taken = await stream.take(asked, wait)
        if wait:
            stream.status.waited_seconds += (waited := time.monotonic() - began)
            self.waited_seconds += waited
        return taken

    async def leave(self, name: str, caller: Caller) -> None:
        """If it was the last consumer, the stream's space is free when this returns."""
        if stream := self._own(name, caller):
            if not stream.is_wanted:
                await stream.finish()
            await self._end_unwanted_now()

    def end_those_not_allowed(self) -> None:
        settings = self._resources.settings
        for stream in self._open.values() if settings.system else ():
            options = stream.request.options if stream.request else Options()
            try:
                stream.guard()
                settings.allow.admit(
                    stream.saved.caller, parse_location(stream.status.source), options
                )
            except StagecacheError as error:
                stream.fail(error)

    async def close(self) -> None:
        """Their folders stay, for the next daemon."""
        if self._watching:
            self._watching.cancel()
        await asyncio.gather(*(stream.stop() for stream in self._open.values()), *self._ending)

    def _own(self, name: str, caller: Caller) -> Stream | None:
        if stream := self._open.get(name):
            caller.expect_to_own("The stream", stream.saved.caller.uid)
        return stream

    def _joinable(self, subject: str, request: Request) -> Stream | None:
        """One that is still fetching, from a listing that is recent enough."""
        max_age, now, access = request.options.max_age, time.time(), _access(request)
        patience = _SECONDS_TO_JOIN if max_age is None else max_age
        for name, stream in self._open.items():
            is_same = name.startswith(subject) and stream.saved.access == access
            is_fetching = stream.status.state in ("opening", "streaming") and stream.is_wanted
            if is_same and is_fetching and 0 <= now - (stream.saved.opened or now) <= patience:
                return stream
        return None

    def _create(self, subject: str, request: Request) -> Stream:
        caller = request.caller
        self._expect_room_for(caller)
        folder = self._folder(name := subject + secrets.token_hex(8))
        folder.create()
        status = StreamStatus(name, request.location.name, caller.name)
        return self._add(folder, Saved(status, caller, time.time(), _access(request)))

    def _add(self, folder: StreamFolder, saved: Saved) -> Stream:
        stream = self._open[saved.status.id] = Stream(folder, saved, self._resources)
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._keep_watching())
        try:
            stream.guard()
        except StagecacheError as error:
            stream.fail(error)
        return stream

    def _folder(self, name: str) -> StreamFolder:
        return StreamFolder(f"{self._store.root}/{STREAMS}/{name}", self._store.disk)

    def _expect_room_for(self, caller: Caller) -> None:
        every = [*self._open.values()]
        fetching = [stream for stream in every if stream.is_working]
        for some, most, most_own, what in (
            (every, MOST_STREAMS, MOST_STREAMS_FOR_A_USER, "open"),
            (fetching, MOST_FETCHING, MOST_FETCHING_FOR_A_USER, "fetching"),
        ):
            own = sum(stream.saved.caller.uid == caller.uid for stream in some)
            if len(some) >= most or (own >= most_own and not caller.admin):
                raise StagecacheError(
                    "limit_exceeded",
                    f"{len(some)} streams are {what} already, {own} of them {caller.name}'s.",
                    "Close some, or stream the folder that holds their sources.",
                    retryable=True,
                )

    async def _keep_watching(self) -> None:
        while self._open:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            self._end_unwanted()

    async def _end_unwanted_now(self) -> None:
        self._end_unwanted()
        if self._ending:
            await asyncio.wait(self._ending)

    def _end_unwanted(self) -> None:
        for name, stream in [*self._open.items()]:
            if not (stream.is_wanted or stream.is_finishing):
                del self._open[name]
                self._ending.add(task := asyncio.create_task(stream.end()))
                task.add_done_callback(self._ending.discard)


def _subject(request: Request, terms: Terms) -> str:
    """Begins the id, so that nobody can go on with another source under a stream's listing."""
    asked = (request.caller.uid, request.location.identity, request.options.without_lease())
    how = (replace(terms, seed=0), request.lock is not None)
    return hashlib.sha256(ascii((*asked, *how)).encode()).hexdigest()[:16]


def _access(request: Request) -> str:
    seen = request.seen and replace(request.seen, links={})
    return hashlib.sha256(ascii((request.credentials.fingerprint, seen)).encode()).hexdigest()
