"""What must hold of every hang in this folder."""

from pathlib import Path

from harness import lines_of

JOBS = Path(__file__).parent / "jobs"


def lines_marked_for(script, name):
    marks = (line.partition("# <- ")[2].split(", ") for line in script.read_text().splitlines())
    return {number for number, names in enumerate(marks, 1) if name in names}


def check_hang(box, run, cause, culprits, lines):
    assert (run.status, run.report["verdict"]) == (124, "hung"), run.stderr
    assert (run.finding["cause"], run.finding["culprit_ranks"]) == (cause, culprits), run.stderr
    assert lines is None or lines & set(lines_of(run.finding)), run.stderr
    assert not [gap for gap in run.report["gaps"] if "probe" in gap["what"] + gap["why"]]
    assert not box.living()


def check_healthy(run):
    assert (run.status, run.report["verdict"]) == (0, "healthy"), run.stderr
    assert "HUNG" not in run.stderr


def words_of(run):
    return "\n".join([run.finding["summary"], *run.finding["evidence"], *run.finding["next_steps"]])
