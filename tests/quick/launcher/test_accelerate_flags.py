"""`potluck launch` with the flags and the file of `accelerate launch`."""

import json
from pathlib import Path

import pytest
from support.processes import free_port

REPORT = """
import json, os, sys
place = json.loads(os.environ["POTLUCK_PLACE"])
if place["local_rank"] == 0:
    seen = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "MASTER_PORT", "OMP_NUM_THREADS")}
    print(json.dumps(place | place["command_line"] | seen | {"argv": sys.argv[1:], "as": [__name__, __package__]}))
"""
#: As `accelerate config` writes it.
CONFIG = """compute_environment: LOCAL_MACHINE
debug: false
distributed_type: MULTI_CPU
downcast_bf16: 'no'
enable_cpu_affinity: false
dynamo_config:
  dynamo_backend: INDUCTOR
gpu_ids: all
machine_rank: 0
main_training_function: main
mixed_precision: no
num_machines: 1
num_processes: 3
rdzv_backend: static
same_network: true
tpu_env: []
use_cpu: true
"""


def report(process):
    return json.loads(process.succeeds().out)


def test_flags_in_both_spellings_and_a_module(shell):
    Path("project").mkdir()
    shell.script(f"from . import sibling\n{REPORT}", "project/train.py")
    Path("project/sibling.py").touch()
    flags = "--num_processes=2", "--mixed-precision", "bf16", "--gpu_ids", "1,3", "--main_process_port", 29611
    flags += "--dynamo_backend", "no", "--max_restarts", 1, "--num_cpu_threads_per_process", 5
    seen = report(shell.potluck("launch", *flags, "--gradient_accumulation_steps", 4, "-m", "project.train", "-m", "x"))
    expected = {"world_size": 2, "precision": "bf16", "accumulate": 4, "CUDA_VISIBLE_DEVICES": "1,3"}
    assert seen.items() >= (expected | {"MASTER_PORT": "29611", "OMP_NUM_THREADS": "5"}).items()
    assert (seen["argv"], seen["as"]) == (["-m", "x"], ["__main__", "project"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_and_flags_that_beat_it(shell, encoding):
    Path("config.yaml").write_text(CONFIG, encoding, newline="\r\n")
    command = "launch", "--config_file", "config.yaml"
    launched = shell.potluck(*command, script := shell.script(REPORT))
    assert report(launched).items() >= {"world_size": 3, "cpu": True, "precision": "fp32"}.items()
    assert [line for line in launched.err.splitlines() if "set aside" in line] == [
        "potluck: dynamo_config in config.yaml is set aside: Potluck has no such setting."
    ]
    seen = report(shell.potluck(*command, "--virtual", 2, "--mixed_precision", "fp16", script))
    assert seen.items() >= {"world_size": 2, "virtual": True, "precision": "fp16"}.items()


def test_two_machines(shell):
    flags = "--cpu", "--num_machines", 2, "--num_processes", 4, "--main_process_ip", "127.0.0.1"
    flags += "--main_process_port", free_port()
    nodes = [shell.potluck("launch", *flags, "--machine_rank", rank, shell.script(REPORT)) for rank in (0, 1)]
    assert [(seen["rank"], seen["world_size"]) for seen in map(report, nodes)] == [(0, 4), (2, 4)]


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        ("--multi_gpu", "", "PyTorch sees 0. Try --virtual 2"),
        ("--multi_gpu --cpu", "", "exclude each other"),
        ("--num_processes 2 --devices 3", "", "--num_processes and --devices ask for different things"),
        ("--num_processes 3 --num_machines 2", "", "3 is no multiple of 2"),
        ("--machine_rank 1", "", "needs --num_machines"),
        ("--mixed_precision fp8", "", "Use bf16"),
        ("--gpu_ids 0,0", "", "different numbers"),
        ("--dynamo_backend inductor", "", "Call torch.compile"),
        ("-m", "", "leave out -m"),
        ("--config_file absent.yaml", "", "cannot read --config_file absent.yaml"),
        ("--config_file c.yaml", "", "holds no settings"),
        ("--config_file c.yaml", "a: [", "not valid YAML"),
        ("--config_file c.yaml", "distributed_type: FSDP", "--strategy shard"),
        ("--config_file c.yaml", "num_processes: two", "use a whole number"),
    ],
)
def test_bad_flags_get_one_message(shell, flags, config, message):
    Path("c.yaml").write_text(config)
    assert message in shell.potluck("launch", *flags.split(), shell.script(REPORT)).error()
