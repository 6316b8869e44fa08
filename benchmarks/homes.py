"""Runs a script on one machine or two. A machine is a command prefix, such as "ip netns exec home-a taskset -c 0"."""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Words = Sequence[object]


@contextlib.contextmanager
def started(
    machine: str, *arguments: object, stderr: object = None, **variables: str
) -> Iterator[subprocess.Popen[str]]:
    command = [*shlex.split(machine), sys.executable, *map(str, arguments)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "-1", **variables}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


def last_line(process: subprocess.Popen[str]) -> str:
    line = ""
    for line in process.stdout:
        print(line, end="", file=sys.stderr, flush=True)
    # Stock DDP now and then aborts as it exits, when the figure has been printed.
    if process.wait() and ("potluck" in process.args or not line):
        sys.exit("the run failed")
    return line


@dataclass(frozen=True)
class Homes:
    first: str
    second: str
    relay: str
    relay_address: str
    #: For stock DDP, which needs a direct route: the first home's address, and both homes' network interface.
    first_address: str
    interface: str

    def alone(self, script: Words, options: Words = ()) -> str:
        with started(self.first, "-m", "potluck", "launch", *options, *script) as process:
            return last_line(process)

    def plain(self, script: Words) -> str:
        with started(self.first, *script) as process:
            return last_line(process)

    def pooled(self, script: Words, options: Words = (), joiner_options: Words = ()) -> tuple[str, str]:
        """Each machine's last line."""
        with started(self.relay, "-m", "potluck", "relay", "--listen", self.relay_address) as relay:
            where = "--no-share-files", "--relay", relay.stdout.readline().split()[-1]
            with started(self.first, "-m", "potluck", "host", *where, *options, *script) as host:
                invite = host.stdout.readline().split()[2]
                with started(self.second, "-m", "potluck", "join", invite, *joiner_options, *script) as joiner:
                    return last_line(host), last_line(joiner)

    def stock(self, script: Words) -> str:
        world = {"WORLD_SIZE": "2", "MASTER_ADDR": self.first_address, "MASTER_PORT": "29511"}
        with (
            started(self.first, *script, RANK="0", GLOO_SOCKET_IFNAME=self.interface, **world) as first,
            started(self.second, *script, RANK="1", GLOO_SOCKET_IFNAME=self.interface, **world) as second,
        ):
            return [last_line(first), last_line(second)][0]
