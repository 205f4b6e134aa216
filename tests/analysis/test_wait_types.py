"""Every row of a wait is complete, and can be reached."""

import pytest
from corpus.saved import CASES, evidence_of

from whyhang.analysis.live.graph import Graph
from whyhang.analysis.live.graph.links import RULES
from whyhang.analysis.live.states import JobView
from whyhang.knowledge import waits
from whyhang.model import Frame, Kind, State, WaitType
from whyhang.wording.waits import awaited

GENERAL_ROWS = [row for row in waits.WAIT_TYPES if row.is_general]


def name_of(row):
    return f"{row.kind.value}-{row.name}"


def library_stack(pattern):
    """Return the shortest stack that fits a pattern."""
    frame = Frame(f"/usr/lib/python3.12/{pattern.file}", 1, pattern.functions[0] if pattern.functions else "f")
    return (frame, *library_stack(pattern.inside)) if pattern.inside else (frame,)


def state_in(row):
    return State(row.kind, wait=waits.make_wait(row))


def test_each_kind_of_wait_has_one_general_row_and_an_edge_rule():
    assert sorted(row.kind.value for row in GENERAL_ROWS) == sorted(kind.value for kind in RULES)
    assert {row.kind for row in waits.WAIT_TYPES} == RULES.keys()


def test_no_two_rows_share_a_constant():
    assert set(waits.WAIT_TYPES) == {value for value in vars(waits).values() if isinstance(value, WaitType)}


def test_each_kind_of_wait_has_a_saved_case():
    saved = {node.kind for case in CASES for node in Graph(JobView(evidence_of(case))).involved}
    assert saved >= {*RULES, Kind.COLLECTIVE}


@pytest.mark.parametrize("row", waits.WAIT_TYPES, ids=name_of)
def test_each_wait_says_what_it_is_for(row):
    assert bool(row.awaited) == (row not in (waits.RUNNING, waits.UNKNOWN))
    assert "{" not in awaited(state_in(row))


@pytest.mark.parametrize("row", [row for row in waits.WAIT_TYPES if row.frames or row.task_frames], ids=name_of)
def test_no_row_is_hidden_by_an_earlier_one(row):
    for pattern in row.frames:
        assert waits.wait_in_library(library_stack(pattern), None, False).type is row
    for pattern in row.task_frames:
        assert waits.type_of_task_wait(library_stack(pattern)) is row


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([waits.SIGNAL], None),
        ([waits.LOCK], "lock_deadlock"),
        ([waits.POLL], None),
        ([waits.LOCK_FILE], "blocked_io"),
        ([waits.ZEROMQ], "blocked_io"),
        ([waits.LOCK_FILE, waits.SIGNAL], None),
        ([waits.SOCKET, waits.ASYNC_LOCK], "blocked_io"),
    ],
)
def test_every_kind_and_the_deepest_variety_give_the_cause(rows, cause):
    states = [state_in(row) for row in rows]
    assert waits.cause_of(states, deepest=states[-1]) == cause
