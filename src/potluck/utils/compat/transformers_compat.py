"""The private names of Hugging Face's transformers."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

#: The methods of `Trainer` that Potluck's subclass overrides or inherits and calls, and an attribute that it sets.
TRAINER_MEMBERS = (
    "_finalize_training",
    "_get_num_items_in_batch",
    "_get_output_dir",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_maybe_log_save_evaluate",
    "_move_model_to_device",
    "_run_epoch",
    "_save",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "_save_scaler",
    "_train_batch_size",
)


def use_one_gpu(arguments: Any) -> None:
    """Trainer would otherwise spread each batch over all the GPUs that it sees."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def steps_since_log(trainer: Any) -> int:
    return int(trainer.state.global_step - trainer._globalstep_last_logged)


def mark_logged(trainer: Any) -> None:
    trainer._globalstep_last_logged = trainer.state.global_step


def add_to_total_loss(trainer: Any, loss: float) -> None:
    trainer._total_loss_scalar += loss


def learning_rate(trainer: Any) -> Any:
    return trainer._get_learning_rate()


def was_loaded(parameter: Any) -> bool:
    """Whether `from_pretrained` has set it. An adapter that came later was not."""
    return bool(vars(parameter).get("_is_hf_initialized"))


def has_model_for(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping


@contextlib.contextmanager
def skipping_batches_with(skip: Callable[[Any, int], Any]) -> Iterator[None]:
    """Before Trainer had `get_resumed_dataloader`, it called Accelerate's function, which needs its own loader."""
    module: Any = sys.modules["transformers.trainer"]
    if hasattr(module.Trainer, "get_resumed_dataloader"):
        yield
        return
    earlier, module.skip_first_batches = module.skip_first_batches, skip
    try:
        yield
    finally:
        module.skip_first_batches = earlier


def remember_drop_last(arguments_class: Any) -> None:
    """sentence-transformers turns `dataloader_drop_last` on for several ranks, after this class's own set-up."""
    plain = arguments_class.__post_init__

    @functools.wraps(plain)
    def set_up(arguments: Any) -> None:
        arguments._drop_last_as_given = arguments.dataloader_drop_last
        plain(arguments)

    arguments_class.__post_init__ = set_up


def drop_last_as_given(arguments: Any) -> bool:
    return bool(getattr(arguments, "_drop_last_as_given", arguments.dataloader_drop_last))
