"""Local sync's parts. Whole loops are among the scenarios."""

import math

import pytest
import torch

from potluck.pacing.laps import Lap
from potluck.pacing.probe import LinkSpeed
from potluck.strategies.cadence import Cadence, Report
from potluck.strategies.local import merge_factors
from potluck.strategies.slices import slices_of


def replicas(shape, is_embedding=False, dtype=torch.float32):
    torch.manual_seed(0)
    start = torch.randn(shape, dtype=dtype)
    weights = [start.clone(), start.clone()]
    return start, weights, [slices_of(own, is_embedding, False) for own in weights]


def exchange(slices, thorough=False, meanwhile=lambda: None):
    """Merges with factors 0.75 and 0.25, and gives the bytes that one rank sent."""
    messages = [b"".join(piece.encode(thorough)[0] for piece in own) for own in slices]
    meanwhile()
    for rank, own in enumerate(slices):
        unread = [memoryview(message) for message in messages]
        for piece in own:
            piece.merge(unread, [0.75, 0.25], rank)
    return len(messages[0])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), torch.float32), ((7,), torch.float64), ((700, 300), torch.float32), ((5, 33, 31), torch.complex64)],
)
def test_what_quantising_misses_arrives_later_and_progress_meanwhile_is_kept(shape, dtype):
    start, weights, slices = replicas(shape, dtype=dtype)
    changes = torch.randn(3, *shape, dtype=dtype)
    weights[0] += changes[0]
    weights[1] += changes[1]
    exchange(slices, meanwhile=lambda: weights[0].add_(changes[2]))
    for _ in range(5):
        assert exchange(slices) == sum(piece.size for piece in slices[0])
    for own in weights:
        torch.testing.assert_close(own, start + 0.75 * (changes[0] + changes[2]) + 0.25 * changes[1], atol=1e-4, rtol=0)


def test_a_change_takes_four_bits_a_value_and_an_embedding_its_changed_rows():
    assert exchange(replicas((1024, 512))[2]) < 0.52 * 1024 * 512
    start, weights, slices = replicas((30000, 64), is_embedding=True)
    weights[0][[3, 29999]] += 1
    assert exchange(slices, thorough=True) < 2000
    torch.testing.assert_close(weights[1] - start, 0.75 * (weights[0] != start).float(), atol=0.01, rtol=0)
    assert (weights[1] != start).sum() == 2 * 64


def test_parking_shows_equal_weights_and_loses_nothing():
    start, weights, slices = replicas((100, 100))
    weights[0] += 1
    for piece in slices[0] + slices[1]:
        piece.park()
    assert torch.equal(weights[0], weights[1])
    for own, pieces in zip(weights, slices, strict=True):
        own *= 2
        for piece in pieces:
            piece.unpark()
    exchange(slices)
    torch.testing.assert_close(weights[1], 2 * start + 0.75, atol=0.01, rtol=0)


def test_merge_factors():
    assert merge_factors([30, 10], is_adaptive=False) == [0.75, 0.25]
    assert merge_factors([30, 10], is_adaptive=True) == pytest.approx([math.sqrt(0.75), 0.5])
    assert merge_factors([8, 0], is_adaptive=True) == [1, 0]
    assert sum(merge_factors([1] * 8, is_adaptive=True)) == pytest.approx(1.5)


def test_the_interval_is_what_the_link_hides_unless_drift_or_congestion_says_otherwise():
    def interval(longest, stalled):
        cadence = Cadence(LinkSpeed(0.04, 1e6))
        for _ in range(50):
            cadence.hear([Lap(1, 2, 9, 0.1)] * 2, [Report(0, longest, stalled, 0)] * 2)
        return cadence.interval(8_000_000)

    assert interval(1000, 0) == pytest.approx(80 / 0.7)
    assert interval(20, 0) == pytest.approx(20)
    assert interval(1000, 0.05) > 200
