"""Loops as people write them give plain PyTorch's result, or a message that names the cause."""

import pytest
from scenarios.runner import ORDINARY
from support.loops import RUNNER, check_scenario, results_of

SCRIPT = RUNNER, "cpu", "ordinary"


def virtual(shell):
    shell.potluck("launch", "--cpu", "--virtual", 3, "--shares", "2,1,1", *SCRIPT).succeeds()


def pool(shell):
    host, invite = shell.host("--shares", "3,1", "--sync", "exact", *SCRIPT)
    shell.join(invite, *SCRIPT).succeeds()
    host.succeeds()


ARRANGEMENTS = {"ordinary on 3 ranks": (virtual, 3), "ordinary in a pool": (pool, 2)}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ARRANGEMENTS]
)
def ranks(request, tmp_path_factory):
    return results_of(*ARRANGEMENTS[request.param], tmp_path_factory.mktemp("loops"))


@pytest.mark.parametrize("name", ORDINARY)
def test_loop(ranks, name):
    check_scenario(name, ranks)
