"""Records `tests/corpus/vllm` from a real vLLM. In `tests`: `python -m corpus.real_vllm PYTHON [JOB...]`.

PYTHON has vLLM 0.32 for the CPU. A job takes 4 GB and over a minute to start, so each goes through several troubles.
Only a job's last trouble may be one that never ends.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from corpus.recording import anonymous
from corpus.saved import HERE

from whyhang.model.storage import SUFFIX

JOBS = {
    "server": "http 2 idle busy rank0-polls rank1-reads_a_socket rank1-computes call-count_weights",
    "front": "http 1 handler-blocks handler-awaits scheduler-polls scheduler-admits_nothing paused",
    "raises": "http 2 call-scale_weights",
    "weights": (
        "http 2 send-renamed send-untold send-one_raises send-one_returns send-one_blocks send-wrong_path "
        "send-sends_late send-joins_late"
    ),
    "sizes": "http 2 send-wrong_size",
    "queue": "http 2 rank1-takes_from_a_queue",
    "reduces": "http 2 rank1-reduces_alone",
    "layer": "http 2 rank1-breaks_a_layer",
    "stopped": "http 2 rank1-stopped",
    "dies": "http 2 rank1-dies",
    "fails": "http 2 rank0-raises",
    "times_out": "http 2 rank1-computes",
    "script": "script 1 idle busy rank0-takes_from_a_queue",
    "inline": "inline 2 idle rank1-takes_from_a_queue",
}
"""The arguments of `job.py`. With `unprobed-` before its name, a job is started without whyhang, and attached to."""
ENDING_JOBS = ("dies", "fails", "times_out")
"""These are recorded once they have ended, and the engine gives a step 15 s."""
PATIENCE_S = 8
WHYHANG = Path(sys.executable).with_name("whyhang")


def wait_until(condition, job):
    deadline = time.monotonic() + 400
    while not condition() and job.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Recording:
    def __init__(self, python, name, folder):
        self.python = python
        self.name = name
        self.folder = folder
        self.report = folder / "report.json"
        self.is_probed = not name.startswith("unprobed-")

    def record(self):
        arguments = JOBS[self.name.removeprefix("unprobed-")].split()
        shutil.copytree(HERE.parent / "serving" / "vllm_job", self.folder, dirs_exist_ok=True)
        command = [self.python, "job.py", *arguments]
        if self.is_probed:
            options = ["--patience", str(PATIENCE_S), "--dir", "runs", "--json", self.report]
            command = [WHYHANG, "run", *options, "--", *command]
        with socket.create_server(("127.0.0.1", 0)) as silent:
            silent.setblocking(False)
            environment = os.environ | {"SILENT_PORT": str(silent.getsockname()[1])}
            if self.name in ENDING_JOBS:
                environment["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = "15"
            job = subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True)
            try:
                for trouble in arguments[2:]:
                    self._record_one(job, trouble)
                    (self.folder / "go-on").touch()
                    with contextlib.suppress(BlockingIOError):
                        silent.accept()[0].close()
            finally:
                kill_all_below(job)

    def _record_one(self, job, trouble):
        wait_until((self.folder / f"began-{trouble}").exists, job)
        began = time.time()
        runs = self.folder / "runs"
        if self.name in ENDING_JOBS:
            job.wait(120)
        elif self.is_probed and trouble not in ("idle", "busy"):
            wait_until(lambda: self._has_reported(since=began), job)
        else:
            runs = self.folder / f"attached-{trouble}"
            time.sleep(2)  # An engine spins for a second after its last message.
            subprocess.run([WHYHANG, "attach", "--patience", str(PATIENCE_S), "--dir", runs, str(job.pid)], check=False)
        (evidence,) = runs.glob(f"*/*{SUFFIX}")
        text = evidence.read_text().replace(str(Path(self.python).parents[1]), "/vllm-env")
        text = text.replace(f"file://{tempfile.gettempdir()}/vllm_dist_", "file:///job/vllm_dist_")
        case = HERE / "vllm" / f"{self.name}-{trouble}"
        case.mkdir(parents=True, exist_ok=True)
        (case / f"node0{SUFFIX}").write_text(anonymous(text, self.folder) + "\n")

    def _has_reported(self, since):
        if not self.report.exists() or self.report.stat().st_mtime < since + PATIENCE_S / 4:
            return False
        saved = [file.stat().st_mtime for file in self.folder.glob(f"runs/*/*{SUFFIX}")]
        return json.loads(self.report.read_text())["verdict"] != "healthy" and max(saved, default=0) > since


def kill_all_below(job):
    for process in [*psutil.Process(job.pid).children(recursive=True), job] if job.poll() is None else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()


if __name__ == "__main__":
    for job_name in sys.argv[2:] or [*JOBS, "unprobed-server", "unprobed-front", "unprobed-script"]:
        with tempfile.TemporaryDirectory() as temporary:
            Recording(sys.argv[1], job_name, Path(temporary)).record()
