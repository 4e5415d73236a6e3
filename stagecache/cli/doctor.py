"""The checks of `doctor`.

Those of files on this machine need no daemon. The others go through the daemon, and so use its
credentials and obey its allow list.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from stagecache.cli import systemd_files
from stagecache.client.daemon import Daemon, connect
from stagecache.client.requests import request_for
from stagecache.config.settings import Settings, own_root
from stagecache.core import layout
from stagecache.core.credentials import CredentialPlaces, Credentials, Probe
from stagecache.core.errors import ErrorInfo, StagecacheError, explain
from stagecache.core.inventory import Status
from stagecache.core.layout import RELEASE
from stagecache.core.mounts import file_system, is_network
from stagecache.core.units import count, format_duration, format_size

_LITTLE_ROOM = 1_000_000_000
_FEW_INODES = 100_000
_ELSEWHERE = "Set root, or STAGECACHE_ROOT, to a folder on a local disk."
T = TypeVar("T")
_STATUS_SECONDS, _PROBE_SECONDS = 60.0, 180.0


@dataclass
class Check:
    name: str
    result: Literal["ok", "warning", "failed", "skipped"]
    message: str
    hint: str | None = None
    code: str | None = None  # Of a failure.


def _failure(name: str, error: StagecacheError | ErrorInfo) -> Check:
    return Check(name, "failed", error.message, error.hint, error.code)


def diagnose(source: str | None, config: str | None, flags: dict[str, Any]) -> Iterator[Check]:
    try:
        client = connect(config, **flags)
    except StagecacheError as error:
        yield _failure("config", error)
        with contextlib.suppress(StagecacheError):
            if (without_the_file := connect(os.devnull, **flags)).is_local:
                yield _root(without_the_file.settings, None)
        yield Check("daemon", "skipped", "The config has to be mended first.")
        return
    yield _config(client.settings)
    yield from _with_settings(client, source)


def _with_settings(client: Daemon, source: str | None) -> Iterator[Check]:
    settings, status = client.settings, None
    is_down = _service_is_down(settings)
    if client.is_system or is_down:
        yield from _service()
    try:
        if is_down:
            raise _not_running()
        status = _reach(client)
        yield _describe(status)
    except StagecacheError as error:
        yield _failure("daemon", error)
    if not client.is_local:
        yield from [_shared_root(status)] if status else []
    elif not is_down:
        yield _root(settings, status)
    if status:
        yield from _probe(client, source)
    else:
        for name in ("credentials", "listing", "reading") if source else ("credentials",):
            yield Check(name, "skipped", "That takes a daemon.")


def _config(settings: Settings) -> Check:
    if not (path := settings.config):
        return Check("config", "ok", "You have no config file, and need none.")
    if _shows_a_secret(path, settings):
        message = f"{path} holds a secret, and other users may read it."
        return Check("config", "warning", message, f"Run `chmod o-r {path}`.")
    return Check("config", "ok", f"{path} is valid.")


def _service_is_down(settings: Settings) -> bool:
    """Clients would then start daemons of their own, which hides it."""
    if (
        settings.system
        or settings.user
        or settings.url
        or not os.path.lexists(systemd_files.ENABLED)
    ):
        return False
    try:
        return not layout.offered_root() and settings.root == own_root()
    except StagecacheError:
        return False


def _service() -> Iterator[Check]:
    """The files as they are now, which the next start will use."""
    path = layout.SYSTEM_CONFIG
    if not os.path.exists(path):
        return
    if os.geteuid():
        yield Check("service", "skipped", f"Only root can check {path}.")
        return
    try:
        settings = systemd_files.system_settings()
        wanted = systemd_files.system_unit(settings.root, systemd_files.credential_names())
    except StagecacheError as error:
        yield _failure("service", error)
        return
    problems = []
    if systemd_files.SYSTEM_UNIT.is_file() and _needs(
        systemd_files.SYSTEM_UNIT.read_text()
    ) != _needs(wanted):
        message = f"The root or the files in {systemd_files.CREDENTIALS} are not those of the unit."
        problems.append((message, "Run `stagecache install-service` again."))
    if settings.allow.allows_nothing:
        hint = f"Add an [[allow]] rule, then run `systemctl reload {systemd_files.NAME}`."
        problems.append((f"{path} allows no source.", hint))
    if _shows_a_secret(path, settings):
        problems.append((f"{path} holds a secret that all may read.", f"Run `chmod o-r {path}`."))
    for message, hint in problems:
        yield Check("service", "warning", message, hint)
    if not problems:
        yield Check("service", "ok", f"{path} is valid.")


def _root(settings: Settings, status: Status | None) -> Check:
    path, kind = settings.root, file_system(settings.root)
    if is_network(kind):
        message = f"{path} is on a network file system ({kind})."
        return Check("root", "failed", message, _ELSEWHERE, "invalid_request")
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    if not nearest.is_dir() or not (settings.system or os.access(nearest, os.W_OK | os.X_OK)):
        message = f"{nearest} is no folder that you can write to."
        return Check("root", "failed", message, _ELSEWHERE, "invalid_request")
    return _space(path, kind, os.statvfs(nearest), status)


def _shared_root(status: Status) -> Check:
    """For a daemon that is reached over TCP."""
    message = f"{status.root}: {_usage(status)}."
    if os.path.isdir(status.root):
        return Check("root", "ok", message)
    hint = "Mount it here at that same path; read-only will do."
    return Check("root", "warning", f"{message} It is not visible on this machine.", hint)


def _space(path: Path, kind: str, disk: os.statvfs_result, status: Status | None) -> Check:
    free = disk.f_bavail * disk.f_frsize
    message = f"{path} is on {kind}, with {format_size(free)} free"
    message += f"; {_usage(status)}." if status else "."
    make_room = "Delete other files on that disk, or move the root to a larger one."
    inodes = disk.f_favail if disk.f_files else _FEW_INODES
    if not (free and inodes) or (status and not status.usage.quota):
        message += " There is no room for data." if inodes else " It is out of inodes."
        return Check("root", "failed", message, make_room, "no_space")
    if kind in ("tmpfs", "ramfs"):
        message += " That takes memory from the jobs, and is lost at a reboot."
        return Check("root", "warning", message, _ELSEWHERE)
    if inodes < _FEW_INODES:
        return Check("root", "warning", f"{message} Only {inodes:,} more files fit.", make_room)
    if (status.usage.quota if status else free) < _LITTLE_ROOM:
        return Check(
            "root", "warning", f"{message} That is little.", f"Raise max_size. {make_room}"
        )
    return Check("root", "ok", message)


def _usage(status: Status) -> str:
    return f"the cache uses {format_size(status.usage.used)} of {format_size(status.usage.quota)}"


def _shows_a_secret(config: Path, settings: Settings) -> bool:
    # The tokens can come from a variable or a file of their own instead.
    text = config.read_text("utf-8-sig")
    has_a_token = any(token and token in text for token in (settings.token, settings.cluster_token))
    has_a_secret = has_a_token or any(remote.secrets() for remote in settings.remotes.values())
    return has_a_secret and bool(config.stat().st_mode & 0o004)


def _needs(unit: str) -> list[str]:
    keys = ("ReadWritePaths=", "LoadCredential=")
    return [line for line in unit.splitlines() if line.startswith(keys)]


def _not_running() -> StagecacheError:
    return StagecacheError(
        "daemon_unavailable",
        "The system daemon is not running.",
        "`systemctl status stagecache` shows why, and `sudo systemctl start stagecache` starts "
        "it. Until then, --user gives you a daemon of your own.",
    )


def _reach(client: Daemon) -> Status:
    """Starts a user's daemon if need be. Unlike other commands, it waits for no restart."""
    if client.is_system:
        try:
            with socket.socket(socket.AF_UNIX) as line:
                line.setblocking(False)
                with layout.socket_address(client.settings.root) as address:
                    line.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            raise _not_running() from None
        except OSError:
            pass  # The call names it.
    return _within(_STATUS_SECONDS, lambda: client.call(Status, "GET", "/v1/status"))


def _describe(status: Status) -> Check:
    whose = "The system daemon" if status.system else "A user's daemon"
    message = f"{whose}, release {status.release}, pid {status.pid}, at {status.url}."
    if status.release == RELEASE:
        return Check("daemon", "ok", message)
    restart = "sudo systemctl restart stagecache" if status.system else "stagecache stop"
    hint = f"Upgrade the older. If that is the daemon, run `{restart}` afterwards."
    return Check("daemon", "warning", f"{message} This client is of release {RELEASE}.", hint)


def _probe(client: Daemon, source: str | None) -> Iterator[Check]:
    whose = "Your own" if client.is_own else "The daemon's own"
    try:
        if not client.is_local:
            yield Check("credentials", "ok", f"{whose}, as for every request over TCP.")
            if source is not None:
                hint = "Run doctor on the daemon's machine, or try `stagecache plan SOURCE`."
                yield Check("listing", "warning", "A source cannot be tried over TCP.", hint)
        elif source is None:
            places = ", ".join(_places(client)) or "none, unless the machine has a cloud role"
            yield Check("credentials", "ok", f"{whose}: {places}.")
        else:
            request = request_for(source, {})
            found = _within(_PROBE_SECONDS, lambda: client.call_as_user(Probe, "/probes", request))
            yield from _steps(found, whose)
    except StagecacheError as error:
        yield _failure("credentials" if source is None else "listing", error)


def _places(client: Daemon) -> list[str]:
    if client.is_own:
        return CredentialPlaces.of(Credentials.of_this_process(client.settings.remotes)).places
    return client.call(CredentialPlaces, "GET", "/private/credential-places").places


def _steps(found: Probe, whose: str) -> Iterator[Check]:
    at = f" at {found.endpoint}" if "://" in found.endpoint else ""
    outcomes = {
        "credentials": found.signed_in_as and f"{whose}: {found.signed_in_as}.",
        "listing": found.listed and f"It begins with {count(found.listed, 'file')}{at}.",
        "reading": found.read and f"The start of {found.read!r} can be read.",
    }
    stopped = False
    for name, outcome in outcomes.items():
        if outcome:
            yield Check(name, "ok", outcome)
        elif stopped:
            yield Check(name, "skipped", "That takes the step before.")
        elif found.error:
            yield _failure(name, found.error)
        else:
            hint = "Name a folder further down, or try `stagecache plan SOURCE`."
            yield Check(name, "warning", "It lists, but its first folders hold no file.", hint)
        stopped = not outcome


def _within(seconds: float, call: Callable[[], T]) -> T:
    """A daemon that hangs must not hang its diagnosis."""
    results: queue.SimpleQueue[T | StagecacheError] = queue.SimpleQueue()

    def attempt() -> None:
        try:
            results.put(call())
        except Exception as error:
            results.put(explain(error))

    threading.Thread(target=attempt, daemon=True).start()
    try:
        result = results.get(timeout=seconds)
    except queue.Empty:
        raise StagecacheError(
            "daemon_unavailable",
            f"The daemon gave no answer for {format_duration(seconds)}.",
            "Check that the root's disk responds and that the node has memory, then restart it.",
        ) from None
    if isinstance(result, StagecacheError):
        raise result
    return result
