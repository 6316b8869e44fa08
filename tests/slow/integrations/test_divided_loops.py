"""Trainer, TRL and Accelerate scripts under each strategy and the memory savers, against one plain process."""

import functools
import os
import tempfile
from pathlib import Path

import pytest
import torch
from scenarios import divided_loops
from support import churn

SCRIPT = divided_loops.__file__
NAMES = (
    "trainers",
    "a_trainers_resume_and_best_model",
    "qlora",
    "dpo",
    "an_accelerator",
    "an_accelerator_that_zeroes_first",
)
pytestmark = [pytest.mark.preloads("transformers"), pytest.mark.filterwarnings("ignore")]


@functools.cache
def in_one_process(name):
    here = Path.cwd()
    os.chdir(tempfile.mkdtemp(dir=here))
    try:
        divided_loops.write_base()
        return getattr(divided_loops, name)()
    finally:
        os.chdir(here)


def assert_like_one_process(names, *files):
    for results in map(torch.load, files):
        for name in names:
            tolerance = 1e-12 if "accelerator" in name else 3e-5
            message = functools.partial("{}: {}".format, name)
            torch.testing.assert_close(results[name], in_one_process(name), atol=tolerance, rtol=0, msg=message)


@pytest.mark.xdist_group("divided loops")
@pytest.mark.parametrize(
    "flags",
    [
        "--strategy shard --offload-optimizer --activation-checkpointing",
        "--micro-batches 3 --stream-frozen --fused-loss --offload-optimizer",
    ],
)
def test_on_two_virtual_devices(shell, flags):
    divided_loops.write_base()
    process = shell.potluck("launch", "--cpu", "--virtual", 2, *flags.split(), SCRIPT, *NAMES).succeeds()
    assert_like_one_process(NAMES, "rank0.pt", "rank1.pt")
    assert "stays on Accelerate" not in process.err
    assert [line for line in process.err.splitlines() if "set aside" in line] == [
        "potluck: device_map='auto' is set aside: Potluck places a model when it is prepared."
    ]


@pytest.mark.versions
@pytest.mark.xdist_group("divided loops")
def test_a_pipelined_split_in_a_pool_with_no_shared_disk(shell):
    divided_loops.write_base()
    shell.env |= {"SHARES": "1", "BASE": str(shell.folder / "base")}
    machines = shell.elsewhere("host"), shell.elsewhere("guest")
    host, invite = machines[0].host("--strategy", "split", "--pipeline", 2, SCRIPT, *NAMES)
    machines[1].join(invite, SCRIPT, *NAMES).succeeds()
    assert "the stages work at the same time" in host.succeeds().err
    assert_like_one_process(NAMES, "host/rank0.pt", "guest/rank1.pt")
    assert not list(Path("guest").rglob("*.safetensors"))


def test_a_split_pool_goes_back_to_the_trainers_checkpoint_when_it_loses_a_machine(shell):
    divided_loops.write_base()
    shell.env |= {"SHARES": "1", "BASE": str(shell.folder / "base")}
    _, steps = churn.endure(shell, SCRIPT, "qlora_through_churn", options=("--strategy", "split"), restarts=True)
    assert steps[:4] == [(1, 2), (2, 2), (3, 2), (3, 1)] and steps[-1] == (12, 2)
    assert_like_one_process(["qlora_through_churn"], "rank0.pt", "second/rank1.pt")
