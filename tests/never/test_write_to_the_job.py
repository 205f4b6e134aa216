"""The probe changes no object of the job's: not its variables, and not its event loops."""

from harness import PYTHON
from never.comparing import check_frames_are_unchanged


def test_frames_are_read_and_left_as_they_were(box):
    check_frames_are_unchanged(box, PYTHON)


def test_a_loop_that_has_missed_its_wake_up_is_not_woken(box):
    script = """
        import asyncio, threading

        async def main():
            done = asyncio.get_running_loop().create_future()
            threading.Timer(0.3, done.set_result, [None]).start()  # It needs `call_soon_threadsafe`.
            await done
            print("woken")

        asyncio.run(main())
    """
    run = box.run(PYTHON, box.write("job.py", script), options=["--on-hang", "stop", "--patience", "2"])
    assert (run.status, run.stdout, run.finding["stuck_at"]["line"]) == (124, "", 6), run.stderr


def test_a_short_loop_is_given_nothing_to_run_and_leaves_no_thread(box):
    script = """
        import asyncio, os

        async def main():
            print(asyncio.get_running_loop()._scheduled)

        asyncio.run(main())
        while len(os.listdir("/proc/self/task")) > 1:
            os.sched_yield()
    """
    run = box.run(PYTHON, box.write("job.py", script), options=())
    assert (run.status, run.stdout) == (0, "[]\n"), run.stderr
