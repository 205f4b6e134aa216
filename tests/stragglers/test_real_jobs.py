"""Real gloo jobs that one rank slows down, and twins in which none is to blame."""

import re
from pathlib import Path

import pytest
from harness import PYTHON, free_port
from stacks.checking import lines_marked_for

JOBS = Path(__file__).parent / "jobs"
PACED = JOBS / "paced.py"
NOT_TO_BLAME = ("equal_loaders", "in_turn", "slow_start", "lone_evaluation")
NOTICE = re.compile(r"^whyhang: Ranks? [\d,]+ holds? the others up", re.M)


def until_named(box, *runs):
    runs[0].wait_until(lambda: NOTICE.search(runs[0].stderr), "the notice")
    (box.folder / "stop").touch()
    assert [(run.status, run.report["verdict"]) for run in runs] == [(0, "healthy")] * len(runs), runs[0].stderr


def check(report, name, ranks, words=""):
    (straggler,) = report["stragglers"]
    assert (straggler["ranks"], Path(straggler["at"]["file"])) == (ranks, PACED), straggler
    assert straggler["at"]["line"] in lines_marked_for(PACED, name) and words in straggler["summary"], straggler
    return straggler


@pytest.mark.parametrize(
    ("name", "size", "ranks", "words"),
    [
        ("loader", 3, [1], "`__getitem__`, in a loader worker."),
        ("thread", 2, [1], "`prefetch`, in a thread that it waits for."),
        ("garbage", 2, [1], "collecting garbage"),
        ("tenth", 3, [1], ""),
        ("growing", 3, [1], ""),
        ("chain", 4, [3], ""),
    ],
)
def test_the_rank_and_its_line_are_named_once_and_again_at_the_end(box, name, size, ranks, words):
    run = box.run(PYTHON, PACED, name, size, options=["--html", "page.html"])
    until_named(box, run)
    straggler = check(run.report, name, ranks, words)
    assert len(NOTICE.findall(run.stderr)) == 1 and straggler["summary"] in run.stderr.splitlines()[-1]
    explained = box.whyhang("explain").wait()
    assert (explained.status, explained.report["stragglers"]) == (0, [straggler])
    assert straggler["summary"] in explained.stdout
    rows = re.findall(r'<g class="(even|culprit)">', (box.folder / "page.html").read_text())
    assert rows == ["culprit" if rank in ranks else "even" for rank in range(size)]
    assert not box.living()


def test_two_slow_ranks_are_both_named(box):
    run = box.run(PYTHON, PACED, "two", 4, options=())
    until_named(box, run)
    check(run.report, "two", [1, 2])


@pytest.mark.parametrize("name", ["by_chance", "equal_loaders", "in_turn", "slow_start", "lone_evaluation"])
def test_nobody_is_named_where_nobody_is_always_last(box, name):
    run = box.run(PYTHON, PACED, name, 3, 20, options=())
    assert (run.status, run.report["stragglers"], run.report["gaps"]) == (0, [], []), run.stderr
    assert not NOTICE.search(run.stderr)


def test_a_short_job_cannot_be_told(box):
    run = box.run(PYTHON, PACED, "plain", 2, 2, options=())
    assert (run.status, run.report["stragglers"]) == (0, []), run.stderr
    assert ["cannot tell" in gap["why"] for gap in run.report["gaps"]] == [True]
    assert re.findall("^whyhang: .*", run.stderr, re.M) == [f"whyhang: No hang in {run.report['step']} steps."]


@pytest.mark.parametrize(("name", "ranks"), [("loader", [1]), ("all_slow", [])])
def test_attach_gives_the_same_answer(box, name, ranks):
    job = box.start(PYTHON, PACED, name, 3)
    job.wait_for_text("training", 3)
    attached = box.whyhang("attach", job.pid).wait()
    assert (attached.status, attached.report["verdict"]) == (0, "healthy"), attached.stdout
    if ranks:
        assert check(attached.report, name, ranks)["summary"] in attached.stdout
    assert box.whyhang("explain").wait().report["stragglers"] == attached.report["stragglers"][: len(ranks)]
    assert job.popen.poll() is None


def test_nodes_compare_their_ranks_through_the_shared_folder(box):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    nodes = [box.run(PYTHON, PACED, "plain", 2, options=(), env=meeting | {"RANK": str(rank)}) for rank in range(2)]
    until_named(box, *nodes)
    for report in (nodes[0].report, nodes[1].report, box.whyhang("explain").wait().report):
        check(report, "plain", [1])
    assert not NOTICE.search(nodes[1].stderr)


@pytest.mark.parametrize("seed", range(2))
def test_a_generated_even_job_names_nobody(box, seed):
    """`benchmarks/stragglers.py even` runs fifty."""
    run = box.run(PYTHON, JOBS / "even.py", seed, 14, options=())
    assert (run.status, run.report["stragglers"]) == (0, []), run.stderr
