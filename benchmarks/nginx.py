"""A cache in front of MinIO that answers as a cloud does: late, and at a limited rate.

MinIO alone would take most of a small machine's CPU, and the benchmark would measure MinIO.
"""

import contextlib
import getpass
import socket
import string
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import trustme

from benchmarks import BenchmarkError
from benchmarks.programs import find
from tests.lab.parts import free_port, wait_until

ECHO_MODULE = "/usr/lib/nginx/modules/ngx_http_echo_module.so"


class ConfigTemplate(string.Template):
    delimiter = "@"  # nginx has its own use for "$".


@dataclass(frozen=True)
class Nginx:
    url: str
    authority: Path
    miss_log: Path

    def misses(self) -> int:
        """How many replies so far had to be read from MinIO."""
        return self.miss_log.read_bytes().count(b"\n")


@contextlib.contextmanager
def running_nginx(folder: Path, minio_url: str, latency_ms: int, tls: bool) -> Iterator[Nginx]:
    folder.mkdir(exist_ok=True)
    port = free_port()
    nginx = Nginx(
        url=f"{'https' if tls else 'http'}://127.0.0.1:{port}",
        authority=folder / "authority.pem",
        miss_log=folder / "misses.log",
    )
    nginx.miss_log.write_bytes(b"")

    authority = trustme.CA()
    authority.cert_pem.write_to_path(nginx.authority)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")

    config = ConfigTemplate(Path(__file__).with_name("nginx.conf").read_text()).substitute(
        echo_module=ECHO_MODULE,
        user=getpass.getuser(),
        minio=urlsplit(minio_url).netloc,
        port=port,
        ssl="ssl" if tls else "",
        delay="/_delay" if latency_ms else "off",
        delay_seconds=latency_ms / 1000,
    )
    (folder / "nginx.conf").write_text(config)

    command = [find("nginx"), "-p", f"{folder}/", "-c", "nginx.conf", "-e", "stderr"]
    log = folder / "error.log"
    with log.open("wb") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            wait_until(lambda: process.poll() is not None or _listening(port), what="nginx")
            if process.returncode is not None:
                raise BenchmarkError(f"nginx did not start:\n{log.read_text()}")
            yield nginx
        finally:
            process.terminate()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
