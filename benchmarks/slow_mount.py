"""A FUSE mount on which every read takes 30 ms."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.programs import CHECKOUT, find, wait_for
from benchmarks.synthetic.buckets import Pictures
from benchmarks.synthetic.fuse import READS_ATTRIBUTE
from benchmarks.usage import sample

SLOW_MOUNT = (
    "The mount is a real FUSE mount of computed files, made anew for each run. It answers each "
    "read and each listing after 30 ms, any number at once, and the kernel keeps none of its bytes."
)


@dataclass(frozen=True)
class Mount:
    point: Path
    pid: int

    def cpu(self) -> float:
        found = sample(self.pid)
        return found.own_cpu if found else 0

    def reads(self) -> int:
        return int(os.getxattr(self.point, READS_ATTRIBUTE))


@contextlib.contextmanager
def mounted_by(module: str, arguments: Sequence[str], point: Path) -> Iterator[int]:
    """Runs a module that mounts on `point`, and gives its process id."""
    with subprocess.Popen([sys.executable, "-m", module, *arguments], cwd=CHECKOUT) as process:
        try:
            wait_for(lambda: process.poll() is not None or os.path.ismount(point), "the mount")
            if process.returncode is not None:
                raise BenchmarkError("Cannot mount a FUSE file system. Run scripts/install-tools.")
            yield process.pid
        finally:
            process.kill()
            subprocess.run([find("fusermount3"), "-uzq", point], check=False)


@contextlib.contextmanager
def slow_mount(bucket: Pictures, scratch: Path) -> Iterator[Mount]:
    point = Path(tempfile.mkdtemp(dir=scratch))
    with mounted_by("benchmarks.synthetic.fuse", [bucket.name, str(point)], point) as pid:
        yield Mount(point, pid)
