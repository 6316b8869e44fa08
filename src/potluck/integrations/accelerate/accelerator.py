"""`Accelerator`: its arguments, backward and the collectives."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from potluck.config import settings
from potluck.integrations.accelerate import arguments, operations, stock
from potluck.integrations.accelerate.loader import LoaderOptions
from potluck.integrations.accelerate.metrics import gather_real_samples
from potluck.integrations.accelerate.options import (
    DataLoaderConfiguration,
    GradientAccumulationPlugin,
    ProjectConfiguration,
)
from potluck.integrations.accelerate.preparing import PrepareMixin
from potluck.integrations.accelerate.state import AcceleratorState
from potluck.integrations.runtime import IntegrationRuntime, LibraryProfile
from potluck.parallel import consistency
from potluck.utils.compat import torch_compat
from potluck.utils.errors import SettingError

_CANNOT_RESUME = (
    "an Accelerator's loop cannot go on with other machines. Start again from its last save_state, or write the loop "
    "with potluck.Run, which can."
)
_IN_PIECES = (
    "with micro_batches, the loop's body runs once for each piece of a batch, and each loss counts by its samples. "
    "Prepare the scheduler, and count a step only if accelerator.sync_gradients."
)


class Accelerator(PrepareMixin):
    """Accelerate's class of that name, with its arguments and its meanings. The command line overrules them."""

    _LIBRARY = LibraryProfile(
        "potluck.accelerate",
        {"checkpoint_dir": "save_state and load_state"},
        follows_speed=False,
        is_batch_per_share=True,
    )
    #: No sample is repeated to fill a last batch, and BatchNorm sees the global one.
    _IS_EXACT = False
    #: Scripts look at these to tell which engine runs.
    is_fsdp2 = False
    parallelism_config = torch_device_mesh = None

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        *,
        rng_types: Sequence[Any] | None = None,
        log_with: Any = None,
        project_dir: Any = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[Any] | None = None,
        dynamo_backend: Any = None,
        **others: Any,
    ) -> None:
        arguments.refuse_all(others)
        configuration = arguments.loader_configuration(dataloader_config, split_batches)
        plugin = gradient_accumulation_plugin or GradientAccumulationPlugin(gradient_accumulation_steps)
        if gradient_accumulation_plugin is not None and gradient_accumulation_steps != 1:
            raise SettingError("gradient_accumulation_steps and its plugin exclude each other. Pass one.")
        self._shares_buffers = arguments.shares_buffers(kwargs_handlers or ()) and not self._IS_EXACT
        cpu = cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
        steps = (
            plugin.num_steps
            if gradient_accumulation_plugin
            else arguments.steps_from_launcher(gradient_accumulation_steps)
        )
        runtime = IntegrationRuntime(
            self._LIBRARY, arguments.as_settings(mixed_precision, 1 if steps is None else steps), cpu
        )
        runtime.reducer.keeps_norms_apart = not self._IS_EXACT
        project = project_config or ProjectConfiguration()
        if project.project_dir is None:
            project.set_directories(project_dir)
        loader_options = LoaderOptions(runtime, configuration, [], list(rng_types or ["generator"]), self._IS_EXACT)
        super().__init__(loader_options, plugin, project, log_with, dynamo_backend)
        self.device_placement = device_placement
        self.step_scheduler_with_optimizer = step_scheduler_with_optimizer
        self.state = AcceleratorState()
        self._is_triggered = self._is_in_no_sync = False
        #: By autograd's numbering. As under DistributedDataParallel, a loss from inside `no_sync` does not sync later.
        self._made_in_no_sync = range(0)
        if not self._IS_EXACT:
            stock.show_the_ranks(cpu)
            if runtime.pieces.count > 1:
                runtime.notes.once(_IN_PIECES)

    @property
    def sync_gradients(self) -> bool:
        return self.gradient_state.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self.gradient_state.sync_gradients = value

    @property
    def gradient_accumulation_steps(self) -> int:
        return self.gradient_state.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, steps: int) -> None:
        self.gradient_state.num_steps = settings.whole_number("gradient_accumulation_steps", steps)

    @property
    def even_batches(self) -> bool:
        return self.dataloader_config.even_batches

    @even_batches.setter
    def even_batches(self, value: bool) -> None:
        self.dataloader_config.even_batches = value

    @property
    def mixed_precision(self) -> str:
        """What really runs on this rank."""
        return "no" if self._runtime.resolved.precision == "fp32" else self._runtime.resolved.precision

    @property
    def native_amp(self) -> bool:
        return self.mixed_precision != "no"

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return any(optimizer.step_was_skipped for optimizer in self._stateful.optimizers)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """The loss is divided by `gradient_accumulation_steps`. Outside `no_sync`, gradients become the ranks' mean."""
        runtime, steps = self._runtime, self.gradient_accumulation_steps
        node = loss.grad_fn if self._made_in_no_sync else None
        was_made_in_no_sync = node is not None and torch_compat.sequence_number_of(node) in self._made_in_no_sync
        if syncs := not (self._is_in_no_sync or was_made_in_no_sync):
            self._made_in_no_sync = range(0)
        if self._looks_left:
            self._take_back_what_trains(loss)
        if self.use_distributed:
            runtime.adopt_new_parameters()
        if not self._IS_EXACT:
            runtime.say_it_cannot_resume(_CANNOT_RESUME)
        loss = loss / steps if steps > 1 else loss
        self.gradient_state.has_unused_pieces = self.gradient_state.is_inside_a_batch
        runtime.ddp.backward(loss, self._own_part(), syncs, lambda weighted: weighted.backward(**kwargs))
        if (
            syncs
            and self.use_distributed
            and self._shares_buffers
            and runtime.reducer.method.is_exact
            and not runtime.whole.is_divided
        ):
            consistency.copy_from_main([*_stored_buffers(self._models)], runtime.comm)

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Wrap a batch's forward, backward and step. Only every `gradient_accumulation_steps`-th syncs and steps."""
        state = self.gradient_state
        share = self._runtime.loop_tracker.share if state.in_dataloader else None
        if share is None or share.begins_batch:
            self.step = 0 if state.sync_with_dataloader and state.end_of_dataloader else self.step + 1
        state.sync_gradients = self.step % state.num_steps == 0
        syncs = state.sync_gradients or state.plugin_kwargs["sync_each_batch"]
        with contextlib.nullcontext() if syncs else self.no_sync():
            yield

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module | None = None) -> Iterator[None]:
        """Return a context in which `backward` leaves the gradients on this rank."""
        earlier, self._is_in_no_sync = self._is_in_no_sync, True
        start = self._made_in_no_sync.start if self._made_in_no_sync else torch_compat.next_sequence_number()
        try:
            yield
        finally:
            self._is_in_no_sync, self._made_in_no_sync = earlier, range(start, torch_compat.next_sequence_number())

    @contextlib.contextmanager
    def trigger_sync_in_backward(self, model: nn.Module | None = None) -> Iterator[None]:
        """Return a context in which `backward` syncs, even inside `no_sync`."""
        earlier, self._is_in_no_sync, self._made_in_no_sync = self._is_in_no_sync, False, range(0)
        try:
            yield
        finally:
            self._is_in_no_sync = earlier

    def autocast(self, autocast_handler: Any = None) -> contextlib.AbstractContextManager[Any]:
        """Return a context with the run's precision, or with none if `autocast_handler` is not enabled."""
        if autocast_handler is not None and not autocast_handler.enabled:
            return torch.autocast(self.device.type, enabled=False)
        return self._runtime.autocast()

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Gradients are never left scaled, so this only completes a sync that is due."""
        if self.sync_gradients:
            self._runtime.ddp.sync_pending(self._own_part())

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip the synced gradients of `parameters` to `max_norm`, and return their norm before that."""
        if self.gradient_state.is_inside_a_batch:
            return torch.zeros((), device=self.device)
        self.unscale_gradients()
        return self._runtime.reducer.strategy.clip_grad_norm(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        """Clip each value of the synced gradients of `parameters` to within `clip_value` of zero."""
        if not self.gradient_state.is_inside_a_batch:
            self.unscale_gradients()
            self._runtime.clip_grad_value(parameters, clip_value)

    gather = staticmethod(operations.gather)
    pad_across_processes = staticmethod(operations.pad_across_processes)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Return the ranks' `sum` or `mean` of a nested value, times `scale`."""
        return operations.reduce(tensor, reduction, scale)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """`gather`, without the samples that fill up a loader's last batch."""
        return gather_real_samples(input_data, self.gradient_state.active_dataloader, use_gather_object)

    def set_trigger(self) -> None:
        """Make the next `check_trigger` true on all ranks."""
        self._is_triggered = True

    def check_trigger(self) -> bool:
        """Whether any rank has called `set_trigger` since the last check."""
        mine, self._is_triggered = self._is_triggered, False
        return any(self._runtime.comm.all_gather_json("check_trigger", mine))


def _stored_buffers(models: list[nn.Module]) -> Iterator[Tensor]:
    """Through `data`, because a retained graph may hold them."""
    for module in (module for model in models for module in model.modules()):
        for name, buffer in module.named_buffers(recurse=False):
            if torch_compat.is_persistent(module, name):
                yield buffer.data
