"""A pool on loopback that can be hurt: its processes killed or frozen, its lines cut, its relay restarted."""

import contextlib
import math
import os
import random
import signal
import socket
import threading
import time
from pathlib import Path

from support.processes import free_port
from support.training import WHOLE_LOOP, order, train_together

KINDS = ("kill", "freeze", "cut", "flap", "relay restart", "late join")


class Line:
    """A loopback port that forwards to another. A cut drops all bytes in silence, and those connections for good."""

    def __init__(self, port, rate=math.inf):
        self._rate = rate
        self.seen = bytearray()
        self._target = port
        self._is_cut = False
        self._cuts = 0
        self._sockets = contextlib.ExitStack()
        self._server = self._sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.close()

    def cut(self):
        self._is_cut, self._cuts = True, self._cuts + 1

    def heal(self):
        self._is_cut = False

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._sockets.enter_context(self._server.accept()[0])
                if self._is_cut:
                    continue
                try:
                    far = self._sockets.enter_context(socket.create_connection(("127.0.0.1", self._target)))
                except ConnectionError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=(*ends, self._cuts), daemon=True).start()

    def _copy(self, source, target, cuts):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and cuts == self._cuts:
                self.seen.extend(data)
                target.sendall(data)
                time.sleep(len(data) / self._rate)
        if cuts == self._cuts:
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)


def endure(shell, kinds, seed, silence, sync="exact"):
    """Trains through these faults, each at a random moment. Returns the host and the epochs it ran."""
    from potluck.distributed.pool.invite import Invite

    chance, port, epochs = random.Random(seed), free_port(), 10 + 6 * len(kinds)
    shell.env["POTLUCK_TEST_SILENCE"] = str(silence)
    # Training is held to a crawl until the last fault is over.
    order(epochs=epochs, crawl=0.05, saves=True)
    relay = shell.potluck("relay", "--listen", f"127.0.0.1:{port}").wait_for("\n")
    host, text = shell.host("--relay", f"ws://127.0.0.1:{port}", "--sync", sync, "--no-progress", WHOLE_LOOP)
    joiners = []

    with contextlib.ExitStack() as lines:

        def add_joiner():
            line, invite = lines.enter_context(Line(port)), Invite.decode(text)
            own = Invite(f"ws://127.0.0.1:{line.port}", invite.fingerprint, invite.secret)
            joiners.append((shell.join(own.encode(), WHOLE_LOOP), line))

        def freeze(joiner, wait):
            os.killpg(joiner.popen.pid, signal.SIGSTOP)
            wait()
            os.killpg(joiner.popen.pid, signal.SIGCONT)

        def await_loss():
            host.wait_for("The others go on", losses + 1)
            Path("size").write_text("")

        add_joiner()
        lost_once = set()
        for kind in kinds:
            if not joiners:
                add_joiner()
            train_together(host, 1 + len(joiners))
            time.sleep(chance.uniform(0, 1.5))
            joiner, line = victim = chance.choice(joiners)
            losses = host.err.count("The others go on")
            if kind == "late join":
                add_joiner()
            elif kind == "relay restart":
                relay.kill()
                relay = shell.potluck("relay", "--listen", f"127.0.0.1:{port}").wait_for("\n")
            elif kind == "flap":
                for _ in range(3):
                    freeze(joiner, lambda: time.sleep(chance.uniform(0.1, silence / 4)))
                    time.sleep(chance.uniform(0.3, 0.6))
            elif kind == "freeze":
                freeze(joiner, await_loss)
            elif kind == "cut":
                line.cut()
                await_loss()
                line.heal()
            # A machine that is lost twice must wait long, so another takes its place.
            if kind == "kill" or (kind in ("freeze", "cut") and joiner in lost_once) or len(joiners) > 3:
                joiners.remove(victim)
                joiner.kill()
                await_loss()
            lost_once.update([joiner] if kind in ("freeze", "cut") else [])
        if not joiners:
            add_joiner()
        train_together(host, 1 + len(joiners))
        Path("go").touch()
        for machine in (host, *(joiner for joiner, _ in joiners)):
            machine.succeeds()
    return host, epochs
