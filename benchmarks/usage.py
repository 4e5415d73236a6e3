"""What a piece of work costs, over all the processes that take part in it."""

import contextlib
import itertools
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event

import psutil

SAMPLE_SECONDS = 0.05
# Looking for new processes reads all of /proc, so it is done less often than sampling them.
SAMPLES_PER_SEARCH = 10


@dataclass(frozen=True)
class Usage:
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int


def measure(work: Callable[[], None], daemons: Sequence[psutil.Process] = ()) -> Usage:
    """Count the processes that `work` runs and waits for, and `daemons` with their descendants."""
    bystanders = set(_descendants([psutil.Process()]))

    def participants() -> set[psutil.Process]:
        started = set(_descendants([psutil.Process()])) - bystanders
        return {*started, *daemons, *_descendants(daemons)}

    done = Event()
    with ThreadPoolExecutor(1) as sampler:
        cpu_before = _cpu_seconds(daemons)
        peak = sampler.submit(_peak_memory, participants, done)
        start = time.perf_counter()
        try:
            work()
            wall = time.perf_counter() - start
        finally:
            done.set()
        return Usage(wall, _cpu_seconds(daemons) - cpu_before, peak.result())


def _descendants(parents: Sequence[psutil.Process]) -> list[psutil.Process]:
    return [child for parent in parents for child in parent.children(recursive=True)]


def _cpu_seconds(daemons: Sequence[psutil.Process]) -> float:
    """The kernel adds an ended process's time to its parent's, so no worker's share is lost."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    total = ended.ru_utime + ended.ru_stime
    for process in [*daemons, *_descendants(daemons)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _peak_memory(participants: Callable[[], set[psutil.Process]], done: Event) -> int:
    """The largest sum of resident sizes. Pages that processes share count once for each."""
    peak = 0
    processes: set[psutil.Process] = set()
    for sample in itertools.count():
        finished = done.wait(SAMPLE_SECONDS)
        if finished or sample % SAMPLES_PER_SEARCH == 0:
            processes = participants()
        peak = max(peak, sum(map(_resident_bytes, processes)))
        if finished:
            break
    return peak


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
