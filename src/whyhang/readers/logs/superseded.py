"""Later progress cancels an earlier wait, and a restart that trains cancels the attempt before it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from whyhang.readers.logs.parser import LogMatch

_FATAL = frozenset({
    "timeout", "watchdog_stuck", "exit", "crash", "cancelled", "host_oom", "store_timeout", "connect_timeout",
    "size_mismatch", "fingerprint", "desync_late", "signalled", "engine_stuck", "node_failed",
})  # fmt: skip
_START_UP = frozenset(
    {
        "store_wait",
        "connect_retry",
        "name_unknown",
        "member_started",
        "nccl_retry",
        "engine_waits",
        "port_taken",
        "unplaced",
    }
)
_ONLY_AS_LAST_WORDS = ("name_unknown", "engine_waits", "unplaced")
_PAST_START_UP = frozenset({"store_passed", "timeout", "gloo_timeout", "barrier_late", "watchdog_stuck", "finished"})
_SURVIVABLE = (
    "horovod_", "barrier_", "gloo_timeout", "peer_gone", "thread", "error", "out_of_memory", "cuda_error", "ras_",
    "ib_", "nccl_", "loader_", "connect_failed", "port_taken", "key_timeout", "agent_rendezvous", "remote_error",
    "gil_held", "last_words", "worker_lost", "preempted", "store_gone", "cut_off",
)  # fmt: skip
_NOISY = (
    "error",
    "peer_gone",
    "last_words",
    "cuda_error",
    "nccl_",
    "loader_",
    "connect_",
    "agent_",
    "worker_lost",
    "store_gone",
    "cut_off",
)
_KEPT_OVER_RESTARTS = ("xid", "gpu", "iommu", "dma_", "fact", "world", "link", "version", "progress", "end")
_STEPS_THAT_CANCEL = 3
"""A rank may print a line or two before it notices that another is gone."""
_LAST_WORDS_CHARACTERS = 400


def drop_superseded(log_matches: list[LogMatch]) -> list[LogMatch]:
    """Of what is dropped from a file, the last wait stays, as a sighting of kind `recovered`."""
    files: dict[str, list[LogMatch]] = defaultdict(list)
    for seen in log_matches:
        files[seen.quote.file].append(seen)
    for file in files.values():
        _mark_end(file)
        for seen in file:
            if seen.kind == "cut_off" and file[-1].order - seen.order <= _LAST_WORDS_CHARACTERS:
                seen.values["last"] = "yes"
    kinds = {seen.kind for seen in log_matches}
    trains, ends_well = "progress" in kinds, "finished" in kinds and not kinds & _FATAL
    kept: list[LogMatch] = []
    for file in files.values():
        elsewhere = not any(seen.kind in ("progress", "finished") for seen in file)
        restart = _last_restart(file)
        gone = {id(s): s for s in file if s.order < restart and not s.kind.startswith(_KEPT_OVER_RESTARTS)}
        gone |= {id(s): s for s in _outlived(file, trains and elsewhere, ends_well and elsewhere)}
        late = set(map(id, [*_second_interrupts(file), *(_on_the_way_out(file) if ends_well else ())]))
        kept += [seen for seen in file if id(seen) not in gone and id(seen) not in late]
        waits = [s for s in gone.values() if s.kind.startswith((*_FATAL, *_SURVIVABLE, "store_wait", "name_unknown"))]
        if last := max(waits, key=lambda seen: seen.order, default=None):
            kept.append(LogMatch("recovered", {}, last.origin, last.quote, last.order))
    return sorted(kept, key=lambda seen: seen.order)


def _mark_end(file: list[LogMatch]) -> None:
    """Jobs say that all sorts of things are done. It is the job itself where Python's exit comes next."""
    for seen, following in itertools.pairwise(seen for seen in file if seen.kind != "bar"):
        if seen.kind == "done" and following.kind == "exiting":
            seen.kind = "finished"


def _last_restart(file: list[LogMatch]) -> int:
    """A launcher's banner may be another node's, so it counts only when nothing fails after it."""
    trains = fails = False
    restart, steps = 0, list[int]()
    for seen in reversed(file):
        steps += [seen.order] * (seen.kind == "progress")
        if seen.kind == "preempted" and len(set(steps)) > 2 * _STEPS_THAT_CANCEL and "slurm" in seen.values:
            return restart or steps[-1]  # Slurm appends the next attempt to the same file.
        if restart and seen.kind in _FATAL:
            return restart
        if trains and not restart and (seen.kind == "restarted" or (seen.kind == "started" and not fails)):
            restart = seen.order
        trains, fails = trains or seen.kind == "progress", fails or seen.kind in _FATAL
    return 0


def _outlived(file: list[LogMatch], trains_elsewhere: bool, ends_well_elsewhere: bool) -> Iterator[LogMatch]:
    """Progress counts up to the next fatal line only: after that it may be a buffer that is flushed late."""
    later: dict[str, set[str]] = defaultdict(set)
    bars: set[str] = set()
    started, finished, end = trains_elsewhere, ends_well_elsewhere, file[-1].order
    for seen in reversed(file):
        steps = max(map(len, later.values()), default=0)
        if seen.kind == "progress":
            for name in seen.values.keys() & {"loss", "step", "epoch", "done"}:
                later[name].add(seen.values[name])
        elif seen.kind == "bar":
            bars.add(seen.values["done"])
        elif "uncaught" in seen.values and finished and steps >= _STEPS_THAT_CANCEL:
            yield seen  # It was caught after all, at the top of the script.
        elif "shell" in seen.values and (finished or steps >= _STEPS_THAT_CANCEL):
            yield seen  # It was another of the script's commands.
        elif seen.kind in _FATAL or "uncaught" in seen.values:
            later, bars, finished = defaultdict(set), set(), False
        elif seen.kind in _START_UP:
            if started or steps or (seen.kind in _ONLY_AS_LAST_WORDS and end - seen.order > _LAST_WORDS_CHARACTERS):
                yield seen
        elif seen.kind == "allocation_failed":
            if max(steps, len(bars)) >= _STEPS_THAT_CANCEL:
                yield seen
        elif seen.kind.startswith(_SURVIVABLE) and "state" not in seen.values:  # py-spy's dumps are pasted anywhere.
            ended_well = finished and (steps or seen.kind not in ("thread", "error"))
            # A bar with no name may be the very work that others wait for, so it outlives errors but not waits.
            moved = max(steps, len(bars) if seen.kind in ("error", "out_of_memory") else 0)
            if moved >= _STEPS_THAT_CANCEL or ended_well:
                yield seen
        started = started or seen.kind in _PAST_START_UP or seen.values.get("state") == "initcomplete"
        finished = finished or seen.kind == "finished"


def _on_the_way_out(file: list[LogMatch]) -> list[LogMatch]:
    """What a job prints after its end is noise, unless its own program failed there, as in saving the model."""
    ends = [seen for seen in file if seen.kind in ("finished", "progress")]
    start = next((seen.order for seen in ends if seen.kind == "finished"), None)
    if start is None:
        return []
    steps = [seen.order for seen in ends if "loss" in seen.values][:-2]
    end = max([start, *steps])
    after = [seen for seen in file if seen.order > end and seen.kind.startswith(_NOISY)]
    errors = [seen for seen in after if seen.stack and seen.role not in ("peer", "network", "rendezvous")]
    is_confirmed = bool(errors) and ends[-1].kind == "finished" and ends[-1].order > errors[-1].order
    failed = [s for s in errors if "uncaught" in s.values or not (is_confirmed or _is_aside(s))]
    return [] if failed else after


def _is_aside(error: LogMatch) -> bool:
    functions = ("_bootstrap_inner", "_exitfunc", "__del__", "_run_finalizers", "_exit_function")
    return "thread" in error.values or any(frame.function in functions for frame in error.stack)


def _second_interrupts(file: list[LogMatch]) -> list[LogMatch]:
    """After one Ctrl-C, the next finds processes that are only shutting down."""
    interrupts = [seen for seen in file if seen.values.get("type") == "KeyboardInterrupt"]
    functions = ("_shutdown", "_exit_function", "_run_finalizers", "__del__")
    ending = [seen for seen in interrupts if any(frame.function in functions for frame in seen.stack)]
    return ending if interrupts and interrupts[0] not in ending[:1] else []
