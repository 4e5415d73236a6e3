"""An unfinished tree, and the journal that lets the next request go on from it.

Nothing here is synced as it is written. On resume a file counts only if a later sync covered it
and its times are unchanged, or if it hashes right.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Container, Iterable
from dataclasses import dataclass

from awscrt.checksums import crc32c
from blake3 import blake3

from stagecache.files import RECORDS, Record, RemoteFile
from stagecache.store.disk import Disk
from stagecache.store.inspection import watermark
from stagecache.store.manifest import DATA, MANIFEST

PIECE = 4 << 20
_SYNCED = b"#synced "
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


@dataclass(frozen=True)
class Workspace:
    folder: str
    disk: Disk

    @property
    def tree(self) -> str:
        """The folder that publishing renames."""
        return f"{self.folder}/tree"

    @property
    def data(self) -> str:
        return f"{self.tree}/{DATA}"

    @property
    def manifest(self) -> str:
        return f"{self.tree}/{MANIFEST}"

    @property
    def journal(self) -> str:
        return f"{self.folder}/journal"

    @property
    def parts(self) -> str:
        return f"{self.folder}/parts"

    def exists(self) -> bool:
        return os.path.isdir(self.folder)

    def open(self) -> None:
        """Create it, or make what is there writable again."""
        for folder in (self.folder, self.parts, self.tree, self.data):
            self._make_folder(folder)
        self.disk.remove(self.manifest)
        self.set_folder_modes(0o755)
        os.close(self.disk.open(self.journal, _APPEND, 0o600))

    def make_folder(self, relative: str) -> None:
        self._make_folder(f"{self.data}/{relative}")

    def _make_folder(self, path: str) -> None:
        try:
            self.disk.make_folder(path)
        except FileExistsError:
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                self.disk.remove(path)
                self.disk.make_folder(path)

    def set_folder_modes(self, mode: int) -> None:
        for folder, _, _ in os.walk(self.data):
            self.disk.chmod(folder, mode)

    def put(self, relative: str, data: bytes) -> os.stat_result:
        return self.disk.put(f"{self.data}/{relative}", data, 0o444)

    def record(self, records: Iterable[Record]) -> None:
        self._append(b"".join(map(RECORDS.encode, records)))

    def checkpoint(self) -> None:
        """Sync what is written so far, so that neither a resume nor the end has all of it to do."""
        covered = watermark()
        if self.disk.sync_file_system(self.folder):
            self._append(b"%b%d.\n" % (_SYNCED, covered))

    def _append(self, lines: bytes) -> None:
        if lines:
            descriptor = self.disk.open(self.journal, _APPEND, 0o600)
            try:
                # The first newline ends a line that a crash left torn.
                self.disk.write(descriptor, b"\n" + lines)
            finally:
                os.close(descriptor)

    def read_journal(self) -> tuple[dict[str, int], int]:
        """The offset of each path's latest record, and the time up to which all is synced."""
        offsets: dict[str, int] = {}
        offset = synced_ns = 0
        with contextlib.suppress(FileNotFoundError), open(self.journal, "rb") as lines:
            for line in lines:
                try:
                    if line.startswith(b"{"):
                        offsets[RECORDS.decode(line).path] = offset
                    elif line.startswith(_SYNCED) and line.endswith(b".\n"):
                        synced_ns = int(line[len(_SYNCED) : -2])
                except ValueError:
                    pass
                offset += len(line)
        return offsets, synced_ns

    def sweep(self, files: Container[str], folders: Container[str], parts: Container[str]) -> None:
        """Remove what an earlier attempt left and this one has no use for."""
        pending = [""]
        while pending:
            folder = pending.pop()
            with os.scandir(f"{self.data}/{folder}") as found:
                entries = [(folder + e.name, e.is_dir(follow_symlinks=False)) for e in found]
            for path, is_folder in entries:
                if path in folders and is_folder:
                    pending.append(f"{path}/")
                elif path not in files:
                    self.disk.remove(f"{self.data}/{path}")
        for name in os.listdir(self.parts):
            if name.partition(".")[0] not in parts:
                self.disk.remove(f"{self.parts}/{name}")


def part_name(file: RemoteFile) -> str:
    """Names one version of one file, so that no other version's pieces can join it."""
    return blake3(os.fsencode(f"{file.path}\0{file.size}\0{file.tag}")).hexdigest(16)


def logged_pieces(workspace: Workspace, file: RemoteFile) -> dict[int, int]:
    """The CRC32C of each piece that was written, by its offset."""
    pieces = {}
    log_path = f"{workspace.parts}/{part_name(file)}.log"
    with contextlib.suppress(FileNotFoundError), open(log_path, "rb") as log:
        for line in log:
            with contextlib.suppress(ValueError):
                start, crc = map(int, line.split())
                pieces[start] = crc
    return pieces if file.tag else {}


class PartialFile:
    """A large file on its way in."""

    def __init__(self, workspace: Workspace, file: RemoteFile, fresh: bool) -> None:
        self._workspace, self._disk, self._file = workspace, workspace.disk, file
        self._path = f"{workspace.parts}/{part_name(file)}"
        self._log = f"{self._path}.log"
        if fresh:
            self.discard()
        with contextlib.suppress(FileNotFoundError):
            self._disk.chmod(self._path, 0o600)
        self.descriptor = self._disk.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)

    def sound_pieces(self) -> dict[int, int]:
        """The logged pieces that still hash right. Reads them all, so call it on a thread."""
        return {
            start: crc
            for start, crc in logged_pieces(self._workspace, self._file).items()
            if start >= 0 and crc32c(os.pread(self.descriptor, PIECE, start)) == crc
        }

    def write(self, offset: int, data: bytes) -> None:
        self._disk.write(self.descriptor, data, offset)

    def log_piece(self, start: int, crc: int) -> None:
        log = self._disk.open(self._log, _APPEND, 0o600)
        try:
            self._disk.write(log, b"\n%d %d\n" % (start, crc))
        finally:
            os.close(log)

    def finish(self, record: Record) -> None:
        """Journal first: after a crash in between, either the record or the pieces hold."""
        target = f"{self._workspace.data}/{record.path}"
        self._disk.remove(target)
        self._workspace.record([record])
        self._disk.chmod(self._path, 0o444)
        self._disk.rename(self._path, target)
        self._disk.remove(self._log)

    def discard(self) -> None:
        self._disk.remove(self._log)
        self._disk.remove(self._path)

    def close(self) -> None:
        os.close(self.descriptor)
