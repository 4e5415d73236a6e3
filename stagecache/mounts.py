"""The mount table, read without touching any mount."""

from __future__ import annotations

import os
import re

_NETWORK = re.compile(
    r"nfs\d*|cifs|smb\w*|lustre|gpfs|beegfs|ceph|glusterfs|afs|afpfs|webdav|panfs|wekafs|pvfs2"
    r"|gfs2|ocfs2|9p|drvfs|vboxsf|virtiofs|(mac|osx)?fuse|fuse\.(?!fuse-overlayfs).*"
)


def mount_table() -> dict[str, str]:
    """The type of file system at each mount point."""
    try:
        with open("/proc/self/mounts", "rb") as table:
            rows = [line.split() for line in table]
    except FileNotFoundError:
        import psutil

        return {part.mountpoint: part.fstype for part in psutil.disk_partitions(all=True)}
    return {_unescape(row[1]): os.fsdecode(row[2]) for row in rows}


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def mount_point(real_path: str, table: dict[str, str]) -> str:
    return max((point for point in table if is_within(real_path, point)), key=len, default="/")


def file_system(path: str | os.PathLike[str]) -> str:
    table = mount_table()
    return table.get(mount_point(os.path.realpath(path), table), "unknown")


def is_network(kind: str) -> bool:
    return _NETWORK.fullmatch(kind) is not None
