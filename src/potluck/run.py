"""`Run`: the one object that a training script talks to."""

import builtins
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from potluck import lifeline
from potluck.connect import connect
from potluck.data import randomness, results
from potluck.data.cursor import Cursor
from potluck.data.loader import Table
from potluck.errors import Notes, PotluckError, SettingError
from potluck.hardware.autocast import Autocast
from potluck.hardware.devices import claim_device
from potluck.hardware.emulation import ProductsInFp32
from potluck.place import find_place
from potluck.preparation import Preparer
from potluck.settings import resolve
from potluck.step import Stepper
from potluck.strategies.replicate import Replicate
from potluck.terms import agree_on_terms

_T = TypeVar("_T")


class Run:
    """This process's part in a training run: alone, under `potluck launch` or torchrun, or in a pool.

    Every rank must call `prepare`, `epochs`, `backward`, `gather` and `mean` in the same order.

    Args:
        precision: `fp32` (the default: no autocast), `bf16`, `fp16`, or `auto` for the fastest safe one per device.
            `bf16-forced` and `fp16-forced` run even where the device does them badly.
        strategy: `replicate` (the default) or `auto`.
        sync: `exact`, `compressed` or `auto`.
        accumulate: how many loader batches make one step.

    The command line overrules these arguments, and they overrule potluck.toml.
    """

    def __init__(
        self,
        *,
        precision: str | None = None,
        strategy: str | None = None,
        sync: str | None = None,
        accumulate: int | None = None,
    ) -> None:
        lifeline.tell(lifeline.RUNNING)
        place = find_place()
        asked = {"precision": precision, "strategy": strategy, "sync": sync, "accumulate": accumulate}
        settings, overruled = resolve(place.command_line, asked)
        notes = Notes(speaks=place.local_rank == 0)
        for note in overruled:
            notes.once(note)
        self._device = claim_device(place, notes)
        self._group = group = connect(place, self._device)
        terms = agree_on_terms(settings, place, self._device, group, notes)
        randomness.adopt_main_generator(group, "potluck.Run()'s random state")

        self._precision = terms.precision
        self._autocast = Autocast(self._device, terms.precision)
        self._cursor = cursor = Cursor()
        replicas = Replicate(group, terms.sync, cursor, notes)
        self._stepper = stepper = Stepper(
            replicas, cursor, notes, alone=group.size == 1, accumulate=terms.accumulate, scaled=terms.scaled
        )
        self._preparer = Preparer(
            Table(group, self._device, tuple(place.shares or [1.0] * group.size), cursor, terms.accumulate > 1),
            replicas,
            stepper,
            self._autocast,
            notes,
            mixed=terms.mixed,
            spans_machines=place.spans_machines,
            global_mean=lambda loss: self.mean(loss, stepper.last_count),
        )

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def world_size(self) -> int:
        return self._group.size

    @property
    def is_main(self) -> bool:
        return self._group.rank == 0

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def precision(self) -> str:
        """What really runs on this rank: `fp32`, `bf16` or `fp16`."""
        return self._precision

    @property
    def step(self) -> int:
        """Global steps so far. One that overflowed does not count."""
        return self._stepper.step

    @property
    def stepped(self) -> bool:
        """Whether the last `backward` ended a step."""
        return self._stepper.stepped

    @overload
    def prepare(self, only: _T, /) -> _T: ...
    @overload
    def prepare(self, first: Any, second: Any, /, *others: Any) -> tuple[Any, ...]: ...
    def prepare(self, *objects: Any) -> Any:
        """Ready models, optimizers, loaders and schedulers, in any order and any number of calls.

        A loader comes back as a new object that yields this rank's share of each batch. The rest change in place.
        """
        prepared = self._preparer.prepare(objects)
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def epochs(self, n: int) -> Iterator[int]:
        """The numbers of the epochs to run, out of `n`."""
        if isinstance(n, bool) or not hasattr(n, "__index__") or n < 0:
            raise SettingError(f"run.epochs got {n!r}; use a whole number, 0 or more.")
        wanted = self._group.meet_json("run.epochs", int(n))
        if len(set(wanted)) > 1:
            raise PotluckError(f"the ranks ask for different numbers of epochs: {wanted}. Give all the same arguments.")
        return iter(range(n))

    def backward(self, loss: Tensor, count: Any = None, *, retain_graph: bool = False) -> None:
        """Replaces `loss.backward()`. Afterwards each `p.grad` is the final, unscaled, global gradient, or None.

        `loss` is a mean over this share's samples. If it is a mean over something else, such as tokens or class
        weights, `count` is what it was divided by.
        """
        if self._group.size > 1 or self._stepper.can_hold:
            self._preparer.adopt_new_parameters()
        if self._autocast.emulates:
            with ProductsInFp32():
                self._stepper.backward(loss, count, retain_graph)
        else:
            self._stepper.backward(loss, count, retain_graph)

    def gather(self, x: _T, *, pad: float | None = None) -> _T:
        """Inside a loader's loop: per-sample results for the global batch, in its order, on every rank.

        `x` is a tensor, an array or a list with an entry for each sample, or a tuple, dict or dataclass of those.
        `pad` fills out tensors whose other dimensions differ by rank, such as padded sequences.
        """
        gathered: _T = results.gather(x, self._cursor.share, self._group, pad)
        return gathered

    def mean(self, value: Any, count: Any = None) -> Any:
        """The global mean of the ranks' means, weighted as in `backward`. It is the same on every rank."""
        return results.mean(value, results.weight_of(self._cursor.share, count), self._group)

    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the global gradient and return its norm. On a batch that ends no step, it clips nothing and gives 0."""
        if self._stepper.holds:
            return torch.zeros((), device=self._device)
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def autocast(self) -> AbstractContextManager[Any]:
        """The run's precision, for code outside a prepared model's `forward`."""
        return self._autocast()

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of the full weights on the CPU, under the plain model's keys. Call it on all ranks."""
        state = model.state_dict()
        copies: dict[int, Tensor] = {}
        # Tied weights stay one tensor.
        for name, value in model.state_dict(keep_vars=True).items():
            if isinstance(value, Tensor):
                if id(value) not in copies:
                    copies[id(value)] = value.detach().to("cpu", copy=True)
                state[name] = copies[id(value)]
        return state

    def print(self, *values: Any, **options: Any) -> None:
        """`print`, on rank 0 alone."""
        if self.is_main:
            builtins.print(*values, **{"flush": True, **options})

    def log(self, values: Mapping[str, Any]) -> None:
        """Print rank 0's values with the step, as one line of JSON. For a global value, pass it through `mean`."""
        if not isinstance(values, Mapping):
            raise SettingError(f"run.log got a {type(values).__name__}; use a dict, such as {{'loss': loss}}.")
        if self.is_main:
            self.print(json.dumps({"step": self.step, **values}, default=_as_json))


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
