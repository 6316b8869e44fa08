"""For tests that run trainee.py."""

import json
from pathlib import Path

import torch

from support import trainee
from support.plain import Plain

TRAINEE = trainee.__file__
SAVING = "--checkpoint-dir", "saved", "--checkpoint-every", 1


def order(**orders):
    Path("orders.json").write_text(json.dumps(orders))


def steps_in(*processes):
    lines = [line.split() for process in processes for line in process.out.splitlines() if line.startswith("step ")]
    return [(int(words[1]), list(map(int, words[2:]))) for words in lines]


def plain_steps(epochs=trainee.EPOCHS):
    batches = []
    trainee.train(Plain(), batches.append, epochs)
    return list(enumerate(batches, start=1))


def assert_weights_are_plains(epochs=trainee.EPOCHS):
    torch.testing.assert_close(torch.load("weights.pt"), trainee.train(Plain(), epochs=epochs), atol=1e-12, rtol=0)
