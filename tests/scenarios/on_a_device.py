"""Each precision, sync method and strategy, and a resume, in fp32 against plain PyTorch on the same device."""

import faulthandler
import functools
import itertools
import sys
import traceback

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH, EPOCHS = 160, 3
_folders = (f"saved-{number}" for number in itertools.count())


class Killed(Exception):
    pass


def make(optimizer=None, device="cpu"):
    torch.manual_seed(0)
    x = torch.randn(61, 8)
    loader = DataLoader(TensorDataset(x, (x @ torch.randn(8, 2)).tanh()), 16)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh()) for _ in range(2)]
    model = nn.Sequential(nn.Linear(8, WIDTH), *blocks, nn.Linear(WIDTH, 2)).to(device)
    return model, (optimizer or functools.partial(torch.optim.SGD, lr=0.5, momentum=0.5))(model.parameters()), loader


def loss_of(output, y):
    """Small, so that fp16's first loss scale skips no step."""
    return nn.functional.mse_loss(output.float(), y) / 100


def flat(weights):
    return torch.cat([value.detach().cpu().flatten() for value in weights.values()])


def plainly(device, half=None, optimizer=None):
    model, optimizer, loader = make(optimizer, device)
    for _ in range(EPOCHS):
        for x, y in loader:
            with torch.autocast(device.type, half, enabled=half is not None):
                output = model(x.to(device))
            # A fixed loss scale, which keeps fp16's gradients in range.
            (loss_of(output, y.to(device)) * 2**16).backward()
            for parameter in model.parameters():
                parameter.grad /= 2**16
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
    return flat(model.state_dict())


def with_potluck(run, optimizer=None, stop=None, dtypes=None):
    model, optimizer, loader = run.prepare(*make(optimizer))
    if dtypes is not None:
        model[0].register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    for _ in run.epochs(EPOCHS):
        for x, y in loader:
            assert x.device == run.device
            with run.autocast():
                run.backward(loss_of(model(x), y))
            run.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
            if run.step == stop:
                raise Killed
    return flat(run.state_dict(model))


def assert_near(run, mine, plain, part):
    """Within this part of the way that training moved the weights, and the same on all ranks."""
    error = float((mine - plain).norm() / (plain - flat(make()[0].state_dict())).norm())
    assert error < part, error
    assert all(torch.equal(theirs, mine) for theirs in run.gather(mine[None]))


def precision(Run, name, part):
    run, dtypes = Run(precision=name, sync="exact"), set()
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(run.precision)
    mine = with_potluck(run, dtypes=dtypes)
    assert dtypes == {half or torch.float32}
    assert run.step == 12
    assert_near(run, mine, plainly(run.device, half), part)


def sync(Run, name, part, precision="fp32"):
    run = Run(sync=name, precision=precision)
    assert_near(run, with_potluck(run), plainly(run.device), part)


def strategy(Run, name, pipeline=None):
    run = Run(strategy=name, sync="exact", pipeline=pipeline)
    assert_near(run, with_potluck(run), plainly(run.device), 1e-3)


def resume(Run, name):
    options = {"strategy": name, "sync": "exact", "checkpoint_dir": next(_folders), "checkpoint_every": 1}
    adam = functools.partial(torch.optim.AdamW, lr=1e-3, eps=1e-6)
    with pytest.raises(Killed):
        with_potluck(Run(**options), adam, stop=7)
    run = Run(**options)
    assert run.step == 6
    assert_near(run, with_potluck(run, adam), plainly(run.device, optimizer=adam), 1e-3)


CASES = {
    "fp32": (precision, "fp32", 1e-3),
    "bf16": (precision, "bf16", 0.05),
    "fp16": (precision, "fp16", 0.01),
    "auto precision": (precision, "auto", 0.05),
    "compressed": (sync, "compressed", 0.05),
    "compressed inside autocast": (sync, "compressed", 0.05, "fp16"),
    "local": (sync, "local", 0.5),
    "local inside autocast": (sync, "local", 0.5, "fp16"),
    "auto sync": (sync, "auto", 0.5),
    "shard": (strategy, "shard"),
    "split": (strategy, "split"),
    "pipelined split": (strategy, "split", 2),
    "resume": (resume, "replicate"),
    "resume under shard": (resume, "shard"),
    "resume under split": (resume, "split"),
}


def is_played(name, device):
    """FSDP needs CUDA's kind of streams, which these two lack."""
    return "shard" not in name or device not in ("fake", "mps")


def main(device):
    import potluck

    if device == "fake":
        from support import fake_device

        fake_device.install()
    faulthandler.enable()
    run, failures = potluck.Run(), {}
    assert run.device.type == device
    for name, (case, *arguments) in CASES.items():
        if is_played(name, device):
            try:
                failures[name] = case(functools.partial(potluck.Run, progress=False), *arguments)
            except Exception:
                failures[name] = traceback.format_exc()
                print(name, failures[name], file=sys.stderr)
    torch.save(failures, f"rank{run.rank}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
