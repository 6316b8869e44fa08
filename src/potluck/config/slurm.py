"""What SLURM's variables say about this process."""

import os
import re

from potluck.utils.errors import PotluckError


def _first(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _count(*names: str) -> int:
    """A batch script's own shell has the job's variables too, but only `srun` starts its tasks."""
    in_batch_shell = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if in_batch_shell or "SLURM_PROCID" not in os.environ:
        return 1
    # Steps from 2^32 - 16 up are SLURM's own, such as the shell of `salloc`.
    step = _first("SLURM_STEP_ID")
    if step.isdecimal() and int(step) >= 2**32 - 16:
        return 1
    return int(_first(*names) or 1)


def task_count() -> int:
    return _count("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def node_count() -> int:
    return _count("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")


def node_rank() -> int:
    return int(_first("SLURM_NODEID") or 0)


def tasks_here() -> int:
    """From a list such as `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", _first("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"))
    counts = [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]
    return counts[node_rank()] if node_rank() < len(counts) else task_count() // node_count()


def coordinator() -> tuple[str, int]:
    """The first node of a list such as `gpu[07-09,12],big1`, and a port that other jobs there are unlikely to use."""
    nodes = _first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    host = _first("MASTER_ADDR") or re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    if not host:
        raise PotluckError("SLURM started several tasks but named no nodes. Set MASTER_ADDR to the first one.")
    number = int(_first("SLURM_JOB_ID", "SLURM_JOBID") or 0) * 7 + int(_first("SLURM_STEP_ID") or 0)
    return host, int(_first("MASTER_PORT") or 15000 + number % 15000)
