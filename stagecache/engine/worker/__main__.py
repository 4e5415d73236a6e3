"""A worker process. Its standard input is its socket to the daemon, without which it ends."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import socket
import sys
import warnings

import uvloop

from stagecache.engine.channel import Channel
from stagecache.engine.worker.service import Service

_PR_SET_PDEATHSIG = 1
_OPEN_FILES = 8192


async def serve(to_daemon: socket.socket) -> None:
    channel = Channel()
    channel.target = Service(channel.peer)
    await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=to_daemon)
    await channel.closed.wait()
    os._exit(0)  # A thread may hang on a mount.


def main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    # What libraries print can hold secrets.
    logging.disable()
    warnings.simplefilter("ignore")
    gc.set_threshold(50_000)
    # A credential_process must not inherit the socket.
    to_daemon = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    uvloop.run(serve(to_daemon))


main()
