"""Errors, deaths and time-outs: the causes `rank_died` and `swallowed_exception`, and their victims."""

from whyhang.wording.steps import ALL_LOGS, LOOK_AGAIN, RERUN, SAME_CALLS, TAKE_STACKS
from whyhang.wording.templates import Words

_WHO = "[{Ranks}|{Who}|{live}The job|Slurm task {task}|Process {pid}|A rank]"
_HOST_MEMORY = (
    "Confirm that the host ran out of memory: `dmesg -T | grep -i 'killed process'`, or `sacct -o JobID,State,MaxRSS`."
    "\nAsk for more memory, or use less: fewer DataLoader workers, less offloading, one copy of the model at load time."
)
_GIVE_A_TIME_OUT = "Fix that error, and give the wait a time-out so that the next one is raised."
_SKIP_TOGETHER = "Let the error end the job, or have all ranks agree to skip the step with an all_reduce of a flag."
_WAITED = "[{Ranks}|A rank] waited until the timeout[ of {timeout_ms:ms}] in"
_OWN_WORK = f"If {{ranks}} has long work of its own, do it before the job or raise the timeout.\n{LOOK_AGAIN}"
_NOTICED = "The rank that fails is only the one that noticed."
_MISMATCH = Words(
    f"The ranks gave one collective different sizes, or called different ones: a mismatch. {_NOTICED}",
    tries=f"{SAME_CALLS}\n{RERUN}\n"
    "[{logged}TORCH_DISTRIBUTED_DEBUG=DETAIL prints each rank's call, but crashes DDP on gloo in torch 2.13.]",
)

WORDS = {
    "lines": Words(),
    "also": Words(shows="{parts}"),
    "raised": Words(f"{_WHO} died of {{error}}.", "[It was raised at {stack}.]"),
    "several_faults": Words("Neither follows from the other.", tries="Fix each of these errors; what any other rank "
        "and the launcher print follows from them."),
    "worker_died": Words("A DataLoader worker[ of {ranks}] died."),
    "worker_timeout": Words("A DataLoader worker[ of {ranks}] timed out."),
    "size_mismatch": _MISMATCH,
    "nccl_mismatch": _MISMATCH,
    "model_differs": Words(
        f"DDP found that the ranks built different models, or were in different collectives: a mismatch. {_NOTICED}",
        tries="Build the same model on every rank. Look for a size or a layer that depends on the rank or its data."),
    "received_object": Words("That was while receiving an object, so the sender may be at fault.",
        tries="See whether an earlier collective was made by some ranks only: this one then gets its bytes."),
    "every_rank": Words("That holds for every rank in the log, so no one rank is to blame."),
    "followed": Words(shows="{Ranks} only failed, or {ranks:=was/were} ended, after that."),
    "ended": Words("[{Ranks}|{Who}|Local rank {local}|Local rank {index}|Slurm task {tasks}|{live}The job|A "
        "rank][{logged} on {hosts}] {status}[{logged} (exit code {total})]."),
    "its_end": Words(shows="{Ranks} {status}."),
    "exited": Words(tries="Read the end of its own output."),
    "killed": Words(tries="If nobody sent that signal, set PYTHONFAULTHANDLER=1 to see the line on which it crashes."),
    "sigbus": Words(tries="Check that shared memory is not full (`df -h /dev/shm`); in Docker, raise --shm-size."),
    "sigkill": Words("That is mostly the OOM killer, when the host runs out of memory.", tries=_HOST_MEMORY),
    "host_oom": Words("The host ran out of memory, and the OOM killer ended a process with SIGKILL.[ "
        "{Others} alone reports no wait, so it was probably that one.]", tries=_HOST_MEMORY),
    "crash": Words("[{Ranks}|A process] crashed in native code.",
        tries="Start from the library at the top of the stack that follows that line."),
    "no_reason": Words("The log does not say why.", tries="The error is printed above the launcher's summary, or on "
        f"another node. {ALL_LOGS}\n{RERUN}"),
    "watchdog_abort": Words("A rank that waited until its watchdog's timeout ends so, and is then a victim."),
    "end_together": Words(tries="Give every rank the same number of steps, and end with a barrier."),
    "end_the_others": Words(tries="Use a launcher that ends the other ranks when one fails, as torchrun does."),
    "ended_later": Words("{Ranks} {who:exit}, after something else had gone wrong.",
        tries="Read the job's output from the first error on, on every node."),
    "node_lost": Words("Node {names}, with {ranks}, reported and then fell silent.",
        tries="See whether {names} is up and can reach the shared folder, and read its `dmesg`. If not, run without "
        "it."),
    "job_failed": Words("The job {status}, and no process seen here failed of its own accord.",
        tries="Read the job's own output, from the first error on."),
    "echo": Words(shows="{Who} {who:exit}."),
    # Aborts.
    "aborted": Words("{Ranks:was/were} killed by SIGABRT. That may be a crash, or what another rank's mistake in a "
        "collective leads to."),
    "read_its_log": Words(tries="Its last output says why, and `whyhang explain` on the job's log reads it. If that "
        "is `op.preamble.length`, the ranks passed different sizes to one collective: pad to a common size, or "
        "exchange the sizes first."),
    "failed_in": Words(shows="{Ranks} last called {call}, collective {number} of {group}, at {stack:always}[; it used "
        "to call {other_call}]."),
    "received_too_much": Words(shows="{Ranks:was/were} killed by SIGABRT, as gloo does to a rank that receives too "
        "much.", tries=SAME_CALLS),
    # Errors that were caught or parked.
    "had_error": Words(f"{_WHO} {{error:had}},"),
    "error_caught": Words("and caught the error and went on without the others.", tries=_SKIP_TOGETHER),
    "error_parked": Words("and the error was stored and never raised, so others wait for what it cut short.",
        tries=_GIVE_A_TIME_OUT),
    "error_ended_thread": Words("and the error ended a thread that others wait for.", tries=_GIVE_A_TIME_OUT),
    "error_ended_task": Words("and the error ended an asyncio task that others wait for.",
        tries="Fix that error. Await the task, or start it in an `asyncio.TaskGroup`, so that the next one is raised."),
    "error_in_reference": Words("and is now idle: Ray keeps the error until someone gets that call's result.",
        tries="Fix that error. Pass all the actors' references to one `ray.get` or `ray.wait`, which sees it at once."),
    "error_fatal": Words("and the error ended a child process that others wait for.", tries=_GIVE_A_TIME_OUT),
    "error_held_up": Words("and its clean-up is stuck, so the error was never printed.",
        tries="Fix that error. Make no collective, and wait for nothing, in a `finally` or `except` that one rank can "
        "reach alone."),
    "handling": Words(shows="[{Ranks:is/are}|It is] handling {error:named}, raised at {stack:always}."),
    "caught": Words("and carried on while [{ranks}|the others] timed out waiting.[ {Others} alone reports no "
        "timeout, so it was probably that one.]", tries=_SKIP_TOGETHER),
    "caught_last": Words("and no progress follows. If it skipped a step alone, the others wait for it.", tries=RERUN),
    "origin": Words(shows="{error:named} was raised at {stack:always}[, in {error:thread}][, and caught by the `try` "
        "at {at:file}:{branch:line}][ ({number} times)]."),
    "evidence_of": Words(),
    "allocator": Words(shows="The CUDA allocator of {ranks} has run out of memory ({number} times), and the job went "
        "on."),
    # Victims.
    "timed_out": Words(f"{_WAITED} [{{names}}|a collective]."),
    "timed_out_apart": Words(f"{_WAITED} different collectives ({{names}})."),
    "timed_out_in": Words(f"{_WAITED} {{op}}[, collective {{seq}}][ of group {{names}}]"
        "[{number:known} (one element, as in a barrier)]."),
    "folded": Words("That makes it a victim, and the log cannot say of whom.",
        tries="[Only {limit} such lines were read: pass fewer nodes' logs.|Ray folded lines that differ only in their "
        f"numbers, so silence proves nothing: set RAY_DEDUP_LOGS=0.]\n{LOOK_AGAIN}"),
    "waited_apart": Words("They are victims or waited for each other; the log cannot say who went wrong first.",
        tries=f"{RERUN}\nOr set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and explain the "
        f"dumps.\n{TAKE_STACKS}"),
    "alone_silent": Words("{Ranks} alone reports no timeout, so it probably never arrived.", tries=_OWN_WORK),
    "waits_too": Words("{Ranks} reports no timeout, but [{others:=/}it waits too|a stack without a label, which may be "
        "its own, waits too]. The log cannot say for whom.", tries=f"{LOOK_AGAIN}\n{ALL_LOGS}"),
    "in_two_backends": Words("That was in NCCL, while [{ranks}|the others] timed out in gloo: they are in different "
        "collectives.", tries=f"{SAME_CALLS}\n{RERUN}"),
    "said_finished": Words("{Ranks} says that it had finished: it ran out of work first.", tries=_OWN_WORK),
    "victims_only": Words("A rank that reports a timeout is a victim, and [{logged}the log cannot say|nothing here "
        "says] of whom.", "[No timeout is shown for {ranks}: late, stopped early, or not in this evidence.]",
        f"{LOOK_AGAIN}\n{ALL_LOGS}"),
    "gil_kept": Words(shows="In [{ranks}|a rank], a thread kept the GIL: {line}"),
    "sizes_differ": Words(shows="The ranks give {number} different sizes for it."),
    "wait_place": Words(shows="[The wait is at {at}, in {at:function}.]"),
    "last_progress": Words(shows="The last progress: {line}"),
    "lost_peer": Words("[{Ranks}|A rank] lost the connection to a peer[ at {peer}]: another rank exited, finished "
        "early or was killed[. {Others} alone reports no such error|, or a link broke].",
        tries="Read the end of the other ranks' logs, and `dmesg -T` on their hosts for a kill for memory.\nIf the "
        "peer "
        f"simply finished first, give the ranks equally many batches and end with a barrier.\n{ALL_LOGS}"),
    "nccl_error": Words("[{Ranks}|A rank] got an error from NCCL, which does not say where the fault lies.",
        tries="Rerun with NCCL_DEBUG=INFO: its WARN lines say which call failed."),
    "nccl_misused": Words("NCCL refused a call of [{ranks}|a rank] as invalid, which is the program's fault.",
        tries="Give each rank a GPU of its own, with torch.cuda.set_device(local_rank), before the first "
        "collective.\nRerun with NCCL_DEBUG=WARN, which says what was invalid."),
    "last_error": Words("Its last warning was: {reason}"),
    "cuda_in_nccl": Words(tries="A CUDA call failed inside it: check free GPU memory, and that the driver is new "
        "enough."),
    "relayed": Words("A worker failed, and its parent says only {error}."),
    "worker_lost": Words("[{Ranks}|Worker {pid}|A worker] died without an error, as one does that is killed or "
        "crashes.",
        tries=f"Read that worker's own log.\n{_HOST_MEMORY}"),
    "task_failed": Words("Slurm ended the job because one of its tasks failed. The log does not say which, or why.",
        tries="Read the end of each task's log. `sacct -j JOB` has the exit code."),
    "node_failed": Words("Slurm ended the job because [node {hosts}|one of its nodes] failed.",
        tries="Resume from the last checkpoint, without that node (--exclude). `sinfo -R` says why it is down."),
}  # fmt: skip
