"""Why torch cannot use an NVIDIA GPU, or uses it badly."""

import re
from collections.abc import Iterator

from potluck.hardware.diagnosis.builds import known_builds, reinstall, runs_on
from potluck.hardware.diagnosis.facts import Facts, Finding, Gpu, spelt
from potluck.hardware.precision import can_give_nan_in_fp16

_SHADOW_SIGNS = re.compile(r"undefined symbol|nvJitLink|libcu\w+\.so|cudnn.*(version|incompatib)", re.IGNORECASE)


def cpu_build(facts: Facts) -> Iterator[Finding]:
    if facts.nvidia and facts.is_cpu_build and facts.os != "macos":
        cause = "This PyTorch was built without CUDA, so it cannot use any GPU, whatever CUDA toolkit is installed."
        if facts.os == "windows":
            cause += " On Windows, a plain `pip install torch` gives such a build."
        if facts.known.get("tensorflow_gpus"):
            cause += " TensorFlow sees the GPU because it does not use PyTorch's libraries."
        evidence = (
            f"torch {facts.torch.get('version')} has no torch.version.cuda; the driver sees {_names(facts.nvidia)}"
        )
        yield Finding("torch-cpu-build", "error", evidence, cause, *reinstall(facts))


def old_driver(facts: Facts) -> Iterator[Finding]:
    least = facts.least_driver(facts.cuda)
    # A data centre's compatibility package can make an old driver work.
    if facts.driver and facts.driver < least and not facts.torch.get("cuda_available"):
        fix, commands = reinstall(facts)
        if not fix.startswith("Update"):
            fix = f"Update the driver to {least[0]} or later, or keep it and change the build. {fix}"
        evidence = f"driver {facts.known['driver']}; torch {facts.torch.get('version')} is for CUDA {spelt(facts.cuda)}"
        cause = f"This PyTorch's CUDA {spelt(facts.cuda)} needs an NVIDIA driver of {least[0]} or later."
        yield Finding("driver-too-old", "error", evidence, cause, fix, commands)


def card_not_in_build(facts: Facts) -> Iterator[Finding]:
    listed = facts.torch.get("arch_list") or []
    same = [build for build in known_builds() if (build.torch, build.cuda) == (facts.torch_version, facts.cuda)]

    def is_missing(gpu: Gpu) -> bool:
        if any(str(entry).startswith(("sm_", "compute_")) for entry in listed):
            return not runs_on(listed, gpu.capability)
        is_known = same and facts.torch.get("cuda_available")
        return bool(is_known) and not any(build.has_code_for(gpu.capability) for build in same)

    if facts.cuda and (missing := [gpu for gpu in facts.nvidia if gpu.capability and is_missing(gpu)]):
        cards = ", ".join(dict.fromkeys(f"{gpu.name} has capability {spelt(gpu.capability)}" for gpu in missing))
        evidence = f"{cards}; torch {facts.torch.get('version')} has code for {' '.join(listed) or 'others'}"
        cause = f"This PyTorch has no code for {_names(missing)}, so kernels fail even though it lists the card."
        yield Finding("gpu-not-in-build", "error", evidence, cause, *reinstall(facts))


def hidden(facts: Facts) -> Iterator[Finding]:
    if facts.torch.get("cuda_available") or not facts.gpus:
        return
    for name in ("CUDA_VISIBLE_DEVICES", *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") * (not facts.nvidia)):
        if facts.env.get(name) is not None and hides_all(str(facts.env[name]), len(facts.gpus)):
            evidence = f"{name}={facts.env[name]!r}, with {len(facts.gpus)} GPU(s), numbered from 0"
            fix = "Unset it, here and wherever your shell or job sets it."
            cause = f"{name} hides every GPU from this process."
            yield Finding("gpu-hidden", "error", evidence, cause, fix, (facts.set_variable(name, None),))


def hides_all(value: str, count: int) -> bool:
    """CUDA stops reading the list at its first entry that names no device."""
    first = value.split(",")[0].strip()
    return not first.startswith(("GPU-", "MIG-")) and not (first.isdecimal() and int(first) < count)


def no_driver(facts: Facts) -> Iterator[Finding]:
    known, error = facts.known, str(facts.known.get("nvidia_smi_error") or "")
    has_card = bool(known.get("nvidia_on_pci"))
    commands: tuple[str, ...]
    if "version mismatch" in error.lower():
        cause = "The NVIDIA driver was updated, and the kernel still runs the old one."
        fix = "Restart the host, then the container." if known.get("container") else "Restart the machine."
        commands = () if known.get("container") or facts.os != "linux" else ("sudo reboot",)
        yield Finding("driver-library-mismatch", "error", f"nvidia-smi: {error}", cause, fix, commands)
    elif facts.gpus or facts.torch.get("cuda_available"):
        return
    elif known.get("wsl") == 1:
        fix = "In Windows, list the distributions and convert yours."
        commands = "wsl --list --verbose", f"wsl --set-version {facts.env.get('WSL_DISTRO_NAME', 'NAME')} 2"
        yield Finding("wsl1", "error", "the kernel is WSL 1's", "WSL 1 has no GPU access; WSL 2 has.", fix, commands)
    elif known.get("container") and (has_card or error or facts.cuda):
        # PyPI's torch for Linux is a CUDA build, so that alone does not show that a GPU was wanted.
        is_sure = has_card or bool(error) or "NVIDIA_VISIBLE_DEVICES" in facts.env
        evidence = f"a container that sees no GPU{'; its host has an NVIDIA card' * has_card}"
        fix = "If its host has one, start it with GPUs. That needs NVIDIA's Container Toolkit on the host."
        cause, commands = "This container was given no GPU.", ("docker run --gpus all IMAGE",)
        yield Finding("container-without-gpu", "error" if is_sure else "info", evidence, cause, fix, commands)
    elif has_card or error:
        evidence = f"nvidia-smi: {error}" if error else "an NVIDIA card on the PCI bus, and no nvidia-smi"
        where = " in Windows, not in WSL," if known.get("wsl") else ""
        fix = f"Install it{where} from https://www.nvidia.com/drivers and restart. With Secure Boot, enrol its key."
        commands = ("sudo ubuntu-drivers install",) * (known.get("distribution") == "ubuntu" and not where)
        cause = "No working NVIDIA driver is loaded."
        yield Finding("driver-missing", "error" if has_card else "warning", evidence, cause, fix, commands)


def shadowed_libraries(facts: Facts) -> Iterator[Finding]:
    bundles = any(name.startswith("nvidia-") for name in facts.packages) or "+cu" in str(facts.torch.get("version"))
    found = facts.known.get("system_cuda_libraries") or []
    # Another major version has another file name, so it is never loaded instead. cuDNN has numbers of its own.
    rivals = [path for path in found if "cudnn" in path or not facts.cuda or f".so.{facts.cuda[0]}" in path]
    failures = [str(part.get("error") or "") for part in (facts.torch, *(facts.known.get("checks") or []))]
    failure = next((text for text in failures if _SHADOW_SIGNS.search(text)), None)
    if bundles and facts.env.get("LD_LIBRARY_PATH") and (rivals or failure) and (facts.nvidia or failure):
        evidence = "; ".join(filter(None, [f"LD_LIBRARY_PATH={facts.env['LD_LIBRARY_PATH']}", *rivals[:2], failure]))
        cause = "A system CUDA on LD_LIBRARY_PATH is loaded in place of the libraries that PyTorch brings."
        fix, commands = "Take it off that path; PyTorch needs no CUDA toolkit.", ("unset LD_LIBRARY_PATH",)
        yield Finding("cuda-shadowed", "error" if failure else "warning", evidence, cause, fix, commands)


def half_precision(facts: Facts) -> Iterator[Finding]:
    if cards := [gpu for gpu in facts.nvidia if can_give_nan_in_fp16(gpu.name)]:
        cause = "This card has no tensor cores, so fp16 gains little, and its fp16 convolutions can give NaN."
        fix = "Train in fp32: leave fp16=True out, or use --precision auto."
        yield Finding("fp16-unreliable", "warning", _names(cards), cause, fix)
    elif facts.torch.get("bf16_supported") and (cards := [gpu for gpu in facts.nvidia if () < gpu.capability < (8, 0)]):
        evidence = f"torch.cuda.is_bf16_supported() is True on {_names(cards)}, whose capability is below 8.0"
        cause = "This card only emulates bf16, which is slower than fp32."
        yield Finding("bf16-emulated", "info", evidence, cause, "Use --precision auto, which avoids it.")


def _names(gpus: list[Gpu]) -> str:
    return ", ".join(dict.fromkeys(gpu.name for gpu in gpus))


RULES = (cpu_build, old_driver, card_not_in_build, hidden, no_driver, shadowed_libraries, half_precision)
