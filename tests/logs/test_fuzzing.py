"""Any text gets a diagnosis or one sentence. benchmarks/read_logs.py --hostile measures how long it takes."""

import contextlib
import random
import re

import msgspec
import pytest
from logs.cases import CASES
from logs.writers import explain

from whyhang.model.errors import InputError
from whyhang.model.ranks import MAX_RANKS

TEXTS = [case.text for case in CASES.values()]
NUMBERS = ("0", "1", "-1", "-9", "007", "99999", "1048576", "9" * 19, "9" * 5000, "٣", "", "1 1")


def mutate(rng, text):
    at, to = sorted(rng.randrange(len(text) + 1) for _ in range(2))
    lines = text.splitlines(keepends=True)
    changes = (
        lambda: text[:at] + text[to:],
        lambda: text[:at] + rng.choice(TEXTS) + text[at:],
        lambda: text + rng.choice(TEXTS),
        lambda: text[:at] + rng.choice(' \n\r\0[]():,"é') + text[at:],
        lambda: re.sub(r"\d+", lambda number: rng.choice(NUMBERS) if rng.random() < 0.1 else number[0], text),
        lambda: "".join(rng.sample(lines, len(lines))),
        lambda: "".join(line for line in lines if rng.random() < 0.7),
    )
    return rng.choice(changes)()


@pytest.mark.parametrize("seeds", [range(400), pytest.param(range(400, 4000), marks=pytest.mark.extended)])
def test_damaged_logs_never_crash(tmp_path, seeds):
    diagnosed = 0
    for seed in seeds:
        rng = random.Random(seed)
        text = rng.choice(TEXTS)
        for _ in range(rng.randint(1, 6)):
            text = mutate(rng, text)
        with contextlib.suppress(InputError):
            diagnosis = explain(tmp_path, text)
            diagnosed += 1
            assert msgspec.json.encode(diagnosis)
            assert bool(diagnosis.findings) == (diagnosis.verdict != "healthy"), seed
            for finding in diagnosis.findings:
                assert finding.next_steps, seed
                assert all(0 <= rank < MAX_RANKS for rank in finding.culprit_ranks), seed
                assert not set(finding.culprit_ranks) & set(finding.waiting_ranks), seed
    assert diagnosed > len(seeds) / 2
