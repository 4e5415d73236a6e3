"""Starting the daemon. It locks the root and listens before it imports anything slow."""

from __future__ import annotations

import contextlib
import json
import logging
import logging.handlers
import os
import secrets
import socket
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from stagecache import layout
from stagecache._release import RELEASE
from stagecache.config import Settings, load_settings
from stagecache.errors import explain, invalid, to_info
from stagecache.model import DaemonInfo
from stagecache.startup import allow_many_open_files, quick_imports
from stagecache.store.disk import Disk
from stagecache.store.root import claim_root

log = logging.getLogger(__name__)

_BACKLOG = 2048
_LARGEST_LOG = 1 << 20
_SPARE = "daemon.spare"  # Keeps an inode for the next daemon's socket.


def serve(settings: Settings, disk: Disk, on_ready: Callable[[], None] | None = None) -> NoReturn:
    """With `on_ready` it was started on demand: it logs to the root, and ends when long idle."""
    root = settings.root
    claim_root(root, disk)
    os.umask(0o022)
    allow_many_open_files()
    _set_up_logging(root / layout.LOG if on_ready else None)
    tcp = _listen_on_tcp(*settings.listen)
    info = DaemonInfo(
        os.getpid(),
        RELEASE,
        str(root),
        _url(tcp),
        str(root / layout.SOCKET),
        str(root / layout.TOKEN),
    )
    token = settings.token or _saved_token(info.token_file) or secrets.token_urlsafe(32)
    if token != _saved_token(info.token_file):
        _save_if_there_is_room(disk, info.token_file, token)
    _save_if_there_is_room(disk, str(root / layout.INFO), json.dumps(asdict(info)))
    try:
        local = _listen_on_socket(root, disk)

        with quick_imports():
            import uvloop

            from stagecache.server.serving import run

        uvloop.run(run(settings, disk, info, token, local, tcp, on_ready))
    finally:
        for name in (layout.SOCKET, layout.INFO):
            disk.remove(str(root / name))
        with contextlib.suppress(OSError):
            os.close(disk.open(str(root / _SPARE), os.O_WRONLY | os.O_CREAT, 0o600))
    log.info("Stopped")
    os._exit(0)  # Not waiting for threads: the next daemon empties the trash.


def serve_detached() -> None:
    """For a client, which reads standard output: an error as JSON, or nothing once all is ready."""
    if os.fork():
        os._exit(0)
    to_client = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        serve(load_settings(), Disk(), on_ready=to_client.close)
    except Exception as failure:
        error = explain(failure)
        if error.trace:
            log.error("%s", error.trace)
        if not to_client.closed:
            with contextlib.suppress(OSError), to_client:
                json.dump(asdict(to_info(error)), to_client)
        os._exit(1)


def _set_up_logging(path: Path | None) -> None:
    logging.raiseExceptions = False  # The disk may be full.
    handler: logging.Handler = logging.StreamHandler()
    if path:
        # Whatever happens, let go of the client's pipe: it waits until that closes.
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        with contextlib.suppress(OSError):
            errors = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(errors, sys.stderr.fileno())
            os.close(errors)
            handler = logging.handlers.RotatingFileHandler(
                path, "a", _LARGEST_LOG, 1, "utf-8", errors="backslashreplace"
            )
    logging.basicConfig(handlers=[handler], format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("stagecache").setLevel(logging.INFO)


def _listen_on_tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise invalid(
            f"Cannot listen on {host}:{port}: {reason}.",
            "Choose another address with --listen or STAGECACHE_LISTEN; port 0 takes a free one.",
        ) from None


def _listen_on_socket(root: Path, disk: Disk) -> socket.socket:
    for name in (layout.SOCKET, _SPARE):
        disk.remove(str(root / name))
    listener = socket.socket(socket.AF_UNIX)
    with layout.socket_address(root) as address:
        listener.bind(address)
    disk.chmod(str(root / layout.SOCKET), 0o600)
    listener.listen(_BACKLOG)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _saved_token(path: str) -> str | None:
    try:
        return Path(path).read_text("ascii").strip()
    except (FileNotFoundError, UnicodeError):
        return None


def _save_if_there_is_room(disk: Disk, path: str, text: str) -> None:
    """On a full disk the daemon must still start, since it is what evicts."""
    disk.remove(path)
    try:
        disk.save(path, f"{text}\n".encode())
    except OSError as error:
        log.warning("Cannot write %s: %s", path, error.strerror)
