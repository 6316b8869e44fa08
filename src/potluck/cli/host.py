from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import common
from potluck.config.settings import only_settings, whole_number
from potluck.launcher.job import plan_job


def host(
    context: typer.Context,
    script: common.Script,
    arguments: common.Arguments = None,
    listen: Annotated[str | None, typer.Option(metavar="ADDR:PORT", help="Default: 0.0.0.0:8765.")] = None,
    relay: Annotated[str | None, typer.Option(metavar="URL", help="Meet the others at this relay.")] = None,
    public_url: Annotated[str | None, typer.Option(metavar="URL", help="What joiners dial, if it differs.")] = None,
    tunnel: Annotated[bool, typer.Option("--tunnel", help="Get a public address from cloudflared.")] = False,
    share_files: Annotated[bool, typer.Option(help="Let joiners fetch this folder's files.")] = True,
    share: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Offer this file or folder too, at any size. Repeatable.")
    ] = None,
    machines: Annotated[int, typer.Option(metavar="N", help="Begin when N are in, this one included.")] = 2,
    invite_file: Annotated[Path | None, typer.Option(metavar="F", help="Write the invite here too.")] = None,
    wait: common.Wait = 30,
    devices: common.Devices = None,
    virtual: common.Virtual = None,
    cpu: common.Cpu = False,
    shares: Annotated[str | None, typer.Option(metavar="3,1", help="Each machine's part of a batch.")] = None,
    precision: common.Precision = None,
    strategy: common.Strategy = None,
    replicas: common.Replicas = None,
    sync: common.Sync = None,
    accumulate: common.Accumulate = None,
    micro_batches: common.MicroBatches = None,
    activation_checkpointing: common.ActivationCheckpointing = None,
    offload_optimizer: common.OffloadOptimizer = None,
    fused_loss: common.FusedLoss = None,
    stream_frozen: common.StreamFrozen = None,
    pipeline: common.Pipeline = None,
    checkpoint_dir: common.CheckpointDir = None,
    checkpoint_every: common.CheckpointEvery = None,
    log_to: common.LogTo = None,
    progress: common.Progress = None,
    stock_trainer: common.StockTrainer = None,
    memory: common.Memory = None,
    speeds: common.Speeds = None,
    verbose: common.Verbose = False,
) -> None:
    """Start a pool of machines, as rank 0."""
    from potluck.launcher.hosting import host_pool, plan_endpoint

    endpoint = plan_endpoint(listen, relay, public_url, tunnel, invite_file, wait)
    whole_number("--machines", machines)
    job = plan_job(script, arguments or [], only_settings(context.params), cpu)
    common.run(lambda: host_pool(job, endpoint, machines, share_files, share or ()))
