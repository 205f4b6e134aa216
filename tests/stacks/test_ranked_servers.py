"""Ranks that wait for rank 0's next request are healthy. Those that wait for anything else are not."""

import pytest
from harness import PYTHON, WHYHANG, free_port, from_a_shell_loop, lines_of, python_of
from nccl.standin import MACHINE
from stacks.checking import JOBS, lines_marked_for, words_of
from stacks.test_idle_servers import AT_REST, OPTIONS, asking, attach_until, port_of

SCRIPT = JOBS / "ranked_server.py"
TRAINING = JOBS / "monitored_training.py"
IDLE = ["fastapi tensor", "fastapi tensor queued", "grpc recv", "http aside", "http recv apart", "aiohttp", "grpc_aio"]
ON_NCCL = ["http nccl", "http nccl tensor", "http nccl recv queued"]


def command(job, script=SCRIPT):
    python = python_of("cuda-2.14") if "nccl" in job else PYTHON
    if job.startswith(("fastapi", "grpc", "aiohttp")):
        python = python_of("servers")  # It has no NumPy, which collectives of objects need.
    ranks = 3 if "apart" in job else 2
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return python, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *meeting, script, *job.split()


def start(box, job, options=OPTIONS):
    machine = MACHINE if "nccl" in job else ()
    without_a_long_teardown = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    return box.start(*machine, WHYHANG, "run", *options, "--", *command(job), env=without_a_long_teardown)


def check_rest(run):
    before = run.stderr.count(AT_REST)
    run.wait_for_text(AT_REST, times=before + 6)
    assert "Reporting the verdict" not in run.stderr.partition(AT_REST)[2], run.stderr


def check_blame(run, culprits, script, mark):
    assert run.report["verdict"] == "hung", run.stderr
    assert lines_marked_for(script, mark) & set(lines_of(run.finding)), run.stderr
    assert {rank for finding in run.report["findings"] for rank in finding["culprit_ranks"]} == culprits, run.stderr


@pytest.mark.parametrize("job", IDLE + ON_NCCL)
def test_it_rests_beyond_patience_and_gets_no_notice(box, job):
    run = start(box, job)
    port_of(run)
    run.wait_for_text(AT_REST)
    if "aio" in job:  # Their handlers do not pass a request on.
        check_rest(run)
        return
    with asking(box, run, job, "ok"):
        check_rest(run)


@pytest.mark.parametrize("job", IDLE)
def test_attach_calls_it_healthy_and_tells_of_the_time_out(box, job):
    server = box.start(*command(job))
    with asking(box, server, job, "ok"):
        look = attach_until(box, server, 0)
    assert look.report["verdict"] == "healthy"
    assert "30 min on gloo" in " ".join(look.stdout.split())


def test_attach_calls_it_healthy_on_nccl(box):
    script = f'"$@" & until [ -e asked ]; do sleep 0.1; done; {WHYHANG} attach $! --patience 3'
    server = box.start(*MACHINE, "sh", "-c", script, "sh", *command("http nccl tensor"))
    with asking(box, server, "http", "ok"):
        box.write("asked", "")
        assert (server.status, server.report["verdict"]) == (0, "healthy"), server.stdout


@pytest.mark.parametrize(
    ("job", "path", "culprit"),
    [
        ("fastapi tensor", "stuck", 0),
        ("http queued", "stuck", 0),
        ("grpc tensor", "midway", 0),
        ("http aside", "midway", 0),
        ("fastapi tensor", "worker_blocks", 1),
        ("http recv apart", "worker_blocks", 2),
        ("http nccl tensor", "stuck", 0),
        ("http nccl", "worker_blocks", 1),
    ],
)
def test_whoever_holds_up_a_request_is_named(box, job, path, culprit):
    run = start(box, job)
    run.wait_for_text(AT_REST)
    with asking(box, run, job, path):
        assert run.status == 124, run.stderr
    check_blame(run, {culprit}, SCRIPT, path)


@pytest.mark.parametrize(("path", "culprit"), [("midway", 0), ("worker_blocks", 1)])
def test_attach_names_whoever_holds_up_a_request(box, path, culprit):
    server = box.start(*command("http"))
    with asking(box, server, "http", path):
        check_blame(attach_until(box, server, 1), {culprit}, SCRIPT, path)


def test_a_worker_that_works_is_left_alone(box):
    run = start(box, "http")
    run.wait_for_text(AT_REST)
    with asking(box, run, "http", "worker_works"):
        run.wait_for_verdict("slow")
        run.wait_for_text(AT_REST, times=run.stderr.count(AT_REST) + 1)
    assert "HUNG" not in run.stderr


def test_a_wait_for_the_rest_of_a_request_is_no_rest(box):
    run = start(box, "http")
    run.wait_for_text(AT_REST)
    with asking(box, run, "http", "forgets"):
        assert (run.status, run.finding["culprit_ranks"]) == (124, [0]), run.stderr


def test_a_worker_that_has_died_at_a_request_is_named(box):
    run = box.run(*from_a_shell_loop(2, SCRIPT, "http"), options=OPTIONS)
    run.wait_for_text(AT_REST)
    with asking(box, run, "http", "worker_dies"):
        assert run.status == 124, run.stderr
    assert (run.finding["cause"], run.finding["culprit_ranks"]) == ("rank_died", [1]), run.stderr


@pytest.mark.parametrize("job", ["http impatient", "http recv impatient", "http nccl tensor impatient"])
def test_a_rest_that_outlasts_the_time_out_is_nobodys_fault(box, job):
    run = start(box, job, options=["--debug"])
    run.wait()
    assert (run.finding["culprit_ranks"], run.finding["waiting_ranks"]) == ([], [1]), run.stderr
    assert "had no request" in words_of(run), run.stderr


@pytest.mark.parametrize("fault", ["starves", "skips"])
def test_a_job_that_trains_beside_a_server_is_hung(box, fault):
    run = box.run(*command(fault, TRAINING))
    assert (run.status, run.finding["culprit_ranks"]) == (124, [0]), run.stderr


@pytest.mark.parametrize("fault", ["starves", "skips"])
def test_attach_finds_a_job_that_trains_beside_a_server(box, fault):
    job = box.start(*command(fault, TRAINING))
    port_of(job)
    assert attach_until(box, job, 1).finding["culprit_ranks"] == [0]


@pytest.mark.parametrize("shared", [True, False], ids=["folder", "store"])
def test_a_node_that_has_only_workers_learns_of_the_rest(box, shared):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    nodes = []
    for rank in "01":
        options = [*OPTIONS, "--run-id", "served", "--dir", box.folder / ("runs" if shared else rank)]
        nodes.append(box.run(PYTHON, SCRIPT, "http", options=options, env=meeting | {"RANK": rank}))
    nodes[1].wait_for_text(AT_REST)
    check_rest(nodes[1])
    with asking(box, nodes[0], "http", "worker_blocks"):
        assert [node.status for node in nodes] == [124, 124]
    check_blame(nodes[0], {1}, SCRIPT, "worker_blocks")
