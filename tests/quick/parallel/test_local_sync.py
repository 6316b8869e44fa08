"""Local sync's arithmetic, in one process. test_local_runs.py has it between processes."""

import math
import queue
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from potluck.distributed.bulk import RateController
from potluck.distributed.work import CommStats
from potluck.parallel.balancing.probe import LinkSpeed
from potluck.parallel.sync.local import merging, stacks
from potluck.parallel.sync.local.budget import Budget
from potluck.parallel.sync.local.codecs import Dense, LowRank, Sparse, Whole
from potluck.parallel.sync.local.coding_time import CodingTime
from potluck.parallel.sync.local.exchange import DeltaExchange
from potluck.parallel.sync.local.merging import merge_factors
from potluck.parallel.sync.local.schedule import Report, SyncSchedule
from potluck.parallel.sync.local.stacks import TrainedWeight, stacks_of
from potluck.utils import wire


def replicas(shape, count=2, is_embedding=False, dtype=torch.float32):
    torch.manual_seed(0)
    start = torch.randn(shape, dtype=dtype)
    start = start.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else start
    weights = [start.clone() for _ in range(count)]
    return start, weights, [stacks_of([TrainedWeight(own, is_embedding, False)]) for own in weights]


def size_on_the_link(change):
    packer = zlib.compressobj(memLevel=9, strategy=zlib.Z_RLE)
    return len(packer.compress(wire.encode(change)) + packer.flush())


def one_round(ranks, samples, bits, turn=0, meanwhile=lambda: None):
    """With `bits` for each value. It gives the bytes that the host sent to each member."""
    budget, turns = Budget(ranks[0]), []
    for host, *members in zip(*ranks, strict=True):
        codec = budget.codec_for(host, bits * budget.values, 48, 101 * turn)
        sent = [merging.encode(stack.change(), codec) for stack in members]
        reply, update = merging.answer(host, codec, sent, samples)
        host.add_to_weights(update)
        turns.append((host, members, sent, reply))
    meanwhile()
    for host, members, sent, reply in turns:
        for stack, own in zip(members, sent, strict=True):
            stack.add_to_weights(merging.accept(stack, own, reply))
            assert torch.equal(stack.agreed, host.agreed)
    return sum(size_on_the_link(reply) for *_, reply in turns)


@pytest.mark.parametrize("samples", [[3, 1], [0, 4], [4, 0], [2, 1, 5], [0, 1, 1, 2]])
@pytest.mark.parametrize(
    ("shape", "dtype", "bits"),
    [
        ((), torch.float32, 40),
        ((7,), torch.float64, 0.1),
        ((90, 60), torch.float32, 1),
        ((60, 90), torch.float32, 4),
        ((40, 6, 3, 3), torch.float32, 1.5),
        ((5, 33, 31), torch.complex64, 2),
        ((1100, 16), torch.float32, 2),
    ],
)
def test_what_is_not_sent_arrives_later_and_progress_meanwhile_is_kept(shape, dtype, bits, samples):
    start, weights, ranks = replicas(shape, len(samples), is_embedding=shape == (1100, 16), dtype=dtype)
    changes = [torch.randn(shape, dtype=dtype) * bool(count) for count in [*samples, samples[1]]]
    for own, change in zip(weights, changes, strict=False):
        own += change
    for turn in range(120):
        one_round(ranks, samples, bits, turn, lambda turn=turn: turn or weights[1].add_(changes[-1]))
    total = sum(count / sum(samples) * change for count, change in zip([*samples, samples[1]], changes, strict=True))
    for own in weights:
        torch.testing.assert_close(own, start + total, atol=2e-3, rtol=0)


@pytest.mark.parametrize("shape", [(50, 30), (30, 50), (1500,), (50, 5, 3, 2)])
def test_a_large_weight_is_cut_into_stacks_that_bound_the_memory_for_coding(monkeypatch, shape):
    monkeypatch.setattr(stacks, "MOST_VALUES", 512)
    start, weights, ranks = replicas(shape)
    assert max(stack.shape.numel() for stack in ranks[0]) <= 512
    weights[1] += (change := torch.randn(shape))
    one_round(ranks, [1, 1], 40)
    torch.testing.assert_close(weights[0], start + change / 2)


@pytest.mark.parametrize(("bits", "codec"), [(0.05, LowRank), (0.16, LowRank), (3.5, Dense), (6, Dense)])
@pytest.mark.parametrize("count", [2, 5])
def test_a_message_fills_its_budget_however_many_ranks_there_are(bits, codec, count):
    _, weights, ranks = replicas((1024, 768), count)
    for own in weights:
        own += torch.randn(1024, 768)
    assert type(Budget(ranks[0]).codec_for(ranks[0][0], bits * 1024 * 768, 48, 0)) is codec
    assert 8 * one_round(ranks, [1] * count, bits) / (1024 * 768) == pytest.approx(bits, rel=0.15)


def test_factors_find_the_strong_directions():
    torch.manual_seed(0)
    strong = torch.randn(2, 300, 6) * torch.tensor([100, 30, 10, 3, 1, 1]) @ torch.randn(2, 6, 200)
    change, codec = strong + 0.01 * torch.randn(2, 300, 200), LowRank(8, 5)
    for _ in range(4):
        change -= codec.decode(codec.encode(change.clone()), change, 1.0)
    assert change.norm() < 0.03 * strong.norm()


@pytest.mark.parametrize("codec", [Whole(), Dense(3), LowRank(8, 3), Sparse(4, 8, 3)])
@pytest.mark.parametrize("kind", ["zeros", "ones", "one value", "tiny", "huge"])
def test_odd_changes_never_grow(codec, kind):
    change = {"tiny": 1e-25, "huge": 1e15}.get(kind, 0) * torch.randn(2, 64, 48) + (kind == "ones")
    change[0, 3, 3] += kind == "one value"
    left = change - codec.decode(codec.encode(change.clone()), change, 1.0)
    assert left.double().norm() <= change.double().norm()


def test_factors_are_multiplied_exactly():
    left, right, step = payload = LowRank(96, 0).encode(change := torch.randn(1, 400, 500) ** 5)
    assert torch.equal(LowRank(96, 0).decode(payload, change, 0.7), (left.long() @ right.long()).float() * (step * 0.7))


def test_an_embedding_sends_its_changed_rows():
    start, weights, ranks = replicas((30000, 64), is_embedding=True)
    weights[0][[3, 29999]] += torch.randn(2, 64)
    wanted = 0.75 * (weights[0] - start)
    assert one_round(ranks, [3, 1], 0.02) < 1500
    assert (weights[1] - start - wanted).norm() < 0.25 * wanted.norm()
    assert (weights[1] != start).any(1).sum() == 2


@pytest.mark.parametrize(("is_finished", "factor", "kept"), [(False, 2, 0.75), (True, 1, 0.75), (True, 2, 0)])
def test_parking_shows_equal_weights_and_loses_nothing_unless_finished_ones_are_replaced(is_finished, factor, kept):
    start, weights, ranks = replicas((100, 100))
    weights[0] += 1
    for (stack,) in ranks:
        stack.stash()
    assert torch.equal(weights[0], weights[1])
    for own, (stack,) in zip(weights, ranks, strict=True):
        own *= factor
        stack.unstash(unless_replaced=is_finished)
    one_round(ranks, [3, 1], 40)
    torch.testing.assert_close(weights[1], factor * start + kept)


@pytest.mark.parametrize(("coding", "adding", "rank"), [(0.2, 0.001, 50), (2, 0.001, 50), (2, 0.025, 100)])
def test_slow_coding_lengthens_a_round_but_does_not_raise_a_cpus_rank(coding, adding, rank):
    costs = CodingTime()
    costs.values, costs.step = 10**7, 1 / 32
    costs.note_coding(0, True, coding, in_a_thread=True)
    costs.note_adding(0, adding)
    assert costs.shortest_round == pytest.approx(coding / 0.7 + adding / 0.025)
    assert costs.most_cpu_rank(2.0, is_flush=False) == rank
    assert costs.most_cpu_rank(2.0, is_flush=True) == 128


@pytest.mark.parametrize("step", [0.3, 0.6, 0.87, 0.88, 2])
def test_a_cpus_round_does_not_shrink_when_coding_moves_to_a_thread(step):
    """ALBERT's weights, for which that happens below 0.875 s a step."""
    costs = CodingTime()
    costs.values, costs.step = 11_700_000, step
    costs.note_coding(0, True, 0.17, in_a_thread=not costs.is_cheap_on_a_cpu)
    assert costs.shortest_round == pytest.approx(min(0.17 / 0.025, 8 * step))


@pytest.mark.parametrize(("steps", "rank"), [(2, 32), (8, 40), (16, 80), (32, 128)])
def test_a_cpu_sends_no_more_for_each_step_on_a_roomy_link(steps, rank):
    own = stacks_of([TrainedWeight(torch.zeros(768, 768), False, False) for _ in range(24)])
    budget = Budget(own)
    assert budget.codec_for(own[0], budget.most_cpu_bits(steps), 128, 0).rank == rank


@pytest.mark.parametrize("step", [0.5, 2.0])
def test_a_member_keeps_to_that_whether_or_not_it_codes_in_a_thread(step):
    exchange = DeltaExchange(SimpleNamespace(rank=1, size=2, stats=CommStats()), 1e8, [])
    exchange.add(stacks_of([TrainedWeight(torch.zeros(768, 768), False, False) for _ in range(24)]))
    exchange.coding.step, sent = step, queue.SimpleQueue()
    assert exchange.coding.is_cheap_on_a_cpu == (step == 2.0)
    exchange.channel.send = sent.put
    exchange.send_next(8 * step)
    change = merging.Change(*wire.decode(sent.get(timeout=60))[1])
    assert (change.codec, change.settings[0]) == ("LowRank", 40)


def test_a_rounds_length_can_be_read_while_another_thread_notes_its_work():
    costs = CodingTime()
    with ThreadPoolExecutor(1) as thread:
        noting = thread.submit(lambda: [costs.note_coding(stack, True, 0.7, True) for stack in range(300_000)])
        while not noting.done():
            assert costs.shortest_round >= 0
    assert costs.shortest_round == pytest.approx(300_000)


def test_merge_factors():
    assert merge_factors([30, 10], is_adaptive=False) == [0.75, 0.25]
    assert merge_factors([30, 10], is_adaptive=True) == pytest.approx([math.sqrt(0.75), 0.5])
    assert merge_factors([8, 0], is_adaptive=True) == [1, 0]
    assert sum(merge_factors([1] * 8, is_adaptive=True)) == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("step", "link", "coding", "seconds"),
    [(0.1, 9, 0, 1.6), (0.1, 0.7, 0, 0.7), (2, 0.7, 0, 4), (0.1, 0, 3, 3), (0.1, 9, 100, 6.4), (0.001, 9, 0, 0.24)],
)
def test_a_round_is_2_to_16_steps_unless_coding_or_the_round_trip_needs_longer(step, link, coding, seconds):
    cadence = SyncSchedule(LinkSpeed(0.04, 1e6))
    for number in range(100):
        cadence.update([Report(step / 2, coding, False, False), Report(step if number else 5, 0, False, False)])
    assert cadence.round_seconds(link) == pytest.approx(seconds, rel=0.03)


def test_a_slow_first_step_never_sizes_a_message():
    cadence = SyncSchedule(LinkSpeed(0.04, 1e6))
    for seconds in [5, 0.1, 0.1, 0.1]:
        cadence.update([Report(seconds, 0, False, False)])
        assert cadence.step <= 0.1
    assert cadence.step == 0.1


def test_the_rate_follows_a_link_that_slows_and_recovers():
    throttle, queued, rates = RateController(1e6), 0.0, []
    for real in [1e6] * 50 + [3e5] * 200 + [1e6] * 100:
        queued = max(0.0, queued + 0.1 * (throttle.rate / real - 1))
        throttle.update(12345.0, queued)
        rates.append(throttle.rate)
    assert rates[49] == rates[-1] == 0.88e6
    assert sum(rates[150:250]) / 100 == pytest.approx(3e5, rel=0.2)
