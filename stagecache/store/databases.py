"""What the catalog and the index have in common: both are thrown away when they are corrupt."""

from __future__ import annotations

import contextlib
import re
import sqlite3

from stagecache.store.disk import Disk

# SQLite calls a garbled schema or header "operational" too, and Python 3.10 hides the code.
_PASSING = re.compile("is locked|is full|I/O error|unable to open|readonly|locking protocol")


def is_corruption(error: Exception) -> bool:
    if isinstance(error, sqlite3.OperationalError):
        return not _PASSING.search(str(error))
    return not isinstance(error, OSError)


def remove_database(path: str, disk: Disk) -> None:
    with contextlib.suppress(OSError):  # Then it is found corrupt again the next time.
        for suffix in ("-wal", "-shm", ""):
            disk.remove(path + suffix)
