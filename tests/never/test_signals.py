"""Each signal reaches the job once, the job gets its time, and only what it detached is left behind."""

import contextlib
import os
import re
import shutil
import signal

import psutil
import pytest
from harness import PYTHON, WHYHANG, state_of, torchrun, wait_for
from never.comparing import JOBS

LISTENER = (PYTHON, JOBS / "listener.py")
CTRL_C = "\x03"
GRACE = ("--grace", "1")


def heard(text):
    return re.findall(r"got (SIG\w+)", text)


def supervisor_in(text):
    return int(re.search(r"listening under (\d+)\.", text)[1])


def only_the_shell_is_left(box, terminal):
    return box.living() == [terminal.shell.pid]


@pytest.mark.parametrize(
    ("send", "number", "where"),
    [
        (os.kill, signal.SIGTERM, "here"),
        (os.killpg, signal.SIGTERM, "here"),
        (os.killpg, signal.SIGTERM, "apart"),
        (os.kill, signal.SIGINT, "here"),
        (os.kill, signal.SIGUSR1, "here"),
        (os.killpg, signal.SIGHUP, "here"),
    ],
)
def test_a_signal_reaches_the_job_once(box, send, number, where):
    run = box.run(*LISTENER, "daemon", where, options=())
    run.wait_for_text("listening")
    send(run.pid, number)
    run.wait_for_text("got")
    os.kill(run.pid, signal.SIGURG)
    assert (run.status, heard(run.stdout)) == (7, [number.name])
    assert len(box.living()) == 1  # The daemon.


def test_two_signals_at_once_each_reach_it_once(box):
    run = box.run(*LISTENER, options=())
    run.wait_for_text("listening")
    os.killpg(run.pid, signal.SIGUSR1)
    os.killpg(run.pid, signal.SIGTERM)
    run.wait_for_text("got", 2)
    os.kill(run.pid, signal.SIGURG)
    assert (run.status, sorted(heard(run.stdout))) == (7, ["SIGTERM", "SIGUSR1"])


def test_the_two_copies_that_timeout_sends_are_one_interrupt(box):
    run = box.start("timeout", "--signal", "INT", "1h", WHYHANG, "run", "--", *LISTENER)
    run.wait_for_text("listening")
    os.kill(run.pid, signal.SIGALRM)  # Its time is up.
    run.wait_for_text("got")
    os.kill(supervisor_in(run.stdout), signal.SIGURG)
    assert heard(run.wait().stdout) == ["SIGINT"]
    assert "Stopping" not in run.stderr


@pytest.mark.parametrize(
    ("send", "number", "wrapped"),
    [
        (os.kill, signal.SIGUSR1, False),
        (os.kill, signal.SIGTERM, True),
        (os.killpg, signal.SIGTERM, True),
    ],
)
def test_a_checkpoint_runs_to_its_end(box, send, number, wrapped):
    """A shell around the job dies at once. The checkpoint outlasts the grace."""
    script = f"""
        import signal, sys, time

        def save(number, frame):
            signal.signal(number, signal.SIG_DFL)
            with open("checkpoint", "wb", buffering=0) as file:
                for _ in range(30):
                    file.write(b"x" * 4096)
                    time.sleep(0.1)
            sys.exit(0)

        signal.signal({int(number)}, save)
        print("training")
        signal.pause()
    """
    run = box.run(*["sh", "-c", '"$@"; exit', "sh"] * wrapped, PYTHON, box.write("save.py", script), options=GRACE)
    run.wait_for_text("training")
    send(run.pid, number)
    assert run.status == (128 + number if wrapped else 0), run.stderr
    assert (box.folder / "checkpoint").stat().st_size == 30 * 4096
    assert not box.living()


def test_term_reaches_each_rank_under_torchrun_once(box):
    run = box.run(*torchrun(2, JOBS / "listener.py"), options=())
    run.wait_for_text("listening", 2)
    os.killpg(run.pid, signal.SIGTERM)
    run.wait_for_text("got", 2)
    for pid in set(box.living()) - {run.pid, supervisor_in(run.stdout)}:
        with contextlib.suppress(ProcessLookupError):  # A py-spy of whyhang's may be among them, and ends by itself.
            os.kill(pid, signal.SIGURG)
    assert heard(run.wait().stdout) == ["SIGTERM"] * 2
    assert not box.living()


def test_what_the_command_leaves_at_a_normal_end_is_left_alone(box):
    run = box.run("sh", "-c", "sleep 600 & echo $!")
    assert run.status == 0
    assert state_of(int(run.stdout)) in "RSD"


def test_a_job_without_torch_dies_of_ctrl_c(box):
    assert box.run(PYTHON, "-c", "import signal; signal.raise_signal(signal.SIGINT)").status == 130


def test_the_job_inherits_what_was_ignored_and_blocked(box):
    def prepare():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD, signal.SIGCONT, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2, signal.SIGCHLD, signal.SIGWINCH})

    command = (shutil.which("grep"), "-E", "^Sig(Ign|Blk)", "/proc/self/status")
    plain, wrapped = box.start(*command, preexec_fn=prepare), box.run(*command, preexec_fn=prepare)
    assert (wrapped.status, wrapped.stdout) == (0, plain.wait().stdout)


def test_a_signal_that_was_ignored_or_blocked_reaches_a_job_that_listens(box):
    def prepare():
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})

    run = box.run(*LISTENER, options=(), preexec_fn=prepare)
    run.wait_for_text("listening")
    os.kill(run.pid, signal.SIGUSR1)
    run.wait_for_text("got")
    os.kill(run.pid, signal.SIGURG)
    assert (run.status, heard(run.stdout)) == (7, ["SIGUSR1"])


def test_one_ctrl_c_is_the_jobs_to_handle(box, terminal):
    terminal.run(*LISTENER)
    terminal.wait_for("listening")
    terminal.type(CTRL_C)
    terminal.wait_for("got")
    os.kill(supervisor_in(terminal.screen), signal.SIGURG)
    assert (terminal.status(), heard(terminal.screen)) == (7, ["SIGINT"])
    assert only_the_shell_is_left(box, terminal)


def test_a_second_ctrl_c_ends_a_job_that_will_not(box, terminal):
    terminal.run(*LISTENER, "daemon")
    terminal.wait_for("listening")
    listener = listener_of(supervisor_in(terminal.screen))
    terminal.type(CTRL_C)
    terminal.wait_for("got")
    wait_for(lambda: state_of(listener) is None, "whyhang to take in the first")
    terminal.type(CTRL_C)
    assert (terminal.status(), heard(terminal.screen)) == (137, ["SIGINT", "SIGINT", "SIGTERM"])
    assert "KILL in 5 s" in terminal.screen
    assert only_the_shell_is_left(box, terminal)


def listener_of(supervisor):
    """The `cat` by which whyhang tells who else a signal went to. It is replaced when it has seen one."""
    processes = psutil.process_iter(["ppid", "name"])  # It leaves out those that end while it reads them.
    (listener,) = [process.pid for process in processes if process.info == {"ppid": supervisor, "name": "cat"}]
    return listener


def test_ctrl_c_during_a_stall_prints_what_is_known(box, terminal):
    script = """
        import os, time, torch
        torch.ones(1, requires_grad=True).sum().backward()
        snapshot, captures = f"{os.environ['WHYHANG_PROBE_DIR']}/{os.getpid()}.snapshot", set()
        def was_captured_enough():
            captures.update([os.stat(snapshot).st_mtime] if os.path.exists(snapshot) else [])
            return len(captures) >= 3
        while not was_captured_enough():  # A loop that showed its count would be getting on.
            time.sleep(0.2)
        print("stalled")
        time.sleep(600)
    """
    terminal.run(PYTHON, box.write("stall.py", script))
    terminal.wait_for("stalled")
    terminal.type(CTRL_C)
    assert terminal.status() == 130
    assert re.search(r"whyhang: .*Stuck at stall\.py:\d.*what was known", terminal.screen, re.S), terminal.screen
    assert only_the_shell_is_left(box, terminal)


def test_one_ctrl_c_stops_a_hung_job_if_no_work_follows(box, terminal):
    terminal.run(*LISTENER, "daemon", options=["--patience", "2", "--grace", "1"])
    terminal.wait_for("still running")
    terminal.type(CTRL_C)
    assert (terminal.status(), heard(terminal.screen)) == (124, ["SIGINT", "SIGTERM"])
    assert [part.count("HUNG") for part in terminal.screen.split("Stopping it")] == [1, 1]
    assert only_the_shell_is_left(box, terminal)
