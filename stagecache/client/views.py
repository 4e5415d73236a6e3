"""`writable`: a job's own view of a tree, shared by the rule of `copy-to`.

A view is an overlay where the client may mount one, and else a copy, with reflinks if possible.
It lies in the root of the user's own daemon. The system daemon lets no user write to its root.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from pathlib import Path

import msgspec

from stagecache.client.copies import Asker, Copies, copy_whole
from stagecache.client.daemon import Daemon
from stagecache.client.leases import ProcessLease
from stagecache.client.progress import say
from stagecache.config.settings import own_root
from stagecache.core.errors import StagecacheError, invalid
from stagecache.core.inventory import Status, View
from stagecache.core.layout import DATA
from stagecache.core.model import Staging
from stagecache.core.mounts import file_system
from stagecache.core.units import format_size
from stagecache.store import readonly
from stagecache.store.disk import Disk
from stagecache.store.manifest import MANIFEST
from stagecache.store.views import MOUNT, NOTE, SCRATCH, UPPER, Note, make_folder, measure

_REMOVING = ".removing"


def writable_view(
    daemon: Daemon, staging: Staging, tree: str, link: Path | None, asker: Asker
) -> str:
    """The tree must be held."""
    root, path = _root_apart(daemon), staging.path or ""
    if root:
        root.parent.mkdir(parents=True, exist_ok=True)
        folder = make_folder(str(root), os.geteuid(), Disk())
    else:
        folder = daemon.call(dict[str, str], "POST", f"/views/{tree}")["folder"]
    first = f"{staging.dataset}-{(staging.version or '')[3:15]}"
    views = _Views(Path(folder), asker, None if root else daemon, staging, tree)
    return views.take(path, first, link)


def all_views(daemon: Daemon) -> list[View]:
    if root := _root_apart(daemon):
        return [each.view for each in measure(str(root), False, [])]
    return daemon.call(dict[str, list[View]], "GET", "/v1/views")["views"]


def is_a_copy_in_the_root(daemon: Daemon) -> bool:
    """Whether a new view would be, as far as that shows without making one."""
    may_mount = readonly.can_protect() and file_system(daemon.settings.root) != "overlay"
    return not (may_mount or _root_apart(daemon))


def _root_apart(daemon: Daemon) -> Path | None:
    """Where the views lie, if not in that daemon's root."""
    is_system = not daemon.is_own and daemon.call(Status, "GET", "/v1/status").system
    return own_root() if is_system else None


def remove(view: View) -> None:
    """With all that was written to it."""
    path = Path(view.path)
    try:
        copies = Copies(path.parent, "run")
        with copies.locked("all"):
            if copies.is_claimed(view.id):
                raise StagecacheError(
                    "in_use",
                    f"A running job has the view {view.id}.",
                    "End the job first. After `stagecache stage`, that is the calling shell.",
                )
            readonly.unmount(str(path / MOUNT))
            if path.suffix != _REMOVING:  # So that no job gets what an interrupt leaves of it.
                Disk().remove(f"{path}{_REMOVING}")
                path = path.rename(f"{path}{_REMOVING}")
        Disk().remove(str(path))
    except OSError as error:
        raise invalid(
            f"Cannot remove {error.filename or path}: {error.strerror}.",
            "Run this as the user who made the view, where the cache's root is writable.",
        ) from None


class _Views(Copies):
    def __init__(
        self, folder: Path, asker: Asker, daemon: Daemon | None, staging: Staging, tree: str
    ) -> None:
        """`daemon` grants the room for a copy, if the folder is in its root."""
        super().__init__(folder, asker)
        self._daemon, self._staging, self._tree = daemon, staging, tree

    def _is_usable(self, name: str) -> bool:
        upper = self._folder / name / UPPER
        if upper.exists() and not readonly.can_protect():
            say(f"Warning: Only a job that may mount gets the earlier writes in {upper / DATA}.")
            return False
        return super()._is_usable(name)

    def _prepare(self, name: str) -> None:
        """An earlier job's mount would miss what has been changed beneath it since.

        One that is busy stays if it shows this very tree: two overlays must not share their writes.
        """
        tree = next(up for up in Path(self._staging.path or "").parents if up.name == self._tree)
        mount = self._folder / name / MOUNT
        is_current = False
        with contextlib.suppress(OSError):
            is_current = (mount / MANIFEST).stat().st_ino == (tree / MANIFEST).stat().st_ino
        readonly.unmount(str(mount), unless_busy=is_current)

    def _fill(self, data: str, name: str) -> Path:
        view = self._folder / name
        if not ((view / UPPER).exists() or (view / DATA).exists()):
            self._make(data, view)
            self._name_earlier_versions(view)
        if not (view / UPPER).exists():
            return view / DATA
        try:
            _mount(data, view, view / UPPER)
        except OSError as error:
            raise invalid(
                f"Cannot mount the view {name} again: {error.strerror}.",
                f"Its writes are in {view / UPPER / DATA}. Save what you need, and then run "
                f"`stagecache view rm {name}`.",
            ) from None
        self._lease = ProcessLease(data)
        return view / MOUNT / DATA

    def _make(self, data: str, view: Path) -> None:
        disk, note = Disk(), Note(self._staging.source, self._staging.version or "")
        view.mkdir(exist_ok=True)
        try:
            disk.save(str(view / NOTE), msgspec.json.encode(note), 0o644)
            disk.sync(str(self._folder))
            if not _make_overlay(data, view):
                self._make_room(data, view)
                copy_whole(data, view / DATA)
                os.utime(view / NOTE)
        except BaseException:
            with contextlib.suppress(OSError):
                if not ((view / UPPER).exists() or (view / DATA).exists()):
                    (view / NOTE).unlink(missing_ok=True)
                    view.rmdir()
            raise

    def _make_room(self, data: str, view: Path) -> None:
        if self._daemon:
            self._daemon.call(dict, "POST", f"/views/{self._tree}?copy={view.name}")
            return
        size, free = self._staging.bytes, shutil.disk_usage(view).free
        if size > free and view.stat().st_dev != os.stat(data).st_dev:  # Else reflinks may do.
            raise StagecacheError(
                "no_space",
                f"A writable copy takes {format_size(size)}, and {self._folder} has "
                f"{format_size(free)} free.",
                "Remove old ones with `stagecache view rm`, or use --copy-to with a larger disk.",
            )

    def _name_earlier_versions(self, view: Path) -> None:
        dataset, version = view.name.split("-")[:2]
        if any(version not in other.name for other in self._folder.glob(f"{dataset}-*")):
            say(
                f"This version of {self._staging.source} starts with a clean view. What jobs wrote "
                "to its other versions is kept: see `stagecache view ls`."
            )


def _make_overlay(data: str, view: Path) -> bool:
    """False where the kernel, the process's rights or the file system allow none."""
    if sys.platform != "linux" or not readonly.can_protect():
        return False
    disk, trial = Disk(), view / f".{UPPER}"
    try:
        trial.mkdir(exist_ok=True)
        # Root of a user namespace may mount one, but not set the attributes that it needs.
        os.setxattr(trial, "trusted.stagecache", b"")
        _mount(data, view, trial)
    except OSError:
        for folder in trial, view / SCRATCH, view / MOUNT:
            disk.remove(str(folder))
        return False
    readonly.unmount(str(view / MOUNT))
    disk.replace(str(trial), str(view / UPPER))
    return True


def _mount(data: str, view: Path, upper: Path) -> None:
    """Over the tree's whole folder, so that without the mount the path is missing, not empty."""
    for name in SCRATCH, MOUNT:
        (view / name).mkdir(exist_ok=True)
    folders = (os.path.dirname(data), upper, view / SCRATCH, view / MOUNT)
    readonly.mount_overlay(*(os.path.realpath(folder) for folder in folders))
