"""A wait on a socket is followed to the server inside the job, and on to its handler."""

import pytest
from harness import PYTHON, python_of
from stacks.checking import JOBS, check_hang, check_healthy, lines_marked_for, words_of

SCRIPT = JOBS / "with_server.py"


def command(job):
    return python_of("frameworks") if "zmq" in job else PYTHON, SCRIPT, *job.split()


@pytest.mark.parametrize("job", ["tcp stuck", "unix queued", "asyncio stuck", "zmq stuck"])
def test_the_handler_is_named(box, job):
    run = box.run(*command(job))
    check_hang(box, run, "lock_deadlock", [0], lines_marked_for(SCRIPT, "stuck"))
    assert "in reload_weights" in run.finding["summary"], run.stderr


def test_a_server_that_has_died_is_the_cause(box):
    run = box.run(*command("zmq dead"))
    check_hang(box, run, "swallowed_exception", [0], lines_marked_for(SCRIPT, "dead"))
    assert "the cache is full" in words_of(run), run.stderr


@pytest.mark.parametrize("job", ["tcp stuck", "unix queued", "asyncio stuck", "zmq stuck"])
def test_a_server_that_works_is_left_alone(box, job):
    check_healthy(box.run(*command(job), "healthy"))
