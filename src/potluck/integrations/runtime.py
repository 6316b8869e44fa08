"""A run's parts, for a training loop that another library owns."""

import copy
import dataclasses
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from potluck.config.process_info import CHECK_VARIABLE
from potluck.config.settings import Settings
from potluck.distributed import launcher_client
from potluck.integrations.process import ProcessContext, make_current, refuse_a_check, this_process_info
from potluck.integrations.whole_state import WholeState
from potluck.parallel import consistency
from potluck.parallel.memory.offload import offload
from potluck.training.ddp_backward import DDPStyleBackward
from potluck.training.runtime import Runtime
from potluck.utils.errors import SettingError
from potluck.utils.plain_model import uncompiled

_NEED_A_TORCH_MODEL = ("micro_batches", "offload_optimizer", "fused_loss", "stream_frozen", "pipeline")


@dataclass(frozen=True)
class LibraryProfile:
    name: str
    #: For each of Potluck's settings that this library handles itself, what to use there.
    instead: Mapping[str, str]
    #: Whether shares may follow the devices' speed. If not, they are equal unless the user sets them.
    follows_speed: bool = True
    #: It shows only its weights. So sync is local, and the device and the precision are its own affair.
    shows_gradients: bool = True
    can_be_checked: bool = False
    #: Its loop can go on when a pool's members change.
    is_elastic: bool = False
    #: A loader's `batch_size` is that of one share.
    is_batch_per_share: bool = False


class IntegrationRuntime(Runtime):
    """A `Runtime` without Potluck's own step and checkpoints. Settings that the library handles get a note."""

    _HAS_OWN_CHECKPOINTS = False

    def __init__(self, library: LibraryProfile, asked: Mapping[str, Any], cpu: bool = False) -> None:
        if not library.can_be_checked:
            refuse_a_check()
        imposed = {"precision": "fp32", "sync": "exact"} if CHECK_VARIABLE in os.environ else {}
        self._library, self._has_begun = library, False
        self._offloaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        info = this_process_info(cpu or not library.shows_gradients)
        super().__init__(asked, imposed, info if library.shows_gradients else dataclasses.replace(info, memory=None))
        if self.device.type == "xla":
            raise SettingError(f"{library.name} does not run on TPUs. Use potluck.Run there, or pass --cpu.")
        self.ddp, self.whole = DDPStyleBackward(self), WholeState(self)
        # Each library cuts its batches where its own loop allows, so the prepared loaders must not.
        self.pieces, self.micro_batches.count = copy.copy(self.micro_batches), 1
        #: For a loader of Accelerate's kind: that it must open its pass again, and how many batches it must repeat.
        self.batches_to_repeat: int | None = None
        self.show_the_ranks()

    def show_the_ranks(self) -> None:
        """To the libraries' functions that look them up."""
        self.process = make_current(ProcessContext(self.info, self.device, self.comm, self.notes, self))

    @property
    def places_weights(self) -> bool:
        """The model may be too large for the device, so the library must not move it there."""
        return self.selector.may_be_model_parallel or bool(self.resolved.main.stream_frozen)

    def add_model(self, model: nn.Module, moves: bool = True, others: Sequence[Any] = ()) -> None:
        """`others` are the loaders and optimizers that come with it."""
        self.whole.before_placing(uncompiled(model))
        self.preparer.prepare_model(model, others, moves)
        self.whole.after_placing(uncompiled(model))
        for optimizer in self.reducer.registry.optimizers if self.whole.is_divided else ():
            self.preparer.setup_optimizer(optimizer)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if not any(optimizer is known for known in self.reducer.registry.optimizers):
            consistency.require_same("optimizer", consistency.outline_optimizer(optimizer), self.comm)
            self.reducer.registry.optimizers.append(optimizer)
            if self.whole.is_divided:
                # Its parameters may have been replaced.
                self.preparer.setup_optimizer(optimizer)
            self.adopt_new_parameters()
            self.preparer.setup_optimizer(optimizer)
            if self.resolved.main.offload_optimizer and optimizer not in self._offloaded:
                self._offloaded.add(optimizer)
                offload(optimizer, lambda: self.reducer.strategy)

    def adopt_new_parameters(self) -> None:
        """Those that are in an optimizer and in no model."""
        groups = (group for optimizer in self.reducer.registry.optimizers for group in optimizer.param_groups)
        if new := [p for group in groups for p in group["params"] if p not in self.reducer.registry]:
            self.preparer.add_loose_parameters(new)

    def forget_models(self) -> None:
        self.reducer.flush_if_diverged("letting go of a model")
        self.reducer.forget()
        self.states.forget()
        self.micro_batches.models.clear()

    def say_it_cannot_resume(self, why: str) -> None:
        """Tells a pool's host that training has begun, and what to say if the members change."""
        if self.info.machine and self.comm.rank == 0 and not self._has_begun:
            self._has_begun = True
            launcher_client.report(launcher_client.TRAINING, why)

    def clip_grad_value(self, parameters: Tensor | Iterable[Tensor], limit: float) -> None:
        strategy = self.reducer.strategy
        if not strategy.is_model_parallel:
            nn.utils.clip_grad_value_(parameters, limit)
            return
        for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
            if (gradient := strategy.current(parameter).grad) is not None:
                strategy.local(gradient).clamp_(-limit, limit)

    def part_of_the_batch(self) -> float:
        """This rank's, of 1."""
        share = self.loop_tracker.share
        return 1 / self.comm.data_parallel_size if share is None else (share.whole or share).part

    def _is_batch_per_share(self) -> bool:
        return self._library.is_batch_per_share

    def _has_equal_shares(self) -> bool:
        return not self._library.follows_speed

    def _may_be_elastic(self) -> bool:
        """A library that starts alone takes itself for a plain process, and would never call the newcomers."""
        return self._library.is_elastic and self.info.world_size > 1

    def _adjust_settings(self, settings: Settings) -> Settings:
        library = self._library
        if settings.strategy in ("shard", "split") and not library.shows_gradients:
            raise SettingError(
                f"{library.name} keeps the whole model on each device, so it cannot {settings.strategy} it. "
                "Write the loop with potluck.Run, or use --strategy replicate."
            )
        if settings.strategy == "auto" and not library.shows_gradients:
            self.notes.once(f"strategy auto: replicate, the only one that {library.name} has.")
        unmet = () if library.shows_gradients else _NEED_A_TORCH_MODEL
        instead = {**dict.fromkeys(unmet, "a loop with potluck.Run"), **library.instead}
        for key, alternative in instead.items():
            if getattr(settings, key):
                self.notes.once(f"{key} is set aside under {library.name}. Use {alternative}.")
        changes: dict[str, Any] = dict.fromkeys([*instead, "checkpoint_every"])
        # The library has a progress bar of its own.
        changes["progress"] = bool(settings.progress) and "progress" not in instead
        if not library.shows_gradients:
            if settings.sync not in (None, "auto", "local"):
                self.notes.once(f"sync {settings.sync} is set aside: {library.name} has only local sync.")
            changes |= {"sync": "local", "precision": None, "strategy": None}
        return dataclasses.replace(settings, **changes)

    def _share_generators(self) -> None:
        """These libraries leave each rank its own random numbers."""

    def _add_checkpoint_callbacks(self, is_joiner: bool) -> None:
        """Checkpoints are the library's own."""
