"""The ranks of a job that share this machine's GPUs, as its launcher tells of them."""

from __future__ import annotations

import os
import re
import sys

# For each launcher, the variable with the rank on this machine, and those that count the ranks.
_LAUNCHERS = {
    "LOCAL_RANK": ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    "SLURM_LOCALID": ("SLURM_STEP_NUM_TASKS",),
    "OMPI_COMM_WORLD_LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    "MV2_COMM_WORLD_LOCAL_RANK": ("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    "MPI_LOCALRANKID": ("MPI_LOCALNRANKS", "PMI_SIZE"),
    "PALS_LOCAL_RANKID": ("PALS_LOCAL_SIZE", "PMI_SIZE"),
    "FLUX_TASK_LOCAL_ID": ("FLUX_JOB_SIZE",),
}
_LOCAL_COUNTS = [counts[0] for counts in _LAUNCHERS.values() if len(counts) > 1]
_LOCAL_COUNTS.append("SLURM_STEP_TASKS_PER_NODE")


def local_count(gpu_count: int) -> int:
    """How many ranks are on this machine. Where no launcher tells, at most one for each GPU."""
    for name in _LOCAL_COUNTS:
        if found := re.match(r"[1-9][0-9]*", os.environ.get(name, "")):  # Slurm's is "8(x2)".
            return int(found[0])
    return min(_group_size(), gpu_count)


def is_one_of_several() -> bool:
    for rank, counts in _LAUNCHERS.items():
        if number := os.environ.get(rank):
            # Slurm gives every batch script the rank 0, and its job's count of tasks.
            unknown = "1" if rank == "SLURM_LOCALID" else "several"
            count = next(filter(None, map(os.environ.get, counts)), unknown)
            if number != "-1" and (number, count) != ("0", "1"):
                return True
    return _group_size() > 1


def _group_size() -> int:
    """vLLM and torch.multiprocessing start their ranks with no variable."""
    group = sys.modules.get("torch.distributed")
    return (
        group.get_world_size() if group and group.is_available() and group.is_initialized() else 1
    )
