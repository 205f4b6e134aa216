"""How often a job at rest is captured."""

import os
import socket
import types

import pytest

from whyhang.collect.probe_files import Status
from whyhang.diagnosing import diagnose
from whyhang.model import Evidence, Process
from whyhang.model.serving import Requests, Serving
from whyhang.supervise import resting
from whyhang.supervise.assessment import Assessment

SERVER = Process(pid=os.getpid(), parent=3, serving=Serving("vllm", accepted=Requests(0)))
WORKER = Process(pid=2, serving=Serving("vllm"))
SHELL = Process(pid=3, python=False, command=("sh", "serve.sh"))
DRIVER = Process(pid=3, command=("python", "driver.py"))


def statuses(*with_requests):
    return {one.pid: Status(0, 0, 0, 0, has_requests=one in with_requests) for one in (SERVER, WORKER)}


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(resting, "time", clock)
    return clock


def rest_of(*processes):
    rest = resting.Rest()
    capture = Evidence("run", processes)
    rest.note_capture(Assessment(capture, diagnose(capture), capture), statuses())
    return rest


@pytest.mark.parametrize("processes", [(SERVER, WORKER, DRIVER), (WORKER,)])
def test_where_counters_would_miss_something_captures_back_off_to_half_the_patience(clock, processes):
    rest = rest_of(*processes)
    assert rest.pause_s(statuses(), patience_s=120) == 2
    clock.now = 1000
    assert rest.pause_s(statuses(), patience_s=120) == 60
    assert not rest.spares_a_capture(statuses())


def test_an_engine_that_nobody_asks_is_captured_once_an_hour(clock):
    rest = rest_of(SHELL, SERVER, WORKER)
    clock.now = 3500
    assert rest.spares_a_capture(statuses())
    clock.now = 3700
    assert not rest.spares_a_capture(statuses())


def test_a_connection_that_stays_open_is_looked_into(clock):
    rest = rest_of(SERVER, WORKER)
    with socket.socket():
        assert not rest.spares_a_capture(statuses())
    assert rest.spares_a_capture(statuses())


def test_a_request_ends_the_rest_and_the_next_begins_without_a_capture(clock):
    rest = rest_of(SERVER, WORKER)
    assert not rest.is_disturbed(statuses())
    assert rest.is_disturbed(statuses(SERVER))
    rest.end()
    assert not rest.spares_a_capture(statuses(SERVER))
    assert rest.spares_a_capture(statuses())
    assert rest.goes_on
