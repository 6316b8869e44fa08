from typing import Annotated

import typer

from potluck.cli import common
from potluck.launcher.cluster import find_cluster
from potluck.launcher.job import plan_job
from potluck.launcher.local import run_locally


def launch(
    script: common.Script,
    arguments: common.Arguments = None,
    devices: common.Devices = None,
    virtual: common.Virtual = None,
    cpu: common.Cpu = False,
    shares: Annotated[str | None, typer.Option(metavar="3,1", help="Each device's part of a batch.")] = None,
    precision: common.Precision = None,
    strategy: common.Strategy = None,
    replicas: common.Replicas = None,
    sync: common.Sync = None,
    accumulate: common.Accumulate = None,
    micro_batches: common.MicroBatches = None,
    activation_checkpointing: common.ActivationCheckpointing = None,
    offload_optimizer: common.OffloadOptimizer = None,
    fused_loss: common.FusedLoss = None,
    checkpoint_dir: common.CheckpointDir = None,
    checkpoint_every: common.CheckpointEvery = None,
    log_to: common.LogTo = None,
    progress: common.Progress = None,
    memory: common.Memory = None,
    speeds: common.Speeds = None,
    link: Annotated[str | None, typer.Option(metavar="20mbit,80ms", help="Join the devices as a slow pool.")] = None,
    max_restarts: Annotated[int, typer.Option(min=0, metavar="N", help="Start again after up to N failures.")] = 0,
    nodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="Machines in the cluster.")] = None,
    node_rank: Annotated[int | None, typer.Option(min=0, metavar="I", help="This one's number, from 0.")] = None,
    coordinator: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where node 0 listens.")] = None,
    wait: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for node 0.")] = 20,
) -> None:
    """Run a script on this machine's devices, or as one node of a cluster."""
    hardware = {"devices": devices, "virtual": virtual, "shares": shares, "memory": memory, "speeds": speeds}
    training = {"precision": precision, "strategy": strategy, "sync": sync, "accumulate": accumulate}
    training |= {"replicas": replicas, "micro_batches": micro_batches, "offload_optimizer": offload_optimizer}
    training |= {"activation_checkpointing": activation_checkpointing, "fused_loss": fused_loss}
    records = {"checkpoint_dir": checkpoint_dir, "checkpoint_every": checkpoint_every, "log_to": log_to}
    job = plan_job(
        script, arguments or [], {**hardware, **training, **records, "progress": progress, "link": link}, cpu
    )
    cluster = find_cluster(nodes, node_rank, coordinator, wait)
    if cluster is None:
        common.run(lambda: run_locally(job, max_restarts))
    else:
        from potluck.launcher.node import run_as_node

        common.run(lambda: run_as_node(job, cluster, max_restarts))
