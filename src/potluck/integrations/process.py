"""This process among the others, for libraries whose functions take no `Run` and so need one to look up."""

import dataclasses
import io
import os
import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from potluck.config.process_info import CHECK_VARIABLE, Place, find_place
from potluck.distributed import launcher_client
from potluck.distributed.communicator import Group
from potluck.distributed.process_group import connect
from potluck.hardware.devices import claim_device
from potluck.utils import wire
from potluck.utils.errors import Notes, PotluckError

if TYPE_CHECKING:
    from potluck.training.runtime import Assembly


@dataclass(frozen=True)
class Process:
    place: Place
    device: torch.device
    group: Group
    notes: Notes
    harness: "Assembly | None" = None

    def everyones(self, label: str, value: Any) -> list[Any]:
        if self.group.size == 1:
            return [value]
        return [self._decode(raw) for raw in self.group.meet(label, self._encode(value))]

    def from_rank(self, label: str, value: Any, source: int = 0) -> Any:
        is_source = self.group.rank == source
        if self.group.size == 1:
            return value
        message = self._encode(value) if is_source else b""
        raw = self.group.share(label, message) if source == 0 else self.group.meet(label, message)[source]
        return value if is_source else self._decode(raw)

    def _encode(self, value: Any) -> bytes:
        """A pool's machines never unpickle what another sends, so there only plain values and tensors travel."""
        if self.place.machine:
            return wire.encode(value)
        torch.save(value, buffer := io.BytesIO(), pickle_protocol=pickle.DEFAULT_PROTOCOL)
        return buffer.getvalue()

    def _decode(self, raw: bytes) -> Any:
        if self.place.machine:
            return wire.decode(raw)
        return torch.load(io.BytesIO(raw), self._restore, weights_only=False)

    def _restore(self, storage: Any, location: str) -> Any:
        """Another rank's device may not exist here."""
        return storage if "cpu" in (location, self.device.type) else storage.to(device=self.device)


_current: Process | None = None


def place_of_this_process(cpu: bool) -> Place:
    place = find_place()
    return dataclasses.replace(place, cpu=place.cpu or cpu)


def refuse_a_check() -> None:
    """At once, or `potluck check` would train to the end before it found nothing to compare."""
    if CHECK_VARIABLE in os.environ:
        raise PotluckError(
            "potluck check follows only a loop that uses potluck.Run. For this script, compare a short run under "
            "plain python with one under potluck launch --virtual 2."
        )


def current(cpu: bool = False) -> Process:
    """The first call connects, so all ranks must make it."""
    if _current is not None:
        return _current
    launcher_client.tell(launcher_client.RUNNING)
    place = place_of_this_process(cpu)
    notes = Notes(speaks=place.local_rank == 0)
    device = claim_device(place, notes)
    return make_current(Process(place, device, connect(place, device, notes), notes))


def has_harness() -> bool:
    return _current is not None and _current.harness is not None


def make_current(process: Process) -> Process:
    global _current
    _current = process
    return process
