"""One process group's entries in a Flight Recorder dump: what it has issued, and what of that has not finished.

What the fields mean is taken from the sources that `flight_recorder.py` names.
"""

import functools
import itertools
import operator
from collections.abc import Mapping

from whyhang.model import GroupLog, Pending
from whyhang.model.history import HOOKED_NCCL, SYNCHRONOUS_BACKENDS, pack_calls
from whyhang.model.ranks import MAX_RANKS, format_ranks
from whyhang.readers.recorded_calls import CallTable, Entry, number, read_title, text

_SEQ = operator.itemgetter("collective_seq_id")
_WITHOUT_WORK = frozenset({"split", "new_window"})
"""Hooks fire for these too, and are given nothing whose end they could see."""


class RecordedGroup:
    """One group's entries, sorted into collectives and what has not finished."""

    def __init__(self, name: str, entries: list[Entry], ranks: tuple[int, ...] | None, last_completed: int) -> None:
        self.name, self.entries, self.ranks = name, entries, ranks
        self.backend = read_title(entries[-1]["profiling_name"])[0]
        self.numbered = True
        self._in_batches: set[int] = set()
        """The ids of the unfinished transfers that have no events of their own."""
        self._sort(last_completed)

    def _sort(self, last_completed: int) -> None:
        collectives = [entry for entry in self.entries if not entry.get("is_p2p")]
        transfers = self._unfinished_transfers(last_completed) if len(collectives) < len(self.entries) else []
        if not self.numbered:
            collectives = [entry for entry in collectives if not ends_batch(entry)]
        self.collectives, batched = _consecutive_tail(collectives)
        if self.backend in SYNCHRONOUS_BACKENDS:
            # Gloo's worker threads may finish out of order.
            self.open = [entry for entry in self.collectives if not entry["retired"]]
        else:
            # A communicator runs its collectives in order, so one that finished vouches for all before it.
            tail = itertools.takewhile(
                lambda entry: not (self._finished(entry) or (id(entry) in batched and not ends_batch(entry))),
                reversed(self.collectives),
            )
            self.open = list(tail)[::-1]
        self.unfinished = self.open + transfers

    def _finished(self, entry: Entry) -> bool:
        # NCCL also retires what timed out. Backends without device events never leave the state "scheduled".
        return entry.get("state") == "completed" or (self.backend != "nccl" and bool(entry["retired"]))

    def _unfinished_transfers(self, last_completed: int) -> list[Entry]:
        """The members of a batch stay "scheduled" for ever: only the "coalesced" entry after them has their state."""
        single: list[Entry] = []
        batched: list[Entry] = []
        run: list[Entry] = []
        uses_batches = False
        for entry in [*self.entries, None]:
            if entry and ends_batch(entry) and (entry.get("is_p2p") or (run and _SEQ(run[0]) == _SEQ(entry))):
                uses_batches = True
                # Before torch 2.6 a batch takes a collective's number, so the ranks' numbers drift apart.
                self.numbered &= bool(entry.get("is_p2p"))
                batched += [] if self._finished(entry) else run
                run = []
                continue
            if run and not (entry and entry.get("is_p2p") and entry["p2p_seq_id"] == run[0]["p2p_seq_id"]):
                # Several without an end are a finished batch, whose end an only-active dump left out.
                uses_batches |= len(run) > 1
                single += run if len(run) == 1 else []
                run = []
            if entry and entry.get("is_p2p") and not self._finished(entry):
                run.append(entry)
        if uses_batches and not any(map(self._finished, self.entries)):
            single = [entry for entry in single if entry["p2p_seq_id"] > last_completed]
        self._in_batches = set(map(id, batched))
        return single + batched

    @functools.cached_property
    def _tracks_starts(self) -> bool:
        """Only with timing on has an entry a start event. JSON dumps give 0 for a time that is not known."""
        return any(entry.get("time_discovered_started_ns") or "duration_ms" in entry for entry in self.entries)

    def _started(self, entry: Entry) -> bool | None:
        if entry.get("state") == "started":
            return True
        if self.backend in SYNCHRONOUS_BACKENDS or id(entry) in self._in_batches or not self._tracks_starts:
            return None
        return False

    def log(self, table: CallTable) -> GroupLog:
        # A send or recv carries the number of the last collective before it.
        issued = number(_SEQ(self.entries[-1])) if self.numbered else None
        ends_at_issued = bool(self.collectives) and _SEQ(self.collectives[-1]) == issued
        recent = self.collectives[max(len(self.collectives) - table.room, 0) :] if ends_at_issued else []
        idents = {entry.get("thread_id") for entry in self.entries}
        return GroupLog(
            self.name,
            group_description(text(self.entries[-1]["process_group"][1])),
            group_ranks_text(self.ranks) if self.ranks else None,
            self.backend or None,
            issued,
            self._last_before(self.open[0]) if self.open and self.numbered else issued,
            pack_calls(table.places(recent)),
            tuple(sorted(ident for ident in map(_ident, idents) if ident is not None)),
        )

    def _last_before(self, entry: Entry) -> int:
        return number(_SEQ(entry)) - 1

    def pending(self, entry: Entry, table: CallTable, now: float | None) -> Pending:
        peer = read_title(entry["profiling_name"])[2]
        if peer is not None and self.ranks:
            peer = self.ranks[peer] if peer < len(self.ranks) else None
        elif entry["process_group"][1] != "default_pg" or (peer or 0) >= MAX_RANKS:
            peer = None
        timeout_ms = entry.get("timeout_ms")
        return Pending(
            self.name,
            table.calls[table.places([entry])[0]] if table.room else table.read(entry),
            seq=number(_SEQ(entry)) if self.numbered and not entry.get("is_p2p") else None,
            peer=peer,
            thread=_ident(entry.get("thread_id")),
            age_s=None if now is None else max(now - number(entry["time_created_ns"]) / 1e9, 0.0),
            timeout_s=number(timeout_ms) / 1000 if timeout_ms else None,
            timed_out=bool(entry["retired"]),
            started=self._started(entry),
        )


class HookedGroup(RecordedGroup):
    """The entries that a `FlightRecorderHook` made: one a call, from before the backend saw it.

    One that failed or timed out is never retired. None is ever "started": that time is filled in at completion.
    """

    def __init__(
        self, name: str, entries: list[Entry], ranks: tuple[int, ...] | None, reached: Mapping[int, bool]
    ) -> None:
        self._reached = reached
        super().__init__(name, entries, ranks, last_completed=-1)

    def _sort(self, last_completed: int) -> None:
        # The backends of a group share one count (torch 2.16), so the numbers of one may have gaps.
        collectives = [entry for entry in self.entries if not entry.get("is_p2p")]
        collectives.sort(key=_SEQ)
        self.collectives = _consecutive_tail(collectives)[0]
        with_work = [entry for entry in collectives if read_title(entry["profiling_name"])[1] not in _WITHOUT_WORK]
        transfers = [entry for entry in self.entries if entry.get("is_p2p") and not entry["retired"]]
        if self.backend in SYNCHRONOUS_BACKENDS:
            self.open = [entry for entry in with_work if not entry["retired"]]
            # Gloo retires a transfer only once it is waited for, so one from `isend` or `irecv` may be long over.
            transfers = [entry for entry in transfers if _is_made_in(entry, "send", "recv")]
        else:
            self.open = list(itertools.takewhile(lambda entry: not entry["retired"], reversed(with_work)))[::-1]
        self.unfinished = self.open + transfers

    def _last_before(self, entry: Entry) -> int:
        """Not a number that another backend took here: a peer may have given it to a call that this rank skipped."""
        earlier = (_SEQ(other) for other in self.entries if not other.get("is_p2p") and _SEQ(other) < _SEQ(entry))
        return number(max(earlier, default=_SEQ(entry) - 1))

    def _started(self, entry: Entry) -> bool | None:
        reached = self._reached.get(entry.get("op_id", -1))
        is_next = entry is self._first_unfinished
        # A later one that the GPU has come to may still be queued on the communicator's stream.
        return None if reached and not is_next else reached

    @functools.cached_property
    def _first_unfinished(self) -> Entry:
        return min(self.unfinished, key=lambda entry: entry.get("op_id", 0))


def _consecutive_tail(collectives: list[Entry]) -> tuple[list[Entry], set[int]]:
    """One entry a number, back to the last break in the numbers; and the ids of those that had company."""
    seqs = list(map(_SEQ, collectives))
    if not seqs or seqs == list(range(seqs[0], seqs[0] + len(seqs))):
        return collectives, set()
    tail, batched = [collectives[-1]], set()
    for entry in reversed(collectives[:-1]):
        step = _SEQ(tail[-1]) - _SEQ(entry)
        if step == 0:
            batched.add(id(tail[-1]))
        elif step == 1:
            tail.append(entry)
        else:
            break
    return tail[::-1], batched


def last_finished_is_batched(entries: list[Entry]) -> bool:
    last = next((entry for entry in reversed(entries) if entry["retired"]), None)
    if last is None or read_title(last["profiling_name"])[0] not in HOOKED_NCCL:
        return False
    return _is_made_in(last, "batch_isend_irecv")


def _is_made_in(entry: Entry, *functions: str) -> bool:
    """Whether one of these functions of `torch.distributed` is on the entry's stack."""
    frames = entry.get("frames", ())
    return any(frame["name"] in functions and frame["filename"].endswith("distributed_c10d.py") for frame in frames)


def ends_batch(entry: Entry) -> bool:
    return read_title(entry["profiling_name"])[1] == "coalesced"


def _ident(thread_id: object) -> int | None:
    return int(thread_id) if isinstance(thread_id, str) and thread_id.isdecimal() and len(thread_id) < 19 else None


def group_description(description: str) -> str | None:
    return None if description in ("", "undefined") else description


@functools.lru_cache(maxsize=256)
def group_ranks_text(ranks: tuple[int, ...]) -> str:
    return format_ranks(ranks)
