"""`potluck plan` against real steps of pretrained models, on CPU ranks.

memory   the fullest device's peak of live tensors, under each strategy
time     seconds a step on this machine, which must be otherwise idle
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

STEPS = Path(__file__).resolve().parent / "workloads" / "real_steps.py"
TEXTS, IMAGES = ["2x64", "12x48", "2x384"], ["4x224", "16x128", "32x64"]
MODELS = {
    "albert/albert-base-v2": ("classification", TEXTS),
    "distilbert/distilgpt2": ("causal-lm", TEXTS),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("causal-lm", TEXTS),
    "microsoft/resnet-50": ("classification", IMAGES),
}
ARRANGEMENTS = [(1, "replicate"), (2, "replicate"), (2, "shard"), (2, "split")]


def planned(model: str, shape: str, *options: object) -> dict:
    batch, length = shape.split("x")
    words = ["plan", model, "--task", MODELS[model][0], "--batch", batch, "--length", length, "--json", *options]
    return printed_by("-m", "potluck", *words)["options"][0]


def measured(model: str, steps: int, shapes: list[str], *launcher: object) -> dict:
    return printed_by(*launcher, STEPS, model, MODELS[model][0], steps, *shapes)


def printed_by(*arguments: object) -> dict:
    """In a fresh process, since one whose heap has grown takes fewer page faults."""
    command = [sys.executable, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def memory(model: str, extra: list[str]) -> None:
    for ranks, strategy in ARRANGEMENTS:
        if strategy == "split" and "albert" in model:
            continue
        options, shapes = ["--strategy", strategy, *extra], MODELS[model][1]
        launcher = ["-m", "potluck", "launch", "--cpu", "--virtual", ranks, "--shares", ",".join("1" * ranks)]
        real = measured(model, 3, shapes, *launcher, "--memory", "1TiB", *options)
        for shape in shapes:
            # Too small to fit, so that the plan times no steps.
            plan = planned(model, shape, "--hardware", f"{ranks}xcpu:1MiB", *options)["peak_tensor_bytes"]
            peak = real[shape]["peak"]
            print(f"{model} {ranks} {strategy} {shape}: {plan >> 20} against {peak >> 20} MiB, {plan / peak:.3f}")


def time(model: str, extra: list[str]) -> None:
    for shape in MODELS[model][1]:
        plan, real = planned(model, shape), measured(model, 6, [shape])[shape]["seconds"]
        seconds, source = plan["step_seconds"], plan["step_seconds_source"]
        print(f"{model} {shape}: {seconds:.2f} ({source}) against {real:.2f} s, {seconds / real:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["memory", "time"])
    parser.add_argument("--only", default="", help="a part of a model's name")
    args, extra = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)
    for model in [model for model in MODELS if args.only in model]:
        {"memory": memory, "time": time}[args.benchmark](model, extra)


if __name__ == "__main__":
    main()
