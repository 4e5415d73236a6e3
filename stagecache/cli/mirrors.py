"""`mirror add`, `mirror rm` and `mirror ls`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from stagecache.cli.common import (
    json_flag,
    option_flags,
    print_json,
    print_table,
    with_daemon,
)
from stagecache.client.daemon import Daemon
from stagecache.client.progress import say
from stagecache.client.requests import request_for
from stagecache.core.errors import StagecacheError, invalid
from stagecache.core.inventory import Mirror
from stagecache.core.locations import absolute, parse_location
from stagecache.core.model import local_time
from stagecache.core.options import MIRROR_OPTIONS, as_flags
from stagecache.core.units import format_duration


@click.group()
def mirror() -> None:
    """Keep a source staged and fresh in the background."""


@mirror.command()
@click.argument("source")
@option_flags(MIRROR_OPTIONS)
@json_flag
@with_daemon
def add(daemon: Daemon, source: str, as_json: bool, **flags: Any) -> None:
    """Mirror SOURCE, with the daemon's own credentials. Prints the mirror's id."""
    added = daemon.call_as_user(Mirror, "/mirrors", request_for(source, flags))
    if as_json:
        print_json(added)
    else:
        say(f"Mirroring {added.source}; `stagecache mirror ls` shows how it goes.")
        print(added.id)


@mirror.command()
@click.argument("target")
@json_flag
@with_daemon
def rm(daemon: Daemon, target: str, as_json: bool) -> None:
    """Stop mirroring TARGET, an id or a source. Its data stays cached."""
    source = parse_location(absolute(target)).name
    found = [m for m in _mirrors(daemon) if target == m.id or source == m.source]
    if not found:
        raise StagecacheError(
            "not_cached", "No mirror matches.", "`stagecache mirror ls` lists them."
        )
    if len(found) > 1:
        raise invalid(f"{source} has several mirrors.", "Give an id from `stagecache mirror ls`.")
    removed = daemon.call(Mirror, "DELETE", f"/v1/mirrors/{found[0].id}")
    if as_json:
        print_json(removed)
    else:
        say(f"No longer mirroring {removed.source}.")


@mirror.command()
@json_flag
@with_daemon
def ls(daemon: Daemon, as_json: bool) -> None:
    """List the mirrors."""
    mirrors = _mirrors(daemon)
    if as_json:
        return print_json({"mirrors": mirrors})
    if not mirrors:
        return say("There are no mirrors.")
    rows: list[Sequence[str] | str] = []
    for one in mirrors:
        refreshed = local_time(one.refreshed) if one.refreshed else "not yet"
        source = f"{one.source} {as_flags(one.options)}"
        rows.append((one.id, one.state, format_duration(one.every), refreshed, source))
        rows += [one.path] if one.path else []
        rows += [one.error.message, one.error.hint] if one.error else []
    return print_table(("ID", "STATE", "EVERY", "REFRESHED", "SOURCE"), rows)


def _mirrors(daemon: Daemon) -> list[Mirror]:
    return daemon.call(dict[str, list[Mirror]], "GET", "/v1/mirrors")["mirrors"]


COMMANDS = [mirror]
