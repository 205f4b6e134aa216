"""The job's own progress and stacks, and how far a log gets that shows nothing wrong."""

from whyhang.knowledge.events import EventType, LinePattern, SignalType, Source, Tier

# A line of training. A `BAR` that speaks of training becomes one too.
PROGRESS = EventType(
    name="progress",
    patterns=(
        LinePattern(Source.PROGRESS, r"""(?:loss|Loss)['"]? [:=]? (?P<loss>\d{1,9}\.\d{1,20})""", cues=()),
        LinePattern(
            Source.PROGRESS,
            r"(?<![\w-])(?:[Ss]tep|global_step|[Ii]ter(?:ation)?|[Bb]atch)[:=\s]\s{0,9}[\[(]?<step>(?:/\s{0,9}<steps>)?"
            r"(?![\d.]\d)",
            cues=(),
        ),
        LinePattern(
            Source.PROGRESS, r"(?<![\w-])[Ee]poch[:=\s]?\s{0,9}[\[(]?(?P<epoch>\d{1,6})(?:/<epochs>)?", cues=()
        ),
    ),
    added_fields=("done", "total", "elapsed"),
    outlasts_restart=True,
    routine=True,
)

# A progress bar of tqdm.
BAR = EventType(
    name="bar",
    patterns=(LinePattern(Source.PROGRESS, r"\| <done>/<total> \[(?P<elapsed>\d{1,3}(?::\d\d){1,2})<", cues=()),),
    routine=True,
)

# The job, or its launcher, says that it has ended well.
FINISHED = EventType(
    name="finished",
    patterns=(
        LinePattern(
            Source.LAUNCHER,
            r"Process <pid> exits successfully|worker group successfully finished",
            cues=("exits successfully", "successfully finished"),
        ),
        LinePattern(
            Source.PROGRESS,
            r"(?i:(?:training|fine-?tuning|train|job|run)\s(?:has\s|is\s|was\s)?(?:successfully\s)?"
            r"(?:completed?|finished|done|ended)\b(?![\s:]{1,3}(?:for\s)?(?:epoch|step))"
            r"|(?:finished|done|completed|end\sof)\s(?:with\s)?training\b(?!\s(?:for\s|of\s)?(?:epoch|step))"
            r"|(?:total\s)?training\stime:?\s\d|all\sdone\b|\bepochs\scompleted\sin"
            r"|sav(?:ed|ing)\s(?:the\s)?final\s(?:model|checkpoint)|final\s(?:model|checkpoint)\s(?:is\s)?saved"
            r"|done\straining|exited\swith\s(?:exit\s)?code\s0\b)"
            r"|train_runtime|`Trainer\.fit` stopped|after training is done|Avg bus bandwidth|busbw: \d"
            r"|(?m:^(?:Done|Finished)[.!]{0,3}$)",
            cues=(),
        ),
    ),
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

# What a program prints as it exits. It is given to no rank.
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
    about_others=True,
    noted_if_cancelled=True,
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

# The last wait or error in a file that later progress has cancelled.
RECOVERED = EventType(
    name="recovered",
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
)

# The log ends as torch begins to build an extension.
ENDS_BUILDING = SignalType(
    name="ends_building",
    cause="blocked_io",
    shows="nothing",
    tier=Tier.LOG_END,
    position=20,
    firm=False,
)

# The log shows progress.
ENDS_TRAINING = SignalType(
    name="ends_training",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=30,
    firm=False,
)

# A communicator began to initialise, and did not finish.
ENDS_IN_INIT = SignalType(
    name="ends_in_init",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=40,
    firm=False,
)

# NCCL printed a warning that no other signal describes.
ENDS_WARNED = SignalType(
    name="ends_warned",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=50,
    firm=False,
)

# A communicator was aborted.
ENDS_TORN_DOWN = SignalType(
    name="ends_torn_down",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=60,
    firm=False,
)

# NCCL initialised.
ENDS_INITIALISED = SignalType(
    name="ends_initialised",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=70,
    firm=False,
)

# The ranks met at the store.
ENDS_MET = SignalType(
    name="ends_met",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=80,
    firm=False,
)

# NCCL began to start up.
ENDS_STARTING = SignalType(
    name="ends_starting",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=90,
    firm=False,
)

# The log ends with what a program prints as it exits.
ENDS_EXITING = SignalType(
    name="ends_exiting",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=100,
    firm=False,
)

# The log shows nothing of the above.
ENDS_BLANK = SignalType(
    name="ends_blank",
    cause="unknown",
    shows="nothing",
    tier=Tier.LOG_END,
    position=110,
    firm=False,
)
