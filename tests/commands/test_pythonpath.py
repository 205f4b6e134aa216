"""A launch script that builds on an unset PYTHONPATH gives Python the path that it does without whyhang."""

import pytest
from harness import PYTHON


@pytest.fixture(autouse=True)
def _unset(box):
    box.environment.pop("PYTHONPATH", None)


@pytest.mark.parametrize(
    "line",
    [
        pytest.param("export PYTHONPATH=src:$PYTHONPATH", marks=pytest.mark.core),
        pytest.param("export PYTHONPATH=${PYTHONPATH:-.}", marks=pytest.mark.core),
        'export PYTHONPATH="${PYTHONPATH}:src"',
        "export PYTHONPATH=src:${PYTHONPATH:-}",
        'export PYTHONPATH="${PYTHONPATH:-${PWD}/src:lib}"',
        'export PYTHONPATH=${PYTHONPATH:-"$(pwd)"}; export PYTHONPATH=src:$PYTHONPATH',
        ": ${PYTHONPATH:=src}; export PYTHONPATH",
        "export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}",
        'if [ -z "$PYTHONPATH" ]; then export PYTHONPATH=src; else export PYTHONPATH=src:$PYTHONPATH; fi',
        "# export PYTHONPATH=${PYTHONPATH:-.}",
        ". ./settings",
    ],
)
def test_the_path_is_the_same(box, line):
    box.write("settings", "export PYTHONPATH=src:$PYTHONPATH\n")
    box.write("tools/show.py", "import sys; print(sys.path); print('whyhang_boot' in sys.modules, file=sys.stderr)")
    box.write("launch.sh", f"{line}\n{PYTHON} tools/show.py\n")
    bare, watched = box.start("sh", "launch.sh").wait(), box.run("sh", "-e", "launch.sh").wait()
    assert (watched.status, watched.stdout) == (0, bare.stdout), watched.stderr
    assert "True" in watched.stderr


@pytest.mark.parametrize(("module", "is_told"), [("layers", True), ("not_installed", False)])
def test_a_default_that_cannot_be_kept_is_told_of(box, module, is_told):
    box.write("src/layers.py", "")
    box.write("tools/train.py", f"import {module}")
    run = box.run("sh", "-c", f"top=src; PYTHONPATH=${{PYTHONPATH:-$top}} {PYTHON} tools/train.py")
    assert run.status == 1
    assert ("`PYTHONPATH=src whyhang run" in run.stderr) == is_told, run.stderr
