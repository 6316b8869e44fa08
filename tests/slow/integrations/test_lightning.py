"""Lightning with Potluck's strategy, against Lightning alone in one process."""

import pytest
import torch
from support import churn
from support.processes import TESTS

SCRIPT = TESTS / "scenarios" / "with_lightning.py"
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.preloads("lightning")]


@pytest.fixture
def scenarios(monkeypatch):
    """Imported late, since Lightning takes seconds to import. Seeding it leaves variables behind."""
    from scenarios import with_lightning

    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")
    return with_lightning


def assert_like_one_process(function, *results):
    expected = function(lambda: "auto")
    for result in results:
        # Lightning keeps logged values in fp32.
        torch.testing.assert_close(result[function.__name__], expected, atol=1e-10, rtol=1e-6)


@pytest.mark.versions
def test_a_pool_with_unequal_shares_and_no_shared_disk(shell, scenarios):
    host, invite = shell.elsewhere("host").host("--relay", shell.relay(), "--shares", "3,1", SCRIPT, "pool")
    shell.elsewhere("guest").join(invite, SCRIPT, "pool").succeeds()
    host.succeeds()
    ranks = torch.load("host/rank0.pt"), torch.load("guest/rank1.pt")
    for function in scenarios.LIKE_ONE_PROCESS:
        assert_like_one_process(function, *ranks)
    for sync in ("compressed", "local"):
        (method, weights, metrics, _), (_, theirs, _, _) = (rank[sync] for rank in ranks)
        assert method == sync
        assert metrics["loss"] < 0.2
        torch.testing.assert_close(weights, theirs, atol=0, rtol=0)
    stock = scenarios.trainer_with(lambda: "auto", max_epochs=3, limit_val_batches=0)
    stock.fit(scenarios.Net(), scenarios.batches(29, 6), ckpt_path="host/saved/step=14.ckpt")
    assert stock.global_step == 15


@pytest.mark.parametrize(("name", "count"), [("through_churn", 12), ("regrouping", 16)])
def test_a_pool_that_loses_and_gains_a_machine_repeats_no_step(shell, scenarios, name, count):
    """Only a script's first training goes on without a restart."""
    _, steps = churn.endure(shell, SCRIPT, name, restarts=name == "through_churn")
    assert [step for step, _ in steps] == list(range(1, count + 1))
    assert (steps[0][1], min(ranks for _, ranks in steps), steps[-1][1]) == (2, 1, 2)
    assert_like_one_process(getattr(scenarios, name), torch.load("rank0.pt"), torch.load("second/rank1.pt"))


@pytest.mark.parametrize(
    "flags",
    [
        "--strategy split --pipeline 2 --stream-frozen",
        "--strategy shard --micro-batches 2 --offload-optimizer",
        "--micro-batches 3 --stream-frozen",
    ],
)
def test_strategies_and_savers(shell, scenarios, flags):
    shell.elsewhere("workers").potluck("launch", "--cpu", "--virtual", 2, *flags.split(), SCRIPT, "divided").succeeds()
    for function in scenarios.DIVIDED:
        assert_like_one_process(function, torch.load("workers/rank0.pt"), torch.load("workers/rank1.pt"))


def test_all_gather_carries_gradients_and_ctrl_c_saves(shell, scenarios):
    shell.potluck("launch", "--cpu", "--virtual", 2, "--shares", "1,1", SCRIPT, "even").succeeds()
    assert_like_one_process(scenarios.a_loss_over_the_gathered_batch, torch.load("rank0.pt"), torch.load("rank1.pt"))
    assert_like_one_process(scenarios.interrupted, torch.load("rank0.pt"), torch.load("rank1.pt"))


def test_lightning_takes_the_strategy_on_a_mac(scenarios, monkeypatch):
    from lightning.pytorch.accelerators import MPSAccelerator

    from potluck.lightning import PotluckStrategy

    monkeypatch.setattr(MPSAccelerator, "is_available", lambda *_: True)
    monkeypatch.setattr(MPSAccelerator, "parse_devices", lambda *_: [0])
    monkeypatch.setattr(MPSAccelerator, "get_parallel_devices", lambda *_: [torch.device("mps")])
    strategy = scenarios.trainer_with(PotluckStrategy, precision="32-true", accelerator="mps").strategy
    assert strategy.parallel_devices == [torch.device("mps")]


def test_one_process_gives_lightnings_own_result(scenarios):
    from potluck.lightning import PotluckStrategy

    for function in scenarios.LIKE_ONE_PROCESS:
        assert_like_one_process(function, {function.__name__: function(PotluckStrategy)})


def test_a_stored_checkpoint_still_resumes_at_its_batch(scenarios):
    """Written by commit 7922331, two batches into the second epoch. Never write it again."""
    from potluck.lightning import PotluckStrategy

    expected, steps = scenarios.resuming_in_the_middle_of_an_epoch(lambda: "auto")
    trainer = scenarios.trainer_with(PotluckStrategy, max_epochs=3, limit_val_batches=0)
    torch.manual_seed(1)
    stored = TESTS / "formats" / "lightning" / "step7.ckpt"
    trainer.fit(scenarios.Net(), scenarios.batches(29, 6, shuffle=True), ckpt_path=stored)
    assert trainer.global_step == steps
    # The data and the first weights are drawn in fp32, which another kind of CPU rounds differently.
    torch.testing.assert_close(scenarios.outcome(trainer)[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("asked", "running", "note"),
    [("fp16", None, "instead of fp16 on the CPU"), ("fp16-forced", "16-mixed", ""), ("bf16", "bf16-mixed", "")],
)
def test_precision_is_honoured_or_explained(scenarios, capsys, asked, running, note):
    from potluck.lightning import PotluckStrategy

    dtypes, losses = set(), []
    for strategy in (lambda: "auto", lambda: PotluckStrategy(precision=asked)):
        trainer = scenarios.trainer_with(strategy, precision="32-true", max_epochs=4)
        model, dtypes = scenarios.Net(), set()
        model.layers[0].register_forward_hook(lambda _, __, output, dtypes=dtypes: dtypes.add(output.dtype))
        trainer.fit(model, scenarios.batches(30, 6), scenarios.batches(30, 6))
        losses.append(float(trainer.callback_metrics["loss"]))
    assert trainer.precision == running or running is None
    assert dtypes == {{"16-mixed": torch.half, "bf16-mixed": torch.bfloat16, "32-true": torch.float}[trainer.precision]}
    assert note in capsys.readouterr().err
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
