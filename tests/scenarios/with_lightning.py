"""Uses of Lightning, as functions of a maker of strategies. All run in float64."""

import copy
import os
import signal
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from support import churn
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from scenarios.parts import batches, mlp, samples, sgd, squared_error
from scenarios.pipelined import adapted


class Net(lightning.LightningModule):
    def __init__(self, *middle):
        super().__init__()
        self.layers, self.seen = mlp(*middle), torchmetrics.SumMetric()

    def training_step(self, batch):
        loss = squared_error(self.layers, batch)
        self.log("train", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.seen.update(len(batch[0]))
        self.log_dict({"loss": squared_error(self.layers, batch), "seen": self.seen})
        self.log("rows", float(len(batch[0])), reduce_fx="sum")

    def predict_step(self, batch):
        return self.layers(batch[0])

    def on_train_batch_end(self, outputs, batch, number):
        if (number + 1) % self.trainer.accumulate_grad_batches == 0:
            churn.after_step(self.global_step)

    def configure_optimizers(self):
        optimizer = sgd(self)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"}]


def trainer_with(strategy, **options):
    lightning.seed_everything(0, verbose=False)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(strategy=strategy(), **{"precision": "64-true", "max_epochs": 2} | quiet | options)


def outcome(trainer):
    runtime, module = getattr(trainer.strategy, "_made", None), trainer.lightning_module
    return (
        copy.deepcopy(dict(module.state_dict() if runtime is None else runtime.whole.weights(module, copy=True))),
        dict(trainer.callback_metrics),
        trainer.global_step,
    )


def uneven_batches_with_accumulation_and_batch_norm(strategy):
    trainer = trainer_with(strategy, accumulate_grad_batches=2, gradient_clip_val=0.7, val_check_interval=2)
    trainer.fit(model := Net(nn.BatchNorm1d(6)), batches(42, 8, shuffle=True), batches(9, 4))
    results = outcome(trainer)
    return results, trainer.validate(model, batches(13, 6), verbose=False), trainer.predict(model, batches(7, 4))


def a_plateau_and_early_stopping(strategy):
    class Watched(Net):
        def training_step(self, batch):
            self.log("train", loss := squared_error(self.layers, batch), on_step=True, on_epoch=True)
            return loss

        def configure_optimizers(self):
            optimizer = sgd(self)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.02)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "train_epoch"}}

    trainer = trainer_with(strategy, max_epochs=30, callbacks=[EarlyStopping("loss", min_delta=0.003)])
    trainer.fit(Watched(), batches(25, 8, shuffle=True), batches(9, 4))
    assert trainer.current_epoch < 30
    return outcome(trainer)[0], trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]


def a_stream(strategy):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(samples(19))

    trainer = trainer_with(strategy)
    trainer.fit(Net(), DataLoader(Stream(), 6), DataLoader(Stream(), 9))
    return outcome(trainer)


def a_gan_and_new_loaders_each_epoch(strategy):
    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.maker, self.critic, self.automatic_optimization = mlp(), nn.Linear(2, 1), False

        def training_step(self, batch):
            for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward(
                        sign * (self.critic(self.maker(batch[0])) - self.critic(batch[1])).tanh().mean()
                    )
                    optimizer.step()

        def train_dataloader(self):
            return batches(13 + self.current_epoch, 4, shuffle=True)

        def configure_optimizers(self):
            return [sgd(self.maker), sgd(self.critic)]

    trainer = trainer_with(strategy, reload_dataloaders_every_n_epochs=1)
    trainer.fit(Gan())
    return outcome(trainer)


def a_loss_over_the_gathered_batch(strategy):
    """Only where shares are equal."""

    class Contrasting(Net):
        def training_step(self, batch):
            everyones = self.all_gather(self.layers(batch[0]), sync_grads=True).flatten(0, -2)
            return (everyones @ everyones.T).logsumexp(1).mean()

    trainer = trainer_with(strategy, limit_val_batches=0)
    trainer.fit(Contrasting(), batches(12, 6))
    return outcome(trainer)[0]


def a_line_search(strategy):
    class Searching(Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    trainer = trainer_with(strategy, max_epochs=1, limit_val_batches=0)
    trainer.fit(Searching(), batches(21, 11))
    return outcome(trainer)[0]


def resuming_in_the_middle_of_an_epoch(strategy):
    """Lightning itself would begin that epoch's data anew, so there this runs in one go."""
    data = {"train_dataloaders": batches(29, 6, shuffle=True)}
    saving = ModelCheckpoint("saved", every_n_train_steps=7, save_top_k=-1, filename="{step}")
    trainer = trainer_with(strategy, max_epochs=3, callbacks=[saving], enable_checkpointing=True, limit_val_batches=0)
    trainer.fit(Net(), **data)
    if strategy() != "auto":
        trainer = trainer_with(strategy, max_epochs=3, limit_val_batches=0)
        torch.manual_seed(1)
        trainer.fit(Net(), **data, ckpt_path="saved/step=7.ckpt")
    return outcome(trainer)[0], trainer.global_step


def through_churn(strategy):
    """An earlier training that stopped early must not go on when the script starts again."""

    class Brief(Net):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step >= 2

    (first := trainer_with(strategy, limit_val_batches=0)).fit(Brief(), batches(22, 6))
    trainer = trainer_with(strategy, max_epochs=3)
    trainer.fit(Net(), batches(22, 6, shuffle=True), batches(9, 4))
    return outcome(first)[0], outcome(trainer)[0]


def regrouping(strategy):
    best = ModelCheckpoint(monitor="loss", save_top_k=2)
    trainer = trainer_with(
        strategy, max_epochs=4, accumulate_grad_batches=2, enable_checkpointing=True, callbacks=[best]
    )
    trainer.fit(Net(nn.BatchNorm1d(6)), batches(46, 6, shuffle=True), batches(9, 4))
    return outcome(trainer)[0], best.best_model_score


def interrupted(strategy):
    """In the middle of an epoch, at its last batch, and at the last of all."""

    class Press(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step + 1 in (2, 5, 10) and trainer.is_global_zero:
                signal.raise_signal(signal.SIGINT)

    path, stops = None, []
    while True:
        presses = [] if strategy() == "auto" else [Press()]
        trainer = trainer_with(strategy, limit_val_batches=0, callbacks=presses, default_root_dir="stopped")
        try:
            trainer.fit(Net().double(), batches(29, 6, shuffle=True), ckpt_path=path)
            break
        except SystemExit as stop:
            assert stop.code == 130
            path = "stopped/interrupted.ckpt"
            stops.append(trainer.global_step)
    assert stops == ([2, 5, 10] if presses else [])
    return outcome(trainer)[0]


def learning(strategy, sync):
    trainer = trainer_with(lambda: strategy(sync=sync), max_epochs=8, precision="32-true")
    x = samples(61).tensors[0]
    data = DataLoader(list(zip(x, x[:, :2] - x[:, 2:], strict=True)), 8, shuffle=True)
    trainer.fit(Net(), data, DataLoader(data.dataset, 16))
    return trainer.strategy._runtime.reducer.method.name, *outcome(trainer)


def frozen_blocks_and_the_best_checkpoint(strategy):
    class Tuned(Net):
        def __init__(self):
            super().__init__()
            self.layers, self.gain = adapted(), nn.Parameter(torch.ones(2))

        def forward(self, x):
            return self.layers(x) * self.gain

        def training_step(self, batch):
            self.log(
                "train", loss := squared_error(self, batch) + squared_error(self, batch), on_step=False, on_epoch=True
            )
            return loss

    worst = ModelCheckpoint("worst", monitor="loss", mode="max")
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.7, "enable_checkpointing": True}
    trainer = trainer_with(strategy, callbacks=[worst], **options)
    trainer.fit(model := Tuned(), batches(42, 8, shuffle=True), batches(9, 4))
    results = outcome(trainer), trainer.predict(model, batches(7, 4))
    return results, trainer.validate(model, batches(13, 6), ckpt_path="best", verbose=False), outcome(trainer)[0]


DIVIDED = [frozen_blocks_and_the_best_checkpoint, resuming_in_the_middle_of_an_epoch, a_stream]
LIKE_ONE_PROCESS = [
    uneven_batches_with_accumulation_and_batch_norm,
    a_plateau_and_early_stopping,
    a_stream,
    a_gan_and_new_loaders_each_epoch,
    a_line_search,
    resuming_in_the_middle_of_an_epoch,
]


def main(task):
    from potluck.lightning import PotluckStrategy

    functions = {
        "through_churn": [through_churn],
        "regrouping": [regrouping],
        "pool": LIKE_ONE_PROCESS,
        "divided": DIVIDED,
        "even": [a_loss_over_the_gathered_batch, interrupted],
    }[task]
    results = {function.__name__: function(lambda: PotluckStrategy(sync="exact")) for function in functions}
    if task == "pool":
        results |= {sync: learning(PotluckStrategy, sync) for sync in ("compressed", "local")}
    torch.save(results, Path(f"rank{os.environ['RANK']}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
