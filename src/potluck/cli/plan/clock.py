"""How long a step takes on a set of devices: their computing, and their exchanges."""

import dataclasses
import math
from typing import NamedTuple

import psutil
import torch

from potluck.cli.plan.cards import Card
from potluck.cli.plan.timing import Rates, rates_of, time_steps
from potluck.config.settings import Settings
from potluck.parallel.balancing.timing import StepTiming
from potluck.parallel.footprint.peaks import DeviceSlot, Footprint
from potluck.parallel.strategies.shard_units import shard_units
from potluck.parallel.strategies.split import stages
from potluck.parallel.strategies.split.pipeline import count_pieces

#: Bytes a second between devices of one machine, and the wait for one exchange.
_PCIE, _LOOPBACK, _LOCAL_DELAY = 8e9, 1e9, 1e-4
#: For an optimizer that runs on the CPU of a machine that was not measured.
_CPU_BANDWIDTH = 20e9
#: Real steps are timed only on a batch that should take no longer than this.
_LONGEST_TIMED_STEP = 6.0


class _Correction(NamedTuple):
    """How much slower real steps were than a device's rates say, and on how many samples they ran."""

    computing: float = 1.0
    updating: float = 1.0
    samples: int = 0


class StepClock:
    def __init__(
        self,
        footprint: Footprint,
        cards: list[Card],
        slots: list[DeviceSlot],
        precisions: list[str],
        optimizer: str,
        link: tuple[float, float] | None,
    ) -> None:
        self._footprint = footprint
        self._cards = cards
        self._slots = slots
        self._precisions = precisions
        self._optimizer = optimizer
        self._link = link
        self._corrections: dict[Card, _Correction] = {}
        self._threads = max(1, torch.get_num_threads() // max(1, sum(not card.is_gpu for card in cards)))

    def computing(self, strategy: str, settings: Settings, may_measure: bool) -> tuple[float, bool]:
        """Seconds, and whether real steps of that very size were timed."""
        computes, updates, is_measured = self._each_device(strategy, settings, may_measure)
        if strategy != "split":
            return max(computes) + max(updates), is_measured
        # The first piece passes all stages, and the others follow at the slowest one's pace.
        pieces = self._in_flight(settings)
        return (sum(computes) + (pieces - 1) * max(computes)) / pieces + max(updates), is_measured

    def _in_flight(self, settings: Settings) -> int:
        """The pieces in a split model's pipeline."""
        footprint, stages = self._footprint, len(self._cards) // (settings.replicas or 1)
        samples = math.ceil(footprint.shares("split", self._slots, settings)[0] / (settings.micro_batches or 1))
        if settings.pipeline or settings.stream_frozen:
            return min(settings.pipeline or 1, samples)
        dtypes = (footprint.workload.dtype_of(p) for p in footprint.workload.model.parameters())
        width = next(dtype.itemsize for dtype in dtypes if dtype.is_floating_point)
        values = max(footprint.crossings(self._slots, settings, samples), default=0) // width
        return count_pieces(samples, values, stages, any(card.is_gpu for card in self._cards))

    def timings(self, settings: Settings, may_measure: bool) -> list[StepTiming]:
        """Each replica's step, as a pool would time it."""
        footprint, timings = self._footprint, []
        computes, updates, _ = self._each_device("replicate", settings, may_measure)
        for rank, share in enumerate(footprint.shares("replicate", self._slots, settings)):
            rates = rates_of(self._cards[rank], self._precisions[rank], self._threads)
            trace, samples = (
                footprint.trace(self._slots[rank], settings),
                math.ceil(share / (settings.micro_batches or 1)),
            )
            growth = rates.seconds(trace, 2 * samples) / rates.seconds(trace, samples) - 1
            scaling = computes[rank] * min(growth, 1.0)
            timings.append(
                StepTiming(share, footprint.batch, footprint.batch, scaling, computes[rank] - scaling + updates[rank])
            )
        return timings

    def _each_device(
        self, strategy: str, settings: Settings, may_measure: bool
    ) -> tuple[list[float], list[float], bool]:
        """Seconds in forward and backward, and in the update."""
        footprint, width = self._footprint, len(self._cards) // (settings.replicas or 1)
        places = footprint.placement(self._slots, settings) if strategy == "split" else {}
        computes, updates, is_measured = [], [], False
        corrections = self._corrections if may_measure else {}
        known: dict[object, float] = {}
        in_flight = self._in_flight(settings) if places else 1
        for rank, share in enumerate(footprint.shares(strategy, self._slots, settings)[: width if places else None]):
            card, rates = self._cards[rank], rates_of(self._cards[rank], self._precisions[rank], self._threads)
            pieces = min((settings.micro_batches or 1) * in_flight, share)
            samples = math.ceil(share / pieces)
            if card.device is not None and may_measure and card not in corrections:
                corrections[card] = self._measure(rank, rates, samples, settings)
                is_measured = corrections[card].samples == share
            correction = corrections.get(card, _Correction())
            units = {unit for unit, stage in places.items() if stage == rank} if places else None
            if (key := (card, samples, rank if places else 0)) not in known:
                known[key] = rates.seconds(footprint.trace(self._slots[rank], settings), samples, units)
            streams = settings.stream_frozen and strategy != "shard" and card.is_gpu
            streamed = sum(footprint.streamed_blocks) / (width if places else 1) if streams else 0
            # A block arrives while the one before it runs, once in forward and once in backward.
            computes.append(pieces * max(known[key] * correction.computing, 2 * streamed / _PCIE))
            own = (
                size for name, size in footprint.trained.items() if not units or stages.unit_of(name, places) in units
            )
            trained = sum(own) / (width if strategy == "shard" else 1)
            if settings.offload_optimizer and card.is_gpu:
                updates.append(footprint.cost.passes * trained / _CPU_BANDWIDTH + 3 * trained / _PCIE)
            else:
                updates.append(footprint.cost.passes * trained / rates.bytes * correction.updating)
        return computes, updates, is_measured

    def exchanging(self, strategy: str, settings: Settings, computing: float) -> float:
        """Seconds on the link. Only a pipeline is taken to hide any of them behind its `computing`."""
        footprint, count = self._footprint, len(self._cards)
        if self._link is not None:
            rate, delay = self._link[0], self._link[1] / 2
        else:
            on_gpus = min(card.nvlink * 0.7e9 or _PCIE for card in self._cards)
            rate, delay = on_gpus if all(card.is_gpu for card in self._cards) else _LOOPBACK, _LOCAL_DELAY
        copies = count if strategy == "replicate" else settings.replicas or 1
        width, trained = count // copies, sum(footprint.trained.values())
        summing = (2 * (copies - 1) / copies * trained / width / rate + 2 * delay) * (copies > 1)
        share = max(footprint.shares(strategy, self._slots, settings))
        pieces = min(settings.micro_batches or 1, share)
        if strategy == "shard":
            moved = (2 * sum(footprint.sizes.values()) + trained) * (width - 1) / width
            return summing + pieces * (moved / rate + 6 * len(shard_units(footprint.workload.model)) * delay)
        if strategy == "split":
            crossings = footprint.crossings(self._slots, settings, share)
            sending, in_flight = 2 * sum(crossings) / rate, self._in_flight(settings)
            hidden = min(sending * (in_flight - 1) / in_flight, computing)
            return summing + sending - hidden + (2 * len(crossings) + 4) * pieces * delay
        return summing

    def _measure(self, rank: int, rates: Rates, samples: int, settings: Settings) -> _Correction:
        footprint, card, slot = self._footprint, self._cards[rank], self._slots[rank]
        trace = footprint.trace(slot, settings)
        update = footprint.cost.passes * sum(footprint.trained.values()) / rates.bytes
        while samples > 1 and rates.seconds(trace, samples) + update > _LONGEST_TIMED_STEP:
            samples //= 2
        plain = dataclasses.replace(
            footprint.as_computed(settings), micro_batches=None, offload_optimizer=None, stream_frozen=None
        )
        need = footprint.peak_alone(slot, plain, samples).total
        room = card.memory if card.is_gpu else psutil.virtual_memory().available
        if rates.seconds(trace, samples) + update > _LONGEST_TIMED_STEP or 1.5 * need > room:
            return _Correction()
        real = time_steps(footprint, self._optimizer, card, self._precisions[rank], self._threads, samples, plain)
        return _Correction(real[0] / rates.seconds(trace, samples), real[1] / update, samples)
