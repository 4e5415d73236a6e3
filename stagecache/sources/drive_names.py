"""Local names for a Drive folder's items, whose own names may repeat or hold a slash."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from stagecache.sources.drive_api import Item

_WIDE_SLASH, _WIDE_DOT = "\uff0f", "\uff0e"
_LONGEST_NAME = 255
_LONGEST_EXTENSION = 16
_SHORT_ID = 8


def local_names(items: Iterable[Item]) -> dict[str, Item]:
    """The oldest keeps a shared name, so that a later upload renames nothing."""
    named: dict[str, Item] = {}
    later = []
    for item in sorted(items, key=lambda i: (legal(i.name) != i.name, i.created_time, i.id)):
        if named.setdefault(legal(item.name), item) is not item:
            later.append(item)
    for item in later:
        name, mark = _marked(item, item.id[-_SHORT_ID:]), item.id
        while name in named:
            name, mark = _marked(item, mark), f"{mark}_"
        named[name] = item
    return named


def legal(name: str) -> str:
    return _WIDE_DOT * len(name) if name in (".", "..") else name.replace("/", _WIDE_SLASH)


def drive_names(local: str) -> set[str]:
    """The names on Drive that may lie behind a local one."""
    names = {local, re.sub(r" \([\w-]{8,}\)(?=(\.[^.]*)?$)", "", local)}
    dots = {"." * len(name) for name in names if name in (_WIDE_DOT, _WIDE_DOT * 2)}
    return names | dots | {name.replace(_WIDE_SLASH, "/") for name in names}


def _marked(item: Item, mark: str) -> str:
    stem, extension = os.path.splitext(legal(item.name))
    if item.is_folder or len(extension) > _LONGEST_EXTENSION:
        stem, extension = stem + extension, ""
    ending = f" ({mark}){extension}"
    room = _LONGEST_NAME - len(ending.encode())
    return stem.encode()[:room].decode(errors="ignore") + ending
