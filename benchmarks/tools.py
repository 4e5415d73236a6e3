"""The contestants. Each copies a source into a new folder, and ends with the copy on disk."""

import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import BenchmarkError
from benchmarks.programs import run
from benchmarks.usage import Usage, measure

SETTLE_SECONDS = 2
S5CMD_TUNING = "--numworkers 512 --log error cp -c 16"
RCLONE_TUNING = (
    "--transfers 256 --checkers 64 --fast-list --s3-no-head-object --use-server-modtime"
    " --no-check-dest --multi-thread-streams 8"
)


@dataclass(frozen=True)
class Copy:
    tree: Path
    usage: Usage


# Takes the source's URL, an empty folder, and the whole environment to run in.
Tool = Callable[[str, Path, Mapping[str, str]], Copy]


def settle() -> None:
    """Finish earlier writes, so that no run pays for them."""
    os.sync()
    time.sleep(SETTLE_SECONDS)


def staged(source: str, folder: Path, env: Mapping[str, str], *flags: str) -> tuple[Copy, dict]:
    """With a running daemon that has no workers yet, and an empty cache."""
    root = folder / "root"
    env = {**env, "STAGECACHE_ROOT": str(root)}
    staging = {}

    def stage() -> None:
        staging.update(json.loads(run("stagecache", "stage", source, *flags, "--json", env=env)))

    run("stagecache", "status", env=env)
    try:
        daemon = psutil.Process(json.loads((root / "daemon.json").read_text())["pid"])
        settle()
        usage = measure(stage, daemons=[daemon])
    finally:
        run("stagecache", "stop", env=env)
    return Copy(Path(staging["path"]), usage), staging


def stagecache(source: str, folder: Path, env: Mapping[str, str], *flags: str) -> Copy:
    copy, staging = staged(source, folder, env, *flags)
    if staging["verified"].get("provider_checksum") != staging["files"]:
        raise BenchmarkError(
            f"stagecache did not check all {staging['files']} files against the provider's "
            f"checksums: {staging['verified']}"
        )
    return copy


def s5cmd(source: str, folder: Path, env: Mapping[str, str]) -> Copy:
    tree = folder / "tree"
    env = {**env, "S3_ENDPOINT_URL": env["AWS_ENDPOINT_URL"]}
    return _copy_and_sync(["s5cmd", *S5CMD_TUNING.split(), f"{source}/*", f"{tree}/"], tree, env)


def rclone(source: str, folder: Path, env: Mapping[str, str]) -> Copy:
    tree = folder / "tree"
    env = {
        **env,
        "RCLONE_S3_PROVIDER": "Minio",
        "RCLONE_S3_ENV_AUTH": "true",
        "RCLONE_S3_ENDPOINT": env["AWS_ENDPOINT_URL"],
    }
    # rclone refuses to start with AWS_CA_BUNDLE set.
    if authority := env.pop("AWS_CA_BUNDLE", None):
        env["RCLONE_CA_CERT"] = authority
    remote = source.replace("s3://", ":s3:", 1)
    return _copy_and_sync(["rclone", "copy", *RCLONE_TUNING.split(), remote, str(tree)], tree, env)


def _copy_and_sync(command: list[str], tree: Path, env: Mapping[str, str]) -> Copy:
    def copy() -> None:
        run(*command, env=env)
        run("sync", env=env)

    settle()
    return Copy(tree, measure(copy))


OURS = "stagecache"
UNCHECKED = "stagecache-check-none"
USUAL = [OURS, "s5cmd", "rclone"]
TOOLS: dict[str, Tool] = {
    OURS: stagecache,
    UNCHECKED: lambda *where: stagecache(*where, "--check", "none"),
    "s5cmd": s5cmd,
    "rclone": rclone,
}
