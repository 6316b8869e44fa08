"""`potluck plan`. Its accuracy on pretrained models, and its times, are in benchmarks/plan.py."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from support.peak import peak_of

from potluck import PotluckError
from potluck.cli import app
from potluck.cli.plan.cards import parse_hardware
from potluck.parallel.footprint import repeats

SMALL = {"vocab_size": 3000, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000}


@pytest.fixture
def plan(capsys):
    def call(*words):
        app(["plan", *map(str, words)], standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return call


def saved(config, architecture):
    config.architectures = [architecture]
    config.save_pretrained("model")
    return config


@pytest.mark.parametrize(("batch", "length"), [(2, 8), (6, 96)])
@pytest.mark.parametrize(
    ("config", "architecture"),
    [
        (transformers.LlamaConfig(intermediate_size=128, tie_word_embeddings=True, **SMALL), "LlamaForCausalLM"),
        (transformers.AlbertConfig(intermediate_size=128, **SMALL), "AlbertForSequenceClassification"),
    ],
)
def test_the_peak_is_what_torchs_allocator_reports(plan, config, architecture, batch, length):
    def train():
        model = getattr(transformers, architecture)(saved(config, architecture))
        optimizer, ids = torch.optim.AdamW(model.parameters()), torch.ones(batch, length, dtype=torch.long)
        for _ in range(2):
            model(ids, labels=ids if "Causal" in architecture else ids[:, 0]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    real = peak_of(train)
    (option,) = plan("model", "--batch", batch, "--length", length, "--hardware", "cpu:1MiB", "--json")["options"]
    assert option["peak_tensor_bytes"] == pytest.approx(real, rel=0.1)


def test_one_big_card_or_several_small_ones(plan):
    """Eight layers of a 7B model: 1.88 billion weights, at 16 bytes each with AdamW."""
    saved(transformers.LlamaConfig(num_hidden_layers=8, **SEVEN_B), "LlamaForCausalLM")
    specs = [
        word for spec in ("a100-80", "4xt4", "gtx1650", "rtx3060+rtx3090+rtx3090") for word in ("--hardware", spec)
    ]
    words = "model", "--batch", 4, "--length", 128, "--precision", "auto", *specs
    result = plan(*words, "--price", "a100-80=2,t4=0.35", "--json")
    big, small, tiny, unequal = result["options"]
    assert result["parameters"] == 8 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096) + 2 * 32000 * 4096 + 4096
    assert big["peak_tensor_bytes"] == pytest.approx(20 * result["parameters"], rel=0.01)
    assert (big["fits"], big["strategy"], big["step_seconds_source"]) == (True, "replicate", "estimate")
    assert big["cost_per_1000_steps"] == pytest.approx(2 * 1000 * big["step_seconds"] / 3600)
    assert small["command"] == "potluck launch --devices 4 --strategy shard --precision auto train.py"
    assert [device["precision"] for device in small["devices"]] == ["fp16"] * 4
    assert small["step_seconds"] > big["step_seconds"]
    assert (tiny["fits"], tiny["would_fit_with"]) == (False, None)
    assert unequal["strategies"]["split"]["fits"]
    assert result["advice"].startswith("Use the one A100 80 GB:")


def test_savers_lora_and_a_slow_link(plan):
    saved(transformers.LlamaConfig(num_hidden_layers=2, **SEVEN_B), "LlamaForCausalLM")
    text = plan("model", "--batch", 32, "--lora", 8, "--dtype", "bf16", "--hardware", "gtx1650")
    assert f"{2 * 2 * 2 * 8 * 4096:,} trained" in text
    assert "does not fit as it is" in text
    assert text.splitlines()[-1].startswith("Use the one GTX 1650, with --micro-batches")
    words = "model", "--batch", 2, "--length", 64, "--hardware", "2xrtx3060", "--link", "50mbit,80ms", "--json"
    (option,) = plan(*words)["options"]
    assert option["command"].startswith("potluck host --listen 0.0.0.0:8765 --machines 2 --strategy split")
    # Hidden states cross once each way.
    assert option["step_seconds"] > 2 * 2 * 64 * 4096 * 4 / 6.25e6


def test_a_pool_gets_autos_forecast_and_room_for_its_sync(plan):
    saved(transformers.BertConfig(num_hidden_layers=4), "BertForSequenceClassification")
    words = "model", "--batch", 32, "--length", 128, "--hardware", "2xrtx3060"
    (direct,) = (whole := plan(*words, "--json"))["options"]
    (pool,) = plan(*words, "--link", "20mbit,80ms", "--steps", 1000, "--json")["options"]
    assert 1 <= (pool["peak_tensor_bytes"] - direct["peak_tensor_bytes"]) / (4 * whole["parameters"]) < 1.6
    assert (pool["sync"], direct["forecast"]) == ("local", None)
    assert 1.3 < pool["forecast"]["gain"] < 2
    assert "The fastest machine alone would be faster" in plan(*words, "--link", "20mbit,80ms", "--steps", 3)


@pytest.mark.parametrize("sync", ["compressed", "local"])
def test_strategy_auto_counts_what_inexact_sync_keeps(shell, sync):
    source = """
        import potluck
        from potluck.hardware.memory import peak_bytes
        from scenarios.parts import *
        run = potluck.Run()
        model = nn.Sequential(nn.Linear(4, 256), *[nn.Linear(256, 256) for _ in range(60)], nn.Linear(256, 2))
        fit(run, model, batches(32, 8), squared_error, 1)
        run.print(peak_bytes(run.device) / 2**20)
    """
    options = "--virtual", 2, "--memory", "1GiB", "--strategy", "auto", "--sync", sync
    process = shell.potluck("launch", "--cpu", *options, shell.script(source)).succeeds()
    planned = float(re.search(r"needs (\S+) MiB", process.err)[1])
    assert 0.97 < planned / float(process.out.split()[-1]) < 1.15


def test_a_function_is_timed_on_this_machine(plan, shell):
    source = """
        from torch import nn

        def make():
            print("building")
            return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 14 * 14, 10))
    """
    (option,) = plan(f"{shell.script(source)}:make", "--batch", 4, "--length", 16, "--json")["options"]
    assert (option["hardware"], option["fits"], option["step_seconds_source"]) == ("cpu", True, "measured")
    assert option["devices"][0]["weights_bytes"] == 4 * (8 * 28 + 4 * 8 + 15690) + 8
    with pytest.raises(PotluckError, match=r"cannot be traced .* returns the model and a batch"):
        plan("script.py:make", "--length", 20)
    with pytest.raises(PotluckError, match="Did you mean make"):
        plan("script.py:maek")


def test_albert_is_not_offered_a_split(plan):
    saved(transformers.AlbertConfig(intermediate_size=128, **SMALL), "AlbertForMaskedLM")
    (option,) = plan("model", "--hardware", "2xt4", "--json")["options"]
    assert list(option["strategies"]) == ["replicate", "shard"]
    assert "one shared block" in option["notes"][0]
    with pytest.raises(PotluckError, match="Try --task classification"):
        plan("model", "--task", "causal-lm")
    with pytest.raises(PotluckError, match="at most 512 tokens"):
        plan("model", "--length", 513)


def test_unknown_names_get_near_ones(shell):
    model, card = shell.potluck("plan", "distilbert/distillgpt2"), shell.potluck("plan", "x", "--hardware", "2xa100-90")
    assert "Nearest: distilbert/distilgpt2" in model.error()
    assert "Nearest: a100-" in card.error()


@pytest.mark.parametrize(
    ("spec", "keys"),
    [
        ("RTX 3050 Laptop GPU + Apple M2", ["rtx3050-laptop", "m2-8"]),
        ("4xT4", ["t4"] * 4),
        ("GTX 1650 + 2 x 3090", ["gtx1650", *["rtx3090"] * 2]),
        ("A100-SXM4-80GB", ["a100-80"]),
    ],
)
def test_cards_as_people_write_them(spec, keys):
    assert [card.key for card in parse_hardware(spec).cards] == keys


@pytest.mark.parametrize("spec", ["0xt4", "t4+", "t4:lots", ""])
def test_bad_hardware_is_refused(spec):
    with pytest.raises(PotluckError, match="use a"):
        parse_hardware(spec)


def test_an_8b_model_on_small_cards_gets_the_least_change_that_fits(plan):
    sizes = SEVEN_B | {"intermediate_size": 14336, "vocab_size": 128256, "num_key_value_heads": 8}
    saved(transformers.LlamaConfig(**sizes), "LlamaForCausalLM")
    cards = [word for spec in ("rtx3090", "rtx4060", "gtx1650", "gtx1650:1GiB") for word in ("--hardware", spec)]
    result = plan("model", "--batch", 1, "--length", 256, "--fused-loss", *cards, "--json")
    big, small, tiny, hopeless = (option["would_fit_as"] for option in result["options"])
    assert (big["dtype"], big["savers"]) == ("bf16", [])
    assert (small["dtype"], small["savers"]) == ("nf4", ["--activation-checkpointing"])
    assert (tiny["command"], hopeless) == ("potluck launch --devices 1 --fused-loss --stream-frozen train.py", None)
    assert result["advice"].startswith("Use the one RTX 3090, with --lora 16 --dtype bf16")
    with pytest.raises(PotluckError, match="as in --lora 16"):
        plan("model", "--dtype", "nf4")


@pytest.mark.parametrize("flags", ["", "--activation-checkpointing --fused-loss", "--lora 2 --stream-frozen"])
def test_repeating_a_block_gives_the_whole_traces_plan(plan, monkeypatch, flags):
    """With dropout in the attention, which a recomputation must trace in the same way."""
    saved(transformers.GPT2Config(**SMALL | {"num_hidden_layers": 7}), "GPT2LMHeadModel")
    words, calls, repeated = ("model", "--hardware", "2xgtx1650", "--json", *flags.split()), [], repeats.repeated
    monkeypatch.setattr(repeats, "repeated", lambda *given: calls.append(repeated(*given)) or calls[-1])
    (short,) = plan(*words)["options"]
    monkeypatch.setattr(repeats, "find_repeats", lambda _: None)
    (whole,) = plan(*words)["options"]
    assert calls and short["step_seconds"] == pytest.approx(whole["step_seconds"], rel=0.01)
    for name, theirs in whole["strategies"].items():
        assert short["strategies"][name]["peak_tensor_bytes"] == pytest.approx(theirs["peak_tensor_bytes"], rel=0.01)


def test_a_frozen_heads_fused_loss_takes_less_than_the_head(plan):
    saved(transformers.LlamaConfig(num_hidden_layers=1, **SEVEN_B | {"vocab_size": 128256}), "LlamaForCausalLM")
    words = "--batch", 1, "--length", 8, "--lora", 1, "--fused-loss", "--hardware", "cpu:1MiB", "--json"
    assert plan("model", *words)["options"][0]["devices"][0]["activations_bytes"] < 64 << 20
    # On a CPU, TRL's widens 32,768 rows of it.
    (device,) = plan("model", *words, "--dtype", "bf16", "--trl")["options"][0]["devices"]
    assert device["activations_bytes"] == pytest.approx(32768 * 4096 * 4, rel=0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model_type": "llama",\n}', "line 2"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "gpt2", "n_embd": 10, "n_head": 3}', "divisible"),
        ('{"model_type": "lama"}', "lama.*Upgrade transformers"),
    ],
)
def test_a_bad_config_is_named_with_its_cause(plan, text, cause):
    Path("config.json").write_text(text)
    with pytest.raises(PotluckError, match=f"config.json.*{cause}"):
        plan(".", "--hardware", "t4")
