"""The errors and crashes of the job's own processes. `knowledge/reasons.py` says which signal a message is."""

from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.events.fragments import CUDA_REPORTS_LATE, NCCL2_TAG, WATCHDOG_ENDED, WATCHDOG_TAG
from whyhang.knowledge.next_steps import ALL_LOGS, LOOK_AGAIN, NO_WORKERS, RERUN, SKIP_TOGETHER
from whyhang.knowledge.words import Words

LOADER_DIED_MESSAGE = r"DataLoader worker \(pid(?:\(s\))? \d{1,9}[^)]{0,200}\) (?:is killed|exited unexpectedly)"
_CUDA_ERROR = r"(?:CUDA|HIP) error: (?!out of)(?P<reason>[\w\x20-]{1,80})"
_LAST_WORDS = {
    r"error: (?:unrecognized arguments|the following arguments are required|argument -|ambiguous option)": (
        "unrecognized arguments",
        "arguments are required",
        "error: argument",
        "ambiguous option",
    ),
    r"Error: No such option": ("No such option",),
    r"python[\d.]{0,5}: (?:No module named|can't open file)": ("No module named", "can't open file"),
    r"error while loading shared libraries": ("shared libraries",),
    r"symbol lookup error": ("symbol lookup",),
    r"Could not load library libcudnn": ("not load library",),
    r"Assertion [`'][^\n]{1,300}?[`'] failed": ("Assertion",),
    r"Memory access fault by GPU": ("fault by GPU",),
    r"HW Exception by GPU": ("Exception by GPU",),
    r"HSA_STATUS_ERROR_(?:MEMORY|EXCEPTION|ILLEGAL|OUT_OF_RESOURCES)": ("HSA_STATUS_ERROR",),
    r"Unexpected (?:bus error|segmentation fault) encountered in worker": ("encountered in worker",),
    r"double free or corruption": ("double free",),
    r"(?:free|malloc|munmap_chunk)\(\): (?:invalid|double|corrupted|unaligned|memory corr)": (
        "free(): invalid",
        "malloc():",
        "munmap_chunk",
    ),
    r"corrupted (?:size vs|double-linked)": ("corrupted size", "corrupted double"),
    r"libgomp: Thread creation failed": ("creation failed",),
    r"OMP: Error #": ("OMP: Error",),
    r"LLVM ERROR:": ("LLVM ERROR",),
    r"involving a call to the fork\(\)": ("involving a call",),
}
"""How the last words of a process begin, each with its cues."""


# An exception. Most are read from tracebacks, by `readers/logs/tracebacks.py`.
ERROR = EventType(
    name="error",
    patterns=(
        LinePattern(
            Source.NCCL2_WATCHDOG,
            rf"{NCCL2_TAG}(?P<message>(?:nccl hit a|A)sync error on rank \d{{1,6}}:[^\n]{{0,200}})",
            cues=("async error",),
        ),
    ),
    added_fields=(
        "type",
        "whole",
        "because",
        "uncaught",
        "child",
        "thread",
        "asyncio",
        "ignored",
        "host",
        "index",
        "rank",
    ),
    of_a_process=True,
    member_is_writer=True,
    survivable=True,
    outlived_by_any_bar=True,
    noise_at_exit=True,
    ends_a_rank=True,
    count_repeats=True,
)

# A traceback that ends before its last line. `last` marks one with which its file ends.
CUT_OFF = FailureEventType(
    name="cut_off",
    added_fields=("last", "uncaught", "chained", "thread", "asyncio", "host", "index", "rank"),
    survivable=True,
    noise_at_exit=True,
    cause="rank_died",
    shows="end",
    counts="if_derived",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=70,
    firm=False,
    words=Words(
        summary=(
            "A traceback{% if ranks %} of {{ ranks }}{% endif %}"
            " is cut off before its last line, which gives the reason."
        ),
        next_steps=[ALL_LOGS],
    ),
)

# What a dying process prints in place of a traceback, or before one.
LAST_WORDS = EventType(
    name="last_words",
    patterns=tuple(
        LinePattern(Source.DYING_PROCESS, rf"(?P<message>{start}[^\n]{{0,200}})", cues)
        for start, cues in _LAST_WORDS.items()
    ),
    added_fields=("type",),
    survivable=True,
    noise_at_exit=True,
)

# A process crashed in native code. faulthandler's heading gives one too.
CRASH = FailureEventType(
    name="crash",
    patterns=(
        LinePattern(
            Source.STACK_DUMP,
            r"Caught signal (?:4|7|8|11) \(|\*\*\* SIG(?:SEGV|BUS|ILL|FPE) received|Segfault encountered",
            cues=("Caught signal", "received at time", "Segfault encountered"),
        ),
    ),
    added_fields=("crash",),
    fatal=True,
    cause="rank_died",
    shows="end",
    counts="if_derived",
    tier=Tier.DEATH,
    position=40,
    words=Words(
        summary='{{ ranks | capfirst or "A process" }} crashed in native code.',
        next_steps=["Start from the library at the top of the stack that follows that line."],
    ),
)

# A DataLoader's worker died.
LOADER_DIED = FailureEventType(
    name="loader_died",
    patterns=(
        LinePattern(Source.JOB, rf"(?P<message>{LOADER_DIED_MESSAGE}[^\n]{{0,200}})", cues=("DataLoader worker",)),
    ),
    survivable=True,
    noise_at_exit=True,
    cause="dataloader",
    shows="end",
    counts="if_derived",
    tier=Tier.LOADER_FAILURE,
    position=10,
    words=Words(
        next_steps=[
            NO_WORKERS,
            "Workers are mostly killed for memory: lower num_workers, and check `df -h /dev/shm` and `dmesg`.",
        ]
    ),
)

# A DataLoader's worker did not deliver in time.
LOADER_TIMEOUT = FailureEventType(
    name="loader_timeout",
    patterns=(LinePattern(Source.JOB, r"(?P<message>DataLoader timed out after)", cues=("timed out",)),),
    survivable=True,
    noise_at_exit=True,
    cause="dataloader",
    shows="wait",
    counts="if_derived",
    tier=Tier.LOADER_FAILURE,
    position=20,
    words=Words(next_steps=[NO_WORKERS]),
)

# An error of CUDA or HIP. As a signal, it stands for those that no program can bring about.
CUDA_ERROR = FailureEventType(
    name="cuda_error",
    patterns=(
        LinePattern(
            Source.WATCHDOG,
            rf"{WATCHDOG_TAG}{WATCHDOG_ENDED} with exception: (?P<message>{_CUDA_ERROR})",
            cues=("watchdog",),
        ),
        LinePattern(Source.JOB, rf"(?P<message>{_CUDA_ERROR})", cues=("CUDA error", "HIP error")),
    ),
    member_is_writer=True,
    survivable=True,
    noise_at_exit=True,
    cause="gpu_fault",
    shows="end",
    counts="if_derived",
    tier=Tier.OWN_ERROR,
    position=10,
    words=Words(
        next_steps=[
            CUDA_REPORTS_LATE,
            "Look for Xid lines in `dmesg -T`. If it is always the same GPU, suspect that GPU.",
        ]
    ),
)

# A rank died of an error of CUDA or HIP that the program or its installation can cause.
CUDA_BUG = SignalType(
    name="cuda_bug",
    cause="rank_died",
    shows="end",
    tier=Tier.OWN_ERROR,
    position=20,
    words=Words(next_steps=[CUDA_REPORTS_LATE]),
)

# A process ran out of memory.
OUT_OF_MEMORY = FailureEventType(
    name="out_of_memory",
    patterns=(
        LinePattern(
            Source.JOB,
            r"(?P<message>(?:CUDA|HIP) (?:error: )?out of memory|[Rr]an out of memory)",
            cues=("out of memory",),
        ),
    ),
    shows_gpu_use=True,
    of_a_process=True,
    survivable=True,
    outlived_by_any_bar=True,
    cause="rank_died",
    shows="end",
    counts="if_derived",
    tier=Tier.OWN_ERROR,
    position=30,
    words=Words(next_steps=["Use less memory at that line: a smaller batch, or a cap on the longest input."]),
)

# The driver refused memory to torch's allocator, which may then free its cache and succeed.
ALLOCATION_FAILED = EventType(
    name="allocation_failed",
    patterns=(
        LinePattern(
            Source.JOB,
            r"memory (?:allocation|mapping) failed with OOM on device \d{1,3} while trying to (?:allocate|map) <bytes>",
            cues=("failed with OOM",),
        ),
    ),
    warns_in_passing=True,
    outlived_by_any_bar=True,
    count_repeats=True,
    words=Words(
        summary=(
            '{{ ranks | capfirst }} also ran out of memory on {{ ranks | by_count("its GPU", "their GPUs") }}, which '
            "may be harmless: torch frees its cache and tries again."
        ),
        next_steps=["Check whether the job catches an out-of-memory error and skips the step on that rank alone."],
    ),
)

# DDP raised an error because some parameters got no gradient.
UNUSED_PARAMETERS = SignalType(
    name="unused_parameters",
    cause="rank_died",
    shows="end",
    tier=Tier.OWN_ERROR,
    position=40,
    words=Words(
        next_steps=[
            ("Some parameters got no gradient: use them all in the loss, or pass find_unused_parameters=True to DDP.")
        ]
    ),
)

# A rank died of any other error of its own.
DIED = SignalType(
    name="died",
    cause="rank_died",
    shows="end",
    tier=Tier.OWN_ERROR,
    position=50,
    words=Words(
        next_steps=[
            "Fix that error{% if has_ranks %}; what the other ranks and the launcher print follows from it{% endif %}."
        ]
    ),
)

# A traceback breaks off before its last line, and then the other ranks time out.
DIED_UNTOLD = SignalType(
    name="died_untold",
    cause="rank_died",
    shows="end",
    tier=Tier.OWN_ERROR,
    position=60,
    firm=False,
    words=Words(
        summary=(
            '{{ ranks | capfirst or "A process" }} raised an error before {{ others or "the others" }} timed out, '
            "probably waiting for it. Its traceback breaks off before the line that gives the reason."
        ),
        evidence="It was raised at or below {{ stack }}.",
        next_steps=[
            "Look for the rest of that traceback after the timeout's lines, or in that rank's own log.",
            RERUN,
        ],
    ),
)

# A rank caught an error, and the others timed out.
CAUGHT = SignalType(
    name="caught",
    cause="swallowed_exception",
    shows="end",
    tier=Tier.CAUGHT_ERROR,
    position=10,
    words=Words(
        summary=(
            'and carried on while {{ ranks or "the others" }} timed out waiting.'
            "{% if others %} {{ others | capfirst }} alone reports no timeout, so it was probably that "
            "one.{% endif %}"
        ),
        next_steps=[SKIP_TOGETHER],
    ),
)

# A child process, a thread or an asyncio task died of an error, and nothing shows what became of the job.
DIED_BESIDE = SignalType(
    name="died_beside",
    cause="swallowed_exception",
    shows="nothing",
    tier=Tier.CAUGHT_ERROR,
    position=30,
    firm=False,
    words=Words(
        summary=(
            "{% if event.asyncio %}An asyncio task{% elif event.thread %}Thread {{ event.thread }}"
            "{% else %}A child process{% endif %}{% if ranks %} of {{ ranks }}{% endif %} died of {{ error }}. That "
            "does not end the job, and no progress follows: whatever needs its result may be waiting for ever."
        ),
        evidence="{% if stack %}It was raised at {{ stack }}.{% endif %}",
        next_steps=["Fix that error, and have what waits for the result raise it, or time out.", *LOOK_AGAIN],
    ),
    quotes=(ERROR,),
)

# A rank caught an error, and no progress follows.
CAUGHT_LAST = SignalType(
    name="caught_last",
    cause="swallowed_exception",
    shows="nothing",
    tier=Tier.CAUGHT_ERROR,
    position=20,
    firm=False,
    words=Words(
        summary="and no progress follows. If it skipped a step alone, the others wait for it.", next_steps=[RERUN]
    ),
)
