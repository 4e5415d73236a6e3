"""Running the tools in turn, under equal conditions."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.origin import Origin
from benchmarks.programs import SEARCH_PATH
from benchmarks.tools import Tool
from benchmarks.trees import check_copy, empty_large_files
from benchmarks.upload import Dataset
from benchmarks.usage import Usage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    usage: Usage
    cache_misses: int


def compete(
    tools: Mapping[str, Tool], dataset: Dataset, origin: Origin, rounds: int, scratch: Path
) -> dict[str, list[Run]]:
    # The cache is keyed on the request, and each tool words its requests in its own way.
    for name, tool in tools.items():
        log.info("%s: warming the origin for %s", dataset.url, name)
        run_once(tool, dataset, origin, scratch)

    return in_turn([*tools], rounds, lambda name: run_once(tools[name], dataset, origin, scratch))


def in_turn(names: list[str], rounds: int, once: Callable[[str], Run]) -> dict[str, list[Run]]:
    """Each round begins with another tool."""
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            runs[name].append(once(name))
            log.info("%s took %.2f s", name, runs[name][-1].usage.wall_seconds)
    return runs


def run_once(tool: Tool, dataset: Dataset, origin: Origin, scratch: Path) -> Run:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    # Nothing is inherited, so that the user's own profiles, proxies and settings play no part.
    env = {**origin.env, "PATH": SEARCH_PATH, "HOME": str(folder), "LANG": "C.UTF-8"}
    misses_before = origin.nginx.misses()
    copy = tool(dataset.url, folder, env)
    check_copy(copy.tree, dataset.digests)
    empty_large_files(folder)
    return Run(copy.usage, origin.nginx.misses() - misses_before)
