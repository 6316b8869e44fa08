"""Makes a loader's order the same on all ranks, with the draws that Accelerate makes."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from potluck.integrations.process import ProcessContext
from potluck.utils.compat import torch_compat


class SeedableRandomSampler(RandomSampler):
    """An epoch's order depends only on the seed and the epoch's number."""

    def __init__(self, *args: Any, data_seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial_seed = torch.initial_seed() if data_seed is None else data_seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self.generator = (self.generator or torch.Generator()).manual_seed(self.initial_seed + self.epoch)
        yield from super().__iter__()
        self.epoch += 1


def batches_of(loader: DataLoader[Any]) -> Any:
    """What yields lists of indices; None if the loader takes one index at a time."""
    return loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler


def made_seedable(batches: Any, data_seed: int | None, here: ProcessContext) -> Any:
    sampler = getattr(batches, "sampler", batches)
    if not isinstance(sampler, RandomSampler):
        return batches
    seed = here.from_rank("a loader's seed", torch.initial_seed() if data_seed is None else data_seed)
    options = sampler.data_source, sampler.replacement, torch_compat.num_samples_given(sampler), sampler.generator
    seedable = SeedableRandomSampler(*options, data_seed=seed)
    if sampler is batches:
        return seedable
    batches = copy.copy(batches)
    batches.sampler = seedable
    return batches


def draws_globally(batches: Any) -> bool:
    sampler = getattr(batches, "sampler", batches)
    return getattr(sampler, "generator", False) is None and not isinstance(sampler, SeedableRandomSampler)


def own_generator(batches: Any) -> torch.Generator | None:
    """The sampler's, which it is given if it would otherwise draw from the global one."""
    sampler = getattr(batches, "sampler", batches)
    if draws_globally(batches):
        sampler.generator = torch.Generator().manual_seed(draw_a_seed())
    generator = None if isinstance(sampler, SeedableRandomSampler) else getattr(sampler, "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def draw_a_seed() -> int:
    """As a DataLoader does."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
