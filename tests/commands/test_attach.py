"""`whyhang attach` on jobs that were started without it."""

import os
import signal
import sys

import psutil
import pytest
from harness import JOBS, PYTHON, WHYHANG, lines_of, marked_lines, state_of, wait_for
from jobs.catalogue import HANGS

BY_NAME = {hang.name: hang for hang in HANGS}
# These need a history, or more than a few seconds, to name the same ranks as `run`.
NEED_RUN = (
    "skipped_in_group",
    "skipped_sum",
    "crossed_groups",
    "endless_regex",
    "wrong_tag",
    "members_only_group",
    "wrong_port",
    "skipped_send",
)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to change user or to make a namespace")


def start(box, name, *arguments):
    job = box.start(*BY_NAME[name].command(*arguments))
    job.wait_for_text("onset")
    wait_for(lambda: _at_rest(box), "the job to block")
    return job


def _at_rest(box):
    return all(state_of(pid) != "R" for _ in range(20) for pid in box.living())


def attach(box, *arguments, **options):
    return box.whyhang("attach", *arguments, "--patience", "3", **options).wait()


def deepest(job):
    return psutil.Process(job.pid).children(recursive=True)[-1].pid


@pytest.mark.parametrize("name", [name for name in BY_NAME if name not in NEED_RUN])
def test_the_culprit_is_named_and_nothing_is_touched(box, name):
    job = start(box, name)
    before = {pid: state_of(pid) == "T" for pid in box.living()}
    found = attach(box, job.pid)
    assert (found.status, found.report["verdict"]) == (1, "hung"), found.stdout + found.stderr
    assert found.finding["culprit_ranks"] == BY_NAME[name].culprits, found.stdout
    assert any("whyhang run" in gap["remedy"] for gap in found.report["gaps"])
    assert {pid: state_of(pid) == "T" for pid in box.living()} == before
    assert box.whyhang("explain").wait().report["findings"] == found.report["findings"]


@pytest.mark.parametrize("name", [name for name in NEED_RUN if name != "endless_regex"])
def test_without_the_history_it_needs_it_blames_no_innocent_rank(box, name):
    found = attach(box, start(box, name).pid)
    assert found.report["verdict"] == "hung"
    assert set(found.finding["culprit_ranks"]) <= set(BY_NAME[name].culprits), found.stdout


def test_any_process_of_one_of_two_jobs_will_do(box):
    first, second = start(box, "full_pipe"), start(box, "killed_rank")
    assert attach(box, deepest(first)).finding["culprit_ranks"] == [0]
    os.kill(second.pid, signal.SIGKILL)  # Its ranks are left without their launcher.
    second.wait()
    orphan = next(pid for pid in box.living() if psutil.Process(pid).environ().get("RANK") == "0")
    found = attach(box, orphan)
    assert (found.finding["cause"], found.finding["culprit_ranks"]) == ("rank_died", [2]), found.stdout


@needs_root
def test_without_a_pid_it_finds_the_job_or_lists_several(box):
    script = """
        start() { "$2" "$3/$1.py" > $1.out & until grep -q onset $1.out; do sleep 0.1; done; }
        whyhang attach; echo "none: $?"
        start lingering_thread "$@"
        whyhang attach --patience 3; echo "one: $?"
        start receive_ring "$@"
        whyhang attach; echo "two: $?"
    """
    alone = box.start("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, "sh", PYTHON, JOBS).wait()
    assert [line for line in alone.stdout.splitlines() if line[:5] in ("none:", "one: ", "two: ")] == [
        "none: 2",
        "one: 1",
        "two: 2",
    ], alone.stdout + alone.stderr
    listing = alone.stdout.rpartition("one: 1\n")[2].splitlines()[:-1]
    assert [line.rpartition("/")[2] for line in listing] == ["lingering_thread.py", "receive_ring.py"]
    assert "You have 2 jobs" in alone.stderr


def test_a_busy_rank_is_slow_at_its_line(box):
    job = box.start(*BY_NAME["endless_regex"].command())
    job.wait_for_text("onset")
    found = attach(box, job.pid)
    assert (found.status, found.report["verdict"], found.finding["culprit_ranks"]) == (0, "slow", [1])
    assert lines_of(found.finding) == marked_lines(BY_NAME["endless_regex"].script)


ENDLESS = f"""
import sys; sys.path.insert(0, {str(JOBS)!r})
from common import *
def main(rank):
    print("training")
    train(10**9)
launch(main, 2)
"""


@pytest.mark.parametrize("prefix", [[], [WHYHANG, "run", "--"]], ids=["alone", "under run"])
def test_a_job_that_trains_is_not_hung(box, prefix):
    job = box.start(*prefix, PYTHON, box.write("job.py", ENDLESS))
    job.wait_for_text("training", times=2)
    found = attach(box, job.pid)
    assert found.status == 0, found.stdout
    assert found.report["verdict"] in (("healthy",) if prefix else ("healthy", "slow"))


def test_under_run_it_uses_the_history(box):
    run = box.run(*BY_NAME["skipped_sum"].command(), options=[])
    run.wait_for_verdict("hung")
    found = attach(box, run.pid)
    assert (found.finding["confidence"], found.finding["culprit_ranks"]) == ("proven", [0])
    assert found.finding["went_wrong_at"] == run.finding["went_wrong_at"]


def test_watch_shows_each_rank_and_an_interrupt_leaves_them_running(box):
    job = start(box, "receive_ring")
    watch = box.whyhang("attach", job.pid, "--watch", "--patience", "2", env={"COLUMNS": "100"})
    watch.wait_for_text("Hung.")
    rows = [line.split() for line in watch.stdout.splitlines() if line.startswith(" rank ")][-3:]
    assert rows == [["rank", str(rank), "in", "recv", rows[0][4], "main"] for rank in range(3)]
    assert rows[0][4].startswith("receive_ring.py:")
    os.killpg(watch.pid, signal.SIGINT)
    assert watch.status == 1
    wait_for(lambda: [state_of(pid) for pid in box.living()] == ["S"] * 4, "all four to be asleep, and none stopped")


def test_a_process_that_is_no_python_job(box):
    found = attach(box, box.start("sleep", "3600").pid)
    assert (found.status, len(found.stderr.splitlines())) == (2, 1)
    assert "(sleep) is not a Python job" in found.stderr


# The checkout may be out of another user's reach, so everything is imported first.
AS_NOBODY = """
import encodings.unicode_escape, importlib, os, pkgutil, sys, whyhang
for module in pkgutil.walk_packages(whyhang.__path__, "whyhang."):
    if not module.name.startswith(("whyhang.probe", "whyhang.__main__", "whyhang.cluster.ray")):
        importlib.import_module(module.name)
os.setgroups([]); os.setgid(65534); os.setuid(65534)
whyhang.cli.main.main()
"""


@needs_root
def test_a_user_who_may_not_trace_gets_the_remedy_and_blames_nobody(box):
    job = start(box, "mute_server")
    found = box.start(sys.executable, "-c", AS_NOBODY, "attach", job.pid, "--patience", "2", env={"WHYHANG_JSON": ""})
    assert found.status == 3, found.stdout + found.stderr
    assert "belongs to another user" in found.stdout
    assert "sudo" in found.stdout
    assert "Traceback" not in found.stderr
    assert "asleep" in found.stdout
