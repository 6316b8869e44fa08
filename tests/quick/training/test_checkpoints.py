"""Checkpoints in one process: the format, and everything that can go wrong with a folder."""

import collections
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from scenarios import resuming
from scenarios.parts import batches, fit, mlp, sgd, squared_error
from support.processes import TESTS, posix_only
from torch import nn
from torch.utils.data import DataLoader

import potluck


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def saved(*states, folder="saved"):
    run = potluck.Run()
    holder = run.prepare(Holder())
    for holder.state in states:
        run.save(folder)
    return sorted(Path(folder).iterdir())


def loaded(folder="saved"):
    run = potluck.Run()
    holder = run.prepare(Holder())
    run.load(folder)
    return holder.state


def test_any_plain_state_comes_back_the_same():
    grid = torch.arange(6.0).view(2, 3)
    plain = {
        (1, "a"): [None, True, 2**100, -0.1, float("inf"), "é", b"\0\xff", {3}, Path("x"), torch.float16],
        "counter": collections.Counter({2: 3}),
        "window": collections.deque([1, 2], maxlen=4),
        "numpy": np.float32(0.5),
        "tensor": "a key that looks like a kind",
    }
    tensors = [grid, grid.T, grid[1], grid[:0], grid.bfloat16(), grid > 2, grid.to(torch.complex128), grid.to_sparse()]
    saved([plain, tensors, np.arange(3, dtype=">u2")])
    back = loaded()
    assert back[0] == plain
    assert list(map(type, back[0].values())) == list(map(type, plain.values()))
    torch.testing.assert_close(back[1], tensors, atol=0, rtol=0)
    assert back[2].tolist() == [0, 1, 2]


def test_a_checkpoint_is_json_and_safetensors():
    run, model = potluck.Run(), mlp()
    run.prepare(torch.compile(model, backend="eager"))
    run.save("saved")
    (folder,) = Path("saved").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.json", "state.json", "tensors.safetensors"]
    weights = safetensors.torch.load_file(folder / "tensors.safetensors")
    assert torch.equal(weights["model 0/state/0.weight"], model[0].weight)
    other, twin = potluck.Run(), mlp()
    twin[0] = torch.compile(twin[0], backend="eager")
    other.prepare(twin)
    other.load(folder)
    torch.testing.assert_close(other.state_dict(twin), model.state_dict())


def test_format_1_still_resumes():
    """The folder was written by the first release, six steps into this script. Never write it again."""
    shutil.copytree(TESTS / "formats" / "1", "saved")
    weights, steps, _ = resuming.script(potluck.Run(), resuming.shuffled, dropout=0)
    resumed, resumed_steps, backwards = resuming.script(
        potluck.Run(), resuming.shuffled, seed=1, load="saved", dropout=0
    )
    assert (resumed_steps, backwards) == (steps, steps - 6)
    # Another kind of CPU rounds differently.
    torch.testing.assert_close(resumed, weights, atol=1e-4, rtol=0)


def test_format_1_still_resumes_in_the_middle_of_a_step():
    """Written by commit 7922331, with two of a step's three batches accumulated. Never write it again."""
    shutil.copytree(TESTS / "formats" / "1-mid-accumulation", "saved")
    weights, steps, backwards = resuming.script(potluck.Run(accumulate=3), resuming.shuffled, dropout=0)
    resumed, *counts = resuming.script(potluck.Run(accumulate=3), resuming.shuffled, seed=1, load="saved", dropout=0)
    assert counts == [steps, backwards - 6]
    torch.testing.assert_close(resumed, weights, atol=1e-4, rtol=0)


def test_code_is_refused_at_prepare_and_named():
    with pytest.raises(potluck.PotluckError, match="cannot save object 0/rule: it is a function"):
        potluck.Run(checkpoint_dir="saved").prepare(Holder({"rule": lambda: 0}))


def test_the_last_few_are_kept_and_other_files_are_left_alone():
    Path("saved").mkdir()
    Path("saved/notes.txt").touch()
    names = [path.name for path in saved(1, 2, 3, 4, 5)]
    assert names == ["000003-step0", "000004-step0", "000005-step0", "notes.txt"]
    assert (loaded(), loaded("saved/000003-step0")) == (5, 3)


@pytest.mark.parametrize("name", ["manifest.json", "state.json", "tensors.safetensors"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_a_damaged_newest_is_named_and_the_one_before_is_used(name, harm, capsys):
    file = saved(1, 2)[-1] / name
    raw = bytearray(file.read_bytes())
    raw[-20] ^= 1
    file.unlink() if harm == "remove" else file.write_bytes(raw if harm == "flip" else raw[:50])
    assert loaded() == 1
    assert f"{file.parent.name} is damaged" in capsys.readouterr().err


def test_damaged_ones_do_not_push_out_sound_ones():
    for folder in saved(1, 2, 3)[1:]:
        (folder / "state.json").write_text("")
    run = potluck.Run(checkpoint_dir="saved", checkpoint_keep=2)
    run.prepare(Holder())
    run.save("saved")
    assert loaded("saved/000001-step0") == 1


def test_a_run_never_starts_over_in_silence():
    (saved(1)[0] / "state.json").unlink()
    with pytest.raises(potluck.PotluckError, match="No sound checkpoint"):
        potluck.Run(checkpoint_dir="saved")
    with pytest.raises(potluck.PotluckError, match="holds no checkpoint"):
        loaded("absent")


def test_a_newer_format_is_refused():
    manifest = saved(1, 2)[-1] / "manifest.json"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(potluck.PotluckError, match=r"newer format 99.*Upgrade"):
        loaded()


def test_another_model_or_optimizer_is_refused_before_anything_changes():
    fit(potluck.Run(checkpoint_dir="saved"), mlp(), batches(8, 4))
    with pytest.raises(potluck.PotluckError, match=r"another model: 0.weight is \[6, 4\] there and \[3, 4\] here"):
        potluck.Run(checkpoint_dir="saved").prepare(nn.Sequential(nn.Linear(4, 3)))
    run, model = potluck.Run(), mlp()
    before = run.state_dict(run.prepare(model, torch.optim.Adam(model.parameters()))[0])
    with pytest.raises(potluck.PotluckError, match="another optimizer: it holds SGD, not Adam"):
        run.load("saved")
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert run.step == 0


def train(run, epochs, size=4, stop=None):
    """The samples seen. `epochs` makes the epoch numbers."""
    model, seen = nn.Linear(1, 1), []
    model, optimizer, loader = run.prepare(model, sgd(model), DataLoader(range(12), size, shuffle=True))
    for _ in epochs():
        for x in loader:
            run.backward(model(x[:, None] / 100).mean())
            optimizer.step()
            optimizer.zero_grad()
            seen += x.tolist()
            if run.step == stop:
                return seen
    return seen


def test_range_saves_but_cannot_resume():
    train(potluck.Run(checkpoint_dir="saved"), lambda: range(2))
    with pytest.raises(potluck.PotluckError, match=r"resumes in epoch 2.*run\.epochs"):
        train(potluck.Run(checkpoint_dir="saved"), lambda: range(3))
    run = potluck.Run(checkpoint_dir="saved")
    assert list(run.epochs(3)) == list(run.epochs(3)) == [2]
    assert len(train(run, lambda: run.epochs(3))) == 12


@pytest.mark.parametrize("by_range", [False, True])
def test_a_save_after_leaving_the_loop_and_a_new_batch_size(by_range):
    first, second = potluck.Run(), potluck.Run()
    before = train(first, lambda: range(2) if by_range else first.epochs(2), stop=4)
    first.save("saved")
    second.load("saved")
    after = train(second, lambda: second.epochs(2), size=3)
    assert sorted(before[12:] + after) == list(range(12))


def test_persistent_workers_resume_bit_equal():
    for stop in (6, "epoch"):
        resuming.check(potluck.Run, resuming.persistent_workers, stop)


def test_the_loss_scale_is_saved():
    stepped = []
    for _ in range(2):
        run = potluck.Run(precision="fp16-forced", checkpoint_dir="saved")
        model = run.prepare(nn.Linear(1, 1))
        for _ in range(2):
            run.backward(model(torch.ones(1, 1)).sum() * 4)
            stepped.append(run.stepped)
        run.save("saved")
    assert stepped == [False, False, False, True]


def test_what_would_be_lost_is_said(capsys):
    run, model = potluck.Run(), mlp()
    model, optimizer = run.prepare(model, sgd(model))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    run.backward(squared_error(model, next(iter(batches(4, 4)))))
    run.save("saved")
    notes = capsys.readouterr().err
    assert "before optimizer.step()" in notes
    assert "scheduler is not in the checkpoint" in notes


@posix_only
def test_50_kills_while_saving_lose_nothing(shell):
    """Each child is forked from one process, so torch is imported once."""
    source = """
        import os, random, signal, time, torch, potluck, potluck.training.run
        from pathlib import Path
        torch.set_num_threads(1)
        random.seed(0)

        def start():
            run = potluck.Run(checkpoint_dir="saved", checkpoint_keep=1)
            return run, run.prepare(torch.nn.ParameterList([torch.zeros(300_000)]).requires_grad_(False))[0]

        caught_midway = 0
        for _ in range(50):
            read, write = os.pipe()
            if not (child := os.fork()):
                run, values = start()
                while True:
                    values += 1
                    run.save("saved")
                    os.write(write, b"%8d" % values[0])
            os.close(write)
            with open(read, "rb") as pipe:
                finished = pipe.read(8)
                time.sleep(random.uniform(0, 0.04))
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
                finished = int((finished + pipe.read())[-8:])
            caught_midway += any(Path("saved").glob(".*"))
            values = start()[1]
            assert values.min() == values.max() and values[0] - finished in (0, 1)
        print(caught_midway)
    """
    process = shell.python(shell.script(source)).succeeds()
    assert int(process.out) > 10
    assert "damaged" not in process.err


@pytest.fixture(params=["a small file system", "a file size limit"])
def fill_disk(request):
    """Gives the folder `disk`, and a function after which nothing large fits in it."""
    os.mkdir("disk")
    disk = os.path.abspath("disk")
    if request.param == "a file size limit":
        resource = pytest.importorskip("resource")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return
    if sys.platform != "linux" or subprocess.call(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]):
        pytest.skip("cannot mount a file system")
    yield lambda: Path(disk, "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 200_000))
    subprocess.check_call(["umount", "--lazy", disk])


def test_a_full_disk_loses_nothing(fill_disk, capsys):
    run = potluck.Run(checkpoint_dir="disk/saved", checkpoint_keep=1)
    holder = run.prepare(Holder(torch.zeros(200_000)))
    run.save("disk/saved")
    fill_disk()
    holder.state += 1
    with pytest.raises(potluck.PotluckError, match=r"could not save.*untouched"):
        run.save("disk/saved")
    assert len(train(run, lambda: run.epochs(2))) == 24
    assert capsys.readouterr().err.count("Training goes on") == 2
    assert os.listdir("disk/saved") == ["000001-step0"]
    assert not loaded("disk/saved").any()


class SavesItsScales(torch.nn.Linear):
    """As bitsandbytes' Linear4bit does, with no way to load them."""

    scale = 2.0

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.absmax"] = torch.tensor([self.scale])


def quantised(library, seed):
    torch.manual_seed(seed)
    if library == "stand-in":
        base = SavesItsScales(64, 64).requires_grad_(False)
        base.scale += seed
    else:
        base = pytest.importorskip(library).nn.Linear4bit(64, 64, quant_type="nf4").requires_grad_(False).to("cpu")
    return torch.nn.Sequential(torch.nn.Linear(4, 64), base, torch.nn.Linear(64, 2))


@pytest.mark.parametrize("library", ["stand-in", "bitsandbytes"])
def test_a_4_bit_model_resumes_on_the_same_base_only(library):
    unbroken = fit(potluck.Run(), quantised(library, 0), batches(8, 4))
    fit(potluck.Run(checkpoint_dir="saved"), quantised(library, 0), batches(8, 4), epochs=1)
    with pytest.raises(
        potluck.PotluckError, match=r"(other values for 1\.weight|1\.weight had other).*same base model"
    ):
        potluck.Run(checkpoint_dir="saved").prepare(quantised(library, 1))
    resumed = fit(potluck.Run(checkpoint_dir="saved"), quantised(library, 0), batches(8, 4))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
