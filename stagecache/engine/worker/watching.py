"""File events for a mirror. Setting up a watch walks the folder, which may hang, hence a worker."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable

from watchdog import events
from watchdog.observers import Observer

# Opening and reading are left out, since staging does both.
_CHANGES: list[type[events.FileSystemEvent]] = [
    *(events.FileCreatedEvent, events.FileModifiedEvent),
    *(events.FileDeletedEvent, events.FileMovedEvent),
    *(events.DirCreatedEvent, events.DirDeletedEvent, events.DirMovedEvent),
]
_QUIET_SECONDS = 0.2


async def watch(path: str, tell: Callable[[], Awaitable[None]]) -> None:
    loop, stirred = asyncio.get_running_loop(), asyncio.Event()

    class Handler(events.FileSystemEventHandler):
        def on_any_event(self, event: events.FileSystemEvent) -> None:
            concerns = is_folder or path in (event.src_path, event.dest_path)
            if concerns and not stirred.is_set():
                loop.call_soon_threadsafe(stirred.set)

    is_folder = os.path.isdir(path)
    top = path if is_folder else os.path.dirname(path)
    observer = Observer()
    observer.schedule(Handler(), top, recursive=is_folder, event_filter=_CHANGES)
    observer.start()
    while True:
        await tell()  # The first time, for what changed while the watch was set up.
        await asyncio.sleep(_QUIET_SECONDS)
        await stirred.wait()
        stirred.clear()
