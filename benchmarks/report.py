"""Results as Markdown."""

from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.contest import Run
from benchmarks.tools import OURS, UNCHECKED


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
    ours, unchecked, notes = wall.pop(OURS, None), wall.pop(UNCHECKED, None), []
    if ours and wall:
        peer = min(wall, key=wall.__getitem__)
        notes.append(
            f"{OURS} ran at {wall[peer] / ours:.2f}× the speed of the fastest peer, {peer}."
        )
    if ours and unchecked:
        notes.append(f"The quick check changed its time by {ours / unchecked - 1:+.1%}.")
    return notes


def _cache_warnings(runs_by_tool: Mapping[str, Sequence[Run]]) -> list[str]:
    return [
        f"Warning: {misses} timed requests of {tool} missed the origin's cache, which slows them."
        for tool, runs in runs_by_tool.items()
        if (misses := sum(run.cache_misses for run in runs))
    ]
