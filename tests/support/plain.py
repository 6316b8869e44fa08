"""The reference: with this in place of a Run, a scenario is an ordinary one-process PyTorch script."""

import itertools

import torch
from torch.utils._pytree import tree_flatten


class Plain:
    rank, world_size, is_main, device, stepped = 0, 1, True, torch.device("cpu"), True

    def __init__(self, **settings):
        self.step = 0

    def prepare(self, *objects, batch_dim=None):
        return objects[0] if len(objects) == 1 else objects

    def epochs(self, n):
        return range(n)

    def steps(self, n, data=None):
        def endless():
            while True:
                yield from [data()] if callable(data) else data

        return range(n) if data is None else itertools.islice(endless(), n)

    def backward(self, loss, count=None, retain_graph=False):
        loss.backward(retain_graph=retain_graph)

    def gather(self, x, pad=None):
        return x

    def mean(self, value, count=None):
        return value.detach() if isinstance(value, torch.Tensor) else value

    def clip_grad_norm_(self, parameters, max_norm):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm)

    def state_dict(self, model):
        return model.state_dict()


def assert_within(actual, expected, tolerance):
    (actual, shape), (expected, expected_shape) = tree_flatten(actual), tree_flatten(expected)
    assert shape == expected_shape
    for mine, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor | float):
            torch.testing.assert_close(mine, theirs, atol=tolerance, rtol=0)
        else:
            assert mine == theirs
