"""Members that differ from the host, flap, dawdle, hang or compute nonsense."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from support.processes import posix_only, wait_until
from support.training import TRAINEE, assert_weights_are_plains, order, plain_steps, steps_in, train_together

pytestmark = posix_only
EXACT = "--sync", "exact", "--no-progress"
LOOP = """
import os, sys, time, potluck, torch
from scenarios.parts import *
torch.manual_seed(0)
run, model, data = potluck.Run(), mlp(), samples(400)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
is_joiner = not run.is_main
#setup
model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data, 8))
for batch in run.steps(int(sys.argv[1]), loader):
    loss = squared_error(model, batch)
    #body
    run.backward(loss); optimizer.step(); optimizer.zero_grad()
    if run.is_main and run.stepped:
        open("size", "w").write(str(run.world_size)); print("step", run.step)
torch.save(run.state_dict(model), f"weights{run.rank}.pt")
"""


def loop(setup="", body=""):
    return LOOP.replace("#setup", setup).replace("#body", body)


@pytest.mark.parametrize("sync", ["exact", "compressed", "local"])
def test_a_loss_that_is_not_finite_is_named_and_never_merged_inexactly(shell, sync):
    """Case 49."""
    script = shell.script(loop(body="loss = loss * float('nan') if is_joiner and run.step == 30 else loss"))
    host, invite = shell.host("--sync", sync, "--checkpoint-dir", "saved", "--checkpoint-every", 5, script, 100)
    joiner = shell.join(invite, script, 100)
    for machine in (host, joiner):
        assert re.search(r"the loss was not finite on \S+-2 at step 31\.", machine.succeeds().err)
    first, second = (torch.load(f"weights{rank}.pt") for rank in (0, 1))
    if sync == "exact":
        assert any(path.name.endswith("step30") for path in Path("saved").iterdir())
    else:
        assert all(weight.isfinite().all() for weight in first.values())
        torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_an_edited_script_is_named_and_offered_again(shell, tmp_path_factory):
    """Case 50. Until the host's workers start again, joiners get what those run."""
    source = loop(body="time.sleep(0.05); torch.distributed.barrier()")
    host, invite = shell.host(*EXACT, shell.script(source), 10_000)
    friend = shell.elsewhere(".friend")
    joiner = friend.join(invite, "--yes")
    train_together(host, 2)
    shell.script(source + "# edited")
    second = shell.elsewhere(".second").join(invite, "--yes")
    host.wait_for("script.py changed since the last start")
    for machine in (joiner, second):
        assert "Join again to get the new files" in machine.error()
        assert "the fetched script.py is not what the host runs now" in machine.err
    friend.join(invite, "--yes")
    train_together(host, 2)
    assert next(friend.folder.glob("*/script.py")).read_text().endswith("# edited")


def install(folder, version):
    (folder / f"tinylib-{version}.dist-info").mkdir(parents=True)
    (folder / "tinylib.py").write_text(f"VERSION = {version!r}")
    about = {"METADATA": f"Metadata-Version: 2.1\nName: tinylib\nVersion: {version}\n", "RECORD": ""}
    for name, text in {**about, "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"}.items():
        (folder / f"tinylib-{version}.dist-info" / name).write_text(text)
    return folder


def with_packages(shell, folder):
    from support.processes import environment

    shell.env = shell.env | {"PYTHONPATH": f"{environment()['PYTHONPATH']}{os.pathsep}{folder}"}
    return shell.starts_fresh()


def test_another_script_module_argument_and_package_are_named_on_both_screens(shell):
    """Cases 51 and 52. Line endings make no difference."""
    friend = with_packages(shell.elsewhere(".friend"), install(shell.folder / ".theirs", "1.0"))
    with_packages(shell, install(shell.folder / ".ours", "2.0"))
    for place, slope in ((shell, 0.1), (friend, 0.2)):
        place.script(loop("import tinylib, layers, same"))
        place.script(f"SLOPE = {slope}", "layers.py")
    (shell.folder / "same.py").write_bytes(b"A = 1\nB = 2\n")
    (friend.folder / "same.py").write_bytes(b"\xef\xbb\xbfA = 1\r\nB = 2")
    host, invite = shell.host(*EXACT, "script.py", 2)
    joiner = friend.join(invite, "script.py", 2, "--clip")
    found = (
        "layers.py is not the host's; the script's arguments are not the host's; tinylib is 1.0, and 2.0 on the host."
    )
    assert f"-2 may train something else: {found}" in host.succeeds().err
    assert f"this machine may train something else: {found}" in joiner.succeeds().err


def test_a_joiner_gets_the_hosts_packages_in_an_environment_of_its_own(shell):
    ours, friend = install(shell.folder / ".ours", "2.0"), shell.elsewhere(".friend")
    with zipfile.ZipFile(friend.folder / "tinylib-2.0-py3-none-any.whl", "w") as wheel:
        for path in ours.rglob("*"):
            wheel.write(path, path.relative_to(ours))
    friend.env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(friend.folder)}
    source = "import potluck, tinylib, torch\npotluck.Run()\nprint(tinylib.VERSION, torch.__file__)"
    host, invite = with_packages(shell, ours).host(shell.script(source))
    assert "add --install" in friend.starts_fresh().join(invite, "--yes").error()
    assert not list(friend.folder.glob("potluck-*"))
    assert friend.join(invite, "--yes", "--install").succeeds().out.endswith(f"2.0 {torch.__file__}\n")
    assert "something else" not in host.succeeds().err
    assert subprocess.run([sys.executable, "-c", "import tinylib"], capture_output=True).returncode


DATA = """
class Row:
    def __init__(self, label):
        self.label, self.path = label, os.getcwd()
class Data(torch.utils.data.Dataset):
    def __len__(self): return 400
    def __getitem__(self, number):
        label = torch.tensor(number / 400) * (-1 if is_joiner else 1)
        return SAMPLE
data = Data()
"""


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("optimizer.param_groups[0]['amsgrad'] = is_joiner", "rank 1 has amsgrad=True"),
        (DATA.replace("SAMPLE", "(label, time.time())"), "field 1 of a sample is not compared"),
        (DATA.replace("SAMPLE", "(label, 1.8e9 + number)"), "is not the same"),
        (DATA.replace("SAMPLE", "Row(label)"), "is not the same"),
    ],
    ids=["amsgrad", "the time of reading", "a stored time", "plain objects"],
)
def test_a_joiner_that_differs_in_less_plain_ways_is_refused(shell, setup, message):
    """Cases 51 and 53."""
    _, invite = shell.host(*EXACT, shell.script(loop(setup)), 0)
    joiner = shell.join(invite, "script.py", 0)
    assert "different " in joiner.error() and message in joiner.err


def test_a_machine_that_flaps_must_wait_longer_each_time(shell):
    """Case 54, at a third of the times."""
    shell.env["POTLUCK_TEST_SILENCE"] = "3"
    host, invite = shell.host("--sync", "exact", shell.script(loop(body="time.sleep(0.05)")), 10_000)
    joiner = shell.join(invite, "script.py", 10_000)
    for losses, seconds in enumerate([1.5, 6, 24], start=1):
        if seconds < 24:
            train_together(host, 2)
        os.killpg(joiner.popen.pid, signal.SIGSTOP)
        host.wait_for("nothing came from it", losses)
        os.killpg(joiner.popen.pid, signal.SIGCONT)
        joiner.wait_for(f"when it has stayed connected for {seconds:g} s")
        train_together(host, 1) if seconds > 2 else None
    assert host.err.count("The others go on") == 2
    host.wait_for("-2: was lost; waits")


def test_a_machine_that_was_slow_for_a_while_is_tried_again(shell):
    """Case 55."""
    shell.env["POTLUCK_TEST_SILENCE"] = "3"
    body = "time.sleep(0.2 if is_joiner and not os.path.exists('well') else 0.002 * len(batch[0]))"
    host, invite = shell.host(*EXACT, shell.script(loop(body=body)), 100_000)
    shell.join(invite, "script.py", 100_000).wait_for("It is tried again in 6 s")
    train_together(host, 1)
    Path("well").touch()
    train_together(host, 2)
    assert "starting the script again" not in host.err


@pytest.mark.parametrize("interrupts", [False, True])
def test_a_machine_that_hangs_is_named_and_dropped_and_ctrl_c_saves(shell, interrupts):
    """Case 56."""
    shell.env |= {"POTLUCK_TEST_SILENCE": "3", "POTLUCK_TEST_HANG": "100" if interrupts else "3"}
    script = shell.script(loop(body="time.sleep(1000 * (is_joiner and run.step == 7))"))
    host, invite = shell.host(*EXACT, "--checkpoint-dir", "saved", script, 20)
    joiner = shell.join(invite, script, 20)
    if interrupts:
        host.wait_for("step 7").press_ctrl_c()
        assert re.search("stopped on request, and saved step [78] ", host.fails().err)
    else:
        assert len(steps_in(host.succeeds())) == 20
    assert re.search(r"dropped \S+-2: its script has kept the others waiting for \d+ s, at script.py:12", host.err)
    assert "kept the others waiting" in joiner.error()


def test_a_lost_joiner_costs_no_step_when_nothing_can_be_saved(shell):
    """Case 58."""
    order(pause_at=5, die_at=12)
    host, invite = shell.host(*EXACT, "--checkpoint-dir", "saved", "--checkpoint-every", 2, TRAINEE)
    shell.join(invite, TRAINEE)
    host.wait_for("step 5")
    shutil.rmtree("saved")
    Path("saved").touch()
    Path("go").touch()
    assert steps_in(host.succeeds()) == plain_steps()
    assert "will try again at the next checkpoint" in host.err and "The others go on" in host.err
    assert_weights_are_plains()


@pytest.mark.parametrize("sync", ["exact", "local"])
def test_joiners_come_back_to_a_host_that_slept_and_can_say_goodbye(shell, sync):
    """Case 63."""
    shell.env["POTLUCK_TEST_SILENCE"] = "3"
    host, invite = shell.host("--sync", sync, shell.script(loop(body="time.sleep(0.02)")), 100_000)
    joiner = shell.join(invite, "script.py", 100_000)
    train_together(host, 2)
    (worker,) = psutil.Process(host.popen.pid).children()
    os.killpg(host.popen.pid, signal.SIGSTOP)
    joiner.wait_for("lost the host")
    time.sleep(1)
    os.killpg(host.popen.pid, signal.SIGCONT)
    joiner.wait_for("2 machine(s), with 2 device(s), go on")
    train_together(host, 2)
    joiner.press_ctrl_c()
    train_together(host, 1)
    wait_until(lambda: "left: interrupted. The others go on." in host.err)
    assert worker.is_running()
