"""The datasets to copy."""

import os
import tarfile
from dataclasses import dataclass, field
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
    bucket: str
    title: str
    files: RandomFiles | GivenFiles
    multipart: bool = False
    part_checksum: str | None = None
    peer: str = "s5cmd"
    # The folder that stands for the whole, for each tool that would take minutes.
    subsets: dict[str, str] = field(default_factory=dict)


def workloads(cifar: Path | None = None, smoke: bool = False) -> dict[str, Workload]:
    start = "smoke-" * smoke
    small = RandomFiles(50, 1000) if smoke else GivenFiles(cifar)
    medium = RandomFiles(20 if smoke else 5000, 110_000)
    large = RandomFiles(2, 9 * 2**20 if smoke else 2**30)
    return {
        "cifar": Workload(
            f"{start}cifar",
            "CIFAR-10, 60,000 JPEG files",
            small,
            subsets={"rclone": "test", "s3fs": "test/cat"},
        ),
        "medium": Workload(f"{start}medium", "5,000 × 110 kB", medium, subsets={"s3fs": "0000"}),
        "large-crc": Workload(
            f"{start}large-crc",
            "2 × 1 GiB with a CRC checksum",
            large,
            multipart=True,
            part_checksum="CRC32",
        ),
        "large-etag": Workload(
            f"{start}large-etag",
            "2 × 1 GiB with only a multipart ETag",
            large,
            multipart=True,
            peer="s5cmd+md5sum",
        ),
    }
