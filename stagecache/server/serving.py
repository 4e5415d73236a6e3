"""Serving until told to stop, or until nobody has asked for anything for long."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator

import uvicorn

from stagecache.config import Settings
from stagecache.engine.engine import Engine
from stagecache.model import DaemonInfo
from stagecache.server.app import make_app
from stagecache.server.door import Activity, Door
from stagecache.store.disk import Disk

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """Leaves signals to the daemon, and sleeps where uvicorn would poll."""

    def __init__(self, door: Door, closing: asyncio.Event) -> None:
        config = uvicorn.Config(
            door,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self._closing = closing

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self._closing.wait()


async def run(
    settings: Settings,
    disk: Disk,
    info: DaemonInfo,
    token: str,
    local: socket.socket,
    tcp: socket.socket,
    on_ready: Callable[[], None] | None,
) -> None:
    stopping, closing, activity = asyncio.Event(), asyncio.Event(), Activity()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    engine = Engine(settings, disk)
    app = make_app(engine, info, stopping.set)
    serving = asyncio.gather(
        _Server(Door(app, None, activity, stopping), closing).serve([local]),
        _Server(Door(app, token, activity, stopping), closing).serve([tcp]),
    )
    serving.add_done_callback(lambda _: stopping.set())
    log.info("stagecache %s serves %s at %s", info.release, info.root, info.url)
    if on_ready:
        on_ready()
    while not stopping.is_set():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stopping.wait(), settings.idle_exit / 8)
        if engine.busy or activity.requests:
            activity.last = time.monotonic()
        if on_ready and time.monotonic() - activity.last > settings.idle_exit:
            stopping.set()
    await engine.drain()
    closing.set()
    await serving
    engine.close()
