"""A real Slurm, with two nodes in network namespaces. Each node runs two ranks under torchrun."""

import json
import re
import shlex

import pytest
from cluster.beds import Slurm
from cluster.nodes import NOTIFY, TRAINING, answer, explain, line_of, notifications
from harness import PYTHON, ROOT, WHYHANG, wait_for

DOCS = ROOT / "docs" / "operations.md"
TORCHRUN = f"torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr n1 --nproc-per-node 2 {TRAINING}"
WATCH = f"whyhang run --json $SLURMD_NODENAME.json {shlex.join(NOTIFY)}"


@pytest.fixture
def slurm(box):
    return Slurm(box)


def srun(command, *options):
    return f'srun {" ".join(options)} sh -c {shlex.quote(f"exec {command}")}; echo "srun ended with $?"'


def report_of(box, node, verdict):
    def read():
        path = box.folder / f"{node}.json"
        report = json.loads(path.read_text()) if path.exists() else {}
        return report.get("verdict") == verdict and report

    return wait_for(read, lambda: "".join(path.read_text() for path in box.folder.glob("slurm-*.out")))


def test_a_culprit_on_the_second_node_is_named_by_run_by_attach_and_from_the_log(box, slurm):
    job = slurm.submit(srun(f"{WATCH} -- {TORCHRUN} skips", "--label"))
    right = ("hung", "collective_mismatch", [3], line_of("skips"))
    assert [answer(report_of(box, node, "hung")) for node in ("n1", "n2")] == [right, right]
    attached = slurm.head.start(WHYHANG, "attach", "--slurm", job)
    assert (attached.status, answer(attached.report)) == (1, right)
    slurm.head.ask("scancel", job)
    wait_for(lambda: not slurm.head.ask("squeue", "-h"), "the job to end")
    assert [answer(report) for report in notifications(box)] == [right]
    assert answer(explain(box, box.runs / f"slurm-{job}.0").report) == right
    assert answer(explain(box, f"slurm-{job}.out").report) == right
    refused = slurm.head.start(WHYHANG, "attach", "--slurm", job)
    assert refused.status == 2
    assert f"job {job}" in refused.stderr


def test_attach_needs_no_whyhang_in_the_job_and_the_client_is_never_called_hung(box, slurm):
    job = slurm.submit(f"whyhang run --on-hang stop --patience 3 -- {srun(f'{TORCHRUN} sleeps')}")
    slurm.wait_for_text(job, "step 4 done", 4)
    attached = slurm.head.start(WHYHANG, "attach", "--slurm", job, "--patience", "4")
    assert (attached.status, *answer(attached.report)[2:]) == (1, [3], line_of("sleeps"))
    box.write("go", "")
    slurm.wait_for_text(job, "srun ended with")
    assert "srun ended with 0" in slurm.log(job)
    assert "type `srun [OPTIONS] whyhang run -- COMMAND`" in slurm.log(job)


def test_attach_sees_all_the_gpus_of_a_job_that_asked_for_them_by_task(slurm):
    job = slurm.submit(srun("sh -c 'echo started; sleep infinity'"), "--ntasks-per-node", "2", "--gpus-per-task", "1")
    slurm.wait_for_text(job, "started", 4)
    ask = (
        "from whyhang.cluster import schedulers as s; "
        f"print(s.on_every_node(s.slurm('{job}'), ['printenv', 'SLURM_STEP_GPUS'], 30).printed.decode())"
    )
    assert slurm.head.ask(PYTHON, "-c", ask).split() == ["0,1", "0,1"]


def test_the_documented_script_requeues_a_job_that_was_stopped(box, slurm):
    box.write("train.py", "import os, threading\nos.getenv('SLURM_RESTART_COUNT') or threading.Event().wait()\n")
    recipe = re.search(r"^srun whyhang run --on-hang stop.*?^exit \$status$", DOCS.read_text(), re.S | re.M)[0]
    job = slurm.submit(re.sub(r"-- torchrun .*", "--patience 3 -- python train.py", recipe), "--open-mode", "append")
    slurm.wait_for_text(job, "No hang", 2)
    assert slurm.log(job).count("whyhang: HUNG") == 2


def test_a_cut_link_blames_no_rank(box, slurm):
    job = slurm.submit(srun(f"{WATCH} --on-hang stop --patience 6 -- {TORCHRUN} endless"))
    slurm.wait_for_text(job, "step 20 done")
    slurm.cut_link()
    slurm.wait_for_text(job, "task 0: Exited with exit code 124")  # srun runs on n1, and no longer hears from n2.
    for node in ("n1", "n2"):
        assert answer(report_of(box, node, "hung"))[1:3] == ("transport", [])
    assert len(notifications(box)) == 1


@pytest.mark.parametrize(("unplugged", "verdict"), [(True, "hung"), (False, "failed")])
def test_a_node_that_is_killed_outright_has_its_ranks_named(box, slurm, unplugged, verdict):
    """Unplugged first, it is as after a power cut. Otherwise its kernel still closes the connections."""
    job = slurm.submit(srun(f"{WATCH} --patience 6 -- {TORCHRUN} endless"))
    slurm.wait_for_text(job, "step 20 done")
    if unplugged:
        slurm.unplug(slurm.nodes[1])
    slurm.nodes[1].switch_off()
    report = report_of(box, "n1", verdict)
    assert answer(report)[1:3] == answer(explain(box).report)[1:3] == ("rank_died", [2, 3])
    assert "Node n2" in report["findings"][0]["summary"]


def test_a_job_whose_nodes_differ_is_asked_for_its_total_of_gpus(slurm):
    options = ("--nodes", "2", "--ntasks", "3", "--gpus-per-task", "1")
    job = slurm.head.ask("sbatch", "--parsable", *options, "--wrap", "echo started; sleep infinity")
    slurm.wait_for_text(job, "started")
    ask = (
        f"from whyhang.cluster import schedulers as s; job = s.slurm('{job}'); "
        "print(*job.prefix[-2:], s.on_every_node(job, ['echo', 'here'], 30).printed.decode())"
    )
    assert slurm.head.ask(PYTHON, "-c", ask).split() == ["--gpus", "3", "here", "here"]
