from msgspec.structs import replace

from whyhang.model.evidence import Evidence, Gpu, Machine
from whyhang.model.process import Process
from whyhang.wording.differences import between_ranks, between_runs


def rank(number, size=4, *, environment=(), versions=(), arguments=()):
    return Process(
        rank=number,
        world_size=size,
        probed=True,
        command=("python", "-u", "train.py", f"--local-rank={number}", *arguments),
        environment={"RANK": str(number), "LOCAL_RANK": str(number % 8), "OMP_NUM_THREADS": "1", **dict(environment)},
        versions={"python": "3.11.9", "torch": "2.4.0", **dict(versions)},
    )


def run(*arguments, size=4, facts=(), **settings):
    return Evidence(
        "run",
        tuple(rank(number, size, arguments=arguments, **settings) for number in range(size)),
        (Machine("node1", {"kernel": "6.1", "driver": "550.54.14", **dict(facts)}),),
        ("torchrun", "--standalone", "train.py", *arguments),
    )


def job(*processes, machines=()):
    return Evidence("run", tuple(processes), tuple(machines))


def test_the_likely_differences_between_runs_come_first():
    bad = run(
        "--batch-size", "64", "--note=b",
        facts={"kernel": "6.8", "driver": "535.54.03"},
        environment={"NCCL_ALGO": "Tree", "NCCL_DEBUG": "INFO"},
        versions={"torch": "2.5.1", "yaml": "6.0.2"},
    )  # fmt: skip
    good = run("--batch-size=32", "--note=a", versions={"yaml": "6.0.1"})
    assert between_runs(bad, good) == (
        "torch: 2.5.1 here, 2.4.0 in the baseline.",
        "Driver: 535.54.03 here, 550.54.14 in the baseline.",
        "NCCL_ALGO: Tree here, not set in the baseline.",
        "Argument --batch-size: 64 here, 32 in the baseline.",
        "Argument --note: b here, a in the baseline.",
        "yaml: 6.0.2 here, 6.0.1 in the baseline.",
        "Kernel: 6.8 here, 6.1 in the baseline.",
        "NCCL_DEBUG: INFO here, not set in the baseline.",
    )


def test_what_is_new_in_every_run_is_no_difference():
    def launch(n):
        return run(environment={"MASTER_PORT": n, "SLURM_JOB_ID": n, "TORCH_FR_DUMP_TEMP_FILE": f"/runs/{n}"})

    assert between_runs(launch("1"), launch("2")) == ("Nothing that both runs recorded differs from the baseline.",)


def test_a_switch_a_script_and_a_world_size_are_differences():
    other = replace(run(size=2), command=("torchrun", "--standalone", "tools/tune.py"))
    assert between_runs(run("--sync-bn"), other) == (
        "World size: 4 here, 2 in the baseline.",
        "Argument --sync-bn: given here, not given in the baseline.",
        "Command: torchrun train.py here, torchrun tune.py in the baseline.",
    )


def test_what_one_run_did_not_record_is_not_called_absent():
    log = Evidence("logs", (Process(rank=0, versions={"nccl": "2.20.5"}),))
    lines = between_runs(log, run("--fast", environment={"NCCL_ALGO": "Tree"}, versions={"nccl": "2.21.5"}))
    assert lines == (
        "nccl: 2.20.5 here, 2.21.5 in the baseline.",
        "Not compared with the baseline, as a run has no record of them: machines, settings, arguments.",
    )


def test_ranks_are_silent_about_what_is_meant_to_differ():
    for size in (2, 4):
        processes = [
            rank(
                n,
                size,
                environment={"CUDA_VISIBLE_DEVICES": str(n), "NCCL_DEBUG_FILE": f"/log/{n}", "SLURM_PROCID": str(n)},
                versions={"wandb": "0.17"} if n == 0 else {},
                arguments=("--seed", str(40 + n), "--input", f"part-{n:03}.bin", f"--device=cuda:{n}"),
            )
            for n in range(size)
        ]
        assert between_ranks(job(*processes)) == ()


def test_a_switch_that_happens_to_equal_the_rank_is_reported():
    processes = [rank(n, 2, environment={"NCCL_P2P_DISABLE": str(n)}) for n in range(2)]
    assert between_ranks(job(*processes)) == ("NCCL_P2P_DISABLE differs between ranks: 0 on rank 0; 1 on rank 1.",)


def test_an_odd_node_among_16384_ranks_is_one_line_a_difference():
    odd = {"versions": {"torch": "2.3.1"}, "environment": {"NCCL_PROTO": "LL"}, "arguments": ("--accumulate", "2")}
    processes = [rank(n, 16384, **(odd if 800 <= n < 808 else {})) for n in range(16384)]
    assert between_ranks(job(*processes)) == (
        "torch differs between ranks: 2.4.0 on ranks 0-799,808-16383; 2.3.1 on ranks 800-807.",
        "NCCL_PROTO differs between ranks: not set on ranks 0-799,808-16383; LL on ranks 800-807.",
        "Argument --accumulate differs between ranks: not given on ranks 0-799,808-16383; 2 on ranks 800-807.",
    )


def test_unobserved_ranks_and_loader_workers_differ_from_nobody():
    worker = replace(rank(1, environment={"MKL_NUM_THREADS": "1"}), forked=True)
    outside = Process(rank=3, environment={"RANK": "3"})
    assert between_ranks(job(rank(0), worker, rank(1), Process(rank=2), outside)) == ()


def test_nodes_with_another_driver_or_gpu_are_named():
    machines = [Machine(f"n{n}", {"driver": "550.54.14"}, (Gpu(0, "H100"),)) for n in range(5)]
    machines += [Machine("n5", {"driver": "535.54.03"}, (Gpu(0, "H100"),)), Machine("silent")]
    assert between_ranks(job(machines=machines)) == (
        "Driver differs between nodes: 550.54.14 on n0, n1, n2 and 2 more; 535.54.03 on n5.",
    )


def test_many_differences_are_cut_short():
    lines = between_ranks(job(rank(0), rank(1, environment={f"NCCL_X{n}": "on" for n in range(9)})))
    assert len(lines) == 6
    assert lines[-1] == "These differ between ranks too: NCCL_X5, NCCL_X6, NCCL_X7, NCCL_X8."
