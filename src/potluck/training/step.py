"""What `run.backward` does: weights, loss scale and accumulation.

Each rank runs backward on `loss * weight * scale / nominal`. `scale` and `nominal` are equal on all ranks without
any exchange, and `nominal` is a guess at the total weight that keeps fp16 in range. The summed gradients are then
multiplied by `nominal / (scale * total weight)`, which is 1 when the guess is right and nothing is scaled.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from potluck.data.loop_tracker import LoaderPass, LoopTracker
from potluck.data.results import weight_of
from potluck.data.shares import Share
from potluck.parallel.batchnorm import stop_nan_in_backward
from potluck.parallel.reducer import GradientReducer
from potluck.utils.errors import Notes, PotluckError, SettingError

_LOOSE_BATCH = Share((), 0)


class LossScale:
    """Halves on an overflow, and doubles after a long run without one."""

    GROWTH_INTERVAL = 2000
    _MOST_SKIPS = 50

    def __init__(self) -> None:
        self.value = 2.0**16
        self._good = 0
        self._skipped = 0

    def state_dict(self) -> tuple[float, int]:
        return self.value, self._good

    def load_state_dict(self, state: tuple[float, int]) -> None:
        self.value, self._good = state

    def update(self, overflowed: bool) -> None:
        self._good, self._skipped = (0, self._skipped + 1) if overflowed else (self._good + 1, 0)
        if overflowed:
            self.value = max(self.value / 2, 2.0**-14)
        elif self._good % self.GROWTH_INTERVAL == 0:
            self.value = min(self.value * 2, 2.0**32)
        if self._skipped >= self._MOST_SKIPS:
            raise PotluckError(
                f"{self._skipped} steps in a row overflowed in fp16 at any loss scale, so nothing is being learnt. "
                "The loss or the model's own values are not finite: use precision bf16 or fp32, and check the data."
            )


@dataclass
class _Slot:
    """The first, second... `run.backward` of each batch. A GAN's two must be accumulated apart."""

    gradients: dict[int, Tensor] = field(default_factory=dict)
    weight: float = 0.0
    #: `scale / nominal`, fixed while a step is being accumulated.
    unit: float | None = None
    last_total: float = 1.0


class StepEngine:
    def __init__(
        self,
        reducer: GradientReducer,
        loop_tracker: LoopTracker,
        notes: Notes,
        *,
        accumulate: int,
        scaled: bool,
        in_pieces: bool,
    ) -> None:
        self.step = 0
        self.stepped = False
        #: Some batches end no step, so optimizers and schedulers must be held back.
        self.can_hold = accumulate > 1 or scaled or in_pieces
        self.has_run = False
        self._reducer = reducer
        self._loop_tracker = loop_tracker
        self._notes = notes
        self._alone = reducer.strategy.comm.size == 1
        self._accumulate = accumulate
        self._scale = LossScale() if scaled else None
        self._slots: dict[int, _Slot] = {}
        self._loop: LoaderPass | None = None
        self._share: Share | None = None
        self._ordinal = 0
        self._batches = 0
        self._ends_step = True
        self._counted = False
        self._overflowed = False
        self._has_restored_gradients = False
        self.last_count: object = None

    @property
    def holds(self) -> bool:
        """Whether `optimizer.step()` does nothing now."""
        return self.has_run and not self.stepped

    @property
    def holds_schedule(self) -> bool:
        """A schedule that steps once an epoch, after the loop, is never held."""
        return self.holds and (self._loop is None or self._loop.is_open)

    @property
    def is_between_steps(self) -> bool:
        return self._ends_step

    def state_dict(self) -> dict[str, Any]:
        """Call it on all ranks. A step that is half accumulated is summed over them, so that any ranks can go on."""
        slots = {}
        for ordinal, slot in self._slots.items():
            gradients, weight = slot.gradients, slot.weight
            if slot.unit is not None and not self._has_restored_gradients:
                gradients, weight = self._reducer.sum_copies(gradients, weight)
            slots[ordinal] = {
                "gradients": gradients,
                "weight": weight,
                "unit": slot.unit,
                "last_total": slot.last_total,
            }
        return {
            "step": self.step,
            "batches": 0 if self._ends_step else self._batches,
            "loss_scale": self._scale and self._scale.state_dict(),
            "slots": slots,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self._batches, self._ends_step = state["step"], state["batches"], not state["batches"]
        if self._scale and state["loss_scale"]:
            self._scale.load_state_dict(state["loss_scale"])
        self._slots = {ordinal: _Slot(**slot) for ordinal, slot in state["slots"].items()}
        self._has_restored_gradients = not self._ends_step

    def optimizer_called(self) -> None:
        self._overflowed = False

    def backward(self, loss: Tensor, count: object, retain_graph: bool) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            what = f"has shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
            raise SettingError(f"the loss {what}; run.backward needs a tensor with one value, such as loss.mean().")
        loss, share = self._reducer.strategy.weigh(loss, count), self._enter_batch()
        weight, self.last_count = weight_of(share, count), count
        if self._has_restored_gradients:
            self._place_restored_gradients()
        elif self._alone and not self.can_hold and weight:
            loss.backward(retain_graph=retain_graph)
            self._conclude(overflowed=False)
            return
        if share is None and count is None and not self._alone:
            self._notes.once(
                "run.backward was called outside a prepared loader's loop, so every rank's loss counts equally. "
                "Loop over the loader that run.prepare returned, or pass count=."
            )
        self._reducer.refuse_stray_gradients()
        slot = self._slots.setdefault(self._ordinal, _Slot())
        if slot.unit is None:
            by_samples = count is None and share is not None and share.total
            guess = 2.0 ** round(math.log2(slot.last_total))
            nominal = share.total * self._accumulate if share and by_samples else guess
            if self._reducer.steps_apart and self._ends_step and weight:
                # This rank's weight is the total, which spares a pass over the gradients.
                nominal = weight
            slot.unit = (self._scale.value if self._scale else 1.0) / nominal
        earlier = self._reducer.take_gradients()
        try:
            totals = self._propagate(loss, weight, slot, share, retain_graph)
        finally:
            self._reducer.take_gradients()
            self._add_gradients(earlier)
        self._add_gradients(totals)

    def _place_restored_gradients(self) -> None:
        """Not at the load, which may come before `prepare`."""
        self._has_restored_gradients, parameters = False, self._reducer.parameters
        strategy = self._reducer.strategy
        for slot in self._slots.values():
            if any(key >= len(parameters) or parameters[key].shape != g.shape for key, g in slot.gradients.items()):
                raise PotluckError(
                    "the checkpoint's gradients fit other models. Prepare the same ones in the same order."
                )
            own = {key: strategy.local_gradient(parameters[key], whole) for key, whole in slot.gradients.items()}
            slot.gradients = {key: gradient for key, gradient in own.items() if gradient is not None}
            slot.weight = 0.0 if strategy.comm.data_parallel_rank else slot.weight

    def _enter_batch(self) -> Share | None:
        loop = self._loop_tracker.spend()
        share = None if loop is None else loop.share
        self._loop = loop if loop is not None and loop.is_open else None
        if self._loop is not None and share is self._share:
            self._ordinal += 1
            return share
        self.has_run, self._share, self._ordinal = True, share, 0
        self.stepped = self._counted = self._overflowed = False
        dealt = share if self._loop is not None and share is not None else _LOOSE_BATCH
        self._batches = 1 if self._ends_step else self._batches + dealt.begins_batch
        self._ends_step = dealt.ends_batch and (self._batches >= self._accumulate or dealt.is_last)
        return share

    def _propagate(
        self, loss: Tensor, weight: float, slot: _Slot, share: Share | None, retain_graph: bool
    ) -> dict[int, Tensor]:
        """The final gradients, if this batch ends a step."""
        assert slot.unit is not None
        unit, reducer, strategy = slot.unit, self._reducer, self._reducer.strategy
        is_filler = share is not None and share.size == 0
        contributes = weight > 0 or (reducer.joins_statistics and not is_filler)
        keeps = contributes or strategy.sums_in_backward

        def run_backward() -> None:
            if keeps:
                self._add_gradients(slot.gradients)
            if not weight and reducer.joins_statistics:
                stop_nan_in_backward(loss)
            if weight or loss.requires_grad:
                # Through fp32, because a large loss scale is not an fp16 number.
                widened = loss.to(torch.promote_types(loss.dtype, torch.float32))
                weighted = widened * (weight * unit * strategy.loss_factor)
                strategy.backward(lambda: weighted.backward(retain_graph=retain_graph), contributes)
            if not keeps:
                # Dropped, not multiplied by zero: the mean of nothing is NaN.
                self._reducer.take_gradients()
                self._add_gradients(slot.gradients)
            slot.gradients = {}

        slot.weight += weight
        if self._ends_step and not self._alone:
            totals, total = reducer.backward_and_sum(run_backward, self._ordinal, slot.weight, overlap=contributes)
        else:
            reducer.backward(run_backward)
            totals, total = self._reducer.take_gradients(), slot.weight
        if not self._ends_step:
            slot.gradients = totals
            return {}
        slot.weight, slot.unit, slot.last_total = 0.0, None, total or slot.last_total
        return self._unscale(totals if total else {}, unit * total)

    def _unscale(self, totals: dict[int, Tensor], divisor: float) -> dict[int, Tensor]:
        strategy = self._reducer.strategy
        values = [total._values() if total.is_sparse else strategy.local(total) for total in totals.values()]
        if values and not math.isclose(divisor, 1.0, rel_tol=1e-15):
            torch._foreach_div_(values, divisor)
        # Sums are the same on every rank, so all ranks reach the same verdict.
        overflowed = self._scale is not None and not strategy.on_all_ranks(all_finite(values))
        # Under local sync the others do not hear of it. The step counts, without gradients, to keep all in step.
        self._conclude(overflowed and not self._reducer.steps_apart)
        if self._scale is not None:
            self._scale.update(overflowed)
        return {} if overflowed else totals

    def _conclude(self, overflowed: bool) -> None:
        self._overflowed = self._overflowed or overflowed
        self.stepped = not self._overflowed
        if self.stepped and not self._counted:
            self.step += 1
            self._counted = True

    def _add_gradients(self, gradients: dict[int, Tensor]) -> None:
        parameters = self._reducer.parameters
        for key, gradient in gradients.items():
            held = parameters[key].grad
            if held is None:
                parameters[key].grad = gradient
            else:
                parameters[key].grad = gradient + held if held.is_sparse else held.add_(gradient)


def all_finite(values: list[Tensor]) -> bool:
    largest = [torch.linalg.vector_norm(value, math.inf).float() for value in values if value.numel()]
    return not largest or bool(torch.stack(largest).isfinite().all())
