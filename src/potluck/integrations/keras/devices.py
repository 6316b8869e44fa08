"""TensorFlow's logical devices, the strategy over them, and the precision that they can run."""

import contextlib
import functools
import sys
import threading
from typing import Any

import keras

from potluck.config import settings
from potluck.config.process_info import ProcessInfo, find_process_info
from potluck.distributed import launcher_client
from potluck.hardware.diagnosis.system import system_facts
from potluck.hardware.precision import DeviceFacts, choose
from potluck.utils.errors import PotluckError, SettingError
from potluck.utils.log import Notes

_POLICIES = {"fp32": "float32", "bf16": "mixed_bfloat16", "fp16": "mixed_float16"}
#: Of a GPU's memory, the part that its logical devices share by default. CUDA needs the rest.
_USABLE = 0.85
_MIB = 1 << 20
_taken_over = threading.Event()
_until_exit = contextlib.ExitStack()


def has_other_processes() -> bool:
    info = find_process_info()
    return bool(info.machine) or (info.world_size > 1 and not _taken_over.is_set())


@functools.cache
def _notes() -> Notes:
    return Notes(speaks=find_process_info().local_rank == 0)


def set_up() -> None:
    """Do what the launcher was asked for, while TensorFlow still allows it."""
    info = find_process_info()
    if keras.backend.backend() == "tensorflow":
        # Only `strategy` depends on it, and says so if it was too late.
        with contextlib.suppress(RuntimeError, ValueError):
            _claim_for_tensorflow(info)
    elif keras.backend.backend() == "torch" and (info.cpu or info.local_size > 1):
        from potluck.hardware.devices import claim_device

        _until_exit.enter_context(keras.device(str(claim_device(info, _notes()))))
    if precision := info.command_line.get("precision") or settings.read_file().get("precision"):
        _apply(precision)


def set_precision(precision: str) -> str:
    """Set Keras's policy for the models that are built from now on, and return what really runs.

    Args:
        precision: `fp32`, `bf16`, `fp16` or `auto`. The command line overrules it.

    Raises:
        PotluckError: the precision has another name.
    """
    resolved, overruled = settings.resolve(find_process_info().command_line, {"precision": precision})
    for note in overruled:
        _notes().once(note)
    return _apply(resolved.precision or "fp32")


def strategy(virtual: int | None = None, memory: str | None = None) -> Any:
    """Return a `tf.distribute` strategy over the launcher's devices. In a pool it is TensorFlow's default one.

    Args:
        virtual: without a launcher, how many logical devices to make.
        memory: each logical device's limit, such as `1GiB`.

    Raises:
        PotluckError: Keras's backend is not TensorFlow, or TensorFlow has started and cannot get other devices.
    """
    if keras.backend.backend() != "tensorflow":
        raise SettingError(
            f"tf.distribute needs Keras's TensorFlow backend, and this is {keras.backend.backend()}. "
            "Set KERAS_BACKEND=tensorflow, or pass potluck.keras.PoolCallback() to fit."
        )
    import tensorflow as tf

    from potluck.integrations.keras.mirrored import ExactMirroredStrategy

    info, asked = find_process_info(), settings.checked({"virtual": virtual, "memory": memory})
    if info.pool_port is not None or info.spans_machines:
        return tf.distribute.get_strategy()
    if info.local_size > 1 and virtual not in (None, info.local_size):
        _notes().once(f"the launcher's {info.local_size} devices overrule virtual={virtual} in the script.")
    count = info.local_size if info.local_size > 1 else asked.get("virtual")
    limits = info.memories or asked.get("memory")
    if count and (info.virtual or info.local_size == 1 or not _gpus()):
        _require_logical_devices(count, [limits] * count if isinstance(limits, int) else limits)
    elif limits:
        _notes().once("memory is set aside: TensorFlow limits only logical devices. Add --virtual N.")
    _take_over(info)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return ExactMirroredStrategy(
        [device.name for device in devices[: count or (1 if launcher_client.is_connected() else None)]]
    )


def _gpus() -> list[Any]:
    import tensorflow as tf

    return list(tf.config.get_visible_devices("GPU"))


def _claim_for_tensorflow(info: ProcessInfo) -> None:
    import tensorflow as tf

    gpus = _gpus()
    # Rank 0 may go on to drive all of this machine's devices.
    may_take_over = info.rank == 0 and info.local_size > 1 and info.pool_port is None and not info.spans_machines
    if info.cpu:
        tf.config.set_visible_devices([], "GPU")
    elif gpus and not info.virtual and info.local_size > 1:
        own = gpus if may_take_over else [gpus[info.local_rank % len(gpus)]]
        tf.config.set_visible_devices(own, "GPU")
        for gpu in own:
            tf.config.experimental.set_memory_growth(gpu, True)
    if info.virtual or (may_take_over and not _gpus()):
        limits = info.memories if may_take_over or info.memory is None else [info.memory]
        _divide(info.local_size if may_take_over else 1, limits, info.local_size)
    elif info.memory is not None and info.local_size == 1:
        _divide(1, [info.memory], 1)


def _divide(count: int, limits: list[int] | None, sharers: int) -> None:
    """The first GPU, or else the CPU. Without `limits`, each device gets one of `sharers` parts of the memory."""
    import tensorflow as tf

    if gpus := _gpus()[:1]:
        sizes = [limit // _MIB for limit in limits] if limits else [int(_USABLE * _gpu_mib() / sharers)] * count
        tf.config.set_visible_devices(gpus, "GPU")
    else:
        sizes = [None] * count  # type: ignore[list-item]
        if limits:
            _notes().once("the memory limit is not applied: TensorFlow limits only a GPU's logical devices.")
    device = (gpus or tf.config.list_physical_devices("CPU"))[0]
    tf.config.set_logical_device_configuration(device, [tf.config.LogicalDeviceConfiguration(size) for size in sizes])


def _gpu_mib() -> int:
    """TensorFlow does not say, so the driver is asked. With several cards, the smallest is safe."""
    sizes = [gpu["memory_gib"] for gpu in system_facts().get("gpus") or [] if gpu.get("memory_gib")]
    if not sizes:
        raise SettingError("the GPU's memory is unknown, and logical devices need a limit. Pass --memory, as in 2GiB.")
    return int(1024 * min(sizes))


def _require_logical_devices(count: int, limits: list[int] | None) -> None:
    if limits is not None and len(limits) != count:
        raise SettingError(f"memory has {len(limits)} sizes for {count} devices. Give one, or one for each.")
    try:
        _divide(count, limits, count)
    except PotluckError:
        raise
    except RuntimeError:
        raise PotluckError(
            f"TensorFlow has started already, so it is too late to give it {count} logical devices. Import "
            "potluck.keras and call its strategy() before any tensor, data set or model is made. In a notebook, "
            "restart the kernel first."
        ) from None
    except ValueError as error:
        raise SettingError(f"TensorFlow cannot make logical devices: {error}. Leave out set_memory_growth.") from None


def _take_over(info: ProcessInfo) -> None:
    """From here on this process is the whole run."""
    launcher_client.report(launcher_client.ALONE)
    if info.rank > 0:
        sys.exit(0)
    unmet = [key for key, value in info.command_line.items() if key != "precision" and value]
    if unmet := unmet + ["shares"] * (info.shares is not None):
        _notes().once(f"{', '.join(map(settings.as_flag, unmet))} has no effect: tf.distribute runs this loop.")
    _taken_over.set()


def _apply(requested: str) -> str:
    """One policy serves all of a process's devices, so the least able one decides."""
    choices = [choose(requested, facts) for facts in ([] if requested == "fp32" else _devices())]
    choice = min(choices, key=lambda choice: ["fp32", "fp16", "bf16"].index(choice.precision), default=None)
    if choice is not None and choice.note:
        _notes().once(choice.note)
    running = "fp32" if choice is None else choice.precision
    keras.mixed_precision.set_global_policy(_POLICIES[running])
    return running


def _devices() -> list[DeviceFacts]:
    if keras.backend.backend() == "tensorflow" and (gpus := _gpus()):
        import tensorflow as tf

        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        return [_gpu_facts(each.get("device_name", "the GPU"), each.get("compute_capability")) for each in details]
    import torch

    from potluck.hardware.devices import claim_device, describe

    is_torch = keras.backend.backend() == "torch"
    return [describe(claim_device(find_process_info(), _notes()) if is_torch else torch.device("cpu"))]


def _gpu_facts(name: str, capability: tuple[int, int] | None) -> DeviceFacts:
    """Only NVIDIA's cards have a capability. Apple's and AMD's all run fp16."""
    return DeviceFacts("cuda", name, capability) if capability else DeviceFacts("gpu", name, native_fp16=True)
