"""`accelerate launch`'s flags and YAML file, as `potluck launch`'s own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from potluck.config import settings
from potluck.hardware.count import count_accelerators
from potluck.utils.errors import SettingError
from potluck.utils.log import say
from potluck.utils.text import decode

_PORT = 29500
#: Both a flag and a key of the file.
_SHARED = (
    *("num_processes", "mixed_precision", "gpu_ids", "num_machines", "machine_rank", "main_process_ip"),
    *("main_process_port", "gradient_accumulation_steps", "num_cpu_threads_per_process"),
)
#: These change nothing in a result, or are about how Accelerate itself starts workers.
_BESIDE_THE_POINT = (
    *("distributed_type", "compute_environment", "debug"),
    *("main_training_function", "rdzv_backend", "same_network"),
)
_OTHER_ENGINES = {
    "FSDP": "--strategy shard with potluck.Run",
    "DEEPSPEED": "--strategy shard and --offload-optimizer with potluck.Run",
    "MEGATRON_LM": "--strategy split with potluck.Run",
}


def translate(ours: Mapping[str, Any]) -> dict[str, Any]:
    """The command's options with Potluck's own filled in, and `environment` added. Any flag beats the file."""
    flags = {key: ours[key] for key in (*_SHARED, "multi_gpu") if ours[key] is not None and ours[key] is not False}
    asked = ({} if ours["config_file"] is None else _read(ours["config_file"])) | flags
    if asked.get("multi_gpu") and (ours["cpu"] or asked.get("cpu")):
        if "multi_gpu" in flags and ours["cpu"]:
            raise SettingError("--multi_gpu and --cpu exclude each other. Leave one out.")
        asked.pop("cpu" if "multi_gpu" in flags else "multi_gpu")
    merged = {**ours, "cpu": bool(ours["cpu"] or asked.get("cpu")), "environment": _visible_gpus(asked.get("gpu_ids"))}

    if "num_cpu_threads_per_process" in asked:
        threads = settings.whole_number("--num_cpu_threads_per_process", asked["num_cpu_threads_per_process"])
        merged["environment"]["OMP_NUM_THREADS"] = str(threads)
    if (ours["dynamo_backend"] or "no").lower() != "no":
        raise SettingError("--dynamo_backend can only be no. Call torch.compile(model) before prepare instead.")

    def fill(key: str, flag: str, value: Any, other_keys: tuple[str, ...] = ()) -> None:
        taken = next((name for name in (key, *other_keys) if ours[name] is not None), None)
        if taken is None:
            merged[key] = value
        elif flag in flags and ours[taken] != value:
            raise SettingError(f"--{flag} and {settings.as_flag(taken)} ask for different things. Leave one out.")

    if "num_machines" in asked:
        fill("nodes", "num_machines", settings.whole_number("--num_machines", asked["num_machines"]))
    if (machines := merged["nodes"] or 1) > 1:
        if "machine_rank" in asked:
            fill("node_rank", "machine_rank", _from_zero("--machine_rank", asked["machine_rank"]))
        if address := str(asked.get("main_process_ip", "")):
            host = f"[{address}]" if ":" in address and not address.startswith("[") else address
            fill("coordinator", "main_process_ip", f"{host}:{asked.get('main_process_port', _PORT)}")
    elif flags.get("machine_rank"):
        raise SettingError("--machine_rank needs --num_machines N, the number of machines in the cluster.")
    elif port := _from_zero("--main_process_port", asked.get("main_process_port", 0)):
        merged["environment"]["MASTER_PORT"] = str(port)
    if "mixed_precision" in asked:
        fill("precision", "mixed_precision", settings.mixed_precision("--mixed_precision", asked["mixed_precision"]))
    if "gradient_accumulation_steps" in asked:
        steps = settings.whole_number("--gradient_accumulation_steps", asked["gradient_accumulation_steps"])
        fill("accumulate", "gradient_accumulation_steps", steps)
    if "num_processes" in asked:
        total = settings.whole_number("--num_processes", asked["num_processes"])
        if total % machines:
            raise SettingError(
                f"--num_processes counts all machines, and {total} is no multiple of {machines}. "
                "For machines that differ, give each its own --devices."
            )
        fill("devices", "num_processes", total // machines, other_keys=("virtual",))
    elif asked.get("multi_gpu") and not (ours["devices"] or ours["virtual"]):
        if (found := count_accelerators(merged["environment"])) < 2:
            raise SettingError(f"--multi_gpu needs 2 GPUs or more, and PyTorch sees {found}. Try --virtual 2.")
        merged["devices"] = found
    return merged


def _from_zero(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise SettingError(f"{name} is {value!r}; use a whole number, 0 or more.")
    return value


def _visible_gpus(gpu_ids: Any) -> dict[str, str]:
    if gpu_ids is None or gpu_ids == "all":
        return {}
    ids = [part.strip() for part in str(gpu_ids).strip("[]").replace("'", "").split(",")]
    if not all(part.isdecimal() or part.startswith(("GPU-", "MIG-")) for part in ids) or len(set(ids)) < len(ids):
        raise SettingError(f"--gpu_ids is {gpu_ids!r}; use all, or different numbers with commas, such as 0,2.")
    # ROCm reads CUDA's variable too. Intel's GPUs have their own.
    return dict.fromkeys(("CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"), ",".join(ids))


def _read(path: str) -> dict[str, Any]:
    import yaml

    try:
        stored = yaml.safe_load(decode(Path(os.path.expanduser(path)).read_bytes()))
    except OSError as error:
        raise SettingError(f"cannot read --config_file {path}: {error.strerror}. Check its path.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SettingError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    if not isinstance(stored, dict) or not stored:
        raise SettingError(f"{path} holds no settings. Give the file that `accelerate config` wrote.")
    kind = str(stored.get("distributed_type") or "NO").upper()
    if kind in _OTHER_ENGINES:
        raise SettingError(f"{path} asks for {kind}, which Potluck does not drive. Use {_OTHER_ENGINES[kind]}.")
    if stored.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE":
        raise SettingError(f"{path} is for {stored['compute_environment']}. Run potluck launch on the machine itself.")
    if not isinstance(stored.get("use_cpu", False), bool):
        raise SettingError(f"use_cpu in {path} is {stored['use_cpu']!r}; use true or false.")
    asked = {key: stored[key] for key in _SHARED if stored.get(key) not in (None, "")}
    asked["cpu"] = kind == "MULTI_CPU" or stored.get("use_cpu")
    if kind == "NO":
        asked.setdefault("num_processes", 1)
    elif kind.startswith("MULTI_") and not asked["cpu"]:
        asked["multi_gpu"] = True
    for key, value in stored.items():
        if key not in ("use_cpu", *_SHARED, *_BESIDE_THE_POINT) and _asks_for_something(value):
            say(f"{key} in {path} is set aside: Potluck has no such setting.{settings.nearest(key, _SHARED)}")
    return asked


def _asks_for_something(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_asks_for_something, value.values()))
    return bool(value) and str(value).lower() != "no"
