"""Finds out whether to train through torch_xla, without importing it."""

import glob
import importlib.util
import os

from potluck.utils.errors import PotluckError
from potluck.utils.log import Notes


def is_wanted() -> bool:
    """PJRT_DEVICE names XLA's kind of device. Without it, a TPU is known by its library and its device files."""
    if kind := os.environ.get("PJRT_DEVICE"):
        # Merely importing torch_xla, as transformers may, sets it to CPU. That must not take a GPU away.
        return kind == "TPU" or (kind == "CPU" and "CPU_NUM_DEVICES" in os.environ)
    has_chips = bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))
    return has_chips and all(map(importlib.util.find_spec, ("libtpu", "torch_xla")))


def start(world_size: int) -> str:
    """The device that stands for all of XLA's."""
    if world_size > 1:
        raise PotluckError(
            f"one process drives all of a TPU's chips, and this run has {world_size} ranks. Start it without "
            "--devices and --virtual, and outside a pool; or pass --cpu."
        )
    try:
        import torch
        import torch_xla
        import torch_xla.runtime
    except ImportError as error:
        raise PotluckError(
            f"a TPU needs the torch_xla that goes with this torch ({str(error).splitlines()[0]}). "
            'Run `pip install "torch_xla[tpu]"`, and `potluck doctor` if that fails; or pass --cpu.'
        ) from None
    if not torch_xla.runtime.is_spmd():
        torch_xla.runtime.use_spmd()
    # Autograd starts its threads at a process's first backward, and has none for XLA if that came before this import.
    torch.autograd.set_multithreading_enabled(False)
    return str(torch_xla.device())


def use_full_precision(notes: Notes) -> None:
    """By default a TPU rounds the inputs of products and convolutions to bf16. A script's own choice is kept."""
    import torch_xla.backends

    if torch_xla.backends.get_mat_mul_precision() == "default":
        torch_xla.backends.set_mat_mul_precision("highest")
        notes.once("fp32 on a TPU takes six passes for each product. --precision bf16 is much faster.")
