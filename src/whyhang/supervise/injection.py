"""The job's environment, and the local folder through which its probes report."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from whyhang.collect import procfs
from whyhang.collect.probe_files import (
    BOOT_FOLDER,
    BOOT_VARIABLE,
    FOLDER_VARIABLE,
    HOME_VARIABLE,
    SUPERVISOR_VARIABLE,
    ProbeFolder,
    home_of,
)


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


def job_environment(probes: ProbeFolder) -> dict[str, str]:
    environment = dict(os.environ)
    if (given := procfs.environment(os.getpid())) and "LC_CTYPE" not in given:
        environment.pop("LC_CTYPE", None)  # Python set it for itself.
    return environment | {
        "PYTHONPATH": os.pathsep.join(filter(None, [BOOT_FOLDER, environment.get("PYTHONPATH")])),
        BOOT_VARIABLE: BOOT_FOLDER,
        FOLDER_VARIABLE: str(probes.path),
        HOME_VARIABLE: home_of(os.getpid()),
        SUPERVISOR_VARIABLE: str(os.getpid()),
    }
