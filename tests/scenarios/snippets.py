"""Runs the manual's Python blocks that are in a JSON file, each with the names that it takes for granted."""

import json
import os
import sys
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

import potluck
from scenarios.parts import batches, mlp, sgd


def for_a_loop():
    model = mlp()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": batches(12, 4)}
    return parts | {"criterion": nn.functional.mse_loss}


def for_evaluation():
    test = torch.utils.data.DataLoader([(torch.ones(4), 1)] * 5, 2)
    return {"run": (run := potluck.Run()), "model": run.prepare(mlp()), "test_loader": run.prepare(test)}


def for_a_language_model():
    import transformers

    from scenarios.with_trainer import SIZES

    (model := transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))).save_pretrained("tiny")
    batch = dict.fromkeys(("input_ids", "labels"), torch.tensor([[1, 2, 3]]))
    names = {"model": model, "batch": batch, "name": "tiny", "optimizer": None, "run": potluck.Run()}
    return for_a_loop() | names | {"AutoModelForCausalLM": transformers.AutoModelForCausalLM}


def for_placement():
    model = nn.Sequential(OrderedDict(conv1=nn.Conv1d(1, 1, 1), conv2=nn.Conv1d(1, 1, 1)))
    return {"run": potluck.Run(strategy="split"), "model": model, "optimizer": sgd(model)}


def for_the_fused_loss():
    head = nn.ModuleDict({"head": nn.Linear(4, 9)})
    return {"self": head, "hidden": torch.ones(3, 4), "target": torch.tensor([1, 2, 3])}


def for_trainer():
    from scenarios.with_trainer import arguments, classifier, labelled

    return {"model": classifier(), "args": arguments(), "data": labelled(9)}


def for_lightning():
    import lightning

    from scenarios.with_lightning import Net

    return {"lightning": lightning, "module": Net(), "loader": batches(12, 4)}


def for_keras():
    import keras

    return {"keras": keras, "x": torch.ones(20, 4).numpy(), "y": torch.ones(20, 1).numpy()}


def train(epochs):
    from scenarios.parts import fit

    return fit(potluck.Run(), mlp(), batches(12, 4), epochs=epochs)


#: By a word in the block. The first that it holds counts.
NAMES = {
    "potluck.keras": for_keras,
    "potluck.lightning": for_lightning,
    "potluck.transformers": for_trainer,
    "test_loader": for_evaluation,
    "placement": for_placement,
    "self.head": for_the_fused_loss,
    "labels": for_a_language_model,
    "from_pretrained": for_a_language_model,
    "(train, ": lambda: {"train": train},
    "": for_a_loop,
}

if __name__ == "__main__":
    for place, code in json.loads(Path(sys.argv[1]).read_text()):
        # One folder for all ranks, and none that another block has used.
        os.makedirs(folder := Path(sys.argv[1]).parent / place.replace(":", "-"), exist_ok=True)
        os.chdir(folder)
        names = next(make for word, make in NAMES.items() if word in code)()
        exec(compile(code, place, "exec"), {"potluck": potluck, "torch": torch, **names})
        print("ran", place)
