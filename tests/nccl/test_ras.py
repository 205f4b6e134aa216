"""Asking and reading NCCL's RAS, against stand-ins on ports of their own."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nccl import fake_ras
from nccl.observing import SOURCE, SPINNING, STALL
from nccl.simulator import SYNC_LINE, frames_at

from whyhang.collect.ras import ask_ras
from whyhang.diagnosing import diagnose
from whyhang.model import Evidence, Frame, Process, Thread
from whyhang.readers.ras import read_report


def listen(host="127.0.0.1", port=0):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, reuse_port=True)


@contextlib.contextmanager
def rank_with_ras(mode, listener, port=None):
    environment = os.environ | {"NCCL_RAS_ADDR": f"localhost:{port or listener.getsockname()[1]}"}
    command = [sys.executable, fake_ras.__file__, str(listener.fileno()), mode]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with listener, subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()], **streams) as rank:
        try:
            assert rank.stdout.readline() == "ready\n"
            yield rank
        finally:
            rank.kill()


def commands_received(rank):
    rank.kill()
    return rank.stdout.read().splitlines()


@pytest.mark.parametrize("mode", ["new", "old", "one_rank_suspended"])
def test_the_rank_that_is_behind_is_named(mode):
    with rank_with_ras(mode, listen()) as rank:
        (event,), gaps = ask_ras([rank.pid], 30)
        assert commands_received(rank) == ["CLIENT PROTOCOL 2", "TIMEOUT 5", "SET FORMAT json", "VERBOSE STATUS"]
    assert (event.kind, event.rank, event.values["count"], event.values["others"]) == ("ras_behind", 2, "8", "9")
    assert gaps == ()


def test_a_service_bound_to_ipv6_alone_is_found():
    try:
        listener = listen("::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with rank_with_ras("new", listener) as rank:
        assert ask_ras([rank.pid], 30)[0][0].rank == 2


@pytest.mark.parametrize(
    ("mode", "deadline_s", "why"),
    [("silent", 0.5, "no answer within 0.5 s"), ("endless", 30, "longer than"), ("another_protocol", 30, "protocol")],
)
def test_a_bad_answer_is_a_gap(mode, deadline_s, why):
    with rank_with_ras(mode, listen()) as rank:
        events, (gap,) = ask_ras([rank.pid], deadline_s)
    assert events == ()
    assert why in gap.why


@pytest.mark.parametrize(("ours_listens_too", "why"), [(False, "no process of the job"), (True, "another job")])
def test_a_port_that_another_job_listens_on_is_never_asked(ours_listens_too, why):
    theirs = listen()
    port = theirs.getsockname()[1]
    own = listen(port=port if ours_listens_too else 0)
    with rank_with_ras("new", theirs) as stranger, rank_with_ras("new", own, port) as rank:
        events, (gap,) = ask_ras([rank.pid], 30)
        assert commands_received(stranger) == commands_received(rank) == []
    assert events == ()
    assert why in gap.why


@pytest.mark.parametrize(("launched", "culprits"), [([9, 8, 9], (1,)), ([8, 9, 8], ()), ([9, 9, 9], ())])
def test_under_attach_the_counts_name_a_rank_among_hosts_that_wait_on_one_line(launched, culprits):
    host = Thread(tuple(Frame(*frame) for frame in frames_at(SYNC_LINE)), main=True, activity=SPINNING)
    ranks = tuple(Process(rank, 3, pid=500 + rank, state="alive", uses_gpu=True, threads=(host,)) for rank in range(3))
    events = read_report(fake_ras.json_report(launched))
    diagnosis = diagnose(Evidence("attach", ranks, stall=STALL, events=events, snippets=SOURCE))
    assert diagnosis.verdict == "hung"
    assert diagnosis.findings[0].culprit_ranks == culprits


def test_equal_counts_are_not_taken_for_health():
    (event,) = read_report(fake_ras.json_report([9, 9]))
    assert event.kind == "ras_ok"
    assert "hung job can read so too" in event.text


def test_a_missing_rank_is_read_from_the_invalid_json_of_nccl_2_28():
    (event,) = read_report(fake_ras.json_report([9, 9], missing=[2]).replace('"nvml_dev": 2,', '"nvml_dev": 2'))
    assert (event.kind, event.rank, event.values["pid"]) == ("ras_missing", 2, "502")


def test_a_rank_of_a_smaller_communicator_is_not_taken_for_a_global_one():
    pair = fake_ras.json_report([5, 4]).replace("0xab12", "0xcd34")
    behind = [event for event in read_report(fake_ras.json_report([9] * 4) + pair) if event.kind == "ras_behind"]
    assert [(event.rank, event.values["comm_rank"]) for event in behind] == [(None, "1")]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from([fake_ras.TEXT_REPORT, fake_ras.json_report([9, 8], [2])]), st.data())
def test_a_report_with_any_part_cut_out_is_still_read(report, data):
    start, end = sorted(data.draw(st.integers(0, len(report))) for _ in range(2))
    assert all(event.kind.startswith("ras_") for event in read_report(report[:start] + report[end:]))
