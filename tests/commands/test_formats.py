"""Evidence that any release saved opens, whole, in this one. The samples are never rewritten."""

import json
from pathlib import Path

import pytest

from whyhang.model.storage import FORMAT, decode, encode, load

SAMPLES = Path(__file__).parent / "samples"
each_format = pytest.mark.parametrize("sample", [SAMPLES / f"format-{n + 1}/node.evidence.json" for n in range(FORMAT)])


@each_format
def test_it_gives_its_diagnosis(box, sample):
    explain = box.whyhang("explain", sample.parent)
    assert (explain.status, explain.report["verdict"], explain.report["step"]) == (1, "hung", 13)
    assert (explain.finding["cause"], explain.finding["culprit_ranks"]) == ("collective_mismatch", [1])
    assert explain.finding["went_wrong_at"] == {"file": "/project/train.py", "line": 23, "function": "main"}


def test_nothing_of_the_present_format_is_lost():
    sample = SAMPLES / f"format-{FORMAT}/node.evidence.json"
    assert json.loads(encode(load(sample))) == json.loads(sample.read_bytes())


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode(),
        lambda text: f"\ufeff{text}\r\n".encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_file_that_an_editor_saved_is_the_same(resave):
    sample = SAMPLES / f"format-{FORMAT}/node.evidence.json"
    assert decode(resave(sample.read_text()), "resaved") == load(sample)
