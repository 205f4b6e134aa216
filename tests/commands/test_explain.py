"""`explain` puts together all that it is given, and its own errors never read as a hang."""

import os
import pickle

import pytest
from cluster.made_up import node
from harness import WHYHANG
from logs.writers import each, py_spy, timeout
from msgspec.structs import replace
from nccl.recorder import Recorder

from whyhang.model import Activity, Ending, Evidence, Exit, Process, Syscall
from whyhang.model.storage import encode, save

pytestmark = pytest.mark.core  # No job is started.

XID = "NVRM: Xid (PCI:0000:44:00): 79, pid=811, GPU has fallen off the bus.\n"


def saved(box, evidence, name="a"):
    (box.folder / "run").mkdir(exist_ok=True)
    save(evidence, box.folder / "run" / f"{name}.evidence.json")
    return box.folder / "run"


@pytest.mark.parametrize("inside", [True, False], ids=["in its folder", "named apart"])
def test_dmesg_beside_a_saved_run_is_read(box, inside):
    run = saved(box, Evidence("run", (Process(0, 1, state="exited", exit=Exit(1)),), ending=Ending(1)))
    dmesg = box.write("run/dmesg.txt" if inside else "dmesg.txt", XID)
    explain = box.whyhang("explain", run, *[dmesg] * (not inside))
    assert (explain.status, explain.report["verdict"], explain.finding["cause"]) == (1, "failed", "gpu_fault")


def test_a_stack_beside_dumps_gives_the_line(box):
    for rank in range(3):
        recorder = Recorder({"0": (0, 1, 2)})
        recorder.record("0", "all_reduce", finished=True)
        if rank != 1:
            recorder.record("0", "all_reduce", finished=False)
        (box.folder / f"trace_{rank}").write_bytes(pickle.dumps(recorder.dump()))
    box.write(
        "stacks.txt", "Rank 1:\n" + py_spy(801, [("/proj/fit.py", 9, "<module>"), ("/proj/fit.py", 66, "upload")])
    )
    explain = box.whyhang("explain", *sorted(box.folder.glob("trace_*")), "stacks.txt").wait()
    assert (explain.finding["culprit_ranks"], explain.finding["stuck_at"]["line"]) == ([1], 66), explain.stdout


def test_what_cannot_be_read_beside_what_can_is_a_gap(box):
    run = saved(box, node("a", [0, 1, 2], 4, odd=[1]))
    (run / "b.evidence.json").write_bytes(encode(node("b", [3], 4))[:300])
    explain = box.whyhang("explain", run, box.write("notes.txt", "Nothing happened.\n")).wait()
    assert explain.finding["cause"] == "collective_mismatch"
    whys = " ".join(gap["why"] for gap in explain.report["gaps"])
    assert "b.evidence.json is damaged" in whys
    assert "notes.txt is recognised" in whys


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_log_gives_the_same_report_however_it_was_saved(box, encoding):
    text = each(timeout, (0, 1, 3))
    clean = box.whyhang("explain", box.write("job.log", text).name).wait()
    (box.folder / "job.log").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert clean.finding["culprit_ranks"] == [2]
    assert box.whyhang("explain", "job.log").wait().stdout == clean.stdout


def assert_one_line(started, status, words):
    assert (started.status, len(started.stderr.splitlines())) == (status, 1), started.stderr
    assert words in started.stderr


def test_evidence_that_breaks_the_analysis_gives_one_line(box):
    evidence = node("a", [0], 1)
    no_time = Activity(window_s=0, data_bytes=9, still_for_s=5, moved_data_ago_s=0)
    thread = replace(evidence.processes[0].threads[0], stack=(), activity=no_time, syscall=Syscall("read"))
    evidence = replace(evidence, processes=(replace(evidence.processes[0], threads=(thread,), history=None),))
    assert_one_line(box.whyhang("explain", saved(box, evidence)), 3, "Internal error")


@pytest.mark.parametrize("redirection", ["> /dev/full", ">&-"])
def test_output_that_cannot_be_written_gives_one_line(box, redirection):
    run = saved(box, node("a", [0, 1, 2], 3, odd=[1]))
    assert_one_line(box.start("sh", "-c", f'"$0" explain "$1" {redirection}', WHYHANG, run), 3, "Cannot write")


def test_a_reader_that_has_gone_gives_one_line(box):
    reader, writer = os.pipe()
    os.close(reader)
    explain = box.whyhang("explain", saved(box, node("a", [0, 1, 2], 3, odd=[1])), stdout=writer)
    os.close(writer)
    assert_one_line(explain, 3, "Broken pipe")


def test_an_error_of_our_own_before_the_job_starts_is_not_the_jobs_status(box):
    script = "import whyhang.supervise.supervisor as s; s.Signals = None; from whyhang.cli.main import main; main()"
    assert_one_line(box.start("python", "-c", script, "run", "--", "true"), 125, "Internal error")
