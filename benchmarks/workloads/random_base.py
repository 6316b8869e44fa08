"""Writes a 4-bit model with random weights, a tokenizer and chats: `SHAPE FOLDER`. No model is ever held in 16 bits."""

import copy
import json
import random
import sys
from pathlib import Path

import bitsandbytes
import torch
import transformers
from safetensors.torch import save_file

SHAPES = {
    "llama-3-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, False),
    "qwen2.5-1.5b": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "gemma-3-1b": ("gemma3_text", 262144, 1152, 6912, 26, 4, 1, True),
}
KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
KEYS += "num_key_value_heads", "tie_word_embeddings"

(kind, *sizes), folder = SHAPES[sys.argv[1]], Path(sys.argv[2])
config = transformers.AutoConfig.for_model(kind, **dict(zip(KEYS, sizes, strict=True)), pad_token_id=None)
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config)
torch.manual_seed(0)
weights, packed = {}, {}
for name, like in model.named_parameters():
    if like.dim() < 2 or ".layers." not in name:
        weights[name] = torch.empty(like.shape, dtype=torch.bfloat16).normal_(0 if like.dim() > 1 else 1, 0.02)
        continue
    # Layers of one shape get the same values, since a CPU is slow to quantise.
    if like.shape not in packed:
        values = torch.empty(like.shape, dtype=torch.bfloat16).normal_(0, 0.02)
        packed[like.shape] = bitsandbytes.functional.quantize_4bit(values, quant_type="nf4", compress_statistics=True)
    values, state = packed[like.shape]
    weights |= {name: values.clone()} | {
        f"{name}.{key}": part.clone() for key, part in state.as_dict(packed=True).items()
    }

saved = copy.deepcopy(config)
saved.architectures, saved.dtype = [type(model).__name__], torch.bfloat16
saved.quantization_config = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)
saved.save_pretrained(folder)
save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer.save_pretrained(folder)
words = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was"]
chats = (
    [{"role": role, "content": " ".join(random.choices(words, k=200))} for role in ("user", "assistant")]
    for _ in range(8)
)
(folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
