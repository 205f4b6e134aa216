"""One process group's entries in a Flight Recorder dump: what it has issued, and what of that has not finished.

What the fields mean is taken from the sources that `flight_recorder.py` names.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

from whyhang.model import GroupLog, Pending
from whyhang.model.history import HOOKED_NCCL, SYNCHRONOUS_BACKENDS, pack_calls
from whyhang.model.ranks import MAX_RANKS, format_ranks
from whyhang.readers.recorded_calls import CallTable, Entry, checked_number, checked_text, ends_batch, title_of

NS_PER_S = 1e9
_MAX_THREAD_ID_DIGITS = 18
"""Any number of this many digits fits in the 64 bits that evidence is saved with."""
_WITHOUT_WORK = frozenset({"split", "new_window"})
"""Operations that a hook records, though it is given nothing whose end it could see."""

_seq_of = operator.itemgetter("collective_seq_id")


class RecordedGroup:
    """One group's entries, sorted into collectives and what has not finished."""

    def __init__(self, name: str, entries: list[Entry], *, ranks: tuple[int, ...] | None, last_completed: int) -> None:
        self._name = name
        self._entries = entries
        self._ranks = ranks
        self._backend = title_of(entries[-1]).backend
        self._is_numbered = True
        """Whether the collectives' numbers can be compared between ranks."""
        self._ids_in_batches: set[int] = set()
        """The ids of the unfinished transfers that have no events of their own."""
        self._collectives: list[Entry] = []
        """The last collectives, one for each number, with no number missing."""
        self._open_collectives: list[Entry] = []
        self._open_transfers: list[Entry] = []
        self._sort(last_completed)

    @property
    def unfinished(self) -> list[Entry]:
        return self._open_collectives + self._open_transfers

    def log(self, table: CallTable) -> GroupLog:
        """Return the group's counts and last collectives, whose calls are added to `table`."""
        issued = None
        completed = None
        if self._is_numbered:
            # A send or recv carries the number of the last collective before it.
            issued = checked_number(_seq_of(self._entries[-1]))
            completed = self._number_before(self._open_collectives[0]) if self._open_collectives else issued

        recent = []
        if self._collectives and _seq_of(self._collectives[-1]) == issued:
            recent = last_entries(self._collectives, table.room)

        thread_ids = {entry.get("thread_id") for entry in self._entries}
        idents = [_ident(thread_id) for thread_id in thread_ids]
        return GroupLog(
            name=self._name,
            description=group_description(checked_text(self._entries[-1]["process_group"][1])),
            ranks=group_ranks_text(self._ranks) if self._ranks else None,
            backend=self._backend or None,
            issued=issued,
            completed=completed,
            recent=pack_calls(table.indexes(recent)),
            threads=tuple(sorted(ident for ident in idents if ident is not None)),
        )

    def pending(self, entry: Entry, table: CallTable, now: float | None) -> Pending:
        """Describe one of the entries in `unfinished`. `now` is a wall time."""
        seq = None
        if self._is_numbered and not entry.get("is_p2p"):
            seq = checked_number(_seq_of(entry))
        age_s = None
        if now is not None:
            age_s = max(now - checked_number(entry["time_created_ns"]) / NS_PER_S, 0.0)
        timeout_ms = entry.get("timeout_ms")
        return Pending(
            group=self._name,
            call=table.call_of(entry),
            seq=seq,
            peer=self._global_peer(entry),
            thread=_ident(entry.get("thread_id")),
            age_s=age_s,
            timeout_s=checked_number(timeout_ms) / 1000 if timeout_ms else None,
            timed_out=bool(entry["retired"]),
            started=self._has_started(entry),
        )

    def _global_peer(self, entry: Entry) -> int | None:
        """Return the global rank of a transfer's other side. The title has its rank within the group."""
        peer = title_of(entry).peer
        if peer is None:
            return None
        if self._ranks:
            return self._ranks[peer] if peer < len(self._ranks) else None
        is_default_group = entry["process_group"][1] == "default_pg"
        return peer if is_default_group and peer < MAX_RANKS else None

    def _sort(self, last_completed: int) -> None:
        """Find the collectives, those of them that are open, and the open transfers."""
        collectives = [entry for entry in self._entries if not entry.get("is_p2p")]
        if len(collectives) < len(self._entries):
            self._open_transfers = self._unfinished_transfers(last_completed)
        if not self._is_numbered:
            collectives = [entry for entry in collectives if not ends_batch(entry)]
        tail = _consecutive_tail(collectives)
        self._collectives = tail.entries

        if self._backend in SYNCHRONOUS_BACKENDS:
            # Gloo's worker threads may finish out of order.
            self._open_collectives = [entry for entry in tail.entries if not entry["retired"]]
            return

        def is_open(entry: Entry) -> bool:
            is_member_of_batch = id(entry) in tail.batched_ids and not ends_batch(entry)
            return not self._has_finished(entry) and not is_member_of_batch

        # A communicator runs its collectives in order, so one that finished vouches for all before it.
        self._open_collectives = _trailing(tail.entries, is_open)

    def _has_finished(self, entry: Entry) -> bool:
        if entry.get("state") == "completed":
            return True
        # NCCL also retires what timed out. Backends without device events never leave the state "scheduled".
        return self._backend != "nccl" and bool(entry["retired"])

    def _unfinished_transfers(self, last_completed: int) -> list[Entry]:
        """Return the sends and receives that have not finished.

        The members of a batch stay "scheduled" for ever: only the "coalesced" entry after them has their state. So the
        transfers that look unfinished are gathered in runs of one number, and what follows a run tells what it was.
        """
        batched: list[Entry] = []
        runs_without_end: list[list[Entry]] = []
        run: list[Entry] = []
        uses_batches = False
        for entry in self._entries:
            is_transfer = entry.get("is_p2p")
            if _ends_batch_of_transfers(entry, run):
                uses_batches = True
                if not is_transfer:
                    # Before torch 2.6 a batch takes a collective's number, so the ranks' numbers drift apart.
                    self._is_numbered = False
                if not self._has_finished(entry):
                    batched.extend(run)
                run = []
                continue
            if run and not (is_transfer and entry["p2p_seq_id"] == run[0]["p2p_seq_id"]):
                runs_without_end.append(run)
                run = []
            if is_transfer and not self._has_finished(entry):
                run.append(entry)
        if run:
            runs_without_end.append(run)

        # Several without an end are a finished batch, whose end an only-active dump left out.
        single = [run[0] for run in runs_without_end if len(run) == 1]
        if len(single) < len(runs_without_end):
            uses_batches = True
        if uses_batches and not any(map(self._has_finished, self._entries)):
            single = [entry for entry in single if entry["p2p_seq_id"] > last_completed]
        self._ids_in_batches = {id(entry) for entry in batched}
        return single + batched

    @functools.cached_property
    def _tracks_starts(self) -> bool:
        """Whether timing is on, without which no entry has a start event. JSON gives 0 for an unknown time."""
        return any(entry.get("time_discovered_started_ns") or "duration_ms" in entry for entry in self._entries)

    def _has_started(self, entry: Entry) -> bool | None:
        """Whether the entry's kernel has begun, or None if the dump cannot say."""
        if entry.get("state") == "started":
            return True
        if self._backend in SYNCHRONOUS_BACKENDS or id(entry) in self._ids_in_batches or not self._tracks_starts:
            return None
        return False

    def _number_before(self, entry: Entry) -> int:
        return checked_number(_seq_of(entry)) - 1


class HookedGroup(RecordedGroup):
    """The entries that a `FlightRecorderHook` made: one a call, from before the backend saw it.

    One that failed or timed out is never retired. None is ever "started": that time is filled in at completion.
    """

    def __init__(
        self, name: str, entries: list[Entry], *, ranks: tuple[int, ...] | None, reached: Mapping[int, bool]
    ) -> None:
        self._reached = reached
        super().__init__(name, entries, ranks=ranks, last_completed=-1)

    def _sort(self, last_completed: int) -> None:
        # The backends of a group share one count (torch 2.16), so the numbers of one may have gaps.
        collectives = [entry for entry in self._entries if not entry.get("is_p2p")]
        collectives.sort(key=_seq_of)
        self._collectives = _consecutive_tail(collectives).entries

        with_work = [entry for entry in collectives if title_of(entry).op not in _WITHOUT_WORK]
        transfers = [entry for entry in self._entries if entry.get("is_p2p") and not entry["retired"]]
        if self._backend in SYNCHRONOUS_BACKENDS:
            self._open_collectives = [entry for entry in with_work if not entry["retired"]]
            # Gloo retires a transfer only once it is waited for, so one from `isend` or `irecv` may be long over.
            self._open_transfers = [entry for entry in transfers if _is_made_in(entry, "send", "recv")]
        else:
            self._open_collectives = _trailing(with_work, lambda entry: not entry["retired"])
            self._open_transfers = transfers

    def _number_before(self, entry: Entry) -> int:
        """Return the number of this backend's collective before the entry.

        A number that another backend took here will not do: a peer may have given it to a call that this rank skipped.
        """
        seq = _seq_of(entry)
        earlier = [_seq_of(other) for other in self._entries if not other.get("is_p2p") and _seq_of(other) < seq]
        return checked_number(max(earlier, default=seq - 1))

    def _has_started(self, entry: Entry) -> bool | None:
        reached = self._reached.get(entry.get("op_id", -1))
        is_next = entry is self._first_unfinished
        if reached and not is_next:
            # A later one that the GPU has come to may still be queued on the communicator's stream.
            return None
        return reached

    @functools.cached_property
    def _first_unfinished(self) -> Entry:
        return min(self.unfinished, key=lambda entry: entry.get("op_id", 0))


class _Tail(NamedTuple):
    entries: list[Entry]
    batched_ids: set[int]
    """The ids of those entries that stand for several with one number."""


def _consecutive_tail(collectives: list[Entry]) -> _Tail:
    """Return the last entry of each number, back to the last break in the numbers."""
    seqs = list(map(_seq_of, collectives))
    if not seqs or seqs == list(range(seqs[0], seqs[0] + len(seqs))):
        return _Tail(collectives, set())

    newest_first = [collectives[-1]]
    batched_ids = set()
    for entry in reversed(collectives[:-1]):
        step = _seq_of(newest_first[-1]) - _seq_of(entry)
        if step == 0:
            batched_ids.add(id(newest_first[-1]))
        elif step == 1:
            newest_first.append(entry)
        else:
            break
    return _Tail(newest_first[::-1], batched_ids)


def _trailing(entries: list[Entry], condition: Callable[[Entry], bool]) -> list[Entry]:
    """Return the entries that follow the last one for which the condition is false."""
    newest_first = list(itertools.takewhile(condition, reversed(entries)))
    return newest_first[::-1]


def last_entries(entries: list[Entry], most: int) -> list[Entry]:
    """Return the last `most` entries. Unlike `entries[-most:]`, this gives none for 0."""
    return entries[max(len(entries) - most, 0) :]


def _ends_batch_of_transfers(entry: Entry, run: list[Entry]) -> bool:
    """Whether the entry ends a batch of sends and receives, given the unfinished ones just before it."""
    if not ends_batch(entry):
        return False
    if entry.get("is_p2p"):
        return True
    return bool(run) and _seq_of(run[0]) == _seq_of(entry)


def last_finished_is_batched(entries: list[Entry]) -> bool:
    """Whether the last entry that a hook on NCCL has retired is from `batch_isend_irecv`."""
    for entry in reversed(entries):
        if entry["retired"]:
            return title_of(entry).backend in HOOKED_NCCL and _is_made_in(entry, "batch_isend_irecv")
    return False


def _is_made_in(entry: Entry, *functions: str) -> bool:
    """Whether one of these functions of `torch.distributed` is on the entry's stack."""
    frames = entry.get("frames", ())
    return any(frame["name"] in functions and frame["filename"].endswith("distributed_c10d.py") for frame in frames)


def _ident(thread_id: object) -> int | None:
    if isinstance(thread_id, str) and thread_id.isdecimal() and len(thread_id) <= _MAX_THREAD_ID_DIGITS:
        return int(thread_id)
    return None


def group_description(description: str) -> str | None:
    return None if description in ("", "undefined") else description


@functools.lru_cache(maxsize=256)
def group_ranks_text(ranks: tuple[int, ...]) -> str:
    return format_ranks(ranks)
