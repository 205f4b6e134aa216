"""What differs between a run that went wrong and a baseline that did not."""

import re
from collections import defaultdict

from whyhang.knowledge.libraries import WELL_KNOWN_PACKAGES
from whyhang.model import Evidence
from whyhang.model.quantities import some
from whyhang.wording.differences.items import (
    ALWAYS_NEW,
    COMMAND,
    MAX_VALUES,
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

_PLURALS: dict[ItemKind, str] = {
    "package": "packages",
    "machine": "machines",
    "setting": "settings",
    "argument": "arguments",
}
_ARGUMENT_OF_ONE_RUN = re.compile(r"rank$|port$|(?:rdzv|run|job)[-_]id$|^--multiprocessing")
_SETTINGS_WERE_READ = Item("setting", "")
"""An item without values, by which a run that has no settings has still recorded that it has none."""


def between_runs(bad: Evidence, good: Evidence) -> tuple[str, ...]:
    """Return one line a difference, the likeliest causes of a hang first. Only what both runs recorded is compared."""
    here = _values_in(bad)
    there = _values_in(good)
    recorded_by_both = {item.kind for item in here} & {item.kind for item in there}
    both_probed = _is_probed(bad) and _is_probed(good)

    changed = []
    for item in here.keys() | there.keys():
        if item.kind not in recorded_by_both or here.get(item) == there.get(item):
            continue
        is_in_both = item in here and item in there
        if is_in_both or _absence_counts(item, both_probed):
            changed.append(item)

    lines = []
    for item in likeliest_first(changed):
        value_here = _describe_values(item, here.get(item))
        value_there = _describe_values(item, there.get(item))
        lines.append(f"{name_item(item)}: {value_here} here, {value_there} in the baseline.")
    if recorded_by_both and not changed:
        lines.append("Nothing that both runs recorded differs from the baseline.")
    if unseen := [plural for kind, plural in _PLURALS.items() if kind not in recorded_by_both]:
        lines.append(f"Not compared with the baseline, as a run has no record of them: {', '.join(unseen)}.")
    return tuple(lines)


def _absence_counts(item: Item, both_probed: bool) -> bool:
    """Whether it is a difference that only one of the runs has this item.

    An unprobed process shows only some of its packages, and a fact that one machine lacks was just not read.
    """
    if item.kind == "package":
        return both_probed and item.name in WELL_KNOWN_PACKAGES
    return item.kind in ("setting", "argument")


def _is_probed(evidence: Evidence) -> bool:
    return any(process.probed for process in evidence.processes)


def _values_in(evidence: Evidence) -> dict[Item, set[str]]:
    """Return every value that each item had anywhere in the run."""
    processes = list(one_process_a_rank(evidence.processes).values()) or list(evidence.processes)
    values: dict[Item, set[str]] = defaultdict(set)

    # Most ranks have the same tables, so each distinct pair is looked at once.
    for name, value in {pair for process in processes for pair in process.versions.items()}:
        values[Item("package", name)].add(value)
    for name, value in {pair for process in processes for pair in process.environment.items()}:
        if not ALWAYS_NEW.fullmatch(name):
            values[Item("setting", name)].add(value)
    if any(process.environment or process.probed for process in processes):
        values[_SETTINGS_WERE_READ] = set()
    for name, value in {pair for machine in evidence.machines for pair in lasting_facts(machine).items()}:
        values[Item("machine", name)].add(value)

    # A launch script can hide the arguments that matter, so the first rank's own are read too.
    of_first_rank = min(processes, key=lambda process: process.rank or 0).command if processes else ()
    command = parse_command(evidence.command)
    for name, value in (parse_command(of_first_rank).options | command.options).items():
        if not _ARGUMENT_OF_ONE_RUN.search(name):
            values[Item("argument", name)].add(value)
    if evidence.command:
        values[COMMAND].add(" ".join(command.other_words))

    if sizes := {str(process.world_size) for process in processes if process.world_size}:
        values[WORLD_SIZE] = sizes
    if hosts := {machine.host for machine in evidence.machines if machine.host}:
        values[Item("layout", "Nodes")] = hosts
    return dict(values)


def _describe_values(item: Item, values: set[str] | None) -> str:
    if not values:
        return describe_value(item, None)
    return some([describe_value(item, value) for value in sorted(values)], MAX_VALUES)
