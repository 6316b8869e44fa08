"""`potluck.launch`, `host` and `join`, in real kernels and from plain Python."""

import contextlib
import re
import threading
from pathlib import Path

import psutil
import pytest
from support.processes import EXAMPLES, environment, posix_only

import potluck

HELLO = """
import potluck
greeting = "hello"
def hello(name):
    run = potluck.Run()
    print(greeting, name, "from", run.rank)
    return run.mean(run.rank)
"""
ENDLESS = """
import os, time, potluck
from scenarios.parts import *
def endless():
    run = potluck.Run()
    model, optimizer, loader = run.prepare(model := mlp(), sgd(model), batches(8, 4))
    for epoch in run.epochs(10**9):
        for batch in loader:
            run.backward(squared_error(model, batch))
            optimizer.step()
        if epoch == 1:
            run.print("training")
potluck.launch(endless, virtual=2, cpu=True, checkpoint_dir="saved", checkpoint_every=10**9)
"""


@pytest.fixture(autouse=True)
def as_in_other_tests(monkeypatch, tmp_path):
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))


class Kernel:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client

    def start(self, code):
        self._client.execute(code)
        self.output, self.error = "", None

    def read(self, until=None):
        """Up to some text, or else to the cell's end."""
        while until is None or until not in self.output:
            content = self._client.get_iopub_msg(timeout=120)["content"]
            self.output += content.get("text", "")
            self.error = content.get("ename", self.error)
            if content.get("execution_state") == "idle" and (self.output or self.error):
                assert until is None, self.output + str(self.error)
                break
        return self.output

    def answer(self, text):
        prompt = self._client.get_stdin_msg(timeout=120)["content"]["prompt"]
        self._client.input(text)
        return prompt


@contextlib.contextmanager
def kernel(folder="."):
    from jupyter_client.manager import start_new_kernel

    Path(folder).mkdir(exist_ok=True)
    manager, client = start_new_kernel(cwd=folder)
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.versions
def test_case_22_the_example_launches_twice_after_it_has_used_the_device():
    import nbformat
    from nbclient import NotebookClient

    notebook = NotebookClient(nbformat.read(EXAMPLES / "notebook.ipynb", 4), timeout=200).execute()
    cells = ["".join(each.get("text", "") for each in cell.get("outputs", [])) for cell in notebook.cells]
    launches = [text for text in cells if "rank 0 of 2" in text]
    assert [re.search(r"rank 1 of 2 took (\d+) steps", text)[1] for text in launches] == ["160", "192"]
    assert all(float(text.split("accuracy=")[1]) > 0.95 for text in launches)
    assert "precision auto" in launches[1]


@posix_only
def test_an_interrupt_saves_and_leaves_no_worker_and_then_two_kernels_pool(shell):
    with kernel() as host, kernel("guest") as guest:
        host.start(ENDLESS)
        host.read(until="training")
        host.manager.interrupt_kernel()
        assert "stopped on request, and saved step" in host.read()
        assert host.error == "KeyboardInterrupt"
        assert psutil.Process(host.manager.provisioner.pid).children(recursive=True) == []

        Path("private.txt").touch()
        host.start(f"{HELLO}\nprint('got', potluck.host(hello, ['you'], relay='{shell.relay()}', cpu=True))")
        call = re.search(r'potluck\.join\(".*"\)', host.read(until='")'))[0]
        guest.start(f"import potluck\nprint('got', {call})")
        assert "It can do all that you can" in guest.answer("y")
        assert guest.read().endswith("hello you from 1\ngot 0.5\n")
        assert host.read().endswith("hello you from 0\ngot 0.5\n")
        assert sorted(path.name for path in Path("guest").glob("*/*")) == ["function.pickle", "notebook_function.py"]


@pytest.mark.parametrize("workers_first", [False, pytest.param(True, marks=posix_only)])
def test_an_interrupt_saves_whoever_hears_it_first(shell, workers_first):
    """On Windows only the kernel hears it. Elsewhere the workers may have saved and be leaving by then."""
    interrupter = f"""
import _thread, os, psutil, signal, threading, time
def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.05)
def interrupt():
    wait_for("training")
    if {workers_first}:
        for worker in psutil.Process().children():
            worker.send_signal(signal.SIGINT)
        wait_for("leaving")
        time.sleep(0.3)
    _thread.interrupt_main()
threading.Thread(target=interrupt, daemon=True).start()
"""
    lingering = 'open("training", "w").close(); atexit.register(lambda: [open("leaving", "w"), time.sleep(1)])'
    script = shell.script(f"import atexit{interrupter}" + ENDLESS.replace('run.print("training")', lingering))
    assert "stopped on request, and saved step" in shell.python(script).fails().err


def test_a_cell_joins_a_commands_pool_with_its_own_function(shell, capsys):
    host, invite = shell.host(shell.script(f"{HELLO}\nhello('there')"))
    exec(HELLO, names := {"__name__": "__main__"})
    with pytest.raises(potluck.PotluckError, match="Add yes=True"):
        potluck.join(invite)
    assert potluck.join(invite, names["hello"], ["here"], cpu=True) == 0.5
    assert capsys.readouterr().out == "hello here from 1\n"
    host.succeeds()


def test_accelerates_notebook_launcher_and_a_failure(capsys):
    from potluck.accelerate import Accelerator, notebook_launcher

    def train(mark):
        accelerator = Accelerator()
        accelerator.print(mark, accelerator.num_processes, accelerator.mixed_precision)
        accelerator.wait_for_everyone()
        if accelerator.is_last_process:
            raise ValueError("a planted fault")

    with pytest.raises(potluck.PotluckError, match=r"(?s)rank 1 failed.*in train.*ValueError: a planted fault"):
        notebook_launcher(train, ["é"], num_processes=2, mixed_precision="bf16")
    assert capsys.readouterr().out == "é 2 bf16\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: potluck.launch("train.py"), "give the function itself"),
        (lambda: potluck.launch(print, 2), "give a tuple"),
        (lambda: potluck.launch(print, [threading.Lock()]), "inside the function"),
        (lambda: potluck.launch(print, virtuals=2), "virtuals is not a setting. Did you mean virtual?"),
        (lambda: potluck.launch(print, virtual=0), "^virtual is 0"),
        (lambda: potluck.launch(threading.Lock), "its result cannot be sent back"),
        (lambda: potluck.host(print, listen="127.0.0.1:0", relay="ws://127.0.0.1:1"), "give one of"),
        (lambda: potluck.join("hello"), "not an invite"),
    ],
)
def test_bad_calls_name_the_fix(call, message):
    with pytest.raises(potluck.PotluckError, match=message):
        call()
