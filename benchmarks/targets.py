"""Each target, and whether the results meet it."""

import functools
from collections.abc import Callable, Iterator, Mapping

from benchmarks.experiments.scale import BROKEN, EVICTION, LAYOUTS, TENTH, UNBROKEN
from benchmarks.origin import MAIN
from benchmarks.results import OURS, Record, Result
from benchmarks.tables import table

Results = Mapping[str, Result]
# What was measured, and whether that is enough. A KeyError means that it was not measured.
Verdict = tuple[str, bool]

SAME_MEMORY = 1.1
MOST_WAKEUPS = 2


def _faster(result: Result, times: float, peer: str | None = None) -> Verdict:
    peer = peer or result.fastest_peer() or ""
    speed, mark = result.speed_against(peer), ", scaled" * (peer in result.subsets)
    seconds = f"{result.median(OURS):.1f} s against {result.median(peer):.1f} s{mark}"
    return f"{speed:.2f}× {peer} ({seconds})", speed >= times


def _all(*verdicts: Verdict) -> Verdict:
    return "; ".join(text for text, _ in verdicts), all(met for _, met in verdicts)


def _copy(workload: str, times: float, peer: str | None, results: Results) -> Verdict:
    return _faster(results[f"copy/{MAIN}/{workload}"], times, peer)


def _mount(results: Results) -> Verdict:
    return _all(_faster(results["mount"], 20, "cp"), _faster(results["mount"], 1, "rclone"))


def _refresh(results: Results) -> Verdict:
    result = results["refresh"]
    reads = max(result.values(OURS, "reads"))
    speeds = (_faster(result, 2, peer) for peer in ("s5cmd", "rclone"))
    return _all((f"{reads:.0f} objects read", not reads), *speeds)


def _cached(results: Results) -> Verdict:
    found = [results["cached"], *(r for key, r in results.items() if key.startswith("cached/"))]
    verdicts = []
    for way, limit in (("REST", 0.01), ("CLI", 0.25)):
        times = [r.median(row, "latency") for r in found for row in r.rows if row.startswith(way)]
        text = f"{way} {min(times) * 1000:.1f} to {max(times) * 1000:.1f} ms"
        verdicts.append((text, max(times) <= limit))
    return _all(*verdicts)


def _busy(results: Results) -> Verdict:
    slowest = {route: results["busy"].median(route, "p99") for route in results["busy"].rows}
    return _all(*((f"`{route}` {p99 * 1000:.0f} ms", p99 <= 0.1) for route, p99 in slowest.items()))


def _scale(layout: str, results: Results) -> Verdict:
    result = results[f"scale/{layout}"]
    row = UNBROKEN if UNBROKEN in result.rows else BROKEN
    ratio = result.median(row, "per_file") / result.median(TENTH, "per_file")
    peak = max(result.median(each, "memory") for each in result.rows)
    finished = EVICTION in result.rows
    return _all(
        (f"{result.files:,} files: {ratio:.2f}×{', with a kill' * (row == BROKEN)}", ratio <= 1.3),
        (f"{peak / 1e6:.0f} MB", peak < 600e6),
        ("all three work" if finished else "unfinished", finished),
    )


def _memory(results: Results) -> Verdict:
    small, large = (results["memory"].median(row, "memory") for row in results["memory"].rows)
    return f"{large / 1e6:.0f} MB against {small / 1e6:.0f} MB", large <= small * SAME_MEMORY


def _idle(results: Results) -> Verdict:
    [run] = results["idle"].rows[OURS]
    return _all(
        (f"{run['memory'] / 1e6:.0f} MB", run["memory"] < 100e6),
        (f"{run['workers']:.0f} workers", not run["workers"]),
        (f"{run['wakeups']:.1f} wake-ups a second", run["wakeups"] <= MOST_WAKEUPS),
    )


def _daemon_share(results: Results) -> Verdict:
    result = results[f"copy/{MAIN}/cifar"]
    each = result.median(OURS, "daemon_cpu") / result.files
    return f"{each * 1e6:.1f} µs a file", each <= 1 / 50_000


def _targets() -> Iterator[tuple[str, str, Callable[[Results], Verdict]]]:
    def copy(workload: str, times: float, peer: str | None = None) -> Callable[[Results], Verdict]:
        return functools.partial(_copy, workload, times, peer)

    yield "CIFAR-10, 60,000 files", "2× the fastest peer", copy("cifar", 2)
    yield "5,000 × 110 kB", "1.3× the fastest peer", copy("medium", 1.3)
    yield "2 × 1 GiB with a CRC", "1× s5cmd", copy("large-crc", 1, "s5cmd")
    yield (
        "2 × 1 GiB with a multipart ETag",
        "1× s5cmd+md5sum",
        copy("large-etag", 1, "s5cmd+md5sum"),
    )
    yield "5,000 files on a slow mount", "20× `cp -r`, 1× rclone", _mount
    yield "60,000 files, nothing changed", "no object read; 2× each `sync`", _refresh
    yield "Cached, with max-age †", "REST 10 ms, CLI 250 ms, at any size", _cached
    yield "Answers during a staging †", "99% within 100 ms", _busy
    for layout, wording in LAYOUTS.items():
        yield (
            f"1.28 million files {wording} †",
            "time per file within 1.3× that of a tenth; under 600 MB; resume, refresh, eviction",
            functools.partial(_scale, layout),
        )
    yield "One 20 GiB file †", f"memory within {SAME_MEMORY}× that for 2 GiB", _memory
    yield (
        "Idle daemon †",
        f"under 100 MB; no workers; up to {MOST_WAKEUPS} wake-ups a second",
        _idle,
    )
    yield "The daemon's own CPU, on CIFAR-10", "20 µs a file: 50,000 a second", _daemon_share


def targets(record: Record) -> str:
    rows = []
    for work, target, judge in _targets():
        try:
            measured, met = judge(record.results)
            rows.append(
                [work, target, measured, "" if record.smoke else "yes" if met else "**no**"]
            )
        except KeyError:
            rows.append([work, target, "not measured", ""])
    footnote = "† From a stand-in for S3 that computes its objects, not from MinIO."
    return f"{table(['Work', 'Target', 'Measured', 'Met'], rows)}\n\n{footnote}\n"
