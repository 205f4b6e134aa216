"""A wait is followed through asyncio's tasks and through futures, to the user's line."""

import pytest
from harness import PYTHON, lines_of, marked_lines, python_of
from stacks.checking import JOBS, check_hang, check_healthy, lines_marked_for, words_of

SWALLOWED = "swallowed_exception"
TASKS, FUTURES = JOBS / "with_asyncio.py", JOBS / "with_futures.py"
UVLOOP = JOBS / "with_uvloop.py"


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("gathered", SWALLOWED, "KeyError"),
        ("crowd", SWALLOWED, "KeyError"),
        ("to_thread", "lock_deadlock", "already holds that lock"),
    ],
)
def test_the_task_is_named(box, name, cause, words):
    run = box.run(PYTHON, TASKS, name)
    check_hang(box, run, cause, [], lines_marked_for(TASKS, name))
    assert words in words_of(run), run.stderr


@pytest.mark.parametrize("name", ["dead", "lost", "timed", "spinning"])
def test_a_dead_task_is_named_beside_one_that_ticks(box, name):
    """A loop that turns this often can use more of a core than housekeeping does, and then the job is not stopped."""
    run = box.run(PYTHON, TASKS, name, options=["--patience", "4"])
    run.wait_for_verdict("hung")
    finding = run.finding
    assert finding["cause"] == SWALLOWED, run.stderr
    assert lines_marked_for(TASKS, name) & set(lines_of(finding)), run.stderr
    assert "KeyError" in finding["summary"]
    assert "ended an asyncio task" in finding["summary"]


@pytest.mark.parametrize(("name", "words"), [("crossed", "2 tasks"), ("unset", "`synced`, an asyncio event")])
def test_a_loop_that_nothing_can_wake_is_a_proof(box, name, words):
    run = box.run(PYTHON, TASKS, name, options=["--on-hang", "stop", "--patience", "1h"])
    check_hang(box, run, "lock_deadlock", [], lines_marked_for(TASKS, name))
    assert words in words_of(run), run.stderr


@pytest.mark.parametrize("name", ["dead", "spinning", "timed", "crossed", "unset", "to_thread"])
def test_its_twin_is_left_alone(box, name):
    check_healthy(box.run(PYTHON, TASKS, name, "healthy"))


@pytest.mark.parametrize("job", ["torch-1.7", "python-3.12", "torch-2.14", "torch-2.10", "frameworks uvloop"])
def test_tasks_are_seen_on_other_pythons_and_loops(box, job):
    environment, *loop = job.split()
    run = box.run(python_of(environment), TASKS, "gathered", *loop)
    check_hang(box, run, SWALLOWED, [], lines_marked_for(TASKS, "gathered"))
    assert "Task learn" in words_of(run), run.stderr


@pytest.mark.parametrize("name", ["thread", "process", "pool", "torch", "coroutine"])
def test_a_future_leads_to_whoever_owes_it(box, name):
    run = box.run(PYTHON, FUTURES, name)
    check_hang(box, run, "blocked_io", [], lines_marked_for(FUTURES, name))
    assert len(run.report["findings"]) == 1, run.stderr


@pytest.mark.parametrize("name", ["thread", "process", "pool", "torch", "coroutine"])
def test_a_future_that_is_worked_on_is_left_alone(box, name):
    check_healthy(box.run(PYTHON, FUTURES, name, "healthy"))


@pytest.mark.parametrize("name", ["polling", "run_forever", "run_until_complete"])
def test_the_stuck_task_of_a_uvloop_is_named(box, name):
    run = box.run(python_of("frameworks"), UVLOOP, name)
    assert (run.status, run.report["verdict"]) == (124, "hung"), run.stderr
    assert run.finding["stuck_at"]["line"] in lines_marked_for(UVLOOP, name), run.stderr


def test_work_in_a_uvloops_callbacks_is_left_alone(box):
    check_healthy(box.run(python_of("frameworks"), UVLOOP, "callbacks"))


def test_a_pools_worker_is_found_behind_a_fork_server(box):
    script = """
        import concurrent.futures, multiprocessing, os

        def score():
            os.read(os.pipe()[0], 1)  # <-

        if __name__ == "__main__":
            with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("forkserver")) as pool:
                pool.submit(score).result()
    """
    path = box.write("job.py", script)
    check_hang(box, box.run(PYTHON, path), "blocked_io", [], set(marked_lines(path)))
