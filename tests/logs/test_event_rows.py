"""One row in `knowledge/events` is all that a kind of log line needs, and a faulty row fails loudly."""

import re
import subprocess
import sys
import types
from collections import defaultdict

import pytest
from jinja2 import nodes
from logs.cases import CASES
from logs.writers import answer, timeout
from msgspec.structs import replace

from whyhang.diagnosing import diagnose
from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, SignalType, Source, Tier, catalog
from whyhang.knowledge.words import Words
from whyhang.model import Event
from whyhang.readers.logs import read_logs
from whyhang.readers.logs.parser import compile_pattern
from whyhang.wording.templates import environment

NEW_ROW = """
from whyhang.knowledge.events import FailureEventType, LinePattern, Source, Tier
from whyhang.knowledge.words import Words

FAN_STOPPED = FailureEventType(
    name="fan_stopped",
    patterns=(LinePattern(Source.KERNEL, r"fan <fan> has stopped", cues=("has stopped",)),),
    survivable=True,
    cause="gpu_fault",
    shows="end",
    counts="always",
    tier=Tier.HOST_TROUBLE,
    words=Words(summary="Fan {{ event.fan }} has stopped.", next_steps=["Replace it."]),
)
"""
EXPLAIN_WITH_MORE_ROWS = """
import sys
from pathlib import Path

from whyhang.knowledge import events

events.__path__.append(sys.argv[1])

from whyhang.diagnosing import diagnose
from whyhang.readers.logs import read_logs

for log in sys.argv[2:]:
    diagnosis = diagnose(read_logs([Path(log)]))
    print(diagnosis.verdict, [(finding.cause, finding.summary) for finding in diagnosis.findings])
"""


def test_a_new_row_gives_a_finding_from_the_middle_of_a_long_log(tmp_path):
    (tmp_path / "fans.py").write_text(NEW_ROW)
    routine = "still loading the data\n" * 30_000
    fails = tmp_path / "fails.log"
    fails.write_text(f"{routine}fan 3 has stopped\n{routine}")
    goes_on = tmp_path / "goes_on.log"
    goes_on.write_text("fan 3 has stopped\nstep 1\nstep 2\nstep 3\n")

    command = [sys.executable, "-c", EXPLAIN_WITH_MORE_ROWS, tmp_path, fails, goes_on]
    answers = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert answers == ["failed [('gpu_fault', 'Fan 3 has stopped.')]", "healthy []"]


def test_two_rows_cannot_share_a_name():
    module = types.ModuleType("twins")
    module.ONE = EventType(name="twin")
    module.OTHER = SignalType(name="twin", cause="unknown", shows="end", tier=Tier.HINT)
    with pytest.raises(ValueError, match="Two rows are named 'twin'"):
        catalog.rows_of([module])


@pytest.mark.parametrize("cues", [(), ("",), ("404",), "a string"])
def test_a_pattern_needs_a_cue(cues):
    with pytest.raises(ValueError, match="cues"):
        LinePattern(Source.KERNEL, "fan has stopped", cues)


def test_a_row_that_gives_a_finding_needs_words():
    with pytest.raises(ValueError, match="needs words"):
        FailureEventType(name="mute", cause="unknown", shows="end", counts="always", tier=Tier.HINT)


def test_every_tier_has_a_signal():
    assert {row.tier for row in catalog.SIGNAL_TYPES} == set(Tier)


def undeclared_fields(row):
    """Return the fields of events that a row's words use, and that neither it nor a row that it quotes declares."""
    declared = set(row.fields) if isinstance(row, EventType) else set()
    if isinstance(row, SignalType):
        for quoted in row.quotes:
            declared.update(quoted.fields)
    used = set()
    for template in (row.words.summary, row.words.evidence, *row.words.next_steps):
        for access in environment().parse(template).find_all(nodes.Getattr):
            if access.node.name in ("event", "any_event"):
                used.add(access.attr)
    return used - declared


def test_the_words_of_every_row_use_only_declared_fields():
    undeclared = {row: undeclared_fields(row) for row in catalog.ROWS.values() if row.words}
    assert not {row: fields for row, fields in undeclared.items() if fields}


def test_a_mistyped_field_is_found():
    pattern = LinePattern(Source.KERNEL, "fan <fan> has stopped", cues=("has stopped",))
    row = EventType(name="fan", patterns=(pattern,), words=Words(summary="{{ event.fan }} {{ event.fna }}"))
    assert undeclared_fields(row) == {"fna"}


def test_events_have_only_declared_fields(tmp_path):
    for number, case in enumerate(CASES.values()):
        (tmp_path / f"{number}.log").write_text(case.text)
    undeclared = defaultdict(set)
    for event in read_logs([tmp_path]).events:
        row = catalog.EVENT_TYPES[event.kind]
        for name in event.values.keys() - row.fields:
            undeclared[row].add(name)
    assert not undeclared


def letters_of(text):
    return re.sub("[^a-z]", "", text.lower())


def test_a_pattern_is_seen_with_one_of_its_own_cues():
    """A mistyped cue would go unnoticed in a short log, where another pattern's may stand in for it."""
    letters = {case.text: letters_of(case.text) for case in CASES.values()}
    never_cued = []
    for row in catalog.EVENT_TYPES.values():
        for pattern in row.patterns:
            regex = compile_pattern(pattern.regex)
            cues = [letters_of(cue) for cue in pattern.cues]
            cued = [text for text in letters if any(cue in letters[text] for cue in cues)]
            if cues and not any(map(regex.search, cued)) and any(map(regex.search, letters)):
                never_cued.append((row, pattern.regex))
    assert not never_cued


def test_an_unknown_kind_of_event_changes_nothing(tmp_path):
    log = tmp_path / "job.log"
    log.write_text(timeout(0) + timeout(1) + timeout(3))
    evidence = read_logs([log])
    from_a_later_release = Event("fan_stopped", "fan 3 has stopped", values={"fan": "3"})
    with_unknown = replace(evidence, events=(from_a_later_release, *evidence.events))
    assert answer(diagnose(with_unknown)) == answer(diagnose(evidence)) == ("hung", "rank_stuck", (2,))
