"""Training on an accelerator, against plain PyTorch. Each test runs on the fake device, and on a GPU if there is one.

With one GPU, two ranks are virtual devices.
"""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from scenarios import dividing, like_plain, on_a_device
from scenarios.runner import DIVIDING, SCENARIOS, applies, play, scenarios_in
from support.plain import Plain, assert_within
from support.processes import TESTS, Shell

from potluck.hardware.transfer import Upload

_FOUND = torch.accelerator.current_accelerator(check_available=True)
GPU = _FOUND.type if _FOUND else "gpu"
COUNT = torch.accelerator.device_count() if _FOUND else 0
REAL = [pytest.mark.gpu, pytest.mark.skipif(not COUNT, reason="needs a GPU")]


def one(shell, device, *script):
    shell.potluck("launch", "--virtual", 1, *script).succeeds()


def two(shell, device, *script):
    shell.potluck("launch", "--devices" if device == GPU and COUNT > 1 else "--virtual", 2, *script).succeeds()


def pool(shell, device, *script):
    # Auto's choice follows the machine's load. A flag would overrule the scenarios that name a method.
    (shell.folder / "potluck.toml").write_text('sync = "exact"')
    host, invite = shell.host("--virtual", 1, "--shares", "3,1", *script)
    joiner = shell.join(invite, "--virtual", 1, *script)
    host.succeeds()
    joiner.succeeds()


@functools.cache
def played(folder, start, script, device, *arguments):
    """Each rank's results; or how the run failed, so that it is not tried again for each scenario."""
    with Shell(Path(tempfile.mkdtemp(dir=folder)), on_the_cpu=device == "fake" and start is not pool) as shell:
        shell.env |= {"CUDA_VISIBLE_DEVICES": "-1"} if device == "fake" else {}
        try:
            start(shell, device, TESTS / "scenarios" / script, device, *arguments)
        except (AssertionError, subprocess.TimeoutExpired) as failure:
            return str(failure)[-3000:]
    return [torch.load(path) for path in sorted(shell.folder.glob("rank*.pt"))]


@pytest.fixture
def ranks_of(tmp_path_factory):
    def ranks_of(start, *command):
        ranks = played(tmp_path_factory.getbasetemp(), start, *command)
        assert isinstance(ranks, list) and len(ranks) == (1 if start is one else 2), ranks
        return ranks

    return ranks_of


def case(start, device, name, group):
    marks = [pytest.mark.xdist_group(f"{group} {start.__name__} {device}"), *REAL * (device == GPU)]
    return pytest.param(start, device, name, marks=marks, id=f"{device}-{start.__name__}-{name}")


@pytest.mark.parametrize(
    ("start", "device", "name"),
    [
        case(start, device, name, "fp32")
        for start, device in [(two, "fake"), (pool, "fake"), (one, GPU), (two, GPU), (pool, GPU)]
        for name in on_a_device.CASES
        if on_a_device.is_played(name, device)
    ],
)
def test_in_fp32(ranks_of, start, device, name):
    for failures in ranks_of(start, "on_a_device.py", device):
        assert failures[name] is None, failures[name]


# On the fake device, test_loops.py and test_big_models.py play these.
needs_float64 = pytest.mark.skipif(GPU == "mps", reason="needs float64")
# Compiling for a GPU takes minutes.
LOOPS = [name for name in SCENARIOS if name not in ("compiled_before_and_after_prepare",)]


@needs_float64
@pytest.mark.parametrize(("start", "device", "name"), [case(two, GPU, name, "loops") for name in LOOPS])
def test_every_loop_in_float64(ranks_of, start, device, name):
    ranks = ranks_of(start, "runner.py", device)
    for outcome, result in (results[name] for results in ranks):
        assert outcome == "returned", result
        assert_within(result, ranks[0][name][1], 0)
    if name in scenarios_in(like_plain):
        assert_within(ranks[0][name][1], play(name, Plain), 1e-12)


@needs_float64
@pytest.mark.parametrize(
    ("start", "device", "name"),
    [
        case(two, GPU, f"{strategy} {name}", strategy)
        for strategy in ("shard", "split")
        for name in DIVIDING
        if applies(name, strategy)
    ],
)
def test_every_big_model_in_float64(ranks_of, start, device, name):
    strategy, scenario = name.split()
    expected = play(scenario, Plain) if scenario in scenarios_in(dividing) else None
    for outcome, result in (results[name] for results in ranks_of(start, "runner.py", device, strategy)):
        assert outcome == "returned", result
        assert_within(result, expected, 1e-12)


@pytest.mark.gpu
@pytest.mark.skipif(GPU != "cuda", reason="needs CUDA")
def test_uploads_reuse_their_memory_while_the_host_runs_ahead():
    device = torch.device("cuda", 0)
    blocks, total = [torch.full([8 << 20], 1.0 + n).pin_memory() for n in range(12)], torch.zeros(1, device=device)
    total += Upload(blocks[:1], device).wait()[0][-1]
    before = torch.cuda.memory_reserved()
    torch.cuda._sleep(10**9)
    for block in blocks[1:]:
        total += Upload([block], device).wait()[0][-1]
    assert torch.cuda.memory_reserved() - before <= 2 * blocks[0].nbytes
    assert total.item() == sum(range(1, 13))


def losses_in(line):
    return map(float, re.fullmatch(r"loss (\S+) -> (\S+)", line).groups())


@pytest.mark.parametrize("options", [pytest.param([], marks=REAL), pytest.param(["--pool"], marks=REAL)])
def test_the_demo_learns(tmp_path, options):
    with Shell(tmp_path, on_the_cpu=False) as shell:
        lines = shell.potluck("demo", *options).succeeds().out.splitlines()
    first, last = losses_in(lines[-1])
    assert f"2 ranks on {GPU}" in lines[0]
    assert last < first - 2


def test_the_demos_script_learns_on_the_fake_device(shell):
    source = """
        from potluck.cli.demo import train
        from support import fake_device
        fake_device.install()
        train.STEPS = 20
        train.main()
    """
    lines = shell.potluck("launch", "--virtual", 2, shell.script(source)).succeeds().out.splitlines()
    first, last = losses_in(lines[-1])
    assert "2 ranks on fake" in lines[0]
    assert last < first - 1
