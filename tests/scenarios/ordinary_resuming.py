"""Loops that change or leave something which no `state_dict` holds, stopped after each step in turn."""

import itertools

import torch
from support.plain import Plain
from torch.optim.swa_utils import AveragedModel

from scenarios.parts import batches, mlp, sgd, squared_error, warnings_of
from scenarios.resuming import Killed

_folders = (f"ordinary-{number}" for number in itertools.count())


def assert_resumes(train, Run, stops, **settings):
    """`train` takes a run, and a function that it calls after each batch."""

    def start(run, stop=None):
        def tick():
            if next(ticks) == stop:
                raise Killed

        ticks = itertools.count(1)
        torch.manual_seed(0)
        return dict(train(run, tick))

    expected = start(Plain())
    for stop in stops:
        saving = {"checkpoint_dir": next(_folders), "checkpoint_every": 1, **settings}
        try:
            start(Run(**saving), stop)
        except Killed:
            resumed = Run(**saving)
        assert resumed.step > 0
        torch.testing.assert_close(start(resumed), expected, atol=1e-11, rtol=0, msg=lambda why, n=stop: f"{n}: {why}")
        assert not warnings_of(resumed)


def layers_that_thaw_in_an_earlier_epoch(Run):
    def train(run, tick, adds_group):
        model = mlp()
        model[0].requires_grad_(False)
        model, optimizer, loader = run.prepare(model, sgd(model[2] if adds_group else model), batches(24, 8))
        for epoch in run.epochs(3):
            if epoch == 1:
                model[0].requires_grad_(True)
                if adds_group:
                    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.03})
            for batch in loader:
                run.backward(squared_error(model, batch))
                optimizer.step()
                optimizer.zero_grad()
                tick()
        return run.state_dict(model)

    for adds_group in (False, True):
        assert_resumes(lambda run, tick, adds=adds_group: train(run, tick, adds), Run, (4, 6, 7, 8))


def accumulation_by_hand(Run):
    """Each epoch ends with a gradient that the next one's first update uses."""

    def train(run, tick):
        model = mlp()
        model, optimizer, loader = run.prepare(model, sgd(model), batches(56, 8, shuffle=True))
        for _ in run.epochs(2):
            for number, batch in enumerate(loader, 1):
                run.backward(squared_error(model, batch))
                if number % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                tick()
        return run.state_dict(model)

    assert_resumes(train, Run, (5, 8, 9, 12))


def one_of_two_optimizers_accumulates_by_hand(Run):
    """It counts by its schedule, since a plain counter would start anew."""

    def train(run, tick):
        model = mlp()
        model, often, rarely, loader = run.prepare(model, sgd(model[0]), sgd(model[2]), batches(56, 8, shuffle=True))
        schedule = run.prepare(torch.optim.lr_scheduler.ExponentialLR(often, 0.9))
        for _ in run.epochs(2):
            for batch in loader:
                run.backward(squared_error(model, batch))
                for optimizer in (often, rarely) if schedule.last_epoch % 3 == 2 else (often,):
                    optimizer.step()
                    optimizer.zero_grad()
                schedule.step()
                tick()
        return run.state_dict(model)

    assert_resumes(train, Run, (4, 5, 6, 9))


def by_steps(Run):
    def train(run, tick, data):
        model = mlp()
        model, optimizer = run.prepare(model, sgd(model))
        for batch in run.steps(8, data()):
            run.backward(squared_error(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            tick()
        return run.state_dict(model)

    for data in (lambda: batches(20, 8, shuffle=True), lambda: lambda: (torch.randn(8, 4), torch.randn(8, 2))):
        assert_resumes(lambda run, tick, data=data: train(run, tick, data), Run, (2, 4, 8))


def an_average_that_was_never_prepared_is_named(Run):
    def train(run, prepare):
        model, teacher = mlp(), mlp()
        average = AveragedModel(model)
        model, optimizer, loader = run.prepare(model, sgd(model), batches(16, 8))
        prepare(run, average)
        for batch in loader:
            run.backward(squared_error(model, (batch[0], teacher(batch[0]).detach())))
            optimizer.step()
            average.update_parameters(model)
        return warnings_of(run)

    assert "no checkpoint holds it" in train(Run(checkpoint_dir=next(_folders)), lambda *_: None)
    assert not train(Run(checkpoint_dir=next(_folders)), Run.prepare)
