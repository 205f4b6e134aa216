"""Running the doctor as a user would."""

import contextlib
import json
import os
import subprocess
import sys
from typing import NamedTuple

DOCTOR = [sys.executable, "-m", "whyhang", "doctor"]
_INHERITED = ("NCCL_", "GLOO_", "SLURM_", "WHYHANG_", "MASTER_", "RANK", "WORLD_SIZE")


class Visit(NamedTuple):
    status: int
    output: str
    checks: dict


def environment(**settings):
    own = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
    return {**own, "CUDA_VISIBLE_DEVICES": "", **{name: str(value) for name, value in settings.items()}}


@contextlib.contextmanager
def started(command, **settings):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment(**settings), **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def finish(process, report=None):
    output = process.communicate(timeout=400)[0]
    checks = json.loads(report.read_text())["checks"] if report and report.exists() else []
    return Visit(process.returncode, output, {check["id"]: check for check in checks})


def doctor(folder, *arguments, python=sys.executable, **settings):
    report = folder / "doctor.json"
    with started([*DOCTOR, "--python", python, "--json", report, *arguments], **settings) as process:
        return finish(process, report)
