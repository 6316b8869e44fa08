"""The callback that puts `model.fit` in a pool."""

from typing import TYPE_CHECKING, Any

import keras

from potluck.config.process_info import find_process_info
from potluck.integrations.keras.devices import has_other_processes
from potluck.utils.errors import SettingError

if TYPE_CHECKING:
    from potluck.integrations.keras.fit import PooledFit


class PoolCallback(keras.callbacks.Callback):
    """Each rank trains on its share of every batch, and the ranks merge their weights by local sync.

    Give all ranks the same data. `batch_size` is the global batch. In a single process this does nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        if keras.backend.backend() not in ("tensorflow", "torch"):
            raise SettingError(
                f"PoolCallback does not run on Keras's {keras.backend.backend()} backend. "
                "Set KERAS_BACKEND to tensorflow or torch."
            )
        self._fit: PooledFit | None = None
        self._runtime = None
        if has_other_processes():
            from potluck.integrations.keras.fit import connect

            # Now, since `fit` sets up its shuffling before it calls a callback.
            self._runtime = connect()

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which should be the one to write files."""
        return find_process_info().rank == 0

    def on_train_begin(self, logs: Any = None) -> None:
        if self._runtime is not None:
            from potluck.integrations.keras.fit import PooledFit

            self._fit = PooledFit(self.model, self._runtime, self.params.get("steps"), self.params["epochs"])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.begin_epoch(epoch)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.is_validating = True

    def on_train_end(self, logs: Any = None) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.end()
