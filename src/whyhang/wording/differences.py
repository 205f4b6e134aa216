"""What differs between two runs, or between the ranks of one: packages, driver, settings and arguments."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from whyhang.knowledge.packages import FRAMEWORKS
from whyhang.model import Evidence, Machine, Process
from whyhang.model.quantities import some
from whyhang.model.ranks import name_ranks

Kind = Literal["package", "machine", "setting", "argument", "layout"]

_MAX_LINES_ON_RANKS = 5
_MAX_VALUES = 3
_MAX_WIDTH = 60

_ALWAYS_NEW = re.compile(
    r"(?:LOCAL_|GROUP_|NODE_|PMI_|OMPI_COMM_WORLD_)?RANK|MASTER_(?:ADDR|PORT)|(?:SLURM|TORCHELASTIC|PET)_\w+"
    r"|(?:PMI|OMPI_COMM_WORLD|WORLD)_SIZE|\w+_(?:FILE|DIR|FOLDER|PREFIX|ID|HOSTID|RAS_ADDR|CURRENT_TEST)"
)
"""Variables that launchers and schedulers give a new value in every run or process."""
_OF_ONE_RANK = re.compile(r"\w+_VISIBLE_DEVICES|LOCAL_WORLD_SIZE|\w+_(?:SOCKET_IFNAME|IB_HCA|NET_DEVICES)")
_ARGUMENT_OF_ONE_RANK = re.compile(
    r"(?:^|[-_.])(?:rank|seed|port|device|devices|gpu|gpus|node|shard|worker|id|index|host|name|out|output|log|dir"
    r"|role|master|multiprocessing)(?:$|[-_.])",
    re.I,
)
_FACT_OF_ONE_MOMENT = re.compile(r"host|time|boot|load|free|used|available|address", re.I)
_COMMUNICATION = re.compile(r"(?:NCCL|GLOO|UCX|FI|TORCH_NCCL|TORCH_DISTRIBUTED)_|LD_PRELOAD|CUDA_LAUNCH_BLOCKING")
_ONLY_LOGGING = re.compile(r"DEBUG(?:_SUBSYS)?$|LOG|TRACE|DUMP|_FR_")
_SHAPES_THE_WORK = re.compile(
    r"batch|worker|proc|node|gpu|accum|sync|unused|backend|amp|fp16|bf16|precision|data|compile|strategy|bucket", re.I
)
_NUMBER = re.compile(r"\d+")


class _Key(NamedTuple):
    kind: Kind
    name: str


def between_runs(bad: Evidence, good: Evidence) -> tuple[str, ...]:
    """One line a difference, those that most often cause a hang first. Only what both runs recorded is compared."""
    here, there = _describe_run(bad), _describe_run(good)
    shared = {key.kind for key in here} & {key.kind for key in there}
    # An unprobed process shows some of its packages only, and a fact that one machine lacks was just not read.
    complete = {"setting", "argument"} | ({"package"} if _probed(bad) and _probed(good) else set())
    changed = [
        key
        for key in here.keys() | there.keys()
        if key.kind in shared
        and here.get(key) != there.get(key)
        and (key.kind in complete or (key in here and key in there))
        and (key.kind != "package" or (key in here and key in there) or key.name in FRAMEWORKS)
    ]
    lines = [
        f"{_title(key)}: {_values(key, here.get(key))} here, {_values(key, there.get(key))} in the baseline."
        for key in sorted(changed, key=_likelihood)
    ] or (["Nothing that both runs recorded differs from the baseline."] if shared else [])
    names: dict[Kind, str] = {"package": "packages", "machine": "machines", "setting": "settings"}
    names["argument"] = "arguments"
    if unseen := [name for kind, name in names.items() if kind not in shared]:
        lines.append(f"Not compared with the baseline, as a run has no record of them: {', '.join(unseen)}.")
    return tuple(lines)


def between_ranks(evidence: Evidence) -> tuple[str, ...]:
    """One line for each thing that the ranks of a job should agree on and do not."""
    ranks = _one_process_a_rank(evidence.processes)
    # The probe sees what the script has set since it started, and procfs does not: never compare the two.
    alike = {rank: process for rank, process in ranks.items() if process.probed} or ranks
    settings = {rank: process.environment for rank, process in alike.items() if process.environment}
    arguments = {rank: _parse(process.command)[0] for rank, process in ranks.items() if process.command}
    splits = {
        **_split("package", {rank: process.versions for rank, process in ranks.items()}, lambda name: True),
        **_split("setting", settings, _is_shared_setting, absence_counts=True),
        **_split("argument", arguments, _is_shared_argument, absence_counts=True),
        **_split("layout", {r: {"World size": str(p.world_size)} for r, p in ranks.items() if p.world_size}, bool),
    }
    lines = {
        key: _split_line(key, "ranks", split, name_ranks)
        for key, split in splits.items()
        if key.kind in ("package", "layout") or not _follows_the_rank(split, ranks)
    }
    machines = dict(enumerate(map(_facts, evidence.machines)))
    for key, split in _split("machine", machines, bool).items():
        lines[key] = _split_line(key, "nodes", split, functools.partial(_name_hosts, evidence.machines))
    ordered = [lines[key] for key in sorted(lines, key=_likelihood)]
    if len(ordered) > _MAX_LINES_ON_RANKS + 1:
        rest = [_title(key) for key in sorted(lines, key=_likelihood)[_MAX_LINES_ON_RANKS:]]
        ordered[_MAX_LINES_ON_RANKS:] = [f"These differ between ranks too: {some(rest, 10)}."]
    return tuple(ordered)


def _probed(evidence: Evidence) -> bool:
    return any(process.probed for process in evidence.processes)


def _one_process_a_rank(processes: Iterable[Process]) -> dict[int, Process]:
    ranks: dict[int, Process] = {}
    for process in processes:
        if process.rank is not None and (process.rank not in ranks or ranks[process.rank].forked):
            ranks[process.rank] = process
    return ranks


def _describe_run(evidence: Evidence) -> dict[_Key, set[str]]:
    """Every value that each thing had anywhere in the run."""
    processes = list(_one_process_a_rank(evidence.processes).values()) or list(evidence.processes)
    found: dict[_Key, set[str]] = defaultdict(set)
    for name, value in {item for process in processes for item in process.versions.items()}:
        found[_Key("package", name)].add(value)
    for name, value in {item for process in processes for item in process.environment.items()}:
        if not _ALWAYS_NEW.fullmatch(name):
            found[_Key("setting", name)].add(value)
    for name, value in {item for machine in evidence.machines for item in _facts(machine).items()}:
        found[_Key("machine", name)].add(value)
    # A launch script can hide the arguments that matter, so the first rank's own are read too.
    first = min(processes, key=lambda process: process.rank or 0).command if processes else ()
    for name, value in {**_parse(first)[0], **_parse(evidence.command)[0]}.items():
        if not re.search(r"rank$|port$|(?:rdzv|run|job)[-_]id$|^--multiprocessing", name):
            found[_Key("argument", name)].add(value)
    if evidence.command:
        found[_Key("argument", "")].add(" ".join(_parse(evidence.command)[1]))
    # A run with none of these has still recorded that it has none.
    if any(process.environment or process.probed for process in processes):
        found[_Key("setting", "")] = set()
    if sizes := {str(process.world_size) for process in processes if process.world_size}:
        found[_Key("layout", "World size")] = sizes
    if hosts := {machine.host for machine in evidence.machines if machine.host}:
        found[_Key("layout", "Nodes")] = hosts
    return dict(found)


def _facts(machine: Machine) -> dict[str, str]:
    facts = {name: value for name, value in machine.facts.items() if not _FACT_OF_ONE_MOMENT.search(name)}
    if models := sorted({gpu.name for gpu in machine.gpus if gpu.name}):
        facts["GPU model"] = " and ".join(models)
    return facts


@functools.lru_cache(maxsize=64)
def _parse(command: tuple[str, ...]) -> tuple[dict[str, str], tuple[str, ...]]:
    """`--flag value`, `--flag=value` and Hydra's `key=value`, and the words that are none of these."""
    options: dict[str, str] = {}
    words: list[str] = []
    flag = None
    for word in command:
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[-+]{0,2}[A-Za-z][\w./-]*", name):
            options[name], flag = value, None
        elif re.fullmatch(r"--?[A-Za-z][\w.-]*", word):
            options[word], flag = "", word
        elif flag and not word.endswith((".py", ".sh")):
            options[flag] = f"{options[flag]} {word}".strip()
        else:
            words.append(word.rpartition("/")[2] if not words or word.endswith((".py", ".sh")) else word)
            flag = None
    # The interpreter's own options, which a launcher adds for some ranks only.
    return {name: value for name, value in options.items() if name not in ("-u", "-c")}, tuple(words)


def _is_shared_setting(name: str) -> bool:
    return not (_ALWAYS_NEW.fullmatch(name) or _OF_ONE_RANK.fullmatch(name) or _ONLY_LOGGING.search(name))


def _is_shared_argument(name: str) -> bool:
    return not _ARGUMENT_OF_ONE_RANK.search(name)


def _split(
    kind: Kind, tables: Mapping[int, Mapping[str, str]], wanted: Callable[[str], bool], absence_counts: bool = False
) -> dict[_Key, dict[str | None, list[int]]]:
    """For each name that has several values, who has which."""
    names = [name for name in set[str]().union(*tables.values()) if wanted(name)]
    owners: dict[tuple[str | None, ...], list[int]] = defaultdict(list)
    for owner, table in tables.items():
        owners[tuple(map(table.get, names))].append(owner)
    splits = {}
    for place, name in enumerate(names):
        split: dict[str | None, list[int]] = defaultdict(list)
        for values, members in owners.items():
            if absence_counts or values[place] is not None:
                split[values[place]] += members
        if len(split) > 1:
            splits[_Key(kind, name)] = split
    return splits


def _follows_the_rank(split: Mapping[str | None, Sequence[int]], ranks: Mapping[int, Process]) -> bool:
    """True for values such as `part-3.bin`, which differ only in a number that says whose they are."""
    if None in split or len({_NUMBER.sub("#", value or "") for value in split}) > 1:
        return False
    if len(split) == len(ranks) > 2:
        return True

    def is_named_in(rank: int, value: str) -> bool:
        environment = ranks[rank].environment
        own = {str(rank), *(environment.get(name) for name in ("LOCAL_RANK", "GROUP_RANK", "NODE_RANK"))}
        return not own.isdisjoint(number.lstrip("0") or "0" for number in _NUMBER.findall(value))

    # A bare 0 or 1 is as likely to be a switch.
    return not all((value or "").isdigit() for value in split) and all(
        is_named_in(rank, value or "") for value, members in split.items() for rank in members
    )


def _split_line(
    key: _Key, between: str, split: Mapping[str | None, Sequence[int]], name: Callable[[Sequence[int]], str]
) -> str:
    ordered = sorted(split.items(), key=lambda item: (-len(item[1]), min(item[1])))
    parts = [f"{_value(key, value)} on {name(members)}" for value, members in ordered[:_MAX_VALUES]]
    if len(ordered) > _MAX_VALUES:
        parts.append(f"and {len(ordered) - _MAX_VALUES:,} more")
    return f"{_title(key)} differs between {between}: {'; '.join(parts)}."


def _name_hosts(machines: Sequence[Machine], places: Sequence[int]) -> str:
    return some([machines[place].host or f"node {place}" for place in places], _MAX_VALUES)


def _title(key: _Key) -> str:
    if key.kind == "argument":
        return f"Argument {key.name}" if key.name else "Command"
    return key.name[:1].upper() + key.name[1:] if key.kind == "machine" else key.name


def _values(key: _Key, values: set[str] | None) -> str:
    return some([_value(key, value) for value in sorted(values)], _MAX_VALUES) if values else _value(key, None)


def _value(key: _Key, value: str | None) -> str:
    if value is None:
        return {"package": "not imported", "argument": "not given"}.get(key.kind, "not set")
    if not value:
        return "given" if key.kind == "argument" else "empty"
    half = _MAX_WIDTH // 2
    return value if len(value) <= _MAX_WIDTH else f"{value[:half]}...{value[-half:]}"


def _likelihood(key: _Key) -> tuple[int, str, str]:
    """Lower is nearer to the collectives."""
    kind, name = key
    setting = kind == "setting" and not _ONLY_LOGGING.search(name)
    tiers = (
        kind == "package" and name.lower() in ("torch", "nccl", "cuda"),
        kind == "machine" and bool(re.search(r"driver|gpu", name, re.I)),
        setting and bool(_COMMUNICATION.match(name)),
        name == "World size",
        kind == "argument" and bool(_SHAPES_THE_WORK.search(name)),
        kind == "package" and name in FRAMEWORKS,
        setting,
        kind == "argument",
        kind == "package",
        kind != "setting",
        True,
    )
    return tiers.index(True), kind, name
