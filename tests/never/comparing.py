"""Running a job with and without whyhang."""

from pathlib import Path

from whyhang.probe import frame_locals

JOBS = Path(__file__).parent / "jobs"


def same_output(box, python, script):
    """Returns what the job printed, which must be the same either way."""
    bare = box.start(python, JOBS / script)
    assert bare.status == 0, bare.stderr
    watched = box.run(python, JOBS / script, options=())
    assert watched.status == 0, watched.stderr
    assert watched.stdout == bare.stdout
    assert watched.report["verdict"] == "healthy"
    return bare.stdout


def check_training_is_unchanged(box, python):
    output = same_output(box, python, "fingerprint.py")
    assert output.count("loss 0x") == 9
    for line in ("caught RuntimeError", "freed after the error: True", "freed after a capture: True", "cuda False"):
        assert line in output


def check_compilation_is_unchanged(box, python):
    output = same_output(box, python, "compiled.py")
    assert "fullgraph graphs [6]" in output


def check_frames_are_unchanged(box, python):
    run = box.start(python, JOBS / "kept_variables.py", frame_locals.__file__)
    assert (run.status, run.stdout.split()) == (0, ["True"] * 5), run.stderr
