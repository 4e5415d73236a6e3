"""A PyTorch DataLoader on the slow mount, against staging first."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.bench import Bench
from benchmarks.cache import cache_in
from benchmarks.contest import in_turn, new_home
from benchmarks.programs import CHECKOUT, run
from benchmarks.results import OURS, Result, Run
from benchmarks.slow_mount import SLOW_MOUNT, slow_mount
from benchmarks.synthetic.buckets import Digests, Pictures
from benchmarks.trees import check_copy

EPOCHS, WORKERS = 3, 8
DIRECT = "direct reads"


def loader(bench: Bench) -> Iterator[Result]:
    bucket = Pictures(bench.sizes.loader_files, 10)

    def once(way: str) -> Run:
        folder, env = new_home(bench.scratch, {})
        staging = 0.0
        with slow_mount(bucket, bench.scratch) as mounted:
            data: Path = mounted.point
            if way == OURS:
                with cache_in(folder, env) as cache:
                    copy = cache.timed_stage(str(data))
                data, staging = copy.tree, copy.figures["wall"]
                check_copy(data, Digests(bucket))
            script = map(str, [CHECKOUT / "benchmarks/torch_epochs.py", data, EPOCHS, WORKERS])
            seen = json.loads(run(str(bench.torch_python), "-I", *script, env=env))
            reads = mounted.reads()
        if seen["images"] != EPOCHS * bucket.count:
            raise BenchmarkError(f"The loader gave {seen['images']:,} images.")
        return {
            "wall": staging + sum(seen["seconds"]),
            "staging": staging,
            **{f"epoch_{number}": each for number, each in enumerate(seen["seconds"], 1)},
            "reads": reads,
        }

    notes = [
        f"The loader decodes in {WORKERS} workers, with no model. Importing torch is not timed.",
        SLOW_MOUNT,
    ]
    title = f"Three PyTorch epochs over {bucket.count:,} files on the mount"
    rows = in_turn([OURS, DIRECT], 1, once)
    yield Result("loader", title, rows, bucket.count, notes=notes)
