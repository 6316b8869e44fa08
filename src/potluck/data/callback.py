"""The hooks by which the parts of a run follow the script's loops."""

from typing import Any

from potluck.data.loader_pass import LoaderPass


class Callback:
    """Override the hooks that you need, and append the object to `LoopTracker.callbacks`. They run in that order."""

    def on_pass_start(self, loop: LoaderPass) -> None:
        """The script begins a loop over a prepared loader."""

    def on_batch_start(self, loop: LoaderPass) -> None:
        """A batch has been loaded, and the script has not seen it yet."""

    def on_batch_end(self, loop: LoaderPass) -> None:
        """The loop's body has ended, and the next batch is about to be loaded."""

    def on_pass_end(self, loop: LoaderPass) -> None:
        """The loop is over. Unless it `is_finished`, an exception may be unwinding, on this rank alone."""

    def on_epoch_end(self, was_last: bool) -> None:
        """The body of `run.epochs` has ended, and it trained."""

    def on_train_end(self, finished: bool) -> None:
        """`run.epochs` is over. Unless it `finished`, an exception may be unwinding, on this rank alone."""

    def on_save(self, label: str) -> None:
        """All ranks are about to take a checkpoint. The script may stop or start again afterwards.

        `label` names the call, for a collective.
        """

    def shared_state(self) -> Any:
        """What must be the same on all ranks, as plain values and tensors. A pool's newcomers get rank 0's."""

    def on_regroup(self, state: Any) -> None:
        """A pool's ranks have changed. `state` is rank 0's `shared_state`."""
