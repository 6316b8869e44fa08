"""MirroredStrategy with one device's result.

Keras counts every replica's mean loss the same, which is wrong when a batch does not divide evenly, and it clips
each replica's gradient before the sum. Both are put right, for this strategy alone.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from potluck.utils.compat import keras_compat

#: Each replica runs on a thread of its own. `part` is its part of the batch, in the graph `graph`.
_replica = threading.local()


class ExactMirroredStrategy(tf.distribute.MirroredStrategy):
    def __init__(self, devices: list[str]) -> None:
        _correct_keras()
        # NCCL refuses logical devices, and Windows has none.
        has_nccl = sys.platform == "linux" and len(devices) <= len(tf.config.get_visible_devices("GPU"))
        super().__init__(devices, None if has_nccl else tf.distribute.ReductionToOneDevice())
        self._compiled: dict[Any, Any] = {}

    def run(self, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        shares = (
            self.experimental_local_results(leaf) for leaf in tf.nest.flatten((args, kwargs)) if _is_per_replica(leaf)
        )
        share = next((share for share in shares if tf.is_tensor(share[0]) and share[0].shape.rank), None)
        if share is None:
            return super().run(fn, args, kwargs, options)
        sizes = tf.cast(tf.stack([tf.shape(tensor)[0] for tensor in share]), tf.float64)
        if hasattr(fn, "python_function"):
            if fn not in self._compiled:
                self._compiled[fn] = tf.function(_knowing_its_part(fn.python_function))
            step = self._compiled[fn]
        else:
            step = _knowing_its_part(fn)
        return super().run(step, (sizes / tf.reduce_sum(sizes), *args), kwargs, options)


def _is_per_replica(value: Any) -> bool:
    return isinstance(value, tf.types.experimental.distributed.PerReplica)


def _knowing_its_part(fn: Callable[..., Any]) -> Callable[..., Any]:
    def step(parts: Any, *args: Any, **kwargs: Any) -> Any:
        _replica.part = parts[tf.distribute.get_replica_context().replica_id_in_sync_group]
        _replica.graph = tf.compat.v1.get_default_graph()
        try:
            return fn(*args, **kwargs)
        finally:
            _replica.graph = None

    return step


def _own_part(like: Any) -> Any:
    """None in a nested `tf.function`, which all replicas share."""
    is_known = getattr(_replica, "graph", None) is tf.compat.v1.get_default_graph()
    return tf.cast(_replica.part, like.dtype) if is_known else None


@functools.cache
def _correct_keras() -> None:
    losses = keras_compat.loss_module()
    scale, unscale = losses.scale_loss_for_distribution, losses.unscale_loss_for_distribution

    def scale_by_part(loss: Any) -> Any:
        return scale(loss) if (part := _own_part(loss)) is None else tf.math.multiply_no_nan(loss, part)

    def unscale_by_part(loss: Any) -> Any:
        return unscale(loss) if (part := _own_part(loss)) is None else tf.math.divide_no_nan(loss, part)

    def clip_the_sum(clip: Callable[..., Any], optimizer: Any, gradients: list[Any]) -> Any:
        context = tf.distribute.get_replica_context()
        clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
        if not clips or context is None or not isinstance(context.strategy, ExactMirroredStrategy):
            return clip(optimizer, gradients)
        totals = context.all_reduce(tf.distribute.ReduceOp.SUM, list(gradients))
        # The optimizer sums them again.
        return [_divided(gradient, context.num_replicas_in_sync) for gradient in clip(optimizer, totals)]

    losses.scale_loss_for_distribution, losses.unscale_loss_for_distribution = scale_by_part, unscale_by_part
    keras_compat.wrap_clipping(lambda clip: lambda optimizer, gradients: clip_the_sum(clip, optimizer, gradients))


def _divided(gradient: Any, count: int) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values / count, gradient.indices, gradient.dense_shape)
    return gradient / count
