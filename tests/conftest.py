import contextlib
import os
import sys

import hypothesis
import pytest
import torch
from fork_client import FOLDER

pytest.register_assert_rewrite("support")
# bitsandbytes looks on the Hub for a CPU kernel as it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"

from support import fake_device  # noqa: E402
from support.processes import Shell, fork_servers, needs_fake_device  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)

#: These spend most of their time waiting for timeouts and slowed links.
MOSTLY_IDLE = ("tests/slow/launcher/", "tests/slow/distributed/", "tests/slow/parallel/test_local_runs.py")


def pytest_configure(config):
    """xdist's workers inherit the variable. Set it to nothing, and every process starts afresh."""
    if sys.platform == "linux" and FOLDER not in os.environ:
        servers = contextlib.ExitStack()
        os.environ[FOLDER] = servers.enter_context(fork_servers())
        config.add_cleanup(servers.close)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    idle = [item for item in items if item.nodeid.startswith(MOSTLY_IDLE)]
    # With two workers, one takes all of those, so that the other keeps the cores busy meanwhile.
    if getattr(config, "workerinput", {}).get("workercount") == 2 and len(idle) < len(items) / 4:
        for item in idle:
            item.add_marker(pytest.mark.xdist_group("mostly idle"))
    for item in items:
        if item.nodeid.startswith("tests/quick/"):
            item.add_marker(pytest.mark.versions)
        if "fake" in item.name and not fake_device.IS_POSSIBLE:
            item.add_marker(needs_fake_device)


@pytest.fixture
def shell(tmp_path, request):
    with Shell(tmp_path) as shell:
        if request.node.get_closest_marker("fresh"):
            shell.starts_fresh()
        if marker := request.node.get_closest_marker("preloads"):
            shell.preloads(*marker.args)
        yield shell


@pytest.fixture(autouse=True)
def alone_on_the_cpu(tmp_path, monkeypatch):
    """A Run made inside a test finds no potluck.toml and no accelerator."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr("potluck.hardware.devices._has_idle_gpu", lambda: False)
