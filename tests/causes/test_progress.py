"""What counts as progress: not every thread's batches, and all steps, whatever becomes of the probe's files."""

import pytest
from harness import PYTHON, torchrun
from stacks.checking import check_healthy

# With `--max-quiet`, no amount of work saves a job whose progress is missed.
STRICT = ["--on-hang", "stop", "--max-quiet", "7", "--patience", "7"]
TRAINING = """
import contextlib, ctypes, os, queue, resource, shutil, subprocess, sys, threading, time, torch

weight = torch.ones(4, requires_grad=True)

def train(seconds):
    for _ in range(4 * seconds):
        weight.sum().backward()
        time.sleep(0.25)

def draw(use):
    for batch in torch.utils.data.DataLoader(range(56)):
        use(batch)

def preview():
    while True:
        next(iter(torch.utils.data.DataLoader(range(4))))
        time.sleep(0.3)

def beside(function, *arguments, daemon=True):
    thread = threading.Thread(target=function, args=arguments, daemon=daemon)
    thread.start()
    return thread

"""
PRINTED_FROM_C = "ctypes.pythonapi.PyRun_SimpleString(b'raise ValueError(\"optional\")')"


def start(box, *lines, options=STRICT):
    return box.run(PYTHON, box.write("job.py", "\n".join([TRAINING, *lines])), options=options)


@pytest.mark.parametrize(
    "program",
    [
        "beside(train, 14).join()",
        "beside(draw, lambda _: time.sleep(0.25)).join()",
        "fed = queue.Queue(2); beside(draw, fed.put); [(fed.get(), time.sleep(0.25)) for _ in range(56)]",
    ],
    ids=["trains", "evaluates", "prefetches"],
)
def test_a_side_thread_that_does_the_jobs_work_is_progress(box, program):
    check_healthy(start(box, "train(1)", program))


@pytest.mark.parametrize("wait", ["os.read(os.pipe()[0], 1)", "while True: time.sleep(0.1)"])
def test_a_preview_does_not_hide_a_hang(box, wait):
    run = start(box, "beside(preview)", "train(1)", wait)
    assert (run.status, run.report["verdict"]) == (124, "hung"), run.stderr


def test_a_thread_that_reads_on_through_a_loader_does_not_hide_a_mismatch(box):
    program = """
dist = torch.distributed
dist.init_process_group("gloo")
beside(draw, lambda _: time.sleep(1.5))
train(1)
dist.all_reduce(torch.ones(2))
dist.broadcast(torch.ones(2), 0) if dist.get_rank() else dist.barrier()
dist.barrier()
"""
    run = box.run(*torchrun(2, box.write("job.py", TRAINING + program)), options=["--on-hang", "stop"])
    assert (run.status, run.finding["cause"]) == (124, "collective_mismatch"), run.stderr
    assert run.report["quiet_for_s"] < 60


def test_an_error_that_was_printed_and_got_over_is_no_death(box):
    run = start(box, PRINTED_FROM_C, "train(1)", "time.sleep(3.5)", "train(10)", "sys.exit(3)")
    assert (run.status, run.report["verdict"]) == (3, "failed"), run.stderr
    assert "optional" not in str(run.report["findings"])


def test_a_thread_that_trains_on_after_the_main_one_has_died_is_progress(box):
    later = "beside(lambda: (time.sleep(3.5), train(10), print('trained')), daemon=False)"
    run = start(box, "train(1)", later, "raise ValueError('of the main thread')")
    assert (run.status, run.stdout, run.report["verdict"]) == (1, "trained\n", "failed"), run.stderr
    assert "of the main thread" in run.finding["summary"]


NO_DESCRIPTORS = "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))"


@pytest.mark.parametrize("mishap", [NO_DESCRIPTORS, "shutil.rmtree(os.environ['WHYHANG_PROBE_DIR'], True)"])
def test_counters_that_cannot_be_written_still_show_progress(box, mishap):
    check_healthy(start(box, "train(1)", mishap, "train(14)"))


def test_counters_on_a_disk_that_fills_and_turns_read_only_still_show_progress(box):
    program = """
train(1)
subprocess.run("cat /dev/zero > small/filler; until mount -o remount,ro small; do :; done", shell=True)
train(14)
"""
    (small := box.folder / "small").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m none small && exec "$@"']
    command = ["whyhang", "run", *STRICT, "--", PYTHON, box.write("job.py", TRAINING + program)]
    check_healthy(box.start(*mount, "sh", *command, env={"TMPDIR": str(small)}))


def test_a_hang_is_still_found_when_the_counters_cannot_be_written(box):
    run = start(box, "train(1)", "pipe = os.pipe()", NO_DESCRIPTORS, "train(1)", "os.read(pipe[0], 1)")
    assert (run.status, run.report["verdict"]) == (124, "hung"), run.stderr
    assert "the probe cannot write to its folder" in [gap["why"] for gap in run.report["gaps"]]
