"""Runs the chosen experiments, and writes the table, the JSON and the chart."""

import argparse
import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import BenchmarkError, catalog, provenance
from benchmarks.bench import SMOKE, Bench, Experiment, Sizes
from benchmarks.chart import chart
from benchmarks.options import parse_args
from benchmarks.programs import run_main
from benchmarks.report import report
from benchmarks.results import load, save
from benchmarks.synthetic.control import running_synthetic
from benchmarks.tables import section
from benchmarks.trees import temporary_folder
from benchmarks.upload import is_uploaded
from benchmarks.workloads import workloads

# For this long, ext4 without a journal steps over each deleted inode when it creates a file.
AFTER_DELETING_SECONDS = 65

log = logging.getLogger("benchmarks")


@contextlib.contextmanager
def scratch_in(work: Path, smoke: bool) -> Iterator[Path]:
    mark = work / "last-deletion"
    if not smoke and mark.exists():
        left = mark.stat().st_mtime + AFTER_DELETING_SECONDS - time.time()
        if left > 0:
            log.info("Waiting %.0f s for the disk to get over the last run's deletions", left)
            time.sleep(left)
    try:
        with temporary_folder(work) as scratch:
            yield scratch
            log.info("Deleting the copies")
    finally:
        if not smoke:
            os.sync()
            mark.touch()


def run_part(part: str, experiment: Experiment, bench: Bench, path: Path, settings: str) -> None:
    record, results = load(path, bench.smoke), {}
    record.machine = provenance.machine()
    record.finished.pop(part, None)
    for result in experiment(bench):
        result.measured = provenance.now()
        record.results[result.key] = results[result.key] = result
        save(record, path)
    record.finished[part] = settings
    save(record, path)
    print(*map(section, results.values()), sep="\n", flush=True)


def _settings(part: str, args: argparse.Namespace) -> str:
    names = ("layouts", "scale_files", "unbroken") if part == "scale" else ("tools", "runs")
    return ", ".join(f"{name}={getattr(args, name)}" for name in names)


def run_parts(args: argparse.Namespace, path: Path) -> list[str]:
    """Returns the parts that failed, which do not stop the others."""
    parts = catalog.parts(args.experiments, args.workloads, args.conditions)
    if args.resume:
        done = load(path, args.smoke).finished
        parts = {
            part: run for part, run in parts.items() if done.get(part) != _settings(part, args)
        }
    if not parts:
        return []
    needs_cifar = any(part == "refresh" or part.endswith("/cifar") for part in parts)
    if needs_cifar and not (
        args.smoke or args.cifar or is_uploaded(workloads()["cifar"], args.work)
    ):
        raise BenchmarkError("Pass --cifar PATH, or choose other experiments or --workloads.")

    failed, began = [], time.monotonic()
    with scratch_in(args.work, args.smoke) as scratch, running_synthetic() as synthetic:
        bench = Bench(
            work=args.work,
            scratch=scratch,
            synthetic=synthetic,
            smoke=args.smoke,
            sizes=dataclasses.replace(
                SMOKE if args.smoke else Sizes(), scale_files=args.scale_files
            ),
            rounds=args.runs,
            cifar=args.cifar,
            tools=args.tools,
            layouts=args.layouts,
            unbroken=args.unbroken,
            torch_python=args.torch_python,
        )
        for part, experiment in parts.items():
            log.info("%s (at %.0f s)", part, time.monotonic() - began)
            try:
                run_part(part, experiment, bench, path, _settings(part, args))
            except BenchmarkError as error:
                log.error("%s failed: %s", part, error)
                failed.append(part)
    return failed


def main() -> None:
    args = parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    path = args.work / ("smoke.json" if args.smoke else "results.json")
    failed = [] if args.report else run_parts(args, path)
    if path.exists():
        record = load(path, args.smoke)
        path.with_suffix(".md").write_text(report(record), "utf-8")
        path.with_suffix(".svg").write_text(chart(record), "utf-8")
        log.info("The results are in %s, .md and .svg", path)
    elif args.report:
        raise BenchmarkError(f"There is no {path} yet.")
    if failed:
        raise BenchmarkError(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    run_main(main)
