"""What NCCL and its plugins say of the network between nodes."""

from whyhang.knowledge.events import FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.events.fragments import NCCL_PEER

_REASON = r"(?P<reason>[A-Z][a-z]{1,20}(?:\x20[a-z]{1,20}\b){0,4})"
_OFI_FAILS = (
    r"(?:Request|Remote write)[^\n]{0,80}completed with error|Couldn't (?:open|allocate|enable|bind|register)"
    r"|Unable to (?:insert|register|post|issue|send|bind|allocate|retrieve completion)"
)
"""The fatal warnings of aws-ofi-nccl 1.4 to 1.21. After its others, NCCL goes on with another network."""


# An InfiniBand adapter reports a fault of its own.
IB_EVENT = FailureEventType(
    name="ib_event",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"Got (?:non-fatal )?async (?:error )?event[^:]{0,40}: (?P<what>port error|[\w\s]{0,20}catastrophic error"
            r"|[\w\s]{0,20}fatal)",
            cues=("NCCL WARN",),
        ),
        # NCCL 2.23 on. An error of a queue can follow a peer's, so only the device's own points at this host.
        LinePattern(Source.NCCL, r"async (?P<what>fatal event): ", cues=("NCCL WARN",)),
    ),
    survivable=True,
    cause="transport",
    shows="end",
    counts="if_derived",
    tier=Tier.NCCL_WARNING,
    position=10,
)

# An InfiniBand queue had a fatal error.
IB_QUEUE = FailureEventType(
    name="ib_queue",
    patterns=(LinePattern(Source.NCCL, r"async fatal event on (?:CQ|QP)", cues=("NCCL WARN",)),),
    survivable=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=70,
)

# An InfiniBand transfer failed.
IB_COMPLETION = FailureEventType(
    name="ib_completion",
    patterns=(
        LinePattern(
            Source.NCCL,
            rf"Got completion (?:from peer {NCCL_PEER}(?:<\d{{1,5}}>)? )?with (?:error |status=\D{{0,30}})<code>",
            cues=("Got completion",),
        ),
    ),
    survivable=True,
    cause="transport",
    shows="end",
    counts="if_derived",
    tier=Tier.BROKEN_LINK,
    position=20,
)

# An InfiniBand transfer failed because the peer did not answer.
IB_TIMEOUT = SignalType(
    name="ib_timeout",
    cause="transport",
    shows="end",
    tier=Tier.BROKEN_LINK,
    position=10,
)

# NCCL cannot register memory for InfiniBand.
NCCL_MEMLOCK = FailureEventType(
    name="nccl_memlock",
    patterns=(
        LinePattern(Source.NCCL, r"Call to ibv_(?:reg_mr|create_qp|create_cq)\w{0,8} failed", cues=("NCCL WARN",)),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=80,
)

# libibverbs warns that little memory may be locked.
MEMLOCK_LOW = FailureEventType(
    name="memlock_low",
    patterns=(LinePattern(Source.NCCL, r"RLIMIT_MEMLOCK is <limit> bytes", cues=("RLIMIT_MEMLOCK",)),),
    cause="unknown",
    shows="nothing",
    counts="if_derived",
    tier=Tier.HINT,
    position=60,
    firm=False,
)

# NCCL cannot set up an InfiniBand connection. It retries ibv_modify_qp from 2.24.3 (`ibvwrap.cc`).
NCCL_VERBS = FailureEventType(
    name="nccl_verbs",
    patterns=(LinePattern(Source.NCCL, r"Call to ibv_modify_qp failed", cues=("NCCL WARN",)),),
    survivable=True,
    noise_at_exit=True,
    also_at_info=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=100,
)

# NCCL's libfabric plugin failed.
NCCL_FABRIC = FailureEventType(
    name="nccl_fabric",
    patterns=(LinePattern(Source.NCCL, rf"NET/OFI (?:{_OFI_FAILS})", cues=("NET/OFI",)),),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=110,
)

# NCCL finds no network interface.
NCCL_INTERFACE = FailureEventType(
    name="nccl_interface",
    patterns=(LinePattern(Source.NCCL, r"no socket interface found", cues=("NCCL WARN",)),),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=90,
)

# NCCL gave up connecting to a peer.
NCCL_CONNECT = FailureEventType(
    name="nccl_connect",
    patterns=(
        LinePattern(Source.NCCL, rf"[Cc]onnect to {NCCL_PEER}<\d{{1,5}}> failed : {_REASON}", cues=("NCCL WARN",)),
        LinePattern(
            Source.NCCL, rf"[Cc]onnect (?:to {NCCL_PEER}<\d{{1,5}}> )?returned {_REASON}, exceeded", cues=("NCCL WARN",)
        ),
        LinePattern(
            Source.NCCL, rf"Connect to {NCCL_PEER}<\d{{1,5}}> returned \d{{1,3}}\({_REASON}", cues=("NCCL WARN",)
        ),
        LinePattern(Source.NCCL, rf"Call to connect (?:timeout|failed) : {_REASON}", cues=("NCCL WARN",)),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="if_derived",
    tier=Tier.BROKEN_LINK,
    position=30,
)

# NCCL is still trying to connect to a peer.
NCCL_RETRY = FailureEventType(
    name="nccl_retry",
    patterns=(
        LinePattern(
            Source.NCCL, rf"connect (?:to {NCCL_PEER}<\d{{1,5}}> )?returned {_REASON}, retrying", cues=("retrying",)
        ),
    ),
    survivable=True,
    of_start_up=True,
    noise_at_exit=True,
    cause="transport",
    shows="wait",
    counts="always",
    tier=Tier.UNFINISHED_START_UP,
    position=30,
    firm=False,
)
