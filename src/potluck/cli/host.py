from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import common
from potluck.errors import SettingError, say
from potluck.launch.job import plan_job
from potluck.pool.invite import check_url, split_address
from potluck.settings import whole_number


def host(
    script: common.Script,
    arguments: common.Arguments = None,
    listen: Annotated[str | None, typer.Option(metavar="ADDR:PORT", help="Take connections here.")] = None,
    relay: Annotated[str | None, typer.Option(metavar="URL", help="Meet the others at this relay.")] = None,
    public_url: Annotated[str | None, typer.Option(metavar="URL", help="What joiners dial, if it differs.")] = None,
    machines: Annotated[int, typer.Option(metavar="N", help="Begin when N are in, this one included.")] = 2,
    invite_file: Annotated[Path | None, typer.Option(metavar="F", help="Write the invite here too.")] = None,
    wait: common.Wait = 30,
    devices: common.Devices = None,
    virtual: common.Virtual = None,
    cpu: common.Cpu = False,
    shares: Annotated[str | None, typer.Option(metavar="3,1", help="Each machine's part of a batch.")] = None,
    precision: common.Precision = None,
    strategy: common.Strategy = None,
    sync: common.Sync = None,
    accumulate: common.Accumulate = None,
    checkpoint_dir: common.CheckpointDir = None,
    checkpoint_every: common.CheckpointEvery = None,
    log_to: common.LogTo = None,
    progress: common.Progress = None,
    memory: common.Memory = None,
    speeds: common.Speeds = None,
) -> None:
    """Start a pool of machines, as rank 0."""
    from potluck.launch.host import Host, Venue

    if (listen is None) == (relay is None):
        raise SettingError(
            "give one of --listen ADDR:PORT, if the others can reach this machine, and --relay URL, if they cannot."
        )
    venue = Venue(
        listen=None if listen is None else split_address(listen, "--listen"),
        relay=None if relay is None else check_url(relay, "--relay"),
        public_url=None if public_url is None else check_url(public_url, "--public-url"),
        invite_file=invite_file,
        patience=wait,
    )
    whole_number("--machines", machines)
    hardware = {"devices": devices, "virtual": virtual, "shares": shares, "memory": memory, "speeds": speeds}
    training = {"precision": precision, "strategy": strategy, "sync": sync, "accumulate": accumulate}
    records = {"checkpoint_dir": checkpoint_dir, "checkpoint_every": checkpoint_every, "log_to": log_to}
    job = plan_job(script, arguments or [], {**hardware, **training, **records, "progress": progress}, cpu)

    def announce(invite: str) -> None:
        say("on each other machine, run this with the same script arguments. Keep the invite secret.")
        print(f"potluck join {invite} {script}", flush=True)

    common.run(lambda: Host(job, machines).run(venue, announce))
