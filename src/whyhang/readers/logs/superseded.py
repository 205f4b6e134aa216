"""Later progress cancels an earlier wait, and a restart that trains cancels the attempt before it.

The flags of each `EventType` say what can cancel it.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator

from whyhang.knowledge.events import EventType, errors, job, launchers, schedulers
from whyhang.readers.logs.parser import LogMatch
from whyhang.readers.logs.routine_errors import routine_errors
from whyhang.readers.logs.totals import is_a_good_end, mark_unfinished_training

logger = logging.getLogger(__name__)

_STEPS_THAT_CANCEL = 3
"""A rank may print a line or two before it notices that another is gone."""
_MATCHES_AFTER_A_REQUEUE = 2 * _STEPS_THAT_CANCEL
"""More matches of progress than this show a new attempt. One line often gives two: a step and a loss."""
_LATE_LOSSES = 2
"""So many lines with a loss may follow the end of a job's training, from other ranks or from a buffer."""
_END_OF_FILE_CHARACTERS = 400
"""A file ends with a match if at most so much text follows it."""
_PROGRESS_FIELDS = frozenset({"loss", "step", "epoch", "done"})

_SIDE_FUNCTIONS = ("_bootstrap_inner", "_exitfunc", "__del__", "_run_finalizers", "_exit_function")
"""Python's own functions below a thread or a finaliser, whose errors do not fail the program."""
_SHUTDOWN_FUNCTIONS = ("_shutdown", "_exit_function", "_run_finalizers", "__del__")
"""Python's own functions below a process that is exiting."""
_ROLES_OF_A_LOST_PEER = ("peer", "network", "rendezvous")


def drop_superseded(matches: list[LogMatch]) -> list[LogMatch]:
    """Return the matches that still hold. Of those dropped from a file, the last wait stays, as a `RECOVERED`."""
    files: dict[str, list[LogMatch]] = defaultdict(list)
    for match in matches:
        files[match.quote.file].append(match)
    kept: list[LogMatch] = []
    for file in files.values():
        _mark_the_jobs_end(file)
        kept += mark_unfinished_training(file)
        _mark_a_last_traceback(file)

    kinds = {match.kind for match in matches}
    job_trains = job.PROGRESS in kinds
    job_ends_well = any(map(is_a_good_end, matches)) and not any(kind.fatal for kind in kinds)
    for file in files.values():
        kept += _still_holding(file, job_trains=job_trains, job_ends_well=job_ends_well)
    return sorted(kept, key=lambda match: match.order)


def _still_holding(file: list[LogMatch], job_trains: bool, job_ends_well: bool) -> list[LogMatch]:
    # A file with no progress of its own, such as stderr, goes by that of the others.
    is_silent = not any(match.kind in (job.PROGRESS, job.FINISHED) for match in file)
    future = _Future(
        end_order=file[-1].order,
        has_started=is_silent and job_trains,
        has_finished=is_silent and job_ends_well,
    )
    cancelled = [*_before_the_last_restart(file), *future.outlived(file)]
    noise = _second_interrupts(file)
    if job_ends_well:
        noise += _noise_after_the_end(file)

    dropped = {id(match) for match in (*cancelled, *noise)}
    if dropped:
        logger.debug("Later lines cancel %d matches in %s", len(dropped), file[0].quote.file)
    routine = [error for error in routine_errors(file) if id(error.match) not in dropped]
    dropped.update(id(error.match) for error in routine)
    kept = [match for match in file if id(match) not in dropped]
    noted = [match for match in cancelled if _is_noted_if_cancelled(match.kind)]
    if routine:
        kept.append(routine[-1].match.in_its_place(job.RECOVERED, {"times": str(routine[-1].recoveries)}))
    elif noted:
        last = max(noted, key=lambda match: match.order)
        kept.append(last.in_its_place(job.RECOVERED, {}))
    return kept


def _is_noted_if_cancelled(kind: EventType) -> bool:
    return kind.fatal or kind.survivable or kind.noted_if_cancelled


def _mark_the_jobs_end(file: list[LogMatch]) -> None:
    """Take "done" for the job's own end where Python's exit comes next. Jobs say it of all sorts of things."""
    without_bars = (match for match in file if match.kind is not job.BAR)
    for match, following in itertools.pairwise(without_bars):
        if match.kind is job.DONE and following.kind is job.EXITING:
            match.kind = job.FINISHED


def _mark_a_last_traceback(file: list[LogMatch]) -> None:
    """Mark the tracebacks that are cut off by the end of the file."""
    for match in file:
        if match.kind is errors.CUT_OFF and file[-1].order - match.order <= _END_OF_FILE_CHARACTERS:
            match.values["last"] = "yes"


def _before_the_last_restart(file: list[LogMatch]) -> list[LogMatch]:
    restart_order = _last_restart(file)
    if restart_order is None:
        return []
    return [match for match in file if match.order < restart_order and not match.kind.outlasts_restart]


def _last_restart(file: list[LogMatch]) -> int | None:
    """Return the order at which the last attempt begins, if an earlier one failed and the last one trains."""
    restart_order = None
    later_progress_orders: set[int] = set()
    fails_later = False
    for match in reversed(file):
        # Slurm appends the next attempt to the same file.
        is_requeued = match.kind is schedulers.PREEMPTED and "slurm" in match.values
        if is_requeued and len(later_progress_orders) > _MATCHES_AFTER_A_REQUEUE:
            return restart_order or min(later_progress_orders)
        if restart_order and match.kind.fatal:
            return restart_order

        # A launcher's banner may be another node's, so it counts only when nothing fails after it.
        is_banner = match.kind is launchers.STARTED and not fails_later
        is_restart = match.kind is launchers.RESTARTED or is_banner
        if is_restart and later_progress_orders and not restart_order:
            restart_order = match.order

        if match.kind is job.PROGRESS:
            later_progress_orders.add(match.order)
        if match.kind.fatal:
            fails_later = True
    return None


class _Future:
    """What the job went on to do after a line, gathered while its file is read backwards.

    Progress counts up to the next fatal line only: after that it may be a buffer that is flushed late.
    """

    def __init__(self, end_order: int, has_started: bool, has_finished: bool) -> None:
        self._end_order = end_order
        self._has_started = has_started
        self._has_finished = has_finished
        self._progress: dict[str, set[str]] = defaultdict(set)
        """The distinct values of each field of progress."""
        self._bar_counts: set[str] = set()

    def outlived(self, file: list[LogMatch]) -> Iterator[LogMatch]:
        """Yield the waits and errors that the job got past, the latest first."""
        for match in reversed(file):
            if match.kind is job.PROGRESS:
                for name in match.values.keys() & _PROGRESS_FIELDS:
                    self._progress[name].add(match.values[name])
            elif match.kind is job.BAR:
                self._bar_counts.add(match.values["done"])
            elif self._only_seems_fatal(match):
                yield match
            elif match.kind.fatal or "uncaught" in match.values:
                self._progress.clear()
                self._bar_counts.clear()
                self._has_finished = False
            elif self._cancels(match):
                yield match

            if match.kind.shows_start_up_is_over or match.values.get("state") == "initcomplete":
                self._has_started = True
            if is_a_good_end(match):
                self._has_finished = True

    @property
    def _steps(self) -> int:
        return max(map(len, self._progress.values()), default=0)

    def _only_seems_fatal(self, match: LogMatch) -> bool:
        trains_on = self._steps >= _STEPS_THAT_CANCEL
        if "uncaught" in match.values and self._has_finished and trains_on:
            return True  # It was caught after all, at the top of the script.
        # The shell may speak of another of the script's commands.
        return "shell" in match.values and (self._has_finished or trains_on)

    def _cancels(self, match: LogMatch) -> bool:
        kind = match.kind
        steps = self._steps
        if kind.of_start_up:
            is_at_the_end = self._end_order - match.order <= _END_OF_FILE_CHARACTERS
            return self._has_started or steps > 0 or (kind.only_at_the_end and not is_at_the_end)

        bar_steps = len(self._bar_counts) if kind.outlived_by_any_bar else 0
        has_moved_on = max(steps, bar_steps) >= _STEPS_THAT_CANCEL
        if kind.warns_in_passing:
            return has_moved_on

        is_py_spy_dump = "state" in match.values  # People paste those anywhere.
        if not kind.survivable or is_py_spy_dump:
            return False
        # One rank's stack or error is not cancelled by another's last words alone.
        needs_a_step = kind in (job.THREAD, errors.ERROR)
        ended_well = self._has_finished and (steps > 0 or not needs_a_step)
        return has_moved_on or ended_well


def _noise_after_the_end(file: list[LogMatch]) -> list[LogMatch]:
    """Return what a job prints after its end, unless its own program failed there, as in saving the model."""
    milestones = [match for match in file if match.kind in (job.FINISHED, job.PROGRESS)]
    finished_orders = [match.order for match in milestones if is_a_good_end(match)]
    if not finished_orders:
        return []
    loss_orders = [match.order for match in milestones if "loss" in match.values]
    end_order = max([finished_orders[0], *loss_orders[:-_LATE_LOSSES]])
    noise = [match for match in file if match.order > end_order and match.kind.noise_at_exit]

    tracebacks = [match for match in noise if match.stack and match.role not in _ROLES_OF_A_LOST_PEER]
    if any("uncaught" in match.values for match in tracebacks):
        return []
    if all(_is_beside_the_program(match) for match in tracebacks):
        return noise
    last = milestones[-1]
    ends_again_after_them = last.kind is job.FINISHED and last.order > tracebacks[-1].order
    return noise if ends_again_after_them else []


def _is_beside_the_program(error: LogMatch) -> bool:
    """Whether an error was raised in a side thread or a finaliser."""
    return "thread" in error.values or _is_within(error, _SIDE_FUNCTIONS)


def _second_interrupts(file: list[LogMatch]) -> list[LogMatch]:
    """Return the interrupts of a second Ctrl-C, which finds processes that are only shutting down."""
    interrupts = [match for match in file if match.values.get("type") == "KeyboardInterrupt"]
    if not interrupts or _is_within(interrupts[0], _SHUTDOWN_FUNCTIONS):
        return []
    return [match for match in interrupts if _is_within(match, _SHUTDOWN_FUNCTIONS)]


def _is_within(match: LogMatch, functions: tuple[str, ...]) -> bool:
    return any(frame.function in functions for frame in match.stack)
