"""What a change of members costs the others: `python benchmarks/members.py [CASE ...]`, on an idle machine.

  pauses     three machines, and a script that takes 10 s to load: a join, a goodbye and a death, under each --sync
  catch-up   BERT-base's shapes at a GPU's pace: two machines' speed while a third catches up, against before
  flapping   the others' speed while a machine is awake for 10 s and frozen for 12 s, again and again

The machines are real hosts and joiners on a link of 20 Mbit/s and 80 ms. The pace is simulated.
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
from homes import started
from slow_line import SlowLine

from potluck.distributed.pool.invite import Invite

WORKLOADS = Path(__file__).resolve().parent / "workloads"
RATE, ROUND_TRIP = 20e6 / 8, 0.08


class Pool:
    def __init__(self, stack: contextlib.ExitStack, script: tuple[object, ...], *options: object) -> None:
        """The script must print a line on rank 0 at each step."""
        self.steps: list[float] = []
        self.notes: list[tuple[float, str]] = []
        self._stack, self._script = stack, script
        command = "-m", "potluck", "host", "--no-share-files", "--no-progress", "--listen", "127.0.0.1:0", *options
        self._host = stack.enter_context(started("", *command, *script, stderr=subprocess.PIPE))
        invite = Invite.decode(self._host.stdout.readline().split()[2])
        line = SlowLine(int(invite.url.rpartition(":")[2]), RATE, ROUND_TRIP)
        self._invite = replace(invite, url=f"ws://127.0.0.1:{line.port}").encode()
        for work in (self._time_steps, self._keep_notes):
            threading.Thread(target=work, daemon=True).start()

    def join(self) -> psutil.Process:
        command = "-m", "potluck", "join", self._invite, *self._script
        return psutil.Process(self._stack.enter_context(started("", *command, stderr=subprocess.DEVNULL)).pid)

    def wait_for(self, text: str, since: float) -> float:
        """When the host said it."""
        self._wait_until(lambda: any(at > since and text in note for at, note in self.notes))
        return next(at for at, note in self.notes if at > since and text in note)

    def make_steps(self, count: int) -> None:
        goal = len(self.steps) + count
        self._wait_until(lambda: len(self.steps) >= goal)

    def gaps(self, since: float, until: float = float("inf")) -> list[float]:
        return [end - start for start, end in itertools.pairwise(self.steps) if since < end <= until]

    def speed(self, since: float, until: float) -> float:
        return len(self.gaps(since, until)) / (until - since)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._host.poll() is not None:
                sys.exit("the run ended")
            time.sleep(0.05)

    def _time_steps(self) -> None:
        for _ in self._host.stdout:
            self.steps.append(time.monotonic())

    def _keep_notes(self) -> None:
        for note in self._host.stderr:
            self.notes.append((time.monotonic(), note))
            print(note, end="", file=sys.stderr)


@contextlib.contextmanager
def pool_of(*arguments: object) -> Iterator[Pool]:
    with contextlib.ExitStack() as stack:
        yield Pool(stack, *arguments)


def whole(machine: psutil.Process) -> list[psutil.Process]:
    return [machine, *machine.children(recursive=True)]


def pauses() -> None:
    for sync in ("exact", "local"):
        with pool_of((WORKLOADS / "slow_to_load.py", 10), "--sync", sync) as pool:
            pool.join()
            pool.make_steps(40)
            figures = []
            for ending in ("a goodbye", "a death"):
                since, usual = time.monotonic(), median(pool.gaps(0)[-15:])
                third = pool.join()
                pool.wait_for("3 machine(s)", since)
                pool.make_steps(30)
                figures.append(f"a join {max(pool.gaps(since)) - usual:.2f} s")
                since = time.monotonic()
                for process in [third] if ending == "a goodbye" else whole(third):
                    process.terminate() if ending == "a goodbye" else process.kill()
                noticing = pool.wait_for("The others go on", since) - since
                pool.make_steps(30)
                figures.append(f"{ending} {max(pool.gaps(since)) - usual:.2f} s (noticed in {noticing:.2f} s)")
            print(f"{sync}: the longest pause at {', '.join(figures)}", flush=True)


def catch_up() -> None:
    with pool_of((WORKLOADS / "paced.py", "bert", 313 * 100, "print:1"), "--verbose") as pool:
        pool.join()
        pool.make_steps(200)
        since = time.monotonic()
        pool.make_steps(939)
        before, since = pool.speed(since, time.monotonic()), time.monotonic()
        pool.join()
        pool.wait_for("3 machine(s)", since)
        pool.make_steps(1)
        until = time.monotonic()
        print(
            f"{before:.1f} steps/s before, and {pool.speed(since, until) / before:.0%} of that in the "
            f"{until - since:.0f} s until the third trained. The longest pause was {max(pool.gaps(since)):.1f} s."
        )


def flapping() -> None:
    with pool_of((WORKLOADS / "slow_to_load.py", 0), "--sync", "exact", "--machines", 3) as pool:
        _, third = pool.join(), pool.join()
        pool.make_steps(20)
        since = time.monotonic()
        pool.make_steps(60)
        before, since = pool.speed(since, time.monotonic()), time.monotonic()
        for _ in range(7):
            time.sleep(10)
            for process in (frozen := whole(third)):
                process.suspend()
            time.sleep(12)
            for process in frozen:
                process.resume()
        print(f"the others kept {pool.speed(since, time.monotonic()) / before:.0%} of {before:.1f} steps/s.")


CASES = {"pauses": pauses, "catch-up": catch_up, "flapping": flapping}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(CASES):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in sys.argv[1:] or CASES:
            CASES[name]()
