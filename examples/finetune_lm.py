"""Fine-tune a causal language model that may be too big for one device.

    potluck launch --memory 1600MiB finetune_lm.py                                 # runs out of memory
    potluck launch --memory 1600MiB --virtual 2 --strategy shard finetune_lm.py
    potluck launch --memory 1600MiB --virtual 2 --strategy split finetune_lm.py

It needs finetune_text.py and labelled_csv.py beside it, Potluck's `examples` extra, and for --lora its `lora` extra.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from finetune_text import load_tokenizer, positive, require_writable
from labelled_csv import CsvError, decode
from torch.utils.data import DataLoader

import potluck


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder (default: %(default)s)")
    add("--text", help="a text file to learn from (default: Python's own help)")
    add("--encoding", help="if it is not UTF-8, UTF-16 or Windows-1252")
    add("--steps", type=positive(int), default=20, help="default: %(default)s, or fewer if the text ends")
    add("--batch", type=positive(int), default=4, help="over all devices together (default: %(default)s)")
    add("--length", type=positive(int), default=64, help="tokens to a sample (default: %(default)s)")
    add("--lr", type=positive(float), default=1e-4, help="default: %(default)s")
    add("--lora", type=positive(int), metavar="RANK", help="train only LoRA adapters")
    add("--out", help="a folder for the trained model")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    run = potluck.Run()
    torch.manual_seed(0)
    if args.out and run.is_main:
        require_writable(args.out)
    try:
        text = decode(Path(args.text).read_bytes(), args.encoding) if args.text else "\n".join(topics.values())
    except (OSError, CsvError) as error:
        sys.exit(f"cannot read --text {args.text}: {str(error).replace('CSV ', '').replace('a CSV', 'text')}")
    try:
        tokenizer = load_tokenizer(args.model)
        # In the file's own dtype, the weights are only mapped. run.prepare reads and widens this device's part.
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load --model {args.model}: {str(error).splitlines()[0]} Give a Hub name or a model's folder.")
    if args.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, task_type="CAUSAL_LM"))

    tokens = torch.tensor(tokenizer(text.replace("\r\n", "\n"))["input_ids"])
    if len(tokens) < args.length:
        sys.exit(f"the text has {len(tokens)} tokens, fewer than --length. Give more text, or a smaller --length.")
    rows = tokens.unfold(0, args.length, args.length)
    rows = rows[torch.randperm(len(rows))[: args.steps * args.batch]]
    loader = DataLoader([{"input_ids": row, "labels": row} for row in rows], args.batch)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)
    model, optimizer, loader = run.prepare(model.train(), optimizer, loader, dtype=torch.float32)

    for _ in run.epochs(1):
        for batch in loader:
            loss = model(**batch).loss
            run.backward(loss)
            run.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if run.stepped:
                run.log({"loss": loss}, mean=True)

    if args.out:
        weights = run.state_dict(model)
        if run.is_main:
            model.save_pretrained(args.out, state_dict=weights)
            tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
