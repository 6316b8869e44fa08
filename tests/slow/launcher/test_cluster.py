"""Several nodes on stock Gloo: on loopback, and in two network namespaces."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.processes import free_port
from support.training import SAVING, TRAINEE, assert_weights_are_plains, order, plain_steps, steps_in

from potluck.config import slurm
from potluck.config.process_info import find_process_info
from potluck.launcher.cluster import find_cluster


def node(shell, rank, coordinator, *options, nodes=2, **process_options):
    place = "--nodes", nodes, "--node-rank", rank, "--coordinator", coordinator
    return shell.potluck("launch", "--cpu", *place, *options, TRAINEE, **process_options)


@pytest.fixture
def namespaces():
    """Command prefixes for two machines, 10.99.0.1 and 10.99.0.2, joined by one cable and to nothing else."""
    names = [f"potluck-{os.getpid()}-{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.call(["ip", "netns", "add", names[0]]):
        pytest.skip("cannot make a network namespace")
    try:
        commands = [f"netns add {names[1]}", f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}"]
        for number, name in enumerate(names, start=1):
            commands += [f"-n {name} addr add 10.99.0.{number}/24 dev eth0"]
            commands += [f"-n {name} link set {device} up" for device in ("eth0", "lo")]
        for command in commands:
            subprocess.check_call(["ip", *command.split()])
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.call(["ip", "netns", "del", name])


def test_unequal_nodes_in_two_namespaces_restart_together(shell, namespaces):
    order(crash_at=8)
    second = node(shell, 1, "10.99.0.1:29400", "--virtual", 2, prefix=namespaces[1])
    first = node(shell, 0, "10.99.0.1:29400", "--shares", "3,1,2", "--max-restarts", 1, *SAVING, prefix=namespaces[0])
    assert "on node 1, rank 2 failed: RuntimeError: a planted fault" in first.succeeds().err
    assert second.succeeds().err.count("Traceback") == 1
    assert steps_in(first) == plain_steps()[:8] + plain_steps()[7:]
    assert_weights_are_plains()


def test_slurm_tasks_in_two_namespaces(shell, namespaces):
    job = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_LOCALID": "0"}
    job["SLURM_STEP_NODELIST"] = "10.99.0.[1-2]"
    tasks = [
        shell.python(TRAINEE, env={**job, "SLURM_PROCID": str(rank), "SLURM_NODEID": str(rank)}, prefix=prefix)
        for rank, prefix in enumerate(namespaces)
    ]
    assert steps_in(*(task.succeeds() for task in tasks)) == plain_steps()
    assert_weights_are_plains()


def test_a_coordinator_that_is_silent_is_named(shell, namespaces):
    assert (
        "coordinator at 10.99.0.9:29400" in node(shell, 1, "10.99.0.9:29400", "--wait", 1, prefix=namespaces[1]).error()
    )


def test_a_coordinator_that_is_down_is_named_at_once(shell):
    address = f"127.0.0.1:{free_port()}"
    node(shell, 1, address, "--wait", 200).wait_for(f"cannot reach the coordinator at {address}: connection refused")
    variables = dict(zip(("MASTER_ADDR", "MASTER_PORT"), address.split(":"), strict=True))
    shell.python(TRAINEE, env={**variables, "RANK": "1", "WORLD_SIZE": "2"}).wait_for(f"coordinator at {address}")


def test_wrong_nodes_are_turned_away_and_a_lost_one_is_named(shell):
    order(pause_at=2)
    address = f"127.0.0.1:{free_port()}"
    first = node(shell, 0, address)
    assert "it has --nodes 3, and node 0 has --nodes 2" in node(shell, 1, address, nodes=3).error()
    second = node(shell, 1, address)
    first.wait_for("step 2")
    assert "--node-rank 1 is taken" in node(shell, 1, address).error()
    second.kill()
    assert "lost node 1" in first.error()
    assert not Path("weights.pt").exists()


@pytest.fixture
def slurm_job(monkeypatch):
    variables = {"PROCID": 9, "NTASKS": 11, "NNODES": 3, "NODEID": 2, "LOCALID": 1, "TASKS_PER_NODE": "4(x2),3"}
    environment = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    monkeypatch.setattr(os, "environ", {**environment, "SLURM_JOB_NODELIST": "gpu[07-08,12],big"})


def test_slurms_variables(slurm_job):
    place = find_process_info()
    assert (place.rank, place.world_size, place.local_rank, place.local_size) == (9, 11, 1, 3)
    assert slurm.coordinator()[0] == "gpu07"
    with pytest.raises(ValueError, match="--ntasks-per-node=1"):
        find_cluster(None, None, None, 1)
    os.environ["SLURM_NTASKS"] = "3"
    cluster = find_cluster(None, None, None, 1)
    assert (cluster.nodes, cluster.node_rank, cluster.host) == (3, 2, "gpu07")


def test_a_batch_scripts_own_shell_runs_alone(slurm_job):
    os.environ["ENVIRONMENT"] = "BATCH"
    assert find_process_info().world_size == 1
    assert find_cluster(None, None, None, 1) is None
