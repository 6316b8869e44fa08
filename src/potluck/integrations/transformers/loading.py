"""Has `from_pretrained` load into the CPU's memory when the model may not fit the device. `prepare` places it later.

Left alone, transformers puts a 4-bit model, or one with a `device_map`, on the GPU as it reads it.
"""

import functools
from types import ModuleType
from typing import Any

from potluck.config import settings
from potluck.config.process_info import find_process_info
from potluck.utils.log import Notes


def patch_loading(module: ModuleType) -> None:
    """`module` is `transformers.modeling_utils`."""
    plain, notes = module.PreTrainedModel.from_pretrained.__func__, functools.cache(Notes)

    @functools.wraps(plain)
    def load(kind: type, *args: Any, **options: Any) -> Any:
        given = options.get("device_map")
        # A model that was saved in 4 bits says so in its config.
        is_quantized = options.get("quantization_config") or getattr(options.get("config"), "quantization_config", None)
        goes_to_a_gpu = is_quantized if given is None else given not in ("cpu", "meta")
        if goes_to_a_gpu and _is_placed_later():
            options["device_map"] = "cpu"
            if given is not None:
                speaks = find_process_info().local_rank == 0
                notes(speaks).once(f"device_map={given!r} is set aside: Potluck places a model when it is prepared.")
        return plain(kind, *args, **options)

    module.PreTrainedModel.from_pretrained = classmethod(load)


def _is_placed_later() -> bool:
    info = find_process_info()
    asked = settings.read_file() | info.command_line
    may_divide = info.world_size > 1 and asked.get("strategy") not in (None, "replicate")
    return not asked.get("stock_trainer") and (may_divide or bool(asked.get("stream_frozen")))
