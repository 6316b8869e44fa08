"""What a host and a joiner have in common: the version of what they say, and how they describe themselves."""

import asyncio
import importlib.metadata
import os
import platform
import re
import socket
import sys
from typing import Any

from potluck.hardware.diagnosis.builds import OLDEST_TORCH
from potluck.utils.log import say
from potluck.utils.text import printable
from potluck.utils.version import VERSION

#: Raise it with any change to what launchers or ranks send each other.
PROTOCOL = 9
_HOSTED_NOTEBOOKS = {
    # Kaggle's images are built on Colab's, and have its variables too.
    ("KAGGLE_KERNEL_RUN_TYPE", "KAGGLE_URL_BASE"): ("Kaggle", "https://www.kaggle.com/aup"),
    ("COLAB_RELEASE_TAG", "COLAB_GPU"): ("Colab", "https://research.google.com/colaboratory/faq.html"),
}


def about_this_machine() -> dict[str, Any]:
    try:
        torch = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        torch = None
    versions = {"protocol": PROTOCOL, "version": VERSION, "torch": torch}
    return {**versions, "name": socket.gethostname(), "system": platform.system(), "byteorder": sys.byteorder}


def why_incompatible(theirs: dict[str, Any]) -> str | None:
    """Systems, devices and versions of torch may differ, since only plain values and tensors travel."""
    if theirs.get("protocol") != PROTOCOL:
        version = printable(theirs.get("version"), 20)
        protocol = theirs.get("protocol")
        older = "host" if type(protocol) is int and protocol > PROTOCOL else "joiner"
        return (
            f"the host has Potluck {VERSION} and the joiner {version}, and the {older}'s is an older build. "
            f"Upgrade Potluck on the {older}, so that both have the same."
        )
    if theirs.get("byteorder") != sys.byteorder:
        return "the two machines order a number's bytes differently, so their tensors do not mix. Use another machine."
    found = re.match(r"(\d{1,4})\.(\d{1,4})", str(theirs.get("torch")))
    if found and (int(found[1]), int(found[2])) < OLDEST_TORCH:
        return f'the joiner has torch {printable(theirs["torch"], 20)}. Run pip install --upgrade "torch>=2.9" there.'
    return None


def summary(failure: BaseException) -> str:
    """A failure without its traceback, whose paths are nobody else's business."""
    if isinstance(failure, asyncio.CancelledError):
        # Its text is a signal's number.
        return "it was stopped."
    first, *rest = str(failure).splitlines() or ["it was stopped."]
    raised = [line for line in rest if line and not line.startswith((" ", "Traceback", "potluck: "))]
    return printable(f"{first} {raised[-1]}" if raised else first)


def mention_notebook_terms() -> None:
    for variables, (service, terms) in _HOSTED_NOTEBOOKS.items():
        if any(name in os.environ for name in variables):
            say(f"this looks like {service}, whose terms restrict distributed computing and proxies. Read {terms}")
            return
