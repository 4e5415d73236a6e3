"""Time stagecache and its peers on a cloud-like origin, and print a Markdown table."""

import argparse
import contextlib
from pathlib import Path

import psutil

from benchmarks.contest import compete
from benchmarks.origin import add_origin_options, running_origin
from benchmarks.programs import run_main
from benchmarks.report import report
from benchmarks.tools import TOOLS, USUAL
from benchmarks.trees import temporary_folder
from benchmarks.upload import ensure_uploaded
from benchmarks.workloads import workloads


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--cifar", type=Path, metavar="PATH", help="CIFAR-10 as JPEGs: a folder or a tar archive"
    )
    parser.add_argument(
        "--workloads", nargs="+", choices=workloads(), default=["cifar"], help="default: cifar"
    )
    parser.add_argument(
        "--tools", nargs="+", choices=TOOLS, default=USUAL, help=f"default: {' '.join(USUAL)}"
    )
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each tool (default: 3)")
    parser.add_argument(
        "--work",
        type=Path,
        metavar="DIR",
        help="keep the uploads and the origin's cache here, on the disk to measure",
    )
    add_origin_options(parser)
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    return args


def main() -> None:
    args = parse_args()
    tools = {name: TOOLS[name] for name in args.tools}
    chosen = {name: workloads(args.cifar)[name] for name in args.workloads}
    conditions = (
        f"{'HTTPS' if args.tls else 'HTTP'}, {args.latency_ms} ms, "
        f"{len(psutil.Process().cpu_affinity())} cores, median (range) of {args.runs}"
    )

    with contextlib.ExitStack() as stack:
        # Not /tmp, which may be in memory.
        work = (args.work or stack.enter_context(temporary_folder(Path("/var/tmp")))).resolve()
        origin = stack.enter_context(running_origin(work, args.latency_ms, args.tls))
        # Nothing in here is deleted until the end: see `empty_large_files`.
        scratch = stack.enter_context(temporary_folder(work))
        datasets = {
            name: ensure_uploaded(name, workload, origin.minio, work, scratch)
            for name, workload in chosen.items()
        }
        for name, dataset in datasets.items():
            runs = compete(tools, dataset, origin, args.runs, scratch)
            heading = f"{chosen[name].title}: {len(dataset.digests):,} files, {conditions}"
            print(report(heading, runs), flush=True)


if __name__ == "__main__":
    run_main(main)
