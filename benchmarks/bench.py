"""What every experiment is given."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.results import Result
from benchmarks.synthetic.control import Synthetic


@dataclass(frozen=True)
class Sizes:
    many_files: int = 60_000
    few_files: int = 100
    mounted_files: int = 5_000
    loader_files: int = 4_000
    scale_files: int = 1_280_000
    classes: int = 1_000
    object_mib: int = 20 * 1024
    requests: int = 50
    quiet_seconds: float = 20
    worker_patience: float = 120


SMOKE = Sizes(200, 10, 50, 100, 1_500, 10, 40, 5, 0.2, 0)


@dataclass(frozen=True)
class Bench:
    work: Path
    scratch: Path  # Nothing in it is deleted until the end: see `empty_large_files`.
    synthetic: Synthetic
    smoke: bool
    sizes: Sizes
    rounds: int
    cifar: Path | None
    tools: list[str] | None
    layouts: list[str]
    unbroken: bool
    torch_python: Path | None

    def chosen(self, tools: Iterable[str]) -> list[str]:
        """Those of an experiment's tools that were asked for: by default, all."""
        return [tool for tool in tools if self.tools is None or tool in self.tools]


Experiment = Callable[[Bench], Iterator[Result]]
