"""The options that several commands take, and how a command runs."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer

from potluck.launcher.failures import RunStoppedError, logging_failure
from potluck.utils import log

_T = TypeVar("_T")

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="The training script.", show_default=False)]
Arguments = Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to the script.")]
Devices = Annotated[int | None, typer.Option(metavar="N", help="Use N accelerators. Default: all, or else the CPU.")]
Virtual = Annotated[int | None, typer.Option(metavar="N", help="Run N ranks on one GPU, or on the CPU.")]
Cpu = Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is an accelerator.")]
Precision = Annotated[str | None, typer.Option(metavar="P", help="fp32 (default), bf16, fp16 or auto.")]
Strategy = Annotated[str | None, typer.Option(metavar="S", help="replicate (default), shard, split or auto.")]
Replicas = Annotated[int | None, typer.Option(metavar="R", help="Under shard or split, train R copies side by side.")]
MicroBatches = Annotated[int | None, typer.Option(metavar="K", help="Run each share in K pieces.")]
ActivationCheckpointing = Annotated[bool | None, typer.Option(help="Recompute blocks in backward.", show_default=False)]
OffloadOptimizer = Annotated[bool | None, typer.Option(help="Keep optimizer state on the CPU.", show_default=False)]
FusedLoss = Annotated[bool | None, typer.Option(help="Never hold all the logits.", show_default=False)]
StreamFrozen = Annotated[bool | None, typer.Option(help="Keep frozen weights on the CPU.", show_default=False)]
Pipeline = Annotated[int | None, typer.Option(metavar="K", help="Under split, keep K pieces of a batch in flight.")]
Sync = Annotated[str | None, typer.Option(metavar="S", help="exact, compressed, local or auto.")]
Accumulate = Annotated[int | None, typer.Option(metavar="K", help="Make one step of K batches.")]
CheckpointDir = Annotated[str | None, typer.Option(metavar="DIR", help="Save here, and resume from here.")]
CheckpointEvery = Annotated[int | None, typer.Option(metavar="K", help="Save every K steps. Default: every epoch.")]
LogTo = Annotated[str | None, typer.Option(metavar="T", help="For run.log: FILE.jsonl, tensorboard, wandb or mlflow.")]
Progress = Annotated[bool | None, typer.Option(help="Show a progress bar and a closing table.", show_default=False)]
StockTrainer = Annotated[bool | None, typer.Option(help="Leave a Trainer on Accelerate.", show_default=False)]
Memory = Annotated[str | None, typer.Option(metavar="2GiB", help="Cap the devices' memory; 4GiB,2GiB gives one each.")]
Speeds = Annotated[str | None, typer.Option(metavar="1,0.3", help="Slow each device to this part of its speed.")]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", callback=log.set_verbose, help="Show dials, changes of members and sync decisions."),
]
Wait = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for a relay or host to be up.")]


def run(work: Callable[[], Awaitable[_T]]) -> _T:
    """Run `work`. Ctrl-C and SIGTERM cancel it, with their number, so that it stops its workers and tells its peers."""
    received: list[int] = []

    async def until_signalled() -> _T:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None

        def cancel(number: int, _: object = None) -> None:
            received.append(number)
            if not loop.is_closed():
                loop.call_soon_threadsafe(task.cancel, number)

        for number in (signal.SIGINT, signal.SIGTERM):
            try:
                loop.add_signal_handler(number, cancel, number)
            except NotImplementedError:  # Windows
                signal.signal(number, cancel)
        return await work()

    try:
        with logging_failure():
            return asyncio.run(until_signalled())
    except asyncio.CancelledError:
        raise RunStoppedError.by(received[-1]) from None
