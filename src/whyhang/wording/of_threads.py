"""Threads and processes that do not go on, and what could not be seen of them. Each wait's words are in `waits.py`."""

from whyhang.wording.steps import LOOK_AGAIN, NO_P2P, NO_WORKERS, SAME_CALLS
from whyhang.wording.templates import Words
from whyhang.wording.waits import REMEDIES

WORDS = {
    "blocked": Words("{Who} {who:doing}{who:at}[, and {whom} {whom:doing}{whom:at}]."),
    "all_blocked": Words("{Ranks:waits/wait} for {who:awaits}{who:at}."),
    "never_arrived": Words("{Who} never reached the collective that the others are in, and has nothing unfinished of "
        "its own."),
    "no_stack": Words("{Who} shows no Python stack."),
    "working": Words("[{Ranks:is/are}|{Who} is] working{who:at}.",
        tries="Nothing, if this is meant to take long. If not, that line is where the time goes."),
    "works_aside": Words(shows="Meanwhile {who} is working{who:at}. Nothing is seen to wait for that."),
    "may_be_awaited": Words("Meanwhile {who} is working{who:at}, which may be what the job waits for.",
        tries="Nothing, if the job waits for that work. If it does not, it is stuck where it waits."),
    "busy": Words("{Who} keeps computing{who:at}, and makes no progress."),
    "cannot_exit": Words("[{Ranks}|The program] has finished but cannot exit: {who} {who:doing}{who:at}."),
    "no_batch": Words("{Who} gets no batch: a loader worker {whom:doing}{whom:at}."),
    "deadlock": Words("{number} threads of {who:owner} wait for each other, in [{names: and }|library code]."),
    "tasks_deadlock": Words("{number} tasks of {who:owner} wait for each other, in [{names: and }|library code]."),
    "no_key_comes": Words("{Ranks} all wait for keys in the store{who:at}, so none of them will set one.",
        tries="Have the rank that sets a key and those that read it build the same key. Look for a counter that some "
        "ranks advance and others do not, or a `set` that comes after a `get`."),
    "wants_key": Words(shows="{Crowd:waits/wait} for {who:awaits}, at {stack}."),
    "native_wait": Words(shows="By its native frames, {who} waits for {who:awaits}.", tries="[{who:remedy}]"),
    "not_called": Words("{Others:waits/wait} in {call:a}[, in {names}], while {ranks:is/are} idle: "
        "{ranks:=that actor has/those actors have} not been given the call.",
        tries="Call [`{names}`|this method] on every actor of the group before any `ray.get`, and wait for them all."),
    "thread": Words(shows="[{who:line}: ]{Who} {who:doing}[ at {stack}]{who:also}."),
    "dead_child": Words(shows="Its child, {who}, {who:exit}."),
    "remedy": Words(tries="{remedy}"),
    "lingering_thread": Words(tries="Tell that thread to stop when training ends, and join it; or start it with "
        "`daemon=True`."),
    "forked_openmp": Words("A fork does not copy those threads, and its parent had already started them.",
        tries='Start the processes with `multiprocessing.get_context("spawn")`, or call `torch.set_num_threads(1)` '
        "first thing in each."),
    "server_gone": Words("Nobody is connected to it.", tries="See why the server has ended or never started. ZeroMQ "
        "does not say so: give the socket a time-out (`RCVTIMEO`)."),
    "own_async_lock": Words(tries="This task already holds it, and asyncio's locks are not reentrant. Take it once."),
    "in_finaliser": Words(tries="This wait is inside `__del__`, which runs wherever the object happens to be freed. "
        "Close the object explicitly, on every rank."),
    "shared_lock": Words(tries="Processes share this lock. Take it in a `with`, and see whether one died while it "
        "held it."),
    "keeps_the_gil": Words(tries="A native call keeps the GIL while it waits, which stops every other thread. Run it "
        "in a process of its own."),
    "own_lock": Words(tries="This thread already holds that lock. Use an RLock, or let a signal handler only set a "
        "flag."),
    "forked_lock": Words(tries="The worker was forked while another thread held this lock, and nobody in the worker "
        'will release it. Use `multiprocessing_context="spawn"`, or make the lock anew in '
        "`worker_init_fn`."),
    "several_gpus": Words(tries="This rank copies between several GPUs while other ranks wait on them. Give each "
        "process one GPU, and evaluate with `model.module` rather than `replicate` or DataParallel."),
    "starved_pool": Words(tries="Tasks wait for other tasks of the same pool, which has no thread left. Give those a "
        "pool of their own."),
    "no_completion": Words(tries="It has issued fewer collectives than its peers, and may be waiting for one that "
        "paired wrongly. Rerun with TORCH_NCCL_BLOCKING_WAIT=1 (NCCL_BLOCKING_WAIT=1 before torch "
        f"2.2), so that each rank stops at the call itself.\n{REMEDIES['device']}"),
    "unwatched_threads": Words(tries="A thread that should answer may have died, often out of memory: "
        "[{launched}look for its traceback in the log|`whyhang run` would show it]."),
    "no_workers": Words(tries=NO_WORKERS),
    "stopped": Words("[{Ranks:is/are}|{Who} is] stopped, by a signal or a debugger.", "[It was stopped at {stack}.]",
        "Resume it with `kill -CONT {pids}` on [{hosts}|its node].\nThen find what stopped it: a debugger, a "
        "profiler, Ctrl-Z, or a read from the terminal in the background."),
    # Pasted stacks in which nobody holds up the rest.
    "stacks_in_replicas": Words("{Crowd}: DataParallel's parallel_apply waits for its replica threads, of which one "
        "may have raised.", tries=f"Try a smaller batch: the error is often out of memory.\n{NO_P2P}\n{LOOK_AGAIN}"),
    "stacks_at_work": Words("{Crowd}: the stack shows no wait that is known to block. It may have been working.",
        tries=LOOK_AGAIN),
    "stacks_meeting": Words("{Crowd}: waiting in {names:0} for ranks that do not connect.",
        tries=f"Check that every rank starts, with the same MASTER_ADDR, MASTER_PORT and world size.\n{LOOK_AGAIN}"),
    "stacks_differ": Words("{Crowd}: waiting in different calls ({names}).", tries=LOOK_AGAIN),
    "dissents": Words("{Who} alone is in {call:op}.", tries=SAME_CALLS),
    "stacks_agree": Words("{Crowd}: all wait in the same {names:0}. A link is broken, or they are out of step.",
        tries=f"{NO_P2P}\n{LOOK_AGAIN}"),
    "stacks_waiting": Words("{Crowd}: in {names: or }, so probably waiting for a peer. Only the other ranks' stacks "
        "can say which.", tries=LOOK_AGAIN),
    # Out of sight.
    "no_record": Words("{Ranks} left no record, and everyone else is waiting.",
        tries="Read the end of their logs, and `dmesg` on their nodes."
        "[{launched}| Next time, start under `whyhang run`.]"),
    "out_of_sight": Words("[The ranks seen here are waiting, and {ranks:is/are} out of sight.|What is seen here "
        "waits for a Ray process that is out of sight.]",
        tries="[{launched}See what the other nodes report|Look at the other nodes too]. With whyhang on every "
        "node and one shared `--dir`, each gets the whole answer."),
    "blind": Words("[{Ranks:has/have} {names}. The others' stacks cannot be read.|The job's stacks cannot be read, "
        "so there is no telling what it does or waits for.]", tries="[{tracing}|Start the job under `whyhang run`.]"),
    "sleeping": Words(shows="{Crowd}: {names:sleep}."),
    "srun_client": Words("Only srun's client is seen here: the tasks that it starts are not below it.",
        tries="Put whyhang inside: `srun whyhang run -- COMMAND`. For this job, run `whyhang attach --slurm JOBID`."),
    "lone_agent": Words("The launcher is waiting for its other nodes, which are out of sight.",
        tries="See that every node was started, with the same address and port, and under one shared `--dir`."),
    "nothing_seen": Words("Nothing in this evidence shows what the job is waiting for.",
        tries="[{launched}Read the end of its log, and `py-spy dump --native` of its processes while it is "
        "stuck|{live}Start the job under `whyhang run`|Start the job under `whyhang run`, or run `whyhang attach` "
        "while it is stuck]."),
    "worlds": Words("This job has {number} separate worlds. The ranks named here are of the one that process {pids} "
        "is in, of size {total}."),
}  # fmt: skip
