"""What people paste about the host: dmesg, ps and collect_env."""

from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.next_steps import TAKE_STACKS
from whyhang.knowledge.words import Words

# The kernel's OOM killer ended a process.
KERNEL_OOM = EventType(
    name="kernel_oom",
    patterns=(
        LinePattern(
            Source.KERNEL,
            r"ut of memory: Kill(?:ed)? process <pid>[^(]{0,20}\((?P<name>[^)]{1,40})\)",
            cues=("Out of memory",),
        ),
    ),
    about_others=True,
)

# A file server has stopped answering, or `answers` again.
MOUNT = EventType(
    name="mount",
    patterns=(
        LinePattern(
            Source.KERNEL,
            r"nfs: server (?P<server>[\w.:-]{1,253}) (?:not responding|(?P<answers>OK))",
            cues=("nfs: server",),
        ),
        LinePattern(Source.KERNEL, r"This client was evicted by (?P<server>[\w.-]{1,80})", cues=("was evicted by",)),
    ),
)

# The last word of a file server is that it does not answer.
MOUNT_SILENT = SignalType(
    name="mount_silent",
    cause="blocked_io",
    shows="wait",
    tier=Tier.HOST_TROUBLE,
    position=20,
    firm=False,
    quotes=(MOUNT,),
    words=Words(
        summary=(
            'The file server {{ event.server }} stopped answering {{ hosts or "this host" }}, so whatever uses it '
            "waits."
        ),
        next_steps=[
            "Check the mount with `ls` on that node, and that the time of this line falls within the job.",
            "Copy the data to a local disk.",
        ],
    ),
)

# The kernel says that a task has long been in uninterruptible sleep.
BLOCKED_TASK = FailureEventType(
    name="blocked_task",
    patterns=(
        LinePattern(
            Source.KERNEL,
            r"task (?P<name>[\w:./-]{1,40}):<pid> blocked for more than <seconds> seconds",
            cues=("blocked for more",),
        ),
    ),
    about_others=True,
    cause="blocked_io",
    shows="wait",
    counts="if_derived",
    tier=Tier.PROCESS_STATE,
    position=30,
    firm=False,
)

# A Python process that ps shows in state D, T or Z.
PS = EventType(
    name="ps",
    patterns=(
        LinePattern(
            Source.KERNEL,
            r"\s<pid>\s{1,9}(?:\d{1,4}(?:\.\d)?\s{1,9}\d{1,3}\.\d\s{1,9}\d{1,12}\s{1,9}\d{1,12}\s{1,9})?(?:\?|pts/\d{1,4})"
            r"\s{1,12}(?P<state>[DTZ])[<NLsl+]{0,5}\s[^\n]{0,80}?(?:python|pt_main_thread|pt_data_worker)",
            cues=("%CPU %MEM", "PID TTY STAT"),
        ),
    ),
    about_others=True,
)

# A process is in state T.
SUSPENDED = SignalType(
    name="suspended",
    cause="rank_stopped",
    shows="wait",
    tier=Tier.PROCESS_STATE,
    position=20,
    quotes=(PS,),
    words=Words(
        summary="Process {{ event.pid }} is suspended (state T).",
        next_steps=["Resume it with `kill -CONT {{ event.pid }}`."],
    ),
)

# A process is in state D.
IN_KERNEL = SignalType(
    name="in_kernel",
    cause="blocked_io",
    shows="nothing",
    tier=Tier.PROCESS_STATE,
    position=40,
    firm=False,
    quotes=(PS,),
    words=Words(
        summary=(
            "Process {{ event.pid }} is blocked inside the kernel (state D): on a file system, a mount or the GPU "
            "driver."
        ),
        next_steps=["`sudo cat /proc/{{ event.pid }}/stack`, or the call trace in dmesg, says which.", TAKE_STACKS],
    ),
)

# A process is in state Z.
DEFUNCT = SignalType(
    name="defunct",
    cause="rank_died",
    shows="nothing",
    tier=Tier.PROCESS_STATE,
    position=50,
    firm=False,
    quotes=(PS,),
    words=Words(
        summary="Process {{ event.pid }} has exited (defunct), and its parent has not noticed.",
        next_steps=[TAKE_STACKS],
    ),
)

# A version or a model of GPU, from nvidia-smi or collect_env.
FACT = EventType(
    name="fact",
    patterns=(
        LinePattern(Source.INVENTORY, r"Driver Version: (?P<driver>\d{3}\.[\d.]{1,9})", cues=("NVIDIA-SMI",)),
        LinePattern(
            Source.INVENTORY, r"Nvidia driver version: (?P<driver>\d{3}\.[\d.]{1,9})", cues=("PyTorch version",)
        ),
        LinePattern(
            Source.INVENTORY, r"PyTorch version: (?P<torch>\d{1,2}\.\d{1,3}\.\d{1,3})", cues=("PyTorch version",)
        ),
        LinePattern(
            Source.INVENTORY, r"CUDA used to build PyTorch: (?P<cuda>\d{1,2}\.\d{1,2})", cues=("PyTorch version",)
        ),
        LinePattern(Source.INVENTORY, r"Python version: (?P<python>\d\.\d{1,2})", cues=("PyTorch version",)),
        LinePattern(
            Source.INVENTORY,
            r"GPU 0: (?P<gpu>(?:NVIDIA|GeForce|Tesla)[\w\x20-]{1,40}?)(?= GPU \d| Nvidia|\n)",
            cues=("PyTorch version",),
        ),
    ),
    outlasts_restart=True,
)
