"""Where this command has hung before. Each run's folder keeps its own mark, so deleting the folder forgets it."""

import contextlib
import json
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from whyhang.cluster.identity import lasting_part
from whyhang.collect import procfs
from whyhang.collect.deadline import Task, within
from whyhang.model import Diagnosis, Evidence, Record
from whyhang.model.quantities import some
from whyhang.model.storage import write_atomically
from whyhang.supervise.runs import RunFolder

_DEADLINE_S = 3.0
_MAX_MARKS = 2000
_MAX_LISTED = 3


class HangRecord(Record, frozen=True):
    """Of one hang."""

    cause: str
    file: str | None = None
    line: int | None = None
    step: int | None = None
    calls: int | None = None
    """For a job without optimizer steps, how many batches or collectives it had come to."""
    launch: str = ""
    time: float = 0.0

    @property
    def hotspot(self) -> object:
        """Equal for the same hang."""
        return self.cause, self.file, self.line, self.step, self.calls

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "no known line"

    @property
    def when(self) -> str:
        return f"step {self.step or 0:,}"


def hang_record_of(evidence: Evidence, diagnosis: Diagnosis) -> HangRecord:
    best = diagnosis.findings[0]
    at = best.went_wrong_at or best.stuck_at
    counts = [log.issued or 0 for p in evidence.processes if p.history for log in p.history.groups]
    calls = max([0, *counts, *(process.batches or 0 for process in evidence.processes)])
    launch = min([evidence.node or "", *(evidence.peers or ())])
    file, line = (at.file, at.line) if at else (None, None)
    return HangRecord(best.cause, file, line, diagnosis.step, None if diagnosis.step else calls, launch, time.time())


class HangHistory:
    def __init__(self, folder: RunFolder, command: Sequence[str]) -> None:
        named = json.dumps([procfs.link("/proc/self/cwd"), *lasting_part(command)]).encode()
        self._suffix = f".{zlib.crc32(named):08x}{zlib.adler32(named):08x}.hang"
        self._folder = folder
        self._recalled: Task[dict[str, HangRecord]] | None = None
        self._kept: Path | None = None

    def notes(self, mark: HangRecord, peers: Sequence[str]) -> tuple[str, ...]:
        asked, self._recalled = self._recalled, self._recalled or Task(self._recall)
        try:
            marks = self._recalled.result(0 if asked else _DEADLINE_S)
        except OSError:
            return ()
        earlier = {m.launch: m for node, m in marks.items() if node != self._folder.node and node not in peers}
        return _compared(mark, sorted(earlier.values(), key=lambda other: -other.time))

    def keep(self, mark: HangRecord | None) -> None:
        """None forgets a hang that was retracted."""
        path = self._folder.path / f"{self._folder.node}{self._suffix}"
        kept, self._kept = self._kept, path if mark else None
        with contextlib.suppress(OSError):
            if mark:
                within(_DEADLINE_S, lambda: write_atomically(path, msgspec.json.encode(mark)))
            elif kept:
                within(_DEADLINE_S, kept.unlink)

    def _recall(self) -> dict[str, HangRecord]:
        marks = {}
        for path in sorted(self._folder.path.parent.glob(f"*/*{self._suffix}"))[-_MAX_MARKS:]:
            with contextlib.suppress(OSError, msgspec.MsgspecError), path.open("rb") as stream:
                marks[path.name.removesuffix(self._suffix)] = msgspec.json.decode(stream.read(1 << 14), type=HangRecord)
        return marks


def _compared(mark: HangRecord, earlier: list[HangRecord]) -> tuple[str, ...]:
    if same := [other for other in earlier if other.hotspot == mark.hotspot]:
        where = "at the same " + (f"step and line ({mark.when}, {mark.place})" if mark.step else f"line ({mark.place})")
        return (f"This command hung {where} {_times(len(same))} before. That points to the code or the data.",)
    if not earlier:
        return ()
    places = some((f"{other.when} ({other.place})" if other.step else other.place for other in earlier), _MAX_LISTED)
    if mark.file and all((other.file, other.line) == (mark.file, mark.line) for other in earlier):
        reading = "The line is the same and the step is not: look for a race, shuffled data or the machine."
    else:
        reading = "If the code has not changed, hangs at different places point to a race, the machine or the network."
    return (f"This command hung {_times(len(earlier))} before, at {places}. {reading}",)


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
