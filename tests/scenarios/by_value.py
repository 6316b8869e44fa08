"""Each of these asserts the right values itself, and returns what all ranks must agree on."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

from scenarios.parts import batches, fit, mlp, samples, sgd, squared_error


def case_01_one_token_against_three(Run):
    tokens = torch.tensor([[4.0, 0, 0], [0, 0, 0], [0, 0, 0]]), torch.tensor([1, 3, 0])
    for accumulate, size in ((1, 3), (3, 1)):
        run, gain = Run(accumulate=accumulate), nn.Linear(1, 1, bias=False)
        nn.init.ones_(gain.weight)
        gain, loader = run.prepare(gain, DataLoader(TensorDataset(*tokens), batch_size=size))
        for losses, counts in loader:
            loss = (losses * gain.weight).sum() / counts.sum()
            run.backward(loss, count=counts.sum())
            assert accumulate > 1 or run.mean(loss, count=counts.sum()).item() == 1.0
        assert gain.weight.grad.item() == 1.0


def case_02_last_short_step_keeps_its_size(Run):
    run, model = Run(accumulate=2), mlp()
    same = [(torch.ones(4), torch.ones(2))] * 20
    model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0), DataLoader(same, 4))
    scheduler = run.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    stepped, norms = [], []
    for batch in loader:
        run.backward(squared_error(model, batch))
        stepped.append(run.stepped)
        if run.stepped:
            norms.append(run.clip_grad_norm_(model.parameters(), 1e9).item())
        else:
            assert all(parameter.grad is None for parameter in model.parameters())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert stepped == [False, True, False, True, True]
    assert run.step == scheduler.last_epoch == 3
    assert norms[0] > 0
    assert norms == pytest.approx([norms[0]] * 3, rel=1e-12)


def case_06_every_sample_evaluated_once(Run):
    run = Run()
    for n in range(1, 31):
        loader = run.prepare(DataLoader(torch.arange(n), batch_size=8))
        assert torch.cat([run.gather(2 * x) for x in loader]).tolist() == list(range(0, 2 * n, 2))


def case_08_distributed_sampler(Run):
    run = Run()
    sampler = DistributedSampler(range(16), num_replicas=max(2, run.world_size), rank=run.rank)
    loader = run.prepare(DataLoader(range(16), batch_size=4, sampler=sampler))
    orders = [torch.cat([run.gather(x) for x in loader]).tolist() for _ in run.epochs(2)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(16))
    assert orders[0] != orders[1]
    assert len(loader) == 4
    return orders


class Sized314:
    def __init__(self):
        self.told = []

    def set_epoch(self, epoch):
        self.told.append(epoch)

    def __iter__(self):
        return iter([[0, 1, 2], [3], [4, 5, 6, 7]])


def case_10_batch_sampler(Run):
    run, sampler = Run(), Sized314()
    loader = run.prepare(DataLoader(range(8), batch_sampler=sampler))
    for _ in run.epochs(3):
        assert [run.gather(x).tolist() for x in loader] == [[0, 1, 2], [3], [4, 5, 6, 7]]
    assert sampler.told == [0, 1, 2]


def script_that_sets_the_epoch_itself(Run):
    run, sampler = Run(), Sized314()
    loader = run.prepare(DataLoader(range(8), batch_sampler=sampler))
    for epoch in (5, 6):
        loader.batch_sampler.set_epoch(epoch)
        list(loader)
    assert sampler.told == [5, 6]


def unseeded_script(Run):
    torch.seed()
    model = mlp(nn.Dropout(0.5))
    run = Run()
    weights = fit(run, model, batches(16, 8, shuffle=True))
    return weights, random_split(range(50), [25, 25])[0].indices


def dropout_differs_between_shares(Run):
    run = Run()
    for _ in run.prepare(DataLoader(range(16), batch_size=16)):
        draws = run.gather([torch.rand(1).item()])
        assert len(set(draws)) == run.world_size


def gathering_ragged_results(Run):
    run = Run()
    for lengths in run.prepare(DataLoader([1, 2, 3, 2, 5, 1, 1, 4], batch_size=8)):
        rows = [torch.ones(length, device=run.device) for length in lengths.tolist()]
        assert [len(row) for row in run.gather(rows)] == [1, 2, 3, 2, 5, 1, 1, 4]
        padded = nn.utils.rnn.pad_sequence([row.cpu() for row in rows], batch_first=True)
        assert run.gather(padded, pad=0).sum(1).tolist() == [1, 2, 3, 2, 5, 1, 1, 4]
        doubled, plain = run.gather([2 * lengths, lengths])
        assert doubled.tolist() == [2 * length for length in plain.tolist()] == [2, 4, 6, 4, 10, 2, 2, 8]
        assert run.mean({"length": lengths.double().mean().item()}) == {"length": pytest.approx(19 / 8)}


def _float_error(model, batch):
    return squared_error(model, [part.float() for part in batch])


def case_04_fp16_clips_once_on_the_unscaled_total(Run):
    run, model = Run(precision="fp16-forced", accumulate=2), mlp().float()
    reference = mlp().float()
    reference.load_state_dict(model.state_dict())
    _float_error(reference, next(iter(batches(16, 16)))).backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1).item()
    model, loader = run.prepare(model, batches(16, 8))
    norms = []
    for batch in loader:
        run.backward(_float_error(model, batch))
        norms.append(run.clip_grad_norm_(model.parameters(), 0.1).item())
    assert norm > 0.2
    assert norms == [0, pytest.approx(norm, rel=0.01)]
    for mine, plain in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(mine.grad.cpu(), plain.grad, atol=3e-4, rtol=0.01)


def fp16_overflow_on_one_rank_skips_the_step_on_all(Run):
    run, model = Run(precision="fp16-forced"), mlp().float()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model, optimizer, scheduler, loader = run.prepare(model, optimizer, scheduler, batches(64, 16))
    for number, batch in enumerate(loader):
        before = run.state_dict(model)["0.weight"]
        spike = 1e4 if number == 1 and run.rank == run.world_size - 1 else 0.1
        run.backward(_float_error(model, batch) * spike)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        assert run.stepped == (number != 1)
        assert torch.equal(before, run.state_dict(model)["0.weight"]) == (number == 1)
    assert run.step == scheduler.last_epoch == 3
    return run.state_dict(model)


def case_21_weights_stored_in_fp16(Run):
    for precision in ("fp16", "fp16-forced"):
        run, model = Run(precision=precision), mlp().half()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        model, optimizer, loader = run.prepare(model, optimizer, batches(8, 8))
        losses = []
        for _ in run.epochs(40):
            for x, y in loader:
                run.backward(loss := nn.functional.mse_loss(model(x.half()).float(), y.float()))
                optimizer.step()
                optimizer.zero_grad()
                losses.append(run.mean(loss.item()))
        assert losses[-1] < 0.6 * losses[0]
    return run.state_dict(model)


def compressed_sync_learns_like_exact(Run):
    finals = {}
    for sync in ("exact", "compressed"):
        torch.manual_seed(0)
        run, words = Run(sync=sync), torch.randint(600, (96,))
        layers = nn.Embedding(600, 128), nn.Linear(128, 160), nn.Tanh(), nn.Linear(160, 7), nn.Linear(2, 2)
        model = nn.Sequential(*layers)

        def loss_of(model, x):
            return nn.functional.cross_entropy(model[:4](x), x % 7)

        weights = fit(run, model, DataLoader(words, batch_size=48), loss_of, epochs=10)
        with torch.no_grad():
            finals[sync] = loss_of(model, words.to(run.device)).item()
    assert finals["exact"] < 1
    assert finals["compressed"] == pytest.approx(finals["exact"], rel=0.05)
    assert (finals["compressed"] != finals["exact"]) == (run.world_size > 1)
    return weights


def compressed_sync_with_batch_norm_and_an_overflow(Run):
    run, model = Run(sync="compressed", precision="fp16-forced"), mlp(nn.BatchNorm1d(6)).float()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(50, 16))
    for number, batch in enumerate(loader):
        run.backward(_float_error(model, batch) * (1e4 if number == 1 and run.is_main else 0.01))
        optimizer.step()
        optimizer.zero_grad()
        assert run.stepped == (number != 1)
    assert model[1].running_mean.abs().sum() > 0
    return run.state_dict(model)


def _all_ranks_hold(run, model):
    """Outside a loader's loop, `gather` takes one result from each rank."""
    everyone = run.gather(torch.cat([value.flatten().double() for value in model.state_dict().values()])[None])
    return all(torch.equal(theirs, everyone[0]) for theirs in everyone)


def local_sync_learns_and_agrees_after_each_epoch(Run):
    run, words = Run(sync="local"), torch.randint(50, (96,))
    model = nn.Sequential(nn.Embedding(2500, 64), nn.Linear(64, 96), nn.BatchNorm1d(96), nn.Tanh(), nn.Linear(96, 7))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(words, batch_size=48))
    for epoch in run.epochs(10):
        for x in loader:
            run.backward(nn.functional.cross_entropy(model(x), x % 7))
            optimizer.step()
            optimizer.zero_grad()
        assert epoch % 4 or _all_ranks_hold(run, model)
    words = words.to(run.device)
    # From 1.95. How far it falls depends on the measured link: 0.36 if four ranks merge only at the end.
    assert nn.functional.cross_entropy(model.eval()(words), words % 7) < 1
    return run.state_dict(model)


def local_sync_weighs_by_samples_and_agrees_for_evaluation_and_after_a_break(Run):
    """The gradient does not depend on the weights, so local steps must add up to the plain ones."""
    run, model, values = Run(sync="local"), nn.Linear(1, 1, bias=False), torch.arange(120.0)
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.001))
    loader, test_loader = run.prepare(DataLoader(values % 12, 12), DataLoader(values[:8], 8))
    start = model.weight.item()
    for number, x in enumerate(loader):
        run.backward(model(x[:, None]).mean())
        optimizer.step()
        optimizer.zero_grad()
        if number == 3:
            with torch.no_grad():
                for x in test_loader:
                    assert len(set(run.gather(model(torch.ones_like(x)[:, None])).flatten().tolist())) == 1
        if number == 7:
            break
    assert model.weight.item() == pytest.approx(start - 8 * 0.001 * 5.5, abs=1e-7)
    return model.weight


def local_sync_keeps_step_through_one_ranks_overflow(Run):
    run, model = Run(sync="local", precision="fp16-forced"), mlp().float()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(64, 16))
    for number, batch in enumerate(loader):
        run.backward(_float_error(model, batch) * (1e4 if number == 1 and run.is_main else 0.01))
        optimizer.step()
        optimizer.zero_grad()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    return run.step, run.state_dict(model)


def compressed_sync_in_parcels_with_gradients_that_come_in_parts(Run):
    """Eight samples give gradients of low rank, which the factors hold whole."""
    layers = nn.Linear(4, 900), nn.Linear(900, 900), nn.Linear(900, 900), nn.Linear(900, 900), nn.Linear(900, 2)
    run, model = Run(sync="compressed"), nn.Sequential(*layers)
    plain, data = copy.deepcopy(model), samples(16)

    def loss_of(model, x, y):
        hidden = model[:3](x)
        for _ in range(2):
            hidden = checkpoint(model[3], hidden, use_reentrant=True) if x.is_cpu else model[3](hidden)
        return nn.functional.mse_loss(model[4](hidden), y)

    model, loader = run.prepare(model, DataLoader(data, 8))
    for number, batch in enumerate(loader):
        run.backward(loss_of(model, *batch))
        loss_of(plain, *data[8 * number : 8 * number + 8]).backward()
        for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (mine.grad.cpu() - theirs.grad).norm() < 0.05 * theirs.grad.norm()
        total = sum(parameter.grad.sum().cpu() for parameter in model.parameters())
        model.zero_grad()
        plain.zero_grad()
    return total


def frozen_weights_do_not_travel(Run):
    for sync in ("exact", "compressed", "local"):
        torch.manual_seed(0)
        run, model = Run(sync=sync), nn.ModuleList([mlp(), nn.Linear(1000, 1000).requires_grad_(False)])
        fit(run, model, batches(16, 8), lambda model, batch: squared_error(model[0], batch))
        # Less than the frozen layer in four bits.
        assert run._comm.stats.sent < 200_000


def a_mean_after_the_loop_is_that_of_its_last_batch(Run):
    for size, expected in ((7, 5.0), (5, 4.0)):
        run, weight = Run(), nn.Parameter(torch.ones(()))
        _, loader = run.prepare(torch.optim.SGD([weight]), DataLoader(torch.arange(float(size)), 4))
        total = count = 0
        for x in loader:
            run.backward(loss := (weight * x).mean())
            own = run._runtime.loop_tracker.share.size
            total, count = total + own * loss.item(), count + own
        with contextlib.redirect_stderr(said := io.StringIO()):
            means = [float(run.mean(loss)), run.mean(loss.item()), float(run.mean(loss, count=len(x)))]
            assert means == pytest.approx([expected] * 3)
            assert run.mean(total / max(count, 1), count=count) == pytest.approx((size - 1) / 2)
            assert run.mean(3) == pytest.approx(3)
            assert said.getvalue() == ""
            run.mean(total / max(count, 1) + 0.5)
        if size == 5 and run.is_main:
            assert ("pass count=" in said.getvalue()) == (run.world_size > 1 and count < size)


def other_ranks_get_a_new_seed_for_each_pass(Run):
    run, seeds = Run(), set()
    loader = run.prepare(DataLoader(range(4), 4, shuffle=True, generator=torch.Generator().manual_seed(0)))
    for _ in run.epochs(3):
        for _ in range(2):
            seeds.update(torch.initial_seed() for _ in loader)
    assert len(seeds) == (6 if run.rank else 1)
