from typing import Annotated

import typer

from potluck.check.rehearsal import rehearse
from potluck.cli import common
from potluck.launch.job import plan_job


def check(
    script: common.Script,
    arguments: common.Arguments = None,
    virtual: Annotated[int, typer.Option(min=2, metavar="N", help="Compare one device with N.")] = 2,
    shares: Annotated[str | None, typer.Option(metavar="3,1", help="Default: unequal, which shows more.")] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="K", help="How many steps to compare.")] = 5,
    cpu: common.Cpu = False,
    accumulate: common.Accumulate = None,
) -> None:
    """Find out whether a script trains the same on several devices as on one."""
    flags = {"virtual": virtual, "shares": shares or [2] + [1] * (virtual - 1), "accumulate": accumulate}
    job = plan_job(script, arguments or [], flags, cpu)
    is_same, verdict = common.run(lambda: rehearse(job, steps))
    print(verdict)
    raise typer.Exit(0 if is_same else 1)
