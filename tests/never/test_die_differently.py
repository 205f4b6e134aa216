"""The journal outlives a rank without changing how it dies, and nothing that befalls the journal harms the rank."""

import signal

import pytest
from harness import PYTHON, WHYHANG

from whyhang.model.storage import SUFFIX, load

PRELUDE = """
    import contextlib, os, signal, sys, torch, torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
"""
DIES = """
    print([line for line in open("/proc/self/status") if line.startswith(("SigCgt", "SigIgn", "SigBlk"))])
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    print([link for link in links if "memfd" in link], flush=True)
    with contextlib.suppress(KeyError, OSError):
        os.truncate(open(os.environ["WHYHANG_PROBE_DIR"] + "/journals").read(), 0)
    if not os.fork():
        os._exit(0)
    os.wait()
    for size in range(1, 14_001):  # More kinds of call than a journal has room for.
        dist.broadcast(torch.empty(size), 0)
    os.kill(os.getpid(), int(sys.argv[1]))
"""


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGTERM], ids=["ABRT", "TERM"])
def test_a_rank_dies_as_it_would_have_and_its_last_call_is_kept(box, number):
    command = ["sh", "-c", 'ulimit -c 0; "$@"; echo $?; exit 1', "sh", PYTHON, box.write("job.py", PRELUDE + DIES)]
    bare = box.start(*command, str(int(number)))
    watched = box.run(*command, str(int(number)), options=())
    assert (watched.status, watched.stdout) == (bare.status, bare.stdout), watched.stderr
    assert bare.stdout.endswith(f"[]\n{128 + number}\n")
    (file,) = box.runs.glob(f"*/*{SUFFIX}")
    (journal,) = [process.journal for process in load(file).processes if process.journal]
    (log,) = journal.groups
    assert (log.issued, journal.call_at(log, log.issued).shape) == (14_001, (14_000,))


def test_a_limit_on_the_size_of_files_costs_only_the_journal(box):
    script = box.write("job.py", "\n    import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)" + PRELUDE)
    run = box.start("sh", "-c", 'ulimit -f 2048; exec "$@"', "sh", WHYHANG, "run", "--", PYTHON, script)
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr
