"""Makes `self.log` give the whole batch's values, on which all ranks then take the same decisions."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils.compat import lightning_compat

#: In these hooks Lightning logs each step by default, and in all others each epoch.
_BY_STEP = (
    *("training_step", "on_train_batch_start", "on_train_batch_end", "on_before_backward", "on_after_backward"),
    *("backward", "on_before_optimizer_step", "on_before_zero_grad", "optimizer_step", "optimizer_zero_grad"),
)


class SharedLog:
    """Stands in for `module.log`. A value for each step stays this rank's, which saves a round trip a step."""

    def __init__(self, module: Any, runtime: IntegrationRuntime) -> None:
        self._module = module
        self._runtime = runtime

    def __call__(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        module, share = self._module, self._runtime.loop_tracker.share
        hook = lightning_compat.running_hook(module)
        by_step = options.get("on_step")
        by_step = hook in _BY_STEP if by_step is None else by_step
        if not options.get("rank_zero_only") and (not by_step or self._is_monitored(name)):
            options["sync_dist"] = True
        if share is not None and share.whole is not None:
            # Lightning would count the whole batch for each of its micro-batches.
            options.setdefault("batch_size", share.size)
        if share is not None and share.size == 0 and (hook.endswith("_step") or "_batch_" in hook):
            options["batch_size"] = 0
            if getattr(options.get("reduce_fx"), "__name__", options.get("reduce_fx")) == "sum":
                value = value * 0
        type(module).log(module, name, value, *args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, "log")

    def _is_monitored(self, name: str) -> bool:
        trainer = self._module.trainer
        monitors = [*trainer.callbacks, *trainer.lr_scheduler_configs]
        return any(getattr(each, "monitor", None) in (name, f"{name}_epoch", f"{name}_step") for each in monitors)


@contextlib.contextmanager
def metrics_untouched(module: Any) -> Iterator[None]:
    """For a step on a filler, which torchmetrics would count as a sample."""
    metrics = [part for part in module.modules() if hasattr(type(part), "metric_state")]
    states = [copy.deepcopy(metric.metric_state) for metric in metrics]
    yield
    for metric, state in zip(metrics, states, strict=True):
        for name, value in state.items():
            setattr(metric, name, value)
