"""What an event loop and its tasks are waiting for."""

from whyhang.knowledge import syntax
from whyhang.knowledge.stacks import (
    library_part,
    own_code,
    own_frame,
    own_stack,
    rests_in_an_event_loop,
    runs_a_cell,
    serves_a_notebook,
)
from whyhang.knowledge.waits import wait_of_a_task
from whyhang.model import Job, Process, State, Thread, Wait


def tasks_of(process: Process, thread: Thread) -> list[Thread]:
    return [task for task in process.tasks if task.loop == thread.ident]


def is_in_a_loop(thread: Thread, line: str) -> bool:
    """And runs no task. A uvloop that is run directly leaves no frame, so only the probe or the user's `line` tells."""
    if thread.rests_in_loop or rests_in_an_event_loop(own_stack(thread.stack)):
        return True
    polls = thread.syscall is not None and thread.syscall.kind == "poll"
    return polls and (syntax.calls(line, "run_forever") or syntax.calls(line, "run_until_complete"))


def wait_of_loop(process: Process, thread: Thread) -> Wait:
    if serves_a_notebook(thread.stack) and not any(runs_a_cell(task.stack) for task in tasks_of(process, thread)):
        return Wait("prompt", "notebook")
    call, peers = thread.syscall, {file.name: file.peer for file in process.files}
    is_closed = call is not None and call.kind == "poll" and all(peers.get(name) in peers for name in call.files)
    return Wait("event_loop", endless=is_closed and not (call and call.timed))


def state_of_task(job: Job, process: Process, task: Thread, rank: int | None) -> State:
    source = job.source(own_frame(task.stack))
    wait = Wait("awaits", "results") if task.future_owners else wait_of_a_task(library_part(task.stack))
    wait = wait or (Wait("socket") if syntax.receives(source.text) else Wait("awaits", "async_future"))
    blocks = [block for block in source.blocks if block.kind in ("loop", "except")]
    if wait.kind == "poll" and (not blocks or blocks[0].kind == "except"):
        wait = Wait("poll", "retry" if blocks else "sleep")
    wait = wait._replace(target=task.wants.name if task.wants else "")
    return State(wait.kind, process, task, rank, wait, routine=wait.kind == "poll" and _goes_on_for_ever(job, task))


def _goes_on_for_ever(job: Job, task: Thread) -> bool:
    sources = list(map(job.source, own_code(task.stack)))
    verdicts = [
        syntax.has_no_end_in_sight(loop, [b for b in (*source.bypasses, *source.later_breaks) if b.breaks], False)
        for source in sources
        for loop in syntax.loops_at(source)
    ]
    return all(verdicts) and (bool(verdicts) or not sources)
