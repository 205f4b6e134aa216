"""Groups that wait for each other, and sends and receives that do not meet: the cause `group_cycle`."""

from whyhang.knowledge.next_steps import PAIR_TRANSFERS
from whyhang.knowledge.words import Words

WORDS = {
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
    "went_past": Words(summary="{{ ranks | capfirst }} went past that {{ call.op }} without making it."),
    "one_order": Words(
        next_steps=[
            (
                "Make all ranks enter these groups' collectives in one order. If their order is the same already, find "
                "which of these calls a rank left out."
            )
        ]
    ),
    "match_transfers": Words(
        next_steps=["Compare the order of these ranks' calls: each waits for one that its peer has not come to."]
    ),
    "pair_transfers": Words(next_steps=[PAIR_TRANSFERS]),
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
    "unequal_transfer": Words(
        summary='A send and its recv differ in size or type: {{ parts | join(", and ") }}.',
        next_steps=["Both sides must pass the same size and type. Where those vary, send them first."],
    ),
    "is_in": Words(summary="{{ ranks }} is in {{ call.with_peer }}"),
}
