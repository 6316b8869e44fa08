"""Sets aside what would differ between two runs without being a mistake, and keeps the script from saving."""

import dataclasses
import functools
import os
import zlib
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.utils.data import Dataset, Subset

from potluck.data import randomness
from potluck.data.loader import PreparedLoader

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
#: Fields through which torch, timm and transformers drop attention weights, paths and layers.
_RATES = ("dropout", "drop_prob", "layerdrop", "drop_path_prob")


def make_torch_deterministic() -> None:
    """Patched, not run under a mode, because activation checkpointing computes again outside any mode."""
    functional: Any = nn.functional
    for name in _DROPOUTS:
        setattr(functional, name, lambda input, *_, **__: input)
    torch.dropout = lambda input, *_, **__: input  # type: ignore[assignment, unused-ignore]
    attend, enter_autocast, save = functional.scaled_dot_product_attention, torch.autocast.__init__, torch.save

    def attend_without_dropout(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("dropout_p", None)
        return attend(*args[:4], *([0.0, *args[5:]] if len(args) > 4 else []), **kwargs)

    @functools.wraps(enter_autocast)
    def no_autocast(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> None:
        enter_autocast(self, device_type, dtype, False, cache_enabled)

    def save_nowhere(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(f, str | os.PathLike):
            save(obj, f, *args, **kwargs)

    functional.scaled_dot_product_attention = attend_without_dropout
    torch.autocast.__init__ = no_autocast  # type: ignore[method-assign]
    torch.save = save_nowhere
    safetensors.torch.save_file = lambda *_, **__: None


def make_model_deterministic(model: nn.Module) -> None:
    # TF32 rounds far more coarsely than the differences that are looked for.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    for module in model.modules():
        for name in (*_RATES, *(["p"] if type(module).__name__ == "StochasticDepth" else [])):
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)


class SeededSamples(Dataset[Any]):
    """A data set whose augmentation depends on the sample alone, not on which rank loads it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        with randomness.set_aside():
            randomness.seed_all(zlib.crc32(str(index.tolist() if hasattr(index, "tolist") else index).encode()))
            return self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)


def seed_loading(loader: PreparedLoader) -> None:
    inner = vars(loader._inner)
    if loader._is_stream:
        inner["collate_fn"] = dataclasses.replace(inner["collate_fn"], with_digest=True)
    elif type(loader.dataset) is Subset or not hasattr(loader.dataset, "__getitems__"):
        inner["dataset"] = SeededSamples(loader.dataset)
