"""`Run` in one process: settings, and mistakes."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
from scenarios.parts import batches, fit, mlp, sgd, squared_error
from support.plain import Plain
from torch import nn

import potluck
from potluck.config import settings


def test_alone_it_is_bit_equal_to_plain_even_with_dropout():
    results = []
    for Run in (Plain, potluck.Run):
        torch.manual_seed(0)
        results.append(fit(Run(), mlp(nn.Dropout(), nn.BatchNorm1d(6)), batches(61, 8, shuffle=True)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_command_line_imports_no_torch():
    code = "import sys, potluck.cli, potluck.launcher.host, potluck.launcher.join; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_command_line_beats_code_beats_file(tmp_path):
    (tmp_path / "potluck.toml").write_bytes(b'\xef\xbb\xbfprecision = "fp16"\r\nsync = "exact"\r\naccumulate = 2\r\n')
    resolved, notes = settings.resolve({"accumulate": 4}, {"precision": "bf16", "accumulate": 3})
    assert resolved == settings.Settings(precision="bf16", sync="exact", accumulate=4)
    assert notes == ["--accumulate 4 overrules accumulate=3 in the script."]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"precision": "bfp16"}, "Did you mean"),
        ({"strategy": "sharded"}, "use one of replicate.* Did you mean shard"),
        ({"accumulate": 0}, "1 or more"),
        ({"accumulate": 2.5}, "whole number"),
    ],
)
def test_bad_settings(asked, message):
    with pytest.raises(potluck.PotluckError, match=message):
        potluck.Run(**asked)


@pytest.mark.parametrize(("text", "message"), [("precison = 'bf16'", "Did you mean precision"), ("=", "cannot read")])
def test_bad_settings_file(tmp_path, text, message):
    (tmp_path / "potluck.toml").write_text(text)
    with pytest.raises(potluck.PotluckError, match=message):
        potluck.Run()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda run: run.prepare(batches(4, 2).dataset), "Wrap data in a torch.utils.data.DataLoader"),
        (lambda run: run.prepare([mlp()]), "one by one"),
        (lambda run: run.prepare(nn.LazyLinear(2)), "no shape yet"),
        (lambda run: run.prepare(nn.Linear(2, 2, device="meta")), "Load the weights"),
        (lambda run: run.prepare(nn.DataParallel(mlp())), "plain model"),
        (lambda run: run.backward(torch.ones(3, requires_grad=True)), r"shape \[3\].*loss.mean"),
        (lambda run: run.backward(torch.ones(1, requires_grad=True), count=-1), "0 or more"),
        (lambda run: run.mean("high"), "numbers or tensors"),
        (lambda run: [run.gather(x.sum()) for x, _ in run.prepare(batches(4, 2))], "Use run.mean"),
        (lambda run: run.epochs(1.5), "whole number"),
        (lambda run: run.log(0.5), "use a dict"),
    ],
)
def test_mistakes_name_the_fix(mistake, message):
    with pytest.raises(potluck.PotluckError, match=message):
        mistake(potluck.Run())


def test_accumulation_notices_a_plain_backward():
    run, model = potluck.Run(accumulate=2), mlp()
    model, optimizer = run.prepare(model, sgd(model))
    model(torch.ones(1, 4)).sum().backward()
    with pytest.raises(potluck.PotluckError, match=r"Replace loss\.backward"):
        optimizer.step()


@pytest.mark.filterwarnings("error")
def test_schedulers_are_held_without_warnings_and_still_save():
    run, model = potluck.Run(accumulate=3), mlp()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(8, 2))
    each_step, each_epoch = run.prepare(*(torch.optim.lr_scheduler.StepLR(optimizer, 1) for _ in range(2)))
    for _ in run.epochs(2):
        for batch in loader:
            run.backward(squared_error(model, batch))
            optimizer.step()
            each_step.step()
        each_epoch.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert (run.step, each_step.last_epoch, each_epoch.last_epoch) == (4, 4, 2)
    assert pickle.loads(pickle.dumps(each_step.state_dict()))["last_epoch"] == 4
    assert type(pickle.loads(pickle.dumps(each_step))) is torch.optim.lr_scheduler.StepLR


def test_preparing_twice_changes_nothing():
    run, model, loader = potluck.Run(precision="bf16"), mlp(), batches(8, 2)
    once = run.prepare(model, loader, None)
    assert run.prepare(*once) == run.prepare(model, loader, None) == once
    assert (len(once[1]), once[1].batch_size, once[1].dataset) == (4, 2, loader.dataset)


def test_state_dict_is_a_copy():
    run, model = potluck.Run(), mlp()
    state = run.state_dict(run.prepare(model))
    nn.init.zeros_(model[0].weight)
    assert state["0.weight"].any()


def test_log_prints_json(capsys):
    potluck.Run().log({"loss": torch.tensor(0.5), "note": "warm"})
    assert json.loads(capsys.readouterr().out) == {"step": 0, "loss": 0.5, "note": "warm"}


def test_half_set_torchrun_variables_are_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(potluck.PotluckError, match="RANK"):
        potluck.Run()
