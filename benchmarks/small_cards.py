"""Large models on small devices: `python benchmarks/small_cards.py NAME`, on an otherwise idle machine.

fit         real QLoRA steps from the TRL example under a memory cap, the checkpoint's size, and `plan` beside them
pipeline    SmolLM2 with LoRA on two ranks of one core each, against one such rank and torch's own pipelining
homes       the same on two machines. It takes the flags of benchmarks/pool.py that name them
eight-bits  SmolLM2's validation loss with 8-bit activations, against exact. It takes --train and --test
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from homes import Homes
from run import HERE, LAUNCH, TORCHRUN, in_turns

WORKLOADS, EXAMPLE = HERE / "workloads", HERE.parent / "examples" / "qlora_chat.py"
#: For each shape: the devices, each one's memory, and the flags.
WAYS = {
    "llama-3-8b": [(2, "4GiB", "--strategy split"), (1, "3GiB", "--stream-frozen")],
    "qwen2.5-1.5b": [(2, "2GiB", "--strategy split"), (1, "2GiB", "--stream-frozen")],
    "gemma-3-1b": [(2, "2GiB", "--strategy split"), (1, "2GiB", "--stream-frozen")],
}


def printed_by(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def fit(args: argparse.Namespace) -> None:
    for shape in [shape for shape in WAYS if args.only in shape]:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            printed_by(WORKLOADS / "random_base.py", shape, folder)
            for number, (devices, memory, flags) in enumerate(WAYS[shape]):
                out, launch = (
                    Path(folder, f"out{number}"),
                    ["launch", "--cpu", "--virtual", devices, "--memory", memory],
                )
                script = EXAMPLE, Path(folder, "chats.jsonl"), "--model", folder, "--steps", 2, "--out", out
                lines = printed_by("-m", "potluck", *launch, *flags.split(), WORKLOADS / "with_peak.py", *script)
                peak = max(json.loads(line)["peak"] for line in lines.splitlines() if line.startswith('{"peak"'))
                size = sum(path.stat().st_size for path in out.glob("checkpoint-*/*"))
                adapters = (out / "adapter_model.safetensors").stat().st_size
                job = "--batch 1 --length 256 --lora 16 --lora-all --dtype nf4 --trl"
                started, hardware = time.perf_counter(), f"{devices}xcpu:{memory}"
                plan = printed_by(
                    "-m", "potluck", "plan", folder, *job.split(), *flags.split(), "--hardware", hardware, "--json"
                )
                planned = json.loads(plan)["options"][0]["peak_tensor_bytes"]
                print(f"{shape} on {devices} x {memory}, {flags}: a peak of {peak >> 20} MiB.", end=" ")
                print(f"The checkpoint is {size / adapters:.2f} times the adapters (target: under 4).", end=" ")
                print(
                    f"plan says {planned / peak:.3f} of that (0.95 to 1.05), in {time.perf_counter() - started:.0f} s."
                )


def pipeline(args: argparse.Namespace) -> None:
    script, split = WORKLOADS / "lora_steps.py", [*LAUNCH, "--strategy", "split"]
    commands = {
        "one rank": [*LAUNCH[:-2], script, "potluck"],
        "split": [*split, script, "potluck"],
        "split, taking turns": [*split, "--pipeline", 1, script, "potluck"],
        "torch's Schedule1F1B": [*TORCHRUN, script, "torch"],
    }
    results = in_turns(args.rounds, commands)
    for name, mine in results.items():
        print(f"{name}: {mine['seconds']:.2f} s a step, {results['one rank']['seconds'] / mine['seconds']:.2f} times.")
    print("The target for split is 1.5 times.")


def homes(args: argparse.Namespace) -> None:
    both = Homes(args.first, args.second, args.relay, args.relay_address, args.first_address, args.interface)
    script = WORKLOADS / "lora_steps.py", "potluck"
    alone = json.loads(both.alone(script))["seconds"]
    for sync in ("exact", "compressed"):
        seconds = json.loads(both.pooled(script, ["--strategy", "split", "--sync", sync])[0])["seconds"]
        print(f"split, {sync}: {seconds:.2f} s a step against {alone:.2f}, {alone / seconds:.2f} times (target: 1.3).")
    if args.first_address:
        seconds = json.loads(both.stock([script[0], "torch"]))["seconds"]
        print(f"torch's Schedule1F1B, by a direct route: {seconds:.2f} s a step, {alone / seconds:.2f} times.")


def eight_bits(args: argparse.Namespace) -> None:
    script = (
        WORKLOADS / "language_model.py",
        args.train,
        args.test,
        "--seed",
        0,
        "--lora",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    exact, rounded = (
        float(printed_by(*LAUNCH[1:], "--strategy", "split", "--sync", sync, *script).rpartition("loss=")[2].split()[0])
        for sync in ("exact", "compressed")
    )
    print(f"The loss is {rounded} in 8 bits and {exact} exact: {rounded / exact - 1:+.2%} (target: within 1%).")


def main() -> None:
    benchmarks = {"fit": fit, "pipeline": pipeline, "homes": homes, "eight-bits": eight_bits}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--only", default="", help="a part of a shape's name")
    parser.add_argument("--folder", help="where the random models are written: 6 GB at most")
    parser.add_argument("--rounds", type=int, default=3)
    for flag in (
        "--first",
        "--second",
        "--relay",
        "--relay-address",
        "--first-address",
        "--interface",
        "--train",
        "--test",
    ):
        parser.add_argument(flag, default="")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    benchmarks[args.benchmark](args)


if __name__ == "__main__":
    main()
