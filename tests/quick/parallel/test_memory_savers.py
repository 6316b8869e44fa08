"""The fused loss, and that each memory saver saves memory. Peaks are counted by torch's own profiler."""

import importlib.util
import itertools
import sys
import types
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version
from scenarios.dividing import llama
from scenarios.parts import batches, mlp, sgd, squared_error
from support.peak import peak_of
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import potluck
from potluck.parallel.memory import loss as losses


def operands(dtype=torch.float64, rows=(3, 50), features=8, classes=301):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(*rows, features), torch.randn(classes, features), torch.randn(classes)
    target = torch.randint(classes, rows).masked_fill(torch.rand(rows) < 0.3, -100)
    return *(tensor.to(dtype).requires_grad_() for tensor in (hidden, weight, bias)), target


def plain(hidden, weight, target, bias=None, **options):
    return functional.cross_entropy(functional.linear(hidden, weight, bias).flatten(0, -2), target.flatten(), **options)


def with_gradients(loss, *inputs):
    return loss, torch.autograd.grad(3 * loss, inputs)


@pytest.mark.parametrize("torch_can", sorted({losses._torch_can(), False}))
@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"label_smoothing": 0.1}])
def test_the_fused_loss_and_its_gradients_are_the_plain_ones(monkeypatch, torch_can, options):
    monkeypatch.setattr(losses, "_torch_can", lambda: torch_can)
    monkeypatch.setattr(losses, "_VALUES_AT_A_TIME", 1)
    *inputs, target = hidden, weight, bias, _ = operands()
    fused, expected = (f(hidden, weight, target, bias, **options) for f in (potluck.linear_cross_entropy, plain))
    torch.testing.assert_close(with_gradients(fused, *inputs), with_gradients(expected, *inputs), atol=1e-11, rtol=0)


def test_the_fused_loss_follows_autocast():
    hidden, weight, _, target = operands(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        fused, expected = (f(hidden, weight, target) for f in (potluck.linear_cross_entropy, plain))
    assert fused.item() == pytest.approx(expected.item(), rel=1e-5)
    assert fused.item() != pytest.approx(plain(hidden, weight, target).item(), rel=1e-5)
    torch.testing.assert_close(*(with_gradients(f, hidden, weight) for f in (fused, expected)), atol=1e-2, rtol=0)


def test_a_half_precision_loss_casts_the_head_once_each_way(monkeypatch):
    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            casts.extend([func] * (func is torch.ops.aten._to_copy.default and args[0].numel() == weight.numel()))
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(losses, "_VALUES_AT_A_TIME", 1)
    casts, (hidden, weight, bias, target) = [], operands(torch.float32, rows=(640,))
    with Casts():
        losses.by_recomputing(hidden.bfloat16(), weight, target, bias, -100, 0.0).backward()
    assert len(casts) == 2
    assert losses.rows_at_a_time(128_000, on_gpu=True) > 2 * losses.rows_at_a_time(128_000, on_gpu=False)


def test_the_recomputed_loss_has_second_derivatives():
    *inputs, target = operands(rows=(5,), features=2, classes=3)
    assert torch.autograd.gradgradcheck(lambda h, w, b: losses.by_recomputing(h, w, target, b, -100, 0.1), inputs)


def test_a_kernel_that_makes_its_gradients_as_liger_does(monkeypatch):
    """It makes none for the head unless `hidden` wants one, and scales them in place."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, weight):
            with torch.enable_grad():
                inputs = [part.detach().requires_grad_() for part in (hidden, weight)]
                total = plain(*inputs, target, reduction="sum")
            context.gradients = torch.autograd.grad(total, inputs) if hidden.requires_grad else (None, None)
            return total.detach()

        @staticmethod
        def backward(context, gradient):
            return tuple(part if part is None else part.mul_(gradient).clone() for part in context.gradients)

    liger = types.SimpleNamespace(liger_fused_linear_cross_entropy=lambda *args, **_: Kernel.apply(*args[:2]))
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", liger)
    hidden, weight, _, target = operands(torch.float32, rows=(40,))
    expected = torch.autograd.grad(plain(hidden, weight, target, reduction="sum") / 7, weight)
    for given in (hidden, hidden.detach()):
        loss = checkpoint(losses.with_triton, given, weight, target, None, -100, 0.0, use_reentrant=False) / 7
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(loss, weight, retain_graph=True), expected)


def test_shapes_that_do_not_fit_are_named():
    hidden, weight, _, target = operands()
    with pytest.raises(potluck.PotluckError, match=r"hidden \[3, 50, 8\], weight \[8, 301\]"):
        potluck.linear_cross_entropy(hidden, weight.T, target)


@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs the triton extra, which is 1 GB")
def test_the_triton_kernel_under_its_interpreter(shell):
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("this Triton's interpreter fails with this NumPy")
    source = """
        import torch
        from quick.parallel.test_memory_savers import losses, operands, plain, with_gradients

        *inputs, target = hidden, weight, bias, _ = operands(torch.float32, rows=(40,))
        for smoothing in (0.0, 0.1):
            fused = losses.with_triton(hidden, weight, target, bias, -100, smoothing)
            expected = plain(hidden, weight, target, bias, reduction="sum", label_smoothing=smoothing)
            torch.testing.assert_close(*(with_gradients(f, *inputs) for f in (fused, expected)), atol=1e-4, rtol=1e-5)
        for inputs in (inputs, inputs[1:], inputs[:1]):
            given = [part if any(part is one for one in inputs) else part.detach() for part in (hidden, weight, bias)]
            fused = losses.with_triton(*given[:2], target, given[2], -100, 0.0) / 7
            expected = torch.autograd.grad(plain(hidden, weight, target, bias, reduction="sum") / 7, inputs)
            for _ in range(2):
                gradients = torch.autograd.grad(fused, inputs, retain_graph=True)
                torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-5)
    """
    shell.python(shell.script(source), env={"TRITON_INTERPRET": "1"}).succeeds()


def peak_of_training(model, length=64, optimizer=torch.optim.SGD, **settings):
    run = potluck.Run(**settings)
    loader = DataLoader(torch.ones(8, length, dtype=torch.long), 8)
    model, optimizer, loader = run.prepare(model, optimizer(model.parameters()), loader)

    def train():
        for ids in loader:
            run.backward(model(ids, labels=ids).loss)
            optimizer.step()
            optimizer.zero_grad()

    return peak_of(train)


@pytest.mark.parametrize(
    ("vocabulary", "saver", "part"),
    [
        (40, {"activation_checkpointing": True}, 0.5),
        (40, {"micro_batches": 4}, 0.3),
        (9000, {"fused_loss": True}, 0.25),
    ],
)
def test_a_saver_lowers_the_peak(monkeypatch, vocabulary, saver, part):
    monkeypatch.setattr(losses, "_VALUES_AT_A_TIME", 1)
    assert peak_of_training(llama(vocabulary), **saver) < part * peak_of_training(llama(vocabulary))


def test_logits_that_were_put_off_act_like_real_ones(capsys):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 5)).double()
    x, y = torch.randn(2, 6, 4).double(), torch.randint(5, (2, 6))
    rows = [
        lambda z: (z[:, 1:].contiguous().view(-1, 5), y[:, 1:].flatten()),
        lambda z: (z[..., :-1, :].flatten(0, 1), y[:, :-1].flatten()),
        lambda z: (z[y > 1], y[y > 1]),
        lambda z: (z[:, -1], y[:, -1]),
    ]
    columns = [lambda z: (z[..., :3].reshape(-1, 3), y.flatten() % 3), lambda z: (z.transpose(1, 2).mul_(2), y)]
    expected = [functional.cross_entropy(*use(model(x))) for use in rows + columns]
    run = potluck.Run(fused_loss=True)
    model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters()))
    for use, value in zip(itertools.chain(rows, columns), expected, strict=True):
        torch.testing.assert_close(functional.cross_entropy(*use(model(x))), value)
        assert ("saves nothing here" in capsys.readouterr().err) == (use in columns)
    late = model(x)
    optimizer.step()
    with pytest.raises(potluck.PotluckError, match=r"Read them before optimizer\.step"):
        late.argmax()


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"activation_checkpointing": True}, "is not applied to Sequential: it has no blocks"),
        ({"micro_batches": 2}, "BatchNorm normalises each piece apart"),
        ({"strategy": "shard"}, "Add devices to divide it"),
    ],
)
def test_a_request_that_cannot_help_is_explained(capsys, settings, note):
    potluck.Run(**settings).prepare(mlp(nn.BatchNorm1d(6)))
    assert note in capsys.readouterr().err


def test_saves_between_micro_batches_reach_each_folder_once(tmp_path):
    run, model = potluck.Run(micro_batches=3), mlp()
    model, optimizer, loader = run.prepare(model, sgd(model), batches(6, 6))
    for batch in loader:
        run.backward(squared_error(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        if run.step == 0:
            run.save(tmp_path / "first")
            run.save(tmp_path / "second")
    run.save(tmp_path / "after")
    saved = {folder.name: sorted(entry.name for entry in folder.iterdir()) for folder in tmp_path.iterdir()}
    assert saved == dict.fromkeys(["first", "second", "after"], saved["after"])
