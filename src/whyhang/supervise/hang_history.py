"""Where this command has hung before. Each run's folder keeps its own record, so deleting the folder forgets it."""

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
from whyhang.model.debugging import suppressed
from whyhang.model.quantities import some
from whyhang.model.storage import write_atomically
from whyhang.supervise.runs import RunFolder

_DEADLINE_S = 3.0
"""How long the folder has to answer. A report does not wait longer for its history."""
_MAX_RECORDS = 2000
"""How many records are read. Each node of a launch leaves one."""
_MAX_RECORD_BYTES = 1 << 14
_MAX_LISTED = 3
"""How many earlier hangs a note names."""


class HangRecord(Record, frozen=True):
    """Where and when a job hung."""

    cause: str
    file: str | None = None
    line: int | None = None
    step: int | None = None
    calls: int | None = None
    """How many batches or collectives the job had come to, if it has no optimizer steps."""
    launch: str = ""
    """A name that all the nodes of one launch agree on."""
    time: float = 0.0

    @property
    def key(self) -> object:
        """A value that is equal for two occurrences of the same hang."""
        return self.cause, self.file, self.line, self.step, self.calls

    @property
    def where(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else "no known line"

    @property
    def when(self) -> str:
        return f"step {self.step or 0:,}"


def hang_record_of(evidence: Evidence, diagnosis: Diagnosis) -> HangRecord:
    finding = diagnosis.findings[0]
    location = finding.went_wrong_at or finding.stuck_at
    return HangRecord(
        cause=finding.cause,
        file=location.file if location else None,
        line=location.line if location else None,
        step=diagnosis.step,
        calls=None if diagnosis.step else _most_calls(evidence),
        launch=min([evidence.node or "", *(evidence.peers or ())]),
        time=time.time(),
    )


def _most_calls(evidence: Evidence) -> int:
    """Return the highest count of batches, or of one group's collectives, in any process."""
    counts = [0]
    for process in evidence.processes:
        counts.append(process.batches or 0)
        if process.history:
            counts.extend(group.issued or 0 for group in process.history.groups)
    return max(counts)


class HangHistory:
    """The hangs of one command in one working directory, as the folders of earlier runs record them."""

    def __init__(self, folder: RunFolder, command: Sequence[str]) -> None:
        identity = json.dumps([procfs.link("/proc/self/cwd"), *lasting_part(command)]).encode()
        self._suffix = f".{zlib.crc32(identity):08x}{zlib.adler32(identity):08x}.hang"
        self._folder = folder
        self._loading: Task[dict[str, HangRecord]] | None = None
        self._saved_at: Path | None = None

    def notes(self, hang: HangRecord, peers: Sequence[str]) -> tuple[str, ...]:
        """Return what a report should say about earlier hangs. Only the first call waits for the folder."""
        deadline_s = 0.0
        if self._loading is None:
            self._loading = Task(self._load)
            deadline_s = _DEADLINE_S
        try:
            by_node = self._loading.result(deadline_s)
        except OSError:
            return ()
        by_launch = {}
        for node, record in by_node.items():
            if node != self._folder.node and node not in peers:
                by_launch[record.launch] = record
        latest_first = sorted(by_launch.values(), key=lambda record: -record.time)
        if not latest_first:
            return ()
        return (_compare(hang, latest_first),)

    def save(self, hang: HangRecord) -> None:
        path = self._folder.path / f"{self._folder.node}{self._suffix}"
        self._saved_at = path
        with suppressed(OSError):
            within(_DEADLINE_S, lambda: write_atomically(path, msgspec.json.encode(hang)))

    def forget(self) -> None:
        """Remove the record of a hang that was retracted, if there is one."""
        path = self._saved_at
        self._saved_at = None
        if path:
            with suppressed(OSError):
                within(_DEADLINE_S, path.unlink)

    def _load(self) -> dict[str, HangRecord]:
        """Return this command's records, by the node that saved each."""
        by_node = {}
        paths = sorted(self._folder.path.parent.glob(f"*/*{self._suffix}"))
        for path in paths[-_MAX_RECORDS:]:
            node = path.name.removesuffix(self._suffix)
            with suppressed(OSError, msgspec.MsgspecError), path.open("rb") as stream:
                by_node[node] = msgspec.json.decode(stream.read(_MAX_RECORD_BYTES), type=HangRecord)
        return by_node


def _compare(hang: HangRecord, earlier: list[HangRecord]) -> str:
    """Return a note on what the earlier hangs say about this one."""
    same = [other for other in earlier if other.key == hang.key]
    if same:
        what = f"step and line ({hang.when}, {hang.where})" if hang.step else f"line ({hang.where})"
        return f"This command hung at the same {what} {_times(len(same))} before. That points to the code or the data."
    described = [f"{other.when} ({other.where})" if other.step else other.where for other in earlier]
    if hang.file and all(other.file == hang.file and other.line == hang.line for other in earlier):
        meaning = "The line is the same and the step is not: look for a race, shuffled data or the machine."
    else:
        meaning = "If the code has not changed, hangs at different places point to a race, the machine or the network."
    return f"This command hung {_times(len(earlier))} before, at {some(described, _MAX_LISTED)}. {meaning}"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
