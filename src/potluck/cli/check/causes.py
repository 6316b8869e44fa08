"""From the numbers of a step that differs to its likely cause."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

UNPREPARED_LOADER = (
    "an unprepared loader. Each device trains on the whole batch, so more devices add nothing. "
    "Loop over what run.prepare(loader) returns."
)
UNSEEDED_DATA = (
    "unseeded data: it is made, split or ordered at random, anew in each process. "
    "Seed torch, NumPy and random (torch.manual_seed(0) and so on) before making it."
)
OTHER_UPDATE = (
    "the update differs though the gradients agree: a learning rate or schedule that depends on run.world_size or "
    "run.rank, or weights changed by hand from one share. The batch is global, so keep the one-device settings."
)
RANDOM_DRAWS = (
    "random numbers drawn in the loop or the collate function (noise, masks, mixup). Each device draws its own, which "
    "is sound but cannot be compared. Turn them off to check the rest."
)
_SUM = "the loss is a sum over samples. Divide it by the share's size: run.backward takes a mean."
_NO_COUNT = (
    "the loss is a mean over tokens or class weights, not over samples, and run.backward got no count. "
    "Pass what it was divided by: run.backward(loss, count=number_of_tokens)."
)
_WRONG_COUNT = (
    "count= is not what this share's loss was divided by. Count only the tokens or weights that enter the mean."
)
_INTERACTION = (
    "a sample's loss depends on the other samples in its batch, as with in-batch negatives or batch statistics, and "
    "each device sees only its share. Compute the loss from run.gather's result, which keeps the gradients."
)
TRAINERS_LOSS = (
    "the loss is not a mean over the batch's samples or labels: it is a sum, it has class weights, or it compares "
    "samples. In compute_loss, add up a loss for each sample or label, and divide by num_items_in_batch."
)


@dataclass(frozen=True)
class Evidence:
    """One backward, on one device and on each share. A sketch is a sample of the gradient's values, at any scale."""

    loss: float
    sketch: Tensor
    share_losses: list[float]
    share_sketches: list[Tensor]
    has_count: bool
    draws_numbers: bool
    shares_statistics: bool


def cause_of(evidence: Evidence, tolerance: float) -> str:
    if evidence.draws_numbers:
        return RANDOM_DRAWS
    losses = [loss for loss in evidence.share_losses if loss == loss]
    if len(losses) > 1 and is_close(sum(losses), evidence.loss, tolerance):
        return _SUM
    is_between = min(losses, default=0) - tolerance <= evidence.loss <= max(losses, default=0) + tolerance
    # BatchNorm passes gradients between the shares, which hides the mixture.
    if is_between and (evidence.shares_statistics or len(losses) < len(evidence.share_losses) or _is_mixture(evidence)):
        return _WRONG_COUNT if evidence.has_count else _NO_COUNT
    return _INTERACTION


def _is_mixture(evidence: Evidence) -> bool:
    """If the samples do not interact, some weighting of the shares' gradients gives the true one."""
    shares, whole = torch.stack(evidence.share_sketches, 1).double().nan_to_num(), evidence.sketch.double()[:, None]
    weights = torch.linalg.lstsq(shares, whole, driver="gelsd").solution
    return bool((shares @ weights - whole).norm() <= 1e-3 * whole.norm())


def tolerance_for(parameters: Iterable[Tensor]) -> float:
    coarsest = max((torch.finfo(p.dtype).eps for p in parameters if p.is_floating_point()), default=0.0)
    return min(max(1e-9, 400 * coarsest), 0.02)


def is_close(one: float, other: float, tolerance: float) -> bool:
    return one == other or (one != one and other != other) or abs(one - other) <= tolerance * max(abs(other), 1e-2)


def worst_misfit(
    mine: Mapping[str, Tensor], theirs: Mapping[str, Tensor], tolerance: float
) -> tuple[str, float] | None:
    """The gradient that is furthest off, and by what part of its size. One that is all rounding noise cannot count."""
    for name in mine.keys() ^ theirs.keys():
        return name, 1.0
    sizes = {name: float(tensor.norm()) for name, tensor in theirs.items()}
    floor = 0.01 * max(sizes.values(), default=0.0) + 1e-30
    errors = {name: float((mine[name] - theirs[name]).norm()) / (sizes[name] + floor) for name in theirs}
    misfits = {name: error for name, error in errors.items() if not error <= tolerance and sizes[name] == sizes[name]}
    return max(misfits.items(), key=lambda item: item[1], default=None)
