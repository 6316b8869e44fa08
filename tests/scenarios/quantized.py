"""QLoRA and LoRA on a model that is loaded from its files, under `Run`. The first argument names the strategies."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.plain import Plain

import potluck
from scenarios.dividing import texts
from scenarios.pipelined import with_lora

SIZES = {"vocab_size": 40, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
SIZES["initializer_range"] = 0.3


def write_base(folder, seed):
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=4, **SIZES)).save_pretrained(folder)


def loaded(folder="base", bits=4):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(**options) if bits == 4 else None
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    torch.manual_seed(0)
    return with_lora(model.train())


def train(run, model, epochs=2, load=None, save=None):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 2e-4, momentum=0.9)
    model, optimizer, loader = run.prepare(model, optimizer, texts())
    if load:
        run.load(load)
    for _ in run.epochs(epochs):
        for batch in loader:
            run.backward(model(**batch).loss, count=(batch["labels"][:, 1:] >= 0).sum())
            optimizer.step()
            optimizer.zero_grad()
        if not isinstance(run, Plain):
            # On some CPUs, this makes bitsandbytes repack its layers for inference.
            with torch.no_grad():
                model.eval()(torch.ones(1, 2, dtype=torch.long))
            model.train()
    if save:
        run.save(save)
    return dict(run.state_dict(model))


def main(*plans):
    """Each plan trains an epoch, and the next one resumes it."""
    options = [{"strategy": "replicate", "progress": False, **json.loads(plan)} for plan in plans]
    results = {}
    for bits in (4, 16):
        for number, (first, second) in enumerate(zip(options, [*options[1:], options[0]], strict=True)):
            folder = f"saved-{bits}-{number}"
            train(potluck.Run(**first), loaded(bits=bits), epochs=1, save=folder)
            results[bits, number] = train(potluck.Run(**second), loaded(bits=bits), load=folder)
        with pytest.raises(potluck.PotluckError, match="is from another base model: its frozen weight"):
            train(potluck.Run(**options[-1]), loaded("other", bits), load=folder)
    torch.save(results, Path(f"rank{os.environ['RANK']}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
