"""Checkpoints that leave out the frozen weights of a pretrained model, and tensors that wait on the disk."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from scenarios.dividing import language_model
from support.plain import Plain
from support.processes import TESTS

import potluck
from potluck.utils.spill import Spill

SIZES = {"vocab_size": 40, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
FROZEN = "model.layers.0.mlp.up_proj.weight"


def pretrained(shift=0):
    """Its values owe nothing to a generator, so the stored checksums hold for every version of torch."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    for number, (_, weight) in enumerate(sorted(model.state_dict().items())):
        weight.view(-1).copy_(((torch.arange(weight.numel()) ** 2 + number + shift) % 19 - 9) / 32)
    model.save_pretrained(f"base{shift}")
    model = transformers.LlamaForCausalLM.from_pretrained(f"base{shift}").train().requires_grad_(False)
    model.model.layers[1].requires_grad_()
    return model


def stored(folder):
    newest = max(Path(folder).glob("0*"))
    return json.loads((newest / "manifest.json").read_text())["format"], load_file(newest / "tensors.safetensors")


def test_format_2_still_resumes():
    """The folder holds the first epoch of this script. Never write it again."""
    shutil.copytree(TESTS / "formats" / "2", "saved")
    version, tensors = stored("saved")
    assert version == 2 and f"model 0/state/{FROZEN}" not in tensors
    with pytest.raises(potluck.PotluckError, match="is from another base model"):
        potluck.Run(checkpoint_dir="saved").prepare(pretrained(shift=1))
    weights, norms = language_model(potluck.Run(checkpoint_dir="saved"), pretrained(), epochs=2)
    expected, all_norms = language_model(Plain(), pretrained(), epochs=2)
    torch.testing.assert_close((weights, norms), (expected, all_norms[3:]), atol=1e-4, rtol=0)


def test_a_model_that_trains_all_its_weights_is_saved_in_format_1():
    language_model(potluck.Run(checkpoint_dir="saved"), pretrained().requires_grad_())
    version, tensors = stored("saved")
    assert version == 1 and f"model 0/state/{FROZEN}" in tensors


@pytest.mark.parametrize("change", [lambda weight: weight.data.mul_(2), lambda weight: weight[3, 3].add_(1)])
def test_a_frozen_weight_that_the_script_changes_is_saved(change):
    run = potluck.Run()
    model = run.prepare(pretrained())
    change(model.get_parameter(FROZEN))
    run.save("saved")
    assert [name for name in stored("saved")[1] if "layers.0" in name] == [f"model 0/state/{FROZEN}"]
    again = (later := potluck.Run()).prepare(pretrained())
    later.load("saved")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_run_goes_back_to_before_a_weight_thawed():
    run, model = potluck.Run(), pretrained()
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    before, ids = run.state_dict(model), torch.arange(6)[None]
    run.save("saved")
    model.requires_grad_()
    run.backward(model(ids, labels=ids).loss, count=1)
    optimizer.step()
    optimizer.zero_grad()
    assert not torch.equal(model.get_parameter(FROZEN), before[FROZEN])
    run.load("saved")
    torch.testing.assert_close(run.state_dict(model), before, atol=0, rtol=0)


def test_the_random_rows_of_added_tokens_are_saved():
    (model := pretrained()).resize_token_embeddings(44, mean_resizing=False)
    model.get_input_embeddings().requires_grad_(False)
    (run := potluck.Run()).prepare(model)
    run.save("saved")
    assert stored("saved")[1]["model 0/state/model.embed_tokens.weight"].shape == (44, 8)


def test_spilled_tensors_keep_their_values_and_leave_no_file(monkeypatch):
    monkeypatch.setattr("potluck.utils.spill._FILE_BYTES", 4 << 20)
    tensors = [torch.randn(700, 601).T, torch.randn(700, 999).bfloat16(), torch.ones(3), torch.randn(2 << 20)]
    spill = Spill("folder")
    kept = list(map(spill.keep, tensors))
    spill.close()
    torch.testing.assert_close(kept, tensors, atol=0, rtol=0)
    assert [mine is theirs for mine, theirs in zip(kept, tensors, strict=True)] == [False, False, True, False]
    del kept, spill
    assert not list(Path("folder").iterdir())
