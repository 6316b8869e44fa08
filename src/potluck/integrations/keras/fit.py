"""One call of `model.fit` on one of a pool's ranks."""

import itertools
import secrets
from pathlib import Path
from typing import Any

import keras
import torch

from potluck.data import fingerprint, randomness
from potluck.data.loader_pass import LoaderPass, LoaderPosition
from potluck.data.shares import Share, cut, span
from potluck.integrations.elastic import LibraryElasticCallback
from potluck.integrations.keras.weights import Weights, as_tensor
from potluck.integrations.runtime import IntegrationRuntime, LibraryProfile
from potluck.utils.compat import keras_compat

_LIBRARY = LibraryProfile(
    "potluck.keras",
    {
        "accumulate": "the optimizer's gradient_accumulation_steps",
        "activation_checkpointing": "keras.remat",
        "checkpoint_dir": "keras.callbacks.ModelCheckpoint",
        "log_to": "keras.callbacks.CSVLogger or TensorBoard",
        "progress": "fit(verbose=...)",
    },
    shows_gradients=False,
)
_FILE = "fit.pt"


def connect() -> IntegrationRuntime:
    """Also makes the ranks shuffle alike."""
    runtime = IntegrationRuntime(_LIBRARY, {})
    seed, states = runtime.process.from_rank("a seed", [secrets.randbits(31), randomness.get_states()])
    randomness.set_states(states)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if tf.compat.v1.random.get_seed(None)[0] is None:
            tf.random.set_seed(seed)
    else:
        keras_compat.keep_torch_backend_local()
    return runtime


class PooledFit:
    def __init__(self, model: Any, runtime: IntegrationRuntime, steps: int | None, epochs: int) -> None:
        self.is_validating = False
        self._model = model
        self._runtime = runtime
        self._steps, self._epochs = steps, epochs
        self._weights: Weights | None = None
        self._loop: LoaderPass | None = None
        self._epoch = self._batch = self._skips = 0
        self._logs: Any = {}
        self._elastic = LibraryElasticCallback(runtime, self._save)
        with self._elastic.saved() as folder:
            self._saved = None if folder is None else torch.load(folder / _FILE, weights_only=True)
        if self._saved is not None:
            # Even if nothing is left, since a model may need a batch before it can take its weights.
            keras_compat.set_initial_epoch(model, min(self._saved["epoch"], epochs - 1))
            self._skips = self._saved["batch"]
            runtime.notes.once(f"going on from batch {self._skips} of epoch {self._saved['epoch']}.")
        # A `fit` that failed may have left its stand-in there.
        earlier = getattr(model.train_function, "__self__", None)
        self._train: Any = earlier._train if isinstance(earlier, PooledFit) else model.train_function
        model.train_function = self._train_on
        keras_compat.replace_epoch_logs(model, self._shared_logs)

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._batch = epoch, 0
        self._loop = LoaderPass("fit", LoaderPosition({}, []), self._steps, self._runtime.loop_tracker.moment)
        self._runtime.loop_tracker.begin(self._loop)

    def end(self) -> None:
        model = self._model
        model.train_function = self._train
        keras_compat.set_initial_epoch(model, None)
        keras_compat.replace_epoch_logs(model, None)
        self._epoch, self._batch = self._epochs, 0
        self._elastic.training_ended()

    def _train_on(self, batches: Any) -> Any:
        """TensorFlow's backend passes the epoch's iterator, and torch's the next batches."""
        if not (batches := list(itertools.islice(batches, self._model.steps_per_execution))):
            raise StopIteration
        if self._weights is None:
            is_done = self._saved is not None and self._saved["epoch"] >= self._epochs
            self._weights = self._begin(batches[0])
            if is_done:
                self._model.stop_training = True
                return self._logs
        for batch in batches:
            if self._skips:
                self._skips, self._batch = self._skips - 1, self._batch + 1
            else:
                self._step(batch)
        return self._logs

    def _step(self, batch: Any) -> None:
        runtime, loop, weights = self._runtime, self._loop, self._weights
        assert loop is not None and weights is not None
        if self._elastic.is_wanted:
            with weights.shown():
                runtime.reducer.flush("a change of members", complete=True)
            self._elastic.leave_if_wanted()
        size = next(len(leaf) for leaf in keras.tree.flatten(batch) if leaf is not None)
        share = Share(cut(size, runtime.context.proportions.current), runtime.comm.rank)
        own = keras.tree.map_structure(lambda t: None if t is None else t[span(share.sizes, share.rank)], batch)
        runtime.loop_tracker.advance(loop, share)
        runtime.loop_tracker.on_backward()

        def train() -> None:
            self._logs, self._batch = self._train([own]), self._batch + 1

        if runtime.comm.size == 1:
            train()
        else:
            if not runtime.reducer.method.has_diverged:
                # Local sync must see the weights while all ranks have the same, and Keras updates within its step.
                with weights.shown():
                    runtime.reducer.backward_and_sync(lambda: None, 0, 0.0, overlap=False)
            with weights.shown():
                runtime.reducer.backward_and_sync(train, 0, share.size, overlap=False)
        for hook in runtime.loop_tracker.hooks("on_batch_end"):
            hook(loop)
        self._elastic.step_ended()

    def _begin(self, batch: Any) -> Weights:
        model, runtime = self._model, self._runtime
        keras_compat.build(model, batch)
        if self._saved is not None:
            saved, self._saved = self._saved["weights"] + self._saved["optimizer"], None
            for variable, value in zip([*model.weights, *model.optimizer.variables], saved, strict=True):
                variable.assign(value.numpy())
        # Labels, where there are any, since augmentation leaves them alone.
        labels = keras.ops.convert_to_numpy([leaf for leaf in keras.tree.flatten(batch) if leaf is not None][-1])
        main, *others = runtime.comm.all_gather_json("the first batch", fingerprint.digest(labels))
        if not all(fingerprint.agree(main, theirs) for theirs in others):
            runtime.notes.once(
                "the ranks' batches differ, so an epoch may repeat or miss samples. Give every machine the same "
                "data, and call keras.utils.set_random_seed before it is shuffled."
            )
        return Weights(model, runtime)

    def _shared_logs(self, logs: Any) -> Any:
        """The ranks agree on the weights and on the epoch's figures, so that callbacks decide alike."""
        model, runtime = self._model, self._runtime
        ends_epoch, is_validation = logs is self._logs or not logs, self.is_validating
        logs, self.is_validating = keras_compat.epoch_logs(model, logs), False
        if not ends_epoch and not is_validation:
            # A callback's own `evaluate`, which other ranks need not call.
            return logs
        loop, self._loop = self._loop, None
        samples = 1 if loop is None else loop.own_samples
        if loop is not None and self._weights is not None:
            loop.is_finished, self._epoch, self._batch = True, self._epoch + 1, 0
            with self._weights.shown():
                runtime.loop_tracker.end(loop)
                self._weights.average_statistics(samples)
        return runtime.mean(keras.tree.map_structure(keras.ops.convert_to_numpy, dict(logs)), samples)

    def _save(self, folder: Path) -> None:
        is_over = self._steps is not None and self._batch >= self._steps
        state = {"epoch": self._epoch + is_over, "batch": 0 if is_over else self._batch}
        values = {"weights": self._model.weights, "optimizer": self._model.optimizer.variables}
        torch.save(state | {name: list(map(as_tensor, each)) for name, each in values.items()}, folder / _FILE)
