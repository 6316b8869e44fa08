"""What each machine sends a step as a pool grows, on loopback: `python benchmarks/traffic.py [MACHINES ...]`.

It counts the ciphertext at each joiner's connection, between two steps of a running pool, and checks exact sync's
weights against one process's.
"""

import contextlib
import json
import socket
import sys
import threading
from dataclasses import replace
from pathlib import Path

from homes import last_line, started

from potluck.distributed.pool.invite import Invite

WORKLOAD = Path(__file__).resolve().parent / "workloads" / "growing_pool.py"


def count_through(port: int, totals: list[int], sockets: contextlib.ExitStack) -> int:
    """A port that forwards to `port`, and adds the bytes that go there and that come back to `totals`."""
    server, lock = sockets.enter_context(socket.create_server(("127.0.0.1", 0))), threading.Lock()

    def copy(source: socket.socket, target: socket.socket, way: int) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                with lock:
                    totals[way] += len(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def serve() -> None:
        with contextlib.suppress(OSError):
            while True:
                near, far = server.accept()[0], socket.create_connection(("127.0.0.1", port))
                for way, ends in enumerate([(near, far), (far, near)]):
                    sockets.enter_context(ends[0])
                    threading.Thread(target=copy, args=(*ends, way), daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return server.getsockname()[1]


def measure(machines: int) -> None:
    options = "--no-share-files", "--no-progress", "--listen", "127.0.0.1:0", "--machines", machines
    totals = [0, 0]
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(started("", "-m", "potluck", "host", *options, WORKLOAD))
        invite = Invite.decode(host.stdout.readline().split()[2])
        port = count_through(int(invite.url.rpartition(":")[2]), totals, stack)
        join = "-m", "potluck", "join", replace(invite, url=f"ws://127.0.0.1:{port}").encode(), WORKLOAD
        joiners = [stack.enter_context(started("", *join)) for _ in range(machines - 1)]
        for line in host.stdout:
            if line.startswith("begin"):
                before = list(totals)
                continue
            result = json.loads(line)
            up, down = ((now - then) / result["steps"] / 1e6 for now, then in zip(totals, before, strict=True))
            print(
                f"{machines} machines, {result['sync']:10}: a joiner sends {up / len(joiners):.3f} MB a step and gets "
                f"{down / len(joiners):.3f}; the host sends {down:.3f} and gets {up:.3f}. "
                f"Loss {result['loss']:.4f} (one process: {result['plain_loss']:.4f}), "
                f"weights off by {result['off']:.1e}",
                flush=True,
            )
        for machine in (host, *joiners):
            last_line(machine)


if __name__ == "__main__":
    for count in sys.argv[1:] or (2, 4, 8):
        measure(int(count))
