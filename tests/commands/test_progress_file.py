"""`--progress-file`, for a job with no steps, batches or collectives."""

from harness import PYTHON

JOB = """
import sys, time
print("started", flush=True)
for step in range(int(sys.argv[1])):
    with open("progress.log", "a") as log:
        print(step, file=log)
    time.sleep(0.5)
time.sleep(float(sys.argv[2]))
"""
LIMITS = ["--patience", "3", "--progress-file", "progress.log"]


def test_a_job_is_healthy_while_the_file_changes_and_hung_once_it_stops(box):
    run = box.run(PYTHON, box.write("job.py", JOB), 16, 600, options=["--on-hang", "stop", *LIMITS])
    assert (run.status, run.finding["stuck_at"]["line"]) == (124, 7), run.stderr
    assert (box.folder / "progress.log").read_text().split()[-1] == "15"


def test_attach_reads_it_too(box):
    job = box.start(PYTHON, box.write("job.py", JOB), 1000, 0)
    job.wait_for_text("started")
    attach = box.whyhang("attach", job.pid, *LIMITS)
    assert (attach.status, attach.report["verdict"]) == (0, "healthy"), attach.stdout


def test_our_own_report_in_that_file_is_no_progress(box):
    with (box.folder / "progress.log").open("ab") as log:
        run = box.run(PYTHON, box.write("job.py", JOB), 1, 16, options=LIMITS, stderr=log)
    assert (run.status, len(run.report["recoveries"])) == (0, 1)
    assert (box.folder / "progress.log").read_text().count("HUNG") == 1
