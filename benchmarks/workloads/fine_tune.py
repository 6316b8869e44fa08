"""A real fine-tune at a set pace: `MODEL TRAIN.csv TEST.csv LR STEPS SEED PACE [RANK]`, with columns of text and label.

A GPT-2 learns the texts, and its score is the validation loss. Any other model learns the labels as in
examples/finetune_text.py, and its score is the accuracy. Each step is held to PACE seconds for the whole batch, of
which a tenth does not shrink with the share. With RANK, local sync acts as if encoding were slow: it takes its longest
rounds, with factors of at most that rank.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader

import potluck
from potluck.parallel.sync.local.coding_time import CodingTime

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import finetune_text as example

BATCH, FIXED = 32, 0.1
name, train_path, test_path = sys.argv[1:4]
lr, steps, seed, pace = float(sys.argv[4]), int(sys.argv[5]), int(sys.argv[6]), float(sys.argv[7])
if sys.argv[8:]:
    usual_rank = CodingTime.most_cpu_rank
    CodingTime.shortest_round = math.inf
    CodingTime.most_cpu_rank = lambda self, seconds, is_flush: (
        usual_rank(self, seconds, is_flush) if is_flush else int(sys.argv[8])
    )
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
run = potluck.Run(progress=False)
torch.manual_seed(seed)
train_rows, test_rows = (example.read_examples(path, None, None, None) for path in (train_path, test_path))
numbers = {label: number for number, label in enumerate(sorted({label for _, label in train_rows}))}
if is_language := transformers.AutoConfig.from_pretrained(name).model_type == "gpt2":
    tokenizer = example.load_tokenizer(name, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
else:
    tokenizer, model = example.load_model(name, list(numbers))
    optimizer = example.make_optimizer(model, lr)
train_set, test_set = (example.encode(rows, tokenizer, numbers, 64) for rows in (train_rows, test_rows))
test_set.sort(key=lambda row: len(row["input_ids"]))
collate = transformers.DataCollatorWithPadding(tokenizer)
train = DataLoader(train_set, batch_sampler=example.SimilarLengths(train_set, BATCH), collate_fn=collate)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, int(example.WARM_UP * steps), steps)
model, optimizer, train, scheduler = run.prepare(model.train(), optimizer, train, scheduler)


def loss_and_count(batch: transformers.BatchEncoding) -> tuple[torch.Tensor, int | None]:
    if not is_language:
        return model(**batch).loss, None
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return model(**batch).loss, int(batch.attention_mask[:, 1:].sum())


@torch.no_grad()
def validation_loss(loader: DataLoader) -> float:
    model.eval()
    total = tokens = 0
    for batch in run.prepare(loader):
        loss, count = loss_and_count(batch)
        total, tokens = total + loss.item() * count, tokens + count
    return run.mean(total / tokens, tokens)


# The counters behind the closing table.
usage = run._comm.stats
run.mean(0)
started, waited_before, sent_before = time.perf_counter(), usage.waited, usage.sent
for _ in run.epochs(math.ceil(steps / len(train))):
    due = time.perf_counter()
    for batch in train:
        due += pace * (FIXED + (1 - FIXED) * len(batch.input_ids) / BATCH)
        loss, count = loss_and_count(batch)
        time.sleep(max(0.0, due - time.perf_counter()))
        # What Potluck adds to the step comes on top of the pace.
        due, before = time.perf_counter(), usage.waited + usage.coding
        run.backward(loss, count)
        due += usage.waited + usage.coding - before
        run.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if run.step == steps:
            break
run.state_dict(model)
seconds, waited, sent = time.perf_counter() - started, usage.waited - waited_before, usage.sent - sent_before
test = DataLoader(test_set, 4 * BATCH, collate_fn=collate)
figures = {"score": validation_loss(test) if is_language else example.evaluate(run, model, test), "seconds": seconds}
figures["waiting"], figures["bits"] = run.gather(torch.tensor([[waited / seconds, 8 * sent / steps]])).amax(0).tolist()
# An embedding's rows change only for the tokens in use, unless it is the output layer too.
table, used = model.get_input_embeddings(), {token for row in train_set for token in row["input_ids"]}
unused = 0 if is_language else (table.num_embeddings - len(used)) * table.embedding_dim
run.print(json.dumps({**figures, "coding": usage.coding, "changing": model.num_parameters() - unused}))
