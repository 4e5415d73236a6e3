"""Running the tools in turn, under equal conditions."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.environments import Env, at_home
from benchmarks.results import Run
from benchmarks.trees import check_copy, empty_large_files

SETTLE_SECONDS = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Copy:
    tree: Path
    figures: Run


@dataclass(frozen=True)
class Dataset:
    url: str
    digests: Mapping[str, str]

    def subfolder(self, name: str) -> "Dataset":
        start = f"{name}/"
        inside = {
            path.removeprefix(start): digest
            for path, digest in self.digests.items()
            if path.startswith(start)
        }
        return Dataset(f"{self.url}/{name}", inside)


# Takes the source, an empty folder, and the whole environment to run in.
Tool = Callable[[str, Path, Env], Copy]


def settle() -> None:
    """Finish earlier writes, so that no run pays for them."""
    os.sync()
    time.sleep(SETTLE_SECONDS)


def new_home(scratch: Path, origin: Env) -> tuple[Path, Env]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    return folder, at_home(folder, origin)


def in_turn(names: Iterable[str], rounds: int, once: Callable[[str], Run]) -> dict[str, list[Run]]:
    """Each round begins with another tool."""
    runs: dict[str, list[Run]] = {name: [] for name in names}
    order = [*runs]
    for _ in range(rounds):
        for name in order:
            runs[name].append(once(name))
            log.info("  %s took %.2f s", name, runs[name][-1]["wall"])
        order = order[1:] + order[:1]
    return runs


def checked_copy(tool: Tool, dataset: Dataset, scratch: Path, origin: Env) -> Run:
    copy = tool(dataset.url, *new_home(scratch, origin))
    check_copy(copy.tree, dataset.digests)
    empty_large_files(copy.tree)
    return copy.figures


def scaled(figures: Run, factor: float) -> Run:
    """From a subset to the whole."""
    kept = ("memory", "misses")
    return {name: value * (1 if name in kept else factor) for name, value in figures.items()}
