"""Loops as people write them, on several ranks. Each gives plain PyTorch's result, or a message with the cause."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import DataLoader, TensorDataset

from potluck import PotluckError
from potluck.utils.crash import advice_on
from scenarios.parts import assert_like_plain, batches, fit, mlp, samples, sgd, squared_error, warnings_of


def step(run, optimizer, loss):
    run.backward(loss)
    optimizer.step()
    optimizer.zero_grad()


def an_embedding_that_rescales_its_rows_is_named(Run):
    run, data = Run(), TensorDataset(torch.randint(50, (24,)), torch.randn(24, 2))
    fit(run, nn.Sequential(nn.Embedding(50, 4, max_norm=1), nn.Linear(4, 2)), DataLoader(data, 8))
    assert "the weight 0.weight differs between ranks 0 and 1 at step 1" in warnings_of(run)
    assert "max_norm" in warnings_of(run)
    fit(run := Run(), nn.Sequential(nn.Embedding(50, 2, scale_grad_by_freq=True)), DataLoader(data, 8))
    assert "scale_grad_by_freq" in warnings_of(run)


def a_buffer_that_follows_the_share_is_named_and_the_fix_works(Run):
    def train(run, mean=None):
        model = mlp()
        model.register_buffer("centre", torch.zeros(4))

        def loss_of(model, batch):
            model.centre.lerp_((mean or run.mean)(batch[0].mean(0)), 0.5)
            return mse_loss(model(batch[0] - model.centre), batch[1])

        return fit(run, model, batches(24, 8), loss_of)

    train(run := Run(), lambda own: own)
    assert "the buffer centre differs" in warnings_of(run)
    assert_like_plain(train, Run)


def noise_that_is_added_late_is_found_by_the_epochs_end(Run):
    run, model = Run(), mlp()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(56, 8))
    for _ in run.epochs(1):
        for batch in loader:
            step(run, optimizer, squared_error(model, batch))
            if run.step == 6:
                assert not warnings_of(run)
                model[2].bias.data.add_(torch.randn(2), alpha=0.1)
    assert "the weight 2.bias differs" in warnings_of(run)


def a_plateau_schedule_needs_the_mean(Run):
    def train(run, mean=None):
        optimizer = sgd(model := mlp())
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        model, optimizer, schedule, loader = run.prepare(model, optimizer, schedule, batches(48, 8))
        for batch in loader:
            step(run, optimizer, loss := squared_error(model, batch))
            schedule.step((mean or run.mean)(loss.item()))
        return run.state_dict(model)

    train(run := Run(), float)
    assert "learning rates differ" in warnings_of(run) and "run.mean" in warnings_of(run)
    assert_like_plain(train, Run)


def an_average_with_batch_norm(Run):
    def train(run, prepares=True):
        average, loader = AveragedModel(model := mlp(nn.BatchNorm1d(6))), run.prepare(batches(32, 16))
        fit(run, model, loader)
        average = run.prepare(average) if prepares else average.to(run.device)
        average.update_parameters(model)
        update_bn(loader, average)
        return average.state_dict()

    train(run := Run(), prepares=False)
    assert "a BatchNorm1d in training mode is in no prepared model" in warnings_of(run)
    assert_like_plain(train, Run)


def two_loaders_feed_one_loss(Run):
    def train(run, size=16, wrap=iter):
        model = mlp()
        model, optimizer, few, many = run.prepare(model, sgd(model), batches(2 * size, size), batches(32, 8))
        for _ in run.epochs(2):
            for one, other in zip(wrap(few), many, strict=False):
                step(run, optimizer, squared_error(model, one) + squared_error(model, other))
        return run.state_dict(model)

    for wrap in (iter, itertools.cycle):
        train(run := Run(), 5, wrap)
        assert "cut differently" in warnings_of(run)
    assert_like_plain(train, Run)


def torchmetrics_counts_each_sample_once_or_is_told_how(Run):
    from torchmetrics import SumMetric

    def counted(run, gathers=True, syncs=False):
        metric = SumMetric(sync_on_compute=syncs)
        for x, _ in run.prepare(batches(43, 7)):
            metric.update(torch.ones(len(run.gather(x) if gathers else x)))
        return float(metric.compute())

    for gathers in (False, True):
        assert counted(run := Run(), gathers, syncs=True) != 43
        assert "sync_on_compute=False" in warnings_of(run)
    assert counted(run := Run()) == 43 and not warnings_of(run)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(3, 2)

    def forward(self, sequences):
        return self.cell(sequences)[1][0]


def time_major_and_packed_batches(Run):
    def train(run, packed=False, batch_dim=(1, 0)):
        def sequences():
            texts = [torch.randn(length, 3) for length in (2, 5, 3, 3)]
            return nn.utils.rnn.pack_sequence(texts, enforce_sorted=False) if packed else torch.randn(4, 4, 3)

        data = [(sequences(), torch.randn(4, 2)) for _ in range(3)]
        loader = run.prepare(DataLoader(data, None), batch_dim=batch_dim)
        return fit(
            run, Recurrent(), loader, lambda model, batch: model(batch[0]).square().mean() * batch[1].new_ones(())
        )

    assert_like_plain(train, Run)
    assert_like_plain(lambda run: train(run, packed=True, batch_dim=None), Run)
    train(run := Run(), batch_dim=None)
    assert "dimension 0" in warnings_of(run) and "batch_dim=" in warnings_of(run)
    with pytest.raises(PotluckError, match=r"batch_dim has 5 for a field of shape \[4, 4, 3\]"):
        train(Run(), batch_dim=(5, 0))


def a_graph_is_not_cut_in_silence_and_graphs_can_be_joined(Run):
    def graphs():
        return [(torch.randn(16, 4), torch.randn(16, 2), torch.randint(16, (2, 9))) for _ in range(8)]

    def join(items):
        nodes, targets, edges = zip(*items, strict=True)
        return torch.cat(nodes), torch.cat(targets), torch.cat([each + 16 * n for n, each in enumerate(edges)], 1)

    def loss_of(model, batch):
        nodes, targets, edges = batch
        return mse_loss(model(nodes.index_add(0, edges[1], nodes[edges[0]])), targets)

    next(iter((run := Run()).prepare(DataLoader(graphs(), None))))
    assert "shape [2, 9] stays whole" in warnings_of(run) and "collate_fn" in warnings_of(run)
    assert_like_plain(lambda run: fit(run, mlp(), DataLoader(graphs(), 4, collate_fn=join), loss_of), Run)


def a_loader_that_keeps_an_iterator_is_refused(Run):
    class Endless(DataLoader):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.running = super().__iter__()

    with pytest.raises(PotluckError, match="persistent_workers=True"):
        Run().prepare(Endless(samples(8), 4))


def a_layer_that_comes_after_prepare_is_adopted(Run):
    def train(run):
        model = mlp()
        model, optimizer, loader = run.prepare(model, sgd(model), batches(24, 8))
        for epoch in run.epochs(2):
            if epoch:
                model.append(layer := nn.Linear(2, 2).to(run.device))
                optimizer.add_param_group({"params": layer.parameters()})
            for batch in loader:
                step(run, optimizer, squared_error(model, batch))
        return run.state_dict(model)

    assert_like_plain(train, Run)


def an_optimizer_that_was_never_prepared_is_named(Run):
    run, scale = Run(), nn.Parameter(torch.ones(()))
    model, loader = run.prepare(mlp(), batches(16, 8))
    optimizer = torch.optim.SGD([scale], 0.1)
    for batch in loader:
        step(run, optimizer, squared_error(model, batch) * scale)
    assert "this SGD trains weights that were never prepared" in warnings_of(run)


def contrastive_loss(run, model, batch, head=lambda rows: rows):
    left, right = run.gather((normalize(model(batch[0])), normalize(batch[1])))
    return cross_entropy(head(left) @ right.T, torch.arange(len(left), device=left.device))


def in_batch_negatives(Run):
    """The last batch has one sample, so some ranks have a filler. The head is used only after the gather."""

    def train(run):
        both = nn.ModuleList([mlp(), nn.Linear(2, 2)])
        return fit(run, both, batches(25, 8), lambda _, batch: contrastive_loss(run, both[0], batch, both[1]))

    assert_like_plain(train, Run)


def gathered_rows_as_negatives_for_this_ranks_own(Run):
    def train(run):
        def loss_of(model, batch):
            own = model(batch[0])
            return (own @ run.gather(own).T).logsumexp(1).mean()

        return fit(run, mlp(), batches(21, 8), loss_of)

    assert_like_plain(train, Run)


def a_gathered_tensor_can_still_be_read(Run):
    run = Run()
    model, loader = run.prepare(mlp(), batches(8, 8))
    for x, _ in loader:
        scores = run.gather(model(x))
        assert scores.cpu().numpy().shape == (8, 2) and copy.deepcopy(scores).shape == (8, 2)


def torchs_differentiable_collectives(Run):
    from torch.distributed.nn import functional

    run = Run()
    ranks, mine = run.world_size, torch.full((run.world_size,), run.rank + 1.0, requires_grad=True)
    torch.cat(functional.all_gather(mine)).sum().backward()
    assert mine.grad.tolist() == [ranks] * ranks
    swapped = functional.all_to_all_single(torch.empty(ranks), mine)
    assert swapped.tolist() == list(range(1, ranks + 1))
    swapped.sum().backward()
    assert mine.grad.tolist() == [ranks + 1] * ranks
    # Rank n sends n + 1 values to each rank.
    sizes = list(range(1, ranks + 1))
    received = torch.empty(sum(sizes))
    dist.all_to_all_single(
        received, torch.full((ranks * (run.rank + 1),), run.rank + 0.0), sizes, [run.rank + 1] * ranks
    )
    assert received.tolist() == [rank for rank in range(ranks) for _ in range(rank + 1)]


def training_by_steps(Run):
    def train(run, data):
        model = mlp()
        model, optimizer = run.prepare(model, sgd(model))
        for batch in run.steps(7, data):
            step(run, optimizer, squared_error(model, batch))
        return run.state_dict(model)

    assert_like_plain(lambda run: train(run, batches(20, 8, shuffle=True)), Run)
    assert_like_plain(lambda run: train(run, lambda: (torch.randn(8, 4), torch.randn(8, 2))), Run)
    with pytest.raises(PotluckError, match="would never end"):
        list(Run().steps(2, batches(8, 4)))
    with pytest.raises(PotluckError, match="got a list; use a DataLoader"):
        Run().steps(2, [1])


def a_loop_with_no_loader(Run):
    def train(run, steps):
        model = mlp()
        model, optimizer = run.prepare(model, sgd(model))
        seen = []
        for number in steps:
            seen.append(number)
            step(run, optimizer, squared_error(model, (torch.randn(8, 4), torch.randn(8, 2))))
        assert seen == [0, 1, 2]
        return warnings_of(run)

    assert "all train on the same batch" in train(Run(), range(3))
    assert not train(run := Run(), run.steps(3))


def a_grad_scaler_that_was_kept(Run):
    run, model, scaler = Run(accumulate=2), mlp().float(), torch.amp.GradScaler("cpu")
    model, optimizer, loader = run.prepare(model, sgd(model), batches(16, 8))
    with pytest.raises(AssertionError) as raised:
        for x, _ in loader:
            run.backward(scaler.scale(model(x.float()).mean()))
            scaler.step(optimizer)
    assert "--precision fp16" in advice_on(raised.value)


def one_rank_alone_may_read_the_weights(Run):
    fit(run := Run(), model := mlp(), batches(16, 8))
    if run.is_main:
        assert run.state_dict(model).keys() == model.state_dict().keys()
    assert run.mean(1.0) == 1
