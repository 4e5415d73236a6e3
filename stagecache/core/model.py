"""The objects of the REST API for stagings and jobs. `inventory.py` has the others."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal

from stagecache.core.errors import ErrorInfo

State = Literal[
    "queued", "listing", "copying", "extracting", "checking", "ready", "failed", "cancelled"
]
ENDED = ("ready", "failed", "cancelled")
SPARED = "another input of this job"  # Among the `held_by` of a no_space error.


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), timezone.utc)


def local_time(when: datetime) -> str:
    return when.astimezone().strftime("%Y-%m-%d %H:%M %Z")


@dataclass
class Notice:
    """A warning. `path` is set if it is about one file."""

    code: str
    message: str
    path: str | None = None


@dataclass
class Verified:
    """How many files were checked against what."""

    provider_checksum: int = 0
    user_checksum: int = 0
    size_only: int = 0


@dataclass
class Summary:
    """File counts, largest first. Each table has up to 20 rows, and "(other)" for the rest.

    Files at the top count under ".", and those without an extension under "(none)".
    """

    by_folder: dict[str, int] = field(default_factory=dict)
    by_type: dict[str, int] = field(default_factory=dict)


@dataclass
class Progress:
    """What is in place so far. Until `listed` is true, the totals may still grow."""

    files: int = 0
    bytes: int = 0
    listed: bool = False
    packed: int = 0  # Files that come, or came, out of a pack.


@dataclass
class LeaseTerm:
    id: str
    expires: datetime
    renewed: bool = False  # An earlier request took it.


@dataclass
class Waiting:
    """Why a staging makes no progress, and when it will go on."""

    reason: str
    until: datetime

    def __str__(self) -> str:
        return f"waiting until {self.until.astimezone():%H:%M:%S} for {self.reason}"


@dataclass
class Staging:
    """One request for a dataset."""

    id: str | None
    node: str
    source: str
    state: State = "queued"
    path: str | None = None
    dataset: str | None = None
    version: str | None = None
    listing: str | None = None
    samples: int | None = None  # Of a shard.
    fewest_samples: int | None = None  # Of the smallest shard.
    files: int = 0
    bytes: int = 0
    fetched_files: int = 0
    fetched_bytes: int = 0
    progress: Progress = field(default_factory=Progress)
    verified: Verified = field(default_factory=Verified)
    summary: Summary = field(default_factory=Summary)
    stale: bool = False
    warnings: list[Notice] = field(default_factory=list)
    lease: LeaseTerm | None = None
    error: ErrorInfo | None = None
    owner: str | None = None
    waiting: Waiting | None = None
    seconds: float | None = None  # From the request to its end.
    flags: str = ""  # The options that shape its tree, for people to read.


@dataclass
class StagingRequest:
    """What a staging asked for. Unless it is `complete`, the source lacks a secret or a list."""

    source: str
    options: dict[str, Any]
    complete: bool


@dataclass
class Lease:
    """A reason why a tree cannot be evicted. Only timed leases have an id and an end."""

    kind: Literal["timed", "process", "pin", "mirror", "staging"]
    id: str | None
    holder: str
    expires: datetime | None
    dataset: str
    version: str
    path: str
    user: str | None = None

    def __str__(self) -> str:
        if self.expires:
            return f"lease {self.id} of {self.holder} until {local_time(self.expires)}"
        wording = {"pin": "pinned by {}", "mirror": "mirror {}", "staging": "in use by {}"}
        process = f"{self.holder} of {self.user}" if self.user else self.holder
        return wording[self.kind].format(self.holder) if self.kind in wording else process


@dataclass
class File:
    path: str
    size: int
    blake3: str
    verified: str
    checked_against: str


@dataclass
class FilePage:
    """Pass `next` as `cursor` for the following page; it is null on the last."""

    version: str
    files: list[File]
    next: str | None


@dataclass
class Victim:
    """What would be evicted. An unfinished copy has no version."""

    source: str | None
    version: str | None
    path: str
    bytes: int


@dataclass
class Plan:
    """A dry run. If it does not fit, `reason` says why."""

    source: str
    dataset: str
    files: int
    bytes: int
    fetch_files: int
    fetch_bytes: int
    fits: bool
    evict: list[Victim]
    reason: ErrorInfo | None
    needed_bytes: int = 0  # On disk, beyond what is cached.
    unsized: int = 0  # Files and archives that may take more, and then may not fit after all.


@dataclass
class DaemonInfo:
    """The content of daemon.json."""

    pid: int
    release: str
    root: str
    url: str
    socket: str
    token_file: str


@dataclass
class OutputFolder:
    """An output's folder on this node. Only one that is `sent` can be evicted."""

    id: str
    dest: str
    path: str
    state: Literal["in_use", "unsent", "sent"] = "unsent"
    files: int = 0
    bytes: int = 0
    reserved_bytes: int = 0  # Beyond `bytes`.
    unsent_files: int = 0
    unsent_bytes: int = 0
    kept_files: int = 0  # Kept back as possibly unfinished, in `path` or in `set_aside`.
    set_aside: str | None = None
    error: ErrorInfo | None = None


@dataclass
class Health:
    status: str
    release: str
    protocol: int


@dataclass
class Refusal:
    error: ErrorInfo
