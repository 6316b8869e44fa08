"""Finds replicas that have drifted apart, by comparing a few sums of each tensor."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from potluck.data.callback import Callback
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.hardware.memory import in_cpu_memory
from potluck.hardware.transfer import move_together
from potluck.parallel.reducer import GradientReducer
from potluck.utils import wire
from potluck.utils.compat import torch_compat
from potluck.utils.errors import RankMismatchError

#: A prime, so that no row or column of a weight falls into one sum.
_SUMS = 7
_LONGEST_INTERVAL = 2048
#: Rounding adds up like a random walk. In half precision, a single step's is already coarse.
_ULPS_A_STEP, _MOST_ROUNDING = 16, 0.02
#: Unlike devices also differ in a norm for clipping or an optimizer's products, by this part of the update.
_UNLIKE_DEVICES = 0.03


class _Compared(NamedTuple):
    name: str
    tensor: Tensor
    #: The module that holds it, if any.
    owner: nn.Module | None
    is_buffer: bool


class ReplicaGuard(Callback):
    """It compares after steps 1, 2, 4 and so on, at each epoch's end, and before a save."""

    def __init__(self, context: LoaderContext, reducer: GradientReducer, look_alike: bool) -> None:
        self._context = context
        self._reducer = reducer
        self._look_alike = look_alike
        self._steps, self._due, self._interval, self._step = 0, 1, 1, 0
        self._first: dict[str, Tensor] = {}
        #: Whether a difference has been named among the weights, and among the buffers.
        self._named = {False: False, True: False}
        #: The ranks that joined a pool while it trained. One that drifts leaves, and the result stays right.
        self.latecomers: frozenset[int] = frozenset()

    def shared_state(self) -> Any:
        return [self._steps, self._first, self._named[False], self._named[True]]

    def on_regroup(self, state: Any) -> None:
        self._steps, self._first, self._named[False], self._named[True] = state
        self._due, self._interval = self._steps + 1, 1

    def after_step(self, step: int) -> None:
        """Collective. Call it once the step's gradients are final."""
        self._steps, self._step = self._steps + 1, step
        if self._steps >= self._due:
            self._due, self._interval = self._due + self._interval, min(2 * self._interval, _LONGEST_INTERVAL)
            self.compare()

    def on_epoch_end(self, was_last: bool) -> None:
        self.compare()

    def on_pass_end(self, loop: LoaderPass) -> None:
        is_outermost = self._context.epoch_tracker.epochs is None and not self._context.loop_tracker.open
        if is_outermost and loop.is_finished and loop.has_trained:
            self.compare()

    def on_save(self, label: str) -> None:
        self.compare(label)

    def compare(self, label: str = "comparing the replicas") -> None:
        """Collective. Under local sync it waits for a moment at which the replicas should be equal."""
        if not self._steps or self._reducer.method.has_diverged or self._named[False] or self._context.comm.size == 1:
            return
        strategy, tensors = self._reducer.strategy, {each.name: each for each in self._tensors()}
        with torch.no_grad(), in_cpu_memory(), torch.autocast(strategy.device.type, enabled=False):
            sketches = move_together(
                {name: _sketch(strategy.local(each.tensor)) for name, each in tensors.items()}, "cpu"
            )
            parts = {name: strategy.part_number(each.tensor) for name, each in tensors.items()}
            table = torch.cat([torch.zeros(0, device="cpu"), *sketches.values()])
            message = wire.encode([self._rates(), parts, table])
            reports = [wire.decode(raw) for raw in strategy.comm.all_gather_bytes(label, message)]
            self._compare_rates([rates for rates, _, _ in reports])
            self._compare_tensors(reports, tensors)

    def _tensors(self) -> Iterator[_Compared]:
        reducer, seen = self._reducer, set()
        models = self._context.micro_batches.models
        found = [each for n, model in enumerate(models) for each in _tensors_of(model, f" of model {n}" * bool(n))]
        loose = enumerate(reducer.registry.parameters)
        found += [_Compared(f"the optimizer's parameter {key}", parameter, None, False) for key, parameter in loose]
        for each in found:
            # Accelerate's rule leaves each rank its own buffers.
            is_apart = each.is_buffer and reducer.keeps_norms_apart
            if id(each.tensor) not in seen and not is_apart and reducer.strategy.has_copies(each.tensor):
                seen.add(id(each.tensor))
                yield each

    def _rates(self) -> list[float]:
        groups = (group for optimizer in self._reducer.registry.optimizers for group in optimizer.param_groups)
        return [float(group.get("lr") or 0) for group in groups]

    def _compare_rates(self, rates: list[list[float]]) -> None:
        for rank, theirs in enumerate(rates):
            for main, other in zip(rates[0], theirs, strict=False):
                if math.isclose(main, other, rel_tol=1e-4) or self._named[False]:
                    continue
                if not self._sends_away(rank, f"its learning rate is {other:.4g}, and the host's {main:.4g}"):
                    self._named = dict.fromkeys(self._named, True)
                    self._context.notes.warn(
                        f"the ranks' learning rates differ at step {self._step}: {main:.4g} on rank 0, {other:.4g} on "
                        f"rank {rank}. Their weights will drift apart. A schedule was probably given this rank's own "
                        "loss: give it run.mean(loss), and let no rate depend on run.rank."
                    )

    def _compare_tensors(self, reports: list[Any], tensors: dict[str, _Compared]) -> None:
        references: dict[tuple[str, int], tuple[int, Tensor]] = {}
        for rank, (_, parts, table) in enumerate(reports):
            for (name, part), sketch in zip(
                parts.items(), table.double().nan_to_num(0, 0, 0).view(-1, _SUMS + 2), strict=True
            ):
                first_rank, reference = references.setdefault((name, part), (rank, sketch))
                start = self._first.setdefault(f"{name} {part}", reference)
                if rank == first_rank or torch.equal(sketch, reference) or not self._is_apart(sketch, reference, start):
                    continue
                # Under split, this rank may not hold it.
                owner = tensors[name].owner if name in tensors else None
                is_buffer = name.startswith("the buffer")
                if not self._named[is_buffer] and (is_buffer or not self._sends_away(rank, f"{name} differs")):
                    self._named[is_buffer] = True
                    self._context.notes.warn(
                        f"{name} differs between ranks {first_rank} and {rank} at step {self._step}, so the result "
                        f"is not that of one device. {_cause(owner, is_buffer)}"
                    )

    def _sends_away(self, rank: int, what: str) -> bool:
        if rank in self.latecomers and rank == self._context.comm.rank:
            raise RankMismatchError(
                f"this machine joined late, and at step {self._step} {what}. Its script must be the host's, and must "
                "follow run.step: a counter of its own starts from 0 on a machine that joins.",
                rank,
            )
        return rank in self.latecomers

    def _is_apart(self, sketch: Tensor, reference: Tensor, start: Tensor) -> bool:
        epsilon = float(max(sketch[-1], reference[-1]))
        rounding = min(_ULPS_A_STEP * epsilon * math.sqrt(self._steps), _MOST_ROUNDING) * reference[:-1].norm()
        moved = max((values - start)[:-1].norm() for values in (sketch, reference))
        return bool((sketch - reference)[:-1].norm() > rounding + (0 if self._look_alike else _UNLIKE_DEVICES * moved))


def _tensors_of(model: nn.Module, suffix: str) -> Iterator[_Compared]:
    """A buffer that is not saved is a cache, which may follow the length of this rank's share."""
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(prefix, recurse=False):
            if weight.is_floating_point() or weight.is_complex():
                yield _Compared(f"the weight {name}{suffix}", weight, module, False)
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if torch_compat.is_persistent(module, name.rpartition(".")[2]):
                yield _Compared(f"the buffer {name}{suffix}", buffer, module, True)


def _sketch(tensor: Tensor) -> Tensor:
    """Some interleaved sums, the norm, and the dtype's epsilon."""
    try:
        flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().reshape(-1)
        epsilon = torch.finfo(flat.dtype if flat.is_floating_point() else torch.float32).eps
        # Widened as it is summed, since a small card has no room for a wide copy of an embedding.
        exact = torch.float64 if flat.dtype == torch.float64 else torch.float32
        flat = flat if flat.is_floating_point() and flat.itemsize > 1 else flat.to(exact)
        # In two stages, which is several times faster than summing so few columns at once.
        wide, rest = flat.split([len(flat) - len(flat) % (512 * _SUMS), len(flat) % (512 * _SUMS)])
        rows, rest = wide.view(-1, 512 * _SUMS), rest.to(exact)
        sums = rows.sum(0, dtype=exact) + nn.functional.pad(rest, (0, 512 * _SUMS - len(rest)))
        norm = torch.cat([torch.linalg.vector_norm(rows, dim=1, dtype=exact), rest]).norm()
        return torch.cat([sums.view(-1, _SUMS).sum(0), norm[None], rest.new_full((1,), epsilon)])
    except (RuntimeError, TypeError):
        # Sparse, quantised or offloaded.
        return torch.zeros(_SUMS + 2, device="cpu")


def _cause(owner: nn.Module | None, is_buffer: bool) -> str:
    if getattr(owner, "max_norm", None) is not None:
        return "With max_norm, each rank rescales only its own share's rows. Leave it out, and normalise the output."
    if is_buffer:
        return "Each rank updates it from its own share. Update it from run.gather's or run.mean's result instead."
    return (
        "Something other than the gradient changes it: the share's data, or random numbers that are drawn in the loop. "
        "Use run.gather's or run.mean's result for that, or a generator of your own with one seed on all ranks."
    )
