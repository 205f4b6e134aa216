"""What a report shows of a library's frames, of an import, and of a long text."""

import json

import click
import pytest
from harness import ROOT
from msgspec.structs import replace
from share.made_up import SITE, STEP
from share.test_reports import both

from whyhang.cluster.loading import load_evidence
from whyhang.diagnosing import diagnose
from whyhang.knowledge.devices import NO_DRIVER
from whyhang.model import Activity, Diagnosis, Evidence, Frame, Machine, Package, Process, Snippet, Stall, Thread
from whyhang.model.text import whole_sentences
from whyhang.report.json_report import render_json
from whyhang.report.terminal import render_terminal

SHARED = tuple(Frame(f"{SITE}/fitter/loop.py", line, f"outer_{line}") for line in range(1, 9))
INNER = tuple(Frame(f"{SITE}/fitter/sync.py", line, f"inner_{line}") for line in range(1, 9))
BAR = Frame(f"{SITE}/fitter/bar.py", 70, "show_metrics")
WAIT = Frame("/usr/lib/python3.11/threading.py", 331, "wait")
IMPORTLIB = Frame("<frozen importlib._bootstrap>", 1176, "_find_and_load")
TOP_OF_TORCH = Frame(f"{SITE}/torch/__init__.py", 5, "<module>")
PROGRAM = Frame(STEP.file, 3, "<module>")
FITTER = Package(f"{SITE}/fitter", "deep-fitter", "2.6", (Snippet(BAR.file, BAR.line, "metrics = self.reduce()"),))
COMPUTING = Activity(1.0, cpu=1.0, computed_ago_s=0, strained_ago_s=0)


def stalled(*stacks, activity=None, **fields):
    """Return a job with one rank for each stack, or with no ranks if there is one stack."""
    threads = [Thread(stack, main=True, activity=activity or Activity(1.0, still_for_s=60)) for stack in stacks]
    processes = tuple(
        Process(rank if len(stacks) > 1 else None, host="a", pid=100 + rank, state="alive", threads=(thread,), **fields)
        for rank, thread in enumerate(threads)
    )
    stall = Stall(quiet_for_s=60, samples=5, patience_s=10, watched_for_s=60)
    return Evidence("run", processes, (Machine("a", packages=(FITTER,)),), stall=stall, gaps=(NO_DRIVER,))


@both
def test_the_frames_where_ranks_part_are_never_folded_and_the_whole_stack_follows(read):
    in_a_hook = Frame(f"{SITE}/fitter/loop.py", 20, "end_epoch")
    stacks = (*INNER, BAR, in_a_hook, *SHARED, STEP), (*INNER, replace(in_a_hook, line=21), *SHARED, STEP)
    text = read(stalled(*stacks), Diagnosis("hung")).text
    folded = text[: text.index("outer_4")]
    assert all(part in folded for part in ("bar.py:70", "metrics = self.reduce()", "loop.py:20", "library frames"))
    assert all(frame.function in text for frame in (*SHARED, *INNER))
    assert "deep-fitter 2.6" in text


@both
def test_a_wait_that_a_library_asked_for_is_shown_in_every_format(read):
    evidence = stalled((WAIT, BAR, *SHARED, PROGRAM))
    diagnosis = diagnose(evidence)
    for text in (read(evidence, diagnosis).text, click.unstyle(render_terminal(diagnosis))):
        assert "In deep-fitter 2.6, at fitter/bar.py:70, in show_metrics" in text and "metrics = self.reduce()" in text
    report = json.loads(render_json(diagnosis))
    assert report["findings"][0]["in_library"]["version"] == "2.6"
    assert report["findings"][0]["culprits"] == [{"rank": None, "host": "a", "pid": 100, "gpu": None}]
    assert report["warnings"] == []


@pytest.mark.parametrize("asker", [STEP, Frame(f"{SITE}/requests/api.py", 59, "get")])
def test_a_wait_that_the_user_asked_for_is_in_no_library(asker):
    assert diagnose(stalled((WAIT, asker, STEP, *SHARED, PROGRAM))).findings[0].in_library is None


@pytest.mark.parametrize("uses_gpu", [False, True])
def test_only_a_job_on_a_gpu_misses_the_driver(uses_gpu):
    assert (NO_DRIVER in diagnose(stalled((WAIT, PROGRAM), uses_gpu=uses_gpu)).gaps) == uses_gpu


@pytest.mark.parametrize("callers", [(), (PROGRAM,)])
def test_an_import_has_no_culprit_and_no_line_of_importlib(callers):
    importing = (IMPORTLIB, TOP_OF_TORCH, IMPORTLIB, *callers)
    diagnosis = diagnose(stalled(importing, (WAIT, STEP), activity=COMPUTING))
    finding = diagnosis.findings[0]
    assert finding.summary.startswith("Rank 0 is still importing torch")
    assert (finding.culprit_ranks, finding.culprits) == ((), ())
    assert "importlib" not in repr(diagnosis)


def test_the_step_is_not_that_of_a_rank_which_could_not_write_its_last_ones():
    evidence = stalled((WAIT, PROGRAM), (WAIT, STEP), step=104)
    suspended = replace(evidence.processes[1], state="stopped", step=77)
    assert diagnose(replace(evidence, processes=(evidence.processes[0], suspended))).step == 104


def test_a_silent_supervisors_name_is_not_given_as_a_host():
    case = ROOT / "tests/corpus/cases/nodes/a_supervisor_that_falls_silent_with_its_rank_is_the_suspect"
    finding = diagnose(load_evidence(sorted(case.glob("*.evidence.json")), lambda *_: None)).findings[0]
    assert [(culprit.rank, culprit.host) for culprit in finding.culprits] == [(1, "node07")]


def test_the_users_own_work_at_the_top_of_a_module_is_no_import():
    diagnosis = diagnose(stalled((Frame("/proj/data.py", 7, "<module>"), IMPORTLIB, PROGRAM), activity=COMPUTING))
    assert "working at data.py:7" in diagnosis.findings[0].summary


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("It is full. It has 2.5 GiB in use. See the manual for more.", "It is full. It has 2.5 GiB in use."),
        (
            "One sentence that is longer than the room for it. A second.",
            "One sentence that is longer than the room for it.",
        ),
        ("No full stop, e.g. In a message that is longer than the room", None),
        ("The last completed work is 21.This is most likely caused by it", "The last completed work is 21."),
        (
            "Bad. The detail that matters comes in the second sentence. Not here.",
            "Bad. The detail that matters comes in the second sentence.",
        ),
        ("data " * 200, "data " * 7 + "..."),
    ],
)
def test_a_text_is_cut_between_sentences(text, shown):
    assert whole_sentences(text, 40) == (shown or text)
