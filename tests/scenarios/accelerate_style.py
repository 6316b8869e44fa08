"""Scripts in Accelerate's style, run under either import: `accelerate_style.py LIBRARY [NAME ...]`.

Each rank saves what each script returns. Folders that one library saves, the other loads.
"""

import copy
import importlib
import pickle
import sys
import traceback
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, TensorDataset

SCRIPTS = {}
library = utils = None


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def start(**options):
    if library.__name__ == "accelerate":
        library.state.AcceleratorState._reset_state()
        library.state.GradientState._reset_state()
    return library.Accelerator(cpu=True, **options)


def data(rows):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))
    return TensorDataset(x, x.sum(1, keepdim=True).sin(), torch.arange(rows))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(data(self.rows))


def parts(*middle, optimizer=torch.optim.AdamW):
    utils.set_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))
    optimizer = optimizer(model.parameters(), lr=0.03)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)


def train(accelerator, model, optimizer, scheduler, loader, epochs=2):
    """Gives all that a script could see on the way."""
    seen = []
    for _ in range(epochs):
        for x, y, numbers in loader:
            with accelerator.accumulate(model):
                loss = (model(x) - y).square().mean()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            seen.append([numbers, accelerator.gather_for_metrics(numbers), int(accelerator.sync_gradients)])
            seen.append([accelerator.reduce(loss.detach(), "mean"), scheduler.get_last_lr()])
    return {"seen": seen, "weights": dict(accelerator.unwrap_model(model).named_parameters())}


def plainly(loader, *middle, optimizer=torch.optim.SGD, **options):
    accelerator = start(**options)
    prepared = accelerator.prepare(*parts(*middle, optimizer=optimizer), loader)
    length = None if isinstance(loader.dataset, IterableDataset) else len(prepared[-1])
    return train(accelerator, *prepared) | {"length": length}


def dealing(**options):
    return {"dataloader_config": utils.DataLoaderConfiguration(**options)}


@script
def shuffled_uneven_with_dropout_and_accumulation():
    loader = DataLoader(data(37), 4, shuffle=True)
    return plainly(loader, nn.Dropout(0.3), optimizer=torch.optim.AdamW, gradient_accumulation_steps=3)


@script
def drop_last_with_workers():
    return plainly(DataLoader(data(29), 4, shuffle=True, drop_last=True, num_workers=1, persistent_workers=True))


@script
def fewer_samples_than_a_batch():
    return plainly(DataLoader(data(3), 4))


@script
def split_batches():
    return plainly(DataLoader(data(29), 6, shuffle=True), gradient_accumulation_steps=2, **dealing(split_batches=True))


@script
def seedable_sampler():
    return plainly(DataLoader(data(21), 4, shuffle=True), **dealing(use_seedable_sampler=True, data_seed=7))


@script
def a_schedule_that_the_script_steps():
    return plainly(DataLoader(data(16), 4), step_scheduler_with_optimizer=False, gradient_accumulation_steps=2)


@script
def batches_of_their_own_sizes():
    accelerator = start()
    loader = DataLoader(data(9), batch_sampler=[[0, 1, 2], [3], [4, 5], [6, 7, 8], [1]])
    model, optimizer, _, loader = accelerator.prepare(*parts(), loader)
    for x, y, _ in loader:
        accelerator.backward((model(x) - y).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return accelerator.get_state_dict(model)


@script
def a_batch_sampler_as_the_sampler():
    return plainly(DataLoader(rows := data(19), None, sampler=BatchSampler(RandomSampler(rows), 4, False)))


@script
def a_stream():
    return [plainly(DataLoader(Stream(rows), 4), nn.Dropout(0.2)) for rows in (16, 19, 22)]


@script
def a_stream_that_each_rank_reads():
    return plainly(DataLoader(Stream(19), 4), **dealing(dispatch_batches=False))["weights"]


@script
def dispatched_batches():
    return plainly(DataLoader(data(21), 4), **dealing(dispatch_batches=True))


@script
def uneven_batches_for_evaluation():
    accelerator = start(**dealing(even_batches=False))
    loader = accelerator.prepare(DataLoader(data(11), 2))
    short = accelerator.prepare(DataLoader(data(5), 2))
    return [len(loader), len(short), [batch[2] for batch in loader], [batch[2] for batch in short]]


@script
def batch_norm_and_then_evaluation():
    accelerator = start()
    model, *others = accelerator.prepare(*parts(nn.BatchNorm1d(8), optimizer=torch.optim.SGD), DataLoader(data(32), 4))
    train(accelerator, model, *others)
    with torch.no_grad():
        outputs = [
            accelerator.gather_for_metrics(model.eval()(x)) for x, *_ in accelerator.prepare(DataLoader(data(7), 2))
        ]
    return outputs, accelerator.get_state_dict(model)


@script
def no_sync_and_a_plain_backward():
    accelerator = start()
    model, optimizer, _, loader = accelerator.prepare(*parts(), DataLoader(data(32), 4))
    gradients = []
    for number, (x, y, _) in enumerate(loader):
        with accelerator.no_sync(model):
            accelerator.backward(model(x).mean())
        gradients.append([parameter.grad.clone() for parameter in model.parameters()])
        loss = (model(x) - y).square().mean()
        loss.backward() if number % 2 else accelerator.backward(loss)
        accelerator.clip_grad_value_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return gradients, accelerator.get_state_dict(model)


@script
def a_gan():
    accelerator = start()
    (maker, making, _), critic = parts(), nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    judging = torch.optim.SGD(critic.parameters(), 0.1)
    maker, critic, making, judging, loader = accelerator.prepare(
        maker, critic, making, judging, DataLoader(data(24), 4)
    )
    for x, y, _ in loader:
        judging.zero_grad()
        accelerator.backward(critic(maker(x).detach()).mean() - critic(y).mean())
        judging.step()
        making.zero_grad()
        accelerator.backward(-critic(maker(x)).mean())
        making.step()
    return accelerator.get_state_dict(maker), accelerator.get_state_dict(critic)


@script
def one_cycle_built_after_prepare_and_a_second_model_after_free_memory():
    accelerator, results = start(), []
    for _ in range(2):
        model, optimizer, loader = accelerator.prepare(*parts()[:2], DataLoader(data(20), 4))
        scheduler = accelerator.prepare(torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10))
        results.append(train(accelerator, model, optimizer, scheduler, loader, epochs=1))
        accelerator.free_memory()
    return results, train(accelerator, model, optimizer, scheduler, loader, epochs=1)["seen"]


@script
def exporting_the_unwrapped_model():
    accelerator, x = start(), torch.ones(2, 4)
    model = accelerator.unwrap_model(accelerator.prepare(parts()[0]))
    # torch 2.16 has no TorchScript.
    export = getattr(torch.jit, "script", None) or (lambda model: torch.export.export(model, (x,)).module())
    return export(model)(x), pickle.loads(pickle.dumps(model))(x)


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def saved_or_resumed(folder, resumes):
    accelerator, counter = start(gradient_accumulation_steps=2, **dealing(use_seedable_sampler=True)), Counter()
    *prepared, loader = accelerator.prepare(*parts(nn.Dropout(0.3)), DataLoader(data(40), 4, shuffle=True))
    accelerator.register_for_checkpointing(counter)
    if resumes:
        utils.set_seed(accelerator.process_index + 5)
        accelerator.load_state(folder)
    else:
        counter.count = len(train(accelerator, *prepared, loader, epochs=1)["seen"])
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
    loader.set_epoch(1)
    return counter.count, train(accelerator, *prepared, accelerator.skip_first_batches(loader, 2), epochs=1)


@script
def saving_and_resuming():
    results = [saved_or_resumed(f"by-{library.__name__}", resumes) for resumes in (False, True)]
    torch.testing.assert_close(*results, atol=0, rtol=0)
    return results


def resuming_from_the_other_library():
    return saved_or_resumed("by-accelerate" if "potluck" in library.__name__ else "by-potluck.accelerate", True)


@script
def collectives():
    accelerator = start()
    rank = accelerator.process_index
    ragged = torch.arange(2.0 * (rank + 2)).view(2, -1)
    with accelerator.split_between_processes({"a": list(range(5)), "b": torch.arange(5)}, apply_padding=True) as own:
        return [
            copy.deepcopy(own["a"]),
            accelerator.gather({"one": torch.tensor(rank), "pair": (ragged[:, :1], ragged[0, :2].long())}),
            accelerator.pad_across_processes([ragged], dim=-1, pad_index=-100, pad_first=True),
            [accelerator.reduce(ragged[:, :2], way) for way in ("sum", "mean", "max")],
            accelerator.gather_for_metrics([rank, rank + 10]),
            utils.broadcast(ragged[:, :2].clone(), 1),
            utils.broadcast_object_list([rank, {"n": rank}], 1),
        ]


def main(name, *chosen):
    global library, utils
    library, utils = importlib.import_module(name), importlib.import_module(f"{name}.utils")
    torch.set_default_dtype(torch.float64)
    rank, results = library.PartialState(cpu=True).process_index, {}
    for function in [globals()[each] for each in chosen] or SCRIPTS.values():
        try:
            results[function.__name__] = function()
        except Exception:
            traceback.print_exc()
            raise
    torch.save(results, Path(f"{name}-{'chosen-' * bool(chosen)}{rank}.pt"))
    start().end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
