"""Hugging Face's Trainer with Potluck's accelerator in place of Accelerate's."""

import contextlib
import functools
import inspect
import json
import os
import signal
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import accelerate.state
import torch
import transformers
from torch import Tensor

from potluck.distributed.stop_signal import Interrupted, Stopped
from potluck.integrations.accelerate import absent, stock
from potluck.integrations.accelerate.loader import AccelerateLoader
from potluck.integrations.accelerate.options import DataLoaderConfiguration, GradientAccumulationPlugin
from potluck.integrations.accelerate.skipping import skip_first_batches
from potluck.integrations.elastic import LibraryElasticCallback
from potluck.integrations.file_broadcast import broadcast_files
from potluck.integrations.interruption import Interruption
from potluck.integrations.transformers import pieces
from potluck.integrations.transformers.checkpoints import RANKS, STATE, CheckpointingTrainer
from potluck.integrations.transformers.logs import LateLogs
from potluck.integrations.transformers.members import TrainerMembers
from potluck.integrations.transformers.sentences import SentenceTrainerMixin
from potluck.integrations.transformers.weighting import TrainerAccelerator, WeightingTrainer
from potluck.parallel import consistency
from potluck.utils.compat import transformers_compat
from potluck.utils.errors import PotluckError, SettingError

# TrainingArguments asks Accelerate which rank it is, before there is a Trainer.
stock.patch_state(accelerate.state)


class Trainer(WeightingTrainer, CheckpointingTrainer):
    """`transformers.Trainer`, with its arguments, hooks and checkpoints."""

    #: For `potluck check`: another run's batch size for each rank, and its number of ranks.
    _batch_to_keep: tuple[int, int] | None = None

    def __new__(cls, *_: Any, **__: Any) -> "Trainer":
        kind: Any = cls
        bases = [base.__module__.partition(".")[0] for base in cls.__mro__]
        is_for_sentences = "sentence_transformers" in bases and not issubclass(cls, SentenceTrainerMixin)
        made: Trainer = object.__new__(joined(SentenceTrainerMixin, kind) if is_for_sentences else cls)
        return made

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        for name in ("deepspeed", "fsdp", "parallelism_config"):
            if getattr(args, name):
                absent.refuse(name, "potluck.transformers.Trainer")
        if args.train_sampling_strategy == "batch_rebalance":
            raise SettingError("batch_rebalance deals batches itself, as Potluck does. Use group_by_length or random.")
        options = args.accelerator_config.to_dict()
        accumulation = dict(options.pop("gradient_accumulation_kwargs", None) or {})
        if args.gradient_accumulation_steps == 1:
            args.gradient_accumulation_steps = accumulation.get("num_steps", 1)
        fields = DataLoaderConfiguration.__dataclass_fields__.keys() & options.keys()
        self.accelerator = TrainerAccelerator(
            mixed_precision=None if args.mixed_precision == "no" else args.mixed_precision,
            cpu=args.device.type == "cpu",
            dataloader_config=DataLoaderConfiguration(
                **{key: options[key] for key in fields}, data_seed=args.data_seed
            ),
            gradient_accumulation_plugin=GradientAccumulationPlugin(**{**accumulation, "num_steps": 1}),
            dynamo_backend=args.torch_compile_backend,
        )
        self._runtime = self.accelerator._runtime
        if args.world_size != self._runtime.comm.shown_size:
            raise PotluckError(
                f"TrainingArguments sees {args.world_size} of the run's {self._runtime.comm.shown_size} ranks. "
                "Import potluck.transformers before making it."
            )
        transformers_compat.use_one_gpu(args)
        gather = self.accelerator.gather_for_metrics
        self.gather_function = functools.partial(gather, use_gather_object=args.eval_use_gather_object)
        self.is_deepspeed_enabled = self.is_fsdp_enabled = False
        self._coming = deque()
        self._first_ranks = self._runtime.comm.data_parallel_size
        self._elastic: LibraryElasticCallback | None = None
        self._late_logs = LateLogs(self, self._runtime)
        self._members = TrainerMembers(self, self._runtime) if self._runtime.comm.is_elastic else None
        self._interruption = Interruption(self._runtime)
        self._saved_step: int | None = None
        # Around a subclass's own methods, which need not call these classes'. A search comes here for each trial.
        own = type(self)
        self.__dict__.update(
            training_step=functools.partial(self._weighted_step, own.training_step.__get__(self)),
            compute_loss=self._counting_own_labels()(own.compute_loss.__get__(self)),
            _load_best_model=functools.partial(self._load_best_on_main, own._load_best_model.__get__(self)),
        )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        runtime = self._runtime
        self._saved_step = None
        self._elastic = elastic = LibraryElasticCallback(runtime, self._save_alone)
        if self._members is not None:
            elastic.regroup_with(self._members.regrouper, self.model, self._save_for_a_newcomer)
        self.add_callback(
            between_steps := _BetweenSteps(elastic, lambda: bool(self._members and self._members.can_change))
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self.remove_callback, between_steps)
            if (saved_folder := stack.enter_context(elastic.saved())) is not None:
                folder: str | None = str(saved_folder)
                self._first_ranks = json.loads((saved_folder / RANKS).read_text())
                state = json.loads((saved_folder / STATE).read_text())
                # The script may derive its batch size from the number of ranks, which has changed.
                self._train_batch_size = state["train_batch_size"]
                if not runtime.comm.is_loading:
                    runtime.notes.once(f"going on from step {state['global_step']}.")
            else:
                folder = stack.enter_context(
                    broadcast_files(runtime.process, self._to_resume_from(resume_from_checkpoint))
                )
                as_given = self._train_batch_size, runtime.comm.data_parallel_size
                self._train_batch_size, self._first_ranks = self._batch_to_keep or as_given
            stack.enter_context(self._interruption.listening())
            try:
                output = super().train(folder, *args, **kwargs)
            except Stopped as stopped:
                if stopped.code != 128 + signal.SIGINT:
                    raise
                raise Interrupted(stopped.message) from None
        if runtime.whole.is_divided:
            runtime.reducer.strategy.show_trained_weights(self.model)
        elif self.args.load_best_model_at_end and runtime.info.spans_machines:
            consistency.copy_from_main([*self.model.parameters(), *self.model.buffers()], runtime.comm)
        return output

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if isinstance(dataloader, AccelerateLoader):
            dataloader.is_for_training = True
            self._choose_strategy(dataloader)
            self._collate_in_pieces(dataloader)
            dataloader.keep_global_batch_of(self._first_ranks)
        if self._members is not None:
            self._members.train_on(dataloader)
        return super().set_initial_training_values(args, dataloader)

    def _choose_strategy(self, loader: AccelerateLoader) -> None:
        """Before the steps are counted: under `split`, a replica takes one batch, not one for each of its ranks."""
        runtime, comm = self._runtime, self._runtime.comm
        self.accelerator._loaders_seen, before = [loader.plain], comm.data_parallel_size
        runtime.selector.options_for(self.model, [loader.plain], list(filter(None, [self.optimizer])), None, None)
        if self._first_ranks == before and not (runtime.has_restarted or self._batch_to_keep):
            self._first_ranks = comm.data_parallel_size

    def _collate_in_pieces(self, loader: AccelerateLoader) -> None:
        if (count := self._runtime.pieces.count) == 1:
            return
        if isinstance(self, SentenceTrainerMixin) or loader.is_ready_made:
            why = "its batches come ready made" if loader.is_ready_made else "its losses compare a batch's samples"
            self._runtime.notes.once(f"micro_batches is set aside under this {type(self).__name__}: {why}.")
        else:
            loader.collate_with(pieces.CollateInPieces(loader.plain.collate_fn, count))

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args)) // self._runtime.comm.ranks_per_share

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer sums them over the ranks."""
        return int(super().floating_point_ops(inputs) * self._runtime.reducer.strategy.loss_factor)

    def _move_model_to_device(self, *args: Any, **kwargs: Any) -> None:
        if not self._runtime.places_weights:
            super()._move_model_to_device(*args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return skip_first_batches(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self._runtime.planned_steps = self.state.max_steps
        if self._elastic is not None and (self._elastic.is_wanted or self._runtime.comm.lost):
            self._late_logs.write()
            self._elastic.leave_if_wanted()
        draw = functools.partial(self._draw_step, epoch_iterator, num_batches, device)
        return draw() if self._members is None else self._members.begin_step(draw)

    def _weighted_step(
        self, step: Callable[..., Tensor], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        once = functools.partial(self._weighted_batch, step, model)
        return (
            once(inputs, num_items_in_batch)
            if self._members is None
            else self._members.run_batch(once, inputs, num_items_in_batch)
        )

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        if self._elastic is not None:
            self._elastic.checkpoint_saved()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._elastic is not None and self._elastic.had_ended:
            self.control.should_training_stop = True
        else:
            with transformers_compat.skipping_batches_with(self.get_resumed_dataloader):
                super()._run_epoch(*args, **kwargs)

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        named = inspect.signature(super()._maybe_log_save_evaluate).bind(tr_loss, grad_norm, *args, **kwargs).arguments
        if self._members is not None:
            self._members.unlogged_loss = tr_loss
        self._late_logs.step_ended(tr_loss, grad_norm, named["start_time"], named.get("learning_rate"))
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)
        self._stop_if_asked(named["trial"])

    def _stop_if_asked(self, trial: Any) -> None:
        if not self._interruption.is_agreed:
            return
        self._late_logs.write()
        if (step := self.state.global_step) != self._saved_step:
            self._save_checkpoint(self.model, trial)
            self.callback_handler.on_save(self.args, self.state, self.control)
        path = os.path.join(self._get_output_dir(trial), f"checkpoint-{step}")
        self._interruption.stop(step, path, "call train(resume_from_checkpoint=True)")

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._late_logs.write()
        # Before the best model is loaded, or a late change would be merged into it.
        self._runtime.reducer.flush("the end of training", complete=True)
        self._interruption.agree()
        self._stop_if_asked(kwargs.get("trial", args[0] if args else None))
        return super()._finalize_training(*args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, likewise."""


@functools.cache
def joined(*bases: type) -> Any:
    """A class of these bases, under the name of the script's own."""
    own = next(base for base in bases if issubclass(base, transformers.Trainer))
    members = {"__module__": own.__module__, "__doc__": own.__doc__}
    return types.new_class(own.__name__, bases, exec_body=lambda body: body.update(members))


class _BetweenSteps(transformers.TrainerCallback):
    def __init__(self, elastic: LibraryElasticCallback, can_regroup: Callable[[], bool]) -> None:
        self._elastic = elastic
        self._can_regroup = can_regroup

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._elastic.step_ended(self._can_regroup())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._elastic.training_ended()
