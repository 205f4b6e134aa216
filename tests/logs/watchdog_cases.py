"""Made-up logs of jobs whose collectives timed out."""

from logs.writers import (
    GLOO_TIMEOUT,
    IN_ALL_REDUCE,
    IN_BACKWARD,
    IN_LOADER,
    MAIN,
    OUT_OF_MEMORY,
    SITE,
    STEP,
    Case,
    dump_signal,
    each,
    fingerprint,
    header,
    init,
    labelled,
    py_spy,
    rank_traceback,
    steps,
    tag,
    timeout,
    torchrun,
    traceback,
    warn,
    work,
)

OLD = (2, 0)
FLOATS = ", OpType=ALLREDUCE, TensorShape=[{}], TensorDtypes=Float, TensorDeviceTypes=TensorOptions(device=cuda)"
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
STALLED = "WARNING: One or more tensors were submitted to be reduced by subset of ranks. Stalled ops: "
RAY = "\x1b[36m(Worker pid=51, ip=192.0.2.9)\x1b[0m "
RELEASES = [(1, 9), (1, 13), (2, 1), (2, 2), (2, 3), (2, 4), (2, 5), (2, 6), (2, 13), (2, 14)]

CASES = {
    **{
        f"one gap on torch {torch[0]}.{torch[1]}": Case(
            steps(1, 5) + each(timeout, (3, 0, 1), torch=torch), "hung", "rank_stuck", (2,), "ALLREDUCE"
        )
        for torch in RELEASES
    },
    "the root cause is a victim": Case(
        each(timeout, (1, 2, 3)) + torchrun(1, -6, (0, 2, 3)), "hung", "rank_stuck", (0,), "alone reports no timeout"
    ),
    "the last rank is silent": Case(
        each(timeout, (0, 1, 2)) + torchrun(0, -6, (1, 2, 3)), "hung", "rank_stuck", (3,), "alone reports no timeout"
    ),
    "the other of two": Case(
        timeout(1) + torchrun(1, -6, (0,)), "hung", "rank_stuck", (0,), "alone reports no timeout"
    ),
    "one line of a paste": Case(timeout(1), "hung", "unknown", (), "victim"),
    "two gaps": Case(each(timeout, (0, 2, 4, 5)), "hung", "unknown", (), "cannot say of whom"),
    "only the second node": Case(
        each(timeout, range(4, 8)) + torchrun(0, -6, (1, 2, 3), 4), "hung", "unknown", (), "cannot say of whom"
    ),
    "a gap in the second node": Case(
        each(timeout, (4, 5, 7)) + torchrun(0, -6, (1, 2, 3), 4), "hung", "unknown", (), "6"
    ),
    "a gap in half of a stated world": Case(
        init(0, 16) + each(timeout, (0, 1, 3)), "hung", "unknown", (), "cannot say of whom"
    ),
    "everyone arrived": Case(
        each(init, range(4), 4) + each(timeout, range(4), 1), "hung", "transport", (), "NCCL_P2P_DISABLE"
    ),
    "another operation": Case(
        each(timeout, (0, 1, 3)) + timeout(2, op="_ALLGATHER_BASE"), "hung", "collective_mismatch", (2,), "ALLGATHER"
    ),
    "another operation, of two": Case(
        timeout(0) + timeout(1, op="BROADCAST"), "hung", "collective_mismatch", (), "where rank"
    ),
    "another size": Case(each(timeout, (1, 2, 3)) + timeout(0, numel=1), "hung", "collective_mismatch", (0,), "4096"),
    "all sizes differ": Case(
        "".join(timeout(rank, numel=50 + rank) for rank in range(4)), "hung", "collective_mismatch", (), "where rank"
    ),
    "all-to-all sizes may differ": Case(
        each(timeout, (0, 1, 2), op="ALLTOALL_BASE") + timeout(3, op="ALLTOALL_BASE", numel=9),
        "hung",
        "unknown",
        (),
        "different sizes",
    ),
    "coalesced hides the operation": Case(
        each(timeout, (0, 1, 2)) + timeout(3, op="COALESCED"), "hung", "unknown", (), "If those are all the ranks"
    ),
    "a broadcast's sender went on": Case(
        timeout(0, 78) + each(timeout, (1, 2, 3), op="BROADCAST"), "hung", "unknown", (), "78"
    ),
    "different groups": Case(
        timeout(0, 5, member=0, group=2) + timeout(1, 5, "BROADCAST", member=0, group=3),
        "hung",
        "unknown",
        (),
        "in different collectives",
    ),
    "a rank within its group": Case(
        timeout(15, member=1, group=4) + timeout(14, member=0, group=4), "hung", "unknown", (), "14,15"
    ),
    "a gap within a group": Case(
        "".join(timeout(8 + member, member=member, group=4) for member in (0, 1, 3)),
        "hung",
        "unknown",
        (),
        "cannot say of whom",
    ),
    "one rank 0 in several groups": Case(
        timeout(0, 900, torch=OLD) + timeout(0, 14, torch=OLD) + each(timeout, (1, 3), 900, torch=OLD),
        "hung",
        "unknown",
        (),
        "in different collectives",
    ),
    "a queue of time-outs": Case(
        "".join(each(timeout, (0, 1, 3), seq, torch=OLD) for seq in (77, 78)),
        "hung",
        "rank_stuck",
        (2,),
        "alone reports no timeout",
    ),
    "alive and behind": Case(
        each(timeout, (1, 2)) + dump_signal(0, 76, 76) + dump_signal(1, 77, 76, "this local rank"),
        "hung",
        "rank_stuck",
        (0,),
        "never issued the",
    ),
    "two alive and behind": Case(
        each(timeout, (1, 2)) + each(dump_signal, (0, 3), 76, 76), "hung", "rank_stuck", (0, 3), "never issued the"
    ),
    "signalled before its own time-out": Case(
        timeout(1) + each(dump_signal, (0, 2), 77, 76) + dump_signal(3, 76, 76),
        "hung",
        "rank_stuck",
        (3,),
        "never issued the",
    ),
    "signalled, and in the same collective": Case(
        each(timeout, (0, 1, 2)) + dump_signal(3, 77, 76), "hung", "unknown", (), "If those are all the ranks"
    ),
    "the signal counts another group": Case(
        timeout(1, 45000, group=1) + dump_signal(1, 136, 136, "this local rank") + each(dump_signal, (0, 2), 136, 136),
        "hung",
        "unknown",
        (),
        "cannot say of whom",
    ),
    "signals alone, with counters": Case(
        dump_signal(1, 22, 21, "this local rank") + dump_signal(0, 21, 21),
        "hung",
        "rank_stuck",
        (0,),
        "alone reports no timeout",
    ),
    "signals alone, of another group": Case(
        dump_signal(1, 22, 22, "this local rank") + dump_signal(0, 22, 22), "hung", "unknown", (), "cannot say of whom"
    ),
    "a send and a receive": Case(
        timeout(0, op="SEND") + timeout(1, op="RECV"), "hung", "unknown", (), "in different collectives"
    ),
    "a blocking wait": Case(
        "".join(f"RuntimeError: {work(r, torch=OLD).replace('Watchdog c', 'C')}" for r in (0, 2, 3)),
        "hung",
        "rank_stuck",
        (1,),
        "alone reports no timeout",
    ),
    "only the signal": Case(dump_signal(3, 50, 50), "hung", "unknown", (), "cannot say of whom"),
    "garbage for nothing completed": Case(
        each(timeout, (0, 2), 1, torch=(2, 3)).replace(": -1", ": 18446744073709551615"),
        "hung",
        "rank_stuck",
        (1,),
        "alone reports no timeout",
    ),
    "folded by Ray": Case(
        labelled(RAY, each(timeout, (0, 1, 3))).replace("out.\n", "out.\x1b[32m [repeated 7x across cluster]\x1b[0m\n"),
        "hung",
        "unknown",
        (),
        "RAY_DEDUP_LOGS",
    ),
    "srun's label is a node": Case(
        labelled("1: ", each(timeout, (4, 5, 7)) + f"WARNING skipping: {OUT_OF_MEMORY}\n"),
        "hung",
        "unknown",
        (),
        "cannot say of whom",
    ),
    "tee's label is a local rank": Case(
        labelled("[default1]:", f"skipping: {OUT_OF_MEMORY}\n") + labelled("[default0]:", timeout(8, torch=OLD)),
        "hung",
        "swallowed_exception",
        (9,),
        "carried on",
    ),
    "a caught error": Case(
        f"[rank2]: skipping a batch: {OUT_OF_MEMORY}\n" + each(timeout, (0, 1, 3)),
        "hung",
        "swallowed_exception",
        (2,),
        "carried on",
    ),
    "a caught error of nobody": Case(
        f"skipping a batch: {OUT_OF_MEMORY}\n" + each(timeout, (0, 1, 3)),
        "hung",
        "swallowed_exception",
        (2,),
        "alone reports no timeout",
    ),
    "a caught error, then a bar": Case(
        f"[rank0]: skipping: {OUT_OF_MEMORY}\n"
        + "".join(f"\r 1%|          | {n}/900 [00:{n}<41:00,  2.80s/it]" for n in range(10, 15))
        + each(timeout, (0, 1, 3)),
        "hung",
        "rank_stuck",
        (2,),
        "alone reports no timeout",
    ),
    "a library's optional import": Case(
        traceback([(SITE + "xformers/__init__.py", 9, "<module>")], "ModuleNotFoundError: No module named 'triton'")
        + each(timeout, (0, 1, 3)),
        "hung",
        "rank_stuck",
        (2,),
        "alone reports no timeout",
    ),
    "a caught error long ago": Case(
        f"[rank0]: skipping: {OUT_OF_MEMORY}\n" + steps(1, 9) + each(timeout, (0, 1, 3)),
        "hung",
        "rank_stuck",
        (2,),
        "alone reports no timeout",
    ),
    "an error, and no launcher to end the rest": Case(
        rank_traceback(2, [MAIN, STEP], "KeyError: 'mask'") + each(timeout, (0, 1)), "hung", "rank_died", (2,), "mask"
    ),
    "an error after the time-out": Case(
        each(timeout, (0, 1, 3)) + rank_traceback(0, [MAIN, STEP], "IndexError: index 9 is out of bounds"),
        "hung",
        "rank_stuck",
        (2,),
        "alone reports no timeout",
    ),
    "the watchdog meets a CUDA error": Case(
        f"{header(2)}{tag(2)}Process group watchdog thread terminated with exception: {ILLEGAL_ACCESS}\n"
        + torchrun(2, -6, (0, 1, 3)),
        "failed",
        "rank_died",
        (2,),
        "CUDA_LAUNCH_BLOCKING",
    ),
    "an old watchdog meets a CUDA error": Case(
        f"{header(1, OLD)}[Rank 1] NCCL watchdog thread terminated with exception: {ILLEGAL_ACCESS}\n",
        "failed",
        "rank_died",
        (1,),
        "illegal memory access",
    ),
    "a blocking wait from torch 2.6": Case(
        "".join(
            f"{header(r)}{tag(r)}Work WorkNCCL(SeqNum=77, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000)"
            " timed out in blocking wait.\n"
            for r in (0, 2, 3)
        ),
        "hung",
        "rank_stuck",
        (1,),
        "collective 77",
    ),
    "an error on another rank": Case(
        "".join(f"{header(r)}{tag(r)} remote error detected from rank: 2\n" for r in (0, 1)),
        "failed",
        "unknown",
        (),
        "first error was on rank 2.",
    ),
    "a thread that keeps the GIL": Case(
        f"{header(1)}Could not acquire GIL within 300 ms on exit, possible GIL induced hang\n",
        "hung",
        "unknown",
        (),
        "rank 1, a thread kept the GIL",
    ),
    "a stuck watchdog": Case(
        "".join(f"{header(r)}{tag(r)}ProcessGroupNCCL's watchdog got stuck for 480 seconds, GIL\n" for r in (1, 2)),
        "hung",
        "unknown",
        (),
        "480",
    ),
    "the stack of the collective": Case(
        timeout(1) + f"{header(1)}Stack trace of the failed collective: \n#0 barrier from {IN_ALL_REDUCE[2][0]}:40\n"
        "#1 save from /proj/fit.py:71\n",
        "hung",
        "unknown",
        (),
        "fit.py:71",
    ),
    "an aborted communicator": Case(
        "".join(
            traceback(
                IN_BACKWARD,
                f"RuntimeError: NCCL communicator was aborted on rank {rank}.  Original reason for failure was: "
                + work(rank, torch=OLD),
            )
            for rank in (1, 2, 3)
        ),
        "hung",
        "rank_stuck",
        (0,),
        "alone reports no timeout",
    ),
    "a desync report": Case(
        timeout(0) + " - [0, 1, 3] joined but didn't finish collective #77 (count from 1)\n"
        " - [2] finished collective #76, but didn't join collective #77 (count from 1)\n",
        "hung",
        "rank_stuck",
        (2,),
        "did not join collective",
    ),
    "a fault of the fabric first": Case(
        warn(1, "NET/IB: Got completion from peer 192.0.2.8<4100> with status=12 opcode=0 len=0 vendor err 129 (Recv)")
        + each(timeout, (0, 2)),
        "hung",
        "transport",
        (),
        "192.0.2.8",
    ),
    "a time-out and stacks": Case(
        each(timeout, (0, 1)) + py_spy(802, IN_LOADER, "--local_rank=2"),
        "hung",
        "dataloader",
        (2,),
        "batch from its loader workers",
    ),
    "detail, two ranks": Case(
        fingerprint(1, FLOATS.format(195), 0, FLOATS.format(51)), "failed", "collective_mismatch", (), "195"
    ),
    "detail, one against three": Case(
        "".join(fingerprint(rank, FLOATS.format(8), 2, "OpType=BARRIER") for rank in (0, 1, 3))
        + fingerprint(2, ", OpType=BARRIER", 0, "OpType=ALLREDUCE"),
        "failed",
        "collective_mismatch",
        (2,),
        "BARRIER",
    ),
    "gloo, unlabelled": Case(traceback(IN_ALL_REDUCE, GLOO_TIMEOUT), "hung", "unknown", (), "all_reduce"),
    "gloo, both of two, shuffled": Case(
        "".join(line * 2 for line in traceback(IN_ALL_REDUCE, GLOO_TIMEOUT).splitlines(keepends=True))
        + torchrun(1, 1, (0,)),
        "hung",
        "unknown",
        (),
        "cannot say of whom",
    ),
    "gloo, one of two": Case(
        traceback(IN_ALL_REDUCE, GLOO_TIMEOUT) + torchrun(1, 1, (0,)),
        "hung",
        "rank_stuck",
        (0,),
        "alone reports no timeout",
    ),
    "one finished first": Case(
        "[rank0]: Training finished\n" + each(timeout, (1, 2)), "hung", "uneven_work", (0,), "says that it had finished"
    ),
    "Slurm reports the kill last": Case(
        each(timeout, (0, 1, 3)) + "slurmstepd: error: Detected 1 oom-kill event(s)\n",
        "hung",
        "rank_died",
        (2,),
        "ran out of memory",
    ),
    "srun's labels, padded": Case(
        "".join(labelled(f"{rank:2}: ", timeout(rank, torch=OLD)) for rank in range(12) if rank != 10),
        "hung",
        "rank_stuck",
        (10,),
        "alone reports no timeout",
    ),
    "gloo, one gap": Case(
        each(rank_traceback, (0, 2), IN_ALL_REDUCE, GLOO_TIMEOUT),
        "hung",
        "rank_stuck",
        (1,),
        "alone reports no timeout",
    ),
    "a monitored barrier": Case(
        "RuntimeError: [Rank 0]: Ranks 4, 5, 6, 7 failed to pass monitoredBarrier in 1800000 ms\n",
        "hung",
        "rank_stuck",
        (4, 5, 6, 7),
        "did not reach a monitored barrier",
    ),
    "horovod, missing": Case(
        f"[1,0]<stderr>:{STALLED}\n[1,0]<stderr>:allreduce.fc [missing[1,0]<stderr>: ranks: 1]\n",
        "hung",
        "rank_stuck",
        (1,),
        "never submitted",
    ),
    "horovod, block": Case(
        labelled("[0]<stderr>:", f"{STALLED}\nMissing ranks:\n2: [allreduce.fc.bias, allreduce.fc.weight]\n"),
        "hung",
        "rank_stuck",
        (2,),
        "never submitted",
    ),
    "horovod, different tensors": Case(
        f"{STALLED}a [ready ranks: 3], b [ready ranks: 2, 0, 1]\n",
        "hung",
        "collective_mismatch",
        (),
        "different tensors",
    ),
}
