"""The doctor's rules, on facts alone."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import TESTS

from potluck import PotluckError
from potluck.cli.doctor.privacy import scrubbed
from potluck.cli.doctor.saved import read_facts
from potluck.cli.doctor.script import examine, read_script
from potluck.hardware.diagnosis.builds import known_builds, runs_on
from potluck.hardware.diagnosis.facts import Facts, version
from potluck.hardware.diagnosis.rules import diagnose

REPORTED = [json.loads(line) for line in (TESTS / "environments.jsonl").read_text().splitlines()]
TORCH = {"version": "2.10.0+cu128", "cuda": "12.8", "cuda_available": True, "arch_list": ["sm_75", "sm_86", "sm_120"]}
HEALTHY = {"os": "linux", "python": "3.12.3", "driver": "580.82", "gpus": [{"name": "RTX 4090"}], "torch": TORCH}
BLIND = {"torch": {"version": "2.10.0+cu128", "cuda": "12.8", "cuda_available": False}}
NO_GPU = {**BLIND, "gpus": [], "driver": None}
ROCM = {"version": "2.10.0+rocm7.0", "cuda": None, "hip": "7.0", "cuda_available": True, "arch_list": ["gfx1030"]}
MAC = {"os": "macos", "gpus": [], "driver": None, "torch": {"version": "2.10.0", "cuda": None, "mps_available": False}}


@pytest.mark.parametrize("machine", REPORTED, ids=[machine["name"] for machine in REPORTED])
def test_reported_machines(machine):
    codes = [finding.code for finding in diagnose(machine["facts"]) if finding.code != "torch-missing"]
    assert sorted(codes) == sorted(machine["expect"])


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({}, None, ""),
        ({"torch": {"version": "2.10.0", "cuda": None}}, "torch-cpu-build", '"torch==2.10.*" --index-url .*cu130'),
        ({"torch": {"version": "2.10.0+cpu"}, "pip": False}, "torch-cpu-build", "uv pip install --python python3"),
        ({**BLIND, "driver": "470.1"}, "driver-too-old", r"525 or later.*torch==2\.7\.\*.*cu118"),
        ({**BLIND, "driver": "526.9", "os": "windows"}, "driver-too-old", "528 or later"),
        ({"driver": "470.1"}, None, ""),
        ({"gpus": [{"name": "Tesla K80"}]}, "gpu-not-in-build", "cu118"),
        ({"gpus": [{"name": "B300", "capability": "13.0"}]}, "gpu-not-in-build", "newer than the builds known"),
        ({**BLIND, "env": {"CUDA_VISIBLE_DEVICES": ""}}, "gpu-hidden", "unset CUDA_VISIBLE_DEVICES"),
        ({**BLIND, "env": {"CUDA_VISIBLE_DEVICES": "1"}, "os": "windows"}, "gpu-hidden", "set CUDA_VISIBLE_DEVICES="),
        ({**BLIND, "env": {"CUDA_VISIBLE_DEVICES": "0,7"}}, "cuda-unavailable", "nvidia_uvm"),
        ({**NO_GPU, "nvidia_smi_error": "Driver/library version mismatch"}, "driver-library-mismatch", "reboot"),
        ({**NO_GPU, "container": True, "nvidia_on_pci": 1}, "container-without-gpu", "--gpus all"),
        ({**NO_GPU, "nvidia_on_pci": 1, "distribution": "ubuntu"}, "driver-missing", "ubuntu-drivers"),
        ({**NO_GPU, "wsl": 1, "env": {"WSL_DISTRO_NAME": "Debian"}}, "wsl1", "--set-version Debian 2"),
        ({"env": {"LD_LIBRARY_PATH": "/c"}, "system_cuda_libraries": ["/c/libcublas.so.12"]}, "cuda-shadowed", "unset"),
        ({"env": {"LD_LIBRARY_PATH": "/c"}, "system_cuda_libraries": ["/c/libcublas.so.11"]}, None, ""),
        ({"packages": {"tensorflow": "2.8.0"}, "tensorflow_gpus": 0}, "tensorflow-cuda", "=11.2 cudnn=8.1"),
        ({"packages": {"tensorflow": "2.16.1"}, "tensorflow_gpus": 0}, "tensorflow-cuda", r"\[and-cuda\]==2.16"),
        ({"packages": {"tensorflow-cpu": "2.16.1"}, "tensorflow_gpus": 0, "os": "windows"}, None, ""),
        ({"packages": {"torchvision": "0.25.0+cpu"}}, "package-mismatch", "torchvision==0.25.*cu128"),
        ({"packages": {"torchaudio": "2.9.1", "torchvision": "0.25.0+cu126"}}, "package-mismatch", "torchaudio==2.10"),
        ({"torch": {**TORCH, "version": "2.2.2"}, "packages": {"numpy": "2.1.0"}}, "package-mismatch", '"numpy<2"'),
        ({"gpus": [{"name": "Tesla T4"}], "torch": {**TORCH, "bf16_supported": True}}, "bf16-emulated", "auto"),
        ({"gpus": [{"name": "RX 6600", "architecture": "gfx1032"}], "torch": ROCM}, "rocm-target-missing", "=10.3.0"),
        ({"gpus": [{"name": "RX 6800", "architecture": "gfx1030:xnack-"}], "torch": ROCM}, None, ""),
        ({**MAC, "os_version": "12.1"}, "mps-old-macos", "macOS 14"),
        ({**MAC, "os_version": "15.1", "rosetta": True}, "mps-rosetta", "arm64"),
        ({"checks": [{"test": "copy", "device": "cuda:0 to cuda:1", "error": "zeros"}]}, "gpu-copy-broken", "P2P"),
        ({"checks": [{"test": "fp16 convolution", "device": "cuda:0", "error": "NaN"}]}, "fp16-unreliable", "fp32"),
        ({"jax": {"backend": "cpu"}}, "jax-cpu-only", r"jax\[cuda12\]"),
    ],
)
def test_one_fault_gives_one_finding_with_its_fix(changes, code, words):
    findings = diagnose(HEALTHY | changes)
    assert [finding.code for finding in findings] == ([code] if code else [])
    assert all(re.search(words, finding.as_line()) for finding in findings), findings


@given(
    st.sampled_from(["3.7", "5.0", "6.1", "7.0", "7.5", "8.6", "8.9", "9.0", "12.0"]),
    st.integers(400, 600),
    st.sampled_from(["linux", "windows"]),
    st.integers(7, 14),
)
def test_a_proposed_build_suits_the_card_and_the_driver_or_says_what_must_change(capability, driver, system, python):
    known = {
        "os": system,
        "python": f"3.{python}.1",
        "driver": f"{driver}.1",
        "torch": {"version": "2.6.0", "cuda": None},
    }
    (finding,) = diagnose(known | {"gpus": [{"name": "a card", "capability": capability}]})
    release, major, minor = re.search(r"torch==([\d.]+)\.\*.*/cu(\d\d)(\d)$", finding.commands[-1]).groups()
    builds = [b for b in known_builds() if (b.torch, b.cuda) == (version(release), (int(major), int(minor)))]
    assert any(build.capabilities[0] <= version(capability) <= build.capabilities[1] for build in builds)
    least = {"11": (450, 452), "12": (525, 528), "13": (580, 580)}[major][system == "windows"]
    assert (f"driver to {least}" in finding.fix) == (driver < least)


@pytest.mark.parametrize(
    ("listed", "capability", "runs"),
    [("sm_86", (8, 9), True), ("sm_86", (8, 0), False), ("compute_90", (12, 0), True), ("sm_100a", (10, 3), False)],
)
def test_which_code_runs_on_a_card(listed, capability, runs):
    assert runs_on([listed], capability) == runs


COLLECT_ENV = """\
```
(base) C:\\Users\\someone> python -m torch.utils.collect_env
Collecting environment information...
PyTorch version: 2.5.1+cu121
CUDA used to build PyTorch: 12.1
ROCM used to build PyTorch: N/A

OS: Microsoft Windows 11 Home
Python version: 3.12.7 (tags/v3.12.7:0b05ead, Oct  1 2024, 03:06:41) [MSC v.1941 64 bit (AMD64)] (64-bit runtime)
Python platform: Windows-11-10.0.26100-SP0
Is CUDA available: True
GPU models and configuration:
GPU 0: NVIDIA GeForce RTX 5070 Ti
GPU 1: NVIDIA GeForce RTX 3060

Nvidia driver version: 576.57
Versions of relevant libraries:
[pip3] torch==2.5.1+cu121
[conda] torchvision               0.19.0                   pypi_0    pypi
```
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pasted_collect_env(encoding):
    Path("pasted.txt").write_bytes(COLLECT_ENV.replace("\n", "\r\n").encode(encoding))
    ((_, facts),) = read_facts("pasted.txt")
    assert (facts["os"], facts["python"], facts["driver"], len(facts["gpus"])) == ("windows", "3.12.7", "576.57", 2)
    assert [finding.code for finding in diagnose(facts)] == ["gpu-not-in-build", "package-mismatch"]


@pytest.mark.parametrize(
    "text", ["", "hello", "[1]", '{"a": 1}', '{"os": "linux", "gpus": ["T4"]}', '{"torch": "2.1"}']
)
def test_other_files_are_refused(text):
    Path("facts.json").write_text(text)
    with pytest.raises(PotluckError, match="Give the output of `potluck doctor --json`"):
        read_facts("facts.json")


def test_reports_name_nobody_and_still_give_a_command_that_works():
    secrets = {
        "env": {"HF_TOKEN": "x", "CUDA_HOME": "/home/some.one/cuda"},
        "note": "https://me:pw@host/ hf_" + "a" * 30,
    }
    assert scrubbed(secrets) == {"env": {"CUDA_HOME": "~/cuda"}, "note": "https://***@host/ ***"}
    windows = Facts(scrubbed({"os": "windows", "executable": r"C:\Users\Some One\env\python.exe"}))
    assert windows.pip("install", "x") == r'"%USERPROFILE%\env\python.exe" -m pip install x'
    powershell = Facts({**windows.known, "shell": "powershell"})
    assert powershell.pip("install", "x") == r'& "${env:USERPROFILE}\env\python.exe" -m pip install x'
    assert [powershell.set_variable("A", value) for value in ("1", None)] == ['$env:A="1"', "$env:A=$null"]
    elsewhere = Facts({"os": "windows", "executable": r"C:\Program Files\Python\python.exe"})
    assert elsewhere.pip("install", "x<2") == r'C:\"Program Files"\Python\python.exe -m pip install "x<2"'
    assert (
        Facts(scrubbed({"executable": "/Users/one/my env/python"})).pip("install") == "~/'my env/python' -m pip install"
    )


SCRIPT = """\
import os
from transformers import TrainingArguments as Arguments
raise SystemExit("it was run")
os.environ["CUDA_VISIBLE_DEVICES"] = "3"
os.environ.update({"CUDA_VISIBLE_DEVICES": "0"})
os.environ["CUDA_VISIBLE_DEVICES"] = chosen  # fp16=True
Arguments("out", evaluation_strategy="epoch",
          fp16=True, bf16=False)
"""


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"packages": {"transformers": "4.18.0"}}, []),
        ({"packages": {"transformers": "4.46.0"}}, [(7, "script-renamed-argument", "eval_strategy")]),
        ({"gpus": [{"name": "GTX 1650"}]}, [(8, "script-precision", "can give NaN")]),
        (BLIND, [(8, "script-precision", "cannot use the machine's GPU")]),
    ],
)
def test_a_script_is_read_against_the_machine(changes, expected):
    Path("train.py").write_bytes(SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"))
    findings = list(examine(read_script("train.py"), "train.py", Facts(HEALTHY | changes)))
    expected = [(4, "gpu-hidden", "hides all"), (5, "script-fixes-gpus", "Remove that line"), *expected]
    for finding, (line, code, words) in zip(findings, expected, strict=True):
        assert (finding.code, finding.evidence.split(":")[1], words in finding.as_line()) == (code, str(line), True)
