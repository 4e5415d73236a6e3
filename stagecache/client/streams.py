"""`stagecache.stream`: training on a dataset while it arrives, or on one larger than the disk."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar, overload

from stagecache.client.api import Staged, stage
from stagecache.client.daemon import connect
from stagecache.client.feeds import EpochCursor, StreamConnection
from stagecache.client.inputs import OWN_PLACES, declare_one
from stagecache.client.progress import say
from stagecache.client.requests import signed_in_for
from stagecache.client.staging import StageCall
from stagecache.core.errors import StagecacheError, invalid, to_info
from stagecache.core.model import Notice, Staging
from stagecache.core.options import (
    OPTIONS,
    PLACES,
    STREAM_OPTIONS,
    StreamOptions,
    options_in,
    parse_options,
    parse_values,
    parse_whole,
)
from stagecache.core.streams import Index, Terms, Turn
from stagecache.core.units import count, format_size

_Sample = TypeVar("_Sample", Path, tuple[Path, ...])
_Self = TypeVar("_Self", bound="Stream[Any]")
_OF_A_STAGING = [*OPTIONS, *PLACES, "update_lock"]
# With these, the names are known only after unpacking, or the whole tree is proven or placed.
_NEED_THE_WHOLE = (
    *options_in("archives"),
    *("version", "update_lock", *OWN_PLACES),
)
_NOT_GIVEN: tuple[object, ...] = (None, False, (), [])


class _Need(NamedTuple):
    """Why a stream is staged first."""

    when: str
    way_out: str


class _Names(Sequence[str]):
    def __init__(self, index: Index) -> None:
        self._index = index

    def __len__(self) -> int:
        return self._index.samples

    @overload
    def __getitem__(self, which: int) -> str: ...

    @overload
    def __getitem__(self, which: slice) -> list[str]: ...

    def __getitem__(self, which: int | slice) -> str | list[str]:
        if isinstance(which, slice):
            return [self[number] for number in range(len(self))[which]]
        return self._index.files(range(len(self))[which])[0]

    def __iter__(self) -> Iterator[str]:
        return (names[0] for names in self._index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (_Names, list, tuple)):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return list, ([*self],)

    def __repr__(self) -> str:
        return f"<{count(len(self), 'name')}, from {self[0]!r} to {self[-1]!r}>"


class Stream(Generic[_Sample]):
    """An open stream. It lasts until `close()`, the end of a `with`, or the end of the process.

    A forked or pickled copy, as in a loader worker, reads the same listing and shares the fetching.
    """

    source: str
    mode: Literal["fits", "window"]
    window: int | None
    listing: str
    seed: int | None
    warnings: list[Notice]

    def __init__(
        self, connection: StreamConnection, staged: Staged | None, copy: Path | None
    ) -> None:
        """`copy` is the folder to read from, in place of the cache's."""
        status = connection.opening.stream
        self.source, self.mode = status.source, status.mode or "fits"
        self.window, self.listing = status.window_bytes, connection.index.digest
        self.seed, self.warnings = connection.terms.seed, connection.warnings
        self._connection, self._staged, self._copy = connection, staged, copy

    @property
    def names(self) -> Sequence[str]:
        """Every sample's name, sorted. That of a group is its leading file's."""
        return _Names(self._connection.index)

    @property
    def side_files(self) -> dict[str, Path]:
        """With `group`, the files that belong to no sample, by name. They stay while it is open."""
        connection = self._connection
        top, names = self._copy or connection.opening.top, connection.index.files(len(self))
        paths = {name: Path(f"{top}/{name}") for name in names}
        return {name: path for name, path in paths.items() if path.exists()}  # Else it was bad.

    def __len__(self) -> int:
        return self._connection.index.samples

    def epoch(
        self,
        number: int = 0,
        rank: int = 0,
        ranks: int = 1,
        start: int = 0,
        step: int = 1,
        batch: int = 1,
    ) -> Iterator[_Sample]:
        """One rank's samples of an epoch, each as soon as it is whole and verified.

        The order depends only on the listing, the seed and `number`. Every rank gets
        ceil(len(self) / ranks) samples, of which `start` skips the first and `step` takes every
        n-th, as in a slice, or every n-th `batch` of them. Iterating raises StagecacheError if a
        sample cannot be had.
        """
        ranks = whole_number("ranks", ranks, 1)
        turn = Turn(
            self._connection.terms.seed,
            whole_number("number", number),
            whole_number("rank", rank, 0, ranks - 1),
            ranks,
            whole_number("start", start),
            whole_number("step", step, 1),
            whole_number("batch", batch, 1),
        )
        self._connection.expect_open()
        return self._paths(turn)

    def _paths(self, turn: Turn) -> Iterator[Any]:
        files, group = self._connection.index.files, self._connection.terms.group
        for folder, sample in EpochCursor(self._connection, turn).samples():
            top = self._copy or folder
            if group:
                yield tuple(Path(f"{top}/{name}") for name in files(sample))
            else:
                yield Path(f"{top}/{files(sample)[0]}")

    def close(self) -> None:
        """End this process's hold. Its paths may then vanish. A second call does nothing."""
        self._connection.close()
        if self._staged:
            self._staged.release()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Stream {self.source}: {self._describe()}>"

    def _describe(self) -> str:
        status = self._connection.opening.stream
        size = f"{count(len(self), 'sample')}, {format_size(status.bytes)}"
        if self.window:
            keep = self._connection.terms.keep
            window = f"through a window of {format_size(self.window)}"
            return f"{size}, {window}; a path stays valid while {keep} more are taken"
        return f"{size}, {'cached' if status.state == 'cached' else 'which fits in the cache'}"


@overload
def stream(
    source: str | os.PathLike[str], *, group: Literal[False] = False, **options: Any
) -> Stream[Path]: ...


@overload
def stream(
    source: str | os.PathLike[str], *, group: Literal[True], **options: Any
) -> Stream[tuple[Path, ...]]: ...


def stream(
    source: str | os.PathLike[str],
    *,
    seed: int = 0,
    shuffle: bool = True,
    group: bool = False,
    window: int | str | None = None,
    keep: int = 2,
    progress: bool = True,
    quiet: bool = False,
    user: bool = False,
    **options: Any,
) -> Stream[Any]:
    """Open a dataset for reading in epochs, as soon as it is listed. Raises StagecacheError.

        with stagecache.stream("s3://bucket/train", seed=0) as data:
            for path in data.epoch(0):
                train(path.read_bytes())

    If the data fits, the stream ends as an ordinary cached dataset. If it is larger than `window`,
    such as "200GB", or than the cache's room, a part stays and the rest passes through: a path is
    then valid only while `keep` more are taken. With `group`, an image and its label are one
    sample, and come as a tuple. The other options are those of `stage`.
    """
    options = {name.replace("-", "_"): v for name, v in options.items() if v is not None}
    given = {name: value for name, value in options.items() if name not in _OF_A_STAGING}
    given |= {"shuffle": shuffle, "group": group, "window": window, "keep": keep}
    own = StreamOptions(**parse_values(given, STREAM_OPTIONS, _OF_A_STAGING))
    if seed is None:  # Other libraries then draw one, on which the ranks would not agree.
        raise invalid("seed cannot be None.", "Give a whole number, or pass shuffle=False.")
    shared = parse_options({"seed": seed, "side_files": options.get("side_files")})
    if options.get("sample"):
        options["seed"] = shared.seed
    elif not options.get("shard") and options.pop("side_files", None) and not own.group:
        raise invalid("side_files are set apart only from grouped samples.", "Add group=True.")
    order = shared.seed if own.shuffle else None
    terms = Terms(order, own.group, shared.side_files, own.window, own.keep)
    declared = declare_one(source)
    for option, value in options.items():
        if option not in (*PLACES, "update_lock"):
            declared.set_option(option, "", value)
    progress &= not quiet
    inputs, daemon = declared.inputs(), connect(user=user or None)
    way = {"root": str(daemon.settings.root), "user": daemon.settings.user}
    request = {"hold": 0} | inputs[""].request

    if whole := [name for name in _NEED_THE_WHOLE if options.get(name) not in _NOT_GIVEN]:
        need = _Need(f"With {whole[0]}", f"Without {whole[0]}, it can pass through a window.")
    elif (
        StageCall(daemon, inputs, options.get("lock")).check_places()
        and "lock" not in inputs[""].request
    ):
        need = _Need("Until its lock lists the files", "Lock it on a machine where it fits.")
    else:
        connection = StreamConnection(way, request | inputs[""].request, terms, quiet)
        if _open(connection, progress):
            return _announced(Stream(connection, None, None), progress)
        need = _Need(
            "To get earlier versions from the system daemon",
            "With user=True, your own daemon streams them.",
        )

    staged = _stage_first(source, options | {"quiet": quiet, "user": user}, terms, need, progress)
    try:
        connection = StreamConnection(
            way, request | {"version": staged.version, "hold": 0}, terms, quiet
        )
        connection.warnings += staged.warnings
        copy = staged.path if options.get("copy_to") or options.get("writable") else None
        copy = copy.parent if copy and copy.is_file() else copy
        _open(connection, progress)  # Without a lock, it asks for no earlier version.
        return _announced(Stream(connection, staged, copy), progress)
    except BaseException:
        staged.release()
        raise


def _open(connection: StreamConnection, progress: bool) -> bool:
    """False if it must be staged first."""
    try:
        return connection.open(progress)
    except StagecacheError as error:
        failed = Staging(None, "", connection.request["source"], error=to_info(error))
        if not (connection.daemon.is_own and signed_in_for(failed)):
            raise
        return connection.open(progress)


def _announced(opened: Stream[Any], progress: bool) -> Stream[Any]:
    if progress:
        say(f"Streaming {opened.source}: {opened._describe()}.")
    return opened


def _stage_first(
    source: str | os.PathLike[str],
    options: dict[str, Any],
    terms: Terms,
    need: _Need,
    progress: bool,
) -> Staged:
    why = f"{need.when}, a stream needs the whole dataset in the cache."
    if terms.window:
        raise invalid(f"{why} It cannot have a window.", f"Drop window. {need.way_out}")
    if progress:
        say(f"{why} It is staged first.")
    try:
        return stage(source, progress=progress, **options)
    except StagecacheError as error:
        if error.code == "no_space":
            error.hint += f" {why} {need.way_out}"
        raise


def whole_number(name: str, value: object, *bounds: int) -> int:
    try:
        return parse_whole(value, *bounds)
    except ValueError as expected:
        raise invalid(f"{name} cannot be {value!r:.80}.", f"Give {expected}.") from None
