"""The items that are compared: how they are read from the evidence, named, and ordered."""

import functools
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from whyhang.knowledge.libraries import WELL_KNOWN_PACKAGES
from whyhang.model import Machine, Process
from whyhang.wording.nouns import capitalise_first

ItemKind = Literal["package", "machine", "setting", "argument", "layout"]

MAX_VALUES = 3
"""How many values of one item are shown."""
_VALUE_WIDTH = 60
"""The length, in characters, above which the middle of a value is left out."""

ALWAYS_NEW = re.compile(
    r"(?:LOCAL_|GROUP_|NODE_|PMI_|OMPI_COMM_WORLD_)?RANK|MASTER_(?:ADDR|PORT)|(?:SLURM|TORCHELASTIC|PET)_\w+"
    r"|(?:PMI|OMPI_COMM_WORLD|WORLD)_SIZE|\w+_(?:FILE|DIR|FOLDER|PREFIX|ID|HOSTID|RAS_ADDR|CURRENT_TEST)"
)
"""Variables that launchers and schedulers give a new value in every run or process."""
ONLY_LOGGING = re.compile(r"DEBUG(?:_SUBSYS)?$|LOG|TRACE|DUMP|_FR_")
"""Variables that only change what is recorded."""
_COMMUNICATION = re.compile(r"(?:NCCL|GLOO|UCX|FI|TORCH_NCCL|TORCH_DISTRIBUTED)_|LD_PRELOAD|CUDA_LAUNCH_BLOCKING")
"""Variables that change how ranks communicate."""
_SHAPES_THE_WORK = re.compile(
    r"batch|worker|proc|node|gpu|accum|sync|unused|backend|amp|fp16|bf16|precision|data|compile|strategy|bucket", re.I
)
"""Arguments that change which collectives are made."""
_FACT_OF_ONE_MOMENT = re.compile(r"host|time|boot|load|free|used|available|address", re.I)
_FACT_OF_THE_GPUS = re.compile(r"driver|gpu", re.I)

_KEY_BEFORE_EQUALS = re.compile(r"[-+]{0,2}[A-Za-z][\w./-]*")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_INTERPRETER_OPTIONS = ("-u", "-c")
"""Python's own options, which a launcher adds for some ranks only."""


class Item(NamedTuple):
    """Something that has a value in a run, such as the package torch or the setting NCCL_DEBUG."""

    kind: ItemKind
    name: str


WORLD_SIZE = Item("layout", "World size")
COMMAND = Item("argument", "")
"""The words of the command that are no option."""


class ParsedCommand(NamedTuple):
    options: dict[str, str]
    other_words: tuple[str, ...]


@functools.lru_cache(maxsize=64)
def parse_command(command: tuple[str, ...]) -> ParsedCommand:
    """Split a command into its options (`--flag value`, `--flag=value`, Hydra's `key=value`) and its other words."""
    options: dict[str, str] = {}
    other_words: list[str] = []
    open_flag = None
    for word in command:
        name, equals, value = word.partition("=")
        is_script = word.endswith((".py", ".sh"))
        if equals and _KEY_BEFORE_EQUALS.fullmatch(name):
            options[name] = value
            open_flag = None
        elif _FLAG.fullmatch(word):
            options[word] = ""
            open_flag = word
        elif open_flag and not is_script:
            options[open_flag] = f"{options[open_flag]} {word}".strip()
        else:
            # The folder of the program or of a script is no difference.
            is_program = not other_words
            other_words.append(word.rpartition("/")[2] if is_program or is_script else word)
            open_flag = None
    for name in _INTERPRETER_OPTIONS:
        options.pop(name, None)
    return ParsedCommand(options, tuple(other_words))


def one_process_a_rank(processes: Iterable[Process]) -> dict[int, Process]:
    """Return each rank's process, preferring one that was not forked from another."""
    by_rank: dict[int, Process] = {}
    for process in processes:
        if process.rank is None:
            continue
        if process.rank not in by_rank or by_rank[process.rank].forked:
            by_rank[process.rank] = process
    return by_rank


def lasting_facts(machine: Machine) -> dict[str, str]:
    """Return what is known of a machine, without what changes from one moment or host to the next."""
    facts = {name: value for name, value in machine.facts.items() if not _FACT_OF_ONE_MOMENT.search(name)}
    if models := sorted({gpu.name for gpu in machine.gpus if gpu.name}):
        facts["GPU model"] = " and ".join(models)
    return facts


def name_item(item: Item) -> str:
    if item == COMMAND:
        return "Command"
    if item.kind == "argument":
        return f"Argument {item.name}"
    if item.kind == "machine":
        return capitalise_first(item.name)
    return item.name


def describe_value(item: Item, value: str | None) -> str:
    if value is None:
        return {"package": "not imported", "argument": "not given"}.get(item.kind, "not set")
    if not value:
        return "given" if item.kind == "argument" else "empty"
    if len(value) <= _VALUE_WIDTH:
        return value
    half = _VALUE_WIDTH // 2
    return f"{value[:half]}...{value[-half:]}"


def likeliest_first(items: Iterable[Item]) -> list[Item]:
    """Sort items by how likely a difference in them is to cause a hang, and then by name."""
    return sorted(items, key=lambda item: (_distance_from_collectives(item), item.kind, item.name))


def _distance_from_collectives(item: Item) -> int:
    """Return the number of the first tier that the item is in."""
    is_package = item.kind == "package"
    is_argument = item.kind == "argument"
    changes_behaviour = item.kind == "setting" and not ONLY_LOGGING.search(item.name)
    tiers = [
        is_package and item.name.lower() in ("torch", "nccl", "cuda"),
        item.kind == "machine" and bool(_FACT_OF_THE_GPUS.search(item.name)),
        changes_behaviour and bool(_COMMUNICATION.match(item.name)),
        item.name == WORLD_SIZE.name,
        is_argument and bool(_SHAPES_THE_WORK.search(item.name)),
        is_package and item.name in WELL_KNOWN_PACKAGES,
        changes_behaviour,
        is_argument,
        is_package,
        item.kind != "setting",
    ]
    return tiers.index(True) if any(tiers) else len(tiers)
