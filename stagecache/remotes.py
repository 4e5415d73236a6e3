"""Named remotes: a second endpoint or account, used as `NAME://bucket/path`."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from stagecache.errors import invalid
from stagecache.options import suggest

_KEYS = {
    "s3": [
        "endpoint_url",
        "region",
        "profile",
        "access_key_id",
        "secret_access_key",
        "session_token",
        "anonymous",
        "requester_pays",
        "ca_bundle",
        "etag_is_md5",
    ],
    "gs": ["endpoint_url", "credentials_file", "anonymous", "user_project", "ca_bundle"],
    "gdrive": ["endpoint_url", "credentials_file", "api_key", "anonymous", "ca_bundle"],
}
_SECRET_OPTION = re.compile("pass|secret|token|key|credential|auth|connection_string|header", re.I)
_SECRET_IN_URL = re.compile(r"(?<=://).*(?=@)|(?<=\?).*")


@dataclass(frozen=True, repr=False)
class Remote:
    type: str
    endpoint_url: str | None = None
    region: str | None = None
    profile: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = None
    session_token: str | None = None
    credentials_file: str | None = None
    api_key: str | None = None
    anonymous: bool = False
    requester_pays: bool = False
    user_project: str | None = None
    ca_bundle: str | None = None
    etag_is_md5: bool = True
    options: dict[str, Any] = field(default_factory=dict)  # For any other fsspec protocol.

    def public_options(self) -> dict[str, Any]:
        return dict(_without_secrets(self.options, []))

    def secrets(self) -> list[str]:
        hidden = [*filter(None, (self.secret_access_key, self.session_token, self.api_key))]
        _without_secrets(self.options, hidden)
        return hidden


def _without_secrets(value: Any, hidden: list[str], is_secret: bool = False) -> Any:
    """Adds what it leaves out to `hidden`."""
    if isinstance(value, dict):
        secret = {name: is_secret or bool(_SECRET_OPTION.search(name)) for name in value}
        kept = {name: _without_secrets(value[name], hidden, secret[name]) for name in value}
        return {name: item for name, item in kept.items() if not secret[name]}
    if isinstance(value, list):
        return [_without_secrets(item, hidden, is_secret) for item in value]
    if is_secret:
        hidden.append(str(value))
    elif isinstance(value, str) and "://" in value:
        hidden += _SECRET_IN_URL.findall(value)
        return _SECRET_IN_URL.sub("", value)
    return value


def parse_remotes(tables: object, config: Path | None) -> dict[str, Remote]:
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise invalid(f"remotes in {config} is no table of tables.", "Write [remotes.NAME].")
    return {name.lower(): _parse(name, table, config) for name, table in tables.items()}


def _parse(name: str, table: dict[str, Any], config: Path | None) -> Remote:
    where = f"[remotes.{name}] in {config}"
    if not re.fullmatch("[A-Za-z][A-Za-z0-9._-]*", name) or name in ("file", "http", "https"):
        raise invalid(f"{where} cannot be used as NAME://.", "Name it with letters and digits.")
    values = {"type": name} | {key.replace("-", "_"): value for key, value in table.items()}
    values["type"] = "gs" if values["type"] == "gcs" else values["type"]
    known = ["type", *_KEYS.get(str(values["type"]), ["options"])]
    for key in values:
        if key not in known:
            typed = "type" in table or values["type"] in _KEYS
            hint = suggest(key, known) if typed else 'Set its type, as in type = "s3".'
            raise invalid(f"{where} has no setting {key!r}.", hint)
    for key in ("credentials_file", "ca_bundle"):
        if config and isinstance(values.get(key), str):
            values[key] = os.path.join(config.parent, os.path.expanduser(values[key]))
    try:
        return msgspec.convert(values, Remote)
    except msgspec.ValidationError as error:
        raise invalid(f"{where}: {error}.", "Text needs quotes; true and false do not.") from None


def without_remote(source: str, remotes: dict[str, Remote]) -> str:
    """`lab://bucket` as `s3://bucket`. With one endpoint, the two are one dataset."""
    scheme, separator, rest = source.partition("://")
    return remotes[scheme].type + separator + rest if separator and scheme in remotes else source
