"""LoRA and QLoRA on a pretrained model under `Run`: each strategy and sync method, and checkpoints without the base."""

import json
from pathlib import Path

import pytest
import torch
from scenarios import quantized
from support.plain import Plain

pytestmark = pytest.mark.preloads("transformers")


def launch(shell, *plans):
    quantized.write_base("base", seed=0)
    quantized.write_base("other", seed=1)
    shell.potluck("launch", "--cpu", "--virtual", 2, quantized.__file__, *map(json.dumps, plans)).succeeds()
    return torch.load("rank0.pt"), torch.load("rank1.pt")


@pytest.mark.versions
def test_each_strategy_resumes_anothers_checkpoint_and_gives_plains_weights(shell):
    plans = (
        {},
        {"strategy": "shard"},
        {"strategy": "split", "pipeline": 2},
        {"strategy": "split", "stream_frozen": True},
    )
    ranks = launch(shell, *plans, {"stream_frozen": True})
    for bits in (4, 16):
        expected = quantized.train(Plain(), quantized.loaded(bits=bits))
        for number in range(len(plans) + 1):
            for results in ranks:
                torch.testing.assert_close(results[bits, number], expected, atol=1e-6, rtol=0)
        adapters = sum(weight.nbytes for name, weight in expected.items() if "lora" in name)
        (saved,) = Path(f"saved-{bits}-0").glob("*/tensors.safetensors")
        # The adapters, their momentum, and the generators.
        assert saved.stat().st_size < 2 * adapters + 70_000 < Path("base/model.safetensors").stat().st_size / 4


def test_inexact_sync_trains_and_resumes(shell):
    first, second = launch(shell, {"sync": "compressed"}, {"sync": "local"})
    start, exact = quantized.loaded().state_dict(), quantized.train(Plain(), quantized.loaded())

    def change(weights):
        return torch.cat([(weights[name] - start[name]).flatten() for name in start if "lora" in name])

    for number in (0, 1):
        torch.testing.assert_close(first[4, number], second[4, number], atol=0, rtol=0)
        assert torch.cosine_similarity(change(first[4, number]), change(exact), 0) > 0.9
