"""What names and contents say about a trainer's files: which belong together, and are whole."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import pickletools
import re
from collections import Counter
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

from stagecache.formats.arrays import check_hdf5, npy_length
from stagecache.formats.checks import check_file
from stagecache.formats.content import FileBytes, Flaw
from stagecache.formats.members import BadArchive, Member, OneVolume
from stagecache.formats.zip import ZipArchive

# checkpoint-500/, ckpt-5.index, epoch=3-step=90.ckpt, global_step7/, and Orbax's plain 500/.
_STEP = re.compile(
    r"(?:checkpoint|ckpt|chkpt|snapshot|step|epoch|iter|iteration)s?[-_=.]?(\d+)"
    r"|(?:checkpoint|ckpt)s?/(\d+)(?=/)|\A(\d+)(?=/)",
    re.IGNORECASE,
)
_WEIGHTS = re.compile(
    r"\.(pt|pth|pth\.tar|ckpt|bin|safetensors|distcp|np[yz]|h5|hdf5|keras|pkl|pickle|joblib"
    r"|msgpack|onnx|gguf|pdparams|pdopt|nemo|mat|index|data-\d+-of-\d+)(\.gz)?\Z",
    re.IGNORECASE,
)
_SHARD = re.compile(r"-of-\d|rank|shard|\.distcp\Z", re.IGNORECASE)
_MEDIA = re.compile(r"\.(png|jpe?g|gif|webp|svg|pdf|html|wav|flac|mp[34]|webm)\Z", re.IGNORECASE)
# Files that their libraries write last, and by which readers take a checkpoint for complete.
_MARKER = re.compile(
    r"(\A|/)(trainer_state\.json|\.metadata|_SUCCESS|commit_success\.txt|COMMIT|DONE)\Z"
)
_INDEX = re.compile(r"(\.|\A|/)index(\.json)?\Z")
_POINTER = re.compile(r"(\A|/)(checkpoint|(latest|last|best)[\w-]*(\.txt|\.json)?)\Z")
_TEMPORARY = re.compile(
    r"(\A|/)(\.?tmp[-_.]|\.tmp|tmp\w{8}(/|\Z))"
    r"|[._-](tmp|temp|tempstate|part|partial|incomplete)([-.]?[0-9a-f]{4,})?(/|\Z)"
    r"|\.(tmp|temp)\.\w+\Z|\.orbax-checkpoint-tmp"
)
_HDF5 = re.compile(r"\.(h5|hdf5?|he5|h5ad|nc4?|mat|keras)\Z", re.IGNORECASE)
_ZIP, _EMPTY_ZIP = b"PK\3\4", b"PK\5\6"
_LEGACY_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20"  # The number in its first pickle.
_STORAGE_WIDTHS = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2}
# Of protocol 4 or 5, or an array of objects. Raw data may begin as an older pickle does.
_PICKLE = re.compile(rb"(?s)\x80[\4\5](\x95.{4}\0{4}|\]\x94)|\x93NUMPY.{4,6}\{'descr': '\|O'")
_FRAME = b"\x95"
_LENGTH_WIDTHS = {_FRAME: 8, b"B": 4, b"X": 4, b"\x8d": 8, b"\x8e": 8, b"\x96": 8}  # By opcode.
_LARGEST_PARSED, _MOST_FRAMES = 64 << 20, 200_000
_LARGEST_HEADER = 256 << 10


class Step(NamedTuple):
    """The files of one numbered checkpoint are those whose paths begin with `prefix`."""

    series: str
    number: int
    prefix: str


@functools.lru_cache(maxsize=1 << 16)
def step_of(path: str) -> Step | None:
    if not (found := _STEP.search(path)):
        return None
    digits = found.lastindex or 0
    return Step(path[: found.start(digits)], int(found[digits][:30]), path[: found.end()])


@functools.lru_cache(maxsize=1 << 16)
def set_of(path: str) -> str:
    """Equal for files that may be parts of one checkpoint."""
    if is_media(path):
        return path
    if step := step_of(path):
        return f"{step.prefix}*"
    return path[: path.rfind("/") + 1] + "*"


def shape(paths: Iterable[str]) -> Counter[str]:
    """Equal for two steps that have the same files."""
    return Counter(re.sub(r"\d+", "#", path) for path in paths if "best" not in path)


def is_weights(path: str) -> bool:
    return _WEIGHTS.search(path) is not None


def is_shard(path: str) -> bool:
    return _SHARD.search(path) is not None


def is_media(path: str) -> bool:
    return _MEDIA.search(path) is not None


def is_marker(path: str) -> bool:
    return _MARKER.search(path) is not None


def is_pointer(path: str) -> bool:
    return _POINTER.search(path) is not None


def is_temporary(path: str) -> bool:
    return _TEMPORARY.search(path) is not None


def is_of_a_checkpoint(path: str) -> bool:
    return is_weights(path) or (step_of(path) is not None and not is_media(path))


def place_in_order(path: str) -> int:
    """A file that vouches for others comes after them."""
    return 3 if is_pointer(path) else 2 if is_marker(path) else int(bool(_INDEX.search(path)))


def points_to(text: str, path: str) -> bool:
    """Whether the text of a pointer or a link names that file, or its step."""
    step = step_of(path)
    if step and text.strip().isdecimal():
        return text.strip().lstrip("0") == str(step.number).lstrip("0")
    name = (step.prefix if step else path).rpartition("/")[2]
    return re.search(rf"(?<!\w){re.escape(name)}(?!\d)", text) is not None


def damage(path: str, file: IO[bytes], full: bool = False) -> str | None:
    """The content check, with what only matters for a file that was just written."""
    size, head = os.fstat(file.fileno()).st_size, os.pread(file.fileno(), 256, 0)
    is_zipped = head.startswith(_ZIP) and (is_weights(path) or b"/data.pkl" in head)
    if is_weights(path) and head[:4] in (b"", _EMPTY_ZIP) and not path.endswith(".distcp"):
        return "it is empty"
    name = "weights.zip" if is_zipped else os.path.basename(path)  # Hidden folders count too.
    finding = check_file(name, file.fileno(), size, full)
    if finding and finding.bad:
        return finding.reason
    try:
        is_hdf5(path, file)
    except Flaw:
        return "the HDF5 library never closed it"
    if _is_pickle(path, head) and _is_a_cut_pickle(file, size) and not _has_a_pickled_header(file):
        return "the pickle is cut short"
    if path.endswith(".json") and size <= _LARGEST_PARSED and _is_cut_json(file, size):
        return "the JSON is cut short"
    if head.startswith(b"\x80\2" + _LEGACY_TORCH) and _lacks_storages(file, size):
        return "its save was interrupted"
    # When an exception interrupts torch.save or numpy.savez, it still closes a sound zip.
    with contextlib.suppress(BadArchive, ValueError):
        members = _zip_members(file) if head.startswith(_ZIP) else []
        if members and (_lacks_tensors(members) or (is_zipped and _is_a_cut_array(members[-1]))):
            return "its save was interrupted"
    return None


def is_hdf5(path: str, file: IO[bytes]) -> bool:
    """Raises Flaw for one that its library did not close."""
    data = FileBytes(file.fileno(), os.fstat(file.fileno()).st_size)
    return bool(_HDF5.search(path)) and data[0:4] != _ZIP and check_hdf5(data, expect_closed=True)


def shows_a_cut(path: str, file: IO[bytes]) -> bool:
    """Whether `damage` would notice an exception in its save. Other zips and HDF5 close soundly."""
    head = os.pread(file.fileno(), 256, 0)
    if head.startswith(_ZIP):
        return b"/data.pkl" in head
    if _is_pickle(path, head):
        return not _has_a_pickled_header(file)
    return path.endswith((".npy", ".safetensors"))


def has_shrunk(path: str, file: IO[bytes], earlier: int) -> bool:
    """Whether it is so much smaller than before that it may be cut, though no check can tell."""
    is_smaller = os.fstat(file.fileno()).st_size < 0.9 * earlier
    return is_smaller and is_weights(path) and not shows_a_cut(path, file)


def _is_pickle(path: str, head: bytes) -> bool:
    is_named_so = path.endswith((".pkl", ".pickle", ".joblib")) and head.startswith(b"\x80")
    return (is_named_so or bool(_PICKLE.match(head))) and _LEGACY_TORCH not in head[:32]


def _is_a_cut_pickle(file: IO[bytes], size: int) -> bool:
    """A pickle ends in a dot. So may an array's bytes, which are written between its frames."""
    if os.pread(file.fileno(), 1, size - 1) != b".":
        return True
    at = 2
    for _ in range(_MOST_FRAMES):
        head = os.pread(file.fileno(), 9, at)
        width = _LENGTH_WIDTHS.get(head[:1], 0)
        at += 1 + width + int.from_bytes(head[1 : 1 + width], "little")
        if at >= size:
            return at == size and width > 0 and head[:1] != _FRAME
    return False


def _has_a_pickled_header(file: IO[bytes]) -> bool:
    """Whether a whole pickle is followed by other data, such as an array's, and not by a pickle."""
    start = io.BytesIO(os.pread(file.fileno(), _LARGEST_HEADER, 0))
    try:
        first, *_ = (operation.name for operation, _, _ in pickletools.genops(start))
    except ValueError:
        return False
    rest = start.read(2)
    return first == "PROTO" and not any(bytes([0x80, n]).startswith(rest) for n in range(2, 6))


def _is_cut_json(file: IO[bytes], size: int) -> bool:
    """Other faults pass, since logs of JSON lines have this name too."""
    text = os.pread(file.fileno(), size, 0).decode(errors="replace").strip()
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        is_at_the_end = error.pos == len(text) or error.msg.startswith("Unterminated")
        return is_at_the_end and text.startswith(("{", "["))
    except (ValueError, RecursionError):
        pass
    return False


def is_provably_whole(path: str, file: IO[bytes]) -> bool:
    """Few formats show that. Most can be given their full length before their content."""
    head = os.pread(file.fileno(), 4, 0)
    if head == _ZIP:
        try:
            return bool(_zip_members(file)) and not damage("weights.pt", file, full=True)
        except BadArchive:
            return False
    if path.endswith(".json") and head.startswith((b"{", b"[")):
        try:
            json.loads(os.pread(file.fileno(), _LARGEST_PARSED, 0))
        except (ValueError, RecursionError):
            return False
        return True
    return False


def _zip_members(file: IO[bytes]) -> list[Member]:
    data = FileBytes(file.fileno(), os.fstat(file.fileno()).st_size)
    # Only the names' ASCII parts matter, so any code page will do. PyTorch can leave out CRCs.
    archive = ZipArchive(OneVolume(data, len(data)), True, None, "cp437", needs_crcs=False)
    return [*archive.members()]


def _lacks_tensors(archive: list[Member]) -> bool:
    members = {each.name.partition("/")[2]: each for each in archive}
    if not (main := members.get("data.pkl")):
        others = (name for name in members if name not in ("version", "byteorder"))
        return "version" in members and all(name.startswith(".") for name in others)
    if main.size > _LARGEST_PARSED:
        return False
    # A tensor is the tuple ("storage", type, key, device, length), and then BINPERSID.
    texts: list[object] = []
    for operation, value, _ in pickletools.genops(b"".join(main.chunks())):
        if operation.name == "MARK":
            texts.clear()
        elif operation.name.endswith("BINUNICODE") and str(value).isdecimal():
            texts.append(value)
        elif operation.name == "BINPERSID" and texts and f"data/{texts[0]}" not in members:
            return True
    return False


def _lacks_storages(file: IO[bytes], size: int) -> bool:
    """Torch's older format is five pickles, and then each storage after its length."""
    start = io.BytesIO(os.pread(file.fileno(), _LARGEST_PARSED, 0))
    lengths: dict[object, int] = {}
    memo: dict[object, Any] = {}
    values: list[Any] = [None]
    try:
        for operation, value, _ in (each for _ in range(5) for each in pickletools.genops(start)):
            if operation.name == "MARK":
                values = [None]
            elif operation.name.endswith("PUT"):
                memo[value] = values[-1]
            elif operation.name == "BINPERSID":
                match values:
                    case [_, "storage", str(kind), str(key), _, int(length), *_]:
                        kind = kind.removeprefix("torch ").removesuffix("Storage")
                        lengths[key] = 8 + length * _STORAGE_WIDTHS.get(kind, 1)
            else:
                values.append(memo.get(value) if operation.name.endswith("GET") else value)
    except ValueError:
        return size <= _LARGEST_PARSED
    return size < start.tell() + sum(lengths.values())


def _is_a_cut_array(member: Member) -> bool:
    return member.name.endswith(".npy") and member.size < max(1, npy_length(member.peek()))
