"""Micro-batches for Lightning: `training_step` and backward run on each piece, before Lightning's own backward."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from potluck.integrations.runtime import IntegrationRuntime


class StepInPieces:
    def __init__(self, runtime: IntegrationRuntime) -> None:
        self._runtime = runtime
        #: The pieces' gradients, until Lightning's backward. It zeroes the gradients just before that.
        self._held: dict[int, Tensor] | None = None

    def run(self, module: Any, step: Callable[[Any], Any], batch: Any) -> Any:
        """What `step` would return for the whole batch, with a loss that has no graph."""
        runtime, accumulate = self._runtime, module.trainer.accumulate_grad_batches
        if not module.automatic_optimization or (loop := runtime.loop_tracker.latest()) is None:
            runtime.notes.once("micro_batches is set aside: it needs Lightning's automatic optimization.")
            return step(batch)
        registry, losses, output = runtime.reducer.registry, [], None
        earlier = registry.take_gradients()
        for piece in runtime.pieces.cut(batch, loop):
            output = step(piece)
            if piece is batch:
                break
            if (loss := output.get("loss") if isinstance(output, Mapping) else output) is not None:
                runtime.adopt_new_parameters()
                runtime.ddp.backward(loss / accumulate, runtime.part_of_the_batch(), False, module.backward)
                fraction = loop.share.fraction if loop.share else 1.0
                losses.append(loss.detach() * fraction if fraction else torch.zeros_like(loss))
        self._held = registry.take_gradients() if losses else None
        registry.add_gradients(earlier)
        if not losses:
            return output
        total = torch.stack(losses).sum(0)
        return {**output, "loss": total} if isinstance(output, Mapping) else total

    def finish(self, syncs: bool) -> bool:
        """In place of Lightning's backward, if the batch was cut. Says whether it was."""
        held, self._held = self._held, None
        if held is not None:
            self._runtime.reducer.registry.add_gradients(held)
            if syncs:
                self._runtime.ddp.sync_pending(self._runtime.part_of_the_batch())
        return held is not None
