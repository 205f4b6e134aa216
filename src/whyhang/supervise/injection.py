"""The job's environment, and the local folder through which its probes report."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from whyhang.collect import probe_files, procfs
from whyhang.collect.probe_files import ProbeFolder
from whyhang.supervise.pythonpath import with_the_probe


@contextlib.contextmanager
def probe_folder() -> Iterator[ProbeFolder]:
    """If none can be made, the folder does not exist, and the job runs without the probe."""
    try:
        folder = ProbeFolder(Path(tempfile.mkdtemp(prefix="whyhang-")).absolute())
    except OSError:
        yield ProbeFolder(Path(os.devnull, "whyhang"))
        return
    try:
        folder.prepare()
        yield folder
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)


def job_environment(probes: ProbeFolder, command: Sequence[str]) -> dict[str, str]:
    environment = dict(os.environ)
    if (given := procfs.environment(os.getpid())) and "LC_CTYPE" not in given:
        environment.pop("LC_CTYPE", None)  # Python set it for itself.
    return with_the_probe(environment, command) | {
        probe_files.BOOT_VARIABLE: probe_files.BOOT_FOLDER,
        probe_files.FOLDER_VARIABLE: str(probes.path),
        probe_files.HOME_VARIABLE: probe_files.home_of(os.getpid()),
        probe_files.SUPERVISOR_VARIABLE: str(os.getpid()),
    }
