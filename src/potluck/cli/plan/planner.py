"""Weighs the options, and gives one sentence of advice."""

import contextlib
import dataclasses
from typing import Any

import torch

from potluck.cli.plan.cards import Card, Hardware, one_a_machine, parse_hardware
from potluck.cli.plan.models import load_workload
from potluck.cli.plan.option import Option
from potluck.cli.plan.request import Request
from potluck.cli.plan.text import changes_of
from potluck.hardware.devices import name_of
from potluck.hardware.headroom import size_of
from potluck.parallel.footprint.peaks import Footprint
from potluck.utils.errors import PotluckError
from potluck.utils.units import as_size

#: One device is simpler, so it is advised unless several are this much faster or cheaper.
_WORTH_SEVERAL = 1.25
_LORA_RANK = 16


def make_plan(request: Request) -> dict[str, Any]:
    workload, task, length, count = load_workload(request)
    footprint, copies = Footprint(workload, request.batch, request.optimizer), request.settings.replicas or 1
    if not footprint.trained:
        raise PotluckError("this model has no weights that train. Unfreeze some.")
    options, smaller = [], _SmallerModels(request)
    for hardware in request.hardware or [_this_machine()]:
        if len(hardware.cards) % copies:
            raise PotluckError(f"--replicas {copies} does not divide the {len(hardware.cards)} in {hardware.spec}.")
        option = Option(hardware, footprint, request).assess()
        is_hopeless = not option["fits"] and option["would_fit_with"] is None
        options.append(option | {"would_fit_as": smaller.first_that_fits(hardware) if is_hopeless else None})
    parameters = list(workload.model.parameters())
    return {
        "model": request.model,
        "parameters": count,
        "trained_parameters": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        "task": task,
        "batch": request.batch,
        "length": length,
        "precision": request.settings.precision or "fp32",
        "optimizer": request.optimizer,
        "options": options,
        "advice": advise(options),
    }


class _SmallerModels:
    """The model with LoRA, and then in 4 bits. Each is built once, when it is first needed."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._footprints: dict[str, Footprint | None] = {}

    def first_that_fits(self, hardware: Hardware) -> dict[str, Any] | None:
        """Streaming comes last, since it is the slowest."""
        asked = self._request
        for dtype, may_stream in (("bf16", False), ("nf4", True)):
            request = dataclasses.replace(asked, lora=asked.lora or _LORA_RANK, dtype=dtype)
            if request == asked or asked.dtype == "nf4" or (footprint := self._footprint_of(request)) is None:
                continue
            if (way := Option(hardware, footprint, request).remedy(may_stream)) is not None:
                return {"lora": request.lora, "dtype": dtype, **way}
        return None

    def _footprint_of(self, request: Request) -> Footprint | None:
        if request.dtype not in self._footprints:
            self._footprints[request.dtype] = None
            # PEFT may be missing, or not know this model.
            with contextlib.suppress(PotluckError):
                workload = load_workload(request).workload
                self._footprints[request.dtype] = Footprint(workload, request.batch, request.optimizer)
        return self._footprints[request.dtype]


def advise(options: list[dict[str, Any]]) -> str:
    usable = [
        option | (option["would_fit_with"] or {}) for option in options if option["fits"] or option["would_fit_with"]
    ]
    usable = usable or [option | option["would_fit_as"] for option in options if option["would_fit_as"]]
    if not usable:
        least = min(sum(device["peak_tensor_bytes"] for device in option["devices"]) for option in options)
        return f"None of these fits: the step needs about {as_size(least)} in all. Try more memory or a smaller model."
    is_priced = all(option["cost_per_1000_steps"] is not None for option in usable)
    measure, best_word = ("cost_per_1000_steps", "cheapest a step") if is_priced else ("step_seconds", "fastest")
    best = min(usable, key=lambda option: option[measure] * (_WORTH_SEVERAL if len(option["devices"]) > 1 else 1))
    devices = best["devices"]
    what = f"the one {devices[0]['name']}" if len(devices) == 1 else f"{best['hardware']} under {best['strategy']}"
    what += f", with {changes_of(best)}" if "savers" in best else ""
    if len(options) == 1:
        reason = "it fits"
    elif len(usable) == 1:
        reason = "it is the only one that fits"
    elif best[measure] == min(option[measure] for option in usable):
        reason = f"it fits, and should be the {best_word}"
    else:
        reason = "it fits, and several devices would gain little"
    return f"Use {what}: {reason}."


def _this_machine() -> Hardware:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return parse_hardware("cpu")
    cards: list[Card] = []
    for index in range(torch.accelerator.device_count()):
        device = torch.device(accelerator.type, index)
        name = name_of(device)
        listed = next((card for card in cards if card.name == name), None)
        where = "mps" if device.type == "mps" else str(device)
        cards.append(listed or Card(name, name, size_of(device, 1) or 0, device=where))
    return Hardware("this machine", cards, one_a_machine(cards))
