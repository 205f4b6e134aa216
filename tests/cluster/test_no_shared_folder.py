"""Real torchrun nodes, each with a folder of its own, that meet in the job's store."""

import pytest
from cluster.beds import Lan
from cluster.nodes import NOTIFY, TRAINING, answer, explain, line_of, notifications, start_ranks, torchrun_on
from harness import BIN, PYTHON, WHYHANG, free_port

from whyhang.cluster.packing import inflate
from whyhang.cluster.store_client import StoreClient

SECRET = "hf_" + "k" * 34


def options(box, number, policy="stop"):
    return "--dir", box.folder / f"disk{number}", "--run-id", "one", "--on-hang", policy, "--patience", "5"


def check_one_answer(box, nodes, fault="sleeps"):
    assert [node.status for node in nodes] == [124, 124], nodes[0].stderr + nodes[1].stderr
    right = answer(nodes[0].report)
    assert (right[0], *right[2:]) == ("hung", [3], line_of(fault)), nodes[0].stderr
    assert answer(nodes[1].report) == right, nodes[1].stderr
    assert "differs between ranks" not in nodes[0].stderr + nodes[1].stderr
    return right


def test_both_nodes_name_the_rank_and_stop(box):
    port = free_port()
    nodes = [box.run(*torchrun_on(n, port, "sleeps"), options=(*options(box, n), *NOTIFY)) for n in range(2)]
    right = check_one_answer(box, nodes)
    assert not box.living()
    assert [answer(report) for report in notifications(box)] == [right]
    assert answer(explain(box, nodes[1].report["evidence_dir"]).report) == right
    assert answer(explain(box, *(node.report["evidence_dir"] for node in nodes)).report) == right
    assert "whyhang-summary" not in nodes[0].stderr + nodes[1].stderr


def test_its_slow_twin_finishes_and_leaves_no_secret_in_the_store(box):
    port, secret = free_port(), {"HF_TOKEN": SECRET, "NCCL_NOTE": SECRET}
    nodes = [box.run(*torchrun_on(n, port, "computes"), options=options(box, n), env=secret) for n in range(2)]
    for node in nodes:
        node.wait_until(
            lambda node=node: node.report.get("step") and node.finding["culprit_ranks"] == [3], "the notice"
        )
        assert node.report["verdict"] == "slow"
    store = StoreClient(("127.0.0.1", port))
    names = store.get(["nodes"])[0].decode().split()
    captures = [inflate(data.partition(b"\n")[2], "") for data in store.get([f"capture/{name}" for name in names])]
    assert [(b"training.py" in data, SECRET.encode() in data) for data in captures] == [(True, False)] * 2
    box.write("go", "")
    assert [(node.status, node.report["verdict"]) for node in nodes] == [(0, "healthy")] * 2


def test_a_job_that_advances_leaves_the_store_alone(box):
    port = free_port()
    nodes = [box.run(*torchrun_on(n, port, "endless"), options=options(box, n)) for n in range(2)]
    nodes[0].wait_for_text("step 40 done")
    store = StoreClient(("127.0.0.1", port))

    def contents():
        return store.get(["nodes", *(f"beat/{name}" for name in store.get(["nodes"])[0].decode().split())])

    before = contents()
    nodes[0].wait_for_text("step 120 done")
    assert contents() == before


def test_under_restart_both_nodes_leave_it_to_the_scheduler(box):
    port = free_port()
    check_one_answer(
        box, [box.run(*torchrun_on(n, port, "skips"), options=options(box, n, "restart")) for n in (0, 1)], "skips"
    )


def test_in_a_large_job_the_nodes_take_the_answer_of_rank_0s(box):
    as_if_large = "import whyhang.cluster.store_session as m, whyhang.cli.main as c; m.ALL_READ_UP_TO = 1; c.main()"
    port = free_port()
    commands = [("run", *options(box, n), "--", *torchrun_on(n, port, "sleeps")) for n in range(2)]
    nodes = [box.start(PYTHON, "-c", as_if_large, *command) for command in commands]
    check_one_answer(box, nodes)
    assert "This is the answer of" in nodes[1].stderr and "whyhang-summary" not in nodes[1].stderr


def test_ranks_without_a_launcher_meet_too(box):
    nodes = start_ranks(box, "skips", options=("--on-hang", "stop"), shared=False)
    assert [(node.status, answer(node.report)[2]) for node in nodes] == [(124, [1])] * 2


def across(box, rendezvous, patience=5):
    lan, nodes = Lan(box), []
    for number, machine in enumerate(lan.nodes):
        meeting = {
            "static": ("--node-rank", number, "--master-addr", "n1"),
            "c10d": ("--rdzv-backend", "c10d", "--rdzv-endpoint", "n1:29400", "--rdzv-id", "one"),
        }[rendezvous]
        launch = (BIN / "torchrun", "--nnodes", 2, *meeting, "--nproc-per-node", 2, TRAINING, "sleeps")
        nodes.append(machine.start(WHYHANG, "run", *options(box, number), "--patience", patience, "--", *launch))
    return lan, nodes


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_across_network_namespaces(box, rendezvous):
    lan, nodes = across(box, rendezvous)
    check_one_answer(box, nodes)
    assert not [machine for machine in lan.nodes if "python" in machine.ask("sh", "-c", "cat /proc/[0-9]*/comm")]


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_when_the_stores_node_is_killed_midway_none_of_its_ranks_is_blamed(box, rendezvous):
    lan, (_, survivor) = across(box, rendezvous, patience=30)
    survivor.wait_for_text("step 4 done", 2)
    survivor.wait_until(lambda: '"whyhang"' in lan.nodes[1].ask("ss", "-tnp"), "its connection to the store")
    lan.nodes[0].switch_off()
    # Its ranks fail if the other end's last packets get out, and go on waiting if not.
    survivor.wait_until(lambda: survivor.report.get("verdict") in ("unknown", "failed"), "a verdict")
    assert all(set(finding["culprit_ranks"]) <= {3} for finding in survivor.report["findings"]), survivor.stderr
    assert any(gap["what"] == "ranks 0,1" for gap in survivor.report["gaps"]), survivor.stderr
