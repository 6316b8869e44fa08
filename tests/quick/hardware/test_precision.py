import copy
import inspect
import io

import pytest
import torch
from scenarios.parts import batches, mlp, sgd, squared_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import potluck
from potluck.hardware.emulation import ProductsInFp32
from potluck.hardware.precision import DeviceFacts, choose

T4 = DeviceFacts("cuda", "Tesla T4", (7, 5))
GTX_1650 = DeviceFacts("cuda", "NVIDIA GeForce GTX 1650", (7, 5))
CPU = DeviceFacts("cpu", "the CPU")


@pytest.mark.parametrize(
    ("device", "bf16", "fp16", "auto"),
    [
        (DeviceFacts("cuda", "NVIDIA A100", (8, 0)), "bf16", "fp16", "bf16"),
        (T4, "fp16", "fp16", "fp16"),
        (GTX_1650, "fp32", "fp32", "fp32"),
        (DeviceFacts("cuda", "NVIDIA GeForce GTX 1080", (6, 1)), "fp32", "fp32", "fp32"),
        (DeviceFacts("rocm", "MI210", architecture="gfx90a"), "bf16", "fp16", "bf16"),
        (DeviceFacts("rocm", "RX 6800", architecture="gfx1030"), "fp16", "fp16", "fp16"),
        (DeviceFacts("mps", "the Apple GPU", native_fp16=True), "fp16", "fp16", "fp16"),
        (DeviceFacts("xpu", "Arc A770", native_bf16=True, native_fp16=True), "bf16", "fp16", "bf16"),
        (DeviceFacts("cpu", "the CPU", native_bf16=True), "bf16", "bf16", "bf16"),
        (CPU, "bf16", "fp32", "fp32"),
    ],
)
def test_each_device_runs_the_nearest_safe_choice(device, bf16, fp16, auto):
    for requested, expected in {"bf16": bf16, "fp16": fp16, "auto": auto, "fp32": "fp32"}.items():
        choice = choose(requested, device)
        assert choice.precision == expected
        if expected != requested:
            assert expected in choice.note
            assert device.name in choice.note
            assert "\n" not in choice.note
    assert choose("fp16-forced", device).precision == "fp16"


def test_notes_give_the_reason():
    assert "only emulates bf16" in choose("bf16", T4).note
    assert "NaN" in choose("fp16", GTX_1650).note
    assert "cannot use the machine's GPU" in choose("fp16", DeviceFacts("cpu", "the CPU", idle_gpu=True)).note


def test_fp16_on_a_cpu_is_explained_in_one_line(capsys):
    run = potluck.Run(precision="fp16")
    (line,) = capsys.readouterr().err.splitlines()
    assert run.precision in ("bf16", "fp32")
    assert f"running {run.precision} instead of fp16 on the CPU" in line


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16-forced", torch.float16)])
def test_a_prepared_model_computes_in_half_and_answers_in_fp32(precision, dtype):
    run, inside = potluck.Run(precision=precision), []
    model = run.prepare(mlp())
    model[0].register_forward_hook(lambda module, inputs, output: inside.append(output.dtype))
    assert model(torch.ones(1, 4)).dtype == model[0].weight.dtype == torch.float32
    with run.autocast():
        model[0](torch.ones(1, 4))
    assert inside == [dtype, dtype]
    with torch.inference_mode():
        assert model(torch.ones(1, 4)).dtype == torch.float32


def test_a_prepared_model_still_copies_pickles_and_shows_its_signature():
    model = potluck.Run(precision="bf16").prepare(mlp())
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    twin, x = copy.deepcopy(model), torch.ones(1, 4)
    assert torch.equal(twin(x), model(x))
    nn.init.zeros_(twin[2].weight)
    assert not torch.equal(twin(x), model(x))
    torch.save(model, file := io.BytesIO())
    assert b"potluck" not in file.getvalue()
    torch.testing.assert_close(
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("prepared_first", [False, True])
def test_a_compiled_model_trains_in_half(prepared_first):
    run, plain = potluck.Run(precision="fp16-forced"), mlp()
    model = run.prepare(torch.compile(run.prepare(plain) if prepared_first else plain, backend="aot_eager"))
    output = model(torch.ones(2, 4))
    assert torch.equal(output, output.half().float())
    run.backward(model(torch.ones(2, 4)).mean() * 0.1)
    assert plain[2].bias.grad.tolist() == pytest.approx([0.05, 0.05], rel=0.01)


def test_loss_scaling_rescues_gradients_too_small_for_fp16():
    run = potluck.Run(precision="fp16-forced")
    model = run.prepare(nn.Linear(1, 1))
    run.backward(model(torch.ones(1, 1)).sum() * 1e-8)
    assert model.weight.grad.item() == pytest.approx(1e-8, rel=0.01)
    assert torch.tensor(1e-8).half() == 0


def test_the_scale_falls_until_a_step_fits():
    run = potluck.Run(precision="fp16-forced")
    model, stepped = run.prepare(nn.Linear(1, 1)), []
    for _ in range(5):
        model.zero_grad()
        run.backward(model(torch.ones(1, 1)).sum() * 4)
        stepped.append(run.stepped)
    assert stepped == [False, False, False, True, True]
    assert model.weight.grad.item() == 4


def test_endless_overflow_is_an_error():
    run, model = potluck.Run(precision="fp16-forced"), mlp()
    model, _, loader = run.prepare(model, sgd(model), batches(100, 1))
    with pytest.raises(potluck.PotluckError, match=r"in a row overflowed.*bf16"):
        for batch in loader:
            run.backward(squared_error(model, batch) * torch.nan)


def test_emulated_products_match_the_native_kernels():
    torch.manual_seed(0)
    layer, convolution = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), nn.Conv1d(5, 5, 3)
    x, weights = torch.randn(3, 5, 16), [layer.self_attn.in_proj_weight, layer.linear1.weight, convolution.weight]

    def results():
        with torch.autocast("cpu", torch.bfloat16):
            output = convolution(checkpoint(layer, x, use_reentrant=False))
        return output, *torch.autograd.grad(output.float().square().sum(), weights)

    with ProductsInFp32():
        emulated = results()
    for mine, native in zip(emulated, results(), strict=True):
        assert mine.dtype == native.dtype
        assert (mine - native).norm() < 0.01 * native.norm()
