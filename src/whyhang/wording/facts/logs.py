"""What a report adds to a log's events. Each event's own words are in its row, in `knowledge/events`."""

from whyhang.knowledge.phrases import RANKS_OR_PROCESS
from whyhang.knowledge.words import Words

WORDS = {
    # The comparisons that torch and NCCL print.
    "fingerprint_of": Words(
        summary=(
            '{{ ranks or "a rank" }} in {{ event.op }}'
            "{% if event.shape and event.dtype %} of shape [{{ event.shape }}] {{ event.dtype }}{% endif %}"
            "{% if event.seq %} (collective {{ event.seq }}){% endif %}"
        )
    ),
    "numbered_in_group": Words(summary="These numbers count within a group, and are not global ranks."),
    "launched": Words(
        evidence=(
            "{{ line.file }}:{{ names[3] }}: "
            + RANKS_OR_PROCESS
            + "{% if total is not none %} and {{ total }} more{% endif %}"
            " launched {{ names[0] }} count {{ names[1] }} datatype {{ names[2] }} (opCount {{ number | hex }})."
        )
    ),
    "launch_count": Words(evidence=RANKS_OR_PROCESS + " launched {{ event.issued }} collectives."),
    # NCCL's errors.
    "last_error": Words(summary="Its last warning was: {{ event.reason }}"),
    "cuda_in_nccl": Words(
        next_steps=["A CUDA call failed inside it: check free GPU memory, and that the driver is new enough."]
    ),
    "docker_bridge": Words(
        summary="That looks like the address of a Docker bridge (docker0), which other nodes cannot reach."
    ),
    "room_for_nccl": Words(
        next_steps=[
            (
                "NCCL allocates outside torch's cache. Leave it room: use less memory, or make the first collective "
                "early."
            )
        ]
    ),
    # The kernel's lines.
    "undated": Words(next_steps=["Check that the time of these lines (`dmesg -T`) falls within the job."]),
    "foreign_fault": Words(summary="A GPU fault from before this job, or on a GPU that it does not use: {{ line }}"),
    # How the log ends.
    "out_of_time": Words(next_steps=["Give it a longer --time."]),
    "ends_well": Words(summary="It ends well at {{ line }}"),
    "done_after_an_error": Words(
        summary="The job may have got over this, or may end with this line whatever happens. Its exit status tells: "
        "{{ line }}"
    ),
    "advances": Words(summary="It advances until the log ends; a log cannot show a silent hang after that."),
}
