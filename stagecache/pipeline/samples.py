"""A stream's samples: their index, and which of their files are in place and sound."""

from __future__ import annotations

import asyncio
import contextlib
import os
import struct
from array import array
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import compress

from stagecache.core.errors import StagecacheError, cache_changed
from stagecache.core.files import REMOTE_FILES, Problem, Record, RemoteFile
from stagecache.core.model import Notice
from stagecache.core.streams import INDEX, SKIPPED, Index, Terms, encode_index
from stagecache.formats.samples import SampleFinder
from stagecache.pipeline.check import (
    apply_on_bad,
    check_record,
    expect_few_skipped,
    is_unproven,
    needs_check,
    notice_of,
    problem_of,
)
from stagecache.pipeline.job import JobSpec, StreamSpec
from stagecache.pipeline.lock_contents import HASH_DIGITS
from stagecache.pipeline.restore import Restore
from stagecache.pipeline.selection import refusal
from stagecache.pipeline.user_checksums import UserChecksums
from stagecache.store.manifest import BrokenManifest, Tree, blocks, read_records
from stagecache.store.workspace import JournalTail

# The states of a file. One that is UNCHECKED has had less than the options ask for.
ABSENT, ASKED, UNCHECKED, CHECKING, SOUND, BAD = range(6)
_FILES_IN_A_CHECK, _BYTES_IN_A_CHECK = 64, 8 << 20
_MOST_NOTICES = 20


def entries_of(paths: Collection[str], terms: Terms) -> list[tuple[str, ...]]:
    """Each sample's files, the leading one first, sorted by that. The side files come last."""
    names = sorted(paths, key=None if all(map(str.isprintable, paths)) else os.fsencode)
    if not terms.group:
        return [*zip(names), ()]
    finder = SampleFinder(terms.side_files)
    for name in names:
        finder.add(name, 0)
    samples, is_side = finder.samples(), bytearray([True]) * len(names)
    entries = []
    for first in sorted(first for series in samples.series for first in series.firsts):
        entries.append(tuple(names[file] for file in samples.files(first)))
        for file in samples.files(first):
            is_side[file] = False
    if not entries:
        hint = "Give narrower side_files, or take some back with '!PATTERN'."
        raise StagecacheError("source_empty", "Every file is a side file.", hint)
    return [*entries, tuple(name for name, side in zip(names, is_side, strict=True) if side)]


def index_tree(stream: StreamSpec, tree: Tree, is_pinned: bool) -> int:
    """Returns the number of samples. Skipped files keep their places, as on a node that fetches.

    Not so in a version that was asked for: a node that restores it never learns of them.
    """
    folder, header = stream.folder, tree.header
    bad = [*header.unread, *(record.path for record in header.rejected)]
    lacking = set(() if is_pinned else bad)
    if not folder.has(INDEX):
        try:
            paths = [record.path for _, record in read_records(tree)]
        except BrokenManifest:
            raise cache_changed("A cached tree") from None
        folder.write(INDEX, encode_index(entries_of([*paths, *lacking], stream.terms)))
    index = Index(folder.index)
    entries = enumerate(index if lacking else ())
    skipped = [sample for sample, names in entries if not lacking.isdisjoint(names)]
    folder.write(SKIPPED, struct.pack(f"<{len(skipped)}I", *skipped))
    return index.samples


class SampleFiles:
    """Files are numbered as the index has them. The side files count as the last sample."""

    def __init__(
        self,
        job: JobSpec,
        entries: list[tuple[str, ...]],
        checksums: UserChecksums,
        restore: Restore | None,
    ) -> None:
        self._options, self._workspace = job.options, job.workspace
        self._expected, self._restore = checksums.expected, restore
        self.samples = len(entries) - 1
        self.names = [name for entry in entries for name in entry]
        self.numbers = {name: number for number, name in enumerate(self.names)}
        self._locked = restore.hashes_of(self.names) if restore else array("q")
        self._starts, self.sample_of = array("I", [0]), array("I")
        for sample, entry in enumerate(entries):
            self._starts.append(self._starts[-1] + len(entry))
            self.sample_of.extend([sample] * len(entry))
        self.states = bytearray(len(self.names))
        self.sizes = array("Q", bytes(8 * len(self.names)))  # On disk.
        self.skipped: set[int] = set()  # Samples with a bad file.
        self.again: list[RemoteFile] = []  # To be fetched a second time. The caller empties it.
        self.on_the_way = self._skipped_files = 0
        self.notices: list[Notice] = []
        self._lines, self._line_starts = bytearray(), array("Q", self.sizes)
        self._unchecked: dict[int, Record] = {}
        self._to_check: asyncio.Queue[int] = asyncio.Queue()
        self._early: list[Record] = []  # A large file is recorded just before it is moved in.
        self._suspects = {*job.suspects}

    def of(self, sample: int) -> range:
        return range(self._starts[sample], self._starts[sample + 1])

    def describe(self, files: Iterable[RemoteFile]) -> None:
        """Those that may have to be fetched. As lines, they take a third of the memory."""
        for file in files:
            number = self.numbers[file.path]
            self._line_starts[number], self.sizes[number] = len(self._lines), blocks(file.size or 0)
            self._lines += REMOTE_FILES.encode(file)

    def remote(self, number: int) -> RemoteFile:
        start = self._line_starts[number]
        return REMOTE_FILES.decode(bytes(self._lines[start : self._lines.index(b"\n", start)]))

    def ask(self, sample: int) -> list[RemoteFile]:
        """Its files that are absent. The caller has them fetched."""
        absent = [number for number in self.of(sample) if self.states[number] == ABSENT]
        for number in absent:
            self.states[number] = ASKED
        self.on_the_way += len(absent)
        return [*map(self.remote, absent)]

    def read(self, journal: JournalTail) -> list[Record]:
        """Takes in, and returns, what has arrived since the last call."""
        arrived, entries, self._early = [], [*self._early, *journal.read()], []
        for entry in entries:
            number = self.numbers.get(entry.path)
            if number is None or self.states[number] != ASKED:
                continue
            if isinstance(entry, Problem):
                self._reject(number, entry, is_there=False)
            elif os.access(f"{self._workspace.data}/{entry.path}", os.F_OK):
                arrived.append(entry)
            else:
                self._early.append(entry)
                continue
            self.on_the_way -= 1
            if isinstance(entry, Record):
                self.add(entry)
        return arrived

    def add(self, record: Record) -> None:
        """Its file is in the workspace."""
        number, expected = self.numbers[record.path], self._expected.get(record.path, "")
        if self._restore and int(record.blake3[:HASH_DIGITS], 16) != self._locked[number]:
            raise self._restore.gone([Problem(record.path, "changed")])
        self.sizes[number] = blocks(record.size)
        if needs_check(record, self._options) or expected not in ("", record.user):
            self.states[number], self._unchecked[number] = UNCHECKED, record
        else:
            self._judge(number, record, matches=True)

    def are_sound(self, sample: int) -> bool:
        """Of the side files, bad ones are left out. It has those checked that need it."""
        states, are_sound = self.states, True
        for number in self.of(sample):
            if states[number] == UNCHECKED:
                states[number] = CHECKING
                self._to_check.put_nowait(number)
            are_sound &= states[number] >= SOUND
        return are_sound and sample not in self.skipped

    def is_busy(self, sample: int) -> bool:
        return any(self.states[number] in (ASKED, CHECKING) for number in self.of(sample))

    def remove(self, sample: int) -> None:
        for number in self.of(sample):
            with contextlib.suppress(FileNotFoundError):
                self._workspace.disk.unlink(f"{self._workspace.data}/{self.names[number]}")
            self._unchecked.pop(number, None)
            if self.states[number] != BAD:
                self.states[number] = ABSENT

    async def keep_checking(self, done: asyncio.Event, within_a_pass: bool) -> None:
        """The last steps of a pass may remove a bad file, and need not check a good one again."""

        def check(record: Record) -> bool | None:
            expected = self._expected.get(record.path, "")
            try:
                return check_record(record, self._workspace, self._options, expected)
            except FileNotFoundError:
                if not within_a_pass:
                    raise cache_changed("The stream's window") from None
                return None

        while True:
            records = [self._unchecked.pop(await self._to_check.get())]
            size, queue = records[0].size, self._to_check
            while queue.qsize() and len(records) < _FILES_IN_A_CHECK and size < _BYTES_IN_A_CHECK:
                records.append(self._unchecked.pop(queue.get_nowait()))
                size += records[-1].size
            matching = await asyncio.to_thread(list[bool | None], map(check, records))
            for record, matches in zip(records, matching, strict=True):
                if matches is not None:
                    self._judge(self.numbers[record.path], record, matches)
            if within_a_pass:
                self._workspace.record([*compress(records, matching)])
            done.set()

    def _judge(self, number: int, record: Record, matches: bool) -> None:
        if not matches and is_unproven(record) and record.path not in self._suspects:
            self._suspects.add(record.path)  # It may have been damaged on the way.
            self.states[number] = ASKED
            self.on_the_way += 1
            self.again.append(record.remote())
        elif problem := problem_of(record, self._options.check, matches):
            self._reject(number, problem, is_there=True)
        else:
            self.states[number] = SOUND

    def _reject(self, number: int, problem: Problem, is_there: bool) -> None:
        on_bad = self._options.on_bad
        if problem.code == "source_changed":
            raise _changed(problem.path)
        if on_bad == "fail" and problem.code and not is_there:
            raise refusal([problem])
        is_kept = is_there and apply_on_bad([problem], on_bad)
        self._skipped_files += is_there and not is_kept
        expect_few_skipped(self._skipped_files)
        if self._restore and not is_kept:  # Another sample in its place is not what was locked.
            raise self._restore.gone([problem])
        if len(self.notices) < _MOST_NOTICES:
            notice = replace(notice_of([problem], is_kept), path=problem.path)
            self.notices += [notice] * (notice not in self.notices)
        self.states[number] = SOUND if is_kept else BAD
        if not is_kept and (sample := self.sample_of[number]) < self.samples:
            self.skipped.add(sample)


def _changed(path: str) -> StagecacheError:
    return StagecacheError(
        "source_changed",
        f"{path!r} has been changed or removed at the source since the stream was opened.",
        "Open the stream again, which lists the source anew. If that fails too, stage it first.",
        details=[{"path": path, "reason": "changed since it was listed"}],
    )
