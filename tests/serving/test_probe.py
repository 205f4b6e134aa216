"""What the probe sees of an engine, on a mock of vLLM."""

import textwrap

import pytest
from harness import PYTHON, python_of, torchrun
from serving import mock_vllm

from whyhang.model.storage import SUFFIX, load

PRELUDE = """
import os, sys, time
from types import SimpleNamespace
import torch, torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.executor.multiproc_executor import Worker, WorkerProc

def join_alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""


def start(box, source, *, options, ranks=0, python=PYTHON, **changes):
    script = box.write("job.py", PRELUDE + textwrap.dedent(source))
    command = torchrun(ranks, script) if ranks else (python, script)
    site = mock_vllm.install(box.folder, **changes)
    return box.run(*command, options=options, env={"PYTHONPATH": site})


def evidence_in(box):
    return load(max(box.runs.rglob(f"*{SUFFIX}"), key=lambda path: path.stat().st_mtime))


def serving_process(box):
    (process,) = [process for process in evidence_in(box).processes if process.serving]
    return process


TURNING = """
    join_alone()
    scheduler = Scheduler()
    EngineCoreProc()
    scheduler.add("a prompt" + " that is private", age_s=100)
    scheduler.add("one whose cache is being sent", status="FINISHED_STOPPED", age_s=900)
    scheduler.step(7)
    for _ in range({steps}):
        scheduler.step({tokens})
        dist.all_reduce(torch.ones(1))
        time.sleep(0.05)
"""
# Importing torch is no progress either, so the jobs that must outlast the limit get a longer one.
PATIENT = ("--on-hang", "stop", "--max-quiet", "20")


def test_steps_that_compute_tokens_are_progress(box):
    run = start(box, TURNING.format(steps=500, tokens=1), options=PATIENT)
    assert run.status == 0
    assert "whyhang: HUNG" not in run.stderr


def test_a_loop_of_empty_steps_and_collectives_is_no_progress(box):
    run = start(box, TURNING.format(steps=10**6, tokens=0), options=PATIENT)
    assert run.status == 124
    serving = serving_process(box).serving
    assert (serving.steps, serving.tokens, serving.scheduled.count) == (1, 7, 1)
    assert 110 < serving.scheduled.oldest_s < 900
    assert serving.empty_steps > 10
    assert serving.empty_step_ago_s < 10
    assert "that is private" not in repr(evidence_in(box))


@pytest.mark.parametrize(
    ("changes", "missing"),
    [
        ({"renamed": {"update_from_output": "finish_step"}}, "steps"),
        ({"renamed": {"total_num_scheduled_tokens": "tokens"}}, "steps"),
        ({"renamed": {"self.requests": "self.table"}}, "scheduled requests"),
        ({"without": ["v1/engine/output_processor"]}, "waiting requests"),
    ],
)
def test_a_row_that_no_longer_fits_is_a_gap(box, changes, missing):
    source = """
        scheduler = Scheduler()
        scheduler.add("a prompt")
        scheduler.step(3)
        print("served")
        time.sleep(600)
    """
    run = start(box, source, options=("--on-hang", "stop", "--patience", "5"), **changes)
    run.wait_until(lambda: run.report.get("gaps"), "a report")
    assert "served" in run.stdout
    gaps = {gap["what"]: gap["why"] for gap in run.report["gaps"]}
    assert "vllm 0.0.1" in gaps[f"vllm's {missing}"]


@pytest.mark.parametrize("environment", [None, "python-3.12"])
def test_errors_that_a_worker_survives_are_recorded(box, environment):
    source = """
        import logging
        logging.basicConfig(format="%(filename)s %(funcName)s: %(message)s")

        class Tools(Worker):
            def norm(self):
                try:
                    [][0]
                except IndexError:
                    return None

            def divide(self):
                return 1 / 0

            def compile(self):
                print("compiled:", torch.compile(lambda x: x + 1, fullgraph=True, backend="eager")(torch.ones(1)))

            def execute_model(self, scheduler_output):
                print("traced in a step:", sys.gettrace())

        join_alone()
        worker = WorkerProc(Tools())
        worker._execute_worker_rpc(("compile", ()))
        worker._execute_worker_rpc(("norm", ()))
        worker._execute_worker_rpc(("execute_model", (SimpleNamespace(total_num_scheduled_tokens=4),)))
        worker._execute_worker_rpc(("load_weights", ("lm_head",)))
        try:
            EngineCoreProc().collective_rpc(Tools().divide)
        except ZeroDivisionError:
            pass
        time.sleep(600)
    """
    python = python_of(environment) if environment else PYTHON
    run = start(box, source, options=("--on-hang", "stop", "--patience", "5"), python=python)
    assert run.status == 124
    assert "multiproc_executor.py _execute_worker_rpc: The call failed." in run.stderr
    assert "traced in a step: None" in run.stdout
    worker = serving_process(box)
    raised_in = {error.type: error.stack[0].function for error in worker.errors if error.fate == "caught"}
    assert raised_in == {"IndexError": "norm", "KeyError": "load_weights", "ZeroDivisionError": "divide"}
    assert [error.caught_at.function for error in worker.errors[:2]] == ["norm", "_execute_worker_rpc"]
    assert "compiled: tensor([2.])" in run.stdout
    assert (worker.serving.call, worker.serving.is_in_call, worker.serving.calls_begun) == ("load_weights", False, 4)
    assert worker.step == 1


TWO_WORKERS = """
    import queue
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    shm = _CPUSHMDistributed(dist.group.WORLD)
    shm.all_reduce(torch.ones(3))

    class Model(Worker):
        def execute_model(self, scheduler_output):
            self.forward(scheduler_output.trouble)

        def forward(self, trouble):
            for layer in range(5):
                if layer == 4 and rank == 1 and trouble:
                    trouble()
                shm.is_alone = layer == 4 and bool(trouble)
                shm.all_reduce(torch.ones(3))

    worker = WorkerProc(Model())

    def step(trouble=None):
        worker._execute_worker_rpc(("execute_model", [SimpleNamespace(total_num_scheduled_tokens=1, trouble=trouble)]))
"""
IMPATIENT = ("--on-hang", "stop", "--patience", "5")


def test_a_rank_that_spins_in_a_librarys_collective_during_a_step_waits(box):
    run = start(box, TWO_WORKERS + "    step()\n    step(queue.Queue().get)", options=IMPATIENT, ranks=2)
    assert run.status == 124
    assert (run.finding["culprit_ranks"], run.finding["waiting_ranks"]) == ([1], [0])
    assert "Rank 0 waits in all_reduce" in " ".join(run.stderr.split())


def test_workers_that_made_collectives_before_their_first_call_are_not_sampled_for_long(box):
    source = """
    for _ in range(60):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.05)
    for _ in range(300):
        step()
        dist.all_reduce(torch.ones(1))
        time.sleep(0.05)
    """
    run = start(box, TWO_WORKERS + source, options=("--debug",), ranks=2)
    assert run.status == 0
    assert 1 <= run.stderr.count("Sample window") <= 3


LAYERS_ON_GLOO = """
    def forward(self, trouble):
        print("hooked:", hasattr(dist.ProcessGroup.allreduce, "__wrapped__"), flush=True)
        for layer in range(5):
            if layer == 4 and rank == 1 and trouble:
                trouble()
            dist.all_reduce(torch.ones(3))

    Model.forward = forward
    for _ in range(20):
        step()
"""


@pytest.mark.parametrize(
    ("last_call", "hooked"),
    [("step(queue.Queue().get)", 16), ('worker._execute_worker_rpc(("forward", [queue.Queue().get]))', 17)],
    ids=["step", "other"],
)
def test_layers_that_meet_on_gloo_lose_their_hooks_and_keep_their_history(box, last_call, hooked):
    run = start(box, f"{TWO_WORKERS}{LAYERS_ON_GLOO}    {last_call}", options=IMPATIENT, ranks=2)
    assert run.status == 124
    assert (run.stdout.count("True"), run.stdout.count("False")) == (2 * hooked, 2 * (21 - hooked))
    assert (run.finding["culprit_ranks"], run.finding["waiting_ranks"]) == ([1], [0])
    histories = {process.rank: process.history for process in evidence_in(box).processes}
    (pending,) = histories[0].pending
    assert (pending.call.op, pending.call.shape) == ("all_reduce", (3,))
    assert histories[1].group(pending.group).issued == pending.seq - 1 > 100
    assert "whether collectives paired wrongly after step 16" in [gap["what"] for gap in run.report["gaps"]]


def test_a_receive_in_a_step_is_still_seen_on_gloo(box):
    source = "    step(lambda: dist.recv(torch.ones(1), 0))"
    run = start(box, TWO_WORKERS + LAYERS_ON_GLOO + source, options=IMPATIENT, ranks=2)
    assert run.status == 124
    assert "recv from rank 0" in " ".join(run.stderr.split())


@pytest.mark.parametrize("is_replaced", [False, True])
def test_between_steps_a_librarys_collectives_are_recorded_and_counted_alike(box, is_replaced):
    source = f"""
    if rank == 0 and {is_replaced}:  # Then this rank's hook cannot come off.
        inner = _CPUSHMDistributed.all_reduce
        _CPUSHMDistributed.all_reduce = lambda *args: inner(*args)
    step()
    print("hooked in a step: %s" % hasattr(_CPUSHMDistributed.gather, "__wrapped__"))
    worker._execute_worker_rpc(("forward", [queue.Queue().get]))
    """
    run = start(box, TWO_WORKERS + source, options=IMPATIENT, ranks=2)
    assert run.status == 124
    assert "hooked in a step: False" in run.stdout
    assert (run.finding["culprit_ranks"], run.finding["waiting_ranks"]) == ([1], [0])
    histories = {process.rank: process.history for process in evidence_in(box).processes}
    assert [histories[rank].group("tp:0").issued for rank in (0, 1)] == [6, 5]
    (pending,) = histories[0].pending
    assert (pending.group, pending.seq, pending.call.op, pending.call.shape) == ("tp:0", 6, "all_reduce", (3,))
    assert pending.call.stack[-1].file.endswith("job.py")
    earlier = histories[1].call_at(histories[1].group("tp:0"), 5)
    assert (earlier.op, earlier.shape, bool(earlier.stack)) == ("all_reduce", (3,), True)


def test_a_method_that_the_job_replaces_during_a_step_is_left_to_it_and_not_counted(box):
    source = """
        class Tools(Worker):
            def execute_model(self, scheduler_output):
                _CPUSHMDistributed.all_reduce = lambda *args: print("the job's own")

            def reduce(self):
                shm.all_reduce(torch.ones(1))

        join_alone()
        shm = _CPUSHMDistributed(dist.group.WORLD)
        worker = WorkerProc(Tools())
        worker._execute_worker_rpc(("reduce", ()))
        worker._execute_worker_rpc(("execute_model", [SimpleNamespace(total_num_scheduled_tokens=1)]))
        worker._execute_worker_rpc(("reduce", ()))
        time.sleep(600)
    """
    run = start(box, source, options=IMPATIENT)
    assert (run.status, run.stdout) == (124, "the job's own\n")
    assert serving_process(box).history.group("tp:0").issued is None


def test_a_librarys_collective_compiles_into_one_graph(box):
    source = """
        join_alone()
        shm = _CPUSHMDistributed(dist.group.WORLD)

        @torch.compile(fullgraph=True, backend="eager")
        def layer(x):
            shm.all_reduce(x)
            return x + 1

        torch._dynamo.config.error_on_recompile = True
        for _ in range(3):
            shm.all_reduce(torch.ones(1))
            print(layer(torch.ones(1)).item())
    """
    run = start(box, source, options=())
    assert (run.status, run.stdout.split()) == (0, ["3.0"] * 3)


@pytest.mark.parametrize("is_captured", [False, True])
def test_calls_of_nccl_are_counted_until_a_graph_holds_one(box, is_captured):
    source = f"""
        join_alone()
        nccl = PyNcclCommunicator(dist.group.WORLD)
        PyNcclCommunicator(SimpleNamespace(rank=1)).all_reduce(torch.ones(1))  # Of another world.
        nccl.all_reduce(torch.ones(1))
        if {is_captured}:
            sys.modules["_whyhang_probe.captures"]._note_captures(nccl)  # This build of torch can capture nothing.
        nccl.all_reduce(torch.ones(1))
        time.sleep(600)
    """
    run = start(box, source, options=PATIENT)
    assert run.status == 124
    (history,) = [process.history for process in evidence_in(box).processes if process.history]
    (log,) = [log for log in history.groups if log.backend == "pynccl"]
    assert (log.issued, log.completed, history.completion_known) == (None if is_captured else 2, None, False)


def test_a_step_that_a_signals_handler_ends_is_no_progress(box):
    source = """
        class Tools(Worker):
            def execute_model(self, scheduler_output):
                if scheduler_output.total_num_scheduled_tokens == 3:
                    raise SystemExit

        join_alone()
        worker = WorkerProc(Tools())
        try:
            for tokens in (4, 3):
                worker._execute_worker_rpc(("execute_model", (SimpleNamespace(total_num_scheduled_tokens=tokens),)))
        finally:
            time.sleep(600)
    """
    run = start(box, source, options=("--on-hang", "stop", "--patience", "5"))
    assert run.status == 124
    serving = serving_process(box).serving
    assert (serving.steps, serving.tokens) == (1, 4)
