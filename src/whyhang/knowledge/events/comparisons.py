"""Differences between the ranks: as torch and Horovod report them, and as counters and stacks show them."""

from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.events.fragments import MISMATCH_WORDS
from whyhang.knowledge.events.nccl import COMM
from whyhang.knowledge.next_steps import RERUN, SAME_CALLS, TAKE_STACKS
from whyhang.knowledge.phrases import RANKS_OR_PROCESS
from whyhang.knowledge.words import Words

_RANKS = r"\d{1,6}(?:, \d{1,6}){0,2000}"
_FINGERPRINT = (
    r"Rank <member> is running (?P<inconsistent>inconsistent )?collective: (?:CollectiveFingerPrint\()?"
    r"(?:SequenceNumber=<seq>,? )?(?:OpType=)?(?P<op>[A-Z_]{1,40})"
    r"(?: , TensorShape=\[(?P<shape>[\d,\s]{0,200})\], TensorDtypes=(?P<dtype>\w{1,20}))?"
)


_LATE = [TAKE_STACKS, "If it has fewer or more batches than the others, even them out or use DDP's join().", RERUN]

# One rank's call, as TORCH_DISTRIBUTED_DEBUG=DETAIL prints it when the calls differ.
FINGERPRINT = FailureEventType(
    name="fingerprint",
    patterns=(LinePattern(Source.RANK_COMPARISON, _FINGERPRINT, cues=("running collective", "inconsistent")),),
    about_others=True,
    fatal=True,
    cause="collective_mismatch",
    shows="end",
    counts="if_derived",
    tier=Tier.DETECTED_MISMATCH,
    position=10,
    words=Words(
        summary=(
            'Torch detected a mismatch between collectives: {{ parts | join("; ") }}.'
            "{% if not ranks %} The log cannot say which side went wrong.{% endif %}"
        ),
        next_steps=[SAME_CALLS, RERUN],
    ),
)

# DDP found that the ranks' models differ.
MODEL_DIFFERS = FailureEventType(
    name="model_differs",
    patterns=(LinePattern(Source.RANK_COMPARISON, r"DDP expects same model across all ranks", cues=("DDP expects",)),),
    cause="collective_mismatch",
    shows="end",
    counts="before_time_outs",
    tier=Tier.DETECTED_MISMATCH,
    position=20,
    words=Words(
        summary=(
            "DDP found that the ranks built different models, or were in different collectives: a mismatch. The rank "
            "that fails is only the one that noticed."
        ),
        next_steps=[
            "Build the same model on every rank. Look for a size or a layer that depends on the rank or its data."
        ],
    ),
)

# Gloo received more than the collective expects.
SIZE_MISMATCH = FailureEventType(
    name="size_mismatch",
    patterns=(
        LinePattern(Source.GLOO, r"op\.preamble\.length <= op\.nbytes\. <got> vs <expected>", cues=("op.preamble",)),
    ),
    fatal=True,
    cause="collective_mismatch",
    shows="end",
    counts="before_time_outs",
    tier=Tier.DETECTED_MISMATCH,
    position=30,
    words=MISMATCH_WORDS,
)

# The ranks that torch's desync report finds inside a collective.
DESYNC_JOINED = EventType(
    name="desync_joined",
    patterns=(
        LinePattern(
            Source.RANK_COMPARISON,
            rf"\[(?P<ranks>{_RANKS})\] joined but didn't finish collective #<seq>",
            cues=("finish collective", "Timeout at collective"),
        ),
    ),
    shows_time_out=True,
)

# The ranks that torch's desync report finds missing from a collective.
DESYNC_LATE = FailureEventType(
    name="desync_late",
    patterns=(
        LinePattern(
            Source.RANK_COMPARISON,
            rf"\[(?P<ranks>{_RANKS})\] finished collective #\d{{1,20}}, but didn't join collective #<seq>",
            cues=("join collective",),
        ),
        LinePattern(Source.RANK_COMPARISON, rf"ranks \[(?P<ranks>{_RANKS})\] are the lagging ranks", cues=("lagging",)),
    ),
    shows_time_out=True,
    fatal=True,
    cause="rank_stuck",
    shows="wait",
    counts="if_derived",
    tier=Tier.LATE_RANK,
    position=20,
    words=Words(
        summary=(
            "Torch's desync report says that {{ others }} did not join {% if event.seq %}collective #{{ event.seq }}"
            "{% else %}any collective{% endif %}."
        ),
        next_steps=_LATE,
    ),
)

# The ranks that did not reach a monitored barrier.
BARRIER_LATE = FailureEventType(
    name="barrier_late",
    patterns=(
        LinePattern(
            Source.GLOO,
            rf"Ranks? (?P<ranks>{_RANKS}) failed to pass monitoredBarrier in <timeout_ms>",
            cues=("monitoredBarrier",),
        ),
    ),
    shows_time_out=True,
    shows_start_up_is_over=True,
    survivable=True,
    cause="rank_stuck",
    shows="wait",
    counts="if_derived",
    tier=Tier.LATE_RANK,
    position=30,
    words=Words(
        summary=(
            "{{ others | capfirst }} did not reach a monitored barrier"
            "{% if event.timeout_ms %} within {{ event.timeout_ms | duration_from_ms }}{% endif %}"
            ". The others name rank 0 only because it coordinates the barrier."
        ),
        next_steps=_LATE,
    ),
)

# A rank reached a monitored barrier that then failed.
BARRIER_REACHED = EventType(
    name="barrier_reached",
    patterns=(
        LinePattern(Source.GLOO, r"Rank <member> successfully reached monitoredBarrier", cues=("monitoredBarrier",)),
    ),
    shows_time_out=True,
    shows_rank_waiting=True,
    of_a_process=True,
    member_is_writer=True,
    survivable=True,
)

# The ranks that have not submitted a tensor to Horovod.
HOROVOD_MISSING = EventType(
    name="horovod_missing",
    patterns=(
        LinePattern(Source.RANK_COMPARISON, rf"\[missing ranks: (?P<ranks>{_RANKS}) \]", cues=("missing ranks",)),
        LinePattern(
            Source.RANK_COMPARISON,
            r"(?:Missing|Stalled) ranks:(?P<block>(?: \d{1,6}!?: \[[^\]]{0,2000}\]){1,500})",
            cues=("missing ranks",),
        ),
    ),
    shows_time_out=True,
    survivable=True,
)

# The ranks that have submitted a tensor on which Horovod is stalled.
HOROVOD_READY = EventType(
    name="horovod_ready",
    patterns=(LinePattern(Source.RANK_COMPARISON, rf"\[ready ranks: (?P<ranks>{_RANKS}) \]", cues=("ready ranks",)),),
    shows_time_out=True,
    survivable=True,
)

# The same ranks are missing from all of Horovod's stalled operations.
HOROVOD_LATE = SignalType(
    name="horovod_late",
    cause="rank_stuck",
    shows="wait",
    tier=Tier.LATE_RANK,
    position=40,
    words=Words(
        summary="Horovod's operations are stalled: {{ others }} never submitted them (missing ranks).", next_steps=_LATE
    ),
)

# Different ranks are missing from Horovod's stalled operations.
HOROVOD_DIFFERS = SignalType(
    name="horovod_differs",
    cause="collective_mismatch",
    shows="wait",
    tier=Tier.LATE_RANK,
    position=50,
    firm=False,
    words=Words(
        summary="Horovod's operations are stalled: the ranks submitted different tensors.",
        next_steps=[SAME_CALLS, TAKE_STACKS],
    ),
)

# Horovod is stalled, and its report does not single out a rank.
HOROVOD_STALLED = SignalType(
    name="horovod_stalled",
    cause="unknown",
    shows="wait",
    tier=Tier.LATE_RANK,
    position=60,
    firm=False,
    words=Words(
        summary="Horovod's operations are stalled: only some ranks submitted them.",
        next_steps=[SAME_CALLS, TAKE_STACKS],
    ),
)

# The watchdogs' lines put the ranks in different collectives at one number.
COUNTERS_CLASH = SignalType(
    name="counters_clash",
    cause="collective_mismatch",
    shows="wait",
    tier=Tier.COUNTS_DIFFER,
    position=10,
)

# The watchdogs' counters show a rank behind the others.
COUNTERS_LAG = SignalType(
    name="counters_lag",
    cause="rank_stuck",
    shows="nothing",
    tier=Tier.COUNTS_DIFFER,
    position=20,
)

# NCCL's lines show processes of unknown rank launching different collectives at one number.
CALLS_DIFFER = SignalType(
    name="calls_differ",
    cause="collective_mismatch",
    shows="wait",
    tier=Tier.COUNTS_DIFFER,
    position=30,
    words=Words(
        summary="The processes launched different collectives at opCount {{ number | hex }}: a mismatch.",
        next_steps=[RERUN],
    ),
)

# NCCL's lines show a process of unknown rank behind the others.
CALLS_LAG = SignalType(
    name="calls_lag",
    cause="rank_stuck",
    shows="nothing",
    tier=Tier.COUNTS_DIFFER,
    position=40,
    firm=False,
    quotes=(COMM,),
    words=Words(
        summary=(RANKS_OR_PROCESS + " has launched fewer collectives than others. A running job can read so too."),
        next_steps=[TAKE_STACKS],
    ),
)

# A pasted stack waits for something other than its peers.
BLOCKED = SignalType(
    name="blocked",
    cause="rank_stuck",
    shows="wait",
    tier=Tier.LATE_RANK,
    position=10,
)

# Pasted stacks wait for peers, and show nobody holding them up.
STACKS_WAIT = SignalType(
    name="stacks_wait",
    cause="unknown",
    shows="wait",
    tier=Tier.PASTED_STACKS,
    position=10,
    firm=False,
)

# No pasted stack waits for peers.
STACKS_WORK = SignalType(
    name="stacks_work",
    cause="unknown",
    shows="nothing",
    tier=Tier.PASTED_STACKS,
    position=20,
    firm=False,
)
