"""A stream whose data does not fit: a fixed part stays resident, and the rest passes through.

Its coordinator lasts as long as the stream, and fetches in *rounds*. Between them it has no helper
and no place in the schedule.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

from stagecache.core.errors import StagecacheError, name_some
from stagecache.core.files import Record
from stagecache.core.model import Notice
from stagecache.core.tasks import Tasks, wait_at_most
from stagecache.pipeline.check import judge_absentees
from stagecache.pipeline.feed import EpochCursor, Feed
from stagecache.pipeline.group import WorkerGroup
from stagecache.pipeline.job import (
    JobSpec,
    KeyRange,
    StreamSpec,
    WindowDaemon,
    WindowNeeds,
    WindowUse,
)
from stagecache.pipeline.listing import open_listing, saved_listing
from stagecache.pipeline.samples import ABSENT, SOUND, SampleFiles, entries_of
from stagecache.pipeline.selection import Selection
from stagecache.pipeline.user_checksums import UserChecksums
from stagecache.store.inspection import fault_of
from stagecache.store.manifest import Cost, RecordFile, blocks, bookkeeping
from stagecache.store.workspace import JournalTail, PassingWorkspace

_PASSING_SHARE, _MOST_PASSING, _PASSING_SAMPLES = 8, 4 << 30, 8
_GRANTED_SHARE, _MOST_GRANTED = 16, 2048  # What is granted cannot be taken back.
_LONGEST_ROUND, _IDLE_SECONDS, _SECONDS_BETWEEN_REPORTS = 60.0, 2.0, 0.25
_FEWEST_CONSUMERS, _SECONDS_TO_SHRINK = 8, 10.0
_LONGEST_JOURNAL = 16 << 10
_BOOKKEEPING = (bookkeeping(1, 0, 0) - bookkeeping(0, 0, 0)).bytes  # Of a file that is present.


async def open_window(job: JobSpec, workers: WorkerGroup, daemon: WindowDaemon) -> WindowFeed:
    """Selects from the stream's listing as its first pass did, and asks for the window's space."""
    assert job.stream
    stream, workspace, saved = job.stream, job.workspace, saved_listing(job.stream)
    job = replace(job, is_pack=saved.recording.is_pack, clashes=saved.clashes)
    selection, ranges = Selection(job), list[KeyRange]()
    listing = await open_listing(job, selection, workers)
    restore, listed_bytes = listing.restore, 0
    async for page in listing:
        if unknown := [file.path for file in page.files if file.size is None]:
            message = f"A window needs each file's size, which {name_some(unknown)} lacks."
            raise StagecacheError("no_space", message, "Leave those out, or raise the quota.")
        ranges.append(KeyRange.of(selected := selection.select(page)))
        listed_bytes += sum([file.size or 0 for file in selected])
    if restore and restore.needs_staging:
        raise restore.needs_staging.refusal
    checksums = UserChecksums(job, workers.reader_for)
    await checksums.load(selection)
    of_absentees = judge_absentees(checksums, selection, job.options.on_bad)
    passing = PassingWorkspace(workspace.folder, workspace.disk)
    job = replace(job, workspace=passing, mounts=selection.mounts or job.mounts)
    files = SampleFiles(job, entries_of(selection.files, stream.terms), checksums, restore)
    for listed in ranges:
        files.describe(listed)
    workspace.open()
    workspace.disk.remove(passing.journal)
    feed = WindowFeed(job, stream, files, daemon, workers.most_fetchers)
    own = stream.folder.cost() + bookkeeping(0, len(selection.folders), 0)
    await feed.reserve(own + Cost(4 * _LONGEST_JOURNAL), selection.folders, listed_bytes)
    for folder in selection.new_folders:
        workspace.make_folder(folder)
    feed.notices = selection.warnings([]) + of_absentees
    return feed


class WindowFeed(Feed):
    """The samples that arrive first stay. In a shuffled epoch, no others would do better."""

    def __init__(
        self,
        job: JobSpec,
        stream: StreamSpec,
        files: SampleFiles,
        daemon: WindowDaemon,
        most_fetchers: int,
    ) -> None:
        super().__init__(job, stream, files, JournalTail(job.workspace, _LONGEST_JOURNAL))
        self.notices: list[Notice] = []
        self._daemon, self._most_fetchers, self._keep = daemon, most_fetchers, stream.terms.keep
        self._workspace = stream.folder.window
        self._loaded: dict[int, int] = {}  # The weights of the samples that take space.
        self._resident: dict[int, None] = {}
        self._holds: Counter[int] = Counter()
        self._going: set[int] = set()  # Unheld, but still being fetched or checked.
        self._used = self._size = self._resident_room = self._passing_room = 0
        self._arrived = 0  # Of `_used`.
        self._most_consumers = _FEWEST_CONSUMERS
        self._is_unsynced = True
        self._extra_reserved = 0  # By workers, for decoded files beyond their listed sizes.

    async def reserve(self, own: Cost, folders: set[str], listed_bytes: int) -> None:
        """Agree on a size, and keep what fits of an earlier attempt."""
        files = self.files
        weights = [*map(self._weight, range(files.samples))]
        fixed, largest = own.bytes + self._weight(files.samples), max(weights)
        least = fixed + largest * min(self._keep + 1, files.samples)
        whole = Cost(fixed + sum(weights), own.inodes + len(files.names))
        needs = WindowNeeds(least, whole, len(files.names), listed_bytes)
        self._reserved = await self._daemon.size_for(needs)
        self._size, self._own, self._largest = self._reserved - fixed, fixed, largest
        passing = max(min(self._size // _PASSING_SHARE, _MOST_PASSING), _PASSING_SAMPLES * largest)
        self._passing_room = min(self._size, passing)
        self._resident_room = self._size - self._passing_room
        await asyncio.to_thread(self._resume, folders)
        await self._daemon.swept(self._use())

    def _resume(self, folders: set[str]) -> None:
        files, workspace = self.files, self._workspace
        files.on_the_way, files.states[:] = 0, bytes(len(files.states))
        for name in self.folder.cursors():  # Their consumers may be reading these even now.
            if held := self.folder.held_by(name):
                first, *samples = array("Q", held)
                end = first + len(samples)
                self.cursors[name] = EpochCursor(name, first, samples, end, end)
                self._holds.update(samples)
        for sample in self._holds:
            for number in files.of(sample):
                with contextlib.suppress(FileNotFoundError):
                    size = os.path.getsize(f"{workspace.data}/{files.names[number]}")
                    files.states[number], files.sizes[number] = SOUND, blocks(size)
            self._load(sample)
        kept = [*self._still_resident()]
        for cursor in self.cursors.values():
            cursor.weight = sum(self._loaded[s] for s in cursor.samples if s not in self._resident)
        present = [number for number, state in enumerate(files.states) if state != ABSENT]
        self._arrived = sum(files.sizes[number] for number in present)
        workspace.sweep({files.names[number] for number in present}, folders, ())
        workspace.drop_decoded()
        workspace.disk.remove(workspace.journal)
        workspace.record(kept)
        self.urgent = files.ask(files.samples)

    def _still_resident(self) -> Iterator[Record]:
        """As much as fits of what an earlier stream or staging has fetched."""
        files, workspace = self.files, self._workspace
        offsets, synced_ns = workspace.read_journal()
        with RecordFile(workspace.journal) as journal:
            for record in map(journal.at, offsets.values()):
                number = files.numbers.get(record.path)
                if number is None or not record.is_copy_of(files.remote(number)):
                    continue
                sample, path = files.sample_of[number], f"{workspace.data}/{record.path}"
                is_new = sample not in self._resident and sample != files.samples
                room = min(self._resident_room, self._size - self._used)
                if is_new and self._weight(sample) > room:
                    continue
                # One that is linked elsewhere would not be the window's own to count or to free.
                if fault_of(path, record, synced_ns) or os.lstat(path).st_nlink > 1:
                    continue
                if is_new:
                    self._load(sample)
                    self._make_resident(sample)
                if files.states[number] == ABSENT:
                    files.add(record)
                    self._reweigh([sample])
                yield record

    async def run(self) -> None:
        """Until it fails, or its worker is killed."""

        async def announce() -> None:
            await self.side_files_in_place()
            await self._daemon.serving(self.files.samples, self.notices)

        with self.serving():
            work = (self.keep_feeding(), self.files.keep_checking(self.news, within_a_pass=False))
            await Tasks(*work, self._keep_reporting(), announce()).join()

    async def wait_for_demand(self) -> None:
        while not (self.urgent or self.files.again):
            await self.stepped.wait()
            for cursor in self.cursors.values():
                while (asked := self.plan_next(cursor)) == []:
                    pass
                self.urgent += asked or []

    async def fetch_round(self, workers: WorkerGroup) -> None:
        """Until nothing is wanted for a while, or other jobs are due a turn."""
        self.workers, workers.most_fetchers = workers, self._most_fetchers
        began = last_busy = time.monotonic()
        self.news.set()
        while time.monotonic() < min(last_busy + _IDLE_SECONDS, began + _LONGEST_ROUND):
            await self.stepped.wait()
            last_busy = time.monotonic() if self.files.on_the_way else last_busy
        self.workers = None
        await workers.finish_fetching()
        self.read_journal()
        if self._is_unsynced:  # Or else the next attempt would have to hash all that is resident.
            self._is_unsynced = False
            await asyncio.to_thread(self._workspace.checkpoint)

    def read_journal(self) -> None:
        files = self.files
        records = files.read(self.journal)
        numbers = [files.numbers[record.path] for record in records]
        samples = [files.sample_of[number] for number in numbers]
        self._arrived += sum(files.sizes[number] for number in numbers)
        self._reweigh([s for s, r in zip(samples, records, strict=True) if r.stored_size])
        decoded = (record for record in records if record.stored_size)
        self._extra_reserved += sum(max(0, blocks(r.size) - blocks(r.stored_size)) for r in decoded)
        staying = (s in self._resident or s == files.samples for s in samples)
        if resident := [*compress(records, staying)]:
            self._workspace.record(resident)
            self._is_unsynced = True
        for sample in [*self._going]:
            self._unload(sample)

    def hold(self, sample: int, cursor: EpochCursor, is_needed_now: bool) -> bool:
        if sample not in self._resident:
            weight = self._loaded.get(sample) or self._weight(sample)
            is_new = sample not in self._loaded
            stays = is_new and weight <= self._resident_room
            share = self._passing_room // len(self.cursors)
            if not (stays or is_needed_now or cursor.weight + weight <= share):
                return False
            if is_new and is_needed_now:
                self._make_room(weight)
            if is_new and self._used + weight > self._size:
                return False
            self._load(sample)
            if stays:
                self._make_resident(sample)
            else:
                cursor.weight += weight
        self._holds[sample] += 1
        self._going.discard(sample)
        return True

    def release(self, sample: int, cursor: EpochCursor) -> None:
        if sample not in self._resident:
            cursor.weight = max(0, cursor.weight - self._loaded[sample])
        self._holds[sample] -= 1
        if not self._holds[sample]:
            del self._holds[sample]
            if sample not in self._resident:
                self._unload(sample)

    def grant(self, cursor: EpochCursor) -> None:
        """A stopped consumer keeps what it was granted, so that is only a little of the window."""
        loaded, resident = self._loaded, self._resident
        at = cursor.position - cursor.first
        room = min(self._size // _GRANTED_SHARE, self._passing_room // len(self.cursors) // 2)
        resident_room = self._size // _GRANTED_SHARE // len(self.cursors)
        end = cursor.position
        for sample in cursor.samples[at : min(at + _MOST_GRANTED, cursor.ready - cursor.first)]:
            if sample in resident:
                resident_room -= loaded[sample]
            else:
                room -= loaded[sample]
            if min(room, resident_room) < 0 and end > cursor.position:
                break
            end += 1
        cursor.granted = max(cursor.granted, end)

    def remember(self, cursor: EpochCursor) -> None:
        if cursor.remembered != (now := (cursor.first, cursor.granted)):
            cursor.remembered = now
            held = [cursor.first, *cursor.samples[: cursor.granted - cursor.first]]
            self.folder.note_held(cursor.name, array("Q", held).tobytes())

    async def shrink(self, by: int) -> None:
        """For other data that the cache has no room for. It does not grow again."""
        by, deadline = min(by, self._use().surplus), time.monotonic() + _SECONDS_TO_SHRINK
        self._size -= by
        self._resident_room += self._drop_residents(by - self._resident_room) - by
        for cursor in self.cursors.values():
            if self._resident_room < 0:
                self._drop_plan(cursor)
                self._resident_room += self._drop_residents(-self._resident_room)
        while self._used > self._size and self._going and time.monotonic() < deadline:
            await wait_at_most(_SECONDS_BETWEEN_REPORTS, self.stepped)
        self._reserved = min(self._reserved, self._own + max(self._size, self._used))
        await self._daemon.occupy(self._use())

    def _make_room(self, weight: int) -> None:
        """At the cost of what is only planned, and then of the resident part, for good."""

        def lacking() -> int:
            going = sum(self._loaded[sample] for sample in self._going)
            return self._used - going + weight - self._size

        for cursor in sorted(self.cursors.values(), key=lambda cursor: -cursor.weight):
            if lacking() > 0:
                self._drop_plan(cursor)
        self._passing_room += self._drop_residents(lacking())

    def _drop_plan(self, cursor: EpochCursor) -> None:
        # One that waits keeps the sample that it waits for, or two would take turns for ever.
        self.cut(cursor, max(cursor.granted, cursor.position + 1))

    def _drop_residents(self, weight: int) -> int:
        """That much of them, as far as no cursor holds them. Returns how much it was."""
        dropped = 0
        for sample in [*self._resident] if weight > 0 else ():
            if dropped < weight and sample not in self._holds:
                del self._resident[sample]
                dropped += self._loaded[sample]
                self._unload(sample)
        return dropped

    def _use(self) -> WindowUse:
        self._most_consumers = max(self._most_consumers, len(self.cursors))
        kept = self._most_consumers * (self._keep + 2) * self._largest
        needed = max(self._passing_room, kept) + self._size // _GRANTED_SHARE
        on_disk = self._own + max(0, self._arrived)
        return WindowUse(self._reserved, on_disk, max(0, self._size - needed))

    def _weight(self, sample: int) -> int:
        files = self.files
        return sum([files.sizes[n] + _BOOKKEEPING + len(files.names[n]) for n in files.of(sample)])

    def _load(self, sample: int) -> None:
        if sample not in self._loaded:
            self._loaded[sample] = self._weight(sample)
            self._used += self._loaded[sample]

    def _make_resident(self, sample: int) -> None:
        self._resident[sample] = None
        self._resident_room -= self._loaded[sample]

    def _unload(self, sample: int) -> None:
        files = self.files
        if files.is_busy(sample):
            self._going.add(sample)
            return
        self._going.discard(sample)
        self._arrived -= sum(files.sizes[n] for n in files.of(sample) if files.states[n] != ABSENT)
        files.remove(sample)
        self._used -= self._loaded.pop(sample)

    def _reweigh(self, samples: list[int]) -> None:
        """A file that is stored compressed has its true size only once it has been decoded."""
        for sample in self._loaded.keys() & samples:
            growth = self._weight(sample) - self._loaded[sample]
            self._loaded[sample] += growth
            self._used += growth
            self._resident_room -= growth * (sample in self._resident)

    async def _keep_reporting(self) -> None:
        told = None
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_REPORTS)
            if (now := self._use()) != told:
                await self._daemon.occupy(told := now)
            if (back := self._extra_reserved - max(0, self._used - self._size)) > 0:
                self._extra_reserved -= back
                await self._daemon.extend(Cost(-back))
