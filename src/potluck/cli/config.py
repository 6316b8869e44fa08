import os
import sys
from typing import Annotated, Any

import typer

from potluck.cli.doctor.collect import collect
from potluck.config import settings, toml_file
from potluck.hardware import tpu
from potluck.hardware.diagnosis.facts import Facts
from potluck.hardware.diagnosis.rules import diagnose
from potluck.utils.errors import SettingError
from potluck.utils.log import say
from potluck.utils.tables import as_table


def config(
    default: Annotated[bool, typer.Option("--default", help="Ask nothing.")] = False,
    show: Annotated[bool, typer.Option("--show", help="List each setting and where it comes from.")] = False,
) -> None:
    """Detect the hardware, and write a commented potluck.toml. Settings that are there already are kept."""
    values = settings.read_unchecked()
    settings.read_file()
    if show:
        print(as_table(toml_file.sources(values), str.ljust))
        state = "read" if os.path.exists(settings.FILE_NAME) else "there is no"
        say(f"{state} {os.path.abspath(settings.FILE_NAME)}. Flags and Run(...) overrule it.")
        return
    hardware, has_accelerator = _detect()
    values.setdefault("precision", "auto" if has_accelerator else "fp32")
    if not default:
        if not has_accelerator and not values.keys() & {"devices", "virtual"}:
            _ask(values, "virtual", "Virtual devices, to rehearse several on this one (Enter for none)")
        if "checkpoint_dir" not in values:
            _ask(values, "checkpoint_dir", "A folder for checkpoints (Enter for none)")
    backup = toml_file.write(toml_file.as_toml(values, hardware))
    print(f"Wrote {settings.FILE_NAME} for {hardware}.{f' The earlier file is {backup}.' if backup else ''}")
    print("`potluck check` tests it.")


def _detect() -> tuple[str, bool]:
    known = collect(None, patience=30)
    facts = Facts(known)
    for finding in [finding for finding in diagnose(known) if finding.severity == "error"]:
        say(f"{finding.cause} `potluck doctor` gives the fix.")
    tried = [check for check in known.get("checks", []) if check["test"] == "kernel" and "error" not in check]
    if count := sum(check["device"] != "cpu" for check in tried):
        return f"{count} x {facts.gpus[0].name if facts.gpus else tried[0]['device'].partition(':')[0]}", True
    return ("a TPU", True) if tpu.is_wanted() else ("a CPU, and no accelerator that PyTorch can use", False)


def _ask(values: dict[str, Any], name: str, question: str) -> None:
    while True:
        print(f"{question}: ", end="", flush=True)
        answer = sys.stdin.readline().strip().strip("\"'")
        if not sys.stdin.isatty():
            print(answer)
        if answer.lower() in ("", "none", "no", "n", "0"):
            return
        value = int(answer) if name == "virtual" and answer.isdecimal() else answer
        try:
            settings.checked({name: value})
        except SettingError as error:
            say(str(error))
        else:
            values[name] = value
            return
