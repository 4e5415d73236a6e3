"""Where and when a figure was measured."""

import os
import platform
import subprocess
import time

import psutil

from benchmarks.programs import CHECKOUT


def machine() -> str:
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
    return f"{cores} cores, {memory / 2**30:.0f} GiB, Python {platform.python_version()}"


def now() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        commit = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout
    except FileNotFoundError:
        commit = ""
    return f"{time.strftime('%Y-%m-%d %H:%M')} {commit}".strip()
