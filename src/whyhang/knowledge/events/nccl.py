"""NCCL's own lines (NCCL_DEBUG): its communicators, and what it cannot set up within a node."""

from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, SignalType, Source, Tier

_HARMLESS = r"libibverbs|[Pp]lugin|libnccl-|No device found|dlvsym|closed by localRank|NET/OFI|NUMA auto|Missing"
"""Warnings after which NCCL goes on."""


# One process's communicator. Its reader joins all its lines, and those of its calls, into one event.
COMM = EventType(
    name="comm",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"comm (?P<comm>0x[0-9a-f]{1,16}) rank <member> nr[a-z]{3,5} <size>(?: cudaDev \d{1,3}"
            r"(?: nvmlDev \d{1,3})?(?: busId (?P<bus>[0-9a-f]{1,12}))?"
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
            cues=("NCCL WARN",),
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="collective_mismatch",
    shows="end",
    counts="before_time_outs",
    tier=Tier.DETECTED_MISMATCH,
    position=40,
)

# Two ranks use one GPU.
NCCL_DUPLICATE = FailureEventType(
    name="nccl_duplicate",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"Duplicate GPU detected|Multiple [Rr]anks (?:detected|are) using the same GPU",
            cues=("Duplicate GPU", "NCCL WARN"),
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="rendezvous",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=20,
)

# Two processes claim one rank.
NCCL_RANK_TWICE = FailureEventType(
    name="nccl_rank_twice",
    patterns=(LinePattern(Source.NCCL, r"ranks has already checked in", cues=("NCCL WARN",)),),
    survivable=True,
    noise_at_exit=True,
    cause="rendezvous",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=30,
)

# NCCL cannot get shared memory.
NCCL_SHM = FailureEventType(
    name="nccl_shm",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"posix_fallocate failed|Error while creating shared memory segment|failed to extend /dev/shm",
            cues=("NCCL WARN",),
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=40,
)

# NCCL cannot attach to a peer's shared memory.
NCCL_SHM_MISSING = FailureEventType(
    name="nccl_shm_missing",
    patterns=(LinePattern(Source.NCCL, r"Error while attaching to shared memory segment", cues=("NCCL WARN",)),),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=50,
)

# NCCL cannot set up NVLink SHARP. It goes on without in 2.27.3 to 2.28.9 (`nvls.cc`).
NCCL_NVLS = FailureEventType(
    name="nccl_nvls",
    patterns=(LinePattern(Source.NCCL, r"Failed to bind NVLink SHARP", cues=("NCCL WARN",)),),
    survivable=True,
    noise_at_exit=True,
    also_at_info=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=60,
)

# The ranks cannot share GPU memory.
NCCL_IPC = FailureEventType(
    name="nccl_ipc",
    patterns=(
        LinePattern(
            Source.NCCL,
            r"(?:hip|cuda)Ipc(?:Get|Open)MemHandle failed|failed to open CUDA IPC handle",
            cues=("NCCL WARN",),
        ),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="transport",
    shows="end",
    counts="before_time_outs",
    tier=Tier.NCCL_WARNING,
    position=120,
)

# A CUDA call inside NCCL failed. NCCL ignores some such errors (`CUDACHECKIGNORE` in `checks.h`). As a signal, it
# stands for those that only a faulty GPU gives.
NCCL_CUDA = FailureEventType(
    name="nccl_cuda",
    patterns=(
        LinePattern(Source.NCCL, r"(?:Cuda|HIP) failure:? (?:\d{1,4} )?'(?P<reason>[^']{1,80})'", cues=("NCCL WARN",)),
        LinePattern(Source.NCCL, r"Failed to CUDA (?:[cm]alloc|host alloc)", cues=("NCCL WARN",)),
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
)

# A rank died of an error from NCCL that does not say where the fault lies.
NCCL_ERROR = SignalType(
    name="nccl_error",
    cause="transport",
    shows="end",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=10,
    firm=False,
)

# NCCL refused a call as invalid.
NCCL_MISUSED = SignalType(
    name="nccl_misused",
    cause="rank_died",
    shows="end",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=20,
    firm=False,
)

# RCCL warns of a setting without which it can hang.
RCCL_SETTING = FailureEventType(
    name="rccl_setting",
    patterns=(LinePattern(Source.NCCL, r'Missing "(?P<setting>iommu=pt|HSA_\w{1,40}=1)"', cues=("NCCL WARN",)),),
    cause="unknown",
    shows="nothing",
    counts="if_derived",
    tier=Tier.HINT,
    position=50,
    firm=False,
)
