"""How quickly the daemon answers while a staging uses every core."""

import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil

from benchmarks.bench import Bench
from benchmarks.cache import Cache, cache_in
from benchmarks.contest import new_home, settle
from benchmarks.results import Result, Run
from benchmarks.synthetic.buckets import Digests, Pictures
from benchmarks.trees import check_copy

ROUTES = ("/healthz", "/v1/status")
EVERY_SECONDS = 0.02


def busy(bench: Bench) -> Iterator[Result]:
    bucket, done = Pictures(bench.sizes.many_files, 10), Event()
    home = new_home(bench.scratch, bench.synthetic.env)
    with cache_in(*home) as cache, ThreadPoolExecutor(len(ROUTES)) as threads:
        settle()
        psutil.cpu_percent()
        probes = {route: threads.submit(_probe, cache, route, done) for route in ROUTES}
        try:
            tree = cache.stage(bucket.url)
        finally:
            done.set()
        load = psutil.cpu_percent()
        rows = {route: [probe.result()] for route, probe in probes.items()}
    check_copy(tree, Digests(bucket))
    note = (
        f"The cores were {load:.0f}% busy. A request is due every {EVERY_SECONDS * 1000:.0f} ms "
        "and is timed from then, so a stall counts for each request that it delays."
    )
    title = f"Answers during a staging of {bucket.count:,} files"
    yield Result("busy", title, rows, notes=[note], stand_in=True)


def _probe(cache: Cache, route: str, done: Event) -> Run:
    latencies = []
    with cache.rest() as rest:
        for due in itertools.count(time.perf_counter(), EVERY_SECONDS):
            time.sleep(max(0, due - time.perf_counter()))
            rest.call("GET", route)
            latencies.append(time.perf_counter() - due)
            if done.is_set():
                break
    latencies.sort()
    shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "longest": 1}
    ranks = {name: math.ceil(share * len(latencies)) - 1 for name, share in shares.items()}
    return {"requests": len(latencies)} | {name: latencies[rank] for name, rank in ranks.items()}
