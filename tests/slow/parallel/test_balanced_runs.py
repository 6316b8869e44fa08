"""Shares that follow speed, and `--sync auto`, between real processes."""

import json
import re

SLOW_RANK = """
import json, sys, time, potluck
from scenarios.parts import *
from support.plain import Plain
torch.set_default_dtype(torch.float64)

def train(run, seconds_a_sample):
    torch.manual_seed(0)
    sizes = []
    def loss_of(model, batch):
        sizes.append(len(batch[0]))
        time.sleep(seconds_a_sample * sizes[-1])
        return squared_error(model, batch)
    return fit(run, mlp(), batches(800, 16, shuffle=True, num_workers=run.world_size - 1 - run.rank), loss_of, 1), sizes

run = potluck.Run()
weights, sizes = train(run, float(sys.argv[1 + run.rank]))
torch.testing.assert_close(weights, train(Plain(), 0)[0], atol=1e-12, rtol=0)
run.print(json.dumps(sizes))
"""


def test_shares_change_during_prefetch_and_the_weights_stay_plains(shell):
    process = shell.potluck("launch", "--cpu", "--virtual", 2, shell.script(SLOW_RANK), 0.004, 0.024).succeeds()
    sizes = json.loads(process.out)
    assert sizes[0] == 8
    assert sizes[-1] > 10
    assert "shares now follow" in process.err


def test_the_faster_device_takes_no_more_than_fits(shell):
    source = """
        import time, potluck
        from scenarios.parts import *
        run, model = potluck.Run(), mlp()
        def loss_of(model, batch):
            held = torch.empty(len(batch[0]), 1 << 18)
            time.sleep(len(held) * (0.001 + 0.01 * run.rank))
            run.print(len(held))
            return squared_error(model, batch)
        fit(run, model, batches(800, 32), loss_of, 1)
    """
    process = shell.potluck("launch", "--cpu", "--virtual", 2, "--memory", "24MiB", shell.script(source)).succeeds()
    assert max(map(int, process.out.split())) == 20


def test_a_machine_that_only_slows_the_pool_is_told_and_left_idle(shell):
    source = """
        import sys, time, potluck
        from scenarios.parts import *
        run, model = potluck.Run(), mlp()
        def loss_of(model, batch):
            time.sleep(0.3 * run.rank)
            return squared_error(model, batch)
        fit(run, model, batches(800, 8), loss_of, 1)
        print("finished on", run.world_size)
    """
    host, invite = shell.host("--sync", "exact", shell.script(source))
    joiner = shell.join(invite, "script.py")
    assert host.succeeds().out.endswith("finished on 1\n")
    assert "only slows the run" in host.err
    assert "this machine is left idle" in joiner.succeeds().err


def test_a_machine_that_falls_behind_under_local_sync_gets_less_until_the_pass_ends(shell):
    source = """
        import json, time, torch, potluck
        run, model = potluck.Run(), torch.nn.Linear(1, 1)
        loader = torch.utils.data.DataLoader(torch.arange(32 * 14), 32)
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
        seen = []
        for _ in run.epochs(2):
            for batch in loader:
                seen.append(batch.tolist())
                time.sleep(0.04 + 1.5 * (run.rank == 1 and len(seen) == 3))
                run.backward(model(torch.ones(len(batch), 1)).mean())
                optimizer.step()
                optimizer.zero_grad()
        print(json.dumps(seen))
    """
    host, invite = shell.host("--sync", "local", shell.script(source))
    machines = host, shell.join(invite, "script.py")
    first, second = (json.loads(machine.succeeds().out.splitlines()[-1]) for machine in machines)
    assert [index for pair in zip(first, second, strict=True) for part in pair for index in part] == [*range(448)] * 2
    assert (len(second[0]), len(second[14])) == (16, 16)
    assert len(second[13]) < 16


def test_auto_goes_local_on_a_slow_link(shell):
    source = """
        import time, potluck
        from scenarios.parts import *
        run = potluck.Run()
        model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 2))
        def loss_of(model, batch):
            time.sleep(0.005 * len(batch[0]))
            return squared_error(model, batch)
        weights = fit(run, model, batches(160, 16), loss_of)
        assert all(torch.equal(*run.gather(value[None])) for value in weights.values())
    """
    process = shell.potluck(
        "launch", "--cpu", "--virtual", 2, "--link", "20mbit,200ms", shell.script(source)
    ).succeeds()
    assert "sync auto: local" in process.err
    assert "normalises each share apart under local sync" in process.err


def test_auto_makes_its_choice_in_a_loop_without_a_loader(shell):
    source = """
        import time, torch, potluck
        run, model = potluck.Run(), torch.nn.Linear(512, 256)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters()))
        for _ in range(15):
            time.sleep(0.5 if run.step == 0 else 0.01)
            run.backward(model(torch.ones(512)).mean(), count=1)
            optimizer.step()
            optimizer.zero_grad()
    """
    said = (
        shell.potluck("launch", "--cpu", "--virtual", 2, "--link", "10mbit,10ms", shell.script(source)).succeeds().err
    )
    assert "compressed while it times them" in said
    assert re.search(r"sync auto: (local|compressed)\. A step computes for", said)
    assert "shares now" not in said
