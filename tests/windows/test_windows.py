"""Potluck under Windows Python, alone and in pools with Linux."""

import json
import re
import socket
from pathlib import Path

import pytest
import torch
from support.processes import free_port

thorough = pytest.mark.thorough

#: With the argument `plain`, an ordinary PyTorch script. Its data is the same on any system.
SCRIPT = """
    import os, sys, time, torch
    from torch import nn

    def main(mode="", workers="0"):
        torch.set_default_dtype(torch.float64)
        x = torch.arange(29 * 6).remainder(17).view(29, 6) / 8 - 1
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
        for weight in model.parameters():
            weight.data = (torch.arange(weight.numel()).remainder(7).view_as(weight) - 3) / 8
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        options = {"generator": torch.Generator().manual_seed(0), "num_workers": int(workers)}
        loader = torch.utils.data.DataLoader(x, 8, shuffle=True, **options)
        backward, epochs, run = torch.Tensor.backward, range, None
        if mode != "plain":
            import potluck
            run = potluck.Run()
            model, optimizer, loader = run.prepare(model, optimizer, loader)
            backward, epochs = run.backward, run.epochs
        for _ in epochs(2):
            for rows in loader:
                backward(nn.functional.mse_loss(model(rows[:, :4]), rows[:, 4:]))
                optimizer.step()
                optimizer.zero_grad()
                if mode == "pause" and run.step == 1:
                    run.print("paused")
                    while not os.path.exists("go"):
                        time.sleep(0.05)
        weights = run.state_dict(model) if run else model.state_dict()
        if not run or os.environ["LOCAL_RANK"] == "0":
            torch.save(weights, f"{mode or 'weights'}.pt")

    if __name__ == "__main__":
        main(*sys.argv[1:])
"""


def assert_like_plain(shell, *paths):
    shell.python(shell.script(SCRIPT, "plain.py"), "plain").succeeds()
    for path in paths:
        weights, plain = torch.load(path), torch.load(shell.folder / "plain.pt")
        print("furthest from plain:", max(float((weights[key] - plain[key]).abs().max()) for key in plain))
        torch.testing.assert_close(weights, plain, atol=1e-10, rtol=0)


@pytest.mark.parametrize(
    ("hosts", "way"),
    [
        ("windows", "direct"),
        ("linux", "relay"),
        pytest.param("linux", "direct", marks=thorough),
        pytest.param("windows", "relay", marks=thorough),
    ],
)
def test_a_pool_with_linux_gives_the_plain_weights(shell, windows, hosts, way):
    hosting, joining = (windows, shell.elsewhere("linux"))[:: 1 if hosts == "windows" else -1]
    where = ["--relay", joining.relay()] * (way == "relay")
    host, invite = hosting.host(*where, "--sync", "exact", "--shares", "3,1", hosting.script(SCRIPT, "trenér ř.py"))
    joiner = joining.join(invite, "--yes").succeeds()
    assert "Traceback" not in host.succeeds().err + joiner.err
    assert_like_plain(shell, hosting.folder / "weights.pt", *joining.folder.glob("potluck-*/weights.pt"))
    assert len(list(joining.folder.glob("potluck-*/weights.pt"))) == 1


def test_ctrl_c_saves_with_loader_workers_and_the_run_resumes(shell, windows):
    command = "launch", "--cpu", "--virtual", 2, "--checkpoint-dir", "saved", windows.script(SCRIPT), "pause"
    first = windows.potluck(*command, 1).wait_for("paused")
    first.press_ctrl_c()
    first.wait_for("saving at the next step")
    (windows.folder / "go").touch()
    assert re.search("stopped on request, and saved step [12] ", first.fails().err.splitlines()[-1])
    assert (first.popen.returncode, "Traceback" in first.err) == (130, False)
    assert "resuming from" in windows.potluck(*command).succeeds().err
    assert_like_plain(shell, windows.folder / "pause.pt")


def test_failures_of_the_network_have_their_real_cause(shell, windows):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = windows.potluck("relay", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
        assert "address already in use" in busy.error()
    relay = f"ws://127.0.0.1:{free_port()}"
    assert (
        "connection refused"
        in windows.potluck("host", "--cpu", "--relay", relay, "--wait", 3, windows.script("")).error()
    )


def test_the_install_command_runs_in_cmd(shell, windows):
    _, invite = shell.host(shell.script("import not_installed"))
    command = windows.join(invite, "--yes").error().partition("join again: ")[2]
    assert command.endswith(" -m pip install not_installed") and "'" not in command
    program = windows.folder / "Program Files" / "Python 3"
    program.parent.mkdir()
    program.symlink_to(Path(command.split()[0][2:].replace("\\", "/")).parent)
    source = r"""
        from potluck.utils import shell
        program = r".\Program Files\Python 3\python.exe"
        print(shell.join(program, "-c", "import sys; print(sys.argv)", "a b", "x>=2", "a&b"))
    """
    (windows.folder / "pasted.bat").write_text("@" + windows.python(windows.script(source)).succeeds().out)
    assert windows.run("cmd", "/c", "pasted.bat").succeeds().out.strip() == str(["-c", "a b", "x>=2", "a&b"])


def test_a_checkpoint_waits_for_a_file_that_another_program_has_open(windows):
    source = """
        import threading
        from pathlib import Path
        from potluck.utils import atomic
        Path("target").write_text("old")
        threading.Timer(0.5, open("target").close).start()
        with atomic.replacing(Path("target")) as draft:
            draft.write_text("new")
    """
    windows.python(windows.script(source)).succeeds()
    assert (windows.folder / "target").read_text() == "new"


@thorough
def test_checkpoints_in_a_folder_with_a_long_path(shell, windows):
    """Wine has no limit of 260 characters, so this shows only that the way around it does no harm."""
    command = "launch", "--cpu", "--checkpoint-dir", "/".join(["long" * 25] * 3), windows.script(SCRIPT)
    windows.potluck(*command).succeeds()
    assert "resuming from \\\\?\\Z:" in windows.potluck(*command).succeeds().err
    assert_like_plain(shell, windows.folder / "weights.pt")


def test_a_console_that_is_not_utf_8(windows):
    (windows.folder / "facts.json").write_text(json.dumps({"os": "windows", "executable": "D:\\机器\\python.exe"}))
    assert "\\u673a" in windows.potluck("doctor", "--facts", "facts.json").fails().out


@thorough
def test_virtual_devices_use_the_loopback_interface(windows):
    """Anything else makes the firewall ask for permission."""
    source = """
        import os, potluck
        potluck.Run().print(os.environ["GLOO_SOCKET_IFNAME"])
    """
    assert re.match(
        "lo", windows.potluck("launch", "--cpu", "--virtual", 2, windows.script(source)).succeeds().out, re.I
    )


@thorough
@pytest.mark.parametrize("options", [[], ["--pool"]])
def test_the_demo_learns(windows, options):
    lines = windows.potluck("demo", *options).succeeds().out.splitlines()
    first, last = map(float, re.fullmatch(r"loss (\S+) -> (\S+)", lines[-1]).groups())
    assert "2 ranks" in lines[0] and last < first - 2


@thorough
def test_doctor_finds_a_sound_machine(windows):
    report = json.loads(windows.potluck("doctor", "--json", "--timeout", 120).succeeds().out)
    assert report["facts"]["os"] == "windows"
    assert {"kernel", "all-reduce"} <= {check["test"] for check in report["facts"]["checks"] if "error" not in check}


@thorough
def test_check_passes_with_a_script_and_without(windows):
    assert windows.potluck("check", "--cpu", windows.script(SCRIPT)).succeeds().out.startswith("OK: 4 step(s)")
    assert "Windows" in windows.potluck("check").succeeds().out


@thorough
@pytest.mark.parametrize(
    "options", [("--link", "1gbit", "--sync", "exact"), ("--strategy", "split"), ("--strategy", "shard")]
)
def test_other_ways_to_train_give_the_plain_weights(shell, windows, options):
    windows.potluck("launch", "--cpu", "--virtual", 2, *options, windows.script(SCRIPT)).succeeds()
    assert_like_plain(shell, windows.folder / "weights.pt")
