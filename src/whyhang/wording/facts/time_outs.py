"""Ranks that waited until a time-out, and what their lines say of whom they waited for."""

from whyhang.knowledge.next_steps import (
    ALL_LOGS,
    LOOK_AGAIN,
    NO_P2P,
    PAIR_TRANSFERS,
    RERUN,
    SAME_CALLS,
    TAKE_STACKS,
    TRACK_STARTS,
)
from whyhang.knowledge.phrases import WAITED_IN
from whyhang.knowledge.words import Words

_OWN_WORK = ["If {{ ranks }} has long work of its own, do it before the job or raise the timeout.", *LOOK_AGAIN]
_TEST_LINKS = [NO_P2P, "Rerun with NCCL_DEBUG=INFO, and look for Xid lines in `dmesg -T`.", TAKE_STACKS]
_EVERY_RANK = "{% if total is not none %}Every rank{% else %}If those are all the ranks, then every one{% endif %}"
_CHECK_ACS = "If NCCL_P2P_DISABLE=1 helps, look at the IOMMU and at PCI ACS (`lspci -vvv | grep ACSCtl`)."
_BAR = '{% if event.name %}the bar "{{ event.name }}"{% else %}a progress bar{% endif %}'
_BAR_COUNT = "{{ event.done }} of {{ event.total }} after {{ event.elapsed }}"
_MAKE_TIME = "Do that work before the job, or raise the timeout: `init_process_group(timeout=...)`, or the framework's."

WORDS = {
    "timed_out_apart": Words(summary=WAITED_IN + " different collectives ({{ names }})."),
    "timed_out_in": Words(
        summary=(
            WAITED_IN + " {{ event.op }}{% if event.seq %}, collective {{ event.seq }}{% endif %}"
            "{% if names %} of group {{ names }}{% endif %}"
            "{% if number is not none %} (one element, as in a barrier){% endif %}."
        )
    ),
    "waited_apart": Words(
        summary="They are victims or waited for each other; the log cannot say who went wrong first.",
        next_steps=[
            RERUN,
            "Or set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and explain the dumps.",
            TAKE_STACKS,
        ],
    ),
    "alone_silent": Words(
        summary="{{ ranks | capfirst }} alone reports no timeout, so it probably never arrived.",
        evidence=(
            "{% if from_logs and total is none %}The log does not give the job's size. If it is an excerpt, the lines "
            "of {{ ranks }} may only be missing.{% endif %}"
        ),
        next_steps=_OWN_WORK,
    ),
    "member_silent": Words(
        summary=(
            "The sizes show a group of {{ total }}, of which one reports no timeout. By the others' numbers that is "
            "{{ ranks }}, which probably never arrived."
        ),
        next_steps=[*_OWN_WORK, ALL_LOGS],
    ),
    "waits_too": Words(
        summary=(
            "{{ ranks | capfirst }} reports no timeout, but {% if others %}it waits too"
            "{% else %}a stack without a label, which may be its own, waits too{% endif %}. "
            "The log cannot say for whom."
        ),
        next_steps=[*LOOK_AGAIN, ALL_LOGS],
    ),
    "in_two_backends": Words(
        summary=(
            'That was in NCCL, while {{ ranks or "the others" }} timed out in gloo: they are in different collectives.'
        ),
        next_steps=[SAME_CALLS, RERUN],
    ),
    "said_finished": Words(
        summary="{{ ranks | capfirst }} says that it had finished: it ran out of work first.",
        next_steps=[
            "Find out why {{ ranks }} ended sooner: print each rank's count of steps and its reason to stop.",
            RERUN,
        ],
    ),
    "victims_only": Words(
        summary=(
            "A rank that reports a timeout is a victim, and {% if from_logs %}the log cannot say"
            "{% else %}nothing here says{% endif %} of whom."
        ),
        evidence=(
            "{% if ranks %}No timeout is shown for {{ ranks }}: late, stopped early, or not in this "
            "evidence.{% endif %}"
        ),
        next_steps=[*LOOK_AGAIN, ALL_LOGS],
    ),
    "by_elimination": Words(
        summary=(
            "The error has no rank's label, but {{ others }} timed out and {{ ranks }} alone did not, so it was "
            "probably that one."
        )
    ),
    # What went before the time-out.
    "interrupted_first": Words(
        summary=(
            'Before that, {{ ranks or "a process" }} got a KeyboardInterrupt (Ctrl-C or SIGINT) outside any '
            "collective, and so probably never arrived."
        ),
        evidence="It was interrupted at {{ stack }}.",
        next_steps=[
            "If the job was interrupted because it already hung, look at that line: the others were waiting for it.",
            "Otherwise the timeout only follows from the interrupt. To end a job, signal its launcher, not one rank.",
        ],
    ),
    "interrupted_before": Words(
        summary='Before that, {{ ranks or "the job" }} had been interrupted, and the timeout may only follow from it.'
    ),
    "bar_advanced": Words(summary=f"Meanwhile {_BAR} advanced to {_BAR_COUNT}: that work is slow, not hung."),
    "bar_outlasts": Words(
        summary=(
            f"Just before, {_BAR} was at {_BAR_COUNT}, with {{{{ event.left }}}} to go: longer in all than the "
            "timeout. The wait may be for that work."
        ),
        next_steps=[f"If that bar was still moving, nothing hung. {_MAKE_TIME}"],
    ),
    "bar_broken_off": Words(summary=f"Just before, {_BAR} was at {_BAR_COUNT}."),
    "busy_meanwhile": Words(
        summary='The wait was probably for {{ ranks or "the rank that does it" }}.', next_steps=[_MAKE_TIME, RERUN]
    ),
    "gil_kept": Words(evidence='In {{ ranks or "a rank" }}, a thread kept the GIL: {{ line }}'),
    "sizes_differ": Words(evidence="The ranks give {{ number }} different sizes for it."),
    "wait_place": Words(evidence="{% if at %}The wait is at {{ at }}, in {{ at.function }}.{% endif %}"),
    "last_progress": Words(evidence="The last progress: {{ line }}"),
    # Every rank timed out.
    "all_timed_out": Words(
        summary=(
            _EVERY_RANK
            + " issued it. Either a link is dead, or some rank's GPU is stuck in an earlier kernel and never reached "
            "it: the log does not tell these apart."
        ),
        next_steps=[TRACK_STARTS, *_TEST_LINKS],
    ),
    "nothing_ever_completed": Words(
        summary=(
            _EVERY_RANK + " issued it. It is the group's first, so nothing has ever passed between these GPUs: "
            "probably the path between them does not work."
        ),
        next_steps=[NO_P2P, _CHECK_ACS, "Rerun with NCCL_DEBUG=INFO, which names the path that NCCL chose."],
    ),
    "one_collective_apart": Words(
        summary=(
            "That is no mismatch: all have issued both and more, and {{ ranks }} finished collective {{ number }}, "
            "which {{ others }} never did. Everyone arrived, so suspect the links or a GPU."
        ),
        next_steps=[
            "Look for Xid lines and link errors in `dmesg -T` on each node, and test the links with `whyhang doctor`.",
            "Rerun with NCCL_DEBUG=INFO. If it stops at the same step again, suspect the job's own kernels instead.",
        ],
    ),
    "all_gpus_began": Words(
        summary=_EVERY_RANK + " began it on its GPU, and nothing moved, which points at the links.",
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
        summary=_EVERY_RANK + " is in a {{ call.op }}, so probably none gets to the other half of it.",
        next_steps=[
            PAIR_TRANSFERS,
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
}
