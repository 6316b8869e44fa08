"""Which process this is, and what only some processes do."""

import builtins
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from potluck.integrations import process
from potluck.integrations.accelerate import absent
from potluck.integrations.accelerate.options import DistributedType
from potluck.utils.errors import SettingError

_Function = Callable[..., Any]
_KINDS = {"cuda": DistributedType.MULTI_GPU, "xpu": DistributedType.MULTI_XPU}


class PartialState:
    """All instances describe the same process. The first one connects to the other ranks."""

    #: Shapes are always checked, so this changes nothing.
    debug = False

    def __init__(self, cpu: bool = False, **group_options: Any) -> None:
        process.current(cpu)

    @property
    def device(self) -> torch.device:
        return process.current().device

    @property
    def num_processes(self) -> int:
        """Under `split`, the ranks of one replica count as one process, which has one batch."""
        comm = process.current().comm
        return comm.shown_size // comm.ranks_per_share

    @property
    def process_index(self) -> int:
        comm = process.current().comm
        return comm.shown_rank // comm.ranks_per_share

    @property
    def local_process_index(self) -> int:
        return process.current().info.local_rank

    @property
    def is_main_process(self) -> bool:
        return process.current().comm.shown_rank == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        comm = process.current().comm
        return comm.shown_rank == comm.shown_size - 1

    @property
    def use_distributed(self) -> bool:
        return process.current().comm.shown_size > 1

    @property
    def distributed_type(self) -> DistributedType:
        return _KINDS.get(self.device.type, DistributedType.MULTI_CPU) if self.use_distributed else DistributedType.NO

    def wait_for_everyone(self) -> None:
        """After local steps, it also gives all ranks the same weights."""
        here = process.current()
        if here.runtime is not None:
            here.runtime.reducer.flush_if_diverged("wait_for_everyone")
        here.comm.all_gather_bytes("wait_for_everyone")

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that rank 0 passes before the others."""
        return self._first_if(self.is_main_process)

    def local_main_process_first(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that each machine's first process passes before its others."""
        return self._first_if(self.is_local_main_process)

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """This rank's run of the items. With `apply_padding`, the last item is repeated to make all equally long."""
        yield inputs if self.num_processes == 1 else self._own_items(inputs, apply_padding)

    def on_main_process(self, function: _Function) -> _Function:
        """Decorate it, so that it runs only on rank 0."""
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: _Function) -> _Function:
        """Decorate `function`, so that it runs only on each machine's first process."""
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: _Function) -> _Function:
        """Decorate `function`, so that it runs only on the last rank."""
        return _only_if(self.is_last_process, function)

    def on_process(self, function: _Function | None = None, process_index: int | None = None) -> _Function:
        """Decorate `function`, so that it runs only on rank `process_index`."""
        return _only_if(process_index == self.process_index or not self.use_distributed, function)

    def on_local_process(self, function: _Function | None = None, local_process_index: int | None = None) -> _Function:
        """Decorate `function`, so that it runs only on each machine's process `local_process_index`."""
        return _only_if(local_process_index == self.local_process_index or not self.use_distributed, function)

    def print(self, *values: Any, **options: Any) -> None:
        """Call `print` with these arguments, on each machine's first process."""
        if self.is_local_main_process:
            builtins.print(*values, **options)

    def destroy_process_group(self, group: Any = None) -> None:
        """The run's own group is closed when the script ends."""
        if group is not None:
            torch.distributed.destroy_process_group(group)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}: {self.distributed_type.value}, process {self.process_index} of "
            f"{self.num_processes} (local {self.local_process_index}) on {self.device}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        owner = f"potluck.accelerate.{type(self).__name__}"
        raise AttributeError(absent.explain(name, owner, "use potluck.Run, or Accelerate itself"))

    @contextlib.contextmanager
    def _first_if(self, goes_first: bool) -> Iterator[None]:
        if not goes_first:
            self.wait_for_everyone()
        yield
        if goes_first:
            self.wait_for_everyone()

    def _own_items(self, inputs: Any, pads: bool) -> Any:
        if isinstance(inputs, Mapping):
            if len({len(value) for value in inputs.values()}) > 1:
                raise SettingError("split_between_processes got a dict whose values differ in length. Make them equal.")
            return {key: self._own_items(value, pads) for key, value in inputs.items()}
        each, spare = divmod(len(inputs), self.num_processes)
        start = self.process_index * each + min(self.process_index, spare)
        indices = list(range(start, start + each + (self.process_index < spare)))
        indices += [len(inputs) - 1] * (pads and 0 < spare <= self.process_index)
        if isinstance(inputs, Tensor):
            return inputs[indices].to(self.device) if pads else inputs[indices]
        if hasattr(inputs, "select"):
            return inputs.select(indices)
        if hasattr(inputs, "shape"):
            return inputs[indices]
        return (tuple if isinstance(inputs, tuple) else list)(inputs[index] for index in indices)


class AcceleratorState(PartialState):
    #: Scripts look at these to tell which engine runs.
    deepspeed_plugin = fsdp_plugin = parallelism_config = None

    def __init__(self, mixed_precision: str | None = None, cpu: bool = False) -> None:
        if mixed_precision is not None:
            raise SettingError("AcceleratorState sets no precision. Pass mixed_precision to Accelerator.")
        super().__init__(cpu)

    @property
    def mixed_precision(self) -> str:
        """What really runs on this rank."""
        runtime = process.current().runtime
        return "no" if runtime is None or runtime.resolved.precision == "fp32" else runtime.resolved.precision


def _only_if(holds: bool, function: _Function | None) -> _Function:
    if function is None:
        return functools.partial(_only_if, holds)
    return function if holds else functools.wraps(function)(lambda *args, **kwargs: None)
