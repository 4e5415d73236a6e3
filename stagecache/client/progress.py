"""Progress on stderr: a bar in a terminal or a notebook, and occasional plain lines elsewhere."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from typing import Any

from stagecache.model import Staging
from stagecache.units import format_duration, format_size

_FIRST_LINE_SECONDS, _MOST_SECONDS_BETWEEN_LINES = 2.0, 60.0
_RATE_SECONDS = 10.0
_WEIGHT_OF_A_FILE = 64 << 10  # For the time left, small files count by their number.


class ProgressDisplay:
    def __init__(self) -> None:
        self._live = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar: Any = None
        self._began = time.monotonic()
        self._next_line = _FIRST_LINE_SECONDS
        self._samples: deque[tuple[float, int, int]] = deque()

    def show(self, staging: Staging) -> None:
        text, elapsed = self._describe(staging), time.monotonic() - self._began
        if self._live:
            self._draw(staging, text)
        elif elapsed >= self._next_line:
            self._next_line = elapsed + min(elapsed + 5, _MOST_SECONDS_BETWEEN_LINES)
            say(f"{staging.source}: {text}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self, staging: Staging, text: str) -> None:
        if self._bar is None:
            from tqdm import tqdm

            tqdm.monitor_interval = 0
            # The bar comes last: in a narrow terminal it gives way to the figures.
            shape = "{percentage:3.0f}% {desc} |{bar}|"
            size: dict[str, Any] = {"dynamic_ncols": True}
            if not _knows_its_size():  # tqdm would take it to have no room, and draw nothing.
                size = {"ncols": 100 if "ipykernel" in sys.modules else 79, "nrows": 24}
            self._bar = tqdm(total=1, bar_format=shape, leave=False, **size)
        done, total = _work(staging.progress.files, staging.progress.bytes), _total(staging)
        self._bar.n = min(1, done / total) if total else 0
        self._bar.set_description_str(text)

    def _describe(self, staging: Staging) -> str:
        progress = staging.progress
        if not staging.files:
            return f"{staging.state}..."
        more = "" if progress.listed else "+"
        parts = [
            f"{staging.state} {progress.files:,}/{staging.files:,}{more} files",
            f"{format_size(progress.bytes)}/{format_size(staging.bytes)}{more}",
        ]
        now, samples = time.monotonic(), self._samples
        samples.append((now, staging.fetched_files, staging.fetched_bytes))
        while len(samples) > 2 and now - samples[0][0] > _RATE_SECONDS:
            samples.popleft()
        then, files, size = samples[0]
        files, size = staging.fetched_files - files, staging.fetched_bytes - size
        if staging.state == "copying" and now > then and _work(files, size) > 0:
            left = _total(staging) - _work(progress.files, progress.bytes)
            parts.append(f"{format_size(size / (now - then))}/s")
            parts.append(
                f"{format_duration(round(left / _work(files, size) * (now - then)))}{more} left"
            )
        return ", ".join(parts)


def _knows_its_size() -> bool:
    try:
        return all(os.get_terminal_size(sys.stderr.fileno()))
    except (OSError, ValueError):
        return False


def _work(files: int, size: int) -> int:
    return files * _WEIGHT_OF_A_FILE + size


def _total(staging: Staging) -> int:
    return _work(staging.files, staging.bytes)


def say(text: str) -> None:
    """Names come from sources, so a terminal must not obey what is in them."""
    if sys.stderr is not None:
        print(printable(text), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
