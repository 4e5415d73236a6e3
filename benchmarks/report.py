"""All results as one Markdown page."""

from benchmarks.costs import costs
from benchmarks.results import Record
from benchmarks.tables import section
from benchmarks.targets import targets

METHOD = """\
Figures are the median and range of the runs. Tools in one table took turns in one run, and every
tree was compared with the original. A peer's time includes `sync`. CPU time covers all of a tool's
processes. Memory is the largest sum of their proportional set sizes (PSS), which counts a shared
page once; it is followed every 50 ms. For the idle daemon it is the resident size. Unless a table
says otherwise, the origin is MinIO behind a warm nginx cache.
"""


def report(record: Record) -> str:
    warning = " These are toy sizes: the figures mean nothing." * record.smoke
    return "\n".join(
        [
            "# Benchmark results\n",
            f"{record.machine}, with the origin on the same machine.{warning}",
            f"\n{METHOD}",
            f"## Targets\n\n{targets(record)}",
            f"## CPU cost\n\n{costs(record)}",
            "## Measurements\n",
            *(f"{section(each)}\nMeasured {each.measured}.\n" for each in record.results.values()),
        ]
    )
