"""What torch's backends say of a collective that did not end: NCCL's watchdogs, and gloo.

`Rank N` in a watchdog's line counts within a group, and is the field `member` here. The lines of `nccl2` name the group
and that rank, but no operation, number or size. Their forms are those of torch 2.15.0 and 2.16.0 (`nccl2/WorkNCCL.cpp`,
`ProcessGroupNCCL.cpp` and `ProcessGroupNCCLUtils.cpp`).
"""

from collections.abc import Mapping

from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.events.fragments import NCCL2_TAG, NCCL_PEER, NCCL_WARNING_CUES, WATCHDOG_ENDED, WATCHDOG_TAG
from whyhang.knowledge.next_steps import ALL_LOGS, RERUN, TAKE_STACKS
from whyhang.knowledge.phrases import WAITED_IN
from whyhang.knowledge.words import Words

_WORK_TAG = r"\[(?:PG GUID (?P<guid>\w{1,64}?) (?:\((?P<name>[^()]{0,64})\) )?)?Rank <member>\] "
"""The tag of a single operation. From torch 2.14 on it names the group too."""
_COUNTS = (
    r"[Ll]ast enqueued (?:NCCL )?work: <enqueued>,(?: last started work: <started>[^,]{0,40},)?"
    r" last completed (?:NCCL )?work: <completed>"
)
_WORK = (
    r"Work(?:NCCL)?\((?:SeqNum=<seq>, )?OpType=(?P<op>\w{1,40})"
    r"(?:, TensorShape=\[{0,2}(?P<shape>[\d,\s]{0,80})\]{0,2})?(?:, NumelIn=<numel>, NumelOut=<numel_out>)?"
    r"(?:, Timeout\(ms\)=<timeout_ms>)?"
)


_SOURCE = "rank {{ event.source }}{% if names %} of group {{ names }}{% endif %}"

# A collective on NCCL timed out. `repeat` marks a line that only quotes the watchdog's own.
TIMEOUT = EventType(
    name="timeout",
    patterns=(
        LinePattern(
            Source.WATCHDOG,
            rf"(?:{_WORK_TAG})?(?:Watchdog c|C)aught collective operation timeout: {_WORK}",
            cues=("watchdog", "WorkNCCL("),
        ),
        LinePattern(Source.WATCHDOG, rf"{WATCHDOG_TAG}Work {_WORK}\) timed out in blocking wait", cues=("WorkNCCL(",)),
        LinePattern(
            Source.NCCL2_WATCHDOG, rf"{NCCL2_TAG}Operation timed out after <timeout_ms> ms", cues=("timed out",)
        ),
        LinePattern(
            Source.NCCL2_WATCHDOG,
            rf"{NCCL2_TAG}Aborting process on rank \d{{1,6}} due to (?P<repeat>timeout)",
            cues=("Aborting process",),
        ),
    ),
    shows_time_out=True,
    shows_rank_waiting=True,
    shows_gpu_use=True,
    shows_start_up_is_over=True,
    of_a_process=True,
    member_is_writer=True,
    fatal=True,
    ends_a_rank=True,
)


def group_size_of(time_out: Mapping[str, str]) -> int | None:
    """Return the size of the group in which an all_gather or a reduce_scatter timed out: the ratio of its tensors."""
    operation = time_out.get("op", "").replace("_", "")
    sizes = [time_out.get("numel", ""), time_out.get("numel_out", "")]
    if not operation.startswith(("ALLGATHER", "REDUCESCATTER")) or not all(map(str.isdecimal, sizes)):
        return None
    part, whole = sorted(map(int, sizes))
    if not 0 < part < whole or whole % part:
        return None
    return whole // part


# How many collectives of a group a rank had enqueued and completed when one of them failed.
COUNTERS = EventType(
    name="counters",
    patterns=(
        LinePattern(
            Source.WATCHDOG,
            rf"{WATCHDOG_TAG}(?:Timeout at NCCL work|Exception \(either[^)]{{0,40}}\) detected by watchdog at work"
            rf"|failure detected by watchdog at work sequence id): <seq>(?:,| PG status:) {_COUNTS}",
            cues=("watchdog", "last enqueued"),
        ),
    ),
    shows_time_out=True,
    shows_rank_waiting=True,
    of_a_process=True,
    member_is_writer=True,
    names_group=True,
    ends_a_rank=True,
)

# The process group whose watchdog has ended. A blocking wait's time-out gives one too, with that line's fields.
GROUP = EventType(
    name="group",
    patterns=(LinePattern(Source.WATCHDOG, WATCHDOG_TAG + WATCHDOG_ENDED, cues=("watchdog",)),),
    added_fields=("op", "seq", "shape", "numel", "numel_out", "timeout_ms"),
    of_a_process=True,
    member_is_writer=True,
    names_group=True,
)

# A rank was told to dump its Flight Recorder. `own` marks the rank that timed out itself.
DUMP_SIGNAL = EventType(
    name="dump_signal",
    patterns=(
        # Its counters are those of the default group, whichever group timed out.
        LinePattern(
            Source.WATCHDOG,
            rf"{WATCHDOG_TAG}Received a (?:dump signal|global (?:timeout|dump signal))"
            rf"(?P<own>[^.]{{0,40}}this local rank)?[^.]{{0,160}}\.(?: {_COUNTS})?",
            cues=("dump signal", "last enqueued"),
        ),
        LinePattern(Source.WATCHDOG, rf"{WATCHDOG_TAG}Observed flight recorder dump signal", cues=("dump signal",)),
    ),
    shows_time_out=True,
    shows_gpu_use=True,
    of_a_process=True,
    member_is_writer=True,
    ends_a_rank=True,
)

# Where the collective that failed was called. The frames become the event's stack.
COLLECTIVE_STACK = EventType(
    name="collective_stack",
    patterns=(
        LinePattern(
            Source.WATCHDOG,
            r"Stack trace of the failed collective:(?P<frames>(?: #\d{1,3} \S{1,100}\sfrom\s\S{1,300}){1,99})",
            cues=("failed collective",),
        ),
    ),
    of_a_process=True,
)

# The watchdog itself missed its heartbeat.
WATCHDOG_STUCK = FailureEventType(
    name="watchdog_stuck",
    patterns=(
        LinePattern(
            Source.WATCHDOG,
            rf"{WATCHDOG_TAG}(?:Heartbeat monitor timed out|ProcessGroupNCCL's watchdog got stuck for <seconds>)",
            cues=("heartbeat monitor", "watchdog"),
        ),
    ),
    shows_time_out=True,
    shows_gpu_use=True,
    shows_start_up_is_over=True,
    of_a_process=True,
    member_is_writer=True,
    fatal=True,
    cause="unknown",
    shows="wait",
    counts="always",
    tier=Tier.TIME_OUT,
    position=20,
    firm=False,
    words=Words(
        summary=(
            'The NCCL watchdog of {{ ranks or "a rank" }} got stuck'
            "{% if any_event.seconds %} for {{ any_event.seconds }} s{% endif %}"
            " and missed its heartbeat. That happens to waiting ranks too, and the line names no collective."
        ),
        next_steps=[TAKE_STACKS, "If the job has long blocking calls, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.", RERUN],
    ),
)

# A thread kept the GIL while the job was taken down.
GIL_HELD = FailureEventType(
    name="gil_held",
    patterns=(LinePattern(Source.WATCHDOG, r"Could not acquire GIL within", cues=("not acquire GIL",)),),
    survivable=True,
    cause="unknown",
    shows="wait",
    counts="always",
    tier=Tier.TIME_OUT,
    position=30,
    firm=False,
    words=Words(
        summary='In {{ ranks or "a rank" }}, a thread kept the GIL while the job was taken down.',
        next_steps=["While it hangs, `whyhang attach` or `py-spy dump --pid PID` shows which thread has the GIL."],
    ),
)

# Another rank signalled an error of an operation, which may be a time-out. `source` counts within the group.
REMOTE_ERROR = FailureEventType(
    name="remote_error",
    patterns=(
        LinePattern(
            Source.WATCHDOG,
            rf"{WATCHDOG_TAG}remote error detected from rank: <source>",
            cues=("remote error detected",),
        ),
    ),
    survivable=True,
    cause="unknown",
    shows="end",
    counts="if_derived",
    tier=Tier.LOST_PEER,
    position=10,
    firm=False,
    words=Words(
        summary=("The first error was on " + _SOURCE + ". If that was a timeout, it is only a victim."),
        next_steps=[("Read the log of " + _SOURCE + ", from its first error on."), ALL_LOGS],
    ),
)

# A send or a receive on gloo timed out.
GLOO_TIMEOUT = EventType(
    name="gloo_timeout",
    patterns=(
        LinePattern(Source.GLOO, r"Timed out waiting <timeout_ms>ms for (?:send|recv) operation", cues=("timed out",)),
    ),
    shows_time_out=True,
    shows_rank_waiting=True,
    shows_start_up_is_over=True,
    of_a_process=True,
    survivable=True,
    ends_a_rank=True,
    count_repeats=True,
)

# A rank lost its connection to a peer.
PEER_GONE = EventType(
    name="peer_gone",
    patterns=(
        LinePattern(Source.GLOO, r"Connection closed by peer \[(?P<peer>[\w.:%]{1,64})\]", cues=("by peer",)),
        LinePattern(
            Source.GLOO,
            r"(?:Read error|writev?) \[(?P<peer>[\w.:%]{1,64})\]:\d{1,5}: (?:Connection reset|Broken)",
            cues=("by peer", "gloo/transport"),
        ),
        LinePattern(Source.NCCL, rf"Connection closed by remote peer {NCCL_PEER}", cues=NCCL_WARNING_CUES),
        LinePattern(
            Source.NCCL,
            r"remote process exited or there was a network error|Call to recv[^\n]{0,80}reset by peer",
            cues=("NCCL error", *NCCL_WARNING_CUES),
        ),
        LinePattern(
            Source.NCCL, rf"Call to (?:recv from|send to) {NCCL_PEER}<\d{{1,5}}> failed", cues=NCCL_WARNING_CUES
        ),
    ),
    shows_rank_waiting=True,
    of_a_process=True,
    survivable=True,
    noise_at_exit=True,
    ends_a_rank=True,
    count_repeats=True,
)

# Ranks waited until a time-out, and nothing says for whom.
TIMED_OUT = SignalType(
    name="timed_out",
    cause="unknown",
    shows="wait",
    tier=Tier.TIME_OUT,
    position=10,
    firm=False,
    quotes=(TIMEOUT, GLOO_TIMEOUT),
    words=Words(summary=(WAITED_IN + ' {{ names or "a collective" }}.')),
)

# Ranks lost a peer, and nothing says what became of it.
LOST_PEER = SignalType(
    name="lost_peer",
    cause="rank_died",
    shows="end",
    tier=Tier.LOST_PEER,
    position=30,
    firm=False,
    quotes=(PEER_GONE,),
    words=Words(
        summary=(
            '{{ ranks | capfirst or "A rank" }} lost the connection to a peer'
            "{% if event.peer %} at {{ event.peer }}{% endif %}: another rank exited, finished early or was killed"
            "{% if others %}. {{ others | capfirst }} alone reports no such error"
            "{% else %}, or a link broke{% endif %}."
        ),
        next_steps=[
            "Read the end of the other ranks' logs, and `dmesg -T` on their hosts for a kill for memory.",
            "If the peer simply finished first, find why it had fewer calls to make.",
            ALL_LOGS,
        ],
    ),
)

# A rank died of SIGABRT. That may be a crash, or what the watchdog or gloo does to a victim.
ABORTED = SignalType(
    name="aborted",
    cause="rank_died",
    shows="end",
    tier=Tier.EARLY_DEPARTURE,
    position=10,
    words=Words(
        summary=(
            '{{ ranks | with_verb("was", "were") | capfirst }} killed by SIGABRT. That may be a crash, or what '
            "another rank's mistake in a collective leads to."
        )
    ),
)
