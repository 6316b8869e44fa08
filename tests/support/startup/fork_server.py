"""Imports torch once, and forks for each worker or script that a test starts. Imports were most of the tests' time.

A fork is a real process, with its client's arguments, folder, variables and standard streams, and it has imported
nothing of Potluck. A monitor between the two passes on a kill, a suspension and the exit status.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import time
import types

from fork_client import GROUP, surroundings

_TORCH = ["torch", "torch._dynamo", "numpy.random", "torch.distributed.fsdp", "safetensors.torch", "psutil", "filelock"]
_TRANSFORMERS = ["transformers.trainer", "transformers.modeling_layers", "transformers.integrations.bitsandbytes"]
PRELOADED = {
    "torch": _TORCH,
    "transformers": [*_TORCH, *_TRANSFORMERS, "peft", "datasets"],
    "lightning": [*_TORCH, "lightning.pytorch"],
}


def serve(descriptor, libraries):
    """It returns only in a fork, with the code to run and its globals."""
    listener, own = socket.socket(fileno=descriptor), surroundings()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Standard input closes when the tests end.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        message, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
        theirs, *request = json.loads(message or "[null]")
        if theirs == own:
            _preload(libraries)
            if not os.fork():
                listener.close()
                return _start(client, streams, *request)
        elif message:
            client.send(b"0")
        client.close()
        for stream in streams:
            os.close(stream)
    os._exit(0)


def _preload(libraries):
    if "torch" not in sys.modules:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for name in PRELOADED[libraries]:
            importlib.import_module(name)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        gc.freeze()


def _start(client, streams, proxy, command, folder, variables):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    fork = os.fork()
    for number, stream in enumerate(streams):
        if not fork:
            os.dup2(stream, number)
        os.close(stream)
    if fork:
        try:
            _monitor(client, fork, proxy)
        finally:
            os._exit(0)
    client.close()
    os.setsid()
    variables[GROUP] = str(os.getpgid(proxy))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # What a new process would have settled at import.
    torch = sys.modules["torch"]
    torch.default_generator.seed()
    sys.modules["numpy"].random.seed()
    if threads := variables.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    if lightning := sys.modules.get("lightning.pytorch"):
        lightning.utilities.rank_zero_only.rank = int(variables.get("RANK", 0))
    return _program(command)


def _program(command):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if command[0] == "-c":
        sys.argv = ["-c", *command[2:]]
        return command[1], vars(main)
    if command[0] == "-m":
        sys.argv = ["-m", *command[2:]]
        sys.path.insert(0, os.getcwd())
        return f"run({command[1]!r})", {"run": runpy._run_module_as_main}
    sys.argv, main.__file__ = command, os.path.abspath(command[0])
    sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
    with open(command[0], "rb") as file:
        return compile(file.read(), main.__file__, "exec"), vars(main)


def _monitor(client, fork, proxy):
    ended, both, are_stopped = os.pidfd_open(fork), (fork, proxy), False
    try:
        client.send(str(fork).encode())
        while not (ready := select.select([client, ended], [], [], 0.05)[0]):
            if any(_is_stopped(process) != are_stopped for process in both):
                are_stopped = not are_stopped
                for process in both:
                    os.kill(process, signal.SIGSTOP if are_stopped else signal.SIGCONT)
                time.sleep(0.2)
        if client not in ready:
            client.send(str(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])).encode())
            os.kill(proxy, signal.SIGCONT)
            return
    except OSError:
        pass
    # The proxy was killed.
    signal.pidfd_send_signal(ended, signal.SIGKILL)
    os.waitpid(fork, 0)


def _is_stopped(process):
    with open(f"/proc/{process}/stat") as file:
        return file.read().rpartition(") ")[2][0] == "T"
