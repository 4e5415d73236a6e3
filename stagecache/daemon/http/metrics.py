"""Prometheus metrics. Every label has a fixed set of values: never a source, dataset or user."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

from starlette.requests import Request
from starlette.responses import Response

from stagecache.auth.callers import DAEMON
from stagecache.core.errors import Code
from stagecache.core.inventory import Mirror, StreamStatus, Usage
from stagecache.core.layout import RELEASE
from stagecache.core.model import ENDED, Lease, OutputFolder, State
from stagecache.daemon.engine import Engine
from stagecache.daemon.http.replies import Routes
from stagecache.daemon.resources import DURATION_BOUNDS
from stagecache.store.leases import Processes

if TYPE_CHECKING:
    from prometheus_client import Metric


def add_metrics(routes: Routes, engine: Engine) -> None:
    collector = _Collector(engine)

    @routes.add("GET", "/metrics")
    async def metrics(request: Request) -> Response:
        # Not at the start, which a job is waiting for.
        from prometheus_client.exposition import choose_encoder

        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        collector.usage = await engine.resources.space.ledger.usage()
        collector.outputs = await engine.outputs.all()
        return Response(encode(collector.registry), headers={"content-type": media_type})


class _Collector:
    """Reads the engine at each scrape."""

    usage: Usage
    outputs: list[OutputFolder]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unrefreshed_since: dict[str, float] = {}

    @functools.cached_property
    def registry(self) -> Any:
        from prometheus_client import CollectorRegistry, ProcessCollector

        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        return registry

    def collect(self) -> Iterator[Metric]:
        yield _gauge("build_info", "The daemon's release.", {RELEASE: 1}, "release")
        yield from self._cache()
        yield from self._stagings()
        yield from self._streams()
        yield from self._mirrors()
        yield from self._outputs()

    def _cache(self) -> Iterator[Metric]:
        usage, resources = self.usage, self._engine.resources
        trees = resources.store.trees.values()
        processes = Processes()
        leases = [(tree, resources.store.leases(tree, processes)) for tree in trees]
        held = sum(tree.header.cost.bytes for tree, on_it in leases if on_it)
        kinds = Counter(lease.kind for _, on_it in leases for lease in on_it)
        yield _gauge("used_bytes", "Space in use, or promised to stagings.", usage.used)
        yield _gauge("quota_bytes", "The quota, or what the disk allows if less.", usage.quota)
        yield _gauge("free_bytes", "What can be written without evicting.", usage.free)
        yield _gauge("unfinished_bytes", "Copies that no job is working on.", usage.unfinished)
        yield _gauge("deleting_bytes", "What is evicted, and not yet deleted.", usage.deleting)
        yield _gauge("held_bytes", "At most this much cannot be evicted.", min(held, usage.used))
        yield _gauge("datasets", "Cached datasets.", len({tree.header.dataset for tree in trees}))
        yield _gauge("versions", "Cached versions of all datasets.", len(trees))
        yield _gauge("damaged_versions", "Versions found damaged.", sum(t.damaged for t in trees))
        yield _gauge("leases", "What holds data.", _each(Lease, "kind", kinds), "kind")
        yield _counter("evictions", "Versions evicted.", resources.space.evictions)

    def _stagings(self) -> Iterator[Metric]:
        from prometheus_client.core import HistogramMetricFamily

        totals = self._engine.resources.totals
        now = Counter(staging.state for staging in self._engine.stagings.all(DAEMON, most_ended=0))
        running = {state: now[state] for state in get_args(State) if state not in ENDED}
        # From zero, or else `increase` would miss the first of each.
        ended, failures = dict.fromkeys(ENDED, 0), dict.fromkeys(get_args(Code), 0)
        for (state, code), number in totals.ended.items():
            ended[state] += number
            if state == "failed":
                failures[code if code in failures else "internal"] += number
        yield _gauge("stagings", "Stagings under way.", running, "state")
        yield _counter("stagings_ended", "Stagings that have ended.", ended, "state")
        yield _counter("staging_failures", "Stagings that have failed.", failures, "code")
        yield _counter("fetched_bytes", "Bytes read from sources.", totals.fetched_bytes)
        yield _counter("fetched_files", "Files read from sources.", totals.fetched_files)
        yield _counter("hits", "Stagings that fetched nothing.", totals.hits)
        yield _counter("stale_answers", "Stagings served without their source.", totals.stale)
        yield HistogramMetricFamily(
            "stagecache_staging_duration_seconds",
            "From a request until it was ready.",
            [*zip([*map(str, DURATION_BOUNDS), "+Inf"], accumulate(totals.durations), strict=True)],
            totals.seconds,
        )

    def _streams(self) -> Iterator[Metric]:
        streams, waited = self._engine.streams.all(DAEMON), self._engine.streams.waited_seconds
        states = Counter(stream.state for stream in streams)
        windows = sum(stream.window_bytes or 0 for stream in streams)
        yield _gauge("streams", "Open streams.", _each(StreamStatus, "state", states), "state")
        yield _gauge("stream_window_bytes", "Space that streams' windows take.", windows)
        yield _counter("stream_wait_seconds", "How long consumers have waited for files.", waited)

    def _outputs(self) -> Iterator[Metric]:
        def total(field: str) -> int:
            return sum(getattr(each, field) for each in self.outputs)

        states = _each(OutputFolder, "state", Counter(each.state for each in self.outputs))
        failing = sum(each.error is not None for each in self.outputs)
        yield _gauge("outputs", "Outputs' folders.", states, "state")
        yield _gauge("failing_outputs", "Outputs whose destination last failed.", failing)
        yield _gauge("output_bytes", "What outputs' folders hold.", total("bytes"))
        yield _gauge("output_unsent_bytes", "What waits to be sent.", total("unsent_bytes"))
        yield _gauge("output_kept_files", "Kept back as possibly unfinished.", total("kept_files"))

    def _mirrors(self) -> Iterator[Metric]:
        mirrors, now = self._engine.mirrors.all(DAEMON), time.time()
        # One that has never been refreshed ages from the first scrape that saw it.
        self._unrefreshed_since = {
            m.id: m.refreshed.timestamp() if m.refreshed else self._unrefreshed_since.get(m.id, now)
            for m in mirrors
        }
        age = now - min(self._unrefreshed_since.values(), default=now)
        states = Counter(mirror.state for mirror in mirrors)
        failing = sum(mirror.error is not None for mirror in mirrors)
        yield _gauge("mirrors", "Mirrors.", _each(Mirror, "state", states), "state")
        yield _gauge("failing_mirrors", "Mirrors whose last refresh failed.", failing)
        yield _gauge("mirror_oldest_age_seconds", "Since the least fresh was refreshed.", age)


def _each(model: type, field: str, counts: Counter[Any]) -> dict[str, int]:
    return {value: counts[value] for value in get_args(get_type_hints(model)[field])}


def _family(
    kind: str, name: str, meaning: str, values: float | Mapping[str, float], label: str = ""
) -> Metric:
    from prometheus_client import Metric

    family = Metric(f"stagecache_{name}", meaning, kind)
    sample = family.name + ("_total" if kind == "counter" else "")
    if isinstance(values, Mapping):
        for labelled, value in values.items():
            family.add_sample(sample, {label: labelled}, value)
    else:
        family.add_sample(sample, {}, values)
    return family


_gauge = functools.partial(_family, "gauge")
_counter = functools.partial(_family, "counter")
