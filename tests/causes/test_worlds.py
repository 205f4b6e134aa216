"""Two worlds under one command, each with a rank 0 and a default group."""

from harness import PYTHON, lines_of, marked_lines

JOB = """
    import multiprocessing, sys, tempfile, threading, time
    import torch, torch.distributed as dist

    def score():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for _ in range(20):
            dist.broadcast(torch.ones(3), 0)
        time.sleep(1000)

    def train(rank):
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
        for step in range(8):
            if (rank, step) == (0, 5):
                time.sleep(8) if "healthy" in sys.argv else threading.Event().wait()  # <-
            dist.all_reduce(torch.ones(64))

    folder = tempfile.mkdtemp()
    multiprocessing.Process(target=score, daemon=True).start()
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def test_a_hang_in_one_is_proven_in_its_own_terms(box):
    script = box.write("job.py", JOB)
    run = box.run(PYTHON, script, options=["--on-hang", "stop"])
    assert (run.status, run.finding["culprit_ranks"], run.finding["waiting_ranks"]) == (124, [0], [1]), run.stderr
    assert (run.finding["cause"], lines_of(run.finding)) == ("lock_deadlock", marked_lines(script)), run.stderr
    assert "2 separate worlds" in run.stderr


def test_a_pause_in_one_is_no_mismatch_with_the_other(box):
    run = box.run(PYTHON, box.write("job.py", JOB), "healthy", options=["--on-hang", "stop"])
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr
