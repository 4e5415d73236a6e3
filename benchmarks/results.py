"""What was measured, and the JSON file in which it accumulates."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import msgspec

OURS = "stagecache"
UNCHECKED = "stagecache-check-none"

# Figures by name, in seconds and bytes. `tables.COLUMNS` lists the names.
Run = dict[str, float]


@dataclass
class Result:
    """One table. Its rows were measured together, and are only ever replaced together."""

    key: str
    title: str
    rows: dict[str, list[Run]]
    files: int = 0
    bytes: int = 0
    notes: list[str] = field(default_factory=list)
    # For a row that was scaled up from a subset, how many files that had.
    subsets: dict[str, int] = field(default_factory=dict)
    stand_in: bool = False
    measured: str = ""

    def values(self, row: str, figure: str = "wall") -> list[float]:
        return [run[figure] for run in self.rows[row] if figure in run]

    def median(self, row: str, figure: str = "wall") -> float:
        return median(self.values(row, figure))

    def fastest_peer(self) -> str | None:
        peers = [row for row in self.rows if not row.startswith(OURS)]
        return min(peers, key=self.median) if peers and OURS in self.rows else None

    def speed_against(self, peer: str) -> float:
        return self.median(peer) / self.median(OURS)


@dataclass
class Record:
    smoke: bool
    machine: str = ""
    results: dict[str, Result] = field(default_factory=dict)
    # For each part that ran to its end, the settings that it ran with.
    finished: dict[str, str] = field(default_factory=dict)


def load(path: Path, smoke: bool) -> Record:
    return msgspec.json.decode(path.read_bytes(), type=Record) if path.exists() else Record(smoke)


def save(record: Record, path: Path) -> None:
    draft = path.with_suffix(".new")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(record)))
    draft.replace(path)
