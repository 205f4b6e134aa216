"""Installed on its own, as pipx does it: no torch beside it, and only `whyhang` on PATH."""

import shutil
import subprocess

import pytest
from harness import JOBS, PYTHON, ROOT


def call(*command, **options):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True, **options).stdout


def wheel(folder):
    call(PYTHON, "-m", "build", "--wheel", "--outdir", folder / "dist", ROOT)
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    copy = folder / "repository"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        call("git", *command, cwd=copy)
    return f"git+file://{copy}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_diagnoses_a_job_of_another_environment(box, source):
    own, on_path = box.folder / "venv", box.folder / "bin"
    call(PYTHON, "-m", "venv", own)
    call(own / "bin" / "pip", "install", source(box.folder))
    assert "torch" not in call(own / "bin" / "pip", "list")
    on_path.mkdir()
    (on_path / "whyhang").symlink_to(own / "bin" / "whyhang")
    options = ["--on-hang", "stop", "--html", "report.html"]
    run = box.start("whyhang", "run", *options, "--", PYTHON, JOBS / "forked_lock.py", env={"PATH": str(on_path)})
    assert run.status == 124, run.stderr
    assert run.finding["went_wrong_at"]["function"] == "__getitem__"  # Only py-spy sees inside a loader worker.
    assert "__getitem__" in (box.folder / "report.html").read_text()
