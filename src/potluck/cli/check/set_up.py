"""The first script of `potluck check` when it is given none: trains a small model as configured, and compares."""

import os
import sys
from pathlib import Path

from potluck.cli.check import trial
from potluck.config import settings


def main() -> None:
    run = trial.trial_run()
    runtime, (error, is_right) = run._runtime, trial.compare(run)
    ran = (
        f"{run.world_size} rank(s) on {run.device.type}, {'/'.join(dict.fromkeys(runtime.resolved.precisions))}, "
        f"{runtime.reducer.strategy.name}, {'exact' if runtime.reducer.method.is_exact else 'inexact'} sync"
    )
    if not is_right:
        sys.exit(f"{ran}: the weights are off plain PyTorch's by {error:.1%} of their change. Run `potluck doctor`.")
    if run.is_main and (folder := settings.read_file().get("checkpoint_dir")):
        nearest = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            sys.exit(f"checkpoint_dir is {folder}, but {nearest} is no folder that you can write to. Choose another.")
    run.print(f"OK: {ran}. After {run.step} steps the weights are within {error:.0e} of plain PyTorch's change.")


if __name__ == "__main__":
    main()
