"""sentence-transformers' Trainer: its samplers and its losses see the global batch, as in one process."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils import tree
from potluck.utils.compat import transformers_compat


class SentenceTrainerMixin:
    """It comes before that library's class, and Potluck's Trainer after it."""

    args: Any
    loss: Any
    _runtime: IntegrationRuntime
    _first_ranks: int
    _train_batch_size: int
    #: While the training loader is made: whether its sampler has been given the global batch's size.
    _samples_globally: bool | None = None
    _losses: "_GlobalLosses | None" = None

    def get_train_dataloader(self) -> Any:
        self.args.dataloader_drop_last = transformers_compat.drop_last_as_given(self.args)
        self._samples_globally = False
        try:
            loader = super().get_train_dataloader()  # type: ignore[misc]
            if self._samples_globally:
                loader.take_batches_as_global()
            return loader
        finally:
            self._samples_globally = None

    def get_batch_sampler(self, dataset: Any, batch_size: int, *args: Any, **options: Any) -> Any:
        """Its samplers keep duplicates and other data sets out of a batch, which must hold for the global one."""
        if self._samples_globally is not None:
            self._samples_globally, batch_size = True, self._train_batch_size * self._first_ranks
        return super().get_batch_sampler(dataset, batch_size, *args, **options)  # type: ignore[misc]

    def compute_loss(self, *args: Any, **options: Any) -> Any:
        if self._losses is None and self._runtime.comm.size > 1:
            self._losses = _GlobalLosses(self._runtime)
            for loss in self.loss.values() if isinstance(self.loss, dict) else [self.loss]:
                self._losses.adapt(loss)
        return super().compute_loss(*args, **options)  # type: ignore[misc]


class _GlobalLosses:
    def __init__(self, runtime: IntegrationRuntime) -> None:
        self._runtime = runtime
        #: One loss may call another, with what it has gathered.
        self._is_inside = False

    def adapt(self, whole: nn.Module) -> None:
        for loss in whole.modules():
            name, own = type(loss).__name__, vars(loss)
            if own.get("is_on_global_batch"):
                continue
            if hasattr(loss, "compute_loss_from_embeddings"):
                own["compute_loss_from_embeddings"] = self._around(loss, "compute_loss_from_embeddings", self._joining)
            elif name.startswith("CachedMultipleNegatives") and _takes(loss.calculate_loss, "with_backward"):
                own["calculate_loss"] = self._around(loss, "calculate_loss", self._joining_cached)
            else:
                if "gather_across_devices" in own:
                    self._warn(name, "Use MultipleNegativesRankingLoss, or its cached form.")
                continue
            # Its own gather needs equal shares.
            own.update(is_on_global_batch=True, gather_across_devices=False)

    def _around(self, loss: nn.Module, method: str, join: Callable[..., Any]) -> Callable[..., Any]:
        plain, name = getattr(loss, method), type(loss).__name__

        @functools.wraps(plain)
        def compute(*args: Any, **options: Any) -> Any:
            if self._is_inside or self._runtime.loop_tracker.share is None:
                return plain(*args, **options)
            if not self._runtime.reducer.method.global_gradients:
                self._runtime.notes.once(f"under local sync, {name} sees only each rank's share of a batch.")
                return plain(*args, **options)
            self._is_inside = True
            try:
                return join(name, plain, *args, **options)
            finally:
                self._is_inside = False

        return compute

    def _joining(self, name: str, plain: Callable[..., Any], *args: Any, **options: Any) -> Any:
        share = self._runtime.loop_tracker.share
        assert share is not None
        tensors = [leaf for leaf in tree.leaves((args, options)) if isinstance(leaf, Tensor)]
        if any(tensor.dim() not in (1, 2) or len(tensor) != max(share.size, 1) for tensor in tensors):
            self._warn(name, "Its embeddings are not one vector a sample.")
            return plain(*args, **options)
        joined = iter(self._gather(tensors))
        args, options = tree.map_leaves(
            lambda leaf: next(joined) if isinstance(leaf, Tensor) else leaf, (args, options)
        )
        return plain(*args, **options)

    def _joining_cached(
        self, name: str, plain: Callable[..., Any], reps: list[list[Tensor]], labels: Any = None, **options: Any
    ) -> Any:
        """It leaves gradients on the embeddings, and backward later runs the model again to pass them on."""
        share = self._runtime.loop_tracker.share
        assert share is not None
        # With their graph, so that the step knows that gradients pass between the ranks.
        columns = [column.detach().requires_grad_() for column in self._gather(list(map(torch.cat, reps)))]
        loss = plain([[column] for column in columns], labels, **options)
        start = sum(share.sizes[: share.rank])
        for pieces, column in zip(reps, columns, strict=True):
            if column.grad is not None:
                # The step weighs this rank's gradient by its share, and these rows' is already all that it should be.
                own = column.grad[start : start + share.size] / share.part if share.size else 0 * column.grad[:1]
                for piece, gradient in zip(pieces, own.split(list(map(len, pieces))), strict=True):
                    piece.grad = gradient
        return loss

    def _gather(self, tensors: list[Tensor]) -> list[Tensor]:
        joined = self._runtime.gather(dict(enumerate(tensors)), None)
        return [tensor.as_subclass(Tensor) for tensor in joined.values()]

    def _warn(self, name: str, more: str) -> None:
        self._runtime.notes.warn(f"{name} may not see the whole batch, so its result is not one device's. {more}")


def _takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters
