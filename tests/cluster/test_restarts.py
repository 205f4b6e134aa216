"""Starting again after a hang, and what is remembered of earlier ones."""

import os
import signal
from pathlib import Path

from cluster.nodes import NOTIFY, TRAINING, notifications
from harness import PYTHON, torchrun

HANGS_AT = TRAINING.with_name("hangs_at.py")
RESTART = ("--on-hang", "restart", "--patience", "3")
# It imports no torch, so it is quick. Each launch takes its line from the arguments.
DEADLOCKS = """
    import subprocess, sys, threading
    with open("launches", "a") as stream:
        stream.write("x")
        launch = stream.tell()
    lock = threading.Lock()
    lock.acquire()
    if sys.argv[launch : launch + 1] == ["here"]:
        lock.acquire()
    if sys.argv[launch : launch + 1] == ["there"]:
        lock.acquire()
    sys.exit(7 if sys.argv[launch : launch + 1] == ["fails"] else 0)
"""


def deadlocks(box, *places, options=RESTART):
    return box.run(PYTHON, box.write("job.py", DEADLOCKS), *places, options=options)


def launches(box):
    return len((box.folder / "launches").read_text())


def test_a_job_that_hangs_once_finishes_after_a_restart_with_one_notification(box):
    job = box.run(PYTHON, HANGS_AT, "4", options=(*RESTART, *NOTIFY, "--run-id", "night"))
    assert (job.status, job.stdout, job.report["verdict"]) == (0, "finished\n", "healthy")
    [notified] = notifications(box)
    assert (notified["verdict"], notified["step"]) == ("hung", 4)
    assert sorted(path.name for path in box.runs.iterdir()) == ["night", "night-restart1"]
    assert box.whyhang("explain", notified["evidence_dir"]).wait().report["verdict"] == "hung"
    assert "restarted after a hang at step 4" in job.report["notes"][0]
    assert not box.living()


def test_the_same_hang_twice_is_given_up(box):
    job = deadlocks(box, "here", "here")
    assert (job.status, launches(box)) == (124, 2)
    assert "The same hang came back" in job.stderr
    assert "once before. That points to the code or the data" in job.report["notes"][0]


def test_different_hangs_are_restarted_up_to_the_limit(box):
    job = deadlocks(box, "here", "there", options=(*RESTART, "--max-restarts", "1"))
    assert (job.status, launches(box)) == (124, 2)
    assert "--max-restarts is 1" in job.stderr
    assert "different places" in job.report["notes"][0]


def test_a_failure_is_not_restarted(box):
    job = deadlocks(box, "fails")
    assert (job.status, launches(box)) == (7, 1)


def test_a_job_that_is_asked_to_end_while_it_is_being_stopped_is_not_restarted(box):
    script = """
        import os, signal, threading
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid())
        threading.Event().wait()
    """
    # The stop lasts until this test ends it, however late its signal comes.
    job = box.run(PYTHON, box.write("job.py", script), options=(*RESTART, "--grace", "1h"))
    job.wait_for_text("Stopping it")
    pid = int(job.stdout)
    os.kill(job.pid, signal.SIGTERM)
    os.kill(pid, signal.SIGKILL)
    assert (job.status, job.stdout) == (124, f"{pid}\n")


def test_a_later_run_of_the_same_command_is_told_of_earlier_hangs(box):
    notes = [box.run(PYTHON, HANGS_AT, "3", "6", "3").wait().report["notes"] for _ in range(3)]
    assert notes[0] == []
    assert "before, at step 3 (hangs_at.py:" in notes[1][0]
    assert "the same step and line (step 3, hangs_at.py:" in notes[2][0]
    assert deadlocks(box, *["here"] * 4, options=("--on-hang", "stop", "--patience", "3")).wait().report["notes"] == []


def test_a_hang_that_its_own_time_out_ends_is_restarted_too(box):
    job = box.run(*torchrun(2, TRAINING, "sleeps", "15"), options=("--on-hang", "restart", *NOTIFY))
    # The time-out ends the ranks. Their launcher takes a while to follow, and whyhang may stop it meanwhile.
    job.wait_for_text("Starting it again")
    assert "Timed out waiting" in job.stderr
    box.write("go", "")
    assert job.status == 0
    [notified] = notifications(box)
    finding = notified["findings"][0]
    assert (notified["verdict"], finding["culprit_ranks"]) == ("hung", [1])
    assert finding["stuck_at"]["function"] == "wait_for"  # It polls, so it may be seen on either line of its loop.
    assert Path(notified["evidence_dir"]) != Path(job.report["evidence_dir"])
