"""`attach` reads the Flight Recorder of a job that was started without whyhang, and leaves the job as it was."""

import json
import os
import pickle
import re
import shlex
import time

import pytest
from harness import ROOT, WHYHANG, free_port, marked_lines, python_of
from nccl.standin import MACHINE

from whyhang.collect.recorders.advice import next_time
from whyhang.collect.recorders.dump_file import dump_through_file
from whyhang.collect.recorders.pipe import VARIABLE, find_pipe
from whyhang.collect.recorders.rank import NoDump, Rank

JOB = ROOT / "tests" / "nccl" / "jobs" / "without_whyhang.py"
EARLIER = "the user's dump"
PIPE = {VARIABLE: "pipe_"}
RECORDER_ON = {"TORCH_FR_BUFFER_SIZE": "2000"}


class Attached:
    """Starts the job, and attaches to it at step 5. One shell does both, as they must share a pretend machine."""

    def __init__(self, box, python, arguments, options=(), env=None):
        self._box = box
        box.write("dumps/rank_0", EARLIER)
        meeting = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        job = [python, "-m", "torch.distributed.run", "--nproc-per-node", "3", *meeting, str(JOB), *arguments]
        attach = [WHYHANG, "attach", "--patience", "3", *options]
        script = f"{shlex.join(job)} & until [ -e attach-now ]; do sleep 0.1; done; {shlex.join(attach)} $!; "
        script += "echo attached; wait $!"
        machine = MACHINE if "nccl" in arguments else ()
        self.shell = box.start(*machine, "sh", "-c", script, env={"STANDIN_WAIT": "sleep", **(env or {})})
        self.shell.wait_for_text("at step 5", 3)
        box.write("attach-now", "")
        self.shell.wait_for_text("attached")

    @property
    def gaps(self):
        return json.dumps(self.shell.report["gaps"])

    @property
    def histories_were_read(self):
        return "the collectives of" not in self.gaps and "the history of collectives" not in self.gaps

    def assert_dumps_are_as_they_were(self):
        dumps = {path.name: path.read_bytes() for path in (self._box.folder / "dumps").iterdir()}
        assert dumps == {"rank_0": EARLIER.encode()}

    def assert_finishes(self):
        self._box.write("go", "")
        assert self.shell.status == 0, self.shell.stderr
        assert self.shell.stdout.count("finished") == 3


WAYS_IN = [
    pytest.param("cuda-2.14", "none", PIPE, id="2.14-pipe"),
    pytest.param("cuda-2.14", "tcp", {}, id="2.14-tcp"),
    pytest.param("cuda-2.16", "unix", {}, id="2.16-unix"),
]


@pytest.mark.extended
@pytest.mark.parametrize(("environment", "server", "variables"), WAYS_IN)
def test_the_rank_that_skipped_a_collective_is_named(box, environment, server, variables):
    attached = Attached(box, python_of(environment), ("skips", "nccl", server), env=variables)
    finding = attached.shell.finding
    assert (finding["cause"], finding["confidence"], finding["culprit_ranks"]) == ("collective_mismatch", "proven", [1])
    if environment == "cuda-2.14":
        assert [finding["went_wrong_at"]["line"]] == marked_lines(JOB)
    else:  # The line on which the hosts wait is not to stand in for the call's.
        assert finding["went_wrong_at"] is None
        assert "sends no frames" in attached.gaps
    attached.assert_dumps_are_as_they_were()


@pytest.mark.extended
@pytest.mark.parametrize(("environment", "server", "variables"), WAYS_IN)
def test_a_job_that_only_paused_is_read_and_finishes(box, environment, server, variables):
    attached = Attached(box, python_of(environment), ("pauses", "nccl", server), env=variables)
    assert attached.histories_were_read, attached.gaps
    assert attached.shell.finding["culprit_ranks"] == [1]
    assert attached.shell.finding["confidence"] != "proven"
    attached.assert_dumps_are_as_they_were()
    attached.assert_finishes()


@pytest.mark.extended
def test_gloo_is_read_through_the_server_and_finishes(box):
    attached = Attached(box, python_of("cuda-2.16"), ("pauses", "gloo", "tcp"))
    assert attached.histories_were_read, attached.gaps
    assert attached.shell.finding["culprit_ranks"] == [1]
    attached.assert_dumps_are_as_they_were()
    attached.assert_finishes()


@pytest.mark.extended
def test_a_torch_that_ignores_the_pipes_variable_is_told_what_it_needs(box):
    attached = Attached(box, python_of("cuda-2.16"), ("skips", "nccl", "none"), env=PIPE)
    assert "TORCH_WORKER_SERVER_SOCKET" in attached.gaps
    assert VARIABLE not in attached.gaps


@pytest.mark.extended
def test_remote_exec_reads_the_rank_that_runs_python_and_is_harmless_in_those_that_run_it_late(box):
    attached = Attached(box, python_of("torch-2.10"), ("pauses", "gloo", "none"), ("--remote-exec",), RECORDER_ON)
    assert "the collectives of ranks 0,2" in attached.gaps
    assert "runs no Python" in attached.gaps
    assert "rank 1" not in attached.gaps
    assert attached.shell.finding["culprit_ranks"] == [1]
    attached.assert_finishes()
    assert "Traceback" not in attached.shell.stderr
    assert "debugger script" not in attached.shell.stderr


def this_process(version="2.14.1", **environment):
    folder = "/env/lib/python3.11/site-packages/torch"
    return Rank(os.getpid(), 0, os.getuid(), {"HOME": "/nowhere", **environment}, folder, version, {})


def soon():
    return time.monotonic() + 0.3


def writer(path, *entries):
    return lambda: path.write_bytes(pickle.dumps({"entries": list(entries)})) > 0


@pytest.fixture
def earlier(tmp_path):
    path = tmp_path / "rank_0"
    path.write_bytes(pickle.dumps({"entries": [], "mark": EARLIER}))
    return path


@pytest.fixture
def rank(tmp_path):
    return this_process(TORCH_FR_DUMP_TEMP_FILE=f"{tmp_path}/rank_")


def test_an_earlier_dump_is_put_back(rank, earlier):
    assert dump_through_file(rank, writer(earlier), soon()) == {"entries": []}
    assert list(earlier.parent.iterdir()) == [earlier]
    assert EARLIER.encode() in earlier.read_bytes()


def test_an_earlier_dump_is_not_taken_for_an_answer_and_outlives_a_late_one(rank, earlier):
    with pytest.raises(NoDump, match="no dump in time") as raised:
        dump_through_file(rank, lambda: True, soon())
    writer(earlier)()
    (kept,) = earlier.parent.glob("rank_0.before-whyhang-*")
    assert str(kept) in str(raised.value)
    assert EARLIER.encode() in kept.read_bytes()


def test_a_dump_that_may_be_the_watchdogs_stays(rank, earlier):
    overdue = {"profiling_name": "nccl:all_reduce", "retired": False, "time_created_ns": 1, "timeout_ms": 1000}
    dump_through_file(rank, writer(earlier, overdue), soon())
    assert pickle.loads(earlier.read_bytes()) == {"entries": [overdue]}
    assert len(list(earlier.parent.iterdir())) == 2


def test_nothing_is_asked_for_where_a_dump_would_be_written_through_a_link(rank, earlier):
    earlier.rename(earlier.with_name("elsewhere"))
    earlier.symlink_to("elsewhere")
    with pytest.raises(NoDump, match="would overwrite"):
        dump_through_file(rank, writer(earlier), soon())
    assert EARLIER.encode() in earlier.read_bytes()


def test_only_a_fifo_that_the_rank_holds_open_is_its_pipe(tmp_path):
    rank = this_process(**{VARIABLE: f"{tmp_path}/pipe_"})
    path = tmp_path / "pipe_0.pipe"
    with path.open("w"):
        assert find_pipe(rank) is None
    path.unlink()
    os.mkfifo(path)
    assert find_pipe(rank) is None
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)):
        assert os.path.samefile(find_pipe(rank), path)


@pytest.mark.parametrize(
    ("version", "environment", "settings"),
    [
        ("2.1.2", {}, []),
        ("2.7.1", {}, ["TORCH_NCCL_TRACE_BUFFER_SIZE", VARIABLE]),
        ("2.14.1+cu130", {}, [VARIABLE]),
        ("2.14.1+cu130", {"TORCH_FR_BUFFER_SIZE": "0"}, ["TORCH_FR_BUFFER_SIZE", VARIABLE]),
        ("2.16.0", {}, ["TORCH_WORKER_SERVER_SOCKET"]),
    ],
)
def test_the_advice_fits_the_jobs_torch(version, environment, settings):
    advice = next_time(this_process(version, **environment), tried_remote_exec=False)
    assert re.findall(r"TORCH_\w+", advice) == settings
