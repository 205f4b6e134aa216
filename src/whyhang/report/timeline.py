"""Each rank's last collectives, side by side, with equal ranks folded into one column."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Literal, NamedTuple

from whyhang.knowledge.packages import user_frame
from whyhang.model import Call, CollectiveId, Evidence, GroupLog, History, Record
from whyhang.model.groups import comparable
from whyhang.model.history import DEFAULT_GROUP, torch_name
from whyhang.model.ranks import name_ranks, parse_ranks
from whyhang.report.folding import first_and_commonest

_MAX_COLUMNS = 4
"""As many as fit across a page."""

# The rows: some collectives around the one where the trouble begins, and the last few.
_ROWS_BEFORE = 3
_ROWS_AFTER = 2
_LAST_ROWS = 2

CellState = Literal["finished", "waiting", "issued", "not issued", "not recorded"]


class Cell(Record, frozen=True):
    state: CellState
    call: str = ""
    place: str = ""


class Column(Record, frozen=True):
    who: str
    culprit: bool
    cells: tuple[Cell, ...]


class Timeline(Record, frozen=True):
    group: str
    seqs: tuple[int, ...]
    """The number of each row's collective. They skip from the divergence to the end where those are far apart."""
    diverges_at: int | None
    columns: tuple[Column, ...]
    remarks: tuple[str, ...]


class _ColumnKey(NamedTuple):
    is_culprit: bool
    cells: tuple[Cell, ...]


class _Member(NamedTuple):
    """One rank's record of the group that is shown."""

    history: History
    log: GroupLog


def build_timeline(evidence: Evidence, divergence: CollectiveId | None, culprits: Collection[int]) -> Timeline | None:
    """Return the timeline of the group that says most, or None if that has no collective on record."""
    blamed = frozenset(culprits)
    histories = _histories(evidence)
    group = divergence.group if divergence else _group_of_interest(histories, blamed)
    members = {}
    for rank, history in histories.items():
        if log := history.group(group):
            members[rank] = _Member(history, log)
    issued = [member.log.issued or 0 for member in members.values()]
    if not max(issued, default=0):
        return None

    seqs = _seqs_to_show(issued, divergence)
    ranks_of = _ranks_by_column(members, seqs, blamed)

    def culprits_then_commonest(key: _ColumnKey) -> tuple[bool, int, int]:
        return not key.is_culprit, -len(ranks_of[key]), min(ranks_of[key])

    ordered = sorted(ranks_of, key=culprits_then_commonest)
    shown = first_and_commonest(ordered, _MAX_COLUMNS, lambda key: len(ranks_of[key]))

    any_log = next(iter(members.values())).log
    remarks = []
    left_out = [rank for key in ordered if key not in shown for rank in ranks_of[key]]
    if left_out:
        remarks.append(f"Not shown, as they differ in yet other ways: {name_ranks(left_out)}.")
    unseen = set(parse_ranks(any_log.ranks or "")) - members.keys()
    if unseen:
        remarks.append(f"No record from {name_ranks(unseen)}.")

    return Timeline(
        group=_name_group(any_log),
        seqs=seqs,
        diverges_at=divergence.seq if divergence else None,
        columns=tuple(Column(name_ranks(ranks_of[key]), key.is_culprit, key.cells) for key in shown),
        remarks=tuple(remarks),
    )


def _histories(evidence: Evidence) -> dict[int, History]:
    histories = {}
    for process in comparable(evidence.processes):
        if process.rank is not None and process.history and process.history.groups:
            histories[process.rank] = process.history
    return histories


def _group_of_interest(histories: dict[int, History], culprits: frozenset[int]) -> str:
    """Return a group that waits for a culprit, or else the one in which most ranks wait."""
    waiters: Counter[str] = Counter()
    for history in histories.values():
        waiters.update(pending.group for pending in history.pending if pending.seq is not None)
    of_culprits = {log.name for rank in culprits & histories.keys() for log in histories[rank].groups}
    return max(waiters, key=lambda group: (group in of_culprits, waiters[group]), default=DEFAULT_GROUP)


def _seqs_to_show(issued: list[int], divergence: CollectiveId | None) -> tuple[int, ...]:
    last = max(issued)
    # Without a divergence, the rank that is furthest behind shows where the trouble begins.
    focus = divergence.seq if divergence else min(last, min(issued) + 1)
    around_focus = range(focus - _ROWS_BEFORE, focus + _ROWS_AFTER + 1)
    at_the_end = range(last - _LAST_ROWS + 1, last + 1)
    return tuple(sorted(seq for seq in {*around_focus, *at_the_end} if 1 <= seq <= last))


def _ranks_by_column(
    members: dict[int, _Member], seqs: tuple[int, ...], culprits: frozenset[int]
) -> dict[_ColumnKey, list[int]]:
    ranks_of: dict[_ColumnKey, list[int]] = defaultdict(list)
    # Thousands of ranks have the same record, whose cells are made once.
    cells_by_record: dict[object, tuple[Cell, ...]] = {}
    for rank, member in members.items():
        history, log = member
        waiting = {}
        for pending in history.pending:
            if pending.group == log.name and pending.seq in seqs:
                waiting[pending.seq] = pending.call
        record = (id(history.calls), history.completion_known, log.recent, log.issued, log.completed, *waiting.items())
        if record not in cells_by_record:
            cells_by_record[record] = tuple(_cell(member, seq, is_waiting=seq in waiting) for seq in seqs)
        ranks_of[_ColumnKey(rank in culprits, cells_by_record[record])].append(rank)
    return ranks_of


def _cell(member: _Member, seq: int, is_waiting: bool) -> Cell:
    history, log = member
    state: CellState
    if is_waiting:
        state = "waiting"
    elif log.issued is not None and seq > log.issued:
        return Cell("not issued")
    elif history.completion_known and log.completed is not None and seq <= log.completed:
        state = "finished"
    else:
        state = "issued"

    call = history.call_at(log, seq)
    if call is None:
        return Cell("finished" if state == "finished" else "not recorded")
    return Cell(state, _describe_call(call), _place_of(call))


def _describe_call(call: Call) -> str:
    if call.op == "barrier":
        return call.op
    shape = "" if call.shape is None else str(list(call.shape))
    return f"{call.op} {call.dtype or ''}{shape}".strip()


def _place_of(call: Call) -> str:
    if frame := user_frame(call.stack):
        return f"{frame.place} {frame.function}"
    return "in backward" if call.in_backward else ""


def _name_group(log: GroupLog) -> str:
    name = torch_name(log.name)
    if name == DEFAULT_GROUP:
        return "the default group"
    if log.description and log.description != "undefined":
        return f"group {name} ({log.description})"
    return f"group {name}"
