"""A server with no request is healthy for ever. A stuck handler, or a script that waits in vain beside it, is found."""

import contextlib
import http.client
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import lines_of, python_of
from stacks.checking import JOBS, check_hang, lines_marked_for

SCRIPT = JOBS / "idle_server.py"
IDLE = ["fastapi", "workers", "aiohttp", "grpc", "grpc_aio", "http", "with_a_pool", "by_hand", "asyncio"]
KEPT_RUNNING = ["http sleeps", "grpc pauses", "fastapi awaits_term"]
OPTIONS = ["--on-hang", "stop", "--patience", "3", "--debug"]
AT_REST = "by rule server_has_no_request"
UNIX = {"UNIX_SOCKET": "s"}
GRPC_CLIENT = """
import grpc, signal, sys
channel = grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", [("grpc.enable_http_proxy", 0)])
channel.unary_unary("/Scores/One")(sys.argv[2].encode())
print("answered")
signal.pause()
"""


def command(job):
    return python_of("servers"), SCRIPT, *job.split()


def port_of(server):
    server.wait_until(lambda: re.search(r"port \d+\n", server.stdout), "its port")
    return int(re.search(r"port (\d+)", server.stdout)[1])


def connect(box, port):
    """Port 0 stands for the Unix socket."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    if port == 0:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(120)
        connection.sock.connect(str(box.folder / UNIX["UNIX_SOCKET"]))
    return connection


@contextlib.contextmanager
def asking(box, server, job, path):
    """Send a request from outside the job, and keep the connection open. Only that for /ok is waited for."""
    if job.startswith("grpc"):
        client = box.start(python_of("servers"), "-c", GRPC_CLIENT, port_of(server), path)
        if path == "ok":
            client.wait_for_text("answered")
        yield
        client.popen.kill()
        client.wait()
        return
    with contextlib.closing(connect(box, port_of(server))) as connection:
        connection.request("GET", f"/{path}")
        if path == "ok":
            connection.getresponse().read()
        yield


def attach_until(box, server, status):
    """A server may be caught on its way to the wait, and is then slow or unknown."""
    for _ in range(4):
        look = box.whyhang("attach", server.pid, "--patience", "3")
        if look.status == status and look.report["verdict"] != "slow":
            break
    assert look.status == status, look.stdout
    return look


@pytest.mark.parametrize("job", IDLE + KEPT_RUNNING)
def test_it_rests_beyond_patience_and_gets_no_notice(box, job):
    run = box.run(*command(job), options=OPTIONS)
    with asking(box, run, job, "ok"):
        before = run.stderr.count(AT_REST)
        run.wait_for_text(AT_REST, times=before + 6)  # A second or more apart.
        since_the_rest = run.stderr.partition(AT_REST)[2]
        assert "Reporting the verdict" not in since_the_rest, run.stderr


@pytest.mark.parametrize("line", ['"$@" | cat', '"$@" & exec sleep 1000', 'exec timeout 1000 "$@"'])
def test_it_rests_below_other_programs(box, line):
    run = box.run("sh", "-c", line, "sh", *command("http"), options=OPTIONS)
    run.wait_for_text(AT_REST, times=2)
    assert run.report.get("verdict") != "hung"


@pytest.mark.parametrize("job", IDLE + KEPT_RUNNING)
def test_attach_calls_it_healthy(box, job):
    server = box.start(*command(job))
    with asking(box, server, job, "ok"):
        assert attach_until(box, server, 0).report["verdict"] == "healthy"


@pytest.mark.parametrize(
    ("job", "path"),
    [
        ("fastapi", "stuck"),
        ("fastapi", "awaits"),
        ("workers", "stuck"),
        ("aiohttp", "awaits"),
        ("grpc", "stuck"),
        ("grpc_aio", "awaits"),
        pytest.param("http", "stuck", marks=pytest.mark.core),
    ],
)
def test_a_handler_that_is_stuck_after_a_rest_is_named(box, job, path):
    run = box.run(*command(job), options=OPTIONS)
    run.wait_for_text(AT_REST)
    with asking(box, run, job, path):
        run.wait()
    check_hang(box, run, "rank_stuck" if path == "awaits" else "lock_deadlock", [], lines_marked_for(SCRIPT, path))


def test_attach_names_a_stuck_thread_and_doubts_a_loop_with_an_unanswered_client(box):
    server = box.start(*command("fastapi"))
    with asking(box, server, "fastapi", "awaits"):
        attach_until(box, server, 3)
        with asking(box, server, "fastapi", "stuck"):
            look = attach_until(box, server, 1)
    assert lines_marked_for(SCRIPT, "stuck") & set(lines_of(look.finding)), look.stdout


@pytest.mark.parametrize("env", [None, UNIX], ids=["tcp", "unix"])
@pytest.mark.parametrize(
    ("job", "path"), [("fastapi", "nap"), ("fastapi", "blocks"), ("aiohttp", "nap"), ("http", "nap")]
)
def test_one_that_is_never_without_a_light_request_is_healthy(box, job, path, env):
    run = box.run(*command(job), options=OPTIONS, env=env)
    port = port_of(run)
    has_kept_up = threading.Event()

    def keep_asking():
        with contextlib.closing(connect(box, port)) as connection:
            while not has_kept_up.is_set():
                connection.request("GET", f"/{path}")
                connection.getresponse().read()

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            run.wait_for_text("by rule server_keeps_up", times=3)
        finally:
            has_kept_up.set()
    for client in clients:
        client.result()
    assert "Verdict hung" not in run.stderr


@pytest.mark.parametrize(("job", "path"), [("fastapi", "stuck"), ("aiohttp", "awaits"), ("http", "stuck")])
def test_a_handler_that_is_stuck_on_a_unix_socket_is_named(box, job, path):
    run = box.run(*command(job), options=OPTIONS, env=UNIX)
    run.wait_for_text(AT_REST)
    with asking(box, run, job, path):
        run.wait()
    check_hang(box, run, "rank_stuck" if path == "awaits" else "lock_deadlock", [], lines_marked_for(SCRIPT, path))


@pytest.mark.parametrize(("env", "verdict"), [(None, "hung"), (UNIX, "unknown")], ids=["tcp", "unix"])
def test_a_handler_that_polls_is_hung_only_if_its_request_is_seen_to_be_old(box, env, verdict):
    run = box.run(*command("http"), options=OPTIONS, env=env)
    run.wait_for_text(AT_REST)
    with asking(box, run, "http", "polls"):
        run.wait_for_verdict(verdict)
    assert lines_marked_for(SCRIPT, "polls") & set(lines_of(run.finding)), run.stderr


@pytest.mark.parametrize(
    ("beside", "cause", "mark"), [("trains", "lock_deadlock", "trains"), ("polls_a_file", "blocked_io", "file")]
)
def test_a_script_that_waits_in_vain_beside_it_is_found(box, beside, cause, mark):
    run = box.run(*command(f"http {beside}"))
    check_hang(box, run, cause, [], lines_marked_for(SCRIPT, mark))


def test_attach_finds_a_trainer_beside_it(box):
    job = box.start(*command("http trains"))
    job.wait_for_text("training")
    look = attach_until(box, job, 1)
    assert lines_marked_for(SCRIPT, "trains") & set(lines_of(look.finding)), look.stdout


def test_an_event_that_may_be_its_cue_to_stop_is_shown_and_stops_nothing(box):
    run = box.run(*command("http awaits_an_event"), options=OPTIONS)
    run.wait_for_text("by rule server_may_only_be_idle", times=3)
    run.wait_for_verdict("unknown")
    assert lines_marked_for(SCRIPT, "event") & set(lines_of(run.finding)), run.stderr
