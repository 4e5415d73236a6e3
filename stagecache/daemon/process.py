"""Starting the daemon. It locks the root and listens before it imports anything slow."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import importlib
import json
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from stagecache.config.settings import Settings, load_daemon_settings
from stagecache.core import layout
from stagecache.core.credentials import Credentials
from stagecache.core.errors import explain, invalid, to_info, trace_of
from stagecache.core.layout import RELEASE
from stagecache.core.model import DaemonInfo
from stagecache.core.mounts import file_system, is_network
from stagecache.core.startup import allow_many_open_files, quick_imports, shed_inherited_limits
from stagecache.daemon.keys import Keys, save_if_there_is_room
from stagecache.daemon.logs import Notifier, set_up_logging
from stagecache.store.disk import Disk
from stagecache.store.root import lock_root, open_root_to_users
from stagecache.workers.fork_server import Started, fork_from_this_process

log = logging.getLogger(__name__)

_libc = ctypes.CDLL(None)

_BACKLOG = 2048
_SPARE = "daemon.spare"  # Keeps an inode for the next daemon's socket.
_IN_MOVE, _IN_DELETE, _IN_MOVE_SELF = 0xC0, 0x200, 0x800
_SECONDS_BETWEEN_LOOKS = 2.0  # Where events cannot tell of everything.


class _RootWatch:
    """Ends the process at once if its root is deleted or moved.

    All that the daemon does goes by path, and the path may soon be another daemon's root. So it
    does not clear up: that is safe, as a kill is, and its workers end with it.
    """

    def __init__(self, root: Path, lock: int) -> None:
        self._root, self._own = root, {layout.LOCK: os.fstat(lock)}
        self._looking = threading.Lock()

    def note_socket(self) -> None:
        self._own[layout.SOCKET] = os.stat(self._root / layout.SOCKET)

    def start(self) -> None:
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def forget_socket(self) -> None:
        """Since Python 3.13, a server that closes deletes its socket."""
        with self._looking:
            del self._own[layout.SOCKET]

    def stop(self) -> None:
        """Returns only if the root is still this daemon's."""
        self._looking.acquire()
        self._look()

    def _keep_looking(self) -> None:
        events = select.poll()
        wait = None if self._ask_for_events(events) else _SECONDS_BETWEEN_LOOKS * 1000
        while True:
            with self._looking:
                self._look()
            for descriptor, kinds in events.poll(wait):
                if not kinds & select.POLLPRI:
                    os.read(descriptor, 1 << 16)

    def _ask_for_events(self, events: select.poll) -> bool:
        """True if the kernel will tell of every change, a mount over the root among them."""
        if sys.platform != "linux" or (inotify := _libc.inotify_init1(os.O_CLOEXEC)) < 0:
            return False
        events.register(inotify, select.POLLIN)
        watches = dict.fromkeys(self._root.parents, _IN_MOVE_SELF)
        watches[self._root] = _IN_MOVE_SELF | _IN_MOVE | _IN_DELETE
        added = [_libc.inotify_add_watch(inotify, bytes(at), mask) for at, mask in watches.items()]
        try:
            events.register(os.open("/proc/self/mountinfo", os.O_RDONLY), select.POLLPRI)
        except OSError:
            return False
        return min(added) >= 0 and not is_network(file_system(self._root))

    def _look(self) -> None:
        try:
            if all(os.path.samestat(os.stat(self._root / n), own) for n, own in self._own.items()):
                return
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                return
        log.error("Ending, since %s or its lock or socket was deleted or moved", self._root)
        os._exit(1)


def serve(
    settings: Settings,
    disk: Disk,
    reread: Callable[[], Settings] | None = None,
    on_ready: Callable[[], None] | None = None,
) -> NoReturn:
    """With `on_ready` it was started on demand: it logs to the root, and ends when long idle."""
    root, notifier = settings.root, Notifier()
    if reread:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
    os.umask(0o022)
    watch = _RootWatch(root, lock_root(root, disk))
    allow_many_open_files()
    set_up_logging(root / layout.LOG if on_ready else None, settings.log_format)
    if settings.system:
        open_root_to_users(root, disk)
    keys = Keys(settings, disk)
    tcp = _listen_on_tcp(*settings.listen)
    places = (str(root / name) for name in (layout.SOCKET, layout.TOKEN))
    info = DaemonInfo(os.getpid(), RELEASE, str(root), _url(tcp, settings), *places)
    mode = 0o644 if settings.system else 0o600
    save_if_there_is_room(disk, root / layout.INFO, json.dumps(asdict(info)), mode)
    try:
        local = _listen_on_socket(root, disk, 0o666 if settings.system else 0o600)
        watch.note_socket()
        if settings.system:
            _offer(root)
        fork_server = _start_fork_server(settings)
        watch.start()

        with quick_imports():
            import uvloop

            from stagecache.daemon.serving import Launch, run

        launch = Launch(
            settings, disk, info, keys, local, tcp, notifier, fork_server, reread, on_ready
        )
        uvloop.run(run(launch, before_closing=watch.forget_socket))
    finally:
        watch.stop()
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
        shed_inherited_limits()
        serve(load_daemon_settings(), Disk(), on_ready=to_client.close)
    except Exception as failure:
        error = explain(failure)
        if trace := trace_of(error):
            log.error("%s", trace)
        if not to_client.closed:
            with contextlib.suppress(OSError), to_client:
                json.dump(asdict(to_info(error)), to_client)
        os._exit(1)


def _start_fork_server(settings: Settings) -> Started | None:
    """It goes on with its own imports while the daemon does those of the HTTP server."""
    with quick_imports():
        for name in "uvloop", "stagecache.pipeline.job":  # Both need these.
            importlib.import_module(name)
    kinds = Credentials.of_this_process(settings.remotes).kinds
    return fork_from_this_process("stagecache.pipeline.worker", kinds)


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


def _listen_on_socket(root: Path, disk: Disk, mode: int) -> socket.socket:
    for name in (layout.SOCKET, _SPARE):
        disk.remove(str(root / name))
    listener = socket.socket(socket.AF_UNIX)
    with layout.socket_address(root) as address:
        listener.bind(address)
    disk.chmod(str(root / layout.SOCKET), mode)
    listener.listen(_BACKLOG)
    return listener


def _offer(root: Path) -> None:
    """Only in a folder that was made for this daemon's user, as systemd's RuntimeDirectory is."""
    link = layout.signpost()
    try:
        if link.parent.stat().st_uid == os.geteuid() and layout.offered_root() != root:
            draft = link.with_suffix(".new")
            draft.unlink(missing_ok=True)
            draft.symlink_to(root)
            draft.replace(link)
    except FileNotFoundError:
        pass
    except OSError as error:
        log.warning("Cannot make %s, so clients must name the root: %s", link, error.strerror)


def _url(listener: socket.socket, settings: Settings) -> str:
    host, port = listener.getsockname()[:2]
    if not settings.tls_cert:
        scheme, host = "http", {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    else:  # A certificate is for a name.
        scheme = "https"
        host = socket.gethostname() if host in ("0.0.0.0", "::") else settings.listen[0]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
