"""Bringing a copy up to date when nothing has changed."""

import functools
from collections.abc import Callable, Iterator

from benchmarks import BenchmarkError
from benchmarks.bench import Bench
from benchmarks.cache import cache_in
from benchmarks.contest import Copy, in_turn, new_home
from benchmarks.environments import for_rclone, for_s5cmd
from benchmarks.origin import CONDITIONS, MAIN, running_origin
from benchmarks.programs import run
from benchmarks.results import OURS, Result, Run
from benchmarks.tools import RCLONE_S3_TUNING, RCLONE_TUNING, S5CMD, rclone_remote, timed
from benchmarks.trees import check_copy
from benchmarks.upload import ensure_uploaded
from benchmarks.workloads import workloads


def refresh(bench: Bench) -> Iterator[Result]:
    workload = workloads(bench.cifar, bench.smoke)["cifar"]
    with running_origin(bench.work, CONDITIONS[MAIN], count_reads=True) as origin:
        dataset = ensure_uploaded(workload, origin.minio, bench.work, bench.scratch)
        origin.nginx.load_into_memory(workload.bucket)
        folder, env = new_home(bench.scratch, origin.env)
        url, tree = dataset.url, folder / "tree"
        with cache_in(folder, env) as cache:
            # Both peers take a local file of the right size that is newer as up to date.
            run("cp", "-r", "--no-preserve=mode", cache.stage(url), tree, env=env)
            if not origin.nginx.reads():
                raise BenchmarkError("The origin did not count the reads of the first copy.")

        def stagecache() -> Copy:
            with cache_in(folder, env) as cache:
                return cache.timed_stage(url)

        s5cmd = [*S5CMD, "sync", f"{url}/*", f"{tree}/"]
        rclone = ["rclone", "sync", *RCLONE_TUNING, *RCLONE_S3_TUNING, "--update"]
        tools: dict[str, Callable[[], Copy]] = {
            OURS: stagecache,
            "s5cmd": lambda: Copy(tree, timed(s5cmd, env=for_s5cmd(env))),
            "rclone": lambda: Copy(
                tree, timed([*rclone, rclone_remote(url), tree], env=for_rclone(env))
            ),
        }

        def once(tool: str) -> Run:
            before = origin.nginx.reads()
            copy = tools[tool]()
            check_copy(copy.tree, dataset.digests)
            return copy.figures | {"reads": origin.nginx.reads() - before}

        def once_warm(tool: str) -> Run:
            return origin.once_warm(functools.partial(once, tool), 1 if bench.smoke else 3)

        rows = in_turn(bench.chosen(tools), bench.rounds, once_warm)
    files = len(dataset.digests)
    note = "The peers run `sync`. stagecache has a new daemon, with no workers, each time."
    yield Result("refresh", f"{files:,} files, nothing changed", rows, files, notes=[note])
