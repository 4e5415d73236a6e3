"""What each bucket holds. Objects are numbered in the order of their keys."""

import base64
import functools
import hashlib
import io
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from awscrt.checksums import crc32c
from blake3 import blake3
from PIL import Image

# A prime, so that a range which lands in the wrong place holds the wrong bytes.
PERIOD = 1_048_583


class Bucket(ABC):
    name: str
    count: int

    @abstractmethod
    def key(self, number: int) -> str: ...

    @abstractmethod
    def describe(self, number: int) -> tuple[int, str]:
        """The size and the ETag."""

    @abstractmethod
    def read(self, number: int, span: range) -> Iterator[bytes | memoryview]: ...

    @abstractmethod
    def digest(self, number: int) -> str:
        """BLAKE3, for checking a copy."""

    def checksum_headers(self) -> str:
        return ""

    def find(self, key: str) -> int | None:
        digits = key.rpartition(".")[0][-8:]
        number = int(digits) if digits.isdecimal() else self.count
        return number if number < self.count and self.key(number) == key else None

    @property
    def url(self) -> str:
        return f"s3://{self.name}"

    @property
    def size(self) -> int:
        return self.count * self.describe(0)[0]


class Pictures(Bucket):
    """One small JPEG, which a comment makes different in each file."""

    def __init__(self, count: int, classes: int = 0) -> None:
        self.name = f"files-{count}-in-{classes}" if classes else f"files-{count}"
        self.count, self.classes = count, classes
        self._changes: dict[int, int] = {}
        jpeg = io.BytesIO()
        noise = Image.frombytes("RGB", (8, 8), random.Random(0).randbytes(8 * 8 * 3))
        noise.resize((32, 32)).save(jpeg, "JPEG")
        self._picture = jpeg.getvalue()[2:]

    def key(self, number: int) -> str:
        if not self.classes:
            return f"ILSVRC2012_train_{number:08}.JPEG"
        label = f"n{1440764 + number * self.classes // self.count * 11_717:08}"
        return f"{label}/{label}_{number:08}.JPEG"

    def body(self, number: int) -> bytes:
        changes = self._changes.get(number, 0)
        return b"\xff\xd8\xff\xfe\x00\x12%08d%08d%b" % (number, changes, self._picture)

    def change(self, number: int) -> None:
        self._changes[number] = self._changes.get(number, 0) + 1

    def describe(self, number: int) -> tuple[int, str]:
        body = self.body(number)
        return len(body), hashlib.md5(body).hexdigest()

    def read(self, number: int, span: range) -> Iterator[bytes]:
        yield self.body(number)[span.start : span.stop]

    def digest(self, number: int) -> str:
        return blake3(self.body(number)).hexdigest()


class LargeObject(Bucket):
    count = 1

    def __init__(self, mebibytes: int) -> None:
        self.name = f"object-{mebibytes}-mib"
        self._whole = range(mebibytes * 2**20)
        self._pattern = memoryview(random.Random(1).randbytes(PERIOD) * 2)

    def key(self, number: int) -> str:
        return f"{number:08}.bin"

    def describe(self, number: int) -> tuple[int, str]:
        return len(self._whole), self.name  # Opaque, as that of an encrypted object is.

    def read(self, number: int, span: range) -> Iterator[memoryview]:
        first = span.start % PERIOD
        for offset in span[::PERIOD]:
            yield self._pattern[first : first + min(PERIOD, span.stop - offset)]

    def digest(self, number: int) -> str:
        hasher = blake3()
        for block in self.read(number, self._whole):
            hasher.update(block)
        return hasher.hexdigest()

    def checksum_headers(self) -> str:
        return f"x-amz-checksum-crc32c: {self._crc}\r\nx-amz-checksum-type: FULL_OBJECT\r\n"

    @functools.cached_property
    def _crc(self) -> str:
        crc = 0
        for block in self.read(0, self._whole):
            crc = crc32c(block, crc)
        return base64.b64encode(crc.to_bytes(4, "big")).decode()


@functools.cache
def bucket_named(name: str) -> Bucket | None:
    if match := re.fullmatch(r"files-(\d{1,8})(?:-in-(\d{1,3}|1000))?", name):
        return Pictures(int(match[1]), int(match[2] or 0))
    if match := re.fullmatch(r"object-(\d{1,6})-mib", name):
        return LargeObject(int(match[1]))
    return None


class Digests(Mapping[str, str]):
    """What a copy of the bucket must hold, without a table of it in memory."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def __getitem__(self, key: str) -> str:
        number = self._bucket.find(key)
        if number is None:
            raise KeyError(key)
        return self._bucket.digest(number)

    def __iter__(self) -> Iterator[str]:
        return map(self._bucket.key, range(len(self)))

    def __len__(self) -> int:
        return self._bucket.count
