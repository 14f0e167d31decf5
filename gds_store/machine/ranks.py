"""Whether this process shares its machine's GPUs with the other ranks of a job."""

from __future__ import annotations

import os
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


def is_one_of_several() -> bool:
    for rank, counts in _LAUNCHERS.items():
        if number := os.environ.get(rank):
            # Slurm gives every batch script the rank 0, and its job's count of tasks.
            unknown = "1" if rank == "SLURM_LOCALID" else "several"
            count = next(filter(None, map(os.environ.get, counts)), unknown)
            if number != "-1" and (number, count) != ("0", "1"):
                return True
    # vLLM and torch.multiprocessing start their ranks with no such variable.
    group = sys.modules.get("torch.distributed")
    return bool(
        group and group.is_available() and group.is_initialized() and group.get_world_size() > 1
    )
