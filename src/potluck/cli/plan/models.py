"""Builds the model that a plan is for, without its weights, and a batch for it."""

import contextlib
import difflib
import functools
import importlib
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from potluck.cli.plan.request import Request
from potluck.config.settings import nearest
from potluck.parallel.footprint import calls
from potluck.parallel.footprint.trace import Workload
from potluck.utils import tree
from potluck.utils.compat import torch_compat, transformers_compat
from potluck.utils.errors import PotluckError, SettingError

#: To suggest when a name is unknown, along with those in the user's cache.
_WELL_KNOWN = """
    albert/albert-base-v2 google-bert/bert-base-uncased google-bert/bert-large-uncased FacebookAI/roberta-base
    FacebookAI/xlm-roberta-base distilbert/distilbert-base-uncased distilbert/distilgpt2 openai-community/gpt2
    sentence-transformers/all-MiniLM-L6-v2 HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-1.7B-Instruct
    meta-llama/Llama-2-7b-hf meta-llama/Llama-3.1-8B meta-llama/Llama-3.2-1B mistralai/Mistral-7B-v0.1 Qwen/Qwen2.5-7B
    Qwen/Qwen2.5-0.5B microsoft/resnet-50 google/vit-base-patch16-224
""".split()  # noqa: SIM905
_TOKENS, _PIXELS = 512, 224


def load_workload(request: Request) -> tuple[Workload, str, int | None]:
    """And its task, and the length that it uses."""
    path, _, function = request.model.rpartition(":")
    if request.model.endswith(".py"):
        raise SettingError(f"name the function that builds the model too, as in {request.model}:make_model.")
    if path.endswith(".py"):
        model, example = _from_file(path, function)
    else:
        model, example = _from_config(request), None
    task = request.task or ("causal-lm" if _can_generate(model) else "classification")
    batch: Callable[[int], Any]
    if example is not None:
        batch, length = functools.partial(calls.resized, example, tree.count_samples(example) or 1), None
    else:
        batch, length = _made_up_batch(model, task, request.length)
    dtype = torch.bfloat16 if request.dtype == "bf16" else None
    if request.lora is None:
        return Workload(model, batch, calls.loss_of, dtype), task, length
    return Workload(_with_lora(model, request.lora, task, dtype), batch, calls.loss_of), task, length


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise PotluckError(f"this needs {name}, which is not installed. Run: pip install {name}") from None


def _can_generate(model: nn.Module) -> bool:
    return bool(getattr(model, "can_generate", bool)())


def _from_config(request: Request) -> nn.Module:
    transformers, name = _library("transformers"), os.path.expanduser(request.model)
    transformers.logging.set_verbosity_error()
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise PotluckError(f"{name} has no config.json. Give a model's folder, a Hub name, or file.py:function.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PotluckError(_explain_unknown(name, error)) from None
    is_generator = any("CausalLM" in kind or "LMHead" in kind for kind in config.architectures or [])
    if (request.task or ("causal-lm" if is_generator else "classification")) == "causal-lm":
        kinds, other = [transformers.AutoModelForCausalLM], "classification"
    else:
        kinds = [transformers.AutoModelForSequenceClassification, transformers.AutoModelForImageClassification]
        other = "causal-lm"
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = 0
    for kind in kinds:
        if transformers_compat.has_model_for(kind, config):
            with torch.device("meta"):
                return kind.from_config(config, dtype=torch.float32)  # type: ignore[no-any-return]
    raise SettingError(
        f"{name} is a {config.model_type} model, which has no form for that task. Try --task {other}, or build it in "
        "a function that returns the model and a batch, and give file.py:function."
    )


def _explain_unknown(name: str, error: Exception) -> str:
    reason = str(error).strip().splitlines()[0].rstrip(".")
    if os.path.exists(name) or not isinstance(error, OSError):
        return f"cannot read the model {name}: {reason}. Upgrade transformers, or give file.py:function."
    cache = Path(_library("huggingface_hub").constants.HF_HUB_CACHE)
    names = [path.name.removeprefix("models--").replace("--", "/") for path in cache.glob("models--*/")]
    names = [*_WELL_KNOWN, *names, *(str(path.parent) for path in Path(name).parent.glob("*/config.json"))]
    spellings = {form.lower(): full for full in names if full != name for form in (full, full.rpartition("/")[2])}
    close = difflib.get_close_matches(name.lower(), spellings, n=5, cutoff=0.55)
    near = dict.fromkeys(spellings[form] for form in close)
    return (
        f"cannot find the model {name}: it is no folder here, and the Hub did not give its config.json. "
        f"{'Nearest' if near else 'Some known names'}: {', '.join(near or _WELL_KNOWN[::4])}. "
        "For a gated model, run `hf auth login`; offline, give a folder that holds its config.json."
    )


def _from_file(path: str, function: str) -> tuple[nn.Module, Any]:
    if not os.path.isfile(path):
        raise PotluckError(f"{path} does not exist.{nearest(path, map(str, Path(path).parent.glob('*.py')))}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    # What it prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        found = {name: value for name, value in runpy.run_path(path).items() if callable(value)}
        if function not in found:
            own = [name for name, value in found.items() if getattr(value, "__module__", None) == "<run_path>"]
            raise PotluckError(f"{path} has no {function}.{nearest(function, own)} It has: {', '.join(own) or 'none'}.")
        try:
            with torch.device("meta"):
                made = found[function]()
        except (RuntimeError, NotImplementedError):
            # It needs values to build itself.
            made = found[function]()
        except TypeError as error:
            raise PotluckError(f"calling {function}() failed: {error}. It must need no arguments.") from None
    model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise PotluckError(f"{function}() gave a {type(model).__name__}. Return a model, or a model and a batch.")
    return model, example


def _made_up_batch(model: nn.Module, task: str, length: int | None) -> tuple[Callable[[int], Any], int | None]:
    """It suits the model's first layer."""
    config, keyword = getattr(model, "config", None), getattr(model, "main_input_name", None)
    first = next(
        (m for m in model.modules() if isinstance(m, nn.Embedding | nn.Linear | torch_compat.Convolution)), None
    )
    if isinstance(first, nn.Embedding):
        most = getattr(config, "max_position_embeddings", None) or sys.maxsize
        if length is not None and length > most and not getattr(config, "rope_parameters", None):
            raise SettingError(f"--length is {length}, but this model takes at most {most} tokens.")
        length = length or min(_TOKENS, most)
        shape: tuple[int, ...] = (length,)
    elif isinstance(first, torch_compat.Convolution):
        length = length or _PIXELS
        shape = (first.in_channels, *[length] * len(first.kernel_size))
    elif isinstance(first, nn.Linear):
        shape = (first.in_features,) if length is None or task != "causal-lm" else (length, first.in_features)
        length = length if len(shape) > 1 else None
    else:
        raise PotluckError("cannot tell what this model takes. Have the function return the model and a batch.")

    def batch(samples: int) -> Any:
        is_text = isinstance(first, nn.Embedding)
        inputs = torch.randint(first.num_embeddings, (samples, *shape)) if is_text else torch.randn(samples, *shape)  # type: ignore[arg-type]
        labels = inputs if task == "causal-lm" else torch.zeros(samples, dtype=torch.long)
        return (inputs, labels) if keyword is None else {keyword: inputs, "labels": labels}

    return batch, length


def _with_lora(model: nn.Module, rank: int, task: str, dtype: torch.dtype | None) -> nn.Module:
    """On the layers that PEFT picks for this kind of model, or else on all linear ones."""
    peft = _library("peft")
    defaults = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    kind = getattr(getattr(model, "config", None), "model_type", None)
    is_text = getattr(model, "main_input_name", None) == "input_ids"
    config = peft.LoraConfig(
        r=rank,
        target_modules=defaults.get(kind, "all-linear"),
        task_type=("CAUSAL_LM" if task == "causal-lm" else "SEQ_CLS") if is_text else None,
        fan_in_fan_out=kind == "gpt2",
    )
    try:
        with torch.device("meta"):
            return peft.get_peft_model(model.to(dtype) if dtype else model, config)  # type: ignore[no-any-return]
    except ValueError as error:
        raise PotluckError(f"cannot add LoRA: {error} Add it in a function, and give file.py:function.") from None
