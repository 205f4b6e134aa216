"""Real DDP under `whyhang run`, on a backend that queues as NCCL does, so that ranks block on an innocent line."""

import shutil
from pathlib import Path

import pytest
from harness import PYTHON, marked_lines

HERE = Path(__file__).parent
SECONDS_TO_TIME_OUT = "12"
# The job, the founding cause, the culprit, and words that the finding must have.
HANGS = {
    "sampled_subnets": ("collective_mismatch", 1, "float32[144]"),
    "skipped_scalars": ("collective_mismatch", 1, "paired wrongly"),
    "caught_out_of_memory": ("swallowed_exception", 2, "allocate"),
    "replicated_evaluation": ("rank_stuck", 0, "several GPUs"),
}


def cases(*quick):
    return [
        pytest.param(job, recorder, marks=() if (job, recorder) in quick else pytest.mark.extended)
        for job in HANGS
        for recorder in ("recorder", "no recorder")
    ]


def start(box, job, recorder, options=("--on-hang", "stop", "--patience", "4"), **variables):
    """The backend is installed as a library, so that its frames are not taken for the user's."""
    library = box.folder / "site-packages"
    library.mkdir()
    for file in ("recorder.py", "jobs/queued_backend.py"):
        shutil.copy(HERE / file, library)
    script = shutil.copy(HERE / "jobs" / f"{job}.py", box.folder)
    settings = {"QUEUED_FILE": str(box.folder / "queues"), "QUEUED_RECORDER": str(int(recorder == "recorder"))}
    return box.run(PYTHON, script, options=options, env={"PYTHONPATH": str(library), **settings, **variables})


def line_of(finding, place):
    return [finding[place]["line"]] if finding[place] else []


@pytest.mark.parametrize(("job", "recorder"), cases(("skipped_scalars", "recorder")))
def test_a_hang_is_traced_back_from_where_the_hosts_block(box, job, recorder):
    cause, culprit, words = HANGS[job]
    run = start(box, job, recorder)
    assert run.status == 124, run.stderr
    finding, script = run.finding, HERE / "jobs" / f"{job}.py"
    assert (finding["cause"], finding["culprit_ranks"]) == (cause, [culprit]), run.stderr
    assert line_of(finding, "went_wrong_at") == marked_lines(script, "# <- wrong")
    assert line_of(finding, "stuck_at") == marked_lines(script, "# <- stuck")
    assert words in " ".join([finding["summary"], *finding["evidence"], *finding["next_steps"]])
    unproven = "likely" if recorder == "recorder" else "possible"
    assert finding["confidence"] == (unproven if cause == "rank_stuck" else "proven")
    assert not box.living()


@pytest.mark.parametrize(("job", "recorder"), cases(("replicated_evaluation", "no recorder")))
def test_a_rank_that_computes_while_the_others_spin_is_only_slow(box, job, recorder):
    culprit, go_on = HANGS[job][1], box.folder / "go on"
    run = start(box, job, recorder, QUEUED_SLOW_UNTIL=str(go_on))

    def is_waited_for():
        return any(f["culprit_ranks"] == [culprit] and f["waiting_ranks"] for f in run.report.get("findings", [])[:1])

    run.wait_until(lambda: run.report.get("step") and is_waited_for(), "the notice")
    assert run.report["verdict"] == "slow", run.stderr
    go_on.touch()
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr


@pytest.mark.extended
def test_a_job_that_dies_of_its_watchdog_was_hung(box):
    run = start(box, "late_rank", "recorder", options=(), QUEUED_TIMEOUT=SECONDS_TO_TIME_OUT)
    assert run.status not in (0, 124), run.stderr
    assert (run.report["verdict"], run.finding["culprit_ranks"]) == ("hung", [1]), run.stderr
    assert line_of(run.finding, "stuck_at") == marked_lines(HERE / "jobs" / "late_rank.py")
    (dump,) = box.runs.glob("*/dumps/*")
    assert box.whyhang("explain", dump.parent).wait().finding["culprit_ranks"] == [1]


@pytest.mark.extended
def test_a_host_that_lets_its_queue_run_dry_is_a_straggler(box):
    run = start(box, "late_host", "recorder", options=())
    run.wait_for_text("holds the others up")
    (box.folder / "stop").touch()
    assert run.status == 0, run.stderr
    (straggler,) = run.report["stragglers"]
    assert (straggler["ranks"], [straggler["at"]["line"]]) == ([1], marked_lines(HERE / "jobs" / "late_host.py"))


@pytest.mark.extended
@pytest.mark.parametrize(("recorder", "gaps"), [("recorder", 0), ("no recorder", 1)])
def test_a_host_that_is_late_behind_its_devices_work_is_none(box, recorder, gaps):
    run = start(box, "late_host", recorder, options=(), HIDDEN="1")
    assert (run.status, run.report["stragglers"], len(run.report["gaps"])) == (0, [], gaps), run.stderr
