"""A copy of the models' buffers, so that a step which is run again does not update them twice."""

from collections.abc import Iterable

from torch import Tensor, nn

from potluck.utils.compat import torch_compat

#: A larger one is taken to be constant unless its version says otherwise. BatchNorm's kernels change no version.
_SMALL = 1 << 16


class BufferCopies:
    def __init__(self) -> None:
        self._kept: dict[tuple[nn.Module, str], tuple[Tensor, int, Tensor]] = {}

    def take(self, models: Iterable[nn.Module]) -> None:
        earlier, self._kept = self._kept, {}
        for module in (module for model in models for module in model.modules()):
            for name, buffer in module.named_buffers(recurse=False):
                kept, version = earlier.get((module, name)), torch_compat.version_of(buffer)
                if kept is None or kept[0] is not buffer or kept[1] != version or buffer.numel() <= _SMALL:
                    kept = buffer, version, buffer.detach().clone()
                self._kept[module, name] = kept

    def put_back(self) -> None:
        for (module, name), (buffer, _, values) in self._kept.items():
            # Through `data`, since a retained graph may hold it.
            buffer.data.copy_(values)
            setattr(module, name, buffer)
