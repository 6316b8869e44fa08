"""Follows a Trainer under `potluck check`. Several devices share the batch that one device had."""

import contextlib
import functools
import itertools
from types import ModuleType
from typing import Any

import transformers

from potluck.cli.check import causes, determinism
from potluck.cli.check.record import Record
from potluck.data import fingerprint, randomness
from potluck.utils import wire

_SAMPLES = 16


def install(module: ModuleType) -> None:
    """`module` holds Potluck's Trainer."""
    plain = module.Trainer.train

    @functools.wraps(plain)
    def train(trainer: Any, _: Any = None, *args: Any, **options: Any) -> Any:
        options.pop("resume_from_checkpoint", None)
        trainer.args.save_strategy, trainer.args.eval_strategy = "no", "no"
        trainer.args.eval_on_start = trainer.args.load_best_model_at_end = False
        # Those report to trackers, or need an evaluation.
        left_out = ("transformers.integrations", "EarlyStopping")
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = [each for each in callbacks if not any(part in str(type(each)) for part in left_out)]
        callbacks.append(_Comparison(trainer))
        return plain(trainer, None, *args, **options)

    module.Trainer.train = train


class _Comparison(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._comm = trainer._runtime.comm
        self._record = record = Record(self._comm, trainer._runtime.notes)
        self._random_at_step = b""
        samples = list(itertools.islice(trainer.train_dataset or (), _SAMPLES))
        mine = {"batch": trainer._train_batch_size, "samples": list(map(fingerprint.digest, samples))}
        one = record.exchange("trainer", mine) or record.leave()
        trainer._batch_to_keep = one["batch"], 1
        same = len(samples) == len(one["samples"]) and all(map(fingerprint.agree, mine["samples"], one["samples"]))
        if not all(self._comm.all_gather_json("potluck check", same)):
            record.differ("batches", 1, "they hold other samples than on 1 device", causes.UNSEEDED_DATA)
        with randomness.set_aside():
            before = _random_state()
            # It may need Trainer to drop some columns first.
            with contextlib.suppress(Exception):
                trainer.data_collator(samples[:2])
            self._collate_draws = before != _random_state()

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        determinism.make_model_deterministic(model)
        self._take_weights(model)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._random_at_step = _random_state()

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        record, draws = self._record, self._collate_draws or self._random_at_step != _random_state()
        record.backwards = record.steps = record.steps + 1
        mine = {name: p.grad.to_dense().cpu() for name, p in model.named_parameters() if p.grad is not None}
        one = record.exchange(f"backward-{record.steps}", mine)
        record.report()
        if one is None:
            record.leave()
        misfit = causes.worst_misfit(mine, one, 10 * causes.tolerance_for(mine.values()))
        reports = self._comm.all_gather_json("potluck check", [misfit, draws])
        for name, error in (found for found, _ in reports if found):
            cause = causes.RANDOM_DRAWS if any(drew for _, drew in reports) else causes.TRAINERS_LOSS
            record.differ("gradients", record.steps, f"that of {name} is off by {error:.2%}", cause)

    def on_step_end(self, *_: Any, model: Any, **__: Any) -> None:
        if self._record.is_complete:
            self._record.leave()
        self._take_weights(model)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._record.leave()

    def _take_weights(self, model: Any) -> None:
        """Those of the run on one device, so that rounding does not build up. At first, frozen ones too."""
        steps = self._record.steps
        mine = {name: p.data for name, p in model.named_parameters() if p.requires_grad or not steps}
        for name, weight in (self._record.exchange(f"weights-{steps}", mine) or {}).items():
            mine[name].copy_(weight)


def _random_state() -> bytes:
    return wire.encode(randomness.get_states())
