"""Pythons with sys.monitoring, and one that the probe cannot run on."""

import pytest
from harness import PYTHON, lines_of, marked_lines, python_of
from never.comparing import check_compilation_is_unchanged, check_frames_are_unchanged, check_training_is_unchanged
from stacks.checking import check_hang


def test_training_is_unchanged_under_monitoring(box):
    check_training_is_unchanged(box, python_of("python-3.12"))


def test_compilation_is_unchanged_under_monitoring(box):
    check_compilation_is_unchanged(box, python_of("python-3.12"))


def test_monitoring_sees_an_error_that_no_hook_would_among_routine_ones(box):
    script = """
        import tempfile, torch, torch.distributed as dist

        def main(rank, store):
            dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
            for step in range(8):
                for key in range(1000 + rank):
                    try:
                        {}[key]
                    except KeyError:
                        pass
                dist.barrier()
                try:
                    int("corrupt" if (rank, step) == (1, 5) else "1")  # <-
                    dist.all_reduce(torch.ones(3))
                except ValueError:
                    pass

        torch.multiprocessing.start_processes(main, (f"{tempfile.mkdtemp()}/store",), 3, start_method="fork")
    """
    path = box.write("job.py", script)
    run = box.run(python_of("python-3.12"), path)
    check_hang(box, run, "swallowed_exception", [1], set(marked_lines(path)))
    assert "corrupt" in run.finding["summary"]


def test_the_probe_runs_on_the_newest_python(box):
    script = """
        import concurrent.futures, threading, torch

        def produce(ready):
            raise MemoryError("no room")  # <-

        torch.ones(1, requires_grad=True).backward()
        concurrent.futures.ThreadPoolExecutor().submit(produce, ready := threading.Event())
        ready.wait()
    """
    path = box.write("job.py", script)
    run = box.run(python_of("torch-2.10"), "-W", "error", path)
    check_hang(box, run, "swallowed_exception", [], set(marked_lines(path)))


@pytest.mark.parametrize("name", ["torch-1.3", "torch-1.7", "torch-2.5", "python-3.12", "torch-2.14", "torch-2.10"])
def test_frames_are_left_as_they_were_on_each_python(box, name):
    check_frames_are_unchanged(box, python_of(name))


def test_a_tasks_unread_error_is_found_on_the_newest_python_without_torch(box):
    script = """
        import asyncio

        async def produce(queue):
            await queue.put({}["score"])  # <-

        async def main():
            queue = asyncio.Queue()
            producer = asyncio.create_task(produce(queue))
            await queue.get()

        asyncio.run(main())
    """
    path = box.write("job.py", script)
    check_hang(box, box.run(python_of("torch-2.10"), path), "swallowed_exception", [], set(marked_lines(path)))


def test_no_frame_is_read_from_inside_a_python_without_a_gil(box):
    script = """
        import asyncio, sys
        sys._is_gil_enabled = lambda: False
        sys._current_frames = lambda: print("read")
        asyncio.run(asyncio.Event().wait())
    """
    run = box.run(PYTHON, box.write("job.py", script))
    assert (run.status, run.stdout, lines_of(run.finding)) == (124, "", [4]), run.stderr
    assert any("without a GIL" in gap["why"] for gap in run.report["gaps"])


def test_python_2_runs_in_silence_with_its_own_sitecustomize(box):
    box.write("own/sitecustomize.py", "ANSWER = 42\n")
    program = "import sitecustomize; print sitecustomize.ANSWER"
    run = box.run(python_of("python-2.7"), "-Bc", program, env={"PYTHONPATH": str(box.folder / "own")})
    assert (run.status, run.stdout, run.stderr.count("\n")) == (0, "42\n", 1), run.stderr


def test_python_2_is_seen_from_outside(box):
    script = box.write("job.py", "import threading\nthreading.Event().wait()\n")
    run = box.run(python_of("python-2.7"), "-B", script)
    assert (run.status, lines_of(run.finding)) == (124, [2]), run.stderr
