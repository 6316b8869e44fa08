"""`host`, `join` and `relay` as real processes on loopback."""

import dataclasses
import shutil
import subprocess

import pytest
from support.faults import Line
from support.processes import free_port
from websockets.sync.client import connect

from potluck.distributed.pool.invite import Invite

HELLO = """
import potluck
run = potluck.Run()
print("mean", run.mean(run.rank), "of", run.world_size, "in", run.precision)
"""
TRAIN = """
import sys, potluck
from scenarios.parts import *
width, rows, label, lr = map(int, sys.argv[1:])
data = samples(rows)
data.tensors[1][rows // 3] = label
model = nn.Linear(4, width)
run = potluck.Run()
run.prepare(model, torch.optim.SGD(model.parameters(), lr), DataLoader(data, 8))
"""


def test_a_joiner_waits_for_the_relay_and_the_host(shell):
    script, port = shell.script(HELLO), free_port()
    options = "--relay", f"ws://127.0.0.1:{port}", "--invite-file", "invite.txt", "--precision", "bf16"
    assert "cannot use the relay" in shell.potluck("host", "--wait", 0, *options, script).error()
    joiner = shell.join("invite.txt", "--precision", "fp32", script).wait_for("waiting up to")
    shell.relay(port)
    host, invite = shell.host(*options, script)
    assert invite == (shell.folder / "invite.txt").read_text().strip()
    assert host.succeeds().out.endswith("mean 0.5 of 2 in bf16\n")
    assert joiner.succeeds().out == "mean 0.5 of 2 in fp32\n"


@pytest.mark.parametrize("through_relay", [False, True])
def test_wrong_invites_and_strangers_do_not_disturb_the_host(shell, through_relay):
    script = shell.script(HELLO)
    host, text = shell.host(*(["--relay", shell.relay()] if through_relay else []), "--precision", "bf16", script)
    invite = Invite.decode(text)
    for wrong, message in {
        "hello": "not an invite",
        text[:-5]: "damaged",
        dataclasses.replace(invite, secret=bytes(16)).encode(): "refused this invite",
        dataclasses.replace(invite, fingerprint=bytes(16)).encode(): "no host for" if through_relay else "not the one",
        dataclasses.replace(invite, url=f"ws://127.0.0.1:{free_port()}").encode(): "cannot reach the relay or host",
    }.items():
        assert message in shell.join(wrong, "--wait", 0, script).error()
    assert "absent.py does not exist" in shell.join(text, "absent.py").error()
    with connect(f"{invite.url}/join/{invite.room}", proxy=None) as stranger:
        stranger.recv()
        stranger.send(b"GET / HTTP/1.1\r\n\r\n")
    assert shell.join(text, script).succeeds().out == "mean 0.5 of 2 in bf16\n"
    host.succeeds()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--listen", "127.0.0.1:0", "--relay", "ws://127.0.0.1:1"], "give one of --listen"),
        (["--listen", "127.0.0.1:0", "--share", "absent"], "--share names absent, which does not exist"),
        (["--listen", "8765"], "use ADDRESS:PORT"),
        (["--relay", "ftp://127.0.0.1"], "use ws://HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--shares", "1,1,1"], "3 numbers, but the run has 2 machines"),
        (["--listen", "127.0.0.1:0", "--invite-file", "script.py"], "exists and is not an invite"),
    ],
)
def test_bad_host_options_get_one_message(shell, options, message):
    assert message in shell.potluck("host", *options, shell.script(HELLO)).error()
    assert (shell.folder / "script.py").read_text() == HELLO


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ((3, 900, 0, 1), "different models on ranks 0 and 1: rank 0 has weight float32[2, 4] where rank 1 has"),
        ((2, 901, 0, 1), "different data on ranks 0 and 1: a loader's number of samples is 900 on rank 0 and 901"),
        ((2, 900, 1, 1), "different data on ranks 0 and 1: sample 300 is not the same"),
        ((2, 900, 0, 2), "different optimizers on ranks 0 and 1: rank 0 has lr=1"),
    ],
)
def test_machines_that_differ_each_get_one_message(shell, theirs, message):
    host, invite = shell.host(shell.script(TRAIN), 2, 900, 0, 1)
    joiner = shell.join(invite, "script.py", *theirs)
    assert message in joiner.error()
    assert host.wait_for("waiting for 1 more", 2).err.count(message) == 1


def test_a_joiners_failure_is_named_on_the_host_which_waits_on(shell):
    """Case 61."""
    host, invite = shell.host(shell.script(HELLO))
    joiner = shell.join(invite, shell.script("import not_installed", "other.py"))
    assert "Traceback" in joiner.fails().err
    host.wait_for("away: rank 1 failed: ModuleNotFoundError: No module named 'not_installed'")
    shell.join(invite, "script.py").succeeds()
    assert host.succeeds().out.endswith("mean 0.5 of 2 in fp32\n")


def test_a_script_that_fails_everywhere_ends_the_pool(shell):
    host, invite = shell.host(shell.script("import not_installed"))
    shell.join(invite, "script.py").fails()
    assert "No module named 'not_installed'" in host.fails().err


def test_the_relay_sees_only_ciphertext(shell):
    script = shell.script(HELLO + "print(run.gather(['top secret ' * 20000])[0][:10])")
    with Line(int(shell.relay().rpartition(":")[2])) as line:
        host, invite = shell.host("--relay", f"ws://127.0.0.1:{line.port}", script)
        assert shell.join(invite, script).succeeds().out.endswith("top secret\n")
        host.succeeds()
    # What a relay sends on is not masked, so plain text would show.
    assert len(line.seen) > 4 * 220_000
    assert b"/join/" in line.seen
    for secret in (b"top secret", b"world_size", Invite.decode(invite).secret):
        assert secret not in line.seen


def test_stock_torch_distributed_runs_over_the_pool(shell):
    source = """
        import pytest, torch, torch.distributed as dist, potluck
        run = potluck.Run()
        me, mine = run.rank, lambda: torch.arange(3.0) + 10 * run.rank
        dist.all_reduce(x := mine()); assert x.tolist() == [30, 33, 36]
        dist.all_reduce(x := mine(), dist.ReduceOp.MAX); assert x.tolist() == [20, 21, 22]
        dist.broadcast(x := mine(), 1); assert x.tolist() == [10, 11, 12]
        dist.all_gather_into_tensor(x := torch.empty(9), mine()); assert x[::3].tolist() == [0, 10, 20]
        dist.reduce_scatter_tensor(x := torch.empty(1), mine()); assert x.item() == 30 + 3 * me
        dist.reduce(x := mine(), 2); assert me != 2 or x[0] == 30
        dist.scatter(x := torch.empty(()), list(mine()) if me == 1 else None, 1); assert x == 10 + me
        dist.send(mine(), (me + 1) % 3); dist.recv(x := torch.empty(3), (me - 1) % 3); assert x[0] == (me - 1) % 3 * 10
        pair = dist.new_group([1, 2])
        if me: dist.all_reduce(x := mine(), group=pair); assert x[0] == 30
        dist.barrier()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        model(mine()).backward(); assert model.module.weight.grad[0].tolist() == pytest.approx([10, 11, 12])
        print("all right")
        dist.barrier()
        dist.all_reduce(torch.ones(2, dtype=torch.float32 if me else torch.float16))
    """
    host, invite = shell.host("--virtual", 2, shell.script(source))
    shell.join(invite, "script.py").fails()
    assert "rank 1 sent all_reduce of float32 [2], and rank 0 expected all_reduce of float16 [2]" in host.error()
    assert "all right" in host.out


def test_a_host_needs_no_flag(shell):
    """In a network namespace of its own, since it listens on every address."""
    apart = "unshare", "--user", "--map-root-user", "--net"
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs network namespaces")
    source = """
        import subprocess, sys
        for command in ("link set lo up", "link add v0 type veth peer name v1", "link set v0 up", "link set v1 up",
                        "addr add 192.168.77.5/24 dev v0", "addr add 100.64.0.7/32 dev v1"):
            subprocess.run(["ip", *command.split()], check=True)
        potluck = sys.executable, "-m", "potluck"
        with subprocess.Popen([*potluck, "host", "--cpu", "script.py"], stdout=subprocess.PIPE, text=True) as host:
            subprocess.run([*potluck, *host.stdout.readline().split()[1:], "--cpu", "--yes"], check=True)
            host.stdout.read()
    """
    shell.script(HELLO)
    both = shell.starts_fresh().python(shell.script(source, "both.py"), prefix=apart).succeeds()
    assert both.out == "mean 0.5 of 2 in fp32\n"
    for words in ("ws://192.168.77.5:8765", "ws://100.64.0.7:8765", "For a machine outside them"):
        assert words in both.err
