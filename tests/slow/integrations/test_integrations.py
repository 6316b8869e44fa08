"""The examples for other libraries, and what importing Potluck leaves alone."""

import re

import pytest
from support.processes import EXAMPLES

LIBRARIES = ("accelerate", "keras", "lightning", "pytorch_lightning", "tensorflow", "transformers")


def figures(process):
    return [float(value) for value in re.findall(r"\b(?:loss|accuracy)=(\d\.\d+)", process.succeeds().out)]


@pytest.mark.parametrize("name", ["trainer_text", "lightning_module", "keras_fit"])
@pytest.mark.versions
def test_an_example_matches_one_process_and_learns_through_a_relay(shell, name):
    script = EXAMPLES / f"{name}.py"
    shell.preloads({"trainer_text": "transformers", "lightning_module": "lightning"}.get(name, "torch"))
    alone = figures(shell.python(script))
    assert alone[1] > 0.95
    assert figures(shell.potluck("launch", "--cpu", "--virtual", 2, script)) == pytest.approx(alone, abs=3e-6)
    host, invite = shell.host("--relay", shell.relay(), script)
    shell.elsewhere("guest").join(invite, "--yes").succeeds()
    assert figures(host)[1] > 0.95


def test_the_accelerate_example_learns_without_accelerate(shell):
    shell.script("raise ModuleNotFoundError(name='accelerate')", "accelerate.py")
    assert figures(shell.python(EXAMPLES / "accelerate_loop.py", env={"PYTHONPATH": "."}))[0] > 0.95


@pytest.mark.fresh
def test_no_library_is_imported_and_a_missing_one_gets_its_install_command(shell):
    source = f"""
        import importlib, sys, potluck
        potluck.launch, potluck.host, potluck.join
        assert "torch" not in sys.modules
        potluck.Run
        import potluck.accelerate
        assert not sys.modules.keys() & {LIBRARIES}
        sys.modules.update(dict.fromkeys({LIBRARIES}))
        for name in ("transformers", "lightning", "keras"):
            try:
                importlib.import_module(f"potluck.{{name}}")
            except ImportError as error:
                print(str(error).partition("Run: ")[2])
    """
    commands = shell.python(shell.script(source)).succeeds().out.splitlines()
    assert commands == ["pip install transformers accelerate", "pip install lightning", "pip install keras tensorflow"]
