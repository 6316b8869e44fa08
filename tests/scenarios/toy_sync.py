"""Two sync methods that Potluck does not have, whole in this one file, and a script that trains with them."""

import torch
from support.plain import Plain, assert_within

import potluck
from potluck.config.sync_methods import SYNC_METHODS
from potluck.parallel.sync.base import SyncMethod
from scenarios.parts import batches, fit, mlp


class OneByOne(SyncMethod):
    """Sums each gradient apart."""

    name = "one-by-one"
    sums = 0

    def after_backward(self, step):
        gradients = self.context.registry.take_gradients()
        for gradient in gradients.values():
            self.context.comm.all_reduce(gradient).wait()
            OneByOne.sums += 1
        return gradients


class EpochAverage(SyncMethod):
    """The ranks train apart, and average their weights only when they must be equal."""

    name = "epoch-average"
    global_gradients = False

    def after_backward(self, step):
        self.has_diverged = True
        return self.context.registry.take_gradients()

    def flush(self, label, complete):
        if self.has_diverged:
            self.has_diverged, comm = False, self.context.comm
            comm.all_gather_bytes(label)
            for parameter in self.context.registry.parameters:
                comm.all_reduce(parameter.data.div_(comm.size)).wait()


SYNC_METHODS.update({method.name: f"{__name__}:{method.__name__}" for method in (OneByOne, EpochAverage)})


def train(run, loader, epochs=2):
    torch.manual_seed(0)
    return fit(run, mlp(), loader, epochs=epochs)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    assert_within(train(potluck.Run(sync="one-by-one"), batches(22, 6)), train(Plain(), batches(22, 6)), 1e-12)
    assert OneByOne.sums == 4 * 8

    halves = [[(x[part], y[part]) for x, y in batches(24, 6)] for part in (slice(3), slice(3, 6))]
    first, second = (train(Plain(), half, epochs=1) for half in halves)
    average = type(first)((name, (first[name] + second[name]) / 2) for name in first)
    assert_within(train(potluck.Run(sync="epoch-average"), batches(24, 6), epochs=1), average, 1e-12)
    print("both match")
