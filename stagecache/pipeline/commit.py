"""The last step: apply on-bad, gather the warnings, and write the manifest."""

from __future__ import annotations

import asyncio
import os
import time
import unicodedata
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from blake3 import blake3
from xxhash import xxh3_128_intdigest

from stagecache.core.errors import StagecacheError, cache_changed, name_some
from stagecache.core.files import RECORDS, Record, is_named_gzip
from stagecache.core.layout import DATA
from stagecache.core.model import Notice, Verified
from stagecache.core.units import count
from stagecache.formats.arrangement import Arrangement
from stagecache.pipeline.check import Flaws, apply_on_bad, expect_few_skipped, notice_of
from stagecache.pipeline.group import WorkerGroup
from stagecache.pipeline.job import ShardFacts, Unchanged
from stagecache.pipeline.plan import Plan
from stagecache.pipeline.restore import Restore
from stagecache.pipeline.selection import NOTHING_ELSE, describe, refusal
from stagecache.pipeline.user_checksums import UserChecksums
from stagecache.store.inspection import are_in_place
from stagecache.store.manifest import (
    MOST_NAMED,
    VERSION_PREFIX,
    Cost,
    Header,
    RecordFile,
    Tree,
    blocks,
    version_entries,
)
from stagecache.store.workspace import UNRECORDED, Workspace

_ALARMING_LOSS = 0.2
# Warnings that come from the files rather than from the listing.
_OF_CONTENT = (
    *("content_encoding", "bad_skipped", "bad_kept", "oddities", "not_in_checksums"),
    *("stray_files", "stray_archives", "shard_gaps", "still_packed"),
)
_FILES_IN_A_RANGE = 4096


@dataclass
class _Totals:
    """Of the files of one key range, or of all of them."""

    bytes: int = 0
    on_disk: int = 0
    segments: list[int] = field(default_factory=list)  # Each range's size in the manifest.
    verified: Counter[str] = field(default_factory=Counter)
    decoded: list[str] = field(default_factory=list)
    encoded: list[str] = field(default_factory=list)
    executables: int = 0  # The sum of their paths' hashes.
    names: Arrangement = field(default_factory=Arrangement)

    def add(self, other: _Totals) -> None:
        self.bytes += other.bytes
        self.on_disk += other.on_disk
        self.segments += other.segments
        self.verified += other.verified
        self.decoded += other.decoded
        self.encoded += other.encoded
        self.executables += other.executables
        self.names += other.names


async def commit(
    plan: Plan,
    shard: ShardFacts,
    restore: Restore | None,
    checksums: UserChecksums,
    flaws: Flaws,
    reached: list[str],
    workers: WorkerGroup,
) -> Header:
    job, selection, workspace = plan.job, plan.selection, plan.job.workspace
    skipped = _to_skip(flaws, job.options.on_bad, len(selection.files))
    selection.drop(record.path for record in skipped)
    empty_folders, serial = selection.empty_folders(), os.urandom(8).hex()
    archives = plan.archives.keys()
    workspace.set_aside(skipped, keep=archives)
    plan.make_folders()
    if skipped or selection.problems:
        workspace.sweep(selection.files, selection.folders, ())
    if os.path.exists(f"{workspace.tree}/{DATA.upper()}"):
        _refuse_names_that_fold_together([*selection.files, *selection.folders])

    ranges, version, totals = await _read_records(plan, empty_folders, workers)
    if restore:
        await asyncio.to_thread(restore.expect, version)
    extras = sum(blocks(entry.stat().st_size) for entry in os.scandir(workspace.extras))
    entries = len(selection.files) + len(archives) + len(skipped)
    lenders = [tree.header for tree in plan.reuse.lenders.values()]
    led_to = {*reached, *(place for lender in lenders for place in lender.reached or ())}
    header = Header(
        serial=serial,
        dataset=job.dataset,
        key=job.key,
        source=job.location.name,
        endpoint=job.endpoint,
        origin=job.origin,
        options=job.options.shape(),
        version=version,
        files=len(selection.files),
        bytes=totals.bytes,
        verified=Verified(**totals.verified),
        warnings=[
            *_warnings(plan, flaws, totals.names, empty_folders),
            *_of_encodings(totals),
            *_of_unlisted(plan, checksums),
        ],
        summary=totals.names.summary(),
        check=job.options.check,
        checksums=checksums.digest,
        checksums_from=job.options.checksums,
        archives=archives,
        volumes=plan.archives.volumes(),
        restored=selection.differs_from_source,
        rejected=skipped,
        unread=job.base.header.unread if job.repair and job.base else sorted(selection.unread),
        kept_mismatches=flaws.mismatched[:MOST_NAMED] if job.options.on_bad == "keep" else [],
        empty_folders=empty_folders,
        single_file=selection.single_file,
        mounts=[*plan.totals.mounts],
        cost=plan.bookkeeping() + Cost(totals.on_disk + extras, entries),
        lineage=sorted({name for lender in lenders for name in lender.lineage}) or [serial],
        created=time.time(),
        listed=job.listed,
        sequence=job.sequence,
        reached=sorted(led_to) if job.settings.system else None,
        executables=f"{totals.executables:x}" if totals.executables else "",
        snapshot="" if selection.differs_from_source else plan.snapshot,
        glob=job.glob,
        listing=shard.listing,
        samples=shard.samples,
        fewest_samples=shard.fewest_samples,
    )
    places = accumulate(totals.segments[:-1], initial=workspace.begin_manifest(header))
    segments = zip(ranges, places, strict=True)
    await workers.call_all(partial(workspace.add_to_manifest, *segment) for segment in segments)
    workspace.seal()
    return header


async def _read_records(
    plan: Plan, empty_folders: list[str], workers: WorkerGroup
) -> tuple[list[array[int]], str, _Totals]:
    """Returns the offsets of each key range's records, in the manifest's order, and the version."""

    def calls() -> Iterator[Callable[[], tuple[bytes, _Totals]]]:
        first = 0  # Of the empty folders.
        for start in range(0, len(paths), _FILES_IN_A_RANGE):
            end, last = start + _FILES_IN_A_RANGE, len(folders)
            if end < len(paths):
                last = bisect_left(folders, os.fsencode(paths[end]), key=os.fsencode)
            ranges.append(offsets := array("q", map(files.__getitem__, paths[start:end])))
            yield partial(_read_range, plan.job.workspace, offsets, folders[first:last])
            first = last

    def take(result: tuple[bytes, _Totals]) -> None:
        digest.update(result[0])
        totals.add(result[1])

    files, folders = plan.selection.files, sorted(empty_folders, key=os.fsencode)
    # Text sorts as its UTF-8 does, but not as the bytes that other names stand for.
    paths = sorted(files, key=None if all(map(str.isprintable, files)) else os.fsencode)
    ranges, digest, totals = list["array[int]"](), blake3(), _Totals()
    await workers.call_all(calls(), take)
    return ranges, VERSION_PREFIX + digest.hexdigest(), totals


def _read_range(
    workspace: Workspace, offsets: Sequence[int], empty_folders: list[str]
) -> tuple[bytes, _Totals]:
    """Its part of what the version hashes. Each file must still be as it was written."""
    if UNRECORDED in offsets:
        raise cache_changed("The cache's work folder")
    with RecordFile(workspace.journal) as journal:
        records = RECORDS.decode_all(segment := journal.lines_at(offsets))
    if not are_in_place(workspace.data, records):
        raise cache_changed("The cache's work folder")
    sizes = [record.size for record in records]
    labelled = [record for record in records if record.encoding or record.stored_size]
    return b"".join(version_entries(records, empty_folders)), _Totals(
        bytes=sum(sizes),
        on_disk=sum(map(blocks, sizes)),
        segments=[len(segment)],
        verified=Counter([record.verdict for record in records]),
        decoded=[record.path for record in labelled if record.stored_size],
        encoded=[r.path for r in labelled if not (r.stored_size or is_named_gzip(r.path))],
        executables=sum(xxh3_128_intdigest(os.fsencode(r.path)) for r in records if r.executable),
        names=Arrangement.of([record.path for record in records]),
    )


def _refuse_names_that_fold_together(paths: list[str]) -> None:
    seen: dict[str, str] = {}
    for path in paths:
        other = seen.setdefault(unicodedata.normalize("NFD", path).casefold(), path)
        if other != path:
            raise StagecacheError(
                "name_conflict",
                f"The cache's disk cannot tell {path!r} from {other!r}.",
                "Exclude one of them, or put STAGECACHE_ROOT on a case-sensitive disk.",
                details=[{"path": p, "reason": "differs only in case"} for p in (path, other)],
            )


def unchanged(plan: Plan) -> Unchanged:
    """For a request that gets the latest version again."""
    job, selection = plan.job, plan.selection
    assert job.base
    of_base = job.base.header.warnings
    if job.repair:
        return Unchanged([*of_base])
    lasting = [notice for notice in of_base if notice.code in (*_OF_CONTENT, "shrunk")]
    warnings = selection.warnings(selection.empty_folders()) + lasting
    is_new = plan.snapshot != job.base.header.snapshot and all(n in of_base for n in warnings)
    return Unchanged(warnings, plan.snapshot if is_new else "")


def _to_skip(flaws: Flaws, on_bad: str, files: int) -> list[Record]:
    present = (flaws.records[p.path] for p in flaws.bad if p.path in flaws.records)
    skipped = [] if apply_on_bad(flaws.bad, on_bad) else [*present]
    expect_few_skipped(len(skipped))
    if len(skipped) == files:
        raise refusal(flaws.bad, ways=NOTHING_ELSE)
    return skipped


def _warnings(
    plan: Plan, flaws: Flaws, names: Arrangement, empty_folders: list[str]
) -> list[Notice]:
    job, selection = plan.job, plan.selection
    if job.repair and job.base:
        warnings = [n for n in job.base.header.warnings if n.code not in _OF_CONTENT]
    else:
        warnings = selection.warnings(empty_folders)
        if not selection.differs_from_source:
            warnings += _of_loss(job.base, len(selection.files))
    if flaws.bad:
        warnings.append(notice_of(flaws.bad, apply_on_bad(flaws.bad, job.options.on_bad)))
    if odd := flaws.odd:
        message = f"{count(len(odd), 'file')} odd, but not provably damaged: {describe(odd)}."
        warnings.append(Notice("oddities", message))
    of_layout = names.review(selection.files, empty_folders)
    if job.options.shard:  # The rest may be in other shards.
        return warnings + [notice for notice in of_layout if notice.code != "shard_gaps"]
    if job.options.sample or job.options.files_from or job.glob:  # The gaps were asked for.
        of_layout = [notice for notice in of_layout if notice.code != "shard_gaps"]
    return warnings + of_layout + plan.archives.notices()


def _of_encodings(totals: _Totals) -> list[Notice]:
    kinds = {
        "Stored with Content-Encoding: gzip, and staged decoded": totals.decoded,
        "Stored with a Content-Encoding, and staged as stored": totals.encoded,
    }
    message = " ".join(f"{kind}: {name_some(paths)}." for kind, paths in kinds.items() if paths)
    return [Notice("content_encoding", message)] if message else []


def _of_unlisted(plan: Plan, checksums: UserChecksums) -> list[Notice]:
    if not checksums.digest:
        return []
    with RecordFile(plan.job.workspace.journal) as journal:
        others = (at for path, at in plan.selection.files.items() if path not in checksums.expected)
        paths = sorted(r.path for r in map(journal.at, others) if not checksums.covers(r))
    message = (
        f"Your checksum list does not vouch for {count(len(paths), 'file')}: {name_some(paths)}."
    )
    return [Notice("not_in_checksums", message)] if paths else []


def _of_loss(base: Tree | None, files: int) -> list[Notice]:
    before = base.header.files if base and not base.header.restored else 0
    if files >= before * (1 - _ALARMING_LOSS):
        return []
    message = (
        f"THE SOURCE HAS SHRUNK from {before:,} files to {files:,}. If you did not expect that, "
        "check it before you train; `stagecache ls` shows the earlier version."
    )
    return [Notice("shrunk", message)]
