"""The fetch step of a stream whose data fits. The rest of its pass is a staging's."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from stagecache.core.errors import StagecacheError
from stagecache.core.files import RemoteFile
from stagecache.core.streams import INDEX, Order, Turn, encode_index
from stagecache.core.units import format_size
from stagecache.pipeline.check import judge_absentees
from stagecache.pipeline.feed import Feed
from stagecache.pipeline.group import WorkerGroup, key_ranges
from stagecache.pipeline.job import JobSpec, KeyRange, NoRoom, StreamSpec
from stagecache.pipeline.listing import Listing
from stagecache.pipeline.plan import Plan
from stagecache.pipeline.restore import Restore
from stagecache.pipeline.samples import ABSENT, SOUND, SampleFiles, entries_of
from stagecache.pipeline.user_checksums import UserChecksums
from stagecache.store.manifest import Cost, RecordFile
from stagecache.store.workspace import JournalTail

_TOLERATED_WAIT = 1.0  # Seconds, of one consumer in one epoch.


class Streaming:
    def __init__(
        self,
        stream: StreamSpec,
        plan: Plan,
        checksums: UserChecksums,
        restore: Restore | None,
        workers: WorkerGroup,
    ) -> None:
        self._stream, self._plan, self._workers = stream, plan, workers
        self._checksums, self._restore = checksums, restore
        self._ranges: list[KeyRange] = []

    async def fix_listing(self, listing: Listing) -> Cost:
        """From here on the stream has this listing. Returns the space that it takes."""
        plan, folder, checksums = self._plan, self._stream.folder, self._checksums
        source = plan.job.location.name
        if plan.job.options.version and not self._restore:  # Nothing would prove its files.
            message = f"The cached version of {source} is gone, or damaged."
            raise StagecacheError("not_cached", message, "Open the stream again.")
        self._of_absentees = judge_absentees(checksums, plan.selection, plan.job.options.on_bad)
        self._entries = await asyncio.to_thread(
            entries_of, plan.selection.files, self._stream.terms
        )
        if not folder.has(INDEX):
            listing.save()
            folder.write(INDEX, await asyncio.to_thread(encode_index, self._entries))
        return folder.cost()

    def exceeds_its_window(self) -> NoRoom | None:
        totals, window = self._plan.totals, self._stream.terms.window
        if not window or (excess := (totals.present + totals.missing).bytes - window) <= 0:
            return None
        source = self._plan.job.location.name
        message = f"{source} is larger than its window of {format_size(window)}."
        return NoRoom(StagecacheError("no_space", message, "Open the stream again."), Cost(excess))

    def add(self, ranges: list[KeyRange]) -> None:
        """They wait for `fetch`, which takes them in the consumers' order."""
        self._ranges += ranges

    async def fetch(self) -> None:
        """Returns when all has arrived. Consumers are served until the pass ends."""
        job, workers = self._plan.job, self._workers
        files = SampleFiles(job, self._entries, self._checksums, self._restore)
        del self._entries
        packed = await asyncio.to_thread(self._sort_out, files)
        feed = _WholeFeed(job, self._stream, files, JournalTail(job.workspace))
        workers.background.spawn(self._spare_cores(feed), background=True)
        # A request for each would undo what a pack is for.
        asked = (f for path in packed for f in files.ask(files.sample_of[files.numbers[path]]))
        workers.fetch(key_ranges([*asked], 0))
        feed.workers = workers
        workers.background.spawn(
            files.keep_checking(feed.news, within_a_pass=True), background=True
        )
        workers.background.spawn(self._serve(feed), background=True)
        await feed.side_files_in_place()
        warnings = self._plan.selection.warnings([]) + self._plan.notices + self._of_absentees
        await workers.daemon.serving(files.samples, warnings)
        while files.on_the_way or ABSENT in files.states:
            await feed.stepped.wait()
        await workers.daemon.show("checking")
        feed.workers = None

    async def _serve(self, feed: Feed) -> None:
        with feed.serving():
            await feed.keep_feeding()

    async def _spare_cores(self, feed: Feed) -> None:
        """Fetching far ahead on every core would slow the job that it is for."""
        workers = self._plan.job.workers
        self._workers.usable = max(1, workers // 2)
        while all(cursor.waited < _TOLERATED_WAIT for cursor in feed.cursors.values()):
            await feed.stepped.wait()
        self._workers.usable = workers

    def _sort_out(self, files: SampleFiles) -> list[str]:
        """Into those to fetch and those in the workspace. Returns those that lie in a pack."""
        workspace, packed = self._plan.job.workspace, list[str]()
        present = workspace.record_offsets()
        for listed in map(list, self._ranges):
            files.describe(listed)
            packed += [file.path for file in listed if file.packed]
            for file in listed if present else ():
                present.pop(file.path, None)
        self._ranges.clear()
        with contextlib.suppress(FileNotFoundError), RecordFile(workspace.journal) as journal:
            for path, offset in present.items():
                if path in files.numbers:
                    files.add(journal.at(offset))
        return packed


class _WholeFeed(Feed):
    """Publishing moves the workspace, so a consumer is given links that stay where they are."""

    def __init__(
        self, job: JobSpec, stream: StreamSpec, files: SampleFiles, journal: JournalTail
    ) -> None:
        super().__init__(job, stream, files, journal)
        first_epoch = Order(Turn(stream.terms.seed), files.samples)
        self._rest = (files.ask(first_epoch.sample(at, ())) for at in range(files.samples))

    def place(self, sample: int) -> None:
        for number in self.files.of(sample):
            if self.files.states[number] == SOUND:
                self.folder.link(self.job.workspace, self.files.names[number])

    def unasked(self) -> Iterator[list[RemoteFile]]:
        return self._rest
