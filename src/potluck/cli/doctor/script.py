"""Finds mistakes in a training script by reading it. It is never run."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path

from potluck.config.settings import nearest
from potluck.hardware.diagnosis.facts import Facts, Finding, tables, version
from potluck.hardware.diagnosis.nvidia import hides_all
from potluck.hardware.precision import DeviceFacts, choose
from potluck.utils.errors import PotluckError
from potluck.utils.text import decode

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def read_script(path: str) -> ast.AST:
    try:
        source = decode(Path(path).read_bytes(), "replace")
        if path.endswith(".ipynb"):
            cells = ["".join(cell["source"]) for cell in json.loads(source)["cells"] if cell["cell_type"] == "code"]
            source = "\n".join(cell for cell in cells if not cell.startswith("%%"))
            source = re.sub(r"(?m)^(\s*)%env +(\w+)[= ] *(.*)", lambda m: f"{m[1]}environ[{m[2]!r}] = {m[3]!r}", source)
            source = re.sub(r"(?m)^([ \t]*)[!%]\w.*", r"\1pass", source)
        return ast.parse(source, path)
    except OSError as error:
        raise PotluckError(f"cannot read {path}: {error.strerror}. Give the path of a Python script.") from None
    except (SyntaxError, ValueError, KeyError, TypeError) as error:
        raise PotluckError(f"{path} is not a Python script or notebook that can be read: {error}. Mend it.") from None


def imported_names(tree: ast.AST) -> set[str]:
    """Every part of every name in an import, so `potluck.keras` gives both."""
    aliases = [node.name for node in ast.walk(tree) if isinstance(node, ast.alias)]
    modules = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {part for name in aliases + modules for part in name.split(".")}


def examine(tree: ast.AST, path: str, facts: Facts) -> Iterator[Finding]:
    for node in sorted(ast.walk(tree), key=lambda node: getattr(node, "lineno", 0)):
        if (value := _visible_devices_set_by(node)) is not None:
            yield _on_visible_devices(value, _at(path, node), facts)
        if isinstance(node, ast.Call):
            for keyword in node.keywords:
                if keyword.arg in ("fp16", "bf16") and _constant(keyword.value) is True:
                    yield from _on_precision(keyword.arg, _at(path, keyword), facts)
                if keyword.arg and ast.unparse(node.func).rpartition(".")[2] in ("TrainingArguments", *_aliases(tree)):
                    yield from _on_argument(keyword.arg, _at(path, keyword), facts)


def _aliases(tree: ast.AST) -> list[str]:
    imports = (node for node in getattr(tree, "body", []) if isinstance(node, ast.ImportFrom))
    return [name.asname for node in imports for name in node.names if name.name == "TrainingArguments" and name.asname]


def _at(path: str, node: ast.AST) -> str:
    return f"{Path(path).name}:{getattr(node, 'lineno', 0)}: {ast.unparse(node)[:100]}"


def _constant(node: ast.AST | None) -> object:
    return node.value if isinstance(node, ast.Constant) else None


def _visible_devices_set_by(node: ast.AST) -> str | None:
    pairs: list[tuple[object, ast.AST]] = []
    if isinstance(node, ast.Assign):
        pairs = [(_constant(target.slice), node.value) for target in node.targets if isinstance(target, ast.Subscript)]
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("environ.setdefault", "putenv")):
        pairs = [(_constant(node.args[0]), node.args[1])] if len(node.args) == 2 else []
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("environ.update"):
        pairs = [(keyword.arg, keyword.value) for keyword in node.keywords]
        for table in [arg for arg in node.args if isinstance(arg, ast.Dict)]:
            pairs += zip(map(_constant, table.keys), table.values, strict=True)
    return next(
        (str(_constant(value)) for key, value in pairs if key == _VISIBLE and _constant(value) is not None), None
    )


def _on_visible_devices(value: str, evidence: str, facts: Facts) -> Finding:
    fix = "Remove that line, and choose devices when you start the script, as with `potluck launch --devices N`."
    if facts.gpus and hides_all(value, len(facts.gpus)):
        cause = f"The script hides all of this machine's {len(facts.gpus)} GPU(s), which are numbered from 0."
        return Finding("gpu-hidden", "error", evidence, cause, fix)
    cause = (
        "The script fixes which GPUs it sees, so it will miss those of another machine, or hide them from its ranks."
    )
    return Finding("script-fixes-gpus", "warning", evidence, cause, fix)


def _on_precision(asked: str, evidence: str, facts: Facts) -> Iterator[Finding]:
    if facts.torch.get("cuda_available") and facts.gpus:
        gpu = facts.gpus[0]
        kind = "cuda" if gpu.is_nvidia else "rocm"
        device = DeviceFacts(kind, gpu.name, (*gpu.capability, 8, 0)[:2], gpu.architecture)  # type: ignore[arg-type]
    elif facts.torch.get("mps_available"):
        is_recent = version(facts.known.get("os_version")) >= (14, 0) and facts.torch_version >= (2, 6)
        device = DeviceFacts("mps", "the Apple GPU", native_bf16=is_recent, native_fp16=facts.torch_version >= (2, 5))
    elif asked == "fp16" and not facts.torch.get("xpu"):
        why = "this PyTorch cannot use the machine's GPU" if facts.gpus else "this machine has none"
        cause = f"fp16 needs a GPU, and {why}. Trainer then refuses it, or runs fp32 without a word."
        fix = "Mend the findings about the GPU, or leave fp16=True out." if facts.gpus else "Leave fp16=True out."
        yield Finding("script-precision", "error" if facts.gpus else "warning", evidence, cause, fix)
        return
    else:
        return
    if (choice := choose(asked, device)).precision != asked:
        cause = f"{device.name} should not run {asked}: {choice.obstacle}."
        instead = "Leave it out" if choice.precision == "fp32" else f"Write {choice.precision}=True instead"
        yield Finding("script-precision", "warning", evidence, cause, f"{instead}.")


def _on_argument(name: str, evidence: str, facts: Facts) -> Iterator[Finding]:
    installed, accepted = facts.packages.get("transformers"), facts.known.get("training_arguments")
    new, dropped = tables()["renamed"].get(name, (None, None))
    if accepted and name not in accepted:
        old = next((old for old, (new, _) in tables()["renamed"].items() if new == name and old in accepted), None)
        fix = f"Write {new or old} instead." if new or old else f"Leave it out.{nearest(name, accepted)}"
    elif not accepted and new and version(installed) >= version(dropped):
        fix = f"Write {new} instead."
    else:
        return
    cause = f"TrainingArguments has no {name} in transformers {installed}, so the script will stop there."
    yield Finding("script-renamed-argument", "error", evidence, cause, fix)
