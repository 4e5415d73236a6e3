"""AWS Signature Version 4 for requests without a body.

Written out because signing is paid once per file, and the SDKs' general signers would cost as
much as all the rest of a small file's handling.
"""

from __future__ import annotations

import hmac
import time
from dataclasses import dataclass, field
from hashlib import sha256

_NO_BODY = sha256().hexdigest()


@dataclass(frozen=True)
class AwsKeys:
    access_key: str
    secret_key: str = field(repr=False)
    token: str | None = field(default=None, repr=False)


class Signer:
    def __init__(self, keys: AwsKeys, region: str) -> None:
        self._keys, self._region = keys, region
        self._second = -1
        self.clock_offset = 0.0

    def sign(self, method: str, host: str, path: str, query: str, headers: dict[str, str]) -> None:
        """Add to `headers`, whose names are lower case. The query is encoded and sorted already."""
        second = int(time.time() + self.clock_offset)
        if second != self._second:
            self._derive(second)
        headers["x-amz-content-sha256"] = _NO_BODY
        headers["x-amz-date"] = self._time
        if self._keys.token:
            headers["x-amz-security-token"] = self._keys.token
        names = sorted([name for name in headers if name.startswith("x-amz-")])
        lines = "".join([f"{name}:{headers[name]}\n" for name in names])
        signed = f"host;{';'.join(names)}"
        request = f"{method}\n{path}\n{query}\nhost:{host}\n{lines}\n{signed}\n{_NO_BODY}"
        mac = self._mac.copy()
        mac.update(sha256(request.encode()).hexdigest().encode())
        headers["authorization"] = (
            f"{self._credential}, SignedHeaders={signed}, Signature={mac.hexdigest()}"
        )

    def _derive(self, second: int) -> None:
        self._second = second
        self._time = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
        scope = (self._time[:8], self._region, "s3", "aws4_request")
        key = f"AWS4{self._keys.secret_key}".encode()
        for word in scope:
            key = hmac.digest(key, word.encode(), "sha256")
        opening = f"AWS4-HMAC-SHA256\n{self._time}\n{'/'.join(scope)}\n"
        self._mac = hmac.new(key, opening.encode(), "sha256")
        self._credential = f"AWS4-HMAC-SHA256 Credential={self._keys.access_key}/{'/'.join(scope)}"
