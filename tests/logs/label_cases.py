"""Made-up logs about who is who: the labels of other stacks, silent ranks that wait, and pasted stacks."""

import re

from logs.writers import (
    C10D,
    GLOO_TIMEOUT,
    IN_ALL_REDUCE,
    IN_BACKWARD,
    IN_BARRIER,
    IN_LOADER,
    MAIN,
    OUT_OF_MEMORY,
    PEER_GONE,
    SITE,
    STEP,
    Case,
    each,
    faulthandler,
    labelled,
    py_spy,
    rank_traceback,
    timeout,
    torchrun,
    traceback,
)

IN_WORKER = [(SITE + "vllm/v1/executor/multiproc_executor.py", 522, "worker_busy_loop"), STEP]
IN_ENGINE = [(SITE + "vllm/v1/engine/core.py", 700, "run_engine_core")]
IN_DDP = [MAIN, (SITE + "torch/distributed/utils.py", 131, "_verify_param_shape_across_processes")]
IN_BROADCAST = [MAIN, ("/proj/fit.py", 30, "fit"), (C10D, 1900, "broadcast")]
IN_RAY_GET = [MAIN, (SITE + "ray/_private/worker.py", 2600, "get")]
DIFFERS = "RuntimeError: DDP expects same model across all ranks, but Rank {} has 9 params, while rank 1 has 0 params."
RELAYED = "RuntimeError: Worker failed with error 'bad shape', please check the stack trace above for the root cause"
OLD = each(timeout, (1, 2, 3), torch=(2, 0))
DEEPSPEED = "[2025-07-12 09:31:00,100] [INFO] [launch.py:256:main] "


def _vllm(name, frames, error, pid=811):
    return traceback(frames, error, f"({name} pid={pid}) ERROR 07-12 09:30:01 [core.py:527] ")


def _sglang(place, error):
    return f"[2025-07-12 09:30:01 {place}] Scheduler hit an exception: " + traceback([STEP], error)


def _titled(title, *stacks):
    dumps = (py_spy(800 + n, stack).replace("/env/bin/python -u fit.py", title % n) for n, stack in enumerate(stacks))
    return "".join(dumps)


def _relayed_by_ray(pid, error):
    frames = traceback([STEP], error).partition("\n")[2]
    head = f"ray.exceptions.RayTaskError(ValueError): ray::Trainer.fit() (pid={pid}, ip=192.0.2.4, actor_id=01ab)"
    return traceback(IN_RAY_GET, head) + frames


LABELS = {
    "vLLM: rank=": Case(
        _vllm("VllmWorker rank=1", IN_WORKER, "ValueError: bad shape") + _vllm("EngineCore_0", IN_ENGINE, RELAYED, 700),
        "failed",
        "rank_died",
        (1,),
        "ValueError: bad shape",
    ),
    "vLLM: TP": Case(
        _vllm("Worker_TP2_EP2", IN_WORKER, f"torch.OutOfMemoryError: {OUT_OF_MEMORY}")
        + _vllm("Worker_TP0_EP0", IN_ALL_REDUCE, PEER_GONE, 809),
        "failed",
        "rank_died",
        (2,),
        "out of memory",
    ),
    "vLLM: a later stage's TP is no rank": Case(
        _vllm("Worker_PP1_TP0", IN_WORKER, "ValueError: bad shape"), "failed", "rank_died", (), "Worker_PP1_TP0"
    ),
    "vLLM: only the engine's word": Case(
        _vllm("EngineCore_DP0", IN_ENGINE, RELAYED), "failed", "rank_died", (), "A worker failed"
    ),
    "vLLM: a step that never ends": Case(
        _vllm("EngineCore_DP0", IN_ENGINE, "TimeoutError: RPC call to execute_model timed out."),
        "hung",
        "unknown",
        (),
        "py-spy",
    ),
    "vLLM: a killed worker": Case(
        "ERROR 07-12 09:30:01 multiproc_worker_utils.py:120] Worker VllmWorkerProcess pid 811 died, exit code: -9\n",
        "failed",
        "rank_died",
        (),
        "SIGKILL",
    ),
    "SGLang: an error and its echo": Case(
        _sglang("DP1 TP1", "ValueError: bad shape") + _sglang("DP0 TP0", PEER_GONE),
        "failed",
        "rank_died",
        (1,),
        "bad shape",
    ),
    "SGLang: a later stage's TP is no rank": Case(
        _sglang("PP1 TP0", "ValueError: bad shape"), "failed", "rank_died", (), "bad shape"
    ),
    "SGLang: its watchdog": Case(
        "[2025-07-12 09:30:01 TP0] Watchdog timeout (self.watchdog_timeout=300)\n", "hung", "unknown", (), "300 s"
    ),
    "Ray: the actor's error, not the driver's": Case(
        each(lambda n: f"(TorchTrainer pid=700) - (ip=192.0.2.4, pid=80{n}) world_rank={n}, local_rank={n}\n", range(3))
        + _relayed_by_ray(801, "ValueError: bad shape"),
        "failed",
        "rank_died",
        (1,),
        "bad shape",
    ),
    "Ray: a dead worker": Case(
        "(raylet) A worker died or was killed while executing a task by an unexpected system error. Worker PID: 811\n",
        "failed",
        "rank_died",
        (),
        "Worker 811",
    ),
    "Ray: memory pressure": Case(
        "(raylet) node_manager.cc:3069: 1 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers\n",
        "failed",
        "rank_died",
        (),
        "host ran out of memory",
    ),
    "Ray: no room": Case(
        "(autoscaler +9s) Error: No available node types can fulfill resource request {'GPU': 8.0}.\n",
        "hung",
        "rendezvous",
        (),
        "ray status",
    ),
    "srun: as many tasks as ranks": Case(
        "0: world_size=3\n" + traceback([MAIN], "ValueError: bad shape", "1: ") + "2: 2025-07-12 09:30:01 loss 0.5\n",
        "failed",
        "rank_died",
        (1,),
        "bad shape",
    ),
    "srun: tasks that share a node": Case(
        traceback([MAIN], "ValueError: bad shape", "1: ")
        + "srun: error: gpu-a: task 1: Exited with exit code 1\nsrun: error: gpu-a: task 0: Terminated\n",
        "failed",
        "rank_died",
        (1,),
        "bad shape",
    ),
    "DeepSpeed: a host's label": Case(
        labelled("node-b: ", f"RuntimeError: Ninja is required\n{DEEPSPEED}['python'] exits with return code = 1\n"),
        "failed",
        "rank_died",
        (),
        "Ninja",
    ),
    "srun: a task for each node": Case(
        "0: world_size=16\n" + traceback([MAIN], "ValueError: bad shape", "1: "), "failed", "rank_died", (), "task 1"
    ),
    "DeepSpeed: the one that finished": Case(
        labelled(
            DEEPSPEED,
            "nnodes=1, num_local_procs=3, node_rank=0\n"
            + each("process 80{0} spawned with command: ['python', 'fit.py', '--local_rank={0}']\n".format, range(3))
            + "Process 802 exits successfully.\n",
        )
        + each(timeout, (0, 1)),
        "hung",
        "uneven_work",
        (2,),
        "ran out of work",
    ),
}

SILENCE = {
    "named by its own message": Case(OLD + traceback(IN_DDP, DIFFERS.format(0)), "hung", "unknown", (), "it waits too"),
    "the message is a waiter's": Case(
        OLD + traceback(IN_DDP, DIFFERS.format(3)), "hung", "rank_stuck", (0,), "never arrived"
    ),
    "a traceback that may be anybody's": Case(
        OLD + traceback(IN_ALL_REDUCE, "RuntimeError: bad work"), "hung", "unknown", (), "without a label"
    ),
    "another size, with no counters": Case(
        each(timeout, (1, 5, 6), torch=(2, 1)) + timeout(7, numel=9, torch=(2, 1)),
        "hung",
        "collective_mismatch",
        (7,),
        "4096",
    ),
    "in another backend": Case(
        3 * traceback(IN_BARRIER, GLOO_TIMEOUT) + timeout(0) + torchrun(2, 1, (0, 1, 3), box=False),
        "hung",
        "collective_mismatch",
        (0,),
        "in gloo",
    ),
    "in two backends, and both wait for a third": Case(
        rank_traceback(1, IN_BARRIER, GLOO_TIMEOUT) + timeout(0) + timeout(3), "hung", "rank_stuck", (2,), "alone"
    ),
}

DISSENT = {
    "SGLang's titles": Case(
        _titled("sglang::scheduler_TP%d", IN_BROADCAST, IN_ALL_REDUCE, IN_BROADCAST),
        "hung",
        "collective_mismatch",
        (1,),
        "Rank 1 alone is in all_reduce",
        confidence="likely",
    ),
    "vLLM's titles": Case(
        _titled("VLLM::Worker_TP%d", IN_BROADCAST, IN_BROADCAST, IN_BARRIER),
        "hung",
        "collective_mismatch",
        (2,),
        "alone is in barrier",
        confidence="likely",
    ),
    "no line for the thread": Case(
        re.sub("Thread 0x.*\n", "", faulthandler(IN_LOADER)), "hung", "dataloader", (), "num_workers"
    ),
    "an excerpt that begins among side threads": Case(
        'Thread 77 (idle): "watchdog"\n    communicate (subprocess.py:1209)\n    _bootstrap (threading.py:1032)\n'
        + py_spy(801, [MAIN, STEP]),
        "unknown",
        "unknown",
        (),
        "may have been working",
    ),
    "no titles": Case(
        _titled("python %d", IN_BROADCAST, IN_BROADCAST, IN_BARRIER),
        "hung",
        "collective_mismatch",
        (),
        "Process 802 alone",
    ),
    "a stage of a pipeline": Case(
        _titled("VLLM::Worker_TP%d", IN_BARRIER, IN_BARRIER, [MAIN, (C10D, 1500, "recv")]),
        "hung",
        "collective_mismatch",
        (2,),
        "recv",
        confidence="possible",
    ),
    "of two, neither": Case(
        _titled("sglang::scheduler_TP%d", IN_BROADCAST, IN_ALL_REDUCE),
        "hung",
        "collective_mismatch",
        (),
        "different calls",
        confidence="possible",
    ),
    "one that may be waiting for its device": Case(
        _titled("VLLM::Worker_TP%d", IN_BARRIER, IN_BARRIER, IN_BACKWARD),
        "hung",
        "collective_mismatch",
        (2,),
        "backward",
        confidence="possible",
    ),
}

CASES = LABELS | SILENCE | DISSENT
