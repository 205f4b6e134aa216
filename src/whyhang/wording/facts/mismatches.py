"""Ranks that disagree on which collective comes next: the causes `collective_mismatch` and `uneven_work`."""

from whyhang.knowledge.next_steps import GET_INSIDE, SAME_CALLS
from whyhang.knowledge.words import Words

WORDS = {
    "size": Words(summary="{{ ranks | capfirst }} called {{ call }}, where {{ others }} called {{ other_call }}."),
    "differs": Words(
        summary=(
            "{{ ranks | capfirst }} called {{ call.told_apart }}, where {{ others }} called "
            "{{ other_call.told_apart }}."
        )
    ),
    "added": Words(
        summary=(
            "{{ ranks | capfirst }} called {{ call.op | with_article }}{% if group %} on {{ group }}{% endif %}"
            " that {{ others }} did not."
        )
    ),
    "skipped": Words(
        summary=(
            "{{ others | capfirst }} skipped {{ call.op | with_article }}"
            "{% if group %} on {{ group }}{% endif %}"
            " that "
            "{% if ranks and number is not none %}{{ ranks }} made, {{ number }} collectives before the job blocked"
            '{% elif ranks %}{{ ranks | with_verb("is", "are") }} waiting in{% endif %}.'
        )
    ),
    "ran_out": Words(
        summary=(
            "{{ others | capfirst }} ran out of work and went on to {{ other_call.op | with_article }}, while "
            '{{ ranks | with_verb("is", "are") }} still in the loop.'
        )
    ),
    "more_iterations": Words(
        summary=(
            "{{ ranks | capfirst }} went round a loop more often than before, and called "
            "{{ call.op | with_article }} that {{ others }} did not."
        )
    ),
    "same_iterations": Words(
        next_steps=[
            (
                "Every rank must go round this loop equally often. Agree on the count first, with an all_reduce of "
                "its maximum."
            )
        ]
    ),
    "left_its_pattern": Words(
        summary=(
            "{{ ranks | capfirst }} skipped {{ call.op | with_article }} that had always come next, and went on "
            "without it."
        )
    ),
    "diverged": Words(
        evidence="At collective {{ number }} of {{ group }}, {{ ranks }} called {{ call }} at {{ stack_or_unseen }}."
    ),
    "paired_wrongly": Words(
        next_steps=["The last {{ number }} collectives paired wrongly, so results since then are wrong: discard them."]
    ),
    "history_wrapped": Words(
        evidence=(
            "The ranks were out of step where the history begins. If it is torch's Flight Recorder, "
            "TORCH_FR_BUFFER_SIZE (before torch 2.8, TORCH_NCCL_TRACE_BUFFER_SIZE) makes it longer."
        )
    ),
    "waiting_apart": Words(
        summary="The ranks wait in different places, and their stacks do not show which of them left the others.",
        next_steps=[
            "Look for a condition between those lines that can differ by rank.",
            GET_INSIDE + ", to compare the calls of every group and find the first that differs.",
        ],
    ),
    "two_threads": Words(
        summary="{{ who | capfirst }} made one of these calls: two threads race for their order on {{ group }}.",
        evidence=(
            "{{ who | capfirst }} issued {{ call }} as collective {{ number }}"
            "{% if stack %}, at {{ stack }}{% endif %}."
        ),
        next_steps=[
            (
                "Give that thread a group of its own from `new_group()`, such as the `process_group` of "
                "`async_save`. Or wait for it before the next collective."
            )
        ],
    ),
    "same_calls": Words(next_steps=[SAME_CALLS]),
    "same_size": Words(
        next_steps=[
            "Every rank must pass the same size and type here. Pad to a common size, or exchange the sizes first."
        ]
    ),
    "leave_together": Words(
        next_steps=[
            (
                "Ranks must leave the loop together: agree on {{ branch }} at line {{ branch.line }} with an "
                "all_reduce of a flag."
            )
        ]
    ),
    "same_batches": Words(
        next_steps=[
            (
                "Give every rank the same number of batches (pad or drop the rest), agree on when to stop with an "
                "all_reduce of a flag, or wrap the loop in DDP's `model.join()`."
            )
        ]
    ),
    "later_break": Words(
        next_steps=[
            (
                "If it left the loop by {{ branch }} at line {{ branch.line }}, have all ranks agree on that "
                "condition first."
            )
        ]
    ),
    "handler_jumps": Words(
        next_steps=[
            (
                "An error caught at line {{ branch.line }} jumps over this call. Let it end the job, or have all "
                "ranks agree to skip the step with an all_reduce of a flag."
            )
        ]
    ),
    "branch_jumps": Words(
        next_steps=[
            (
                "Every rank must make this call, and {{ branch }} at line {{ branch.line }} jumps over it. Let all "
                "ranks agree on that condition first."
            )
        ]
    ),
    "some_branch_jumps": Words(
        next_steps=[
            (
                'Every rank must make this call, and the branches at lines {{ names.joined(" and ") }} can jump over '
                "it. Find which was taken, and let all ranks agree on its condition first."
            )
        ]
    ),
    "branch_encloses": Words(
        next_steps=[
            (
                "Every rank must make this call. Move it out of {{ branch }} at line {{ branch.line }}, or have all "
                "ranks take that branch together."
            )
        ]
    ),
    "every_backward": Words(
        next_steps=[
            (
                "Every rank must run this backward pass, with a gradient for every parameter. If some go unused, "
                "give DDP `find_unused_parameters=True`."
            )
        ]
    ),
    "framework": Words(
        summary="{% if framework.what %}In that call, {{ framework.what }}.{% endif %}",
        next_steps=["{{ framework.advice }}"],
    ),
    "steps": Words(evidence='Optimizer steps: {{ parts | join(", ") }}.'),
    "made": Words(summary="{{ ranks }} made {{ number }}"),
    "stop_together": Words(
        next_steps=[
            (
                "{% if branch %}Every rank must get past {{ branch }} at line {{ branch.line }} the same way"
                "{% else %}Give every rank the same number of batches, or agree on when to stop with an all_reduce "
                "of a flag{% endif %}."
            )
        ]
    ),
}
