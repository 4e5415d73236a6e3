"""A FUSE mount on which each file and each folder costs a request to the origin."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.contest import new_home
from benchmarks.environments import Env, for_rclone
from benchmarks.programs import find, wait_for
from benchmarks.tools import rclone_remote
from benchmarks.usage import sample

OPTIONS = [
    "--read-only",
    # Past the page cache, and past the kernel's limit of 12 reads ahead at once.
    "--direct-io",
    "--buffer-size=0",
    "--no-checksum",
    "--use-server-modtime",
    "--s3-no-head-object",
    "--s3-list-version=2",
    # The pool of idle connections is sized from this.
    "--transfers=256",
    "--attr-timeout=1m",
]
SLOW_MOUNT = "The mount is `rclone mount --direct-io`, made anew for each run."


@dataclass(frozen=True)
class Mount:
    point: Path
    pid: int

    def cpu(self) -> float:
        found = sample(self.pid)
        return found.own_cpu if found else 0


@contextlib.contextmanager
def slow_mount(url: str, scratch: Path, origin: Env) -> Iterator[Mount]:
    folder, env = new_home(scratch, origin)
    point, log = folder / "mount", folder / "log"
    point.mkdir()
    command = [find("rclone"), "mount", rclone_remote(url), str(point), *OPTIONS]
    # Its small heap would otherwise keep the collector busy.
    env = for_rclone(env) | {"GOGC": "800"}
    with log.open("wb") as errors, subprocess.Popen(command, env=env, stderr=errors) as process:
        try:
            wait_for(lambda: os.path.ismount(point) or process.poll() is not None, "the mount")
            if process.returncode is not None:
                raise BenchmarkError(f"rclone could not mount:\n{log.read_text()}")
            yield Mount(point, process.pid)
        finally:
            subprocess.run([find("fusermount3"), "-uzq", point], check=False)
            process.kill()
