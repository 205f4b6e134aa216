"""What only a log tells: the comparisons that torch and Horovod print, and how it ends."""

from whyhang.wording.steps import ALL_LOGS, LOOK_AGAIN, NO_P2P, RERUN, SAME_CALLS, TAKE_STACKS, TRACK_STARTS
from whyhang.wording.templates import Words

_LATE = f"{TAKE_STACKS}\nIf it has fewer or more batches than the others, even them out or use DDP's join().\n{RERUN}"
_STALLED = "Horovod's operations are stalled:"
_LAUNCHER = "[{Ranks}|Process {pid}]"
_SOURCE = "rank {source}[ of group {names}]"
_CANCELLED = "The scheduler cancelled the job[ ({why:lower})]"
_LINKS = f"{TAKE_STACKS}\n{NO_P2P}\n{RERUN}"
_TEST_LINKS = f"{NO_P2P}\nRerun with NCCL_DEBUG=INFO, and look for Xid lines in `dmesg -T`.\n{TAKE_STACKS}"
_EVERY_RANK = "[{total:known}Every rank|If those are all the ranks, then every one]"

WORDS = {
    "fingerprint": Words("Torch detected a mismatch between collectives: {parts}.[{ranks:=/}| The log cannot say "
        "which side went wrong.]", tries=f"{SAME_CALLS}\n{RERUN}"),
    "fingerprint_of": Words("[{ranks}|a rank] in {op}[ of shape {shape:list} {dtype}][ (collective {seq})]"),
    "desync_late": Words("Torch's desync report says that {others} did not join [collective #{seq}|any collective].",
        tries=_LATE),
    "barrier_late": Words("{Others} did not reach a monitored barrier[ within {timeout_ms:ms}]. The others name rank "
        "0 only because it coordinates the barrier.", tries=_LATE),
    "horovod_late": Words(f"{_STALLED} {{others}} never submitted them (missing ranks).", tries=_LATE),
    "horovod_differs": Words(f"{_STALLED} the ranks submitted different tensors.",
        tries=f"{SAME_CALLS}\n{TAKE_STACKS}"),
    "horovod_stalled": Words(f"{_STALLED} only some ranks submitted them.", tries=f"{SAME_CALLS}\n{TAKE_STACKS}"),
    "numbered_in_group": Words("These numbers count within a group, and are not global ranks."),
    "launched": Words(shows=f"{{line:file}}:{{names:3}}: {_LAUNCHER}[ and {{total}} more] launched {{names:0}} count "
        "{names:1} datatype {names:2} (opCount {number:hex})."),
    "launch_count": Words(shows=f"{_LAUNCHER} launched {{issued}} collectives."),
    "calls_differ": Words("The processes launched different collectives at opCount {number:hex}: a mismatch.",
        tries=RERUN),
    "calls_lag": Words(f"{_LAUNCHER} has launched fewer collectives than others. A running job can read so too.",
        tries=TAKE_STACKS),
    "watchdog_stuck": Words("The NCCL watchdog of [{ranks}|a rank] got stuck[ for {seconds:any} s] and missed its "
        "heartbeat. That happens to waiting ranks too, and the line names no collective.",
        tries=f"{TAKE_STACKS}\nIf the job has long blocking calls, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.\n{RERUN}"),
    "engine_stuck": Words("The serving engine timed out waiting for a step[ of {seconds} s] to end. Its workers are "
        "stuck or slow, and this does not say which.", tries=f"{TAKE_STACKS}\nIf it was still compiling or loading, "
        "raise that timeout."),
    "engine_waits": Words("vLLM is waiting for its workers. They are stuck, or still compiling or loading.",
        tries=TAKE_STACKS),
    "gil_held": Words("In [{ranks}|a rank], a thread kept the GIL while the job was taken down.",
        tries="While it hangs, `whyhang attach` or `py-spy dump --pid PID` shows which thread has the GIL."),
    "remote_error": Words(f"The first error was on {_SOURCE}. If that was a timeout, it is only a victim.",
        tries=f"Read the log of {_SOURCE}, from its first error on.\n{ALL_LOGS}"),
    # Every rank timed out.
    "all_timed_out": Words(f"{_EVERY_RANK} issued it. Either a link is dead, or some rank's GPU is stuck in an earlier "
        "kernel and never reached it: the log does not tell these apart.",
        tries=f"{TRACK_STARTS}\n{_TEST_LINKS}"),
    "all_gpus_began": Words(f"{_EVERY_RANK} began it on its GPU, and nothing moved, which points at the links.",
        tries=_TEST_LINKS),
    "gpu_never_reached": Words("{Ranks} issued it, but {ranks:=its GPU/their GPUs} never began it, unlike {others}. "
        "Earlier work there has not ended, such as a kernel that never returns.",
        tries="Look at what {ranks} ran on the GPU just before this call. With CUDA_LAUNCH_BLOCKING=1, its stack stops "
        f"at that kernel.\nLook for Xid lines in `dmesg -T` on its node.\n{TAKE_STACKS}"),
    "no_gpu_reached": Words("The GPUs of {ranks} never began it: earlier work there has not ended.",
        tries=f"Rerun with CUDA_LAUNCH_BLOCKING=1, so that each stack stops at the kernel that hangs.\n{LOOK_AGAIN}"),
    "all_in_one_half": Words(f"{_EVERY_RANK} is in a {{call:op}}, so probably none gets to the other half of it.",
        tries=f"Pair each send with a recv: let every other rank receive first, or use `batch_isend_irecv`.\n{RERUN}"),
    "batch_beside_call": Words("Some ranks made a single call, and others a batch of another size (COALESCED, as for a "
        "DTensor's `full_tensor()`), so they are out of step.", tries=f"{SAME_CALLS}\n{RERUN}"),
    "sizes_may_not_fit": Words("The ranks give it different sizes. That is right only if each expects what the others "
        "send, which the log does not show.",
        tries=f"Check that the sizes which each rank sends are those that its peers expect.\n{LOOK_AGAIN}"),
    "in_several_groups": Words("The timeouts are in different groups, whose collectives may wait for each other. The "
        "log cannot say who went wrong first.",
        tries=f"Check that all ranks enter these groups' collectives in one order.\n{LOOK_AGAIN}"),
    "calls_unnamed": Words(f"{_EVERY_RANK} timed out. The log cannot say whether their calls differ, or all made "
        "one call that could not finish.", tries=LOOK_AGAIN),
    "dumps_name_calls": Words(shows="From torch 2.15 on, a timeout's line names no operation.",
        tries="Add the Flight Recorder's dumps to this command: they name each rank's calls. Torch writes them "
        "at a timeout; TORCH_FR_DUMP_TEMP_FILE says where."),
    # The allocator's warnings.
    "suspect_allocation_failed": Words("{Ranks} also ran out of memory on {ranks:=its GPU/their GPUs}, and "
        "may have caught the error and skipped a step.",
        tries="Look for an `except` that catches the out-of-memory error. Let it end the job, or have all ranks agree "
        "to skip the step with an all_reduce of a flag."),
    "allocation_failed": Words("{Ranks} also ran out of memory on {ranks:=its GPU/their GPUs}, which may be "
        "harmless: torch frees its cache and tries again.",
        tries="Check whether the job catches an out-of-memory error and skips the step on that rank alone."),
    # Endings from outside.
    "preempted": Words("The scheduler took the job's nodes away (it was preempted or requeued). That is no fault of "
        "the job, and the errors after it only follow from it.",
        tries="Resume from the last checkpoint; if it was requeued, it starts again by itself."),
    "terminated": Words("The launcher got SIGTERM from outside, and ended the ranks. That may have been to end a hang.",
        tries="Ask the scheduler why (`sacct -j JOB`, `kubectl describe pod`): a time limit, pre-emption, or memory.\n"
        f"{LOOK_AGAIN}"),
    "never_ended": Words("Training ended, and the job was still there when it was stopped. Something kept it from "
        "exiting.",

        tries=f"{TAKE_STACKS}\nCall destroy_process_group() on every rank, and stop threads and loader workers before "
        "the end."),
    "cancelled": Words(f"{_CANCELLED}, and the log does not say whether it was still advancing.", tries=LOOK_AGAIN),
    "cancelled_when_quiet": Words(f"{_CANCELLED}, {{number:time}} after its last progress if both clocks are in one "
        "time zone.", tries=LOOK_AGAIN),
    "cancelled_at_work": Words(f"{_CANCELLED} while it was still advancing, {{number:time}} after its last progress: "
        "no hang.", tries="Resume from the last checkpoint."),
    "out_of_time": Words(tries="Give it a longer --time."),
    "hung_up": Words("The launcher got SIGHUP and ended the ranks: its terminal or SSH session closed.",
        tries="Start the job in tmux, or with `setsid`; torchrun acts on SIGHUP even under nohup."),
    "interrupted": Words("The launcher was interrupted. Its own traceback says nothing of where the worker ranks "
        "were.", tries=LOOK_AGAIN),
    # Nothing is wrong in it.
    "ends_training": Words("The job advances until its log ends, with no error. A silent hang would look the same.",
        tries=LOOK_AGAIN),
    "ends_out_of_memory": Words("The log ends as [{ranks}|the job] runs out of memory on a GPU, and shows no error. If "
        "the error was caught, the other ranks or threads may be waiting for the one that had it.", tries=LOOK_AGAIN),
    "ends_in_init": Words("NCCL began to initialise and did not finish: not every rank came, or they cannot reach "
        "each other.[ No such line is shown for {others}.]",
        tries=f"{TAKE_STACKS}\nCheck NCCL_SOCKET_IFNAME, and that every rank's log has `Init START`.\n{NO_P2P}"),
    "ends_warned": Words("NCCL printed a warning that is not known to be harmless, and then the log ends.",
        tries=LOOK_AGAIN),
    "ends_torn_down": Words("NCCL was torn down, as it is after an error or at an exit. The job's own stderr says "
        "which.", tries=f"{ALL_LOGS}\n{RERUN}"),
    "ends_initialised": Words("NCCL initialised without an error, and then the log ends. That proves neither a hang "
        "nor health.", tries=_LINKS),
    "ends_met": Words("The ranks met, and the log ends before any training: the first collective may not get through.",
        tries=_LINKS),
    "ends_starting": Words("NCCL began to start up, and the log ends before any `Init COMPLETE`.",
        tries=f"{TAKE_STACKS}\nCheck that NCCL_SOCKET_IFNAME names an interface that joins the nodes.\n{NO_P2P}"),
    "ends_building": Words("The log ends as torch begins to build an extension. That takes minutes, or for ever where "
        "a killed run has left its lock.",
        tries=f"If no compiler is running, delete the `lock` files under {{folder}}.\n{TAKE_STACKS}"),
    "ends_exiting": Words("The log ends with what a program prints as it exits. The log does not say "
        "whether its work was done.", tries=ALL_LOGS),
    "cut_off": Words("A traceback[ of {ranks}] is cut off before its last line, which gives the reason.",
        tries=ALL_LOGS),
    "store_gone": Words("[{Ranks}|A rank] lost the store, so its host has ended: rank 0, or the first node's launcher.",
        tries=f"Read the end of the first node's log.\n{ALL_LOGS}"),
    "unplaced": Words("Ray is waiting for resources that the cluster does not have free.",
        tries="Compare what `ray status` lists under Demands with what is free, and ask for fewer GPUs or CPUs."),
    "ends_blank": Words("The log shows no hang and no failure, and no progress either.", tries=LOOK_AGAIN),
    "recovered": Words("The job went on after {line}"),
    "ends_well": Words("It ends well at {line}"),
    "advances": Words("It advances until the log ends; a log cannot show a silent hang after that."),
}  # fmt: skip
