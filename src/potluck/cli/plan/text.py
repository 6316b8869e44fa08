"""A plan, for people."""

import itertools
from typing import Any

from potluck.utils.tables import as_table
from potluck.utils.units import as_size, as_time

_KINDS = ("weights", "gradients", "optimizer", "activations", "scratch", "peak_tensor", "allowance", "memory")
_HEADINGS = ("GiB on", "weights", "gradients", "optimizer", "activations", "scratch", "peak", "allowance", "of")
_IN_THE_SCRIPT = {
    "bf16": "PEFT's LoraConfig, and from_pretrained with dtype=torch.bfloat16",
    "nf4": "PEFT's LoraConfig, and a BitsAndBytesConfig with load_in_4bit, nf4 and double quantisation",
}


def as_text(plan: dict[str, Any]) -> str:
    trained = "all" if plan["trained_parameters"] == plan["parameters"] else f"{plan['trained_parameters']:,}"
    shape = f"batch {plan['batch']}" + (f", length {plan['length']}" if plan["length"] else "")
    title = (
        f"{plan['model']}: {plan['parameters']:,} weights, {trained} trained. "
        f"{plan['task']}, {shape}, {plan['precision']}, {plan['optimizer']}."
    )
    return "\n\n".join([title, *map(_option, plan["options"]), plan["advice"]])


def changes_of(way: dict[str, Any]) -> str:
    """As `plan` takes them."""
    return " ".join([*([f"--lora {way['lora']} --dtype {way['dtype']}"] if "lora" in way else []), *way["savers"]])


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
    elif (remedy := option["would_fit_with"] or option["would_fit_as"]) is not None:
        verdict = "does not fit as it is"
        peak = as_size(remedy["peak_tensor_bytes"])
        lines += [
            f"With {changes_of(remedy)} it fits under {remedy['strategy']}, at {peak}.",
            *_running(remedy),
        ]
        if "lora" in remedy:
            lines.append(f"The script sets up the adapters and the weights: {_IN_THE_SCRIPT[remedy['dtype']]}.")
    else:
        verdict = "does not fit, even with the memory savers, LoRA and 4 bits"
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
