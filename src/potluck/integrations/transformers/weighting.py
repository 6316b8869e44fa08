"""Makes a Trainer's step that of one process with the joined batch.

No sample is repeated to fill the last batch, and each rank's loss counts for its part of the labels.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor

from potluck.data.shares import Share
from potluck.hardware import float64
from potluck.hardware.transfer import upload
from potluck.integrations.accelerate.accelerator import Accelerator
from potluck.integrations.runtime import IntegrationRuntime, LibraryProfile
from potluck.integrations.transformers import pieces


class TrainerAccelerator(Accelerator):
    _LIBRARY = LibraryProfile(
        "potluck.transformers",
        {
            "accumulate": "gradient_accumulation_steps in TrainingArguments",
            "checkpoint_dir": "save_strategy in TrainingArguments, and train(resume_from_checkpoint=True)",
            "log_to": "report_to in TrainingArguments",
            "progress": "disable_tqdm in TrainingArguments",
        },
        can_be_checked=True,
        is_elastic=True,
        is_batch_per_share=True,
    )
    _IS_EXACT = True
    _fraction = 1.0

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Potluck's Trainer has no accelerator.{name}. Launch with --stock-trainer instead.")

    @contextlib.contextmanager
    def counting_for(self, part: float, fraction: float) -> Iterator[None]:
        """`fraction` is a micro-batch's part of this rank's loss."""
        self._part, self._fraction = part * bool(fraction), fraction
        try:
            yield
        finally:
            self._part, self._fraction = None, 1.0

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(loss if self._fraction == 1 else loss * self._fraction, **kwargs)


class WeightingTrainer(transformers.Trainer):
    accelerator: TrainerAccelerator
    _runtime: IntegrationRuntime
    #: For each batch of the step under way: its share, its part of the loss, and what to divide its sum by.
    _coming: deque[tuple[Share | None, float, Any]]

    def _draw_step(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        runtime, shares = self._runtime, []

        def noting_shares() -> Iterator[Any]:
            for batch in epoch_iterator:
                shares.append(runtime.loop_tracker.share)
                yield batch

        batches, count = super().get_batch_samples(noting_shares(), num_batches, device)
        parts = [1 / runtime.comm.data_parallel_size if share is None else share.part for share in shares]
        counts = [count] * len(batches)
        if count is not None and runtime.comm.data_parallel_size > 1 and runtime.reducer.method.global_gradients:
            pairs = zip(batches, parts, strict=True)
            own = [int(self._get_num_items_in_batch([batch], device)) if part else 0 for batch, part in pairs]
            table = runtime.comm.one_per_share(runtime.comm.all_gather_json("counting labels", own))
            totals = [sum(column) for column in zip(*table, strict=True)]
            parts = [mine / max(total, 1) for mine, total in zip(own, totals, strict=True)]
            # Right whether the model divides its sum by this, or ignores it and takes its own mean.
            counts = [sum(totals) * part or 1 for part in parts]
            counts = [_as_count(count, device) for count in counts]
        self._coming = deque(zip(shares, parts, counts, strict=True))
        return batches, count

    def _weighted_batch(self, step: Callable[..., Tensor], model: Any, inputs: Any, num_items_in_batch: Any) -> Any:
        runtime = self._runtime
        share, part, count = self._coming.popleft() if self._coming else (None, None, num_items_in_batch)
        if share is not None and (loop := runtime.loop_tracker.latest()) is not None:
            # Trainer draws a step's batches before it trains on the first.
            loop.share = share
        part = runtime.part_of_the_batch() if part is None else part
        accelerator, device, losses = self.accelerator, self.args.device, []
        count_labels = lambda piece: self._get_num_items_in_batch([piece], device)  # noqa: E731
        for piece, fraction, is_last in pieces.weighted_pieces(inputs, share, runtime.pieces.count, count_labels):
            own = count if count is None or fraction in (0, 1) else _as_count(float(count) * fraction, device)
            syncing = contextlib.nullcontext() if is_last else accelerator.no_sync()
            with accelerator.counting_for(part, fraction), self._counting_own_labels(), syncing:
                loss = step(model, piece, own)
            # The log shows the ranks' plain mean of this.
            weight = part * fraction * runtime.comm.data_parallel_size
            losses.append(loss * weight if weight else torch.zeros_like(loss))
        return functools.reduce(torch.add, losses)

    def _get_num_items_in_batch(self, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        batch_samples = [piece for batch in batch_samples for piece in pieces.pieces_of(batch)]
        with self._counting_own_labels():
            return super()._get_num_items_in_batch(batch_samples, *args, **kwargs)

    @contextlib.contextmanager
    def _counting_own_labels(self) -> Iterator[None]:
        earlier, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            yield
        finally:
            self.args.average_tokens_across_devices = earlier


def _as_count(count: float, device: torch.device) -> Tensor:
    return upload(torch.tensor(count, dtype=torch.float64 if float64.is_supported(device) else torch.float32), device)
