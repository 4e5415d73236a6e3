"""The benchmarks that are programs of their own. What they print goes into the report."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks import BenchmarkError
from benchmarks.bench import Bench
from benchmarks.programs import CHECKOUT
from benchmarks.results import Result

TITLES = {
    "extraction": "From a zip",
    "packs": "From Google Drive, with a pack",
    "shuffle_buffer": "Shuffling in tf.data",
}


def standalone(name: str, bench: Bench) -> Iterator[Result]:
    arguments = {
        "extraction": ["--cifar", str(bench.cifar), "--runs", str(bench.rounds)],
        "packs": ["--cifar", str(bench.cifar)],
    }
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments.get(name, [])]
    done = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise BenchmarkError(f"benchmarks.{name} exited with {done.returncode}.")
    yield Result(name, TITLES[name], {}, notes=[done.stdout.strip().removeprefix("### ")])
