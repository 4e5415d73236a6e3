"""`view ls` and `view rm`."""

from __future__ import annotations

import os
from collections.abc import Sequence

import click

from stagecache.cli.common import json_flag, print_json, print_table, with_daemon
from stagecache.client.daemon import Daemon
from stagecache.client.progress import say
from stagecache.core.errors import StagecacheError
from stagecache.core.inventory import View
from stagecache.core.model import local_time
from stagecache.core.mounts import is_within
from stagecache.core.units import count, format_size


@click.group()
def view() -> None:
    """List and remove the views that --writable has made."""


@view.command()
@json_flag
@with_daemon
def ls(daemon: Daemon, as_json: bool) -> None:
    """List the writable views, and where their writes are."""
    from stagecache.client.views import all_views

    views = all_views(daemon)
    if as_json:
        return print_json({"views": views})
    if not views:
        return say("There are no writable views.")
    rows: list[Sequence[str] | str] = []
    for each in views:
        state = "in use" if each.in_use else "kept"
        facts = (each.kind, state, format_size(each.bytes), local_time(each.changed))
        rows += [(each.id, *facts, each.source), each.writes or each.path]
    return print_table(("ID", "KIND", "STATE", "SIZE", "CHANGED", "SOURCE"), rows)


@view.command()
@click.argument("targets", metavar="VIEW...", nargs=-1, required=True)
@json_flag
@with_daemon
def rm(daemon: Daemon, targets: tuple[str, ...], as_json: bool) -> None:
    """Delete views, with all that jobs wrote to them. VIEW is an id or a path."""
    from stagecache.client.views import all_views, remove

    views = all_views(daemon)
    chosen = [*{each.path: each for each in (_meant(views, t) for t in targets)}.values()]
    for each in chosen:
        remove(each)
    all_views(daemon)  # So that the daemon counts the room as free at once.
    if as_json:
        print_json({"views": chosen})
    else:
        say(f"Removed {count(len(chosen), 'view')}.")


def _meant(views: list[View], target: str) -> View:
    name = target.strip()
    path = os.path.realpath(name) if name else ""
    found = [each for each in views if name == each.id]
    found = found or [each for each in views if is_within(path, os.path.realpath(each.path))]
    if not found:
        raise StagecacheError(
            "not_cached",
            f"There is no view {target[:200]!r}.",
            "Give an id or a path, as `stagecache view ls` shows them.",
        )
    return found[0]


COMMANDS = [view]
