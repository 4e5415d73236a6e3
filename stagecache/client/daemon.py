"""Calls to the daemon: over its socket, starting a user's if need be, or to STAGECACHE_URL."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast
from urllib.parse import SplitResult, quote, urlsplit

import httptools
import msgspec

from stagecache.auth.callers import USE_YOUR_OWN, not_allowed
from stagecache.client.progress import say
from stagecache.config.settings import Settings, load_settings
from stagecache.core import layout
from stagecache.core.credentials import Credentials
from stagecache.core.errors import ErrorInfo, StagecacheError, from_info, invalid
from stagecache.core.layout import RELEASE
from stagecache.core.locations import parse_location
from stagecache.core.model import DaemonInfo
from stagecache.core.units import format_duration

if TYPE_CHECKING:
    import ssl

T = TypeVar("T")

_PATIENCE = 60.0  # For a daemon that starts, or restarts.
_MOST_DEATHS_IN_A_ROW = 20
_CONNECT_SECONDS = 10.0
_RESPAWN_SECONDS = 1.0
_QUIET_SECONDS = 3.0
_ABSENT = (FileNotFoundError, NotADirectoryError, ConnectionRefusedError)


def connect(config: str | None = None, **flags: object) -> Daemon:
    expect_unix()
    return Daemon(load_settings(config, **flags))


def expect_unix() -> None:
    if os.name == "nt":
        raise invalid(
            "stagecache does not run on Windows itself.",
            "Use it inside WSL2: run `wsl --install`, then install stagecache there.",
        )


class LockedFiles(NamedTuple):
    """A request's `lock`."""

    id: str
    text: msgspec.Raw


class _Reply:
    """As llhttp parses it. http.client would take a sixth of a command's time to import."""

    def __init__(self) -> None:
        self.headers: dict[str, str] = {}
        self.body, self.is_whole = bytearray(), False
        self._parser = httptools.HttpResponseParser(cast(Any, self))

    @property
    def status(self) -> int:
        return self._parser.get_status_code()

    @property
    def says_stopping(self) -> bool:
        return self.status == 503 and layout.STOPPING.encode() in self.body

    def feed(self, data: bytes) -> None:
        if not data:
            self.is_whole = bool(self.headers) and layout.RELEASE_HEADER not in self.headers
            if not self.is_whole:  # Only another program's reply ends with its connection.
                raise ConnectionResetError
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.headers, self.is_whole = {}, True

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.is_whole = self.status >= 200


class Daemon:
    """It pays no heed to proxy variables."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_local = settings.url is None
        self.is_system = self.is_local and settings.system
        self.is_own = self.is_local and not settings.system  # It may be handed credentials.
        self._has_answered = self._has_said_busy = False
        self._silent_until = 0.0  # So that clearing up after a silence does not wait anew.

    def call(
        self,
        kind: type[T],
        method: str,
        route: str,
        body: object = None,
        lock: LockedFiles | None = None,
    ) -> T:
        """Raises the error of a refusal. A failed staging is no refusal.

        The `lock` is sent apart, and only while the daemon lacks it.
        """
        if lock:
            route += f"{'&' if '?' in route else '?'}lock={lock.id}"
        for _ in range(_MOST_DEATHS_IN_A_ROW):  # A restart loses the lock that was just sent.
            reply = self._exchange_patiently(method, route, body)
            if not (lock and reply.status == layout.LACKS_THE_LOCK):
                break
            self.call(dict, "PUT", f"/locks/{lock.id}", lock.text)
        else:
            raise self._unavailable("The daemon keeps ending before it has used the lock.")
        release = reply.headers.get(layout.RELEASE_HEADER)
        if release is None:
            raise self._unavailable("What answers there is no stagecache daemon.")
        restart = f"The daemon is of release {release}, and this client of {RELEASE}: "
        restart += "restart it with `stagecache stop`." if self.is_own else "upgrade the older."
        if reply.headers.get(layout.PROTOCOL_HEADER) != str(layout.PROTOCOL):
            message = "The daemon speaks another protocol than this client."
            raise StagecacheError("daemon_unavailable", message, restart, retryable=False)
        try:
            document = msgspec.convert(json.loads(reply.body), dict[str, Any])
            if document.keys() != {"error"}:
                return msgspec.convert(document, kind)
            error = from_info(msgspec.convert(document["error"], ErrorInfo))
        except (ValueError, msgspec.ValidationError):
            message = "This client does not understand the daemon's reply."
            raise StagecacheError("daemon_unavailable", message, restart, retryable=False) from None
        if error.code == "invalid_request" and release != RELEASE:
            error.hint += f" {restart}"
        raise error

    def call_as_user(self, kind: type[T], route: str, request: object = None, **more: object) -> T:
        """POST with the caller's present credentials, if the daemon is the caller's own."""
        lock = None
        if isinstance(request, dict):
            lock = (request := dict(request)).pop("lock", None)
        if not self.is_local:
            return self.call(kind, "POST", f"/v1{route}", request, lock)
        if isinstance(request, dict) and _is_a_path(request.get("source")):
            from stagecache.core.identity import seen_by_this_process

            more["seen"] = seen_by_this_process(request["source"], self.is_system)
        if self.is_system:
            return self._call_system(kind, f"/private{route}", request or {}, more, lock)
        credentials = Credentials.of_this_process(self.settings.remotes)
        body = {"credentials": credentials, "request": request or {}, **more}
        return self.call(kind, "POST", f"/private{route}", body, lock)

    def _call_system(
        self,
        kind: type[T],
        route: str,
        request: Any,
        more: dict[str, object],
        lock: LockedFiles | None,
    ) -> T:
        more = {name: value for name, value in more.items() if name not in ("pack", "limits")}
        try:
            return self.call(kind, "POST", route, {"request": request, **more}, lock)
        except StagecacheError as error:
            # The daemon follows no link outside its allow list, but one may lead into it.
            source = str(request.get("source"))
            if error.code != "not_allowed" or not source.startswith("/"):
                raise
            if (real := os.path.realpath(source)) == source:
                raise
        return self.call(kind, "POST", route, {"request": request | {"source": real}, **more}, lock)

    def of_this_user(self) -> Daemon:
        """The user's own in place of the system's, in whose root no user may write."""
        config = self.settings.config
        return connect(str(config) if config else None, user=True) if self.is_system else self

    def stop(self) -> bool:
        """Returns when it has ended; False if none was running."""
        from stagecache.client.spawn import is_running

        if not self.is_local:
            raise invalid("Only a local daemon can be stopped.", "Unset STAGECACHE_URL.")
        if self.is_system:
            raise not_allowed(*layout.STOP_REFUSED)
        root, deadline = self.settings.root, time.monotonic() + _PATIENCE
        if not is_running(root):
            return False
        asked = None
        # Another client may start a new daemon at once, which shows as a new socket.
        while is_running(root) and asked in (None, _born(root / layout.SOCKET) or asked):
            if time.monotonic() > deadline:
                raise self._unavailable("The daemon does not stop.")
            if asked is None:
                with contextlib.suppress(OSError):
                    born = _born(root / layout.SOCKET)
                    self._exchange(self._open(), "POST", "/private/stop", None)
                    asked = born
            time.sleep(0.02)
        return True

    def _exchange_patiently(self, method: str, route: str, body: object) -> _Reply:
        since, deaths, next_start, has_said = None, 0, 0.0, not self.is_system
        patience = self.settings.retry_for if self.is_system else _PATIENCE
        if time.monotonic() < self._silent_until:
            raise self._silent()
        while True:
            try:
                connection = self._open()
            except BlockingIOError:  # Its queue of connections is full.
                reason = "The daemon takes no connections."
                with contextlib.suppress(OSError):
                    self._expect_alive()
            except OSError as error:
                reason = f"Cannot reach the daemon: {error.strerror or error}."
                if not (isinstance(error, _ABSENT) if self.is_local else self._has_answered):
                    raise self._unavailable(reason) from None
                if self.is_own and time.monotonic() > next_start:
                    from stagecache.client.spawn import start_daemon

                    start_daemon(self.settings)
                    is_first, next_start = not next_start, time.monotonic() + _RESPAWN_SECONDS
                    if is_first:
                        continue
            else:
                reason = "The daemon keeps ending before it answers."
                try:
                    reply = self._exchange(connection, method, route, body)
                    if not reply.says_stopping:
                        self._has_answered = True
                        return reply
                except OSError:
                    deaths += 1
                    since = None
            since = since or time.monotonic()
            if deaths > _MOST_DEATHS_IN_A_ROW or time.monotonic() - since > patience:
                raise self._unavailable(reason)
            if not has_said and (has_said := time.monotonic() - since > _QUIET_SECONDS):
                say("Waiting for the system daemon. With --user you would run one of your own.")
            time.sleep(0.02 if self.is_own else 0.25)

    def _open(self) -> socket.socket:
        if self.settings.url:
            return self._open_tcp(urlsplit(self.settings.url))
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(self.settings.contact_timeout)
            with layout.socket_address(self.settings.root) as address:
                connection.connect(address)
            if self.is_own:
                self._expect_own_socket()
        except BaseException:
            connection.close()
            raise
        return connection

    def _open_tcp(self, url: SplitResult) -> socket.socket:
        import ssl

        trust = self._trust if url.scheme == "https" else None
        address = (url.hostname, url.port or (443 if trust else 80))
        connection = socket.create_connection(address, _CONNECT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        try:
            if trust:
                connection = trust.wrap_socket(connection, server_hostname=url.hostname)
        except ssl.SSLCertVerificationError as error:
            raise StagecacheError(
                "daemon_unavailable",
                f"The daemon's certificate is not trusted: {error.verify_message}.",
                "Set STAGECACHE_TLS_CA to the certificate of its CA, and use the name in it.",
                retryable=False,
            ) from None
        connection.settimeout(self.settings.contact_timeout)
        return connection

    @functools.cached_property
    def _writes_trees(self) -> bool:
        """Whether this is root, and no read-only mount will stand in its way."""
        if os.geteuid():
            return False
        from stagecache.store.readonly import can_protect, is_read_only

        if can_protect():
            return False
        root = (
            self.settings.root if self.is_local else self.call(DaemonInfo, "GET", "/v1/status").root
        )
        return os.path.exists(root) and not is_read_only(root)

    @functools.cached_property
    def _trust(self) -> ssl.SSLContext:
        import ssl

        try:
            return ssl.create_default_context(cafile=self.settings.tls_ca)
        except OSError:
            raise invalid(
                f"Cannot load CA certificates from {self.settings.tls_ca}.",
                "Point tls_ca, or STAGECACHE_TLS_CA, at a PEM file that you can read.",
            ) from None

    def _expect_own_socket(self) -> None:
        """Whoever listens there is about to be handed the caller's credentials."""
        owner = (self.settings.root / layout.SOCKET).stat().st_uid
        if owner not in (os.geteuid(), 0) or layout.is_system(self.settings.root):
            raise StagecacheError(
                "not_allowed",
                f"The daemon of {self.settings.root} belongs to another user (uid {owner}).",
                "Set STAGECACHE_ROOT to a folder of your own.",
            )

    def _exchange(self, connection: socket.socket, method: str, route: str, body: object) -> _Reply:
        with connection:
            unsent, reply = memoryview(self._request(method, route, body)), _Reply()
            while unsent:
                unsent = unsent[self._patiently(connection.send, unsent) :]
            while not reply.is_whole:
                reply.feed(self._patiently(connection.recv, 1 << 16))
        return reply

    def _request(self, method: str, route: str, body: object) -> bytes:
        url = urlsplit(self.settings.url or "http://localhost")
        text = body if isinstance(body, msgspec.Raw) else b""
        if not (text or body is None):
            text = json.dumps(msgspec.to_builtins(body)).encode()
        lines = [
            f"{method} {quote(os.fsencode(url.path + route), '/%?&=:+')} HTTP/1.1",
            f"host: {url.netloc if url.netloc.isascii() else url.netloc.encode('idna').decode()}",
            "content-type: application/json",
            f"content-length: {len(text)}",
            f"{layout.WRITES_HEADER}: {int(method != 'GET' and self._writes_trees)}",
        ]
        if self.settings.url:
            lines.append(f"authorization: Bearer {self.settings.token or ''}".rstrip())
        return "\r\n".join([*lines, "", ""]).encode() + memoryview(text)

    def _patiently(self, transfer: Callable[[Any], T], argument: object) -> T:
        while True:
            try:
                return transfer(argument)
            except TimeoutError as error:
                if error.errno:  # The kernel has given the connection up.
                    raise
            self._expect_alive()

    def _expect_alive(self) -> None:
        """A call may take hours, so the daemon is judged by whether it answers another."""
        began = time.monotonic()
        try:
            with self._open() as connection:
                connection.sendall(self._request("GET", "/healthz", None))
                connection.recv(1 << 16)
        except (TimeoutError, BlockingIOError):
            time.sleep(max(0, began + self.settings.contact_timeout - time.monotonic()))
            if not _is_at_work(pid := self._pid()):
                self._silent_until = time.monotonic() + self.settings.contact_timeout
                raise self._silent() from None
            if not self._has_said_busy:
                self._has_said_busy = True
                say(f"Waiting for the daemon (pid {pid}), which is busy and does not answer.")
        except (ConnectionResetError, BrokenPipeError):
            pass  # It turns connections away. If it has ended, the call itself shows that.

    def _pid(self) -> int | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if self.is_local:
                info = (self.settings.root / layout.INFO).read_bytes()
                return msgspec.json.decode(info, type=DaemonInfo).pid
        return None

    def _silent(self) -> StagecacheError:
        pid, seconds = self._pid(), format_duration(2 * self.settings.contact_timeout)
        name = f"The daemon (pid {pid})" if pid else "The daemon"
        error = self._unavailable(f"{name} has not answered for {seconds}: it is stopped or hung.")
        if pid:
            who = "An admin can resume" if self.is_system else "Resume"
            error.hint = f"{who} it with `kill -CONT {pid}`, or end it with `kill -KILL {pid}`. "
            error.hint += "What was fetched is kept."
        return error

    def _unavailable(self, reason: str) -> StagecacheError:
        if self.is_system:
            hint = f"Ask an admin to look at `systemctl status stagecache`. {USE_YOUR_OWN}"
        elif self.is_local:
            log = self.settings.root / layout.LOG
            hint = f"Check that {self.settings.root} is yours, and read {log}."
            hint += " `stagecache serve` runs it in the foreground."
        else:
            hint = f"Check STAGECACHE_URL ({self.settings.url}), or unset it to use a local daemon."
        return StagecacheError("daemon_unavailable", reason, hint)


def _is_a_path(source: object) -> bool:
    try:
        return parse_location(source).scheme == "file"
    except StagecacheError:  # The daemon says what is wrong with it.
        return False


def _born(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def _is_at_work(pid: int | None) -> bool:
    """Whether it computes or waits for a disk, as when it starts from NFS or loads a large root."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for _ in range(10 if pid else 0):
            if psutil.Process(pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                return True
            time.sleep(0.02)
    return False
