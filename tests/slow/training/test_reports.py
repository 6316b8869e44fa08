"""Logs, read back with each tracker's own library; the progress bar; the closing table."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.processes import environment, posix_only

import potluck

LOGGING = """
import torch, potluck
run = potluck.Run()
model = run.prepare(torch.nn.Linear(1, 1))
for loss in (0.5, 0.25):
    run.backward(model(torch.ones(1)).sum(), count=1)
    run.log({"train": {"loss": torch.tensor(loss)}, "note": "warm"})
"""
TRAINING = """
import time, potluck, potluck.training.report.progress
from scenarios.parts import *
potluck.training.report.progress._FIRST_LINE_SECONDS = 0.1
run, model = potluck.Run(), mlp()
model, optimizer, loader = run.prepare(model, sgd(model), batches(80, 8))
for epoch in EPOCHS(2):
    for batch in loader:
        time.sleep(0.05 * run.is_main)
        run.backward(squared_error(model, batch))
    run.print("epoch", epoch)
"""


def log_to(shell, target, **env):
    shell.potluck("launch", "--cpu", "--virtual", 2, "--log-to", target, shell.script(LOGGING), env=env).succeeds()


def test_json_lines_and_tensorboard(shell):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log_to(shell, "logs/train.jsonl,tensorboard:board")
    assert list(map(json.loads, Path("logs/train.jsonl").read_text().splitlines())) == [
        {"step": 1, "train/loss": 0.5, "note": "warm"},
        {"step": 2, "train/loss": 0.25, "note": "warm"},
    ]
    events = EventAccumulator("board").Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 0.25)]


def test_weights_and_biases(shell):
    log_to(shell, "wandb:my-project", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CACHE_DIR="cache")
    (file,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert all(part in file.read_bytes() for part in (b"my-project", b"train/loss", b"0.25"))


def test_mlflow(shell):
    env = {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    log_to(shell, "mlflow:mine", **env)
    source = """
        import mlflow
        client = mlflow.MlflowClient()
        (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
        history = client.get_metric_history(run.info.run_id, "train/loss")
        print(sorted((point.step, point.value) for point in history), run.info.status)
    """
    assert shell.python(shell.script(source), env=env).succeeds().out == "[(1, 0.5), (2, 0.25)] FINISHED\n"


def test_a_missing_tracker_is_named_at_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(potluck.PotluckError, match="pip install wandb"):
        potluck.Run(log_to="wandb")


def test_json_lines_stay_valid_after_a_kill_and_a_nan():
    Path("log.jsonl").write_text('{"step": 1, "lo')
    potluck.Run(log_to=Path("log.jsonl")).log({"loss": torch.tensor(torch.nan), "norms": torch.ones(2)})
    assert Path("log.jsonl").read_text().splitlines()[1] == '{"step": 0, "loss": "NaN", "norms": [1.0, 1.0]}'


def test_a_count_without_a_mean_is_refused():
    with pytest.raises(potluck.PotluckError, match="Add mean=True"):
        potluck.Run().log({"loss": 1.0}, count=3)


@pytest.mark.parametrize("epochs", ["run.epochs", "range"])
def test_piped_progress_is_plain_lines_and_ends_with_the_table(shell, epochs):
    script = shell.script(TRAINING.replace("EPOCHS", epochs))
    process = shell.potluck("launch", "--cpu", "--virtual", 2, "--shares", "3,1", script).succeeds()
    *bars, heading, first, second = process.err.splitlines()
    assert process.out == "epoch 0\nepoch 1\n"
    assert 1 <= len(bars) < 10
    assert all(re.fullmatch(r"potluck: \[[#-]{20}\] +\d+% .*samples/s  \d+:\d\d left.*", bar) for bar in bars)
    assert heading.split() == ["rank", "device", "share", "compute", "waiting", "sent", "peak", "memory"]
    first, second = first.split(), second.split()
    assert (first[:3], second[:3]) == (["0", "cpu", "75%"], ["1", "cpu", "25%"])
    assert float(first[3]) >= 1 > 0 < float(second[5])
    assert first[8:11:2] == ["KiB", "MiB"]


@posix_only
def test_on_a_terminal_the_bar_is_redrawn_in_place(shell):
    script = shell.script(TRAINING.replace("EPOCHS", "run.epochs"))
    controller, terminal = os.openpty()
    env = {**environment(), "TERM": "xterm", "COLUMNS": "100"}
    command = [sys.executable, "-m", "potluck", "launch", "--cpu", script]
    shown = b""
    with (
        subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env) as process,
        open(controller, "rb", 0) as screen,
    ):
        os.close(terminal)
        with contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert shown.count(b"\r\x1b[2K") >= 2
    assert all(part in shown for part in (b"epoch 0", b"epoch 1/2", b"100%", b"peak memory"))
