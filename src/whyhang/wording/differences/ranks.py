"""What the ranks and the nodes of one job should agree on, and do not."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from whyhang.model import Evidence, Machine, Process
from whyhang.model.quantities import some
from whyhang.model.ranks import name_ranks
from whyhang.wording.differences.items import (
    ALWAYS_NEW,
    MAX_VALUES,
    ONLY_LOGGING,
    WORLD_SIZE,
    Item,
    ItemKind,
    describe_value,
    lasting_facts,
    likeliest_first,
    name_item,
    one_process_a_rank,
    parse_command,
)

_MAX_LINES = 5
"""How many differences get a line of their own. One more line names the rest."""
_MAX_FURTHER_NAMES = 10

_SETTING_OF_ONE_RANK = re.compile(r"\w+_VISIBLE_DEVICES|LOCAL_WORLD_SIZE|\w+_(?:SOCKET_IFNAME|IB_HCA|NET_DEVICES)")
_ARGUMENT_OF_ONE_RANK = re.compile(
    r"(?:^|[-_.])(?:rank|seed|port|device|devices|gpu|gpus|node|shard|worker|id|index|host|name|out|output|log|dir"
    r"|role|master|multiprocessing)(?:$|[-_.])",
    re.I,
)
_NUMBER = re.compile(r"\d+")

_Owners = dict[str | None, list[int]]
"""The ranks, or the indexes of the machines, that have each value of one item. None stands for having no value."""


def between_ranks(evidence: Evidence) -> tuple[str, ...]:
    """Return one line for each thing that the ranks of a job should agree on and do not."""
    lines = _lines_on_ranks(one_process_a_rank(evidence.processes)) | _lines_on_machines(evidence.machines)
    items = likeliest_first(lines)
    if len(items) <= _MAX_LINES + 1:
        return tuple(lines[item] for item in items)
    shown = [lines[item] for item in items[:_MAX_LINES]]
    further = [name_item(item) for item in items[_MAX_LINES:]]
    return (*shown, f"These differ between ranks too: {some(further, _MAX_FURTHER_NAMES)}.")


def _lines_on_ranks(processes: Mapping[int, Process]) -> dict[Item, str]:
    # The probe sees what the script has set since it started, and procfs does not: never compare the two.
    seen_alike = {rank: process for rank, process in processes.items() if process.probed} or processes
    settings = {rank: process.environment for rank, process in seen_alike.items() if process.environment}
    versions = {rank: process.versions for rank, process in processes.items()}
    arguments = {}
    world_sizes = {}
    for rank, process in processes.items():
        if process.command:
            arguments[rank] = parse_command(process.command).options
        if process.world_size:
            world_sizes[rank] = {WORLD_SIZE.name: str(process.world_size)}

    differing = _differing("package", versions) | _differing("layout", world_sizes)
    chosen_by_the_user = _differing("setting", settings) | _differing("argument", arguments)
    for item, owners in chosen_by_the_user.items():
        if not _follows_the_rank(owners, processes):
            differing[item] = owners

    lines = {}
    for item, owners in differing.items():
        lines[item] = f"{name_item(item)} differs between ranks: {_who_has_what(item, owners, name_ranks)}."
    return lines


def _lines_on_machines(machines: Sequence[Machine]) -> dict[Item, str]:
    def name_hosts(indexes: Sequence[int]) -> str:
        return some([machines[index].host or f"node {index}" for index in indexes], MAX_VALUES)

    facts = {index: lasting_facts(machine) for index, machine in enumerate(machines)}
    lines = {}
    for item, owners in _differing("machine", facts).items():
        lines[item] = f"{name_item(item)} differs between nodes: {_who_has_what(item, owners, name_hosts)}."
    return lines


def _should_agree(kind: ItemKind, name: str) -> bool:
    if kind == "setting":
        return not (ALWAYS_NEW.fullmatch(name) or _SETTING_OF_ONE_RANK.fullmatch(name) or ONLY_LOGGING.search(name))
    if kind == "argument":
        return not _ARGUMENT_OF_ONE_RANK.search(name)
    if kind == "machine":
        return bool(name)
    return True


def _differing(kind: ItemKind, tables: Mapping[int, Mapping[str, str]]) -> dict[Item, _Owners]:
    """Return who has which value, for each name that has several in these tables."""
    names = [name for name in set[str]().union(*tables.values()) if _should_agree(kind, name)]
    # A package or a machine's fact that is missing may just not have been seen.
    absence_counts = kind in ("setting", "argument")

    # Thousands of ranks have the same table, which is looked at once.
    owners_of_table: dict[tuple[str | None, ...], list[int]] = defaultdict(list)
    for owner, table in tables.items():
        owners_of_table[tuple(map(table.get, names))].append(owner)

    differing = {}
    for index, name in enumerate(names):
        owners: _Owners = defaultdict(list)
        for values, members in owners_of_table.items():
            value = values[index]
            if value is not None or absence_counts:
                owners[value].extend(members)
        if len(owners) > 1:
            differing[Item(kind, name)] = owners
    return differing


def _follows_the_rank(owners: _Owners, processes: Mapping[int, Process]) -> bool:
    """Whether the values are such as `part-3.bin`, which differ only in a number that says whose they are."""
    if None in owners:
        return False
    values = [value for value in owners if value is not None]
    if len({_NUMBER.sub("#", value) for value in values}) > 1:
        return False
    if len(values) == len(processes) and len(processes) > 2:
        return True
    if all(value.isdigit() for value in values):
        return False  # A bare 0 or 1 is as likely to be a switch.
    return all(_holds_a_rank_of(value, processes[rank]) for value in values for rank in owners[value])


def _holds_a_rank_of(value: str, process: Process) -> bool:
    """Whether a number in the value is the process's global, local or node rank."""
    own = {process.environment.get(name) for name in ("LOCAL_RANK", "GROUP_RANK", "NODE_RANK")}
    own.add(str(process.rank))
    numbers = [digits.lstrip("0") or "0" for digits in _NUMBER.findall(value)]
    return not own.isdisjoint(numbers)


def _who_has_what(item: Item, owners: _Owners, name_owners: Callable[[Sequence[int]], str]) -> str:
    commonest_first = sorted(owners, key=lambda value: (-len(owners[value]), min(owners[value])))
    parts = [f"{describe_value(item, value)} on {name_owners(owners[value])}" for value in commonest_first[:MAX_VALUES]]
    if len(owners) > MAX_VALUES:
        parts.append(f"and {len(owners) - MAX_VALUES:,} more")
    return "; ".join(parts)
