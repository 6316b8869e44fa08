import torch
from support.plain import Plain
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, TensorDataset


def samples(n):
    generator = torch.Generator().manual_seed(n)
    return TensorDataset(torch.randn(n, 4, generator=generator), torch.randn(n, 2, generator=generator))


def batches(n, size, **options):
    return DataLoader(samples(n), batch_size=size, **options)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 2))


def sgd(model):
    """Not Adam, which would hide a gradient of the wrong size."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def fit(run, model, loader, loss_of=squared_error, epochs=2, optimizer=None):
    model, optimizer, loader = run.prepare(model, optimizer or sgd(model), loader)
    for _ in run.epochs(epochs):
        for batch in loader:
            run.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return run.state_dict(model)


def warnings_of(run):
    """What Potluck has said may make the result differ from the plain script's."""
    return " ".join(run._runtime.notes.warnings)


def assert_like_plain(train, Run, **settings):
    """`train` takes a run. It must give plain PyTorch's result, with no false alarm."""
    results = []
    for kind in (Plain, Run):
        torch.manual_seed(0)
        results.append(
            tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), train(run := kind(**settings)))
        )
    torch.testing.assert_close(*results, atol=1e-11, rtol=0)
    assert not warnings_of(run)
