"""Logs, and whatever else people paste about a job, as evidence.

The lines that are recognised are the rows of `knowledge/events`. docs/logs.md says how to add one.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from whyhang.knowledge.events import Source
from whyhang.knowledge.events.catalog import EVENT_TYPES
from whyhang.model import Evidence, Gap, InputError
from whyhang.readers.logs.assemble import assemble
from whyhang.readers.logs.host import InventoryParser, KernelParser
from whyhang.readers.logs.keeping import KeptMatches
from whyhang.readers.logs.labels import LineOrigin
from whyhang.readers.logs.last_words import LastWordsParser
from whyhang.readers.logs.launchers import LauncherParser
from whyhang.readers.logs.nccl import NcclParser
from whyhang.readers.logs.nccl2 import Nccl2WatchdogParser
from whyhang.readers.logs.parser import LogParser
from whyhang.readers.logs.ras_reports import RasParser
from whyhang.readers.logs.scan import Scanner
from whyhang.readers.logs.sources import NotALog, list_files, name_of, read_blocks
from whyhang.readers.logs.stack_dumps import StackDumpParser
from whyhang.readers.logs.tracebacks import TracebackParser
from whyhang.readers.logs.training import ProgressParser
from whyhang.readers.logs.watchdog import WatchdogParser

__all__ = ["make_parsers", "read_logs"]

logger = logging.getLogger(__name__)

_PARSER_TYPES: dict[Source, type[LogParser]] = {
    Source.WATCHDOG: WatchdogParser,
    Source.NCCL2_WATCHDOG: Nccl2WatchdogParser,
    Source.NCCL: NcclParser,
    Source.RAS: RasParser,
    Source.LAUNCHER: LauncherParser,
    Source.TRACEBACK: TracebackParser,
    Source.DYING_PROCESS: LastWordsParser,
    Source.STACK_DUMP: StackDumpParser,
    Source.PROGRESS: ProgressParser,
    Source.KERNEL: KernelParser,
    Source.INVENTORY: InventoryParser,
}
"""The sources whose lines need more than their patterns."""
_RANK_IN_NAME = re.compile(r"(?<!local.)(?<!node.)(?<![a-z])rank[-_]?(\d{1,6})(?:\.[a-z]+)*$", re.ASCII)

# Bounds that keep a message about a folder of many files short.
_MAX_GAPS = 5
_MAX_NAMED_PATHS = 3


def make_parsers() -> list[LogParser]:
    """Return a new parser for each source of lines."""
    return [_PARSER_TYPES.get(source, LogParser)(source) for source in Source]


def read_logs(
    paths: Sequence[Path],
    progress: Callable[[int], None] | None = None,
    tap: Callable[[Iterator[bytes]], Iterator[bytes]] = iter,
) -> Evidence:
    """Return the evidence in files, gzip files, folders, or `-` for standard input.

    `progress` gets the number of bytes read since its last call. Each file's blocks pass through `tap`.
    """
    parsers = make_parsers()
    scanner = Scanner(parsers)
    kept = KeptMatches()
    files = list_files(paths)
    refusals = []
    for path in files:
        try:
            blocks = tap(read_blocks(path, progress))
            kept.add(scanner.scan(blocks, _origin_of(path)))
        except NotALog as error:
            logger.debug("Passed over a file: %s", error)
            refusals.append(str(error))

    for parser in parsers:
        kept.add(parser.finish())
    evidence = assemble(kept)
    for parser in parsers:
        evidence = parser.amend(evidence)

    if len(refusals) == len(files):
        if len(files) == 1:
            raise InputError(refusals[0])
        raise InputError(f"There is no log in {_name_paths(paths)}: no file there has text.")
    if not _has_something_recognised(evidence):
        raise InputError(
            f"Nothing in {_name_paths(paths)} is recognised as output of PyTorch, NCCL, a launcher, a stack dump or"
            " the kernel; pass the job's stderr and stdout, or use `whyhang attach` while it hangs."
        )
    gaps = [Gap("a file", why) for why in refusals[:_MAX_GAPS]]
    return replace(evidence, gaps=(*evidence.gaps, *gaps))


def _origin_of(path: Path) -> LineOrigin:
    """Return the origin of a file's unlabelled lines. A name such as `rank3.log` gives their rank."""
    named = _RANK_IN_NAME.search(path.name)
    rank = int(named[1]) if named else None
    return LineOrigin(name_of(path), rank)


def _has_something_recognised(evidence: Evidence) -> bool:
    if evidence.processes:
        return True
    return any(not EVENT_TYPES[event.kind].in_any_text for event in evidence.events)


def _name_paths(paths: Sequence[Path]) -> str:
    names = [name_of(path) for path in paths[:_MAX_NAMED_PATHS]]
    if len(paths) > _MAX_NAMED_PATHS:
        names.append("...")
    return ", ".join(names)
