"""Which cluster a launcher belongs to: told by its flags, or by SLURM."""

from dataclasses import dataclass

from potluck.config import slurm
from potluck.distributed.pool.invite import split_address
from potluck.utils.errors import SettingError


@dataclass(frozen=True)
class Cluster:
    nodes: int
    node_rank: int
    host: str
    port: int
    patience: float

    @property
    def coordinator(self) -> str:
        return f"{self.host}:{self.port}"


def find_cluster(nodes: int | None, node_rank: int | None, coordinator: str | None, patience: float) -> Cluster | None:
    """None for a run on one machine."""
    by_slurm = slurm.node_count() > 1
    if nodes is None and slurm.task_count() > slurm.node_count():
        raise SettingError(
            "srun started `potluck launch` several times on a node, and each would start all its workers. "
            "Use --ntasks-per-node=1, or `srun python SCRIPT`; or pass --nodes 1 for separate runs."
        )
    if nodes is None and not by_slurm and (node_rank or coordinator):
        raise SettingError("--node-rank and --coordinator need --nodes N, the number of machines in the cluster.")
    nodes = nodes or slurm.node_count()
    if node_rank is not None and node_rank >= nodes:
        raise SettingError(f"--node-rank is {node_rank}, but with --nodes {nodes} it must be from 0 to {nodes - 1}.")
    if nodes == 1:
        return None
    if not by_slurm and (node_rank is None or coordinator is None):
        raise SettingError(
            f"--nodes {nodes} needs --node-rank I, which is 0 to {nodes - 1} and differs on each machine, and "
            "--coordinator HOST:PORT, which is node 0's address and a free port."
        )
    host, port = slurm.coordinator() if coordinator is None else split_address(coordinator, "--coordinator")
    if port == 0:
        raise SettingError("--coordinator needs a port that all nodes know, such as 29400, not 0.")
    return Cluster(nodes, slurm.node_rank() if node_rank is None else node_rank, host, port, patience)
