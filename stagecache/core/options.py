"""The options of stagings, streams and outputs, as the CLI, Python, REST and TOML files read them.

A new option is a field of `Options`, `StreamOptions` or `OutputOptions`, and for type checkers to
see a keyword of `stagecache.stage`, `stream` or `output`.
"""

from __future__ import annotations

import codecs
import contextlib
import operator
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, cast

from msgspec import Meta

from stagecache.core.errors import StagecacheError, invalid
from stagecache.core.file_lists import digest_of, parse_file_list
from stagecache.core.patterns import MOST_ALTERNATIVES, alternatives
from stagecache.core.units import parse_duration, parse_size

MOST_PATTERNS = 1000
LONGEST_PATTERN = 1024
MOST_WILDCARDS = 10_000
MOST_KEPT = 65_536
_LARGEST = (1 << 63) - 1
# These write, so only a client takes them.
PLACES = ("link", "lock", "copy_to", "writable", "pack")
# Without "v1-" it takes four digits, so that "2" is not mistaken for the start of a hash.
VERSION_PATTERN = "v1-[0-9a-f]{1,64}|[0-9a-f]{4,64}"
CHECKS = ("none", "quick", "full")


# "filter" and "archives" options choose files. With "check" ones, they say what a mirror keeps.
Group = Literal["filter", "archives", "check", "freshness", "lease", "mirror", "stream", "output"]


@dataclass(frozen=True)
class Kind:
    """A kind of value. `parse` raises ValueError with what it expected."""

    parse: Callable[[object], object]
    schema: dict[str, Any]  # For OpenAPI. The CLI's flags follow it too.
    metavar: str | None = None

    @property
    def is_list(self) -> bool:
        return "array" in self.schema.get("type", ())

    @property
    def is_switch(self) -> bool:
        return "boolean" in self.schema.get("type", ())


@dataclass(frozen=True)
class Option:
    default: Any
    kind: Kind
    group: Group
    help: str


def _patterns(value: object) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else value
    if not isinstance(given, (list, tuple)) or not all(isinstance(p, str) for p in given):
        raise ValueError("a gitignore-style pattern such as '*.jpg', or a list of them")
    if len(given) > MOST_PATTERNS or any(len(p) > LONGEST_PATTERN for p in given):
        raise StagecacheError(
            "limit_exceeded",
            f"A filter takes up to {MOST_PATTERNS} patterns of {LONGEST_PATTERN} characters.",
            "Use wildcards or folders in place of single names.",
        )
    # In a .gitignore "#" starts a comment and "./" matches nothing; nobody means that here.
    patterns = [re.sub(r"^(!?)\./", r"\1/", re.sub("^#", r"\\#", each)) for each in given]
    wildcards = 0
    for pattern in patterns:
        try:
            literal, *expanded = alternatives(pattern)
        except ValueError:
            raise ValueError("gitignore-style patterns such as '*.jpg' or 'train/'") from None
        except OverflowError:
            message = (
                f"The braces in {pattern!r:.80} stand for over {MOST_ALTERNATIVES:,} patterns."
            )
            hint = "Use a wildcard, or put the range in the source."
            raise StagecacheError("limit_exceeded", message, hint) from None
        wildcards += literal.wildcards + sum(1 + each.wildcards for each in expanded)
        if wildcards > MOST_WILDCARDS:
            message = f"A filter takes up to {MOST_WILDCARDS:,} wildcards in all."
            hint = "Use fewer patterns, or narrower ranges."
            raise StagecacheError("limit_exceeded", message, hint)
    # Order only matters once a pattern takes another back.
    ordered = any(pattern.startswith("!") for pattern in patterns)
    return tuple(patterns if ordered else sorted(set(patterns)))


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _one_of(*choices: str) -> Kind:
    def parse(value: object) -> object:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value

    return Kind(parse, {"enum": [*choices, None]})


def _checksums(value: object) -> str:
    from stagecache.core.locations import is_absolute, parse_location

    if not isinstance(value, str) or not value.strip():
        raise ValueError("a checksum list: a local file, a URL, or a path inside the source")
    place = parse_location(value if is_absolute(value) else f"/{value}")
    if place.secrets:  # Options are stored.
        raise invalid("The checksum list's URL holds a password or a query.", "Download it first.")
    return place.url if is_absolute(value) else place.url[1:]


def _encoding(value: object) -> str:
    try:
        if isinstance(value, str) and b"a/.".decode(value) == "a/.":
            return codecs.lookup(value).name
    except (LookupError, ValueError):
        pass
    raise ValueError("a code page, such as cp932, gbk, cp950, cp949, cp866, cp850 or utf-8")


def shard_numbers(shard: str) -> tuple[int, int]:
    index, shards = map(int, shard.split("/"))
    return index, shards


def _shard(value: object) -> str:
    if value == "auto":
        raise invalid(
            "The shard can be 'auto' only on the command line and in Python, which see the job.",
            "Give I/N, such as 0/4: the node's rank, from 0, and the number of nodes.",
        )
    if isinstance(value, str) and re.fullmatch("[0-9]{1,6}/[0-9]{1,6}", value.strip()):
        index, shards = shard_numbers(value)
        if index < shards:
            return f"{index}/{shards}"
    raise ValueError("I/N, where I counts from 0 and is less than N, such as 0/4")


def _sample(value: object) -> str:
    text = str(value).strip() if isinstance(value, (str, int)) else ""
    if re.fullmatch("[0-9]{1,12}", text) and int(text):
        return str(int(text))
    if (part := re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,6}) ?%", text)) and 0 < float(part[1]) <= 100:
        return f"{float(part[1]):f}".rstrip("0").rstrip(".") + "%"
    raise ValueError("a percentage up to 100%, such as 1%, or a number of samples, such as 500")


def parse_whole(value: object, least: int = 0, most: int = _LARGEST) -> int:
    with contextlib.suppress(TypeError):  # NumPy's and PyTorch's integers count too.
        value = value if isinstance(value, bool) else operator.index(cast(int, value))
    text = str(value).strip() if isinstance(value, (str, int)) else ""
    if not re.fullmatch("[0-9]{1,19}", text) or not least <= int(text) <= most:
        raise ValueError(f"a whole number from {least}" + f" to {most:,}" * (most < _LARGEST))
    return int(text)


def _whole(most: int) -> Kind:
    schema = {"type": ["integer", "string", "null"], "minimum": 0}
    return Kind(lambda value: parse_whole(value, 0, most), schema, "N")


def _window(value: object) -> int:
    if not 0 < (size := parse_size(value)) <= _LARGEST:
        raise ValueError("a size above 0, such as 200GB")
    return size


def _version(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(VERSION_PATTERN, value.strip().lower()):
        raise ValueError("a version or its start, such as v1-3fa9c2, as `stagecache ls` shows it")
    return "v1-" + value.strip().lower().removeprefix("v1-")


def expect_one_version(prefix: str, versions: Iterable[str]) -> None:
    """`versions` are those that begin so."""
    if len(distinct := sorted({*versions})) > 1:
        lines = "".join(f"\n  {version}" for version in distinct)
        raise invalid(
            f"{len(distinct)} cached versions begin with {prefix}:{lines}", "Give more of it."
        )


def _lease_name(value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 200 or not value.isprintable():
        raise ValueError("a name of up to 200 characters, such as nightly-eval")
    return value


_TEXT = {"type": ["string", "null"]}
_SWITCH = Kind(_switch, {"type": ["boolean", "null"]})
_PATTERNS = Kind(
    _patterns, {"type": ["array", "string", "null"], "items": {"type": "string"}}, "PATTERN"
)
_DURATION = Kind(
    parse_duration,
    {"type": ["number", "string", "null"], "minimum": 0, "examples": [90, "15m"]},
    "TIME",
)
_SIZE = Kind(parse_size, {"type": ["integer", "string", "null"], "minimum": 0}, "SIZE")
_SHARD = Kind(_shard, _TEXT | {"pattern": "^[0-9]{1,6}/[0-9]{1,6}$"}, "I/N")
_VERSION = Kind(_version, _TEXT | {"pattern": f"^({VERSION_PATTERN})$"}, "VERSION")
_ENCODING = Kind(_encoding, _TEXT | {"examples": ["cp932"]}, "NAME")
_LEASE_NAME = Kind(_lease_name, _TEXT, "NAME")
_LIST = Kind(_checksums, _TEXT, "FILE")
_PATHS = Kind(
    parse_file_list, {"anyOf": [{"type": "array", "items": {"type": "string"}}, _TEXT]}, "LIST"
)
_SAMPLE = Kind(_sample, {"type": ["string", "integer", "null"], "examples": ["1%", 500]}, "N|P%")
_SEED = _whole(_LARGEST)
_KEEP = _whole(MOST_KEPT)
_WINDOW = replace(_SIZE, parse=_window)


def _option(default: Any, kind: Kind, group: Group, help: str) -> Any:
    return field(default=default, metadata={"option": Option(default, kind, group, help)})


@dataclass(frozen=True)
class Beside:
    """The other inputs of the job that a request is for."""

    spare: tuple[str, ...] = ()  # Versions, and sources whose current versions are not evicted.
    bytes: Annotated[int, Meta(ge=0, le=1 << 62)] = 0  # The room that they need, for a plan.
    copy: bool = False  # A plan also leaves room for a writable copy of this one.


@dataclass(frozen=True)
class Options:
    include: tuple[str, ...] = _option((), _PATTERNS, "filter", "Only these (gitignore-style).")
    exclude: tuple[str, ...] = _option((), _PATTERNS, "filter", "Not these. Both can repeat.")
    files_from: str | None = _option(None, _PATHS, "filter", "Only the paths in this list.")
    sample: str | None = _option(
        None, _SAMPLE, "filter", "Only so many samples, from every class: 500, or 1%."
    )
    seed: int = _option(0, _SEED, "filter", "Which samples are drawn. Default: 0.")
    keep_junk: bool = _option(False, _SWITCH, "filter", "Keep .DS_Store and the like.")
    extract: bool = _option(False, _SWITCH, "archives", "Unpack zip, tar and 7z archives.")
    extract_nested: bool = _option(False, _SWITCH, "archives", "Unpack the archives in them too.")
    archives: Literal["merge", "separate"] | None = _option(
        None,
        _one_of("merge", "separate"),
        "archives",
        "Unpack several archives into one folder, or into a folder each.",
    )
    strip_top: bool = _option(False, _SWITCH, "archives", "Drop each archive's one top folder.")
    zip_encoding: str | None = _option(
        None, _ENCODING, "archives", "The code page of a zip's names, if it does not say."
    )
    decompress: tuple[str, ...] = _option(
        (), _PATTERNS, "archives", "Decompress these single files, such as '*.csv.gz'."
    )
    shard: str | None = _option(
        None, _SHARD, "filter", "Shard I, from 0, of N. Clients also take auto, for this node's."
    )
    side_files: tuple[str, ...] = _option(
        (), _PATTERNS, "filter", "Give these to every shard; with !, deal them out."
    )
    share: str | None = None  # No option: it names what a node fetches for a cluster.
    beside: Beside = Beside()  # No option either.
    on_bad: Literal["fail", "skip", "keep"] = _option(
        "fail",
        _one_of("fail", "skip", "keep"),
        "check",
        "What to do about bad files. Default: fail.",
    )
    check: Literal["none", "quick", "full"] = _option(
        "quick",
        _one_of(*CHECKS),
        "check",
        "Look for damage in files; full also decodes images, with Pillow. Default: quick.",
    )
    checksums: str | None = _option(
        None, _LIST, "check", "Enforce this list: a local file, a URL, or a path in the source."
    )
    offline: bool = _option(
        False, _SWITCH, "freshness", "Use the cached copy; do not list the source."
    )
    max_age: float | None = _option(
        None, _DURATION, "freshness", "Trust a check this recent. 0: fresh or fail."
    )
    version: str | None = _option(
        None, _VERSION, "freshness", "Exactly this data, or fail. Its start will do."
    )
    hold: float = _option(
        86400.0, _DURATION, "lease", "How long to hold it. Default: 24h; 0: not at all."
    )
    lease_name: str | None = _option(
        None, _LEASE_NAME, "lease", "Renew your timed lease of this name. Default: the caller's."
    )

    def without_lease(self) -> Options:
        """What stagings that share a job have in common."""
        return replace(self, hold=0, lease_name=None)

    def filters(self) -> dict[str, Any]:
        """The options that choose files. Defaults are left out, so new options keep old ids."""
        given = self._given(_FILTERS)
        if self.files_from:
            given["files_from"] = digest_of(self.files_from)
        if not self.sample:
            given.pop("seed", None)
        return given | ({"share": self.share} if self.share else {})

    def given(self) -> dict[str, Any]:
        """As `parse_options` takes them."""
        return self._given(OPTIONS)

    def _given(self, options: Mapping[str, Option]) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, option in options.items()
            if (value := getattr(self, name)) != option.default
        }

    def shape(self) -> dict[str, Any]:
        """The options that decide what the tree holds."""
        shape = self.filters() | ({} if self.on_bad == "fail" else {"on_bad": self.on_bad})
        return shape | (self.checks() if self.on_bad == "skip" else {})

    def checks(self) -> dict[str, Any]:
        """The options that decide which files are bad."""
        return self._given(_JUDGES)

    @property
    def unpacks(self) -> bool:
        return self.extract or bool(self.decompress)

    @property
    def accepts_stale(self) -> bool:
        return self.max_age != 0 and not self.version

    def is_met_by(self, check: str) -> bool:
        return CHECKS.index(check) >= CHECKS.index(self.check)


@dataclass(frozen=True)
class StreamOptions:
    """What a stream takes beyond a staging's options."""

    shuffle: bool = _option(True, _SWITCH, "stream", "Give each epoch its own order, by the seed.")
    group: bool = _option(False, _SWITCH, "stream", "Hand out a sample's files together.")
    window: int | None = _option(None, _WINDOW, "stream", "The most disk space that it may take.")
    keep: int = _option(2, _KEEP, "stream", "A path stays valid while this many more are taken.")


@dataclass(frozen=True)
class OutputOptions:
    dest: str  # It may hold a secret.
    restore: tuple[str, ...] = _option(
        (), _PATTERNS, "output", "Restore only such files of an output."
    )
    logs: tuple[str, ...] = _option(
        (), _PATTERNS, "output", "Send such files too while they are open."
    )
    every: float = _option(30.0, _DURATION, "output", "How often logs are sent. Default: 30s.")
    reserve: int | None = _option(
        None, _SIZE, "output", "The size to which an output's folder may grow."
    )
    delete: bool = _option(
        False, _SWITCH, "output", "Delete at that output's destination what COMMAND deletes."
    )


def _table_of(options: type[Options | StreamOptions | OutputOptions]) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(options) if each.metadata}


OPTIONS, STREAM_OPTIONS, OUTPUT_OPTIONS = map(_table_of, (Options, StreamOptions, OutputOptions))


def options_in(*groups: Group) -> dict[str, Option]:
    return {name: option for name, option in OPTIONS.items() if option.group in groups}


_FILTERS = options_in("filter", "archives")
_JUDGES = {name: option for name, option in options_in("check").items() if name != "on_bad"}
MIRROR_TIMES = {
    "every": Option(300.0, _DURATION, "mirror", "How often to list the source. Default: 5m."),
    "settle": Option(10.0, _DURATION, "mirror", "How long a change must rest. Default: 10s."),
}
MIRROR_OPTIONS = options_in("filter", "archives", "check") | MIRROR_TIMES


def as_flags(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            words += [f"--{name.replace('_', '-')}", *([] if item is True else [str(item)])]
    return shlex.join(words)


def parse_values(
    given: Mapping[str, object], table: Mapping[str, Option], other_keys: Iterable[str] = ()
) -> dict[str, Any]:
    """None stands for the default. `other_keys` are suggested too, in place of an unknown name."""
    values: dict[str, Any] = {}
    for spelling, value in given.items():
        if (name := spelling.replace("-", "_")) not in table:
            hint = suggest(name, [*other_keys, *table])
            raise invalid(f"There is no option {spelling[:80]!r}.", hint)
        if value is None:
            continue
        try:
            values[name] = table[name].kind.parse(value)
        except ValueError as expected:
            raise invalid(
                f"The option {spelling!r} cannot be {value!r:.80}.", f"Give {expected}."
            ) from None
    return values


def parse_options(given: Mapping[str, object]) -> Options:
    for spelling in given:
        if spelling.replace("-", "_") in PLACES:
            raise invalid(
                f"The option {spelling!r} writes with the caller's rights, so only a client can.",
                "Use the command line, or pass it to stagecache.stage() spelled with '_'.",
            )
    values = parse_values(given, OPTIONS)
    if any(map(values.get, ("extract_nested", "archives", "strip_top", "zip_encoding"))):
        values["extract"] = True
    options = Options(**values)
    if options.sample and options.extract_nested:
        raise invalid(
            "A sample cannot be drawn from archives inside archives.",
            "Choose among the inner archives with --exclude, or drop --sample.",
        )
    if options.offline and options.max_age == 0:
        raise invalid("offline never asks the source, and max-age 0 always must.", "Drop one.")
    return options


def suggest(name: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name[:80], list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
