"""The manual's snippets run."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from support.manual import blocks
from support.processes import EXAMPLES, TESTS, free_port

from potluck import cli

SNIPPETS = TESTS / "scenarios" / "snippets.py"
#: A command with one of these needs a download or more GPUs' worth of processes than it shows. Other tests cover it.
ONLY_PARSED = ("meta-llama", "finetune_", "qlora_", "--replicas")


def commands_in(block):
    lines = (line.removeprefix("$ ") for line in block.code.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("potluck ")]


TRAIN, *PYTHON = blocks("python")
SHELL = [block for block in blocks("sh", "console") if commands_in(block)]


def run_blocks(start, chosen, name):
    Path(name).write_text(json.dumps(chosen))
    return start(SNIPPETS, Path(name).absolute())


def test_python_blocks(shell):
    def having(*words):
        return [block for block in PYTHON if any(word in block.code for word in words)]

    (host,), (join,), on_two = having("potluck.host("), having("potluck.join("), having("placement")
    alone = [block for block in PYTHON if block not in (host, join, *on_two)]
    assert run_blocks(shell.python, alone, "alone.json").succeeds().out.count("ran ") == len(alone)
    run_blocks(lambda *script: shell.potluck("launch", "--virtual", 2, *script), on_two, "two.json").succeeds()
    hosting = run_blocks(shell.python, [[host.place, host.code.replace("ws://RELAY:8765", shell.relay())]], "host.json")
    invite = hosting.wait_for('")').out.split('"')[1]
    agreed = join.code.replace('"INVITE"', f'"{invite}", yes=True')
    run_blocks(shell.python, [[join.place, agreed]], "join.json").succeeds()
    hosting.succeeds()


@pytest.mark.parametrize("block", SHELL, ids=[block.place for block in SHELL])
def test_commands(shell, block):
    """With the README's train.py, and with loopback for every address."""
    Path("train.py").write_text(TRAIN.code)
    address, waiting, invite = f"127.0.0.1:{free_port()}", [], None
    for words in commands_in(block):
        command = typer.main.get_command(cli.app).commands[words[0]]
        command.make_context(words[0], words[1:])
        if any(mark in word for mark in ONLY_PARSED for word in words):
            continue
        words = [address if re.fullmatch(r"(0\.0\.0\.0|node0):\d+", word) else word for word in words]
        words = [word.replace("examples/", f"{EXAMPLES}/") for word in words]
        if words[0] == "host" and "--listen" not in words:
            words[1:1] = "--listen", address
        if words[0] == "join":
            if invite is None:
                host, invite = shell.host("train.py")
                waiting.append(host)
            words = ["join", "--yes", invite, *words[2:]]
        started = shell.potluck(*words)
        waiting.append(started)
        if words[0] == "host":
            invite = started.wait_for("potluck join ").out.split()[2]
        elif "--node-rank 0" not in " ".join(words):
            while waiting:
                waiting.pop().succeeds()
        if words[0] == "launch" and words[-1] == "train.py" and not waiting and "--nodes" not in words:
            assert float(started.out.split()[-1]) < 0.2
    assert not waiting
