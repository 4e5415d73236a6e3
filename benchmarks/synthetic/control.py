"""Starting the stand-in for S3 and talking to it."""

import contextlib
import http.client
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from benchmarks import BenchmarkError
from benchmarks.environments import reaching
from benchmarks.programs import CHECKOUT
from benchmarks.synthetic.buckets import Bucket, Pictures

STAND_IN = "The origin is a stand-in for S3 that computes its objects and answers after 30 ms."


@dataclass(frozen=True)
class Synthetic:
    url: str

    @property
    def env(self) -> dict[str, str]:
        return reaching(self.url)

    def reads(self) -> int:
        """How many GET requests for objects there have been."""
        return int(json.loads(self._request("GET", "/_counts"))["reads"])

    def change(self, bucket: Pictures, number: int) -> None:
        self._request("POST", f"/{bucket.name}/{bucket.key(number)}")
        bucket.change(number)

    def compute_checksum(self, bucket: Bucket) -> None:
        self._request("HEAD", f"/{bucket.name}/{bucket.key(0)}")

    def _request(self, method: str, target: str) -> bytes:
        server = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)
        with contextlib.closing(server):
            server.request(method, target, headers={"x-amz-checksum-mode": "ENABLED"})
            reply = server.getresponse()
            if reply.status != 200:
                raise BenchmarkError(f"The origin answered {method} {target} with {reply.status}.")
            return reply.read()


@contextlib.contextmanager
def running_synthetic() -> Iterator[Synthetic]:
    command = [sys.executable, "-m", "benchmarks.synthetic"]
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().strip().partition("AWS_ENDPOINT_URL=")[2]
            if not url:
                raise BenchmarkError("The stand-in for S3 did not start.")
            yield Synthetic(url)
        finally:
            process.kill()
