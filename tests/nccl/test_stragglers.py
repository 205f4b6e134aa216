"""Stragglers on simulated NCCL, where a host's own time says little."""

import pytest
from msgspec.structs import replace
from nccl.simulator import Layout
from nccl.timing import DELAY_LINE, paces_of

from whyhang.diagnosing import diagnose
from whyhang.model import Evidence

LAYOUTS = [Layout(data=2), Layout(data=8), Layout(tensor=2, data=4), Layout(tensor=4, data=4, experts=True)]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout.tensor}x{layout.data}")
each_source = pytest.mark.parametrize("source", ["recorder", "gpu"])


def answer(paces):
    return diagnose(Evidence("run", paces=tuple(paces)))


@each_layout
@each_source
def test_a_late_host_is_named_and_not_those_that_it_makes_late(layout, source):
    for seed in range(4):
        late = seed * 3 % layout.size
        even = paces_of(layout, seed, source)
        paces = paces_of(layout, seed, source, late={late: 0.15})
        (straggler,) = answer(paces).stragglers
        assert (straggler.ranks, straggler.at.line) == ((late,), DELAY_LINE)
        assert abs(straggler.share_of_time - (1 - even[0].windows[0].length_s / paces[0].windows[0].length_s)) < 0.1


@each_layout
@each_source
def test_a_host_that_is_busy_while_its_device_works_is_not(layout, source):
    assert not answer(paces_of(layout, 0, source, behind={1: 0.035})).stragglers


@each_source
def test_the_stages_of_a_pipeline_wait_in_turn(source):
    assert not answer(paces_of(Layout(tensor=2, data=2, pipeline=3), 0, source)).stragglers


@each_layout
def test_a_throttled_gpu_shows_only_by_its_clock(layout):
    (straggler,) = answer(paces_of(layout, 0, "gpu", throttled=1)).stragglers
    assert (straggler.ranks, straggler.at, straggler.share_of_time) == ((1,), None, 0.5)
    assert "the device" in straggler.summary
    assert not answer(paces_of(layout, 0, "recorder", throttled=1)).stragglers


def test_with_neither_source_there_is_no_telling():
    paces = paces_of(Layout(), 0, "recorder", late={1: 0.15})
    diagnosis = answer(replace(p, windows=tuple(replace(s, queued=None) for s in p.windows)) for p in paces)
    assert (diagnosis.stragglers, [gap.kind for gap in diagnosis.gaps]) == ((), ["pace"])
