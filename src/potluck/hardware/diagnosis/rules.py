"""All the rules, in the order in which their findings are best mended."""

from collections.abc import Mapping
from typing import Any

from potluck.hardware.diagnosis import machine, nvidia, packages
from potluck.hardware.diagnosis.facts import Facts, Finding

_ORDER = ("error", "warning", "info")
#: These say nothing about why torch lacks a GPU.
_BESIDE_THE_POINT = ("tensorflow", "jax", "package", "torch-xla")


def diagnose(known: Mapping[str, Any]) -> list[Finding]:
    facts = Facts(known)
    findings = [finding for rule in (*nvidia.RULES, *packages.RULES, *machine.RULES) for finding in rule(facts)]
    if facts.nvidia and facts.cuda and facts.torch.get("cuda_available") is False:
        reasons = (f for f in findings if f.severity == "error" and not f.code.startswith(_BESIDE_THE_POINT))
        if not any(reasons):
            evidence = "; ".join(facts.torch.get("warnings") or ["torch.cuda.is_available() is False"])
            cause = "The driver and the build suit each other, yet CUDA does not start. That is common after a suspend."
            commands = ("sudo modprobe -r nvidia_uvm && sudo modprobe nvidia_uvm",) * (facts.os == "linux")
            fix = "Restart the machine, or on Linux reload the driver's memory module."
            findings.append(Finding("cuda-unavailable", "error", evidence, cause, fix, commands))
    # A card that is known for it may have failed the trial too.
    distinct = {(f.code, f.code == "fp16-unreliable" or f.evidence): f for f in findings}
    return by_severity(list(distinct.values()))


def by_severity(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _ORDER.index(finding.severity))
