from typing import Annotated

import typer

from potluck.cli import common
from potluck.launch.job import plan_job
from potluck.launch.local import run_locally


def launch(
    script: common.Script,
    arguments: common.Arguments = None,
    devices: common.Devices = None,
    virtual: common.Virtual = None,
    cpu: common.Cpu = False,
    shares: Annotated[str | None, typer.Option(metavar="3,1", help="Each device's part of a batch.")] = None,
    precision: common.Precision = None,
    strategy: common.Strategy = None,
    sync: common.Sync = None,
    accumulate: common.Accumulate = None,
) -> None:
    """Run a script on this machine's devices."""
    hardware = {"devices": devices, "virtual": virtual, "shares": shares}
    training = {"precision": precision, "strategy": strategy, "sync": sync, "accumulate": accumulate}
    job = plan_job(script, arguments or [], hardware | training, cpu)
    common.run(lambda: run_locally(job))
