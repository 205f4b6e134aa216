"""Whether a job with a server, and no inference engine, only rests. If it does not, what in it does more.

A server's loop shows that it rests. What is beside it has to show more, since a script that waits in vain looks much
like one that keeps its server running. The same goes for the other ranks, where one rank takes the requests.
"""

import functools
import signal
from collections.abc import Sequence

from whyhang.analysis.live.graph.connections import has_peers, listens_on_a_unix_socket, longest_wait_s
from whyhang.analysis.live.graph.followers import awaits_a_message, operation_of, senders_to
from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.producers import has_a_blocked_producer, has_lost_a_thread
from whyhang.analysis.live.graph.resting import is_at_a_request, only_waits, trains
from whyhang.analysis.live.graph.root_causes import reachable
from whyhang.analysis.live.graph.server_loops import (
    is_a_servers_loop,
    is_another_programs_rest,
    manages_workers,
    may_hide_a_request,
    reads_from_its_client,
    tasks_of,
)
from whyhang.analysis.live.graph.streams import streams_among
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.graph.wakings import has_woken, waits_once_a_request
from whyhang.analysis.live.states.endings import is_news_of_a_peer
from whyhang.analysis.live.states.request_loops import is_in_a_training_loop, takes_what_comes
from whyhang.analysis.live.states.routine import loops_without_end
from whyhang.knowledge import syntax, waits
from whyhang.knowledge.heads import head_of
from whyhang.knowledge.operations import RECEIVING
from whyhang.knowledge.programs import is_a_helper
from whyhang.knowledge.python_frames import in_process_connection
from whyhang.knowledge.server_frames import runs_a_server, serves_only_metrics
from whyhang.knowledge.stacks import library_part, own_code
from whyhang.model import Block, Kind, Process, WaitFlag

_NEVER_A_REST = (Kind.COLLECTIVE, Kind.LOCK, Kind.FILE_LOCK, Kind.LOADER, Kind.STORE, Kind.DEVICE, Kind.STOPPED)
_WAITS_FOR_AN_EVENT = (waits.SIGNAL, waits.ASYNC_EVENT, waits.ASYNC_FUTURE)
_WAITS_FOR_WORK = (waits.QUEUE_ITEM, waits.PROCESS_QUEUE_ITEM, waits.SHARED_SIGNAL, waits.POOL_TASK)
_READS_FROM_A_PROCESS = (waits.PROCESS_QUEUE_ITEM, waits.SHARED_SIGNAL, waits.PIPE, waits.SOCKET)
"""The waits for an item from a queue or a pipe of multiprocessing."""


class PlainServers:
    """The servers of a job. It is false for a job that has none. `drivers` are the starts that it would have anyway."""

    def __init__(self, around: Surroundings, drivers: Sequence[Node]) -> None:
        self._around = around
        self._job = around.job
        self._drivers = list(drivers)
        living = [process for process in self._job.processes if process.state != "exited"]
        self._processes = [process for process in living if not is_a_helper(process)]
        self._threads = [thread for process in self._processes for thread in around.threads(process)]
        self._loops = {thread for thread in self._threads if is_a_servers_loop(around, thread)}

    def __bool__(self) -> bool:
        return bool(self._serving_threads)

    @property
    def starts(self) -> list[Node]:
        """The threads whose progress is the job's: the drivers, unless those only keep a server running."""
        if self._drivers_rest:
            return self._owing or self._drivers
        if not self._hosts or any(trains(driver.process) for driver in self._drivers):
            return self._drivers
        # Where one rank of a server is held up, those that wait for a request say nothing of why.
        resting = [driver for driver in self._drivers if driver.rank is not None and self._is_fed(driver)]
        others = [driver for driver in self._drivers if driver not in resting and driver not in self.followers]
        return [*others, *self._handlers] if resting and others else self._drivers

    @functools.cached_property
    def followers(self) -> list[Node]:
        """The threads that wait for another rank to pass on a request."""
        return [thread for thread in self._threads if self._follows(thread)] if self._hosts else []

    @functools.cached_property
    def streams(self) -> list[Node]:
        """The handlers that stream, and wait for their next event."""
        found = []
        for process in self._processes:
            found += streams_among(self._around, process, _of_process(self._at_requests, process))
        return found

    @property
    def timed_out_at_rest(self) -> bool:
        """Whether the operation in which ranks waited for a request went on to reach its time-out."""
        stall = self._job.evidence.stall
        return stall is not None and stall.timed_out and bool(self.followers) and self.seem_to_rest

    @property
    def fail_for_a_dead_rank(self) -> bool:
        """Whether a rank has died, and another that now rests has had an error for it."""
        if not self._drivers_rest or self._handlers or not self._dead_ranks:
            return False
        return any(is_news_of_a_peer(process, error) for process in self._processes for error in process.errors)

    @property
    def seem_to_rest(self) -> bool:
        """Whether nothing in the job is seen to do more than wait for a request."""
        return self._drivers_rest and not self._owing

    @property
    def rest(self) -> bool:
        """Whether the job seems to rest, and nothing leaves that in doubt."""
        if not self.seem_to_rest or self.streams:
            return False
        if any(may_hide_a_request(self._around, loop) for loop in self._loops):
            return False
        if any(trains(follower.process) for follower in self.followers):
            return False  # They may train for each request, or be in a loop that the server's rank has left.
        return not any(self._may_await_more(node) for driver in self._drivers for node in self._below(driver))

    def keep_up(self, within_s: float) -> bool:
        """Whether the job only handles requests, and each has come, or has had a part of its answer, that recently."""
        handlers = self._handlers or self.streams
        if not self._drivers_rest or not handlers:
            return False
        return all(self._keeps_up(process, _of_process(handlers, process), within_s) for process in self._processes)

    def may_keep_up(self, within_s: float) -> bool:
        """Whether each handler has woken that recently, and nothing tells a new request from one more poll."""
        handlers = _doing_the_work(self._handlers)
        if not self._drivers_rest or not handlers:
            return False
        return all(
            one.process and listens_on_a_unix_socket(one.process) and has_woken(one, within_s) for one in handlers
        )

    def _keeps_up(self, process: Process, handlers: list[Node], within_s: float) -> bool:
        tasks = sum(handler.is_a_task for handler in handlers)
        count = max(tasks, len(handlers) - tasks)  # A task may have given its request to a thread.
        wait_s = longest_wait_s(self._around, process, count) if count else 0.0
        if wait_s is not None:
            return wait_s < within_s
        return all(
            has_woken(handler, within_s) and waits_once_a_request(self._job, handler)
            for handler in _doing_the_work(handlers)
        )

    @functools.cached_property
    def _serving_threads(self) -> list[Node]:
        """The loops, and the threads that run a handler in place of their loop."""
        in_a_handler = [one for one in self._threads if is_at_a_request(one) and runs_a_server(one.stack)]
        return [*self._loops, *in_a_handler]

    @functools.cached_property
    def _hosts(self) -> list[Process]:
        """The processes with a server whose requests may be work for the job."""
        threads = [node for node in self._serving_threads if node.thread and not serves_only_metrics(node.thread)]
        return [node.process for node in threads if node.process]

    def _is_a_host(self, process: Process | None) -> bool:
        return any(host is process for host in self._hosts)

    @functools.cached_property
    def _dead_ranks(self) -> list[Node]:
        exited = [process for process in self._job.ranks.values() if process.state == "exited"]
        return self._around.process_nodes(process for process in exited if not _has_finished(process))

    @functools.cached_property
    def _drivers_rest(self) -> bool:
        return bool(self) and all(map(self._keeps_a_server_running, self._drivers))

    @functools.cached_property
    def _owing(self) -> list[Node]:
        """The handlers that are at a request, or else whatever else does more than rest."""
        stopped = self._around.process_nodes(process for process in self._processes if process.state == "stopped")
        absent = [*stopped, *self._dead_ranks]
        return self._handlers or absent or [part for part in self._parts if not self._rests_aside(part)]

    @functools.cached_property
    def _handlers(self) -> list[Node]:
        return [handler for handler in self._at_requests if handler not in self.streams]

    @functools.cached_property
    def _at_requests(self) -> list[Node]:
        return [part for part in self._parts if is_at_a_request(part) and not self._awaits_work(part)]

    @property
    def _parts(self) -> list[Node]:
        return [*self._threads, *(task for process in self._processes for task in self._around.tasks(process))]

    def _below(self, node: Node) -> list[Node]:
        return reachable([node], self._awaited_by)

    def _awaited_by(self, node: Node) -> list[Node]:
        """Return what a node is seen to wait for. The leads of an event or a queue are a guess."""
        if node.kind is Kind.EVENT_LOOP:
            tasks = tasks_of(self._around, node)
            return [] if any(task.has(WaitFlag.LISTENS) for task in tasks) else self._around.future_owners(node)
        if is_another_programs_rest(self._around, node):
            return self._around.child_nodes(node)
        if node in self._loops or is_at_a_request(node) or node.wait.type in (*_WAITS_FOR_AN_EVENT, *_WAITS_FOR_WORK):
            return []
        if operation_of(node):
            return []  # Each rank has a driver of its own.
        return [] if manages_workers(self._around, node) else node.leads

    def _keeps_a_server_running(self, node: Node) -> bool:
        return all(map(self._expects_nothing, self._below(node)))

    def _expects_nothing(self, node: Node) -> bool:
        """Whether a node is a server's loop, or waits as one does that has nothing more to do."""
        if node in self._loops or (node.is_a_task and node.has(WaitFlag.LISTENS)):
            return True
        if operation_of(node):
            return node in self.followers or (is_at_a_request(node) and runs_a_server(node.stack))
        process = node.process
        if process is None or node.kind in _NEVER_A_REST:
            return False
        if is_at_a_request(node) or manages_workers(self._around, node):
            return True  # An open request is among what is owed.
        if is_another_programs_rest(self._around, node):
            return True
        if node.kind is Kind.PROCESS:
            return bool(node.leads)
        if node.kind is Kind.EVENT_LOOP:
            return bool(self._awaited_by(node))
        if self._awaits_work(node) and node.frame is None:
            return True  # A pool's thread, which may have trained for a request.
        if trains(process) or is_in_a_training_loop(self._job, node.stack):
            return False
        if self._takes_requests_from_a_queue(node) or self._may_take_requests_by_an_event(node):
            return True
        if has_peers(process) and not self._is_a_host(process) and not self._has_a_follower(process):
            return False
        if syntax.awaits_a_unix_signal(self._job.source(node.frame).text):
            return True
        if node.wait.type in (waits.POLLED_FILE, waits.NOTEBOOK) or node.kind is Kind.PROMPT:
            return False
        is_fed_by_a_server = node.wait.type is waits.QUEUE_ITEM and self._is_a_host(process)
        if not (is_fed_by_a_server or only_waits(self._around, node)):
            return False
        return self._loops_for_good(node)

    def _follows(self, thread: Node) -> bool:
        """Whether a thread waits for a message, and only from ranks that wait for a request or are at one."""
        if is_at_a_request(thread) or not awaits_a_message(self._job, thread):
            return False
        if thread.position is None:  # Its rank is not known, and so neither is whom it waits for.
            return any(
                driver.process and has_peers(driver.process) and self._is_fed(driver) for driver in self._drivers
            )
        senders = [sender for sender in senders_to(thread) if sender.kind is not Kind.UNSEEN]
        return bool(senders) and all(map(self._is_fed, senders))

    def _has_a_follower(self, process: Process) -> bool:
        """Whether a thread of a process waits for a message. Whether that can come is for the thread to show."""
        return any(awaits_a_message(self._job, thread) for thread in self._around.threads(process))

    def _is_fed(self, node: Node) -> bool:
        """Whether a node runs a server, or has nothing to do but what the handlers of one give it."""
        if operation_of(node) or node.kind in _NEVER_A_REST:
            return False
        if self._takes_requests_from_a_queue(node):
            return not trains(node.process)
        if not self._is_a_host(node.process) or any(map(operation_of, self._below(node))):
            return False
        return self._keeps_a_server_running(node)

    def _takes_requests_from_a_queue(self, node: Node) -> bool:
        """Whether a node waits, in an open-ended loop, on a queue that a server's handlers can reach."""
        process = node.process
        if process is None or not node.is_in_its_wait:
            return False
        if node.wait.type in (waits.QUEUE_ITEM, waits.ASYNC_QUEUE_ITEM):
            is_in_reach = self._is_a_host(process)
        elif node.wait.type in _READS_FROM_A_PROCESS and in_process_connection(library_part(node.stack)):
            is_in_reach = any(_are_kin(host, process) for host in self._hosts)
        else:
            return False
        return is_in_reach and self._is_in_a_request_loop(node)

    def _may_take_requests_by_an_event(self, node: Node) -> bool:
        """Whether a node waits in an open-ended loop for an event or a condition, which a handler may set."""
        if node.wait.type is not waits.SIGNAL or not self._is_a_host(node.process) or self._loops_for_good(node):
            return False
        return self._is_in_a_request_loop(node) and not syntax.waits_for_ever(self._job.source(node.frame).text)

    def _is_in_a_request_loop(self, node: Node) -> bool:
        return takes_what_comes(self._job, node.stack) and not is_in_a_training_loop(self._job, node.stack)

    def _may_be_fed_by_another(self, consumer: Node) -> bool:
        """Whether the queue that seems to bring requests may be one of batches, whose producer is dead or blocked."""
        if not self.followers:
            return False
        if any(operation_of(follower) not in RECEIVING for follower in self.followers):
            return True  # They may as well wait to sum their gradients.
        return has_lost_a_thread(consumer) or has_a_blocked_producer(self._around, consumer)

    def _loops_for_good(self, node: Node) -> bool:
        """Whether a node is in no loop that has work left to do."""
        loops = self._loops_around(node)
        if all(loop.idles and (syntax.checks_is_alive(loop) or syntax.checks_a_child(loop)) for loop in loops):
            return True
        if node.wait.type in _WAITS_FOR_AN_EVENT and not all(loop.idles for loop in loops):
            is_timed = node.thread is not None and node.thread.syscall is not None and node.thread.syscall.timed
            if not is_timed:
                return False
        return loops_without_end(self._job, node.stack, is_aside=True)

    def _loops_around(self, node: Node) -> list[Block]:
        return [loop for frame in own_code(node.stack) for loop in syntax.loops_at(self._job.source(frame))]

    def _may_await_more(self, node: Node) -> bool:
        """Whether the user's code waits for an event or a flag, which may be its cue to stop or its cue to go on.

        In a process with a handler for TERM, it is taken for the cue to stop.
        """
        if node in self._loops or node.frame is None or node.process is None or manages_workers(self._around, node):
            return False
        if self._takes_requests_from_a_queue(node):
            return self._may_be_fed_by_another(node)
        if self._may_take_requests_by_an_event(node):
            return True
        if signal.SIGTERM in node.process.handles or operation_of(node):
            return False
        if node.wait.type in _WAITS_FOR_AN_EVENT:
            return not syntax.waits_for_ever(self._job.source(node.frame).text)
        loops = self._loops_around(node) if node.kind is Kind.POLL else []
        return any(head_of(loop).form in ("event_is_not_set", "flag") for loop in loops)

    def _awaits_work(self, node: Node) -> bool:
        """Whether a thread waits to be given something: by its client or, outside a request, through a queue."""
        if reads_from_its_client(node):
            return True
        if not node.is_in_its_wait or node.wait.type not in _WAITS_FOR_WORK:
            return False
        return node.frame is None or not is_at_a_request(node)

    def _rests_aside(self, node: Node) -> bool:
        """Whether a thread or a task that no driver waits for rests. Most of those wait for life, for anything."""
        if node in self.followers:
            return True
        if node.kind in _NEVER_A_REST or node.wait.type is waits.ASYNC_LOCK:
            return node.frame is None and node.kind is not Kind.COLLECTIVE
        if node.kind is Kind.RUNNING:
            return node.routine or node in self._loops or not (node.frame or self._is_a_sidecars_main(node))
        if not self._is_a_sidecars_main(node) or node.kind is Kind.EVENT_LOOP or self._awaits_work(node):
            return True
        is_a_consumer = node.kind in (Kind.SOCKET, Kind.PIPE, Kind.POLL) and not self._awaited_by(node)
        if is_a_consumer and loops_without_end(self._job, node.stack, is_aside=True):
            return True
        return self._keeps_a_server_running(node)

    def _is_a_sidecars_main(self, node: Node) -> bool:
        """Whether a node is the main thread of a Python process, and not in the library of a server."""
        is_main = node.is_main_thread and node.process is not None and node.process.python
        return is_main and not manages_workers(self._around, node)


def _of_process(nodes: Sequence[Node], process: Process) -> list[Node]:
    return [node for node in nodes if node.process is process]


def _doing_the_work(handlers: list[Node]) -> list[Node]:
    """Return the handlers that are in the user's code, if any is. A library's tasks wait for those."""
    return [handler for handler in handlers if handler.frame] or handlers


def _has_finished(exited: Process) -> bool:
    """Whether a process is known to have come to the end of its program."""
    return (exited.finished or exited.status == 0) and not exited.status and not exited.fatal_error


def _are_kin(one: Process, other: Process) -> bool:
    """Whether two processes are parent and child, or have one parent, and so may share a queue."""
    if one is other or one.host != other.host:
        return False
    return one.pid == other.parent or one.parent in (other.pid, other.parent)
