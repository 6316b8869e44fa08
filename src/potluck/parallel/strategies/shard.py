"""Strategy `shard`: FSDP2. Each rank keeps some rows of every weight, and a block is whole only while it runs."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from potluck.distributed import p2p
from potluck.distributed.communicator import Communicator
from potluck.hardware import memory, placement
from potluck.parallel.strategies import shard_misuse
from potluck.parallel.strategies.base import PrepareOptions
from potluck.parallel.strategies.model_parallel import ModelParallelStrategy
from potluck.parallel.strategies.recast import recast_in_backward
from potluck.parallel.strategies.shard_units import shard_units
from potluck.utils import quantized, tree
from potluck.utils.compat import torch_compat
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes


class ShardStrategy(ModelParallelStrategy):
    name = "shard"
    shards_weights = True
    sums_in_backward = True

    def __init__(self, comm: Communicator, device: torch.device, notes: Notes, replicas: int) -> None:
        super().__init__(comm, device, notes, replicas)
        if any(kind == "mps" for kind in comm.all_gather_json("sharding", device.type)):
            raise PotluckError("PyTorch's FSDP does not run on Apple GPUs. Use --strategy split, or --cpu.")
        self._mesh = DeviceMesh.from_group(
            self.model_parallel_group.device_group or self.model_parallel_group.cpu_group, device.type
        )
        #: By the old parameter's id. It is kept, without its values, so that the id stays its own.
        self._successors: dict[int, tuple[Tensor, Tensor]] = {}
        self._used: set[int] = set()
        self.contributes = True

    def setup_module(self, model: nn.Module, options: PrepareOptions) -> dict[int, Tensor]:
        for name, module in model.named_modules():
            if getattr(module, "sparse", False) is True:
                raise PotluckError(f"{name} has sparse gradients, which cannot be sharded. Build it with sparse=False.")
        placement.move_buffers(model, self.device, options.dtype)
        # FSDP cuts along the first dimension, which a scalar lacks.
        scalars = {parameter for parameter in model.parameters() if not parameter.dim()}
        placement.move_parameters(scalars, self.device, options.dtype)
        memory.count_as_on_device([*scalars, *model.buffers()])
        recast_in_backward(model)
        replaced: dict[int, Tensor] = {}
        for name, module in shard_units(model).items():
            replaced |= self._shard(name, module, scalars, options.dtype)
        shard_misuse.guard(model, self.notes)
        for module in model.modules():
            module.register_load_state_dict_pre_hook(self._take_own_rows)
        if hasattr(model, "peft_config"):
            # PEFT's `generate` goes past the prepared model.
            register_fsdp_forward_method(model, "generate")
        return replaced

    def _take_own_rows(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """So that `load_state_dict` takes whole weights."""
        for name, like in module.named_parameters(prefix.removesuffix("."), recurse=False, remove_duplicate=False):
            whole = state.get(name)
            if (
                self.divides(like)
                and isinstance(whole, Tensor)
                and not self.divides(whole)
                and whole.shape == like.shape
            ):
                state[name] = self.as_parameter_like(like, self.local_part(like, whole.detach()))

    def _shard(
        self, name: str, module: Any, ignored: set[nn.Parameter], dtype: torch.dtype | None
    ) -> dict[int, Tensor]:
        olds = {key: p for key, p in module.named_parameters() if p not in ignored and not isinstance(p, DTensor)}
        placement.move_parameters(olds.values(), self.device, dtype)
        if len(dtypes := {old.dtype for old in olds.values() if old.requires_grad}) > 1:
            raise PotluckError(
                f"{name or 'the model'} trains weights of several dtypes ({', '.join(sorted(map(str, dtypes)))}), "
                "which cannot be sharded together. Pass dtype=torch.float32 to run.prepare."
            )
        for key, old in olds.items():
            if quantized.is_quantized(old):
                _keep_scales(module.get_submodule(key.rpartition(".")[0]), old)
            old.grad, old.data = None, old.data.contiguous()
        module.register_forward_hook(_without_views)
        # The root too: while it is whole, `model.zero_grad()` and `model.parameters()` would miss its shards.
        fully_shard(module, mesh=self._mesh, reshard_after_forward=True, ignored_params=ignored)
        news = {key: module.get_parameter(key) for key in olds}
        for key, old in olds.items():
            old.data = old.new_empty(0)
            self._successors[id(old)] = old, news[key]
        if news:
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            module.set_custom_all_gather(exchange := _FsdpCollectives(self, name or "the model"))
            module.set_custom_reduce_scatter(exchange)
            torch_compat.reduce_unused_parameters(module)
            self._watch_use(module, news)
            _gather_first_outside_inference(module)
        return {id(old): news[key] for key, old in olds.items()}

    def _watch_use(self, module: nn.Module, shards: dict[str, Tensor]) -> None:
        """FSDP gives an unused parameter zeros, where plain PyTorch gives None. Only a whole one shows its use."""
        unwatched = dict(shards)

        def watch(*_: Any) -> None:
            for key in [key for key, shard in unwatched.items() if shard.requires_grad]:
                number = id(unwatched.pop(key))
                module.get_parameter(key).register_post_accumulate_grad_hook(self._noting(number))

        module.register_forward_pre_hook(watch)

    def _noting(self, number: int) -> Callable[[Tensor], None]:
        return lambda _: self._used.add(number) if self.contributes else None

    def used(self, parameter: Tensor) -> bool:
        was_used = id(parameter) in self._used
        self._used.discard(id(parameter))
        return was_used if self.divides(parameter) else parameter.grad is not None

    def local_gradient(self, parameter: Tensor, whole: Tensor) -> Tensor | None:
        self._used.add(id(parameter))
        return super().local_gradient(parameter, whole)

    def prepare_loss(self, loss: Tensor, count: Any) -> Tensor:
        if isinstance(loss, DTensor):
            raise PotluckError(
                "this loss uses sharded weights outside the model's forward, so each rank would count only its own "
                "part. For a penalty on the weights, use the optimizer's weight_decay, or --strategy replicate."
            )
        return loss

    def backward(self, run_backward: Callable[[], object], contributes: bool) -> None:
        self.contributes = contributes
        try:
            run_backward()
        finally:
            self.contributes = True

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        super().setup_optimizer(optimizer)
        for group in optimizer.param_groups:
            for position, old in enumerate(group["params"]):
                new = group["params"][position] = self.current(old)
                if new is not old and old in optimizer.state:
                    optimizer.state[new] = self.local_state(new, optimizer.state.pop(old), on_cpu=False)
            self._choose_kernels(optimizer, group)

    def _choose_kernels(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """One kernel cannot take sharded and whole tensors together. foreach is a GPU's default."""
        if not any(map(self.divides, group["params"])):
            return
        is_mixed = any(parameter.dim() and not self.divides(parameter) for parameter in group["params"])
        lacks_fused = not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
        for flag in ("foreach", "fused"):
            if flag in group and (is_mixed or (flag == "fused" and lacks_fused)):
                if group[flag] and is_mixed:
                    self.notes.once(
                        f"{flag}=True is set aside for an optimizer's group that holds both sharded and whole weights. "
                        "To keep it, give the weights that are outside the model a group of their own."
                    )
                elif group[flag]:
                    self.notes.once(f"fused=True is set aside: {type(optimizer).__name__} cannot fuse sharded weights.")
                # None would choose foreach again; and with only `fused` False, torch would not choose it.
                group[flag] = False if is_mixed else None

    def current(self, parameter: Tensor) -> Tensor:
        return self._successors.get(id(parameter), (None, parameter))[1]

    def divides(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    def local(self, tensor: Tensor) -> Tensor:
        return torch_compat.local_shard(tensor) if isinstance(tensor, DTensor) else tensor

    def local_part(self, like: Tensor, whole: Tensor) -> Tensor:
        rows = self._rows_each(like)
        return whole[self.model_parallel_group.rank * rows :][:rows]

    def as_parameter_like(self, like: Any, piece: Tensor) -> Tensor:
        piece = piece.to(self.device, copy=True)
        return DTensor.from_local(piece, self._mesh, like.placements, shape=like.shape, stride=like.stride())

    def gather_full(self, like: Tensor, piece: Tensor | None) -> Tensor:
        assert piece is not None
        rows = torch.zeros(
            self.model_parallel_group.size, self._rows_each(like), *piece.shape[1:], dtype=piece.dtype, device="cpu"
        )
        rows[self.model_parallel_group.rank, : len(piece)] = piece.detach().cpu()
        p2p.all_gather(self.model_parallel_group, rows)
        return rows.flatten(0, 1)[: len(like)]

    def gather_full_state(self, parameter: Any, state: dict[str, Any]) -> dict[str, Any]:
        def whole(value: Any) -> Any:
            if isinstance(value, DTensor) and (value.placements, value.shape) != (
                parameter.placements,
                parameter.shape,
            ):
                return value.full_tensor().cpu()
            return (
                self.gather_full(parameter, self.local(value)) if isinstance(value, Tensor) and value.dim() else value
            )

        return {name: whole(value) for name, value in state.items()}

    def local_state(self, parameter: Tensor, whole: dict[str, Any], on_cpu: bool) -> dict[str, Any]:
        def own(value: Any) -> Any:
            if not self.divides(parameter) or not isinstance(value, Tensor) or not value.dim():
                return value
            if value.shape != parameter.shape:
                return DTensor.from_local(value.to(self.device), self._mesh, [Replicate()])
            piece = self.local_part(parameter, value)
            return piece.clone() if on_cpu else self.as_parameter_like(parameter, piece)

        return {name: own(value) for name, value in whole.items()}

    def _rows_each(self, like: Tensor) -> int:
        return -(-len(like) // self.model_parallel_group.size)


class _FsdpCollectives:
    """One block's all-gather and reduce-scatter, for FSDP. Through Potluck's group they work on any backend and any
    mix of devices, and ranks that reach different blocks are told so."""

    def __init__(self, strategy: ShardStrategy, name: str) -> None:
        self._strategy = strategy
        self._name = name if len(name) <= 20 else f"{zlib.crc32(name.encode()):08x}..{name[-10:]}"

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, op: Any = None, **_: Any) -> None:
        strategy, model_parallel_group = self._strategy, self._strategy.model_parallel_group
        if op is None:
            strategy.comm.all_gather_bytes(f"gathering {self._name}")
            p2p.all_gather(model_parallel_group, output_tensor.view(model_parallel_group.size, -1))
            return
        strategy.comm.all_gather_bytes(f"{input_tensor.numel()} gradients of {self._name}")
        if not strategy.contributes:
            # Not multiplied by zero: the mean of nothing is NaN.
            input_tensor.zero_()
        p2p.reduce_scatter(model_parallel_group, output_tensor, input_tensor.view(model_parallel_group.size, -1))


def _keep_scales(layer: nn.Module, weight: Tensor) -> None:
    """Only a 4-bit weight's packed values are sharded. bitsandbytes finds the scales on the layer."""
    state = vars(layer)["quant_state"] = vars(weight)["quant_state"]
    memory.count_as_on_device(quantized.scales_of(weight))

    def add_scales(_: nn.Module, entries: dict[str, Any], prefix: str, __: Any) -> None:
        entries.update({f"{prefix}weight.{key}": value for key, value in state.as_dict(packed=True).items()})

    layer.register_state_dict_post_hook(add_scales)


def _gather_first_outside_inference(module: Any) -> None:
    """FSDP keeps the tensors of its first gather, and could never train with ones made under `inference_mode`."""

    def gather(*_: Any) -> None:
        hook.remove()
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                module.unshard()

    hook = module.register_forward_pre_hook(gather, prepend=True)


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook by which FSDP gathers the block again for backward."""

    def own(leaf: Any) -> Any:
        return leaf.clone() if type(leaf) is Tensor and leaf.requires_grad and torch_compat.is_view(leaf) else leaf

    return tree.map_leaves(own, output)
