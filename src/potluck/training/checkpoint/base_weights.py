"""Frozen weights that the script loads itself. A checkpoint holds only their checksums."""

import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.hardware.memory import in_cpu_memory
from potluck.hardware.transfer import move_together
from potluck.parallel.strategies.base import Strategy
from potluck.utils.compat import torch_compat
from potluck.utils.plain_model import plain_key
from potluck.utils.pretrained import pretrained_weights
from potluck.utils.quantized import is_quantized, scales_of
from potluck.utils.tensor_bytes import bytes_of

_VALUES_AT_A_TIME, _SAMPLED = 1 << 22, 256


def checksum_of(weight: Tensor) -> str:
    """Floats count as fp32, so that widening changes nothing. Each kind of device rounds to 4 bits in its own way."""
    total = 0
    for tensor in (weight, *scales_of(weight)):
        for part in tensor.detach().reshape(-1).split(_VALUES_AT_A_TIME):
            part = part.cpu()
            total = zlib.crc32(bytes_of(part.float() if part.is_floating_point() else part), total)
    return f"{total:08x} in 4 bits on {weight.device.type}" if is_quantized(weight) else f"{total:08x}"


def _may_be_equal(one: str, other: str) -> bool:
    places = [checksum.partition(" ")[2] for checksum in (one, other)]
    return one == other or (all(places) and places[0] != places[1])


class BaseWeights:
    def __init__(self, model: nn.Module) -> None:
        """Before the model is placed, with rank 0's values."""
        self._model = model
        frozen = {key: weight for key, weight in pretrained_weights(model).items() if not weight.requires_grad}
        with in_cpu_memory():
            by_id = {id(weight): checksum_of(weight) for weight in {id(w): w for w in frozen.values()}.values()}
        self._checksums = {key: by_id[id(weight)] for key, weight in frozen.items()}
        self._own: dict[str, Tensor] = {}
        self._marks: dict[str, tuple[int, Tensor]] = {}
        #: The keys that some checkpoint lacks; and this rank's first values of those that have thawed since.
        self._relied_on: set[str] = set()
        self._kept: dict[str, Tensor] = {}

    def on_placed(self, strategy: Strategy) -> None:
        self._watch(self._checksums, strategy)

    def to_leave_out(self, strategy: Strategy, optimizers: Iterable[Optimizer]) -> dict[str, str]:
        """The checksums of those that are still as they were loaded. For a divided model, call it on all ranks."""
        changed = self._changed(strategy, optimizers)
        unchanged = {key: checksum for key, checksum in self._checksums.items() if key not in changed}
        self._relied_on.update(unchanged)
        return unchanged

    def keep_thawed(self, strategy: Strategy) -> None:
        """Before an update, so that the run can still go back to a checkpoint that lacks them."""
        for key in self._relied_on:
            if key in self._own and self._own[key].requires_grad and key not in self._kept:
                with in_cpu_memory():
                    self._kept[key] = strategy.local(self._own[key]).detach().to("cpu", copy=True)

    def misfit(self, saved: Mapping[str, str], strategy: Strategy) -> str | None:
        """Why the model's own weights cannot stand for those that a checkpoint has left out. Call it on all ranks."""
        if unknown := saved.keys() - self._checksums.keys():
            self._learn(unknown, strategy)
        for key, checksum in saved.items():
            if not _may_be_equal(checksum, self._checksums.get(key, "")):
                return (
                    f"its frozen weight {key} had other values. Load the same base model, in the same dtype and "
                    "with the same quantisation"
                )
        for key in sorted(self._changed(strategy, (), excused=self._kept) & saved.keys()):
            return f"it does not hold the frozen weight {key}, which has been changed since. Load the base model again"
        return None

    def restore(self, saved: Mapping[str, str], strategy: Strategy) -> None:
        self._relied_on.update(saved)
        for key in saved.keys() & self._kept.keys():
            strategy.local(self._own[key]).detach().copy_(self._kept[key])

    def _learn(self, keys: set[str], strategy: Strategy) -> None:
        """This script trains them, or has got them in another way."""
        others = {plain_key(key) for key in strategy.raw_state(self._model)} - keys
        with in_cpu_memory():
            weights = strategy.weights(self._model, copy=False, left_out=others)
            mine = {key: checksum_of(weight) for key, weight in weights.items() if strategy.comm.rank == 0}
        self._checksums |= strategy.comm.all_gather_json("a look at frozen weights", mine)[0]
        self._watch(keys, strategy)

    def _watch(self, keys: Iterable[str], strategy: Strategy) -> None:
        named = {plain_key(key): p for key, p in self._model.named_parameters(remove_duplicate=False)}
        new = {key: named[key] for key in keys if key in named and strategy.holds(named[key])}
        self._own |= new
        self._marks |= self._marks_of(new, strategy)

    def _changed(self, strategy: Strategy, optimizers: Iterable[Optimizer], excused: Iterable[str] = ()) -> set[str]:
        """A change through `data` leaves the version as it is, and one of a few rows misses the sample."""
        if not self._checksums:
            return set()
        updated = {id(parameter) for optimizer in optimizers for parameter in optimizer.state}
        changed = {key for key, weight in self._own.items() if id(weight) in updated}
        for key, (version, sample) in self._marks_of(self._own, strategy).items():
            if version != self._marks[key][0] or bytes_of(sample) != bytes_of(self._marks[key][1]):
                changed.add(key)
        changed = (changed | self._kept.keys()) - set(excused)
        if strategy.is_model_parallel:
            changed.update(*strategy.comm.all_gather_json("a look at frozen weights", sorted(changed)))
        return changed

    @staticmethod
    def _marks_of(weights: Mapping[str, Tensor], strategy: Strategy) -> dict[str, tuple[int, Tensor]]:
        with in_cpu_memory(), torch.no_grad():
            flats = {key: strategy.local(weight).detach().reshape(-1) for key, weight in weights.items()}
            samples = move_together({k: flat[:: len(flat) // _SAMPLED | 1].clone() for k, flat in flats.items()}, "cpu")
        return {key: (torch_compat.version_of(weight), samples[key]) for key, weight in weights.items()}
