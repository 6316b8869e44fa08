"""Hands this process's work to a fork of a process that has imported torch already. See fork_server.py.

This process stays as a proxy: it passes signals on, and ends as the fork ends.
"""

import contextlib
import json
import os
import signal
import socket
import sys

#: The folder of the servers' sockets, and which libraries this test's processes need.
FOLDER, LIBRARIES = "POTLUCK_TEST_SERVERS", "POTLUCK_TEST_LIBRARIES"
#: In a fork, its proxy's process group.
GROUP = "POTLUCK_TEST_GROUP"
WORKER = "from potluck.launcher.worker import main; main()"
_READ_AT_IMPORT = ("PYTHON", "LD_", "CUDA_", "HF_", "TRANSFORMERS_", "TORCH_", "TRITON_", "OMP_WAIT")


def surroundings():
    """What a fork cannot change. A process is handed over only if it has the server's."""
    variables = sorted([name, value] for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT))
    return [sys.executable, os.readlink("/proc/self/ns/net"), sorted(os.sched_getaffinity(0)), variables]


def _command():
    """The arguments to Python, if they will lead to an import of torch."""
    words = [word for word in sys.orig_argv[1:2] if word not in ("-P", "-u")] + sys.orig_argv[2:]
    is_script = bool(words) and words[0].endswith(".py") and "probe.py" not in words[0]
    uses_torch = words[:2] in (["-c", WORKER], ["-m", "torch.distributed.run"]) or words[:3] == [
        "-m",
        "potluck",
        "plan",
    ]
    return words if is_script or uses_torch else None


def hand_over():
    """It returns only if this process must do the work itself."""
    if not os.environ.get(FOLDER) or (command := _command()) is None or any(map(os.isatty, range(3))):
        return
    # Neighbouring ranks come from different servers, so that they hash strings differently, as real ones do.
    name = f"{os.environ.get(LIBRARIES, 'torch')}-{os.environ.get('RANK', '0').endswith(tuple('13579')):d}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(os.path.join(os.environ[FOLDER], name))
        request = [surroundings(), os.getpid(), command, os.getcwd(), dict(os.environ)]
        socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
        if not (fork := int(server.recv(64))):
            return

        def pass_on(number, _):
            with contextlib.suppress(ProcessLookupError):
                os.kill(fork, number)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, pass_on)
        status = int(server.recv(64) or 1)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def kill_this_machine():
    """From a worker: its launcher, its fellow workers and itself."""
    os.killpg(int(os.environ.get(GROUP, 0)), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)
