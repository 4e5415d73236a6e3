"""Time staging a local zip with --extract against `cp` and then `unzip -q`."""

import argparse
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.contest import Run, in_turn
from benchmarks.programs import SEARCH_PATH, run, run_main
from benchmarks.report import report
from benchmarks.tools import OURS, Copy, settle, staged
from benchmarks.trees import check_copy, digests, temporary_folder
from benchmarks.usage import measure
from benchmarks.workloads import GivenFiles


def stagecache(archive: str, folder: Path, env: Mapping[str, str]) -> Copy:
    return staged(archive, folder, env, "--extract")[0]


def unzip(archive: str, folder: Path, env: Mapping[str, str], sync: bool = False) -> Copy:
    def unpack() -> None:
        run("cp", archive, folder / "copy.zip", env=env)
        run("unzip", "-q", folder / "copy.zip", "-d", folder / "tree", env=env)
        if sync:
            run("sync", env=env)

    settle()
    return Copy(folder / "tree", measure(unpack))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.extraction", description=__doc__)
    parser.add_argument("--cifar", type=Path, required=True, help="a folder or a tar archive")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each (default: 3)")
    args = parser.parse_args()
    tools = {
        OURS: stagecache,
        "cp, unzip": unzip,
        "cp, unzip, sync": lambda *where: unzip(*where, sync=True),
    }
    with temporary_folder(Path("/var/tmp")) as scratch:
        (scratch / "files").mkdir()
        files, archive = GivenFiles(args.cifar).provide(scratch / "files"), scratch / "data.zip"
        env = {"PATH": SEARCH_PATH, "HOME": str(scratch), "LANG": "C.UTF-8"}
        run("sh", "-c", 'cd "$0" && zip -qr "$1" .', files, archive, env=env)
        original = digests(files)

        def once(name: str) -> Run:
            copy = tools[name](str(archive), Path(tempfile.mkdtemp(dir=scratch)), env)
            check_copy(copy.tree, original)
            return Run(copy.usage, 0)

        heading = f"A zip of {len(original):,} files, median (range) of {args.runs}"
        print(report(heading, in_turn([*tools], args.runs, once)))


if __name__ == "__main__":
    run_main(main)
