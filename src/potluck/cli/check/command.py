import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from potluck.cli import common
from potluck.cli.check import comparison
from potluck.hardware import tpu
from potluck.hardware.count import count_cores
from potluck.launcher.failures import RunFailedError, RunStoppedError
from potluck.launcher.job import Job, plan_job
from potluck.launcher.local import run_locally
from potluck.utils.log import say


def check(
    script: Annotated[str | None, typer.Argument(metavar="[SCRIPT]", help="Without one, test the devices.")] = None,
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
        common.run(lambda: _test_set_up(job))
        return
    virtual = virtual or 2
    flags = {"virtual": virtual, "shares": shares or [2] + [1] * (virtual - 1), "accumulate": accumulate}
    job = plan_job(script, arguments or [], flags, cpu)
    is_same, verdict = common.run(lambda: comparison.compare_runs(job, steps))
    print(verdict)
    raise typer.Exit(0 if is_same else 1)


async def _test_set_up(job: Job) -> None:
    """As configured, and then everything else. The survey is most useful when the first has failed."""
    job.require_shares_for(job.ranks, "device")
    failure = None
    try:
        await run_locally(job)
    except RunStoppedError:
        raise
    except RunFailedError as error:
        failure = error
        say(f"error: {error}")
    if job.ranks == 1 and (job.cpu or not tpu.is_wanted()):
        job = dataclasses.replace(job, ranks=2, virtual=True, threads=max(1, count_cores() // 2))
    unrehearsed: dict[str, Any] = {"memory": None, "speeds": None, "link": None, "command_line": {}}
    survey, shares = str(Path(__file__).with_name("survey.py")), [2.0] + [1.0] * (job.ranks - 1)
    await run_locally(dataclasses.replace(job, script=survey, shares=shares, **unrehearsed))
    if failure is not None:
        raise RunFailedError("the configured set-up failed, as said above.", failure.status)
