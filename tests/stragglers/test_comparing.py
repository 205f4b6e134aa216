"""The comparison of paces, on made-up sample windows."""

import random

import pytest
from msgspec.structs import replace

from whyhang.analysis.live.states.unprobed import all_iterate
from whyhang.collect.paces import SampleHistory
from whyhang.collect.windows import RankSample, SampledRank, WindowPlan
from whyhang.diagnosing import diagnose
from whyhang.model import Evidence, Frame, Hotspot, Pace, SampleWindow
from whyhang.model.storage import decode, encode


def pace(rank, waits, size=3, steps=30, **more):
    windows = (
        SampleWindow(2.0 * n, 2.0, 80, steps or 30, steps, {"collective": w}, **more) for n, w in enumerate(waits)
    )
    return Pace(rank, size, windows=tuple(windows))


def named(*paces):
    evidence = decode(encode(Evidence("run", paces=paces)), "made up")
    return [rank for straggler in diagnose(evidence).stragglers for rank in straggler.ranks]


@pytest.mark.parametrize("size", [2, 3, 8, 64])
def test_chance_names_nobody_however_often_it_is_asked(size):
    for seed in range(400 // size):
        dice = random.Random(seed)
        waits = [[dice.gauss(0.3, 0.07) for _ in range(24)] for _ in range(size)]
        for count in (4, 6, 9, 24):
            assert not named(*(pace(rank, own[:count], size) for rank, own in enumerate(waits))), seed


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_renumbering_the_ranks_only_renumbers_the_answer(order):
    assert named(*(pace(rank, [wait] * 6) for rank, wait in zip(order, (0.6, 0.0, 0.6), strict=True))) == [order[1]]


@pytest.mark.parametrize(
    ("ranks", "advances"),
    [
        pytest.param([(12, {"backward": 0.04}), (9, {})], True, id="even"),
        pytest.param([(12, {}), (9, {"collective": 0.02})], False, id="both poll"),
        pytest.param([(12, {"backward": 0.04}), (0, {})], False, id="one stands still"),
        pytest.param([(12, {"backward": 0.04}), (0, {"collective": 1.0})], False, id="one waits"),
    ],
)
def test_ranks_that_hardly_wait_advance_if_all_go_round_and_one_is_seen_to_train(ranks, advances):
    windows = [SampleWindow(0.0, 2.0, 80, iterations, inside=inside) for iterations, inside in ranks]
    assert all_iterate([Pace(rank, 2, windows=(window, window)) for rank, window in enumerate(windows)]) == advances


@pytest.mark.parametrize("sampled", [0, 2])
@pytest.mark.parametrize(("busy", "late"), [(0.0, [1]), (1.0, [])])
def test_a_loader_is_compared_with_that_of_whichever_peer_was_sampled(sampled, busy, late):
    def at(line, doing, paced):
        return replace(paced, hotspots=(Hotspot((Frame("train.py", line, "main"),), doing, "trainer", 0.9),))

    peers = (pace(n, [wait] * 6, workers_busy=busy if n == sampled else None) for n, wait in ((0, 0.88), (2, 0.87)))
    assert named(at(5, "loader", pace(1, [0] * 6, workers_busy=1.0)), *(at(9, "collective", p) for p in peers)) == late


def test_a_delay_that_has_ended_is_forgotten():
    assert named(pace(0, [0.7] * 8 + [0] * 4), pace(1, [0] * 12)) == []


def test_one_light_rank_does_not_make_stragglers_of_many():
    assert named(pace(0, [0.6] * 8, 8), *(pace(rank, [0] * 8, 8) for rank in range(1, 8))) == []


@pytest.mark.parametrize("steps", [0, 3, 300])
def test_a_rank_that_steps_at_its_own_rate_is_no_measure_of_the_others(steps):
    assert named(pace(0, [0.9] * 8, steps=steps), pace(1, [0] * 8), pace(2, [0] * 8)) == []


def test_a_rank_that_is_kept_from_its_core_is_named_only_after_minutes():
    waiter, crowded = pace(0, [0.4] * 24, 2), pace(1, [0] * 24, 2, awaits_core=0.4)
    assert named(waiter, crowded) == []
    slowly = [
        Pace(p.rank, 2, windows=tuple(replace(s, at_s=60 * s.at_s) for s in p.windows)) for p in (waiter, crowded)
    ]
    assert "waiting for a CPU core" in diagnose(Evidence("run", paces=tuple(slowly))).stragglers[0].summary


def test_a_week_of_spells_takes_no_more_room_than_an_afternoon_and_covers_all_of_it():
    sample_history, sizes = SampleHistory([SampledRank(1, 0, 2)], None), []
    for number in range(5040):
        hotspots = {Hotspot((Frame("train.py", number % 500 + n, "step"),), "", "trainer", 0): 0.2 for n in range(5)}
        sample_history.add([RankSample(SampleWindow(120.0 * number, 2.0, 80, 30), hotspots)], WindowPlan(0))
        sizes.append(len(encode(Evidence("run", paces=sample_history.paces))) if number in (150, 5039) else 0)
    assert sizes[-1] < 1.1 * sizes[150]
    days = [int(window.at_s // 86400) for window in sample_history.paces[0].windows]
    assert min(map(days.count, range(7))) >= 3
