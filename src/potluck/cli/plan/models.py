"""Builds the model that a plan is for, without its weights, and a batch for it."""

import contextlib
import difflib
import functools
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from potluck.cli.plan.request import Request
from potluck.config.settings import nearest
from potluck.parallel.footprint import calls
from potluck.parallel.footprint.four_bit import shrink_to_four_bits
from potluck.parallel.footprint.workload import Workload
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


class Loaded(NamedTuple):
    workload: Workload
    task: str
    length: int | None
    #: The number of weights, whatever they are packed into.
    parameters: int


def load_workload(request: Request) -> Loaded:
    path, _, function = request.model.rpartition(":")
    if request.model.endswith(".py"):
        raise SettingError(f"name the function that builds the model too, as in {request.model}:make_model.")
    if path.endswith(".py"):
        model, example = _from_file(path, function)
    else:
        model, example = _from_config(request), None
    task = request.task or ("causal-lm" if can_generate(model) else "classification")
    batch: Callable[[int], Any]
    if example is not None:
        batch, length = functools.partial(calls.resized, example, tree.count_samples(example) or 1), None
    else:
        batch, length = _made_up_batch(model, task, request.length)
    dtype = None if request.dtype == "fp32" else torch.bfloat16
    if request.lora is not None:
        model, dtype = _with_lora(model, request, task, dtype), None
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if request.dtype == "nf4":
        shrink_to_four_bits(model)
    return Loaded(Workload(model, batch, calls.loss_of, dtype, request.trl), task, length, parameters)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise PotluckError(f"this needs {name}, which is not installed. Run: pip install {name}") from None


def can_generate(model: nn.Module) -> bool:
    return bool(getattr(model, "can_generate", bool)())


def _from_config(request: Request) -> nn.Module:
    transformers, name = _library("transformers"), os.path.expanduser(request.model)
    transformers.logging.set_verbosity_error()
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise PotluckError(f"{name} has no config.json. Give a model's folder, a Hub name, or file.py:function.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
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
            try:
                with torch.device("meta"):
                    return kind.from_config(config, dtype=torch.float32)  # type: ignore[no-any-return]
            except Exception as error:
                raise PotluckError(
                    f"the config.json of {name} describes no model: {_cause_of(error)}. Correct it."
                ) from None
    raise SettingError(
        f"{name} is a {config.model_type} model, which has no form for that task. Try --task {other}, or build it in "
        "a function that returns the model and a batch, and give file.py:function."
    )


def _cause_of(error: Exception) -> str:
    """transformers wraps the JSON parser's error, which has the line, and a field's, which has the value."""
    inner = error.__cause__ or error.__context__
    text = str(inner if isinstance(inner, json.JSONDecodeError | UnicodeError) else error)
    return " ".join(text.strip().partition("\n\n")[0].split())[:300].rstrip(".")


def _explain_unknown(name: str, error: Exception) -> str:
    if os.path.exists(name) or not isinstance(error, OSError):
        is_new = isinstance(error, ValueError) and "does not recognize" in str(error)
        fix = (
            "Upgrade transformers, or give file.py:function." if is_new else "Correct that file, or download it again."
        )
        return f"cannot read the config.json of {name}: {_cause_of(error)}. {fix}"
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


def _with_lora(model: nn.Module, request: Request, task: str, dtype: torch.dtype | None) -> nn.Module:
    """By default on the layers that PEFT picks for this kind of model, or else on all linear ones."""
    peft = _library("peft")
    defaults = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    kind = getattr(getattr(model, "config", None), "model_type", None)
    is_text = getattr(model, "main_input_name", None) == "input_ids"
    config = peft.LoraConfig(
        r=request.lora,
        target_modules="all-linear" if request.lora_all else defaults.get(kind, "all-linear"),
        task_type=("CAUSAL_LM" if task == "causal-lm" else "SEQ_CLS") if is_text else None,
        fan_in_fan_out=kind == "gpt2",
    )
    try:
        with torch.device("meta"):
            return peft.get_peft_model(model.to(dtype) if dtype else model, config)  # type: ignore[no-any-return]
    except ValueError as error:
        raise PotluckError(f"cannot add LoRA: {error} Add it in a function, and give file.py:function.") from None
