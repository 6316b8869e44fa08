"""Which versions of other libraries are accepted."""

import sys
import tomllib
import types

import pytest
from support.processes import TESTS

from potluck.utils.optional import OLDEST, require


def test_the_floors_are_those_that_are_declared():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    declared = {
        line for lines in (project["dependencies"], *project["optional-dependencies"].values()) for line in lines
    }
    assert {line for line in declared if ">" in line and line.partition(">")[0] in OLDEST} == {
        f"{name}>={major}.{minor}" for name, (major, minor) in OLDEST.items()
    }


@pytest.mark.parametrize(
    ("module", "installed", "lowest"),
    [
        ("transformers", "4.57.1", "transformers>=5.15"),
        ("transformers", "5.9.0", "transformers>=5.15"),
        ("pytorch_lightning", "2.5.5", "pytorch_lightning>=2.6"),
        ("lightning.pytorch", "2.5.5", "lightning>=2.6"),
        ("torch", "2.8.0+cu128", "torch>=2.9"),
        ("transformers", "5.15.0.dev0", None),
        ("keras", "99.0", None),
    ],
)
def test_only_a_version_that_is_too_old_is_refused(monkeypatch, module, installed, lowest):
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(__version__=installed))
    if lowest is None:
        assert require(module, "it", "").__version__ == installed
    else:
        with pytest.raises(ImportError, match=f'pip install --upgrade "{lowest}"'):
            require(module, "it", "")
