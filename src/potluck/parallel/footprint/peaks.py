"""Each device's peak of live tensors under each strategy: a trace, replayed with that strategy's own buffers."""

import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from potluck.config.settings import Settings
from potluck.config.sync_methods import DEFAULT_SYNC, SYNC_METHODS, load_sync_method
from potluck.data.shares import cut
from potluck.parallel.batchnorm import is_batch_norm
from potluck.parallel.footprint.optimizers import COSTS
from potluck.parallel.footprint.records import TensorLifetime, Trace, at_batch
from potluck.parallel.footprint.trace import trace_step
from potluck.parallel.footprint.workload import Workload
from potluck.parallel.memory import streaming
from potluck.parallel.strategies.shard_units import shard_units
from potluck.parallel.strategies.split import stages
from potluck.parallel.sync.exact import in_buckets
from potluck.utils.blocks import find_blocks
from potluck.utils.errors import PotluckError

#: The operations that take as long as moving a byte of memory.
_FLOPS_A_BYTE_ON_A_CPU, _FLOPS_A_BYTE_ON_A_GPU = 10, 50


@dataclass(frozen=True)
class DeviceSlot:
    """One device."""

    on_gpu: bool
    #: What it autocasts to.
    half: torch.dtype | None
    #: Its part of the batch; under `split`, of the model.
    part: float = 1.0
    #: For placing a split model, as in `StageDevice`.
    room: int = 0
    speed: float = 1.0


@dataclass(frozen=True)
class Peak:
    """In bytes, at the moment when their sum is greatest."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    #: Gathered weights, gradients on their way, what inexact sync keeps, and the optimizer's temporaries.
    scratch: int

    @property
    def total(self) -> int:
        return sum(dataclasses.astuple(self))


def simplest_first(devices: Sequence[str | None], settings: Settings, over_a_link: bool) -> list[str]:
    """The strategies that these devices could run, in the order in which `auto` and `plan` try them."""
    if len(devices) <= (settings.replicas or 1):
        return ["replicate"]
    if "mps" in devices:
        return ["replicate", "split"]
    return ["replicate", "split", "shard"] if over_a_link else ["replicate", "shard", "split"]


class Footprint:
    def __init__(self, workload: Workload, batch: int, optimizer: str, has_batch: bool = True) -> None:
        """Without `has_batch`, the model is not run, and its activations count as nothing."""
        self.workload = workload
        self.batch = batch
        self.cost = COSTS[optimizer]
        parameters = dict(workload.model.named_parameters())
        self.sizes = {name: workload.bytes_of(parameter) for name, parameter in parameters.items()}
        self.trained = {name: size for name, size in self.sizes.items() if parameters[name].requires_grad}
        self._buffers = sum(map(workload.bytes_of, workload.model.buffers()))
        self.blocks = set(find_blocks(workload.model))
        self._has_batch = has_batch
        self._traces: dict[object, Trace] = {}
        self._placements: dict[object, dict[str, int]] = {}
        #: `batch` is one share's, as under Hugging Face's Trainer.
        self.is_batch_per_share = False

    @functools.cached_property
    def streamed(self) -> dict[str, int]:
        """The sizes of the weights that `stream_frozen` leaves on the CPU."""
        ids = streaming.streamed_ids(self.workload.model)
        return {name: self.sizes[name] for name, p in self.workload.model.named_parameters() if id(p) in ids}

    @functools.cached_property
    def streamed_blocks(self) -> list[int]:
        return [
            sum(map(self.workload.bytes_of, each)) for each in streaming.frozen_by_block(self.workload.model).values()
        ]

    def trace(self, slot: DeviceSlot, settings: Settings) -> Trace:
        if not self._has_batch:
            return Trace(
                [TensorLifetime(size, 1, None, gradient_of=name) for name, size in self.trained.items()], [], 0, {}
            )
        # fp16 and bf16 take the same room.
        half = slot.half and torch.bfloat16
        settings = self.as_computed(settings)
        key = half, slot.on_gpu, bool(settings.activation_checkpointing), bool(settings.fused_loss)
        if key not in self._traces:
            try:
                self._traces[key] = trace_step(self.workload, half, slot.on_gpu, settings)
            except Exception as error:
                reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
                raise PotluckError(
                    f"a step of this model cannot be traced on fake tensors ({reason}). It must take any batch size, "
                    "and not branch on a tensor's values. If its input is unusual, give file.py:function, where the "
                    "function returns the model and a batch."
                ) from error
        return self._traces[key]

    def as_computed(self, settings: Settings) -> Settings:
        """A streamed block runs again in backward."""
        is_streamed = settings.stream_frozen and self.streamed
        return dataclasses.replace(settings, activation_checkpointing=True) if is_streamed else settings

    def shares(self, strategy: str, slots: Sequence[DeviceSlot], settings: Settings) -> list[int]:
        """The samples that each device computes in a step."""
        if self.is_batch_per_share:
            return [self.batch] * len(slots)
        if strategy != "split":
            return [max(size, 1) for size in cut(self.batch, tuple(slot.part for slot in slots))]
        return [math.ceil(self.batch / (settings.replicas or 1))] * len(slots)

    def demands(self, slots: Sequence[DeviceSlot], settings: Settings) -> tuple[dict[str, int], dict[str, float]]:
        """For each unit of a split model: what it holds when backward begins, and the work of its step."""
        trace, kept, work = self.trace(slots[0], settings), defaultdict[str, int](int), defaultdict[str, float](float)
        samples = math.ceil(self.shares("split", slots, settings)[0] / (settings.micro_batches or 1))
        for life in trace.lives:
            if life.unit is not None and life.born < trace.turn < life.died:
                kept[life.unit] += at_batch(life.size, samples)
        rate = _FLOPS_A_BYTE_ON_A_GPU if slots[0].on_gpu else _FLOPS_A_BYTE_ON_A_CPU
        for operation in trace.operations:
            if operation.unit is not None:
                traffic = sum(at_batch(size, samples) for size in operation.traffic)
                work[operation.unit] += max(at_batch(operation.flops, samples), rate * traffic)
        return kept, work

    def placement(self, slots: Sequence[DeviceSlot], settings: Settings) -> dict[str, int]:
        key = tuple(slots), repr(dataclasses.replace(settings, offload_optimizer=None))
        if key not in self._placements:
            model, devices = self.workload.model, [stages.StageDevice(s.part, s.room, s.speed) for s in slots]
            devices = stages.weakest_by_stage(devices, len(slots) // (settings.replicas or 1))
            streamed = streaming.streamed_ids(model) if settings.stream_frozen else frozenset()
            demands = self.demands(slots, settings)
            self._placements[key] = stages.balance(model, devices, *demands, self.workload.dtype, streamed)
        return self._placements[key]

    def crossings(self, slots: Sequence[DeviceSlot], settings: Settings, samples: int) -> list[int]:
        """The bytes that a split model's forward passes from one device to the next, each time."""
        places, outputs = self.placement(slots, settings), self.trace(slots[0], settings).outputs
        in_turn = itertools.pairwise(outputs)
        return [at_batch(outputs[unit], samples) for unit, following in in_turn if places[unit] != places[following]]

    def sync_bytes(self, sync: str, ranks: int) -> int:
        """What a sync method keeps on each device; for `auto`, the most that it may come to."""
        parameters, untied = self.trained_parameters()
        stored = [
            torch.empty(p.shape, dtype=self.workload.dtype_of(p), device="meta").requires_grad_() for p in parameters
        ]
        methods = map(load_sync_method, SYNC_METHODS if sync == "auto" else [sync])
        return max(int(method.device_bytes(stored, untied, ranks)) for method in methods)

    def trained_parameters(self) -> tuple[list[torch.Tensor], set[int]]:
        """And the positions of the embeddings that nothing else uses, of which a step changes only some rows."""
        model = self.workload.model
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        tables = {id(part.weight) for part in model.modules() if isinstance(part, torch.nn.Embedding)}
        trained: list[torch.Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return trained, {key for key, p in enumerate(trained) if id(p) in tables and uses[id(p)] == 1}

    def peak_alone(self, slot: DeviceSlot, settings: Settings, samples: int) -> Peak:
        replay = _Replay(self, self.trace(slot, settings), slot, settings, samples)
        if settings.stream_frozen:
            replay.stream()
        return replay.peak(self._buffers)

    def peaks(
        self, strategy: str, slots: Sequence[DeviceSlot], settings: Settings, sync: str = DEFAULT_SYNC
    ) -> list[Peak]:
        """One for each slot. It raises CannotSplitError."""
        width = len(slots) // (settings.replicas or 1)
        places = self.placement(slots, settings) if strategy == "split" else {}
        peaks, known = [], dict[object, Peak]()
        for rank, (slot, share) in enumerate(zip(slots, self.shares(strategy, slots, settings), strict=True)):
            key = slot, share, rank % width if places else 0
            if key not in known:
                replay = _Replay(self, self.trace(slot, settings), slot, settings, share)
                if strategy == "split":
                    replay.keep_only({unit for unit, stage in places.items() if stage == rank % width}, places)
                elif strategy == "shard":
                    replay.shard(width)
                elif len(slots) > 1:
                    replay.keep_for_sync(sync, len(slots))
                if settings.stream_frozen and strategy != "shard":
                    replay.stream()
                known[key] = replay.peak(self._buffers)
            peaks.append(known[key])
        return peaks


class _Replay:
    """One device's step, from the second on, when the optimizer has its state."""

    def __init__(self, footprint: Footprint, trace: Trace, slot: DeviceSlot, settings: Settings, share: int) -> None:
        self._footprint = footprint
        self._slot = slot
        self._offloads = bool(settings.offload_optimizer)
        pieces = min(settings.micro_batches or 1, share)
        self._samples = math.ceil(share / pieces)
        self._accumulates = pieces > 1 or (settings.accumulate or 1) > 1
        self._lives = trace.lives
        self._operations = trace.operations
        self._turn = trace.turn
        #: The last two moments are the end of backward and the optimizer's step.
        self._end = max(len(trace.operations), 2)
        self._weights = dict(footprint.sizes)
        #: Gradients whose memory is there all the time.
        self._standing = set(footprint.trained) if self._accumulates else set()
        #: For gradients that wait to be copied elsewhere: until when.
        self._whole_until: dict[str, int] = {}
        self._scratch = np.zeros(self._end + 2)

    def keep_only(self, units: set[str], places: dict[str, int]) -> None:
        self._lives = [life for life in self._lives if life.unit is None or life.unit in units]
        self._weights = {name: size for name, size in self._weights.items() if stages.unit_of(name, places) in units}

    def stream(self) -> None:
        """One block runs while the next arrives."""
        self._weights = {name: size for name, size in self._weights.items() if name not in self._footprint.streamed}
        # After the last block of a forward, only the one that backward starts with is there.
        blocks = [
            moment for moment, operation in enumerate(self._operations) if operation.unit in self._footprint.blocks
        ]
        largest = max(self._footprint.streamed_blocks, default=0)
        self._scratch += largest
        self._scratch[blocks] += largest

    def keep_for_sync(self, sync: str, ranks: int) -> None:
        if sync == DEFAULT_SYNC:
            self._sum_in_buckets()
        self._scratch += self._footprint.sync_bytes(sync, ranks)

    def _sum_in_buckets(self) -> None:
        """Gradients that share a bucket are copied into it once all are there. A CPU keeps its buckets for good."""
        names, sizes = zip(*reversed(self._footprint.trained.items()), strict=True)
        likes = [torch.empty(size, dtype=torch.uint8, device="meta") for size in sizes]
        # BatchNorm's own exchanges keep all buckets waiting for the end of backward.
        waits = any(map(is_batch_norm, self._footprint.workload.model.modules()))
        births = {life.gradient_of: life.born for life in self._lives}
        for bucket in [bucket for bucket in in_buckets(range(len(names)), likes) if len(bucket) > 1]:
            size, full = sum(sizes[key] for key in bucket), max(births.get(names[key], 0) for key in bucket)
            full = self._end if waits else full
            if self._slot.on_gpu:
                self._scratch[full] += size
            elif self._accumulates:
                self._scratch += size
            else:
                self._standing.update(names[key] for key in bucket)
                self._whole_until.update((names[key], full + 1) for key in bucket)

    def shard(self, width: int) -> None:
        parts, sizes = shard_units(self._footprint.workload.model), self._footprint.sizes
        whole, trained = defaultdict[str | None, int](int), defaultdict[str | None, int](int)
        for name, size in sizes.items():
            part = stages.unit_of(name, parts)
            whole[part] += size
            trained[part] += size * (name in self._footprint.trained)
            if part == "":
                self._whole_until[name] = self._end + 1
        root, root_trained = whole.pop("", 0), trained.pop("", 0)
        self._weights = {name: math.ceil(size / width) for name, size in sizes.items()}
        self._lives = [dataclasses.replace(life, died=life.born + 3) if life.is_cast else life for life in self._lives]
        turn, end, scratch = self._turn, self._end, self._scratch
        # A gathered part is copied out of the buffer that it arrived in, and the next is on its way meanwhile.
        scratch[:end] += root
        scratch[[0, turn]] += root
        running = [operation.unit and stages.unit_of(operation.unit, parts) for operation in self._operations]
        following = dict(itertools.pairwise(dict.fromkeys(filter(None, running[turn:]))))
        current, finished = None, 0
        for moment, part in enumerate(running):
            if moment < turn:
                scratch[moment] += 2 * whole[part]
                continue
            if part and part != current:
                current, finished = part, trained[current]
            # A block's gradients are whole until it ends, and the buffer that they leave in is kept for one more.
            scratch[moment] += whole[part] + whole[following.get(part or "")] + trained[part] + finished
        scratch[end] += root_trained + trained[current]

    def peak(self, buffers: int) -> Peak:
        end, cost = self._end, self._footprint.cost
        trained = {name: size for name, size in self._weights.items() if name in self._footprint.trained}
        activations, gradients = [], []
        for life in self._lives:
            if life.gradient_of is None:
                activations.append((life.born, life.died, at_batch(life.size, self._samples)))
            elif life.gradient_of in trained:
                name, settled = life.gradient_of, self._whole_until.get(life.gradient_of, life.born + 1)
                gradients += [(life.born, settled, life.size)]
                gradients += [(0 if name in self._standing else settled, end + 2, trained[name])]
        used = [trained[life.gradient_of] for life in self._lives if life.gradient_of in trained]
        scratch, state = self._scratch.copy(), 0.0
        if not self._offloads:
            state = cost.state * sum(used)
            on_gpu, on_cpu = cost.scratch_on_gpu * sum(used), cost.scratch_on_cpu * max(used, default=0)
            scratch[end + 1] += on_gpu if self._slot.on_gpu else on_cpu
        curves = self._curve(gradients), self._curve(activations), scratch
        held, live, spare = (int(curve[int(np.argmax(sum(curves)))]) for curve in curves)
        return Peak(sum(self._weights.values()) + buffers, held, int(state), live, spare)

    def _curve(self, spans: Iterable[tuple[int, int, int]]) -> np.ndarray:
        changes = np.zeros(self._end + 3)
        for start, stop, size in spans:
            changes[min(start, self._end + 2)] += size
            changes[min(max(stop, start + 1), self._end + 2)] -= size
        return np.cumsum(changes)[:-1]
