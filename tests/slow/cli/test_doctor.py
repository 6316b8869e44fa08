"""`potluck doctor` and `potluck config` as real processes, with stand-ins for a broken torch and for nvidia-smi."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import torch
from support.processes import TESTS, posix_only

import potluck
from potluck.config import settings, toml_file
from potluck.hardware.diagnosis import probe
from potluck.hardware.diagnosis.system import system_facts

NEW_DRIVER = 'echo "NVIDIA GeForce RTX 4090, 580.82.07, 24564, 8.9"; echo "NVIDIA GB10, 580.82.07, [N/A], 12.1"'
OLD_DRIVER = """case "$1" in
  *compute_cap*) echo 'Field "compute_cap" is not a valid field to query.'; exit 2;;
  *) printf 'GeForce GTX 1650, 460.32.03, 3911\\r\\n';;
esac"""
MISMATCH = (
    "echo 'Failed to initialize NVML: Driver/library version mismatch'; echo 'NVML library version: 535.1'; exit 18"
)


def install_nvidia_smi(body):
    Path("bin").mkdir()
    Path("bin/nvidia-smi").write_text(f"#!/bin/sh\n{body}\n")
    Path("bin/nvidia-smi").chmod(0o755)
    return f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"


def report_of(process, status):
    assert process.popen.wait(120) == status, process.out + process.err
    report = json.loads(process.out)
    return report["facts"], {finding["code"]: finding for finding in report["findings"]}


def test_a_healthy_machine_and_a_script(shell):
    script = shell.script("import transformers\ntransformers.TrainingArguments(evaluation_strategy='no', seed=1)")
    shell.env |= {"HF_TOKEN": "a-secret-value", "CUDA_HOME": str(Path.home() / "cuda")}
    examined = shell.potluck("doctor", "--json", "--timeout", 100, script)
    facts, findings = report_of(examined, 1)
    assert facts["torch"]["version"] == torch.__version__
    assert "tensorflow" not in facts and "keras" in facts["packages"]
    tried = {check["test"] for check in facts["checks"] if "error" not in check}
    assert {"kernel", "all-reduce", "fp16 product", "bf16 convolution"} <= tried
    assert [code for code in findings if code.startswith("script")] == ["script-renamed-argument"]
    assert "a-secret-value" not in examined.out and f"{Path.home()}{os.sep}" not in examined.out
    Path("saved.json").write_text(json.dumps({**facts, "gpus": [], "nvidia_on_pci": 0, "shm_mib": 1024}))
    lines = shell.potluck("doctor", "--facts", "saved.json").succeeds().out.splitlines()
    assert len(lines) <= 24 and lines[-1] == "Nothing is broken."


@posix_only
@pytest.mark.parametrize(
    ("source", "code", "evidence"),
    [
        (None, "torch-missing", "finds nothing"),
        ("raise OSError('libcudnn.so.9: cannot open shared object file')", "torch-broken", "libcudnn.so.9"),
        ("print('{noise'); import ctypes; ctypes.string_at(0)", "torch-crashes", "import torch: .*SIGSEGV"),
    ],
)
def test_another_environment_whose_torch_is(shell, source, code, evidence):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other env"], check=True)
    if source is not None:
        package = next(Path("other env").glob("lib/*/site-packages")) / "torch"
        package.mkdir()
        (package / "__init__.py").write_text(source)
    before = set(Path("other env").rglob("*"))
    _, findings = report_of(shell.potluck("doctor", "--json", "--python", "other env", "--timeout", 5), 1)
    assert re.search(evidence, findings[code]["evidence"])
    assert "other env/bin/python' torch" in findings[code]["commands"][-1]
    assert set(Path("other env").rglob("*")) == before
    mine = str(shell.folder / "other env")
    assert not [p for p in psutil.process_iter(["cmdline"]) if mine in " ".join(p.info["cmdline"] or [])]


@posix_only
def test_a_slow_import_is_not_called_broken(shell):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    for name in ("torch", "tensorflow"):
        (next(Path("env").glob("lib/*/site-packages")) / f"{name}.py").write_text("import time; time.sleep(500)")
    _, findings = report_of(shell.potluck("doctor", "--json", "--python", "env", "--timeout", 5), 0)
    assert findings["torch-hangs"]["evidence"] == "import torch: no answer in 5 s"
    for finding in (findings["torch-hangs"], findings["tensorflow-hangs"]):
        assert "slow" in finding["cause"] and "--timeout" in finding["fix"]
        assert (finding["severity"], finding["commands"]) == ("warning", [])
    mine = str(shell.folder / "env")
    assert not [p for p in psutil.process_iter(["cmdline"]) if mine in " ".join(p.info["cmdline"] or [])]


def test_the_probe_parses_as_python_3_8_and_needs_only_the_standard_library():
    tree = ast.parse(Path(probe.__file__).read_text(), feature_version=(3, 8))
    imported = {name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names


def test_a_product_that_gives_nan_or_other_values_fails(monkeypatch):
    for spoil, message in [(torch.nan, "NaN"), (1.1, "far from")]:
        monkeypatch.setattr(torch, "mm", lambda a, b, spoil=spoil: a @ b * (spoil if a.dtype == torch.half else 1))
        with pytest.raises(ValueError, match=message):
            probe.arithmetic(torch, "cpu", torch.half, "product")


@posix_only
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (NEW_DRIVER, {"driver": "580.82.07", "gpus": [
            {"name": "NVIDIA GeForce RTX 4090", "capability": "8.9", "memory_gib": 24.0},
            {"name": "NVIDIA GB10", "capability": "12.1"},
        ]}),
        (OLD_DRIVER, {"driver": "460.32.03", "gpus": [{"name": "GeForce GTX 1650", "memory_gib": 3.8}]}),
        ("echo 'No devices were found'; exit 6", {"nvidia_smi_error": "No devices were found"}),
    ],
)  # fmt: skip
def test_what_nvidia_smi_prints(monkeypatch, body, expected):
    monkeypatch.setenv("PATH", install_nvidia_smi(body))
    assert system_facts().items() >= expected.items()


@posix_only
@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")
@pytest.mark.parametrize(
    ("body", "words"), [(OLD_DRIVER, "built without CUDA.*whl/cu118"), (MISMATCH, "sudo reboot|the host")]
)
def test_a_run_explains_an_idle_gpu_in_one_line(monkeypatch, capsys, body, words):
    monkeypatch.setenv("PATH", install_nvidia_smi(body))
    monkeypatch.setattr("potluck.hardware.devices._has_idle_gpu", lambda: True)
    potluck.Run()
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(f"^potluck: running on the CPU.*({words})", line)


def test_saved_facts_need_no_torch(shell):
    process = shell.python(
        "-X", "importtime", "-m", "potluck", "doctor", "--facts", TESTS / "environments.jsonl"
    ).fails()
    assert process.out.count("== ") == 12
    assert not re.search(r"\| +torch$", process.err, re.MULTILINE)


def test_config_asks_keeps_what_is_there_and_check_tests_it(shell):
    earlier = b'\xef\xbb\xbf# mine\r\nstrategy = "split"\r\naccumulate = 2\r\n'
    Path("potluck.toml").write_bytes(earlier)
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}
    command = [sys.executable, "-m", "potluck", "config"]
    done = subprocess.run(command, input="two\n2\nmy\\saved\n", text=True, capture_output=True, env=environment)
    assert done.returncode == 0 and "virtual is 'two'" in done.stderr
    expected = {"precision": "fp32", "strategy": "split", "virtual": 2, "accumulate": 2, "checkpoint_dir": "my\\saved"}
    assert tomllib.loads(Path("potluck.toml").read_text()) == expected
    assert Path("potluck.toml.bak").read_bytes() == earlier
    shown = [line.split() for line in shell.potluck("config", "--show").succeeds().out.splitlines()]
    assert ["virtual", "2", "potluck.toml"] in shown and ["replicas", "1", "default"] in shown
    assert (
        shell.potluck("check").succeeds().out.startswith("OK: 2 rank(s) on cpu, fp32, split, exact sync. After 8 steps")
    )
    assert not Path("my\\saved").exists()


def test_every_setting_is_in_the_written_file_with_a_valid_example():
    text = re.sub(r"(?m)^# (\w+ = )", r"\1", toml_file.as_toml({}, "a CPU"))
    assert settings.checked(tomllib.loads(text)).keys() == settings.SETTINGS.keys()


@pytest.mark.parametrize(
    ("text", "words"), [("precison = 'bf16'", "Did you mean precision?"), ("strategy = 'shrad'", "Did you mean shard?")]
)
def test_config_names_a_mistake_and_leaves_the_file(shell, text, words):
    Path("potluck.toml").write_text(text)
    assert words in shell.potluck("config", "--default").error()
    assert Path("potluck.toml").read_text() == text


def test_xla_is_used_only_when_asked_for(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    assert potluck.Run().device.type == "cpu"
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(potluck.PotluckError, match=r"pip install .torch_xla\[tpu\]"):
        potluck.Run()


@pytest.mark.parametrize("is_broken", [False, True])
def test_bitsandbytes_trains_a_layer_or_is_named(shell, is_broken):
    if is_broken:
        Path("libraries").mkdir()
        Path("libraries/bitsandbytes.py").write_text("raise OSError('libbitsandbytes_cuda131.so is missing')")
        shell.env["PYTHONPATH"] = str(shell.folder / "libraries")
    facts, findings = report_of(shell.potluck("doctor", "--json", "--timeout", 100, shell.script("import peft")), 0)
    assert ("bitsandbytes-broken" in findings, "device" in facts["bitsandbytes"]) == (is_broken, not is_broken)
    assert not is_broken or "cuda131" in findings["bitsandbytes-broken"]["evidence"]
