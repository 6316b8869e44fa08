import dataclasses
import json
from typing import Annotated

import typer

from potluck.cli.doctor.collect import collect
from potluck.cli.doctor.privacy import scrubbed
from potluck.cli.doctor.report import as_text
from potluck.cli.doctor.saved import read_facts
from potluck.cli.doctor.script import examine, imported_names, read_script
from potluck.hardware.diagnosis.facts import Facts
from potluck.hardware.diagnosis.rules import by_severity, diagnose
from potluck.utils.errors import SettingError
from potluck.utils.text import printable


def doctor(
    script: Annotated[
        str | None, typer.Argument(metavar="[SCRIPT]", help="Also read this, without running it.")
    ] = None,
    python: Annotated[str | None, typer.Option(metavar="PATH", help="Examine this interpreter or environment.")] = None,
    facts: Annotated[
        str | None, typer.Option(metavar="FILE", help="Diagnose saved facts, or collect_env's output.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="How long any one step may take.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find out why a GPU is not used, and the command that fixes it. It changes nothing."""
    if facts is not None and python is not None:
        raise SettingError("--facts describes a machine already, so leave out --python.")
    tree = None if script is None else read_script(script)
    imports = None if tree is None else imported_names(tree)
    machines = [(None, collect(python, timeout, imports))] if facts is None else read_facts(facts)
    is_broken = False
    for name, found in machines:
        known = scrubbed(found)
        findings = diagnose(known) + ([] if tree is None else list(examine(tree, script or "", Facts(known))))
        entries = scrubbed([dataclasses.asdict(finding) for finding in by_severity(findings)])
        is_broken = is_broken or any(finding.severity == "error" for finding in findings)
        if as_json:
            print(json.dumps({"facts": known, "findings": entries}, indent=1 if len(machines) == 1 else None))
        else:
            heading = f"== {printable(name or 'a machine')}\n" * (len(machines) > 1)
            print(heading + as_text(known, entries) + "\n" * bool(heading))
    raise typer.Exit(int(is_broken))
