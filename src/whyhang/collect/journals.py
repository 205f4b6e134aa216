"""Reading a rank's journal: its last calls on gloo, which `probe/journal.py` wrote down before it made them."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from whyhang.collect.probe_files import Facts, ProbeFolder
from whyhang.model import Call, Frame, GroupLog, History, Process
from whyhang.model.history import pack_calls, torch_name
from whyhang.model.ranks import format_ranks
from whyhang.probe.journal_layout import RECORD, ROWS_AT

logger = logging.getLogger(__name__)

T = TypeVar("T")

PARTS_NEEDED = (
    "record collectives",
    "record reductions",
    "record models",
    "record broadcasts",
    "journal native calls",
)
"""The parts of the probe without which a journal lacks calls."""
_CALLS_KEPT = 1024
_CALLS_IN_ORDER = 256


class Journal(NamedTuple):
    """A rank's last calls, and its counters as it began the last of them."""

    history: History
    steps: int
    batches: int
    passes: int


class _Record(NamedTuple):
    row: int
    seq: int
    steps: int
    batches: int
    passes: int
    torch_seq: int
    number: int


class _CallRow(NamedTuple):
    log: str
    op: str
    shape: tuple[int, ...] | None
    dtype: str | None
    stack_row: int
    backend: str


def with_journals(processes: Sequence[Process], probes: ProbeFolder, facts: Mapping[int, Facts]) -> list[Process]:
    """Give the ranks their journals if one of them has ended, unless all have ended well. `facts` is by pid."""
    ranks = [process for process in processes if process.rank is not None]
    all_ended_well = all(rank.state == "exited" and rank.finished and not rank.status for rank in ranks)
    has_an_error = any(rank.fatal_error for rank in ranks)
    if not any(rank.state == "exited" for rank in ranks) or (all_ended_well and not has_an_error):
        return list(processes)
    return [_with_journal(process, probes, facts.get(process.pid or 0)) for process in processes]


def _with_journal(process: Process, probes: ProbeFolder, facts: Facts | None) -> Process:
    """Return the process with its journal, whose counters may be newer than those of the probe's last tick."""
    if not process.pid or facts is None or facts.lost_count or not facts.failures.keys().isdisjoint(PARTS_NEEDED):
        return process
    journal = read_journal(probes.journals.read(process.pid), came_at=facts.came_at, members=facts.members)
    if journal is None:
        return process
    return replace(
        process,
        journal=journal.history,
        step=max(process.step or 0, journal.steps),
        batches=max(process.batches or 0, journal.batches) or None,
        passes=max(process.passes or 0, journal.passes) or None,
    )


def read_journal(part: bytes, *, came_at: float, members: Mapping[str, Sequence[int]]) -> Journal | None:
    """Return the journal in a part, if it is whole and of the launch that came to its rendezvous at this time."""
    if not part:
        return None
    records = [_Record(*fields) for fields in RECORD.iter_unpack(part[:ROWS_AT])]
    records = sorted((record for record in records if record.number), key=lambda record: record.number)
    try:
        if not records or _row(part, ROWS_AT, float) != came_at:
            return None
        rows = {offset: _row(part, offset, _CallRow) for offset in {record.row for record in records}}
        # A call on NCCL ends no job, and a rank's history says more of it: whether it has finished.
        on_gloo = [record for record in records if rows[record.row].backend == "gloo"]
        if not on_gloo:
            return None
        history = _history(part, on_gloo[-_CALLS_KEPT:], rows, members)
    except (ValueError, msgspec.MsgspecError) as error:  # It was being cleared.
        logger.debug("Cannot read a journal: %r", error)
        return None
    last = records[-1]
    return Journal(history, steps=last.steps, batches=last.batches, passes=last.passes)


def _row(part: bytes, offset: int, kind: type[T]) -> T:
    text = part[offset : part.index(b"\n", offset)]
    # A file name may hold half a surrogate pair, which Python writes and JSON forbids.
    return msgspec.json.decode(text.replace(b"\\udc", b"\\u00"), type=kind)


def _history(
    part: bytes, records: Sequence[_Record], rows: Mapping[int, _CallRow], members: Mapping[str, Sequence[int]]
) -> History:
    @functools.cache
    def stack_at(offset: int) -> tuple[Frame, ...]:
        return tuple(_row(part, place, Frame) for place in _row(part, offset, list[int]))

    calls: dict[Call, int] = {}
    by_log: dict[str, dict[int, int]] = {}
    order = []
    for record in records:
        row = rows[record.row]
        index = calls.setdefault(Call(row.op, row.shape, row.dtype, stack_at(row.stack_row)), len(calls))
        by_log.setdefault(row.log, {})[record.seq] = index  # It replaces a call that was withdrawn.
        order.append(index)
    return History(
        source="probe",
        calls=tuple(calls),
        groups=tuple(_log(name, by_seq, members) for name, by_seq in by_log.items()),
        completion_known=False,
        order=pack_calls(order[-_CALLS_IN_ORDER:]),
    )


def _log(name: str, by_seq: Mapping[int, int], members: Mapping[str, Sequence[int]]) -> GroupLog:
    issued = max(by_seq)
    first = issued
    while first - 1 in by_seq:
        first -= 1
    return GroupLog(
        name=name,
        ranks=format_ranks(members.get(torch_name(name), ())) or None,
        backend="gloo",
        issued=issued,
        recent=pack_calls(by_seq[seq] for seq in range(first, issued + 1)),
        by_probe=True,
    )
