"""How many requests a worker makes at once: more while that helps, fewer when throttled."""

from __future__ import annotations

import time

from stagecache.engine.tasks import Gate

_WEIGHT_OF_A_REQUEST = 64 << 10
_SHORTEST_ROUND = 0.05
_WORTHWHILE_GAIN = 1.05
_ROUNDS_BETWEEN_PROBES = 4


class Pacer(Gate):
    """A round lasts until as many requests have ended as may run at once."""

    def __init__(self, first: int, most: int) -> None:
        super().__init__(first)
        self._most = most
        self._growth = 2.0
        self._before_probe: tuple[int, float] | None = None  # The limit, and the rate at it.
        self._rest = 0
        self._throttled_at = 0.0
        self._begin_round()

    def _begin_round(self) -> None:
        self._began, self._ended, self._work = time.monotonic(), 0, 0
        self._saturated = False

    def finished(self, size: int) -> None:
        """Leave the gate, having read that many bytes."""
        self._ended += 1
        self._work += size + _WEIGHT_OF_A_REQUEST
        self._saturated |= self.used >= self.limit
        if self._ended >= self.limit:
            elapsed = time.monotonic() - self._began
            if elapsed >= _SHORTEST_ROUND:
                if self._saturated:
                    self._adjust(self._work / elapsed)
                self._begin_round()
        self.leave()

    def throttled(self, asked_at: float) -> None:
        # Requests that were under way at the last cut say nothing about the new limit.
        if asked_at > self._throttled_at:
            self._throttled_at = time.monotonic()
            self.limit = max(1, self.limit // 2)
            self._growth, self._before_probe, self._rest = 1.25, None, 1
            self._begin_round()

    def _adjust(self, rate: float) -> None:
        before, self._before_probe = self._before_probe, None
        if before and rate < before[1] * _WORTHWHILE_GAIN:
            self._rest = _ROUNDS_BETWEEN_PROBES
            if rate < before[1] / _WORTHWHILE_GAIN:
                self.limit = before[0]
        elif self._rest:
            self._rest -= 1
        elif self.limit < self._most:
            self._before_probe = (self.limit, rate)
            self.limit = min(self._most, max(self.limit + 1, int(self.limit * self._growth)))
