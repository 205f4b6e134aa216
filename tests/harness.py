"""Starting real processes in tests, waiting for them, and leaving none behind."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "jobs"
BIN = Path(sys.executable).parent
WHYHANG = str(BIN / "whyhang")
PYTHON = sys.executable
ENVIRONMENTS = Path(os.environ.get("WHYHANG_TEST_ENVS") or Path.home() / ".cache" / "whyhang-test-envs")
DEADLINE_S = 180
# Put before a command, it runs that in a network namespace of its own, which has only loopback. It takes root.
ONLY_LOOPBACK = ("unshare", "--net", "sh", "-ec", 'PATH=$PATH:/usr/sbin ip link set lo up; exec "$@"', "sh")


def wait_for(condition, what="the condition", deadline_s=DEADLINE_S):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + deadline_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {deadline_s} s for {what() if callable(what) else what}")
        time.sleep(0.05)
    return value


def free_port():
    """It stays bound and never listens: torch's store can take it, but the kernel gives it to no other test."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def torchrun(ranks, script, *arguments):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [str(BIN / "torchrun"), "--nproc-per-node", str(ranks), *meeting, str(script), *arguments]


def from_a_shell_loop(ranks, script, *arguments):
    """A launcher that, unlike torchrun, ends no rank when another fails."""
    meeting = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} WORLD_SIZE={ranks}"
    loop = f'for rank in $(seq 0 {ranks - 1}); do RANK=$rank {meeting} "$@" & done; wait'
    return ["sh", "-c", loop, "sh", PYTHON, str(script), *arguments]


def python_of(environment):
    """The interpreter of one of the environments that tests/build-envs builds."""
    python = ENVIRONMENTS / environment / "bin" / "python"
    assert python.exists(), f"{python} is missing: run `make test-envs`"
    return str(python)


def marked_lines(script, mark="# <-"):
    return [number for number, line in enumerate(Path(script).read_text().splitlines(), 1) if mark in line]


def lines_of(finding):
    return [place["line"] for place in (finding["went_wrong_at"], finding["stuck_at"]) if place]


def state_of(pid):
    """A letter as ps shows it, or None for a process that is gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return None


class Started:
    """A process whose output goes to files."""

    def __init__(self, popen, stem):
        self.popen, self.pid, self._stem = popen, popen.pid, stem

    @property
    def stdout(self):
        return self._stem.with_suffix(".out").read_text(errors="replace")

    @property
    def stderr(self):
        return self._stem.with_suffix(".err").read_text(errors="replace")

    @property
    def report(self):
        """Empty until whyhang has written one."""
        with contextlib.suppress(FileNotFoundError):
            return json.loads(self._stem.with_suffix(".json").read_text())
        return {}

    @property
    def finding(self):
        assert self.report.get("findings"), self.stderr
        return self.report["findings"][0]

    @property
    def status(self):
        wait_for(lambda: self.popen.poll() is not None, lambda: f"the end of:\n{self.stdout}{self.stderr}")
        return self.popen.returncode

    def wait(self):
        _ = self.status
        return self

    def wait_until(self, condition, what):
        """Fails at once if the process ends first."""

        def holds():
            ended, value = self.popen.poll() is not None, condition()
            assert value or not ended, f"it ended before {what}:\n{self.stdout}{self.stderr}"
            return value

        wait_for(holds, lambda: f"{what}:\n{self.stdout}{self.stderr}")

    def wait_for_text(self, text, times=1):
        self.wait_until(lambda: (self.stdout + self.stderr).count(text) >= times, repr(text))

    def wait_for_verdict(self, verdict):
        self.wait_until(lambda: self.report.get("verdict") == verdict, f"the verdict {verdict}")


class Box:
    """A folder to work in. Whatever is started here inherits a mark, by which it is found again and ended."""

    def __init__(self, folder):
        self.folder, self._started = folder, []
        self.runs = folder / "state" / "whyhang"
        self._mark = uuid.uuid4().hex
        (folder / "tmp").mkdir(exist_ok=True)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WHYHANG_")}
        self.environment = inherited | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(folder / "state"),
            "TMPDIR": str(folder / "tmp"),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONUNBUFFERED": "1",
            "TEST_BOX": self._mark,
        }
        self.environment.pop("COLUMNS", None)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def start(self, *command, env=None, **options):
        """In a session of its own. If the command is whyhang, its JSON report becomes `report`."""
        stem = self.folder / f"process{len(self._started)}"
        environment = self.environment | {"WHYHANG_JSON": str(stem.with_suffix(".json"))} | (env or {})
        with stem.with_suffix(".out").open("wb") as out, stem.with_suffix(".err").open("wb") as err:
            settings = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": self.folder} | options
            popen = subprocess.Popen([*map(str, command)], env=environment, start_new_session=True, **settings)
        self._started.append(popen)
        return Started(popen, stem)

    def whyhang(self, *arguments, **options):
        return self.start(WHYHANG, *arguments, **options)

    def run(self, *command, options=("--on-hang", "stop", "--patience", "4"), **settings):
        """`whyhang run`, started and not yet waited for."""
        return self.whyhang("run", *options, "--", *command, **settings)

    def living(self):
        mark, found = f"TEST_BOX={self._mark}".encode(), []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (entry / "environ").read_bytes().split(b"\0"):
                    found.append(int(entry.name))
        return found

    def close(self):
        def kill_them():
            pids = self.living()
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        wait_for(kill_them, "the test's processes to end")
        for popen in self._started:
            popen.kill()
            popen.wait()
