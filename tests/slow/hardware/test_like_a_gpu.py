"""What only a GPU shows, on the fake device: generators, host waits, placement, and the direct backend."""

import functools
import re
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch
from scenarios import like_a_gpu
from support.processes import EXAMPLES, Shell, needs_fake_device

pytestmark = [needs_fake_device, pytest.mark.versions]


@functools.cache
def played(arrangement, folder):
    with Shell(Path(tempfile.mkdtemp(dir=folder))).preloads("transformers") as shell:
        source = (
            f"import sys\nsys.path.append({str(EXAMPLES)!r})\nfrom scenarios.like_a_gpu import main\nmain(sys.argv[1])"
        )
        process = shell.potluck("launch", *like_a_gpu.ARRANGEMENTS[arrangement][0], shell.script(source), arrangement)
        process.popen.wait(280)
    return process.err, [torch.load(path) for path in sorted(shell.folder.glob("rank*.pt"))]


@pytest.mark.parametrize(
    ("arrangement", "name"),
    [
        pytest.param(arrangement, name, marks=pytest.mark.xdist_group(f"like a gpu {arrangement}"))
        for arrangement, cases in like_a_gpu.CASES.items()
        for name in cases
    ],
)
def test_case(tmp_path_factory, arrangement, name):
    said, ranks = played(arrangement, tmp_path_factory.getbasetemp())
    assert len(ranks) == (1 if arrangement == "one" else 2), said
    for failures in ranks:
        assert failures[name] is None, failures[name]
    notes = re.findall(r"potluck: (a batch|a model's buffer) holds float64", said)
    assert set(notes) == ({"a batch", "a model's buffer"} if arrangement == "no float64" else set())


def script(shell, source, **options):
    start = f"""
        import copy, sys, time, torch, potluck
        from scenarios.parts import *
        from support import fake_collectives, fake_device, plain
        fake_device.install(**{options})
    """
    return shell.script(textwrap.dedent(start) + textwrap.dedent(source))


@pytest.mark.parametrize(
    ("mode", "fault"), [("stuck", "rank 0: it did not end in 2 s"), ("corrupt", "rank 1: its result was wrong")]
)
def test_a_direct_backend_that_fails_its_trial_gives_way_to_gloo(shell, mode, fault):
    source = """
        import potluck.distributed.direct
        potluck.distributed.direct._DEADLINE_SECONDS = 2 if sys.argv[1] == "stuck" else 60
        potluck.Run()
        torch.manual_seed(0)
        model = mlp(nn.BatchNorm1d(6))
        expected = fit(plain.Plain(), copy.deepcopy(model), batches(12, 4))
        torch.testing.assert_close(fit(potluck.Run(), model, batches(12, 4)), expected)
        assert fake_collectives.aborted.is_set() and len(fake_collectives.sums) <= 1
    """
    said = shell.potluck("launch", "--devices", 2, script(shell, source, direct=mode), mode).succeeds().err
    assert said.count(f"a trial sum over fakeccl failed on {fault}. The ranks talk over Gloo instead") == 1


def test_a_direct_backend_that_cannot_be_stopped_is_an_error(shell):
    source = """
        import potluck.distributed.direct
        potluck.distributed.direct._DEADLINE_SECONDS = 1
        fake_collectives.DirectGroup.abort = lambda self: time.sleep(500)
        potluck.Run()
    """
    error = shell.potluck("launch", "--devices", 2, script(shell, source, direct="stuck")).error()
    assert "fakeccl cannot be stopped. Set NCCL_P2P_DISABLE to 1" in error


def test_batch_norm_on_one_rank_alone_is_named_under_a_direct_backend(shell):
    source = """
        run = potluck.Run()
        model = run.prepare(mlp(nn.BatchNorm1d(6)))
        if run.is_main:
            model(torch.ones(2, 4, device=run.device))
        run.mean(1.0)
    """
    error = shell.potluck("launch", "--devices", 2, script(shell, source, direct="sound")).error()
    assert re.search(r"rank 0 reached BatchNorm in training mode .*script.py:\d+\); rank 1 reached run.mean", error)


def test_a_wait_on_the_devices_backward_thread_is_reported(shell):
    source = """
        import os, potluck.distributed.watchdog
        potluck.distributed.watchdog._SLOW_SECONDS = 1
        run = potluck.Run()
        loss = run.prepare(mlp(nn.BatchNorm1d(6)))(torch.ones(2, 4, device=run.device)).mean()
        while run.rank and not os.path.exists("go"): time.sleep(0.1)
        run.backward(loss, count=1)
    """
    process = shell.potluck("launch", "--virtual", 2, script(shell, source)).wait_for("The run goes on.")
    Path("go").touch()
    assert re.search(r"rank 0: waiting .* in run.backward \(script.py:\d+\) for rank 1", process.succeeds().err)


def test_stock_accelerate_gets_the_cpu_in_place_of_a_gpu_that_gloo_cannot_carry(shell):
    source = """
        from accelerate import Accelerator
        accelerator = Accelerator()
        model = accelerator.prepare(nn.Linear(1, 1))
        accelerator.backward(model(torch.full((1,), 1.0 + accelerator.process_index, device=accelerator.device)).sum())
        accelerator.print(accelerator.device, next(model.parameters()).grad.item())
    """
    process = shell.potluck("launch", "--virtual", 2, script(shell, source)).succeeds()
    assert process.out.split() == ["cpu", "1.5"]
    assert re.findall(r"so they run on the CPU.*(potluck.accelerate)", process.err) == ["potluck.accelerate"]


def test_a_pools_host_keeps_its_light_snapshots_on_the_device(tmp_path):
    source = """
        from potluck.training.checkpoint import elastic
        elastic._EXACT_ALLOWANCE, elastic._LIGHT_ALLOWANCE = (1e-9, 0), (1, 99)
        take, waits = elastic.ElasticCallback._take_snapshot, []
        def counting(self, *arguments):
            before = len(fake_device.waits)
            take(self, *arguments)
            waits.append(len(fake_device.waits) - before)
            assert any("running_mean" in name for name in self._light[0].tensors)
        elastic.ElasticCallback._take_snapshot = counting
        fit(potluck.Run(), mlp(*(nn.BatchNorm1d(6) for _ in range(5))), batches(32, 4), epochs=1)
        print(*waits)
    """
    with Shell(tmp_path, on_the_cpu=False) as shell:
        shell.env["CUDA_VISIBLE_DEVICES"] = "-1"
        host, invite = shell.host("--virtual", 1, "--sync", "exact", script(shell, source))
        shell.join(invite, "--virtual", 1, "script.py").succeeds()
        waits = list(map(int, host.succeeds().out.splitlines()[-1].split()))
    # The first is full, as is the one before the last batch.
    assert [bool(count) for count in waits] == [True, *[False] * 5, True]
