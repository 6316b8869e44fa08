"""Runs the functions of the installed Accelerate's own test scripts, with `accelerate` an alias of Potluck's.

The real package is never imported. Its test data and helpers are read from its files.
"""

import contextlib
import importlib.util
import itertools
import json
import sys
import traceback
import types
from pathlib import Path

import pytest
import torch

LEFT_OUT = {
    "test_ops.test_copy_tensor_to_devices": "copy_tensor_to_devices is not in the documented API",
    "test_script.check_seedable_sampler_in_batch_sampler_shard": "it looks inside the private BatchSamplerShard",
    "test_script.test_reinstantiated_state": "it tests the private _reset_state, and Potluck has no such state",
}
FOR_ONE_PROCESS = "test_sync.test_noop_sync"
ON_OFF = list(itertools.product((False, True), repeat=3))


def alias():
    """Gives the folder of Accelerate's test scripts."""
    folder = Path(importlib.util.find_spec("accelerate").origin).parent / "test_utils"
    from potluck import accelerate
    from potluck.accelerate import state, utils

    def module(name, *sources, **extras):
        made = sys.modules[name] = types.ModuleType(name)
        vars(made).update({key: getattr(each, key) for each in sources for key in each.__all__}, **extras)

    def same_everywhere(tensor):
        return all(torch.equal(row, tensor.detach()) for row in utils.gather(tensor.detach()[None]))

    class Resettable(state.AcceleratorState):
        """Accelerate's singletons must be reset between tests. Potluck's settings belong to each Accelerator."""

        _reset_state = staticmethod(lambda: None)

    # Questions about the machine, which the tests ask to choose what to run.
    answers = {f"is_{what}_available": lambda: False for what in ("cuda", "mps", "hpu")}
    answers |= {f"is_{what}_available": lambda: True for what in ("bf16", "fp16")}
    answers |= dict.fromkeys(("is_datasets_available", "is_pytest_available", "parse_flag_from_env"))
    module("accelerate", accelerate, __path__=[])
    module("accelerate.accelerator", accelerate, utils)
    module("accelerate.data_loader", accelerate.data_loader)
    module("accelerate.state", state, AcceleratorState=Resettable, GradientState=Resettable)
    module("accelerate.utils", utils, **answers, get_torch_accelerator_backend=lambda: (None, None), __path__=[])
    module("accelerate.utils.dataclasses", utils)
    module("accelerate.utils.operations", utils, copy_tensor_to_devices=None)
    training = load(folder / "training.py")
    data = {name: getattr(training, name) for name in ("RegressionDataset", "RegressionModel")}
    module("accelerate.test_utils", **data, are_the_same_tensors=same_everywhere, __path__=[])
    module("accelerate.test_utils.testing", assert_exception=pytest.raises)
    return folder / "scripts"


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def calls_for(name, accelerator):
    """Each call's arguments, as the scripts' own `main` gives them."""
    script, _, function = name.partition(".")
    if script == "test_ops":
        return [(accelerator.state,)]
    if "gradient_accumulation" in function:
        return ON_OFF
    if function == "training_check":
        return [(False,), (True,)]
    if function.endswith("_dataset"):
        import datasets

        return [(datasets.Dataset,)]
    return [(accelerator,)] if "_sync" in function and script == "test_sync" else [()]


def main(*only):
    folder, results = alias(), {}
    accelerator = sys.modules["accelerate"].Accelerator()
    for script in (load(folder / f"{name}.py") for name in ("test_ops", "test_sync", "test_script")):
        for key, function in vars(script).items():
            name = f"{script.__name__}.{key}"
            is_test = key.startswith(("test_", "check_seedable")) or key.endswith("_check")
            if is_test and (name in only if only else name not in (*LEFT_OUT, FOR_ONE_PROCESS)):
                try:
                    with contextlib.redirect_stdout(None):
                        for arguments in calls_for(name, accelerator):
                            function(*arguments)
                    results[name] = "passed"
                except Exception:
                    results[name] = traceback.format_exc()
    Path(f"own-{accelerator.process_index}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
