from typing import Annotated, Any

import typer

from potluck.cli import common
from potluck.config.settings import as_flag, only_settings
from potluck.launcher import accelerate_flags
from potluck.launcher.cluster import find_cluster
from potluck.launcher.job import plan_job
from potluck.launcher.local import run_locally


def _accelerates(name: str, metavar: str | None, meaning: str) -> Any:
    """One of `accelerate launch`'s flags, in both its spellings."""
    spellings = dict.fromkeys([f"--{name}", as_flag(name)])
    return typer.Option(*spellings, metavar=metavar, help=f"Accelerate's. {meaning}")


def launch(
    context: typer.Context,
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
    stream_frozen: common.StreamFrozen = None,
    pipeline: common.Pipeline = None,
    checkpoint_dir: common.CheckpointDir = None,
    checkpoint_every: common.CheckpointEvery = None,
    log_to: common.LogTo = None,
    progress: common.Progress = None,
    stock_trainer: common.StockTrainer = None,
    memory: common.Memory = None,
    speeds: common.Speeds = None,
    link: Annotated[str | None, typer.Option(metavar="20mbit,80ms", help="Join the devices as a slow pool.")] = None,
    max_restarts: Annotated[
        int,
        typer.Option(
            "--max-restarts", "--max_restarts", min=0, metavar="N", help="Start again after up to N failures."
        ),
    ] = 0,
    nodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="Machines in the cluster.")] = None,
    node_rank: Annotated[int | None, typer.Option(min=0, metavar="I", help="This one's number, from 0.")] = None,
    coordinator: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where node 0 listens.")] = None,
    wait: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for node 0.")] = 20,
    verbose: common.Verbose = False,
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT is a module, as in python -m.")] = False,
    num_processes: Annotated[int | None, _accelerates("num_processes", "N", "Ranks on all machines together.")] = None,
    mixed_precision: Annotated[str | None, _accelerates("mixed_precision", "P", "no, fp16 or bf16.")] = None,
    gradient_accumulation_steps: Annotated[
        int | None, _accelerates("gradient_accumulation_steps", "K", "As --accumulate.")
    ] = None,
    multi_gpu: Annotated[bool, _accelerates("multi_gpu", None, "Use all GPUs, and at least 2.")] = False,
    gpu_ids: Annotated[str | None, _accelerates("gpu_ids", "0,2", "Use only these GPUs.")] = None,
    num_machines: Annotated[int | None, _accelerates("num_machines", "N", "As --nodes.")] = None,
    machine_rank: Annotated[int | None, _accelerates("machine_rank", "I", "As --node-rank.")] = None,
    main_process_ip: Annotated[str | None, _accelerates("main_process_ip", "HOST", "Node 0's address.")] = None,
    main_process_port: Annotated[int | None, _accelerates("main_process_port", "PORT", "Its port.")] = None,
    num_cpu_threads_per_process: Annotated[
        int | None, _accelerates("num_cpu_threads_per_process", "N", "As OMP_NUM_THREADS.")
    ] = None,
    dynamo_backend: Annotated[str | None, _accelerates("dynamo_backend", "no", "Use torch.compile instead.")] = None,
    config_file: Annotated[str | None, _accelerates("config_file", "F", "The YAML of `accelerate config`.")] = None,
) -> None:
    """Run a script on this machine's devices, or as one node of a cluster."""
    asked = accelerate_flags.translate(context.params)
    job = plan_job(script, arguments or [], only_settings(asked), asked["cpu"], asked["environment"], module)
    cluster = find_cluster(asked["nodes"], asked["node_rank"], asked["coordinator"], wait)
    if cluster is None:
        common.run(lambda: run_locally(job, max_restarts))
    else:
        from potluck.launcher.node import run_as_node

        common.run(lambda: run_as_node(job, cluster, max_restarts))
