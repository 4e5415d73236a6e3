"""Finding provable damage in data files. docs/checks.md says what each check finds and skips.

The name says whether a file claims a format, and the bytes say which. Bytes alone are not enough:
raw data may start like anything, and the first part of a split archive starts like a whole one.
Archives are checked by the parsers that unpack them, but more leniently: bytes after the end pass,
and so does what is unsupported.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import islice

from stagecache.core.files import Finding
from stagecache.formats import arrays, images, tar, tfrecord, zip, zip_directory
from stagecache.formats.content import (
    GZIP,
    MIB,
    Allowance,
    Damaged,
    Data,
    FileBytes,
    Flaw,
    Forward,
    Inflated,
    Odd,
    Spent,
    cut_short,
)
from stagecache.formats.members import BadArchive, OneVolume, Reader, Unsupported

_Checker = Callable[[Data, bool], None]
_Signatures = tuple[tuple[bytes, _Checker], ...]
# Extensions that several formats share, so that other content is no surprise.
_ZIP_OR_OTHER = frozenset({"pt", "pth", "ckpt", "keras"})
_HDF5_OR_OTHER = frozenset({"hdf", "he5", "h5ad", "nc", "nc4", "mat", "keras"})
# Formats without a checker, which tools save under these names.
_UNCHECKED = (
    *(b"\xfd7zXZ\0", b"BZh", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!", b"\x1f\x9d", b"PK"),
    *(b"\xff\x0a", b"\0\0\0\x0cJXL ", b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51", b"8BPS", b"\0\0\1\0"),
    *(b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"\x0e\x03\x13\x01", b"CDF"),
)
_APPLE_DOUBLE = b"\0\5\x16\7"
_POINTER_START = b"version https://git-lfs.github.com/spec/v1"
_POINTER_REST = rb"\r?\n(ext-.*\n)*oid sha256:[0-9a-f]{64}\r?\nsize \d+\s*\Z"
_PROLOGUE = rb"(?is)(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?(?:<!--(?:(?!-->).)*-->\s*)*"
_PAGE = _PROLOGUE + rb"<(?:!doctype\s+html|html|head|body)[\s>]"
_CLOUD_ERROR = _PROLOGUE + rb"<Error>\s*<Code>"
# Besides the formats that have a checker.
_NEVER_A_PAGE = frozenset(
    """7z rar xz bz2 zst lz4 txz tbz2 pt pth ckpt keras pkl pickle onnx gguf arrow feather mat nc
    hdf h5ad nii dcm avif heic mp3 mp4 wav flac ogg avi mkv mov webm json jsonl
    csv tsv bin pdf""".split()  # noqa: SIM905
)
# After a page's end: the next field of a table, or the next page of a corpus.
_MORE_DATA = rb'(?i)</html>\s*?"?[,;\t]|</html>(?s:.{0,64}?)<(?:!doctype\s+html|html)[\s>]'
# Paths that loaders pass over, and where tools leave what they have not finished.
_NOT_LOADED = "|".join(
    (
        r"(\A|/)\.",  # Hidden, as the Hugging Face cache's empty .no_exist/REV/model.safetensors.
        r"(\A|/)(_temporary/|_tmp\.|beam-temp-|_[^/]*\.parquet\Z)",  # Spark, Hive, Beam and Arrow.
        r"\.incomplete|(\A|/)incomplete\.[^/]*/",  # TFDS and Hugging Face.
        r"\.(tmp|gstmp|part|partial|crdownload|_COPYING_|tempstate\d*)\Z",
    )
)
_SPARK_PART = r"(\A|/)part-([mr]-)?\d{5}[^/]*\Z"  # Spark passes over those that are empty.
_QUICK_TAR_HEADERS = 20_000
_QUICK_ZIP_MEMBERS = 10_000
_QUICK_CRC_SIZE = 16 * MIB


def check_bytes(path: str, data: bytes, full: bool) -> Finding | None:
    """Check a file that is in memory. `path` is its relative name."""
    return _check(path, data, full)


def check_file(path: str, descriptor: int, size: int, full: bool) -> Finding | None:
    """The same verdict in bounded memory, by pread alone. A failed read raises OSError."""
    return _check(path, FileBytes(descriptor, size), full)


def _check(path: str, data: Data, full: bool) -> Finding | None:
    try:
        _check_by_name(path, data, full)
    except Spent:
        return None
    except Flaw as flaw:
        is_unread = re.search(_NOT_LOADED, path) or (not data and re.search(_SPARK_PART, path))
        is_bad = isinstance(flaw, Damaged) and not is_unread
        found = Finding(flaw.reason, flaw.offset, is_bad, full)
    else:
        return None
    # Asking the quick check last lets sound files be read only once.
    quick = _check(path, data, False) if full else None
    return quick if quick and (quick.bad or not found.bad) else found


def _check_by_name(path: str, data: Data, full: bool) -> None:
    name = path.rpartition("/")[2].lower()
    _, dot, extension = name.rpartition(".")
    extension = extension if dot else ""
    head = data[0:512]
    what, signatures = _CLAIMS.get(extension, ("", ()))
    if signatures is _IMAGES:
        for magic, checker in signatures:
            if head.startswith(magic):
                checker(data, full)
                if full:
                    images.decode(data, recognised=True)
                return
    if head.startswith(_APPLE_DOUBLE):
        return
    # A tar starts with its first member's name, which can spell any signature.
    if extension in ("tar", "tgz", "gz") and tar.is_header(head):
        _check_tar(data, full)
        return
    maybe_records = (not what or extension in ("gz", "gzip")) and _may_be_tfrecord(name, head)
    is_binary = bool(what) or (maybe_records and tfrecord.is_named(name))
    _expect_no_impostor(extension, head, data, is_binary)
    if maybe_records and tfrecord.check(name, head, data, full):
        return
    if extension in _ZIP_OR_OTHER:
        signatures = _ZIP
    elif not what and maybe_records and tfrecord.is_shard(name):
        signatures = _GZIP
    for magic, checker in signatures:
        if head.startswith(magic):
            checker(data, full)
            return
    if not _check_without_signature(extension, head, data, full) and what:
        _judge_unrecognised(what, signatures, head, data, full)


def _may_be_tfrecord(name: str, head: bytes) -> bool:
    """By its name, or since it starts with a length or is compressed."""
    if "rec" in name or "-of-" in name or head[5:8] == b"\0\0\0" or head[:2] == b"\x1f\x8b":
        return True
    start = int.from_bytes(head[:2], "big")
    return start & 0x8F00 == 0x0800 and start % 31 == 0  # As zlib.


def _check_without_signature(extension: str, head: bytes, data: Data, full: bool) -> bool:
    if extension in ("h5", "hdf5") or extension in _HDF5_OR_OTHER:
        return arrays.check_hdf5(data) or (extension == "mat" and arrays.check_mat(data, full))
    if extension == "safetensors":
        return arrays.check_safetensors(data)
    if extension == "tar" and _resembles_tar(head):
        _check_tar(data, full)
        return True
    if extension == "zip" and _has_zip_end(data):  # Self-extracting, or the last of several parts.
        _check_zip(data, full)
        return True
    return False


def _judge_unrecognised(
    what: str, signatures: _Signatures, head: bytes, data: Data, full: bool
) -> None:
    if not head:
        # Several readers take an empty file for a gzip stream of nothing.
        raise (Odd if what == "gzip file" else Damaged)(f"the {what} is empty", 0)
    if any(magic.startswith(head) for magic, _ in signatures):
        raise cut_short(what, len(head))
    if head.startswith(_UNCHECKED) or head[4:8] == b"ftyp":
        return
    if what == "HDF5 file":  # The later files of a family have no header.
        return
    # numpy.memmap writes no header, and its array may well begin with zeros.
    may_be_raw = signatures is _ARRAYS
    if not head.strip(b"\0") and not (may_be_raw and _has_values(data)):
        raise Damaged(f"the {what} has zeros in place of its header", 0)
    if full and signatures is _IMAGES:
        images.decode(data, recognised=False)
    raise Odd(f"the content is not that of any known {what}", 0)


def _has_values(data: Data) -> bool:
    """Whether there is more than zeros near either end."""
    return any(data[start : start + MIB].strip(b"\0") for start in (0, max(len(data) - MIB, 0)))


def _expect_no_impostor(extension: str, head: bytes, data: Data, binary: bool) -> None:
    if head.startswith(_POINTER_START) and re.match(_POINTER_REST, head[len(_POINTER_START) :]):
        raise Damaged("it is a Git LFS pointer, not the data; run `git lfs pull` at the source", 0)
    if (binary or extension in _NEVER_A_PAGE) and b"<" in head:
        if re.match(_PAGE, head):
            if extension in ("csv", "tsv", "bin") and re.search(_MORE_DATA, data[0:MIB]):
                return
            raise Damaged("it is a web page, not the data; a download probably failed", 0)
        if re.match(_CLOUD_ERROR, head):
            raise Damaged("it is a web server's error reply, not the data", 0)


class _SkippingReader(Reader):
    """It does not read what it skips."""

    def __init__(self, data: Forward) -> None:
        self._data, self.position = data, 0
        self.last = b""  # The last bytes that there were.

    def read(self, count: int) -> bytes:
        data = self._data[self.position : self.position + count]
        self.position += len(data)
        self.last = data or self.last
        return data

    def skip_to(self, position: int) -> bool:
        if position <= self.position:
            return True
        self.position = position - 1
        return bool(self.read(1))


def _has_zip_end(data: Data) -> bool:
    return zip_directory.find_end_record(OneVolume(data, len(data))) is not None


def _check_zip(data: Data, full: bool) -> None:
    """The end record, the directory, and members' CRCs."""
    volume = OneVolume(data, len(data))
    try:
        directory = zip_directory.Directory(volume, may_have_prefix=True)
        # A cut just after a stored inner zip looks like two zips joined, but for the first's end.
        is_joined = directory.prefix and data[0:4] == zip_directory.LOCAL_MAGIC
        if is_joined and not zip_directory.ends_exactly(OneVolume(data, directory.prefix)):
            raise cut_short("zip archive", len(data))
        reads = (full or len(data) <= _QUICK_CRC_SIZE) and not directory.is_wrapped
        contents, allowance = zip.Contents(volume), Allowance(len(data), full)
        entries = directory.entries(directory.start)
        for entry in islice(entries, None if full else _QUICK_ZIP_MEMBERS):
            member = contents.located(entry, before=directory.start)
            if reads and zip.has_plain_crc(entry):
                for chunk in member.chunks():
                    allowance.spend(max(len(chunk), 1))
                allowance.spend(max(entry[1] - member.size, 0))  # Input that yields nothing.
    except Unsupported:
        return
    except BadArchive as damage:
        raise Damaged(damage.reason, damage.offset) from None


def _check_tar(data: Data, full: bool) -> None:
    """Header checksums, room for each member, and the two closing blocks of zeros."""
    size = len(data)
    ending = data[max(size - 2 * tar.BLOCK, 0) : size]
    ends_well = size % tar.BLOCK == 0 and ending == 2 * tar.CLOSING_BLOCK
    _walk_tar(data, _QUICK_TAR_HEADERS + size // (MIB // 8) if ends_well and not full else None)


def _resembles_tar(head: bytes) -> bool:
    """Whether this is the start of a tar, even if an empty, cut or damaged one."""
    named = rb"[^\0]{1,99}\0+[ 0-7]{0,7}\Z|(?s:.{100})[ 0-7]{6}[ 0-7\0]\0"
    return head == tar.CLOSING_BLOCK or head[257:262] == b"ustar" or bool(re.match(named, head))


def _check_gzip(data: Data, full: bool) -> None:
    """Every member inflates to its CRC and length, and a tar inside is whole."""
    size = len(data)
    content = Inflated(data, 0, size, GZIP, Allowance(size, full))
    try:
        if tar.is_header(content[0 : tar.BLOCK]):
            _walk_tar(content, _QUICK_TAR_HEADERS + size // (16 if full else 1024))
        content.drain()
    except Damaged:
        if not content.cut:
            raise
    if content.cut:
        raise cut_short("gzip file", size)


def _walk_tar(data: Forward, most_headers: int | None) -> None:
    reader = _SkippingReader(data)
    walk = tar.Walk(reader, compressed=False)

    try:
        for _ in islice(walk.headers(), most_headers):
            pass
    except Unsupported:
        return
    except BadArchive as damage:
        if reader.last == tar.CLOSING_BLOCK and reader.position == walk.header_at + tar.BLOCK:
            return  # Some writers close with one block.
        raise Damaged(damage.reason, walk.header_at) from None


def _by_extension(*rows: tuple[str, str, _Signatures]) -> dict[str, tuple[str, _Signatures]]:
    return {name: (what, known) for names, what, known in rows for name in names.split()}


_IMAGES: _Signatures = (
    (images.JPEG_MAGIC, images.check_jpeg),
    (images.PNG_MAGIC, images.check_png),
    *((magic, images.check_gif) for magic in images.GIF_MAGICS),
    *((magic, images.check_tiff) for magic in images.TIFF_MAGICS),
    (b"RIFF", images.check_webp),
    (b"BM", images.check_bmp),
)
_ZIP: _Signatures = (
    (zip_directory.LOCAL_MAGIC, _check_zip),
    (zip_directory.END_MAGIC, _check_zip),
)
_GZIP: _Signatures = ((b"\x1f\x8b\x08", _check_gzip),)
_ARRAYS: _Signatures = ((arrays.NPY_MAGIC, arrays.check_npy), *_ZIP)
_PARQUET: _Signatures = tuple((magic, arrays.check_parquet) for magic in arrays.PARQUET_MAGICS)
# Extensions that only one kind of file has.
_CLAIMS = _by_extension(
    ("jpg jpeg jpe jfif png apng gif bmp webp tif tiff", "image", _IMAGES),
    ("zip", "zip archive", _ZIP + _GZIP),
    ("tar", "tar archive", _ZIP + _GZIP),
    ("gz tgz gzip", "gzip file", _GZIP + _ZIP),
    ("npy npz", "NumPy file", _ARRAYS),
    ("parquet", "Parquet file", _PARQUET),
    ("safetensors", "safetensors file", ()),
    ("h5 hdf5", "HDF5 file", _ZIP),
)
