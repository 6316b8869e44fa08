"""`potluck.accelerate` against the real Accelerate."""

import gc
import json
import logging
import os
import pickle
import weakref
from importlib.metadata import version
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from scenarios import accelerate_own, accelerate_style
from scenarios.parts import batches, mlp, sgd, squared_error
from support.processes import Shell, free_port, needs_fake_device, posix_only
from torch import nn
from torch.utils.data import BatchSampler

from potluck import PotluckError
from potluck import accelerate as ours
from potluck.accelerate import Accelerator, ProjectConfiguration
from potluck.integrations.accelerate.batching import BatchingRules, LastBatch

STYLE = accelerate_style.__file__


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The folder in which the same scripts have run on 2 ranks, under each import."""
    with Shell(tmp_path_factory.mktemp("accelerate")) as shell:
        address = "--master-addr", "127.0.0.1", "--master-port", free_port()
        shell.python("-m", "torch.distributed.run", "--nproc-per-node", 2, *address, STYLE, "accelerate").succeeds()
        shell.potluck("launch", "--cpu", "--num_processes", 2, STYLE, "potluck.accelerate").succeeds()
        # The real one under Potluck's launcher, this time.
        shell.potluck("launch", "--virtual", 2, STYLE, "accelerate", "resuming_from_the_other_library").succeeds()
    return shell.folder


@pytest.mark.xdist_group("both imports")
@pytest.mark.parametrize("name", accelerate_style.SCRIPTS)
@pytest.mark.versions
def test_a_script_gives_the_same_under_both_imports(both, name):
    if name == "saving_and_resuming" and Version(version("accelerate")) < Version("1.16"):
        pytest.skip("this Accelerate's own skip_first_batches forgets the epoch")
    for rank in range(2):
        theirs, mine = (torch.load(both / f"{library}-{rank}.pt") for library in ("accelerate", "potluck.accelerate"))
        torch.testing.assert_close(mine[name], theirs[name], atol=1e-12, rtol=0)


@pytest.mark.xdist_group("both imports")
def test_each_library_resumes_from_the_others_checkpoint(both, shell):
    (shell.folder / "by-accelerate").symlink_to(both / "by-accelerate")
    name, command = "resuming_from_the_other_library", (STYLE, "potluck.accelerate")
    host, invite = shell.host("--relay", shell.relay(), "--sync", "exact", *command, name)
    shell.elsewhere("guest").join(invite, *command, name).succeeds()
    host.succeeds()
    for rank, folder in enumerate([".", "guest"]):
        expected = torch.load(both / f"accelerate-{rank}.pt")["saving_and_resuming"][0]
        for file in (both / f"accelerate-chosen-{rank}.pt", Path(folder, f"potluck.accelerate-chosen-{rank}.pt")):
            torch.testing.assert_close(torch.load(file)[name], expected, atol=1e-12, rtol=0)


def test_accelerates_own_test_scripts(shell):
    shell.potluck("launch", "--cpu", "--virtual", 2, accelerate_own.__file__).succeeds()
    for rank in range(2):
        results = json.loads(Path(f"own-{rank}.json").read_text())
        assert len(results) >= 30
        assert {name: result for name, result in results.items() if result != "passed"} == {}
    shell.python(accelerate_own.__file__, accelerate_own.FOR_ONE_PROCESS).succeeds()
    assert json.loads(Path("own-0.json").read_text()) == {accelerate_own.FOR_ONE_PROCESS: "passed"}


@given(st.integers(0, 40), st.integers(1, 5), st.integers(2, 4), st.booleans(), st.booleans(), st.booleans())
def test_turns_are_accelerates(samples, size, ranks, drop_last, splits, is_even):
    from accelerate.data_loader import BatchSamplerShard

    sampler = BatchSampler(range(samples), size * (ranks if splits else 1), drop_last)
    rules = BatchingRules(
        ranks, sampler.batch_size, drop_last, splits, LastBatch.REPEAT if is_even else LastBatch.UNEVEN
    )
    turns = list(rules.global_batches(sampler))
    for rank in range(ranks):
        theirs = BatchSamplerShard(sampler, ranks, rank, splits, is_even)
        mine = [turn.samples[sum(turn.sizes[:rank]) :][: turn.sizes[rank]] for turn in turns if turn.sizes[rank]]
        assert mine == (list(theirs) if len(sampler) else [])
        assert rules.count(len(sampler), rank) == len(theirs)


ON_THE_FAKE_DEVICE = """
import sys, torch
from potluck.accelerate import Accelerator
from accelerate.logging import get_logger
from accelerate import skip_first_batches
from accelerate.utils import gather_object, set_seed
from scenarios.parts import *
from support import fake_device
fake_device.install()
accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
assert gather_object([accelerator.process_index]) == [0, 1]
get_logger(__name__).warning("one line")
set_seed(0, device_specific=True)
model = mlp()
model, optimizer, loader = accelerator.prepare(model, sgd(model), batches(32, 4))
assert list(skip_first_batches(loader, 3).batch_sampler) == [[24 + 4 * accelerator.process_index + n for n in range(4)]]
skipped = []
for number, batch in enumerate(loader):
    with accelerator.accumulate(model):
        is_spike = number == 0 and not accelerator.is_main_process
        accelerator.backward(squared_error(model, batch) * (1e9 if is_spike else 1e-2))
        optimizer.step()
        optimizer.zero_grad()
    skipped += [accelerator.optimizer_step_was_skipped] * accelerator.sync_gradients
weights = {key: value.cpu() for key, value in accelerator.get_state_dict(model).items()}
accelerator.save([weights, skipped, len(batch[0]), accelerator.scaler.get_scale()], "out.pt")
"""


@needs_fake_device
def test_fp16_on_an_accelerator_with_shares_beside_imports_from_the_real_one(shell):
    script = shell.script(ON_THE_FAKE_DEVICE)
    assert shell.potluck("launch", "--virtual", 2, "--shares", "3,1", script).succeeds().err.count("one line") == 1
    weights, skipped, share, scale = torch.load("out.pt")
    assert (skipped, share, scale) == ([True, False], 6, 2**15)
    torch.manual_seed(0)
    optimizer = sgd(model := mlp())
    (squared_error(model, list(batches(32, 16))[1]) * 1e-2).backward()
    optimizer.step()
    torch.testing.assert_close(weights, model.state_dict(), atol=3e-6, rtol=0)


def test_accelerate_launchs_variables_are_heard(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "3")
    accelerator = Accelerator()
    assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 3)
    assert Accelerator(mixed_precision="no").mixed_precision == "no"


@posix_only
def test_a_check_and_a_lost_machine_are_explained(shell):
    script = shell.script("""
        from potluck.accelerate import Accelerator
        from scenarios.parts import *
        accelerator = Accelerator()
        model, loader = accelerator.prepare(mlp(), batches(8, 2))
        while True:
            for batch in loader:
                accelerator.backward(squared_error(model, batch))
            accelerator.print("training")
    """)
    assert "follows only a loop that uses potluck.Run" in shell.potluck("check", "--cpu", script).error()
    host, invite = shell.host("--sync", "exact", script)
    joiner = shell.join(invite, script)
    host.wait_for("training")
    joiner.press_ctrl_c()
    assert "Start again from its last save_state" in host.error()


def test_anything_else_names_the_alternative():
    with pytest.raises(ImportError, match=r"no DeepSpeedPlugin\. Instead, .*--strategy shard"):
        from potluck.accelerate import DeepSpeedPlugin  # noqa: F401
    with pytest.raises(ImportError, match=r"import it from accelerate\.utils itself"):
        from potluck.accelerate.utils import is_xpu_available  # noqa: F401
    assert not hasattr(ours, "init_empty_weights")
    with pytest.raises(AttributeError, match=r"torch\.profiler"):
        Accelerator().profile()
    import accelerate

    for options, message in [
        ({"fsdp_plugin": object()}, "--strategy shard"),
        ({"mixed_precision": "fp8"}, "Use bf16"),
        ({"mixed_precision": "pf16"}, "Did you mean"),
        ({"gradient_accumulation_steps": 0}, "1 or more"),
        ({"log_with": "aim"}, "GeneralTracker"),
        ({"log_with": "tensorboard"}, "Pass project_dir"),
        ({"kwargs_handlers": [accelerate.GradScalerKwargs()]}, "no GradScalerKwargs"),
        ({"kwargs_handlers": [accelerate.DistributedDataParallelKwargs(comm_hook="fp16")]}, "--sync compressed"),
        ({"dataloader_config": accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)}, "skip_first"),
    ]:
        with pytest.raises(PotluckError, match=message):
            Accelerator(**options)
    Accelerator(kwargs_handlers=[accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)])


def tied():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))
    model[2].weight = model[0].weight
    return model


def test_a_saved_model_opens_in_accelerate_whatever_was_there_before():
    import accelerate

    accelerator = Accelerator(mixed_precision="bf16")
    for size, names in (("1KB", 3), ("1GB", 1)):
        accelerator.save_model(model := accelerator.prepare(tied()), "model", max_shard_size=size)
        assert len(os.listdir("model")) == names
        accelerate.load_checkpoint_in_model(other := tied(), "model")
        torch.testing.assert_close(other.state_dict(), model.state_dict())
    assert model(torch.tensor([1])).dtype == torch.float32
    assert not torch.equal(model(torch.tensor([1])), other(torch.tensor([1])))
    assert torch.equal(torch.export.export(model, (word := torch.tensor([1]),)).module()(word), model(word))
    for plain in (pickle.loads(pickle.dumps(model)), accelerator.unwrap_model(model, keep_fp32_wrapper=False)):
        assert torch.equal(plain(torch.tensor([1])), other(torch.tensor([1])))


def test_numbered_checkpoints_hooks_and_a_kill_at_any_point_of_a_save(monkeypatch):
    project = ProjectConfiguration("project", automatic_checkpoint_naming=True, total_limit=2)
    accelerator, model = Accelerator(project_config=project), tied()
    model, optimizer = accelerator.prepare(model, sgd(model))
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: Path(folder, "note").touch())

    def become(number):
        optimizer.param_groups[0]["lr"] = number
        nn.init.constant_(model[0].weight, number)

    def loaded(*folder):
        accelerator.load_state(*folder)
        return optimizer.param_groups[0]["lr"], model[2].weight[0, 0].item()

    for number in range(11):
        become(number)
        accelerator.save_state()
    assert sorted(os.listdir("project/checkpoints")) == ["checkpoint_10", "checkpoint_9"]
    assert Path("project/checkpoints/checkpoint_9/note").exists()
    Path("project/checkpoints/checkpoint_11").mkdir()
    assert loaded() == (10, 10)

    project.automatic_checkpoint_naming, outcomes = False, set()
    for name, survives in [("rename", 0), *(("replace", count) for count in range(4))]:
        become(1)
        accelerator.save_state("same")
        become(2)
        plain, left = getattr(Path, name), iter(range(survives))

        def dying(*arguments, plain=plain, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return plain(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, name, dying)
            accelerator.save_state("same")
        outcomes.add(loaded("same"))
    assert outcomes == {(1, 1), (2, 2)}
    assert "2.weight" not in safetensors.torch.load_file("same/model.safetensors")
    with pytest.raises(PotluckError, match="holds no checkpoint"):
        accelerator.load_state("absent")
    accelerator.prepare(sgd(model))
    with pytest.raises(PotluckError, match=r"has no optimizer_1\.bin"):
        accelerator.load_state("same")


def test_trackers_and_the_logger(caplog):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Mine(ours.tracking.GeneralTracker):
        name, lines = "mine", ()

        @ours.tracking.on_main_process
        def log(self, values, step=None, **options):
            self.lines += ((values, step, options),)

    Path("potluck.toml").write_text('log_to = "log.jsonl"')
    accelerator = Accelerator(log_with=["tensorboard", Mine()], project_dir="logs")
    accelerator.init_trackers("trial", {"lr": 0.1, "sizes": [1, 2]})
    accelerator.log({"loss": torch.tensor(0.5)}, 3, {"mine": {"flush": True}})
    assert accelerator.get_tracker("mine").lines == (({"loss": 0.5}, 3, {"flush": True}),)
    assert accelerator.get_tracker("tensorboard", unwrap=True).log_dir == os.path.join("logs", "trial")
    accelerator.end_training()
    assert [(e.step, e.value) for e in EventAccumulator("logs/trial").Reload().Scalars("loss")] == [(3, 0.5)]
    assert json.loads(Path("log.jsonl").read_text()) == {"step": 3, "loss": 0.5}
    with caplog.at_level(logging.INFO):
        ours.logging.get_logger("trial").info("a %s", "line", main_process_only=False)
    assert [(record.message, record.filename) for record in caplog.records[-1:]] == [("a line", "test_accelerate.py")]


def test_weights_and_biases_and_mlflow(shell):
    script = shell.script("""
        import mlflow
        from potluck.accelerate import Accelerator
        accelerator = Accelerator(log_with="all")
        accelerator.init_trackers("trial", {"lr": 0.1}, {"wandb": {"name": "first"}, "mlflow": {"run_name": "first"}})
        accelerator.log({"loss": 0.5, "stage": "warm"}, step=3)
        theirs, run = (accelerator.get_tracker(name, unwrap=True) for name in ("wandb", "mlflow"))
        assert (theirs.project, theirs.name, theirs.config["lr"], theirs.step) == ("trial", "first", 0.1, 3)
        accelerator.end_training()
        data = mlflow.get_run(run.info.run_id).data
        assert (data.params, data.metrics, data.tags["stage"]) == ({"lr": "0.1"}, {"loss": 0.5}, "warm")
    """)
    quiet = {
        "WANDB_MODE": "offline",
        "WANDB_CACHE_DIR": "cache",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    shell.python(script, env=quiet | {"MLFLOW_TRACKING_URI": "sqlite:///runs.db"}).succeeds()


def test_free_memory_lets_go():
    accelerator, model = Accelerator(mixed_precision="fp16-forced"), mlp()
    model, optimizer = accelerator.prepare(model, sgd(model))
    accelerator.backward(model(torch.ones(4)).sum())
    weight = weakref.ref(model[0].weight)
    model, optimizer = accelerator.free_memory(model, optimizer)
    gc.collect()
    assert weight() is None


def test_skipping_batches_of_a_plain_loader():
    rest = ours.skip_first_batches(batches(10, 4), 2)
    assert len(rest) == 1
    torch.testing.assert_close(list(rest), list(batches(10, 4))[2:])
