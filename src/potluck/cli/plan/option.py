"""One set of hardware: what fits on it, under which strategy, and the command to run."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from potluck.cli.plan.cards import Card, Hardware
from potluck.cli.plan.clock import StepClock
from potluck.cli.plan.models import can_generate
from potluck.cli.plan.request import Request
from potluck.cli.plan.timing import rates_of
from potluck.config.settings import Settings, as_flag
from potluck.hardware import devices, precision
from potluck.hardware.autocast import AUTOCAST_DTYPES
from potluck.hardware.headroom import ALLOCATOR_WASTE, DRIVER_BYTES
from potluck.parallel.balancing import choice as sync_choice
from potluck.parallel.balancing.forecast import JobLength, Traffic, forecast
from potluck.parallel.balancing.probe import LinkSpeed
from potluck.parallel.balancing.topology import parts_by_memory
from potluck.parallel.footprint.peaks import DeviceSlot, Footprint, Peak, simplest_first
from potluck.parallel.strategies.split import stages
from potluck.parallel.sync.gradient_encoder import compressed_bytes

_FLAGS = (
    "precision",
    "replicas",
    "micro_batches",
    "activation_checkpointing",
    "offload_optimizer",
    "fused_loss",
    "stream_frozen",
    "pipeline",
)


class Option:
    def __init__(self, hardware: Hardware, footprint: Footprint, request: Request) -> None:
        self._hardware = hardware
        self._cards = cards = hardware.cards
        self._footprint = footprint
        self._request = request
        self._link = request.link if len(cards) > 1 else None
        self._choices = [precision.choose(request.settings.precision or "fp32", _facts_of(card)) for card in cards]
        parts = parts_by_memory([card.memory for card in cards])
        self._slots = [
            DeviceSlot(
                card.is_gpu,
                AUTOCAST_DTYPES.get(choice.precision),
                part,
                int((card.memory - DRIVER_BYTES) / (1 + ALLOCATOR_WASTE)) if card.is_gpu else card.memory,
                rates_of(card, choice.precision, 1).flops if len({each.name for each in cards}) > 1 else 1.0,
            )
            for card, choice, part in zip(cards, self._choices, parts, strict=True)
        ]
        precisions = [choice.precision for choice in self._choices]
        self._clock = StepClock(footprint, cards, self._slots, precisions, request.optimizer, self._link)
        self._refusals: dict[str, str] = {}

    def assess(self) -> dict[str, Any]:
        asked = self._request.settings
        candidates = dict(self._candidates(asked))
        fitting = [name for name, peaks in candidates.items() if self._fullness(peaks) <= 1]
        strategy = fitting[0] if fitting else min(candidates, key=lambda name: self._fullness(candidates[name]))
        peaks, remedy = candidates[strategy], None if fitting else self.remedy()
        return {
            "hardware": self._hardware.spec,
            "fits": bool(fitting),
            "strategy": strategy,
            "peak_tensor_bytes": max(peak.total for peak in peaks),
            "devices": [self._describe(*entry) for entry in zip(self._cards, self._choices, peaks, strict=True)],
            "strategies": {
                name: {"fits": name in fitting, "peak_tensor_bytes": max(peak.total for peak in theirs)}
                for name, theirs in candidates.items()
            },
            **self._running(strategy, asked, may_measure=bool(fitting)),
            "would_fit_with": remedy,
            "notes": [*dict.fromkeys(c.note for c in self._choices if c.note), *self._refusals.values()],
        }

    def _candidates(self, settings: Settings) -> Iterator[tuple[str, list[Peak]]]:
        names = simplest_first([card.device or card.kind for card in self._cards], settings, self._link is not None)
        for name in [settings.strategy] if settings.strategy in names else names:
            try:
                yield name, self._footprint.peaks(name, self._slots, settings, "auto" if self._link else "exact")
            except stages.CannotSplitError as error:
                if settings.strategy == name:
                    raise
                self._refusals[name] = str(error)

    def _fullness(self, peaks: list[Peak]) -> float:
        return max((peak.total + _allowance(peak)) / card.memory for card, peak in zip(self._cards, peaks, strict=True))

    def remedy(self, may_stream: bool = True) -> dict[str, Any] | None:
        """The fewest memory savers that make it fit."""
        asked, batch = self._request.settings, self._footprint.batch
        counts = [
            max(count, asked.micro_batches or 1) for count in (1, *(2**n for n in range(1, 20))) if count < 2 * batch
        ]
        for settings in filter(self._fits_without_activations, self._sets_of_savers(may_stream)):
            ladder = [dataclasses.replace(settings, micro_batches=count) for count in counts]
            if self._fitting(ladder[-1]) is None:
                continue
            settings = ladder[
                bisect.bisect_left(ladder, True, hi=len(ladder) - 1, key=lambda rung: bool(self._fitting(rung)))
            ]
            name, peaks = self._fitting(settings) or ("", [])
            savers = [flag for flag in _flags(settings) if flag not in _flags(asked)]
            found = {"savers": savers, "strategy": name, "peak_tensor_bytes": max(peak.total for peak in peaks)}
            return found | self._running(name, settings, may_measure=False)
        return None

    def _sets_of_savers(self, may_stream: bool) -> Iterator[Settings]:
        """From the fastest to the slowest. Where the GPU's memory is the CPU's, two of them save nothing."""
        asked, is_apart = self._request.settings, all(card.is_gpu and card.kind != "mps" for card in self._cards)
        names = ["stream_frozen"] * bool(is_apart and may_stream and self._footprint.streamed)
        names += ["offload_optimizer"] * is_apart
        # The last two only together, which spares a trace.
        groups = [*([name] for name in names), ["activation_checkpointing", "fused_loss"]]
        for wanted in itertools.product((False, True), repeat=len(groups)):
            changes: dict[str, Any] = {name: True for group in itertools.compress(groups, wanted) for name in group}
            if not can_generate(self._footprint.workload.model):
                changes.pop("fused_loss", None)
            yield dataclasses.replace(asked, **changes)

    def _fitting(self, settings: Settings) -> tuple[str, list[Peak]] | None:
        return next((pair for pair in self._candidates(settings) if self._fullness(pair[1]) <= 1), None)

    def _fits_without_activations(self, settings: Settings) -> bool:
        """It spares a trace."""
        footprint, trained = self._footprint, sum(self._footprint.trained.values())
        state = 0 if settings.offload_optimizer else footprint.cost.state * trained
        weights = sum(footprint.sizes.values()) - (sum(footprint.streamed.values()) if settings.stream_frozen else 0)
        need = (weights + trained + state) * (settings.replicas or 1) * (1 + ALLOCATOR_WASTE)
        return need < sum(card.memory - DRIVER_BYTES for card in self._cards)

    def _describe(self, card: Card, choice: precision.PrecisionChoice, peak: Peak) -> dict[str, Any]:
        kinds = {f"{kind}_bytes": size for kind, size in dataclasses.asdict(peak).items()}
        sizes = {"peak_tensor_bytes": peak.total, "allowance_bytes": _allowance(peak), "memory_bytes": card.memory}
        return {"name": card.name, "precision": choice.precision, **kinds, **sizes}

    def _running(self, strategy: str, settings: Settings, may_measure: bool) -> dict[str, Any]:
        seconds, is_measured = self._clock.computing(strategy, settings, may_measure)
        exchange, sync = self._clock.exchanging(strategy, settings, seconds), "exact"
        expected = None
        if self._link and strategy == "replicate":
            sync, seconds, expected = self._pooled(self._link, settings, may_measure)
            exchange = 0.0
        prices = [self._request.prices.get(card.key) for card in self._cards]
        hourly = None if None in prices else math.fsum(filter(None, prices))
        return {
            "step_seconds": seconds + exchange,
            "step_seconds_source": "measured" if is_measured and len(self._cards) == 1 else "estimate",
            "sync": sync,
            "forecast": expected,
            "cost_per_1000_steps": None if hourly is None else hourly * (seconds + exchange) / 3.6,
            "command": self._command(strategy, settings),
        }

    def _pooled(
        self, link: tuple[float, float], settings: Settings, may_measure: bool
    ) -> tuple[str, float, dict[str, Any] | None]:
        """What `--sync auto` would choose, a step's seconds, and its forecast if one machine could do the job."""
        footprint, ranks = self._footprint, len(self._cards)
        # Beyond two machines, the host's link carries each message once for every other machine.
        speed = LinkSpeed(link[1] / 2 * min(ranks - 1, 2), link[0] / (ranks - 1) ** 2)
        load = Traffic(speed, ranks, sum(footprint.trained.values()), compressed_bytes(*footprint.trained_parameters()))
        timings = self._clock.timings(settings, may_measure)
        roomy = [own for own in self._hardware.machines if self._holds_the_job(own, settings)]
        alone = sync_choice.seconds_alone(timings, roomy) if roomy else None
        chosen = sync_choice.choose(load, timings, alone)
        step = chosen.steps[chosen.method]
        if alone is None:
            return chosen.method, step, None
        return chosen.method, step, forecast(load, JobLength(self._request.steps), chosen.method, step, alone)._asdict()

    def _holds_the_job(self, ranks: range, settings: Settings) -> bool:
        """In micro-batches, if need be."""
        pieces = dataclasses.replace(settings, micro_batches=self._footprint.batch)
        peak = self._footprint.peak_alone(self._slots[ranks.start], pieces, 1)
        return peak.total + _allowance(peak) <= self._cards[ranks.start].memory

    def _command(self, strategy: str, settings: Settings) -> str:
        count = len(self._cards)
        if self._link is not None:
            words = [f"potluck host --listen 0.0.0.0:8765 --machines {len(self._hardware.machines)}"]
        elif all(card.is_gpu for card in self._cards):
            words = [f"potluck launch --devices {count}"]
        else:
            words = ["potluck launch --cpu" + f" --virtual {count}" * (count > 1)]
        words += [f"--strategy {strategy}"] * (strategy != "replicate")
        settings = settings if strategy == "split" else dataclasses.replace(settings, pipeline=None)
        flags = _flags(dataclasses.replace(settings, replicas=None) if strategy == "replicate" else settings)
        return " ".join([*words, *flags, "train.py"])


def _flags(settings: Settings) -> list[str]:
    values = {as_flag(name): getattr(settings, name) for name in _FLAGS}
    return [
        flag if value is True else f"{flag} {value}"
        for flag, value in values.items()
        if value is True or value not in (None, 0, 1) or (value and flag == "--pipeline")
    ]


def _allowance(peak: Peak) -> int:
    """On a CPU, Python and its libraries take about as much as a driver."""
    return DRIVER_BYTES + int(ALLOCATOR_WASTE * peak.total)


def _facts_of(card: Card) -> precision.DeviceFacts:
    if card.device is not None:
        return devices.describe(torch.device(card.device))
    return precision.DeviceFacts(card.kind, card.name, card.capability, native_bf16=True, native_fp16=True)
