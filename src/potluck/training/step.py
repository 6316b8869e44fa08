"""What `run.backward` does: weights, loss scale and accumulation.

Each rank runs backward on `loss * weight * scale / nominal`. `scale` and `nominal` are equal on all ranks without
any exchange, and `nominal` is a guess at the total weight that keeps fp16 in range. The summed gradients are then
multiplied by `nominal / (scale * total weight)`, which is 1 when the guess is right and nothing is scaled.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from potluck.data.loader_pass import LoaderPass
from potluck.data.loop_tracker import LoopTracker
from potluck.data.results import weight_of
from potluck.data.shares import Share
from potluck.parallel.reducer import GradientReducer
from potluck.training.loss_scale import LossScale, all_finite
from potluck.training.weighted_backward import has_gradients_to_give, weighted_backward
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.log import Notes

_LOOSE_BATCH = Share((), 0)


@dataclass
class _Slot:
    """The first, second... `run.backward` of each batch. A GAN's two must be accumulated apart."""

    gradients: dict[int, Tensor] = field(default_factory=dict)
    weight: float = 0.0
    #: `scale / nominal`, fixed while a step is being accumulated.
    unit: float | None = None
    last_total: float = 1.0


class StepEngine:
    """Counts batches into steps, weights and scales each loss, and leaves the final gradients in `p.grad`."""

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
        self._comm = reducer.strategy.comm
        self._is_plain = not (self._comm.may_have_peers or self.can_hold)
        #: In a pool: called when a step's gradients lack a lost machine's share. If it returns, the step is void.
        self.on_incomplete_step: Callable[[], None] | None = None
        #: An optimizer calls backward itself, so its step cannot be held back.
        self.has_closure = False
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
        self._slots = {
            ordinal: _Slot(slot["gradients"], slot["weight"], slot["unit"], slot["last_total"])
            for ordinal, slot in state["slots"].items()
        }
        self._has_restored_gradients = not self._ends_step

    def optimizer_called(self) -> None:
        self._overflowed = False

    def backward(self, loss: Tensor, count: object, retain_graph: bool) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            what = f"has shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
            raise SettingError(f"the loss {what}; run.backward needs a tensor with one value, such as loss.mean().")
        loss, share = self._reducer.strategy.prepare_loss(loss, count), self._enter_batch()
        weight, self.last_count = weight_of(share, count), count
        if self._has_restored_gradients:
            self._place_restored_gradients()
        elif self._is_plain and weight:
            loss.backward(retain_graph=retain_graph)
            self._conclude(overflowed=False)
            return
        if share is None and count is None and self._comm.size > 1:
            self._notes.once(
                "run.backward was called outside a prepared loader's loop, so every rank's loss counts equally. "
                "Loop over run.steps, or over the loader that run.prepare returned; or pass count=."
            )
        self._reducer.refuse_stray_gradients()
        if weight:
            self._reducer.watch_loss(loss, self.step + (not self._counted))
        slot = self._slots.setdefault(self._ordinal, _Slot())
        if slot.unit is None:
            by_samples = count is None and share is not None and share.total
            guess = 2.0 ** round(math.log2(slot.last_total))
            nominal = share.total * self._accumulate if share and by_samples else guess
            is_apart = not (self._reducer.method.global_gradients or self._reducer.exchanges_in_backward)
            if is_apart and self._ends_step and weight:
                # This rank's weight is the total, which spares a pass over the gradients.
                nominal = weight
            slot.unit = (self._scale.value if self._scale else 1.0) / nominal
        earlier = self._reducer.registry.take_gradients()
        try:
            totals = self._propagate(loss, weight, slot, share, retain_graph)
        finally:
            self._reducer.registry.take_gradients()
            self._reducer.registry.add_gradients(earlier)
        self._reducer.registry.add_gradients(totals)

    def _place_restored_gradients(self) -> None:
        """Not at the load, which may come before `prepare`."""
        self._has_restored_gradients, parameters = False, self._reducer.registry.parameters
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
        loop = self._loop_tracker.on_backward()
        share = None if loop is None else loop.share
        self._loop = loop if loop is not None and loop.is_open else None
        if self._loop is not None and share is self._share:
            self._ordinal += 1
            return share
        self.has_run, self._share, self._ordinal = True, share, 0
        self.stepped = self._counted = self._overflowed = False
        batch = share if self._loop is not None and share is not None else _LOOSE_BATCH
        self._batches = 1 if self._ends_step else self._batches + batch.begins_batch
        self._ends_step = batch.ends_batch and (self._batches >= self._accumulate or batch.is_last)
        return share

    def _propagate(
        self, loss: Tensor, weight: float, slot: _Slot, share: Share | None, retain_graph: bool
    ) -> dict[int, Tensor]:
        """The final gradients, if this batch ends a step."""
        assert slot.unit is not None
        unit, reducer = slot.unit, self._reducer
        contributes = has_gradients_to_give(reducer, weight, share)

        def run_backward() -> None:
            reducer.registry.add_gradients(slot.gradients)
            weighted_backward(
                reducer, loss, weight, weight * unit, contributes, lambda own: own.backward(retain_graph=retain_graph)
            )
            slot.gradients = {}

        slot.weight += weight
        if self._ends_step and self._comm.size > 1:
            totals, total = reducer.backward_and_sync(run_backward, self._ordinal, slot.weight, overlap=contributes)
        else:
            reducer.backward(run_backward)
            totals, total = self._reducer.registry.take_gradients(), slot.weight
        if not self._ends_step:
            slot.gradients = totals
            return {}
        slot.weight, slot.unit = 0.0, None
        if self._comm.lost and self.on_incomplete_step is not None and reducer.method.global_gradients:
            self.on_incomplete_step()
            self.step, self._counted = self.step - self._counted, False
            self._conclude(overflowed=True)
            # Not None, since the script may look at its gradients.
            return {key: gradient.zero_() for key, gradient in totals.items()}
        slot.last_total = total or slot.last_total
        return self._unscale(totals if total else {}, unit * total)

    def _unscale(self, totals: dict[int, Tensor], divisor: float) -> dict[int, Tensor]:
        strategy = self._reducer.strategy
        values = [
            torch_compat.sparse_values(total) if total.is_sparse else strategy.local(total) for total in totals.values()
        ]
        if values and not math.isclose(divisor, 1.0, rel_tol=1e-15):
            torch_compat.foreach_div_(values, divisor)
        # Sums are the same on every rank, so all ranks reach the same verdict.
        overflowed = self._scale is not None and not strategy.on_all_ranks(all_finite(values))
        # Under local sync the others do not hear of it. The step counts, without gradients, to keep all in step.
        self._conclude(overflowed and self._reducer.method.global_gradients)
        if self._scale is not None:
            self._scale.update(overflowed)
        return {} if overflowed else totals

    def _conclude(self, overflowed: bool) -> None:
        self._overflowed = self._overflowed or overflowed
        self.stepped = not self._overflowed
        if self.stepped and not self._counted:
            self.step += 1
            self._counted = True
