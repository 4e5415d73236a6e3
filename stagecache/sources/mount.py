"""Local folders and mounts: NFS, Lustre, FUSE. Any system call here may hang, or fail a while."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from stagecache.allow_list import leads_outside, stray
from stagecache.drive_links import on_drive_mount
from stagecache.errors import StagecacheError, invalid
from stagecache.files import Problem, RemoteFile
from stagecache.mounts import file_system, is_within, mount_point, mount_table
from stagecache.sources.fenced_paths import Stray, expect_inside, opened
from stagecache.sources.protocol import (
    THE_SOURCE_ITSELF,
    Concurrency,
    Context,
    Cursor,
    Page,
    Proof,
    Sink,
    Unusable,
    changed,
    join,
    unreachable,
)
from stagecache.sources.stamps import outwait
from stagecache.sources.threads import Threads

T = TypeVar("T")

_NAMES_PER_PAGE = 64
_READ_SIZE = 1 << 20
_GONE = (errno.ENOENT, errno.ENOTDIR)
_DENIED = (errno.EACCES, errno.EPERM)
_NATIVE_DOCUMENTS = (
    *(".gdoc", ".gsheet", ".gslides", ".gdraw", ".gform", ".gmap", ".gsite", ".gjam"),
    *(".gscript", ".gtable", ".glink", ".gnote", ".gvid"),
)


@dataclass(frozen=True)
class MountConnector:
    path: str

    def endpoint(self) -> str:
        return ""

    def sign_in(self, context: Context, rejected: bool) -> MountAccess:
        if (inside := on_drive_mount(self.path)) is not None:
            from stagecache.sources.drive_mount import DriveMountAccess

            return DriveMountAccess(self.path, context, inside)
        if file_system(self.path).startswith("fuse"):
            return FuseAccess(self.path, context)
        return MountAccess(self.path, context)


@dataclass(frozen=True)
class MountAccess:
    path: str
    context: Context

    concurrency = Concurrency(16, 128)

    def open(self) -> MountSource:
        return MountSource(self)


@dataclass(frozen=True)
class FuseAccess(MountAccess):
    """The kernel tells a FUSE process of closed files in the background, twelve at a time. With
    more readers than that process keeps up with, it runs out of descriptors.
    """

    concurrency = Concurrency(16, 256, workers=2, wary=True)


@dataclass(frozen=True)
class FolderCursor(Cursor):
    # Real paths: of each folder from which a link was followed, and last of this one.
    trail: tuple[str, ...]
    names: tuple[str, ...] = ()  # If given, only look at these.


class MountSource:
    def __init__(self, access: MountAccess) -> None:
        self._top = access.path
        self._cache_root = access.context.cache_root
        self._mounts = access.context.mounts
        self._fence = access.context.fence
        self._threads = Threads()

    def renew(self, access: MountAccess) -> None:
        pass

    def close(self) -> None:
        self._threads.close()

    async def list_part(self, cursor: FolderCursor | None, pulse: Callable[[], None]) -> Page:
        stamps: list[float] = []
        try:
            page = await self._run(lambda: self._list(cursor, stamps, pulse), pulse)
        except Stray:
            if cursor and cursor.folder:
                return Page(problems=[stray(cursor.folder)])
            raise leads_outside(self._top) from None
        except OSError as error:
            raise self._faltering(error, self._path(cursor.folder if cursor else "")) from None
        await outwait(stamps)
        return page

    async def read(self, file: RemoteFile, span: range | None, sink: Sink) -> Proof:
        path = self._top if file.ref == THE_SOURCE_ITSELF else self._path(file.path)
        wanted = span or range(file.size or 0)
        try:
            data = await self._run(lambda: self._read(path, file, wanted, sink.pulse), sink.pulse)
        except Stray:
            raise Unusable(stray(file.path)) from None
        except OSError as error:
            if error.errno in (*_GONE, errno.EISDIR, errno.ELOOP):
                raise changed(file.path) from None
            if problem := _lasting_problem(file.path, error):
                raise Unusable(problem) from None
            raise self._faltering(error, path) from None
        sink.write(wanted.start, data)
        return Proof()

    async def proof(self, file: RemoteFile, assume: bool) -> Proof:
        return Proof()

    def _path(self, relative: str) -> str:
        return os.path.join(self._top, relative) if relative else self._top

    def _list(
        self, cursor: FolderCursor | None, stamps: list[float], pulse: Callable[[], None]
    ) -> Page:
        if cursor is None:
            return self._list_top(stamps)
        page = Page()
        names = cursor.names or self._names_in(cursor, page, pulse)
        for first in range(_NAMES_PER_PAGE, len(names), _NAMES_PER_PAGE):
            page.more.append(
                FolderCursor(cursor.folder, cursor.trail, names[first : first + _NAMES_PER_PAGE])
            )
        for name in names[:_NAMES_PER_PAGE]:
            self._add(cursor, name, page, stamps)
            pulse()
        return page

    def _list_top(self, stamps: list[float]) -> Page:
        real = os.path.realpath(self._top)
        expect_inside(real, self._fence)
        if is_within(self._cache_root, real) or is_within(real, self._cache_root):
            raise self._overlap(self._top)
        self._mounts = tuple(m for m in self._mounts if is_within(real, m) or is_within(m, real))
        try:
            info = self._unless_gone(lambda: os.stat(self._top))
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
                info = None
            elif error.errno in _DENIED:
                raise self._top_denied() from None
            else:
                raise
        if info is None:
            literal = "Names are literal: choose files with --include. " * ("*" in self._top)
            raise StagecacheError(
                "source_not_found",
                f"There is no folder or file {self._top}.",
                f"{literal}Check the spelling, and that its disk or share is mounted.",
            )
        self._expect_mounts()
        table = mount_table()
        points = {mount_point(real, table)} | {point for point in table if is_within(point, real)}
        self._mounts = tuple(sorted(p for p in points - {"/"} if table[p] != "autofs"))
        if stat.S_ISDIR(info.st_mode):
            return Page(more=[FolderCursor("", (real,))], mounts=[*self._mounts])
        if not stat.S_ISREG(info.st_mode):
            raise invalid(f"{self._top} is {_kind(info)}.", "Give a folder or an ordinary file.")
        stamps.append(self._stamp(info))
        name = os.path.basename(self._top)
        file = RemoteFile(name, info.st_size, self._tag(info), ref=THE_SOURCE_ITSELF)
        return Page(files=[file], single_file=True, mounts=[*self._mounts])

    def _names_in(
        self, cursor: FolderCursor, page: Page, pulse: Callable[[], None]
    ) -> tuple[str, ...]:
        def scan() -> tuple[str, ...]:
            names = []
            path, flags = self._path(cursor.folder), os.O_RDONLY | os.O_DIRECTORY
            with opened(path, flags, self._fence) as folder, os.scandir(folder) as entries:
                for entry in entries:
                    names.append(entry.name)
                    pulse()
            return tuple(names)

        try:
            names = self._unless_gone(scan)
        except OSError as error:
            problem = _lasting_problem(cursor.folder, error)
            if problem is None:
                raise
            if not cursor.folder:
                raise self._top_denied() from None
            page.problems.append(problem)
            return ()
        if names is None:
            raise changed(cursor.folder or self._top)
        if not names and cursor.folder:
            page.folders.append(cursor.folder)
        return names

    def _add(self, cursor: FolderCursor, name: str, page: Page, stamps: list[float]) -> None:
        relative = join(cursor.folder, name)
        path = self._path(relative)
        try:
            info = self._unless_gone(lambda: os.lstat(path))
            if info is None:  # Deleted since the folder was read, which may now be empty.
                page.folders += [cursor.folder] if cursor.folder else []
                return
            is_link = stat.S_ISLNK(info.st_mode)
            if is_link and self._fence and not self._fence.admits(os.path.realpath(path)):
                page.problems.append(stray(relative))
                return
            if is_link and (info := self._unless_gone(lambda: os.stat(path))) is None:
                page.problems.append(Problem(relative, "a link to nothing"))
                return
            if stat.S_ISREG(info.st_mode) and name.endswith(_NATIVE_DOCUMENTS):
                os.close(os.open(path, os.O_RDONLY))
        except OSError as error:
            problem = _lasting_problem(relative, error)
            if problem is None:
                raise
            page.problems.append(problem)
            return
        if stat.S_ISREG(info.st_mode):
            stamps.append(self._stamp(info))
            page.files.append(RemoteFile(relative, info.st_size, self._tag(info)))
        elif not stat.S_ISDIR(info.st_mode):
            page.problems.append(Problem(relative, _kind(info)))
        elif not is_link:
            real = os.path.join(cursor.trail[-1], name)
            page.more.append(FolderCursor(relative, (*cursor.trail[:-1], real)))
        else:
            real = os.path.realpath(path)
            if any(is_within(passed, real) for passed in cursor.trail):
                page.problems.append(Problem(relative, "a link loop: it leads to a folder above"))
            elif is_within(self._cache_root, real):
                raise self._overlap(path)
            else:
                page.more.append(FolderCursor(relative, (*cursor.trail, real)))

    def _unless_gone(self, look: Callable[[], T]) -> T | None:
        """Believe "nothing there" only from a mount that is still in place."""
        for doubtful in (True, False):
            try:
                found = look()
            except OSError as error:
                if error.errno not in _GONE:
                    raise
                found = None
            if found or not doubtful:
                break
            self._expect_mounts()
        return found

    def _expect_mounts(self) -> None:
        table = mount_table() if self._mounts else {}
        for point in self._mounts:
            if table.get(point, "autofs") != "autofs":
                continue
            with contextlib.suppress(OSError):
                os.stat(f"{point}/.")  # Wakes an automounter.
            if mount_table().get(point, "autofs") == "autofs":
                raise unreachable(
                    f"{point} is no longer mounted, so {self._top} would look empty or shrunken.",
                    f"Mount it again. If the data has moved, run `stagecache evict {self._top}`.",
                )

    def _overlap(self, path: str) -> StagecacheError:
        return invalid(
            f"{path} and the cache root {self._cache_root} lie inside one another.",
            "Stage a folder that does not contain the cache, or move it with STAGECACHE_ROOT.",
        )

    def _top_denied(self) -> StagecacheError:
        return StagecacheError(
            "access_denied",
            f"The daemon's user may not read {self._top}.",
            "Check the permissions of it and of the folders above it.",
        )

    async def _run(self, call: Callable[[], T], pulse: Callable[[], None]) -> T:
        return await self._threads.run(call)

    def _read(self, path: str, file: RemoteFile, span: range, pulse: Callable[[], None]) -> bytes:
        # Opening anew for every read is what cures ESTALE, and makes NFS revalidate.
        # O_NONBLOCK is for a FIFO that took the file's place.
        with opened(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, self._fence) as descriptor:
            self._expect_version(descriptor, file)
            chunks, offset = [], span.start
            while offset < span.stop:
                chunk = os.pread(descriptor, min(_READ_SIZE, span.stop - offset), offset)
                if not chunk:
                    break
                chunks.append(chunk)
                offset += len(chunk)
                pulse()
            self._expect_version(descriptor, file)
            return b"".join(chunks)

    def _expect_version(self, descriptor: int, file: RemoteFile) -> None:
        info = os.fstat(descriptor)
        if info.st_size != file.size or self._tag(info) != file.tag:
            raise changed(file.path)

    def _tag(self, info: os.stat_result) -> str:
        # ctime shows a rewrite that put the old mtime back. Inode numbers change with each mount.
        return f"{info.st_mtime_ns} {info.st_ctime_ns}"

    def _stamp(self, info: os.stat_result) -> float:
        return info.st_ctime

    def _faltering(self, error: OSError, path: str) -> StagecacheError:
        named = error.filename if isinstance(error.filename, str) else path
        return unreachable(
            f"Cannot read {named}: {error.strerror} (errno {error.errno}).",
            "Check the mount and its server, and remount it if need be. What was fetched is kept.",
        )


def _kind(info: os.stat_result) -> str:
    if stat.S_ISFIFO(info.st_mode):
        return "a FIFO"
    return "a socket" if stat.S_ISSOCK(info.st_mode) else "a device"


def _lasting_problem(path: str, error: OSError) -> Problem | None:
    if error.errno in _DENIED:
        return Problem(path, "permission denied", "access_denied", "Make them readable.")
    if error.errno == errno.ELOOP:
        return Problem(path, "a link loop")
    if error.errno == errno.ENAMETOOLONG:
        return Problem(path, "its path is too long", "name_conflict")
    if error.errno == errno.EOPNOTSUPP and path.endswith(_NATIVE_DOCUMENTS):
        return Problem(path, "a Google document, which has no bytes to copy", None)
    if error.errno == errno.EOPNOTSUPP:
        return Problem(path, "the mount cannot open it")
    return None
