"""A plan, for people."""

import itertools
from typing import Any

from potluck.utils.tables import as_table
from potluck.utils.units import as_size, as_time

_KINDS = ("weights", "gradients", "optimizer", "activations", "scratch", "peak_tensor", "allowance", "memory")
_HEADINGS = ("GiB on", "weights", "gradients", "optimizer", "activations", "scratch", "peak", "allowance", "of")


def as_text(plan: dict[str, Any]) -> str:
    trained = "all" if plan["trained_parameters"] == plan["parameters"] else f"{plan['trained_parameters']:,}"
    shape = f"batch {plan['batch']}" + (f", length {plan['length']}" if plan["length"] else "")
    title = (
        f"{plan['model']}: {plan['parameters']:,} weights, {trained} trained. "
        f"{plan['task']}, {shape}, {plan['precision']}, {plan['optimizer']}."
    )
    return "\n\n".join([title, *map(_option, plan["options"]), plan["advice"]])


def _option(option: dict[str, Any]) -> str:
    rows = [_HEADINGS]
    for device, alike in itertools.groupby(option["devices"]):
        name = f"{count} x {device['name']}" if (count := len(list(alike))) > 1 else device["name"]
        rows.append((name, *(f"{device[f'{kind}_bytes'] / 2**30:.2f}" for kind in _KINDS)))  # type: ignore[arg-type]
    lines = as_table(rows).splitlines()
    others = {name: entry for name, entry in option["strategies"].items() if name != option["strategy"]}
    if others:
        peaks = (f"{as_size(entry['peak_tensor_bytes'])} under {name}" for name, entry in others.items())
        lines.append(f"The peak would be {' and '.join(peaks)}.")
    lines += option["notes"]
    if option["fits"]:
        verdict = f"fits under {option['strategy']}"
        lines += _running(option)
    elif (remedy := option["would_fit_with"]) is not None:
        verdict = "does not fit as it is"
        peak = as_size(remedy["peak_tensor_bytes"])
        lines += [
            f"With {' '.join(remedy['savers'])} it fits under {remedy['strategy']}, at {peak}.",
            *_running(remedy),
        ]
    else:
        verdict = "does not fit, even with the memory savers"
    if len(option["devices"]) > 1 and not option["fits"]:
        verdict += f"; {option['strategy']} comes nearest"
    return "\n  ".join([f"{option['hardware']}: {verdict}.", *lines])


def _running(way: dict[str, Any]) -> list[str]:
    line = f"A step takes {as_time(way['step_seconds'])} ({way['step_seconds_source']})"
    if way["sync"] != "exact":
        line += f", with {way['sync']} sync, which can cost accuracy"
    if way["cost_per_1000_steps"] is not None:
        line += f"; 1,000 steps cost {way['cost_per_1000_steps']:.3g}"
    return [f"{line}.", *([way["forecast"]["text"]] if way["forecast"] else []), way["command"]]
