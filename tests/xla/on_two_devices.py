"""The same loops on XLA as in plain PyTorch. run.sh starts this."""

import copy
import subprocess
import sys

import torch
import torch_xla
import torch_xla.debug.metrics as metrics
from scenarios.parts import batches, fit, mlp, sgd, squared_error
from support.plain import Plain
from torch import nn

from potluck import Run


def compilations():
    return metrics.counter_value("UncachedCompile") or 0


def furthest(weights, expected):
    return max(float((weights[key] - value).abs().max()) for key, value in expected.items())


def quickstart(run, after_step=lambda x: None):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    model, optimizer, loader, scheduler = run.prepare(model, optimizer, batches(61, 8, shuffle=True), scheduler)
    for _ in run.epochs(3):
        for x, y in loader:
            run.backward(squared_error(model, (x, y)))
            run.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            after_step(x)
    return run.state_dict(model)


def the_quickstart_gives_the_plain_weights_in_one_shape():
    run, seen = Run(), []

    def look(x):
        seen.append((len(x), torch_xla._XLAC._get_xla_sharding_spec(x), compilations()))

    error = furthest(quickstart(run, look), quickstart(Plain()))
    assert run.device.type == "xla" and error < 1e-5, error
    assert {(size, spec) for size, spec, _ in seen} == {(8, "{devices=[2,1]0,1}")}, seen
    assert seen[4][2] == seen[-1][2] > 0, seen
    return f"{error:.0e} from plain"


def results_leave_the_padding_out():
    run, gathered = Run(), []
    quickstart(run, lambda x: gathered.append(len(run.gather(x))))
    assert gathered[:8] == [8] * 7 + [5], gathered


def what_padding_would_change_is_not_padded():
    def penalised(model, batch):
        return squared_error(model, batch) + sum(parameter.square().sum() for parameter in model.parameters()) / 10

    for model, loss in [(mlp(nn.BatchNorm1d(6)), squared_error), (mlp(), penalised)]:
        expected = fit(Plain(), copy.deepcopy(model), batches(21, 8), loss)
        assert furthest(fit(Run(), model, batches(21, 8), loss), expected) < 1e-5


def accumulation_and_evaluation():
    model = mlp()
    plain = copy.deepcopy(model)
    run, expected = Run(accumulate=2), fit(Plain(), plain, batches(29, 12))
    assert furthest(fit(run, model, batches(29, 6)), expected) < 1e-5
    with torch.no_grad():
        results = torch.cat([run.gather(model(x)).cpu() for x, _ in run.prepare(batches(7, 4))])
        torch.testing.assert_close(results, plain(batches(7, 4).dataset.tensors[0]), atol=1e-5, rtol=0)


def bf16_runs():
    run = Run(precision="auto")
    error = furthest(quickstart(run), quickstart(Plain()))
    assert run.precision == "bf16" and 1e-5 < error < 0.05, error
    return f"{error:.0e} from plain fp32"


def a_checkpoint_goes_to_the_cpu_and_back():
    source = """if True:
        import torch, potluck
        from scenarios.parts import batches, fit, mlp
        torch.manual_seed(0)
        run = potluck.Run(checkpoint_dir="saved")
        fit(run, mlp(), batches(61, 8, shuffle=True), epochs=2)
        assert (run.device.type, run.step) == ("cpu", 16)
    """

    def train(run, epochs):
        torch.manual_seed(0)
        return fit(run, mlp(), batches(61, 8, shuffle=True), epochs=epochs)

    train(Run(checkpoint_dir="saved"), 1)
    subprocess.run(["env", "-u", "PJRT_DEVICE", sys.executable, "-c", source], check=True)
    assert furthest(train(Run(checkpoint_dir="saved"), 3), train(Plain(), 3)) < 1e-5


def fp32_is_not_rounded_to_bf16():
    source = "import potluck, torch_xla.backends as b; potluck.Run(precision={!r}); print(b.get_mat_mul_precision())"
    for precision, level in (("fp32", "highest"), ("bf16", "default")):
        assert subprocess.check_output([sys.executable, "-c", source.format(precision)], text=True).split() == [level]


def tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    model[2].weight = model[0].weight
    expected = fit(Plain(), copy.deepcopy(model), batches(13, 8))
    assert furthest(fit(Run(), model, batches(13, 8), optimizer=sgd(model)), expected) < 1e-5


def the_launcher_and_the_check_use_xla():
    done = subprocess.run([sys.executable, "-m", "potluck", "check"], capture_output=True, text=True)
    assert done.stdout.startswith("OK: 1 rank(s) on xla"), done.stderr[-3000:]


if __name__ == "__main__":
    for test in (
        the_quickstart_gives_the_plain_weights_in_one_shape,
        results_leave_the_padding_out,
        what_padding_would_change_is_not_padded,
        accumulation_and_evaluation,
        bf16_runs,
        fp32_is_not_rounded_to_bf16,
        a_checkpoint_goes_to_the_cpu_and_back,
        tied_weights_stay_tied,
        the_launcher_and_the_check_use_xla,
    ):
        print("passed:", test.__name__, test() or "", flush=True)
