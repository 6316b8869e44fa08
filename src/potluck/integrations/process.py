"""This process among the others, for libraries whose functions take no `Run` and so need one to look up."""

import dataclasses
import io
import os
import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from potluck.config.process_info import CHECK_VARIABLE, ProcessInfo, find_process_info
from potluck.distributed import launcher_client
from potluck.distributed.communicator import Communicator
from potluck.distributed.process_group import connect
from potluck.hardware.devices import claim_device
from potluck.utils import wire
from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes

if TYPE_CHECKING:
    from potluck.training.runtime import Runtime


@dataclass(frozen=True)
class ProcessContext:
    info: ProcessInfo
    device: torch.device
    comm: Communicator
    notes: Notes
    runtime: "Runtime | None" = None

    def all_values(self, label: str, value: Any) -> list[Any]:
        if self.comm.size == 1:
            return [value]
        return [self._decode(raw) for raw in self.comm.all_gather_bytes(label, self._encode(value))]

    def from_rank(self, label: str, value: Any, source: int = 0) -> Any:
        is_source = self.comm.rank == source
        if self.comm.size == 1:
            return value
        message = self._encode(value) if is_source else b""
        raw = (
            self.comm.broadcast_bytes(label, message)
            if source == 0
            else self.comm.all_gather_bytes(label, message)[source]
        )
        return value if is_source else self._decode(raw)

    def _encode(self, value: Any) -> bytes:
        """A pool's machines never unpickle what another sends, so there only plain values and tensors travel."""
        if self.info.machine:
            return wire.encode(value)
        torch.save(value, buffer := io.BytesIO(), pickle_protocol=pickle.DEFAULT_PROTOCOL)
        return buffer.getvalue()

    def _decode(self, raw: bytes) -> Any:
        if self.info.machine:
            return wire.decode(raw)
        return torch.load(io.BytesIO(raw), self._restore, weights_only=False)

    def _restore(self, storage: Any, location: str) -> Any:
        """Another rank's device may not exist here."""
        return storage if "cpu" in (location, self.device.type) else storage.to(device=self.device)


_current: ProcessContext | None = None


def this_process_info(cpu: bool) -> ProcessInfo:
    info = find_process_info()
    return dataclasses.replace(info, cpu=info.cpu or cpu)


def refuse_a_check() -> None:
    """At once, or `potluck check` would train to the end before it found nothing to compare."""
    if CHECK_VARIABLE in os.environ:
        raise PotluckError(
            "potluck check follows only a loop that uses potluck.Run, or Hugging Face's Trainer. For this script, "
            "compare a short run under plain python with one under potluck launch --virtual 2."
        )


def current(cpu: bool = False) -> ProcessContext:
    """The first call connects, so all ranks must make it."""
    if _current is not None:
        return _current
    launcher_client.report(launcher_client.RUNNING)
    info = this_process_info(cpu)
    notes = Notes(speaks=info.local_rank == 0)
    device = claim_device(info, notes)
    return make_current(ProcessContext(info, device, connect(info, device, notes), notes))


def has_runtime() -> bool:
    return _current is not None and _current.runtime is not None


def make_current(process: ProcessContext) -> ProcessContext:
    global _current
    _current = process
    return process
