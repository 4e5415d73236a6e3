"""A worker process. Its standard input is its socket to the daemon, without which it ends."""

from __future__ import annotations

import asyncio
import ctypes
import gc
import logging
import os
import signal
import socket
import sys
import warnings

from stagecache.startup import allow_many_open_files, quick_imports

with quick_imports():
    import uvloop

    from stagecache.engine.channel import Channel
    from stagecache.engine.worker.service import Service

_PR_SET_PDEATHSIG = 1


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
    allow_many_open_files()
    # What libraries print can hold secrets.
    logging.disable()
    warnings.simplefilter("ignore")
    gc.set_threshold(50_000)
    # A credential_process must not inherit the socket.
    to_daemon = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    uvloop.run(serve(to_daemon))


main()
