"""Bad input gets one sentence that names the cause, and the right status."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.core  # No job is started.

SAMPLE = Path(__file__).parent / "samples" / "format-1" / "node.evidence.json"


def assert_refused(started, status, words):
    assert (started.status, started.stdout, len(started.stderr.splitlines())) == (status, "", 1), started.stderr
    assert words in started.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["walk"], 2, "No such command 'walk'"),
        (["run"], 125, "Give the command"),
        (["run", "--patience", "soon", "--", "true"], 125, "'soon' is not a time"),
        (["run", "--max-quiet", "0", "--", "true"], 125, "not a time above zero"),
        (["run", "--run-id", "../up", "--", "true"], 125, "cannot name a folder"),
        (["run", "--json", "nowhere/report.json", "--", "true"], 125, "does not exist"),
        (["run", "--", "no-such-program"], 127, "no-such-program: command not found"),
        (["run", "--", "/etc/passwd"], 126, "Permission denied"),
        (["attach", "--patience", "-1"], 2, "not a time"),
        (["attach", "4194305"], 2, "There is no process 4194305"),
        (["explain"], 2, "no saved run"),
        (["explain", "/dev/zero"], 2, "zero bytes"),
        (["explain", "missing\x1b[2J.log"], 2, r"missing\x1b[2J.log: No such file"),
    ],
)
def test_bad_usage(box, arguments, status, words):
    assert_refused(box.whyhang(*arguments), status, words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data.replace(b'"rank":1', b'"rank":"one"'), "damaged"),
        (lambda data: data.replace(b'"whyhang_evidence":1', b'"whyhang_evidence":99'), "upgrade whyhang"),
    ],
)
def test_bad_evidence(box, change, words):
    path = box.folder / SAMPLE.name
    path.write_bytes(change(SAMPLE.read_bytes()))
    assert_refused(box.whyhang("explain", path), 2, words)
