"""What a sample could not see, and what would show it."""

import re
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from whyhang.collect import procfs
from whyhang.collect.observe import Observation
from whyhang.collect.probe_files import Facts, Snapshot
from whyhang.collect.serving import unmatched_gaps
from whyhang.collect.tracing import PYTHON_STACKS, tracing_gap
from whyhang.collect.unprobed import why_unprobed
from whyhang.knowledge.stacks import operation_in, rests_in_an_event_loop, serves_cells
from whyhang.model import Gap, GroupLog, History, Process, Thread
from whyhang.model.history import HOOKED_NCCL
from whyhang.model.process import SETTLED_S
from whyhang.model.quantities import some
from whyhang.model.ranks import name_ranks
from whyhang.model.secrets import scrub
from whyhang.model.states import RENDEZVOUS
from whyhang.readers.flight_recorder import EARLY_BATCHES

_HISTORY = "the history of collectives and caught errors"
_ALL_COLLECTIVES = "the collectives of {ranks}"
_SILENCES_THE_RECORDER = re.compile(r".*(NCCL_BLOCKING_WAIT|USE_TORCHCOMMS|USE_NCCL2)=1|TORCH_.*_BUFFER_SIZE=0")
# How many pids a gap names, so that it fits on a line.
_MAX_BLOCKED_PIDS = 8
_MAX_UNRANKED_PIDS = 4

_NO_SYSTEM_CALLS = Gap("waits for pipes, children and file locks", "this kernel shows no system calls, as under gVisor")
NOT_LAUNCHED = Gap(
    _HISTORY,
    "the job was not started under whyhang",
    "`whyhang run -- COMMAND` records them, and shows where a job went wrong, not only where it is stuck.",
)
AMD_GAP = Gap("GPU load", "AMD's GPUs are not read", "`rocm-smi` shows it.")


def changed_source(file: str) -> Gap:
    return Gap(f"the source of {file}", "it has changed since the job started", "Read the version that was launched.")


def blocked_processes(pids: Sequence[int]) -> Gap:
    named = ", ".join(map(str, pids[:_MAX_BLOCKED_PIDS]))
    return Gap(f"process {named}", "reading it blocks, as on a mount that does not answer")


def find_gaps(
    seen: Sequence[Observation],
    facts: Mapping[int, Facts],
    snapshots: Mapping[int, Snapshot],
    launched: bool,
    unwritten: Collection[int] = (),
) -> list[Gap]:
    """Return the gaps of one sample.

    `launched` says that the job was started under `whyhang run`. `unwritten` has the pids whose probes cannot write.
    """
    alive = [one for one in seen if one.process.state != "exited"]
    gaps = [
        _stacks_gap(alive, launched),
        _unwritten_gap(alive, unwritten),
        _free_threading_gap(alive, facts),
        _notebook_gap(alive, snapshots),
        _unprobed_gap(alive, unwritten) if launched else NOT_LAUNCHED,
        _unranked_gap(alive),
        *_history_gaps(alive, facts, snapshots),
    ]
    if any(one.gpu_vendor == "AMD" for one in alive):
        gaps.append(AMD_GAP)
    if not procfs.shows_system_calls():
        gaps.append(_NO_SYSTEM_CALLS)
    gaps += _probe_failure_gaps(facts)
    gaps += unmatched_gaps(facts.values())
    return [gap for gap in gaps if gap is not None]


def _name(seen: Sequence[Observation]) -> str:
    """Name the ranks among these processes, or else the first process."""
    ranks = [one.process.rank for one in seen if one.process.rank is not None]
    return name_ranks(ranks) if ranks else f"process {seen[0].stat.pid}"


def _stacks_gap(alive: Sequence[Observation], launched: bool) -> Gap | None:
    """Return the gap for stacks that could not be read. A helper's matter only if we may not trace it."""
    trainers = [one for one in alive if one.has_torch or one.process.rank is not None]
    unread = [one for one in trainers or alive if one.dump.failure]
    if unread:
        first = unread[0]
        reason = tracing_gap(first.stat.pid, launched) or Gap(PYTHON_STACKS, first.dump.failure or "")
        return replace(reason, what=f"{PYTHON_STACKS} of {_name(unread)}", kind="stacks")
    for one in alive:
        refusal = tracing_gap(one.stat.pid, launched) if one.dump.failure else None
        if refusal:
            return refusal
    return None


def _unwritten_gap(alive: Sequence[Observation], unwritten: Collection[int]) -> Gap | None:
    affected = [one for one in alive if one.stat.pid in unwritten]
    if not affected:
        return None
    why = "the probe cannot write to its folder"
    return Gap(f"{_HISTORY} of {_name(affected)}", why, "Point TMPDIR at a local disk with room.")


def _free_threading_gap(alive: Sequence[Observation], facts: Mapping[int, Facts]) -> Gap | None:
    affected = [one for one in alive if one.stat.pid in facts and not facts[one.stat.pid].has_a_gil]
    if not affected:
        return None
    why = "without a GIL, reading them could crash the job"
    return Gap(f"the locks, futures and asyncio tasks of {_name(affected)}", why, "Rerun with PYTHON_GIL=1.")


def _notebook_gap(alive: Sequence[Observation], snapshots: Mapping[int, Snapshot]) -> Gap | None:
    kernels = [one for one in alive if one.stat.pid not in snapshots and _is_a_resting_kernel(one.process)]
    if not kernels:
        return None
    return Gap(
        what=f"whether the notebook in {_name(kernels)} is between cells, or awaiting in one",
        why="from outside, a cell that is stuck in a top-level `await` looks like a kernel at rest",
        remedy="If a cell is running, start Jupyter under `whyhang run`.",
        kind="cells",
    )


def _is_a_resting_kernel(process: Process) -> bool:
    main = process.main_thread
    return main is not None and serves_cells(main.stack) and rests_in_an_event_loop(main.stack)


def _unprobed_gap(alive: Sequence[Observation], unwritten: Collection[int]) -> Gap | None:
    """Return the gap for the processes that use torch without the probe. It gives the reason of the first."""
    affected = []
    reasons = []
    for one in alive:
        if not one.lacks_the_probe or one.stat.pid in unwritten or not one.process.python:
            continue
        main = one.process.main_thread
        if reason := why_unprobed(one.stat.pid, one.environment, main.stack if main else ()):
            affected.append(one)
            reasons.append(reason)
    if not affected:
        return None
    return Gap(f"{_HISTORY} of {_name(affected)}", reasons[0].why, reasons[0].remedy)


def _unranked_gap(alive: Sequence[Observation]) -> Gap | None:
    pids = [str(one.stat.pid) for one in alive if one.process.communicates]
    if not pids:
        return None
    why = "no launcher, variable or option says which is which"
    return Gap(f"the ranks of processes {some(pids, _MAX_UNRANKED_PIDS)}", why, "Start each with RANK set.")


def _probe_failure_gaps(facts: Mapping[int, Facts]) -> list[Gap]:
    """Return a gap for each different error that a part of a probe has met."""
    parts = {}
    for own in facts.values():
        for part, why in own.failures.items():
            parts[scrub(why)] = part
    return [Gap(f"one part of the probe ({part})", why, "Please report this.") for why, part in parts.items()]


def _history_gaps(
    alive: Sequence[Observation], facts: Mapping[int, Facts], snapshots: Mapping[int, Snapshot]
) -> list[Gap]:
    """Return what is missing from the ranks' histories, with one gap for all ranks that miss the same."""
    affected: dict[Gap, list[Observation]] = {}
    for one in alive:
        own = facts.get(one.stat.pid)
        if own is None or not own.joined or one.process.state != "alive":
            continue
        if gap := _history_gap(one.process, own, snapshots.get(one.stat.pid)):
            affected.setdefault(gap, []).append(one)
    return [replace(gap, what=gap.what.format(ranks=_name(ranks))) for gap, ranks in affected.items()]


def _history_gap(process: Process, facts: Facts, snapshot: Snapshot | None) -> Gap | None:
    """Return what is missing from one rank's history. The gap's `what` has a `{ranks}` to fill in."""
    history = process.history
    if snapshot is None:
        return None if history else Gap(_ALL_COLLECTIVES, "its probe did not answer, as when the GIL is held")
    if snapshot.captured_collectives:
        why = "nothing records the replay of a CUDA graph"
        return Gap("some collectives of {ranks}", why, "Rerun without CUDA graphs.")
    unreadable = Gap(_ALL_COLLECTIVES, "its Flight Recorder could not be read")
    if history is None:
        if facts.lost_count and not process.serving:
            return Gap(_ALL_COLLECTIVES, "without a Flight Recorder, they cannot be counted after DDP's `join`")
        return unreadable

    counted_by_the_probe = [log for log in history.groups if log.by_probe and log.issued]
    if facts.unknown_torch and any(log.backend in snapshot.dumps for log in counted_by_the_probe):
        version = facts.versions.get("torch", "")
        why = f"torch {version} is newer than whyhang knows, and its Flight Recorder disagrees with the calls seen"
        return Gap("the Flight Recorder of {ranks}", why, "Upgrade whyhang.")
    unrecorded = [log for log in counted_by_the_probe if log.completed is None]
    if unrecorded:
        return _unrecorded_gap(process, unrecorded)
    if not history.completion_known:
        if _has_a_hooked_recorder(history):
            what = "which sends and receives of {ranks} have finished"
            return Gap(what, EARLY_BATCHES, "Rerun with torch 2.16 or later.")
        return unreadable
    waits_beside = any(group.waits for group in process.side_groups)
    if not history.pending and not waits_beside and any(map(_rests_in_a_collective, process.threads)):
        return Gap("the group and size of the call that {ranks} made last", "it left no record")
    return None


def _unrecorded_gap(process: Process, logs: Sequence[GroupLog]) -> Gap:
    """Return the gap for groups whose calls only the probe has seen. It cannot tell when a GPU finishes them."""
    backend = min(log.backend or "" for log in logs)
    remedy = ""
    for name, value in process.environment.items():
        if _SILENCES_THE_RECORDER.fullmatch(f"{name}={value}"):
            remedy = f"Rerun without {name}={value}."
            break
    why = f"no Flight Recorder was seen to record `{backend}`"
    return Gap("which collectives of {ranks} have finished", why, remedy)


def _has_a_hooked_recorder(history: History) -> bool:
    return any(log.backend in HOOKED_NCCL and not log.by_probe for log in history.groups)


def _rests_in_a_collective(thread: Thread) -> bool:
    if thread.activity is None or thread.activity.still_for_s < SETTLED_S:
        return False
    return operation_in(thread.stack) not in (None, "backward", *RENDEZVOUS)
