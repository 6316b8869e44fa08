"""One set of hardware: what fits on it, under which strategy, and how long a step takes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from potluck.footprint.peaks import Footprint, Peak, Seat
from potluck.hardware import devices, precision
from potluck.hardware.autocast import AUTOCAST_DTYPES
from potluck.hardware.headroom import ALLOCATOR_WASTE, DRIVER_BYTES
from potluck.pacing.roster import parts_by_memory
from potluck.plan.cards import Card, Hardware
from potluck.plan.request import Request
from potluck.plan.timing import Rates, rates_of, time_steps
from potluck.settings import Settings, as_flag
from potluck.strategies.gathering import gathered_together
from potluck.strategies.split import stages

#: Bytes a second between devices of one machine, and the wait for one exchange.
_PCIE, _LOOPBACK, _LOCAL_DELAY = 8e9, 1e9, 1e-4
#: For an optimizer that runs on the CPU of a machine that was not measured.
_HOST_BANDWIDTH = 20e9
#: Real steps are timed only on a batch that should take no longer than this.
_LONGEST_TIMED_STEP = 5.0
_FLAGS = ("precision", "replicas", "micro_batches", "activation_checkpointing", "offload_optimizer", "fused_loss")


class Option:
    def __init__(self, hardware: Hardware, footprint: Footprint, request: Request) -> None:
        self._hardware = hardware
        self._cards = cards = hardware.cards
        self._footprint = footprint
        self._request = request
        self._link = request.link if len(cards) > 1 else None
        self._choices = [precision.choose(request.settings.precision or "fp32", _facts_of(card)) for card in cards]
        parts = parts_by_memory([card.memory for card in cards])
        self._seats = [
            Seat(card.is_gpu, AUTOCAST_DTYPES.get(choice.precision), part)
            for card, choice, part in zip(cards, self._choices, parts, strict=True)
        ]
        self._threads = max(1, torch.get_num_threads() // max(1, sum(not card.is_gpu for card in cards)))
        self._refusals: dict[str, str] = {}

    def assess(self) -> dict[str, Any]:
        asked = self._request.settings
        candidates = dict(self._candidates(asked))
        fitting = [name for name, peaks in candidates.items() if self._fullness(peaks) <= 1]
        strategy = fitting[0] if fitting else min(candidates, key=lambda name: self._fullness(candidates[name]))
        peaks, remedy = candidates[strategy], None if fitting else self._remedy()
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
        """Simplest first."""
        divided = ["split", "shard"] if self._link else ["shard", "split"]
        names = ["replicate", *divided * (len(self._cards) > (settings.replicas or 1))]
        if any(card.device == "mps" for card in self._cards) and "shard" in names:
            names.remove("shard")
        for name in [settings.strategy] if settings.strategy in names else names:
            try:
                yield name, self._footprint.peaks(name, self._seats, settings)
            except stages.CannotSplitError as error:
                if settings.strategy == name:
                    raise
                self._refusals[name] = str(error)

    def _fullness(self, peaks: list[Peak]) -> float:
        return max((peak.total + _allowance(peak)) / card.memory for card, peak in zip(self._cards, peaks, strict=True))

    def _remedy(self) -> dict[str, Any] | None:
        """The fewest memory savers that make it fit."""
        asked, batch = self._request.settings, self._footprint.batch
        counts = [count for count in (1, *(2**n for n in range(1, 20))) if count < 2 * batch]
        offloads = [False, True] if all(card.is_gpu for card in self._cards) else [False]
        for offload, recompute, count in itertools.product(offloads, (False, True), counts):
            settings = dataclasses.replace(
                asked,
                offload_optimizer=offload or asked.offload_optimizer,
                activation_checkpointing=recompute or asked.activation_checkpointing,
                micro_batches=max(count, asked.micro_batches or 1),
            )
            if recompute and not self._fits_without_activations(settings):
                continue
            for name, peaks in self._candidates(settings):
                if self._fullness(peaks) <= 1:
                    savers = [flag for flag in _flags(settings) if flag not in _flags(asked)]
                    found = {"savers": savers, "strategy": name, "peak_tensor_bytes": max(p.total for p in peaks)}
                    return found | self._running(name, settings, may_measure=False)
        return None

    def _fits_without_activations(self, settings: Settings) -> bool:
        """It spares a second trace."""
        trained = sum(self._footprint.trained.values())
        state = 0 if settings.offload_optimizer else self._footprint.cost.state * trained
        need = (sum(self._footprint.sizes.values()) + trained + state) * (settings.replicas or 1)
        return need < sum(card.memory for card in self._cards)

    def _describe(self, card: Card, choice: precision.Choice, peak: Peak) -> dict[str, Any]:
        kinds = {f"{kind}_bytes": size for kind, size in dataclasses.asdict(peak).items()}
        sizes = {"peak_tensor_bytes": peak.total, "allowance_bytes": _allowance(peak), "memory_bytes": card.memory}
        return {"name": card.name, "precision": choice.precision, **kinds, **sizes}

    def _running(self, strategy: str, settings: Settings, may_measure: bool) -> dict[str, Any]:
        seconds, is_measured = self._computing(strategy, settings, may_measure)
        exchange, sync = self._exchanging(strategy, settings), "exact"
        if self._link and strategy == "replicate" and exchange > 0.08 * seconds:
            exchange, sync = 0.05 * seconds, "compressed or local"
        prices = [self._request.prices.get(card.key) for card in self._cards]
        hourly = None if None in prices else math.fsum(filter(None, prices))
        return {
            "step_seconds": seconds + exchange,
            "step_seconds_source": "measured" if is_measured and len(self._cards) == 1 else "estimate",
            "sync": sync,
            "cost_per_1000_steps": None if hourly is None else hourly * (seconds + exchange) / 3.6,
            "command": self._command(strategy, settings),
        }

    def _computing(self, strategy: str, settings: Settings, may_measure: bool) -> tuple[float, bool]:
        footprint, width = self._footprint, len(self._cards) // (settings.replicas or 1)
        places = footprint.placement(self._seats, settings) if strategy == "split" else {}
        computes, updates, is_measured = [], [], False
        corrections: dict[Card, tuple[float, float]] = {}
        known: dict[object, float] = {}
        for rank, share in enumerate(footprint.shares(strategy, self._seats, settings)[: width if places else None]):
            card, seat, running = self._cards[rank], self._seats[rank], self._choices[rank].precision
            rates, pieces = rates_of(card, running, self._threads), min(settings.micro_batches or 1, share)
            samples, trained = math.ceil(share / pieces), sum(footprint.trained.values())
            if card.device is not None and may_measure and card not in corrections:
                *factors, timed = self._measure(rank, rates, samples, settings)
                corrections[card], is_measured = (factors[0], factors[1]), timed == share
            units = {unit for unit, stage in places.items() if stage == rank} if places else None
            if units is not None:
                trained = sum(size for name, size in footprint.trained.items() if stages.unit_of(name, places) in units)
            if (key := (card, samples, rank if places else 0)) not in known:
                known[key] = rates.seconds(footprint.trace(seat, settings), samples, units)
            trained //= width if strategy == "shard" else 1
            slower, slower_update = corrections.get(card, (1.0, 1.0))
            computes.append(pieces * known[key] * slower)
            if settings.offload_optimizer and card.is_gpu:
                updates.append(footprint.cost.passes * trained / _HOST_BANDWIDTH + 3 * trained / _PCIE)
            else:
                updates.append(footprint.cost.passes * trained / rates.bytes * slower_update)
        return (sum(computes) if places else max(computes)) + max(updates), is_measured

    def _measure(self, rank: int, rates: Rates, samples: int, settings: Settings) -> tuple[float, float, int]:
        """How much slower real steps compute and update than the rates say, and on how many samples they ran."""
        footprint, card, seat = self._footprint, self._cards[rank], self._seats[rank]
        trace, update = (
            footprint.trace(seat, settings),
            footprint.cost.passes * sum(footprint.trained.values()) / rates.bytes,
        )
        while samples > 1 and rates.seconds(trace, samples) + update > _LONGEST_TIMED_STEP:
            samples //= 2
        plain = dataclasses.replace(settings, micro_batches=None, offload_optimizer=None)
        need = footprint.peak_alone(seat, plain, samples).total
        room = card.memory if card.is_gpu else psutil.virtual_memory().available
        if rates.seconds(trace, samples) + update > _LONGEST_TIMED_STEP or 1.5 * need > room:
            return 1.0, 1.0, 0
        running = self._choices[rank].precision
        real = time_steps(footprint, self._request.optimizer, card, running, self._threads, samples, plain)
        return real[0] / rates.seconds(trace, samples), real[1] / max(update, 1e-12), samples

    def _exchanging(self, strategy: str, settings: Settings) -> float:
        """Seconds on the link that computing does not hide."""
        footprint, count = self._footprint, len(self._cards)
        if self._link is not None:
            rate, delay = self._link[0], self._link[1] / 2
        else:
            on_gpus = min(card.nvlink * 0.7e9 or _PCIE for card in self._cards)
            rate, delay = on_gpus if all(card.is_gpu for card in self._cards) else _LOOPBACK, _LOCAL_DELAY
        copies = count if strategy == "replicate" else settings.replicas or 1
        width, trained = count // copies, sum(footprint.trained.values())
        summing = (2 * (copies - 1) / copies * trained / width / rate + 2 * delay) * (copies > 1)
        share = max(footprint.shares(strategy, self._seats, settings))
        pieces = min(settings.micro_batches or 1, share)
        if strategy == "shard":
            moved = (2 * sum(footprint.sizes.values()) + trained) * (width - 1) / width
            return summing + pieces * (moved / rate + 6 * len(gathered_together(footprint.workload.model)) * delay)
        if strategy == "split":
            crossings = footprint.crossings(self._seats, settings, share)
            return summing + sum(2 * (size / rate + pieces * delay) for size in crossings) + 4 * pieces * delay
        return summing

    def _command(self, strategy: str, settings: Settings) -> str:
        count = len(self._cards)
        if self._link is not None:
            words = [f"potluck host --listen 0.0.0.0:8765 --machines {self._hardware.machines}"]
        elif all(card.is_gpu for card in self._cards):
            words = [f"potluck launch --devices {count}"]
        else:
            words = ["potluck launch --cpu" + f" --virtual {count}" * (count > 1)]
        words += [f"--strategy {strategy}"] * (strategy != "replicate")
        flags = _flags(dataclasses.replace(settings, replicas=None) if strategy == "replicate" else settings)
        return " ".join([*words, *flags, "train.py"])


def _flags(settings: Settings) -> list[str]:
    values = {as_flag(name): getattr(settings, name) for name in _FLAGS}
    return [
        flag if value is True else f"{flag} {value}"
        for flag, value in values.items()
        if value is True or value not in (None, 0, 1)
    ]


def _allowance(peak: Peak) -> int:
    """On a CPU, Python and its libraries take about as much as a driver."""
    return DRIVER_BYTES + int(ALLOCATOR_WASTE * peak.total)


def _facts_of(card: Card) -> precision.DeviceFacts:
    if card.device is not None:
        return devices.describe(torch.device(card.device))
    return precision.DeviceFacts("cuda", card.name, card.capability)
