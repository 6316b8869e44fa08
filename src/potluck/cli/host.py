from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import common
from potluck.errors import SettingError, say
from potluck.launcher.job import plan_job
from potluck.pool.invite import check_url, split_address
from potluck.settings import read_file, whole_number


def host(
    script: common.Script,
    arguments: common.Arguments = None,
    listen: Annotated[str | None, typer.Option(metavar="ADDR:PORT", help="Take connections here.")] = None,
    relay: Annotated[str | None, typer.Option(metavar="URL", help="Meet the others at this relay.")] = None,
    public_url: Annotated[str | None, typer.Option(metavar="URL", help="What joiners dial, if it differs.")] = None,
    tunnel: Annotated[bool, typer.Option("--tunnel", help="Get a public address from cloudflared.")] = False,
    share_files: Annotated[bool, typer.Option(help="Let joiners fetch this folder's files.")] = True,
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
    checkpoint_dir: common.CheckpointDir = None,
    checkpoint_every: common.CheckpointEvery = None,
    log_to: common.LogTo = None,
    progress: common.Progress = None,
    memory: common.Memory = None,
    speeds: common.Speeds = None,
) -> None:
    """Start a pool of machines, as rank 0."""
    from potluck.launcher import pooled
    from potluck.launcher.host import NO_FILES, Host
    from potluck.launcher.offer import Offer, make_offer
    from potluck.launcher.venue import Venue

    if tunnel and (relay or public_url):
        raise SettingError("--tunnel makes the public address itself. Leave out --relay and --public-url.")
    listen = listen or ("127.0.0.1:0" if tunnel else None)
    if (listen is None) == (relay is None):
        raise SettingError(
            "give one of --listen ADDR:PORT, if the others can reach this machine, "
            "and --relay URL or --tunnel, if they cannot."
        )
    venue = Venue(
        listen=None if listen is None else split_address(listen, "--listen"),
        relay=None if relay is None else check_url(relay, "--relay"),
        public_url=None if public_url is None else check_url(public_url, "--public-url"),
        tunnel=tunnel,
        invite_file=invite_file,
        patience=wait,
    )
    whole_number("--machines", machines)
    hardware = {"devices": devices, "virtual": virtual, "shares": shares, "memory": memory, "speeds": speeds}
    training = {"precision": precision, "strategy": strategy, "sync": sync, "accumulate": accumulate}
    training |= {"replicas": replicas, "micro_batches": micro_batches, "offload_optimizer": offload_optimizer}
    training |= {"activation_checkpointing": activation_checkpointing, "fused_loss": fused_loss}
    records = {"checkpoint_dir": checkpoint_dir, "checkpoint_every": checkpoint_every, "log_to": log_to}
    job = plan_job(script, arguments or [], {**hardware, **training, **records, "progress": progress}, cpu)
    private = [path for path in (invite_file, checkpoint_dir or read_file().get("checkpoint_dir")) if path]
    offer = make_offer(job, private) if share_files else NO_FILES
    pooled.mention_notebook_terms()

    def show_invite(invite: str) -> None:
        if isinstance(offer, Offer):
            say(f"run this on each other machine. Keep it secret: it lets anyone join, and fetch the {offer}.")
        else:
            if share_files:
                say(f"about this host: {offer}")
            say("on each other machine, run this with the same script arguments. Keep the invite secret.")
        print(f"potluck join {invite}{'' if isinstance(offer, Offer) else f' {script}'}", flush=True)

    common.run(lambda: Host(job, machines, offer).run(venue, show_invite))
