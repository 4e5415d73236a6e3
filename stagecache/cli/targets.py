"""Finding what a user means by a source, an id or a staged path."""

from __future__ import annotations

import json
import os
from dataclasses import replace

from stagecache.client.daemon import Daemon
from stagecache.errors import StagecacheError, invalid
from stagecache.location import absolute, parse_location
from stagecache.model import Dataset
from stagecache.mounts import is_within
from stagecache.remotes import Remote, without_remote


def all_datasets(daemon: Daemon) -> list[Dataset]:
    return daemon.call(dict[str, list[Dataset]], "GET", "/v1/datasets")["datasets"]


def matching(daemon: Daemon, target: str) -> dict[str, Dataset]:
    """By the id that routes take. A path or a version's id leaves only that version."""
    datasets = all_datasets(daemon)
    source = parse_location(absolute(target))
    if found := {d.id: d for d in datasets if target == d.id or source.name == d.source}:
        return found
    remotes = daemon.settings.remotes
    plain = without_remote(source.name, remotes)
    if found := {d.id: d for d in datasets if _is_other_name(d, plain, source.scheme, remotes)}:
        return found
    path = os.path.realpath(source.url) if source.scheme == "file" else ""
    for dataset in datasets:
        for version in dataset.versions:
            if target == version.id or is_within(path, version.path):
                return {version.id: replace(dataset, versions=[version])}
    raise StagecacheError(
        "not_cached",
        f"Nothing in the cache matches {source.name if source.scheme != 'file' else target}.",
        "Give a source, an id or a staged path, as `stagecache ls` shows them.",
    )


def _is_other_name(dataset: Dataset, plain: str, scheme: str, remotes: dict[str, Remote]) -> bool:
    """It was first staged through another remote, or through none."""
    endpoint = remotes[scheme].endpoint_url if scheme in remotes else None
    is_elsewhere = endpoint and endpoint.rstrip("/") != dataset.endpoint
    return not is_elsewhere and without_remote(dataset.source, remotes) == plain


def one_matching(daemon: Daemon, target: str) -> str:
    found = matching(daemon, target)
    if len(found) > 1:
        lines = [f"\n  {d.id}  {d.endpoint} {json.dumps(d.options)}" for d in found.values()]
        raise invalid(f"That source is cached in several ways:{''.join(lines)}", "Give the id.")
    return next(iter(found))
