"""The supervisor follows journals as they grow, wrap and are cleared, and compares only the ranks of one launch."""

import time

import pytest
from pairing.journal_writers import GRADIENTS, LOSS, Rank, call_at, watch_of

from whyhang.diagnosing import diagnose
from whyhang.model import Evidence
from whyhang.probe.journal_layout import RING
from whyhang.supervise.injection import probe_folder


@pytest.fixture
def probes(caplog):
    caplog.set_level("DEBUG")
    with probe_folder() as folder:
        yield folder
    assert not [record for record in caplog.get_records("call") if record.exc_info], "the watch has failed"


def train(ranks, watch, steps, **options):
    for rank in ranks:
        rank.train(steps, **options)
    watch.tick()


def skip_on(odd, ranks, watch):
    for rank in ranks:
        rank.train(1, calls=[GRADIENTS] if rank is odd else [GRADIENTS, LOSS])
    train(ranks, watch, 3)


def warned(watch):
    """Return the culprits, line and collective of each warning."""
    warnings = diagnose(watch.add_to(Evidence("run"))).warnings
    return [(warning.culprit_ranks, warning.went_wrong_at.line, warning.divergence.seq) for warning in warnings]


def test_a_skip_is_found_after_the_ring_has_gone_round(probes):
    watch = watch_of(probes)
    ranks = [Rank(probes, rank, 4) for rank in range(4)]
    for _ in range(10):
        train(ranks, watch, 1000)
    assert not watch.take_notice()
    skip_on(ranks[2], ranks, watch)
    assert warned(watch) == [((2,), 20, 20_002)]
    assert [watch.take_notice(), watch.take_notice()] == [True, False]


def test_calls_that_the_ring_has_lost_are_passed_over(probes):
    watch = watch_of(probes)
    ranks = [Rank(probes, rank, 2) for rank in range(2)]
    train(ranks, watch, 10)
    train(ranks, watch, RING)
    skip_on(ranks[0], ranks, watch)
    assert warned(watch) == [((0,), 20, 2 * (RING + 10) + 2)]


def test_a_skip_is_found_when_its_pairs_come_one_at_a_time(probes):
    watch = watch_of(probes)
    ranks = [Rank(probes, rank, 2) for rank in range(2)]
    for step in range(12):
        for rank in ranks:
            rank.train(1, calls=[GRADIENTS] if (rank, step) == (ranks[1], 8) else [GRADIENTS, LOSS])
            watch.tick()
    assert warned(watch) == [((1,), 20, 18)]


def test_a_journal_that_fills_up_and_begins_anew_is_still_followed(probes):
    watch = watch_of(probes)
    ranks = [Rank(probes, rank, 2, groups=("0", "1")) for rank in range(2)]
    sizes = [("all_gather", (size,), "float32", GRADIENTS[3]) for size in range(20_000)]
    for first in range(0, len(sizes), 2000):
        train(ranks, watch, 1, calls=sizes[first : first + 2000], groups=["1"])
    train(ranks, watch, 10)
    skip_on(ranks[1], ranks, watch)
    assert warned(watch) == [((1,), 20, 22)]


def test_a_withdrawn_call_is_not_compared(probes):
    watch = watch_of(probes)
    ranks = [Rank(probes, rank, 2) for rank in range(2)]
    train(ranks, watch, 10)
    ranks[1].train(1, calls=[LOSS])
    ranks[1].journal.series("0").withdraw()
    ranks[1].steps -= 1
    watch.tick()
    train(ranks, watch, 20)
    assert warned(watch) == []


def test_a_rank_that_has_lost_count_is_not_compared(probes):
    watch = watch_of(probes)
    ranks = [Rank(probes, rank, 2) for rank in range(2)]
    train(ranks, watch, 10)
    ranks[1].facts.lost_count = True
    ranks[1].save_facts()
    skip_on(ranks[1], ranks, watch)
    assert warned(watch) == []


def test_ranks_of_two_launches_are_not_compared(probes):
    """In the second launch, all ranks leave a call out together. Against the first, that would be a skip."""
    watch = watch_of(probes)
    train([Rank(probes, rank, 2) for rank in range(2)], watch, 40)
    again = []
    came_at = time.time()
    for rank in range(2):
        again.append(Rank(probes, rank, 2, launch=1, came_at=came_at))
        again[-1].train(10)
        again[-1].train(1, calls=[GRADIENTS])
        train(again[-1:], watch, 20)
    assert warned(watch) == []
    skip_on(again[1], again, watch)
    assert [culprits for culprits, _, _ in warned(watch)] == [(1,)]


def test_two_worlds_at_once_are_kept_apart(probes):
    watch = watch_of(probes)
    one = Rank(probes, 0, 2)
    other = Rank(probes, 1, 2, address="tcp://127.0.0.1:2")
    train([one, other], watch, 10)
    skip_on(other, [one, other], watch)
    assert warned(watch) == []


def test_arms_that_have_paired_long_ago_are_not_looked_at_again(probes):
    watch = watch_of(probes)
    ranks = [Rank(probes, rank, 2) for rank in range(2)]
    arms = [call_at(30), call_at(32)]
    ranks[0].train(1, calls=arms)
    ranks[1].train(1, calls=arms[::-1])
    for _ in range(8):
        train(ranks, watch, 1000, calls=arms)
    ranks[0].train(1, calls=arms)
    ranks[1].train(1, calls=arms[::-1])
    train(ranks, watch, 10, calls=arms)
    assert warned(watch) == []
