"""Plays the scenarios of `scenarios/runner.py` on an arrangement of ranks, and compares them with plain PyTorch."""

import pytest
import torch
from scenarios import like_plain
from scenarios.runner import is_played, play, scenarios_in

from support.plain import Plain, assert_within
from support.processes import TESTS, Shell

RUNNER = TESTS / "scenarios" / "runner.py"


def launch(*options):
    return lambda shell: shell.potluck("launch", "--cpu", *options, RUNNER, "cpu").succeeds()


def results_of(start, world_size, folder):
    """Each rank's."""
    with Shell(folder) as shell:
        start(shell)
    assert len(list(folder.glob("rank*.pt"))) == world_size
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(world_size)]


def check_scenario(name, ranks, device="cpu"):
    if not is_played(name, device, len(ranks)):
        pytest.skip("not played on this arrangement")
    for outcome, result in (results[name] for results in ranks):
        assert outcome == "returned", result
        assert_within(result, ranks[0][name][1], 0)
    if name in scenarios_in(like_plain):
        assert_within(ranks[0][name][1], play(name, Plain), 1e-12)
