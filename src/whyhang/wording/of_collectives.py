"""Collectives, transfers and rendezvous: the causes `collective_mismatch`, `group_cycle`, `rendezvous` and the like."""

from whyhang.knowledge.next_steps import GET_INSIDE, RERUN, SAME_CALLS
from whyhang.knowledge.words import Words

_IDLE = (
    'that others wait in, and {{ ranks | by_count("has", "have") }} nothing unfinished: '
    '{{ ranks | by_count("its host is", "their hosts are") }} stuck, or busy, outside any collective.'
)
_ITS_LOG = [
    (
        "Read the end of the log of {{ ranks }}."
        "{% if not is_launched %} If the job still runs, `whyhang attach` beside it shows the line; so does `whyhang "
        "run` next time.{% endif %}"
    ),
    "{% if from_logs %}If it has long work of its own, raise the timeout.{% endif %}",
]


WORDS = {
    "waiting": Words(
        evidence=(
            "{% if who.log_line %}{{ who.log_line }}: {% endif %}"
            '{{ everyone | with_verb("waits", "wait") | capfirst }} in {{ call.with_peer }}'
            "{% if number is not none and group %}, collective {{ number }} of {{ group }}{% endif %}"
            "{% if stack %}, at {{ stack }}{% endif %}"
            "{% if at %}; the host has run on to {{ at }} {{ at.function }}{% endif %}."
        )
    ),
    "standing": Words(
        evidence=(
            "{% if who.log_line %}{{ who.log_line }}: {% endif %}"
            '{{ everyone | with_verb("is", "are") | capfirst }} at {{ stack }}.'
        )
    ),
    "waiting_elsewhere": Words(evidence='{{ everyone | with_verb("waits", "wait") | capfirst }} in other collectives.'),
    "held_up": Words(summary='{{ everyone | with_verb("waits", "wait") | capfirst }} in {{ names.joined(" or ") }}.'),
    "same_for": Words(summary="The same holds for {{ ranks }}."),
    "counted": Words(next_steps=[RERUN]),
    "gpus": Words(evidence="{{ gpus }}"),
    "check": Words(evidence="{{ check.what }}", next_steps=["{{ check.advice }}"]),
    # Ranks that disagree.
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
    "more_turns": Words(
        summary=(
            "{{ ranks | capfirst }} went round a loop more often than before, and called "
            "{{ call.op | with_article }} that {{ others }} did not."
        )
    ),
    "same_turns": Words(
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
    "parted": Words(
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
            (GET_INSIDE + ", to compare the calls of every group and find the first that differs."),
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
    "finished_early": Words(summary="{{ ranks | capfirst }} finished early."),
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
    # Cycles and transfers.
    "cycle": Words(
        summary=(
            '{{ ranks | capfirst }} wait for each other: {{ parts | join("; ") }}'
            "{% if number is not none %}; and so on{% endif %}."
        )
    ),
    "link": Words(
        summary=(
            "{{ ranks }} in "
            "{% if call and group %}{{ call.op }} on {{ group }}"
            "{% elif call %}{{ call.with_peer }}{% endif %}"
        )
    ),
    "one_order": Words(next_steps=["Make all ranks enter these groups' collectives in one order."]),
    "pair_transfers": Words(
        next_steps=["Pair each send with a recv: let every other rank receive first, or use `batch_isend_irecv`."]
    ),
    "one_queue": Words(
        evidence=(
            "{{ ranks | capfirst }} has issued the {{ call.op }} that a peer waits for, but behind its "
            "{{ other_call.op }} with another rank. From torch 2.15, `nccl` runs a group's sends and receives in "
            "order."
        ),
        next_steps=[
            (
                'Issue the two in one `batch_isend_irecv`, or use the backend "nccl-lazy", which keeps each pair of '
                "ranks apart."
            )
        ],
    ),
    "other_half": Words(next_steps=["Find why {{ ranks }} went on without its half of this {{ call.op }}."]),
    "same_branch": Words(
        next_steps=[
            (
                "Every member of the group must {% if branch %}get past {{ branch }} the same way."
                "{% else %}make this call. Look for a condition that differs by rank.{% endif %}"
            )
        ]
    ),
    "unequal_transfer": Words(
        summary='A send and its recv differ in size or type: {{ parts | join(", and ") }}.',
        next_steps=["Both sides must pass the same size and type. Pad to a fixed size, or send the shape first."],
    ),
    "is_in": Words(summary="{{ ranks }} is in {{ call.with_peer }}"),
    # Everyone has arrived, or some have fallen behind.
    "all_wait": Words(
        summary=(
            "All ranks wait {% if call %}in the same {{ call.op }}"
            "{% else %}on the same line, for their GPUs{% endif %}"
            ". Either the link between them is broken, or they got out of step earlier."
        ),
        next_steps=["`whyhang doctor` tests the link."],
    ),
    "get_inside": Words(next_steps=[(GET_INSIDE + ", so that their calls can be compared.")]),
    "all_entered": Words(
        summary=(
            "{% if ranks and call %}{{ ranks | capfirst }} have all entered the same {{ call.op }}, and nothing "
            "moves. No rank is to blame; the rest wait behind them."
            "{% elif call %}Every member has entered the same {{ call.op }}, and nothing moves. No rank is to "
            "blame.{% endif %}"
        )
    ),
    "both_posted": Words(
        summary="The send and the recv between {{ ranks }} are both posted, and nothing moves. No rank is to blame.",
        next_steps=["Check that the send and the recv have the same tag, group and size."],
    ),
    "first_collective": Words(
        evidence="This is the group's first collective, in which its ranks set up their communicator."
    ),
    "rooted": Words(
        next_steps=["Check that every member gives this {{ call.op }} the same `src` or `dst`, which we cannot see."]
    ),
    "links": Words(
        next_steps=["Run `whyhang doctor` on these nodes: it tests the links, and tries the known workarounds."]
    ),
    "still_running": Words(
        summary="Every member has issued the same operation, and data or earlier GPU work is still under way.",
        next_steps=["Nothing, if this is meant to take long."],
    ),
    "lately_moving": Words(
        summary="The ranks moved a moment ago, and were last seen in collectives.",
        next_steps=["Nothing, if it keeps printing. If it has just stopped, look again in a moment."],
    ),
    "finished_by": Words(
        evidence=(
            "{{ ranks | capfirst }} finished {{ call }}, collective {{ number }} of {{ group }}, which {{ others }} "
            "did not."
        )
    ),
    "finished_on_some": Words(
        summary=(
            "{{ call.op | with_article | capfirst }} finished on some ranks and not on most: a link may have failed "
            "while it ran."
        )
    ),
    "overtaken": Words(
        summary=(
            '{{ ranks | capfirst }} never finished {{ names.joined(" or ") | with_article }} that '
            '{{ ranks | by_count("its", "their") }} peers did: a failed GPU, or a failed watchdog.'
        ),
        next_steps=[
            (
                "Look for a CUDA error in the log of {{ ranks }}, and for Xid lines in `dmesg` on "
                '{{ hosts or ranks | by_count("its node", "their nodes") }}.'
            ),
            "If it is the same GPU next time, run without it. If not, rerun with CUDA_LAUNCH_BLOCKING=1.",
        ],
    ),
    "never_issued": Words(
        summary=('{{ ranks | capfirst }} never issued the {{ call.op or "call" }} ' + _IDLE), next_steps=_ITS_LOG
    ),
    "never_answered": Words(
        summary=("{{ ranks | capfirst }} never issued the other half of {{ call.op | with_article }} " + _IDLE),
        next_steps=_ITS_LOG,
    ),
    "last_issued": Words(
        evidence=(
            "{{ ranks | capfirst }} finished collective {{ number }} of {{ group }}"
            "{% if call and stack %}, {{ call.op | with_article }} at {{ stack }}{% endif %}"
            ", and issued no more there."
        )
    ),
    "blurred": Words(
        summary=(
            "These dumps were taken at different moments, and collectives finished in between: they do not show a hang."
        ),
        next_steps=["Dump every rank once the job has stopped moving, into an empty folder."],
    ),
    # Rendezvous.
    "no_connection": Words(
        summary="Every rank is in {{ call.op }}, but they do not connect.",
        next_steps=[
            (
                "Check that all ranks use one address, port and world size, and that GLOO_SOCKET_IFNAME and "
                "NCCL_SOCKET_IFNAME name an interface that the others can reach: `whyhang doctor` tests it."
            )
        ],
    ),
    "told_otherwise": Words(
        summary="Every rank is in {{ call.op }}, but {{ ranks }} got another address or world size.",
        next_steps=[
            "Give every rank the same address, port and world size. Choose a free port once, before they start."
        ],
    ),
    "told": Words(evidence="{{ ranks | capfirst }}: world size {{ number }}{% if names %}, at {{ names }}{% endif %}."),
    "other_members": Words(
        summary=(
            '{{ ranks | with_verb("waits", "wait") | capfirst }} in {{ call.op }} for {{ others }}, which went to '
            "{{ call.op | with_article }} with other members."
        )
    ),
    # torch 2.13, `_process_group_name`.
    "named_apart": Words(
        summary=(
            "{{ ranks | capfirst }} wait in new_group for the same members, but have not made equally many groups "
            "before. Torch names a group by that count, so they do not meet."
        )
    ),
    "count_together": Words(
        next_steps=[
            (
                "Have every rank call new_group for every group, in the same order, and without "
                "`use_local_synchronization`."
            )
        ]
    ),
    "went_elsewhere": Words(
        summary=(
            '{{ ranks | with_verb("waits", "wait") | capfirst }} in {{ call.op }} for {{ others }}, which went to '
            "{{ other_call.op | with_article }} instead."
        )
    ),
    "asked_for": Words(evidence="New group {{ number }} of {{ ranks }} is for {{ others }}."),
    "same_groups": Words(
        next_steps=[
            ("Every rank must call new_group for every group, in the same order, even for groups that it is not in.")
        ]
    ),
    "init_first": Words(next_steps=["Every rank must call init_process_group before any goes on."]),
    "never_started": Words(
        summary="{{ ranks | capfirst }} never started: the world size is {{ total }}, and {{ number }} arrived.",
        evidence="{% if others %}More than one process says that it is {{ others }}.{% endif %}",
        next_steps=["Start as many processes as the world size, each with a rank of its own, or lower the size."],
    ),
}
