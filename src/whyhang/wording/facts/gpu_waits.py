"""Hosts that wait for their GPUs, and GPUs that do not get to a collective."""

from whyhang.knowledge.next_steps import GET_INSIDE, PAIR_TRANSFERS, TRACK_STARTS
from whyhang.knowledge.words import Words

WORDS = {
    "blocked_on_own_gpu": Words(
        summary=(
            '{{ ranks | with_verb("is", "are") | capfirst }} blocked on earlier work of '
            '{{ ranks | by_count("its GPU", "their GPUs") }}, and never issued the {{ call.op }}.'
        )
    ),
    "waits_for_gpu": Words(
        evidence=(
            '{{ everyone | with_verb("waits", "wait") | capfirst }} for the GPU at {{ stack }}. No collective of '
            "torch's is seen unfinished there."
        )
    ),
    "never_began": Words(
        summary=(
            '{{ ranks | with_verb("has", "have") | capfirst }} issued the {{ call.op }}, but '
            '{{ ranks | by_count("its GPU", "their GPUs") }} never began it: earlier work there does not end. It has '
            "begun on {{ others }}."
        )
    ),
    "none_began": Words(
        summary=(
            "Every member has issued the same {{ call.op }}, and no GPU has begun it: earlier work does not end on "
            "any of them."
        )
    ),
    "find_the_kernel": Words(
        next_steps=[
            (
                "Rerun with CUDA_LAUNCH_BLOCKING=1, so that "
                '{{ ranks | with_verb("stops", "stop") or "each rank stops" }} at the launch that does not end. It '
                "may be a kernel that loops, or a library's own call of NCCL."
            ),
            "Look for Xid lines in `dmesg`{% if hosts %} on {{ hosts }}{% endif %}.",
        ]
    ),
    "shared_gpu": Words(
        summary="{{ ranks | capfirst }} both use GPU {{ number }}.",
        next_steps=[
            (
                "Keep each rank to a GPU of its own: a collective that waits on a GPU can hold up another process's "
                "work there. Look for `replicate`, DataParallel, or a tensor that is moved to another rank's device."
            )
        ],
    ),
    "link_or_kernel": Words(
        summary=(
            "{% if ranks %}{{ ranks | capfirst }} have all issued{% else %}Every member has issued{% endif %}"
            " the same {{ call.op }}, and nothing moves. Either a link delivers nothing, or one GPU is stuck in an "
            "earlier kernel and has not begun it."
        ),
        next_steps=[TRACK_STARTS],
    ),
    "order_unknown": Words(
        summary=(
            "{{ ranks | capfirst }} each issued a {{ call.op }} before the other half of their exchange. Unless they "
            "did so in one batch, they wait for each other. The dumps have no stacks, which would show that."
        ),
        next_steps=[PAIR_TRANSFERS],
    ),
    "transfer_or_kernel": Words(
        summary=(
            "The send and the recv between {{ ranks }} are both issued, and nothing moves. Either the link delivers "
            "nothing, or one GPU is stuck in an earlier kernel and has not begun its half."
        ),
        next_steps=[TRACK_STARTS],
    ),
    "hosts_apart": Words(
        summary=(
            '{% if ranks %}{{ ranks | with_verb("waits", "wait") | capfirst }} in another place than all the others.'
            "{% else %}The ranks wait in different places.{% endif %}"
            " A host runs ahead of its GPU, so these lines do not show which collective is unfinished."
        ),
        next_steps=[GET_INSIDE + ", to compare the calls of every group and find the first that differs."],
    ),
    "may_be_spinning": Words(
        next_steps=[
            (
                "A host that waits for its GPU spins, and looks the same. Native frames tell them apart, at the "
                "price of a short pause: `whyhang attach --native {{ first_pid }}`."
            )
        ]
    ),
}
