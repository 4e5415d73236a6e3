"""Which cached dataset or version a TARGET on the command line means."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from stagecache.client.daemon import Daemon
from stagecache.core.credentials import Remote, without_remote
from stagecache.core.errors import StagecacheError, invalid
from stagecache.core.identity import dataset_id
from stagecache.core.inventory import Dataset
from stagecache.core.layout import VIEW_NAME, VIEWS
from stagecache.core.locations import Location, absolute, parse_location
from stagecache.core.mounts import is_within
from stagecache.core.options import VERSION_PATTERN, as_flags, expect_one_version, options_in


def all_datasets(daemon: Daemon, with_disk_use: bool = False) -> list[Dataset]:
    route = "/v1/datasets" if with_disk_use else "/v1/datasets?quick=true"
    return daemon.call(dict[str, list[Dataset]], "GET", route)["datasets"]


def matching(daemon: Daemon, target: str) -> dict[str, Dataset]:
    """By the id that routes take. A path or a version's id leaves only that version."""
    # A share that a cluster operation has left is not its source's data.
    every = all_datasets(daemon)
    datasets = [each for each in every if "share" not in each.options or each.id == target]
    source = parse_location(absolute(target))
    remotes = {} if daemon.is_system else daemon.settings.remotes
    if found := {d.id: d for d in datasets if target == d.id or _is_of(d, source, remotes)}:
        return found
    path = os.path.realpath(source.url) if source.scheme == "file" else ""
    # The system daemon may know a link only by where it leads.
    if daemon.is_system and (found := {d.id: d for d in datasets if d.source == path}):
        return found
    if view := re.search(rf"/{VIEWS}/\d+/{VIEW_NAME}", path):
        target = view[1]  # A writable view stands for its version.
    for dataset in every:
        for version in dataset.versions:
            if target == version.id or is_within(path, version.path):
                return {version.id: replace(dataset, versions=[version])}
    if target.startswith("v1-") and re.fullmatch(VERSION_PATTERN, target):
        versions = [(d, v) for d in datasets for v in d.versions if v.version.startswith(target)]
        expect_one_version(target, (version.version for _, version in versions))
        if versions:
            return {v.id: replace(dataset, versions=[v]) for dataset, v in versions}
    raise StagecacheError(
        "not_cached",
        f"Nothing in the cache matches {source.name if source.scheme != 'file' else target}.",
        "Give a source, an id, a version or a staged path, as `stagecache ls` shows them.",
    )


def _is_of(dataset: Dataset, source: Location, remotes: dict[str, Remote]) -> bool:
    """By id rather than by name, since a name hides the values of a query."""
    if "=***" in source.url:  # As `ls` shows it.
        return source.name == dataset.source
    endpoint = remotes[source.scheme].endpoint_url if source.scheme in remotes else None
    if endpoint and source.name != dataset.source and endpoint.rstrip("/") != dataset.endpoint:
        return False
    identity = without_remote(source.identity, remotes)
    return dataset.id == dataset_id(dataset.endpoint, identity, dataset.options) or (
        not source.secrets and source.name == dataset.source
    )


def one_matching(daemon: Daemon, target: str, prefer_whole: bool = False) -> str:
    """With `prefer_whole`, a source means all of its files rather than a choice of them."""
    found = matching(daemon, target)
    for narrowing in ({"sample"}, options_in("filter")) if prefer_whole else ():
        whole = [name for name, each in found.items() if each.options.keys().isdisjoint(narrowing)]
        if len(whole) == 1:
            return whole[0]
    if len(found) > 1:
        lines = [
            f"\n  {name}  {d.source} {d.endpoint} {as_flags(d.options)}".rstrip()
            for name, d in found.items()
        ]
        raise invalid(f"That is cached in several ways:{''.join(lines)}", "Give the id.")
    return next(iter(found))
