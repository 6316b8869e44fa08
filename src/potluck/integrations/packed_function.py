"""A function and its arguments as a script that fresh processes can run, and its result on the way back."""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from potluck.utils.errors import PotluckError, SettingError

#: Where this machine's first worker leaves the result, and the paths that the notebook imports from.
RESULT, PATHS = "POTLUCK_RESULT", "POTLUCK_PATHS"
_PAYLOAD = "function.pickle"
_SCRIPT = '''"""Calls the notebook's function in {payload}. Loading that file runs the notebook's code."""

{imports}from potluck.integrations.packed_function import call

if __name__ == "__main__":
    call(__file__, python={python})
'''


def pack(function: Callable[..., Any], args: Sequence[Any], folder: Path) -> str:
    """The script's path."""
    if not callable(function):
        raise SettingError(
            f"the first argument is a {type(function).__name__}; give the function itself, without calling it. "
            "For a script, use the potluck command."
        )
    if not isinstance(args, list | tuple):
        raise SettingError(f"args is a {type(args).__name__}; give a tuple of the function's arguments.")
    try:
        payload = cloudpickle.dumps((function, args))
    except (pickle.PicklingError, TypeError, RuntimeError, ValueError) as error:
        raise PotluckError(
            f"the function, or something that it refers to, cannot be sent to another process ({error}). "
            "Make such things, like open files and potluck.Run(), inside the function."
        ) from None
    (folder / _PAYLOAD).write_bytes(payload)
    # The launcher reads this line, and then lets TensorFlow have its one process.
    imports = "import potluck.keras\n" * ("potluck.keras" in sys.modules and b"keras" in payload)
    script = folder / "notebook_function.py"
    script.write_text(_SCRIPT.format(payload=_PAYLOAD, imports=imports, python=sys.version_info[:2]))
    return str(script)


def call(script: str, python: tuple[int, int]) -> None:
    if python != sys.version_info[:2]:
        raise PotluckError(
            "the host's function was packed by Python {}.{}, and this is {}.{}. ".format(*python, *sys.version_info[:2])
            + "Use the host's version, or bring your own copy: potluck.join(invite, function)"
        )
    result_file = os.environ.pop(RESULT, None)
    sys.path[:0] = [path or os.getcwd() for path in os.environ.pop(PATHS, "").split(os.pathsep)]
    function, args = pickle.loads(Path(script).with_name(_PAYLOAD).read_bytes())
    # So that plain pickle, as in torch.save(model), finds the notebook's classes.
    for name, value in getattr(function, "__globals__", {}).items():
        vars(sys.modules["__main__"]).setdefault(name, value)
    result = function(*args)
    if result_file is not None and os.environ.get("LOCAL_RANK") == "0":
        try:
            Path(result_file).write_bytes(cloudpickle.dumps(result))
        except (pickle.PicklingError, TypeError, RuntimeError, ValueError) as error:
            raise PotluckError(
                f"the function finished, but its result cannot be sent back ({error}). "
                "Return plain values and tensors, such as run.state_dict(model)."
            ) from None


def unpack(result_file: Path) -> Any:
    return pickle.loads(result_file.read_bytes()) if result_file.exists() else None
