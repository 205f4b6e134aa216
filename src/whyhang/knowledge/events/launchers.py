"""What torchrun, accelerate, mp.spawn, deepspeed, Lightning, mpirun and srun say about the job's processes."""

from whyhang.knowledge.events import EventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.events.fragments import HOST
from whyhang.knowledge.next_steps import LOOK_AGAIN
from whyhang.knowledge.words import Words

_SIGNAL = r"(?P<signal>SIG[A-Z]{2,6}?(?=[^A-Z]|$))"
_GAP = r"[\s\S]{0,120}?"
_ONE_NODE = r"--(?:standalone|nnodes[=\s]1)(?![\w:])"
_OPTIONS = r"[^\n]{0,200}?"


# A process has ended. It always gets a `status`, and whichever of `rank`, `local`, `pid` and `tasks` its launcher
# gives.
EXIT = EventType(
    name="exit",
    patterns=(
        LinePattern(
            Source.LAUNCHER,
            rf"failed \(exitcode: <status>\){_GAP}local_rank: <local> \(pid: <pid>\)",
            cues=("exitcode",),
        ),
        LinePattern(
            Source.LAUNCHER,
            rf"(?:host : {HOST}\s{_GAP})?rank : <rank> \(local_rank: <local>\){_GAP}exitcode : <status> \(pid: <pid>",
            cues=("exitcode",),
        ),
        LinePattern(
            Source.LAUNCHER,
            rf"rocess <index> terminated with (?:signal {_SIGNAL}|exit code <status>)",
            cues=("terminated with",),
        ),
        LinePattern(
            Source.LAUNCHER,
            r"Process <index> terminated with the following (?P<raised>error)",
            cues=("terminated with",),
        ),
        LinePattern(
            Source.LAUNCHER,
            r"\[rank: <rank>\] Child process with PID <pid> terminated with code <status>",
            cues=("terminated with",),
        ),
        LinePattern(Source.LAUNCHER, r"exits with return code = <status>", cues=("return code",)),
        LinePattern(
            Source.LAUNCHER,
            rf"' died with <Signals\.{_SIGNAL}|' returned non-zero exit status <status>(?P<wrapper>\.)",
            cues=("died with", "exit status"),
        ),
        LinePattern(
            Source.LAUNCHER,
            rf"noticed that process rank <rank> with PID \d{{1,9}} on node {HOST} exited on signal <number>",
            cues=("mpirun",),
        ),
        LinePattern(
            Source.LAUNCHER, r"Process name: \[\[\d{1,9},\d{1,9}\],<rank>\] Exit code: <status>", cues=("mpirun",)
        ),
        LinePattern(
            Source.LAUNCHER,
            rf"srun: error: {HOST}: tasks? (?P<tasks>[\d,-]{{1,200}}): (?:Exited with exit code <status>"
            r"|(?P<word>Killed|Out Of Memory|Aborted|Terminated|Segmentation fault|Bus error))",
            cues=("srun: error",),
        ),
        # The shell's.
        LinePattern(
            Source.LAUNCHER,
            r"(?m)(?:^|: line \d{1,5}:\x20{1,9}\d{1,9}\x20)(?=(?P<shell>\w))"
            r"(?P<word>Killed|Segmentation\sfault|Bus\serror|Aborted)"
            r"(?:\x20{0,20}\(core\sdumped\)|$|\x20{1,30}(?:python|torchrun))",
            cues=("Killed", "core dumped", "Segmentation fault"),
        ),
        LinePattern(Source.ENGINE, r"Worker \w{1,40} pid <pid> died, exit code: <status>", cues=("died, exit code",)),
    ),
    shows_worker_ended=True,
    of_a_process=True,
    about_others=True,
    fatal=True,
    ends_a_rank=True,
)

# DeepSpeed's launcher has started a local rank.
SPAWNED = EventType(
    name="spawned",
    patterns=(
        LinePattern(
            Source.LAUNCHER,
            r"process <pid> spawned with command[^\n]{0,400}?--local_rank=<local>",
            cues=("spawned with",),
        ),
    ),
    about_others=True,
)

# The launcher told a process to end.
STOPPED = EventType(
    name="stopped",
    patterns=(
        LinePattern(Source.LAUNCHER, rf"Sending process <pid> closing signal {_SIGNAL}", cues=("closing signal",)),
        LinePattern(
            Source.LAUNCHER,
            rf"Terminating process <pid> via signal {_SIGNAL}",
            cues=("Terminating process", "via signal"),
        ),
        LinePattern(Source.LAUNCHER, r"Killing subprocess <pid>", cues=("Killing subprocess", "sigkill_handler")),
    ),
    shows_worker_ended=True,
    about_others=True,
    ends_a_rank=True,
)

# The launcher killed a process that would not end.
FORCED = EventType(
    name="forced",
    patterns=(LinePattern(Source.LAUNCHER, r"Unable to shutdown process <pid> via", cues=("closing signal",)),),
    about_others=True,
)

# The launcher itself got a signal.
SIGNALLED = EventType(
    name="signalled",
    patterns=(
        LinePattern(Source.LAUNCHER, r"Received (?:Signals\.)?(?P<name>\w{1,10}) death signal", cues=("death signal",)),
        LinePattern(
            Source.LAUNCHER, r"SignalException: Process \d{1,9} got signal: (?P<name>\d{1,2})", cues=("got signal",)
        ),
        LinePattern(Source.LAUNCHER, r"closing signal (?P<name>SIGHUP)", cues=("closing signal",)),
        LinePattern(Source.LAUNCHER, r"\] Received (?P<name>SIGTERM): 15", cues=("Received SIGTERM",)),
        LinePattern(
            Source.LAUNCHER,
            r"Main process received (?P<name>SIGINT|SIGTERM)",
            cues=("Received SIGTERM", "Killing subprocess"),
        ),
    ),
    fatal=True,
)

# The global ranks that run on this node, or the first of them.
NODE_RANKS = EventType(
    name="node_ranks",
    patterns=(
        LinePattern(Source.LAUNCHER, r"global_ranks=\[(?P<ranks>\d{1,6}(?:, \d{1,6}){0,63})\]", cues=("global_ranks",)),
        LinePattern(Source.LAUNCHER, r"num_local_procs=\d{1,3}, node_rank=(?P<ranks>0)\b", cues=("num_local_procs",)),
    ),
)

# The world size.
WORLD = EventType(
    name="world",
    patterns=(
        LinePattern(Source.LAUNCHER, r"global_world_sizes=\[<world>", cues=("world_size",)),
        LinePattern(
            Source.LAUNCHER,
            r"world_size(?<!group_world_size)(?<![a-su-z]_world_size)(?:=|: |\s)<world>\b(?!\.\d)",
            cues=("world_size",),
        ),
        # The job's own words, Megatron's and vLLM's. The size of a node or of a kind of parallelism is not the job's.
        LinePattern(
            Source.LAUNCHER,
            r"(?:WORLD_SIZE|[Ww]orld\s[Ss]ize)(?<!_WORLD_SIZE)(?<!(?i:local|group).{11})(?<!(?i:parallel).{11})"
            r"(?<!(?i:[dtpec]p).{11})'?\x20?[=:]?\x20{0,40}'?<world>\b(?!\.\d)",
            cues=("world_size",),
        ),
        LinePattern(
            Source.LAUNCHER, r"Num processes: <world>\s{1,9}Process index", cues=("Num processes",)
        ),  # Accelerate's.
        LinePattern(Source.LAUNCHER, r"training on <world> devices \(GPUs", cues=("GPUs/TPUs",)),  # Fairseq's.
        # A command line that says there is one node.
        LinePattern(
            Source.LAUNCHER,
            rf"{_ONE_NODE}{_OPTIONS}--nproc[-_]per[-_]node[=\s]<world>\b",
            cues=("nproc_per_node",),
        ),
        LinePattern(
            Source.LAUNCHER,
            rf"--nproc[-_]per[-_]node[=\s]<world>\b{_OPTIONS}{_ONE_NODE}",
            cues=("nproc_per_node",),
        ),
        LinePattern(
            Source.LAUNCHER,
            rf"accelerate launch{_OPTIONS}--num[-_]processes[=\s]<world>\b",
            cues=("accelerate launch",),
        ),
    ),
    outlasts_restart=True,
)

# The banner with which torchrun starts.
STARTED = EventType(
    name="started",
    patterns=(
        LinePattern(Source.LAUNCHER, r"Setting OMP_NUM_THREADS environment variable", cues=("OMP_NUM_THREADS",)),
    ),
)

# The launcher starts its workers again.
RESTARTED = EventType(
    name="restarted",
    patterns=(LinePattern(Source.LAUNCHER, r"will restart worker group", cues=("restart worker",)),),
)

# A rank died of a signal, with no error.
KILLED = SignalType(
    name="killed",
    cause="rank_died",
    shows="end",
    tier=Tier.DEATH,
    position=10,
    words=Words(
        next_steps=["If nobody sent that signal, set PYTHONFAULTHANDLER=1 to see the line on which it crashes."]
    ),
)

# A rank exited with a status other than 0, with no error.
EXITED = SignalType(
    name="exited",
    cause="rank_died",
    shows="end",
    tier=Tier.DEATH,
    position=20,
    words=Words(next_steps=["Read the end of its own output."]),
)

# A rank finished while the others still needed it.
FINISHED_EARLY = SignalType(
    name="finished_early",
    cause="uneven_work",
    shows="end",
    tier=Tier.EARLY_DEPARTURE,
    position=20,
    words=Words(summary="{{ ranks | capfirst }} finished early."),
)

# The launcher got SIGHUP.
HUNG_UP = SignalType(
    name="hung_up",
    cause="unknown",
    shows="end",
    tier=Tier.ENDED_FROM_OUTSIDE,
    position=20,
    words=Words(
        summary="The launcher got SIGHUP and ended the ranks: its terminal or SSH session closed.",
        next_steps=["Start the job in tmux, or with `setsid`; torchrun acts on SIGHUP even under nohup."],
    ),
)

# The launcher got SIGTERM.
TERMINATED = SignalType(
    name="terminated",
    cause="unknown",
    shows="nothing",
    tier=Tier.ENDED_FROM_OUTSIDE,
    position=50,
    firm=False,
    words=Words(
        summary="The launcher got SIGTERM from outside, and ended the ranks. That may have been to end a hang.",
        next_steps=[
            ("Ask the scheduler why (`sacct -j JOB`, `kubectl describe pod`): a time limit, pre-emption, or memory."),
            *LOOK_AGAIN,
        ],
    ),
)

# The launcher or a rank was interrupted.
INTERRUPTED = SignalType(
    name="interrupted",
    cause="unknown",
    shows="nothing",
    tier=Tier.ENDED_FROM_OUTSIDE,
    position=60,
    firm=False,
    words=Words(
        summary="The launcher was interrupted. Its own traceback says nothing of where the worker ranks were.",
        next_steps=LOOK_AGAIN,
    ),
)

# A process exited with a status, and the log does not say why.
EXIT_STATUS = SignalType(
    name="exit_status",
    cause="rank_died",
    shows="end",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=30,
    firm=False,
)

# A process died of a signal that may only follow from something else.
EXIT_SIGNAL = SignalType(
    name="exit_signal",
    cause="unknown",
    shows="end",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=40,
    firm=False,
)

# A parent passes on that one of its workers failed.
RELAYED = SignalType(
    name="relayed",
    cause="rank_died",
    shows="end",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=50,
    firm=False,
    words=Words(summary="A worker failed, and its parent says only {{ error }}."),
)

# The job failed, and no process that was seen failed of its own accord.
JOB_FAILED = SignalType(
    name="job_failed",
    cause="unknown",
    shows="end",
    tier=Tier.UNEXPLAINED_FAILURE,
    position=90,
    firm=False,
    words=Words(
        summary="The job {{ status }}, and no process seen here failed of its own accord.",
        next_steps=["Read the job's own output, from the first error on."],
    ),
)
