"""When `whyhang run` stops a job: the real supervisor, from its loop to its exit status, on a made-up clock.

Only the processes are made up. What a stall's captures hold is a function of the time.
"""

import dataclasses
import json
import os
import signal
import types
from collections.abc import Callable

import pytest
from cluster.made_up import waiting
from corpus.saved import evidence_of
from msgspec.structs import replace

from whyhang.collect.probe_files import ProbeFolder, Status
from whyhang.model import Activity, Evidence, Frame, Machine, Process, Syscall
from whyhang.supervise import resting, stall_monitor, stop_decision, supervisor, watch
from whyhang.supervise.notifying import Notifier
from whyhang.supervise.outputs import ReportFiles
from whyhang.supervise.signals import ReceivedSignal

START = 1000.0
"""The made-up clock's time when the job starts."""
PATIENCE_S = 40
JOB_ENDS_AT_S = 100


def in_a_collective(rank, now, op="all_reduce"):
    process = waiting(rank, 2, "a", op)
    thread = replace(process.threads[0], activity=Activity(1.0, still_for_s=now))
    pending = replace(process.pending[0], age_s=now, timeout_s=1800.0)
    return replace(process, threads=(thread,), history=replace(process.history, pending=(pending,)))


def mismatch(now):
    """Two ranks in different collectives, which is a proof."""
    return [in_a_collective(0, now), in_a_collective(1, now, "barrier")]


def blocked_read(now):
    """Rank 0 waits for rank 1, which reads a socket that may yet answer."""
    late = in_a_collective(1, now)
    stack = (Frame("/proj/train.py", 9, "fetch"),)
    thread = replace(late.threads[0], stack=stack, syscall=Syscall("read", files=("socket:[7]",)))
    group = replace(late.history.groups[0], issued=0, recent=b"")
    history = replace(late.history, pending=(), groups=(group,))
    return [in_a_collective(0, now), replace(late, threads=(thread,), history=history)]


def suspended(now):
    return [replace(process, state="stopped") for process in mismatch(now)]


@dataclasses.dataclass
class Job:
    """Stands in for the process tree, the signal handlers and the progress file. Its `wait` moves the time."""

    processes_at: Callable[[float], list[Process]]
    resumes_at_s: float = float("inf")
    ends_at_s: float = JOB_ENDS_AT_S
    term_at_s: float | None = None
    """When the job and we get TERM, which the job ignores."""
    frozen: tuple[float, float] | None = None
    """From when until when we are suspended along with the job."""
    now: float = 0.0
    stopped_at_s: list[float] = dataclasses.field(default_factory=list)
    received: list[ReceivedSignal] = dataclasses.field(default_factory=list)
    status: int | None = None
    pid = 0
    exits = types.MappingProxyType({})
    helpers = ()
    inherited = None
    continued = False

    def start(self, *_, **__):
        self.status = None
        return self

    def stop(self, shutdown):
        self.stopped_at_s.append(self.now)
        self.status = -signal.SIGTERM
        return []

    def wait(self, seconds):
        self.now += seconds
        if self.frozen and self.now == self.frozen[0]:
            self.now = self.frozen[1]
        if self.now == self.term_at_s:
            self.received.append(ReceivedSignal(signal.SIGTERM, True, START + self.now))
        if self.now >= self.ends_at_s:
            self.status = 0

    def count(self, *numbers):
        return sum(received.number in numbers for received in self.received)

    def changed(self):
        return self.now >= self.resumes_at_s

    def sample(self, *_):
        processes = self.processes_at(self.now) if self.status is None else ()
        return Evidence("run", tuple(processes), (Machine("a"),), taken_at=START + self.now)

    def processes(self, *_):
        return []

    def do_nothing(self, *_):
        pass

    living = processes
    reap = pass_on = pass_on_to = close = discount = do_nothing


@dataclasses.dataclass
class Outcome:
    status: int
    stderr: str
    report: dict


@pytest.fixture
def run(monkeypatch, tmp_path, capfd):
    def run(job, on_hang, patience_s=PATIENCE_S):
        clock = types.SimpleNamespace(monotonic=lambda: START + job.now, time=lambda: START + job.now)
        for module in (supervisor, watch, resting, stall_monitor, stop_decision):
            monkeypatch.setattr(module, "time", clock)
        sampler = types.SimpleNamespace(
            sample=job.sample,
            with_native_stacks=lambda evidence, pids: evidence,
            unprobed=False,
            holds_back=False,
            metrics=types.SimpleNamespace(advanced=False),
            side_batches=types.SimpleNamespace(fetchers={}),
        )
        monkeypatch.setattr(stall_monitor, "Sampler", lambda *_: sampler)
        monkeypatch.setattr(supervisor, "Signals", lambda: job)
        monkeypatch.setattr(supervisor, "ProcessTree", job.start)
        monkeypatch.setattr(supervisor, "ProgressFile", lambda path: job)
        monkeypatch.setattr(supervisor, "stop", job.stop)
        settings = supervisor.Settings(
            on_hang=on_hang,
            patience_s=patience_s,
            max_quiet_s=None,
            progress_file=None,
            folder=tmp_path / "runs",
            run_id=None,
            files=ReportFiles(json=tmp_path / "report.json"),
            max_restarts=3,
            notifier=Notifier(None, ()),
            metrics=None,
            grace_s=None,
        )
        status = supervisor.supervise(["job"], settings)
        return Outcome(status, capfd.readouterr().err, json.loads((tmp_path / "report.json").read_text()))

    return run


def test_a_proof_stops_the_job_at_once(run):
    job = Job(mismatch)
    outcome = run(job, "stop")
    assert (outcome.status, outcome.report["verdict"]) == (124, "hung"), outcome.stderr
    assert outcome.report["findings"][0]["confidence"] == "proven"
    assert job.stopped_at_s == [pytest.approx(4, abs=2)]


def test_a_proof_that_only_one_capture_shows_stops_nothing(run):
    job = Job(lambda now: mismatch(now) if now <= 2 else blocked_read(now), resumes_at_s=20)
    outcome = run(job, "stop")
    assert (outcome.status, job.stopped_at_s) == (0, [])
    assert "HUNG" not in outcome.stderr


def test_without_a_proof_the_job_is_stopped_only_when_the_patience_has_passed(run):
    job = Job(blocked_read)
    outcome = run(job, "stop")
    assert (outcome.status, outcome.report["verdict"]) == (124, "hung"), outcome.stderr
    assert len(job.stopped_at_s) == 1
    assert PATIENCE_S <= job.stopped_at_s[0] <= PATIENCE_S + 5


def test_a_job_that_resumes_has_its_report_retracted_and_is_not_stopped(run):
    """By default a stall is reported after two minutes, and stopped after ten."""
    job = Job(blocked_read, resumes_at_s=150, ends_at_s=700)
    outcome = run(job, "stop", patience_s=None)
    assert (outcome.status, outcome.report["verdict"], job.stopped_at_s) == (0, "healthy", [])
    assert "Without a proof, it is stopped after 10 min" in outcome.stderr
    assert outcome.stderr.index("HUNG") < outcome.stderr.index("The report of a hang is retracted")


def starting(now):
    """Rank 1 computes."""
    waiter, late = blocked_read(now)
    thread = replace(late.threads[0], syscall=None, activity=Activity(1.0, cpu=1.0, computed_ago_s=0))
    return [waiter, replace(late, threads=(thread,))]


def idle_server(now):
    return list(evidence_of("vllm/server-idle").processes)


@pytest.mark.parametrize(
    ("counts", "rests", "patience_s"),
    [
        pytest.param({"steps": 1, "only_serves": True}, False, 600, id="an engine's step"),
        pytest.param({}, True, 600, id="a server's rest"),
        pytest.param({"steps": 1}, False, 1000, id="a trainer's step"),
        pytest.param({"steps": 1}, True, 1000, id="a rest after training"),
    ],
)
def test_a_long_start_lengthens_the_patience_unless_it_is_a_servers(run, monkeypatch, counts, rests, patience_s):
    started_at_s = 200
    hangs_at_s = 210 if rests else started_at_s

    def processes_at(now):
        if now < started_at_s:
            return starting(now)
        return idle_server(now) if now < hangs_at_s else blocked_read(now - hangs_at_s)

    def status(*_):
        iterations = (job.now >= started_at_s) + (job.now >= hangs_at_s)
        return replace(Status(0, 0, iterations, 0), **counts) if iterations else None

    job = Job(processes_at, ends_at_s=1500)
    monkeypatch.setattr(ProbeFolder, "pids", lambda self, kind: [os.getpid()] if kind == "status" else [])
    monkeypatch.setattr(ProbeFolder, "status", status)
    outcome = run(job, "stop", patience_s=None)
    assert job.stopped_at_s == [pytest.approx(hangs_at_s + patience_s, abs=20)], outcome.stderr


@pytest.mark.parametrize("processes_at", [mismatch, blocked_read])
def test_report_never_stops_the_job(run, processes_at):
    job = Job(processes_at)
    outcome = run(job, "report")
    assert (outcome.status, job.stopped_at_s, job.now) == (0, [], JOB_ENDS_AT_S)
    assert outcome.stderr.count("HUNG") == 1


def test_a_suspended_job_is_not_hung(run):
    job = Job(suspended, ends_at_s=12)
    assert (run(job, "stop", patience_s=5).status, job.stopped_at_s) == (0, [])


def test_time_in_which_we_were_suspended_too_does_not_count(run):
    job = Job(blocked_read, frozen=(10, 1000), ends_at_s=2000)
    assert run(job, "stop").status == 124
    assert job.stopped_at_s[0] >= 1000 + PATIENCE_S


def test_a_signal_reports_the_stall_so_far_and_stops_nothing(run):
    job = Job(blocked_read, term_at_s=10, ends_at_s=15)
    outcome = run(job, "stop")
    assert (outcome.status, job.stopped_at_s) == (0, [])
    assert "This is what was known when the signal came" in outcome.stderr


def test_a_restart_is_given_up_when_the_same_hang_comes_back(run):
    job = Job(mismatch)
    outcome = run(job, "restart")
    assert (outcome.status, len(job.stopped_at_s)) == (124, 2)
    assert "The same hang came back" in outcome.stderr


def test_an_error_of_ours_leaves_the_job_running_and_its_status_alone(run):
    job = Job(lambda now: 1 / 0)
    outcome = run(job, "stop")
    assert (outcome.status, job.stopped_at_s, job.now) == (0, [], JOB_ENDS_AT_S)
    assert outcome.stderr.count("Internal error") == 1
    assert "no longer watched" in outcome.stderr
