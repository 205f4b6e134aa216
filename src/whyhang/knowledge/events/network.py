"""What NCCL and its plugins say of the network between nodes."""

from whyhang.knowledge.events import FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.events.fragments import NCCL_PEER, NCCL_WARNING_CUES
from whyhang.knowledge.words import Words

_REASON = r"(?P<reason>[A-Z][a-z]{1,20}(?:\x20[a-z]{1,20}\b){0,4})"
_OFI_FAILS = (
    r"(?:Request|Remote write)[^\n]{0,80}completed with error|Couldn't (?:open|allocate|enable|bind|register)"
    r"|Unable to (?:insert|register|post|issue|send|bind|allocate|retrieve completion)"
)
"""The fatal warnings of aws-ofi-nccl 1.4 to 1.21. After its others, NCCL goes on with another network."""


_INTERFACE = "Name the interface that joins the nodes, as in NCCL_SOCKET_IFNAME=eth0, and check the firewall."
_FABRIC = [
    "Test the fabric between the two hosts with `ibstat` and `ib_write_bw`; on RoCE, check NCCL_IB_GID_INDEX.",
    "Check that the peer was still alive. NCCL_NET=Socket rules InfiniBand out; NCCL_IB_TIMEOUT=22 waits longer.",
]
_UNLOCK = "Raise it: `ulimit -l unlimited`, or --ulimit memlock=-1 in Docker."
_TRANSFER = 'An InfiniBand transfer between {{ hosts or "this host" }} and {{ event.peer or "a peer" }}'

# An InfiniBand adapter reports a fault of its own.
IB_EVENT = FailureEventType(
    name="ib_event",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"Got (?:non-fatal )?async (?:error )?event[^:]{0,40}: (?P<what>port error|[\w\s]{0,20}catastrophic error"
            r"|[\w\s]{0,20}fatal)",
            cues=NCCL_WARNING_CUES,
        ),
        # NCCL 2.23 on. An error of a queue can follow a peer's, so only the device's own points at this host.
        LinePattern(Source.NCCL, r"async (?P<what>fatal event): ", cues=NCCL_WARNING_CUES),
    ),
    survivable=True,
    cause="transport",
    shows="end",
    counts="if_derived",
    tier=Tier.NCCL_WARNING,
    position=10,
    words=Words(
        summary='The InfiniBand adapter of {{ names or "a host" }} reports a {{ event.what }}.',
        next_steps=[
            ("Check that host's adapter, cable and switch port (`ibstat`, `dmesg -T`), and run without it meanwhile.")
        ],
    ),
)

# An InfiniBand queue had a fatal error.
IB_QUEUE = FailureEventType(
    name="ib_queue",
    patterns=(LinePattern(Source.NCCL, r"async fatal event on (?:CQ|QP)", cues=NCCL_WARNING_CUES),),
    survivable=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=70,
    words=Words(summary="An InfiniBand queue had a fatal error. The fault may be at either end.", next_steps=_FABRIC),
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
    words=Words(
        summary=(_TRANSFER + " failed (status {{ event.code }}). The fault may be at either end or between them."),
        next_steps=_FABRIC,
    ),
)

# An InfiniBand transfer failed because the peer did not answer.
IB_TIMEOUT = SignalType(
    name="ib_timeout",
    cause="transport",
    shows="end",
    tier=Tier.BROKEN_LINK,
    position=10,
    quotes=(IB_COMPLETION,),
    words=Words(
        summary=(
            _TRANSFER + " ended in a timeout: the peer did not answer. The fault may be at either end or between them."
        ),
        next_steps=_FABRIC,
    ),
)

# NCCL cannot register memory for InfiniBand.
NCCL_MEMLOCK = FailureEventType(
    name="nccl_memlock",
    patterns=(
        LinePattern(Source.NCCL, r"Call to ibv_(?:reg_mr|create_qp|create_cq)\w{0,8} failed", cues=NCCL_WARNING_CUES),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=80,
    words=Words(
        summary="NCCL cannot register memory for InfiniBand, mostly because the limit on locked memory is low.",
        next_steps=[
            _UNLOCK,
            "If it is unlimited already, try NCCL_NET_GDR_LEVEL=LOC: GPU memory needs the nvidia-peermem module.",
        ],
    ),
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
    words=Words(
        summary="Only {{ event.limit }} bytes may be locked, too few for InfiniBand: see `ulimit -l`.",
        next_steps=[_UNLOCK],
    ),
)

# NCCL cannot set up an InfiniBand connection. It retries ibv_modify_qp from 2.24.3 (`ibvwrap.cc`).
NCCL_VERBS = FailureEventType(
    name="nccl_verbs",
    patterns=(LinePattern(Source.NCCL, r"Call to ibv_modify_qp failed", cues=NCCL_WARNING_CUES),),
    survivable=True,
    noise_at_exit=True,
    also_at_info=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=100,
    words=Words(summary="NCCL cannot set up an InfiniBand connection.", next_steps=_FABRIC),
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
    words=Words(
        summary="NCCL's libfabric plugin (NET/OFI: EFA or Slingshot) failed.",
        next_steps=[
            (
                "Check that the peer was still alive, that `fi_info` lists the adapters on every node, and that "
                "`ulimit -l` is unlimited."
            ),
            (
                "On EFA, the nodes must share a subnet, and a security group that lets all their traffic in and out. "
                "NCCL_NET=Socket rules the plugin out."
            ),
        ],
    ),
)

# NCCL finds no network interface.
NCCL_INTERFACE = FailureEventType(
    name="nccl_interface",
    patterns=(LinePattern(Source.NCCL, r"no socket interface found", cues=NCCL_WARNING_CUES),),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=90,
    words=Words(summary="NCCL finds no network interface to use.", next_steps=[_INTERFACE]),
)

# NCCL gave up connecting to a peer.
NCCL_CONNECT = FailureEventType(
    name="nccl_connect",
    patterns=(
        LinePattern(Source.NCCL, rf"[Cc]onnect to {NCCL_PEER}<\d{{1,5}}> failed : {_REASON}", cues=NCCL_WARNING_CUES),
        LinePattern(
            Source.NCCL,
            rf"[Cc]onnect (?:to {NCCL_PEER}<\d{{1,5}}> )?returned {_REASON}, exceeded",
            cues=NCCL_WARNING_CUES,
        ),
        LinePattern(
            Source.NCCL, rf"Connect to {NCCL_PEER}<\d{{1,5}}> returned \d{{1,3}}\({_REASON}", cues=NCCL_WARNING_CUES
        ),
        LinePattern(Source.NCCL, rf"Call to connect (?:timeout|failed) : {_REASON}", cues=NCCL_WARNING_CUES),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="if_derived",
    tier=Tier.BROKEN_LINK,
    position=30,
    words=Words(
        summary='NCCL cannot connect to {{ event.peer or "its peer" }}: {{ event.reason or "it timed out" }}.',
        next_steps=[_INTERFACE, "If the address is right, look in that node's log for a rank that had already ended."],
    ),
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
    words=Words(
        summary="NCCL keeps trying to connect to a peer ({{ event.reason }}), and nothing follows.",
        next_steps=[_INTERFACE],
    ),
)
