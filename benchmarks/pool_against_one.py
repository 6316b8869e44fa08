"""Times examples/finetune_text.py on a pool of two machines, then on the first of them alone.

Each machine is a command prefix, such as "ip netns exec home-a taskset -c 0". Wall time runs from the start of the
command to its exit, so it includes loading, joining, evaluation and saving. Options after -- go to the example.
"""

import argparse
import contextlib
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

POTLUCK = [sys.executable, "-m", "potluck"]
EXAMPLE = str(Path(__file__).resolve().parent.parent / "examples" / "finetune_text.py")


@contextlib.contextmanager
def started(machine: str, *arguments: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen([*shlex.split(machine), *POTLUCK, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def accuracy_from(process: subprocess.Popen[str]) -> float:
    line = ""
    for line in process.stdout:
        print(line, end="", file=sys.stderr, flush=True)
    if process.wait():
        sys.exit("the run failed")
    return float(line.removeprefix("accuracy="))


def in_a_pool(args: argparse.Namespace, script: list[str]) -> tuple[float, float]:
    with started(args.relay_machine, "relay", "--listen", args.relay_address) as relay:
        url = relay.stdout.readline().split()[-1]
        start = time.monotonic()
        options = "--relay", url, "--sync", args.sync, "--precision", args.precision
        with started(args.host, "host", *options, *script) as host:
            invite = host.stdout.readline().split()[2]
            with started(args.joiner, "join", invite, *script) as joiner:
                accuracy = accuracy_from(host)
                if joiner.wait():
                    sys.exit("the joiner failed")
        return accuracy, time.monotonic() - start


def alone(args: argparse.Namespace, script: list[str]) -> tuple[float, float]:
    start = time.monotonic()
    with started(args.host, "launch", "--precision", args.precision, *script) as process:
        return accuracy_from(process), time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for machine in ("--host", "--joiner", "--relay-machine"):
        parser.add_argument(machine, default="", metavar="PREFIX")
    parser.add_argument("--relay-address", default="127.0.0.1:0")
    parser.add_argument("--sync", default="compressed")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("example_options", nargs="+")
    args = parser.parse_args()
    seconds = []
    for name, measure in (("pool", in_a_pool), ("alone", alone)):
        with tempfile.TemporaryDirectory() as out:
            accuracy, elapsed = measure(args, [EXAMPLE, "--out", out, *args.example_options])
        seconds.append(elapsed)
        print(f"{name}: accuracy {accuracy:.2%}, {elapsed:.0f} s", flush=True)
    print(f"the pool took {seconds[0] / seconds[1]:.2f} of the time")


if __name__ == "__main__":
    main()
