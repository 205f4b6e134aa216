"""Lines in the formats of torch, NCCL and the launchers, for made-up logs."""

from pathlib import Path
from typing import NamedTuple

from whyhang.diagnosing import diagnose
from whyhang.readers.logs import read_logs

SITE = "/env/lib/python3.10/site-packages/"
STDLIB = "/env/lib/python3.10/"
C10D = SITE + "torch/distributed/distributed_c10d.py"
MAIN = ("/proj/fit.py", 90, "<module>")
STEP = ("/proj/fit.py", 52, "fit")
IN_ALL_REDUCE = [MAIN, STEP, (C10D, 2050, "all_reduce")]
IN_BARRIER = [MAIN, ("/proj/fit.py", 70, "fit"), (C10D, 3000, "barrier")]
IN_BACKWARD = [MAIN, ("/proj/fit.py", 48, "fit"), (SITE + "torch/autograd/__init__.py", 250, "backward")]
IN_LOADER = [
    MAIN,
    ("/proj/fit.py", 41, "fit"),
    (SITE + "torch/utils/data/dataloader.py", 630, "__next__"),
    (SITE + "torch/utils/data/dataloader.py", 1130, "_try_get_data"),
    (STDLIB + "queue.py", 180, "get"),
    (STDLIB + "threading.py", 324, "wait"),
]
GLOO_TIMEOUT = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv"
    " operation to complete"
)
PEER_GONE = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.4]:4410"
)
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 39.59 GiB total capacity)"


class Case(NamedTuple):
    """A log, and its model-labelled answer."""

    text: str
    verdict: str
    cause: str | None = None
    culprits: tuple[int, ...] = ()
    mentions: str = ""
    """Words of its finding. Only a healthy log has none."""
    never_says: tuple[str, ...] = ()
    confidence: str | None = None


def explain(folder: Path, *contents: str | bytes):
    paths = [folder / f"{index}.log" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return diagnose(read_logs(paths))


def answer(diagnosis):
    first = diagnosis.findings[0] if diagnosis.findings else None
    return diagnosis.verdict, first and first.cause, first.culprit_ranks if first else ()


def each(write, ranks, *arguments, **options):
    return "".join(write(rank, *arguments, **options) for rank in ranks)


def labelled(label, text):
    return "".join(label + line for line in text.splitlines(keepends=True))


def steps(first, last):
    return "".join(f"step {step} | loss {9 / step:.4f}\n" for step in range(first, last + 1))


def header(rank, torch=(2, 6)):
    label = f"[rank{rank}]:" if torch >= (2, 2) else ""
    return label + ("[E712 09:30:01.123456789" if torch >= (2, 4) else "[E") + " ProcessGroupNCCL.cpp:600] "


def work(member, seq=77, op="ALLREDUCE", numel=4096, torch=(2, 6), group=0):
    fields = f"SeqNum={seq}, " * (torch >= (1, 11)) + f"OpType={op}, "
    fields += f"NumelIn={numel}, NumelOut={numel}, " * (torch >= (2, 1))
    named = f"PG GUID {group}({'mesh_tp' if group else 'default_pg'}) " * (torch >= (2, 14))
    return (
        f"[{named}Rank {member}] Watchdog caught collective operation timeout: WorkNCCL({fields}Timeout(ms)=600000)"
        " ran for 600021 milliseconds before timing out.\n"
    )


def tag(member, torch=(2, 6), group=0):
    if torch >= (2, 5):
        return f"[PG ID {group} PG GUID {group}({'mesh_tp' if group else 'default_pg'}) Rank {member}] "
    return f"[PG {group}{' (default_pg)' * (torch == (2, 4) and not group)} Rank {member}] "


def timeout(rank, seq=77, op="ALLREDUCE", numel=4096, torch=(2, 6), member=None, group=0, queued=0, started=None):
    """`started` is the last collective that its GPU began, which torch knows only with timing on."""
    member = rank if member is None else member
    head, said = header(rank, torch), work(member, seq, op, numel, torch, group)
    if torch < (2, 3):
        return f"{head}{said}terminate called after throwing an instance of 'std::runtime_error'\n  what():  {said}"
    done, last, named = seq - 1 or -1, seq + queued, head + tag(member, torch, group)
    if torch < (2, 6):
        counts = f"Timeout at NCCL work: {seq}, last enqueued NCCL work: {last}, last completed NCCL work: {done}."
    else:
        began = "-1 ()" if started is None else f"{started} ({op})"
        began = f" last started work: {began}," * (torch >= (2, 13))
        counts = (
            f" failure detected by watchdog at work sequence id: {seq} PG status: last enqueued work: {last},{began}"
            f" last completed work: {done}"
        )
    return f"{head}{said}{named}{counts}\n{named}Process group watchdog thread terminated with exception: {said}"


def dump_signal(rank, enqueued, completed, source=" rank 1"):
    return (
        f"{header(rank)}{tag(rank)}Received a dump signal due to a collective timeout from {source} and we will try our"
        f" best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This"
        " is most likely caused by wrong sizes, a GIL deadlock or network errors.\n"
    )


def traceback(frames, error, label=""):
    body = "".join(f'  File "{file}", line {line}, in {function}\n    call()\n' for file, line, function in frames)
    return labelled(label, f"Traceback (most recent call last):\n{body}{error}\n")


def rank_traceback(rank, frames, error):
    return traceback(frames, error, f"[rank{rank}]: ")


def py_spy(pid, frames, arguments=""):
    body = "".join(
        f"    {function} ({file.removeprefix(SITE).removeprefix(STDLIB).removeprefix('/proj/')}:{line})\n"
        for file, line, function in reversed(frames)
    )
    return (
        f"Process {pid}: /env/bin/python -u fit.py {arguments}\nPython v3.10.9 (/env/bin/python3.10)\n\n"
        f'Thread {pid} (idle): "MainThread"\n{body}Thread {pid + 90} (idle): "Thread-1"\n    wait (threading.py:324)\n'
        "    run (tqdm/_monitor.py:60)\n    _bootstrap (threading.py:973)\n"
    )


def faulthandler(frames, head="Timeout (0:05:00)!"):
    body = "".join(f'  File "{file}", line {line} in {function}\n' for file, line, function in reversed(frames))
    return f"{head}\nThread 0x00007f00aa001740 (most recent call first):\n{body}"


def torchrun(failed, status, stopped=(), first_rank=0, box=True):
    """`failed` and `stopped` are local ranks."""
    head = "0712 09:31:00.100000 700 torch/distributed/elastic/multiprocessing/api.py:870] "
    text = "".join(f"W{head}Sending process {800 + local} closing signal SIGTERM\n" for local in stopped)
    text += f"E{head}failed (exitcode: {status}) local_rank: {failed} (pid: {800 + failed}) of binary: /env/python\n"
    if not box:
        return text
    frames = [("/env/bin/torchrun", 8, "<module>"), (SITE + "torch/distributed/launcher/api.py", 264, "launch_agent")]
    return (
        text
        + traceback(frames, "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + (
            f"{'=' * 52}\nfit.py FAILED\n{'-' * 52}\nRoot Cause (first observed failure):\n[0]:\n"
            f"  time      : 2025-07-12_09:31:00\n  host      : gpu-a\n"
            f"  rank      : {first_rank + failed} (local_rank: {failed})\n"
            f"  exitcode  : {status} (pid: {800 + failed})\n"
            f"  error_file: <N/A>\n{'=' * 52}\n"
        )
    )


def nccl(rank, text, host="gpu-a"):
    return f"{host}:{800 + rank}:{900 + rank} [0] {text}\n"


def warn(rank, text, host="gpu-a"):
    return "\n" + nccl(rank, f"transport/net.cc:120 NCCL WARN {text}", host)


def init(rank, size, state="Init COMPLETE"):
    ids = f"cudaDev 0 nvmlDev {rank} busId 3000 commId 0xab12"
    return nccl(rank, f"NCCL INFO ncclCommInitRank comm 0x55{rank} rank {rank} nranks {size} {ids} - {state}")


def calls(rank, counts):
    return "".join(
        nccl(
            rank,
            f"NCCL INFO AllReduce: opCount {index:x} sendbuff 0x7f00 recvbuff 0x7f00 count {count} datatype 7 op 0"
            f" root 0 comm 0x55{rank} [nranks=3] stream 0x99",
        )
        for index, count in enumerate(counts)
    )


def store_wait(rank, world, joined):
    return (
        f"INFO:torch.distributed.distributed_c10d:Waiting in store based barrier to initialize process group for rank:"
        f" {rank}, key: store_based_barrier_key:1 (world_size={world}, worker_count={joined}, timeout=0:30:00)\n"
    )


def fingerprint(rank, own, peer, other):
    def call(text):
        return f"is running collective: CollectiveFingerPrint(SequenceNumber=31{text})"

    message = f"Detected mismatch between collectives on ranks. Rank {rank} {call(own)}, but Rank {peer} {call(other)}."
    return rank_traceback(rank, IN_ALL_REDUCE, f"RuntimeError: {message}")


def nvidia_smi(*loads):
    rows = "".join(
        f"|   {index}  Tesla V100-SXM2...  On   | 00000000:{index + 3:02X}:00.0 Off |                    0 |\n"
        f"| N/A   51C    P0   {watts:3}W / 300W |   9100MiB / 16130MiB |    {busy:3}%      Default |\n+{'-' * 77}+\n"
        for index, (busy, watts) in enumerate(loads)
    )
    return (
        "| NVIDIA-SMI 535.104.05   Driver Version: 535.104.05   CUDA Version: 12.2     |\n"
        f"| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |\n{rows}"
    )


GAI = "[W socket.cpp:601] [c10d] The IPv6 network addresses of (gpu-a, 29500) cannot be retrieved (gai error: -2 - Name"
GAI += " or service not known).\n"
NOISE = (
    "[W socket.cpp:426] [c10d] The server socket cannot be initialized on [::]:29500 (errno: 97 - Address family).\n"
    "[W reducer.cpp:1300] Warning: find_unused_parameters=True was specified in DDP constructor\n"
    + warn(0, "Failed to open libibverbs.so[.1]")
    + nccl(0, "NCCL INFO misc/socket.cc:47 -> 2")
    + each(init, (0, 1), 2)
)
DONE = "Training finished\n"
