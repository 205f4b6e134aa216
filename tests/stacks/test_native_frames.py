"""Native frames are read for the user: by `run` once the job is hung, and by `attach` when it is told to."""

import subprocess

import pytest
from harness import PYTHON
from stacks.checking import JOBS, check_hang, check_healthy, lines_marked_for, words_of

from whyhang.knowledge.waits import type_of_native_wait

SCRIPT = JOBS / "native_waits.py"
PLUGIN = """
#include <fcntl.h>
#include <unistd.h>
__attribute__((constructor)) void ask_for_a_licence(void) {
    int ends[2];
    char answer;
    creat("loading", 0600), pipe(ends), read(ends[0], &answer, 1);
}
"""


def test_openmp_after_a_fork(box):
    run = box.run(PYTHON, SCRIPT, "openmp")
    check_hang(box, run, "rank_stuck", [], lines_marked_for(SCRIPT, "openmp"))
    assert "A fork does not copy" in words_of(run), run.stderr


def test_openmp_after_a_spawn_is_left_alone(box):
    check_healthy(box.run(PYTHON, SCRIPT, "openmp", "healthy"))


def test_the_loaders_lock_leads_to_the_thread_in_a_constructor(box):
    subprocess.run(["gcc", "-w", "-shared", "-fPIC", "-o", "plugin.so", box.write("plugin.c", PLUGIN)], cwd=box.folder)
    run = box.run(PYTHON, SCRIPT, "loader")
    check_hang(box, run, "blocked_io", [], lines_marked_for(SCRIPT, "loader"))
    assert "the dynamic loader's lock" in run.finding["summary"], run.stderr


def test_attach_suggests_them_and_reads_them_only_when_told(box):
    job = box.start(PYTHON, SCRIPT, "openmp")

    def hung(*options):
        while (look := box.whyhang("attach", job.pid, "--patience", "3", *options)).status != 1:
            assert job.popen.poll() is None, job.stderr
        return words_of(look)

    assert "whyhang attach --native" in hung()
    assert "A fork does not copy" in hung("--native")


def test_pausing_a_job_does_not_make_it_look_resumed(box):
    job = box.write(
        "job.py",
        """
        import ctypes, torch
        torch.ones(4, requires_grad=True).sum().backward()
        semaphore = ctypes.create_string_buffer(64)
        while True:
            ctypes.CDLL(None).sem_wait(semaphore)
        """,
    )
    run = box.run(PYTHON, job, options=["--patience", "3"])
    run.wait_for_verdict("hung")
    assert "Look up why `ffi_call`" in " ".join(run.finding["next_steps"]), run.stderr
    request, captures = next(box.folder.glob("tmp/whyhang-*/request")), set()
    run.wait_until(lambda: captures.add(request.stat().st_mtime) or len(captures) > 3, "more captures")
    assert "resumed" not in run.stderr.partition("HUNG")[2]


@pytest.mark.parametrize(
    ("frames", "variety"),
    [
        ("ncclCommInitRankConfig c10d::ProcessGroupNCCL::initNCCLComm", "nccl_setup"),
        (
            "c10d::TCPStore::doWait c10d::ProcessGroupNCCL::broadcastUniqueNCCLID c10d::ProcessGroupNCCL::initNCCLComm",
            "nccl_first_rank",
        ),
        ("c10d::TCPStore::doWait gloo::rendezvous::Context::connectFullMesh", "gloo_peer"),
        ("commReclaim pncclCommDestroy", "nccl_teardown"),
        ("cudaFree release_cached_blocks", "gpu_allocator"),
        ("cudaStreamSynchronize at::native::_local_scalar_dense_cuda", "gpu_work"),
        ("__lll_lock_wait_private malloc", "heap_lock"),
        ("__lll_lock_wait_private fwrite", ""),
        ("pthread_cond_timedwait pybind11::gil_scoped_release::~gil_scoped_release", "gil"),
        ("pthread_cond_timedwait my_library::wait", ""),
    ],
)
def test_made_up_frames_are_named(frames, variety):
    row = type_of_native_wait([(name, "libtorch.so") for name in frames.split()])
    assert (row.name if row else "") == variety


def test_work_inside_an_openmp_region_is_no_wait_for_openmp():
    stack = [("read", "libc.so.6"), ("decode", "libjpeg.so"), ("GOMP_parallel", "libgomp.so.1")]
    assert type_of_native_wait(stack) is None
