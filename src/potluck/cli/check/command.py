from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import common
from potluck.cli.check import comparison
from potluck.launcher.job import plan_job
from potluck.launcher.local import run_locally


def check(
    script: Annotated[str | None, typer.Argument(metavar="[SCRIPT]", help="Without one, test the set-up.")] = None,
    arguments: common.Arguments = None,
    virtual: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Compare one device with N. Default: 2.")
    ] = None,
    shares: Annotated[str | None, typer.Option(metavar="3,1", help="Default: unequal, which shows more.")] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="K", help="How many steps to compare.")] = 5,
    cpu: common.Cpu = False,
    accumulate: common.Accumulate = None,
) -> None:
    """Find out whether a script trains the same on several devices as on one."""
    if script is None:
        trial = str(Path(__file__).with_name("set_up.py"))
        job = plan_job(trial, [], {"virtual": virtual, "shares": shares, "accumulate": accumulate}, cpu)
        common.run(lambda: run_locally(job))
        return
    virtual = virtual or 2
    flags = {"virtual": virtual, "shares": shares or [2] + [1] * (virtual - 1), "accumulate": accumulate}
    job = plan_job(script, arguments or [], flags, cpu)
    is_same, verdict = common.run(lambda: comparison.compare_runs(job, steps))
    print(verdict)
    raise typer.Exit(0 if is_same else 1)
