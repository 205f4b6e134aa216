"""How a log ends: well, from outside, or with nothing wrong."""

import re
from collections.abc import Iterator
from datetime import datetime

from whyhang.analysis.event_log import FailureSignal, Log, line_of, ranks_of, signal_from
from whyhang.knowledge.events.errors import ALLOCATION_FAILED, ERROR
from whyhang.knowledge.events.job import (
    DONE,
    END,
    ENDS_BLANK,
    ENDS_BUILDING,
    ENDS_EXITING,
    ENDS_IN_INIT,
    ENDS_INITIALISED,
    ENDS_MET,
    ENDS_OUT_OF_MEMORY,
    ENDS_SHORT,
    ENDS_STARTING,
    ENDS_TORN_DOWN,
    ENDS_TRAINING,
    ENDS_WARNED,
    EXITING,
    EXTENSIONS_ROOT,
    FINISHED,
    PROGRESS,
    UNFINISHED,
)
from whyhang.knowledge.events.launchers import HUNG_UP, INTERRUPTED, SIGNALLED, TERMINATED
from whyhang.knowledge.events.nccl import COMM, LINK, NCCL_WARNING, VERSION
from whyhang.knowledge.events.ras import RAS_OK
from whyhang.knowledge.events.rendezvous import STORE_PASSED
from whyhang.knowledge.events.schedulers import (
    CANCELLED,
    CANCELLED_AT_WORK,
    CANCELLED_WHEN_QUIET,
    NEVER_ENDED,
    PREEMPTED,
    TASK_FAILED,
)
from whyhang.model import Event, Fact

_TIME = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[T ](\d\d):(\d\d):(\d\d)")
_LONG_SILENCE_S = 1200
"""A job that had printed no progress for this long when it was cancelled is taken to have hung."""
_TRACEBACK_LINES = 30
"""A line is still the last thing that a job said if no more than a traceback's worth of lines follows it."""
_LINES_AFTER_A_PASTE = 2
"""A paste may end with this many lines that are not the job's, such as a prompt."""
_WORDS_OF_A_BARE_END = 3
"""A longer line says what was finished, as in "request completed with an error", and that is seldom the job."""
_LOSS_LINES_AFTER_THE_END = 2
"""This many lines with a loss may follow a line that says the job has finished. More mean that it trained on."""


def ended_well(log: Log) -> Event | None:
    """Return the line which shows that the job finished. A full progress bar does not: jobs hang after an epoch."""
    progress = log.of(PROGRESS)
    ends = _good_ends(log)
    communicators = log.of(COMM)
    if all(event.values.get("state") == "destroycomplete" for event in communicators):
        ends += communicators
    losses = [event for event in progress if "loss" in event.values]
    ends = log.not_before(ends, losses[:-_LOSS_LINES_AFTER_THE_END])
    if ends:
        return ends[-1]
    if progress and _reached_the_last_step(progress) and not log.of(UNFINISHED):
        return progress[-1]
    return None


def _good_ends(log: Log) -> list[Event]:
    """Return the lines which say that the job has finished, unless it had not reached the total that it states."""
    return [event for event in log.of(FINISHED) if "premature" not in event.values]


def step_of_training(log: Log) -> int | None:
    """Return the last step that a log names, other than one of evaluation. A batch counts if its line has no step."""
    steps = [event for event in log.of(PROGRESS) if "step" in event.values and "aside" not in event.values]
    on_the_last_line = [event for event in steps if line_of(event) == line_of(steps[-1])]
    of_the_optimizer = [event for event in on_the_last_line if "batch" not in event.values]
    steps = of_the_optimizer or on_the_last_line
    return steps[-1].number("step") if steps else None


def done_after_an_error(log: Log) -> Event | None:
    """Return a last line such as "finished" that follows an error, where nothing else says how the job ended.

    A script may have gone on to another program, which finished. Or it prints the word whatever happens. A launcher's
    or a scheduler's report of a failure settles that, and so does training that the error broke off.
    """
    errors = log.of(ERROR)
    last = [event for event in log.near_the_end(DONE) if len(event.text.split()) <= _WORDS_OF_A_BARE_END]
    if not errors or not last:
        return None
    if log.time_outs or log.of(PROGRESS) or log.of_types_that(lambda row: row.fatal):
        return None
    done = last[-1]
    for error in errors:
        if not (error.quote and done.quote and error.quote.file == done.quote.file):
            return None
        if error.quote.line >= done.quote.line:
            return None
    return done


def _reached_the_last_step(progress: list[Event]) -> bool:
    """Whether the last line of progress counts steps or epochs, and every count in it has reached its total."""
    counts: dict[str, str] = {}
    for event in progress:
        if event.text == progress[-1].text:
            counts.update(event.values)
    units = [unit for unit in ("step", "epoch") if unit in counts]
    if not units or counts.get("done") != counts.get("total"):
        return False
    return all(counts[unit] == counts.get(f"{unit}s") for unit in units)


def after_a_failed_task(log: Log) -> list[Event]:
    """Return the lines in which Slurm, from 25.05, says that it cancels a step because one of its tasks has failed."""
    return [event for event in log.of(CANCELLED) if event.values.get("why", "").startswith("TASK")]


def ended_from_outside(log: Log) -> Iterator[FailureSignal]:
    """Yield the signals of a job that a scheduler, a signal or Ctrl-C ended."""
    if failed := after_a_failed_task(log):
        yield signal_from(TASK_FAILED, failed[:1])
        return
    if never_ended := _finished_but_never_exited(log):
        yield never_ended
    # A scheduler ends a job by sending signals, so its own line says more than theirs.
    if ending := _ended_by_the_scheduler(log) or _ended_by_a_signal(log):
        yield ending


def _finished_but_never_exited(log: Log) -> FailureSignal | None:
    """Return the signal of a job that said it had finished, and that had to be ended later in the same file."""
    finished = _good_ends(log)
    if not finished or not ended_well(log):
        return None
    last = finished[-1]
    if last.quote is None:
        return None
    later = log.not_before([*log.of(CANCELLED), *log.interrupts], [last])
    in_the_same_file = [event for event in later if event.quote and event.quote.file == last.quote.file]
    if not in_the_same_file:
        return None
    return signal_from(NEVER_ENDED, [last, *in_the_same_file])


def _ended_by_the_scheduler(log: Log) -> FailureSignal | None:
    cancellations = log.of(CANCELLED)
    progress = log.of(PROGRESS)
    quiet_s = None
    if cancellations and progress:
        quiet_s = _seconds_between(progress[-1].text, cancellations[-1].values.get("time", ""))
    was_long_quiet = quiet_s is not None and quiet_s >= _LONG_SILENCE_S

    if log.of(PREEMPTED) and not was_long_quiet:
        return signal_from(PREEMPTED, log.of(PREEMPTED))
    if not cancellations:
        return None
    events = [cancellations[-1], *progress[-1:]]
    if quiet_s is None:
        return FailureSignal(CANCELLED, [Fact(CANCELLED.name, number=0, events=events)])
    if was_long_quiet:
        return FailureSignal(CANCELLED_WHEN_QUIET, [Fact(CANCELLED_WHEN_QUIET.name, number=quiet_s, events=events)])
    facts = [Fact(CANCELLED_AT_WORK.name, number=max(quiet_s, 0), events=events)]
    if cancellations[-1].values.get("why") == "TIME LIMIT":
        facts.append(Fact("out_of_time"))
    return FailureSignal(CANCELLED_AT_WORK, facts)


def _ended_by_a_signal(log: Log) -> FailureSignal | None:
    # Launchers name a signal by its number or by its name.
    first_by_name = {event.values.get("name"): event for event in reversed(log.of(SIGNALLED))}
    if hang_up := first_by_name.get("1") or first_by_name.get("SIGHUP"):
        return signal_from(HUNG_UP, [hang_up])
    termination = first_by_name.get("15") or first_by_name.get("SIGTERM")
    if termination and not log.interrupts:
        return signal_from(TERMINATED, [termination])
    if events := log.interrupts or log.of(SIGNALLED):
        return signal_from(INTERRUPTED, events[:1])
    return None


def _seconds_between(earlier: str, later: str) -> float | None:
    """Return the time between the first dates in two texts, if each has one."""
    start = _time_in(earlier)
    end = _time_in(later)
    if start is None or end is None:
        return None
    return (end - start).total_seconds()


def _time_in(text: str) -> datetime | None:
    match = _TIME.search(text)
    if match is None:
        return None
    year, month, day, hour, minute, second = map(int, match.groups())
    try:
        return datetime(year, month, day, hour, minute, second)
    except ValueError:
        return None


def how_far(log: Log) -> Iterator[FailureSignal]:
    """Yield a signal for each stage of a job that the log shows. They matter only if it shows nothing wrong."""
    communicators = log.of(COMM)
    starting = [event for event in communicators if event.values.get("state") == "initstart"]
    failed_allocations = log.near_the_end(ALLOCATION_FAILED, _LINES_AFTER_A_PASTE)
    lines_of_stage = {
        ENDS_OUT_OF_MEMORY: [event for event in failed_allocations if "times" in event.values],
        ENDS_BUILDING: log.near_the_end(EXTENSIONS_ROOT),
        ENDS_EXITING: log.near_the_end(EXITING, _TRACEBACK_LINES)[-1:],
        ENDS_SHORT: _premature_end(log),
        ENDS_TRAINING: log.of(PROGRESS)[-1:],
        ENDS_IN_INIT: starting,
        ENDS_WARNED: log.of(NCCL_WARNING),
        ENDS_TORN_DOWN: [event for event in communicators if event.values.get("state") == "abortcomplete"],
        ENDS_INITIALISED: communicators[-2:],
        ENDS_MET: log.of(STORE_PASSED)[-1:],
        ENDS_STARTING: log.of(LINK, VERSION)[-2:],
    }
    absent = _only_rank_not_starting(starting)
    for stage, events in lines_of_stage.items():
        if events:
            # The absent rank is named and not accused: its lines may only be missing from the log.
            yield FailureSignal(stage, [Fact(stage.name, ranks_of(events), absent, events=events)])
    yield signal_from(ENDS_BLANK, log.of(RAS_OK) or log.of(END)[-1:])


def _premature_end(log: Log) -> list[Event]:
    """Return the count at which training stopped short, and then the later line which says that it has finished."""
    unfinished = log.of(UNFINISHED)
    claims = log.not_before(log.of(FINISHED), unfinished)
    return [unfinished[-1], claims[-1]] if unfinished and claims else []


def _only_rank_not_starting(starting: list[Event]) -> tuple[int, ...]:
    """Return the rank that has not begun to set up NCCL's communicator, if all the others have."""
    ranks = ranks_of(starting)
    if not ranks:
        return ()
    size = starting[0].number("size") or 0
    if len(ranks) != size - 1:
        return ()
    return tuple(set(range(size)) - set(ranks))
