"""One Flight Recorder dump, from NCCL or gloo, as a `History`.

What the fields mean is taken from torch's FlightRecorderDetail.hpp, ProcessGroupNCCL.cpp and
FlightRecorderHook.cpp. The hook records nccl2 from torch 2.15, and gloo from 2.16.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from whyhang.model import GroupLog, History
from whyhang.model.history import DEFAULT_GROUP, HOOKED_NCCL, pack_calls
from whyhang.model.ranks import MAX_RANKS
from whyhang.readers.dump_bytes import Dump, well_formed
from whyhang.readers.recorded_calls import CallTable, Entry, number, read_title, text
from whyhang.readers.recorded_groups import (
    HookedGroup,
    RecordedGroup,
    ends_batch,
    group_description,
    group_ranks_text,
    last_finished_is_batched,
)

_ORDER_KEPT = 256
_VERSION_WITH_EARLY_BATCHES = "2.15."
EARLY_BATCHES = "torch 2.15 records those of `batch_isend_irecv` as finished when they begin"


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
    with well_formed():
        everything = _entries(dump)
        if not everything and not dump.get("pg_status"):
            return History("flight_recorder")
        by_group, generation = _latest_generation(dump, everything, since)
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
                group: RecordedGroup = HookedGroup(text(name), own, ranks_of.get(name), reached.get(name, {}))
            else:
                group = RecordedGroup(text(name), own, ranks_of.get(name), _status(dump, own[-1]))
            logs.append(group.log(table))
            unfinished.update({id(entry): group.pending(entry, table, now) for entry in group.unfinished})
        # A group gets its status with its first entry, and keeps it when the ring wraps.
        status = dump.get("pg_status") if generation != 2 else None
        unused = 0 if status and len(status) == len(by_group) else None
        # A hook's status holds `op_id`, which is no collective's number.
        counts = _counts(dump, by_group) if status and not hooked else {}
        for name, ranks in ranks_of.items():
            if name not in by_group and (rank is None or rank in ranks):
                description = text(dump["pg_config"][name].get("desc", "")) if name in configured else ""
                backend = logs[0].backend if logs and name in configured else None
                issued, completed = counts.get(name, (unused, unused))
                logs.append(
                    GroupLog(name, group_description(description), group_ranks_text(ranks), backend, issued, completed)
                )
        pending = tuple(unfinished[key] for key in map(id, entries) if key in unfinished) if unfinished else ()
        if len(by_group) == 1 and len(logs[0].recent) == 2 * len(entries):
            order = logs[0].recent[-2 * _ORDER_KEPT :]
        else:
            latest = entries[max(len(entries) - min(_ORDER_KEPT, table.room), 0) :]
            order = pack_calls(table.places([entry for entry in latest if not ends_batch(entry)]))
        doubts_batches = torch_version is None or torch_version.startswith(_VERSION_WITH_EARLY_BATCHES)
        known = not (doubts_batches and any(map(last_finished_is_batched, by_group.values())))
        calls = tuple(table.calls)
        return History(
            "flight_recorder", calls, tuple(logs), pending, completion_known=known, order=order, generation=generation
        )


def _is_from_a_hook(dump: Dump, entries: list[Entry]) -> bool:
    """A hook names its groups, unlike gloo's own recorder, and gives no library's version, unlike NCCL's."""
    if entries and read_title(entries[-1]["profiling_name"])[0] in HOOKED_NCCL:
        return True
    names = dump.get("pg_config") or {}
    return dump.get("comm_lib_version") == "" and bool(names) and "" not in names


def _latest_generation(
    dump: Dump, entries: list[Entry], since: float | None
) -> tuple[dict[Any, list[Entry]], int | None]:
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


def _pg_id(generation: tuple[tuple[Any, Any], list[Entry]]) -> int:
    return number(generation[0][1])


def read_members(dump: Dump) -> dict[str, tuple[int, ...]]:
    """Each group's global ranks, in group order. Gloo files every group under one empty name, which is left out."""
    with well_formed():
        configs = dump.get("pg_config") or {}
        members = {text(name): _parsed(config["ranks"]) for name, config in configs.items() if name}
        return {name: ranks for name, ranks in members.items() if ranks}


def least_world_size(dump: Dump) -> int:
    """Exact if the default group has communicated. Gloo's nameless group counts too."""
    with well_formed():
        configs = (dump.get("pg_config") or {}).values()
        return max((max(_parsed(config["ranks"]), default=-1) + 1 for config in configs), default=0)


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


@functools.lru_cache(maxsize=256)
def _parsed(ranks: str) -> tuple[int, ...]:
    parsed = msgspec.json.decode(ranks, type=tuple[int, ...])
    if parsed and not 0 <= min(parsed) <= max(parsed) < MAX_RANKS:
        raise ValueError("a rank is out of range")
    return parsed
