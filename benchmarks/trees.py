"""Comparing and clearing away copied trees."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

from benchmarks import BenchmarkError
from benchmarks.programs import run

WORTH_EMPTYING = 64 * 1024
SMALL = 120 * 1024


def files_in(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each file's relative name and its path."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from files_in(entry.path, f"{prefix}{entry.name}/")
            elif entry.is_file():
                yield prefix + entry.name, entry.path


def digest(path: str) -> str:
    try:
        # A new access time would have to be written out.
        file = os.open(path, os.O_RDONLY | os.O_NOATIME)
    except PermissionError:
        file = os.open(path, os.O_RDONLY)
    try:
        start = os.read(file, SMALL)
    finally:
        os.close(file)
    if len(start) < SMALL:
        return blake3(start).hexdigest()
    return blake3(max_threads=blake3.AUTO).update_mmap(path).hexdigest()


def digests(folder: Path) -> dict[str, str]:
    return {name: digest(path) for name, path in files_in(folder)}


def check_copy(copy: Path, original: Mapping[str, str]) -> None:
    count = 0
    for name, path in files_in(copy):
        if digest(path) != original.get(name):
            raise BenchmarkError(f"{path} is not in the original, or differs from it.")
        count += 1
    if count != len(original):
        raise BenchmarkError(f"{copy} holds {count:,} of {len(original):,} files.")


def empty_large_files(folder: Path) -> None:
    """Give back disk and page cache without deleting anything.

    For minutes after many deletions, ext4 can be much slower at creating files.
    """
    for _, path in files_in(folder):
        if os.stat(path).st_size >= WORTH_EMPTYING:
            os.chmod(path, 0o600)
            os.truncate(path, 0)


def remove_tree(folder: Path) -> None:
    def remove(path: Path) -> None:
        # A staged tree is read-only.
        run("find", path, "-type", "d", "-exec", "chmod", "u+w", "{}", "+", env=os.environ)
        run("rm", "-rf", "--one-file-system", path, env=os.environ)

    # Deleting mostly waits for the disk.
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(remove, list(folder.iterdir())))
    folder.rmdir()


@contextlib.contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="stagecache-benchmark-", dir=parent))
    try:
        yield folder
    finally:
        remove_tree(folder)
