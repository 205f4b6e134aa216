"""What only a log tells: the comparisons that torch and Horovod print, and how it ends."""

from whyhang.knowledge.next_steps import ALL_LOGS, LOOK_AGAIN, NO_P2P, RERUN, SAME_CALLS, TAKE_STACKS, TRACK_STARTS
from whyhang.knowledge.words import Words

_LATE = [TAKE_STACKS, "If it has fewer or more batches than the others, even them out or use DDP's join().", RERUN]

_LAUNCHER = "{% if ranks %}{{ ranks | capfirst }}{% elif event.pid %}Process {{ event.pid }}{% endif %}"
_SOURCE = "rank {{ event.source }}{% if names %} of group {{ names }}{% endif %}"
_CANCELLED = "The scheduler cancelled the job{% if event.why %} ({{ event.why | lower }}){% endif %}"
_LINKS = [TAKE_STACKS, NO_P2P, RERUN]
_TEST_LINKS = [NO_P2P, "Rerun with NCCL_DEBUG=INFO, and look for Xid lines in `dmesg -T`.", TAKE_STACKS]
_EVERY_RANK = "{% if total is not none %}Every rank{% else %}If those are all the ranks, then every one{% endif %}"

WORDS = {
    "fingerprint": Words(
        summary=(
            'Torch detected a mismatch between collectives: {{ parts | join("; ") }}.'
            "{% if not ranks %} The log cannot say which side went wrong.{% endif %}"
        ),
        next_steps=[SAME_CALLS, RERUN],
    ),
    "fingerprint_of": Words(
        summary=(
            '{{ ranks or "a rank" }} in {{ event.op }}'
            "{% if event.shape and event.dtype %} of shape [{{ event.shape }}] {{ event.dtype }}{% endif %}"
            "{% if event.seq %} (collective {{ event.seq }}){% endif %}"
        )
    ),
    "desync_late": Words(
        summary=(
            "Torch's desync report says that {{ others }} did not join {% if event.seq %}collective #{{ event.seq }}"
            "{% else %}any collective{% endif %}."
        ),
        next_steps=_LATE,
    ),
    "barrier_late": Words(
        summary=(
            "{{ others | capfirst }} did not reach a monitored barrier"
            "{% if event.timeout_ms %} within {{ event.timeout_ms | duration_from_ms }}{% endif %}"
            ". The others name rank 0 only because it coordinates the barrier."
        ),
        next_steps=_LATE,
    ),
    "horovod_late": Words(
        summary="Horovod's operations are stalled: {{ others }} never submitted them (missing ranks).", next_steps=_LATE
    ),
    "horovod_differs": Words(
        summary="Horovod's operations are stalled: the ranks submitted different tensors.",
        next_steps=[SAME_CALLS, TAKE_STACKS],
    ),
    "horovod_stalled": Words(
        summary="Horovod's operations are stalled: only some ranks submitted them.",
        next_steps=[SAME_CALLS, TAKE_STACKS],
    ),
    "numbered_in_group": Words(summary="These numbers count within a group, and are not global ranks."),
    "launched": Words(
        evidence=(
            "{{ line.file }}:{{ names[3] }}: "
            + _LAUNCHER
            + "{% if total is not none %} and {{ total }} more{% endif %}"
            " launched {{ names[0] }} count {{ names[1] }} datatype {{ names[2] }} (opCount {{ number | hex }})."
        )
    ),
    "launch_count": Words(evidence=(_LAUNCHER + " launched {{ event.issued }} collectives.")),
    "calls_differ": Words(
        summary="The processes launched different collectives at opCount {{ number | hex }}: a mismatch.",
        next_steps=[RERUN],
    ),
    "calls_lag": Words(
        summary=(_LAUNCHER + " has launched fewer collectives than others. A running job can read so too."),
        next_steps=[TAKE_STACKS],
    ),
    "watchdog_stuck": Words(
        summary=(
            'The NCCL watchdog of {{ ranks or "a rank" }} got stuck'
            "{% if any_event.seconds %} for {{ any_event.seconds }} s{% endif %}"
            " and missed its heartbeat. That happens to waiting ranks too, and the line names no collective."
        ),
        next_steps=[TAKE_STACKS, "If the job has long blocking calls, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.", RERUN],
    ),
    "engine_stuck": Words(
        summary=(
            "The serving engine timed out waiting for a step"
            "{% if event.seconds %} of {{ event.seconds }} s{% endif %}"
            " to end. Its workers are stuck or slow, and this does not say which."
        ),
        next_steps=[TAKE_STACKS, "If it was still compiling or loading, raise that timeout."],
    ),
    "engine_waits": Words(
        summary="vLLM is waiting for its workers. They are stuck, or still compiling or loading.",
        next_steps=[TAKE_STACKS],
    ),
    "gil_held": Words(
        summary='In {{ ranks or "a rank" }}, a thread kept the GIL while the job was taken down.',
        next_steps=["While it hangs, `whyhang attach` or `py-spy dump --pid PID` shows which thread has the GIL."],
    ),
    "remote_error": Words(
        summary=("The first error was on " + _SOURCE + ". If that was a timeout, it is only a victim."),
        next_steps=[("Read the log of " + _SOURCE + ", from its first error on."), ALL_LOGS],
    ),
    # Every rank timed out.
    "all_timed_out": Words(
        summary=(
            _EVERY_RANK
            + " issued it. Either a link is dead, or some rank's GPU is stuck in an earlier kernel and never reached "
            "it: the log does not tell these apart."
        ),
        next_steps=[TRACK_STARTS, *_TEST_LINKS],
    ),
    "all_gpus_began": Words(
        summary=(_EVERY_RANK + " began it on its GPU, and nothing moved, which points at the links."),
        next_steps=_TEST_LINKS,
    ),
    "gpu_never_reached": Words(
        summary=(
            '{{ ranks | capfirst }} issued it, but {{ ranks | by_count("its GPU", "their GPUs") }} never began it, '
            "unlike {{ others }}. Earlier work there has not ended, such as a kernel that never returns."
        ),
        next_steps=[
            (
                "Look at what {{ ranks }} ran on the GPU just before this call. With CUDA_LAUNCH_BLOCKING=1, its "
                "stack stops at that kernel."
            ),
            "Look for Xid lines in `dmesg -T` on its node.",
            TAKE_STACKS,
        ],
    ),
    "no_gpu_reached": Words(
        summary="The GPUs of {{ ranks }} never began it: earlier work there has not ended.",
        next_steps=[
            "Rerun with CUDA_LAUNCH_BLOCKING=1, so that each stack stops at the kernel that hangs.",
            *LOOK_AGAIN,
        ],
    ),
    "all_in_one_half": Words(
        summary=(_EVERY_RANK + " is in a {{ call.op }}, so probably none gets to the other half of it."),
        next_steps=[
            "Pair each send with a recv: let every other rank receive first, or use `batch_isend_irecv`.",
            RERUN,
        ],
    ),
    "batch_beside_call": Words(
        summary=(
            "Some ranks made a single call, and others a batch of another size (COALESCED, as for a DTensor's "
            "`full_tensor()`), so they are out of step."
        ),
        next_steps=[SAME_CALLS, RERUN],
    ),
    "sizes_may_not_fit": Words(
        summary=(
            "The ranks give it different sizes. That is right only if each expects what the others send, which the "
            "log does not show."
        ),
        next_steps=["Check that the sizes which each rank sends are those that its peers expect.", *LOOK_AGAIN],
    ),
    "in_several_groups": Words(
        summary=(
            "The timeouts are in different groups, whose collectives may wait for each other. The log cannot say who "
            "went wrong first."
        ),
        next_steps=["Check that all ranks enter these groups' collectives in one order.", *LOOK_AGAIN],
    ),
    "calls_unnamed": Words(
        summary=(
            _EVERY_RANK
            + " timed out. The log cannot say whether their calls differ, or all made one call that could not finish."
        ),
        next_steps=LOOK_AGAIN,
    ),
    "dumps_name_calls": Words(
        evidence="From torch 2.15 on, a timeout's line names no operation.",
        next_steps=[
            (
                "Add the Flight Recorder's dumps to this command: they name each rank's calls. Torch writes them at "
                "a timeout; TORCH_FR_DUMP_TEMP_FILE says where."
            )
        ],
    ),
    # The allocator's warnings.
    "suspect_allocation_failed": Words(
        summary=(
            '{{ ranks | capfirst }} also ran out of memory on {{ ranks | by_count("its GPU", "their GPUs") }}, and '
            "may have caught the error and skipped a step."
        ),
        next_steps=[
            (
                "Look for an `except` that catches the out-of-memory error. Let it end the job, or have all ranks "
                "agree to skip the step with an all_reduce of a flag."
            )
        ],
    ),
    "allocation_failed": Words(
        summary=(
            '{{ ranks | capfirst }} also ran out of memory on {{ ranks | by_count("its GPU", "their GPUs") }}, which '
            "may be harmless: torch frees its cache and tries again."
        ),
        next_steps=["Check whether the job catches an out-of-memory error and skips the step on that rank alone."],
    ),
    # Endings from outside.
    "preempted": Words(
        summary=(
            "The scheduler took the job's nodes away (it was preempted or requeued). That is no fault of the job, "
            "and the errors after it only follow from it."
        ),
        next_steps=["Resume from the last checkpoint; if it was requeued, it starts again by itself."],
    ),
    "terminated": Words(
        summary="The launcher got SIGTERM from outside, and ended the ranks. That may have been to end a hang.",
        next_steps=[
            ("Ask the scheduler why (`sacct -j JOB`, `kubectl describe pod`): a time limit, pre-emption, or memory."),
            *LOOK_AGAIN,
        ],
    ),
    "never_ended": Words(
        summary="Training ended, and the job was still there when it was stopped. Something kept it from exiting.",
        next_steps=[
            TAKE_STACKS,
            "Call destroy_process_group() on every rank, and stop threads and loader workers before the end.",
        ],
    ),
    "cancelled": Words(
        summary=(_CANCELLED + ", and the log does not say whether it was still advancing."), next_steps=LOOK_AGAIN
    ),
    "cancelled_when_quiet": Words(
        summary=(_CANCELLED + ", {{ number | duration }} after its last progress if both clocks are in one time zone."),
        next_steps=LOOK_AGAIN,
    ),
    "cancelled_at_work": Words(
        summary=(
            _CANCELLED + " while it was still advancing, {{ number | duration }} after its last progress: no hang."
        ),
        next_steps=["Resume from the last checkpoint."],
    ),
    "out_of_time": Words(next_steps=["Give it a longer --time."]),
    "hung_up": Words(
        summary="The launcher got SIGHUP and ended the ranks: its terminal or SSH session closed.",
        next_steps=["Start the job in tmux, or with `setsid`; torchrun acts on SIGHUP even under nohup."],
    ),
    "interrupted": Words(
        summary="The launcher was interrupted. Its own traceback says nothing of where the worker ranks were.",
        next_steps=LOOK_AGAIN,
    ),
    # Nothing is wrong in it.
    "ends_training": Words(
        summary="The job advances until its log ends, with no error. A silent hang would look the same.",
        next_steps=LOOK_AGAIN,
    ),
    "ends_out_of_memory": Words(
        summary=(
            'The log ends as {{ ranks or "the job" }} runs out of memory on a GPU, and shows no error. If the error '
            "was caught, the other ranks or threads may be waiting for the one that had it."
        ),
        next_steps=LOOK_AGAIN,
    ),
    "ends_in_init": Words(
        summary=(
            "NCCL began to initialise and did not finish: not every rank came, or they cannot reach each other."
            "{% if others %} No such line is shown for {{ others }}.{% endif %}"
        ),
        next_steps=[TAKE_STACKS, "Check NCCL_SOCKET_IFNAME, and that every rank's log has `Init START`.", NO_P2P],
    ),
    "ends_warned": Words(
        summary="NCCL printed a warning that is not known to be harmless, and then the log ends.", next_steps=LOOK_AGAIN
    ),
    "ends_torn_down": Words(
        summary="NCCL was torn down, as it is after an error or at an exit. The job's own stderr says which.",
        next_steps=[ALL_LOGS, RERUN],
    ),
    "ends_initialised": Words(
        summary="NCCL initialised without an error, and then the log ends. That proves neither a hang nor health.",
        next_steps=_LINKS,
    ),
    "ends_met": Words(
        summary="The ranks met, and the log ends before any training: the first collective may not get through.",
        next_steps=_LINKS,
    ),
    "ends_starting": Words(
        summary="NCCL began to start up, and the log ends before any `Init COMPLETE`.",
        next_steps=[TAKE_STACKS, "Check that NCCL_SOCKET_IFNAME names an interface that joins the nodes.", NO_P2P],
    ),
    "ends_building": Words(
        summary=(
            "The log ends as torch begins to build an extension. That takes minutes, or for ever where a killed run "
            "has left its lock."
        ),
        next_steps=["If no compiler is running, delete the `lock` files under {{ event.folder }}.", TAKE_STACKS],
    ),
    "ends_exiting": Words(
        summary="The log ends with what a program prints as it exits. The log does not say whether its work was done.",
        next_steps=[ALL_LOGS],
    ),
    "cut_off": Words(
        summary=(
            "A traceback{% if ranks %} of {{ ranks }}{% endif %}"
            " is cut off before its last line, which gives the reason."
        ),
        next_steps=[ALL_LOGS],
    ),
    "store_gone": Words(
        summary=(
            '{{ ranks | capfirst or "A rank" }} lost the store, so its host has ended: rank 0, or the first node\'s '
            "launcher."
        ),
        next_steps=["Read the end of the first node's log.", ALL_LOGS],
    ),
    "unplaced": Words(
        summary="Ray is waiting for resources that the cluster does not have free.",
        next_steps=["Compare what `ray status` lists under Demands with what is free, and ask for fewer GPUs or CPUs."],
    ),
    "ends_blank": Words(summary="The log shows no hang and no failure, and no progress either.", next_steps=LOOK_AGAIN),
    "recovered": Words(summary="The job went on after {{ line }}"),
    "ends_well": Words(summary="It ends well at {{ line }}"),
    "advances": Words(summary="It advances until the log ends; a log cannot show a silent hang after that."),
}
