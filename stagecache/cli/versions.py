"""Commands on a dataset's versions: `log`, `diff` and `prune`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from urllib.parse import urlencode

import click
import msgspec

from stagecache.cli.cache import DELETING, state_of, wait_for_deleting
from stagecache.cli.common import (
    json_flag,
    print_json,
    print_table,
    print_text,
    print_victims,
    with_daemon,
)
from stagecache.cli.targets import all_datasets, one_matching
from stagecache.client.daemon import Daemon
from stagecache.client.progress import say
from stagecache.core.inventory import Change, Dataset, Diff, Pruned
from stagecache.core.model import local_time
from stagecache.core.options import VERSION_PATTERN, as_flags
from stagecache.core.units import count, format_size

_CHANGES_IN_A_PAGE = 10_000


def _dataset_of(name: str) -> str:
    """A version's id begins with its dataset's."""
    return name.partition("-")[0]


@click.command()
@click.argument("target")
@json_flag
@with_daemon
def log(daemon: Daemon, target: str, as_json: bool) -> None:
    """List the cached versions of TARGET, the current one first, and what holds each."""
    name = _dataset_of(one_matching(daemon, target, prefer_whole=True))
    dataset = daemon.call(Dataset, "GET", f"/v1/datasets/{name}")
    if as_json:
        return print_json(dataset)
    print_text(f"{dataset.id}  {dataset.source} {as_flags(dataset.options)}".rstrip())
    rows: list[Sequence[str] | str] = []
    for version in dataset.versions:
        dates = map(local_time, (version.created, version.used))
        size = (f"{version.files:,}", format_size(version.bytes))
        rows.append((version.version[:15], state_of(version, dataset), *dates, *size))
        rows += [version.path, *(f"held: {lease}" for lease in version.leases)]
    return print_table(("VERSION", "STATE", "STAGED", "USED", "FILES", "SIZE"), rows)


@click.command()
@click.argument("target")
@click.argument("old", required=False)
@click.argument("new", required=False)
@json_flag
@with_daemon
def diff(daemon: Daemon, target: str, old: str | None, new: str | None, as_json: bool) -> None:
    """List the files that were added (A), changed (M) or removed (D) between two versions.

    \b
      stagecache diff TARGET          from the version before to the current one
      stagecache diff TARGET OLD NEW  between two of its versions; NEW is optional
      stagecache diff TARGET OTHER    from one path, version or dataset to another
    """
    name = one_matching(daemon, target, prefer_whole=True)
    if old is not None and new is None:
        is_its_version = name == _dataset_of(name) and re.fullmatch(VERSION_PATTERN, old)
        if not is_its_version or old in (each.id for each in all_datasets(daemon)):
            old, name = name, one_matching(daemon, old)
    pages = _pages(daemon, name, {"old": old, "new": new})
    first = next(pages)
    changes = (change for page in chain([first], pages) for change in page.changes)
    if as_json:
        return _print_as_json(first, changes)
    for change in changes:
        print_text(_describe(change))
    totals = first.totals
    assert totals
    say(
        f"From {first.old[:15]} to {first.new[:15]}: {totals.added:,} added, {totals.changed:,} "
        f"changed, {totals.removed:,} removed; {'+' * (totals.bytes >= 0)}"
        f"{format_size(totals.bytes)}."
    )
    return None


def _pages(daemon: Daemon, name: str, versions: dict[str, str | None]) -> Iterator[Diff]:
    query = {key: value for key, value in versions.items() if value is not None}
    while True:
        asked = urlencode(query | {"limit": _CHANGES_IN_A_PAGE}, errors="replace")
        yield (page := daemon.call(Diff, "GET", f"/v1/datasets/{name}/diff?{asked}"))
        if page.next is None:
            return
        query = {"cursor": page.next}


def _describe(change: Change) -> str:
    letter = {"added": "A", "changed": "M", "removed": "D"}[change.kind]
    return f"{letter} {change.path}".replace("\n", "\\n")


def _print_as_json(first: Diff, changes: Iterator[Change]) -> None:
    """As they come, since there can be millions."""
    head = msgspec.to_builtins({"old": first.old, "new": first.new, "totals": first.totals})
    print(f'{json.dumps(head)[:-1]}, "changes": [', end="")
    for number, change in enumerate(changes):
        print(f"{',' * bool(number)}\n  {json.dumps(vars(change))}", end="")
    print("\n]}")


@click.command()
@click.argument("target", required=False)
@click.option("--dry-run", "--dry_run", is_flag=True, help="Only say what would go.")
@click.option("--keep-current", "--keep_current", is_flag=True, help="Keep current versions.")
@click.option("--wait", is_flag=True, help="Until all that is evicted has been deleted.")
@json_flag
@with_daemon
def prune(daemon: Daemon, target: str | None, wait: bool, as_json: bool, **query: bool) -> None:
    """Evict every version that nothing holds, and unfinished copies. Or only TARGET's versions."""
    only = {} if target is None else {"dataset": one_matching(daemon, target)}
    pruned = daemon.call(Pruned, "POST", f"/v1/prune?{urlencode(query | only)}")
    if wait and pruned.deleting:
        wait_for_deleting(daemon)
        pruned.deleting = False
    if as_json:
        return print_json(pruned)
    if pruned.evict:
        print_text(f"{'Would free' if pruned.dry_run else 'Freed'} {format_size(pruned.bytes)}:")
        print_victims(pruned.evict)
    else:
        print_text("There is nothing to prune.")
    if pruned.held:
        say(f"Left {count(pruned.held, 'held version')}: `stagecache ls` shows what holds each.")
    return say(DELETING) if pruned.deleting else None


COMMANDS = [log, diff, prune]
