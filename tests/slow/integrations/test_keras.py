"""Keras on logical devices and in pools."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support import churn
from support.processes import TESTS

SCRIPT = TESTS / "scenarios" / "with_keras.py"


def assert_the_ranks_agree_and_learn(*files):
    main, other = (pickle.loads(Path(file).read_bytes()) for file in files)
    np.testing.assert_equal(main[-len(other) :], other)
    assert main[-1][0]["val_mae"] < 0.6
    return main


@pytest.mark.fresh
@pytest.mark.versions
def test_four_logical_devices_give_one_devices_result(shell):
    launched = shell.potluck("launch", "--virtual", 4, "--memory", "1GiB", SCRIPT, "logical_devices").succeeds()
    assert launched.out == "4 devices, 4 replicas\n"
    assert launched.err.count("the memory limit is not applied") == 1
    assert "instead of fp16 on the CPU" in launched.err
    assert "never called" not in launched.err


@pytest.mark.fresh
def test_configuring_too_late_says_what_to_do(shell):
    assert "too late to give it 2 logical devices. Import" in shell.python(SCRIPT, "too_late").fails().err


@pytest.mark.versions
def test_the_torch_backend_on_virtual_devices(shell):
    options = "--cpu", "--virtual", 2, "--shares", "3,1", "--sync", "exact"
    launched = shell.potluck("launch", *options, SCRIPT, "pool", env={"KERAS_BACKEND": "torch"}).succeeds()
    assert len(assert_the_ranks_agree_and_learn("rank0.pickle", "rank1.pickle")) == 10
    assert "sync exact is set aside" in launched.err
    assert "batches differ" not in launched.err


def test_a_pool_that_loses_and_gains_a_machine_repeats_no_step(shell):
    host, steps = churn.endure(shell, SCRIPT, "pool", restarts=True)
    numbers = [step for step, _ in steps]
    # The step in which the loss shows is kept, though its callbacks are not called.
    assert numbers == sorted(set(numbers))
    assert (len(numbers), numbers[-1]) in ((39, 40), (40, 40))
    assert (steps[0][1], min(ranks for _, ranks in steps), steps[-1][1]) == (2, 1, 2)
    assert_the_ranks_agree_and_learn("rank0.pickle", "second/rank1.pickle")
    assert "batches differ" not in host.err
