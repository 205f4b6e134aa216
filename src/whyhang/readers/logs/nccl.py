"""NCCL's own lines (NCCL_DEBUG)."""

import math
import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from whyhang.knowledge.events import EventType, LinePattern, Source
from whyhang.knowledge.events.nccl import COMM, NCCL_CUDA, NCCL_LAST
from whyhang.model import Evidence, Gap
from whyhang.model.text import as_text
from whyhang.readers.logs.call_lines import (
    MAX_COMMUNICATORS,
    OPERATIONS,
    CallLines,
    CallRun,
    RecentCalls,
    call_entry,
    new_recent_calls,
)
from whyhang.readers.logs.labels import LIKELY_START, LineOrigin
from whyhang.readers.logs.lines import split_lines
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage

_CALL = EventType(
    name="call",
    patterns=(
        LinePattern(
            Source.NCCL,
            rf"INFO (?P<op>{OPERATIONS}): opCount (?P<number>[0-9a-f]{{1,16}}) "
            r"sendbuff[^:]{1,100}?count <count> datatype <datatype> op \d{1,10} root \d{1,6} "
            r"comm (?P<comm>0x[0-9a-f]{1,16})(?: \[nranks=<size>)?",
            cues=("opCount",),
        ),
    ),
)
_LEVEL = re.compile(r"NCCL\s{0,9}(INFO|WARN)")
_GOES_ON = re.compile(r"Proceeding\s{0,9}without|,\s{0,9}retrying\s{0,9}\d")
_MESSAGE_CHARACTERS = 400
"""How far around a failure its level, and words that it goes on, are sought."""
_MAX_REASON_CHARACTERS = 200
"""A bound that keeps a report readable."""


@dataclass
class _Communicator:
    """What the lines so far say of one process's communicator."""

    last: LogMatch
    """The line to quote: its last call, or else its last change of state."""
    values: dict[str, str] = field(default_factory=dict)
    issued: int = 0
    counted: bool = True
    """Whether opCount has risen by one with each call."""
    recent: RecentCalls = field(default_factory=new_recent_calls)

    def add_calls(self, run: CallRun, last_call: LogMatch) -> None:
        if not self.issued and "from_start" not in self.values:  # The log begins in the middle of the job.
            self.issued = run.first_op_count
            if "size" in last_call.values:
                self.values["size"] = last_call.values["size"]
        if not run.counted or run.first_op_count != self.issued:
            self.counted = False
        self.last = last_call
        self.issued += run.calls
        self.recent.extend(run.recent)

    def add_line(self, match: LogMatch) -> None:
        """Take in a line that describes the communicator, or says that it starts or ends."""
        state = match.values.pop("state", "").replace(" ", "").lower()
        if state:
            self.values["state"] = state
            if state.startswith("init"):
                self.issued = 0
                self.values["from_start"] = "yes"
                self.recent.clear()
            if not self.recent:
                self.last = match
        self.values.update(match.values)

    def close(self) -> LogMatch:
        """Return the one match that stands for all its lines."""
        if self.recent:
            self.values["issued"] = str(self.issued)
            self.values["recent"] = " ".join(f"{as_text(call)}:{line}" for call, line in self.recent)
            self.recent.clear()
            if self.counted and self.issued > 1:
                self.values["counted"] = "yes"
        return self.last.in_its_place(COMM, self.values)


class NcclParser(LogParser):
    """Joins the lines of each communicator, and drops the failures after which NCCL went on."""

    parts = (_CALL,)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._call_rules = [rule for rule in self.rules if rule.kind is _CALL]
        self._communicators: OrderedDict[tuple[LineOrigin, str], _Communicator] = OrderedDict()
        """The communicators by writer and address, the one that has been quiet for longest first."""
        self._has_forgotten_some = False
        self._sifted = CallLines()
        self._sifted_file = LineOrigin("")
        self._order = 0

    def sift(self, block: bytes, first_line: int, unlabelled: LineOrigin) -> bytes:
        if unlabelled != self._sifted_file:
            self._add_sifted_calls()
            self._sifted = CallLines()
            self._sifted_file = unlabelled
        return self._sifted.sift(block, first_line)

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for match in passage.find(self.rules):
            self._order = match.order
            if match.kind.also_at_info and _is_survived(passage, match):
                continue
            if match.kind in (COMM, _CALL):
                self._add_to_its_communicator(match)
            elif match.kind is NCCL_LAST:
                yield from _last_error(passage, match)
            else:
                if match.kind is NCCL_CUDA:
                    # NCCL gives no reason where an allocation fails.
                    reason = match.values.setdefault("reason", "out of memory")
                    match.values["message"] = f"CUDA error: {reason}"
                if match.kind.same_on_every_rank:
                    match.origin = LineOrigin(match.origin.file)
                yield match

    def finish(self) -> Iterator[LogMatch]:
        self._add_sifted_calls()
        for communicator in self._communicators.values():
            yield communicator.close()

    def amend(self, evidence: Evidence) -> Evidence:
        if not self._has_forgotten_some:
            return evidence
        gap = Gap("NCCL's early lines", f"only the last {MAX_COMMUNICATORS:,} communicators are kept")
        return replace(evidence, gaps=(*evidence.gaps, gap))

    def _add_to_its_communicator(self, match: LogMatch) -> None:
        if match.quote.file == self._sifted_file.file:
            self._add_sifted_calls(before_line=match.quote.line)
        else:
            self._add_sifted_calls()
        communicator = self._communicator_of(match)
        if match.kind is _CALL:
            communicator.add_calls(_run_of_one(match), match)
        else:
            communicator.add_line(match)

    def _add_sifted_calls(self, before_line: float = math.inf) -> None:
        """Give the communicators the calls that were taken out of the log. Only each run's last line is parsed."""
        for run in self._sifted.take_runs_before(before_line):
            labels = run.before_last.rpartition(b"\n")[2]
            _, line_number = run.recent[-1]
            lines = list(split_lines(as_text(labels + run.last), line_number, self._sifted_file))
            for call in Passage(lines, len(lines), self._order).find(self._call_rules):
                self._communicator_of(call).add_calls(run, call)

    def _communicator_of(self, match: LogMatch) -> _Communicator:
        """Return the communicator of a line. Past the limit, the one that has been quiet for longest is forgotten."""
        key = (match.origin, match.values["comm"])
        communicator = self._communicators.setdefault(key, _Communicator(match))
        self._communicators.move_to_end(key)
        if len(self._communicators) > MAX_COMMUNICATORS:
            self._communicators.popitem(last=False)
            self._has_forgotten_some = True
        return communicator


def _run_of_one(call: LogMatch) -> CallRun:
    values = call.values
    run = CallRun(first_op_count=int(values["number"], 16), calls=1)
    entry = call_entry(values["op"].encode(), values["count"].encode(), values["datatype"].encode())
    run.recent.append((entry, call.quote.line))
    return run


def _is_survived(passage: Passage, failure: LogMatch) -> bool:
    """Whether NCCL went on after a failure. Torch's "Last error" repeats a warning without its level."""
    levels = _LEVEL.findall(passage.line_up_to(failure, _MESSAGE_CHARACTERS))
    if levels:
        return bool(levels[-1] == "INFO")
    return bool(_GOES_ON.search(passage.rest_of_message(failure, _MESSAGE_CHARACTERS)))


def _last_error(passage: Passage, heading: LogMatch) -> Iterator[LogMatch]:
    """Yield NCCL's latest warning, if torch printed one under this heading."""
    span = passage.next_message(heading)
    text = passage.text[span.start : span.end]
    if text and not LIKELY_START.match(text):
        yield passage.match_at(span, NCCL_LAST, {"reason": text[:_MAX_REASON_CHARACTERS]})
