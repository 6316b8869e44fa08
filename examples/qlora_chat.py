"""Fine-tune a chat model with TRL and QLoRA. There is no Potluck in this script.

    potluck launch --stream-frozen qlora_chat.py chats.jsonl              # one small card
    potluck host --strategy split qlora_chat.py chats.jsonl               # two machines

Each line of the file is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.
It needs TRL, and Potluck's `qlora` extra.
"""

import argparse
import json
import sys
from pathlib import Path

import peft
import torch
import transformers
import trl
from datasets import Dataset


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("chats", type=Path, help="a JSON Lines file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder (default: %(default)s)")
    add("--steps", type=int, default=60, help="default: %(default)s")
    add("--batch", type=int, default=1, help="chats at a time, for each copy of the model (default: %(default)s)")
    add("--length", type=int, default=256, help="longer chats are cut (default: %(default)s tokens)")
    add("--lr", type=float, default=2e-4, help="default: %(default)s")
    add("--out", default="adapters", help="a folder for the checkpoints and the result (default: %(default)s)")
    add("--resume", action="store_true", help="go on from the last checkpoint there")
    return parser.parse_args()


def read_chats(path: Path) -> Dataset:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path}: {error}. Give a JSON Lines file in UTF-8.")
    chats = []
    for number, line in enumerate(lines, start=1):
        try:
            turns = json.loads(line)["messages"] if line.strip() else []
            chats += [[{"role": turn["role"], "content": turn["content"]} for turn in turns]] * bool(turns)
        except (ValueError, KeyError, TypeError) as error:
            sys.exit(f"{path}: line {number} is no chat ({error!r}). See --help for what a line holds.")
    return Dataset.from_dict({"messages": chats}) if chats else sys.exit(f"{path} holds no chat.")


def main() -> None:
    args = parse_arguments()
    chats = read_chats(args.chats)
    transformers.set_seed(0)
    # Cards before the RTX 30 series only emulate bf16.
    has_bf16 = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    half = torch.bfloat16 if has_bf16 else torch.float16
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=half
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=half, quantization_config=four_bits)
    options = {"max_steps": args.steps, "per_device_train_batch_size": args.batch, "max_length": args.length}
    options |= {"learning_rate": args.lr, "save_steps": 20, "save_total_limit": 2, "report_to": "none"}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(args.out, bf16=False, fp16=not has_bf16, dataloader_pin_memory=False, **options),
        train_dataset=chats,
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
