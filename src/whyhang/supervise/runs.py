"""The folders of saved runs. The disk may be full or may hang, which costs evidence and nothing else."""

import contextlib
import os
import re
import secrets
import socket
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from whyhang.collect.deadline import Task
from whyhang.model import Evidence, InputError
from whyhang.model.storage import MAGIC, SUFFIX, save, write_atomically
from whyhang.model.text import as_bytes
from whyhang.report.errors import error_files

KEEP_HEALTHY = 20
_DEADLINE_S = 10.0
_HEALTHY = ".healthy"
_OUR_FILE = re.compile(
    r"(?P<node>[\w.-]*-\d+-[0-9a-f]{4})\.(?:evidence\.json|healthy|beat|capture|pace|[0-9a-f]{16}\.hang)"
    r"|(?:rank|process)-\d+\.errors\.txt"
)
"""Everything that supervisors leave in the folder of a healthy run."""


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunFolder:
    """Made when there is first something to save. Each supervisor writes only files of its own."""

    def __init__(self, root: Path, name: str) -> None:
        self.path = Path(os.path.abspath(root), name)
        # Containers may share both a host name and a pid.
        self.node = f"{re.sub(r'[^A-Za-z0-9.-]', '_', socket.gethostname())}-{os.getpid()}-{secrets.token_hex(2)}"
        self.prunes = True
        self._writing: Task[None] | None = None

    def share(self, name: str, prunes: bool) -> None:
        """The job has turned out to span nodes. One of them is enough to clear away old runs."""
        self.path, self.prunes = self.path.with_name(name), prunes

    def save(self, evidence: Evidence, healthy: bool = False, dumps: Mapping[str, bytes] = {}) -> str | None:
        """Returns why it could not."""
        if self._writing and not self._writing.done:
            return "the folder does not answer"
        self._writing = Task(lambda: self._write(evidence, healthy, dumps))
        try:
            self._writing.result(_DEADLINE_S)
        except OSError as error:
            return error.strerror
        return None

    def make(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)

    def _write(self, evidence: Evidence, healthy: bool, dumps: Mapping[str, bytes]) -> None:
        self.make()
        save(evidence, self.path / f"{self.node}{SUFFIX}")
        for name, text in error_files(evidence).items():
            write_atomically(self.path / name, as_bytes(text))
        for name, data in dumps.items():
            (self.path / "dumps").mkdir(mode=0o700, exist_ok=True)
            write_atomically(self.path / "dumps" / name, data)
        if healthy:
            (self.path / f"{self.node}{_HEALTHY}").touch()
        if healthy and self.prunes:
            _prune(self.path.parent)


def _prune(root: Path) -> None:
    """Only runs that ended well on every node, and only if nobody has put anything else there."""
    healthy = []
    for folder in {marker.parent for marker in root.glob(f"*/*{_HEALTHY}")}:
        with contextlib.suppress(OSError):
            files = list(folder.iterdir())
            if not folder.is_symlink() and _are_of_a_healthy_run(files):
                healthy.append((folder.stat().st_mtime, folder, files))
    for _, folder, files in sorted(healthy, key=lambda run: run[0])[:-KEEP_HEALTHY]:
        with contextlib.suppress(OSError):
            for file in files:
                file.unlink()
            folder.rmdir()


def _are_of_a_healthy_run(files: Sequence[Path]) -> bool:
    """Each has a name that we give, and each node that is named has left its mark and real evidence."""
    names = [_OUR_FILE.fullmatch(file.name) for file in files]
    if not all(names) or not all(stat.S_ISREG(file.lstat().st_mode) for file in files):
        return False
    nodes = {name["node"] for name in names if name and name["node"]}
    return bool(nodes) and all(_has_ended_well(files[0].parent, node) for node in nodes)


def _has_ended_well(folder: Path, node: str) -> bool:
    with (folder / f"{node}{SUFFIX}").open("rb") as evidence:
        return evidence.read(len(MAGIC)) == MAGIC and (folder / f"{node}{_HEALTHY}").exists()


def saved_runs(root: Path) -> list[Path]:
    """The latest first."""
    times: dict[Path, float] = {}
    with contextlib.suppress(OSError):
        for file in root.glob(f"*/*{SUFFIX}"):
            with contextlib.suppress(OSError):
                times[file.parent] = max(times.get(file.parent, 0), file.stat().st_mtime)
    return sorted(times, key=times.__getitem__, reverse=True)


def latest_run(root: Path) -> Path:
    if runs := saved_runs(root):
        return runs[0]
    raise InputError(f"There is no saved run in {root}: name a log, a dump or a folder, or use `whyhang run` first.")
