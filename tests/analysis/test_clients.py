"""Who is blamed where a client waits for a server, on made-up evidence."""

from msgspec.structs import replace

from whyhang.analysis.stopping import hold_on
from whyhang.diagnosing import diagnose
from whyhang.model import Activity, Evidence, Exit, Frame, OpenFile, Process, Snippet, Stall, Syscall, Thread

LINES = {
    "main": "rpc.shutdown()",
    "train": 'rpc.rpc_sync("server", push, (gradient,))',
    "collect": "future.wait()",
    "ask": "reward = call(sample)",
    "push": "ready.wait()",
    "watch": "news.wait()",
    "serve": "server.serve_forever()",
    "stay": "threading.Event().wait()",
}
STILL = Activity(window_s=2, still_for_s=60)
WORKING = replace(STILL, cpu=1, computed_ago_s=0, strained_ago_s=0)
FUTEX = Syscall("futex", private=True)


def own(function):
    return Frame("/project/job.py", list(LINES).index(function) + 1, function)


def library(file, function):
    return Frame(f"/env/site-packages/{file}", 1, function)


def stdlib(file, function):
    return Frame(f"/usr/lib/python3.12/{file}", 1, function)


SCRIPT = Frame("/project/job.py", 99, "<module>")
EVENT = stdlib("threading.py", "wait")
RPC_API = "torch/distributed/rpc/api.py"
RPC_SYNC = library(RPC_API, "rpc_sync")
FOR_AN_RPC = library("torch/distributed/rpc/internal.py", "_run_function")
FOR_HTTP = stdlib("socketserver.py", "finish_request")


def main(*stack, syscall=FUTEX):
    return Thread(stack=(*stack, SCRIPT), main=True, ident=1, syscall=syscall, activity=STILL)


def handler(*stack):
    return Thread(stack=stack, ident=2, tid=2, syscall=FUTEX, activity=STILL)


def connection(own_end, other_end):
    return OpenFile(f"socket:[{own_end}]", own_end, reads=True, writes=True, peer=f"socket:[{other_end}]")


IN_SHUTDOWN = main(EVENT, library(RPC_API, "_all_gather"), library(RPC_API, "shutdown"), own("main"))
CALLING = main(RPC_SYNC, own("train"))
TRANSPORT = Thread(name="TP_UV_loop", native=True, syscall=Syscall("poll"), activity=STILL)
LISTENING = main(
    stdlib("selectors.py", "select"),
    stdlib("socketserver.py", "serve_forever"),
    own("serve"),
    syscall=Syscall("poll", timed=True, files=("socket:[9]",)),
)
READING = main(stdlib("socket.py", "readinto"), own("ask"), syscall=Syscall("read", files=("socket:[3]",)))


def rank(number, *threads, **fields):
    return Process(rank=number, pid=10 + number, state="alive", probed=True, threads=threads, **fields)


def worker(number, *threads, **fields):
    return rank(number, *threads, TRANSPORT, **fields)


def job(*processes):
    snippets = tuple(Snippet("/project/job.py", own(function).line, text) for function, text in LINES.items())
    stall = Stall(quiet_for_s=60, samples=9, watched_for_s=60, patience_s=30)
    return Evidence(source="run", processes=processes, snippets=snippets, stall=stall)


def with_a_server(client, *threads):
    """Rank 0 has started the server, and waits in shutdown for rank 1, which is connected to it."""
    server = Process(pid=20, parent=10, state="alive", threads=threads, files=(connection(4, 3),))
    return job(worker(0, IN_SHUTDOWN), worker(1, client, files=(connection(3, 4),)), server)


def answer(evidence):
    diagnosis = diagnose(evidence)
    return diagnosis.verdict, {rank for finding in diagnosis.findings for rank in finding.culprit_ranks}


def test_trainers_that_an_rpc_started_do_not_wait_for_each_other():
    trainers = [worker(number, IN_SHUTDOWN, handler(RPC_SYNC, own("train"), FOR_AN_RPC)) for number in (1, 2)]
    assert answer(job(worker(0, main(own("collect"))), *trainers)) == ("hung", set())


def test_the_handler_that_the_caller_names_comes_before_another():
    server = worker(0, IN_SHUTDOWN, handler(EVENT, own("push"), FOR_AN_RPC))
    bystander = worker(2, IN_SHUTDOWN, handler(EVENT, own("watch"), FOR_AN_RPC))
    assert answer(job(server, worker(1, CALLING), bystander)) == ("hung", {0})


def test_a_server_in_shutdown_waits_for_the_trainer_that_is_stuck():
    assert answer(job(worker(0, IN_SHUTDOWN), worker(1, main(EVENT, own("watch"))))) == ("hung", {1})


def test_a_server_in_shutdown_waits_for_the_trainer_that_died():
    dead = Process(rank=1, pid=11, state="exited", exit=Exit(-9))
    assert answer(job(worker(0, IN_SHUTDOWN), dead)) == ("hung", {1})


def test_a_worker_whose_peers_are_on_other_nodes_is_not_judged():
    assert answer(job(worker(0, IN_SHUTDOWN, world_size=2))) == ("unknown", set())
    assert answer(job(worker(1, CALLING, world_size=2))) == ("unknown", set())


def test_a_handler_that_works_keeps_the_job_slow():
    at_work = replace(handler(own("push"), FOR_AN_RPC), syscall=None, activity=WORKING)
    evidence = job(worker(0, IN_SHUTDOWN, at_work), worker(1, CALLING))
    assert answer(evidence) == ("slow", {0})
    assert hold_on(evidence)


def test_an_idle_server_and_its_client_are_not_blamed():
    evidence = with_a_server(READING, LISTENING)
    assert answer(evidence) == ("hung", set())
    assert "handling no request" in diagnose(evidence).findings[0].summary


def test_a_handler_does_not_wait_for_the_thread_that_keeps_its_server_alive():
    for idle in (LISTENING, main(EVENT, own("stay"))):
        finding = diagnose(with_a_server(READING, idle, handler(EVENT, own("push"), FOR_HTTP))).findings[0]
        assert (finding.cause, finding.culprit_ranks, finding.went_wrong_at) == ("rank_stuck", (0,), own("push"))


def test_a_grpc_call_does_not_lead_to_a_server_of_another_kind():
    client = main(library("grpc/_channel.py", "_blocking"), own("ask"))
    assert answer(with_a_server(client, LISTENING, handler(EVENT, own("push"), FOR_HTTP))) == ("hung", {1})


def test_an_event_loop_whose_tasks_are_not_seen_leads_to_the_handler():
    loop = main(
        stdlib("asyncio/base_events.py", "_run_once"), own("ask"), syscall=Syscall("poll", files=("socket:[3]",))
    )
    assert answer(with_a_server(loop, LISTENING, handler(EVENT, own("push"), FOR_HTTP))) == ("hung", {0})


def test_a_server_that_waits_for_one_more_call_is_not_blamed_for_the_trainer_that_is_stuck():
    reading = main(own("watch"), syscall=Syscall("disk", files=("/data/shard",)))
    for server in (worker(0, IN_SHUTDOWN, handler(EVENT, own("push"), FOR_AN_RPC)), worker(0, IN_SHUTDOWN)):
        evidence = job(server, worker(1, CALLING), worker(2, reading))
        assert answer(evidence) == ("hung", {2})
        assert diagnose(evidence).findings[0].waiting_ranks == (0, 1)
