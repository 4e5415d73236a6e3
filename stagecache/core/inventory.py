"""The objects of the REST API that say what a cache holds. `stage` does not load them."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from stagecache.core.errors import ErrorInfo
from stagecache.core.model import (
    DaemonInfo,
    Lease,
    Notice,
    OutputFolder,
    Staging,
    Summary,
    Verified,
    Victim,
)

ChangeKind = Literal["added", "changed", "removed"]


@dataclass
class StreamStatus:
    """An open stream. It has a `mode` once its listing is fixed and its space is granted."""

    id: str
    source: str
    owner: str
    state: Literal["opening", "streaming", "cached", "failed"] = "opening"
    mode: Literal["fits", "window"] | None = None
    samples: int = 0
    files: int = 0
    bytes: int = 0
    window_bytes: int | None = None
    fetched_files: int = 0
    fetched_bytes: int = 0
    consumers: int = 0  # Epochs that are being read while it fetches.
    waited_seconds: float = 0.0  # For files, by all consumers together.
    error: ErrorInfo | None = None


@dataclass
class Fault:
    path: str
    reason: str


@dataclass
class Version:
    """One tree of a dataset. Routes that take a dataset's id take this `id` too."""

    id: str
    version: str
    path: str
    files: int
    bytes: int
    verified: Verified
    summary: Summary
    warnings: list[Notice]
    created: datetime
    validated: datetime
    used: datetime
    damaged: bool
    leases: list[Lease]
    bad_files: list[Fault] = field(default_factory=list)  # Skipped or kept; up to 100.
    bad_count: int = 0
    freed_bytes: int | None = None  # By evicting it alone.
    restored: bool = False  # A lock has brought it back. It never counts as current.


@dataclass
class Dataset:
    """A source under one set of options. Its current version comes first."""

    id: str
    source: str
    endpoint: str
    options: dict[str, Any]
    versions: list[Version]
    deleting: bool = False  # In the reply to an eviction: its files are not all deleted yet.
    disk_bytes: int | None = None  # Of all its versions, with each shared file once.
    freed_bytes: int | None = None  # By evicting them: without what other datasets share.


@dataclass
class Faults:
    """`bad` files came so from the source. `damaged` ones have changed on this disk since."""

    bad: list[Fault]
    damaged: list[Fault]


@dataclass
class Kept:
    """What a job wrote into a tree that has since been deleted. Only its owner removes it."""

    path: str
    dataset: str
    source: str
    files: int
    bytes: int
    owner: str
    written: datetime


@dataclass
class View:
    """A writable view of a version. `writes` is the folder that holds what jobs wrote to it."""

    id: str
    path: str
    dataset: str
    source: str
    version: str
    owner: str
    changed: datetime
    bytes: int  # What it counts for in the quota.
    kind: Literal["overlay", "reflink", "copy", "unfinished"] = "unfinished"
    writes: str | None = None
    in_use: bool = False


@dataclass
class Change:
    """A file that differs, or an empty folder, whose path ends in a slash."""

    path: str
    kind: ChangeKind
    old_size: int | None
    new_size: int | None


@dataclass
class ChangeTotals:
    """Counts of changes. `bytes` is how much the tree has grown, and can be negative."""

    added: int = 0
    changed: int = 0
    removed: int = 0
    bytes: int = 0


@dataclass
class Diff:
    """A page of the changes between two versions. Only the first has the `totals` of all."""

    old: str
    new: str
    changes: list[Change]
    next: str | None
    totals: ChangeTotals | None


@dataclass
class Pruned:
    """What was evicted, or would be. A shared file counts with the last tree that has it."""

    dry_run: bool
    evict: list[Victim]
    bytes: int
    held: int  # How many versions stay because they are held.
    deleting: bool = False


@dataclass
class Verification:
    """`repaired` is the clean tree's path, after a repair."""

    version: str
    path: str
    files: int
    bytes: int
    bad: list[Fault]
    also_damaged: list[str] = field(default_factory=list)  # Trees that share its files.
    repaired: str | None = None
    fetched_files: int = 0


@dataclass
class Mirror:
    """`every` and `settle` are seconds."""

    id: str
    source: str
    options: dict[str, Any]
    every: float
    settle: float
    from_config: bool
    state: Literal["refreshing", "settling", "fresh", "failed"] = "refreshing"
    dataset: str | None = None
    version: str | None = None
    path: str | None = None
    refreshed: datetime | None = None
    error: ErrorInfo | None = None
    owner: str | None = None


@dataclass
class Usage:
    """Bytes. `free` is what can still be written without evicting anything."""

    used: int
    quota: int
    free: int
    unfinished: int  # Of `used`: copies that no job is working on.
    deleting: int = 0  # Of `used`: what is evicted, and not yet deleted.


@dataclass
class Status(DaemonInfo):
    usage: Usage
    stagings: list[Staging]
    system: bool = False
    user: str | None = None  # The caller.
    admin: bool = False
    config: str | None = None
    streams: list[StreamStatus] = field(default_factory=list)
    outputs: list[OutputFolder] = field(default_factory=list)
    reload_error: ErrorInfo | None = None  # Why the last reload was refused. Only for an admin.
