"""What the daemon and a job's workers tell each other. File bytes never cross."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol

from zlib_ng import zlib_ng

from stagecache.config.settings import Settings
from stagecache.core.errors import StagecacheError
from stagecache.core.files import REMOTE_FILES, Fetched, Lines, Problem, RemoteFile
from stagecache.core.locations import Location
from stagecache.core.model import Notice, State
from stagecache.core.options import Options
from stagecache.core.streams import Terms
from stagecache.sources.peer import Peer
from stagecache.sources.protocol import Page
from stagecache.store.inspection import Damage
from stagecache.store.manifest import Cost, Header, Tree
from stagecache.store.streams import StreamFolder
from stagecache.store.workspace import Workspace

_FILES_PER_PAGE = 8192  # Of which each peer has one part, and sends it in one go.
_PAGES = Lines(Page)
ENOUGH_HELPERS = 4  # With these, the coordinator leaves ranges and tasks to them.


def helpers_among(workers: int) -> int:
    """How many it takes for that many workers to share the ranges and tasks."""
    return workers if workers >= ENOUGH_HELPERS else workers - 1


@dataclass(frozen=True)
class Document:
    peer: Peer
    digest: str


@dataclass(frozen=True)
class ClusterListing:
    """What a node has from the other nodes of a cluster operation."""

    listing: Document  # Held by its own session. It stands in for the source's.
    listed: float
    offers: tuple[Document, ...] = ()


@dataclass(frozen=True)
class StreamSpec:
    """Once its folder has a listing, that stands in for the source's."""

    folder: StreamFolder
    terms: Terms
    listed: float
    skips_cache: bool = False  # The cached version is more than its user may hold.


@dataclass(frozen=True)
class WindowNeeds:
    least: int  # Bytes, for one consumer.
    all: Cost  # With which nothing would have to pass through.
    files: int  # As listed.
    bytes: int


@dataclass(frozen=True)
class WindowUse:
    size: int
    on_disk: int
    surplus: int  # By which it could shrink, and still serve its consumers.


@dataclass(frozen=True)
class JobSpec:
    """One pass over a source: list it, and bring a workspace up to that listing."""

    location: Location
    options: Options
    settings: Settings
    workers: int
    dataset: str
    key: str  # Of the workspace. Datasets that differ only in their checks share it.
    endpoint: str
    origin: str  # Shared by every prefix of one place, so that their trees lend to each other.
    workspace: Workspace
    leftovers: list[Workspace]  # Of the same source, under other filters.
    siblings: list[Tree]  # Of this source and filter. They have its archives' logs and bad files.
    base: Tree | None  # The version that the result is compared with.
    has_lenders: bool = False  # The daemon may know trees that have some of the files.
    listed: float = 0.0  # When the listing began.
    sequence: int = 0
    repair: bool = False  # The base's manifest stands in for the listing.
    is_locked: bool = False  # The daemon has a lock's list of the files that are wanted.
    glob: str = ""  # The end of the source's name. The location's URL is the folder above it.
    is_pack: bool = False  # The source is a pack, and the tree is what it restores.
    pack: Location | None = None  # A pack that may have some of the source's files.
    cluster: ClusterListing | None = None
    stream: StreamSpec | None = None
    exposed: bool = False  # The caller could write through a hard link.
    dry_run: bool = False
    metered: bool = False  # Each read needs a permit.
    is_first_contact: bool = True  # Else the source has answered before, and deserves patience.
    mounts: tuple[str, ...] = ()
    clashes: frozenset[str] = frozenset()  # Files that share their name with a folder.
    suspects: frozenset[str] = frozenset()  # Files that must come from the source a second time.
    misdescribed: frozenset[str] = frozenset()  # Files that were not served as they were listed.
    settled: str | None = None  # If given, only a listing with this digest is fetched.


@dataclass
class PlanTotals:
    """What a pass has found so far."""

    step: Literal["listing", "listed", "linked"] = "listing"
    files: int = 0
    bytes: int = 0
    fetch_files: int = 0
    fetch_bytes: int = 0
    packed_files: int = 0  # Of those to fetch.
    unsized_files: int = 0  # Likewise. They count as empty.
    unmeasured_archives: int = 0
    present: Cost = field(default_factory=Cost)  # In the workspace already.
    missing: Cost = field(default_factory=Cost)  # Written by this pass.
    mount_cache: int = 0  # Bytes that a Drive mount takes on the same disk, outside the quota.
    borrowed: dict[str, Cost] = field(default_factory=dict)  # By the tree that lends it.
    copied: dict[str, Cost] = field(default_factory=dict)  # By the tree that must not be linked.
    mounts: tuple[str, ...] = ()


@dataclass
class TaskErrors:
    """What did not go as planned in a worker."""

    changed: list[RemoteFile] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    damaged_tars: list[str] = field(default_factory=list)  # Their files came from the source.
    peers: list[tuple[str, Notice]] = field(default_factory=list)  # By the name of each.
    reached: list[str] = field(default_factory=list)  # Where links and redirects led.

    def add(self, other: TaskErrors) -> None:
        for name, entries in vars(other).items():
            getattr(self, name).extend(entries)

    def warnings(self) -> list[Notice]:
        """Each once, though every worker has found out for itself."""
        of_peers = {(name, notice.code): notice for name, notice in self.peers}
        message = "The pack's {} is damaged; the source made up for it."
        return [of_peers[key] for key in sorted(of_peers)] + [
            Notice("pack_damaged", message.format(tar), tar) for tar in sorted({*self.damaged_tars})
        ]


def shrink(data: bytes) -> bytes:
    return zlib_ng.compress(data, 1)


def expand(data: bytes) -> bytes:
    return zlib_ng.decompress(data)


@dataclass(frozen=True)
class KeyRange:
    """The unit of work: files that follow each other in the order in which they are fetched."""

    lines: bytes  # Compressed, since a listing can run a million files ahead of the copy.
    requests: int
    size: int

    @classmethod
    def of(cls, files: list[RemoteFile]) -> KeyRange:
        packed = len([file for file in files if file.packed])  # These come many to a request.
        size = sum([file.size or 0 for file in files])
        return cls(shrink(REMOTE_FILES.encode_all(files)), len(files) - packed * 9 // 10, size)

    def __iter__(self) -> Iterator[RemoteFile]:
        return iter(REMOTE_FILES.decode_all(expand(self.lines)))


@dataclass(frozen=True)
class ShardFacts:
    """All None without a shard."""

    listing: str | None = None
    samples: int | None = None
    fewest_samples: int | None = None


@dataclass
class Sealed:
    """The workspace holds a whole tree with this header."""

    header: Header
    warnings: list[Notice]  # About this request rather than its tree.


@dataclass
class Unchanged:
    """The base is undamaged, and is what the source holds."""

    warnings: list[Notice]
    snapshot: str = ""  # A later one than the base's, which has the same files and warnings.


@dataclass
class Restart:
    """List again, knowing this."""

    is_pack: bool = False
    clashes: frozenset[str] = frozenset()
    suspects: frozenset[str] = frozenset()
    changed: list[RemoteFile] = field(default_factory=list)  # Not served as they were listed.
    because: StagecacheError | None = None  # The job's failure, if it keeps happening.


@dataclass
class Queued:
    """There is something to fetch, and the job must wait for its turn."""

    totals: PlanTotals


@dataclass
class Unsettled:
    """A mirror's listing is not the one that was seen before."""

    listing: str


class Unrepairable:
    """The base's version cannot be made again from its manifest."""


@dataclass
class NoRoom:
    """The data does not fit. A stream can still pass it through a window."""

    refusal: StagecacheError  # The job's failure, if there is no such way.
    lacking: Cost


@dataclass
class NeedsStaging:
    """A stream's lock wants earlier versions, which only a whole tree proves it may have."""

    refusal: StagecacheError  # The stream's failure, if its consumers have begun.


Unstreamed = NoRoom | NeedsStaging  # Only a stream's pass ends so.
Outcome = Sealed | Unchanged | Restart | Queued | Unsettled | Unrepairable | PlanTotals | Unstreamed
Grant = Literal["granted", "not yet", "queued"] | NoRoom


class Daemon(Protocol):
    """As a job's workers see it."""

    async def lock(self) -> bytearray:
        """It is too large to go to every helper with the JobSpec."""

    async def add_helper(self) -> bool:
        """If it does, the coordinator has been passed a connection to it."""

    async def reserve(self, totals: PlanTotals) -> Grant:
        """Ask for room to write all that is missing. Only a stream survives a refusal."""

    async def has_room(self, cost: Cost) -> bool:
        """Whether that much more is free, without an eviction."""

    async def extend(self, cost: Cost) -> None:
        """Reserve more space, or with negative figures give some back."""

    async def deleted(self, archive: Cost) -> None: ...

    async def permit(self, size: int) -> None:
        """Returns when that many bytes may be read."""

    async def show(self, state: State) -> None: ...

    async def throttled(self, seconds: float) -> None:
        """A request waits that long for the source's rate limit."""

    async def report(self, fetched: Fetched, from_source: bool) -> None: ...

    async def extracted(self, members: Fetched) -> None: ...

    async def inspected(self, tree: str, damage: Damage) -> None: ...

    async def lender_serials(self) -> list[str]:
        """Of all the trees. `lenders` gives those of them that may lend files to this job."""

    async def lenders(self, serials: list[str]) -> list[Tree]: ...

    async def linking_from(self, lenders: list[str], files: int) -> list[Tree]:
        """The trees, these among them, whose files get a new ctime and are worth a look first."""

    async def mark_untouched(self, trees: list[str], until: int) -> None: ...

    async def serving(self, samples: int, warnings: list[Notice]) -> None:
        """The coordinator now answers a stream's consumers."""


class WindowDaemon(Daemon, Protocol):
    async def size_for(self, needs: WindowNeeds) -> int:
        """Reserves a window, and returns its size."""

    async def swept(self, use: WindowUse) -> None:
        """Of what an earlier attempt left, only that much remains."""

    async def occupy(self, use: WindowUse) -> None: ...


@dataclass
class Recording:
    """A page's `more` names the folders that were not entered."""

    pages: list[bytes] = field(default_factory=list)
    is_pack: bool = False
    is_restored: bool = False  # A lock has chosen it, and the source holds something else.

    def add(self, page: Page) -> None:
        self.pages.append(shrink(_PAGES.encode(page)))

    def __iter__(self) -> Iterator[Page]:
        return (_PAGES.decode(expand(page)) for page in self.pages)


def join_pages(pages: list[Page], page: Page) -> list[Page]:
    """Add a page to the last of these, or if that is full to a new one."""
    last = pages[-1] if pages else None
    if not last or len(last.files) >= _FILES_PER_PAGE or last.single_file != page.single_file:
        pages.append(last := Page(single_file=page.single_file))
    last.files += page.files
    last.folders += page.folders
    last.problems += page.problems
    last.notices += page.notices
    last.more += page.more
    last.mounts = page.mounts or last.mounts
    return pages
