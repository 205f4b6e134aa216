"""Several supervisors on this machine, each standing for a node."""

import json
from pathlib import Path

from harness import BIN, PYTHON, free_port, marked_lines

TRAINING = Path(__file__).parent / "jobs" / "training.py"
NOTIFY = ("--notify-command", "cat > $(mktemp notified.XXXXXX)")


def line_of(fault):
    return marked_lines(TRAINING, f"# <- {fault}")[0]


def start_ranks(box, *arguments, options=(), ranks=2, shared=True, before=(), store=True):
    """One rank to a supervisor, which costs no launcher."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    meeting |= {} if store else {"MEET_AT": f"file://{box.folder}/meeting"}
    return [
        box.run(
            *before,
            PYTHON,
            TRAINING,
            *arguments,
            options=(*options, *(() if shared else ("--dir", box.folder / f"disk{rank}"))),
            env=meeting | {"RANK": str(rank)},
        )
        for rank in range(ranks)
    ]


def torchrun_on(node, port, *arguments, ranks=2):
    meeting = ["--nnodes", "2", "--node-rank", str(node), "--master-addr", "127.0.0.1", "--master-port", str(port)]
    return [str(BIN / "torchrun"), *meeting, "--nproc-per-node", str(ranks), str(TRAINING), *arguments]


def notifications(box):
    files = sorted(box.folder.glob("notified.*"), key=lambda path: path.stat().st_mtime_ns)
    return [json.loads(text) for path in files if (text := path.read_text())]


def answer(report):
    """What every node, and every way of asking, must agree on."""
    finding = report["findings"][0]
    place = finding["went_wrong_at"] or finding["stuck_at"]
    return report["verdict"], finding["cause"], finding["culprit_ranks"], place and place["line"]


def explain(box, *paths, **options):
    return box.whyhang("explain", *paths, **options).wait()


def explain_logs(box, nodes):
    return explain(box, *(box.write(f"node{n}.log", node.stderr) for n, node in enumerate(nodes)))
