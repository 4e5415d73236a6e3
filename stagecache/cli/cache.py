"""Commands on what is cached: `ls`, `files`, `verify`, `pin`, `unpin`, `evict` and `release`."""

from __future__ import annotations

import re
import shlex
import sys
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

import click

from stagecache.cli.common import (
    json_flag,
    print_json,
    print_table,
    print_text,
    with_daemon,
)
from stagecache.cli.targets import all_datasets, matching, one_matching
from stagecache.client.daemon import Daemon
from stagecache.client.progress import say
from stagecache.client.requests import files_of, in_order, request_for
from stagecache.core.errors import StagecacheError, invalid
from stagecache.core.inventory import Dataset, Kept, Status, Verification, Version, View
from stagecache.core.locations import URL_LIST
from stagecache.core.model import Lease, local_time
from stagecache.core.options import as_flags
from stagecache.core.units import count, format_size

_MOST_FAULTS_SHOWN = 50
DELETING = (
    "The files are being deleted: `stagecache status` shows what is left. "
    "Any that a job wrote are kept, and `stagecache ls` will then say where."
)


@click.command()
@json_flag
@with_daemon
def ls(daemon: Daemon, as_json: bool) -> None:
    """List the cached datasets, and who holds them until when."""
    datasets, kept = all_datasets(daemon, with_disk_use=True), _kept(daemon)
    if as_json:
        return print_json({"datasets": datasets, "kept": kept})
    if datasets:
        _print_datasets(datasets)
    else:
        say("The cache is empty.")
    for each in kept:
        print_text(_describe_kept(each))
    if views := daemon.call(dict[str, list[View]], "GET", "/v1/views")["views"]:
        size = format_size(sum(each.bytes for each in views))
        print_text(f"{size} in {count(len(views), 'writable view')}: see `stagecache view ls`.")
    return None


def _kept(daemon: Daemon) -> list[Kept]:
    return daemon.call(dict[str, list[Kept]], "GET", "/v1/kept")["kept"]


def _describe_kept(kept: Kept) -> str:
    return (
        f"Kept until you remove it: {kept.path}, with {count(kept.files, 'file')} "
        f"({format_size(kept.bytes)}) that {kept.owner} wrote into {kept.source or 'a tree'}."
    )


def _name_kept(daemon: Daemon, name: str) -> None:
    """`name` is the id of a dataset, or of one of its versions."""
    for kept in _kept(daemon):
        if name.startswith(kept.dataset):
            say(_describe_kept(kept))


def state_of(version: Version, dataset: Dataset) -> str:
    state = "current" if version is dataset.versions[0] else "superseded"
    return "damaged" if version.damaged else "restored" if version.restored else state


def _print_datasets(datasets: list[Dataset]) -> None:
    rows: list[Sequence[str] | str] = []
    for dataset in datasets:
        for version in dataset.versions:
            state, date = state_of(version, dataset), local_time(version.created)
            size = (f"{version.files:,}", format_size(version.bytes))
            source = f"{dataset.source} {as_flags(dataset.options)}"
            rows.append((dataset.id, version.version[:15], state, date, *size, source))
            rows += [version.path, *(f"held: {lease}" for lease in version.leases)]
        if len(dataset.versions) > 1 and dataset.disk_bytes is not None:
            rows.append(
                f"{len(dataset.versions)} versions: {format_size(dataset.disk_bytes)} on disk"
            )
    print_table(("ID", "VERSION", "STATE", "STAGED", "FILES", "SIZE", "SOURCE"), rows)


@click.command()
@click.argument("target")
@click.argument("pattern", nargs=-1)
@click.option("--shuffle", is_flag=True, help="In a random order.")
@click.option("--seed", type=int, help="The same order each time, as in Python.")
@click.option("--b3sum", is_flag=True, help="With hashes, for `b3sum -c` in the staged folder.")
@json_flag
@with_daemon
def files(
    daemon: Daemon, target: str, pattern: tuple[str, ...], as_json: bool, b3sum: bool, **order: Any
) -> None:
    """List the files of TARGET: a source, an id or a staged path."""
    if order["seed"] is not None and not order["shuffle"]:
        raise invalid("--seed does nothing by itself.", "Add --shuffle.")
    listed = files_of(daemon, one_matching(daemon, target, prefer_whole=True), pattern)
    if as_json:
        return print_json({"files": in_order(listed, **order)})
    if b3sum:
        from stagecache.formats.checksum_lists import export_line

        lines = (export_line(file.path, file.blake3).removesuffix("\n") for file in listed)
    else:
        lines = (file.path for file in listed)
    ordered = in_order(lines, **order)
    if pattern and not ordered:
        say(f"No file matches {shlex.join(pattern)}. Patterns are case-sensitive.")
    for line in ordered:
        (print_text if sys.stdout.isatty() else print)(line)
    return None


@click.command()
@click.argument("target")
@click.option("--repair", is_flag=True, help="Fetch what is bad again, into a clean tree.")
@json_flag
@with_daemon
def verify(daemon: Daemon, target: str, repair: bool, as_json: bool) -> int:
    """Reread every byte of TARGET against its manifest. Exits 1 if damage remains."""
    name = one_matching(daemon, target, prefer_whole=True)
    copies = matching(daemon, target)
    report = daemon.call_as_user(Verification, f"/datasets/{name}/verify?repair={repair}")
    if as_json:
        print_json(report)
    elif not report.bad:
        print_text(f"Intact: {count(report.files, 'file')}, {format_size(report.bytes)}.")
    else:
        print_text(f"{report.path} differs from its manifest in {count(len(report.bad), 'item')}:")
        for fault in report.bad[:_MOST_FAULTS_SHOWN]:
            print_text(f"  {fault.path!r}: {fault.reason}")
        for other in report.also_damaged:
            print_text(f"This tree shares files with it, and is damaged too: {other}")
        if report.repaired:
            fetched = count(report.fetched_files, "file")
            print_text(f"Fetched {fetched} again. The clean tree is {report.repaired}")
            if report.repaired != report.path:
                print_text(f"{report.path} is held, so it stays as it is: release or unpin it.")
        else:
            print_text("`stagecache verify --repair`, or the next request, makes a clean tree.")
    for other, dataset in copies.items():
        if other != name:
            flags = as_flags(dataset.options) or "no options"
            say(f"Not checked: the copy with {flags}. For that, run `stagecache verify {other}`.")
    if report.repaired:
        _name_kept(daemon, name)
    return 1 if report.bad and not report.repaired else 0


def _change(daemon: Daemon, method: str, route: str, done: str, as_json: bool) -> None:
    dataset = daemon.call(Dataset, method, f"/v1/datasets/{route}")
    if as_json:
        print_json(dataset)
    else:
        say(f"{done} {dataset.source}.")


@click.command()
@click.argument("target")
@json_flag
@with_daemon
def pin(daemon: Daemon, target: str, as_json: bool) -> None:
    """Hold TARGET until it is unpinned. A path means that version; otherwise the current."""
    _change(daemon, "PUT", f"{one_matching(daemon, target)}/pin", "Pinned", as_json)


@click.command()
@click.argument("target")
@click.option("--holder", default="", metavar="USER", help="As an admin, remove this user's pins.")
@click.option("--all", "every", is_flag=True, help="As an admin, remove everyone's pins.")
@json_flag
@with_daemon
def unpin(daemon: Daemon, target: str, holder: str, every: bool, as_json: bool) -> None:
    """Remove your pins of TARGET."""
    whose = urlencode({"holder": holder, "all": every})
    _change(daemon, "DELETE", f"{one_matching(daemon, target)}/pin?{whose}", "Unpinned", as_json)


@click.command()
@click.argument("target")
@click.option("--wait", is_flag=True, help="Until all that is evicted has been deleted.")
@json_flag
@with_daemon
def evict(daemon: Daemon, target: str, wait: bool, as_json: bool) -> None:
    """Delete TARGET unless it is held. A path means one version; otherwise all go."""
    try:
        name = one_matching(daemon, target)
    except StagecacheError as error:
        if error.code != "not_cached" or not _abandon(daemon, target):
            raise
        if wait:
            wait_for_deleting(daemon)
        return print_json({"versions": []}) if as_json else say("Evicted its unfinished copy.")
    dataset = daemon.call(Dataset, "DELETE", f"/v1/datasets/{name}")
    if wait:
        wait_for_deleting(daemon)
        dataset.deleting = False
    print_json(dataset) if as_json else say(f"Evicted {dataset.source}.")
    if dataset.deleting:
        say(DELETING)
    return _name_kept(daemon, name)


def wait_for_deleting(daemon: Daemon) -> None:
    while daemon.call(Status, "GET", "/v1/status").usage.deleting:
        time.sleep(0.2)


def _abandon(daemon: Daemon, source: str) -> bool:
    if not daemon.is_local:
        return False
    try:
        gone = daemon.call_as_user(dict[str, int], "/abandon", request_for(source, {}))
    except StagecacheError as error:
        # A mistyped id, say, which counts as a local path; or a list of URLs that is gone.
        if error.code == "not_allowed" or source.startswith(URL_LIST):
            return False
        raise
    return gone["abandoned"] > 0


@click.command()
@click.argument("target")
@click.option("--all", "every", is_flag=True, help="Release every timed lease on TARGET.")
@json_flag
@with_daemon
def release(daemon: Daemon, target: str, every: bool, as_json: bool) -> None:
    """End a timed lease. TARGET is its id, a source, a dataset's id or a staged path."""
    names = _leases_meant(daemon, target, every)
    released = [daemon.call(Lease, "DELETE", f"/v1/leases/{name}") for name in names]
    if as_json:
        print_json({"leases": released})
    else:
        say(f"Released {count(len(released), 'lease')}.")


def _leases_meant(daemon: Daemon, target: str, every: bool) -> list[str]:
    try:
        datasets = matching(daemon, target).values()
    except StagecacheError as error:
        if error.code == "not_cached" and re.fullmatch("[0-9a-f]{12}", target):
            return [target]
        raise
    leases = [lease for d in datasets for version in d.versions for lease in version.leases]
    timed = [lease for lease in leases if lease.id]
    if not daemon.is_own:
        me = daemon.call(Status, "GET", "/v1/status")
        own = [lease for lease in timed if lease.holder == me.user]
        timed = own if own and not (every and me.admin) else timed
    if len(timed) > 1 and not every:
        lines = "".join(f"\n  {lease}, on dataset {lease.dataset}" for lease in timed)
        raise invalid(
            f"There are {len(timed)} leases on it, and other jobs may rely on some:{lines}",
            "Give the id of one, or pass --all.",
        )
    for lease in leases:
        if lease not in timed:
            say(f"Still held: {lease}.")
    return [lease.id or "" for lease in timed]


COMMANDS = [ls, files, verify, pin, unpin, evict, release]
