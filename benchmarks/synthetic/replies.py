"""The answer to each request."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from benchmarks.synthetic.buckets import Bucket, Pictures, bucket_named
from benchmarks.synthetic.listing import list_objects

RANGE = re.compile(r"\r\nrange: *bytes=(\d*)-(\d*)")
IF_MATCH = re.compile(r'\r\nif-match: *"?([^"\r]*)')


class Reply(NamedTuple):
    status: str
    headers: str
    length: int
    body: Iterable[bytes | memoryview]


class Service:
    def __init__(self) -> None:
        self.counts = {"reads": 0, "heads": 0, "listings": 0}

    def answer(self, method: str, target: str, headers: str) -> Reply:
        """`headers` are in lower case, each after a line break."""
        path, _, query = target.partition("?")
        if path == "/_counts":
            return _document(json.dumps(self.counts).encode(), kind="json")
        name, _, key = unquote(path[1:]).partition("/")
        bucket = bucket_named(name)
        if bucket is None:
            return _refusal("404 Not Found", "NoSuchBucket")
        if not key:
            return self._list(bucket, method, dict(parse_qsl(query)))
        number = bucket.find(key)
        if number is None:
            return _refusal("404 Not Found", "NoSuchKey")
        if method == "POST" and isinstance(bucket, Pictures):
            bucket.change(number)
            return _document(b"")
        if method not in ("GET", "HEAD"):
            return _refusal("405 Method Not Allowed", "MethodNotAllowed")
        self.counts["reads" if method == "GET" else "heads"] += 1
        return _object(bucket, number, headers)

    def _list(self, bucket: Bucket, method: str, query: dict[str, str]) -> Reply:
        if method == "HEAD":
            return _document(b"")
        if query.get("list-type") != "2":
            return _refusal("501 Not Implemented", "NotImplemented")
        self.counts["listings"] += 1
        try:
            return _document(list_objects(bucket, query))
        except ValueError:
            return _refusal("400 Bad Request", "InvalidArgument")


def _object(bucket: Bucket, number: int, asked: str) -> Reply:
    size, etag = bucket.describe(number)
    if (expected := IF_MATCH.search(asked)) and expected[1] != etag:
        return _refusal("412 Precondition Failed", "PreconditionFailed")
    status, span = "200 OK", range(size)
    headers = f'ETag: "{etag}"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n'
    if wanted := RANGE.search(asked):
        first, last = wanted.groups()
        span = span[int(first) : int(last or size) + 1] if first else span[-int(last or 0) :]
        if not span:
            return _refusal("416 Range Not Satisfiable", "InvalidRange")
        status = "206 Partial Content"
        headers += f"Content-Range: bytes {span[0]}-{span[-1]}/{size}\r\n"
    elif "\r\nx-amz-checksum-mode:" in asked:
        headers += bucket.checksum_headers()
    return Reply(status, headers, len(span), bucket.read(number, span))


def _document(body: bytes, status: str = "200 OK", kind: str = "xml") -> Reply:
    return Reply(status, f"Content-Type: application/{kind}\r\n", len(body), [body])


def _refusal(status: str, code: str) -> Reply:
    return _document(f"<Error><Code>{code}</Code></Error>".encode(), status)
