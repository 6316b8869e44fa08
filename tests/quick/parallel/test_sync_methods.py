"""The seam for sync methods."""

import pytest
import torch
from support.processes import TESTS

from potluck.config.sync_methods import SYNC_METHODS, load_sync_method

LEARNING = """
    import sys, torch, potluck
    from scenarios.parts import *
    x = samples(64).tensors[0]
    data = DataLoader(list(zip(x, x[:, :2] - x[:, 2:])), 8, shuffle=True)
    for sync in sys.argv[1:]:
        torch.manual_seed(0)
        weights = fit(run := potluck.Run(sync=sync), model := mlp(), data, epochs=8)
        assert run._runtime.reducer.method.name == sync
        torch.save((weights, squared_error(model, next(iter(data))).item()), f"{sync}{run.rank}.pt")
"""


def test_a_method_in_one_file_trains_with_no_other_edit(shell):
    script = TESTS / "scenarios" / "toy_sync.py"
    process = shell.potluck("launch", "--cpu", "--virtual", 2, "--shares", "1,1", script).succeeds()
    assert process.out == "both match\n" * 2


def test_each_method_learns_and_leaves_the_ranks_equal(shell):
    shell.potluck("launch", "--cpu", "--virtual", 2, shell.script(LEARNING), *SYNC_METHODS).succeeds()
    for sync in SYNC_METHODS:
        (weights, loss), (theirs, _) = (torch.load(f"{sync}{rank}.pt") for rank in range(2))
        torch.testing.assert_close(weights, theirs, atol=0, rtol=0)
        assert loss < 0.3


@pytest.mark.parametrize("name", SYNC_METHODS)
def test_a_method_has_the_name_that_it_is_listed_under(name):
    assert load_sync_method(name).name == name
