"""A handler that streams may have nothing to send. One whose producer is blocked or dead is hung."""

import contextlib

import pytest
from harness import lines_of, python_of
from stacks.checking import JOBS, lines_marked_for, words_of
from stacks.test_idle_servers import AT_REST, OPTIONS, asking, attach_until, port_of

SCRIPT = JOBS / "streaming_server.py"
IN_DOUBT = "by rule server_may_only_be_idle"
GRPC_CLIENT = """
import grpc, sys
channel = grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", [("grpc.enable_http_proxy", 0)])
list(channel.unary_stream("/Scores/One")(sys.argv[2].encode()))
"""
WEBSOCKET_CLIENT = """
import aiohttp, asyncio, sys
async def main():
    async with aiohttp.ClientSession() as session, session.ws_connect(f"http://127.0.0.1:{sys.argv[1]}/socket") as news:
        await asyncio.sleep(0.1)
        await news.send_str("subscribe")
        await news.receive()
asyncio.run(main())
"""


def start(box, job):
    run = box.run(python_of("servers"), SCRIPT, job, options=OPTIONS)
    run.wait_for_text(AT_REST)
    return run


def listening(box, server, job, path):
    if not job.startswith("grpc") and path != "socket":
        return asking(box, server, job, path)
    box.start(python_of("servers"), "-c", WEBSOCKET_CLIENT if path == "socket" else GRPC_CLIENT, port_of(server), path)
    return contextlib.nullcontext()


@pytest.mark.parametrize(
    ("job", "path"),
    [
        ("http", "events"),
        ("http", "ticks"),
        ("http", "outlives"),
        ("fastapi", "events"),
        ("fastapi", "awaits"),
        ("aiohttp", "awaits"),
        ("aiohttp", "socket"),
        ("grpc", "events"),
        ("grpc_aio", "awaits"),
    ],
)
def test_one_that_waits_for_its_next_event_is_shown_and_stops_nothing(box, job, path):
    run = start(box, job)
    with listening(box, run, job, path):
        run.wait_for_text(IN_DOUBT, times=3)
        run.wait_for_verdict("unknown")
    assert "nothing to send" in run.finding["summary"], run.stderr
    assert lines_marked_for(SCRIPT, path) & set(lines_of(run.finding)), run.stderr
    assert "Verdict hung" not in run.stderr


def test_attach_cannot_tell_either(box):
    server = box.start(python_of("servers"), SCRIPT, "http")
    with asking(box, server, "http", "events"):
        assert "nothing to send" in attach_until(box, server, 3).finding["summary"]


@pytest.mark.parametrize(
    ("job", "path"),
    [
        ("http", "locked"),
        ("fastapi", "locked"),
        ("http", "raises"),
        ("grpc", "raises"),
        ("fastapi", "gathers"),
        ("fastapi", "deadlocks"),
    ],
)
def test_one_that_owes_more_is_hung(box, job, path):
    run = start(box, job)
    with listening(box, run, job, path):
        assert run.status == 124, run.stderr
    assert lines_marked_for(SCRIPT, path) & set(lines_of(run.finding)), run.stderr


def test_a_stuck_handler_beside_it_is_named(box):
    run = start(box, "fastapi")
    with asking(box, run, "fastapi", "awaits"), asking(box, run, "fastapi", "stuck"):
        assert run.status == 124, run.stderr
    assert lines_marked_for(SCRIPT, "stuck") & set(lines_of(run.finding)), words_of(run)
