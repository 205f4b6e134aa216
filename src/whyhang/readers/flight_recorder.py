"""One Flight Recorder dump, from NCCL or gloo, as a `History`.

What the fields mean is taken from torch's FlightRecorderDetail.hpp, ProcessGroupNCCL.cpp and
FlightRecorderHook.cpp. The hook records nccl2 from torch 2.15, and gloo from 2.16.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from whyhang.model import GroupLog, History, Pending
from whyhang.model.history import DEFAULT_GROUP, HOOKED_NCCL, pack_calls
from whyhang.model.ranks import MAX_RANKS
from whyhang.readers.dump_bytes import Dump, well_formed
from whyhang.readers.recorded_calls import CallTable, Entry, checked_number, checked_text, ends_batch, title_of
from whyhang.readers.recorded_groups import (
    NS_PER_S,
    HookedGroup,
    RecordedGroup,
    group_description,
    group_ranks_text,
    last_entries,
    last_finished_is_batched,
)

EARLY_BATCHES = "torch 2.15 records those of `batch_isend_irecv` as finished when they begin"
_VERSION_WITH_EARLY_BATCHES = "2.15."

BYTES_PER_CALL = len(pack_calls([0]))
_CALLS_IN_ORDER = 256
"""How many of the last calls `History.order` keeps."""
_MAX_GROUP_NAME_DIGITS = 7
"""Torch names a group by a count or by a hash. A longer name is no count, even if it is all digits."""

# The values of `History.generation`. A dump shows whether there was an earlier default group, but not how many.
_FIRST_GENERATION = 1
_LATER_GENERATION = 2


class _Generation(NamedTuple):
    """What a process has recorded since it last called `init_process_group`."""

    number: int | None
    entries: list[Entry]
    by_group: dict[Any, list[Entry]]


class _Counts(NamedTuple):
    """How many collectives a group has issued and completed."""

    issued: int | None
    completed: int | None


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
    """Return the history in one rank's dump. Raise DamagedDump if its entries are not as torch writes them.

    The other arguments say what a dump does not:

    - `members` gives groups' global ranks in group order, which gloo's dumps lack.
    - `now` is a wall time, and `since` that of a second or later `init_process_group`, if there is known to be one.
    - `reached` says, by group and `op_id`, whether the GPU has come to an operation, which a hook does not record.
    - `torch_version` is that of the torch that wrote it.
    """
    with well_formed():
        all_entries = _entries(dump)
        if not all_entries and not dump.get("pg_status"):
            return History("flight_recorder")
        generation = _latest_generation(dump, all_entries, since)
        is_hooked = _is_from_a_hook(dump, all_entries)
        ranks_of = read_members(dump) | {name: tuple(ranks) for name, ranks in members.items()}

        table = CallTable()
        logs = []
        pending_by_id: dict[int, Pending] = {}
        for name, entries in generation.by_group.items():
            group: RecordedGroup
            ranks = ranks_of.get(name)
            if is_hooked:
                group = HookedGroup(checked_text(name), entries, ranks=ranks, reached=reached.get(name, {}))
            else:
                last_completed = _last_completed(dump, entries[-1])
                group = RecordedGroup(checked_text(name), entries, ranks=ranks, last_completed=last_completed)
            logs.append(group.log(table))
            for entry in group.unfinished:
                pending_by_id[id(entry)] = group.pending(entry, table, now)

        logs += _logs_without_entries(
            dump,
            generation,
            ranks_of={name: ranks for name, ranks in ranks_of.items() if rank is None or rank in ranks},
            backend=logs[0].backend if logs else None,
            is_hooked=is_hooked,
        )
        order = _order_of_calls(generation, logs, table)  # This may add to the table.
        return History(
            source="flight_recorder",
            calls=tuple(table.calls),
            groups=tuple(logs),
            pending=_in_order_of_issue(pending_by_id, generation.entries),
            completion_known=_is_completion_known(generation, torch_version),
            order=order,
            generation=generation.number,
        )


def read_members(dump: Dump) -> dict[str, tuple[int, ...]]:
    """Return each group's global ranks, in group order. The empty name, which gloo gives every group, is left out."""
    with well_formed():
        configs = dump.get("pg_config") or {}
        members = {checked_text(name): _parse_ranks(config["ranks"]) for name, config in configs.items() if name}
        return {name: ranks for name, ranks in members.items() if ranks}


def least_world_size(dump: Dump) -> int:
    """Return the world size, or less if the default group has not communicated. Gloo's nameless group counts too."""
    with well_formed():
        size = 0
        for config in (dump.get("pg_config") or {}).values():
            if ranks := _parse_ranks(config["ranks"]):
                size = max(size, max(ranks) + 1)
        return size


@functools.lru_cache(maxsize=256)
def _parse_ranks(text: str) -> tuple[int, ...]:
    ranks = msgspec.json.decode(text, type=tuple[int, ...])
    if ranks and not 0 <= min(ranks) <= max(ranks) < MAX_RANKS:
        raise ValueError("a rank is out of range")
    return ranks


def _entries(dump: Dump) -> list[Entry]:
    entries = list(dump.get("entries") or ())
    if entries and "collective_seq_id" not in entries[0]:
        return [_with_later_fields(entry) for entry in entries]
    return entries


def _with_later_fields(entry: Entry) -> Entry:
    """Complete an entry of torch 2.2 or 2.3. Both have one counter, and 2.2 knows a group only by its local number."""
    defaults = {"process_group": (str(checked_number(entry["pg_id"])), ""), "retired": False}
    return {**defaults, **entry, "collective_seq_id": entry["seq_id"]}


def _is_from_a_hook(dump: Dump, entries: list[Entry]) -> bool:
    """Whether a `FlightRecorderHook` made the dump.

    A hook names its groups, unlike gloo's own recorder, and gives no library's version, unlike NCCL's.
    """
    if entries and title_of(entries[-1]).backend in HOOKED_NCCL:
        return True
    names = dump.get("pg_config") or {}
    return dump.get("comm_lib_version") == "" and bool(names) and "" not in names


def _latest_generation(dump: Dump, entries: list[Entry], since: float | None) -> _Generation:
    """Return the entries of the groups that were made since the last `init_process_group`.

    `destroy_process_group` lets names be used again, and their entries stay. `pg_id` counts on (torch 2.9 to 2.14).
    """
    candidates = entries
    if since is not None:
        candidates = [entry for entry in entries if entry["time_created_ns"] >= since * NS_PER_S]
    by_name_and_id: dict[tuple[Any, Any], list[Entry]] = {}
    for entry in candidates:
        by_name_and_id.setdefault((entry["process_group"][0], entry.get("pg_id", 0)), []).append(entry)

    # A generation's first group is its default one.
    default_id = max((checked_number(pg_id) for name, pg_id in by_name_and_id if name == DEFAULT_GROUP), default=None)
    by_group = {}
    for name, pg_id in sorted(by_name_and_id, key=lambda name_and_id: checked_number(name_and_id[1])):
        if pg_id >= (default_id or 0):
            by_group[name] = by_name_and_id[name, pg_id]

    known_ids = [pg_id for _, pg_id in by_name_and_id]
    known_ids += [int(pg_id) for pg_id in dump.get("pg_status") or ()]
    if since is not None:
        number = _LATER_GENERATION
    elif default_id is None:
        number = None
    elif min(known_ids) < default_id:
        number = _LATER_GENERATION
    else:
        number = _FIRST_GENERATION

    if sum(map(len, by_group.values())) < len(entries):
        kept_ids = {id(entry) for own in by_group.values() for entry in own}
        entries = [entry for entry in entries if id(entry) in kept_ids]
    return _Generation(number, entries, by_group)


def _last_completed(dump: Dump, entry: Entry) -> int:
    """Return the number of the last operation that the entry's group has completed, or -1."""
    statuses = dump.get("pg_status") or {}
    status = statuses.get(str(checked_number(entry.get("pg_id", -1))), {})
    return int(status.get("last_completed_collective", -1))  # Text in JSON dumps.


def _logs_without_entries(
    dump: Dump,
    generation: _Generation,
    *,
    ranks_of: Mapping[str, tuple[int, ...]],
    backend: str | None,
    is_hooked: bool,
) -> list[GroupLog]:
    """Return a log for each group in `ranks_of` that has no entry: it is unused, or the ring has wrapped."""
    # A group gets its status with its first entry, and keeps it when the ring wraps.
    statuses = None if generation.number == _LATER_GENERATION else dump.get("pg_status")
    default_counts = _Counts(None, None)
    if statuses and len(statuses) == len(generation.by_group):
        default_counts = _Counts(0, 0)
    # A hook's status holds `op_id`, which is no collective's number.
    known_counts = _counts_by_status(dump, generation) if statuses and not is_hooked else {}

    configured = read_members(dump)
    logs = []
    for name, ranks in ranks_of.items():
        if name in generation.by_group:
            continue
        is_configured = name in configured
        description = checked_text(dump["pg_config"][name].get("desc", "")) if is_configured else ""
        counts = known_counts.get(name, default_counts)
        log = GroupLog(
            name=name,
            description=group_description(description),
            ranks=group_ranks_text(ranks),
            backend=backend if is_configured else None,
            issued=counts.issued,
            completed=counts.completed,
        )
        logs.append(log)
    return logs


def _counts_by_status(dump: Dump, generation: _Generation) -> dict[str, _Counts]:
    """Return each group's counts, which are all that is left of it in a wrapped or only-active dump.

    The status is filed under a local number and the members under a name. Both count up as groups are made, so they
    are paired in order. Nothing is returned unless every entry bears that pairing out.
    """
    names = list(dump.get("pg_config") or ())
    statuses = dump.get("pg_status") or {}
    if len(names) != len(statuses):
        return {}
    if not all(str(name).isdecimal() and len(name) <= _MAX_GROUP_NAME_DIGITS for name in names):
        return {}
    pg_ids = dict(zip(sorted(names, key=int), sorted(statuses, key=int), strict=True))
    if any(str(entries[-1].get("pg_id")) != pg_ids.get(name) for name, entries in generation.by_group.items()):
        return {}

    counts = {}
    for name, pg_id in pg_ids.items():
        issued = checked_number(int(statuses[pg_id]["last_enqueued_collective"]))
        completed = checked_number(int(statuses[pg_id]["last_completed_collective"]))
        counts[name] = _Counts(max(issued, 0), max(completed, 0))
    return counts


def _in_order_of_issue(pending_by_id: Mapping[int, Pending], entries: list[Entry]) -> tuple[Pending, ...]:
    if not pending_by_id:
        return ()
    return tuple(pending_by_id[entry_id] for entry_id in map(id, entries) if entry_id in pending_by_id)


def _order_of_calls(generation: _Generation, logs: list[GroupLog], table: CallTable) -> bytes:
    """Return the last calls of all groups together, packed."""
    entries = generation.entries
    one_log_has_them_all = len(generation.by_group) == 1 and len(logs[0].recent) == BYTES_PER_CALL * len(entries)
    if one_log_has_them_all:
        return logs[0].recent[-BYTES_PER_CALL * _CALLS_IN_ORDER :]
    latest = last_entries(entries, min(_CALLS_IN_ORDER, table.room))
    return pack_calls(table.indexes([entry for entry in latest if not ends_batch(entry)]))


def _is_completion_known(generation: _Generation, torch_version: str | None) -> bool:
    """Whether what the dump calls finished has finished. See `EARLY_BATCHES`."""
    if torch_version is not None and not torch_version.startswith(_VERSION_WITH_EARLY_BATCHES):
        return True
    return not any(last_finished_is_batched(entries) for entries in generation.by_group.values())
