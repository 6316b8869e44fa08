"""Real processes that crash, are told to stop, and start again."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from support.processes import posix_only
from support.training import SAVING, TRAINEE, assert_weights_are_plains, order, plain_steps, steps_in


def launch(shell, ranks, *options):
    return shell.potluck("launch", "--cpu", "--virtual", ranks, *options, TRAINEE)


def test_case_12_saved_on_2_ranks_and_resumed_on_1_and_on_4(shell):
    order(crash_at=8)
    assert "a planted fault" in launch(shell, 2, "--shares", "3,1", *SAVING).fails().err
    shutil.copytree("saved", "copy")
    for ranks, folder in ((1, "saved"), (4, "copy")):
        process = launch(shell, ranks, "--checkpoint-dir", folder).succeeds()
        assert "step 7, epoch 1" in process.err
        assert steps_in(process) == plain_steps()[7:]
        assert_weights_are_plains()


def test_restarts_go_on_from_the_checkpoint(shell):
    order(crash_at=8)
    process = launch(shell, 2, "--max-restarts", 1, *SAVING).succeeds()
    assert process.err.count("a planted fault\n") == process.err.count("restart 1 of 1") == 1
    assert steps_in(process) == plain_steps()[:8] + plain_steps()[7:]
    assert_weights_are_plains()


def test_restarts_run_out(shell):
    process = shell.potluck("launch", "--cpu", "--max-restarts", 2, shell.script("print('try'); exit(3)")).fails()
    assert (process.out, process.popen.returncode) == ("try\n" * 3, 3)


def start_paused(shell, how):
    order(pause_at=7)
    Path("potluck.toml").write_text('checkpoint_dir = "saved"')
    process = shell.python(TRAINEE) if how == "python" else launch(shell, 2, "--max-restarts", 1)
    return process.wait_for("step 7")


@posix_only
@pytest.mark.parametrize("how", ["python", "launch"])
@pytest.mark.parametrize("status", [130, 143])
def test_a_signal_saves_at_the_next_step(shell, how, status):
    first = start_paused(shell, how)
    first.press_ctrl_c() if status == 130 else first.popen.send_signal(signal.SIGTERM)
    first.wait_for("saving at the next step")
    Path("go").touch()
    assert first.fails().popen.returncode == status
    assert "stopped on request" in first.err.splitlines()[-1]
    assert "Traceback" not in first.err
    assert len(steps_in(first)) in (7, 8)
    assert steps_in(first, shell.python(TRAINEE).succeeds()) == plain_steps()
    assert_weights_are_plains()


@posix_only
@pytest.mark.fresh
@pytest.mark.parametrize(("context", "name"), [("spawn", "SIGINT"), ("fork", "SIGTERM")])
def test_a_signal_that_reaches_the_loaders_workers_too_still_saves(shell, context, name):
    loading = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": context}
    order(pause_at=1, loading=loading)
    first = launch(shell, 2, "--checkpoint-dir", "saved", "--accumulate", 3).wait_for("step 1")
    os.killpg(first.popen.pid, getattr(signal, name))
    first.wait_for("saving at the next step")
    Path("go").touch()
    assert "stopped on request, and saved step 2" in first.fails().err.splitlines()[-1]
    assert "Traceback" not in first.err
    order()
    batches = [batch for _, batch in steps_in(first, launch(shell, 1, "--checkpoint-dir", "saved").succeeds())]
    assert batches == [batch for _, batch in plain_steps()]


@posix_only
@pytest.mark.parametrize("how", ["python", "launch"])
def test_a_second_ctrl_c_stops_at_once(shell, how):
    process = start_paused(shell, how)
    process.press_ctrl_c()
    process.wait_for("saving at the next step").press_ctrl_c()
    process.fails()
    assert [path.name for path in Path("saved").iterdir()] == ["000001-step5"]


@posix_only
def test_a_pool_saves_when_its_host_is_stopped_and_needs_no_shared_disk(shell):
    (elsewhere := shell.folder / "elsewhere").mkdir()
    order(pause_at=7)
    runs = []
    for start in range(2):
        host, invite = shell.host("--sync", "exact", "--checkpoint-dir", "saved", TRAINEE)
        with type(shell)(elsewhere) as other:
            joiner = other.join(invite, TRAINEE)
            if start == 0:
                host.wait_for("step 7")
                host.press_ctrl_c()
                host.wait_for("saving at the next step")
                Path("go").touch()
            for machine in (host, joiner):
                assert machine.succeeds() if start else "stopped on request" in machine.fails().err
        runs.append(host)
    assert steps_in(*runs) == plain_steps()
    assert not (elsewhere / "saved").exists()
    assert_weights_are_plains()


@posix_only
def test_ctrl_c_in_a_loop_over_a_stream_ends_cleanly(shell):
    source = """
        import signal, torch, potluck
        run, model = potluck.Run(checkpoint_dir="saved"), torch.nn.Linear(2, 1)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for batch in run.steps(9, lambda: torch.randn(4, 2)):
            run.backward(model(batch).mean())
            optimizer.step()
            if run.step == 2:
                signal.raise_signal(signal.SIGINT)
    """
    # A fork of a server skips the interpreter's own ending.
    process = shell.starts_fresh().potluck("launch", "--cpu", shell.script(source)).fails()
    assert process.popen.returncode == 130
    assert [line.startswith("potluck: stopped on request") for line in process.err.splitlines()] == [True]


def test_a_loop_that_is_left_open_ends_quietly(shell):
    source = """
        import torch, potluck
        def endless():
            while True:
                yield from loader
        run, model = potluck.Run(checkpoint_dir="saved", progress=False), torch.nn.Linear(2, 1)
        model, loader = run.prepare(model, torch.utils.data.DataLoader(torch.ones(8, 2), 4))
        batches = endless()
        for _ in run.epochs(1):
            run.backward(model(next(batches)).mean())
    """
    assert shell.starts_fresh().potluck("launch", "--cpu", "--virtual", 2, shell.script(source)).succeeds().err == ""


@posix_only
def test_a_second_run_in_one_folder_is_refused_until_the_first_is_killed(shell):
    first = start_paused(shell, "python")
    assert "another run is training into" in launch(shell, 2).error()
    first.kill()
    Path("go").touch()
    shell.python(TRAINEE).succeeds()
    assert_weights_are_plains()


@posix_only
def test_a_loaders_worker_that_dies_in_the_same_instant_as_the_signal_shows_no_error(shell):
    Path("both.py").write_text("""
import signal, sys
from potluck.distributed.stop_signal import StopSignal
signal.signal(signal.SIGCHLD, lambda *_: sys.exit("torch's handler"))
stop, both = StopSignal(), [signal.SIGTERM, signal.SIGCHLD]
stop.listen(lambda: True, lambda: True)
signal.pthread_sigmask(signal.SIG_BLOCK, both)
for number in both:
    signal.raise_signal(number)
signal.pthread_sigmask(signal.SIG_UNBLOCK, both)
assert stop.is_wanted()
""")
    assert "Error" not in shell.python("both.py").succeeds().err
