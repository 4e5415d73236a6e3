"""What the daemon costs when it has had nothing to do for a while."""

import contextlib
import time
from collections.abc import Iterator

import psutil

from benchmarks import BenchmarkError
from benchmarks.bench import Bench
from benchmarks.cache import cache_in
from benchmarks.contest import new_home
from benchmarks.programs import wait_for
from benchmarks.results import OURS, Result
from benchmarks.synthetic.buckets import Digests, Pictures
from benchmarks.trees import check_copy
from benchmarks.usage import TICKS_A_SECOND


def idle(bench: Bench) -> Iterator[Result]:
    bucket, quiet = Pictures(bench.sizes.many_files, 10), bench.sizes.quiet_seconds
    with cache_in(*new_home(bench.scratch, bench.synthetic.env)) as cache:
        tree, staged = cache.stage(bucket.url), time.monotonic()
        check_copy(tree, Digests(bucket))
        figures: dict[str, float] = {}
        # Workers that stay are a result, not a failure.
        with contextlib.suppress(BenchmarkError):
            wait_for(lambda: not cache.workers(), "no workers", bench.sizes.worker_patience, 0.5)
            figures["workers_gone"] = time.monotonic() - staged
        daemon = psutil.Process(cache.pid())
        time.sleep(quiet / 20)
        ticks, sleeps = _ticks(daemon), _sleeps(daemon)
        time.sleep(quiet)
        woken = sum(count - sleeps.get(thread, 0) for thread, count in _sleeps(daemon).items())
        workers = cache.workers()
        figures |= {
            "memory": sum(process.memory_info().rss for process in [daemon, *workers]),
            "workers": len(workers),
            "ticks": _ticks(daemon) - ticks,
            "wakeups": woken / quiet,
        }
    note = f"Over {quiet:g} quiet seconds. A tick is {1000 / TICKS_A_SECOND:g} ms of CPU."
    title = f"Idle daemon, after a staging of {bucket.count:,} files"
    yield Result("idle", title, {OURS: [figures]}, notes=[note], stand_in=True)


def _ticks(daemon: psutil.Process) -> int:
    times = daemon.cpu_times()
    return round((times.user + times.system) * TICKS_A_SECOND)


def _sleeps(daemon: psutil.Process) -> dict[int, int]:
    """How often each thread has gone to sleep."""
    counts = {}
    for thread in daemon.threads():
        with contextlib.suppress(psutil.NoSuchProcess):
            counts[thread.id] = psutil.Process(thread.id).num_ctx_switches().voluntary
    return counts
