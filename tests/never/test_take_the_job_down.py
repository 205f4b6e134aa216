"""Whatever happens to whyhang, its folders or its sources of evidence, the job goes on and whyhang does not hang."""

import contextlib
import os
import shutil
import signal
import subprocess

from harness import PYTHON, WHYHANG, lines_of, marked_lines, wait_for
from never.comparing import JOBS

TRAINER = (PYTHON, JOBS / "trainer.py", "done")
DEADLOCK = (PYTHON, JOBS / "deadlock.py")
IMPATIENT = ("--on-hang", "stop", "--patience", "2")


def test_the_job_outlives_a_killed_supervisor(box):
    run = box.run(*TRAINER, options=())
    run.wait_for_text("training")
    os.kill(run.pid, signal.SIGKILL)
    assert run.status == -signal.SIGKILL
    (box.folder / "done").touch()
    wait_for(lambda: not box.living(), "the job to end")
    assert (run.stdout, run.stderr) == ("training\nfinished\n", "")


def test_the_job_does_not_wait_for_a_stopped_supervisor(box):
    run = box.run("sh", "-c", '"$@" && yes | head -c 1000000 && echo exited', "sh", *TRAINER, options=())
    run.wait_for_text("training")
    os.kill(run.pid, signal.SIGSTOP)
    (box.folder / "done").touch()
    run.wait_for_text("exited")
    os.kill(run.pid, signal.SIGCONT)
    assert (run.status, run.report["verdict"]) == (0, "healthy")


def test_the_job_goes_on_when_the_probes_folder_is_removed(box):
    run = box.run(*TRAINER, options=())
    run.wait_for_text("training")
    folder = wait_for(lambda: list((box.folder / "tmp").glob("whyhang-*/*.status")), "counters")[0].parent
    wait_for(lambda: shutil.rmtree(folder, ignore_errors=True) or not folder.exists(), "a moment between its writes")
    (box.folder / "done").touch()
    assert (run.status, run.stdout, run.report["verdict"]) == (0, "training\nfinished\n", "healthy")


def test_an_evidence_folder_that_cannot_be_made_costs_only_the_evidence(box):
    run = box.run(*DEADLOCK, options=[*IMPATIENT, "--dir", box.write("file", "") / "runs"])
    assert (run.status, lines_of(run.finding)) == (124, marked_lines(DEADLOCK[1]))
    assert "Cannot save evidence" in run.stderr
    assert "Traceback" not in run.stderr


def test_the_job_runs_when_no_file_can_be_written(box):
    (box.folder / "done").touch()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    run = box.start("sh", "-c", 'ulimit -f 0; exec "$@"', "sh", WHYHANG, "run", "--", *TRAINER, **pipes)
    stdout, stderr = run.popen.communicate(timeout=180)
    assert (run.status, stdout) == (0, "training\nfinished\n"), stderr
    assert "Traceback" not in stderr
    assert "Internal error" not in stderr


def test_a_disk_that_fills_up_neither_ends_nor_stalls_the_job(box):
    """It fills after the probe's first write and before its counters' first."""
    script = """
        import contextlib, time, torch
        with contextlib.suppress(OSError), open("small/filler", "wb", buffering=0) as filler:
            while True:
                filler.write(b"x" * 4096)
        weight = torch.ones(4, requires_grad=True)
        for _ in range(400):
            weight.sum().backward()
            time.sleep(0.02)
        print("finished")
    """
    (small := box.folder / "small").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m none small && exec "$@"']
    command = [WHYHANG, "run", *IMPATIENT, "--dir", small, "--", PYTHON, box.write("fill.py", script)]
    run = box.start(*mount, "sh", *command, env={"TMPDIR": str(small)})
    assert (run.status, run.stdout, run.report["verdict"]) == (0, "finished\n", "healthy"), run.stderr


def test_a_py_spy_that_never_returns_becomes_a_gap(box):
    stuck = box.write("py-spy", "#!/bin/sh\nexec sleep 600\n")
    stuck.chmod(0o755)
    program = f"import whyhang.cli.main as m, whyhang.collect.stacks as s; s.py_spy = lambda: {str(stuck)!r}; m.main()"
    run = box.start(PYTHON, "-c", program, "run", *IMPATIENT, "--", *DEADLOCK)
    assert (run.status, run.report["verdict"]) == (124, "hung"), run.stderr
    assert any("py-spy gave no answer" in gap["why"] for gap in run.report["gaps"])
    assert not box.living()


def test_source_that_cannot_be_read_without_blocking_is_done_without(box):
    script = box.write("vanishing.py", "import os, signal\nos.unlink(__file__); os.mkfifo(__file__)\nsignal.pause()\n")
    run = box.run(PYTHON, script, options=IMPATIENT)
    assert (run.status, lines_of(run.finding)) == (124, [3])


def test_a_hang_is_stopped_although_nobody_reads_our_stderr(box):
    source, sink = os.pipe2(os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(sink, b"x")
    os.set_blocking(sink, True)
    try:
        run = box.run(*DEADLOCK, options=IMPATIENT, stderr=sink)
        assert (run.status, run.report["verdict"]) == (124, "hung")
    finally:
        os.close(source)
        os.close(sink)
