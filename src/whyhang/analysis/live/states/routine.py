"""Threads that keep house: monitors, heartbeats and uploaders of metrics, told by their habits and their loops."""

from whyhang.knowledge.stacks import own_code, runs_a_task
from whyhang.knowledge.syntax import has_no_end_in_sight, loops_at
from whyhang.model import Job, Process, Thread


def is_routine(job: Job, process: Process, thread: Thread) -> bool:
    """It says nothing of how much the thread does, or of who waits for it."""
    trains = process.rank is not None or bool(process.step)
    if thread.activity is None or (trains and thread is process.trainer) or runs_a_task(thread.stack):
        return False
    if any(task.loop == thread.ident and own_code(task.stack) for task in process.tasks):
        return False  # Each task is judged for itself.
    if not thread.activity.paced:
        return _listens_to_its_own_process(process, thread)
    is_aside = bool(thread.daemon) or not trains
    sources = list(map(job.source, own_code(thread.stack)))
    if not all(source.text for source in sources) or (process.python and not thread.native and not thread.stack):
        return False
    verdicts = [
        has_no_end_in_sight(loop, [b for b in (*source.bypasses, *source.later_breaks) if b.breaks], is_aside)
        for source in sources
        for loop in loops_at(source)
    ]
    return all(verdicts) and (bool(verdicts) or not sources)


def _listens_to_its_own_process(process: Process, thread: Thread) -> bool:
    """Whether that is work depends on the thread that writes."""
    awaited = thread.syscall.files if thread.syscall and thread.syscall.kind in ("read", "poll") else ()
    peers = {file.name: file.peer for file in process.files}
    return bool(awaited) and not thread.main and all(peers.get(name) in peers for name in awaited)
