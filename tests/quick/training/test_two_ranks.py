"""Every loop of the scenarios on two ranks with unequal shares, in float64, against plain PyTorch."""

import pytest
from scenarios.runner import SCENARIOS
from support.loops import check_scenario, launch, results_of

pytestmark = pytest.mark.xdist_group("2 ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of(launch("--virtual", 2, "--shares", "3,1"), 2, tmp_path_factory.mktemp("loops"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(ranks, name):
    check_scenario(name, ranks)
