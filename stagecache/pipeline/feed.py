"""Fetching in the order in which a stream's consumers will read, and telling them what is in place.

Each consumer has a *cursor*: the samples that it holds, those that are ready for it, and those
that are planned. The workers' queue is kept short, so that a new cursor soon gets its turn.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from stagecache.core.errors import StagecacheError
from stagecache.core.files import RemoteFile
from stagecache.core.streams import Order, Take, Taken
from stagecache.core.tasks import wait_at_most
from stagecache.pipeline.group import WorkerGroup
from stagecache.pipeline.job import JobSpec, KeyRange, StreamSpec
from stagecache.pipeline.samples import SampleFiles
from stagecache.store.workspace import JournalTail

_FILES_IN_A_RANGE, _BYTES_IN_A_RANGE, _RANGES_FOR_A_WORKER = 128, 16 << 20, 4
_SAMPLES_IN_TURN = 32  # That one cursor plans, before it is another's turn.
_MOST_AHEAD = 8192  # Samples.
_SECONDS_BETWEEN_READS, _SECONDS_BETWEEN_LOOKS = 0.01, 0.5

FEEDS: dict[str, Feed] = {}  # That of this process's job, by its stream's folder.


@dataclass(eq=False)
class EpochCursor:
    """Positions count along its order. `samples` begins at `first`."""

    name: str
    first: int
    samples: list[int] = field(default_factory=list)
    granted: int = 0
    ready: int = 0
    order: Order | None = None  # None once it has stopped, and until it asks a new daemon.
    position: int = 0  # The consumer has taken all before it.
    weight: int = 0  # Of its samples that only pass through.
    remembered: tuple[int, int] = (0, 0)  # `first` and `granted`, as the next daemon knows them.
    stuck_since: float | None = None  # Its next sample has found no room.
    waited: float = 0.0  # By its consumer, in all.

    @property
    def planned(self) -> int:
        return self.first + len(self.samples)

    @property
    def may_plan(self) -> bool:
        end = len(self.order) if self.order else 0
        return self.planned < min(end, self.granted + _MOST_AHEAD)


class Feed:
    """Run `keep_feeding` beside `take`. It fetches while it has `workers`, and deletes nothing."""

    def __init__(
        self, job: JobSpec, stream: StreamSpec, files: SampleFiles, journal: JournalTail
    ) -> None:
        self.job, self.folder, self.files, self.journal = job, stream.folder, files, journal
        self.workers: WorkerGroup | None = None
        self.cursors: dict[str, EpochCursor] = {}
        self.urgent: list[RemoteFile] = files.ask(files.samples)  # The side files go first.
        self.news, self.stepped = asyncio.Event(), asyncio.Event()

    def hold(self, sample: int, cursor: EpochCursor, is_needed_now: bool) -> bool:
        """False if there is no room for it."""
        return True

    def release(self, sample: int, cursor: EpochCursor) -> None:
        """That cursor needs it no more."""

    def place(self, sample: int) -> None:
        """Its files are sound, and about to be handed out."""

    def grant(self, cursor: EpochCursor) -> None:
        """Move `granted` on, as far towards `ready` as is safe."""
        cursor.granted = cursor.ready

    def unasked(self) -> Iterator[list[RemoteFile]]:
        """What to fetch while no cursor wants more, sample by sample."""
        return iter(())

    def remember(self, cursor: EpochCursor) -> None:
        """What its consumer may be reading has changed."""

    def read_journal(self) -> None:
        self.files.read(self.journal)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        FEEDS[self.folder.path] = self
        try:
            yield
        finally:
            del FEEDS[self.folder.path]
            self.journal.close()
            self.stepped.set()  # A consumer that waits is to ask the daemon again.
            self.stepped.clear()

    async def keep_feeding(self) -> None:
        next_look = 0.0
        while True:
            self.news.clear()
            self.read_journal()
            if time.monotonic() > next_look:
                next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
                self._drop_ended_cursors()
            for cursor in self.cursors.values():
                self._advance(cursor)
            self._fill_queue()
            self.stepped.set()
            self.stepped.clear()
            pause = _SECONDS_BETWEEN_READS if self.files.on_the_way else _SECONDS_BETWEEN_LOOKS
            await wait_at_most(pause, self.news)

    async def side_files_in_place(self) -> None:
        while not self.files.are_sound(self.files.samples):
            await self.stepped.wait()
        self.place(self.files.samples)

    async def take(self, asked: Take, wait: float) -> Taken:
        if (cursor := self.cursors.get(asked.cursor)) is None:
            self.folder.add_cursor(asked.cursor)
            if not self.folder.is_alive(asked.cursor):
                return Taken(is_locked=False)
            cursor = self.cursors[asked.cursor] = EpochCursor(asked.cursor, asked.position)
        if not cursor.first <= asked.position <= cursor.granted or not cursor.samples:
            self.cut(cursor, cursor.first)
            cursor.first = cursor.granted = cursor.ready = asked.position
        done = max(0, min(asked.done, asked.position) - cursor.first)
        for sample in cursor.samples[:done]:
            self.release(sample, cursor)
        cursor.first, cursor.samples = cursor.first + done, cursor.samples[done:]
        cursor.position = asked.position
        self.news.set()
        if asked.stops:
            cursor.order = None
            self.cut(cursor, asked.position)
        self.remember(cursor)
        if asked.stops:
            return Taken()
        cursor.order = cursor.order or Order(asked.turn, self.files.samples)
        deadline = time.monotonic() + wait
        while cursor.ready == asked.position and (now := time.monotonic()) < deadline:
            await wait_at_most(deadline - now, self.stepped)
            cursor.waited += time.monotonic() - now
            if FEEDS.get(self.folder.path) is not self:
                return Taken()
        stuck_for = time.monotonic() - (cursor.stuck_since or time.monotonic())
        if stuck_for > self.job.settings.stall_timeout and not self.files.on_the_way:
            raise self._too_small()
        self.grant(cursor)
        self.remember(cursor)
        samples = cursor.samples[asked.position - cursor.first : cursor.granted - cursor.first]
        return Taken(samples, self.files.notices)

    def cut(self, cursor: EpochCursor, end: int) -> None:
        """Give up its samples from that position on."""
        for sample in cursor.samples[end - cursor.first :]:
            self.release(sample, cursor)
        del cursor.samples[end - cursor.first :]
        cursor.granted, cursor.ready = min(cursor.granted, end), min(cursor.ready, end)

    def _drop_ended_cursors(self) -> None:
        for cursor in [*self.cursors.values()]:
            if not self.folder.is_alive(cursor.name):
                cursor.order = None
                self.cut(cursor, cursor.first)
                del self.cursors[cursor.name]
                self.folder.remove_cursor(cursor.name)

    def _advance(self, cursor: EpochCursor) -> None:
        files, order = self.files, cursor.order
        while order and (cursor.ready < cursor.planned or cursor.may_plan):
            at = cursor.ready - cursor.first
            if cursor.ready == cursor.planned or cursor.samples[at] in files.skipped:
                sample = order.sample(cursor.ready, files.skipped)
                is_needed_now = cursor.ready == cursor.position
                if not self.hold(sample, cursor, is_needed_now):
                    if is_needed_now:
                        cursor.stuck_since = cursor.stuck_since or time.monotonic()
                    return
                for replaced in cursor.samples[at : at + 1]:
                    self.release(replaced, cursor)
                cursor.samples[at : at + 1] = [sample]
                self.urgent += files.ask(sample)
            cursor.stuck_since = None
            if not files.are_sound(cursor.samples[at]):
                for later in cursor.samples[at + 1 : at + _SAMPLES_IN_TURN]:
                    files.are_sound(later)  # So that checks come in batches.
                return
            self.place(cursor.samples[at])
            cursor.ready += 1

    def _fill_queue(self) -> None:
        if not (workers := self.workers):
            return
        urgent, self.urgent = ([file] for file in self.urgent + self.files.again), []
        self.files.again.clear()
        while key_range := _next_range(urgent):
            workers.fetch([key_range])
        wanted = chain(self._planned(), self.unasked())
        while workers.queued < _RANGES_FOR_A_WORKER * self.job.workers:
            if not (key_range := _next_range(wanted)):
                return
            workers.fetch([key_range])

    def _planned(self) -> Iterator[list[RemoteFile]]:
        """Sample by sample, for the cursor that has the least in hand."""
        cursors = [*self.cursors.values()]
        while cursors:
            cursor = min(cursors, key=lambda cursor: cursor.planned - cursor.position)
            for _ in range(_SAMPLES_IN_TURN):
                if (asked := self.plan_next(cursor)) is None:
                    cursors.remove(cursor)
                    break
                yield asked

    def plan_next(self, cursor: EpochCursor) -> list[RemoteFile] | None:
        """The files to fetch for its next sample, or None if it cannot have one yet."""
        if not (cursor.order and cursor.may_plan):
            return None
        sample = cursor.order.sample(cursor.planned, self.files.skipped)
        if not self.hold(sample, cursor, is_needed_now=False):
            return None
        cursor.samples.append(sample)
        return self.files.ask(sample)

    def _too_small(self) -> StagecacheError:
        return StagecacheError(
            "no_space",
            f"The window of {self.job.location.name} is filled by the files that its "
            f"{len(self.cursors)} consumers must keep, and has no room for the next.",
            "Give a larger window or quota, a smaller keep, or fewer loader workers.",
        )


def _next_range(wanted: Iterator[list[RemoteFile]]) -> KeyRange | None:
    """Unlike a staging's, it keeps the files' order."""
    files, size = list[RemoteFile](), 0
    for some in wanted:
        files += some
        size += sum([file.size or 0 for file in some])
        if len(files) >= _FILES_IN_A_RANGE or size >= _BYTES_IN_A_RANGE:
            break
    return KeyRange.of(files) if files else None
