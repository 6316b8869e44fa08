"""Machines that come and go, as real processes on loopback."""

import re
import signal
import time
from pathlib import Path

import psutil
import pytest
from support.faults import Line
from support.processes import free_port, posix_only, wait_until
from support.training import SAVING, TRAINEE, assert_weights_are_plains, order, plain_steps, steps_in

pytestmark = posix_only
EXACT = "--sync", "exact", "--no-progress"


@pytest.mark.parametrize("saving", [(), ("--checkpoint-dir", "saved")])
@pytest.mark.versions
def test_a_machine_dies_between_backward_and_step_and_rejoins(shell, saving):
    """Case 24. The host has made that step's update by the time it finds out."""
    shell.env["POTLUCK_TEST_SILENCE"] = "3"
    order(die_at=7, await_joiner_at=8)
    host, invite = shell.host(*EXACT, *saving, TRAINEE)
    shell.join(invite, TRAINEE).fails()
    host.wait_for("The others go on").wait_for("step 8")
    joiner = shell.join(invite, "--virtual", 1 if saving else 2, TRAINEE)
    host.succeeds()
    assert "receiving the host's state [####################] 100%" in joiner.succeeds().err
    assert Path("size").read_text() == ("2" if saving else "3")
    assert steps_in(host) == plain_steps()
    assert_weights_are_plains()


def test_machines_that_join_at_once_make_one_group(shell):
    """Case 23."""
    host, invite = shell.host("--relay", shell.relay(), "--machines", 4, *EXACT, TRAINEE)
    joiners = [shell.join(invite, TRAINEE) for _ in range(3)]
    for machine in (host, *joiners):
        machine.succeeds()
    assert Path("size").read_text() == "4"
    assert "again" not in host.err
    assert steps_in(host) == plain_steps()
    assert_weights_are_plains()


def test_short_outages_and_a_relay_restart_cost_no_restart(shell):
    order(crawl=0.2)
    port = free_port()
    relay = shell.potluck("relay", "--listen", f"127.0.0.1:{port}").wait_for("\n")
    with Line(port) as line:
        host, invite = shell.host("--relay", f"ws://127.0.0.1:{line.port}", "--sync", "exact", TRAINEE)
        joiner = shell.join(invite, TRAINEE)
        host.wait_for("step 1")
        line.cut()
        time.sleep(3)
        line.heal()
        host.wait_for(f"step {len(steps_in(host)) + 2}")
        relay.kill()
        shell.relay(port)
        Path("go").touch()
        host.succeeds()
        joiner.succeeds()
    assert "starting the script again" not in host.err
    assert re.search(
        r"machine +device +share +samples/s +link +waiting\n.* host +\d+%\n.*-2 +cpu .* \d+ ms +\d+%", host.err
    )
    assert steps_in(host) == plain_steps()
    assert_weights_are_plains()


def test_a_restarted_host_resumes_under_the_same_invite(shell):
    order(pause_at=4)
    options = "--relay", shell.relay(), "--invite-file", "invite.txt", *EXACT, *SAVING, TRAINEE
    first, invite = shell.host(*options)
    joiner = shell.join(invite, TRAINEE)
    first.wait_for("step 4").kill()
    Path("go").touch()
    second, same_invite = shell.host(*options)
    assert same_invite == invite
    assert steps_in(second.succeeds()) == plain_steps()[3:]
    assert "lost the host" in joiner.succeeds().err
    assert_weights_are_plains()


def test_a_latecomer_that_differs_is_turned_away_and_ctrl_c_takes_out_only_its_own_machine(shell):
    order(crawl=0.3, epochs=20)
    host, invite = shell.host(*EXACT, "--checkpoint-dir", "saved", TRAINEE)
    joiner = shell.join(invite, TRAINEE)
    host.wait_for("step 1")
    other = shell.script("from support import trainee\ntrainee.SAMPLES += 1\ntrainee.main()")
    assert "number of samples is 29 on rank 0 and 30" in shell.join(invite, other).error()
    host.wait_for(f"step {len(steps_in(host)) + 2}")
    assert Path("size").read_text() == "2"
    joiner.press_ctrl_c()
    host.wait_for("left: interrupted. The others go on.")
    Path("go").touch()
    assert steps_in(host.succeeds()) == plain_steps(20)
    assert_weights_are_plains(20)


def test_a_frozen_worker_is_noticed_and_a_loop_that_cannot_resume_says_so(shell):
    source = """
        import time, potluck
        from scenarios.parts import *
        run, model = potluck.Run(), mlp()
        model, loader = run.prepare(model, batches(1000, 2))
        for epoch in range(100):
            for number, batch in enumerate(loader):
                run.backward(squared_error(model, batch))
                run.print("batch", number)
                time.sleep(0.1)
    """
    shell.env["POTLUCK_TEST_SILENCE"] = "3"
    host, invite = shell.host(*EXACT, shell.script(source))
    joiner = shell.join(invite, "script.py")
    host.wait_for("batch 2")
    assert "run.epochs(n)" in shell.join(invite, "script.py").error()
    (worker,) = psutil.Process(joiner.popen.pid).children()
    worker.send_signal(signal.SIGSTOP)
    assert "rank 1 was suspended for 3 s. The others would go on, but" in host.error()
    assert "suspended" in joiner.error()
    wait_until(lambda: not worker.is_running())


def test_machines_that_are_lost_before_the_first_step_and_under_local_sync(shell):
    order(crawl=0.2, epochs=20)
    shell.env["POTLUCK_TEST_SILENCE"] = "3"
    host, invite = shell.host("--sync", "local", "--no-progress", TRAINEE)
    stuck = shell.join(invite, shell.script("import time\nprint('started')\ntime.sleep(300)"))
    stuck.wait_for("started").kill()
    host.wait_for("step 1")
    joiner = shell.join(invite, TRAINEE)
    wait_until(lambda: Path("size").read_text() == "2")
    # Early in an epoch, since its last step is not finished until the ranks have agreed.
    host.wait_for(f"step {(len(steps_in(host)) + 6) // 5 * 5 + 1} ")
    joiner.kill()
    host.wait_for("The others go on", 2)
    Path("go").touch()
    # The step that missed the joiner is not made again, and lacks its samples.
    steps, plain = steps_in(host.succeeds()), plain_steps(20)
    assert [step for step, _ in steps] == [step for step, _ in plain]
    assert sum(mine != theirs for mine, theirs in zip(steps, plain, strict=True)) <= 1


def test_an_interrupted_pool_keeps_its_state_and_says_where(shell):
    order(pause_at=7)
    host, invite = shell.host(*EXACT, TRAINEE)
    joiner = shell.join(invite, TRAINEE)
    host.wait_for("step 7").press_ctrl_c()
    joiner.fails()
    kept = re.search(r"is kept in (potluck-saved-[\d-]+)\. To go on, .* --checkpoint-dir", host.fails().err)[1]
    Path("go").touch()
    resumed = shell.potluck("launch", "--cpu", "--checkpoint-dir", kept, TRAINEE).succeeds()
    assert steps_in(resumed)[0][0] > 1
    assert_weights_are_plains()
