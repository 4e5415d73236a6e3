"""The step that finds bad files. Most were checked as they were written; the rest are now."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stagecache.core.errors import StagecacheError, cache_changed
from stagecache.core.files import RECORDS, Problem, Record
from stagecache.core.model import Notice
from stagecache.core.options import CHECKS, Options
from stagecache.core.units import count
from stagecache.pipeline.group import WorkerGroup
from stagecache.pipeline.job import JobSpec
from stagecache.pipeline.plan import Plan
from stagecache.pipeline.selection import Selection, describe, refusal
from stagecache.pipeline.space import TaskSpace
from stagecache.pipeline.user_checksums import UserChecksums
from stagecache.pipeline.verify import check_file, has_digest
from stagecache.store.manifest import MISMATCH, RecordFile
from stagecache.store.workspace import UNRECORDED, Workspace

_FILES_IN_A_TASK, _BYTES_IN_A_TASK = 500, 32 << 20
_JOURNAL_BLOCK = 2 << 20
_MOST_SKIPPED = 100_000


@dataclass
class Flaws:
    bad: list[Problem]
    odd: list[Problem]  # Not provably damaged.
    records: dict[str, Record]  # Of those that are in the workspace.
    mismatched: list[str]  # With the user's checksums.


@dataclass
class Checked:
    flawed: list[Record]  # By their content.
    mismatched: list[Record]  # With the user's checksums.


async def check(plan: Plan, checksums: UserChecksums, workers: WorkerGroup) -> Checked:
    """This also notes in the selection where in the journal each file's record lies."""

    async def collect(_: CheckTask, records: list[Record]) -> None:
        mismatched.extend(records)

    mismatched: list[Record] = []
    await workers.daemon.show("checking")
    plan.selection.expect_usable()
    if not os.path.exists(plan.job.workspace.journal):
        raise cache_changed("The cache's work folder")
    journal = range(os.path.getsize(plan.job.workspace.journal))
    notable = await _locate(plan, checksums, journal, workers)
    await workers.run_all(_tasks(_latest(plan, notable), plan.job.options, checksums), collect)
    added = range(journal.stop, os.path.getsize(plan.job.workspace.journal))
    notable += await _locate(plan, checksums, added, workers)
    return Checked([record for record in _latest(plan, notable) if record.flaw], mismatched)


async def _locate(
    plan: Plan, checksums: UserChecksums, span: range, workers: WorkerGroup
) -> array[int]:
    """In that span of the journal. Returns the offsets of the records that need another look."""

    def take(block: _Block) -> None:
        selected = len(files)
        files.update(zip(block.paths, block.offsets, strict=True))
        while len(files) > selected:  # Those of an earlier attempt, and archives.
            files.popitem()
        notable.extend(block.notable)

    files, notable, job = plan.selection.files, array("Q"), plan.job
    # With the user's checksums, no check so far is enough.
    enough = () if checksums.expected else (*filter(job.options.is_met_by, CHECKS),)
    blocks = (span[start : start + _JOURNAL_BLOCK] for start in range(0, len(span), _JOURNAL_BLOCK))
    await workers.call_all((partial(_read_block, job.workspace, b, enough) for b in blocks), take)
    return notable


class _Block(NamedTuple):
    paths: list[str]
    offsets: array[int]
    notable: array[int]


def _read_block(workspace: Workspace, span: range, enough: tuple[str, ...]) -> _Block:
    block = _Block([], array("Q"), array("Q"))
    for offset, entry in workspace.entries(span):
        block.paths.append(entry.path)
        block.offsets.append(offset)
        if entry.flaw or entry.checked not in enough:
            block.notable.append(offset)
    return block


def _latest(plan: Plan, offsets: Iterable[int]) -> Iterator[Record]:
    """Of these records, those that no later one has replaced."""
    with RecordFile(plan.job.workspace.journal) as journal:
        for offset in offsets:
            if plan.selection.files.get((record := journal.at(offset)).path) == offset:
                yield record


def discard_suspects(
    plan: Plan, checksums: UserChecksums, mismatched: list[Record]
) -> frozenset[str]:
    """Where only the size was checked, the fault may be the transfer's. Returns their paths."""
    job = plan.job
    fetched_twice = set(job.suspects)
    for header in (tree.header for tree in job.siblings if job.options.on_bad != "fail"):
        if (header.key, header.checksums) == (job.key, checksums.digest):
            rejected = {(record.path, record.blake3) for record in header.rejected}
            fetched_twice.update(r.path for r in mismatched if (r.path, r.blake3) in rejected)
            fetched_twice.update(header.kept_mismatches)
    unproven = {record.path for record in mismatched if is_unproven(record)}
    suspects = frozenset(() if job.repair else unproven - fetched_twice)
    for path in suspects:
        job.workspace.disk.remove(f"{job.workspace.data}/{path}")
    return suspects


def find_flaws(plan: Plan, checksums: UserChecksums, checked: Checked) -> Flaws:
    level, flawed, mismatched = plan.job.options.check, checked.flawed, checked.mismatched
    bad: dict[str, Problem] = {}
    odd = []
    for record in flawed:
        if problem := problem_of(record, level):
            bad[record.path] = problem
        elif oddity := _finding(record, level):
            odd.append(oddity)
    bad |= {record.path: _mismatch(record) for record in mismatched}
    return Flaws(
        bad=[*bad.values(), *checksums.absentees(plan.selection)],
        odd=odd,
        records={record.path: record for record in [*flawed, *mismatched]},
        mismatched=sorted(record.path for record in mismatched),
    )


def apply_on_bad(bad: Sequence[Problem], on_bad: str) -> bool:
    """Whether these files stay. Raises if the job must fail for them."""
    if bad and on_bad == "fail":
        raise refusal(bad, ways="Or pass --on-bad skip or keep; what was fetched is kept.")
    return on_bad == "keep"


def expect_few_skipped(skipped: int) -> None:
    """Of files that were fetched, since a manifest's header lists those."""
    if skipped > _MOST_SKIPPED:
        message = f"{skipped:,} files are bad, and --on-bad skip takes {_MOST_SKIPPED:,}."
        raise StagecacheError("limit_exceeded", message, "Leave them out with --exclude.")


def judge_absentees(checksums: UserChecksums, selection: Selection, on_bad: str) -> list[Notice]:
    """For a stream, which must know before it hands out a file."""
    absent = checksums.absentees(selection)
    return [notice_of(absent, apply_on_bad(absent, on_bad))] if absent else []


def notice_of(bad: Sequence[Problem], are_kept: bool) -> Notice:
    code, done = ("bad_kept", "Kept") if are_kept else ("bad_skipped", "Skipped")
    return Notice(code, f"{done} {count(len(bad), 'bad file')}: {describe(bad)}.")


def problem_of(record: Record, level: str, matches: bool = True) -> Problem | None:
    """What makes the file bad. `matches` is about the user's checksum."""
    if not matches:
        return _mismatch(record)
    return _finding(record, level) if record.flaw and record.flaw.bad else None


def _finding(record: Record, level: str) -> Problem | None:
    flaw = record.flaw
    if flaw and level != "none" and (level == "full" or not flaw.full):
        hint = "Fix them, or upload them again."
        return Problem(record.path, flaw.reason, "bad_content", hint, flaw.offset)
    return None


def _mismatch(record: Record) -> Problem:
    hint = "Upload them again, or correct the list."
    return Problem(record.path, MISMATCH, "checksum_mismatch", hint)


def is_unproven(record: Record) -> bool:
    return record.verified == "size_only" and not record.is_inside_another


def overwritten_member(plan: Plan) -> StagecacheError | None:
    """An archive that proved to be broken may have taken a sound one's path first.

    The next pass knows that it is broken. Two sound members with one path must be equal.
    """

    def hash_of(path: str) -> str:
        if selection.files.get(path, UNRECORDED) == UNRECORDED:
            raise cache_changed("The cache's work folder")
        return journal.at(selection.files[path]).blake3

    selection = plan.selection
    with RecordFile(plan.job.workspace.journal) as journal:
        selection.expect_twins_equal(hash_of)
        may_be = selection.problems and plan.archives.pending
        if path := may_be and selection.other_than_listed(hash_of):
            reason = "in a sound archive and in a broken one"
            return refusal([Problem(path, reason, "name_conflict")], ways="Or use --exclude.")
    return None


@dataclass
class CheckTask:
    files: list[tuple[bytes, str]]  # Each one's record, and the digest that the user expects.

    def run(self, job: JobSpec, space: TaskSpace) -> list[Record]:
        """Returns those that do not match the user's checksums."""
        records, mismatched = [], []
        for line, expected in self.files:
            record = RECORDS.decode(line)
            try:
                if not check_record(record, job.workspace, job.options, expected):
                    mismatched.append(record)
            except FileNotFoundError:
                continue  # The commit notices.
            records.append(record)
        job.workspace.record(records)
        return mismatched


def check_record(record: Record, workspace: Workspace, options: Options, expected: str) -> bool:
    """Brings the record up to the options' checks. False if the user expects another digest."""
    path = f"{workspace.data}/{record.path}"
    if needs_check(record, options):
        with open(path, "rb", buffering=0) as file:
            check_file(record, file.fileno(), options.check)
    if expected not in ("", record.user):
        record.user = expected if has_digest(path, expected) else ""
    return expected in ("", record.user)


def _tasks(
    records: Iterable[Record], options: Options, checksums: UserChecksums
) -> Iterator[CheckTask]:
    batch: list[tuple[bytes, str]] = []
    size = 0
    for record in records:
        expected = checksums.expected.get(record.path, "")
        if needs_check(record, options) or expected not in ("", record.user):
            batch.append((RECORDS.encode(record), expected))
            size += record.size
        if len(batch) >= _FILES_IN_A_TASK or size >= _BYTES_IN_A_TASK:
            yield CheckTask(batch)
            batch, size = [], 0
    if batch:
        yield CheckTask(batch)


def needs_check(record: Record, options: Options) -> bool:
    return not options.is_met_by(record.checked) and not (record.flaw and record.flaw.bad)
