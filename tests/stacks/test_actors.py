"""From `ray.get` to the actor, on a real Ray that the job starts for itself, with only loopback."""

import shutil

import pytest
from harness import ONLY_LOOPBACK, WHYHANG, python_of
from stacks.checking import JOBS, check_hang, check_healthy, lines_marked_for, words_of

SCRIPT = JOBS / "with_ray.py"


@pytest.fixture
def start(box):
    runs = []

    def start(*arguments):
        watcher = [WHYHANG, "run", "--on-hang", "stop", "--patience", "8", "--"]
        env = {"RAY_USAGE_STATS_ENABLED": "0", "HOME": str(box.folder)}
        runs.append(box.start(*ONLY_LOOPBACK, *watcher, python_of("frameworks"), SCRIPT, *arguments, env=env))
        return runs[-1]

    yield start
    box.close()
    for folder in runs[0].stdout.split()[:1]:
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("name", "cause", "culprits", "words"),
    [
        ("uncalled", "collective_mismatch", [], "in update, while rank 1 is idle"),
        ("raised", "swallowed_exception", [1], "Ray keeps the error"),
        ("stuck", "lock_deadlock", [], "(ray::Sampler.sample) waits for the lock `self.engine`"),
        ("too_large", "rank_stuck", [], "`ray status`"),
    ],
)
def test_the_call_is_named(box, start, name, cause, culprits, words):
    run = start(name)
    check_hang(box, run, cause, culprits, lines_marked_for(SCRIPT, name))
    assert words in words_of(run), run.stderr


@pytest.mark.parametrize("name", ["uncalled", "stuck"])
def test_a_driver_or_an_actor_that_works_is_left_alone(start, name):
    check_healthy(start(name, "healthy"))
