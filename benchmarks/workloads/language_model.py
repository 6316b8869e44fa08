"""A language model's validation loss after 100 steps of 16 texts: `TRAIN.csv TEST.csv --seed N [--lora MODEL]`.

The files have a column `text`. Without `--lora`, all of distilgpt2 trains.
"""

import csv
import sys

import torch
import transformers
from torch.utils.data import DataLoader

import potluck

HAS_LORA, BATCH, STEPS = "--lora" in sys.argv, 16, 100
NAME = sys.argv[-1] if HAS_LORA else "distilbert/distilgpt2"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
run = potluck.Run()
torch.manual_seed(int(sys.argv[4]))
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
if HAS_LORA:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=16, task_type="CAUSAL_LM"))


def loader_of(path: str, count: int) -> DataLoader:
    with open(path, newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    chosen = [texts[number] for number in torch.randperm(len(texts))[:count]]
    options = {"padding": "max_length", "truncation": True, "max_length": 16, "return_tensors": "pt"}
    return DataLoader(chosen, BATCH, collate_fn=lambda batch: tokenizer(batch, **options))


def loss_and_tokens(batch: transformers.BatchEncoding) -> tuple[torch.Tensor, int]:
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return model(**batch, labels=labels).loss, int(batch.attention_mask[:, 1:].sum())


optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 if HAS_LORA else 1e-4, fused=True)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
train, test = run.prepare(loader_of(sys.argv[1], BATCH * STEPS), loader_of(sys.argv[2], 480))
run.prepare(model.train(), optimizer, scheduler)
for _ in run.epochs(1):
    for batch in train:
        run.backward(*loss_and_tokens(batch))
        run.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

model.eval()
total = tokens = 0.0
with torch.no_grad():
    for batch in test:
        loss, count = loss_and_tokens(batch)
        everyones = run.mean(count, 1) * run.world_size
        total, tokens = total + run.mean(loss.item(), count) * everyones, tokens + everyones
run.print(f"loss={total / tokens:.4f}")
