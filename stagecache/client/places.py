"""Where the caller wants things written, with its own rights: `link`, and what is refused."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from pathlib import Path

from stagecache.core.errors import StagecacheError, invalid
from stagecache.core.layout import TREE_NAME
from stagecache.core.locations import Location, absolute_path
from stagecache.core.mounts import Mount, is_within, mount_of, read_mounts
from stagecache.core.units import format_size

_OUR_TARGET = re.compile(
    rf".*/((trees|views/\d+)/{TREE_NAME}(/mount)?/data"
    r"|v1-[0-9a-f]{16}(@\w+)?(-\d+)?)(/[^/]+)?"
)
# pathlib.Path("s3://b") drops a slash, and fsspec chains protocols with "::".
_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+._:-]*:/")
Place = str | os.PathLike[str] | None


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def expect_outside(path: Path, root: Path, source: Location) -> None:
    if lies_in_folder(path, root):
        raise invalid(f"{path} is inside the cache root {root}.", "Choose a place outside it.")
    if source.scheme == "file" and lies_in_folder(path, source.url):
        raise invalid(
            f"Writing at {path} would change the source {source.name}.",
            "Choose a place outside it.",
        )


def expect_folder(path: Path) -> None:
    if os.path.lexists(path) and not os.path.isdir(path):
        raise invalid(f"{path} exists, and is not a folder.", "Give --copy-to a folder.")


def expect_linkable(link: Path) -> None:
    ours = link.is_symlink() and _OUR_TARGET.fullmatch(os.readlink(link))
    if os.path.lexists(link) and not ours:
        raise invalid(
            f"{link} exists, and is not a link that stagecache made.",
            "Move it away, or choose another path for --link.",
        )


def swap_link(link: Path, target: str) -> None:
    expect_linkable(link)
    link.parent.mkdir(parents=True, exist_ok=True)
    draft = link.with_name(f".stagecache-link-{os.urandom(4).hex()}")
    draft.symlink_to(target)
    draft.replace(link)


def explain_failure(error: OSError, size: int) -> StagecacheError:
    """For a failure to write a link, a copy or a lock file."""
    place = error.filename2 or error.filename or "the chosen place"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"There is no room for {place}; the data takes {format_size(size)}."
        return StagecacheError("no_space", message, "Free some space, or choose another disk.")
    return invalid(
        f"Cannot write {place}: {error.strerror}.",
        "Choose a place that you can write to. The dataset itself is cached.",
    )


def local_path(place: Place) -> Path | None:
    if place is None:
        return None
    if not isinstance(place, (str, os.PathLike)) or not (text := os.fspath(place)) or "\0" in text:
        raise invalid(f"link, lock and copy-to cannot be {place!r:.80}.", "Give a path.")
    if is_url(text):
        raise invalid(
            f"link, lock and copy-to take a path on this machine, not {text.split(':')[0]}://.",
            "Give a local path. To write a dataset to a bucket, use `stagecache pack`.",
        )
    return Path(absolute_path(text))


def lies_in_folder(path: str | os.PathLike[str], folder: str | os.PathLike[str]) -> bool:
    """Through links, bind mounts, and two mounts of one NFS export."""
    path, folder = os.path.realpath(path), os.path.realpath(folder)
    return is_within(path, folder) or _is_mounted_in(path, folder, read_mounts())


def link_leading_to(path: str, folder: str) -> str | None:
    """A link below the folder through which a staging of it would reach the path."""
    real, mounts = os.path.realpath(path), read_mounts()
    ahead, followed = [folder], {os.path.realpath(folder)}
    while ahead:
        with contextlib.suppress(OSError), os.scandir(ahead.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    ahead.append(entry.path)
                elif entry.is_symlink() and not os.path.isfile(entry.path):
                    target = os.path.realpath(entry.path)
                    if target in followed or is_within(os.path.realpath(folder), target):
                        continue  # Seen already, or a loop, which no staging follows.
                    if is_within(real, target) or _is_mounted_in(real, target, mounts):
                        return entry.path
                    followed.add(target)
                    ahead.append(entry.path)
    return None


def _is_mounted_in(path: str, folder: str, mounts: dict[str, Mount]) -> bool:
    def origin(real: str) -> tuple[str, str]:
        """The file system, and the path in it."""
        mount = mount_of(real, mounts)
        server, is_export, export = mount.source.partition(":/")
        if is_export and mount.kind.startswith("nfs"):
            return server, f"/{export}".rstrip("/") + mount.inside(real)
        return mount.device or mount.point, mount.inside(real)

    device, inside = origin(path)
    parts = [folder, *(point for point in mounts if is_within(point, folder))]
    return any(device == other and is_within(inside, top) for other, top in map(origin, parts))
