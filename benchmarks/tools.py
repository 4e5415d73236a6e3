"""The contestants. Each copies a source into a new folder, and ends with the copy on disk."""

import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cache import cache_in
from benchmarks.contest import Copy, Tool, settle
from benchmarks.environments import Env, for_rclone, for_s5cmd
from benchmarks.programs import run
from benchmarks.results import OURS, UNCHECKED, Run
from benchmarks.usage import measure

S5CMD = ["s5cmd", "--numworkers", "512", "--log", "error"]
RCLONE_TUNING = ["--transfers", "256", "--checkers", "64", "--multi-thread-streams", "8"]
RCLONE_S3_TUNING = ["--fast-list", "--s3-no-head-object", "--use-server-modtime"]
MD5SUM = 'find "$0" -type f -print0 | xargs -0 -n 1 -P "$(nproc)" md5sum'

Command = Sequence[str | Path]


def timed(*commands: Command, env: Env, sync: bool = True) -> Run:
    def work() -> None:
        for program, *args in [*commands, ["sync"]] if sync else commands:
            run(str(program), *args, env=env)

    settle()
    return measure(work)


def stagecache(
    source: str, folder: Path, env: Env, flags: Sequence[str] = (), running: bool = True
) -> Copy:
    with cache_in(folder, env, running) as cache:
        return cache.timed_stage(source, *flags)


def s5cmd(source: str, folder: Path, env: Env, md5sum: bool = False) -> Copy:
    tree = folder / "tree"
    copy = [*S5CMD, "cp", "-c", "16", f"{source}/*", f"{tree}/"]
    hashing = [["sh", "-c", MD5SUM, str(tree)]] if md5sum else []
    return Copy(tree, timed(copy, *hashing, env=for_s5cmd(env)))


def rclone_remote(source: str) -> str:
    return source.replace("s3://", ":s3:", 1)


def rclone(source: str, folder: Path, env: Env) -> Copy:
    tree = folder / "tree"
    copy = ["rclone", "copy", *RCLONE_TUNING, "--no-check-dest"]
    if source.startswith("s3://"):
        copy, env = [*copy, *RCLONE_S3_TUNING], for_rclone(env)
    else:
        copy += ["--ignore-checksum", "--inplace"]  # No second read, and no rename.
    return Copy(tree, timed([*copy, rclone_remote(source), tree], env=env))


def s3fs(source: str, folder: Path, env: Env) -> Copy:
    """It times itself, since its imports must not be scaled up with its subset."""
    tree, own = folder / "tree", {}

    def get() -> None:
        script = Path(__file__).with_name("s3fs_get.py")
        own.update(json.loads(run(sys.executable, script, source, tree, env=env)))

    settle()
    return Copy(tree, measure(get) | own)


def cp(source: str, folder: Path, env: Env) -> Copy:
    return Copy(folder / "tree", timed(["cp", "-r", source, folder / "tree"], env=env))


TOOLS: dict[str, Tool] = {
    OURS: stagecache,
    UNCHECKED: functools.partial(stagecache, flags=["--check", "none"]),
    "s5cmd": s5cmd,
    "s5cmd+md5sum": functools.partial(s5cmd, md5sum=True),
    "rclone": rclone,
    "s3fs": s3fs,
    "cp": cp,
}
