"""Real gloo jobs under several supervisors."""

import os
import re
import shlex
import signal

import pytest
from cluster.nodes import (
    NOTIFY,
    answer,
    explain,
    explain_logs,
    line_of,
    notifications,
    start_ranks,
    torchrun_on,
)
from harness import PYTHON, free_port, wait_for

from whyhang.cluster.heartbeats import read_beat

STOP = ("--on-hang", "stop", "--patience", "4")


def test_every_node_names_the_rank_that_is_stuck_and_one_notifies(box):
    nodes = start_ranks(box, "sleeps", options=(*STOP, *NOTIFY))
    assert [node.status for node in nodes] == [124, 124]
    right = answer(nodes[1].report)
    assert (right[0], *right[2:]) == ("hung", [1], line_of("sleeps"))
    assert answer(nodes[0].report) == right
    assert [answer(report) for report in notifications(box)] == [right]
    assert answer(explain(box).report) == right
    assert answer(explain_logs(box, nodes).report) == right
    assert "whyhang-summary" not in nodes[0].stderr + nodes[1].stderr
    assert not box.living()


def test_a_rank_that_fails_is_named_by_the_nodes_that_it_takes_down(box):
    nodes = start_ranks(box, "raises", options=NOTIFY)
    assert all(node.status for node in nodes)
    right = ("failed", "rank_died", [1], line_of("raises"))
    assert [answer(node.report) for node in nodes] == [right, right]
    assert [answer(report) for report in notifications(box)] == [right]
    assert answer(explain_logs(box, nodes).report)[1:] == right[1:]


def test_with_neither_folder_nor_store_nobody_is_blamed_until_the_logs_are_put_together(box):
    nodes = start_ranks(box, "skips", options=(*STOP, *NOTIFY), shared=False, store=False)
    for node in nodes:
        node.wait_until(lambda node=node: re.search(r"(?s)-summary/.*TELL at step 5.*Evid", node.stderr), "a line")
        assert node.stderr.count("the next line holds this node's evidence") == 1
        assert answer(node.report)[:3] == ("unknown", "unknown", [])
        assert "no word from their node" in node.stderr
    assert answer(explain_logs(box, nodes).report) == ("hung", "collective_mismatch", [1], line_of("skips"))
    assert explain_logs(box, nodes[:1]).status == 3
    assert [node.popen.poll() for node in nodes] == [None, None]
    assert notifications(box) == []


@pytest.mark.parametrize("work", ["evaluates", "computes"])
def test_a_node_that_waits_for_one_at_work_stops_nothing(box, work):
    nodes = start_ranks(box, work, options=(*STOP, *NOTIFY))
    nodes[0].wait_for_text("step 4 done")
    if work == "computes":
        nodes[0].wait_for_text("SLOW at step 5")
        assert nodes[0].finding["culprit_ranks"] == [1]
    else:  # Beats measure the time: this many take longer than the patience.
        first = _beats(box)
        wait_for(lambda: _beats(box) >= first + 10)
    box.write("go", "")
    assert [node.status for node in nodes] == [0, 0]
    assert [node.report["verdict"] for node in nodes] == ["healthy", "healthy"]
    assert "HUNG" not in nodes[0].stderr + nodes[1].stderr
    assert notifications(box) == []


def _beats(box):
    return sum(beat.count for path in box.runs.glob("*/*.beat") if (beat := read_beat(path)[0]))


def test_a_hang_that_ends_is_retracted_on_every_node_and_in_the_logs(box):
    nodes = start_ranks(box, "sleeps", options=("--patience", "4", *NOTIFY))
    for node in nodes:
        node.wait_for_verdict("hung")
    wait_for(lambda: notifications(box))
    box.write("go", "")
    assert [node.status for node in nodes] == [0, 0]
    assert [report["verdict"] for report in notifications(box)] == ["hung", "healthy"]
    assert explain_logs(box, nodes).report.get("verdict") != "hung"
    assert explain(box).report["verdict"] == "healthy"


def test_launchers_inside_a_script_meet_and_a_second_launch_ignores_the_first(box):
    port = free_port()
    for fault, cause in (("skips", "collective_mismatch"), ("raises", "rank_died")):
        scripts = [shlex.join(torchrun_on(node, port, fault)) for node in range(2)]
        nodes = [box.run("sh", "-c", script, options=("--on-hang", "restart")) for script in scripts]
        assert all(node.status == 124 if fault == "skips" else node.status for node in nodes)
        for report in (*(node.report for node in nodes), explain(box).report):
            assert answer(report)[1:] == (cause, [3], line_of(fault))
        assert ("requeue" in nodes[0].stderr) == (fault == "skips")
    assert len(list(box.runs.iterdir())) == 1


def test_a_collective_that_times_out_is_a_hang_with_the_absent_rank_named(box):
    nodes = start_ranks(box, "sleeps", "20", options=("--on-hang", "stop", *NOTIFY))
    assert all(node.status for node in nodes)
    for report in (*(node.report for node in nodes), *notifications(box), explain(box).report):
        assert (report["verdict"], *answer(report)[2:]) == ("hung", [1], line_of("sleeps"))
    assert len(notifications(box)) == 1


def test_a_node_that_hangs_on_a_rank_that_failed_elsewhere_names_it_and_one_notifies(box):
    nodes = start_ranks(box, "raises unheard", options=("--on-hang", "stop", *NOTIFY))
    assert [node.status for node in nodes] == [124, 1]
    assert [node.report["verdict"] for node in nodes] == ["hung", "failed"]
    assert len(notifications(box)) == 1
    for report in (*(node.report for node in nodes), *notifications(box), explain_logs(box, nodes).report):
        assert answer(report)[1:] == ("rank_died", [1], line_of("raises"))


def test_a_job_with_a_broken_folder_that_is_cancelled_in_a_stall_leaves_the_answer_in_its_logs(box):
    nodes = start_ranks(box, "skips", options=("--dir", box.write("full", "") / "runs"), store=False)
    nodes[0].wait_for_text("step 4 done")
    captured = set()

    def has_been_captured():
        """Each capture makes the probes write a snapshot."""
        captured.update((path, path.stat().st_mtime_ns) for path in box.folder.glob("tmp/*/*.snapshot"))
        return len(captured) >= 12

    wait_for(has_been_captured)
    os.kill(nodes[1].pid, signal.SIGTERM)
    assert all(node.status for node in nodes)
    assert "Cannot save evidence" in nodes[0].stderr
    assert answer(explain_logs(box, nodes).report) == ("hung", "collective_mismatch", [1], line_of("skips"))


def test_a_supervisor_that_falls_silent_with_its_rank_is_the_suspect(box):
    nodes = start_ranks(box, "endless", options=STOP)
    nodes[1].wait_for_text("step 30 done")
    os.killpg(nodes[1].pid, signal.SIGSTOP)
    assert nodes[0].status == 124
    assert answer(nodes[0].report)[:3] == answer(explain(box).report)[:3] == ("hung", "rank_died", [1])
    assert "fell silent" in nodes[0].finding["summary"]


def test_a_launcher_that_waits_for_a_node_stops_nothing(box):
    node = box.run(*torchrun_on(0, free_port(), "none"), options=STOP)
    node.wait_for_verdict("unknown")
    assert "waiting for its other nodes" in node.finding["summary"]
    assert node.popen.poll() is None


def test_tasks_of_one_srun_that_share_no_group_do_not_mask_each_other(box):
    box.write("stuck.py", "import threading\nthreading.Event().wait()\n")
    box.write("busy.py", "import os\nwhile not os.path.exists('go'):\n    sum(range(10_000))\n")
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2"}
    stuck = box.run(PYTHON, "stuck.py", env=step | {"SLURM_PROCID": "0"})
    busy = box.run(PYTHON, "busy.py", env=step | {"SLURM_PROCID": "1"})
    assert stuck.status == 124
    box.write("go", "")
    assert busy.status == 0
    assert "whyhang-summary" not in stuck.stderr + busy.stderr
    assert stuck.report["evidence_dir"] != busy.report["evidence_dir"]
