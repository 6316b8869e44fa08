"""Loops drawn by seed from what people put into theirs. Arguments: the first seed, and the one after the last."""

import copy
import io
import itertools
import random
import sys
from types import SimpleNamespace

import torch
from support.plain import Plain
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import potluck
from scenarios.ordinary import contrastive_loss
from scenarios.parts import batches, mlp, samples, sgd, squared_error, warnings_of
from scenarios.resuming import Killed

#: For each part of a loop: the ways that are right, and those that may draw a message.
INGREDIENTS = {
    "strategy": (["replicate", "replicate", "shard", "split"], []),
    "layer": (["plain", "batch norm"], ["rescaled rows"]),
    "data": (["epochs", "steps", "draws", "ready-made"], ["two loaders"]),
    "loss": (["mean", "contrastive"], ["penalty"]),
    "thaw": (["never", "flag", "group"], []),
    "update": (["each batch", "each batch", "by hand"], []),
    "clip": (["no", "run"], ["by hand"]),
    "schedule": (["none", "each step", "plateau on the mean"], ["plateau on its own loss"]),
    "average": (["none", "none", "prepared"], ["unprepared", "copied late"]),
    "ending": (["none", "load"], ["torch.save"]),
}


def draw(seed):
    chance = random.Random(seed)
    loop = {
        name: chance.choice(risky if risky and chance.random() < 0.1 else right)
        for name, (right, risky) in INGREDIENTS.items()
    }
    is_right = all(way in INGREDIENTS[name][0] for name, way in loop.items())
    numbers = {
        "samples": chance.randint(17, 26),
        "size": chance.randint(5, 8),
        "stop": chance.choice([None, *range(2, 9)]),
    }
    return SimpleNamespace(**loop, **numbers, is_right=is_right)


class Table(nn.Embedding):
    def forward(self, x):
        return x + super().forward((x[:, 0].abs() * 9).long() % self.num_embeddings)


def loss_of(run, loop, model, batch):
    if loop.loss == "contrastive":
        return contrastive_loss(run, model, batch)
    if loop.loss == "penalty":
        (slope,) = torch.autograd.grad(model(x := batch[0].clone().requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean() + squared_error(model, batch)
    return squared_error(model, batch)


def batches_of(run, loop):
    """Gives each batch with its number in the run, as a script would know it after a resume."""
    # BatchNorm refuses a last batch of one sample.
    loader = batches(loop.samples, loop.size, shuffle=True, drop_last=loop.layer == "batch norm")
    if loop.data in ("steps", "draws"):
        data = loader if loop.data == "steps" else lambda: (torch.randn(loop.size, 4), torch.randn(loop.size, 2))
        for number, batch in enumerate(run.steps(9, data)):
            yield number if isinstance(run, Plain) else run.step, batch
        return
    if loop.data == "ready-made":
        loader = DataLoader([(x.T, y) for x, y in loader], None)
    loader = run.prepare(loader, batch_dim=(1, 0) if loop.data == "ready-made" else None)
    other = run.prepare(DataLoader(samples(40), 5)) if loop.data == "two loaders" else itertools.repeat(None)
    count = itertools.count()
    for _ in run.epochs(3):
        for (x, y), second in zip(loader, other, strict=False):
            number = next(count) if isinstance(run, Plain) else run.step
            yield number, (x.T if loop.data == "ready-made" else x, y, second)


def train(run, loop, stop=None):
    torch.manual_seed(0)
    model = mlp(
        {"batch norm": nn.BatchNorm1d(6), "rescaled rows": Table(9, 6, max_norm=1)}.get(loop.layer, nn.Identity())
    )
    model.insert(2, nn.Linear(6, 6))
    model[0].requires_grad_(loop.thaw == "never")
    optimizer = sgd(model[1:] if loop.thaw == "group" else model)
    schedules = torch.optim.lr_scheduler
    is_plateau = loop.schedule.startswith("plateau")
    schedule = (
        schedules.ReduceLROnPlateau(optimizer, "min", 0.7, 0) if is_plateau else schedules.StepLR(optimizer, 2, 0.8)
    )
    average = AveragedModel(model)
    model, optimizer, schedule = run.prepare(model, optimizer, schedule)
    if loop.average in ("prepared", "copied late"):
        average = run.prepare(average) if loop.average == "prepared" else AveragedModel(model)
    for number, batch in batches_of(run, loop):
        if number == 3 and loop.thaw != "never":
            model[0].requires_grad_(True)
            if loop.thaw == "group":
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.03})
        loss = loss_of(run, loop, model, batch)
        run.backward(loss + squared_error(model, batch[2]) if loop.data == "two loaders" else loss)
        if loop.update == "each batch" or number % 2:
            if loop.clip == "run":
                run.clip_grad_norm_(model.parameters(), 0.5)
            elif loop.clip == "by hand":
                gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
                norm = sum(gradient.norm().item() ** 2 for gradient in gradients) ** 0.5
                [gradient.div_(max(1.0, 2 * norm)) for gradient in gradients]
            optimizer.step()
            optimizer.zero_grad()
            if loop.schedule == "each step":
                schedule.step()
            elif is_plateau:
                schedule.step(run.mean(loss.item()) if "mean" in loop.schedule else loss.item())
            if loop.average != "none":
                average.update_parameters(model)
        if number == stop:
            raise Killed
    if loop.ending == "load":
        model.load_state_dict(copy.deepcopy(run.state_dict(model)))
    elif loop.ending == "torch.save":
        torch.save(model.state_dict(), io.BytesIO())
    averaged = {"prepared": run.state_dict, "none": lambda _: {}}.get(loop.average, nn.Module.state_dict)(average)
    return dict(run.state_dict(model)), dict(averaged)


def main(first, end):
    torch.set_default_dtype(torch.float64)
    for seed in range(int(first), int(end)):
        loop = draw(seed)
        settings = {"strategy": loop.strategy, "checkpoint_dir": f"drawn-{seed}", "checkpoint_every": 1}
        runs = [potluck.Run(**settings, progress=False)]
        runs[0].print("loop", seed, vars(loop), flush=True)
        try:
            result = train(runs[0], loop, loop.stop)
        except Killed:
            runs.append(potluck.Run(**settings, progress=False))
            result = train(runs[1], loop)
        warned = any(runs[-1]._comm.all_gather_json("the warnings", "".join(map(warnings_of, runs))))
        assert not (warned and loop.is_right), "a false alarm"
        if not warned:
            torch.testing.assert_close(result, train(Plain(), loop), atol=1e-9, rtol=0)
        runs[0].print("outcome", "a note" if warned else "plain's weights", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
