"""`shard`, `split`, `auto` and the memory savers, against plain PyTorch."""

import functools
import json
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from scenarios import dividing, pipelined
from scenarios.runner import DIVIDING, applies, play, scenarios_in
from support.plain import Plain, assert_within
from support.processes import TESTS, Shell, posix_only
from support.training import SAVING, TRAINEE, assert_weights_are_plains, order

RUNNER = TESTS / "scenarios" / "runner.py"
BOTH = "shard,split"
LIKE_PLAIN = [*scenarios_in(dividing), *scenarios_in(pipelined)]
IN_A_POOL = ["tied_llama", "gpt2_with_its_own_checkpointing", "sequential_cnn", "checkpoints_move_between_strategies"]
IN_A_POOL += ["a_pipelined_llama_with_tied_weights_and_padding"]
STREAMING = ["streamed_frozen_blocks", "streamed_weights_follow_a_load_and_refuse_a_thaw"]
SAVING_MEMORY = ["all_savers_at_once", "lora", "saving_between_micro_batches", "optimizer_state_on_the_cpu"]
ON_2_X_2 = [
    "all_savers_at_once",
    "case_20_parts_with_norms_3_and_4",
    "placement_by_hand",
    "layers_that_cannot_run_in_pieces",
]
# FSDP needs streams, and transformers more operations, than the fake device has.
ON_FAKE_DEVICES = ["tangled_model_with_recomputed_batch_norm", "gan_of_two_models", "optimizer_state_on_the_cpu"]
ON_FAKE_DEVICES += ["an_autograd_function_between_the_layers", "activations_in_eight_bits"]


def launch(*options):
    return lambda shell, *arguments: shell.potluck("launch", *options, RUNNER, *arguments).succeeds()


def pool(shell, *arguments):
    host, invite = shell.host("--relay", shell.relay(), RUNNER, *arguments)
    shell.join(invite, RUNNER, *arguments).succeeds()
    host.succeeds()


ARRANGEMENTS = {
    "2 replicas": (
        launch("--cpu", "--virtual", 2, "--shares", "3,1"),
        "cpu",
        "replicate",
        2,
        SAVING_MEMORY + STREAMING,
    ),
    "2 ranks": (launch("--cpu", "--virtual", 2), "cpu", BOTH, 1, list(DIVIDING)),
    "2 x 2": (launch("--cpu", "--virtual", 4), "cpu", BOTH, 2, [*IN_A_POOL, *ON_2_X_2]),
    "pool": (pool, "cpu", BOTH, 1, IN_A_POOL),
    "2 fake devices": (launch("--virtual", 2), "fake", "split", 1, ON_FAKE_DEVICES),
}


def marks_of(arrangement):
    return [pytest.mark.xdist_group(f"big {arrangement}"), *[pytest.mark.versions] * (arrangement == "2 ranks")]


@functools.cache
def played(arrangement, folder):
    """Each rank's results; or how the run failed, so that it is not tried again for each scenario."""
    start, device, strategies, replicas, names = ARRANGEMENTS[arrangement]
    with Shell(Path(tempfile.mkdtemp(dir=folder))).preloads("transformers") as shell:
        try:
            start(shell, device, strategies, replicas, *names)
        except (AssertionError, subprocess.TimeoutExpired) as failure:
            return str(failure)[-3000:]
    return [torch.load(path) for path in sorted(shell.folder.glob("rank*.pt"))]


@pytest.mark.parametrize(
    ("arrangement", "strategy", "name"),
    [
        pytest.param(arrangement, strategy, name, marks=marks_of(arrangement))
        for arrangement, (_, _, strategies, _, names) in ARRANGEMENTS.items()
        for strategy in strategies.split(",")
        for name in names
        if applies(name, strategy)
    ],
)
def test_scenario(arrangement, strategy, name, tmp_path_factory):
    ranks = played(arrangement, tmp_path_factory.getbasetemp())
    assert isinstance(ranks, list) and len(ranks) >= 2, ranks
    expected = play(name, Plain) if name in LIKE_PLAIN else None
    for outcome, result in (results[f"{strategy} {name}"] for results in ranks):
        assert outcome == "returned", result
        assert_within(result, expected, 1e-12)


TOO_BIG = """
    import json, sys, torch, potluck
    from potluck.hardware.memory import peak_bytes
    from torch import nn

    width, count = map(int, sys.argv[1:])
    layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count))
    model, data = nn.Sequential(*layers), torch.utils.data.TensorDataset(*torch.randn(2, 16, width))
    run = potluck.Run()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = run.prepare(model, optimizer, torch.utils.data.DataLoader(data, 8))
    for x, y in loader:
        run.backward((model(x) - y).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    print(json.dumps([run.rank, peak_bytes(run.device)]))
"""


def test_auto_shards_what_one_device_cannot_hold_and_foresees_its_peak(shell):
    command = "--memory", "45MiB", "--strategy", "auto", shell.script(TOO_BIG), 256, 64
    alone = shell.potluck("launch", "--cpu", *command)
    together = shell.potluck("launch", "--cpu", "--virtual", 2, *command).succeeds()
    assert "That may not fit" in alone.fails().err
    assert "OutOfMemoryError" in alone.err
    foreseen = re.search(r"strategy auto: shard, .* needs ([\d.]+) MiB of its 45 MiB; replicate would", together.err)
    peak = max(json.loads(line)[1] for line in together.out.splitlines())
    assert float(foreseen[1]) * 2**20 == pytest.approx(peak, rel=0.1)


def test_auto_splits_over_unequal_devices_by_their_memory(shell):
    options = "--virtual", 2, "--memory", "55MiB,18MiB", "--strategy", "auto"
    process = shell.potluck("launch", "--cpu", *options, shell.script(TOO_BIG), 256, 64).succeeds()
    assert "strategy auto: split" in process.err
    peaks = dict(map(json.loads, process.out.splitlines()))
    assert peaks[0] / peaks[1] == pytest.approx(3, rel=0.1)


def test_ranks_that_take_different_blocks_are_told(shell):
    source = """
        import torch, potluck

        class Routed(torch.nn.ModuleList):
            def forward(self, x):
                return self[run.rank](x)

        run = potluck.Run(strategy="shard")
        run.prepare(Routed([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]))(torch.ones(2))
    """
    error = shell.potluck("launch", "--cpu", "--virtual", 2, shell.script(source)).error()
    assert re.search("rank 0 reached gathering 0 .* rank 1 reached gathering 1", error)


@posix_only
def test_a_split_pool_that_loses_a_machine_goes_back_to_its_checkpoint(shell):
    shell.env["POTLUCK_TEST_SILENCE"] = "3"
    order(die_at=7, await_joiner_at=9)
    host, invite = shell.host("--strategy", "split", "--no-progress", *SAVING, TRAINEE)
    shell.join(invite, TRAINEE).fails()
    host.wait_for("resuming from").wait_for("step 9")
    shell.join(invite, TRAINEE).succeeds()
    assert host.succeeds().err.count("potluck: split: ") == 2
    assert Path("size").read_text() == "2"
    assert_weights_are_plains()


@posix_only
def test_a_pool_of_two_replicas_that_loses_a_machine_goes_on_with_one(shell):
    shell.env["POTLUCK_TEST_SILENCE"] = "3"
    order(die_at=7)
    options = "--strategy", "shard", "--replicas", 2, "--machines", 3, "--no-progress", *SAVING
    host, invite = shell.host(*options, TRAINEE)
    dying = shell.join(invite, TRAINEE)
    host.wait_for("2 of 3 machines")
    staying = shell.join(invite, "--virtual", 2, TRAINEE)
    dying.fails()
    assert "now has 3 device(s), so it trains 1 replica(s) in place of 2" in host.succeeds().err
    staying.succeeds()
    assert_weights_are_plains()
