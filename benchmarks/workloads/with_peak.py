"""Runs a script, and prints this rank's peak of live tensors: `SCRIPT [ARGS]`."""

import json
import runpy
import sys

import torch

from potluck.hardware.memory import peak_bytes

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print(json.dumps({"peak": peak_bytes(torch.device("cpu"))}))
