"""What Lightning does by itself to a model, its gradients and its metrics, redone for a sharded or split one."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils.compat import torch_compat


def adapt(module: Any, plugin: Any, runtime: IntegrationRuntime) -> None:
    """Once the module is placed. `plugin` is the precision plugin, which clips."""
    strategy = runtime.reducer.strategy

    def parameters_of(optimizer: Optimizer) -> list[Any]:
        return [parameter for group in optimizer.param_groups for parameter in group["params"]]

    plugin.clip_grad_by_norm = lambda optimizer, clip_val: strategy.clip_grad_norm(
        parameters_of(optimizer), clip_val, 2
    )
    plugin.clip_grad_by_value = lambda optimizer, clip_val: runtime.clip_grad_value(parameters_of(optimizer), clip_val)
    # Lightning casts the module at each `fit` or `predict`, and this one has been cast.
    plugin.convert_module = lambda other: other if other is module else type(plugin).convert_module(plugin, other)
    for metric in (part for part in module.modules() if hasattr(type(part), "metric_state")):
        # The ranks of one replica have seen the same samples.
        if strategy.data_parallel_group.size == 1:
            metric.distributed_available_fn = _is_not_available
        elif strategy.places_layers:
            metric.process_group = strategy.data_parallel_group.cpu_group


def as_forward(module: Any, step: Callable[[], Any]) -> Any:
    """FSDP gathers the weights outside the blocks when the module is called, and Lightning calls only its step."""
    patched, hooks = vars(module).get("forward"), torch_compat.forward_hooks(module)

    def put_back() -> None:
        vars(module).pop("forward", None)
        if patched is not None:
            module.forward = patched

    def run() -> Any:
        put_back()
        # The step may call the module too, which must not let go of those weights.
        set_aside = [(table, dict(table)) for table in hooks]
        for table in hooks:
            for key in [key for key, hook in table.items() if _is_fsdps(hook)]:
                del table[key]
        try:
            return step()
        finally:
            for table, entries in set_aside:
                table.clear()
                table.update(entries)

    module.forward = run
    try:
        return module()
    finally:
        put_back()


def _is_fsdps(hook: Any) -> bool:
    return type(getattr(hook, "__self__", None)).__module__.startswith("torch.distributed.fsdp")


def _is_not_available() -> bool:
    return False
