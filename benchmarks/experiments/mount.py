"""Copying small files from a slow FUSE mount."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.contest import Dataset, checked_copy, in_turn, scaled
from benchmarks.results import OURS, Result, Run
from benchmarks.slow_mount import SLOW_MOUNT, slow_mount
from benchmarks.synthetic.buckets import Digests, Pictures
from benchmarks.tools import TOOLS

FOLDERS = 25


def mount(bench: Bench) -> Iterator[Result]:
    bucket = Pictures(bench.sizes.mounted_files, FOLDERS)
    subsets = {}

    def once(tool: str) -> Run:
        with slow_mount(bucket, bench.scratch) as mounted:
            dataset = Dataset(str(mounted.point), Digests(bucket))
            if tool == "cp":  # It reads one file at a time, so every folder takes as long.
                dataset = dataset.subfolder(bucket.key(0).partition("/")[0])
                subsets[tool] = len(dataset.digests)
            cpu = mounted.cpu()
            figures = checked_copy(TOOLS[tool], dataset, bench.scratch, {})
            figures |= {"reads": mounted.reads(), "mount_cpu": mounted.cpu() - cpu}
        return scaled(figures, bucket.count / len(dataset.digests))

    rows = in_turn(bench.chosen([OURS, "rclone", "cp"]), bench.rounds, once)
    title = f"{bucket.count:,} small files on a FUSE mount"
    yield Result("mount", title, rows, bucket.count, bucket.size, [SLOW_MOUNT], subsets)
