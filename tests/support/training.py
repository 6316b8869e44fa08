"""For tests that run trainee.py or whole_loop.py."""

import json
from pathlib import Path

import torch

from support import trainee, whole_loop
from support.plain import Plain
from support.processes import wait_until

TRAINEE, WHOLE_LOOP = trainee.__file__, whole_loop.__file__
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


def assert_whole_loop_is_plain(host, epochs, **loading):
    """Each step's samples, each evaluation, and the weights. A restart may repeat a step."""
    batches = []

    def at(place, *values):
        if place == "step":
            batches.append(values[0])
        elif place == "save":
            torch.testing.assert_close(torch.load(f"evaluation{values[0]}.pt"), values[1], atol=1e-12, rtol=0)

    weights = whole_loop.train(Plain(), epochs, at, **loading)
    torch.testing.assert_close(torch.load("result0.pt")["weights"], weights, atol=1e-12, rtol=0)
    return dict(steps_in(host)), dict(enumerate(batches, start=1))


def train_together(host, size):
    """Until the host has made a further step, on that many ranks."""
    steps = len(steps_in(host))

    def is_there():
        return len(steps_in(host)) > steps + 1 and Path("size").read_text() == str(size)

    wait_until(lambda: host.popen.poll() is not None or is_there())
    assert host.popen.poll() is None, host.err
