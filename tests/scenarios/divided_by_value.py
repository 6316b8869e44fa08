"""Divided models, checked against known values. Each asserts on every rank."""

import copy
import gc
import itertools
import os
import random
import weakref

import numpy as np
import pytest
import torch
from support.peak import peak_of
from support.plain import Plain
from torch import nn
from torch.utils.data import DataLoader

from potluck import PotluckError
from scenarios.dividing import language_model, llama, mlp, texts
from scenarios.parts import batches, fit, sgd


def is_split(kind):
    return kind.keywords["strategy"] == "split"


def only_under(strategy):
    def mark(scenario):
        scenario.strategy = strategy
        return scenario

    return mark


def values_held(model):
    with torch._C.DisableTorchFunctionSubclass():
        own = {name: getattr(parameter, "_local_tensor", parameter) for name, parameter in model.named_parameters()}
        return {name: tensor.untyped_storage().nbytes() // tensor.itemsize for name, tensor in own.items()}


def each_rank_keeps_only_its_part(Run):
    run, model = Run(), nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(4))).bfloat16()
    expected = {name: weight.double() for name, weight in model.state_dict().items()}
    run.prepare(model, dtype=torch.float64)
    assert sum(values_held(model).values()) == (202 if is_split(Run) else 200)
    torch.testing.assert_close(dict(run.state_dict(model)), expected, atol=0, rtol=0)


def an_overflow_in_one_part_skips_the_step_everywhere(Run):
    class Spiked(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1e38 * (self.bias[1] - self.bias[1].detach())

    run, model = Run(precision="fp16-forced"), nn.Sequential(nn.Linear(4, 3), Spiked(3, 2)).float()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(8, 4))
    before = run.state_dict(model)
    for x, _ in loader:
        run.backward(model(x.float()).mean() / 100)
        optimizer.step()
        assert not run.stepped
    torch.testing.assert_close(run.state_dict(model), before, atol=0, rtol=0)


@only_under("shard")
def autocast_keeps_no_whole_weights_of_a_sharded_model(Run):
    model, results = nn.Sequential(*(nn.Linear(64, 64) for _ in range(16))).float(), []
    for run, twin in [
        (Run(precision="bf16", strategy="replicate"), copy.deepcopy(model)),
        (Run(precision="bf16"), model),
    ]:
        twin, optimizer = run.prepare(twin, sgd(twin))
        losses, x = [], torch.ones(2, 64).float()
        results.append(peak_of(lambda twin=twin, x=x, losses=losses: losses.append(twin(x).square().mean())))
        run.backward(losses[0], count=1)
        optimizer.step()
        results.append(dict(run.state_dict(twin)))
    assert results[2] < 0.6 * results[0]
    torch.testing.assert_close(results[1], results[3], atol=1e-7, rtol=0)


def misuse_is_explained(Run):
    run, model = Run(), mlp()
    model, optimizer = run.prepare(model, sgd(model))
    with pytest.raises(PotluckError, match="divided among the devices already"):
        run.prepare(nn.Sequential(model))
    with pytest.raises(PotluckError, match="LBFGS needs all weights"):
        run.prepare(torch.optim.LBFGS(model.parameters()))
    if not is_split(Run):
        with pytest.raises(PotluckError, match="use the optimizer's weight_decay"):
            run.backward(model(torch.ones(1, 4)).sum() + model[0].weight.square().sum())
        model(torch.ones(1, 4)).sum().backward()
        with pytest.raises(PotluckError, match=r"Call run\.backward"):
            optimizer.step()
        return
    with pytest.raises(PotluckError, match=r"come only from run\.backward"):
        model(torch.ones(1, 4)).sum().backward()
    with pytest.raises(PotluckError, match=r"Call run\.state_dict"):
        model.state_dict()
    with pytest.raises(PotluckError, match=r"Use run\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(PotluckError, match=r"is on device \d, so this rank cannot take"):
        sum(parameter.square().sum() for parameter in model.parameters())
    with pytest.raises(PotluckError, match=r"copy the model before run\.prepare"):
        copy.deepcopy(model)


def albert_shards_but_does_not_split(Run):
    import transformers

    sizes = {"embedding_size": 4, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.AlbertForMaskedLM(transformers.AlbertConfig(vocab_size=40, num_hidden_layers=3, **sizes))
    if is_split(Run):
        with pytest.raises(PotluckError, match=r"cannot be split: .* one shared block.* Use --strategy shard"):
            Run().prepare(model)
        return
    weights = []
    for run, twin in [(Run(), copy.deepcopy(model)), (Plain(), model)]:
        twin, optimizer, loader = run.prepare(twin, sgd(twin), texts())
        for batch in loader:
            run.backward(twin(**batch).loss, count=batch["attention_mask"].sum())
            optimizer.step()
            optimizer.zero_grad()
        weights.append(dict(run.state_dict(twin)))
    torch.testing.assert_close(*weights, atol=1e-12, rtol=0)


@only_under("split")
def placement_by_hand(Run):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.conv2, self.out = nn.Conv1d(1, 3, 2), nn.Conv1d(3, 2, 2), nn.Linear(4, 2)

        def forward(self, x):
            return self.out(self.conv2(self.conv1(x[:, None]).relu()).flatten(1))

    run, model = Run(strategy=None), Net()
    expected = fit(Plain(), copy.deepcopy(model), batches(9, 4))
    with pytest.raises(PotluckError, match="Did you mean conv2"):
        run.prepare(model, placement={"conv1": 0, "cnov2": 1})
    with pytest.raises(PotluckError, match="use a number from 0 to 1"):
        run.prepare(model, placement={"conv1": 0, "conv2": 2})
    run.prepare(model, placement={"conv1": 1, "conv2": 0})
    here = {name.partition(".")[0] for name, count in values_held(model).items() if count > 1}
    assert here == ({"conv1"} if run.rank % 2 else {"conv2", "out"})
    torch.testing.assert_close(dict(fit(run, model, batches(9, 4))), dict(expected), atol=1e-12, rtol=0)


@only_under("split")
def dropout_and_unseeded_augmentation(Run):
    """A replica's ranks get one batch, and a lone replica draws the plain script's dropout."""

    def noisy(rows):
        return torch.tensor([[random.SystemRandom().random()] for _ in rows])

    run = Run()
    for x in run.prepare(DataLoader(range(6), 4, collate_fn=noisy)):
        assert x[0, 0].item() in run.gather(x)[:, 0].tolist()
    if run.world_size == 2:
        model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 2))
        results = []
        for trainer, twin in [(Plain(), copy.deepcopy(model)), (run, model)]:
            torch.manual_seed(1)
            results.append(dict(fit(trainer, twin, batches(9, 4, shuffle=True))))
        torch.testing.assert_close(*results, atol=1e-12, rtol=0)


@only_under("split")
def only_hidden_states_cross_a_split(Run):
    run, model = Run(), llama(4100)
    run.prepare(model, placement={"model.embed_tokens": 0, "model.layers.2": 1})
    ids, before = torch.ones(2, 50, dtype=torch.long), run._comm.stats.sent
    gc.disable()
    try:
        output = model(ids, labels=ids)
        logits, loss = output.logits.own is not None and weakref.ref(output.logits.own), output.loss
        del output
        assert not logits or logits() is None
    finally:
        gc.enable()
    run.backward(loss, count=1)
    assert run._comm.stats.sent - before < 0.1 * ids.numel() * 4100 * 8
    plain = llama(4100)
    plain.load_state_dict(run.state_dict(model))
    options = {"max_new_tokens": 3, "use_cache": False, "do_sample": False}
    assert torch.equal(model.generate(ids, **options), plain.generate(ids, **options))


def devices_of_different_precisions(Run):
    run = Run(precision="bf16-forced" if int(os.environ["RANK"]) % 2 else "fp32")
    model = llama(4100).float()
    expected = language_model(Plain(), copy.deepcopy(model))[0]
    torch.testing.assert_close(dict(language_model(run, model)[0]), dict(expected), atol=2e-3, rtol=0)


@only_under("shard")
def ranks_that_use_different_weights_of_one_block(Run):
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.neither = (nn.Parameter(torch.ones(2)) for _ in range(3))

        def forward(self, rank):
            return 10 * self.second.sum() if rank % 2 else self.first.sum()

    for is_older in (False, True):
        with pytest.MonkeyPatch.context() as patch:
            if is_older:
                # As before torch 2.13.
                patch.delattr("torch.distributed.fsdp.FSDPModule.set_reduce_scatter_unused_params", raising=False)
            run = Run()
            model = run.prepare(Either())
        optimizer = run.prepare(torch.optim.SGD(model.parameters(), lr=1, weight_decay=1))
        run.backward(model(run.rank), count=1)
        optimizer.step()
        weights = {name: weight.tolist() for name, weight in run.state_dict(model).items()}
        assert weights == {"first": [-0.5, -0.5], "second": [-5, -5], "neither": [1, 1]}, weights


@only_under("shard")
def optimizers_with_foreach_and_fused_kernels(Run):
    for kind, flag, has_loose in itertools.product(("SGD", "AdamW"), ("foreach", "fused"), (False, True)):
        results = []
        for run in (Run(), Plain()):
            torch.manual_seed(0)
            model, loose = mlp(), nn.Parameter(torch.ones(2))
            optimizer = getattr(torch.optim, kind)([*model.parameters(), *[loose] * has_loose], lr=0.1, **{flag: True})

            def loss_of(model, batch, loose=loose, has_loose=has_loose):
                return ((model(batch[0]) - batch[1]) * (loose if has_loose else 1)).square().mean()

            results.append([dict(fit(run, model, batches(8, 4), loss_of, 1, optimizer)), loose.detach().cpu()])
        torch.testing.assert_close(*results, atol=1e-12, rtol=0)


def weights_that_differ_in_the_middle_of_a_large_array(Run):
    run, model, values = Run(), nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)), np.zeros((2, 512, 512))
    values[:, 256:258, 0] = run.rank
    for layer, weight in zip(model, values, strict=True):
        layer.weight = nn.Parameter(torch.from_numpy(weight))
    weights = run.state_dict(run.prepare(model))
    assert not weights["0.weight"].any() and not weights["1.weight"].any()
