"""Real jobs whose collectives pair wrongly and do not hang, and their sound twins."""

import json
import re
from pathlib import Path

import pytest
from cluster.nodes import NOTIFY, notifications
from corpus.saved import CASES, diagnoses_of
from harness import PYTHON, WHYHANG, free_port, from_a_shell_loop, marked_lines, python_of, torchrun
from nccl.standin import MACHINE

from whyhang.report.json_report import render_json

JOBS = Path(__file__).with_name("jobs")
MEANS = JOBS / "means.py"
HEADLINE = "whyhang: WARNING"


def check(report):
    (warning,) = report["warnings"]
    assert (report["verdict"], report["findings"]) == ("healthy", [])
    assert (warning["cause"], warning["culprit_ranks"]) == ("collective_mismatch", [1])
    assert [warning["went_wrong_at"]["line"]] == marked_lines(MEANS)
    assert "at step 21" in warning["summary"]


def test_the_saved_runs_have_their_warnings():
    cases = [case for case in CASES if case.startswith("cases/wrong_pairs/")]
    warned = [case for case in cases if diagnoses_of(case)["evidence"].warnings]
    assert warned == [case for case in cases if not re.search("zeros|legal", case)]
    assert 0 < len(warned) < len(cases)
    for case in warned:
        check(json.loads(render_json(diagnoses_of(case)["evidence"])))


@pytest.mark.core
def test_the_warning_comes_once_while_the_job_runs(box):
    hold = box.write("hold", "")
    run = box.run(*from_a_shell_loop(2, MEANS, "skip", "60"), options=[*NOTIFY, "--metrics", "job.prom"])
    run.wait_for_text(HEADLINE)
    check(run.report)
    metrics = (box.folder / "job.prom").read_text().splitlines()
    assert [line.split()[1] for line in metrics if line.startswith("whyhang_warnings")] == ["1.0"]
    hold.unlink()

    assert (run.status, run.stderr.count(HEADLINE)) == (0, 1), run.stderr
    assert "No hang in 60 steps. WARNING: Rank 1 skipped" in run.stderr.splitlines()[-1]
    (notification,) = notifications(box)
    explained = box.whyhang("explain")
    assert explained.status == 0
    for report in (run.report, notification, explained.report):
        check(report)


@pytest.mark.parametrize("environment", ["torch-1.7", "torch-2.5", "torch-2.14"])
def test_a_job_that_ends_at_once_is_warned_of(box, environment):
    command = [python_of(environment) if word == PYTHON else word for word in from_a_shell_loop(3, MEANS, "skip", "25")]
    run = box.run(*command, options=())
    assert (run.status, run.stderr.count(HEADLINE)) == (0, 1), run.stderr
    check(run.report)


def test_a_rank_that_takes_part_with_zeros_is_sound(box):
    run = box.run(*torchrun(2, MEANS, "zeros", "60"), options=())
    assert (run.status, run.report["warnings"]) == (0, []), run.stderr
    assert "Not seen" not in run.stderr


def test_the_last_line_says_from_when_on_the_calls_were_not_compared(box):
    source = """
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with model.join():
            for _ in range(5 + dist.get_rank()):
                model(torch.ones(3)).sum().backward()
                optimizer.step()
        dist.destroy_process_group()
    """
    run = box.run(*from_a_shell_loop(2, box.write("job.py", source)), options=())
    what = "whether collectives paired wrongly after step 5"
    assert run.status == 0
    assert f"Not seen: {what} (a rank shadowed the others in DDP's `join`)." in run.stderr.splitlines()[-1]
    assert what in [gap["what"] for gap in run.report["gaps"]]


@pytest.mark.parametrize("environment", ["python-3.12", "torch-2.14"])
def test_the_legal_ways_to_pair_different_lines_get_no_warning(box, environment):
    command = from_a_shell_loop(3, JOBS / "legal.py")
    run = box.run(*(python_of(environment) if word == PYTHON else word for word in command), options=["--debug"])
    assert (run.status, run.report["warnings"]) == (0, []), run.stderr
    assert "Traceback" not in run.stderr


def test_nodes_with_a_rank_each_compare_through_the_shared_folder(box):
    hold = box.write("hold", "")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = PYTHON, MEANS, "skip", "60"
    nodes = [box.run(*command, options=NOTIFY, env=meeting | {"RANK": str(rank)}) for rank in range(2)]
    for node in nodes:
        node.wait_for_text(HEADLINE)
    hold.unlink()
    for node in nodes:
        assert node.status == 0, node.stderr
        check(node.report)
    check(box.whyhang("explain").wait().report)
    assert len(notifications(box)) == 1


def test_of_nodes_that_end_at_once_the_last_warns(box):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    nodes = [box.run(PYTHON, MEANS, "skip", "25", options=(), env=meeting | {"RANK": str(rank)}) for rank in range(2)]
    assert [node.status for node in nodes] == [0, 0]
    check(box.whyhang("explain").wait().report)


@pytest.mark.parametrize("version", ["2.14", "2.16"])
@pytest.mark.parametrize("way", ["skip", "zeros"])
def test_on_nccl(box, way, version):
    command = from_a_shell_loop(2, MEANS, way, "40", "nccl")
    command = [python_of(f"cuda-{version}") if word == PYTHON else word for word in command]
    run = box.start(*MACHINE, WHYHANG, "run", "--", *command)
    assert (run.status, run.report["step"]) == (0, 40), run.stderr
    if way == "skip":
        check(run.report)
    else:
        assert run.report["warnings"] == []
