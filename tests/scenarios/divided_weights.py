"""What scripts do with the weights of a sharded or split model. Each works, or is refused with a fix that works."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from potluck import PotluckError
from potluck.utils.crash import advice_on
from scenarios import ordinary, ordinary_resuming
from scenarios.divided_by_value import is_split
from scenarios.parts import assert_like_plain, batches, fit, mlp, sgd, squared_error, warnings_of


def saving_the_models_own_state_dict_is_refused(Run):
    model = (run := Run()).prepare(mlp())
    with pytest.raises(PotluckError, match=r"run\.state_dict"):
        torch.save(model.state_dict(), io.BytesIO())
    torch.save(run.state_dict(model), file := io.BytesIO())
    mlp().load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def the_best_weights_load_back(Run):
    def train(run):
        best = copy.deepcopy(fit(run, model := mlp(), batches(16, 8)))
        fit(run, model, batches(16, 8))
        model.load_state_dict(best)
        torch.testing.assert_close(dict(run.state_dict(model)), dict(best), atol=0, rtol=0)
        return dict(fit(run, model, batches(16, 8)))

    assert_like_plain(train, Run)


def an_average_of_the_weights(Run):
    def by_hand(average, model):
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.copy_(0.8 * mean + 0.2 * weight)

    def train(run, update=AveragedModel.update_parameters, prepares=True, **options):
        average = AveragedModel(model := mlp(), **options)
        model, optimizer, loader = run.prepare(model, sgd(model), batches(24, 8))
        average = run.prepare(average) if prepares else average
        for batch in loader:
            ordinary.step(run, optimizer, squared_error(model, batch))
            update(average, model)
        return dict(run.state_dict(average))

    assert_like_plain(train, Run)
    assert_like_plain(lambda run: train(run, multi_avg_fn=get_ema_multi_avg_fn(0.8)), Run)
    assert_like_plain(lambda run: train(run, by_hand), Run)
    fix = "copy the model before run.prepare, and prepare both"
    with pytest.raises(PotluckError, match=fix):
        AveragedModel(Run().prepare(mlp()))
    with pytest.raises((PotluckError, RuntimeError)) as raised:
        AveragedModel(mlp()).update_parameters(Run().prepare(mlp()))
    assert fix in (advice_on(raised.value) or str(raised.value))


def a_gradient_penalty(Run):
    def loss_of(model, batch):
        (slope,) = torch.autograd.grad(model(x := batch[0].requires_grad_()).sum(), x, create_graph=True)
        return slope.square().sum(1).mean() + squared_error(model, batch)

    with pytest.raises(PotluckError, match=r"--strategy replicate"):
        fit(Run(), mlp(), batches(16, 8), loss_of)
    assert_like_plain(
        lambda run: dict(fit(run, mlp(), batches(16, 8), loss_of)), Run, strategy="replicate", replicas=None
    )


def a_gradient_norm_by_hand(Run):
    def norms(run, by_hand=False):
        model, loader = run.prepare(mlp(), batches(8, 8))
        for batch in loader:
            run.backward(squared_error(model, batch))
        if by_hand:
            return [weight.grad.norm().item() for weight in model.parameters() if weight.grad is not None]
        return run.clip_grad_norm_(model.parameters(), torch.inf)

    norms(run := Run(), by_hand=True)
    assert "partial" in warnings_of(run) and "run.clip_grad_norm_" in warnings_of(run)
    assert_like_plain(norms, Run)


def in_batch_negatives_of_a_divided_model(Run):
    def train(run):
        return dict(fit(run, mlp(), batches(25, 8), lambda *both: ordinary.contrastive_loss(run, *both)))

    assert_like_plain(train, Run)


def a_divided_model_resumes_what_its_loop_left(Run):
    ordinary_resuming.accumulation_by_hand(Run)
    ordinary_resuming.layers_that_thaw_in_an_earlier_epoch(Run)


def a_forward_that_changes_its_weight(Run):
    def train(run):
        data = list(zip(torch.randint(50, (16,)), torch.randn(16, 2), strict=True))
        return dict(fit(run, nn.Sequential(nn.Embedding(50, 4, max_norm=1), *mlp()), DataLoader(data, 8)))

    train(run := Run())
    assert is_split(Run) or "max_norm does, and under shard that change is lost" in warnings_of(run)
    assert_like_plain(train, Run, strategy="split", replicas=None)
