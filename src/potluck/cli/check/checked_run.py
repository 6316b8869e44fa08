"""The `Run` that a script gets under `potluck check`.

On one device it records each step. On several, it compares each step with the record, and then takes the recorded
weights, so that rounding does not build up. It ends the script after the last step, or at the first difference.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import potluck
from potluck.cli.check import causes, determinism
from potluck.cli.check.record import Record
from potluck.data import fingerprint, randomness
from potluck.data.callback import Callback
from potluck.data.loader import PreparedLoader
from potluck.data.loader_pass import LoaderPass
from potluck.launcher.after_import import AfterImport
from potluck.training.run import Run
from potluck.utils import wire

_SKETCH_VALUES = 4096
#: Adam magnifies rounding where a gradient is near zero, so weights are compared by a part of the whole update.
_UPDATE_TOLERANCE = 0.05


def install() -> None:
    determinism.make_torch_deterministic()
    potluck.Run = CheckedRun  # type: ignore[misc]
    AfterImport("potluck.integrations.transformers.trainer", "potluck.cli.check.checked_trainer:install")


class CheckedRun(Run, Callback):
    _IMPOSED: ClassVar[dict[str, Any]] = {
        **{"precision": "fp32", "sync": "exact", "log_to": [], "progress": False},
        **{"checkpoint_dir": None, "checkpoint_every": None},
        **{"strategy": "replicate", "replicas": None, "micro_batches": None},
    }

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._record = Record(self._comm, self._runtime.notes)
        self._labels: dict[Tensor, str] = {}
        self._names: dict[Tensor, str] = {}
        self._loaders: dict[str, PreparedLoader] = {}
        self._settled = self._prepares = 0
        self._weights: dict[str, Tensor] = {}
        self._random_at_batch = b""
        self._tolerance = 1e-9
        self._runtime.loop_tracker.callbacks.append(self)

    def prepare(
        self, *objects: Any, dtype: torch.dtype | None = None, placement: Any = None, batch_dim: Any = None
    ) -> Any:
        prepared = super().prepare(*objects, dtype=dtype, batch_dim=batch_dim)
        items = [prepared] if len(objects) == 1 else prepared
        models = [item for item in items if isinstance(item, nn.Module)]
        for model in models:
            determinism.make_model_deterministic(model)
        self._name_parameters(models)
        self._prepares += 1
        # Unseeded shuffles and weights are no mistake, since rank 0 draws them for everyone.
        for item in items:
            if isinstance(item, PreparedLoader) and self._loaders.get(item._name) is not item:
                self._loaders[item._name] = item
                determinism.seed_loading(item)
                randomness.seed_all(self._prepares)
        if self._record.backwards == self._settled:
            self._take_weights(self._record.exchange(f"start-{self._prepares}", self._own_weights()) or {})
        return prepared

    def steps(self, n: int, data: Any = None) -> Iterator[Any]:
        randomness.seed_all(0)
        return super().steps(n, self.prepare(data) if isinstance(data, DataLoader) else data)

    def save(self, dir: Any) -> None:
        self._comm.all_gather_bytes("run.save")

    def on_batch_start(self, loop: LoaderPass) -> None:
        self._random_at_batch = wire.encode(randomness.get_states())

    def on_batch_end(self, loop: LoaderPass) -> None:
        if loop.has_trained:
            self._settle()

    def on_pass_end(self, loop: LoaderPass) -> None:
        # Before the code that follows an epoch, which is where scripts save.
        if loop.has_trained and loop.is_finished:
            self._record.leave()

    def backward(self, loss: Tensor, count: Any = None, *, retain_graph: bool = False) -> None:
        loop = self._runtime.loop_tracker.latest()
        if (loop is None or not loop.is_open) and self._record.is_complete:
            self._record.leave()
        draws = loop is not None and self._random_at_batch != wire.encode(randomness.get_states())
        step = self.step
        sketch = self._backward_with_sketch(loss, count, retain_graph)
        self._record.backwards += 1
        self._record.steps += self.step - step
        gradients = {name: p.grad.detach().to_dense().cpu() for p, name in self._names.items() if p.grad is not None}
        samples, collate_draws = self._describe_batch(loop)
        mine = {"samples": samples, "loss": loss.item(), "sketch": sketch, "gradients": gradients}
        one = self._record.exchange(f"backward-{self._record.backwards}", mine)
        self._record.report()
        if self._record.is_written:
            return
        if one is None:
            self._record.leave()
        if loop is None and count is None:
            self._differ("batches", "the batch was not divided", causes.UNPREPARED_LOADER)
        same = len(samples) == len(one["samples"]) and all(map(fingerprint.agree, samples, one["samples"]))
        if not all(self._comm.all_gather_json("potluck check", same)):
            self._differ("batches", "they hold other samples than on 1 device", causes.UNSEEDED_DATA)
        self._compare_numbers(mine, one, count, draws or collate_draws)

    def _compare_numbers(self, mine: dict[str, Any], one: dict[str, Any], count: Any, draws: bool) -> None:
        loss, share = self.mean(mine["loss"], count), self._runtime.loop_tracker.share
        misfit = causes.worst_misfit(mine["gradients"], one["gradients"], 10 * self._tolerance)
        if not causes.is_close(loss, one["loss"], self._tolerance):
            what, detail = "loss", f"{one['loss']:.7g} on 1 device, {loss:.7g} on {self.world_size}"
        elif misfit is not None:
            what, detail = "gradients", f"that of {misfit[0]} is off by {misfit[1]:.2%}"
        else:
            return
        report = wire.encode([mine["loss"], mine["sketch"], draws])
        reports = [wire.decode(raw) for raw in self._comm.all_gather_bytes("potluck check", report)]
        losses, sketches, drew = zip(
            *(r for rank, r in enumerate(reports) if not share or share.sizes[rank]), strict=True
        )
        facts = count is not None, any(drew), self._runtime.reducer.norms.is_global
        evidence = causes.Evidence(one["loss"], one["sketch"], list(losses), list(sketches), *facts)
        self._differ(what, detail, causes.cause_of(evidence, self._tolerance))

    def _backward_with_sketch(self, loss: Tensor, count: Any, retain_graph: bool) -> Tensor:
        """Also gives a sample of this rank's own gradient, before it is summed with the others'."""
        trained = [parameter for parameter in self._names if parameter.requires_grad]
        parts = {parameter: _thinned(torch.zeros_like(parameter)) for parameter in trained}

        def hook_for(parameter: Tensor) -> Any:
            def add(gradient: Tensor | None) -> None:
                if gradient is not None:
                    parts[parameter] += _thinned(gradient)

            return parameter.register_hook(add)

        hooks = list(map(hook_for, trained))
        super().backward(loss, count, retain_graph=retain_graph)
        for hook in hooks:
            hook.remove()
        return torch.cat([torch.zeros(0, dtype=torch.double), *parts.values()])

    def _describe_batch(self, loop: LoaderPass | None) -> tuple[list[fingerprint.Digest], bool]:
        """The global batch's digests, and whether collating it draws random numbers."""
        if loop is None or loop.share is None or loop.name not in self._loaders:
            return [], False
        loader, identity = self._loaders[loop.name], loop.share.identity
        if loader._is_stream:
            return [identity], False  # type: ignore[list-item]
        dataset: Any = determinism.SeededSamples(loader.dataset)
        try:
            samples = [dataset[identity]] if loader._ready_made else [dataset[index] for index in identity]  # type: ignore[attr-defined]
        except Exception:
            # It loads only in a worker, or only whole batches. The indices must do.
            return [fingerprint.digest(identity)], False
        digests = list(map(fingerprint.digest, samples))
        with randomness.set_aside():
            before = wire.encode(randomness.get_states())
            loader.collate_fn(samples[0] if loader._ready_made else samples)
            return digests, before != wire.encode(randomness.get_states())

    def _settle(self) -> None:
        """Compare the weights between two batches."""
        if self._settled == self._record.backwards:
            return
        self._settled, mine = self._record.backwards, self._own_weights()
        one = self._record.exchange(f"weights-{self._record.backwards}", mine)
        if one is not None and not self._record.is_written:
            errors = {name: float((mine[name] - one[name]).norm()) for name in one}
            update = sum(float((one[name] - self._weights.get(name, one[name])).norm()) ** 2 for name in one) ** 0.5
            rounding = 1e-3 * self._tolerance * sum(float(weight.norm()) ** 2 for weight in one.values()) ** 0.5
            is_off = sum(error**2 for error in errors.values()) ** 0.5 > _UPDATE_TOLERANCE * update + rounding
            worst = max(errors, key=errors.__getitem__) if is_off else None
            for rank, name in enumerate(self._comm.all_gather_json("potluck check", worst)):
                if name is not None:
                    self._differ("weights", f"{name} is furthest off, on rank {rank}", causes.OTHER_UPDATE)
            self._take_weights(one)
        if self._record.is_complete:
            self._record.leave()

    def _name_parameters(self, models: list[nn.Module]) -> None:
        for model in models:
            for name, parameter in model.named_parameters():
                is_taken = name in self._labels.values()
                self._labels.setdefault(parameter, f"{name} (#{len(self._labels)})" if is_taken else name)
        parameters = self._runtime.reducer.registry.parameters
        self._names = {p: self._labels.get(p, f"parameter {key}") for key, p in enumerate(parameters)}
        self._tolerance = causes.tolerance_for(parameters)

    def _own_weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach().to("cpu", copy=True) for parameter, name in self._names.items()}

    def _take_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = dict(weights)
        for parameter, name in self._names.items():
            if name in weights and weights[name].shape == parameter.shape:
                parameter.data.copy_(weights[name])

    def _differ(self, what: str, detail: str, cause: str) -> NoReturn:
        self._record.differ(what, self.step + (not self.stepped), detail, cause)


def _thinned(tensor: Tensor) -> Tensor:
    flat = tensor.detach().to_dense().flatten()
    flat = flat.real if flat.is_complex() else flat
    return flat[:: 1 + flat.numel() // _SKETCH_VALUES].cpu().double()
