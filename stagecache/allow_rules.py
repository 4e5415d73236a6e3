"""Reading the [[allow]] tables of a config file."""

from __future__ import annotations

import contextlib
import logging
import os
import posixpath
import stat
import threading
from collections.abc import Iterable
from pathlib import Path

from stagecache.allow_list import AllowList, Rule, place_of
from stagecache.callers import NOBODY, Readers
from stagecache.errors import StagecacheError, invalid
from stagecache.location import parse_location
from stagecache.options import suggest
from stagecache.remotes import Remote

log = logging.getLogger(__name__)

_KEYS = ["source", "group"]
_MOST_LINKS = 40
_SECONDS_FOR_A_MOUNT = 5.0


def parse_rules(
    tables: object, remotes: dict[str, Remote], config: Path | None
) -> list[tuple[str, Readers]]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise invalid(f"allow in {config} is no list of tables.", "Begin each with [[allow]].")
    rules = []
    for number, table in enumerate(tables, 1):
        try:
            rules.append(_parse(table, remotes))
        except StagecacheError as error:
            where = f"[[allow]] number {number} in {config}"
            raise invalid(f"{where}: {error.message}", error.hint) from None
    return rules


def _parse(table: dict[str, object], remotes: dict[str, Remote]) -> tuple[str, Readers]:
    for key in table:
        if key not in _KEYS:
            raise invalid(f"A rule has no setting {key!r}.", suggest(key, _KEYS))
    source = parse_location(table.get("source"))
    if source.secrets and source.scheme != "gdrive":
        raise invalid(
            f"{source.name} holds a password or a query.", "Give credentials in a named remote."
        )
    if "*" in source.name or place_of(source.name) is None:
        raise invalid(
            f"{source.name} is no plain folder or file.",
            "Leave out '*', '..' and '::'. A rule covers all that lies below its source.",
        )
    kind = remotes.get(source.scheme, Remote(source.scheme)).type
    if source.name.endswith("://") and kind not in ("s3", "gs"):
        raise invalid(f"{source.name} would allow any host.", "Name a host, or a folder.")
    try:
        return source.name, frozenset([group_id(table["group"])]) if "group" in table else None
    except ValueError as expected:
        raise invalid(f"There is no group {table['group']!r}.", f"Give {expected}.") from None


def group_id(group: object) -> int:
    import grp

    if str(group).isdecimal() and int(str(group)) < 2**32 - 1:
        return int(str(group))
    try:
        return grp.getgrnam(str(group)).gr_gid
    except (KeyError, ValueError):
        raise ValueError("a name that `getent group` knows, or a group's number") from None


def allow_list(rules: list[tuple[str, Readers]], private: Iterable[str]) -> AllowList:
    """A local rule also covers where its path really lies. `private` paths stay closed."""
    closed = [(os.path.realpath(path), NOBODY) for path in private]
    real = _real_paths({source for source, _ in rules if source.startswith("/")})
    also = [(real[source], readers) for source, readers in rules if source in real]
    places = ((place_of(source), readers) for source, readers in [*rules, *also, *closed])
    return AllowList(tuple(dict.fromkeys(Rule(at, readers) for at, readers in places if at)))


def _real_paths(paths: set[str]) -> dict[str, str]:
    """On threads that can be left behind, since a mount may hang."""
    real: dict[str, str] = {}

    def resolve(path: str) -> None:
        real[path] = _through_trusted_links(path)

    threads = [threading.Thread(target=resolve, args=[path], daemon=True) for path in paths]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(_SECONDS_FOR_A_MOUNT / len(threads))
    for path in sorted(paths - {*real}):
        log.warning("%s does not answer, so its rule counts as written until a reload", path)
    return dict(real)


def _through_trusted_links(path: str) -> str:
    """A user who could put a link in a rule's path could otherwise aim the rule anywhere."""
    reached, ahead, links = "/", path.split("/"), 0
    while ahead:
        step = posixpath.normpath(posixpath.join(reached, ahead.pop(0)))
        with contextlib.suppress(OSError):
            info = os.lstat(step)
            if stat.S_ISLNK(info.st_mode):
                if info.st_uid not in (0, os.geteuid()) or links == _MOST_LINKS:
                    return path
                target = os.readlink(step)
                step = "/" if target.startswith("/") else reached
                ahead, links = target.split("/") + ahead, links + 1
        reached = step
    return reached
