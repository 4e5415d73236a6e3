"""Results as Markdown."""

from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.contest import Run
from benchmarks.tools import OURS


def report(heading: str, runs_by_tool: Mapping[str, Sequence[Run]]) -> str:
    lines = [
        f"### {heading}",
        "",
        "| Tool | Wall time (s) | CPU time (s) | Peak memory (MB) |",
        "|---|---|---|---|",
    ]
    for tool, runs in runs_by_tool.items():
        wall = _spread([run.usage.wall_seconds for run in runs], ".2f")
        cpu = _spread([run.usage.cpu_seconds for run in runs], ".2f")
        memory = _spread([run.usage.peak_bytes / 1e6 for run in runs], ".0f")
        lines.append(f"| {tool} | {wall} | {cpu} | {memory} |")
    for note in [*_comparison(runs_by_tool), *_cache_warnings(runs_by_tool)]:
        lines += ["", note]
    return "\n".join(lines) + "\n"


def _spread(values: Sequence[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}}–{max(values):{style}})"


def _comparison(runs_by_tool: Mapping[str, Sequence[Run]]) -> list[str]:
    wall = {
        tool: median(run.usage.wall_seconds for run in runs) for tool, runs in runs_by_tool.items()
    }
    ours = wall.pop(OURS, None)
    if ours is None or not wall:
        return []
    peer = min(wall, key=wall.__getitem__)
    return [f"{OURS} ran at {wall[peer] / ours:.2f}× the speed of the fastest peer, {peer}."]


def _cache_warnings(runs_by_tool: Mapping[str, Sequence[Run]]) -> list[str]:
    return [
        f"Warning: {misses} timed requests of {tool} missed the origin's cache, which slows them."
        for tool, runs in runs_by_tool.items()
        if (misses := sum(run.cache_misses for run in runs))
    ]
