import re

import pytest
from logs.cases import CASES
from logs.writers import answer, explain


@pytest.mark.parametrize("name", CASES)
def test_a_log_gets_its_answer(tmp_path, name):
    case = CASES[name]
    diagnosis = explain(tmp_path, case.text)
    assert answer(diagnosis) == (case.verdict, case.cause, case.culprits)
    for finding in diagnosis.findings[:1]:
        text = "\n".join([finding.summary, *finding.evidence, *finding.next_steps]).replace(str(tmp_path), "")
        assert case.mentions
        assert case.mentions.lower() in text.lower()
        assert not [words for words in case.never_says if words.lower() in text.lower()]
        assert case.confidence in (None, finding.confidence)
        assert finding.next_steps
        assert re.search(r"^/0\.log:\d+: ", text, re.MULTILINE)
