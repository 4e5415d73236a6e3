"""The command line."""

import argparse
from pathlib import Path

from benchmarks import catalog
from benchmarks.bench import SMOKE, Sizes
from benchmarks.experiments.scale import LAYOUTS
from benchmarks.origin import CONDITIONS, MAIN
from benchmarks.tools import TOOLS
from benchmarks.workloads import workloads

DESCRIPTION = """
Measures stagecache and its peers on loopback. Results accumulate in results.json in the work
folder, from which results.md and results.svg are made.
"""


def _absolute(text: str) -> Path:
    return Path(text).absolute()  # Not resolved: a virtual environment's Python is a link.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=DESCRIPTION)
    add = parser.add_argument
    add(
        "experiments",
        nargs="*",
        metavar="EXPERIMENT",
        help=f"of {', '.join(catalog.ALL)} (default: up to scale; loader needs --torch-python)",
    )
    add(
        "--work",
        type=_absolute,
        default="/var/tmp/stagecache-benchmark",
        metavar="DIR",
        help="keeps uploads and results, on the disk to measure (default: %(default)s)",
    )
    add("--cifar", type=_absolute, metavar="PATH", help="CIFAR-10 as JPEGs: a folder or a tar")
    add("--torch-python", type=_absolute, metavar="PATH", help="a Python with torch and Pillow")
    add("--workloads", nargs="+", choices=workloads(), help="for copy (default: all)")
    add("--conditions", nargs="+", choices=CONDITIONS, help="for copy (default: all)")
    add(
        "--tools",
        nargs="+",
        choices=TOOLS,
        help=f"for copy, refresh and mount (default: rclone and s3fs copy only in {MAIN})",
    )
    add("--runs", type=int, help="timed runs of each tool (default: 3)")
    add("--layouts", nargs="+", choices=LAYOUTS, help="for scale (default: both)")
    add("--scale-files", type=int, metavar="N", help=f"default: {Sizes().scale_files}")
    add("--unbroken", action="store_true", help="scale also stages everything without a kill")
    add("--resume", action="store_true", help="skip what an earlier run finished")
    add("--report", action="store_true", help="measure nothing; make the table and the chart")
    add("--smoke", action="store_true", help="toy sizes, once each, into smoke.json")
    return parser


def parse_args() -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args()
    if unknown := set(args.experiments) - set(catalog.ALL):
        parser.error(f"no such experiment: {', '.join(sorted(unknown))}")
    if "loader" in args.experiments and not args.torch_python:
        parser.error("loader needs --torch-python")
    if {"extraction", "packs"} & set(args.experiments) and not args.cifar:
        parser.error("extraction and packs need --cifar")
    if args.runs is not None and args.runs < 1:
        parser.error("--runs must be at least 1")
    if args.scale_files is not None and not 10 <= args.scale_files < 10**8:
        parser.error("--scale-files must be at least 10, and under 100 million")

    defaults = {
        "experiments": [name for name in catalog.USUAL if name != "loader" or args.torch_python],
        "workloads": ["large-etag"] if args.smoke else [*workloads()],
        "conditions": ["tls-30"] if args.smoke else [*CONDITIONS],
        "layouts": ["classes"] if args.smoke else [*LAYOUTS],
        "runs": 1 if args.smoke else 3,
        "scale_files": (SMOKE if args.smoke else Sizes()).scale_files,
    }
    for name, default in defaults.items():
        setattr(args, name, getattr(args, name) or default)
    return args
