"""`potluck launch` with real worker processes."""

import json
import re
import signal
import sys

import psutil
import pytest
from support.processes import free_port, posix_only, wait_until

from potluck.launcher import job
from potluck.utils.errors import PotluckError

START = """
import sys, torch, potluck
from scenarios.parts import *
run = potluck.Run()
model = mlp()
model, optimizer, loader = run.prepare(model, sgd(model), batches(16, 8))
"""


def launch(shell, source, *options):
    return shell.potluck("launch", "--cpu", "--virtual", 2, *options, shell.script(source))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "absent.py does not exist"),
        (["."], "is a folder"),
        (["--virtual", 2, "--shares", "3,1,1", "script.py"], "--shares has 3 numbers, but the run has 2 devices"),
        (["--virtual", 2, "--shares", "1,0", "script.py"], "above zero"),
        (["--virtual", 0, "script.py"], "1 or more"),
        (["--virtual", 2, "--devices", 2, "script.py"], "exclude each other"),
        (["--memory", "2", "script.py"], "a size with its unit"),
        (["--virtual", 2, "--speeds", "1", "script.py"], "--speeds has 1 number for 2 devices"),
        (["--virtual", 2, "--link", "fast", "script.py"], "such as 20mbit,80ms"),
        (["--cpu", "--link", "20mbit", "script.py"], "Add --virtual 2"),
        (["--nodes", 2, "script.py"], "needs --node-rank"),
        (["--nodes", 2, "--node-rank", 2, "script.py"], "from 0 to 1"),
        (["--log-to", "tensorbord", "script.py"], "Did you mean tensorboard"),
        (["--precision", "fp8", "script.py"], "--precision is 'fp8'; use one of fp32"),
    ],
)
def test_bad_requests_get_one_message(shell, arguments, message):
    shell.script("print('started')")
    process = shell.potluck("launch", *arguments)
    assert message in process.error()
    assert not process.out


def test_devices_follow_what_the_machine_has(shell, monkeypatch, capsys):
    script = shell.script("")
    monkeypatch.setattr(job, "count_accelerators", lambda _: 3)
    assert job.plan_job(script, [], {}, cpu=False).ranks == 3
    with pytest.raises(PotluckError, match=r"sees 3 accelerators.*--virtual 4"):
        job.plan_job(script, [], {"devices": 4}, cpu=False)
    monkeypatch.setattr(job, "count_accelerators", lambda _: 0)
    assert job.plan_job(script, [], {"devices": 2}, cpu=False).ranks == 2
    assert "2 processes on the CPU" in capsys.readouterr().err


def test_threads_are_divided(shell, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(job, "count_cores", lambda: 8)
    assert [job.plan_job(shell.script(""), [], {"virtual": n}, cpu=True).threads for n in (2, 3, 16)] == [4, 2, 1]


@pytest.mark.fresh
def test_the_script_runs_as_under_python_with_its_own_arguments(shell):
    (shell.folder / "project").mkdir()
    shell.script("VALUE = 7", "project/helper.py")
    source = """
        import json, sys, helper, potluck, torch
        run = potluck.Run(precision="fp32")
        size = len(next(iter(run.prepare(torch.utils.data.DataLoader(range(8), 8)))))
        print(json.dumps([run.rank, __name__, sys.argv, helper.VALUE, run.precision, size]))
    """
    script = shell.script(source, "project/main.py")
    options = "--cpu", "--virtual", 2, "--shares", "3,1", "--precision", "bf16"
    process = shell.potluck("launch", *options, script, "--virtual", "9", "--help", "a b").succeeds()
    same = ["__main__", [script, "--virtual", "9", "--help", "a b"], 7, "bf16"]
    assert sorted(map(json.loads, process.out.splitlines())) == [[0, *same, 6], [1, *same, 2]]
    assert process.err.count("--precision bf16 overrules precision='fp32'") == 1


@pytest.mark.fresh
def test_spawned_loader_workers_can_import_the_script(shell):
    source = """
        import potluck, torch
        run = potluck.Run()
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 6
            def __getitem__(self, index): return index * index
        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(Squares(), 4, num_workers=1, multiprocessing_context="spawn")
            run.print([run.gather(x).tolist() for x in run.prepare(loader)])
    """
    assert launch(shell, source).succeeds().out == "[[0, 1, 4, 9], [16, 25]]\n"


def test_a_stock_ddp_script_runs_on_virtual_devices(shell):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(1 + dist.get_rank()))
        print(total.item())
        dist.destroy_process_group()
    """
    process = launch(shell, source).succeeds()
    assert process.out.split()[-2:] == ["3", "3"]
    assert "never called potluck.Run()" in process.err


def test_one_ranks_exception_is_shown_once_and_last(shell):
    process = launch(shell, START + "if run.rank: raise KeyError('mine')\nrun.mean(1.0)").fails()
    assert process.err.count("Traceback") == 1
    assert "rank 1 failed" in process.err
    assert process.err.endswith("KeyError: 'mine'\n")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("if run.is_main: run.mean(1.0)", r"rank 0 reached run.mean \(script.py:7\); rank 1 reached the end"),
        (
            "if run.is_main: run.save('saved')\nfor b in loader: pass",
            r"rank 0 reached run.save \(script.py:7\); rank 1 reached the start of a loader's batches \(script.py:8\)",
        ),
        (
            "if run.is_main: torch.distributed.barrier()\nrun.mean(1.0)",
            r"rank 0 reached dist.barrier \(script.py:7\); rank 1 reached run.mean \(script.py:8\)",
        ),
        (
            "if run.rank: torch.distributed.all_reduce(torch.ones(1))\nelse: torch.distributed.barrier()",
            r"rank 0 reached dist.barrier \(script.py:8\); rank 1 reached dist.all_reduce \(script.py:7\)",
        ),
        ("for b in loader: squared_error(model, b).backward(); optimizer.step()", r"Call run.backward\(loss\)"),
        (
            "class Mine(torch.utils.data.IterableDataset):\n"
            "    def __iter__(self): return iter(range(4 + 2 * run.rank))\n"
            "list(run.prepare(DataLoader(Mine(), 2)))",
            "a stream ended before batch 3 on rank 0 alone",
        ),
    ],
)
def test_ranks_that_part_ways_get_one_message(shell, source, message):
    assert re.search(message, launch(shell, START + source).error())


def test_a_rank_that_never_makes_a_run_hangs_nobody(shell):
    source = "import os, potluck\nif os.environ['RANK'] == '0': potluck.Run()"
    assert "ended on rank 1 without calling potluck.Run()" in launch(shell, source).error()


@pytest.mark.parametrize("options", [[], ["--link", "1gbit"]])
def test_a_slow_rank_is_reported_and_not_killed(shell, options):
    source = START + "import os, time\nwhile run.rank and not os.path.exists('go'): time.sleep(0.1)\nrun.mean(1.0)"
    process = launch(shell, source, *options).wait_for("The run goes on.")
    (shell.folder / "go").touch()
    report = r"rank 0: waiting for \d+ s in run.mean \(script.py:9\) for rank 1, which is at script.py:8"
    assert re.search(report, process.succeeds().err)


@posix_only
@pytest.mark.fresh
def test_ctrl_c_lets_the_script_clean_up_once(shell):
    source = "import time\ntry:\n print('up'); time.sleep(200)\nfinally:\n time.sleep(0.5); print('tidy')"
    process = launch(shell, source).wait_for("up", times=2)
    process.press_ctrl_c()
    assert process.fails().out.count("tidy") == 2
    assert (process.err, process.popen.returncode) == ("potluck: interrupted.\n", 130)


def test_an_exit_status_is_passed_on(shell):
    process = launch(shell, "import os, sys, time\nsys.exit(7) if os.environ['RANK'] == '1' else time.sleep(100)")
    assert "rank 1 exited with status 7" in process.error()
    assert process.popen.returncode == 7


@posix_only
def test_a_killed_rank_is_named(shell):
    source = START + "if run.rank: __import__('os').kill(__import__('os').getpid(), 9)\nrun.mean(1.0)"
    assert "rank 1 was killed by SIGKILL" in launch(shell, source).error()


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
@pytest.mark.fresh
def test_no_worker_outlives_the_launcher(shell, name):
    process = launch(shell, "import os, time\nprint(os.getpid(), 'up')\ntime.sleep(200)").wait_for("up", times=2)
    workers = [psutil.Process(int(line.split()[0])) for line in process.out.splitlines()]
    process.popen.send_signal(getattr(signal, name))
    process.fails()

    def is_gone(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, workers)), 30)


@pytest.mark.parametrize("options", [[], ["--pool"]])
def test_the_demo_learns(shell, options):
    dead_proxy = {"https_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    lines = shell.potluck("demo", *options, env=dead_proxy).succeeds().out.splitlines()
    first, last = map(float, re.fullmatch(r"loss (\S+) -> (\S+)", lines[-1]).groups())
    assert "2 ranks" in lines[0]
    assert last < first - 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
@pytest.mark.fresh
def test_ranks_exit_cleanly_when_gloos_threads_lag(shell):
    """torch may keep the group alive to the end. Its threads then must have nothing of Python's left to free."""
    source = """
        import gc, os, sys, torch, potluck.training.run
        from pathlib import Path
        from potluck.config.process_info import ProcessInfo
        gc.freeze()
        for attempt in range(10):
            for rank in range(3):
                if not os.fork():
                    info = ProcessInfo(rank, 3, rank, 3, True, store_file=f"store-{attempt}")
                    os.environ.update(info.as_environment())
                    run, kept = potluck.Run(), torch.distributed.group.WORLD
                    for thread in Path("/proc/self/task").iterdir():
                        if "runloop" in (thread / "comm").read_text():
                            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
                    sys.exit()
            assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
    """
    shell.python(shell.script(source), env={"GLOO_SOCKET_IFNAME": "lo"}).succeeds()


def test_a_torch_without_the_watchdogs_counter_gets_a_note(shell):
    source = "import torch.distributed as dist\ndel dist.ProcessGroup._get_sequence_number_for_group\n" + START
    assert launch(shell, source + "run.mean(1.0)").succeeds().err.count("if the run hangs it will not say where") == 1


def test_a_gloo_without_a_transport_asks_for_a_later_torch(shell):
    source = """
        import potluck, torch.distributed as dist
        def as_on_windows(*_, **__): raise RuntimeError("makeDeviceForHostname(): unsupported gloo device")
        dist.init_process_group = as_on_windows
        potluck.Run()
    """
    assert "install torch 2.11 or later" in launch(shell, source).error()


@pytest.mark.parametrize("command", ["launch", "join"])
@pytest.mark.versions
def test_a_missing_argument_is_named(shell, command):
    said = shell.potluck(command).fails().err
    assert "Missing argument" in said and "Traceback" not in said
