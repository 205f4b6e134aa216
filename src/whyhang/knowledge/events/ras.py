"""What NCCL's RAS service reports. `readers/ras.py` makes these events, from a live answer or from a pasted one."""

from whyhang.knowledge.events import EventType, FailureEventType, SignalType, Tier
from whyhang.knowledge.words import Words

REPORT_CUES = ("Ranks Status Errors", "managed by process", "managing GPU", "collective_counts", "Missing communicator")
"""Phrases by which a pasted report is found in a log."""
_FIELDS = ("comm", "size", "comm_rank", "gpu")
"""What is known of the rank that an event is about. `comm_rank` counts within the communicator."""


_MEMBER = (
    "{% if ranks %}{{ ranks | capfirst }}"
    "{% elif event.pid and hosts %}Process {{ event.pid }} on {{ hosts }}"
    "{% else %}A rank{% endif %}"
)
_ITS_NODE = "On that node, look at the process (`ps -o stat,wchan -p PID`), the end of its log, and `dmesg -T`."
_ASK_AGAIN = [
    "Run `ncclras` again in a minute: a healthy job differs for moments, a hung one shows the same counts.",
    "Take the stack of each rank that is behind, with `whyhang attach` or `py-spy dump --pid PID`.",
]

# Every rank answers, and all have launched the same collectives.
RAS_OK = EventType(
    name="ras_ok",
    survivable=True,
)

# A rank does not answer.
RAS_MISSING = FailureEventType(
    name="ras_missing",
    added_fields=(
        *_FIELDS,
        "dead",
    ),
    size_is_of_a_communicator=True,
    survivable=True,
    cause="rank_stopped",
    shows="wait",
    counts="if_derived",
    tier=Tier.RAS_REPORT,
    position=20,
    of_the_machine=True,
    words=Words(
        summary=(_MEMBER + " does not answer NCCL's RAS service: it is unresponsive, so suspended, dead or cut off."),
        next_steps=[_ITS_NODE],
    ),
)

# The service considers all the missing ranks dead.
RAS_DEAD = SignalType(
    name="ras_dead",
    cause="rank_died",
    shows="wait",
    tier=Tier.RAS_REPORT,
    position=10,
    of_the_machine=True,
    quotes=(RAS_MISSING,),
    words=Words(summary=(_MEMBER + " is considered dead by NCCL's RAS service."), next_steps=[_ITS_NODE]),
)

# A rank has launched fewer collectives than others.
RAS_BEHIND = FailureEventType(
    name="ras_behind",
    added_fields=(*_FIELDS, "op", "count", "others"),
    size_is_of_a_communicator=True,
    survivable=True,
    cause="rank_stuck",
    shows="wait",
    counts="if_derived",
    tier=Tier.RAS_REPORT,
    position=30,
    of_the_machine=True,
    words=Words(
        summary=(
            _MEMBER + " stopped at {{ event.op }} operation {{ event.count }}, while the others have launched "
            "{{ any_event.others }} and wait."
        ),
        next_steps=_ASK_AGAIN,
    ),
)

# One reading shows several ranks behind. A running job has some ranks one call behind at any moment.
RAS_SEVERAL_BEHIND = SignalType(
    name="ras_several_behind",
    cause="rank_stuck",
    shows="nothing",
    tier=Tier.RAS_REPORT,
    position=40,
    firm=False,
    of_the_machine=True,
)

# A rank has launched more collectives than most.
RAS_AHEAD = EventType(
    name="ras_ahead",
    added_fields=(*_FIELDS, "op", "count", "others"),
    survivable=True,
)

# The ranks' counts differ, and no one rank is behind the rest.
RAS_UNEVEN = SignalType(
    name="ras_uneven",
    cause="collective_mismatch",
    shows="nothing",
    tier=Tier.HINT,
    position=30,
    firm=False,
    of_the_machine=True,
    words=Words(
        summary="The ranks have launched different numbers of collectives, and no one rank is behind the rest.",
        next_steps=_ASK_AGAIN,
    ),
)

# A rank's communicator is in another state than its peers'.
RAS_STATUS = EventType(
    name="ras_status",
    added_fields=(
        *_FIELDS,
        "status",
    ),
    survivable=True,
)

# The ranks are at different points, and none is behind.
RAS_MISMATCH = SignalType(
    name="ras_mismatch",
    cause="unknown",
    shows="nothing",
    tier=Tier.HINT,
    position=40,
    firm=False,
    of_the_machine=True,
    words=Words(
        summary="NCCL's RAS service finds the ranks of a communicator at different points (MISMATCH).",
        next_steps=_ASK_AGAIN,
    ),
)

# A rank reports an error of NCCL.
RAS_ERROR = FailureEventType(
    name="ras_error",
    added_fields=_FIELDS,
    survivable=True,
    cause="transport",
    shows="nothing",
    counts="always",
    tier=Tier.HINT,
    position=20,
    firm=False,
    of_the_machine=True,
    words=Words(
        summary=(_MEMBER + " reports an NCCL error."),
        next_steps=["Read the NCCL WARN lines of that rank (NCCL_DEBUG=WARN); the fault may lie with its peer."],
    ),
)
