"""Comparing and clearing away copied trees."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from blake3 import blake3

from benchmarks import BenchmarkError

WORTH_EMPTYING = 64 * 1024


def files_in(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file())


def digest(path: Path) -> str:
    hasher = blake3()
    with path.open("rb", buffering=0) as file:
        while block := file.read(256 * 1024):
            hasher.update(block)
    return hasher.hexdigest()


def digests(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): digest(path) for path in files_in(folder)}


def check_copy(copy: Path, original: Mapping[str, str]) -> None:
    copied = digests(copy)
    wrong = sorted({name for name, _ in copied.items() ^ original.items()})
    if wrong:
        raise BenchmarkError(
            f"{len(wrong)} files in {copy} are missing, extra or different, such as {wrong[0]}."
        )


def empty_large_files(folder: Path) -> None:
    """Give back disk and page cache without deleting anything.

    For minutes after many deletions, ext4 can be much slower at creating files.
    """
    for path in files_in(folder):
        if path.stat().st_size >= WORTH_EMPTYING:
            path.chmod(0o600)
            path.write_bytes(b"")


def remove_tree(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_dir():
            path.chmod(0o700)  # A staged tree is read-only.
    shutil.rmtree(folder)


@contextlib.contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="stagecache-benchmark-", dir=parent))
    try:
        yield folder
    finally:
        remove_tree(folder)
