"""Keras's private names. All of `keras.src` is private."""

from collections.abc import Callable
from typing import Any


def keep_torch_backend_local() -> None:
    """On finding a process group, it would sum gradients and metrics over it at every step."""
    from keras.src.backend.torch import trainer

    # Keras 3.13 knows nothing of process groups.
    if hasattr(trainer, "DistributedDataParallel"):
        own = getattr(trainer, "TorchTrainer", None) or trainer.Trainer
        own._initialize_ddp = lambda model: None
        own.get_metrics_result = own.__base__.get_metrics_result


def loss_module() -> Any:
    """It has `scale_loss_for_distribution` and `unscale_loss_for_distribution`."""
    from keras.src.losses import loss

    return loss


def wrap_clipping(wrap: Callable[[Any], Any]) -> None:
    """`wrap` gets the method by which TensorFlow's optimizers clip their gradients, and returns another."""
    from keras.src.backend.tensorflow.optimizer import TFOptimizer

    TFOptimizer._clip_gradients = wrap(TFOptimizer._clip_gradients)


def set_initial_epoch(model: Any, epoch: int | None) -> None:
    model._initial_epoch = epoch


def build(model: Any, batch: Any) -> None:
    """The model, its metrics and its optimizer, without a step."""
    model._symbolic_build(data_batch=batch)


def epoch_logs(model: Any, logs: Any) -> Any:
    """Keras calls this after an epoch's last batch, and so before validation and any callback."""
    return type(model)._get_metrics_result_or_logs(model, logs)


def replace_epoch_logs(model: Any, replacement: Callable[[Any], Any] | None) -> None:
    """None puts Keras's own back."""
    if replacement is None:
        del model._get_metrics_result_or_logs
    else:
        model._get_metrics_result_or_logs = replacement


def all_layers(model: Any) -> Any:
    return model._flatten_layers()


def own_untrained_variables(layer: Any) -> Any:
    return layer._non_trainable_variables
