"""Logs, and whatever else people paste about a job, as evidence. docs/logs.md says how to add a format."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from whyhang.model import Evidence, Gap, InputError
from whyhang.readers.logs import (
    c10d,
    engines,
    host,
    last_words,
    launchers,
    nccl,
    nccl2,
    ras_reports,
    stack_dumps,
    tracebacks,
    training,
    watchdog,
)
from whyhang.readers.logs.assemble import assemble
from whyhang.readers.logs.keeping import LogMatches
from whyhang.readers.logs.lines import LineOrigin
from whyhang.readers.logs.parser import LogParser
from whyhang.readers.logs.scan import Scanner
from whyhang.readers.logs.sources import NotALog, list_files, name_of, read_blocks

__all__ = ["read_logs"]

PARSERS: tuple[type[LogParser], ...] = (
    watchdog.Watchdog,
    nccl2.Nccl2Watchdog,
    c10d.Gloo,
    c10d.Store,
    c10d.Reports,
    nccl.Nccl,
    ras_reports.Ras,
    launchers.Launchers,
    engines.Engines,
    tracebacks.Tracebacks,
    last_words.LastWords,
    stack_dumps.StackDumps,
    training.Progress,
    training.Complaints,
    host.Kernel,
    host.Inventory,
)
_RANK_IN_NAME = re.compile(r"(?<!local.)(?<!node.)(?<![a-z])rank[-_]?(\d{1,6})(?:\.[a-z]+)*$", re.ASCII)
_MAX_GAPS = 5


def read_logs(
    paths: Sequence[Path],
    progress: Callable[[int], None] | None = None,
    tap: Callable[[Iterator[bytes]], Iterator[bytes]] = iter,
) -> Evidence:
    """Files, gzip files, folders, or `-` for standard input. `progress` gets the bytes read since its last call."""
    parsers = [parser() for parser in PARSERS]
    scanner, log_matches = Scanner(parsers), LogMatches()
    files, passed_over = list_files(paths), []
    for path in files:
        named = _RANK_IN_NAME.search(path.name)
        try:
            blocks = tap(read_blocks(path, progress))
            log_matches.add(scanner.scan(blocks, LineOrigin(name_of(path), named and int(named[1]))))
        except NotALog as error:
            passed_over.append(str(error))
    for parser in parsers:
        log_matches.add(parser.finish())
    evidence = assemble(log_matches)
    for parser in parsers:
        evidence = parser.amend(evidence)
    names = ", ".join(name_of(path) for path in paths[:3]) + ", ..." * (len(paths) > 3)
    if len(passed_over) == len(files):
        raise InputError(passed_over[0] if len(files) == 1 else f"There is no log in {names}: no file there has text.")
    if not evidence.processes and all(event.kind in ("end", "done") for event in evidence.events):
        raise InputError(
            f"Nothing in {names} is recognised as output of PyTorch, NCCL, a launcher, a stack dump or the kernel;"
            " pass the job's stderr and stdout, or use `whyhang attach` while it hangs."
        )
    return replace(evidence, gaps=(*evidence.gaps, *(Gap("a file", why) for why in passed_over[:_MAX_GAPS])))
