"""Each of these must return what it returns as a plain PyTorch script."""

import copy
import dataclasses
import random
from collections import namedtuple

import numpy as np
import torch
from support.plain import Plain
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler

from scenarios.parts import batches, fit, mlp, samples, sgd, squared_error

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    fields: dict
    pair: Pair
    names: list


def case_07_uneven_shuffled_batches(Run):
    return fit(Run(), mlp(), batches(61, 8, shuffle=True), epochs=3)


def adam_schedule_and_clipping(Run):
    run, model = Run(), mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=16)
    loader, scheduler, optimizer, model = run.prepare(batches(61, 8, shuffle=True), scheduler, optimizer, model)
    log = []
    for _ in run.epochs(2):
        for batch in loader:
            loss = squared_error(model, batch)
            run.backward(loss)
            log.append((run.mean(loss), run.clip_grad_norm_(model.parameters(), 0.3)))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return run.state_dict(model), log


def batches_smaller_than_the_world(Run):
    return fit(Run(), mlp(), batches(7, 2, shuffle=True))


def more_batches_than_one_deal(Run):
    run = Run()
    loader = run.prepare(DataLoader(range(1100), batch_size=2, shuffle=True))
    return [run.gather(x) for number, x in enumerate(loader) if number % 50 == 49]


def case_01_token_means(Run):
    """Accumulating two batches of 4 is the plain script's batch of 8. Some shares have no tokens."""
    run, model = Run(accumulate=2), nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    text = torch.randint(5, (22, 4))
    labels = torch.where(torch.arange(4) < torch.tensor([0, 0, 0, 1, 4, 2, 3, 0] * 3)[:22, None], text.flip(1), -100)
    loader = DataLoader(list(zip(text, labels, strict=True)), batch_size=8 if Run is Plain else 4)
    model, optimizer, loader = run.prepare(model, sgd(model), loader)
    for x, y in loader:
        losses = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")
        run.backward(losses / (y >= 0).sum(), count=(y >= 0).sum())
        optimizer.step()
        optimizer.zero_grad()
    return run.state_dict(model)


def accumulation_with_a_short_last_step(Run):
    return fit(Run(accumulate=3), mlp(), batches(29, 12 if Run is Plain else 4, shuffle=True))


def case_03_evaluation_inside_an_epoch(Run):
    run, model = Run(accumulate=2), mlp()
    loaders = batches(29, 10 if Run is Plain else 5), batches(7, 3)
    model, optimizer, train, test = run.prepare(model, sgd(model), *loaders)
    for _ in run.epochs(2):
        for batch in train:
            loss = squared_error(model, batch)
            with torch.no_grad():
                for held_out in test:
                    run.mean(squared_error(model, held_out))
            run.backward(loss)
            for _ in test:
                break
            optimizer.step()
            optimizer.zero_grad()
    return run.state_dict(model)


def a_gradient_penalty_through_batch_norm(Run):
    def penalised(model, batch):
        x = batch[0].requires_grad_()
        (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slopes.square().mean()

    return fit(Run(), mlp(nn.BatchNorm1d(6)), batches(32, 16), penalised, epochs=1)


def case_05_schedule_ends_on_time(Run):
    run, model = Run(), mlp()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(400, 4))
    scheduler = run.prepare(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 100))
    rates = []
    for batch in loader:
        run.backward(squared_error(model, batch))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        rates.append(scheduler.get_last_lr()[0])
    assert rates.index(0) == 99
    return rates, run.state_dict(model)


class TwoHeads(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.stem, self.body = nn.Linear(4, 4), nn.Linear(4, 4)
        self.heads = nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)])
        self.reentrant = reentrant

    def forward(self, x, head=0):
        x = self.stem(x)
        for _ in range(2):
            x = (
                self.body(x) if self.reentrant is None else checkpoint(self.body, x, use_reentrant=self.reentrant)
            ).tanh()
        return self.heads[head](x)

    def routed(self, x):
        return torch.cat([self(row[None], head=int(row[0] > 0.8)) for row in x])


def _unused_head(Run, reentrant):
    run, model = Run(), TwoHeads(reentrant)
    model, optimizer, loader = run.prepare(model, sgd(model), batches(25, 4))
    for number, (x, y) in enumerate(loader):
        head = int(number in (3, 4))
        run.backward(nn.functional.mse_loss(model(x, head), y))
        assert model.heads[1 - head].weight.grad is None
        optimizer.step()
        optimizer.zero_grad()
    return run.state_dict(model)


def case_15_unused_head(Run):
    return _unused_head(Run, None)


def case_15_unused_head_with_checkpointing(Run):
    return [_unused_head(Run, reentrant) for reentrant in (False, True)]


def case_16_other_methods_and_heads_that_some_ranks_use(Run):
    routed = fit(Run(), TwoHeads(), batches(21, 5), lambda model, batch: squared_error(model.routed, batch))
    return routed, fit(Run(), TwoHeads(), batches(21, 5), lambda model, batch: squared_error(model.heads[1], batch))


def case_17_gan(Run):
    run = Run()
    maker = nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 4))
    judge = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))
    maker, judge, for_maker, for_judge = run.prepare(maker, judge, sgd(maker), sgd(judge))
    for real, noise in run.prepare(batches(27, 8, shuffle=True)):
        made = maker(noise)
        for_judge.zero_grad()
        run.backward((judge(made.detach()).sigmoid() - judge(real).sigmoid()).mean())
        for_judge.step()
        for_maker.zero_grad()
        run.backward(-judge(made).sigmoid().mean())
        for_maker.step()
    assert Run is Plain or run.step == 4
    return run.state_dict(maker), run.state_dict(judge)


def case_18_batch_norm(Run):
    image = nn.Unflatten(1, (3, 2, 1)), nn.BatchNorm2d(3, momentum=None), nn.Conv2d(3, 3, 1), nn.Flatten()
    untracked = nn.BatchNorm1d(6, affine=False, track_running_stats=False)
    return fit(Run(), mlp(nn.BatchNorm1d(6), nn.Tanh(), *image, untracked), batches(19, 8, shuffle=True))


def batch_norm_where_a_share_has_no_tokens(Run):
    run, model = Run(), mlp(nn.BatchNorm1d(6))
    model, optimizer, loader = run.prepare(model, sgd(model), DataLoader(list(enumerate(samples(24))), batch_size=8))
    for numbers, (x, y) in loader:
        mask = (numbers % 8 < 2)[:, None]
        run.backward((((model(x) - y) ** 2) * mask).sum() / mask.sum(), count=mask.sum())
        optimizer.step()
        optimizer.zero_grad()
    return run.state_dict(model)


def two_backwards_for_one_step(Run):
    run, model = Run(), mlp()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(13, 5))
    for x, y in loader:
        optimizer.zero_grad(set_to_none=False)
        output = model(x)
        run.backward((output - y).abs().mean(), retain_graph=True)
        run.backward(output.square().mean())
        optimizer.step()
    return run.state_dict(model)


def gradients_that_the_script_keeps(Run):
    run, model, kept = Run(), mlp(), []
    model, loader = run.prepare(model, batches(30, 5))
    for number, batch in enumerate(loader):
        run.backward(squared_error(model, batch))
        kept += [model[0].bias.grad.detach()] * (number % 2)
        model.zero_grad()
    return kept


def thawing_and_parameters_outside_the_model(Run):
    run, model, gain = Run(), mlp(), nn.Parameter(torch.ones(2))
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD([*model[2].parameters(), gain], lr=0.1)
    model, optimizer, loader = run.prepare(model, optimizer, batches(13, 5))
    for epoch in run.epochs(2):
        if epoch:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
        for x, y in loader:
            run.backward(nn.functional.mse_loss(model(x) * gain, y))
            optimizer.step()
            optimizer.zero_grad()
    return run.state_dict(model), gain.detach()


def tied_weights(Run):
    model = nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 9))
    model[1].weight = model[0].weight
    loader = DataLoader(torch.randint(9, (14,)), batch_size=5)
    weights = fit(Run(), model, loader, lambda model, x: nn.functional.cross_entropy(model(x), x))
    assert model[1].weight is model[0].weight
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()
    return weights


def sparse_embedding(Run):
    model = nn.Sequential(nn.Embedding(30, 3, sparse=True), nn.Linear(3, 1))
    loader, optimizer = DataLoader(torch.randint(30, (14,)), batch_size=3), torch.optim.SGD(model.parameters(), 0.1)
    return fit(Run(), model, loader, lambda model, x: model(x).square().mean(), optimizer=optimizer)


def line_search(Run):
    run, model = Run(), nn.Linear(4, 2)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    model, optimizer, loader = run.prepare(model, optimizer, batches(22, 11))
    for batch in loader:

        def closure(batch=batch):
            optimizer.zero_grad()
            run.backward(loss := squared_error(model, batch))
            return loss

        optimizer.step(closure)
    return run.state_dict(model)


def overfitting_one_batch(Run):
    run, model = Run(), mlp()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(20, 7, shuffle=True))
    batch = next(iter(loader))
    for _ in range(3):
        run.backward(squared_error(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    assert Run is Plain or run.step == 3
    return run.state_dict(model)


def compiled_before_and_after_prepare(Run):
    def compiled(model):
        return model if Run is Plain else torch.compile(model, backend="aot_eager")

    run = Run()
    before = fit(Run(), compiled(mlp(nn.BatchNorm1d(6))), batches(16, 8))
    return before, fit(run, compiled(run.prepare(mlp())), batches(16, 8))


def copy_of_a_prepared_model(Run):
    run, model = Run(), mlp(nn.BatchNorm1d(6))
    twin = copy.deepcopy(run.prepare(model))
    return fit(run, twin, batches(16, 8)), run.state_dict(model)


def every_kind_of_sampler(Run):
    run, data = Run(), torch.arange(23)
    loaders = [
        DataLoader(data, batch_size=4, shuffle=True, drop_last=True),
        DataLoader(data, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(3)),
        DataLoader(data, batch_size=5, sampler=WeightedRandomSampler(data + 1.0, 17)),
        DataLoader(data, batch_size=None, sampler=BatchSampler(RandomSampler(data), 6, drop_last=False)),
        DataLoader(data, batch_sampler=[np.array([4, 2]), torch.tensor([7, 1, 3]), (9,)]),
        DataLoader({"a": 1, "b": 2, "c": 3}, batch_size=2, sampler=["c", "a", "b"]),
        DataLoader(data[:0], batch_size=2),
    ]
    seen = []
    for loader in map(run.prepare, loaders):
        seen.append([len(loader), run.gather(next(iter(loader), None))])
        seen += [[run.gather(x) for x in loader] for _ in range(2)]
    return seen, torch.rand(1)


def two_loaders_side_by_side(Run):
    run = Run()
    loaders = run.prepare(*(DataLoader(range(n), batch_size=4, shuffle=True) for n in (12, 16)))
    return [[run.gather(pair) for pair in zip(*loaders, strict=False)] for _ in range(2)]


def as_record(rows):
    x, y = torch.utils.data.default_collate(rows)
    return Record({"x": x, "nested": [y]}, Pair(x, y), [f"{row[0]:.3f}" for row in x])


def workers_and_a_collate_function(Run):
    run, seen = Run(), []
    # Ranks may read ahead by different amounts.
    options = {"num_workers": 1, "prefetch_factor": 1 + run.rank, "persistent_workers": True}
    loader = run.prepare(batches(14, 4, shuffle=True, collate_fn=as_record, **options))
    for _ in run.epochs(2):
        for record in loader:
            assert record.fields["nested"][0].device == record.pair.y.device == run.device
            whole = run.gather(record)
            seen.append((whole.fields, whole.pair.x, whole.names))
    return seen


class Rows(IterableDataset):
    """Shuffles with the global generators, as many streams do."""

    def __iter__(self):
        data = samples(19)
        for index in random.sample(range(19), 19):
            yield data[index][0] + torch.rand(1) + np.random.rand(), data[index][1]


def shuffled_stream_with_accumulation(Run):
    return fit(Run(accumulate=2), mlp(), DataLoader(Rows(), batch_size=8 if Run is Plain else 4))


class ReadyMade(IterableDataset):
    def __iter__(self):
        for size, width in [(5, 2), (1, 7), (2, 2), (3, 3), (4, 1)]:
            rows = torch.arange(size)
            yield {
                "x": rows[:, None] * torch.ones(width),
                "words": [f"word {row}" for row in range(size)],
                "flags": [row % 2 == 0 for row in range(size)],
                "mask": rows > 0,
                "source": f"file {width}",
                "is_wide": width > 2,
            }


def case_09_stream_of_changing_batches(Run):
    run, seen = Run(), []
    for batch in run.prepare(DataLoader(ReadyMade(), batch_size=None)):
        assert len(batch["x"]) == len(batch["words"]) == len(batch["flags"]) == len(batch["mask"])
        seen.append((batch.pop("source"), batch.pop("is_wide"), run.gather(batch)))
    return seen
