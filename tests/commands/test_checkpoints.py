"""No signal and no stop cuts a checkpoint short, and nothing else holds the end up."""

import os
import signal

import pytest
from harness import PYTHON, torchrun

GRACE = ("--grace", "1")
STOP = ("--on-hang", "stop", "--max-quiet", "3", *GRACE)
SCRIPT = ("sh", "-c", '"$@"; echo next line', "sh")
WAITING = "Waiting for process"

# Each way of saving takes several graces, and leaves the file `saved`.
SAVING = """
import os, signal, socket, subprocess, sys, threading, time

def trickle():
    with open("checkpoint", "wb", buffering=0) as file:
        for _ in range(20):
            file.write(b"x")
            print("saving")
            time.sleep(0.25)

def shards():
    for number in range(40):
        with open(f"shard{number}", "wb") as file:
            file.write(bytes(100_000))
        time.sleep(0.1)

def compute():
    end = time.monotonic() + 4
    while time.monotonic() < end:
        pass

def child():
    subprocess.run([sys.executable, "-c", "import saving; saving.trickle()"], check=True)

def upload():
    with socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))) as server:
        for _ in range(40):
            server.sendall(bytes(10_000))
            time.sleep(0.1)

def save(how="trickle"):
    globals()[how]()
    open("saved", "w").close()

def on_term(how="trickle"):
    def handle(number, frame):
        signal.signal(number, signal.SIG_DFL)
        save(how)
        os._exit(0)

    signal.signal(signal.SIGTERM, handle)

def hang():
    print("ready")
    threading.Event().wait()
"""


def job(box, code):
    box.write("saving.py", SAVING)
    return PYTHON, box.write("job.py", f"from saving import *\n{code}\n")


def assert_saved(box, run, status):
    assert (run.status, (box.folder / "saved").exists()) == (status, True), run.stderr
    assert run.stderr.count(WAITING) == 1
    assert not box.living()


@pytest.mark.parametrize("how", ["trickle", "shards", "compute", "child"])
def test_a_stop_waits_for_a_checkpoint(box, how):
    run = box.run(*SCRIPT, *job(box, f"on_term({how!r}); hang()"), options=STOP)
    assert_saved(box, run, 124)
    assert "next line" not in run.stdout


def test_a_stop_waits_for_an_upload(box):
    receiver = """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        print(server.getsockname()[1])
        print(len(server.accept()[0].makefile("rb").read()))
    """
    server = box.start(PYTHON, box.write("server.py", receiver))
    server.wait_for_text("\n")
    run = box.run(*job(box, "on_term('upload'); hang()"), options=STOP, env={"PORT": server.stdout.strip()})
    assert server.wait().stdout.split()[1] == "400000"
    assert_saved(box, run, 124)


def test_a_stop_keeps_the_reader_of_a_savers_output(box):
    run = box.run("sh", "-c", '"$@" | tee output', "sh", *job(box, "on_term(); hang()"), options=STOP)
    assert_saved(box, run, 124)


def test_a_stop_waits_for_a_file_that_is_being_written_already(box):
    code = """
with open("checkpoint", "wb", buffering=0) as file:
    while "Stopping it" not in open("process0.err").read():
        file.write(bytes(10_000))
        time.sleep(0.1)
    for _ in range(40):
        file.write(bytes(10_000))
        time.sleep(0.1)
    open("saved", "w").close()
hang()"""
    assert_saved(box, box.run(*job(box, code), options=STOP), 124)


def test_torchrun_neither_kills_nor_signals_a_rank_that_saves(box):
    """Rank 1 dies of TERM. That, or TERM itself, would start torchrun's timer."""
    code = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
dist.all_reduce(next(batches))
if dist.get_rank() == 0:
    on_term()
hang()"""
    options = ("--on-hang", "stop", "--patience", "4", *GRACE)
    run = box.run(*torchrun(2, job(box, code)[1]), options=options, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"})
    assert_saved(box, run, 124)


def test_a_restart_comes_after_the_checkpoint(box):
    code = "os.path.exists('checkpoint') and sys.exit(not os.path.exists('saved')); on_term(); hang()"
    assert_saved(box, box.run(*job(box, code), options=(*STOP, "--on-hang", "restart")), 0)


@pytest.mark.parametrize(
    "loop",
    [
        "pass",
        "print('alive'); time.sleep(0.05)",
        "log.write(b'alive'); time.sleep(0.05)",
    ],
)
def test_a_stop_does_not_wait_for_a_spin_or_a_heartbeat(box, loop):
    code = f"signal.signal(15, lambda *_: None)\nlog = open('status', 'ab', 0)\nwhile True: {loop}"
    run = box.run("sh", "-c", '"$@" | tee output', "sh", *job(box, code), options=STOP)
    assert (run.status, box.living()) == (124, [])
    assert (WAITING in run.stderr) == (loop == "pass")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_term_to_a_script_leaves_the_checkpoint_its_time(box, send):
    run = box.run(*SCRIPT, *SCRIPT, *job(box, "on_term(); hang()"), options=(), env={"WHYHANG_GRACE": "1"})
    run.wait_for_text("ready")
    send(run.pid, signal.SIGTERM)
    assert_saved(box, run, 143)


def test_a_signal_that_the_script_passed_on_is_not_sent_again(box):
    script = "\"$@\" & trap 'kill $!; exit 3' TERM; wait"
    run = box.run("sh", "-c", script, "sh", *job(box, "on_term(); hang()"), options=GRACE)
    run.wait_for_text("ready")
    os.kill(run.pid, signal.SIGTERM)
    assert_saved(box, run, 3)


def test_a_copy_that_catches_no_signal_runs_to_its_end(box):
    run = box.run(*SCRIPT, *job(box, "save()"), options=GRACE)
    run.wait_for_text("saving")
    os.kill(run.pid, signal.SIGTERM)
    assert_saved(box, run, 143)


def test_term_reaches_a_trainer_that_goes_on_without_its_script(box):
    code = """
import torch
while True:
    torch.ones(1, requires_grad=True).sum().backward()
    print("ready")
    time.sleep(0.1)"""
    run = box.run(*SCRIPT, *job(box, code), options=())
    run.wait_for_text("ready")
    os.kill(run.pid, signal.SIGTERM)
    assert (run.status, box.living()) == (143, [])


@pytest.mark.parametrize("code", ["hang()", "signal.signal(15, lambda *_: None); hang()"])
def test_what_lies_idle_after_a_signal_is_cleared_away(box, code):
    run = box.run(*SCRIPT, *job(box, code), options=GRACE)
    run.wait_for_text("ready")
    os.kill(run.pid, signal.SIGTERM)
    assert (run.status, box.living(), WAITING in run.stderr) == (143, [], False)


def test_the_ranks_of_a_dead_torchrun_are_not_taken_for_detached(box):
    run = box.run(*torchrun(2, job(box, "hang()")[1]), options=GRACE)
    run.wait_for_text("ready", 2)
    os.kill(run.pid, signal.SIGUSR1)
    assert (run.status, box.living()) == (128 + signal.SIGUSR1, [])


@pytest.mark.parametrize("detach", ["setsid", "nohup"])
@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_what_a_handler_detaches_is_left_alone(box, detach, name):
    """USR1 comes from outside, and TERM from a stop."""
    script = f"trap '{detach} sleep 600 & echo $! > pid; exit 0' {name}; echo ready; while :; do sleep 0.2; done"
    run = box.run("bash", "-c", script, options=STOP if name == "TERM" else GRACE)
    run.wait_for_text("ready")
    if name == "USR1":
        os.kill(run.pid, signal.SIGUSR1)
    assert run.status == (124 if name == "TERM" else 0)
    assert box.living() == [int((box.folder / "pid").read_text())]


def test_a_stop_leaves_a_daemon_that_works_and_ends_one_that_is_idle(box):
    writer = "file = open('upload', 'wb', 0)\nwhile True: file.write(bytes(10_000)); time.sleep(0.1)"
    script = '(setsid "$@" & echo $!); (setsid sleep 600 &); sleep 600'
    run = box.run("sh", "-c", script, "sh", *job(box, writer), options=STOP)
    assert (run.status, box.living()) == (124, [int(run.stdout)])


def test_ctrl_c_on_a_hung_job_is_first_just_ctrl_c(box):
    run = box.run(*job(box, "try: hang()\nexcept KeyboardInterrupt: save()"), options=("--patience", "2", *GRACE))
    run.wait_for_verdict("hung")
    os.killpg(run.pid, signal.SIGINT)
    assert_saved(box, run, 0)


@pytest.mark.parametrize("wrapper", [(), SCRIPT])
def test_a_second_ctrl_c_ends_a_checkpoint_too(box, wrapper):
    code = """
signal.signal(2, lambda *_: print("interrupted"))
subprocess.Popen(["sleep", "600"], start_new_session=True)
def forever(number, frame):
    with open("checkpoint", "wb", buffering=0) as file:
        while True:
            file.write(b"x")
            time.sleep(0.1)
signal.signal(15, forever)
hang()"""
    run = box.run(*wrapper, *job(box, code), options=GRACE if wrapper else STOP)
    run.wait_for_text("ready")
    if wrapper:
        os.kill(run.pid, signal.SIGTERM)
    run.wait_for_text(WAITING)
    os.kill(run.pid, signal.SIGINT)
    run.wait_for_text("interrupted")
    os.kill(run.pid, signal.SIGINT)
    assert (run.status, box.living()) == (143 if wrapper else 124, [])
