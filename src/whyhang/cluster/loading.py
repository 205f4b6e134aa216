"""Whatever the user names, as one `Evidence`: saved runs, Flight Recorder dumps or logs."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from whyhang.analysis.diagnose import diagnose
from whyhang.cluster.merge import merge, of_the_latest_launch, unseen_ranks, with_unseen_ranks
from whyhang.cluster.summary import Summaries
from whyhang.model.errors import InputError
from whyhang.model.evidence import Evidence, Gap
from whyhang.model.storage import MAGIC, SUFFIX, load
from whyhang.readers.dumps import looks_like_dump, read_dumps
from whyhang.readers.logs import read_logs

Meter = Callable[[str, int | None, int], None]
"""Is told what is being read, how much of it there is, and how much is done."""


def load_evidence(paths: Sequence[Path], meter: Meter) -> Evidence:
    """Saved evidence says more than dumps, and dumps more than logs, so the best kind that is there is read."""
    files = [file for path in paths for file in _files_in(path)]
    if saved := [file for file in files if _is_evidence(file)]:
        with _without_collection():
            nodes = [load(file) for file in dict.fromkeys(file.resolve() for file in saved)]
        evidence = merge(of_the_latest_launch(nodes))
        return with_unseen_ranks(evidence) if evidence.node_count or evidence.peers else evidence
    if dumps := [file for file in files if file.is_file() and looks_like_dump(file)]:
        named = [path for path in paths if path.is_dir() or path in set(dumps)]
        evidence = read_dumps(named, lambda done: meter("dumps", len(dumps), done))
        unread = [Gap(str(p), "dumps and logs are read apart", "Pass it alone.") for p in paths if p not in named]
        return replace(evidence, gaps=(*evidence.gaps, *unread[:1]))
    plain = all(path.is_file() and path.suffix != ".gz" for path in paths)
    total, done = sum(path.stat().st_size for path in paths) if plain else None, 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        meter("logs", total, done)

    return _from_logs(paths, advance)


def _from_logs(paths: Sequence[Path], advance: Callable[[int], None]) -> Evidence:
    """Our own summary lines say more than the rest, unless the node that matters printed none."""
    summaries, logged = Summaries(), None
    try:
        logged = read_logs(paths, advance, summaries.tap)
    except InputError as error:
        failure = error
    printed, gaps = summaries.read()
    latest = [node for node in {node.node: node for node in printed}.values() if node.processes]
    if logged is None and (not latest or str(failure).startswith("Cannot read")):
        if gaps and not latest:
            raise InputError(f"Cannot read {gaps[0].what}: {gaps[0].why}. {gaps[0].remedy}")
        raise failure
    evidence = with_unseen_ranks(merge(of_the_latest_launch(latest))) if latest else None
    if evidence is None or (logged and unseen_ranks(evidence) and _names_a_rank(logged) > _names_a_rank(evidence)):
        evidence = logged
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
