"""`whyhang run` from the outside: statuses, verdicts, and what is saved."""

import contextlib
import os
import signal
import stat

import pytest
from cluster.nodes import NOTIFY, notifications
from harness import JOBS, PYTHON, ROOT, lines_of, state_of, torchrun, wait_for

from whyhang.supervise.runs import KEEP_HEALTHY

PATIENT = ["--on-hang", "stop", "--patience", "1h"]


def script(box, text):
    return box.write("job.py", f"import sys; sys.path.insert(0, {str(JOBS)!r}); from common import *\n" + text)


@pytest.mark.core
def test_the_demo_is_diagnosed_with_no_options(box):
    example = ROOT / "examples" / "train.py"
    run = box.run(*torchrun(3, example), options=["--on-hang", "stop"])
    assert run.status == 124
    assert (run.finding["cause"], run.finding["confidence"]) == ("collective_mismatch", "proven")
    assert (run.finding["culprit_ranks"], run.finding["waiting_ranks"]) == ([1], [0, 2])
    assert "class_weight(labels)" in example.read_text().splitlines()[run.finding["went_wrong_at"]["line"] - 1]
    report = run.stderr[run.stderr.index("whyhang: HUNG at step 13") :]
    assert "if labels.any():" in report
    assert len(report.splitlines()) <= 24
    assert "whyhang" not in run.stdout


def test_a_healthy_job_keeps_its_output_and_gets_one_line(box):
    run = box.run(PYTHON, script(box, "train(); print('done')"), options=[])
    assert (run.status, run.stdout, len(run.stderr.splitlines())) == (0, "done\n", 1)
    assert (run.report["format"], run.report["verdict"], run.report["findings"]) == (1, "healthy", [])
    assert box.whyhang("explain").status == 0
    assert not list((box.folder / "tmp").glob("whyhang-*"))


@pytest.mark.parametrize(("command", "status"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_the_status_is_the_jobs(box, command, status):
    run = box.run("sh", "-c", command)
    assert (run.status, run.report["verdict"]) == (status, "failed")


def test_a_failure_names_the_rank_that_failed_first(box):
    job = script(box, "def main(rank):\n    train()\n    1 / (rank - 1)\n    train()\nlaunch(main, 3)")
    run = box.run(PYTHON, job, options=PATIENT)
    assert (run.status, run.report["verdict"]) == (1, "failed")
    assert (run.finding["culprit_ranks"], lines_of(run.finding)) == ([1], [4]), run.stderr
    assert "ZeroDivisionError" in run.finding["summary"]
    (folder,) = box.runs.iterdir()
    assert "ZeroDivisionError: division by zero" in (folder / "rank-1.errors.txt").read_text()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_job_that_dies_of_its_own_time_out_was_hung(box):
    job = script(
        box,
        "import datetime\n"
        "def main(rank):\n"
        "    group = dist.new_group(timeout=datetime.timedelta(seconds=8))\n"
        "    train()\n"
        "    time.sleep(3600 * rank)\n"
        "    dist.all_reduce(torch.ones(1), group=group)\n"
        "launch(main, 2)",
    )
    run = box.run(PYTHON, job, options=PATIENT)
    assert (run.status, run.report["verdict"]) == (1, "hung"), run.stderr
    assert (run.finding["culprit_ranks"], lines_of(run.finding)) == ([1], [6])


def hung_at_a_gate(box, text):
    os.mkfifo(box.folder / "gate")
    job = script(box, f"print(os.getpid())\n{text}")
    run = box.run(PYTHON, job, options=["--patience", "2", *NOTIFY])
    run.wait_until(lambda: notifications(box), "a report")
    assert (run.report["verdict"], run.finding["cause"]) == ("hung", "blocked_io")
    return run


def open_the_gate(box):
    def has_a_reader():
        with contextlib.suppress(OSError):
            os.close(os.open(box.folder / "gate", os.O_WRONLY | os.O_NONBLOCK))
            return True

    wait_for(has_a_reader, "the job to come to the gate")


def wake_unseen(box, run):
    """The supervisor gets to look again only once the job has ended."""
    os.kill(run.pid, signal.SIGSTOP)
    open_the_gate(box)
    wait_for(lambda: state_of(int(run.stdout)) == "Z", "the job's end")
    os.kill(run.pid, signal.SIGCONT)


def test_a_stall_that_ended_just_before_a_signal_is_not_the_answer(box):
    text = "train()\nwhile not os.path.exists('go'): sum(range(1000))\nwhile True: train()"
    run = box.run(PYTHON, script(box, text), options=["--patience", "2"])
    run.wait_until(lambda: run.report.get("verdict") == "slow" and lines_of(run.finding) == [3], "a notice")
    os.kill(run.pid, signal.SIGSTOP)
    (counters,) = box.folder.glob("tmp/*/*.status")
    before = counters.read_bytes()
    box.write("go", "")
    wait_for(lambda: counters.read_bytes() != before, "the probe to count a step")
    os.kill(run.pid, signal.SIGTERM)
    os.kill(run.pid, signal.SIGCONT)
    assert run.status == 128 + signal.SIGTERM
    assert run.report["verdict"] != "slow" and "when the signal came" not in run.stderr, run.stderr


def test_a_report_leaves_the_job_alone_and_is_retracted(box):
    run = hung_at_a_gate(box, "train(); open('gate').read()\nwhile not os.path.exists('enough'): train()")
    open_the_gate(box)
    run.wait_for_text("retracted")
    (box.folder / "enough").touch()
    assert (run.status, run.report["verdict"], run.report["findings"]) == (0, "healthy", [])
    assert run.report["recoveries"][-1]["reported_as"] == "hung"


@pytest.mark.parametrize(
    ("afterwards", "status", "verdicts"),
    [
        ("pass", 0, ["hung", "healthy"]),
        ("train(); 1 / 0", 1, ["hung", "healthy", "failed"]),
        ("1 / 0", 1, ["hung"]),
    ],
    ids=["finishes", "trains and fails", "fails"],
)
def test_a_hung_job_that_wakes_and_ends_between_two_looks(box, afterwards, status, verdicts):
    run = hung_at_a_gate(box, f"train(); open('gate').read(); {afterwards}")
    wake_unseen(box, run)
    assert (run.status, run.report["verdict"]) == (status, verdicts[-1]), run.stderr
    assert run.stderr.count("The report of a hang is retracted") == ("healthy" in verdicts)
    assert [report["verdict"] for report in notifications(box)] == verdicts


@pytest.mark.parametrize(
    ("afterwards", "verdict", "culprit"),
    [("train(); 1 / rank; train()", "failed", 0), ("1 / (rank - 1); train()", "hung", 1)],
    ids=["all train on", "the culprit fails"],
)
def test_a_failure_is_not_put_down_to_a_hang_that_was_over(box, afterwards, verdict, culprit):
    main = f"def main(rank):\n    train(); rank == 1 and open('gate').read(); {afterwards}\n"
    run = hung_at_a_gate(box, main + "launch(main, 3)")
    wake_unseen(box, run)
    assert (run.status, run.report["verdict"], run.finding["culprit_ranks"]) == (1, verdict, [culprit]), run.stderr


def test_a_last_step_after_a_time_out_is_no_recovery(box):
    run = hung_at_a_gate(
        box,
        "import datetime\n"
        "def main(rank):\n"
        "    group = dist.new_group(timeout=datetime.timedelta(seconds=20))\n"
        "    train(); rank == 1 and open('shut').read()\n"
        "    try: dist.all_reduce(torch.ones(1), group=group)\n"
        "    finally: open('gate').read(); torch.ones(1, requires_grad=True).backward()\n"
        "os.mkfifo('shut'); launch(main, 2)",
    )
    wake_unseen(box, run)
    assert (run.status, run.report["verdict"], run.finding["culprit_ranks"]) == (1, "hung", [1]), run.stderr
    assert "retracted" not in run.stderr


def test_slow_work_gets_one_notice_with_its_line(box):
    job = script(box, "train()\nwhile not os.path.exists('enough'): sum(range(10**6))\ntrain()")
    run = box.run(PYTHON, job)
    run.wait_until(lambda: run.report.get("verdict") == "slow" and lines_of(run.finding) == [3], "a notice")
    assert "% of a core" in " ".join(run.finding["evidence"])
    (box.folder / "enough").touch()
    assert run.status == 0
    assert run.stderr.count("working at job.py:3") == 1


def test_old_healthy_runs_are_pruned_and_others_kept(box):
    assert box.run("false").status == 1
    (failed,) = box.runs.iterdir()
    assert box.run("true").status == 0
    (model,) = set(box.runs.iterdir()) - {failed}
    for number in range(KEEP_HEALTHY + 3):
        copy = box.runs / f"old-{number}"
        copy.mkdir()
        for file in model.iterdir():
            (copy / file.name).write_bytes(file.read_bytes())
        if number == 0:
            (copy / "notes.txt").write_text("the user's")
        os.utime(copy, (number, number))
    os.utime(failed, (0, 0))
    assert box.run("true").status == 0
    kept = {folder.name for folder in box.runs.iterdir()}
    assert {failed.name, model.name, "old-0"} <= kept
    assert len(kept) == KEEP_HEALTHY + 2
    assert "old-1" not in kept


def test_options_come_from_the_environment_too(box):
    settings = {"WHYHANG_ON_HANG": "stop", "WHYHANG_MAX_QUIET": "2s", "WHYHANG_DIR": "here", "WHYHANG_RUN_ID": "a1"}
    run = box.run("sleep", "3600", options=[], env=settings)
    assert (run.status, run.report["evidence_dir"]) == (124, str(box.folder / "here" / "a1"))
    assert not box.living()
