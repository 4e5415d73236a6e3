"""`shard auto`: this node's place among the nodes of its job."""

from __future__ import annotations

import os

from stagecache.client.progress import say
from stagecache.errors import invalid

# A node's rank and the number of nodes. torchrun goes first: under Slurm, it decides the job.
_VARIABLES = (
    ("GROUP_RANK", "GROUP_WORLD_SIZE"),
    ("SLURM_NODEID", "SLURM_STEP_NUM_NODES"),
    ("SLURM_NODEID", "SLURM_JOB_NUM_NODES"),
    ("SLURM_NODEID", "SLURM_NNODES"),
)


def own_shard() -> str:
    for names in _VARIABLES:
        if all(map(os.environ.get, names)):
            shard = "/".join(os.environ[name] for name in names)
            say(f"This node takes shard {shard}, going by {' and '.join(names)}.")
            return shard
    raise invalid(
        "The shard cannot be 'auto' here: neither GROUP_RANK nor SLURM_NODEID is set.",
        "Start it with torchrun or srun, or give the shard as I/N, such as 0/4.",
    )
