"""`stream_frozen`: frozen weights stay in the CPU's memory, and each block's are copied to the device as it runs.

A block keeps only its inputs, and runs again in backward. So no graph holds on to a copy.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from potluck.hardware import transfer
from potluck.hardware.memory import in_cpu_memory
from potluck.parallel.memory.recompute import BuffersKept, Recomputed
from potluck.utils import quantized, tree
from potluck.utils.blocks import find_blocks
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.layer_cache import without_caches
from potluck.utils.patching import ForwardPatch


def frozen_by_block(model: nn.Module) -> dict[nn.Module, list[Tensor]]:
    """Each block's frozen weights that nothing else uses. A lone block is called repeatedly, so it stays."""
    uses, blocks, found = _uses(model), find_blocks(model), dict[nn.Module, list[Tensor]]()
    for block in blocks.values() if len(blocks) > 1 else ():
        own = _uses(block)
        found[block] = [p for p in block.parameters() if not p.requires_grad and own[id(p)] == uses[id(p)]]
    return {block: frozen for block, frozen in found.items() if frozen}


def frozen_tables(model: nn.Module) -> list[nn.Embedding]:
    """A language model's input embedding, of which a batch needs only a few rows, unless its output layer shares it."""
    uses, tables = _uses(model), list[nn.Embedding]()
    for module in model.modules():
        if _takes_the_batch(module):
            with contextlib.suppress(NotImplementedError):
                tables.append(module.get_input_embeddings())  # type: ignore[operator]
    plain = (table for table in dict.fromkeys(tables) if type(table) is nn.Embedding and table.max_norm is None)
    return [table for table in plain if not table.weight.requires_grad and uses[id(table.weight)] == 1]


def streamed_ids(model: nn.Module) -> frozenset[int]:
    in_blocks = (parameter for frozen in frozen_by_block(model).values() for parameter in frozen)
    return frozenset(map(id, [*in_blocks, *(table.weight for table in frozen_tables(model))]))


def stream(model: nn.Module, device: torch.device) -> None:
    loader = _BlockLoader(device)
    for block, frozen in frozen_by_block(model).items():
        if not _StreamedBlock.is_on(block):
            _StreamedBlock(block, frozen, loader)
    for table in frozen_tables(model):
        if not _LookedUpOnCpu.is_on(table):
            _LookedUpOnCpu(table, device)
    for module in model.modules() if device.type != "cpu" else ():
        if _takes_the_batch(module) and not _InputsOnDevice.is_on(module):
            _InputsOnDevice(module, device)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _takes_the_batch(module: nn.Module) -> bool:
    """It is one of Hugging Face's models."""
    return hasattr(type(module), "main_input_name") and hasattr(type(module), "get_input_embeddings")


class _BlockLoader:
    """While a block runs, it copies the one that came next last time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._following: dict[tuple[_StreamedBlock, bool], _StreamedBlock] = {}
        self._latest: tuple[_StreamedBlock, bool] | None = None
        self._ahead: tuple[_StreamedBlock, list[int], transfer.Upload] | None = None

    def load(self, block: "_StreamedBlock") -> list[Tensor]:
        now, ahead, self._ahead = (block, torch_compat.is_in_backward()), self._ahead, None
        if self._latest is not None:
            self._following[self._latest] = block
        # A load_state_dict may have come since.
        is_there = ahead is not None and ahead[0] is block and ahead[1] == block.versions()
        upload = ahead[2] if ahead is not None and is_there else None
        del ahead
        upload, self._latest = upload or self._start(block), now
        if (following := self._following.get(now)) is not None:
            self._ahead = following, following.versions(), self._start(following)
        return upload.wait()

    def _start(self, block: "_StreamedBlock") -> transfer.Upload:
        # A copy that an evaluation has asked for may be used in training.
        with torch.inference_mode(False):
            return transfer.Upload(block.tensors_on_cpu(self._device), self._device)


class _StreamedBlock(Recomputed):
    def __init__(self, block: nn.Module, frozen: list[Tensor], loader: _BlockLoader) -> None:
        super().__init__(block)
        self._loader = loader
        self._is_pinned = False
        ids = set(map(id, frozen))
        # By name, so that a copy of the model finds its own.
        self._names = [name for name, p in block.named_parameters(remove_duplicate=False) if id(p) in ids]

    def versions(self) -> list[int]:
        return [torch_compat.version_of(table[name]) for table, name in self._places()]

    def tensors_on_cpu(self, device: torch.device) -> list[Tensor]:
        frozen = [table[name] for table, name in self._places()]
        for parameter in [] if self._is_pinned or device.type == "cpu" else frozen:
            parameter.data = transfer.pinned(parameter.detach(), device)
            quantized.change_scales(parameter, lambda scale: transfer.pinned(scale, device))
        self._is_pinned = True
        return [tensor for parameter in frozen for tensor in (parameter.detach(), *quantized.scales_of(parameter))]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_thawed(table[name] for table, name in self._places())
        # Without an input that wants a gradient, the block would get no backward.
        anchor = next((p for p in self.module.parameters() if p.requires_grad), None)
        wanted = (leaf.requires_grad for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if not torch.is_grad_enabled() or (anchor is None and not any(wanted)):
            with self._on_device():
                return self.__wrapped__(*args, **kwargs)
        if (call := without_caches(args, kwargs)) is None:
            raise PotluckError(
                "stream_frozen runs each block again in backward, which it cannot do with a filled cache, as under "
                "prefix tuning. Turn it off, or generate under torch.no_grad()."
            )
        shapes: list[Any] = []

        def run(_: Tensor | None, *leaves: Any) -> tuple[Any, ...]:
            supply = iter(leaves)
            args, kwargs = tree.map_leaves(lambda _: next(supply), call)
            with self._on_device(), BuffersKept(self.module) if shapes else contextlib.nullcontext():
                result = self.__wrapped__(*args, **kwargs)
            shapes.append(result if not shapes else None)
            return tuple(tree.leaves(result))

        # Reentrant, since bitsandbytes keeps a weight in its graph, out of reach of the other kind's hooks.
        outputs = iter(checkpoint(run, anchor, *tree.leaves(call), use_reentrant=True))
        first, shapes[0] = shapes[0], None
        return tree.map_leaves(lambda _: next(outputs), first)

    def _places(self) -> list[tuple[dict[str, Any], str]]:
        parts = (name.rpartition(".") for name in self._names)
        return [(torch_compat.own_parameters(self.module.get_submodule(owner)), name) for owner, _, name in parts]

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        places, copies, own = self._places(), iter(self._loader.load(self)), vars(self.module)
        originals = [table[name] for table, name in places]
        # The block's own checkpointing would run it a third time, and without its weights.
        checkpoints = own.get("gradient_checkpointing")
        try:
            if checkpoints:
                own["gradient_checkpointing"] = False
            for table, name in places:
                table[name] = quantized.frozen_copy(table[name], lambda _: next(copies))
            yield
        finally:
            if checkpoints:
                own["gradient_checkpointing"] = checkpoints
            for (table, name), original in zip(places, originals, strict=True):
                table[name] = original


class _LookedUpOnCpu(ForwardPatch):
    def __init__(self, table: nn.Embedding, device: torch.device) -> None:
        super().__init__(table)
        self._device = device

    def __call__(self, input: Tensor) -> Tensor:
        _refuse_thawed(self.module.parameters())
        with in_cpu_memory():
            rows = self.__wrapped__(input.cpu())
        return transfer.Upload([rows], self._device).wait()[0]


class _InputsOnDevice(ForwardPatch):
    """`model.device` is that of the first weight, so scripts and `generate` may make their inputs on the CPU."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model)
        self._device = device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def move(leaf: Any) -> Any:
            return transfer.upload(leaf, self._device) if type(leaf) is Tensor and leaf.is_cpu else leaf

        args, kwargs = tree.map_leaves(move, (args, kwargs))
        return self.__wrapped__(*args, **kwargs)


def _refuse_thawed(parameters: Any) -> None:
    if any(parameter.requires_grad for parameter in parameters):
        raise PotluckError(
            "a weight was unfrozen after stream_frozen had left it in the CPU's memory. Unfreeze it before the model "
            "is prepared, or turn stream_frozen off."
        )
