"""NCCL's own lines (NCCL_DEBUG): its communicators, and what it cannot set up within a node."""

from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.events.fragments import MISMATCH_WORDS, NCCL_WARNING_CUES
from whyhang.knowledge.next_steps import TAKE_STACKS
from whyhang.knowledge.words import Words

_HARMLESS = r"libibverbs|[Pp]lugin|libnccl-|No device found|dlvsym|closed by localRank|NET/OFI|NUMA auto|Missing"
"""Warnings after which NCCL goes on."""


# One process's communicator. Its reader joins all its lines, and those of its calls, into one event.
COMM = EventType(
    name="comm",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"comm (?P<comm>0x[0-9a-f]{1,16}) rank <member> nr[a-z]{3,5} <size>(?: cudaDev \d{1,3}"
            r"(?: nvmlDev (?P<gpu>\d{1,3}))?(?: busId (?P<bus>[0-9a-f]{1,12}))?"
            r"(?:(?:[^-]|-\d){0,120}?commId (?P<id>0x[0-9a-f]{1,16}))?(?:[^-]|-\d){0,160}"
            r"- (?P<state>Init START|Init COMPLETE|Destroy COMPLETE|Abort COMPLETE))?",
            cues=("rank nranks", "Init COMPLETE"),
        ),
    ),
    added_fields=("from_start", "issued", "recent", "counted"),
    shows_gpu_use=True,
    of_a_process=True,
    size_is_of_a_communicator=True,
)

# NCCL has chosen a transport or an interface.
LINK = EventType(
    name="link",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"via (?P<via>P2P|SHM|direct shared memory|NET/IB|NET/Socket)",
            cues=("via P2P/IPC", "via P2P/CUMEM", "via P2P/direct", "via SHM", "via direct", "via NET"),
        ),
        LinePattern(
            Source.NCCL,
            r"INFO (?:Bootstrap|NET/Socket|NET) : Using",
            cues=("Bootstrap Using", "Socket Using", "NET Using"),
        ),
    ),
    shows_gpu_use=True,
    outlasts_restart=True,
    same_on_every_rank=True,
)

# NCCL's or RCCL's version.
VERSION = EventType(
    name="version",
    patterns=(
        LinePattern(Source.NCCL, r"[NR]CCL version (?:: )?(?P<nccl>\d{1,2}\.\d{1,3}\.\d{1,3})", cues=("CCL version",)),
    ),
    shows_gpu_use=True,
    outlasts_restart=True,
    same_on_every_rank=True,
)

# Any warning that is not known to be harmless.
NCCL_WARNING = EventType(
    name="nccl_warning",
    patterns=(LinePattern(Source.NCCL, rf"NCCL WARN(?![^\n]{{0,80}}(?:{_HARMLESS}))", cues=("NCCL WARN",)),),
    survivable=True,
    noise_at_exit=True,
)

# NCCL's latest warning, as torch repeats it. The pattern finds the heading, and its reader the line below.
NCCL_LAST = EventType(
    name="nccl_last",
    patterns=(LinePattern(Source.NCCL, r"Last error:", cues=("Last error", "ncclSystemError")),),
    added_fields=("reason",),
    survivable=True,
    noise_at_exit=True,
)

# NCCL found that the ranks' calls differ.
NCCL_MISMATCH = FailureEventType(
    name="nccl_mismatch",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"Mismatched collective detected|collective mismatch error|[Mm]essage truncated : rec",
            cues=NCCL_WARNING_CUES,
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="collective_mismatch",
    shows="end",
    counts="before_time_outs",
    tier=Tier.DETECTED_MISMATCH,
    position=40,
    words=MISMATCH_WORDS,
)

# Two ranks use one GPU.
NCCL_DUPLICATE = FailureEventType(
    name="nccl_duplicate",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"Duplicate GPU detected|Multiple [Rr]anks (?:detected|are) using the same GPU",
            cues=("Duplicate GPU", *NCCL_WARNING_CUES),
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="rendezvous",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=20,
    words=Words(
        summary="Two ranks use the same GPU.",
        next_steps=[
            ("Call torch.cuda.set_device(local_rank) before the first collective, and start no more ranks than GPUs.")
        ],
    ),
)

# Two processes claim one rank.
NCCL_RANK_TWICE = FailureEventType(
    name="nccl_rank_twice",
    patterns=(LinePattern(Source.NCCL, r"ranks has already checked in", cues=NCCL_WARNING_CUES),),
    survivable=True,
    noise_at_exit=True,
    cause="rendezvous",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=30,
    words=Words(
        summary="Two processes claim the same rank.",
        next_steps=[
            "Give each node its own node rank, and start each rank once: by srun or by a launcher, not by both."
        ],
    ),
)

# NCCL cannot get shared memory.
NCCL_SHM = FailureEventType(
    name="nccl_shm",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"posix_fallocate failed|Error while creating shared memory segment|failed to extend /dev/shm",
            cues=NCCL_WARNING_CUES,
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=40,
    words=Words(
        summary="NCCL cannot get shared memory: /dev/shm is too small or full.",
        next_steps=[
            "Give the container more: --shm-size=1g or --ipc=host; in Kubernetes, a Memory emptyDir at /dev/shm.",
            "NCCL_SHM_DISABLE=1 avoids it, at some cost in speed.",
        ],
    ),
)

# NCCL cannot attach to a peer's shared memory.
NCCL_SHM_MISSING = FailureEventType(
    name="nccl_shm_missing",
    patterns=(LinePattern(Source.NCCL, r"Error while attaching to shared memory segment", cues=NCCL_WARNING_CUES),),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=50,
    words=Words(
        summary="NCCL cannot attach to a peer's shared memory: the segment is not in /dev/shm.",
        next_steps=[
            "Let the ranks of a node share one /dev/shm (--ipc=host), and set RemoveIPC=no in logind.conf.",
            "Check that the peer was still alive. NCCL_SHM_DISABLE=1 avoids shared memory, at some cost in speed.",
        ],
    ),
)

# NCCL cannot set up NVLink SHARP. It goes on without in 2.27.3 to 2.28.9 (`nvls.cc`).
NCCL_NVLS = FailureEventType(
    name="nccl_nvls",
    patterns=(LinePattern(Source.NCCL, r"Failed to bind NVLink SHARP", cues=NCCL_WARNING_CUES),),
    survivable=True,
    noise_at_exit=True,
    also_at_info=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=60,
    words=Words(
        summary="NCCL cannot set up NVLink SHARP (NVLS), which points at the Fabric Manager or the NVSwitches.",
        next_steps=["NCCL_NVLS_ENABLE=0 runs without it. Have the node's Fabric Manager checked and restarted."],
    ),
)

# The ranks cannot share GPU memory.
NCCL_IPC = FailureEventType(
    name="nccl_ipc",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"(?:hip|cuda)Ipc(?:Get|Open)MemHandle failed|failed to open CUDA IPC handle",
            cues=NCCL_WARNING_CUES,
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=120,
    words=Words(
        summary="The ranks cannot share GPU memory with each other (IPC).",
        next_steps=[
            ("Run the ranks of a node in one container, with --ipc=host. On ROCm, try HSA_ENABLE_IPC_MODE_LEGACY=0.")
        ],
    ),
)

# A CUDA call inside NCCL failed. NCCL ignores some such errors (`CUDACHECKIGNORE` in `checks.h`). As a signal, it
# stands for those that only a faulty GPU gives.
NCCL_CUDA = FailureEventType(
    name="nccl_cuda",
    patterns=(
        LinePattern(
            Source.NCCL, r"(?:Cuda|HIP) failure:? (?:\d{1,4} )?'(?P<reason>[^']{1,80})'", cues=NCCL_WARNING_CUES
        ),
        LinePattern(Source.NCCL, r"Failed to CUDA (?:[cm]alloc|host alloc)", cues=NCCL_WARNING_CUES),
    ),
    added_fields=("message",),
    survivable=True,
    noise_at_exit=True,
    also_at_info=True,
    cause="gpu_fault",
    shows="end",
    counts="if_derived",
    tier=Tier.CUDA_FAILURE_IN_NCCL,
    position=10,
    firm=False,
    words=Words(summary="A CUDA call inside NCCL failed: {{ event.reason }}."),
)

# A CUDA call inside NCCL failed for a reason that a program can bring about.
NCCL_CUDA_BUG = SignalType(
    name="nccl_cuda_bug",
    cause="rank_died",
    shows="end",
    tier=Tier.CUDA_FAILURE_IN_NCCL,
    position=20,
)

# A CUDA call inside NCCL failed for lack of peer-to-peer access.
NCCL_PEER = SignalType(
    name="nccl_peer",
    cause="transport",
    shows="end",
    tier=Tier.NCCL_WARNING,
    position=130,
    quotes=(NCCL_CUDA,),
    words=Words(
        summary="NCCL cannot use peer-to-peer (P2P) access between two GPUs: {{ event.reason }}.",
        next_steps=["NCCL_P2P_DISABLE=1 runs without it."],
    ),
)

# A rank died of an error from NCCL that does not say where the fault lies.
NCCL_ERROR = SignalType(
    name="nccl_error",
    cause="transport",
    shows="end",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=10,
    firm=False,
    words=Words(
        summary='{{ ranks | capfirst or "A rank" }} got an error from NCCL, which does not say where the fault lies.',
        next_steps=["Rerun with NCCL_DEBUG=INFO: its WARN lines say which call failed."],
    ),
)

# NCCL refused a call as invalid.
NCCL_MISUSED = SignalType(
    name="nccl_misused",
    cause="rank_died",
    shows="end",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=20,
    firm=False,
    words=Words(
        summary='NCCL refused a call of {{ ranks or "a rank" }} as invalid, which is the program\'s fault.',
        next_steps=[
            ("Give each rank a GPU of its own, with torch.cuda.set_device(local_rank), before the first collective."),
            "Rerun with NCCL_DEBUG=WARN, which says what was invalid.",
        ],
    ),
)

# RCCL warns of a setting without which it can hang.
RCCL_SETTING = FailureEventType(
    name="rccl_setting",
    patterns=(LinePattern(Source.NCCL, r'Missing "(?P<setting>iommu=pt|HSA_\w{1,40}=1)"', cues=NCCL_WARNING_CUES),),
    cause="unknown",
    shows="nothing",
    counts="if_derived",
    tier=Tier.HINT,
    position=50,
    firm=False,
    words=Words(
        summary="RCCL warns that {{ event.setting }} is not set, without which it can hang.",
        next_steps=["Set {{ event.setting }}.", TAKE_STACKS],
    ),
)
