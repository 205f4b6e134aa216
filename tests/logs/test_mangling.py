import random

import pytest
from logs import mangling
from logs.cases import CASES
from logs.writers import answer, explain


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 5), marks=pytest.mark.extended)])
@pytest.mark.parametrize("mangle", mangling.MANGLINGS)
def test_mangling_leaves_the_answer_unchanged(tmp_path, mangle, seeds):
    changed = [
        (name, seed)
        for name, case in CASES.items()
        for seed in seeds
        if answer(explain(tmp_path, mangle(random.Random(f"{name} {seed}"), case.text)))
        != (case.verdict, case.cause, case.culprits)
    ]
    assert not changed
