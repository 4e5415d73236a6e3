"""Putting a workload in its bucket, once for each work folder."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.programs import run
from benchmarks.trees import digests, empty_large_files, files_in
from benchmarks.workloads import Workload
from tests.lab.minio import Minio
from tests.lab.node import LOOPBACK_ONLY

PART_SIZE = 8 * 2**20  # As the AWS CLI and boto3 upload by default.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    url: str
    digests: dict[str, str]


def ensure_uploaded(
    bucket: str, workload: Workload, minio: Minio, work: Path, scratch: Path
) -> Dataset:
    record = work / "uploaded" / f"{bucket}.json"
    if record.exists():
        log.info("s3://%s: using the earlier upload in %s", bucket, work)
    else:
        made = Path(tempfile.mkdtemp(dir=scratch))
        original = workload.files.provide(made)
        original_digests = digests(original)
        if not original_digests:
            raise BenchmarkError(f"{original} holds no files.")
        log.info("s3://%s: uploading %d files", bucket, len(original_digests))
        _upload(original, bucket, workload, minio)
        empty_large_files(made)
        record.parent.mkdir(exist_ok=True)
        record.write_text(json.dumps(original_digests))
    return Dataset(f"s3://{bucket}", json.loads(record.read_text()))


def _upload(folder: Path, bucket: str, workload: Workload, minio: Minio) -> None:
    # An interrupted upload leaves its bucket behind.
    with contextlib.suppress(minio.client.exceptions.BucketAlreadyOwnedByYou):
        minio.make_bucket(bucket)
    minio.make_public(bucket)  # nginx passes on no signature.
    if workload.multipart:
        for path in files_in(folder):
            key = path.relative_to(folder).as_posix()
            minio.put_parts(bucket, key, _parts(path), workload.part_checksum)
    else:
        options = ["--endpoint-url", minio.url, "--numworkers", "16", "--log", "error"]
        run("s5cmd", *options, "cp", f"{folder}/", f"s3://{bucket}/", env=minio.env | LOOPBACK_ONLY)


def _parts(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while part := file.read(PART_SIZE):
            yield part
