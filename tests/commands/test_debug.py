"""`--debug` shows our decisions and tracebacks on stderr, without secrets, and does the job no harm."""

import fcntl
import os
import signal

import pytest
from cluster.made_up import node
from harness import PYTHON, ROOT, WHYHANG

from whyhang.model.storage import save

pytestmark = pytest.mark.core  # No job imports torch.

DEBUG = "whyhang debug "
TOKEN = "correct-horse-battery"
"""A secret that only the name of its variable gives away."""
WAITS = "import threading\nprint('out', flush=True)\nthreading.Event().wait()"
BROKEN = """
    import importlib, os, sys, threading
    from whyhang.cli.main import main

    def fail(*arguments, **keywords):
        raise ValueError("\\x1b[2J " + os.environ["HF_TOKEN"] + " at https://me:hunter22@example.invalid")

    *path, name = sys.argv.pop(1).split(".")
    owner = importlib.import_module(f"whyhang.{path[0]}.{path[1]}")
    setattr(getattr(owner, path[2]) if path[2:] else owner, name, fail)
    main()
"""


def saved_mismatch(box):
    path = box.folder / "a.evidence.json"
    save(node("a", [0, 1, 2], 3, odd=[1]), path)
    return path


def broken(box, function, *arguments):
    """Start whyhang with one of its functions replaced by one that raises an error full of secrets."""
    return box.start(PYTHON, box.write("broken.py", BROKEN), function, *arguments, env={"HF_TOKEN": TOKEN})


def assert_is_clean(text):
    assert TOKEN not in text and "hunter22" not in text and "\x1b" not in text, text


FAULTS = [
    ("supervise.supervisor.supervise", ["run", "true"], 125),
    ("supervise.watch.Watch.tick", ["run", "sh", "-c", "sleep 1; exit 7"], 7),
    ("collect.discovery.training_jobs", ["attach"], 3),
    ("cluster.loading.load_evidence", ["explain", "broken.py"], 3),
    ("doctor.examination.examine", ["doctor"], 3),
]


@pytest.mark.parametrize(("function", "arguments", "status"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_an_internal_error_has_its_traceback_only_with_debug_and_never_a_secret(box, function, arguments, status):
    command, *rest = arguments
    plain = broken(box, function, command, *rest)
    debugged = broken(box, function, command, "--debug", *rest)
    assert (plain.status, debugged.status, debugged.stdout) == (status, status, "")
    assert "Rerun with --debug" in plain.stderr
    assert "Traceback" not in plain.stderr and DEBUG not in plain.stderr
    assert "Traceback (most recent call last)" in debugged.stderr and ", in fail\n" in debugged.stderr
    assert_is_clean(plain.stderr + debugged.stderr)


def test_an_error_in_a_background_thread_has_its_traceback_and_no_secret(box):
    run = broken(box, "cluster.heartbeats.HeartbeatWriter._write", "run", "--debug", "--run-id", "job", "true")
    assert run.status == 0
    assert "Internal error in a background thread\nTraceback" in run.stderr
    assert_is_clean(run.stderr)


def test_run_logs_its_decisions_and_leaves_stdout_to_the_job(box):
    run = box.run(PYTHON, "-c", WAITS, options=["--on-hang", "stop", "--patience", "2"], env={"WHYHANG_DEBUG": "1"})
    assert (run.status, run.stdout) == (124, "out\n")
    logged = "\n".join(line for line in run.stderr.splitlines() if line.startswith(DEBUG))
    for decision in ("Capture 1 took", "Verdict hung", "What holds a stop: nothing", "Sent SIGTERM to process"):
        assert decision in logged


def test_a_signal_is_logged_after_its_handler(box):
    run = box.run(PYTHON, "-c", WAITS, options=["--debug"])
    run.wait_for_text("out\n")
    run.popen.send_signal(signal.SIGTERM)
    assert run.status == 128 + signal.SIGTERM
    assert "Received SIGTERM" in run.stderr


def test_attach_logs_its_captures(box):
    job = box.start(PYTHON, "-c", WAITS)
    job.wait_for_text("out\n")
    attach = box.whyhang("attach", "--debug", "--patience", "1", job.pid).wait()
    assert "Capture 1, after" in attach.stderr
    assert DEBUG not in attach.stdout and job.popen.poll() is None


def test_explain_gives_the_same_report_with_debug(box):
    plain = box.whyhang("explain", saved_mismatch(box)).wait()
    debugged = box.whyhang("explain", "--debug", saved_mismatch(box))
    assert (debugged.status, debugged.stdout, plain.stderr) == (plain.status, plain.stdout, "")
    assert DEBUG in debugged.stderr


def test_explain_names_the_rule_of_the_verdict_and_that_of_the_culprit(box):
    explain = box.whyhang("explain", "--debug", ROOT / "tests" / "corpus" / "cases" / "examples" / "a_rank_that_exits")
    assert (explain.status, explain.finding["culprit_ranks"]) == (1, [2])
    assert "verdict hung, by rule proof" in explain.stderr
    assert "culprits (2,), by rule exited_while_awaited" in explain.stderr


def test_suppressed_errors_are_shown_five_times_and_never_from_a_signal_handler(box):
    script = """
        import logging
        from whyhang.model.debugging import logging_muted, suppressed
        from whyhang.supervise.debug_log import enable_debug_log

        enable_debug_log()
        for number in range(100):
            with suppressed(KeyError):
                {}[number]
        with logging_muted(), suppressed(KeyError):
            logging.getLogger("whyhang.test").debug("muted")
            {}["muted"]
        logging.getLogger("whyhang.test").debug("A faulty statement: %d", "no number")
    """
    logged = box.start(PYTHON, box.write("suppresses.py", script))
    lines = logged.wait().stderr.splitlines()
    assert (logged.status, len(lines)) == (0, 5), logged.stderr
    assert "suppresses:7: Suppressed KeyError(0)" in lines[0]


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_stderr_that_cannot_be_written_changes_nothing(box, redirection):
    run = box.start("sh", "-c", f'exec "$0" run --debug -- sh -c "echo out; exit 7" {redirection}', WHYHANG)
    assert (run.status, run.stdout) == (7, "out\n")


@pytest.mark.parametrize("is_full", [True, False], ids=["full", "with no reader"])
def test_a_pipe_that_takes_nothing_does_not_hold_a_command_up(box, is_full):
    reader, writer = os.pipe()
    if is_full:
        os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    else:
        os.close(reader)
    explain = box.whyhang("explain", "--debug", saved_mismatch(box), stderr=writer)
    os.close(writer)
    assert (explain.status, explain.finding["cause"]) == (1, "collective_mismatch")
    if is_full:
        os.close(reader)
