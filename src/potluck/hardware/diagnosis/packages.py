"""Frameworks that are missing or broken, and packages that do not go together."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from potluck.hardware.diagnosis.builds import INDEX, install_commands, reinstall
from potluck.hardware.diagnosis.facts import Facts, Finding, Version, spelt, tables, version
from potluck.hardware.diagnosis.nvidia import hidden

_TENSORFLOWS = ("tensorflow", "tensorflow-gpu", "tensorflow-intel", "tf-nightly")


def torch_state(facts: Facts) -> Iterator[Finding]:
    if facts.nvidia:
        fix, commands = reinstall(facts)
    else:
        fix, commands = "Install it.", install_commands(facts, (), "cpu" if facts.os == "linux" else None)
    if "torch" not in facts.known or facts.known["torch"] is None:
        has_other = any(name.startswith(("tensorflow", "tf-", "jax")) for name in facts.packages)
        cause = "PyTorch is not installed for this Python."
        yield Finding(
            "torch-missing", "info" if has_other else "error", "import torch finds nothing", cause, fix, commands
        )
    elif facts.torch.get("failure") == "hang":
        yield _timed_out("torch-hangs", "PyTorch", facts.torch)
    elif error := facts.torch.get("error"):
        code, cause, first = "torch-broken", "PyTorch is installed, but fails to load.", "Reinstall it."
        if facts.torch.get("failure") == "crash":
            code, cause = "torch-crashes", "PyTorch killed its process: it is damaged, or built for another CPU."
        if facts.os == "windows" and re.search(r"DLL|WinError 1(26|114)", str(error)):
            first = "Install Microsoft's Visual C++ Redistributable, or else reinstall PyTorch."
        yield Finding(code, "error", str(error), cause, f"{first} {fix}" if facts.nvidia else first, commands)


def _timed_out(code: str, name: str, probed: Mapping[str, Any]) -> Finding:
    cause = f"{name} was too slow to examine. The machine may only be busy, or its disk slow."
    fix = "Run doctor again with a longer --timeout. If minutes are not enough, a driver or disk is stuck: restart."
    return Finding(code, "warning", str(probed.get("error")), cause, fix)


def mismatches(facts: Facts) -> Iterator[Finding]:
    release, torch = facts.torch_version, f"torch {facts.torch.get('version')}"
    if not release:
        return
    build = _build_of(str(facts.torch["version"]))
    for name, wanted in _companions(release).items():
        have = facts.packages.get(name)
        if not have or not version(have):
            continue
        theirs = _build_of(have)
        is_other_build = name != "torch-xla" and build and theirs and _family(build) != _family(theirs)
        # From 2.11 on, one torchaudio serves later releases of torch too.
        is_later = name == "torchaudio" and (2, 11) <= version(have) <= release
        if (version(have) != wanted and not is_later) or is_other_build:
            index = ["--index-url", INDEX + build] if build and name != "torch-xla" else []
            spec = (
                f"{name}<={spelt(wanted)}.99"
                if name == "torchaudio" and wanted > (2, 11)
                else f"{name}=={spelt(wanted)}.*"
            )
            commands = (facts.pip("install", "--force-reinstall", "--no-deps", spec, *index),)
            cause = f"{name} was compiled for another {'build' if version(have) == wanted else 'release'} of PyTorch."
            fix = f"Install the {name} that goes with this torch."
            yield Finding("package-mismatch", "error", f"{name} {have} with {torch}", cause, fix, commands)
    numpy = facts.packages.get("numpy")
    if version(numpy) >= (2, 0) and version(facts.torch["version"], 3) < (
        (2, 4, 1) if facts.os == "windows" else (2, 3, 0)
    ):
        cause = "This PyTorch was compiled for NumPy 1, so its tensors cannot be turned into arrays or back."
        fix, commands = "Go back to NumPy 1, or upgrade torch.", (facts.pip("install", "numpy<2"),)
        yield Finding("package-mismatch", "error", f"numpy {numpy} with {torch}", cause, fix, commands)


def _companions(release: Version) -> dict[str, Version]:
    major, minor = release
    if major == 1:
        return {"torchvision": (0, minor + 1), "torchaudio": (0, minor), "torch-xla": release}
    return {"torchvision": (0, minor + 15), "torchaudio": release, "torch-xla": release} if major == 2 else {}


def _build_of(full: str) -> str:
    found = re.search(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$", full)
    return found[1] if found else ""


def _family(build: str) -> str:
    """Builds for one major version of CUDA work together."""
    return build[:4] if build.startswith("cu") else build.partition(".")[0]


def tensorflow(facts: Facts) -> Iterator[Finding]:
    name = next((name for name in _TENSORFLOWS if version(facts.packages.get(name))), None)
    seen = facts.known.get("tensorflow_gpus")
    if name is None or not facts.nvidia or seen:
        return
    release, evidence = version(facts.packages[name]), f"{name} {facts.packages[name]} sees no GPU"
    if facts.os == "windows" and not facts.known.get("wsl") and release >= (2, 11):
        cause = "TensorFlow 2.10 was the last that can use a GPU on native Windows."
        fix = 'Work in WSL 2, and install "tensorflow[and-cuda]" there.'
        commands: tuple[str, ...] = ("wsl --install",)
        if facts.python <= (3, 10) and all(gpu.capability < (9, 0) for gpu in facts.nvidia):
            fix = f"{fix} Or go back to 2.10, with CUDA 11.2 and cuDNN 8.1:"
            commands = facts.pip("install", "tensorflow==2.10.*", "numpy<2"), _conda("11.2", "8.1")
        yield Finding("tensorflow-windows-gpu", "error", evidence, cause, fix, commands)
    elif seen == 0 and not any(hidden(facts)):
        table = [needs for since, needs in tables()["tensorflow"].items() if version(since) <= release]
        cuda, cudnn = table[-1] if table else ("10.0", "7.4")
        cause = f"This TensorFlow loads CUDA {cuda} and cuDNN {cudnn} itself, whatever PyTorch has, and finds none."
        fix, least = "Install those.", facts.least_driver(version(cuda))
        if facts.driver and facts.driver < least:
            fix = f"Update the NVIDIA driver to {least[0]} or later, and install those."
        command = (
            facts.pip("install", f"tensorflow[and-cuda]=={spelt(release)}.*")
            if release >= (2, 14)
            else _conda(cuda, cudnn)
        )
        yield Finding("tensorflow-cuda", "error", evidence, cause, fix, (command,))


def _conda(cuda: object, cudnn: object) -> str:
    return f"conda install -c conda-forge cudatoolkit={cuda} cudnn={cudnn}"


def other_frameworks(facts: Facts) -> Iterator[Finding]:
    flavour = next((name for name in (*_TENSORFLOWS, "tensorflow-cpu") if name in facts.packages), "tensorflow")
    for key, package in (("tensorflow", flavour), ("jax", "jax"), ("torch_xla", "torch-xla")):
        probed = facts.known.get(key) or {}
        if probed.get("failure") == "hang":
            yield _timed_out(f"{key.replace('_', '-')}-hangs", package, probed)
        elif error := probed.get("error"):
            pin = f"=={facts.packages[package]}" if package in facts.packages else ""
            commands = (facts.pip("install", "--force-reinstall", package + pin),)
            cause, fix = (
                f"{package} is installed, but fails to load.",
                "Reinstall it, or remove it if it is not needed.",
            )
            yield Finding(f"{key.replace('_', '-')}-broken", "error", str(error), cause, fix, commands)
    is_on_cpu = (facts.known.get("jax") or {}).get("backend") == "cpu"
    if is_on_cpu and facts.nvidia and facts.os == "linux" and not any(hidden(facts)):
        commands = (facts.pip("install", "--upgrade", "jax[cuda12]"),)
        cause = "JAX lacks its CUDA plug-in, so it runs on the CPU."
        yield Finding("jax-cpu-only", "warning", "JAX's backend is cpu", cause, "Install the plug-in.", commands)


def four_bits(facts: Facts) -> Iterator[Finding]:
    """Only a warning, since a script that loads no 4-bit weights is not affected."""
    probed = facts.known.get("bitsandbytes") or {}
    if not facts.torch_version or facts.torch.get("error"):
        return
    if probed.get("failure") == "hang":
        yield _timed_out("bitsandbytes-hangs", "bitsandbytes", probed)
    elif error := probed.get("error"):
        where = f"train a 4-bit layer on {probed['device']}" if "device" in probed else "load"
        cause = f"bitsandbytes fails to {where}, so QLoRA will fail. It may have no build for this torch or device."
        commands = (facts.pip("install", "--upgrade", "--force-reinstall", "--no-deps", "bitsandbytes"),)
        yield Finding("bitsandbytes-broken", "warning", str(error), cause, "Install its latest release.", commands)


RULES = (torch_state, mismatches, tensorflow, other_frameworks, four_bits)
