"""Scripts for a pipelined split and for streamed weights. Each must give what it gives as plain PyTorch."""

import copy
import functools

import pytest
import torch
from support.plain import Plain
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from potluck import PotluckError
from scenarios.divided_by_value import only_under
from scenarios.dividing import Tangled, gpt2, language_model, llama, texts
from scenarios.parts import batches, fit, sgd, squared_error


def with_lora(model, **options):
    import peft

    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM", **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def rows_seen_by(layer):
    """On the rank that holds it."""
    rows, forward = set(), layer.forward
    layer.forward = lambda x, *args, **kwargs: (rows.add(len(x)), forward(x, *args, **kwargs))[1]
    return rows


@only_under("split")
def a_pipelined_llama_with_tied_weights_and_padding(Run):
    run, model = Run(pipeline=3), llama(4100)
    rows = [rows_seen_by(layer) for layer in (model.model.layers[0].mlp, model.model.layers[3].mlp, model.lm_head)]
    result = language_model(run, model, size=12, epochs=2)
    if Run is not Plain:
        assert any(rows) and all(4 * 2 // run.world_size in seen for seen in rows if seen), rows
    return result


@only_under("split")
def a_pipeline_with_savers_and_a_models_own_checkpointing(Run):
    model = gpt2()
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    savers = {"activation_checkpointing": True, "fused_loss": True, "micro_batches": 2}
    return (
        language_model(Run(pipeline=2), model),
        language_model(Run(pipeline=2, **savers), with_lora(llama(4100)), size=8),
        fit(Run(pipeline=2), Tangled(), batches(15, 6, shuffle=True)),
    )


class Mixing(nn.Module):
    """Its samples meet through a weight that starts at zero, or it numbers them, or it counts its calls."""

    def __init__(self, how):
        super().__init__()
        self.how, self.calls, self.linear, self.gate = how, 0, nn.Linear(4, 4), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        if self.how == "mean":
            return self.linear(x) + self.gate * x.mean(0)
        if self.how == "position":
            return self.linear(x) + torch.arange(len(x), device=x.device)[:, None] / 9
        if self.how == "in place":
            return self.linear(x.tanh_())
        self.calls += self.how == "counter"
        return self.linear(x) / (1 + self.calls)


class Views(nn.Module):
    """It changes a layer's result through a view, and a layer's argument after the call."""

    def __init__(self, hows):
        super().__init__()
        self.blocks = nn.ModuleList(map(Mixing, hows))

    def forward(self, x):
        x = x + 0
        for block in self.blocks[:-1]:
            x = block(x)
        left = x[:, :2]
        left += 1
        return self.blocks[-1](x * 2)[:, 2:]


@only_under("split")
def layers_that_cannot_run_in_pieces(Run):
    """Two replicas would each see only their own samples."""
    run = Run(pipeline=2, replicas=1)
    hows = "plain", "mean", "plain", "position", "plain", "in place", "counter", "plain", "plain"
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0)
    by_sequence = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    data = DataLoader(TensorDataset(*torch.randn(2, 12, 3, 4)), 4)
    return fit(run, Views(hows), batches(12, 6)), fit(Run(pipeline=2, replicas=1), by_sequence, data)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return 2 * x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return 2 * gradient @ weight, 2 * gradient.T @ x


@only_under("split")
def an_autograd_function_between_the_layers(Run):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.blocks = nn.Linear(4, 2), nn.ModuleList(Mixing("plain") for _ in range(4))

        def forward(self, x):
            return Doubling.apply(functools.reduce(lambda x, block: block(x), self.blocks, x), self.head.weight)

    return [fit(Run(pipeline=pieces), Net(), batches(12, 6)) for pieces in (1, 3)]


@only_under("split")
def generating_with_a_cache(Run):
    run, ids = Run(), torch.tensor([[0, 3, 4, 5], [6, 7, 8, 9]])
    results = []
    for model in (llama(4100), gpt2()):
        model = run.prepare(model).eval()
        options = {"attention_mask": (ids > 0).long(), "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        for beams in (1, 2):
            output = model.generate(ids, num_beams=beams, return_dict_in_generate=True, output_logits=True, **options)
            assert output.past_key_values.get_seq_length() == 7
            results.append([output.sequences, [step[:, :9].double().round(decimals=5) for step in output.logits]])
    return results


@only_under("split")
def pieces_get_dropout_of_their_own(Run):
    if Run is Plain:
        return None
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.Dropout()) for _ in range(4))
    run, model = Run(pipeline=4), nn.ModuleList(blocks)
    model.forward = lambda x: functools.reduce(lambda x, block: block(x), model, x)
    masks = torch.cat([run.prepare(model)(torch.ones(4, 64)) == 0 for _ in range(2)])
    assert len({tuple(row.tolist()) for row in masks}) == 8
    return None


@only_under("split")
def activations_in_eight_bits(Run):
    if Run is Plain:
        return None
    model, x, sent, gradients = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2)), torch.randn(256, 64), [], []
    for sync in ("exact", "compressed"):
        run, twin = Run(sync=sync, pipeline=2), copy.deepcopy(model)
        twin, optimizer = run.prepare(twin, torch.optim.SGD(twin.parameters(), 1), placement={"0": 0, "1": 1})
        before = run._comm.stats.sent
        run.backward(twin(x.to(run.device)).square().mean(), count=1)
        sent.append(run._comm.stats.sent - before)
        optimizer.step()
        gradients.append(model[0].weight - run.state_dict(twin)["0.weight"])
    assert sent[1] < sent[0] / 2
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.02 * gradients[0].norm()
    return None


def streamed_frozen_blocks(Run):
    model = llama()
    model.config.tie_word_embeddings, model.lm_head.weight = False, nn.Parameter(model.lm_head.weight.detach().clone())
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    run, model = Run(stream_frozen=True), with_lora(model)
    weights, norms = language_model(run, model, epochs=2)
    with torch.inference_mode():
        losses = [run.gather(model(**batch).logits[:, 0]) for batch in run.prepare(texts())]
    return weights, norms, losses, language_model(Run(stream_frozen=True, pipeline=2), with_lora(llama()))


class Adapted(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.base, self.scale = nn.Linear(width, width).requires_grad_(False), nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.base(x).tanh() * self.scale


def adapted(width=4, count=4):
    return nn.Sequential(*(Adapted(width) for _ in range(count)), nn.Linear(width, 2))


def streamed_weights_follow_a_load_and_refuse_a_thaw(Run):
    run, model, other = Run(stream_frozen=True), adapted(), adapted().state_dict()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(8, 4))
    for epoch in run.epochs(3):
        for batch in loader:
            run.backward(squared_error(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        if epoch == 1:
            model.load_state_dict(other)
    weights = run.state_dict(model)
    if Run is not Plain and Run.keywords["strategy"] == "replicate":
        with pytest.raises(PotluckError, match="unfrozen after stream_frozen"):
            model.requires_grad_()(torch.ones(1, 4, device=run.device))
    return weights
