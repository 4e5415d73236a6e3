"""Copying a bucket: against the peers, and with no daemon running."""

import functools
from collections.abc import Iterator, Mapping

from benchmarks.bench import Bench
from benchmarks.contest import Dataset, Tool, checked_copy, in_turn, scaled
from benchmarks.origin import CONDITIONS, MAIN, Origin, running_origin
from benchmarks.results import OURS, Result, Run
from benchmarks.tools import TOOLS, stagecache
from benchmarks.upload import ensure_uploaded
from benchmarks.workloads import Workload, workloads

COLD = f"{OURS}, no daemon"


def copying(name: str, condition: str, bench: Bench) -> Iterator[Result]:
    workload = workloads(bench.cifar, bench.smoke)[name]
    usual = [OURS, workload.peer]
    if condition == MAIN:
        usual += ["rclone", "s3fs"] if "s3fs" in workload.subsets else ["rclone"]
    # Here a tool may be asked for that does not run by default.
    names = [tool for tool in bench.tools or usual if tool != "cp"]
    tools = {tool: TOOLS[tool] for tool in names}
    yield _contest(bench, f"copy/{condition}/{name}", workload, condition, tools)


def cold_start(bench: Bench) -> Iterator[Result]:
    workload = workloads(smoke=bench.smoke)["medium"]
    tools: dict[str, Tool] = {COLD: functools.partial(stagecache, running=False)}
    if not bench.smoke:
        tools[OURS] = stagecache
    result = _contest(bench, "cold", workload, MAIN, tools)
    result.title = f"Cold start: {result.title}"
    yield result


def _contest(
    bench: Bench, key: str, workload: Workload, condition: str, tools: Mapping[str, Tool]
) -> Result:
    with running_origin(bench.work, CONDITIONS[condition]) as origin:
        whole = ensure_uploaded(workload, origin.minio, bench.work, bench.scratch)
        origin.nginx.load_into_memory(workload.bucket)
        files = len(whole.digests)
        subsets = {
            tool: subset
            for tool, folder in workload.subsets.items()
            if tool in tools and (subset := whole.subfolder(folder)).digests
        }

        def once(tool: str) -> Run:
            dataset = subsets.get(tool, whole)
            figures = _warm_copy(bench, tools[tool], dataset, origin)
            return scaled(figures, files / len(dataset.digests))

        rows = in_turn(tools, bench.rounds, once)
    title = f"{workload.title} ({CONDITIONS[condition]})"
    size = max((int(run.get("bytes", 0)) for runs in rows.values() for run in runs), default=0)
    sizes = {tool: len(subset.digests) for tool, subset in subsets.items()}
    return Result(key, title, rows, files, size, subsets=sizes)


def _warm_copy(bench: Bench, tool: Tool, dataset: Dataset, origin: Origin) -> Run:
    copy = functools.partial(checked_copy, tool, dataset, bench.scratch, origin.env)
    return origin.once_warm(copy, tries=1 if bench.smoke else 3)
