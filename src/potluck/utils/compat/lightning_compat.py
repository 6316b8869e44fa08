"""Lightning's private names."""

from typing import Any


def checkpoint_connector(trainer: Any) -> Any:
    """It has `resume_start`, which reads a checkpoint, and `dump_checkpoint`."""
    return trainer._checkpoint_connector


def loaded_checkpoint(trainer: Any) -> Any:
    return trainer._checkpoint_connector._loaded_checkpoint


def loops_state(trainer: Any) -> Any:
    return trainer._checkpoint_connector._get_loops_state_dict()


def is_accumulating(trainer: Any) -> bool:
    """This batch ends no step."""
    return bool(trainer.fit_loop._should_accumulate())


def running_hook(module: Any) -> str:
    """The name of the module's hook that Lightning is calling, if any."""
    return module._current_fx_name or ""


def keep_samplers(trainer: Any) -> None:
    """Stop it from putting a DistributedSampler into each loader."""
    trainer._accelerator_connector.use_distributed_sampler = False


def stop_polling_for_sigterm(trainer: Any) -> None:
    """It broadcasts a flag from rank 0 at every step."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def moved_to_the_device(module: Any, batch: Any) -> Any:
    """A training batch, after the hooks that Lightning's loop passes it through."""
    batch = module._on_before_batch_transfer(module.trainer.precision_plugin.convert_input(batch), dataloader_idx=0)
    return module.trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def set_device(module: Any, device: Any) -> None:
    """What `module.device` says, without moving anything."""
    for part in module.modules():
        if "_device" in vars(part) and hasattr(type(part), "device"):
            part._device = device


def given_training_loaders(trainer: Any) -> list[Any]:
    """Those that were passed to `fit`. A module's own `train_dataloader` must not be called early."""
    return [trainer.fit_loop._data_source.instance]
