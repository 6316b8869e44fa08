"""Under a launcher, gives an unchanged script Potluck's Trainer, underneath whichever subclass it makes."""

import functools
from types import ModuleType
from typing import Any

from potluck.config.process_info import find_process_info
from potluck.utils.compat import transformers_compat
from potluck.utils.log import Notes
from potluck.utils.optional import MissingLibraryError, require

_notes = functools.cache(Notes)


def patch_trainer(module: ModuleType) -> None:
    """`module` is `transformers.trainer`."""
    stock = module.Trainer

    def new(kind: type, *args: Any, **options: Any) -> Any:
        if find_process_info().command_line.get("stock_trainer"):
            return object.__new__(kind)
        notes = _notes(find_process_info().local_rank == 0)
        given = (*args, *options.values())
        arguments = next((each for each in given if isinstance(each, module.TrainingArguments)), None)
        if obstacle := _obstacle(kind, stock, arguments):
            notes.once(f"this {kind.__name__} stays on Accelerate: {obstacle}")
            return object.__new__(kind)
        from potluck.integrations.transformers import trainer

        notes.once(f"this {kind.__name__} runs on Potluck. To leave it on Accelerate, pass --stock-trainer.")
        mixed = trainer.Trainer if kind is stock else trainer.joined(kind, trainer.Trainer)
        return mixed.__new__(mixed)

    stock.__new__ = staticmethod(new)
    transformers_compat.remember_drop_last(module.TrainingArguments)


def _obstacle(kind: type, stock: type, arguments: Any) -> str | None:
    try:
        for name in ("transformers", "accelerate"):
            require(name, "Potluck's Trainer", name)
    except MissingLibraryError as error:
        return str(error)
    if kind.create_accelerator_and_postprocess is not stock.create_accelerator_and_postprocess:  # type: ignore[attr-defined]
        return "it makes an Accelerator of its own."
    for name in ("deepspeed", "fsdp", "parallelism_config"):
        if getattr(arguments, name, None):
            return f"its arguments ask for {name}."
    if getattr(arguments, "train_sampling_strategy", None) == "batch_rebalance":
        return "its arguments ask for batch_rebalance."
    if getattr(arguments, "num_generations", None):
        return "it compares groups of generations, which it finds by counting on equal shares."
    return None
