"""What NCCL's RAS service reports. `readers/ras.py` makes these events, from a live answer or from a pasted one."""

from whyhang.knowledge.events import EventType, FailureEventType, SignalType, Tier

_FIELDS = ("comm", "size", "comm_rank", "gpu")
"""What is known of the rank that an event is about. `comm_rank` counts within the communicator."""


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
)

# The service considers all the missing ranks dead.
RAS_DEAD = SignalType(
    name="ras_dead",
    cause="rank_died",
    shows="wait",
    tier=Tier.RAS_REPORT,
    position=10,
    of_the_machine=True,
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
)
