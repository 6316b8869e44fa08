import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("support")

from support.processes import Shell  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell


@pytest.fixture(autouse=True)
def alone_on_the_cpu(tmp_path, monkeypatch):
    """A Run made inside a test finds no potluck.toml and no accelerator."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr("potluck.hardware.devices._has_idle_gpu", lambda: False)
