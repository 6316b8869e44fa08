"""The launcher's side of a check: the two runs, and the verdict."""

import dataclasses
import json
import tempfile
from pathlib import Path

from potluck.config.process_info import CHECK_VARIABLE
from potluck.launcher.failures import RunFailedError, RunStoppedError
from potluck.launcher.job import Job
from potluck.launcher.local import run_locally
from potluck.launcher.worker import PROLOGUE
from potluck.utils.errors import PotluckError
from potluck.utils.log import say

#: What rank 0 has found so far. It is rewritten as the run goes, since the script may end at any point.
FINDINGS = "findings.json"


async def compare_runs(job: Job, steps: int) -> tuple[bool, str]:
    """Whether the runs agree, and a report."""
    job.require_shares_for(job.ranks, "device")
    job = dataclasses.replace(job, memory=None, speeds=None, link=None)
    with tempfile.TemporaryDirectory(prefix="potluck-check-", ignore_cleanup_errors=True) as folder:
        say(f"running up to {steps} step(s) on 1 device, with fp32, exact sync and no dropout ...")
        one = await _run(dataclasses.replace(job, ranks=1, shares=None, threads=None), Path(folder), steps)
        if not one.get("backwards"):
            raise PotluckError(
                f"{job.script} never called run.backward or trainer.train, so there is nothing to compare."
            )
        shares = ",".join(f"{share:g}" for share in job.shares or [])
        say(f"running the same on {job.ranks} virtual devices with shares {shares} ...")
        many = await _run(job, Path(folder), steps)
    if "difference" in many:
        return False, str(many["difference"])
    if many.get("backwards") != one["backwards"]:
        return False, (
            f"The script called run.backward {one['backwards']} time(s) on 1 device and {many.get('backwards', 0)} on "
            f"{job.ranks}.\nLikely cause: its loop depends on run.world_size, or on the length of a share."
        )
    return (
        True,
        f"OK: {many['steps']} step(s) gave the same batches, loss, gradients and weights on 1 and {job.ranks} devices.",
    )


async def _run(job: Job, folder: Path, steps: int) -> dict[str, object]:
    findings, output = folder / FINDINGS, folder / f"output-{job.ranks}.txt"
    findings.unlink(missing_ok=True)
    environment = {PROLOGUE: "potluck.cli.check.checked_run:install", CHECK_VARIABLE: json.dumps([str(folder), steps])}
    try:
        await run_locally(dataclasses.replace(job, environment=environment, output=str(output)))
    except RunStoppedError:
        raise
    except RunFailedError as failure:
        if last_lines := output.read_text(encoding="utf-8", errors="replace").splitlines()[-20:]:
            say("the script's last output:\n" + "\n".join(last_lines))
        raise RunFailedError(f"on {job.ranks} device(s), {failure}", failure.status) from None
    return dict(json.loads(findings.read_bytes())) if findings.exists() else {}
