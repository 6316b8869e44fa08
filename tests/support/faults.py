"""A pool on loopback that can be hurt: its processes killed or frozen, its lines cut, its relay restarted."""

import contextlib
import os
import random
import signal
import socket
import threading
import time
from pathlib import Path

from support.processes import free_port, wait_until
from support.training import TRAINEE, order, steps_in

KINDS = ("kill", "freeze", "cut", "relay restart", "late join")


class Line:
    """A loopback port that forwards to another. A cut drops all bytes in silence, and those connections for good."""

    def __init__(self, port):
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
        if cuts == self._cuts:
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)


def endure(shell, kinds, seed, silence):
    """Trains with exact sync through these faults, each at a random moment. Returns the host and the epochs it ran."""
    from potluck.distributed.pool.invite import Invite

    chance, port, epochs = random.Random(seed), free_port(), 8 * len(kinds)
    shell.env["POTLUCK_TEST_SILENCE"] = str(silence)
    # Training is held to a crawl until the last fault is over.
    order(epochs=epochs, crawl=0.1)
    relay = shell.potluck("relay", "--listen", f"127.0.0.1:{port}").wait_for("\n")
    host, text = shell.host("--relay", f"ws://127.0.0.1:{port}", "--sync", "exact", "--no-progress", TRAINEE)
    joiners = []

    with contextlib.ExitStack() as lines:

        def add_joiner():
            line, invite = lines.enter_context(Line(port)), Invite.decode(text)
            own = Invite(f"ws://127.0.0.1:{line.port}", invite.fingerprint, invite.secret)
            joiners.append((shell.join(own.encode(), TRAINEE), line))

        def train_together():
            steps = len(steps_in(host))
            size = str(1 + len(joiners))
            wait_until(lambda: host.popen.poll() is not None or (len(steps_in(host)) > steps and _read("size") == size))
            assert host.popen.poll() is None, host.err

        add_joiner()
        for kind in kinds:
            if not joiners:
                add_joiner()
            train_together()
            time.sleep(chance.uniform(0, 0.2))
            joiner, line = victim = chance.choice(joiners)
            losses = host.err.count("The others go on")
            if kind == "late join":
                add_joiner()
            elif kind == "relay restart":
                relay.kill()
                relay = shell.potluck("relay", "--listen", f"127.0.0.1:{port}").wait_for("\n")
            elif kind == "kill":
                joiners.remove(victim)
                joiner.kill()
                host.wait_for("The others go on", losses + 1)
            else:
                os.killpg(joiner.popen.pid, signal.SIGSTOP) if kind == "freeze" else line.cut()
                host.wait_for("The others go on", losses + 1)
                Path("size").write_text("")
                os.killpg(joiner.popen.pid, signal.SIGCONT) if kind == "freeze" else line.heal()
        train_together()
        Path("go").touch()
        for machine in (host, *(joiner for joiner, _ in joiners)):
            machine.succeeds()
    return host, epochs


def _read(name):
    return Path(name).read_text() if os.path.exists(name) else ""
