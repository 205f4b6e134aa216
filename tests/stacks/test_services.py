"""A wait for HTTP, gRPC or torch's RPC is followed to the handler, and no client is blamed."""

import pytest
from harness import PYTHON, lines_of, python_of
from stacks.checking import JOBS, check_hang, check_healthy, lines_marked_for, words_of

SERVICE = JOBS / "with_service.py"
RPC = JOBS / "with_rpc.py"
ON_THREADS = "http fastapi_def fastapi_blocking grpc grpc_future grpc_stream"
IN_TASKS = "fastapi_async aiohttp grpc_aio"
WAYS = "sync future futures to_here proxy relayed"


def service(job):
    return python_of("servers"), SERVICE, *job.split()


def attach_when_hung(box, job):
    job.wait_for_text("asking")
    while (look := box.whyhang("attach", job.pid, "--patience", "3")).status != 1:
        assert job.popen.poll() is None, job.stderr
    return look


def check_blame(report, culprits):
    assert {rank for finding in report["findings"] for rank in finding["culprit_ranks"]} == set(culprits), report


@pytest.mark.parametrize(
    ("job", "culprits", "mark"),
    [
        (f"child {ON_THREADS}", [0], "stuck"),
        (f"child {IN_TASKS}", [0], "awaits"),
        ("beside fastapi_def grpc", [], "stuck"),
        ("thread fastapi_def grpc", [0], "stuck"),
    ],
    ids=["on_threads", "in_tasks", "beside", "in_a_rank"],
)
def test_the_handler_is_named(box, job, culprits, mark):
    run = box.run(*service(job))
    check_hang(box, run, "lock_deadlock", culprits, lines_marked_for(SERVICE, mark))
    check_blame(run.report, culprits)
    assert "without releasing it" in words_of(run), run.stderr


@pytest.mark.parametrize("kind", f"{ON_THREADS} {IN_TASKS}".split())
def test_a_handler_that_works_is_left_alone(box, kind):
    check_healthy(box.run(*service(f"child {kind} healthy")))


def test_attach_puts_the_handler_before_the_idle_loop(box):
    look = attach_when_hung(box, box.start(*service("child http fastapi_def grpc")))
    check_blame(look.report, [0])
    for finding in look.report["findings"]:
        assert lines_marked_for(SERVICE, "stuck") & set(lines_of(finding)), look.stdout


def test_attach_says_that_it_sees_no_task(box):
    look = attach_when_hung(box, box.start(*service("child fastapi_async")))
    assert (look.finding["confidence"], look.finding["culprit_ranks"]) == ("possible", [0]), look.stdout
    assert "`whyhang run`" in words_of(look), look.stdout


@pytest.mark.parametrize("ways", [WAYS, "forgotten"], ids=["awaited", "forgotten"])
def test_the_function_of_an_rpc_is_named(box, ways):
    run = box.run(PYTHON, RPC, *ways.split())
    check_hang(box, run, "rank_stuck", [0], lines_marked_for(RPC, "stuck"))
    check_blame(run.report, [0])
    assert 1 in run.finding["waiting_ranks"], run.stderr


def test_attach_names_the_function_of_an_rpc(box):
    look = attach_when_hung(box, box.start(PYTHON, RPC, "sync", "future", "to_here"))
    check_blame(look.report, [0])
    assert lines_marked_for(RPC, "stuck") & set(lines_of(look.finding)), look.stdout


def test_an_rpc_that_nobody_runs_has_no_culprit(box):
    """With the default transports, one of which spins in every worker."""
    run = box.run(PYTHON, RPC, "batched", env={"SHARED_MEMORY": "1"})
    check_hang(box, run, "blocked_io", [], lines_marked_for(RPC, "batched"))
    assert "async_execution" in words_of(run), run.stderr


@pytest.mark.parametrize("way", ["future", "relayed", "batched", "forgotten"])
def test_an_rpc_that_works_is_left_alone(box, way):
    check_healthy(box.run(PYTHON, RPC, way, "healthy"))


def test_many_calls_that_only_sleep_are_left_alone(box):
    check_healthy(box.run(PYTHON, RPC, "naps", "healthy"))
