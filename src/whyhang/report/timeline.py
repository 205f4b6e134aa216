"""Each rank's last collectives, side by side, with equal ranks folded into one column."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Literal

from whyhang.knowledge.packages import user_frame
from whyhang.model import Call, CollectiveId, Evidence, GroupLog, History, Record
from whyhang.model.groups import comparable
from whyhang.model.history import DEFAULT_GROUP, torch_name
from whyhang.model.ranks import name_ranks, parse_ranks
from whyhang.report.folding import first_and_commonest

_MAX_COLUMNS = 4
_BEFORE, _AFTER, _LAST = 3, 2, 2

State = Literal["finished", "waiting", "issued", "not issued", "not recorded"]


class Cell(Record, frozen=True):
    state: State
    call: str = ""
    place: str = ""


class Column(Record, frozen=True):
    who: str
    culprit: bool
    cells: tuple[Cell, ...]


class Timeline(Record, frozen=True):
    group: str
    seqs: tuple[int, ...]
    """One a row. They skip from the divergence to the end where those are far apart."""
    diverges_at: int | None
    columns: tuple[Column, ...]
    remarks: tuple[str, ...]


def build_timeline(evidence: Evidence, divergence: CollectiveId | None, culprits: Collection[int]) -> Timeline | None:
    processes = comparable(evidence.processes)
    histories = {p.rank: p.history for p in processes if p.history and p.history.groups and p.rank is not None}
    name = divergence.group if divergence else _group_of_interest(histories, frozenset(culprits))
    logs = {rank: log for rank, history in histories.items() if (log := history.group(name))}
    last = max((log.issued or 0 for log in logs.values()), default=0)
    if not last:
        return None
    # Without a divergence, the rank that is furthest behind shows where the trouble begins.
    focus = divergence.seq if divergence else min(last, min(log.issued or 0 for log in logs.values()) + 1)
    wanted = {*range(focus - _BEFORE, focus + _AFTER + 1), *range(last - _LAST + 1, last + 1)}
    seqs = tuple(sorted(seq for seq in wanted if 1 <= seq <= last))
    blamed = frozenset(culprits)
    groups: dict[tuple[bool, tuple[Cell, ...]], list[int]] = defaultdict(list)
    known: dict[object, tuple[Cell, ...]] = {}
    for rank, log in logs.items():
        history = histories[rank]
        pending = {p.seq: p.call for p in history.pending if p.group == name and p.seq in wanted}
        key = (id(history.calls), history.completion_known, log.recent, log.issued, log.completed, *pending.items())
        if key not in known:
            known[key] = tuple(_cell(history, log, pending.get(seq), seq) for seq in seqs)
        groups[rank in blamed, known[key]].append(rank)
    ordered = sorted(groups, key=lambda key: (not key[0], -len(groups[key]), min(groups[key])))
    shown = first_and_commonest(ordered, _MAX_COLUMNS, lambda key: len(groups[key]))
    columns = tuple(Column(name_ranks(groups[key]), *key) for key in shown)
    sample = next(iter(logs.values()))
    remarks = []
    if rest := [rank for key in ordered if key not in shown for rank in groups[key]]:
        remarks.append(f"Not shown, as they differ in yet other ways: {name_ranks(rest)}.")
    if unseen := set(parse_ranks(sample.ranks or "")) - logs.keys():
        remarks.append(f"No record from {name_ranks(unseen)}.")
    title = "the default group" if torch_name(name) == DEFAULT_GROUP else f"group {torch_name(name)}"
    if torch_name(name) != DEFAULT_GROUP and sample.description not in (None, "", "undefined"):
        title += f" ({sample.description})"
    return Timeline(title, seqs, divergence.seq if divergence else None, columns, tuple(remarks))


def _group_of_interest(histories: dict[int, History], culprits: frozenset[int]) -> str:
    """A group that waits for a culprit, or else the one in which most ranks wait."""
    waits = Counter(p.group for history in histories.values() for p in history.pending if p.seq is not None)
    theirs = {log.name for rank in culprits & histories.keys() for log in histories[rank].groups}
    return max(waits, key=lambda name: (name in theirs, waits[name]), default=DEFAULT_GROUP)


def _cell(history: History, log: GroupLog, pending: Call | None, seq: int) -> Cell:
    if pending is None and log.issued is not None and seq > log.issued:
        return Cell("not issued")
    call = history.call_at(log, seq)
    state: State = "issued"
    if pending:
        state = "waiting"
    elif history.completion_known and log.completed is not None and seq <= log.completed:
        state = "finished"
    if call is None:
        return Cell("finished" if state == "finished" else "not recorded")
    shape = "" if call.shape is None else f"[{', '.join(map(str, call.shape))}]"
    frame = user_frame(call.stack)
    place = f"{frame.place} {frame.function}" if frame else "in backward" * call.in_backward
    return Cell(state, call.op if call.op == "barrier" else f"{call.op} {call.dtype or ''}{shape}".strip(), place)
