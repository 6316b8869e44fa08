"""Picks a build of PyTorch that exists, and suits the cards, the driver and the Python."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from potluck.hardware.diagnosis.facts import Facts, Version, spelt, tables, version
from potluck.utils.optional import OLDEST

INDEX = "https://download.pytorch.org/whl/"
OLDEST_TORCH = OLDEST["torch"]


class Build(NamedTuple):
    torch: Version
    cuda: Version
    capabilities: tuple[Version, Version]

    def has_code_for(self, capability: Version) -> bool:
        """Code for X.Y runs on any higher minor of the same major."""
        least, most = self.capabilities
        return least <= capability and capability[0] <= most[0]


def known_builds() -> list[Build]:
    releases = [version(release) for release in tables()["pythons"]]
    return [
        Build(release, version(entry["cuda"]), (version(entry["capabilities"][0]), version(entry["capabilities"][1])))
        for entry in tables()["builds"]
        for release in releases
        if version(entry["torch"][0]) <= release <= version(entry["torch"][1])
    ]


def runs_on(arch_list: Iterable[str], capability: Version) -> bool:
    """PTX, listed as `compute_XY`, is compiled by the driver for any later card. `sm_90a` is for 9.0 alone."""
    for entry in arch_list:
        if found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", str(entry)):
            built = int(found[2]), int(found[3])
            is_family = built[0] == capability[0] or (found[1] == "compute" and not found[4])
            if built == capability or (found[4] != "a" and is_family and built <= capability):
                return True
    return False


def reinstall(facts: Facts) -> tuple[str, tuple[str, ...]]:
    """What to do, and the commands. It asks for a newer driver or Python only if no build does without."""
    capabilities = [gpu.capability for gpu in facts.nvidia if gpu.capability]
    suiting = [build for build in known_builds() if all(map(build.has_code_for, capabilities))]
    if not suiting:
        if any(build.has_code_for(max(capabilities)) for build in known_builds()) and len(set(capabilities)) > 1:
            return "No one build of PyTorch has code for all these cards. Use them from two environments.", ()
        if max(capabilities) > max(build.capabilities[1] for build in known_builds()):
            return "This card is newer than the builds known here. See https://pytorch.org/get-started/locally/", ()
        return "No build of PyTorch from 2.4 on has code for this card. Train on the CPU, or on another card.", ()

    def fits_python(build: Build) -> bool:
        oldest, newest = map(version, tables()["pythons"][spelt(build.torch)])
        return not facts.python or oldest <= facts.python <= newest

    def fits_driver(build: Build) -> bool:
        return not facts.driver or facts.driver >= facts.least_driver(build.cuda)

    def merit(build: Build) -> tuple[object, ...]:
        # The same release keeps other packages working, and an older CUDA asks less of a driver that is unknown.
        is_sure = bool(facts.driver) and fits_driver(build)
        order = build.cuda if is_sure else tuple(-part for part in build.cuda)
        is_kept = build.torch == facts.torch_version >= OLDEST_TORCH
        return fits_python(build), fits_driver(build), is_kept, build.torch, order

    best, steps = max(suiting, key=merit), []
    if not fits_driver(best):
        steps.append(f"Update the NVIDIA driver to {facts.least_driver(best.cuda)[0]} or later.")
    if not fits_python(best):
        pythons = " to ".join(tables()["pythons"][spelt(best.torch)])
        steps.append(f"Make an environment with Python {pythons}, and work in that.")
        facts = Facts({**facts.known, "executable": None, "pip": None})
    name = f"torch {spelt(best.torch)} for CUDA {spelt(best.cuda)}"
    steps.append(f"{'Then install' if steps else 'Install'} {name}, which brings its own CUDA libraries.")
    if best.torch < OLDEST_TORCH and len(steps) == 1:
        steps.append("To train with Potluck you need torch 2.9 or later, with Python 3.11 and a driver for CUDA 12.")
    return " ".join(steps), install_commands(facts, best.torch, f"cu{best.cuda[0]}{best.cuda[1]}")


def install_commands(facts: Facts, release: Version, index: str | None) -> tuple[str, ...]:
    """Uninstalling comes first, since pip takes any build of the same release as good enough."""
    companions = [name for name in ("torchvision", "torchaudio") if name in facts.packages]
    wanted = f"torch=={spelt(release)}.*" if release else "torch"
    install = facts.pip("install", wanted, *companions, *(["--index-url", INDEX + index] if index else []))
    return (facts.pip("uninstall", "torch", *companions), install) if "torch" in facts.known else (install,)
