"""The same loops on every arrangement of ranks, in float64, against plain PyTorch. The quick tier has 2 ranks."""

import pytest
from scenarios.runner import SCENARIOS
from support.loops import RUNNER, check_scenario, launch, results_of
from support.processes import free_port


def on_fake_device(*options):
    return lambda shell: shell.potluck("launch", *options, RUNNER, "fake").succeeds()


def torchrun(shell):
    address = "--master-addr", "127.0.0.1", "--master-port", free_port()
    shell.python("-m", "torch.distributed.run", "--nproc-per-node", 2, *address, RUNNER, "cpu").succeeds()


def pool(*joiners, shares):
    def start(shell):
        # Auto's choice follows the machine's load. A flag would overrule the scenarios that name a method.
        (shell.folder / "potluck.toml").write_text('sync = "exact"')
        options = "--relay", shell.relay(), "--machines", 1 + len(joiners), "--shares", shares
        host, invite = shell.host(*options, RUNNER, "cpu")
        for machine in [*(shell.join(invite, "--virtual", ranks, RUNNER, "cpu") for ranks in joiners), host]:
            machine.succeeds()

    return start


ARRANGEMENTS = {
    "1 rank": (1, launch()),
    "3 ranks": (3, launch("--devices", 3, "--shares", "1,2,4")),
    "4 ranks": (4, launch("--virtual", 4, "--shares", "3,1,2,1")),
    "torchrun": (2, torchrun),
    "pool of 2": (2, pool(1, shares="3,1")),
    "pool of 3 machines with 4 ranks": (4, pool(1, 2, shares="2,2,3")),
    "1 fake device": (1, on_fake_device("--virtual", 1)),
    "2 fake devices": (2, on_fake_device("--virtual", 2, "--shares", "3,1")),
}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ARRANGEMENTS]
)
def played(request, tmp_path_factory):
    """The arrangement's name, and each rank's results."""
    world_size, start = ARRANGEMENTS[request.param]
    return request.param, results_of(start, world_size, tmp_path_factory.mktemp("loops"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(played, name):
    arrangement, ranks = played
    check_scenario(name, ranks, "fake" if "fake" in arrangement else "cpu")
