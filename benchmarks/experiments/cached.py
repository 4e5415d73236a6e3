"""Asking for a cached dataset within its max-age, through REST and the command line."""

import time
from collections.abc import Callable, Iterator

from benchmarks import BenchmarkError
from benchmarks.bench import Bench
from benchmarks.cache import Cache, cache_in
from benchmarks.contest import new_home, settle
from benchmarks.results import Result, Run
from benchmarks.synthetic.buckets import Digests, Pictures
from benchmarks.trees import check_copy


def cached(bench: Bench) -> Iterator[Result]:
    rows: dict[str, list[Run]] = {}
    with cache_in(*new_home(bench.scratch, bench.synthetic.env)) as cache:
        for count in (bench.sizes.few_files, bench.sizes.many_files):
            bucket = Pictures(count, 10)
            check_copy(cache.stage(bucket.url), Digests(bucket))
            rows |= ask_again(bench, cache, bucket)
    yield Result("cached", "Cached, with max-age", rows, stand_in=True)


def ask_again(bench: Bench, cache: Cache, bucket: Pictures) -> dict[str, list[Run]]:
    """For the bucket that was staged last."""
    path, requests = cache.staging["path"], bench.sizes.requests

    def timed(ask: Callable[[], object]) -> Run:
        start = time.perf_counter()
        answer = ask()
        latency = time.perf_counter() - start
        if str(answer) != path:
            raise BenchmarkError(f"A cached request gave {answer}, not {path}.")
        return {"latency": latency}

    settle()
    body = {"source": bucket.url, "max_age": "24h"}
    with cache.rest() as rest:
        through_rest = [
            timed(lambda: rest.call("POST", "/v1/stagings?wait=60", body)["path"])
            for _ in range(requests)
        ]
    through_cli = [
        timed(lambda: cache.stage(bucket.url, "--max-age", "24h")) for _ in range(requests // 5)
    ]
    files = f"{bucket.count:,} files"
    return {f"REST, {files}": through_rest, f"CLI, {files}": through_cli}
