"""What commands print on stdout."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence

import msgspec

from stagecache.client.progress import printable


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def print_text(text: str) -> None:
    print(printable(text))


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str] | str]) -> None:
    """A row that is plain text stands indented below the one before."""
    cells = [heading, *(row for row in rows if not isinstance(row, str))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in (heading, *rows):
        if isinstance(row, str):
            print_text(textwrap.indent(row, "    "))
        else:
            print_text("  ".join(map(str.ljust, row, widths)).rstrip())
