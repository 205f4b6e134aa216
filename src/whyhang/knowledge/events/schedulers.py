"""What Slurm, LSF, PBS and Kubernetes do to a job and its nodes."""

from whyhang.knowledge.events import FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.events.fragments import CHECK_HOST_MEMORY, HOST
from whyhang.knowledge.next_steps import LOOK_AGAIN, TAKE_STACKS
from whyhang.knowledge.words import Words

_CANCELLED = "The scheduler cancelled the job{% if event.why %} ({{ event.why | lower }}){% endif %}"

# The scheduler cancelled the job. As a signal, it stands for a log that does not say if the job still advanced.
CANCELLED = FailureEventType(
    name="cancelled",
    patterns=(
        LinePattern(
            Source.LAUNCHER,
            r"CANCELLED AT (?P<time>[\dT:-]{19})(?:\.\d{1,6})?"
            r"(?: DUE TO (?P<why>TIME LIMIT|NODE FAILURE|PREEMPTION|JOB REQUEUE|TASK FAILURE))?",
            cues=("CANCELLED AT", "slurmstepd"),
        ),
        LinePattern(Source.LAUNCHER, r"TERM_RUNLIMIT|job killed: walltime", cues=("TERM_RUNLIMIT", "job killed")),
    ),
    fatal=True,
    cause="unknown",
    shows="nothing",
    counts="if_derived",
    tier=Tier.ENDED_FROM_OUTSIDE,
    position=40,
    firm=False,
    words=Words(
        summary=(_CANCELLED + ", and the log does not say whether it was still advancing."), next_steps=LOOK_AGAIN
    ),
)

# The job was cancelled soon after its last progress.
CANCELLED_AT_WORK = SignalType(
    name="cancelled_at_work",
    cause="unknown",
    shows="end",
    tier=Tier.ENDED_FROM_OUTSIDE,
    position=10,
    quotes=(CANCELLED,),
    words=Words(
        summary=(
            _CANCELLED + " while it was still advancing, {{ number | duration }} after its last progress: no hang."
        ),
        next_steps=["Resume from the last checkpoint."],
    ),
)

# The job was cancelled long after its last progress.
CANCELLED_WHEN_QUIET = SignalType(
    name="cancelled_when_quiet",
    cause="unknown",
    shows="wait",
    tier=Tier.ENDED_FROM_OUTSIDE,
    position=30,
    firm=False,
    quotes=(CANCELLED,),
    words=Words(
        summary=(_CANCELLED + ", {{ number | duration }} after its last progress if both clocks are in one time zone."),
        next_steps=LOOK_AGAIN,
    ),
)

# The job was cancelled or interrupted after its training had ended.
NEVER_ENDED = SignalType(
    name="never_ended",
    cause="exit_hang",
    shows="wait",
    tier=Tier.PROCESS_STATE,
    position=10,
    firm=False,
    words=Words(
        summary="Training ended, and the job was still there when it was stopped. Something kept it from exiting.",
        next_steps=[
            TAKE_STACKS,
            "Call destroy_process_group() on every rank, and stop threads and loader workers before the end.",
        ],
    ),
)

# Slurm cancelled a step because one of its tasks had failed.
TASK_FAILED = SignalType(
    name="task_failed",
    cause="rank_died",
    shows="end",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=80,
    firm=False,
    words=Words(
        summary="Slurm ended the job because one of its tasks failed. The log does not say which, or why.",
        next_steps=["Read the end of each task's log. `sacct -j JOB` has the exit code."],
    ),
)

# The scheduler took the job's nodes away.
PREEMPTED = FailureEventType(
    name="preempted",
    patterns=(
        LinePattern(
            Source.LAUNCHER,
            r"this job is preempted|TERM_PREEMPT|DUE TO (?P<slurm>PREEMPTION|JOB REQUEUE)",
            cues=("preempted", "TERM_PREEMPT", "CANCELLED AT"),
        ),
        LinePattern(Source.LAUNCHER, r"Handling auto-requeue signal|Requeued SLURM job", cues=("requeue",)),
    ),
    survivable=True,
    cause="unknown",
    shows="end",
    counts="if_derived",
    tier=Tier.PREEMPTION,
    position=10,
    words=Words(
        summary=(
            "The scheduler took the job's nodes away (it was preempted or requeued). That is no fault of the job, "
            "and the errors after it only follow from it."
        ),
        next_steps=["Resume from the last checkpoint; if it was requeued, it starts again by itself."],
    ),
)

# Slurm says that a node has failed.
NODE_FAILED = FailureEventType(
    name="node_failed",
    patterns=(LinePattern(Source.LAUNCHER, rf"Node failure on {HOST}|DUE TO NODE FAILURE", cues=("Node failure",)),),
    fatal=True,
    cause="rank_died",
    shows="end",
    counts="always",
    tier=Tier.DEATH,
    position=60,
    words=Words(
        summary=(
            "Slurm ended the job because {% if hosts %}node {{ hosts }}{% else %}one of its nodes{% endif %} failed."
        ),
        next_steps=["Resume from the last checkpoint, without that node (--exclude). `sinfo -R` says why it is down."],
    ),
)

# A node that whyhang heard from has fallen silent.
NODE_LOST = SignalType(
    name="node_lost",
    cause="rank_died",
    shows="end",
    tier=Tier.DEATH,
    position=50,
    words=Words(
        summary="Node {{ names }}, with {{ ranks }}, reported and then fell silent.",
        next_steps=[
            (
                "See whether {{ names }} is up and can reach the shared folder, and read its `dmesg`. If not, run "
                "without it."
            )
        ],
    ),
)

# A process was killed because its host or its container ran out of memory.
HOST_OOM = FailureEventType(
    name="host_oom",
    patterns=(
        LinePattern(Source.LAUNCHER, r"TERM_MEMLIMIT", cues=("TERM_MEMLIMIT",)),
        LinePattern(
            Source.LAUNCHER,
            r"Detected \d{1,6} oom[-_]kill event|OOMKilled|node running low on memory|due to memory pressure \(OOM",
            cues=("slurmstepd", "OOMKilled", "running low on memory", "memory pressure"),
        ),
    ),
    fatal=True,
    cause="rank_died",
    shows="end",
    counts="if_derived",
    tier=Tier.DEATH,
    position=30,
    words=Words(
        summary=(
            "The host ran out of memory, and the OOM killer ended a process with SIGKILL."
            "{% if others %} {{ others | capfirst }} alone reports no wait, so it was probably that one.{% endif %}"
        ),
        next_steps=CHECK_HOST_MEMORY,
    ),
)
