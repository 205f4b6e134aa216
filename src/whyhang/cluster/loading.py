"""Whatever the user names, as one `Evidence`: saved runs, Flight Recorder dumps and logs."""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from whyhang.cluster.merge import combine, merge, of_the_latest_launch, unseen_ranks, with_unseen_ranks
from whyhang.cluster.summary import Summaries
from whyhang.diagnosing import diagnose
from whyhang.model import Event, Evidence, Gap, InputError, Unreadable
from whyhang.model.storage import MAGIC, SUFFIX, load
from whyhang.readers.dumps import looks_like_dump, read_dumps
from whyhang.readers.logs import read_logs
from whyhang.readers.logs.sources import may_be_a_log

_MAX_GAPS = 5
_ADD_THEM = "Add those nodes' logs or evidence."
_SAVED = Gap("what whyhang saw", "a log has only its report", 'Add the folder that it names after "Evidence:".')
Meter = Callable[[str, int | None, int], None]
"""Is told what is being read, how much of it there is, and how much is done."""


def load_evidence(paths: Sequence[Path], meter: Meter, runs: Path | None = None) -> Evidence:
    """Saved evidence says more than dumps, and dumps more than logs. A kind that cannot be read is a gap.

    A log may lead to evidence in the user's own folder of `runs`, and to nothing outside it.
    """
    files = {path: _files_in(path) for path in paths}
    saved = dict.fromkeys(file for found in files.values() for file in found if _is_evidence(file))
    others = (file for found in files.values() for file in found if file not in saved)
    dumps = dict.fromkeys(file for file in others if file.is_file() and looks_like_dump(file))
    logs = []
    for path, found in files.items():
        rest = [file for file in found if file not in saved and file not in dumps]
        logs += [path] if rest == found else [file for file in rest if may_be_a_log(file) and not _is_ours(file)]
    holders = [path for path, found in files.items() if any(file in dumps for file in found)]
    readings: list[tuple[object, Callable[[], Evidence]]] = [
        (saved, lambda: _from_saved(saved)),
        (dumps, lambda: read_dumps(holders, lambda done: meter("dumps", len(dumps), done))),
        (logs, lambda: _from_logs(logs, meter, None if saved else runs)),
    ]
    parts, errors = _each(read for given, read in readings if given)
    return _with_gaps(functools.reduce(combine, parts), errors)


def _each(readings: Iterable[Callable[[], Evidence]]) -> tuple[list[Evidence], list[InputError]]:
    """Fails only if none can be read."""
    parts, errors = [], []
    for read in readings:
        try:
            parts.append(read())
        except InputError as error:
            errors.append(error)
    if not parts:
        raise errors[0]
    return parts, errors


def _with_gaps(evidence: Evidence, errors: list[InputError]) -> Evidence:
    gaps = (Gap("a file", str(error).rstrip(".")) for error in errors[:_MAX_GAPS])
    return replace(evidence, gaps=(*gaps, *evidence.gaps))


def _from_saved(files: Iterable[Path]) -> Evidence:
    with _without_collection():
        nodes, errors = _each(functools.partial(load, file) for file in dict.fromkeys(map(Path.resolve, files)))
    evidence = merge(of_the_latest_launch(nodes))
    return _with_gaps(
        with_unseen_ranks(evidence, _ADD_THEM) if evidence.node_count or evidence.peers else evidence, errors
    )


def _is_ours(file: Path) -> bool:
    """What a run keeps beside its evidence says nothing more."""
    return file.name.endswith((".errors.txt", ".healthy", ".hang", ".pace", ".json", ".html"))


def _from_logs(paths: Sequence[Path], meter: Meter, runs: Path | None) -> Evidence:
    """Our own summary lines say more than the rest, unless the node that matters printed none."""
    plain = all(path.is_file() and path.suffix != ".gz" for path in paths)
    total, done = sum(path.stat().st_size for path in paths) if plain else None, 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        meter("logs", total, done)

    summaries, logged = Summaries(), None
    try:
        logged = read_logs(paths, advance, summaries.tap)
    except InputError as error:
        failure = error
    printed, gaps = summaries.read()
    named = [runs / run / f"{node}{SUFFIX}" for run, node in sorted(summaries.pointers) if runs and not printed]
    if found := list(filter(os.path.isfile, named)):
        return combine(_from_saved(found), logged) if logged else _from_saved(found)
    if logged and summaries.has_a_report:
        logged = replace(logged, events=(*logged.events, Event("whyhang_report", "")), gaps=(_SAVED, *logged.gaps))
    latest = [node for node in {node.node: node for node in printed}.values() if node.processes]
    if logged is None and (not latest or isinstance(failure, Unreadable)):
        if gaps and not latest:
            raise InputError(f"Cannot read {gaps[0].what}: {gaps[0].why}. {gaps[0].remedy}")
        raise failure
    evidence = with_unseen_ranks(merge(of_the_latest_launch(latest)), _ADD_THEM) if latest else None
    if evidence is None or (logged and unseen_ranks(evidence) and _names_a_rank(logged) > _names_a_rank(evidence)):
        evidence = logged
    elif logged:
        evidence = combine(evidence, logged)
    assert evidence
    return replace(evidence, gaps=(*gaps, *evidence.gaps))


def _names_a_rank(evidence: Evidence) -> bool:
    return any(finding.culprit_ranks for finding in diagnose(evidence).findings[:1])


def _files_in(path: Path) -> list[Path]:
    try:
        if str(path) != "-":
            path.stat()
        return sorted(path.iterdir()) if path.is_dir() else [path]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _is_evidence(file: Path) -> bool:
    if file.name.endswith(SUFFIX):
        return True
    with contextlib.suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return MAGIC.strip(b"{:") in stream.read(64)
    return False


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Evidence lives until the command ends.
        gc.enable()
