"""How long each node of the wait graph has done no work. Waiting, polling and housekeeping are none."""

import functools
from collections.abc import Sequence

from whyhang.analysis.live.graph.nodes import Node, Operation
from whyhang.analysis.live.graph.root_causes import reachable
from whyhang.analysis.live.states import JobView
from whyhang.analysis.live.states.routine import is_routine
from whyhang.analysis.live.states.threads import idle_for
from whyhang.knowledge.devices import is_computing
from whyhang.knowledge.syntax import loops_at
from whyhang.model import Activity, Process
from whyhang.model.states import RENDEZVOUS

_HEAVY_BYTES_PER_S = 16_000
_ERRAND_S = 10.0
"""A monitor's child, such as nvidia-smi, is younger than this."""


class Work:
    def __init__(self, job: JobView, starts: Sequence[Node], involved: Sequence[Node]) -> None:
        self._job = job
        routine = {node for node in involved if node.routine or node.is_a_task}
        errands = [lead for node in routine for lead in node.leads if _is_an_errand(node, lead)]
        routine.update(thread for errand in errands for thread in errand.targets)
        awaited = [*starts, *(node for node in involved if node.thread and node not in routine)] if routine else []
        # A process that is ending waits for its monitor only because nobody has told that to stop.
        seen = reachable(awaited, lambda node: () if node.kind == "shutdown" and node.certain else _awaited_by(node))
        self._housekeeping = routine.difference(seen)
        self._roots = starts

    def idle_for(self, node: Node) -> float | None:
        return _least(self._since_it_worked(node), self._since_it_turned(node))

    def _since_it_turned(self, node: Node) -> float | None:
        """A loop with an end will get there. A daemon's heartbeat may count its beats, so that has to be awaited."""
        thread = node.thread
        if thread is None or thread.activity is None or thread.activity.turned_ago_s is None:
            return None
        if thread.daemon and node not in self._awaited:
            return None
        return thread.activity.turned_ago_s

    @functools.cached_property
    def _awaited(self) -> set[Node]:
        return set(reachable(self._roots, _awaited_by))

    def _since_it_worked(self, node: Node) -> float | None:
        job, activity = self._job, node.thread.activity if node.thread else None
        position = node.operation.position if node.operation else node.position
        # These poll a store, or wake beside Ray's own traffic.
        if node.kind in ("store", "actor") or (position and position.call.op in RENDEZVOUS):
            return activity.still_for_s if activity else None
        if node.kind == "idle_actor":  # A run of short calls is seldom caught in the act.
            return activity.strained_ago_s if activity else None
        if activity and node.is_a_task:
            return self._of_a_task(node, activity)
        if node.operation and not node.targets:
            return self._since_it_moved(node.operation)
        if node.kind == "silent" and node.process:
            return job.silent_hosts[node.process.host]
        if node.thread is None or node.process is None or node.kind == "exited":
            return None
        if node.kind == "prompt":
            return 0
        spinning = node.kind in ("collective", "device", "gil", "stopped") or node.wait.variety == "peers"
        if not spinning and node.process.uses_gpu and is_computing(job, node.process):
            return 0
        if activity and node in self._housekeeping:
            return _least(activity.strained_ago_s, activity.still_for_s if activity.has_moved else None)
        idle = (
            (self._of_a_loop if node.kind == "event_loop" else self._polling_for)(node, activity) if activity else None
        )
        idle = idle_for(node.thread, spinning=spinning) if idle is None else idle
        return idle if idle is None or node.kind == "collective" else _least(idle, node.process.gpu_worked_ago_s)

    def _of_a_task(self, node: Node, activity: Activity) -> float | None:
        """It works if it comes to a new place, or if it is needed and wakes from more than a poll."""
        if node in self._housekeeping or node.frame is None:
            return activity.still_for_s if activity.has_moved and node.frame else None
        loops = loops_at(self._job.source(node.frame))
        has_an_end = not loops or loops[0].text.split()[0] != "while"
        polls = node.kind == "poll" and (node.routine or node.wait.variety == "retry" or not has_an_end)
        polls |= node.thread is not None and node.thread.has_deadline
        return _least(activity.still_for_s, None if polls else activity.advanced_ago_s)

    def _of_a_loop(self, node: Node, activity: Activity) -> float | None:
        """What it computes only for tasks that poll is no work, nor what it sends and receives only for bystanders."""
        tasks = [task for task in node.targets if task.is_a_task]
        if not any(task.frame for task in tasks):
            return None

        def since(ago_s: float | None, for_whom: list[Node]) -> float | None:
            woke = (task.thread.activity.advanced_ago_s for task in for_whom if task.thread and task.thread.activity)
            last = _least(activity.still_for_s, *woke) or 0.0
            return ago_s if ago_s is None or len(for_whom) == len(tasks) else max(ago_s, last)

        computed = since(activity.computed_ago_s, [task for task in tasks if not self._only_polls(task)])
        moved = since(activity.moved_data_ago_s, [task for task in tasks if task not in self._housekeeping])
        is_heavy = activity.data_bytes >= _HEAVY_BYTES_PER_S * max(activity.window_s, 1)
        return 0 if is_heavy else _least(activity.still_for_s, computed, moved)

    def _only_polls(self, task: Node) -> bool:
        loop = next((block for block in self._job.source(task.frame).blocks if block.kind == "loop"), None)
        return task.kind == "poll" and loop is not None and loop.idles

    def _since_it_moved(self, operation: Operation) -> float | None:
        """Everyone is there, so bytes on the wire, or kernels ahead of it, are its work."""
        queued = (w.process for w in operation.waiters if w.process and w.position and w.position.on_device)
        if any(is_computing(self._job, process) for process in queued):
            return 0  # A host may queue it long before its GPU gets there.
        processes = [waiter.process for waiter in operation.waiters if waiter.process]
        moved = (
            thread.activity.strained_ago_s if is_routine(self._job, p, thread) else thread.activity.moved_data_ago_s
            for p in processes
            for thread in p.threads
            if thread.activity and thread.activity.moved_data_ago_s is not None
        )
        return _least(*moved, *(process.gpu_worked_ago_s for process in processes))

    def _polling_for(self, node: Node, activity: Activity) -> float | None:
        """Where the source shows that a thread only polls, or retries, the little that this costs is no work."""
        loop = next((block for block in self._job.source(node.frame).blocks if block.kind == "loop"), None)
        if node.kind != "poll" or loop is None or not (loop.idles or node.wait.variety == "retry"):
            return None
        # A socket's traffic is credited to every thread that woke meanwhile.
        is_anothers = loop.idles or self._has_a_busy_monitor(node.process)
        return _least(activity.still_for_s, activity.strained_ago_s, None if is_anothers else activity.moved_data_ago_s)

    def _has_a_busy_monitor(self, process: Process | None) -> bool:
        threads = (node.thread for node in self._housekeeping if node.process is process)
        return any(thread and thread.activity and thread.activity.moved_data_ago_s == 0 for thread in threads)


def _awaited_by(node: Node) -> list[Node]:
    return [*node.leads, *node.polled]


def _is_an_errand(monitor: Node, lead: Node) -> bool:
    child, parent = lead.process, monitor.process
    if lead.kind != "process" or child is None or parent is None:
        return False
    return child.parent == parent.pid and child.age_s is not None and child.age_s < _ERRAND_S


def _least(*times: float | None) -> float | None:
    return min((time for time in times if time is not None), default=None)
