"""The step in a log's headline is training's, and a long message is cut between its sentences."""

import pytest
from logs.writers import MAIN, explain, steps, timeout, traceback

from whyhang.readers.logs import read_logs


@pytest.mark.parametrize(
    "last_line",
    [
        "step:40 - timing_s/step:38.125 - perf/time_per_step:12.5",
        "mean step: 38.125 s",
        "Evaluating iter 3/10",
        "[val] step 7 | loss 0.52",
        "step 40, batch 2 of 8",
        "test_fit.py:12] step 40 | val loss 0.52",
    ],
)
def test_the_step_is_trainings(tmp_path, last_line):
    assert explain(tmp_path, f"{steps(38, 40)}{last_line}\n{timeout(1)}").step == 40


def test_a_long_message_keeps_whole_sentences(tmp_path):
    message = "The shapes of these two tensors do not fit each other. " * 9
    (log := tmp_path / "job.log").write_text(traceback([MAIN], f"ValueError: {message}"))
    assert read_logs([log]).processes[0].errors[0].message.endswith("each other.")
