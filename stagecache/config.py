"""Settings: flags, then STAGECACHE_* variables, then a TOML file, then defaults."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from stagecache.errors import invalid
from stagecache.location import absolute_path
from stagecache.mounts import file_system, is_network
from stagecache.options import suggest
from stagecache.remotes import Remote, parse_remotes
from stagecache.units import parse_duration, parse_size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Quota:
    """A number of bytes, or a share of the disk."""

    size: int | None = None
    share: float = 1.0

    def of(self, disk_size: int) -> int:
        return int(disk_size * self.share) if self.size is None else self.size


@dataclass(frozen=True)
class Settings:
    root: Path
    config: Path | None = None
    max_size: Quota = Quota()
    listen: tuple[str, int] = ("127.0.0.1", 0)
    token: str | None = field(default=None, repr=False)
    url: str | None = None
    workers: int | None = None
    contact_timeout: float = 10.0
    stall_timeout: float = 30.0
    retry_for: float = 120.0
    idle_exit: float = 6 * 3600.0
    bandwidth_limit: int | None = None
    mirrors: list[dict[str, Any]] = field(default_factory=list, repr=False)
    remotes: dict[str, Remote] = field(default_factory=dict, repr=False)

    def limits(self) -> dict[str, str]:
        """Those that are set. A running daemon keeps its own, and warns a client with others."""
        limits = {"max_size": self.max_size, "bandwidth_limit": self.bandwidth_limit}
        return {name: repr(value) for name, value in limits.items() if value not in (None, Quota())}


def load_settings(config: str | os.PathLike[str] | None = None, **flags: object) -> Settings:
    path = _find_config(config or os.environ.get("STAGECACHE_CONFIG"))
    table = _read_config(path) if path else {}
    values: dict[str, Any] = {"remotes": parse_remotes(table.pop("remotes", {}), path)}
    values["mirrors"] = _mirrors(table.pop("mirrors", []), path)
    given = {name: (value, f"{name} in {path}") for name, value in table.items()}
    if path and isinstance(table.get("root"), str):
        root = os.path.expanduser(os.path.expandvars(table["root"]))
        if "://" not in root and root.strip():
            root = os.path.join(path.parent, root)
        given["root"] = (root, f"root in {path}")
    for name in _PARSERS:
        variable = f"STAGECACHE_{name.upper()}"
        if os.environ.get(variable):
            given[name] = (os.environ[variable], variable)
        if flags.get(name) is not None:
            given[name] = (flags[name], f"--{name.replace('_', '-')}")
    if path and given.get("root", ("", ""))[1] == f"root in {path}":
        _expect_variables_set(str(table["root"]), path)
    for name, (value, origin) in given.items():
        try:
            values[name] = _PARSERS[name](value)
        except ValueError as expected:
            shown = "that" if name in ("token", "url") else repr(value)
            raise invalid(f"{origin} cannot be {shown}.", f"Give {expected}.") from None
    if "root" not in values:
        values["root"] = _default_root(needed="url" not in values)
    return Settings(config=path, **values)


def _expect_variables_set(root: str, config: Path) -> None:
    for name in re.findall(r"\$\{?(\w+)", root):
        if not os.environ.get(name):
            raise invalid(
                f"root in {config} uses ${name}, which is not set.",
                "Set it, or name another folder with STAGECACHE_ROOT.",
            )


def _find_config(named: str | os.PathLike[str] | None) -> Path | None:
    if named:
        return Path(absolute_path(os.fspath(named)))
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    usual = Path(folder, "stagecache", "config.toml")
    return usual if os.path.exists(usual) else None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise invalid(
            f"Cannot read the config file {path}: {error.strerror}.",
            "Check the path in --config or STAGECACHE_CONFIG.",
        ) from None
    except UnicodeDecodeError:
        raise invalid(f"{path} is not UTF-8 text.", "Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise invalid(
            f"{path} is not valid TOML: {error}.", 'Text needs quotes, as in max_size = "500GB".'
        ) from None
    table = {name.replace("-", "_"): value for name, value in table.items()}
    known = [*_PARSERS, "remotes", "mirrors"]
    for name in table:
        if name not in known:
            raise invalid(f"There is no setting {name!r} (in {path}).", suggest(name, known))
    return table


def _mirrors(tables: object, config: Path | None) -> list[dict[str, Any]]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise invalid(f"mirrors in {config} is no list of tables.", "Begin each with [[mirrors]].")
    return tables


def _default_root(needed: bool) -> Path:
    """A folder of this user's on a local disk."""
    at_home = platformdirs.user_cache_path("stagecache")
    scratch = [os.environ.get("SLURM_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/tmp"]
    own_name = f"stagecache-{os.getuid()}"
    for root in [at_home, *(Path(folder, own_name) for folder in scratch if folder)]:
        kind = file_system(root)
        if not is_network(kind) and kind not in ("tmpfs", "ramfs") and _can_own(root):
            return Path(os.path.realpath(root))
    if not needed:
        return at_home
    raise invalid(
        "Neither your home nor a scratch folder is on a local disk that you can write to.",
        "Set STAGECACHE_ROOT to a folder on a local disk.",
    )


def _can_own(root: Path) -> bool:
    if os.path.lexists(root):  # In a shared /tmp, someone else may have taken the name.
        return root.lstat().st_uid == os.getuid()
    return os.access(next(p for p in root.parents if os.path.exists(p)), os.W_OK)


def _root(value: object) -> Path:
    if not isinstance(value, str) or not value.strip() or "://" in value or "\0" in value:
        raise ValueError("a folder on a local disk")
    return Path(os.path.realpath(absolute_path(value)))


def _quota(value: object) -> Quota:
    share = re.fullmatch(r"(\d+(?:\.\d+)?)\s*%", str(value).strip())
    try:
        if share and 0 < float(share[1]) <= 100:
            return Quota(share=float(share[1]) / 100)
        if size := parse_size(value):
            return Quota(size=size)
    except ValueError:
        pass
    raise ValueError("a size such as 500GB, or a share of the disk such as 80%")


def _address(value: object) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[?(.*?)\]?:)?(\d{1,5})", str(value).strip())
    if not match or int(match[2]) > 65535:
        raise ValueError("HOST:PORT, such as 127.0.0.1:8750")
    return match[1] or "127.0.0.1", int(match[2])


def _token(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch("[!-~]+", value.strip()):
        raise ValueError("ASCII text without spaces")
    return value.strip()


def _url(value: object) -> str:
    url = str(value).strip().rstrip("/")
    url = url if "://" in url else f"http://{url}"
    match = re.fullmatch(r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d+))?(/[!-~]*)?", url)
    if not match or int(match[1] or 0) > 65535:
        raise ValueError("the daemon's address, such as http://127.0.0.1:8750")
    return url


def _workers(value: object) -> int:
    if not re.fullmatch(r"[1-9]\d{0,2}", str(value).strip()):
        raise ValueError("a number of processes from 1 to 999")
    return int(str(value))


def _timeout(value: object) -> float:
    if seconds := parse_duration(value):
        return seconds
    raise ValueError("a duration above zero")


def _rate(value: object) -> int:
    with contextlib.suppress(ValueError):
        # "Mb" may well mean bits.
        if not re.search("[a-zA-Z]b(/s)?$", text := str(value).strip()) and (
            rate := parse_size(text.removesuffix("/s"))
        ):
            return rate
    raise ValueError("bytes a second, such as 100MB/s")


_PARSERS: dict[str, Callable[[object], object]] = {
    "root": _root,
    "max_size": _quota,
    "listen": _address,
    "token": _token,
    "url": _url,
    "workers": _workers,
    "contact_timeout": _timeout,
    "stall_timeout": _timeout,
    "retry_for": _timeout,
    "idle_exit": _timeout,
    "bandwidth_limit": _rate,
}
