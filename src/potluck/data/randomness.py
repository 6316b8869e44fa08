"""The global random generators.

Outside a loader's loop all ranks hold rank 0's torch generators, so that `random_split` and the like agree. Inside,
the other ranks get seeds of their own, so that no two shares have the same dropout.
"""

import contextlib
import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from potluck.distributed.communicator import Communicator
from potluck.hardware.module import module_of
from potluck.utils import wire


def adopt_main_generators(comm: Communicator, device: torch.device, label: str) -> None:
    if comm.size > 1:
        mine = b"" if comm.rank else wire.encode(capture_torch(device))
        restore_torch(wire.decode(comm.broadcast_bytes(label, mine)), device)


def diverge_from_main(comm: Communicator, place: object) -> None:
    """`place` must differ from pass to pass. The CPU's generator need not: dropout on a GPU never advances it."""
    if comm.rank > 0:
        material = f"{int(torch.randint(2**62, (), device='cpu'))} {comm.rank} {place}"
        torch.manual_seed(int.from_bytes(hashlib.sha256(material.encode()).digest()[:8]) >> 1)


def capture_device(device: torch.device) -> dict[str, Any]:
    """The keys are part of the checkpoint format."""
    return {
        "device": device.type,
        "on_device": None if device.type == "cpu" else module_of(device).get_rng_state(device),
    }


def restore_device(saved: dict[str, Any], device: torch.device) -> None:
    """A device of another kind has another generator, and keeps its own state."""
    if saved["on_device"] is not None and saved["device"] == device.type:
        module_of(device).set_rng_state(saved["on_device"], device)


def capture_torch(device: torch.device) -> list[Any]:
    """torch's generators, on the CPU and on the device."""
    return [torch.get_rng_state(), capture_device(device)]


def restore_torch(saved: list[Any], device: torch.device) -> None:
    on_cpu, on_device = saved
    torch.set_rng_state(on_cpu)
    restore_device(on_device, device)


def get_states() -> list[Any]:
    return [torch.get_rng_state(), random.getstate(), np.random.get_state()]


def set_states(states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


def capture_rank(device: torch.device) -> dict[str, Any]:
    return {"global": get_states(), **capture_device(device)}


def restore_rank(saved: dict[str, Any], device: torch.device) -> None:
    set_states(saved["global"])
    restore_device(saved, device)


def restore_ranks(saved: list[dict[str, Any]], comm: Communicator, device: torch.device, in_pass: bool) -> None:
    """Each rank gets its own generators back; or, if the ranks are not the saved ones, what follows from rank 0's."""
    same_ranks = len(saved) == comm.size
    restore_rank(saved[comm.rank if same_ranks else 0], device)
    if not in_pass:
        restore_torch([saved[0]["global"][0], saved[0]], device)
    elif not same_ranks:
        diverge_from_main(comm, wire.encode(saved[0]["on_device"]))


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Whatever is drawn inside leaves no trace."""
    states = get_states()
    try:
        yield
    finally:
        set_states(states)


class SharedStates:
    """Generators that only a stream draws from, so that it shuffles alike on every rank whatever the loop draws."""

    def __init__(self) -> None:
        self._first = self._states = get_states()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with set_aside():
            set_states(self._states)
            yield
            self._states = get_states()

    def hand_back(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Advance the global generators that the stream drew from, so that the next pass shuffles anew."""
        # A loop left open is closed as the interpreter ends, and torch aborts if a tensor's memory is shared then.
        if is_finalizing():
            return
        triples = zip(self._first, self._states, get_states(), strict=True)
        set_states([now if wire.encode(first) == wire.encode(last) else last for first, last, now in triples])
