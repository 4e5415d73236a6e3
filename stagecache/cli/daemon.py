"""Commands on the daemon itself: running it, watching it, installing it and checking it."""

from __future__ import annotations

import functools
import os
import socket
import textwrap
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

import click

from stagecache.cli.common import (
    json_flag,
    print_json,
    print_table,
    print_text,
    settings_flags,
    user_flag,
    with_daemon,
)
from stagecache.cli.outputs import print_outputs
from stagecache.client.daemon import Daemon, expect_unix
from stagecache.client.dashboard import dashboard_link, loopback_port
from stagecache.client.progress import say
from stagecache.config.settings import load_daemon_settings
from stagecache.core.errors import explain, invalid
from stagecache.core.inventory import Status, StreamStatus
from stagecache.core.layout import DATA
from stagecache.core.model import Staging
from stagecache.core.units import format_size


@click.command()
@click.argument("name", metavar="[ID]", required=False)
@json_flag
@with_daemon
def status(daemon: Daemon, name: str | None, as_json: bool) -> None:
    """Show the daemon and its stagings, or one staging. Starts yours if none runs."""
    if name:
        staging = daemon.call(Staging, "GET", _route(name))
        return print_json(staging) if as_json else _print_stagings([staging], in_full=True)
    found = daemon.call(Status, "GET", "/v1/status")
    if as_json:
        return print_json(found)
    used, quota = format_size(found.usage.used), format_size(found.usage.quota)
    kind = f" (system daemon; you are {found.user}{', an admin' * found.admin})" * found.system
    print_text(f"stagecache {found.release}{kind}, pid {found.pid}, at {found.url}")
    print_text(f"{found.root}: {used} used of {quota}")
    if error := found.reload_error:
        print_text(f"Not reloaded; the old config stays in force. {error.message} {error.hint}")
    if deleting := found.usage.deleting:
        print_text(f"{format_size(deleting)} is evicted, and still being deleted.")
    if unfinished := found.usage.unfinished:
        print_text(
            f"{format_size(unfinished)} of that is unfinished copies, which go first when room is "
            "needed; `stagecache evict SOURCE` deletes one."
        )
    if found.streams:
        _print_streams(found.streams, found.system)
    if found.outputs:
        print_outputs(found.outputs, with_names=False)
    return _print_stagings(found.stagings, False, found.system) if found.stagings else None


def _print_streams(streams: list[StreamStatus], shared: bool) -> None:
    rows: list[Sequence[str] | str] = []
    for stream in streams:
        mode = (
            f"window of {format_size(stream.window_bytes)}" if stream.window_bytes else stream.mode
        )
        figures = (f"{stream.samples:,}", format_size(stream.fetched_bytes))
        owner = [stream.owner] * shared
        rows.append((stream.id[-12:], *owner, stream.state, mode or "", *figures, stream.source))
        rows += [stream.error.message] if stream.error else []
    print_table(
        ("STREAM", *["USER"] * shared, "STATE", "MODE", "SAMPLES", "FETCHED", "SOURCE"), rows
    )


def _print_stagings(stagings: list[Staging], in_full: bool, shared: bool = False) -> None:
    rows: list[Sequence[str] | str] = []
    for staging in stagings:
        files = f"{staging.progress.files:,}/{staging.files:,}"
        size = f"{format_size(staging.progress.bytes)}/{format_size(staging.bytes)}"
        owner = [staging.owner or ""] * shared
        source = f"{staging.source} {staging.flags}".rstrip()
        rows.append((staging.id or "", *owner, staging.state, files, size, source))
        rows += [str(staging.waiting)] if staging.waiting else []
        if in_full or staging.state == "queued":
            rows += [staging.path] if staging.path else []
            rows += [f"Warning: {warning.message}" for warning in staging.warnings]
        if staging.error and (in_full or staging.state == "failed"):
            rows += [staging.error.message, *([staging.error.hint] if in_full else [])]
    print_table(("ID", *["USER"] * shared, "STATE", "FILES", "SIZE", "SOURCE"), rows)


@click.command()
@click.argument("name", metavar="ID")
@json_flag
@with_daemon
def cancel(daemon: Daemon, name: str, as_json: bool) -> None:
    """Cancel a staging, and its transfer if no other wants it. What was fetched is kept."""
    staging = daemon.call(Staging, "DELETE", _route(name))
    if as_json:
        print_json(staging)
    elif staging.state == "cancelled":
        say(f"Cancelled the staging of {staging.source}.")
    else:
        say(f"The staging of {staging.source} had ended already: it is {staging.state}.")


def _route(name: str) -> str:
    if not name or "/" in name:
        raise invalid("That is not a staging's id.", "`stagecache status` lists the ids.")
    return f"/v1/stagings/{quote(name, '', errors='replace')}"


@click.command()
@click.option("--listen", metavar="HOST:PORT", help="Default: a free port on 127.0.0.1.")
@click.option("--max-size", metavar="SIZE", help="The quota, such as 500GB or 80%.")
@click.option("--bandwidth-limit", metavar="RATE", help="For the whole node, such as 100MB/s.")
@click.option("--system", is_flag=True, help="Serve all users, from the config's allow list.")
@click.option("--user", is_flag=True, help="Serve yourself alone, as is the default.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="Default: text.")
@settings_flags
def serve(config: str | None, system: bool, user: bool, **flags: str | None) -> None:
    """Run the daemon in the foreground. SIGHUP has it reread its config."""
    expect_unix()
    if system and user:
        raise invalid("A daemon is the system's or a user's.", "Drop --system or --user.")
    read = functools.partial(load_daemon_settings, config, system, **flags)
    settings = read()

    from stagecache.client.spawn import certificates_for_the_daemon
    from stagecache.daemon import process
    from stagecache.store.disk import Disk

    os.environ.update(certificates_for_the_daemon())
    try:
        process.serve(settings, Disk(), reread=read)
    except OSError as error:
        raise explain(error) from None


@click.command()
@with_daemon
def stop(daemon: Daemon) -> None:
    """Stop the daemon. Leases stay in force, and unfinished stagings can be resumed."""
    say("Stopped." if daemon.stop() else "No daemon is running.")

    from stagecache.store.readonly import protected_trees

    if trees := sorted(protected_trees(str(daemon.settings.root))):
        say("These held trees are still mounted read-only, so the root cannot be deleted yet:")
        for tree in trees:
            say(f"  {tree}/{DATA}")
        say(
            "`stagecache ls` shows what holds each. End its jobs, run `stagecache release --all "
            "PATH` or `stagecache unpin PATH`, then stop again."
        )


@click.command()
@json_flag
@with_daemon
def dashboard(daemon: Daemon, as_json: bool) -> None:
    """Print a link that signs a browser in to the dashboard. Whoever has it acts as you."""
    link = dashboard_link(daemon)
    if as_json:
        return print_json({"url": link})
    if port := loopback_port(link):
        address = urlsplit(link).netloc
        say(f"From another machine, first run: ssh -N -L {port}:{address} {socket.gethostname()}")
    return print_text(link)


@click.command("install-service")
@click.option("--user", is_flag=True, help="Your own daemon, under your own systemd.")
@click.option("--root", metavar="DIR", help="The cache folder. Default: /var/cache/stagecache.")
@click.option("--no-start", is_flag=True, help="Only write the files, as for a node's image.")
@click.option("--dry-run", is_flag=True, help="Print the files, and change nothing.")
def install_service(user: bool, root: str | None, no_start: bool, dry_run: bool) -> None:
    """Run the daemon under systemd, for everyone on this node.

    Run it again after an upgrade, or after changing the root or adding credentials.
    """
    expect_unix()

    from stagecache.cli.installation import SystemInstallation, UserInstallation

    installation = (UserInstallation if user else SystemInstallation)(root, start=not no_start)
    if dry_run:
        installation.describe()
    else:
        installation.carry_out()


@click.command()
@click.argument("source", required=False)
@json_flag
@settings_flags
@user_flag
def doctor(
    source: str | None, as_json: bool, root: str | None, config: str | None, user: bool
) -> int:
    """Check the config, the daemon, the root and the credentials, and try SOURCE.

    It lists only the start of SOURCE, and reads a few bytes of one file.
    """
    from stagecache.cli.doctor import diagnose

    checks = []
    for check in diagnose(source, config, {"root": root, "user": user or None}):
        checks.append(check)
        if not as_json:
            label = f"{check.result.upper() if check.hint else check.result:9}{check.name:13}"
            text = f"{check.message}\nFix: {check.hint}" if check.hint else check.message
            print_text(label + textwrap.indent(text, " " * len(label)).lstrip())
    failed = any(check.result == "failed" for check in checks)
    if as_json:
        print_json({"ok": not failed, "checks": checks})
    return int(failed)


COMMANDS = [status, cancel, serve, stop, dashboard, install_service, doctor]
