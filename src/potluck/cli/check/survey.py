"""The second script of `potluck check` when it is given none: tries each precision, sync method and strategy.

Rank 0 prints a line for each as it goes, so that a crash leaves the earlier ones. No line names a user or a machine.
"""

import platform
import sys
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from potluck.cli.check import trial
from potluck.cli.doctor.privacy import scrubbed
from potluck.config.sync_methods import DEFAULT_SYNC, SYNC_METHODS
from potluck.hardware.devices import describe
from potluck.hardware.precision import choose
from potluck.training.run import Run
from potluck.utils.errors import PeerLostError, PotluckError
from potluck.utils.version import VERSION

#: Wide enough for compressed sync to use its low-rank codec.
_WIDTH = 128
_PLAIN: dict[str, Any] = {"precision": "fp32", "sync": DEFAULT_SYNC, "strategy": "replicate"}
_PLAIN |= dict.fromkeys(("replicas", "accumulate", "micro_batches"))
_PLAIN |= dict.fromkeys(("activation_checkpointing", "offload_optimizer", "fused_loss", "stream_frozen", "pipeline"))
_CASES = [
    *(("precision", name) for name in ("fp32", "bf16", "fp16")),
    *(("sync", name) for name in SYNC_METHODS),
    *(("strategy", name) for name in ("replicate", "shard", "split")),
]


def _heading(run: Run) -> str:
    runtime = run._runtime
    builds = "".join(f", {kind} {version}" for kind in ("cuda", "hip") if (version := getattr(torch.version, kind)))
    devices = ", ".join(f"{count} x {name}" for name, count in Counter(runtime.topology.devices).items())
    group = runtime.comm.device_group or runtime.comm.cpu_group
    return (
        f"Potluck {VERSION}, Python {platform.python_version()}, torch {torch.__version__}{builds}\n"
        f"{platform.system()} {platform.mac_ver()[0] or platform.release()} on {platform.machine()}\n"
        f"{devices}{' (virtual)' * runtime.info.virtual}{f', joined by {dist.get_backend(group)}' if group else ''}"
    )


def _obstacle(run: Run, setting: str, value: str) -> str | None:
    if setting == "precision":
        return choose(value, describe(run.device)).obstacle
    if value != _PLAIN[setting] and run.world_size == 1:
        return "it needs two ranks"
    return "FSDP does not run on Apple GPUs" if value == "shard" and run.device.type == "mps" else None


def _try(setting: str, value: str) -> str:
    try:
        error, is_right = trial.compare(trial.trial_run(**_PLAIN | {setting: value}), _WIDTH)
    except PeerLostError:
        raise
    except Exception as failure:
        return f"FAILED: {type(failure).__name__}: {(str(failure).splitlines() or [''])[0][:300]}"
    return f"{'OK' if is_right else 'FAILED'}: off by {error:.0e}"


def _from_all_ranks(run: Run, verdict: str | None) -> list[str]:
    try:
        verdicts = run._comm.all_gather_json("potluck check", verdict)
    except PotluckError:
        # This rank failed alone, and has just made the others fail in their call.
        verdicts = run._comm.all_gather_json("potluck check", verdict)
    return [verdict for verdict in verdicts if verdict]


def main() -> None:
    run, failures = trial.trial_run(**_PLAIN), 0
    run.print(f"\n{_heading(run)}\n")
    for setting, value in _CASES:
        if obstacles := _from_all_ranks(run, _obstacle(run, setting, value)):
            verdict = f"not run: {obstacles[0]}"
        else:
            verdicts = _from_all_ranks(run, _try(setting, value))
            # A rank's own failure says more than the others' finding that it is gone.
            verdict = min(verdicts, key=lambda text: (text.startswith("OK"), "different calls" in text))
        failures += verdict.startswith("FAILED")
        run.print(f"{setting:<10} {value:<11} {scrubbed(verdict)}")
    run.print("\nEach figure is the distance from plain PyTorch's weights on the CPU, as a part of how far they moved.")
    if failures:
        # All together, or the launcher could stop rank 0 before it has printed.
        _from_all_ranks(run, None)
        sys.exit(f"{failures} trial(s) failed. Run `potluck doctor`, and put both reports in a bug report.")


if __name__ == "__main__":
    main()
