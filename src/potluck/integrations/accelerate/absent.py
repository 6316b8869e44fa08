"""What to use in place of the parts of Accelerate that Potluck does not have."""

import dis
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from potluck.utils.errors import PotluckError

_SHARD = "write the loop with potluck.Run, and launch it with --strategy shard"
_SPLIT = "write the loop with potluck.Run, and launch it with --strategy split"
#: By a part of the name, in lower case and without underscores. The first that matches holds.
_ALTERNATIVES = {
    "deepspeed": f"{_SHARD} and --offload-optimizer",
    "dummy": f"{_SHARD} and --offload-optimizer, which take plain optimizers and schedulers",
    "fsdp": _SHARD,
    "fullysharded": _SHARD,
    "megatron": _SPLIT,
    "tpplugin": _SPLIT,
    "parallel": f"{_SPLIT} or shard",
    "devicemesh": f"{_SPLIT} or shard",
    "fp8": "use mixed_precision='bf16'",
    "recipekwargs": "use mixed_precision='bf16'",
    "commhook": "launch with --sync compressed",
    "communicationhook": "launch with --sync compressed",
    "joinuneveninputs": "keep even_batches=True, or use potluck.Run, which counts every sample once",
    "statefuldataloader": "use skip_first_batches, or potluck.Run(checkpoint_dir=...), which resumes at its batch",
    "profile": "use torch.profiler.profile",
    "dynamo": "call torch.compile(model) before prepare",
    "lomo": "use a plain optimizer, and --offload-optimizer with potluck.Run to save memory",
    "findexecutablebatchsize": "run `potluck plan`, which says what fits, or use --micro-batches with potluck.Run",
    "debuglauncher": "use potluck.launch(function, virtual=2, cpu=True)",
    "offload": _SPLIT,
    "dispatch": _SPLIT,
    "devicemap": _SPLIT,
    "initempty": "use `with torch.device('meta'):`",
}


class UnsupportedError(PotluckError, NotImplementedError):
    pass


def explain(name: str, owner: str, otherwise: str) -> str:
    folded = name.lower().replace("_", "")
    alternative = next((fix for part, fix in _ALTERNATIVES.items() if part in folded), otherwise)
    return f"{owner} has no {name}. Instead, {alternative}."


def refuse(name: str, owner: str = "potluck.accelerate.Accelerator") -> NoReturn:
    raise UnsupportedError(explain(name, owner, "leave it out, or use potluck.Run or Accelerate itself"))


def lookup_for(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def lookup(name: str) -> NoReturn:
        message = explain(name, module, f"import it from {module.removeprefix('potluck.')} itself")
        caller = sys._getframe(1)
        # `from ... import` would replace an AttributeError's message with its own.
        is_import = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
        raise (ImportError if is_import else AttributeError)(message)

    return lookup
