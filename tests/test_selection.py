"""`make test` has the live jobs that it promises."""

import subprocess
import typing

from harness import PYTHON, ROOT

from whyhang.model import Cause

# Prints the cause of each test that the default options select in the given folders.
LIST_CAUSES = """
import sys, pytest

class Lister:
    def pytest_collection_finish(self, session):
        for item in session.items:
            for mark in item.iter_markers("core"):
                print("cause:", mark.kwargs.get("cause"))

sys.exit(pytest.main(["--collect-only", "-qq", *sys.argv[1:]], plugins=[Lister()]))
"""


def test_each_cause_has_a_live_job_in_make_test():
    command = [PYTHON, "-c", LIST_CAUSES, "tests/causes", "tests/nccl"]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=180)
    assert listed.returncode == 0, listed.stdout + listed.stderr
    covered = {line.removeprefix("cause: ") for line in listed.stdout.splitlines()}
    assert set(typing.get_args(Cause)) - covered == {"unknown"}
