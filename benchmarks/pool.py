"""A pool of two machines against one alone and against stock DDP. Run it on otherwise idle machines.

  speed      ALBERT's samples a second: alone, stock DDP, DDP with PowerSGD, and `--sync auto`
  waiting    the part of the time that MiniLM waits under `--sync local`
  unequal    ALBERT with one machine slowed to a third, against the sum of the two speeds
  accuracy   examples/finetune_text.py under each --sync, for each of --seeds; options after -- go to it
  language   distilgpt2's validation loss under each --sync; after -- come a training and a test CSV

The sync `alone` stands for one process, whose result is that of exact sync.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

from homes import Homes

HERE = Path(__file__).resolve().parent
STEPS = HERE / "workloads" / "pooled_steps.py"
ALBERT, MINILM = "albert/albert-base-v2", "sentence-transformers/all-MiniLM-L6-v2"


def speed_in(line: str) -> float:
    return json.loads(line)["samples"]


def speed(homes: Homes, args: argparse.Namespace) -> None:
    # Alone before and after, in case the machine's own speed drifts.
    alone = [speed_in(homes.plain([STEPS, "plain", ALBERT, 64, 2, 10]))]
    speeds = {"potluck": speed_in(homes.pooled([STEPS, "potluck", ALBERT, 64, 10, args.steps or 50])[0])}
    alone.append(speed_in(homes.plain([STEPS, "plain", ALBERT, 64, 2, 10])))
    speeds["ddp"] = speed_in(homes.stock([STEPS, "ddp", ALBERT, 64, 1, 1]))
    speeds["powersgd"] = speed_in(homes.stock([STEPS, "powersgd", ALBERT, 64, 3, 5]))
    for name, mine in {"alone": fmean(alone), **speeds}.items():
        print(f"{name:9} {mine:5.1f} samples/s ({mine / fmean(alone):.2f})")


def waiting(homes: Homes, args: argparse.Namespace) -> None:
    lines = homes.pooled([STEPS, "potluck", MINILM, 32, 0, args.steps or 626], ["--sync", "local"])
    print("waiting:", " and ".join(f"{json.loads(line)['waiting']:.1%}" for line in lines))


def unequal(homes: Homes, args: argparse.Namespace) -> None:
    slowed = "--speeds", 0.333
    fast = speed_in(homes.plain([STEPS, "plain", ALBERT, 64, 2, 10]))
    slow = speed_in(homes.alone([STEPS, "potluck", ALBERT, 64, 1, 3], slowed))
    both = speed_in(homes.pooled([STEPS, "potluck", ALBERT, 64, 16, args.steps or 30], (), slowed)[0])
    print(f"{fast:.1f} and {slow:.1f} samples/s alone, {both:.1f} pooled: {both / (fast + slow):.0%} of the sum")


def _compare(homes: Homes, args: argparse.Namespace, script: list[object]) -> None:
    for sync in args.sync:
        values = []
        for seed in args.seeds:
            command, start = [*script, *args.rest, "--seed", seed], time.monotonic()
            options = ["--precision", args.precision]
            if sync == "alone":
                line = homes.alone(command, options)
            else:
                line = homes.pooled(
                    command, [*options, "--sync", sync, *["--shares", args.shares] * bool(args.shares)]
                )[0]
            values.append(float(line.partition("=")[2]))
            print(f"{sync}, seed {seed}: {line.strip()}, {time.monotonic() - start:.0f} s", flush=True)
        print(f"{sync}: mean {fmean(values):.4f}", flush=True)


def accuracy(homes: Homes, args: argparse.Namespace) -> None:
    _compare(homes, args, [HERE.parent / "examples" / "finetune_text.py"])


def language(homes: Homes, args: argparse.Namespace) -> None:
    _compare(homes, args, [HERE / "workloads" / "language_model.py"])


def main() -> None:
    benchmarks = {f.__name__: f for f in (speed, waiting, unequal, accuracy, language)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for machine in ("--first", "--second", "--relay"):
        parser.add_argument(machine, default="", metavar="PREFIX")
    parser.add_argument("--relay-address", default="127.0.0.1:0")
    parser.add_argument("--first-address", default="127.0.0.1")
    parser.add_argument("--interface", default="lo")
    parser.add_argument("--sync", type=lambda text: text.split(","), default=["alone", "compressed", "local"])
    parser.add_argument("--seeds", type=lambda text: text.split(","), default=["0"])
    parser.add_argument("--precision", default="auto", help="for accuracy and language")
    parser.add_argument("--shares")
    parser.add_argument("--steps", type=int)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("rest", nargs="*")
    args = parser.parse_args()
    homes = Homes(args.first, args.second, args.relay, args.relay_address, args.first_address, args.interface)
    benchmarks[args.benchmark](homes, args)


if __name__ == "__main__":
    main()
