"""Each kind of hang is named, and its slow, healthy twin is left alone."""

import pytest
from harness import lines_of, marked_lines
from jobs.catalogue import HANGS


def case_of(hang):
    marks = [pytest.mark.core(cause=hang.cause)] if hang.quick else []
    return pytest.param(hang, id=hang.name, marks=marks)


@pytest.mark.parametrize("hang", [case_of(hang) for hang in HANGS])
def test_the_hang_is_named(box, hang):
    limits = ["--patience", "1h"] if hang.proof else hang.limits
    run = box.run(*hang.command(), options=["--on-hang", "stop", *limits])
    assert (run.status, run.report["verdict"]) == (124, "hung"), run.stderr
    finding = run.finding
    assert (finding["cause"], finding["culprit_ranks"]) == (hang.cause, hang.culprits), run.stderr
    if marked := marked_lines(hang.script):
        assert set(lines_of(finding)) & set(marked), run.stderr
    assert hang.advice in " ".join(finding["next_steps"]), run.stderr
    assert not box.living()
    again = box.whyhang("explain")
    assert (again.status, again.report["findings"]) == (1, run.report["findings"])


@pytest.mark.parametrize("hang", HANGS, ids=lambda hang: hang.name)
def test_its_twin_is_only_slow(box, hang):
    run = box.run(*hang.command("healthy"), env={"SLOW_UNTIL": str(box.folder / "noticed")})
    run.wait_for_text("whyhang: SLOW")
    box.write("noticed", "")
    assert (run.status, run.report["verdict"], run.report["findings"]) == (0, "healthy", []), run.stderr
    assert {recovery["reported_as"] for recovery in run.report["recoveries"]} <= {"slow"}, run.stderr
