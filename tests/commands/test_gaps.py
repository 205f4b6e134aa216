"""The probe starts when torch has been imported, so until then it is not missing."""

import os

import pytest
from harness import PYTHON, wait_for

from whyhang.collect import procfs
from whyhang.collect.gaps import find_gaps
from whyhang.collect.observe import Observation
from whyhang.collect.probe_files import BOOT_FOLDER, BOOT_VARIABLE, FOLDER_VARIABLE
from whyhang.model.code import Frame
from whyhang.model.process import Process, Thread

TORCH = "/env/lib/python3.11/site-packages/torch"
JOB = Frame("/job/train.py", 1, "<module>")
IMPORT = Frame("<frozen importlib._bootstrap>", 241, "_call_with_frames_removed")


@pytest.mark.parametrize(
    ("stack", "is_missing"),
    [
        ((Frame(f"{TORCH}/__init__.py", 9, "<module>"), IMPORT, JOB), False),
        ((IMPORT, Frame(f"{TORCH}/nn/__init__.py", 9, "<module>")), False),
        ((Frame(f"{TORCH}/_ops.py", 9, "<genexpr>"),), False),
        ((Frame(f"{TORCH}/_tensor.py", 9, "backward"), JOB), True),
    ],
    ids=["whole import", "import cut short", "one frame left", "training"],
)
def test_a_probe_is_called_missing_only_once_it_should_have_started(tmp_path, stack, is_missing):
    environment = {FOLDER_VARIABLE: str(tmp_path), BOOT_VARIABLE: BOOT_FOLDER, "PYTHONPATH": BOOT_FOLDER}
    process = Process(pid=os.getpid(), state="alive", threads=(Thread(stack, main=True),))
    seen = Observation(process, procfs.stat(os.getpid()), environment, has_torch=True)
    assert any("did not start" in gap.why for gap in find_gaps([seen], {}, {}, launched=True)) is is_missing


def test_a_file_that_was_edited_since_the_launch_is_not_quoted(box):
    script = box.write("job.py", "import threading\nprint('waiting', flush=True)\nthreading.Event().wait()\n")
    run = box.start(PYTHON, script)
    run.wait_for_text("waiting")
    wait_for(lambda: procfs.age_s(procfs.stat(run.pid)) > 1.5, "the job to be older than a clock can be off")
    box.write("job.py", "\n\nedited()\n")
    attach = box.whyhang("attach", run.pid, "--patience", "2").wait()
    assert attach.finding["stuck_at"]["line"] == 3
    assert "edited()" not in attach.stdout
    assert f"the source of {script}" in [gap["what"] for gap in attach.report["gaps"]]
