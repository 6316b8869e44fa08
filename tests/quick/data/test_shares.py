"""Properties of cutting, slicing and dealing batches."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import potluck
from potluck.data import fingerprint
from potluck.data.batch_sampler import SamplerPass
from potluck.data.loader_pass import LoaderPosition
from potluck.data.shares import Proportions, cut, span
from potluck.hardware import transfer
from potluck.utils import tree, wire

proportions = st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=8).map(tuple)


@given(st.integers(0, 5000), proportions)
def test_shares_add_up_and_follow_the_proportions(size, parts):
    sizes = cut(size, parts)
    assert sum(sizes) == size
    assert all(abs(share - size * part / sum(parts)) < 1 + 1e-9 for share, part in zip(sizes, parts, strict=True))


class Replay:
    """One rank's end of a broadcast, so that the ranks can be dealt to one after another."""

    def __init__(self, rank, size, messages):
        self.rank, self.size, self._messages, self._heard = rank, size, messages, 0
        self.data_parallel_rank = rank

    def broadcast_bytes(self, label, message):
        if self.rank == 0:
            self._messages.append(message)
        self._heard += 1
        return self._messages[self._heard - 1]


@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=9), max_size=20), proportions, st.integers(1, 6))
def test_every_sample_is_dealt_once_and_all_ranks_loop_equally_often(batches, parts, lead):
    messages, joined = [], [[] for _ in batches]
    for rank in range(len(parts)):
        group = Replay(rank, len(parts), messages)
        deal = SamplerPass(batches if rank == 0 else [], group, Proportions(parts), lead, LoaderPosition({}, []))
        hands = [(indices, deal.next_share()) for indices in deal.start()]
        assert [share.is_last for _, share in hands] == [number == len(batches) - 1 for number in range(len(batches))]
        for whole, (indices, share) in zip(joined, hands, strict=True):
            assert len(indices) == max(share.size, 1)
            whole += indices[: share.size]
    assert joined == batches


@given(st.integers(1, 6), st.integers(1, 6), proportions, st.sampled_from([list, tuple, dict]))
def test_slices_of_a_ready_made_batch_join_up_again(size, width, parts, kind):
    fields = [torch.arange(size * width).view(size, width), [str(row) for row in range(size)], np.arange(size)]
    fields.append([torch.ones(7 + row) for row in range(size)])
    batch = dict(enumerate(fields)) if kind is dict else kind(fields)
    assert tree.count_samples(batch) == size
    sizes = cut(size, parts)
    slices = [tree.slice_samples(batch, size, span(sizes, rank)) for rank in range(len(parts)) if sizes[rank]]
    for key, field in enumerate(fields):
        assert [wire.encode(row) for part in slices for row in part[key]] == [wire.encode(row) for row in field]


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=10,
)


@given(plain_values)
def test_plain_values_cross_the_wire_unchanged(value):
    assert wire.decode(wire.encode(value)) == value


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex64])
def test_tensors_of_any_layout_cross_the_wire(dtype):
    grid = torch.arange(12).view(3, 4).to(dtype)
    tensors = [grid, grid.T, grid[:1, 1], grid[0, 0], grid[:0], grid[:, ::2]]
    torch.testing.assert_close(wire.decode(wire.encode(tensors)), tensors, atol=0, rtol=0)


def test_digests_forgive_rounding_and_nothing_else():
    x = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0))
    sample = fingerprint.digest({"x": x, "label": 3, "text": "a"})
    assert fingerprint.agree(sample, fingerprint.digest({"text": "a", "label": 3, "x": x * (1 + 1e-7)}))
    for changes in ({"x": x.flip(1)}, {"x": x + 0.01}, {"x": x[:2]}, {"label": 4}, {"text": "b"}):
        assert not fingerprint.agree(sample, fingerprint.digest({"x": x, "label": 3, "text": "a", **changes}))


def test_tokenizer_output_keeps_its_type_on_the_way_to_a_device():
    from transformers import BatchEncoding

    moved = transfer.to_device(BatchEncoding({"input_ids": torch.ones(2, 3), "text": ["a", "b"]}), torch.device("meta"))
    assert isinstance(moved, BatchEncoding)
    assert moved.input_ids.is_meta
    assert moved["text"] == ["a", "b"]


def test_custom_batches_move_too():
    class Batch:
        def __init__(self):
            self.x = [torch.ones(2)]

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
    custom, packed = transfer.to_device((Batch(), packed), torch.device("meta"))
    assert custom.x[0].is_meta
    assert (packed.data.device.type, packed.batch_sizes.device.type) == ("meta", "cpu")


def test_pinning_is_left_to_the_loader(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 100)
    run = potluck.Run()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    assert [x.tolist() for x in run.prepare(DataLoader(range(3), 2, pin_memory=True))] == [[100, 101], [102]]
