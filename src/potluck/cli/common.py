"""The options that several commands take, and how a command runs."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer

from potluck.launch.supervisor import RunFailedError

Script = Annotated[str, typer.Argument(metavar="SCRIPT", help="The training script.", show_default=False)]
Arguments = Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to the script.")]
Devices = Annotated[int | None, typer.Option(metavar="N", help="Use N accelerators. Default: all, or else the CPU.")]
Virtual = Annotated[int | None, typer.Option(metavar="N", help="Run N ranks on one GPU, or on the CPU.")]
Cpu = Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is an accelerator.")]
Precision = Annotated[str | None, typer.Option(metavar="P", help="fp32 (default), bf16, fp16 or auto.")]
Strategy = Annotated[str | None, typer.Option(metavar="S", help="replicate (default) or auto.")]
Sync = Annotated[str | None, typer.Option(metavar="S", help="exact, compressed or auto.")]
Accumulate = Annotated[int | None, typer.Option(metavar="K", help="Make one step of K batches.")]
Wait = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for a relay or host to be up.")]


def run(work: Callable[[], Awaitable[None]]) -> None:
    """Run `work`. Ctrl-C and SIGTERM cancel it, so that it stops its workers and tells its peers."""

    async def until_terminated() -> None:
        task = asyncio.current_task()
        assert task is not None
        # Windows has no such handlers. There, workers notice that their launcher is gone.
        with contextlib.suppress(NotImplementedError):
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await work()

    try:
        asyncio.run(until_terminated())
    except KeyboardInterrupt:
        raise RunFailedError("interrupted.", 128 + signal.SIGINT) from None
    except asyncio.CancelledError:
        raise RunFailedError("terminated.", 128 + signal.SIGTERM) from None
