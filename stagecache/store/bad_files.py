"""The bad files that a tree was made with, or without."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator
from itertools import islice

from stagecache.files import RECORDS, Record
from stagecache.model import Fault
from stagecache.store.manifest import Tree

MOST_NAMED = 100
MISMATCH = "does not match your checksum"


def bad_files(tree: Tree) -> list[Fault]:
    has_kept = any(warning.code == "bad_kept" for warning in tree.header.warnings)
    records = _flawed(tree) if has_kept else iter(tree.header.rejected)
    reasons = {r.path: r.flaw.reason if r.flaw else MISMATCH for r in islice(records, MOST_NAMED)}
    reasons |= dict.fromkeys(tree.header.kept_mismatches, MISMATCH)
    return [Fault(*fault) for fault in islice(reasons.items(), MOST_NAMED)]


def _flawed(tree: Tree) -> Iterator[Record]:
    """Searches the manifest's bytes, since decoding a million records takes seconds."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(tree.manifest, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        end = text.find(b"\n")
        while end >= 0 and (found := text.find(b'"flaw":', end)) >= 0:
            start, end = text.rfind(b"\n", 0, found) + 1, text.find(b"\n", found)
            record = RECORDS.decode(text[start:end])
            flaw = record.flaw
            if flaw and flaw.bad and (tree.header.check == "full" or not flaw.full):
                yield record
