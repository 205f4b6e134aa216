"""The processes that have crashed or been killed, as a launcher, a scheduler or the kernel reports it."""

import signal
from collections.abc import Iterator

from whyhang.analysis.event_log import FailureSignal, Log, ranks_of, signal_from
from whyhang.analysis.live.states.endings import ended
from whyhang.knowledge import programs
from whyhang.knowledge.events.comparisons import SIZE_MISMATCH
from whyhang.knowledge.events.errors import CRASH
from whyhang.knowledge.events.host import KERNEL_OOM
from whyhang.knowledge.events.launchers import EXIT, FORCED, SIGNALLED, STOPPED
from whyhang.knowledge.events.schedulers import CANCELLED, HOST_OOM
from whyhang.knowledge.faults import CRASHES
from whyhang.model import Event, Fact

_MAX_MEMORY_LINES_SHOWN = 2


def kills(log: Log) -> Iterator[FailureSignal]:
    """Yield at most one signal. An exit status comes first, because it names the rank and shows that it ended."""
    memory_kills = _kills_for_memory(log)
    if exits := _exits_by_a_crash(log):
        yield _crashed(exits, memory_kills)
    elif memory_kills:
        yield _out_of_host_memory(log, memory_kills)
    elif crashes := log.not_after(log.of(CRASH), [*log.time_outs, *log.of(SIZE_MISMATCH)]):
        yield signal_from(CRASH, crashes, ranks_of(crashes))


def _exits_by_a_crash(log: Log) -> list[Event]:
    """Return the exits by a crash or a kill that were no part of tearing the job down."""
    ended_by_the_launcher = {event.values["pid"] for event in log.of(STOPPED, FORCED) if "pid" in event.values}
    of_workers = []
    of_tasks = []
    other_exits = []
    for event in log.of(EXIT):
        if event.number("status") not in CRASHES:
            other_exits.append(event)
        elif event.values.get("pid") in ended_by_the_launcher:
            continue
        elif "tasks" in event.values:
            of_tasks.append(event)
        else:
            of_workers.append(event)
    # Slurm and mpirun end the survivors with KILL.
    return [
        *log.not_after(of_workers, [*log.time_outs, *log.of(SIGNALLED)]),
        *log.not_after(of_tasks, [*log.time_outs, *log.of(CANCELLED), *other_exits]),
    ]


def _kills_for_memory(log: Log) -> list[Event]:
    """Return the kills for memory, wherever they stand: Slurm reports one only when the step ends."""
    pids = {event.values.get("pid") for event in log.of(EXIT)}
    found = log.of(HOST_OOM)
    for event in log.of(KERNEL_OOM):
        if event.values.get("pid") in pids or programs.may_be_of_a_job(event.values.get("name", "")):
            found.append(event)
    return found


def _crashed(exits: list[Event], memory_kills: list[Event]) -> FailureSignal:
    status = exits[0].number("status")
    alike = [event for event in exits if event.number("status") == status]
    death = ended(status, ranks_of(alike), alike)
    if memory_kills and status == -signal.SIGKILL:
        why = Fact(HOST_OOM.name, events=memory_kills[:_MAX_MEMORY_LINES_SHOWN])
        return death._replace(facts=[death.facts[0], why])
    return death


def _out_of_host_memory(log: Log, memory_kills: list[Event]) -> FailureSignal:
    """Return the signal of a kill for memory where no exit status says which rank it struck."""
    exits = log.of(EXIT)
    exits_in_words = [event for event in exits if "word" in event.values]
    events = [*memory_kills[:_MAX_MEMORY_LINES_SHOWN], *exits_in_words, *log.time_outs]
    found = signal_from(HOST_OOM, events, log.lone_silent)
    is_surely_of_this_job = bool(exits or log.of(HOST_OOM))
    if is_surely_of_this_job and not log.lone_silent:
        return found
    return found._replace(basis="inferred")
