"""Memory caps, slowed devices and slow links. Times are only checked from below, which load cannot upset."""

import json

import pytest
from support.training import TRAINEE, assert_weights_are_plains

from potluck.config import settings


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("memory", "2GiB", 2 << 30),
        ("memory", "1.5 gb", 1_500_000_000),
        ("link", "20mbit,80ms", (2_500_000, 0.08)),
        ("link", "0.1s, 1Gbps", (125_000_000, 0.1)),
    ],
)
def test_units(name, text, value):
    assert settings.checked({name: text})[name] == value


def test_the_cap_counts_live_tensors_and_says_what_to_change(shell):
    source = """
        import pytest, torch, potluck
        data, model = torch.zeros(30 << 20), torch.nn.Linear(2048, 2048, bias=False)
        run = potluck.Run()
        mebibytes = lambda n: torch.empty(n << 18, device=run.device)
        for _ in range(10):
            mebibytes(60).view(-1, 2).add_(data[:2])
        run.prepare(model)
        held = mebibytes(40), run.state_dict(model)
        with pytest.raises(torch.OutOfMemoryError, match="allocate 10 MiB, with 56 MiB of its 64 MiB"):
            mebibytes(10)
        print("as expected")
        run.backward(model(torch.ones(2048)).sum())
    """
    process = shell.potluck("launch", "--cpu", "--memory", "64MiB", shell.script(source)).fails()
    assert process.out == "as expected\n"
    assert "torch.OutOfMemoryError" in process.err.splitlines()[-2]
    assert "batch_size and double --accumulate" in process.err.splitlines()[-1]


def test_plain_python_gets_the_advice_too(shell):
    process = shell.python(shell.script("import torch, potluck\npotluck.Run()\ntorch.empty(1 << 58)")).fails()
    assert "double --accumulate" in process.err.splitlines()[-1]


def test_a_rehearsal_changes_no_result(shell):
    options = "--memory", "1MiB", "--speeds", "1,0.5,1", "--link", "50mbit,2ms", "--shares", "3,1,2"
    shell.potluck("launch", "--cpu", "--virtual", 3, "--sync", "exact", *options, TRAINEE).succeeds()
    assert_weights_are_plains()


def test_speeds_and_the_link_take_their_time(shell):
    source = """
        import json, time, torch, potluck
        run = potluck.Run()

        def seconds(work):
            run.mean(0)
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        loader = run.prepare(torch.utils.data.DataLoader(range(8), 2))
        slowed = seconds(lambda: [time.sleep(0.1) for _ in loader])
        rounds = seconds(lambda: [run.mean(0) for _ in range(20)])
        bulk = seconds(lambda: run.gather(torch.zeros(250_000)))
        run.print(json.dumps([slowed, rounds, bulk]))
    """
    options = "--virtual", 2, "--speeds", "1,0.2", "--link", "8mbit,40ms"
    slowed, rounds, bulk = json.loads(shell.potluck("launch", "--cpu", *options, shell.script(source)).succeeds().out)
    assert slowed > 0.9 * 4 * 0.1 / 0.2
    assert rounds > 0.9 * 20 * 0.02
    assert bulk > 0.9
