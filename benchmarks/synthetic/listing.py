"""ListObjectsV2."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from urllib.parse import quote
from xml.sax.saxutils import escape

from benchmarks.synthetic.buckets import Bucket

PAGE = 1000
AFTER_ALL = "\U0010ffff"


def list_objects(bucket: Bucket, query: Mapping[str, str]) -> bytes:
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    room = min(int(query.get("max-keys", PAGE)), PAGE)
    numbers = range(bucket.count)

    def past(start: str) -> int:
        return bisect_left(numbers, start + AFTER_ALL, key=bucket.key)

    if token := query.get("continuation-token"):
        number = int(token)
    else:
        number = bisect_right(numbers, query.get("start-after", ""), key=bucket.key)
    number, end = max(number, bisect_left(numbers, prefix, key=bucket.key)), past(prefix)

    # No key holds a character that needs encoding.
    objects: list[str] = []
    folders: list[str] = []
    while number < end and len(objects) + len(folders) < room:
        key = bucket.key(number)
        if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
            folder = key[: cut + len(delimiter)]
            folders.append(f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>")
            number = past(folder)
        else:
            size, etag = bucket.describe(number)
            objects.append(
                f"<Contents><Key>{key}</Key><LastModified>2024-01-01T00:00:00.000Z</LastModified>"
                f"<ETag>&quot;{etag}&quot;</ETag><Size>{size}</Size>"
                "<StorageClass>STANDARD</StorageClass></Contents>"
            )
            number += 1

    encode = quote if query.get("encoding-type") == "url" else escape
    fields = {
        "Name": bucket.name,
        "Prefix": encode(prefix),
        "Delimiter": encode(delimiter) or None,
        "EncodingType": "url" if encode is quote else None,
        "KeyCount": len(objects) + len(folders),
        "MaxKeys": room,
        "IsTruncated": "true" if number < end else "false",
        "NextContinuationToken": number if number < end else None,
    }
    head = "".join(f"<{tag}>{text}</{tag}>" for tag, text in fields.items() if text is not None)
    return (
        '<?xml version="1.0" encoding="UTF-8"?>'
        '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
        f"{head}{''.join(objects)}{''.join(folders)}</ListBucketResult>"
    ).encode()
