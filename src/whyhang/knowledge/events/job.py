"""The job's own progress and stacks, and how far a log gets that shows nothing wrong."""

from whyhang.knowledge.events import EventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.events.fragments import END_OF_A_STATEMENT, RAY_JOB
from whyhang.knowledge.next_steps import ALL_LOGS, LOOK_AGAIN, NO_P2P, RERUN, TAKE_STACKS
from whyhang.knowledge.words import Words

_LINKS = [TAKE_STACKS, NO_P2P, RERUN]
_CLOCK = r"\d{1,3}(?::\d\d){1,2}"

# A line of training. A `BAR` that speaks of training becomes one too. `aside` marks a count of evaluation or warm-up.
PROGRESS = EventType(
    name="progress",
    patterns=(
        LinePattern(Source.PROGRESS, r"""(?:loss|Loss)['"]? [:=]? (?P<loss>\d{1,9}\.\d{1,20})""", cues=()),
        LinePattern(
            Source.PROGRESS,
            r"(?<![\w/-])(?:[Ss]tep|global_step|[Ii]ter(?:ation)?|(?P<batch>[Bb]atch))[:=\s]\s{0,9}[\[(]?<step>"
            r"(?:\x20{0,9}(?:/|of\x20)\s{0,9}<steps>)?(?!\.?\d)",
            cues=(),
        ),
        LinePattern(
            Source.PROGRESS, r"(?<![\w-])[Ee]poch[:=\s]?\s{0,9}[\[(]?(?P<epoch>\d{1,6})(?:/<epochs>)?", cues=()
        ),
    ),
    added_fields=("done", "total", "elapsed", "left", "name", "aside"),
    outlasts_restart=True,
    routine=True,
)

# A progress bar of tqdm. `name` is its description, and `left` the time that it expects to need yet.
BAR = EventType(
    name="bar",
    patterns=(
        LinePattern(Source.PROGRESS, rf"\| <done>/<total> \[(?P<elapsed>{_CLOCK})<(?P<left>{_CLOCK})?", cues=()),
    ),
    added_fields=("name",),
    routine=True,
)

# The last count of a file's training falls short of the total that it states. `readers/logs/totals.py` finds it.
UNFINISHED = EventType(
    name="unfinished",
    added_fields=("unit", "count", "total"),
)

# The job, or its launcher, says that it has ended well. It is `certain` if a launcher or a trainer says so, or if the
# job says why it stops early. Otherwise it is `premature` where training is `UNFINISHED`.
FINISHED = EventType(
    name="finished",
    patterns=(
        LinePattern(
            Source.LAUNCHER,
            r"Process <pid> exits successfully|worker group successfully finished",
            cues=("exits successfully", "successfully finished"),
        ),
        # `ray job submit`, as of Ray 2.61. Its words are too common for a cue.
        LinePattern(Source.PROGRESS, rf"{RAY_JOB}(?P<certain>succeeded){END_OF_A_STATEMENT}", cues=()),
        LinePattern(
            Source.PROGRESS,
            r"(?i:(?:training|fine-?tuning|train|job|run)\s(?:has\s|is\s|was\s)?(?:successfully\s)?"
            r"(?:completed?|finished|done|ended)\b(?![\s:]{1,3}(?:for\s)?(?:epoch|step))"
            r"|(?:finished|done|completed|end\sof)\s(?:with\s)?training\b(?!\s(?:for\s|of\s)?(?:epoch|step))"
            r"|(?:total\s)?training\stime:?\s\d|all\sdone\b|\bepochs\scompleted\sin"
            r"|sav(?:ed|ing)\s(?:the\s)?final\s(?:model|checkpoint)|final\s(?:model|checkpoint)\s(?:is\s)?saved"
            r"|done\straining)"
            r"|(?P<certain>train_runtime|`Trainer\.fit` stopped|after training is done"
            r"|(?i:exited\swith\s(?:exit\s)?code\s0\b))|Avg bus bandwidth|busbw: \d"
            r"|(?m:^(?:Done|Finished)[.!]{0,3}$)",
            cues=(),
        ),
    ),
    added_fields=("premature",),
    shows_start_up_is_over=True,
    routine=True,
)

# Something is done, which need not be the job.
DONE = EventType(
    name="done",
    patterns=(
        LinePattern(
            Source.PROGRESS,
            r"(?:[Cc]ompleted?|[Ff]inished|[Dd]one|[Ss]aved to|Processed prompts: 100)\b"
            r"(?<!last.completed)(?<!not.complete)",
            cues=(),
        ),
    ),
    routine=True,
    in_any_text=True,
)

# What a program prints as it exits.
EXITING = EventType(
    name="exiting",
    patterns=(
        LinePattern(
            Source.JOB,
            r"Exception ignored in atexit|process group has NOT been destroyed|not called before program exit"
            r"|died unexpectedly, shutting down client",
            cues=("in atexit", "NOT been destroyed", "before program exit", "shutting down client"),
        ),
    ),
)

# A trainer caught Ctrl-C, and prints no traceback. The words are Lightning 2.6's.
INTERRUPT_CAUGHT = EventType(
    name="interrupt_caught",
    patterns=(LinePattern(Source.JOB, r"Detected KeyboardInterrupt", cues=("KeyboardInterrupt",)),),
    survivable=True,
)

# Torch begins to build an extension.
EXTENSIONS_ROOT = EventType(
    name="extensions_root",
    patterns=(
        LinePattern(
            Source.JOB, r"Using (?P<folder>\S{1,300}) as PyTorch extensions root", cues=("PyTorch extensions root",)
        ),
    ),
)

# One thread's stack, from py-spy or faulthandler. `readers/logs/stack_dumps.py` reads it.
THREAD = EventType(
    name="thread",
    added_fields=("dump", "main", "name", "tid", "state", "gil", "rank", "local", "timeout", "crash"),
    of_a_process=True,
    survivable=True,
)

# The last line of a file.
END = EventType(
    name="end",
    outlasts_restart=True,
    in_any_text=True,
)

# The last wait or error in a file that later progress has cancelled, or one that the job got over so many `times`.
RECOVERED = EventType(
    name="recovered",
    added_fields=("times",),
    words=Words(
        summary=(
            "{% if event.times %}The job got over this error {{ event.times }} times, so it is not taken for a cause:"
            "{% else %}The job went on after{% endif %} {{ line }}"
        )
    ),
)

# The log holds a report that whyhang printed.
WHYHANG_REPORT = EventType(
    name="whyhang_report",
)

# The log ends as the allocator fails for a second time.
ENDS_OUT_OF_MEMORY = SignalType(
    name="ends_out_of_memory",
    cause="swallowed_exception",
    shows="nothing",
    tier=Tier.LOG_END,
    position=10,
    firm=False,
    words=Words(
        summary=(
            'The log ends as {{ ranks or "the job" }} runs out of memory on a GPU, and shows no error. If the error '
            "was caught, the other ranks or threads may be waiting for the one that had it."
        ),
        next_steps=LOOK_AGAIN,
    ),
)

# The log ends as torch begins to build an extension.
ENDS_BUILDING = SignalType(
    name="ends_building",
    cause="blocked_io",
    shows="nothing",
    tier=Tier.LOG_END,
    position=20,
    firm=False,
    quotes=(EXTENSIONS_ROOT,),
    words=Words(
        summary=(
            "The log ends as torch begins to build an extension. That takes minutes, or for ever where a killed run "
            "has left its lock."
        ),
        next_steps=["If no compiler is running, delete the `lock` files under {{ event.folder }}.", TAKE_STACKS],
    ),
)

# The log says that something has finished, but training has not reached its stated total.
ENDS_SHORT = SignalType(
    name="ends_short",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=25,
    firm=False,
    quotes=(UNFINISHED,),
    words=Words(
        summary=(
            "Training stops at {{ event.unit }} {{ event.count }} of {{ event.total }}, with no error, so the line "
            "which says that something has finished does not show that the job has. A silent hang would look the same."
        ),
        next_steps=["Check whether the job still runs, and if not, its exit status.", *LOOK_AGAIN],
    ),
)

# The log shows progress.
ENDS_TRAINING = SignalType(
    name="ends_training",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=30,
    firm=False,
    words=Words(
        summary="The job advances until its log ends, with no error. A silent hang would look the same.",
        next_steps=LOOK_AGAIN,
    ),
)

# A communicator began to initialise, and did not finish.
ENDS_IN_INIT = SignalType(
    name="ends_in_init",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=40,
    firm=False,
    words=Words(
        summary=(
            "NCCL began to initialise and did not finish: not every rank came, or they cannot reach each other."
            "{% if others %} No such line is shown for {{ others }}.{% endif %}"
        ),
        next_steps=[TAKE_STACKS, "Check NCCL_SOCKET_IFNAME, and that every rank's log has `Init START`.", NO_P2P],
    ),
)

# NCCL printed a warning that no other signal describes.
ENDS_WARNED = SignalType(
    name="ends_warned",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=50,
    firm=False,
    words=Words(
        summary="NCCL printed a warning that is not known to be harmless, and then the log ends.", next_steps=LOOK_AGAIN
    ),
)

# A communicator was aborted.
ENDS_TORN_DOWN = SignalType(
    name="ends_torn_down",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=60,
    firm=False,
    words=Words(
        summary="NCCL was torn down, as it is after an error or at an exit. The job's own stderr says which.",
        next_steps=[ALL_LOGS, RERUN],
    ),
)

# NCCL initialised.
ENDS_INITIALISED = SignalType(
    name="ends_initialised",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=70,
    firm=False,
    words=Words(
        summary="NCCL initialised without an error, and then the log ends. That proves neither a hang nor health.",
        next_steps=_LINKS,
    ),
)

# The ranks met at the store.
ENDS_MET = SignalType(
    name="ends_met",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=80,
    firm=False,
    words=Words(
        summary="The ranks met, and the log ends before any training: the first collective may not get through.",
        next_steps=_LINKS,
    ),
)

# NCCL began to start up.
ENDS_STARTING = SignalType(
    name="ends_starting",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=90,
    firm=False,
    words=Words(
        summary="NCCL began to start up, and the log ends before any `Init COMPLETE`.",
        next_steps=[TAKE_STACKS, "Check that NCCL_SOCKET_IFNAME names an interface that joins the nodes.", NO_P2P],
    ),
)

# The log ends with what a program prints as it exits.
ENDS_EXITING = SignalType(
    name="ends_exiting",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=100,
    firm=False,
    words=Words(
        summary="The log ends with what a program prints as it exits. The log does not say whether its work was done.",
        next_steps=[ALL_LOGS],
    ),
)

# The log shows nothing of the above.
ENDS_BLANK = SignalType(
    name="ends_blank",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=110,
    firm=False,
    words=Words(summary="The log shows no hang and no failure, and no progress either.", next_steps=LOOK_AGAIN),
)
