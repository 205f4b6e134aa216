"""What Ray, vLLM and SGLang say about their workers."""

from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, Source, Tier
from whyhang.knowledge.events.fragments import CHECK_HOST_MEMORY, END_OF_A_STATEMENT, RAY_JOB
from whyhang.knowledge.next_steps import LOOK_AGAIN, TAKE_STACKS
from whyhang.knowledge.words import Words

# A serving engine timed out waiting for a step.
ENGINE_STUCK = FailureEventType(
    name="engine_stuck",
    patterns=(
        LinePattern(Source.ENGINE, r"atchdog timeout \(self\.watchdog_timeout=<seconds>", cues=("watchdog timeout",)),
        LinePattern(Source.ENGINE, r"Engine iteration timed out", cues=("timed out",)),
        LinePattern(Source.ENGINE, r"RPC call to \w{1,60} timed out", cues=("timed out",)),
    ),
    shows_time_out=True,
    fatal=True,
    cause="unknown",
    shows="wait",
    counts="always",
    tier=Tier.TIME_OUT,
    position=40,
    firm=False,
    words=Words(
        summary=(
            "The serving engine timed out waiting for a step"
            "{% if event.seconds %} of {{ event.seconds }} s{% endif %}"
            " to end. Its workers are stuck or slow, and this does not say which."
        ),
        next_steps=[TAKE_STACKS, "If it was still compiling or loading, raise that timeout."],
    ),
)

# vLLM is waiting for its workers.
ENGINE_WAITS = FailureEventType(
    name="engine_waits",
    patterns=(
        LinePattern(Source.ENGINE, r"No available shared memory broadcast block found in", cues=("broadcast block",)),
    ),
    of_start_up=True,
    only_at_the_end=True,
    cause="unknown",
    shows="wait",
    counts="always",
    tier=Tier.ENGINE_WAIT,
    position=20,
    firm=False,
    words=Words(
        summary="vLLM is waiting for its workers. They are stuck, or still compiling or loading.",
        next_steps=[TAKE_STACKS],
    ),
)

# Ray is waiting for resources.
UNPLACED = FailureEventType(
    name="unplaced",
    patterns=(
        LinePattern(
            Source.ENGINE,
            r"No available node types can fulfill resource request|Waiting for creating a placement group",
            cues=("node types", "placement group"),
        ),
    ),
    of_start_up=True,
    only_at_the_end=True,
    cause="rendezvous",
    shows="wait",
    counts="always",
    tier=Tier.ENGINE_WAIT,
    position=10,
    firm=False,
    words=Words(
        summary="Ray is waiting for resources that the cluster does not have free.",
        next_steps=["Compare what `ray status` lists under Demands with what is free, and ask for fewer GPUs or CPUs."],
    ),
)

# A worker died without an error.
WORKER_LOST = FailureEventType(
    name="worker_lost",
    patterns=(
        LinePattern(Source.ENGINE, r"Worker proc VllmWorker-<rank> died unexpectedly", cues=("died unexpectedly",)),
        LinePattern(Source.ENGINE, r"Rank <rank> scheduler is dead", cues=("scheduler is dead",)),
        LinePattern(
            Source.ENGINE,
            r"A worker died or was killed while(?:[\s\S]{0,700}?Worker PID: <pid>)?",
            cues=("A worker died",),
        ),
    ),
    about_others=True,
    survivable=True,
    noise_at_exit=True,
    cause="rank_died",
    shows="end",
    counts="if_derived",
    tier=Tier.LOST_PEER,
    position=20,
    firm=False,
    words=Words(
        summary=(
            "{% if ranks %}{{ ranks | capfirst }}"
            "{% elif event.pid %}Worker {{ event.pid }}"
            "{% else %}A worker{% endif %}"
            " died without an error, as one does that is killed or crashes."
        ),
        next_steps=["Read that worker's own log.", *CHECK_HOST_MEMORY],
    ),
)

# The driver of a job that was submitted to Ray ended with an error, or was stopped. The words are Ray 2.61's.
RAY_JOB_ENDED = FailureEventType(
    name="ray_job_ended",
    patterns=(
        LinePattern(
            Source.ENGINE,
            rf"{RAY_JOB}(?:failed|(?P<stopped>was stopped)){END_OF_A_STATEMENT}",
            cues=("raysubmit", "Status message", "was stopped"),
        ),
    ),
    fatal=True,
    cause="unknown",
    shows="end",
    counts="always",
    tier=Tier.UNEXPLAINED_FAILURE,
    firm=False,
    words=Words(
        summary=(
            "Ray says that the job {% if event.stopped %}was stopped, as `ray job stop` does"
            "{% else %}failed{% endif %}, and the log does not say why."
        ),
        next_steps=["Read `ray job status ID`, and the workers' logs under /tmp/ray/session_latest/logs on each node."],
    ),
)

# Ray Train says which process is which rank.
RAY_MEMBER = EventType(
    name="ray_member",
    patterns=(
        LinePattern(Source.ENGINE, r"ip=(?P<host>[\w.:]{1,64}), pid=<pid>\) world_rank=<rank>", cues=("world_rank",)),
    ),
    about_others=True,
)

# Lines are missing, so a rank's silence proves nothing. Ray folds them, and so does a reader past its `limit`.
FOLDED = EventType(
    name="folded",
    patterns=(LinePattern(Source.JOB, r"\[repeated \d{1,9}x across cluster\]", cues=("across cluster",)),),
    added_fields=("limit",),
    words=Words(
        summary="That makes it a victim, and the log cannot say of whom.",
        next_steps=[
            (
                "{% if event.limit %}Only {{ event.limit }} such lines were read: pass fewer nodes' logs."
                "{% else %}Ray folded lines that differ only in their numbers, so silence proves nothing: set "
                "RAY_DEDUP_LOGS=0.{% endif %}"
            ),
            *LOOK_AGAIN,
        ],
    ),
)
