"""Shares that follow speed, and what `--sync auto` chooses."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.data.shares import cut
from potluck.parallel.balancing import choice
from potluck.parallel.balancing.balance import Balancer, best_sizes
from potluck.parallel.balancing.forecast import JobLength, Traffic, forecast
from potluck.parallel.balancing.lag import LagCorrector
from potluck.parallel.balancing.probe import LinkSpeed
from potluck.parallel.balancing.timing import StepTiming
from potluck.parallel.balancing.trial import ShareTrial

MANY = 1 << 20


def settle(costs, fixed=(0.0, 0.0), limits=(MANY, MANY), look_alike=False, noise=0.0, total=64):
    """The balancer after 200 steps on devices that take `costs` seconds a sample."""
    balancer, chance = Balancer((1.0,) * len(costs), look_alike), random.Random(0)
    for step in range(200):
        length = chance.uniform(0.5, 2)
        laps = []
        for rank, size in enumerate(max(size, 1) for size in cut(total, balancer.proportions)):
            seconds = costs[rank] * size * length * chance.uniform(1 - noise, 1 + noise)
            laps.append(
                StepTiming(size, total, limits[rank], seconds, fixed[rank] + 30.0 * (rank == 0 and step % 40 == 7))
            )
        balancer.update(laps)
    return balancer


def test_shares_follow_speed_through_long_batches_and_stalls():
    assert cut(64, settle([0.003, 0.009]).proportions) == (48, 16)
    assert cut(64, settle([0.003, 0.009], noise=0.1).proportions) == pytest.approx((48, 16), abs=2)


def test_a_spare_sample_goes_to_the_device_that_it_delays_least():
    assert cut(64, settle([0.01, 0.031]).proportions) == (49, 15)


def test_memory_limits_a_share():
    assert cut(64, settle([0.003, 0.009], limits=(40, MANY)).proportions) == (40, 24)


def test_like_devices_keep_equal_shares_unless_they_plainly_differ():
    assert settle([0.003, 0.0034], look_alike=True, noise=0.1).proportions == (0.5, 0.5)
    assert cut(64, settle([0.003, 0.009], look_alike=True).proportions) == (48, 16)


@pytest.mark.parametrize(("slow_windows", "sizes"), [([2, 4], (16, 16)), ([2, 3], (15, 17))])
def test_a_small_difference_moves_the_shares_only_if_it_lasts(slow_windows, sizes):
    balancer = Balancer((1.0, 1.0), look_alike=False)
    while balancer.windows <= slow_windows[-1]:
        seconds = 0.055 * (1.15 if balancer.windows in slow_windows else 1)
        balancer.update([StepTiming(16, 32, MANY, seconds), StepTiming(16, 32, MANY, 0.055)])
    assert cut(32, balancer.proportions) == sizes


def test_a_drag_is_left_idle_unless_its_memory_is_needed():
    balancer = settle([0.003, 0.003], fixed=(0.0, 1.0))
    assert (balancer.idle, balancer.proportions) == ({1}, (1.0, 0.0))
    assert not settle([0.003, 0.003], fixed=(0.0, 1.0), limits=(40, MANY)).idle


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("growing", [0.0, 0.1])
def test_shares_stay_near_equal_when_time_hardly_depends_on_them(seed, growing):
    """Case 64."""
    balancer, chance, seen = Balancer((1.0, 1.0), look_alike=False), random.Random(seed), []
    for _ in range(5000):
        seen.append(sizes := cut(32, balancer.proportions))
        seconds = [0.05 * (1 - growing + growing * size / 16) * chance.uniform(0.95, 1.05) for size in sizes]
        balancer.update([StepTiming(sizes[0], 32, MANY, 1.15 * seconds[0]), StepTiming(sizes[1], 32, MANY, seconds[1])])
    assert min(map(min, seen)) >= 12


def run_apart(seconds_of, usual=(0.5, 0.5), total=32, limit=MANY):
    """Each rank's time for 600 steps, and the sizes of each step. Timings arrive 8 steps late."""
    corrector, proportions, unread, seen = LagCorrector(len(usual)), usual, [], []
    for step in range(600):
        seen.append(sizes := cut(total, proportions))
        unread.append([StepTiming(size, total, limit, seconds_of(step, rank, size)) for rank, size in enumerate(sizes)])
        if step >= 8:
            proportions = corrector.update(unread[step - 8], usual)
    return [sum(timing.busy for timing in own) for own in zip(*unread, strict=True)], seen


@pytest.mark.parametrize("total", [32, 512])
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_rank_that_always_gets_the_longest_texts_catches_up(ranks, total):
    def seconds_of(step, rank, size):
        return 0.5 * size / total * ranks * (4 if rank == 1 and step % 50 == 10 else 1)

    times, _ = run_apart(seconds_of, (1.0,) * ranks, total * ranks // 2)
    # With fixed shares, it would end 18 steps behind.
    assert max(times) - min(times) < 3 * times[0] / 600


def test_noise_moves_no_sample():
    chance = random.Random(0)
    _, seen = run_apart(lambda step, rank, size: 0.003 * size * chance.uniform(0.9, 1.1))
    assert set(seen) == {(16, 16)}


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, (17, 15)),
        ({"limit": 16}, (16, 16)),
        ({"total": 12}, (6, 6)),
        ({"usual": (0.5, 0.5, 0.0)}, (17, 15, 0)),
    ],
)
def test_a_rank_that_cannot_catch_up_gives_away_a_sixteenth_at_most(options, sizes):
    _, seen = run_apart(lambda step, rank, size: [0.1, 0.2, 0.0][rank], **options)
    assert set(seen[20:]) == {sizes}


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("fixed", [0.0, 0.1, 0.5])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_trial_of_shares_finds_what_one_machine_would_take(ranks, fixed, accumulate):
    trial, chance, coming = ShareTrial((1.0,) * ranks), random.Random(0), [(1.0,) * ranks] * 5
    total = 32 * accumulate
    while not trial.is_over:
        coming += [trial.next_proportions()] * accumulate
        sizes = list(map(sum, zip(*(cut(32, coming.pop(0)) for _ in range(accumulate)), strict=True)))
        seconds = [0.1 * (fixed + (1 - fixed) * size / total) * chance.uniform(0.99, 1.01) for size in sizes]
        trial.update([StepTiming(size, total, MANY, own) for size, own in zip(sizes, seconds, strict=True)])
    assert choice.seconds_alone(trial.timings(), [range(1)]) == pytest.approx(0.1, rel=0.06)
    assert trial.next_proportions() == (1.0,) * ranks


@pytest.mark.parametrize("gap", [3, 4, 5])
def test_a_trial_of_shares_loads_the_ranks_alike_though_timings_skip_steps(gap):
    """They do while the lead grows. What one rank has done more, the other waits for at the epoch's end."""
    trial, unread, ahead = ShareTrial((1.0, 1.0)), [], [0]
    while not trial.is_over:
        unread.append(sizes := cut(32, trial.next_proportions()))
        ahead.append(ahead[-1] + sizes[0] - sizes[1])
        if len(ahead) % gap:
            trial.update([StepTiming(size, 32, MANY, 0.003 * size) for size in unread.pop(0)])
    assert max(map(abs, ahead)) == 8


@pytest.mark.parametrize(
    ("steps", "mbit", "gain", "words"),
    [
        (939, 20, 1.73, "over 939 steps"),
        (20, 20, 0.76, "as with LoRA"),
        (None, 20, 1.82, "steps is better run on one machine"),
        (939, 2, 1.72, "one machine may reach a better accuracy"),
    ],
)
def test_the_forecast_counts_the_start_and_the_end(steps, mbit, gain, words):
    load = Traffic(LinkSpeed(0.04, mbit * 125_000), 2, 440_000_000, 3_000_000)
    expected = forecast(load, JobLength(steps), "local", 0.055, 0.1)
    assert expected.gain == pytest.approx(gain, abs=0.04)
    assert words in expected.text


@given(st.lists(st.tuples(st.floats(1e-5, 10), st.floats(0, 1), st.integers(1, 300)), min_size=1, max_size=8))
def test_sizes_cover_the_batch_within_each_limit(devices):
    sizes = best_sizes([StepTiming(8, 128, limit, scaling, fixed) for scaling, fixed, limit in devices])
    assert sum(sizes) >= 128 - 1e-6
    if sum(limit for *_, limit in devices) >= 128:
        assert all(size <= limit for size, (*_, limit) in zip(sizes, devices, strict=True))


@pytest.mark.parametrize(
    ("mbit", "step", "megabytes", "method", "words"),
    [
        (10_000, 2.0, 47, "exact", "Expect 1.9 times"),
        (50, 3.0, 47, "compressed", "can cost a little accuracy"),
        (50, 0.05, 47, "local", "can cost accuracy"),
        (50, 0.0, 0.01, "exact", "The fastest machine alone would be faster"),
    ],
)
def test_auto_takes_the_most_exact_method_that_keeps_devices_busy(mbit, step, megabytes, method, words):
    load = Traffic(LinkSpeed(0.04, mbit * 125_000), 2, int(megabytes * 1e6), int(megabytes * 15_000))
    laps = [StepTiming(32, 64, MANY, step, 0.001)] * 2
    chosen = choice.choose(load, laps, alone := choice.seconds_alone(laps, [range(1), range(1, 2)]))
    assert chosen.method == method
    assert words in chosen.explain(load) + forecast(load, JobLength(), method, chosen.steps[method], alone).text


def test_auto_counts_the_link_while_one_rank_still_hides_it():
    load = Traffic(LinkSpeed(0.04, 5e6), 2, 47_000_000, 700_000)
    laps = [
        StepTiming(32, 64, MANY, 1.3, 0.02, 0.05, waited=2.7),
        StepTiming(32, 64, MANY, 3.9, 0.06, 0.15, waited=0.0),
    ]
    assert choice.choose(load, laps, 2.6, "compressed").method == "local"
