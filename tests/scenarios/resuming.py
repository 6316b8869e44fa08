"""A script that is stopped and started again must end with the very weights of one that ran through."""

import itertools
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, random_split

from scenarios.like_plain import Rows
from scenarios.parts import batches, mlp, samples, sgd, squared_error

_folders = (f"checkpoints-{number}" for number in itertools.count())


class Killed(Exception):
    pass


def script(run, data, *, seed=0, stop=None, save=None, load=None, stages=(3,), dropout=0.3):
    """`data` builds the training batches. `stop` and `save` act after that many backwards."""
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(seed)
    model = mlp(nn.Dropout(dropout), nn.Tanh(), nn.BatchNorm1d(6))
    model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.02))
    each_step = run.prepare(torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=9))
    each_epoch = run.prepare(torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5))
    passes, test = data(run), run.prepare(batches(5, 5))
    if load:
        run.load(load)
    backwards = 0
    for epochs in stages:
        for _ in run.epochs(epochs):
            for batch in passes():
                run.backward(squared_error(model.train(), batch) * (1 + random.random()))
                optimizer.step()
                each_step.step()
                optimizer.zero_grad()
                backwards += 1
                if backwards == stop:
                    if save:
                        run.save(save)
                    raise Killed
            with torch.no_grad():
                [run.mean(squared_error(model.eval(), batch)) for batch in test]
            each_epoch.step()
            if stop == "epoch":
                run.save(save)
                raise Killed
    return run.state_dict(model), run.step, backwards


def shuffled(run, **options):
    loader = run.prepare(batches(22, 6, shuffle=True, **options))
    return lambda: loader


def own_generator(run):
    return shuffled(run, generator=torch.Generator().manual_seed(torch.initial_seed()))


def persistent_workers(run):
    return shuffled(run, num_workers=1, persistent_workers=True)


def told_epochs(run):
    loader = run.prepare(DataLoader(samples(22), 6, sampler=DistributedSampler(range(22), 1, 0)))
    return lambda: loader


def stream(run):
    loader = run.prepare(DataLoader(Rows(), 5))
    return lambda: loader


def side_by_side(run):
    inputs, targets = run.prepare(batches(24, 6, shuffle=True), batches(30, 6, shuffle=True))
    return lambda: ((x, y) for (x, _), (_, y) in zip(inputs, targets, strict=False))


def one_after_another(run):
    first, second = run.prepare(batches(12, 6, shuffle=True), batches(10, 6, shuffle=True))
    return lambda: itertools.chain(first, second)


def new_loader_each_epoch(run):
    return lambda: run.prepare(DataLoader(Subset(samples(40), torch.randperm(40)[:22].tolist()), 6, shuffle=True))


def stopped(*arguments, **options):
    try:
        script(*arguments, **options)
    except Killed:
        return
    raise AssertionError("the script ran through")


def check(Run, data, stop, *, tolerance=0, stages=(3,), **settings):
    """By `run.save` and `run.load`, and by `checkpoint_dir`. The second start has other seeds."""
    weights, steps, backwards = script(Run(**settings), data, stages=stages)
    stopped(Run(**settings), data, stop=stop, save=(folder := next(_folders)), stages=stages)
    endings = [script(Run(**settings), data, seed=1, load=folder, stages=stages)]
    assert endings[0][2] == backwards - (4 if stop == "epoch" else stop)
    if stop != "epoch":
        settings |= {"checkpoint_dir": next(_folders), "checkpoint_every": 1}
        stopped(Run(**settings), data, stop=stop + 1, stages=stages)
        endings += [script(Run(**settings), data, seed=seed, stages=stages) for seed in (1, 2)]
        assert [ending[2] < backwards for ending in endings] == [True] * 3
        assert endings[2][2] == 0
    for resumed, resumed_steps, _ in endings:
        torch.testing.assert_close(resumed, weights, atol=tolerance, rtol=0, msg=f"{data.__name__}, stop={stop}")
        assert resumed_steps == steps


def case_11_resume_is_bit_equal(Run):
    for stop in (6, 8, "epoch"):
        check(Run, shuffled, stop)


def resume_with_other_kinds_of_data(Run):
    for data in (own_generator, told_epochs, stream, side_by_side, new_loader_each_epoch):
        check(Run, data, 6)
    check(Run, one_after_another, 7)
    check(Run, own_generator, "epoch")


def resume_in_the_second_stage(Run):
    check(Run, shuffled, 9, stages=(1, 2))


def resume_in_the_middle_of_a_step(Run):
    check(Run, shuffled, 6, accumulate=3, tolerance=1e-9)


def resume_keeps_an_unseeded_split(Run):
    folder, splits = next(_folders), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        run, model = Run(checkpoint_dir=folder), mlp()
        splits.append(random_split(range(30), [15, 15])[0].indices)
        run.prepare(model)
        run.save(folder)
    assert splits[0] == splits[1]


def case_13_tied_weights_stay_tied(Run):
    def tied():
        model = nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 9))
        model[1].weight = model[0].weight
        return model

    folder, first, second = next(_folders), Run(), Run()
    saved, loaded = first.prepare(tied()), second.prepare(tied())
    first.prepare(sgd(saved))
    first.save(folder)
    second.load(folder)
    assert loaded[1].weight is loaded[0].weight
    torch.testing.assert_close(second.state_dict(loaded), first.state_dict(saved), atol=0, rtol=0)
    tied().load_state_dict(second.state_dict(loaded), strict=True)


def loading_sends_a_pool_only_the_weights_that_differ(Run):
    def start():
        torch.manual_seed(0)
        run = Run()
        model = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500).requires_grad_(False), nn.Linear(500, 20))
        return run, run.prepare(model)

    run, model = start()
    model[2].weight.data += 1
    run.save("partly-frozen")
    run, again = start()
    sent = run._comm.stats.sent
    run.load("partly-frozen")
    torch.testing.assert_close(run.state_dict(again), run.state_dict(model), atol=0, rtol=0)
    assert not run._comm.gathers_any_size or run._comm.stats.sent - sent < model[1].weight.nbytes / 4
    return run.state_dict(again)
