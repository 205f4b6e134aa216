"""What a sample could not see, and what would show it."""

import re
from collections.abc import Collection, Mapping, Sequence

from whyhang.collect import procfs
from whyhang.collect.observe import Observation
from whyhang.collect.probe_files import Facts, Snapshot
from whyhang.collect.tracing import WHAT, tracing_gap
from whyhang.collect.unprobed import why_unprobed
from whyhang.knowledge.stacks import operation_in, rests_in_an_event_loop, serves_cells
from whyhang.model import Gap, Process
from whyhang.model.history import HOOKED_NCCL
from whyhang.model.process import SETTLED_S
from whyhang.model.quantities import some
from whyhang.model.ranks import name_ranks
from whyhang.model.secrets import scrub
from whyhang.model.states import RENDEZVOUS
from whyhang.readers.flight_recorder import EARLY_BATCHES

_HISTORY = "the history of collectives and caught errors"
_SILENCES_THE_RECORDER = re.compile(r".*(NCCL_BLOCKING_WAIT|USE_TORCHCOMMS|USE_NCCL2)=1|TORCH_.*_BUFFER_SIZE=0")
_SYSTEM_CALLS = Gap("waits for pipes, children and file locks", "this kernel shows no system calls, as under gVisor")
NOT_LAUNCHED = Gap(
    _HISTORY,
    "the job was not started under whyhang",
    "`whyhang run -- COMMAND` records them, and shows where a job went wrong, not only where it is stuck.",
)
AMD_GAP = Gap("GPU load", "AMD's GPUs are not read", "`rocm-smi` shows it.")


def changed_source(file: str) -> Gap:
    return Gap(f"the source of {file}", "it has changed since the job started", "Read the version that was launched.")


def _name(seen: Sequence[Observation]) -> str:
    ranks = [one.process.rank for one in seen if one.process.rank is not None]
    return name_ranks(ranks) if ranks else f"process {seen[0].stat.pid}"


def _why_unprobed(one: Observation) -> tuple[str, str] | None:
    main = one.process.main_thread
    return why_unprobed(one.stat.pid, one.environment, main.stack if main else ()) if one.process.python else None


def _history_gaps(
    alive: Sequence[Observation], facts: Mapping[int, Facts], snapshots: Mapping[int, Snapshot]
) -> list[Gap]:
    alike: dict[tuple[str, str, str], list[Observation]] = {}
    for one in alive:
        own = facts.get(one.stat.pid)
        joined = own is not None and own.joined and one.process.state == "alive"
        if own and joined and (lack := _lack(one.process, own, snapshots.get(one.stat.pid))):
            alike.setdefault(lack, []).append(one)
    return [Gap(what.format(_name(ranks)), why, remedy) for (what, why, remedy), ranks in alike.items()]


def _lack(process: Process, facts: Facts, snapshot: Snapshot | None) -> tuple[str, str, str] | None:
    history, everything = process.history, "the collectives of {}"
    if snapshot is None:
        return None if history else (everything, "its probe did not answer, as when the GIL is held", "")
    if snapshot.captured_collectives:
        return "some collectives of {}", "nothing records the replay of a CUDA graph", "Rerun without CUDA graphs."
    if history is None and facts.lost_count:
        return everything, "without a Flight Recorder, they cannot be counted after DDP's `join`", ""
    logs = history.groups if history else ()
    if facts.unknown_torch and any(log.by_probe and log.issued and log.backend in snapshot.dumps for log in logs):
        version = facts.versions.get("torch", "")
        why = f"torch {version} is newer than whyhang knows, and its Flight Recorder disagrees with the calls seen"
        return "the Flight Recorder of {}", why, "Upgrade whyhang."
    backends = sorted({log.backend or "" for log in logs if log.by_probe and log.issued and log.completed is None})
    from_a_hook = any(log.backend in HOOKED_NCCL and not log.by_probe for log in logs)
    if history and from_a_hook and not (history.completion_known or backends):
        return "which sends and receives of {} have finished", EARLY_BATCHES, "Rerun with torch 2.16 or later."
    if history is None or not (history.completion_known or backends):
        return everything, "its Flight Recorder could not be read", ""
    if backends:
        settings = list(filter(_SILENCES_THE_RECORDER.fullmatch, map("=".join, process.environment.items())))
        why = f"no Flight Recorder was seen to record `{backends[0]}`"
        return "which collectives of {} have finished", why, f"Rerun without {settings[0]}." if settings else ""
    waits = (t for t in process.threads if t.activity and t.activity.still_for_s >= SETTLED_S)
    if not history.pending and any(operation_in(t.stack) not in (None, "backward", *RENDEZVOUS) for t in waits):
        return "the group and size of the call that {} made last", "it left no record", ""
    return None


def _probe_gaps(
    alive: Sequence[Observation],
    facts: Mapping[int, Facts],
    snapshots: Mapping[int, Snapshot],
    unwritten: Collection[int],
) -> list[Gap]:
    """What only a probe can see, of the processes in which none could look."""
    gaps = []
    if mute := [one for one in alive if one.stat.pid in unwritten]:
        why = "the probe cannot write to its folder"
        gaps.append(Gap(f"{_HISTORY} of {_name(mute)}", why, "Point TMPDIR at a local disk with room."))
    if free := [one for one in alive if one.stat.pid in facts and not facts[one.stat.pid].has_a_gil]:
        why = "without a GIL, reading them could crash the job"
        gaps.append(Gap(f"the locks, futures and asyncio tasks of {_name(free)}", why, "Rerun with PYTHON_GIL=1."))
    if kernels := [one for one in alive if one.stat.pid not in snapshots and _is_a_resting_kernel(one.process)]:
        what = f"whether the notebook in {_name(kernels)} is between cells, or awaiting in one"
        why = "from outside, a cell that is stuck in a top-level `await` looks like a kernel at rest"
        gaps.append(Gap(what, why, "If a cell is running, start Jupyter under `whyhang run`.", "cells"))
    return gaps


def _is_a_resting_kernel(process: Process) -> bool:
    main = process.main_thread
    return main is not None and serves_cells(main.stack) and rests_in_an_event_loop(main.stack)


def find_gaps(
    seen: Sequence[Observation],
    facts: Mapping[int, Facts],
    snapshots: Mapping[int, Snapshot],
    launched: bool,
    unwritten: Collection[int] = (),
) -> list[Gap]:
    """`launched` says that the job was started under `whyhang run`. The probes of `unwritten` cannot write."""
    alive = [one for one in seen if one.process.state != "exited"]
    gaps = []
    trainers = [one for one in alive if one.has_torch or one.process.rank is not None]
    if blind := [one for one in trainers or alive if one.dump.failure]:
        reason = tracing_gap(blind[0].stat.pid, launched) or Gap(WHAT, blind[0].dump.failure or "")
        gaps.append(Gap(f"{WHAT} of {_name(blind)}", reason.why, reason.remedy, "stacks"))
    elif refused := [one for one in alive if one.dump.failure and tracing_gap(one.stat.pid)]:
        gaps += filter(None, [tracing_gap(refused[0].stat.pid, launched)])
    unprobed = [one for one in alive if one.has_torch and not one.process.probed and not one.stat.forked]
    unprobed = [one for one in unprobed if one.stat.pid not in unwritten]
    gaps += _probe_gaps(alive, facts, snapshots, unwritten)
    if not launched:
        gaps.append(NOT_LAUNCHED)
    elif missed := [(one, cause) for one in unprobed if (cause := _why_unprobed(one))]:
        gaps.append(Gap(f"{_HISTORY} of {_name([one for one, _ in missed])}", *missed[0][1]))
    if nameless := [one.stat.pid for one in alive if one.process.communicates]:
        why = "no launcher, variable or option says which is which"
        gaps.append(Gap(f"the ranks of processes {some(map(str, nameless), 4)}", why, "Start each with RANK set."))
    gaps += _history_gaps(alive, facts, snapshots)
    gaps += [AMD_GAP] * any(one.gpu_vendor == "AMD" for one in alive)
    gaps += [_SYSTEM_CALLS] * (not procfs.shows_system_calls())
    failures = {scrub(why): part for one in facts.values() for part, why in one.failures.items()}
    return gaps + [Gap(f"one part of the probe ({part})", why, "Please report this.") for why, part in failures.items()]
