"""whyhang leaks no secret, trusts no file, and touches no process but its job's."""

import os
import pickle
import stat

import pytest
from harness import PYTHON, WHYHANG, lines_of, marked_lines, state_of
from never.comparing import JOBS

DEADLOCK = (PYTHON, JOBS / "deadlock.py")
IMPATIENT = ("--on-hang", "stop", "--patience", "2")


def test_secrets_are_in_nothing_that_we_write(box):
    script = """
        import os, subprocess, sys, threading, torch
        os.environ["LATE_API_KEY"] = "planted" + "-late"

        def fetch(password):
            known = [os.environ["HUB_TOKEN"], os.environ["LATE_API_KEY"], sys.argv[2]]
            failed = subprocess.CalledProcessError(1, ["fetch", "--password", password + "-listed"])
            raise OSError(f"refused {known} at https://me:{password}@127.0.0.1/data?signature={password} {failed}")

        def load(local="planted" + "-local"):
            login = dict(auth=("me", b"planted-source")); threading.Event().wait()

        torch.ones(1, requires_grad=True).sum().backward()
        sys.stderr = open(os.devnull, "w")
        threading.Thread(target=fetch, args=("planted" + "-url",)).start()
        load()
    """
    secrets = {"HUB_TOKEN": "planted-variable", "NCCL_SECRET": "planted-listed", "DATABASE": "planted-unlisted"}
    arguments = ["--wandb-key", "planted-argument", "--password=planted-joined", "auth.token=planted-override"]
    files = ["--markdown", box.folder / "report.md", "--html", box.folder / "report.html"]
    run = box.run(PYTHON, box.write("job.py", script), *arguments, options=[*IMPATIENT, *files], env=secrets)
    assert (run.status, run.finding["cause"]) == (124, "lock_deadlock"), run.stderr
    assert "refused" in " ".join(run.finding["evidence"])
    written = [path for path in box.folder.rglob("*") if path.is_file() and path.name != "job.py"]
    assert len(written) >= 6
    for path in written:
        assert b"planted" not in path.read_bytes(), path
    folders = [box.runs, *(path for path in box.runs.rglob("*") if path.is_dir())]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o700}


def test_a_dump_cannot_run_code(box):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(box.folder / "sprung"),)

    (box.folder / "trace_0").write_bytes(pickle.dumps({"version": "2.4", "entries": [Trap()]}, protocol=2))
    run = box.whyhang("explain", "trace_0")
    assert run.status == 2
    assert "Traceback" not in run.stderr
    assert not (box.folder / "sprung").exists()


def test_a_log_cannot_make_us_open_a_file_or_drive_the_terminal(box):
    private = box.write("private.py", "not_for_the_report = 1\n")
    lines = [
        "Traceback (most recent call last):",
        f'  File "{private}", line 1, in main',
        "ValueError: \x1b]0;x\x07bad",
    ]
    run = box.whyhang("explain", box.write("job.log", "".join(f"[rank0]: {line}\n" for line in lines)))
    assert "private.py:1" in run.wait().stdout
    assert "not_for_the_report" not in run.stdout
    assert not {"\x1b", "\x07"} & set(run.stdout)


def test_stopping_one_job_touches_neither_another_nor_what_our_shell_had_started(box):
    healthy = box.run(PYTHON, JOBS / "trainer.py", "done")
    healthy.wait_for_text("training")
    hung = box.start("sh", "-c", 'sleep 600 & echo $!; exec "$@"', "sh", WHYHANG, "run", *IMPATIENT, "--", *DEADLOCK)
    assert (hung.status, lines_of(hung.finding)) == (124, marked_lines(DEADLOCK[1]))
    assert state_of(int(hung.stdout.split()[0])) == "S"
    (box.folder / "done").touch()
    assert (healthy.status, healthy.report["verdict"]) == (0, "healthy")
    assert healthy.report["evidence_dir"] != hung.report["evidence_dir"]


def test_a_notifier_that_starts_or_ends_during_a_scan_is_not_taken_for_the_job(box):
    script = """
        import concurrent.futures, os, subprocess
        from whyhang.collect import procfs
        from whyhang.supervise.signals import InheritedSignals
        from whyhang.supervise.tree import ProcessTree

        inherited = InheritedSignals.of_this_process()
        tree = ProcessTree(["sleep", "600"], os.environ, helpers=(), inherited_signals=inherited)
        thread = concurrent.futures.ThreadPoolExecutor(1)
        helpers = [thread.submit(subprocess.Popen, ["sleep", "600"]).result()]

        def scan(real=procfs.all_processes):
            helpers.append(thread.submit(subprocess.Popen, ["sleep", "600"]).result())
            table = real()
            helpers[0].kill(), helpers[0].wait()
            return table

        procfs.all_processes = scan
        assert [entry.pid for entry in tree.processes()] == [tree.pid]
        tree.kill(tree.living)
        print(tree.status, {helper.poll() for helper in helpers[1:]})
    """
    run = box.start(PYTHON, box.write("scan.py", script))
    assert (run.status, run.stdout) == (0, "-9 {None}\n"), run.stderr


def test_it_needs_no_root(box):
    """Root becomes an ordinary user of a namespace, without capabilities, who can still read this checkout."""
    demoted = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    if box.start(*demoted, "true").status:
        pytest.skip("this machine has no user namespaces")
    script = "import os, threading\nprint(os.geteuid())\nthreading.Event().wait()"
    run = box.start(*demoted, WHYHANG, "run", *IMPATIENT, "--", PYTHON, box.write("job.py", script))
    assert (run.status, lines_of(run.finding)) == (124, [3]), run.stderr
    assert int(run.stdout) != 0
    assert not box.living()
