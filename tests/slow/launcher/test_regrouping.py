"""Members that change while the other machines' scripts go on."""

import dataclasses
import os
import random
import re
from pathlib import Path

import pytest
import torch
from support.faults import KINDS, Line, endure
from support.processes import posix_only, wait_until
from support.training import WHOLE_LOOP, assert_whole_loop_is_plain, order, steps_in, train_together

from potluck.distributed.pool.invite import Invite

pytestmark = posix_only
#: For the long runs that the docs report.
SEEDS = range(*map(int, os.environ.get("POTLUCK_TEST_SEEDS", "1").split(":")))
FAULTS = int(os.environ.get("POTLUCK_TEST_FAULTS", len(KINDS)))
EXACT = "--sync", "exact", "--no-progress"
RESTART = "starting the script again"


def drawn_faults(seed, count):
    kinds = [KINDS[number % len(KINDS)] for number in range(seed * count, (seed + 1) * count)]
    random.Random(seed).shuffle(kinds)
    return kinds


@pytest.mark.timeout(60 * FAULTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_seeded_faults_under_exact_sync(shell, seed):
    host, epochs = endure(shell, drawn_faults(seed, FAULTS), seed, silence=3)
    steps, plain = assert_whole_loop_is_plain(host, epochs)
    assert steps == plain
    assert RESTART not in host.err


@pytest.mark.timeout(60 * FAULTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_seeded_faults_under_local_sync(shell, seed):
    kinds = drawn_faults(seed, FAULTS) if "POTLUCK_TEST_FAULTS" in os.environ else ["late join", "kill", "late join"]
    host, epochs = endure(shell, kinds, seed, silence=3, sync="local")
    first, *others = (torch.load(path) for path in sorted(Path().glob("result*.pt")))
    assert others and all(weight.isfinite().all() for weight in first["weights"].values())
    for other in others:
        torch.testing.assert_close(other["weights"], first["weights"], atol=0, rtol=0)
    assert first["seen"] == list(range(1, 6 * epochs + 1))
    assert RESTART not in host.err


@pytest.mark.parametrize(
    ("places", "options", "orders"),
    [
        (["forward", "backward", "update", "evaluation", "save"], [], {"saves": True}),
        # The lost rank is not the last, so the last one gets another number.
        (
            ["evaluation", "backward"],
            ["--machines", 3, "--checkpoint-dir", "saved", "--checkpoint-every", 2],
            {"spared": 1},
        ),
        # The second dies after its header, so that only the sum misses it.
        (["backward", "sum"], ["--machines", 3], {"loading": {"stream": True, "norm": False}}),
        (["backward"], ["--shares", "3,1"], {"loading": {"num_workers": 1, "persistent_workers": True}}),
    ],
    ids=["two machines", "three machines", "a stream", "loader workers"],
)
@pytest.mark.versions
def test_a_death_at_each_point_of_a_loop_restarts_nobody(shell, places, options, orders):
    epochs, size = 12 * len(places) + 10, 3 if "--machines" in options else 2
    order(epochs=epochs, crawl=0.03, **orders)
    host, invite = shell.host(*EXACT, *options, WHOLE_LOOP)
    for losses, place in enumerate([None, *places]):
        if place is not None:
            Path(f"die in {place}").touch()
            host.wait_for("its connection closed. The others go on", losses)
            train_together(host, size - 1)
        for _ in range(1 if losses else size - 1):
            joiner = shell.join(invite, WHOLE_LOOP)
        train_together(host, size)
    Path("go").touch()
    steps, plain = assert_whole_loop_is_plain(host.succeeds(), epochs, **orders.get("loading", {}))
    assert steps == plain
    assert torch.load("result0.pt")["seen"] == list(plain)
    assert RESTART not in host.err and "lacks its samples" not in host.err
    assert "receiving the host's state" in joiner.succeeds().err


def test_a_step_of_several_batches_is_run_again_whole(shell):
    order(epochs=30, crawl=0.03, loading={"batch_size": 4, "norm": False})
    host, invite = shell.host(*EXACT, "--accumulate", 2, "--micro-batches", 2, WHOLE_LOOP)
    shell.join(invite, WHOLE_LOOP)
    train_together(host, 2)
    Path("die in backward").touch()
    train_together(host, 1)
    shell.join(invite, "--virtual", 2, WHOLE_LOOP)
    train_together(host, 3)
    Path("go").touch()
    assert_whole_loop_is_plain(host.succeeds(), 30, norm=False)
    assert RESTART not in host.err


ENDING = """
    import os, time, pathlib, potluck, torch
    from fork_client import kill_this_machine
    from scenarios.parts import *
    run, model = potluck.Run(), mlp()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(40, 8))
    for epoch in run.epochs(2):
        for x, y in loader:
            loss = squared_error(model, (x, y))
            run.backward(loss); optimizer.step(); optimizer.zero_grad()
    inputs, targets = [], []
    def die(place):
        if run.rank and place == PLACE and len(targets) == 2:
            time.sleep(0.3)
            kill_this_machine()
    with torch.no_grad():
        for x, y in loader:
            die("before"); inputs.append(run.gather(x))
            die("between"); targets.append(run.gather(y))
    if run.is_main:
        torch.save([epoch, loss.item(), torch.cat(inputs), torch.cat(targets)], "model.pt")
"""


@pytest.mark.parametrize("place", ["before", "between"])
def test_a_joiner_dies_in_the_evaluation_after_training(shell, place):
    """Case 57. Between two gathers of one batch, only a restart keeps their rows alike."""
    from scenarios.parts import samples

    host, invite = shell.host(*EXACT, shell.script(ENDING.replace("PLACE", repr(place))))
    shell.join(invite, "script.py").fails()
    assert (RESTART in host.succeeds().err) == (place == "between")
    epoch, _, *gathered = torch.load("model.pt")
    assert epoch == 1
    torch.testing.assert_close(gathered, list(samples(40).tensors))


COUNTING = """
    import os, time, potluck, torch
    from scenarios.parts import *
    run, model, count = potluck.Run(), mlp(), 0
    model, optimizer, loader = run.prepare(model, sgd(model), batches(4000, 4))
    for epoch in run.epochs(1):
        for batch in loader:
            count += 1
            BODY
            run.backward(squared_error(model, batch)); optimizer.step(); optimizer.zero_grad()
            if run.is_main:
                open("size", "w").write(str(run.world_size)); print("step", run.step)
            time.sleep(0.05)
"""


def test_a_latecomer_that_calls_by_its_own_counter_has_all_start_again(shell):
    host, invite = shell.host(*EXACT, shell.script(COUNTING.replace("BODY", "count == 1 and run.mean(1.0)")))
    shell.join(invite, "script.py")
    train_together(host, 2)
    shell.join(invite, "script.py")
    train_together(host, 3)
    assert "makes other calls than the host, so all start again" in host.err
    steps = [step for step, _ in steps_in(host)][:-1]
    assert steps == list(range(1, len(steps) + 1))


def test_a_latecomer_whose_rate_follows_its_own_counter_is_sent_away(shell):
    script = shell.script(COUNTING.replace("BODY", "optimizer.param_groups[0]['lr'] = 0.1 / count"))
    host, invite = shell.host(*EXACT, script)
    shell.join(invite, script)
    train_together(host, 2)
    assert "its learning rate is 0.1, and the host's" in shell.join(invite, script).error()
    train_together(host, 2)
    assert "must follow run.step" in host.err and RESTART not in host.err and "drift" not in host.err


@pytest.mark.parametrize("sync", ["exact", "local"])
def test_a_latecomer_gets_only_what_it_lacks(shell, sync):
    source = """
        import time, potluck, torch
        from scenarios.parts import *
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 2048).requires_grad_(False), nn.Linear(2048, 2))
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])
        run = potluck.Run()
        model, optimizer, loader = run.prepare(model, optimizer, batches(4000, 4))
        for batch in run.steps(1000, loader):
            run.backward(squared_error(model, batch)); optimizer.step(); optimizer.zero_grad()
            run.print("step", run.step)
            time.sleep(0.05)
    """
    host, invite = shell.host("--sync", sync, "--machines", 1, shell.script(source))
    joiner = shell.join(invite, "script.py")
    host.wait_for("2 machine(s), with 2 device(s), go on from step")
    wait_until(lambda: "100% of " in joiner.err)
    size, unit = joiner.err.partition("100% of ")[2].split()[:2]
    # The trained weights take 26 KiB, and the generators about 30 KiB.
    assert unit == "KiB" and (78 < float(size) < 130 if sync == "exact" else 26 < float(size) < 78)


@pytest.mark.parametrize("machines", [1, 2])
def test_under_local_sync_a_latecomer_fetches_the_weights_while_the_others_train(shell, machines):
    source = """
        import os, time, potluck, torch
        from scenarios.parts import *
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 800), nn.Tanh(), nn.Linear(800, 800), nn.Tanh(), nn.Linear(800, 2))
        run, data = potluck.Run(), samples(400).tensors[0]
        loader = DataLoader(TensorDataset(data, data[:, :2] * 2), 20, shuffle=True)
        model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters(), 1e-4), loader)
        for epoch in run.epochs(1000):
            for batch in loader:
                run.backward(squared_error(model, batch)); optimizer.step(); optimizer.zero_grad()
                run.print("step", run.step)
                time.sleep(0.02)
            if run.world_size > MACHINES:
                break
        torch.save([run.state_dict(model), squared_error(model, loader.dataset.tensors)], f"result{run.rank}.pt")
    """
    host, invite = shell.host(
        "--sync", "local", "--machines", machines, shell.script(source.replace("MACHINES", str(machines)))
    )
    for _ in range(machines - 1):
        shell.join(invite, "script.py")
    host.wait_for("step 40")
    log = shell.join(invite, "script.py").succeeds().err
    assert "catching up while the others train [####################] 100%" in log
    # Only the generators and the place in the data are left for the pause.
    assert re.search(r"receiving the host's state .* of [1-4]\d[.\d]* KiB", log)
    assert RESTART not in host.succeeds().err
    first, last = torch.load("result0.pt"), torch.load(f"result{machines}.pt")
    torch.testing.assert_close(first, last, atol=0, rtol=0)
    assert first[1] < 0.1


def test_the_host_says_how_long_a_newcomer_will_hold_up_exact_sync(shell):
    source = """
        import time, potluck
        from scenarios.parts import *
        run, model = potluck.Run(), nn.Sequential(nn.Linear(4, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 2))
        model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters()), batches(400, 4))
        for batch in run.steps(10_000, loader):
            run.backward(squared_error(model, batch)); optimizer.step(); optimizer.zero_grad()
            time.sleep(0.05)
    """
    host, text = shell.host(*EXACT, "--machines", 1, shell.script(source))
    invite = Invite.decode(text)
    with Line(int(invite.url.rpartition(":")[2]), rate=3e6) as line:
        shell.join(dataclasses.replace(invite, url=f"ws://127.0.0.1:{line.port}").encode(), "script.py")
        host.wait_for("training pauses for up to ")
        assert "go on from step" not in host.err
    assert re.search(r"pauses for up to [\d.]+ s, while a new machine gets 11\.\d+ MiB", host.err)
