"""Peak memory for one very large file, against one of a tenth of its size."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.contest import Dataset, checked_copy, in_turn
from benchmarks.results import Result, Run
from benchmarks.synthetic.buckets import Digests, LargeObject
from benchmarks.tools import stagecache


def memory(bench: Bench) -> Iterator[Result]:
    sizes = (bench.sizes.object_mib // 10, bench.sizes.object_mib)
    buckets = {f"{mib:,} MiB": LargeObject(mib) for mib in sizes}

    def once(name: str) -> Run:
        bucket = buckets[name]
        bench.synthetic.compute_checksum(bucket)
        dataset = Dataset(bucket.url, Digests(bucket))
        return checked_copy(stagecache, dataset, bench.scratch, bench.synthetic.env)

    yield Result("memory", "One large file with a CRC32C", in_turn(buckets, 1, once), stand_in=True)
