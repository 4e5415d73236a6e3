"""`lock FILE`: the first run records what it got, and later runs demand exactly that."""

from __future__ import annotations

import glob
import json
import os
import stat
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from stagecache.errors import StagecacheError, invalid
from stagecache.model import Staging
from stagecache.options import parse_options, shard_numbers

_FORMAT = 1
_LARGEST = 8 << 20


@dataclass
class _Locked:
    format: int
    source: str
    options: dict[str, Any]
    version: str


def _of_the_shard(path: Path, shard: str) -> Path:
    """Each shard has a version, and so a file, of its own."""
    index, shards = shard_numbers(shard)
    for other in sorted(glob.glob(f"{glob.escape(str(path))}.[0-9]*-of-*[0-9]")):
        if not other.endswith(f"-of-{shards}"):
            raise invalid(
                f"{other} locks the data in another number of shards than {shards}.",
                "Use as many shards as before, or delete those files to lock anew.",
            )
    return Path(f"{path}.{index}-of-{shards}")


class LockFile:
    def __init__(self, path: Path, request: dict[str, Any]) -> None:
        """Adds the recorded version to the request."""
        options = parse_options({k: v for k, v in request.items() if k != "source"})
        path = _of_the_shard(path, options.shard) if options.shard else path
        self._path = path = Path(os.path.realpath(path))  # A link to it stays a link.
        self._options = options.shape()
        locked = self._read()
        if locked is None:
            if not os.access(path.parent, os.W_OK):
                raise invalid(
                    f"Cannot create {path}.", "Name a file in a folder that you can write to."
                )
            return
        if locked.options != self._options or options.version not in (None, locked.version):
            raise invalid(
                f"{path} was written for {locked.version} with the options "
                f"{json.dumps(locked.options)}, and this request has others.",
                "Pass the same options, or delete the file to lock anew.",
            )
        request["version"] = locked.version

    def record(self, staging: Staging) -> None:
        if self._read() is None:
            self._create(_Locked(_FORMAT, staging.source, self._options, staging.version or ""))
        if (locked := self._read()) and locked.version != staging.version:
            raise StagecacheError(
                "version_mismatch",
                f"Meanwhile another job has locked {locked.version} in {self._path}.",
                "Run it again to get that version.",
            )

    def _create(self, locked: _Locked) -> None:
        draft = self._path.with_name(f".stagecache-lock-{os.urandom(4).hex()}")
        try:
            with open(draft, "x") as file:
                print(json.dumps(asdict(locked), indent=2), file=file, flush=True)
                os.fsync(file.fileno())
            try:
                os.link(draft, self._path)  # Of jobs that start together, the first wins.
            except OSError:
                if self._read() is None:  # It is blank, or the file system has no hard links.
                    draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _read(self) -> _Locked | None:
        try:
            if not stat.S_ISREG(self._path.stat().st_mode):  # It would be replaced by a file.
                raise ValueError("it is not a regular file")
            with open(self._path, "rb") as file:
                text = file.read(_LARGEST)
            locked = msgspec.convert(json.loads(text), _Locked) if text.strip() else None
            if locked and locked.format == _FORMAT:
                locked.version = parse_options({"version": locked.version}).version or ""
        except FileNotFoundError:
            return None
        except (
            OSError,
            ValueError,
            RecursionError,
            msgspec.ValidationError,
            StagecacheError,
        ) as error:
            reason = getattr(error, "message", None) or getattr(error, "strerror", None) or error
            raise invalid(
                f"{self._path} exists, and is no lock file that stagecache can read: "
                f"{str(reason).rstrip('.')}.",
                "Name another file, or delete this one to lock anew.",
            ) from None
        if locked and locked.format != _FORMAT:
            raise invalid(f"{self._path} has format {locked.format}.", "Upgrade stagecache.")
        return locked
