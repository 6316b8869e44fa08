"""What goes wrong only on a GPU, played on the fake device. Each function asserts on every rank."""

import collections
import copy
import functools
import gc
import itertools
import os
import sys
import traceback

import pytest
import torch
from support import fake_collectives, fake_device
from support.plain import Plain
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import potluck
from potluck.hardware.transfer import Upload
from scenarios.dividing import language_model, llama
from scenarios.parts import batches, fit, mlp, sgd, squared_error
from scenarios.pipelined import adapted, with_lora

Run = functools.partial(potluck.Run, progress=False)
#: By arrangement: the functions that are played on it.
CASES = collections.defaultdict(dict)
ARRANGEMENTS = {
    "one": (["--virtual", 1], {}),
    "two": (["--virtual", 2, "--shares", "1,1"], {}),
    "direct": (["--devices", 2], {"direct": "sound"}),
    "no float64": (["--virtual", 2], {"float64": False}),
}


def on(*arrangements):
    def enter(function):
        for arrangement in arrangements:
            CASES[arrangement][function.__name__] = function
        return function

    return enter


class Killed(Exception):
    pass


def waits_of(step):
    before = len(fake_device.waits)
    step()
    return fake_device.waits[before:]


def waits_in_a_late_step(run, model, loader, loss_of=squared_error, optimizer=None):
    """From one batch's forward to the next's, in the worst step after the first that compares no replicas."""
    marks = []
    fit(run, model, loader, lambda *both: marks.append(len(fake_device.waits)) or loss_of(*both), 1, optimizer)
    steps = enumerate(itertools.pairwise(marks[1:]), start=2)
    ordinary = [span for step, span in steps if run.world_size == 1 or step.bit_count() > 1]
    return max((fake_device.waits[start:end] for start, end in ordinary), key=len)


@on("one")
def the_device_itself_is_strict():
    ones = torch.ones(3, device="fake")
    late = torch.empty(3, pin_memory=True)
    assert waits_of(lambda: late.copy_(ones, non_blocking=True)) == []
    assert late.isnan().all()
    assert len(waits_of(lambda: (ones.sum().item(), ones.nonzero(), ones.cpu(), torch.ones(3).to("fake")))) == 4
    assert late.tolist() == [1, 1, 1]
    ones.copy_(late, non_blocking=True)
    late.zero_()
    with pytest.raises(AssertionError, match="pinned memory was changed"):
        torch.fake.synchronize()
    before = torch.get_rng_state(), torch.fake.get_rng_state()
    nn.functional.dropout(ones)
    assert torch.equal(torch.get_rng_state(), before[0]) and not torch.equal(torch.fake.get_rng_state(), before[1])
    with torch.autocast("fake", torch.bfloat16):
        product = ones[None] @ ones[:, None]
        assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    choose = sys.modules["torch.optim.optimizer"]._default_to_fused_or_foreach
    assert choose([nn.Parameter(ones)], False) == (False, True)


def dropout_masks(run, loader, stop=None):
    torch.manual_seed(0)
    model, masks = mlp(), []
    model, optimizer, loader = run.prepare(model, sgd(model), loader)
    subset = torch.randperm(50, device=run.device).tolist()
    for _ in run.epochs(3):
        drawn = torch.randperm(50, device=run.device).tolist()
        for batch in loader:
            mask = nn.functional.dropout(torch.ones(64, device=run.device))
            masks.append((tuple(mask.tolist()), subset, drawn))
            run.backward(squared_error(model, batch))
            optimizer.step()
            if run.step == stop:
                raise Killed
    return masks


@on("two")
def every_epoch_has_other_dropout_and_a_resume_has_the_same():
    def loader():
        return batches(8, 4, shuffle=True, generator=torch.Generator().manual_seed(0))

    run = Run()
    unbroken = dropout_masks(run, loader())
    assert len({tuple(mask) for mask in run.gather([mask for mask, *_ in unbroken])}) == 2 * 6
    with pytest.raises(Killed):
        dropout_masks(Run(checkpoint_dir="dropout", checkpoint_every=1), loader(), stop=4)
    assert dropout_masks(Run(checkpoint_dir="dropout"), loader()) == unbroken[3:]


@on("two")
def draws_on_the_device_agree_outside_a_loop():
    torch.manual_seed(int(os.environ["RANK"]))
    run, drawn = Run(checkpoint_dir="draws"), []
    drawn.append(torch.randperm(50, device=run.device))
    for _ in run.prepare(batches(8, 4)):
        torch.rand(3, device=run.device)
    drawn.append(torch.randperm(50, device=run.device))
    mine, theirs = run.gather(torch.stack(drawn)[None]).tolist()
    assert mine == theirs and mine[0] != mine[1]
    run.save("draws")
    torch.manual_seed(99)
    assert torch.randperm(50, device=Run(checkpoint_dir="draws").device).tolist() == mine[0]


@on("one", "two")
def accelerate_leaves_a_model_where_it_is_if_told_to():
    from potluck.accelerate import Accelerator

    left = Accelerator(device_placement=False).prepare(mlp()), Accelerator().prepare(mlp(), device_placement=[False])
    assert [model[0].weight.device.type for model in (*left, Accelerator().prepare(mlp()))] == ["cpu", "cpu", "fake"]
    accelerator, model = Accelerator(device_placement=False), mlp()
    model, _ = accelerator.prepare(model, sgd(model))
    plain, x = copy.deepcopy(model), torch.arange(8.0).view(2, 4)
    plain(x[: accelerator.num_processes]).mean().backward()
    accelerator.backward(model(x[accelerator.process_index]).mean())
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


@on("one", "two")
def a_model_with_a_device_map_is_left_in_place_or_refused():
    from accelerate import cpu_offload, hooks

    run, plain = Run(), mlp()
    model = copy.deepcopy(plain)
    model[2].to("fake")
    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook("cpu"))
    hooks.add_hook_to_module(model[2], hooks.AlignDevicesHook("fake:0"))
    offloaded = cpu_offload(copy.deepcopy(plain), torch.device("cpu"))
    if run.world_size > 1:
        for each in (model, offloaded):
            with pytest.raises(potluck.PotluckError, match=r"a device_map has placed this model.*--strategy split"):
                run.prepare(each)
        return
    torch.testing.assert_close(fit(run, model, batches(9, 4)), fit(Plain(), copy.deepcopy(plain), batches(9, 4)))
    assert model[0].weight.is_cpu
    torch.testing.assert_close(run.prepare(offloaded)(torch.ones(4)), plain(torch.ones(4)))
    with pytest.raises(potluck.PotluckError, match="a device_map has offloaded it"):
        run.save("offloaded")


@on("no float64")
def float64_data_is_narrowed_and_float64_weights_are_refused():
    data = [([0.1 * n, 1.0, 2.0, 3.0], torch.ones(2).double().numpy()) for n in range(9)]

    def loss_of(model, batch):
        return squared_error(model, (torch.stack(batch[0], 1).float() * model.scale.float(), batch[1].float()))

    plain = mlp()
    plain.register_buffer("scale", torch.tensor(0.5, dtype=torch.float64), persistent=False)
    run, model = Run(), copy.deepcopy(plain)
    torch.manual_seed(0)
    trained = fit(run, model, DataLoader(data, 4), loss_of)
    plain.load_state_dict(run.state_dict(Run().prepare(plain)))
    torch.testing.assert_close(trained, fit(Plain(), plain.cpu(), DataLoader(data, 4), loss_of))
    assert run.mean(torch.tensor(1.0 * run.rank, device=run.device), count=1) == 0.5
    for refused, options in [(mlp().double(), {}), (mlp(), {"dtype": torch.float64})]:
        with pytest.raises(potluck.PotluckError, match=r"float64, which fake lacks.*--cpu"):
            run.prepare(refused, **options)
    run.prepare(mlp().double(), dtype=torch.float32)


def waits_of_the_text_example(precision):
    import finetune_text
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, num_labels=3, **sizes))
    texts = [{"input_ids": [2, 5, 6, 3][: 2 + n % 3], "labels": n % 3} for n in range(20)]
    tokenizer = transformers.BertTokenizer(
        vocab={word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]"])}
    )
    loader, marks = DataLoader(texts, 4, collate_fn=transformers.DataCollatorWithPadding(tokenizer)), []
    model.register_forward_pre_hook(lambda *_: marks.append(len(fake_device.waits)))
    # As under `potluck launch`: with the progress bar.
    finetune_text.train(run := potluck.Run(precision=precision), model, loader, 1e-3, epochs=1)
    assert (run.precision, run.step) == (precision, 5)
    return max((fake_device.waits[start:end] for start, end in itertools.pairwise(marks[1:])), key=len)


@on("one")
def the_text_example_does_not_wait_in_bf16_and_once_in_fp16():
    waits = waits_of_the_text_example("bf16"), waits_of_the_text_example("fp16")
    assert waits == ([], ["potluck.training.loss_scale:all_finite"]), waits


@on("direct")
def a_resnet_50_step_waits_three_times_at_most():
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=4))
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()) == 53
    loader = DataLoader(TensorDataset(torch.zeros(16, 3, 32, 32), torch.arange(16) % 4), 4)
    before = len(fake_collectives.sums)
    waits = waits_in_a_late_step(Run(), model, loader, lambda model, batch: model(batch[0], labels=batch[1]).loss)
    print(f"ResNet-50: {len(waits)} waits a step")
    assert len(waits) <= 3, waits
    assert len(fake_collectives.sums) - before > 4 * 2 * 53


@on("direct", "two")
def batch_norm_has_the_global_batchs_statistics():
    for momentum in (0.1, None):
        torch.manual_seed(0)
        model = mlp(nn.BatchNorm1d(6, momentum=momentum), nn.Tanh(), nn.Linear(6, 6), nn.BatchNorm1d(6)).double()
        data = DataLoader([(x.double(), y.double()) for x, y in batches(11, 4).dataset], 4)
        expected = fit(Plain(), copy.deepcopy(model), data)
        torch.testing.assert_close(fit(Run(), model, data), expected, atol=1e-12, rtol=0)


@on("direct")
def local_sync_does_not_count_the_queued_backward_as_coding():
    marks = []

    def loss_of(*both):
        marks.append(len(fake_device.waits))
        return squared_error(*both)

    fit(Run(sync="local"), mlp(), batches(80, 4), loss_of, epochs=1)
    firsts = {tuple(fake_device.waits[start:end][:1]) for start, end in itertools.pairwise(marks)}
    assert firsts == {("potluck.parallel.balancing.timing:_wait_for_device",)}, firsts


@on("two")
def exact_sync_copies_its_buckets_while_backward_runs():
    from potluck.parallel.sync import exact

    model, started = nn.Sequential(nn.Linear(4, 64), *(nn.Linear(64, 64) for _ in range(8)), nn.Linear(64, 2)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "_BUCKET_BYTES", 64 * 65 * 4)
        run, pack = Run(), exact._BucketedSum._pack

        def noting(*arguments, **options):
            started.extend(waits_of(lambda: pack(*arguments, **options)))

        patch.setattr(exact._BucketedSum, "_pack", noting)
        waits = waits_in_a_late_step(run, model, batches(20, 4))
    assert started == []
    assert [place for place in waits if "timing" not in place] in ([], ["potluck.hardware.transfer:wait"]), waits


@on("one", "two")
def means_and_logs_wait_once_for_all_their_values():
    run = Run(log_to="waits.jsonl")
    values = {name: torch.full((), run.rank + n, device=run.device) for n, name in enumerate((*"abc",))}
    values["d"] = values["a"].half()
    means = []
    assert len(waits_of(lambda: means.append(run.mean(values)))) == run.world_size - 1
    assert [float(mean) for mean in means[0].values()] == [(run.world_size - 1) / 2 + n for n in (0, 1, 2, 0)]
    assert len(waits_of(lambda: run.log(values, mean=True))) == 1


@on("one")
def an_offloaded_optimizer_waits_once():
    plain, model = (torch.manual_seed(0) and mlp() for _ in range(2))
    run = Run(offload_optimizer=True)
    assert len(waits_in_a_late_step(run, model, batches(16, 4))) == 1
    torch.testing.assert_close(run.state_dict(model), fit(Plain(), plain, batches(16, 4), epochs=1))


@on("one")
def an_upload_that_nobody_waits_for_ends_before_its_memory_is_free():
    block, device = torch.ones(3).pin_memory(), torch.device("fake", 0)
    assert waits_of(lambda: Upload([block], device)) == []
    torch.fake.synchronize()
    assert Upload([block], device).wait()[0].tolist() == [1, 1, 1]


def blocks_on_the_device(width):
    """Counted from the tensors that are alive, whoever holds them. Another rank's weight is one expanded zero."""
    values = (each.values_on_cpu for each in gc.get_objects() if type(each) is fake_device.OnFake)
    return len({each.data_ptr() for each in values if each.shape == (width, width) and all(each.stride())})


@on("one", "two")
def streamed_weights_leave_the_device():
    plain, model = (torch.manual_seed(0) and adapted(width=7, count=8) for _ in range(2))
    loader, counts = DataLoader(TensorDataset(torch.randn(8, 7), torch.randn(8, 2)), 4), set()

    def look(layer, _):
        assert layer.weight.device.type == "fake"
        counts.add(blocks_on_the_device(7))

    model[5].base.register_forward_pre_hook(look)
    model[1].base.register_forward_pre_hook(look)
    weights = fit(Run(stream_frozen=True, strategy="split"), model, loader, epochs=1)
    assert max(counts) == 2 and blocks_on_the_device(7) <= 1, counts
    torch.testing.assert_close(weights, fit(Plain(), plain, loader, epochs=1))


@on("one", "two")
def a_streamed_and_pipelined_language_model():
    plain, model = (torch.manual_seed(0) and with_lora(llama()) for _ in range(2))
    run = Run(stream_frozen=True, strategy="split", pipeline=2)
    torch.testing.assert_close(language_model(run, model)[0], language_model(Plain(), plain)[0], atol=1e-3, rtol=0)


def main(arrangement):
    fake_device.install(**ARRANGEMENTS[arrangement][1])
    run, failures = Run(), {}
    assert run.device.type == "fake"
    for name, case in CASES[arrangement].items():
        try:
            failures[name] = case()
        except BaseException:
            failures[name] = traceback.format_exc()
            print(name, failures[name], file=sys.stderr)
    torch.save(failures, f"rank{run.rank}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
