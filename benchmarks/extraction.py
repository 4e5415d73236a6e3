"""Time staging a local zip with --extract against `cp` and then `unzip -q`."""

import argparse
import functools
from pathlib import Path

from benchmarks.contest import Copy, Dataset, Tool, checked_copy, in_turn
from benchmarks.environments import Env, at_home
from benchmarks.programs import run, run_main
from benchmarks.results import OURS, Result
from benchmarks.tables import section
from benchmarks.tools import stagecache, timed
from benchmarks.trees import digests, temporary_folder
from benchmarks.workloads import GivenFiles


def unzip(archive: str, folder: Path, env: Env, sync: bool) -> Copy:
    copy, tree = folder / "copy.zip", folder / "tree"
    unpack = ["unzip", "-q", str(copy), "-d", str(tree)]
    return Copy(tree, timed(["cp", archive, copy], unpack, env=env, sync=sync))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.extraction", description=__doc__)
    parser.add_argument("--cifar", type=Path, required=True, help="a folder or a tar archive")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each (default: 3)")
    args = parser.parse_args()
    tools: dict[str, Tool] = {
        OURS: functools.partial(stagecache, flags=["--extract"]),
        "cp, unzip": functools.partial(unzip, sync=False),
        "cp, unzip, sync": functools.partial(unzip, sync=True),
    }
    with temporary_folder(Path("/var/tmp")) as scratch:
        (scratch / "files").mkdir()
        files, archive = GivenFiles(args.cifar).provide(scratch / "files"), scratch / "data.zip"
        run("sh", "-c", 'cd "$0" && zip -qr "$1" .', files, archive, env=at_home(scratch, {}))
        zipped = Dataset(str(archive), digests(files))
        rows = in_turn(
            tools, args.runs, lambda name: checked_copy(tools[name], zipped, scratch, {})
        )
        print(section(Result("extraction", f"A zip of {len(zipped.digests):,} files", rows)))


if __name__ == "__main__":
    run_main(main)
