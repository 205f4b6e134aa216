"""The summary line, from a log back to a diagnosis."""

import base64
import gzip
import itertools
import textwrap
import zlib
from pathlib import Path

import pytest
from cluster.made_up import node
from cluster.nodes import answer, explain

from whyhang.cluster.loading import load_evidence
from whyhang.cluster.summary import MAX_LINE_BYTES, summary_line
from whyhang.diagnosing import diagnose
from whyhang.model.errors import InputError
from whyhang.model.evidence import Evidence

FORMAT_1 = Path(__file__).with_name("summaries-format-1.txt")
LINES = [summary_line(node(f"n{n}", range(4 * n, 4 * n + 4), 8, odd=[6], noise=12)) for n in range(2)]


@pytest.fixture
def read(tmp_path):
    def read(text, packed=False):
        path = tmp_path / "job.log"
        path.write_bytes(gzip.compress(text.encode()) if packed else text.encode())
        return diagnose(load_evidence([path], lambda *_: None))

    return read


def culprits(diagnosis):
    return diagnosis.findings[0].culprit_ranks


def test_lines_of_format_1_stay_readable_from_standard_input(box):
    with FORMAT_1.open() as log:
        assert answer(explain(box, "-", stdin=log).report) == ("hung", "collective_mismatch", [1], 35)


@pytest.mark.parametrize(
    "frame", ["{}", "3: {}\r", "[pod/a/b] 2026-01-01T00:00:00Z {}", '{{"log":"{}\\n"}}', "50%|###  | 5/10{}loss 3"]
)
def test_a_line_is_found_behind_any_prefix(read, frame):
    assert culprits(read("\n".join(map(frame.format, LINES)))) == (6,)


def test_lines_survive_being_cut_and_mixed_as_slurm_does(read):
    pieces = [[f"{n}: {line[at : at + 1024]}\n" for at in range(0, len(line), 1024)] for n, line in enumerate(LINES)]
    assert min(map(len, pieces)) > 1
    assert culprits(read("".join(itertools.chain(*itertools.zip_longest(*pieces, fillvalue=""))), packed=True)) == (6,)


def test_a_damaged_line_is_a_gap_and_its_ranks_are_not_blamed(read):
    diagnosis = read(f"{LINES[0]}\n{LINES[1][:100]}x{LINES[1][101:].swapcase()}.\n{LINES[1][:600]}\n")
    assert (diagnosis.verdict, culprits(diagnosis)) == ("unknown", ())
    assert [gap.why for gap in diagnosis.gaps] == ["cut or damaged", "no word from their node"]


def test_a_later_line_replaces_an_earlier_one(read):
    requeued = [summary_line(node(f"m{n}", range(4 * n, 4 * n + 4), 8, odd=[1], taken_at=2000.0)) for n in range(2)]
    assert culprits(read("\n".join([*LINES, *requeued]))) == (1,)
    assert culprits(read("\n".join([*LINES, summary_line(Evidence("run", node="n1"))]))) == ()


@pytest.mark.parametrize(("ranks", "noise"), [(8, 2000), (64, 20)])
def test_a_line_is_bounded_and_keeps_the_rank_that_matters(read, ranks, noise):
    line = summary_line(node("n0", range(ranks), 2 * ranks, odd=[ranks - 2], noise=noise))
    assert len(line) <= MAX_LINE_BYTES
    assert culprits(read(line)) == (ranks - 2,)


def test_what_cannot_be_read_gets_one_sentence(read):
    with pytest.raises(InputError, match=r"format 2\. Upgrade whyhang"):
        read("whyhang-summary/2:something new\n")
    text = base64.urlsafe_b64encode(zlib.compress(b" " * (40 << 20))).decode()
    parts = textwrap.wrap(text, 400, break_on_hyphens=False)
    head = f"whyhang-summary/1:{zlib.crc32(text.encode()):08x}"
    with pytest.raises(InputError, match="cut or damaged"):
        read(" ".join(f"{head}:{n:03}/{len(parts):03}:{part}." for n, part in enumerate(parts, 1)))
