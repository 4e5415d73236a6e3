"""A cloud-like S3 origin on loopback: MinIO behind a caching nginx.

`python -m benchmarks.origin --work DIR` holds it up, with what the benchmark has uploaded to
DIR, and prints the environment that reaches it.
"""

import argparse
import contextlib
import fcntl
import os
import shlex
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.nginx import Nginx, running_nginx
from benchmarks.programs import SEARCH_PATH, find, run_main
from tests.lab.minio import Minio
from tests.lab.node import LOOPBACK_ONLY


@dataclass(frozen=True)
class Origin:
    minio: Minio
    nginx: Nginx

    @property
    def env(self) -> dict[str, str]:
        env = {**self.minio.env, **LOOPBACK_ONLY, "AWS_ENDPOINT_URL": self.nginx.url}
        if self.nginx.url.startswith("https:"):
            env["AWS_CA_BUNDLE"] = str(self.nginx.authority)
        return env


@contextlib.contextmanager
def running_origin(work: Path, latency_ms: int, tls: bool) -> Iterator[Origin]:
    find("minio")
    os.environ.update(LOOPBACK_ONLY, PATH=SEARCH_PATH)
    work.mkdir(parents=True, exist_ok=True)
    with (work / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BenchmarkError(f"Another origin is using {work}. Stop it first.") from None
        with (
            Minio(work / "minio") as minio,
            running_nginx(work / "nginx", minio.url, latency_ms, tls) as nginx,
        ):
            yield Origin(minio, nginx)


def add_origin_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--latency-ms", type=int, default=30, help="delay before each reply (default: 30)"
    )
    parser.add_argument("--tls", action="store_true", help="serve HTTPS")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.origin", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, metavar="DIR")
    add_origin_options(parser)
    args = parser.parse_args()

    with running_origin(args.work.resolve(), args.latency_ms, args.tls) as origin:
        for name, value in origin.env.items():
            print(f"export {name}={shlex.quote(value)}")
        for bucket in origin.minio.client.list_buckets()["Buckets"]:
            print(f"# s3://{bucket['Name']}")
        print(f"# Requests that miss the cache are logged in {origin.nginx.miss_log}")
        print("# Ready. Ctrl-C stops the origin.", flush=True)
        while True:
            signal.pause()


if __name__ == "__main__":
    run_main(main)
