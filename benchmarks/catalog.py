"""The experiments, in the order in which they run."""

import functools
from collections.abc import Collection

from benchmarks.bench import Experiment
from benchmarks.experiments import standalone
from benchmarks.experiments.busy import busy
from benchmarks.experiments.cached import cached
from benchmarks.experiments.copying import cold_start, copying
from benchmarks.experiments.idle import idle
from benchmarks.experiments.loader import loader
from benchmarks.experiments.memory import memory
from benchmarks.experiments.mount import mount
from benchmarks.experiments.refresh import refresh
from benchmarks.experiments.scale import scale

# `memory` needs the most disk, and `scale` ends by deleting millions of files.
AFTER_COPY: dict[str, Experiment] = {
    "cold": cold_start,
    "refresh": refresh,
    "mount": mount,
    "loader": loader,
    "cached": cached,
    "busy": busy,
    "idle": idle,
    "scale": scale,
}
USUAL = ["memory", "copy", *AFTER_COPY]
ALL = [*USUAL, *standalone.TITLES]


def parts(
    names: Collection[str], workloads: Collection[str], conditions: Collection[str]
) -> dict[str, Experiment]:
    """The pieces in which a run can be resumed."""
    every: dict[str, Experiment] = {"memory": memory}
    for condition in conditions:
        for workload in workloads:
            every[f"copy/{condition}/{workload}"] = functools.partial(copying, workload, condition)
    every |= AFTER_COPY
    every |= {name: functools.partial(standalone.standalone, name) for name in standalone.TITLES}
    return {part: each for part, each in every.items() if part.partition("/")[0] in names}
