"""The ranks' meeting at start-up: the store, gloo's mesh, and the launchers' own rendezvous."""

from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.next_steps import ALL_LOGS, SAME_JOB, TAKE_STACKS
from whyhang.knowledge.words import Words

_HEAD_COUNT = (
    r" rank: <member>,(?: for)? key:[^(]{1,120}\(world_size=<world>, (?:worker_count|num_workers_joined)=<joined>"
)
_ADDRESS = r"\((?P<address>[\w.:-]{1,253}), <port>\)"


# The store cannot listen on its port.
PORT_TAKEN = FailureEventType(
    name="port_taken",
    patterns=(
        LinePattern(
            Source.STORE,
            r"(?:RuntimeError:|failed to listen on any local[^\n]{0,160}?) [Aa]ddress already in use",
            cues=("already in use",),
        ),
        LinePattern(
            Source.STORE,
            r"bind to \S{1,80} \(errno: 98[^)]{0,40}\)\.[^(]{0,400}?socket has failed to listen",
            cues=("socket has",),
        ),
    ),
    survivable=True,
    of_start_up=True,
    cause="rendezvous",
    shows="end",
    counts="always",
    tier=Tier.FAILED_RENDEZVOUS,
    position=10,
    words=Words(
        summary="The store cannot listen: its address is already in use.",
        next_steps=["End what is left of the earlier job (`ss -ltnp` shows it), or choose another MASTER_PORT."],
    ),
)

# A rank waits at the store for the others to join.
STORE_WAIT = FailureEventType(
    name="store_wait",
    patterns=(
        LinePattern(
            Source.STORE,
            rf"Waiting in store based barrier to initialize process group[^:]{{0,40}}? for{_HEAD_COUNT}",
            cues=("store based barrier",),
        ),
    ),
    member_is_writer=True,
    of_start_up=True,
    noted_if_cancelled=True,
    cause="rendezvous",
    shows="wait",
    counts="if_derived",
    tier=Tier.UNFINISHED_START_UP,
    position=20,
)

# Not all ranks had joined at the store when the time ran out.
STORE_TIMEOUT = FailureEventType(
    name="store_timeout",
    patterns=(
        LinePattern(
            Source.STORE,
            "Timed out initializing process group in store based barrier on" + _HEAD_COUNT,
            cues=("store based barrier",),
        ),
        LinePattern(
            Source.STORE,
            r"Timed out after \d{1,9} seconds waiting for clients\. <joined>/<world> clients",
            cues=("timed out",),
        ),
    ),
    member_is_writer=True,
    fatal=True,
    cause="rendezvous",
    shows="wait",
    counts="if_derived",
    tier=Tier.FAILED_RENDEZVOUS,
    position=20,
)

# All ranks have joined.
STORE_PASSED = EventType(
    name="store_passed",
    patterns=(
        LinePattern(
            Source.STORE,
            r"Rank <member>: Completed store-based barrier[\s\S]{0,80}?with <world> nodes",
            cues=("store based barrier",),
        ),
        LinePattern(
            Source.STORE,
            r"All (?:distributed|DDP) processes registered\. Starting \D{0,20}<world>",
            cues=("processes registered",),
        ),
    ),
    shows_start_up_is_over=True,
    member_is_writer=True,
)

# Lightning says that a rank begins to initialise.
MEMBER_STARTED = FailureEventType(
    name="member_started",
    patterns=(
        LinePattern(
            Source.STORE,
            r"nitializing (?:distributed|ddp): GLOBAL_RANK: <rank>, MEMBER: \d{1,6}/<world>",
            cues=("Initializing distributed", "Initializing ddp"),
        ),
    ),
    of_start_up=True,
    cause="rendezvous",
    shows="wait",
    counts="if_derived",
    tier=Tier.UNFINISHED_START_UP,
    position=50,
    words=Words(
        summary=(
            '{{ ranks | capfirst or "A rank" }} of {{ event.world }} began to initialise, and the log shows no others.'
        ),
        next_steps=[
            SAME_JOB,
            ("Under Slurm, --ntasks-per-node must equal the devices of a node, and the command must start with srun."),
        ],
    ),
)

# A rank timed out while connecting to the store.
CONNECT_TIMEOUT = FailureEventType(
    name="connect_timeout",
    patterns=(
        LinePattern(
            Source.STORE,
            rf"The client socket has timed out after \w{{1,20}} while[^(]{{0,40}}{_ADDRESS}",
            cues=("timed out",),
        ),
    ),
    fatal=True,
    noise_at_exit=True,
    cause="rendezvous",
    shows="wait",
    counts="if_derived",
    tier=Tier.FAILED_RENDEZVOUS,
    position=30,
)

# A rank gave up connecting to the store.
CONNECT_FAILED = FailureEventType(
    name="connect_failed",
    patterns=(
        LinePattern(
            Source.STORE,
            rf"The client socket has failed to connect to any network address of {_ADDRESS}",
            cues=("socket has",),
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="rendezvous",
    shows="end",
    counts="if_derived",
    tier=Tier.FAILED_RENDEZVOUS,
    position=40,
)

# One attempt to connect to the store failed. Error 97, an unsupported address family, is harmless.
CONNECT_RETRY = FailureEventType(
    name="connect_retry",
    patterns=(
        LinePattern(
            Source.STORE,
            r"The client socket has failed to connect to \[?(?P<address>[\w.:-]{1,253}?)\]?:<port>"
            r" \((?:errno|system error): (?!97\b)\d{1,5} - (?P<reason>[^)]{1,80})\)",
            cues=("socket has",),
        ),
    ),
    of_start_up=True,
    noise_at_exit=True,
    cause="rendezvous",
    shows="wait",
    counts="if_derived",
    tier=Tier.UNFINISHED_START_UP,
    position=40,
)

# The store's host name does not resolve.
NAME_UNKNOWN = EventType(
    name="name_unknown",
    patterns=(
        LinePattern(
            Source.STORE,
            rf"network addresses of {_ADDRESS} cannot be retrieved \(gai error: (?P<reason>[^)]{{1,80}})",
            cues=("gai error",),
        ),
    ),
    of_start_up=True,
    only_at_the_end=True,
    noted_if_cancelled=True,
)

# Gloo's ranks met at the store, and cannot connect to each other.
MESH_FAILED = FailureEventType(
    name="mesh_failed",
    patterns=(LinePattern(Source.GLOO, r"Gloo connectFullMesh failed", cues=("connectFullMesh",)),),
    cause="rendezvous",
    shows="end",
    counts="always",
    tier=Tier.FAILED_RENDEZVOUS,
    position=50,
    words=Words(
        summary="Gloo's ranks met at the store but cannot connect to each other.",
        next_steps=["Name the interface that joins the nodes, as in GLOO_SOCKET_IFNAME=eth0, and check /etc/hosts."],
    ),
)

# A rank failed to get a key that another should have put in the store.
KEY_TIMEOUT = FailureEventType(
    name="key_timeout",
    patterns=(
        LinePattern(
            Source.STORE,
            r"retrieving ncclUniqueId from \[<root>\] via c10d key-value store(?P<how>[^\n]{0,160})",
            cues=("ncclUniqueId",),
        ),
        LinePattern(
            Source.STORE,
            r"(?:Error: (?:Socket Timeout|Wait timeout|connect\(\) timed out)|wait timeout after \d)",
            cues=("Socket Timeout", "wait timeout", "timed out"),
        ),
    ),
    survivable=True,
    cause="rendezvous",
    shows="wait",
    counts="if_derived",
    tier=Tier.FAILED_RENDEZVOUS,
    position=60,
    words=Words(
        summary=(
            '{{ ranks | capfirst or "A rank" }} waited at the store until its timeout for another, which had not '
            "come to make the group."
        ),
        next_steps=[TAKE_STACKS, "If one rank works alone at start-up, raise the timeout."],
    ),
)

# A rank lost its connection to the store.
STORE_GONE = FailureEventType(
    name="store_gone",
    patterns=(
        LinePattern(
            Source.STORE,
            r"Failed to check the .should dump. flag on TCPStore|(?:recvValue|sendBytes) failed",
            cues=("should dump", "recvValue", "sendBytes"),
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="rank_died",
    shows="end",
    counts="always",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=60,
    firm=False,
    words=Words(
        summary=(
            '{{ ranks | capfirst or "A rank" }} lost the store, so its host has ended: rank 0, or the first node\'s '
            "launcher."
        ),
        next_steps=["Read the end of the first node's log.", ALL_LOGS],
    ),
)

# The rendezvous of torchrun's agents failed.
AGENT_RENDEZVOUS = EventType(
    name="agent_rendezvous",
    patterns=(
        LinePattern(
            Source.STORE,
            r"Rendezvous(?P<how>Timeout|Connection|Closed)Error(?![(\w])",
            cues=("RendezvousError", "RendezvousTimeout", "RendezvousConnection", "RendezvousClosed"),
        ),
    ),
    survivable=True,
    noise_at_exit=True,
)

# The launchers of the nodes did not meet in time.
AGENTS_TIMEOUT = SignalType(
    name="agents_timeout",
    cause="rendezvous",
    shows="wait",
    tier=Tier.FAILED_RENDEZVOUS,
    position=70,
)

# The launchers lost their rendezvous endpoint.
AGENTS_LOST = SignalType(
    name="agents_lost",
    cause="rendezvous",
    shows="end",
    tier=Tier.FAILED_RENDEZVOUS,
    position=80,
)

# A rank died of an error at the rendezvous that no other signal describes.
JOIN_FAILED = SignalType(
    name="join_failed",
    cause="rendezvous",
    shows="end",
    tier=Tier.UNFINISHED_START_UP,
    position=10,
    words=Words(
        summary='{{ ranks | capfirst or "A rank" }} could not meet the others at the store: {{ error }}.',
        next_steps=[SAME_JOB, "Look in rank 0's log for an earlier error."],
    ),
)
