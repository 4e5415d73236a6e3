"""The datasets to copy."""

import os
import tarfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import BenchmarkError


@dataclass(frozen=True)
class RandomFiles:
    count: int
    size: int

    def provide(self, scratch: Path) -> Path:
        block = 16 * 2**20
        for number in range(self.count):
            path = scratch / f"{number // 1000:04}" / f"{number:07}.bin"
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                for offset in range(0, self.size, block):
                    file.write(os.urandom(min(block, self.size - offset)))
        return scratch


@dataclass(frozen=True)
class GivenFiles:
    """A folder, or a tar archive of one."""

    path: Path | None

    def provide(self, scratch: Path) -> Path:
        if self.path is None:
            raise BenchmarkError("Pass --cifar PATH, or choose other --workloads.")
        if self.path.is_dir():
            return self.path
        if not (self.path.is_file() and tarfile.is_tarfile(self.path)):
            raise BenchmarkError(f"{self.path} is neither a folder nor a tar archive.")
        with tarfile.open(self.path) as archive:
            archive.extractall(scratch, filter="data")
        return scratch


@dataclass(frozen=True)
class Workload:
    title: str
    files: RandomFiles | GivenFiles
    multipart: bool = False
    part_checksum: str | None = None


def workloads(cifar: Path | None = None) -> dict[str, Workload]:
    """Each is stored in the bucket of its name."""
    large = RandomFiles(2, 2**30)
    return {
        "cifar": Workload("CIFAR-10 as JPEG files", GivenFiles(cifar)),
        "medium": Workload("5,000 × 110 kB", RandomFiles(5000, 110_000)),
        "large-crc": Workload(
            "2 × 1 GiB with a CRC checksum", large, multipart=True, part_checksum="CRC32"
        ),
        "large-etag": Workload("2 × 1 GiB with only a multipart ETag", large, multipart=True),
    }
