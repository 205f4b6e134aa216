"""Dumps that torch itself wrote, of real gloo ranks."""

import subprocess
import sys
from pathlib import Path

import pytest

from whyhang.diagnosing import diagnose
from whyhang.knowledge.packages import user_frame
from whyhang.readers.dumps import read_dumps

JOB = Path(__file__).with_name("jobs") / "write_gloo_dumps.py"


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    subprocess.run([sys.executable, JOB, folder], check=True, timeout=180)
    return folder


@pytest.mark.parametrize("kind", ["pickle", "json"])
def test_both_forms_show_who_waits(dumps, kind):
    evidence = read_dumps([dumps / kind])
    logs = [process.history.group("0") for process in evidence.processes]
    assert [(log.issued, log.completed, log.ranks) for log in logs] == [(6, 5, "0-2"), (5, 5, "0-2"), (6, 5, "0-2")]
    (pending,) = evidence.processes[0].history.pending
    assert (pending.call.op, pending.call.shape, pending.call.dtype) == ("all_reduce", (2, 3), "float32")
    assert not evidence.processes[0].uses_gpu


def test_the_pickle_has_the_users_line(dumps):
    (pending,) = read_dumps([dumps / "pickle"]).processes[0].history.pending
    assert "async_op=True" in JOB.read_text().splitlines()[user_frame(pending.call.stack).line - 1]


@pytest.mark.parametrize("kind", ["pickle", "json"])
def test_the_rank_that_never_came_is_named(dumps, kind):
    (finding,) = diagnose(read_dumps([dumps / kind])).findings
    assert (finding.cause, finding.culprit_ranks, finding.waiting_ranks) == ("rank_stuck", (1,), (0, 2))
