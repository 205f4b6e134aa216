"""The table at the end of a report to share: the command, the machines, versions and settings."""

import importlib.metadata
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from whyhang.model import Evidence, Gpu, Process
from whyhang.model.quantities import some, span
from whyhang.model.secrets import allowed_environment

_OF_THE_LAUNCH = re.compile(
    r"\w*RANK|\w*WORLD_SIZE|MASTER_\w+|(?:SLURM|TORCHELASTIC|PET|PMI)_\w+|\w+_(?:FILE|RAS_ADDR)"
)
"""Variables that a launcher sets. They tell a reader nothing that the other rows do not."""
_PACKAGES_WITH_A_ROW = ("python", "torch", "cuda", "nccl")
_SOURCES = {"run": "whyhang run", "attach": "whyhang attach", "dumps": "Flight Recorder dumps", "logs": "logs"}


def environment_rows(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Yield each row's name and value."""
    processes = evidence.processes
    if evidence.command:
        yield "Command", " ".join(word if word == "<hidden>" else shlex.quote(word) for word in evidence.command)
    if ranks := _describe_ranks(processes):
        yield "Ranks", ranks
    if backends := _backends(processes):
        yield "Backend", some(backends)
    gpus = [gpu for machine in evidence.machines for gpu in machine.gpus]
    if gpus:
        yield "GPUs", _describe_gpus(gpus)

    versions = _versions(evidence)
    for name in _PACKAGES_WITH_A_ROW:
        if name in versions:
            yield name, versions.pop(name)
    if versions:
        yield "Other packages", ", ".join(f"{name} {version}" for name, version in versions.items())

    yield from _merged(machine.facts for machine in evidence.machines).items()
    yield "Report", f"whyhang {importlib.metadata.version('whyhang')}, from {_SOURCES[evidence.source]}"

    settings = allowed_environment(_merged(process.environment for process in processes))
    for name, value in settings.items():
        if not _OF_THE_LAUNCH.fullmatch(name):
            yield name, value


def _versions(evidence: Evidence) -> dict[str, str]:
    """Return the versions that the probes saw, and those of the other packages on the stacks."""
    imported = _merged(process.versions for process in evidence.processes)
    packages = [package for machine in evidence.machines for package in machine.packages]
    others = [package for package in packages if package.path.rpartition("/")[2] not in imported]
    return _merged({package.name: package.version} for package in others if package.version) | imported


def _describe_ranks(processes: Sequence[Process]) -> str | None:
    """Return "6 seen of 8 on 2 nodes", or None for a job without ranks."""
    seen = len({process.rank for process in processes if process.rank is not None})
    if not seen:
        return None
    world_size = max(process.world_size or 0 for process in processes)
    nodes = len({process.host for process in processes if process.host})
    text = f"{seen:,}"
    if world_size > seen:
        text += f" seen of {world_size:,}"
    if nodes > 1:
        text += f" on {nodes:,} nodes"
    return text


def _backends(processes: Sequence[Process]) -> list[str]:
    backends: set[str] = set()
    for process in processes:
        if process.history:
            backends.update(log.backend for log in process.history.groups if log.backend)
    return sorted(backends)


def _describe_gpus(gpus: Sequence[Gpu]) -> str:
    text = f"{len(gpus):,} x {some(gpu.name or 'unnamed' for gpu in gpus)}"
    if utilisation := span(gpu.utilisation_percent for gpu in gpus):
        text += f", {utilisation}% utilised"
    if power := span(gpu.power_w for gpu in gpus):
        text += f", {power} W"
    return text


def _merged(tables: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return each name with all its values. Who has which is in the diagnosis's notes, where it matters."""
    distinct = {item for table in tables for item in table.items()}
    values = defaultdict(list)
    for name, value in sorted(distinct):
        values[name].append(value)
    return {name: some(found, separator=" / ") for name, found in values.items()}
