"""Which job a process belongs to, and its place in it: for leases, `copy-to` and `shard auto`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import psutil
from blake3 import blake3

from stagecache.client.progress import say
from stagecache.core.errors import invalid

Start = tuple[float, int]  # Seconds since the boot, and the pid: it orders processes.

# The variables that count a launcher's ranks, number them, and name the launch on every node.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK", ("MASTER_ADDR", "MASTER_PORT")),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", ("PMIX_NAMESPACE",)),
    ("MPI_LOCALNRANKS", "MPI_LOCALRANKID", ()),  # MPICH and Intel MPI name none.
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)
_SHELL = re.compile(r"(a|ba|da|k|z|c|tc)?sh|busybox")
# A script that ends with `stagecache stage`, and does not capture what that prints.
_ENDS_WITH_STAGE = re.compile(
    r"(?:(?!\$\(|`).)*?\bstagecache['\"]?\s+stage\s"
    r"""(?:'[^']*'|"[^"]*"|>&|&>|\\.|[^;&\n'"\\>]|>(?!&))*[;\s]*""",
    re.DOTALL,
)
_POLL_SECONDS = 0.1
_BY_HAND = "give the shard as I/N, such as 0/4."


def start_of(process: psutil.Process) -> Start:
    return round(process.create_time() - psutil.boot_time(), 2), process.pid


def now() -> Start:
    """After all processes that have started, and before all that will."""
    if not (child := os.fork()):
        os._exit(0)
    try:
        return start_of(psutil.Process(child))
    finally:
        os.waitpid(child, 0)


def name_of(process: psutil.Process) -> str:
    """No other process has it, on any node or in any container."""
    return f"{_machine()} {start_of(process)}"


def lineage() -> dict[str, psutil.Process]:
    """This process and its ancestors by name, the nearest first."""
    found = {}
    process: psutil.Process | None = psutil.Process()
    with contextlib.suppress(psutil.Error):
        while process:
            found[name_of(process)] = process
            process = process.parent()
    return found


def children_of(process: psutil.Process) -> list[psutil.Process]:
    """psutil would read the state of every process of the machine to find them."""

    def listed() -> set[str]:
        threads = Path(f"/proc/{process.pid}/task").iterdir()
        return {pid for thread in threads for pid in (thread / "children").read_text().split()}

    with contextlib.suppress(OSError, psutil.NoSuchProcess):
        # The kernel may leave one out if another ends meanwhile.
        if (pids := listed()) == listed():
            return [psutil.Process(int(pid)) for pid in pids]
    return process.children()


def launch() -> tuple[str, str] | None:
    """A name for all ranks that a launcher started together, and this one's number in it.

    The innermost launcher counts. A launch of one task has no ranks: what runs in
    `srun --pty bash` may be many jobs.
    """
    env = os.environ
    for size, number, names in _LAUNCHERS:
        has_ranks = env.get(size, "1") != "1"
        if size == "WORLD_SIZE":  # A batch script may export these before it starts any job.
            has_ranks = "TORCHELASTIC_RUN_ID" in env or (has_ranks and "RANK" in env)
        if not (has_ranks and all(map(env.get, names))):
            continue
        words = [env[name] for name in names] or [_launcher_setting(size)]
        if words[0].startswith(("localhost", "127.", "::1", "0.0.0.0")):
            words.append(_machine("net"))
        launched = " ".join([size, *words]), env.get(number, "")
        return launched if size == "WORLD_SIZE" else _spawned_rank() or launched
    return _spawned_rank()


def _spawned_rank() -> tuple[str, str] | None:
    """As by `mp.spawn`. Without a number, a program's children may be the trials of a sweep."""
    number = os.environ.get("LOCAL_RANK") or os.environ.get("RANK")
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        number = str(group.get_rank())
    parent = _main_process()
    return (name_of(parent), number) if number and parent.pid != os.getpid() else None


def _launcher_setting(variable: str) -> str:
    """The name of the nearest ancestor that lacks it."""
    names = lineage()
    with contextlib.suppress(psutil.Error):
        for name, process in [*names.items()][:-1]:
            if variable not in process.environ():
                break
            del names[name]
    return next(iter(names))


def _main_process() -> psutil.Process:
    """The process that forked this one, or spawned it with multiprocessing, or else itself."""
    import multiprocessing  # A cache hit does not need it.

    process = psutil.Process()
    with contextlib.suppress(psutil.Error):
        if (spawner := multiprocessing.parent_process()) and spawner.pid:
            process = psutil.Process(spawner.pid)
        while (parent := process.parent()) and parent.cmdline() == process.cmdline():
            process = parent
    return process


def caller() -> psutil.Process | None:
    """The shell or program that will use what this command prints."""
    process = psutil.Process().parent()
    with contextlib.suppress(psutil.Error, OSError):
        while process and (parent := process.parent()):
            if not (_only_runs_this(process) or _is_substitution(process, parent)):
                break
            process = parent
    return process


def _only_runs_this(process: psutil.Process) -> bool:
    """As `timeout`, `sudo`, `uv run` and the shell of a `system()` call do."""
    words = process.cmdline()
    if words[-2:-1] == ["-c"] and _is_shell(process):
        return _ENDS_WITH_STAGE.fullmatch(words[-1]) is not None
    ours = [os.path.basename(sys.argv[0]), *sys.argv[1:]]
    tail = words[-len(ours) :]
    return tail[1:] == ours[1:] and os.path.basename(tail[0]) in (ours[0], "stagecache")


def _is_substitution(process: psutil.Process, parent: psutil.Process) -> bool:
    """Whether it runs as a `$(...)`: the shell above it is reading its output."""
    output, theirs = os.readlink(f"/proc/{process.pid}/fd/1"), f"/proc/{parent.pid}/fd"
    if not (output.startswith("pipe:") and _is_shell(parent)):
        return False
    for end in (f"{theirs}/{number}" for number in os.listdir(theirs)):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(end) == output and os.lstat(end).st_mode & stat.S_IRUSR:
                return True
    return False


def _is_shell(process: psutil.Process) -> bool:
    return _SHELL.fullmatch(os.path.basename(process.exe())) is not None


def has_started_work(ancestor: psutil.Process, since: Start, until: Start) -> bool:
    """Whether a child still runs that it started in that time, and before our own branch."""
    ours = {process.pid for process in lineage().values()}
    children = dict(_running(children_of(ancestor)))
    branch = min((start for start in children if start[1] in ours), default=since)
    return any(since < start < min(until, branch) for start in children)


def lease_name(in_python: bool) -> str | None:
    """The same for a shell or program that asks again, unless it has started other work since.

    That work may rely on the earlier lease, which a release of this one must not end.
    """
    with contextlib.suppress(psutil.Error):
        if asker := psutil.Process() if in_python else caller():
            ours = {process.pid for process in lineage().values()}
            children = sorted(start for start, _ in _running(children_of(asker)))
            # What starts after our own branch is the rest of its pipeline.
            work = [*takewhile(lambda start: start[1] not in ours, children)]
            return blake3(f"{name_of(asker)} {work}".encode()).hexdigest()
    return None


def end_of(process: psutil.Process) -> Callable[[Start, Callable[[], bool]], None]:
    """A function that waits for it, and for what it leaves running, as with `nohup train &`."""
    group_of = os.getsid if os.getsid(process.pid) == process.pid else os.getpgid
    group, session = group_of(process.pid), os.getsid(process.pid)

    def is_left(other: psutil.Process) -> bool:
        try:
            parent = other.ppid()
            return group_of(other.pid) == group and (parent == 1 or os.getsid(parent) != session)
        except (psutil.Error, OSError):
            return False

    def wait(since: Start, is_wanted: Callable[[], bool]) -> None:
        while any(_running([process])) and is_wanted():
            time.sleep(_POLL_SECONDS)
        others = _running([other for other in psutil.process_iter() if is_left(other)])
        left = [other for start, other in others if start > since]
        while any(_running(left)) and is_wanted():
            time.sleep(_POLL_SECONDS)

    return wait


def _running(processes: list[psutil.Process]) -> Iterator[tuple[Start, psutil.Process]]:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                yield start_of(process), process


def boot_id() -> str:
    """Raises OSError where the kernel has none."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read().strip()


@functools.cache
def _machine(namespace: str = "pid") -> str:
    try:
        return f"{boot_id()} {os.readlink(f'/proc/self/ns/{namespace}')}"
    except OSError:
        return socket.gethostname()


class _RankVariables(NamedTuple):
    number: str  # The names of the two variables.
    total: str
    of: str = "node"

    def is_set(self) -> bool:
        return bool(os.environ.get(self.number) and os.environ.get(self.total))

    def __str__(self) -> str:
        return " and ".join(f"{name}={os.environ[name]}" for name in (self.number, self.total))


_TORCHRUN = _RankVariables("GROUP_RANK", "GROUP_WORLD_SIZE")
# mpirun tells a process neither the number of its node nor how the ranks are laid out.
_OPEN_MPI = _RankVariables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "process")
_MVAPICH = _RankVariables("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "process")
_PMI = _RankVariables("PMI_RANK", "PMI_SIZE", "process")
_SRUN = _RankVariables("SLURM_NODEID", "SLURM_STEP_NUM_NODES")
_SLURM_JOB = (
    _RankVariables("SLURM_NODEID", "SLURM_JOB_NUM_NODES"),
    _RankVariables("SLURM_NODEID", "SLURM_NNODES"),
)


def own_shard() -> str:
    env = os.environ
    rank, *others = _launchers() or [_slurm_job()]
    for other in others:
        # torchrun numbers the nodes anew, in the order in which they meet.
        same_number = rank is _TORCHRUN or env[rank.number] == env[other.number]
        if not same_number or env[rank.total] != env[other.total]:
            raise invalid(
                f"The shard cannot be 'auto' here, as two launchers disagree: {rank}, but {other}.",
                f"Unset the variables that are not this job's, or {_BY_HAND}",
            )
    shard = f"{env[rank.number]}/{env[rank.total]}"
    say(f"This {rank.of} takes shard {shard}, going by {rank.number} and {rank.total}.")
    return shard


def _launchers() -> list[_RankVariables]:
    """The one that decides comes first."""
    env = os.environ
    mpi = [rank for rank in (_OPEN_MPI, _MVAPICH, _PMI) if rank.is_set()]
    # srun --mpi=pmi2 sets PMI_RANK too. MPI_LOCALNRANKS is from MPICH's or Intel's mpirun.
    is_sruns = _SRUN.is_set() and env.get("PMI_RANK") == env.get("SLURM_PROCID")
    if mpi == [_PMI] and is_sruns and "MPI_LOCALNRANKS" not in env:
        mpi = []
    # Under mpirun, Slurm's variables are those of the batch script or of mpirun's own helpers.
    return [rank for rank in (_TORCHRUN, *(mpi or [_SRUN])) if rank.is_set()]


def _slurm_job() -> _RankVariables:
    env = os.environ
    rank = next((rank for rank in _SLURM_JOB if rank.is_set()), None)
    if rank is None:
        raise invalid(
            "The shard cannot be 'auto' here: none of GROUP_RANK, OMPI_COMM_WORLD_RANK, PMI_RANK "
            "and SLURM_NODEID is set, with its total.",
            f"Start it with torchrun, mpirun or srun, or {_BY_HAND}",
        )
    is_batch_script = "SLURM_JOB_ID" in env and "SLURM_STEP_ID" not in env
    if is_batch_script and env[rank.number] == "0" and env[rank.total] != "1":
        raise invalid(
            f"The shard cannot be 'auto' here: {rank} come from the batch script, so every node "
            "would take shard 0.",
            f"Start it with srun, mpirun or torchrun, or {_BY_HAND}",
        )
    return rank
