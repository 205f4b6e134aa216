"""Calls that pair have one number in every rank's journal, whether Python, DDP or a compiled graph makes them."""

import json
from typing import NamedTuple

import pytest
from harness import JOBS, PYTHON, WHYHANG, free_port, marked_lines, python_of
from nccl.standin import MACHINE

from whyhang.probe.journal_layout import PART_BYTES, RECORD, ROWS_AT

SCRIPT = JOBS / "journaled.py"
STEPS = 4
GRADIENTS = [3 * 16 * 16]


class Entry(NamedTuple):
    seq: int
    torch_seq: int
    step: int
    op: str
    shape: list[int] | None
    line: int | None
    """The innermost line of the job's."""


def collectives_in(part):
    def row(offset):
        return json.loads(part[offset : part.index(b"\n", offset)])

    entries = []
    for call, seq, step, _, _, torch_seq, number in RECORD.iter_unpack(part[:ROWS_AT]):
        if number and row(call)[0] == "0":
            _, op, shape, _, stack, _ = row(call)
            lines = [line for file, line, _ in map(row, row(stack)) if file == str(SCRIPT)]
            entries.append(Entry(seq, torch_seq, step, op, shape, next(iter(lines), None)))
    return entries


def journals_of(box, python, backend, kind):
    machine = MACHINE if backend != "gloo" else ()
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    job = [python, "-m", "torch.distributed.run", "--nproc-per-node", 2, *meeting, SCRIPT, backend, kind]
    run = box.start(*machine, WHYHANG, "run", "--", *job, env={"JOURNAL_BYTES": str(PART_BYTES)})
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr
    assert not [gap for gap in run.report["gaps"] if "journal" in str(gap)]
    return [collectives_in((box.folder / f"journal{rank}").read_bytes()) for rank in (0, 1)]


def marked(journal):
    return [entry for entry in journal if entry.line in marked_lines(SCRIPT)]


def check_steps(journal):
    assert [(entry.step, entry.op, entry.shape) for entry in marked(journal)] == [
        (step + 1, "broadcast", [7]) for step in range(STEPS)
    ]


@pytest.mark.parametrize("environment", ["cuda-2.14", "cuda-2.16"])
def test_on_nccl_every_collective_of_a_group_without_ddp_is_journaled_once(box, environment):
    compiled, eager = journals_of(box, python_of(environment), "nccl", "plain")
    assert [(entry.seq, entry.op) for entry in compiled] == [(entry.seq, entry.op) for entry in eager]
    for journal in (compiled, eager):
        check_steps(journal)
        assert [entry.torch_seq for entry in journal] == list(range(1, len(journal) + 1))
        assert [entry.op for entry in journal if entry.step == STEPS - 1] == ["broadcast", "all_reduce"]
        assert [entry.op for entry in journal[-2:]] == ["all_gather", "barrier"]


@pytest.mark.parametrize(
    ("environment", "backend"),
    [
        *[(environment, "gloo") for environment in (None, "torch-2.7", "torch-2.14", "cuda-2.16")],
        *[(environment, "nccl") for environment in ("cuda-2.14", "cuda-2.15", "cuda-2.16")],
    ],
)
def test_under_ddp_torchs_own_count_shows_which_calls_pair(box, environment, backend):
    compiled, eager = journals_of(box, python_of(environment) if environment else PYTHON, backend, "ddp")
    (backward,) = marked_lines(SCRIPT, ".backward()")
    for journal in (compiled, eager):
        check_steps(journal)
        reductions = [(entry.op, entry.line) for entry in journal if entry.shape == GRADIENTS]
        assert reductions == [("all_reduce", backward)] * STEPS
    assert [entry.seq for entry in marked(compiled)] != [entry.seq for entry in marked(eager)]
    numbers = [entry.torch_seq for entry in marked(compiled)]
    assert numbers == [entry.torch_seq for entry in marked(eager)]
    assert numbers[-1] - numbers[-2] == 5, "the buffers, two buckets, the total and the marked call"
