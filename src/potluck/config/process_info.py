"""Where a process stands in a run: told by `potluck launch`, by torchrun, by SLURM, or alone."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from potluck.config import slurm
from potluck.utils.compat import python_compat
from potluck.utils.errors import PotluckError

VARIABLE = "POTLUCK_PLACE"
#: Set in the workers that `potluck check` starts.
CHECK_VARIABLE = "POTLUCK_CHECK"


@dataclass(frozen=True)
class ProcessInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cpu: bool = False
    #: All of this machine's ranks share its first device.
    virtual: bool = False
    #: A cap on this device's memory in bytes, and the part of its real speed that it runs at.
    memory: int | None = None
    speed: float = 1.0
    #: The caps of all this machine's ranks.
    memories: list[int] | None = None
    shares: list[float] | None = None
    command_line: dict[str, Any] = field(default_factory=dict)
    #: The file through which one machine's ranks find each other.
    store_file: str | None = None
    #: The loopback port at which the launcher takes a pool's traffic, and the token that opens it.
    pool_port: int | None = None
    pool_token: str = ""
    #: This machine's name in a pool. A link that is only rehearsed has none.
    machine: str = ""
    #: How many times the pool has started its workers again, and where the host leaves its last step for that.
    generation: int = 0
    snapshot_dir: str | None = None
    #: The ranks that the pool began with.
    first_world_size: int | None = None
    #: For a machine that joins while the others train: what rank 0 began with. Its rank is provisional until then.
    welcome: dict[str, Any] | None = None

    @property
    def is_loading(self) -> bool:
        """It runs its script alone, up to the training loop."""
        return self.welcome is not None

    @property
    def spans_machines(self) -> bool:
        return self.local_size < self.world_size

    def as_environment(self) -> dict[str, str]:
        return {
            VARIABLE: json.dumps(asdict(self)),
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
        }


def find_process_info() -> ProcessInfo:
    # A spawned DataLoader worker imports the script again, and must not claim its parent's rank.
    if python_compat.is_importing_for_spawn():
        return ProcessInfo(cpu=True)
    if VARIABLE in os.environ:
        return ProcessInfo(**json.loads(os.environ[VARIABLE]))
    if _number("WORLD_SIZE", 1) > 1:
        return _from_torchrun()
    return _from_slurm() if slurm.task_count() > 1 else ProcessInfo()


def _from_torchrun() -> ProcessInfo:
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise PotluckError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {' and '.join(missing)} not set. "
            "Start the script with `potluck launch` or torchrun, or unset WORLD_SIZE to run alone."
        )
    rank, world_size, local_rank = _number("RANK", 0), _number("WORLD_SIZE", 1), _number("LOCAL_RANK", 0)
    if not 0 <= rank < world_size:
        raise PotluckError(f"RANK is {rank}, but with WORLD_SIZE {world_size} it must be from 0 to {world_size - 1}.")
    return ProcessInfo(rank, world_size, local_rank, _number("LOCAL_WORLD_SIZE", local_rank + 1))


def _from_slurm() -> ProcessInfo:
    for name, value in zip(("MASTER_ADDR", "MASTER_PORT"), slurm.coordinator(), strict=True):
        os.environ.setdefault(name, str(value))
    local_rank = _number("SLURM_LOCALID", 0)
    return ProcessInfo(
        _number("SLURM_PROCID", 0), slurm.task_count(), local_rank, max(slurm.tasks_here(), local_rank + 1)
    )


def _number(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise PotluckError(f"{name} is {os.environ[name]!r}. Set it to a whole number, or unset it.") from None
