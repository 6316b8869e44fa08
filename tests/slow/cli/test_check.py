"""`potluck check` on a sound script, and on the same script with one planted mistake."""

import os
import re

import pytest
import torch
from support.processes import EXAMPLES

SOUND = """
import numpy as np, torch, potluck
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.checkpoint import checkpoint

run = potluck.Run(precision="bf16", checkpoint_dir="saved", checkpoint_every=1, log_to="log.jsonl")
np.random.seed(0)
text = torch.tensor(np.random.randint(1, 20, (64, 8)))
labels = torch.where(torch.arange(8) <= text[:, :1] % 8, text.flip(1), -100)

class Augmented(torch.utils.data.Dataset):
    def __len__(self): return 64
    def __getitem__(self, i): return text[i] * (torch.rand(8) > 0.1), labels[i]

block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True)
model = nn.Sequential(nn.Embedding(20, 16), block, nn.Linear(16, 20))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(Augmented(), 12, shuffle=True)
model, optimizer = run.prepare(model, optimizer)
loader = run.prepare(loader)
try:
    for epoch in run.epochs(2):
        for x, y in loader:
            out = checkpoint(model, x, use_reentrant=False)
            run.backward(cross_entropy(out.flatten(0, 1), y.flatten()), count=(y >= 0).sum())
            optimizer.step()
            optimizer.zero_grad()
            run.log({"epoch": epoch})
            run.save("saved")
            torch.save(model.state_dict(), "best.pt")
finally:
    open("final.txt", "w").close()
"""
BACKWARD = "run.backward(cross_entropy(out.flatten(0, 1), y.flatten()), count=(y >= 0).sum())"
CONTRASTIVE = "run.backward(cross_entropy(normalize(out[:, 0]) @ normalize(out[:, 1]).T, torch.arange(len(x))))"
TWO_LOADERS = {
    "try:": "other = run.prepare(torch.utils.data.DataLoader(text, 5))\ntry:",
    "for x, y in loader": "for (x, y), z in zip(loader, other)",
    BACKWARD: "run.backward(out.square().mean() + model(z).mean())",
}


def check(shell, source, *options):
    return shell.potluck("check", "--cpu", *options, shell.script(source))


def test_dropout_and_augmentation_are_no_alarm_and_nothing_is_saved(shell):
    process = check(shell, SOUND, "--virtual", 3).succeeds()
    assert process.out.startswith("OK: 5 step(s)")
    assert [name for name in os.listdir() if not name.startswith(".log-")] == ["script.py"]


@pytest.mark.parametrize(
    ("changes", "where", "cause"),
    [
        ({", count=(y >= 0).sum()": ""}, "loss at step 1", "run.backward got no count"),
        ({BACKWARD: CONTRASTIVE}, "loss at step 1", "in-batch negatives"),
        (
            {"loader = run.prepare(loader)": "", BACKWARD: "run.backward(out.square().mean())"},
            "batches at step 1",
            "an unprepared loader",
        ),
        ({"np.random.seed(0)": ""}, "batches at step 1", "unseeded data"),
        ({BACKWARD: "run.backward(out.square().sum())"}, "loss at step 1", "a sum over samples"),
        ({"nn.Embedding(20, 16)": "nn.Embedding(20, 16, max_norm=1)"}, "at step 1", "With max_norm"),
        (TWO_LOADERS, "loss at step 1", "two loaders feed one loss"),
        ({"lr=0.01": "lr=0.01 * run.world_size"}, "weights at step 1", "depends on run.world_size"),
    ],
)
def test_a_planted_mistake_is_found(shell, changes, where, cause):
    # With some weights, a wrong loss is by chance within the tolerance, and only the gradients differ.
    source = SOUND.replace("block = ", "torch.manual_seed(0)\nblock = ")
    for old, new in changes.items():
        assert old in source
        source = source.replace(old, new)
    difference, likely = check(shell, source).fails().out.splitlines()
    assert where in difference
    assert cause in likely


def test_the_gather_that_it_advises_passes(shell):
    gathered = "out = run.gather(out); x = run.gather(x); " + CONTRASTIVE
    source = SOUND.replace(BACKWARD, gathered).replace("for x, y in loader", "for x, y in run.steps(4, loader)")
    assert check(shell, source.replace("run.epochs(2)", "[0]")).succeeds().out.startswith("OK: 4 step(s)")


TRAINER = """
import torch, transformers
from scenarios.with_trainer import classifier, labelled

class Own(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits, labels)

args = transformers.TrainingArguments("out", per_device_train_batch_size=6, save_steps=1, learning_rate=0.01)
Own(classifier(), args, train_dataset=labelled(20)).train()
"""


@pytest.mark.preloads("transformers")
def test_a_trainer_script_is_checked(shell):
    assert check(shell, TRAINER).succeeds().out.startswith("OK: 5 step(s)")
    assert not os.listdir("out")
    weighted = TRAINER.replace("logits, labels)", "logits, labels, torch.tensor([1.0, 3.0, 9.0]))")
    difference, likely = check(shell, weighted).fails().out.splitlines()
    assert "gradients at step" in difference and "class weights" in likely


def test_a_script_that_cannot_be_checked_is_explained(shell):
    assert "never called run.backward" in check(shell, "print('hello')").error()
    assert "ZeroDivisionError" in check(shell, "1 / 0").fails().err


def test_the_twin_passes(shell):
    assert shell.potluck("check", "--cpu", EXAMPLES / "potluck_loop.py").succeeds().out.startswith("OK: 5 step(s)")


def verdicts_in(report):
    return dict(re.findall(r"(?m)^(?:precision|sync|strategy) +(\w+) +(OK|FAILED|not run)", report))


@pytest.mark.versions
def test_without_a_script_everything_is_tried(shell):
    report = shell.potluck("check", "--cpu").succeeds().out
    tried = "fp32", "bf16", "exact", "compressed", "local", "replicate", "shard", "split"
    assert verdicts_in(report) == {**dict.fromkeys(tried, "OK"), "fp16": "not run"}
    assert "2 x cpu (virtual), joined by gloo" in report and f"torch {torch.__version__}" in report


def test_the_survey_names_what_fails_on_one_rank_and_goes_on(shell):
    source = """
        import os
        from potluck.cli.check import survey
        from potluck.parallel.sync import exact, gradient_encoder
        def broken(*_): raise ValueError(f"no kernel in {os.path.expanduser('~')}/lib")
        if os.environ["RANK"] == "1":
            import potluck.parallel.strategies.shard as shard
            shard.ShardStrategy.setup_module = broken
        gradient_encoder.decode = lambda pieces, like, spent: like * 0
        survey.main()
    """
    process = shell.potluck("launch", "--cpu", "--virtual", 2, "--shares", "2,1", shell.script(source))
    assert "2 trial(s) failed" in process.error()
    verdicts = verdicts_in(process.out)
    assert [name for name in verdicts if verdicts[name] == "FAILED"] == ["compressed", "shard"]
    assert verdicts["split"] == "OK" and "ValueError: no kernel in ~/lib" in process.out
