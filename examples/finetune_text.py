"""Fine-tune a Hugging Face text classifier on a CSV of text and label.

    python finetune_text.py --train train.csv --test test.csv --out model
    potluck launch --virtual 2 finetune_text.py --train train.csv --test test.csv
    potluck host --relay ws://RELAY:8765 --sync compressed finetune_text.py --train train.csv --test test.csv

It needs labelled_csv.py beside it, and Potluck's `examples` extra.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from labelled_csv import CsvError, read_examples
from torch.utils.data import DataLoader

import potluck

HEAD_LR = 1e-3
WARM_UP = 0.1
Example = dict[str, Any]


def positive(kind: type) -> Any:
    def parse(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return kind(text)

    parse.__name__ = kind.__name__
    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="albert/albert-base-v2", help="a Hub name or a folder (default: %(default)s)")
    add("--train", required=True, help="a CSV of text and label")
    add("--test", required=True, help="a CSV to measure accuracy on")
    add("--epochs", type=positive(int), default=2, help="default: %(default)s")
    add("--batch", type=positive(int), default=32, help="over all devices together (default: %(default)s)")
    add("--lr", type=positive(float), default=3e-5, help="default: %(default)s; small models like 3e-4")
    add("--out", help="a folder for the trained model")
    add("--max-length", type=positive(int), default=256, help="cut longer texts (default: %(default)s tokens)")
    add("--seed", type=int, default=0)
    add("--text-column", help="its name or number, if the header does not make it plain")
    add("--label-column", help="likewise")
    add("--encoding", help="if it is not UTF-8, UTF-16 or Windows-1252")
    return parser.parse_args()


class SimilarLengths:
    """Shuffled batches of texts of about one length, which waste little work on padding."""

    def __init__(self, examples: list[Example], batch_size: int) -> None:
        self.lengths = [len(example["input_ids"]) for example in examples]
        self.batch_size = batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.lengths) / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        size, batches = self.batch_size, []
        for stretch in torch.randperm(len(self.lengths)).split(50 * size):
            by_length = sorted(stretch.tolist(), key=self.lengths.__getitem__)
            batches += [by_length[start : start + size] for start in range(0, len(by_length), size)]
        return iter([batches[number] for number in torch.randperm(len(batches)).tolist()])


def load_tokenizer(name: str, **options: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    # Without its files, transformers makes a tokenizer that knows no word, and at most a mark for the space.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - {*tokenizer.all_special_tokens}) <= 1:
        sys.exit(
            f"--model {name} has no tokenizer files, so every word would be unknown. "
            "Add them to its folder with tokenizer.save_pretrained, or download them while online."
        )
    return tokenizer


def load_model(name: str, labels: list[str]) -> tuple[Any, Any]:
    try:
        tokenizer = load_tokenizer(name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            id2label=dict(enumerate(labels)),
            label2id={label: number for number, label in enumerate(labels)},
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
        )
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load --model {name}: {str(error).splitlines()[0]} Give a Hub name or a model's folder.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    if model.config.model_type == "albert" and "Classification" not in "".join(model.config.architectures or []):
        # The pretrained pooler was fitted to another task, sentence order, so it starts anew with the head.
        torch.nn.init.normal_(model.albert.pooler.weight, std=0.02)
        torch.nn.init.zeros_(model.albert.pooler.bias)
    return tokenizer, model


def encode(rows: list[tuple[str, str]], tokenizer: Any, numbers: dict[str, int], limit: int) -> list[Example]:
    encoded = tokenizer([text for text, _ in rows], truncation=True, max_length=limit)
    return [
        {**{key: values[row] for key, values in encoded.items()}, "labels": numbers.get(label, -1)}
        for row, (_, label) in enumerate(rows)
    ]


def make_optimizer(model: Any, lr: float) -> torch.optim.Optimizer:
    """The head starts from nothing, so it learns faster than the pretrained body."""
    body, slow = set(model.base_model.parameters()), set()
    if model.config.model_type == "albert":
        # With these at the full rate, ALBERT often collapses as the warm-up ends, and gives every text one output.
        slow = {parameter for name, parameter in model.named_parameters() if ".query." in name or ".key." in name}
        body -= {*slow, *model.albert.pooler.parameters()}
    head = set(model.parameters()) - body - slow
    rates = (body, lr), (head, max(lr, HEAD_LR)), (slow, 0.3 * lr)
    groups = [{"params": [p for p in model.parameters() if p in part], "lr": rate} for part, rate in rates if part]
    # A short memory for the second moment damps the loss spikes that ALBERT is prone to.
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.98), eps=1e-6, fused=True)


def with_ready_mask(batch: Any, model: Any) -> Any:
    """transformers looks into a plain mask for padding, and so waits for the GPU. These take one of 0 and -inf."""
    if model.config.model_type not in ("albert", "bert", "distilbert", "roberta") or getattr(
        model.config, "is_decoder", False
    ):
        return batch
    return {**batch, "attention_mask": batch["attention_mask"][:, None, None, :].log()}


def train(run: potluck.Run, model: Any, loader: DataLoader, lr: float, epochs: int) -> None:
    optimizer = make_optimizer(model, lr)
    steps = epochs * math.ceil(len(loader) / run.accumulate)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, int(WARM_UP * steps), steps)
    model, optimizer, loader, scheduler = run.prepare(model, optimizer, loader, scheduler)
    model.train()
    for _ in run.epochs(epochs):
        for batch in loader:
            loss = model(**with_ready_mask(batch, model)).loss
            run.backward(loss)
            run.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if run.stepped and (run.step % 25 == 0 or run.step == 1):
                run.log({"loss": loss}, mean=True)


@torch.no_grad()
def evaluate(run: potluck.Run, model: Any, loader: DataLoader) -> float:
    model.eval()
    right = 0
    for batch in run.prepare(loader):
        labels = batch.pop("labels")
        right += int(run.gather(model(**batch).logits.argmax(-1) == labels).sum())
    return right / len(loader.dataset)


def require_writable(folder: str) -> None:
    """Before training, not after it."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        sys.exit(f"cannot write to --out {folder}: {error.strerror}. Give a folder that you can write to.")


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    run = potluck.Run()
    torch.manual_seed(args.seed)
    try:
        train_rows, test_rows = (
            read_examples(path, args.text_column, args.label_column, args.encoding) for path in (args.train, args.test)
        )
    except CsvError as error:
        sys.exit(str(error))
    labels = sorted({label for _, label in train_rows}, key=lambda label: (label.isdecimal() and len(label), label))
    if len(labels) < 2:
        sys.exit(f"{args.train}: every row has the label {labels[0]!r}. A classifier needs two labels or more.")
    if unknown := sorted({label for _, label in test_rows} - set(labels)):
        message = f"{args.test} has {len(unknown)} label(s) that {args.train} lacks, such as {unknown[0]!r}."
        if len(unknown) == len({label for _, label in test_rows}):
            sys.exit(f"{message} None match: write the labels alike in both files.")
        run.print(f"{message} Their rows count as wrong.", file=sys.stderr)
    if args.out and run.is_main:
        require_writable(args.out)

    tokenizer, model = load_model(args.model, labels)
    limit = min(args.max_length, tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", math.inf))
    train_set, test_set = (encode(rows, tokenizer, model.config.label2id, limit) for rows in (train_rows, test_rows))
    test_set.sort(key=lambda example: len(example["input_ids"]))
    collate = transformers.DataCollatorWithPadding(tokenizer)
    run.print(f"{args.model}: {len(train_set)} texts, {len(labels)} labels, {run.world_size} rank(s), {run.precision}")

    batches = SimilarLengths(train_set, args.batch)
    train(run, model, DataLoader(train_set, batch_sampler=batches, collate_fn=collate), args.lr, args.epochs)
    weights = run.state_dict(model)
    if args.out and run.is_main:
        model.save_pretrained(args.out, state_dict=weights)
        tokenizer.save_pretrained(args.out)
    accuracy = evaluate(run, model, DataLoader(test_set, batch_size=2 * args.batch, collate_fn=collate))
    run.print(f"accuracy={accuracy:.4f}")


if __name__ == "__main__":
    main()
