"""Shared memory, AMD and Apple GPUs, and the real operations that were tried."""

from collections.abc import Iterator

from potluck.hardware.diagnosis.facts import Facts, Finding, version

_LEAST_SHARED_MIB = 512
#: Cards that run a neighbour's code when told to pass for it.
_NEIGHBOURS = {"gfx103": ("gfx1030", "10.3.0"), "gfx110": ("gfx1100", "11.0.0"), "gfx115": ("gfx1100", "11.0.0")}
_LOCALLY = "https://pytorch.org/get-started/locally/"


def shared_memory(facts: Facts) -> Iterator[Finding]:
    size = facts.known.get("shm_mib")
    if size is not None and size < _LEAST_SHARED_MIB:
        cause = "DataLoader workers and NCCL pass data through shared memory, and die with a bus error when it fills."
        if facts.known.get("container"):
            fix, command = "Start the container with more.", "docker run --shm-size=8g IMAGE"
        else:
            fix, command = "Enlarge it.", "sudo mount -o remount,size=8G /dev/shm"
        yield Finding("shm-small", "warning", f"/dev/shm holds {size:g} MiB", cause, fix, (command,))


def amd(facts: Facts) -> Iterator[Finding]:
    targets = [str(entry).partition(":")[0] for entry in facts.torch.get("arch_list") or []]
    for gpu in dict.fromkeys(gpu for gpu in facts.gpus if gpu.architecture):
        if facts.torch_version and not facts.torch.get("hip") and not facts.nvidia and "cuda" in facts.torch:
            evidence = f"torch {facts.torch['version']} has no torch.version.hip; the machine has a {gpu.architecture}"
            cause = "This PyTorch was built without ROCm, so it cannot use an AMD GPU."
            yield Finding("torch-without-rocm", "warning", evidence, cause, f"Install a ROCm build from {_LOCALLY}")
        elif facts.torch.get("hip") and targets and gpu.architecture not in targets:
            neighbour, number = _NEIGHBOURS.get(gpu.architecture[:6], ("", ""))
            if neighbour in targets and facts.env.get("HSA_OVERRIDE_GFX_VERSION") == number:
                continue
            evidence = f"{gpu.name} is a {gpu.architecture}; torch has code for {' '.join(targets)}"
            fix, commands = f"Install a newer ROCm build from {_LOCALLY}", tuple[str, ...]()
            if neighbour in targets:
                fix = f"Have it pass for a {neighbour}, which AMD does not support but usually works."
                commands = (facts.set_variable("HSA_OVERRIDE_GFX_VERSION", number),)
            yield Finding(
                "rocm-target-missing", "error", evidence, "This PyTorch has no code for that card.", fix, commands
            )


def apple(facts: Facts) -> Iterator[Finding]:
    system = version(facts.known.get("os_version"))
    if facts.os != "macos":
        return
    if facts.known.get("rosetta"):
        cause = "This Python is for Intel Macs and runs under Rosetta, where PyTorch is old, slow and may miss the GPU."
        fix = "Make an environment from an arm64 Python, and install torch in it."
        commands = "arch -arm64 /opt/homebrew/bin/python3 -m venv arm-env", "arm-env/bin/python -m pip install torch"
        yield Finding("mps-rosetta", "error", "an x86_64 process on Apple silicon", cause, fix, commands)
    elif system and system < (14, 0) and facts.torch_version and facts.known.get("machine", "arm64") == "arm64":
        is_lost = facts.torch.get("mps_available") is False or system < (12, 3)
        cause = f"This macOS is too old for {'this PyTorch to use' if is_lost else 'bf16 on'} the Apple GPU."
        fix = "Upgrade to macOS 14 or later, in the system's settings under Software Update."
        yield Finding("mps-old-macos", "error" if is_lost else "info", f"macOS {facts.known['os_version']}", cause, fix)


def failed_checks(facts: Facts) -> Iterator[Finding]:
    failures: dict[str, list[str]] = {}
    for check in facts.known.get("checks") or []:
        if check.get("error"):
            # Between GPUs, silence is itself the usual fault.
            is_slow = check.get("failure") == "hang" and check.get("device") != "nccl"
            kind = "slow" if is_slow else str(check.get("test")).split()[0]
            failures.setdefault(kind, []).append(f"{check.get('test')} on {check.get('device')}: {check['error']}")
    for kind, lines in failures.items():
        evidence = "; ".join(lines[:2])
        if kind == "slow":
            cause = "A trial was too slow to finish. The machine may only be busy."
            fix = "Run doctor again with a longer --timeout. If minutes are not enough, a driver is stuck: restart."
            yield Finding("trial-hangs", "warning", evidence, cause, fix)
        elif kind == "copy":
            cause = "A direct copy between two GPUs gives wrong values, which would corrupt training in silence."
            fix = "Update the driver, and turn IOMMU and ACS off in the BIOS. Until then, keep NCCL from such copies."
            yield Finding(
                "gpu-copy-broken", "error", evidence, cause, fix, (facts.set_variable("NCCL_P2P_DISABLE", "1"),)
            )
        elif kind == "all-reduce":
            cause = "Two ranks on this machine cannot sum a tensor, so training on several devices will fail."
            fix = "Let Python use loopback in the firewall. Between GPUs, try without direct copies."
            commands = (facts.set_variable("NCCL_P2P_DISABLE", "1"),) * ("nccl" in evidence)
            yield Finding("all-reduce-failed", "error", evidence, cause, fix, commands)
        elif kind in ("fp16", "bf16"):
            cause, fix = f"{kind} fails or gives wrong values on this device.", "Train with --precision fp32."
            yield Finding("fp16-unreliable" if kind == "fp16" else "bf16-unreliable", "warning", evidence, cause, fix)
        else:
            fix = "Mend any finding above. Else free the device's memory, or restart the machine."
            yield Finding("kernel-failed", "error", evidence, "A simple operation fails on this device.", fix)


RULES = (shared_memory, amd, apple, failed_checks)
