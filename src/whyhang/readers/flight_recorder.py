"""One Flight Recorder dump, from NCCL or gloo, as a `History`.

What the fields mean is taken from torch's FlightRecorderDetail.hpp, ProcessGroupNCCL.cpp and
FlightRecorderHook.cpp. The hook records nccl2 from torch 2.15, and gloo from 2.16.
"""

import contextlib
import functools
import io
import itertools
import operator
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import msgspec

from whyhang.model import GroupLog, History, InputError, Pending
from whyhang.model.history import DEFAULT_GROUP, HOOKED_NCCL, SYNCHRONOUS_BACKENDS, pack_calls
from whyhang.model.ranks import MAX_RANKS, format_ranks
from whyhang.readers.recorded_calls import CallTable, Entry, number, read_title, text

Dump = dict[str, Any]

_SEQ = operator.itemgetter("collective_seq_id")
_ORDER_KEPT = 256
_WITHOUT_WORK = frozenset({"split", "new_window"})
"""Hooks fire for these too, and are given nothing whose end they could see."""
_VERSION_WITH_EARLY_BATCHES = "2.15."
EARLY_BATCHES = "torch 2.15 records those of `batch_isend_irecv` as finished when they begin"
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class DamagedDump(InputError):
    """Empty, cut short or garbled, as when a rank is killed while it writes. The other ranks' dumps still count."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(ascii(f"{module[:60]}.{name[:60]}"))


def load_dump(data: bytes, name: str) -> Dump:
    """Runs no code, but a crafted pickle can still use up memory or time: `read_dumps` guards against that."""
    if not data:
        raise DamagedDump(f"{name} is empty.")
    try:
        is_json = data[:64].lstrip().startswith(b"{")
        # The unpickler reads ahead only from a stream that it can peek into.
        dump = msgspec.json.decode(data) if is_json else _PlainUnpickler(io.BufferedReader(io.BytesIO(data))).load()
    except InputError as error:
        raise InputError(
            f"Refused {name}: the pickle names {error}, which could run code, and no Flight Recorder dump does."
        ) from None
    except (pickle.UnpicklingError, msgspec.DecodeError, EOFError, MemoryError, *_MALFORMED):
        raise DamagedDump(f"{name} is cut short or damaged.") from None
    if not isinstance(dump, dict) or not dump.keys() & {"entries", "pg_config", "pg_status"}:
        raise DamagedDump(f"{name} is not a Flight Recorder dump.")
    return dump


def read_history(
    dump: Dump,
    rank: int | None,
    members: Mapping[str, Sequence[int]] = {},
    *,
    now: float | None = None,
    since: float | None = None,
    reached: Mapping[str, Mapping[int, bool]] = {},
    torch_version: str | None = None,
) -> History:
    """`members` gives groups' global ranks in group order, which gloo's dumps lack.

    `now` is a wall time, and `since` that of a second or later `init_process_group`, where there is known to be one.
    `reached` says, by group and `op_id`, whether the GPU has come to an operation, which a hook does not record.
    A dump does not give `torch_version` itself.
    """
    with _well_formed():
        everything = _entries(dump)
        if not everything and not dump.get("pg_status"):
            return History("flight_recorder")
        by_group, life = _latest_life(dump, everything, since)
        entries = everything
        if sum(map(len, by_group.values())) < len(everything):
            kept = {id(entry) for own in by_group.values() for entry in own}
            entries = [entry for entry in everything if id(entry) in kept]
        configured = read_members(dump)
        ranks_of = {**configured, **{name: tuple(ranks) for name, ranks in members.items()}}
        table, logs, unfinished = CallTable(), [], {}
        hooked = _is_from_a_hook(dump, everything)
        for name, own in by_group.items():
            if hooked:
                group: _Group = _HookedGroup(text(name), own, ranks_of.get(name), reached.get(name, {}))
            else:
                group = _Group(text(name), own, ranks_of.get(name), _status(dump, own[-1]))
            logs.append(group.log(table))
            unfinished.update({id(entry): group.pending(entry, table, now) for entry in group.unfinished})
        # A group gets its status with its first entry, and keeps it when the ring wraps.
        status = dump.get("pg_status") if life != 2 else None
        unused = 0 if status and len(status) == len(by_group) else None
        # A hook's status holds `op_id`, which is no collective's number.
        counts = _counts(dump, by_group) if status and not hooked else {}
        for name, ranks in ranks_of.items():
            if name not in by_group and (rank is None or rank in ranks):
                description = text(dump["pg_config"][name].get("desc", "")) if name in configured else ""
                backend = logs[0].backend if logs and name in configured else None
                issued, completed = counts.get(name, (unused, unused))
                logs.append(GroupLog(name, _described(description), _written(ranks), backend, issued, completed))
        pending = tuple(unfinished[key] for key in map(id, entries) if key in unfinished) if unfinished else ()
        if len(by_group) == 1 and len(logs[0].recent) == 2 * len(entries):
            order = logs[0].recent[-2 * _ORDER_KEPT :]
        else:
            latest = entries[max(len(entries) - min(_ORDER_KEPT, table.room), 0) :]
            order = pack_calls(table.places([entry for entry in latest if not _ends_batch(entry)]))
        doubts_batches = torch_version is None or torch_version.startswith(_VERSION_WITH_EARLY_BATCHES)
        known = not (doubts_batches and any(map(_last_finished_is_batched, by_group.values())))
        calls = tuple(table.calls)
        return History("flight_recorder", calls, tuple(logs), pending, completion_known=known, order=order, life=life)


def _last_finished_is_batched(entries: list[Entry]) -> bool:
    last = next((entry for entry in reversed(entries) if entry["retired"]), None)
    if last is None or read_title(last["profiling_name"])[0] not in HOOKED_NCCL:
        return False
    return _is_made_in(last, "batch_isend_irecv")


def _is_made_in(entry: Entry, *functions: str) -> bool:
    """Whether one of these functions of `torch.distributed` is on the entry's stack."""
    frames = entry.get("frames", ())
    return any(frame["name"] in functions and frame["filename"].endswith("distributed_c10d.py") for frame in frames)


def _is_from_a_hook(dump: Dump, entries: list[Entry]) -> bool:
    """A hook names its groups, unlike gloo's own recorder, and gives no library's version, unlike NCCL's."""
    if entries and read_title(entries[-1]["profiling_name"])[0] in HOOKED_NCCL:
        return True
    names = dump.get("pg_config") or {}
    return dump.get("comm_lib_version") == "" and bool(names) and "" not in names


def _latest_life(dump: Dump, entries: list[Entry], since: float | None) -> tuple[dict[Any, list[Entry]], int | None]:
    """The entries by group; and 1 for the process's first default group, 2 for a later one, or None.

    `destroy_process_group` lets names be used again, and their entries stay. `pg_id` counts on (torch 2.9 to 2.14).
    """
    lives: dict[tuple[Any, Any], list[Entry]] = {}
    for entry in entries if since is None else (e for e in entries if e["time_created_ns"] >= since * 1e9):
        lives.setdefault((entry["process_group"][0], entry.get("pg_id", 0)), []).append(entry)
    # A life's first group is its default one.
    first = max((number(pg_id) for name, pg_id in lives if name == DEFAULT_GROUP), default=None)
    latest = {name: own for (name, pg_id), own in sorted(lives.items(), key=_pg_id) if pg_id >= (first or 0)}
    known = [*(pg_id for _, pg_id in lives), *map(int, dump.get("pg_status") or ())]
    again = since is not None or (first is not None and min(known) < first)
    return latest, 2 if again else None if first is None else 1


def _pg_id(life: tuple[tuple[Any, Any], list[Entry]]) -> int:
    return number(life[0][1])


def read_members(dump: Dump) -> dict[str, tuple[int, ...]]:
    """Each group's global ranks, in group order. Gloo files every group under one empty name, which is left out."""
    with _well_formed():
        configs = dump.get("pg_config") or {}
        members = {text(name): _parsed(config["ranks"]) for name, config in configs.items() if name}
        return {name: ranks for name, ranks in members.items() if ranks}


def least_world_size(dump: Dump) -> int:
    """Exact if the default group has communicated. Gloo's nameless group counts too."""
    with _well_formed():
        configs = (dump.get("pg_config") or {}).values()
        return max((max(_parsed(config["ranks"]), default=-1) + 1 for config in configs), default=0)


class _Group:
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
            collectives = [entry for entry in collectives if not _ends_batch(entry)]
        self.collectives, batched = _consecutive_tail(collectives)
        if self.backend in SYNCHRONOUS_BACKENDS:
            # Gloo's worker threads may finish out of order.
            self.open = [entry for entry in self.collectives if not entry["retired"]]
        else:
            # A communicator runs its collectives in order, so one that finished vouches for all before it.
            tail = itertools.takewhile(
                lambda entry: not (self._finished(entry) or (id(entry) in batched and not _ends_batch(entry))),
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
            if entry and _ends_batch(entry) and (entry.get("is_p2p") or (run and _SEQ(run[0]) == _SEQ(entry))):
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
            _described(text(self.entries[-1]["process_group"][1])),
            _written(self.ranks) if self.ranks else None,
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


class _HookedGroup(_Group):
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


def _entries(dump: Dump) -> list[Entry]:
    entries = list(dump.get("entries") or ())
    if entries and "collective_seq_id" not in entries[0]:
        # Torch 2.2 and 2.3 have one counter, and 2.2 knows a group only by its local number.
        return [
            {"process_group": (str(number(e["pg_id"])), ""), "retired": False, **e, "collective_seq_id": e["seq_id"]}
            for e in entries
        ]
    return entries


def _status(dump: Dump, entry: Entry) -> int:
    status = (dump.get("pg_status") or {}).get(str(number(entry.get("pg_id", -1))), {})
    return int(status.get("last_completed_collective", -1))  # Text in JSON dumps.


def _counts(dump: Dump, by_group: dict[Any, list[Entry]]) -> dict[str, tuple[int, int]]:
    """What each group has issued and completed, which is all that is left of it in a wrapped or only-active dump.

    The status is filed under a local number and the members under a name. Both count up as groups are made.
    """
    names, status = list(dump.get("pg_config") or ()), dump.get("pg_status") or {}
    if len(names) != len(status) or not all(str(name).isdecimal() and len(name) < 8 for name in names):
        return {}
    ids = dict(zip(sorted(names, key=int), sorted(status, key=int), strict=True))
    if any(str(own[-1].get("pg_id")) != ids.get(name) for name, own in by_group.items()):
        return {}
    keys = ("last_enqueued_collective", "last_completed_collective")
    numbers = {name: [max(number(int(status[pg_id][key])), 0) for key in keys] for name, pg_id in ids.items()}
    return {name: (issued, completed) for name, (issued, completed) in numbers.items()}


def _ends_batch(entry: Entry) -> bool:
    return read_title(entry["profiling_name"])[1] == "coalesced"


def _ident(thread_id: object) -> int | None:
    return int(thread_id) if isinstance(thread_id, str) and thread_id.isdecimal() and len(thread_id) < 19 else None


def _described(description: str) -> str | None:
    return None if description in ("", "undefined") else description


@functools.lru_cache(maxsize=256)
def _parsed(ranks: str) -> tuple[int, ...]:
    parsed = msgspec.json.decode(ranks, type=tuple[int, ...])
    if parsed and not 0 <= min(parsed) <= max(parsed) < MAX_RANKS:
        raise ValueError("a rank is out of range")
    return parsed


@functools.lru_cache(maxsize=256)
def _written(ranks: tuple[int, ...]) -> str:
    return format_ranks(ranks)


@contextlib.contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, *_MALFORMED):
        raise DamagedDump("The dump's entries are not as torch's Flight Recorder writes them.") from None
