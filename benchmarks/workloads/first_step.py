"""Seconds from the launcher's start to the end of the first step."""

import json
import os
import sys
import time

import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(8, 4), 4)
if sys.argv[1] == "potluck":
    import potluck

    run = potluck.Run()
    model, optimizer, loader = run.prepare(model, optimizer, loader)
    backward = run.backward
else:
    torch.distributed.init_process_group("gloo")
    model, backward = torch.nn.parallel.DistributedDataParallel(model), torch.Tensor.backward
backward(model(next(iter(loader))).mean())
optimizer.step()
if os.environ["RANK"] == "0":
    print(json.dumps({"seconds": time.time() - float(os.environ["STARTED"])}), flush=True)
if sys.argv[1] != "potluck":
    torch.distributed.destroy_process_group()
