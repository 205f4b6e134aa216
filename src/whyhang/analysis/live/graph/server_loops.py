"""Which threads are the loops of servers, in which they wait for the next request."""

from whyhang.analysis.live.graph.connections import (
    has_an_unanswered_client,
    has_peers,
    leads_to_a_peer,
    listeners_of,
    listeners_watched_by,
)
from whyhang.analysis.live.graph.nodes import Node
from whyhang.analysis.live.graph.resting import trains
from whyhang.analysis.live.graph.surroundings import Surroundings
from whyhang.analysis.live.states.routine import loops_without_end
from whyhang.knowledge import waits
from whyhang.knowledge.programs import has_loaded_ray, is_a_helper
from whyhang.knowledge.server_frames import has_grpc_threads, runs_a_server
from whyhang.knowledge.stacks import is_housekeeping, library_part, packages_in
from whyhang.model import Kind, Process, WaitFlag


def is_a_servers_loop(around: Surroundings, node: Node) -> bool:
    """Whether a thread waits for the next request to a server of the user's.

    That it listens is not enough: so do torch's store, a debugger and multiprocessing's manager.
    """
    process = node.process
    if process is None or is_a_helper(process) or is_housekeeping(node.stack):
        return False
    if node.kind is Kind.EVENT_LOOP:
        return _is_a_serving_event_loop(around, node, process)
    if node.wait.type is waits.SERVER_END:
        return node.is_in_its_wait
    if node.kind not in (Kind.SOCKET, Kind.PIPE):
        return False
    if not (node.has(WaitFlag.LISTENS) or listeners_watched_by(node)):
        return False
    if runs_a_server(library_part(node.stack)):
        return True
    is_written_by_hand = node.frame is not None and not packages_in(library_part(node.stack))
    return is_written_by_hand and loops_without_end(around.job, node.stack, is_aside=True)


def _is_a_serving_event_loop(around: Surroundings, loop: Node, process: Process) -> bool:
    tasks = tasks_of(around, loop)
    if any(task.has(WaitFlag.LISTENS) for task in tasks):
        return True
    if runs_a_server(library_part(loop.stack)):
        # Until it listens it is starting. The sockets of another network namespace are not seen.
        sees_sockets = any(file.name.startswith("socket:") for file in process.files)
        return bool(listeners_watched_by(loop)) or not (sees_sockets or tasks)
    if has_loaded_ray(process) or (has_peers(process) and (trains(process) or not loop.is_main_thread)):
        return False  # It may be a logger's.
    outgoing = [file for file in process.files if file.address and not file.role]
    if not tasks and not all(leads_to_a_peer(around, process, file) for file in outgoing):
        return False  # An unseen task may wait for another server.
    return bool(listeners_watched_by(loop)) or (has_grpc_threads(process) and bool(listeners_of(process)))


def tasks_of(around: Surroundings, loop: Node) -> list[Node]:
    """Return the tasks of the event loop that a thread runs."""
    ident = loop.thread.ident if loop.thread else None
    return [task for task in around.tasks(loop.process) if task.thread and task.thread.loop == ident]


def manages_workers(around: Surroundings, node: Node) -> bool:
    """Whether a thread is that of a server's library which has started the processes that serve, as uvicorn's does."""
    return node.process is not None and runs_a_server(library_part(node.stack)) and bool(around.children(node))


def is_another_programs_rest(around: Surroundings, node: Node) -> bool:
    """Whether a program that is not Python sleeps, and either listens or has started others, as `uv run` has."""
    process = node.process
    if process is None or process.python or node.thread is None or node.kind is Kind.RUNNING:
        return False
    return bool(listeners_of(process) or around.children(node))


def reads_from_its_client(node: Node) -> bool:
    """Whether a handler waits for more from a connection that its server has accepted, as between two requests."""
    call = node.thread.syscall if node.thread else None
    if node.process is None or call is None or node.wait.type is not waits.SOCKET or not call.files:
        return False
    accepted = {file.name for file in node.process.files if file.role == "accepted"}
    return accepted.issuperset(call.files)


def may_hide_a_request(around: Surroundings, loop: Node) -> bool:
    """Whether a client has had no answer from an event loop whose handlers we would not see.

    With gRPC the client often has the last word, which only acknowledges an answer.
    """
    process = loop.process
    if process is None or loop.kind is not Kind.EVENT_LOOP or has_grpc_threads(process):
        return False
    if any(task.wait.type is waits.SERVER_END for task in tasks_of(around, loop)):
        return False
    return has_an_unanswered_client(around, process)
