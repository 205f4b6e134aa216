"""A job does under whyhang exactly what it does without."""

import os
import subprocess

from harness import PYTHON, WHYHANG
from never.comparing import JOBS, check_compilation_is_unchanged, check_training_is_unchanged


def test_losses_memory_and_state_are_the_same_through_an_error_and_a_capture(box):
    check_training_is_unchanged(box, PYTHON)


def test_the_same_graphs_are_compiled(box):
    check_compilation_is_unchanged(box, PYTHON)


def test_bytes_and_descriptors_pass_untouched(box):
    data = bytes(range(256)) * 1024
    (box.folder / "input").write_bytes(data)
    run = box.start("sh", "-c", f"{WHYHANG} run -- sh -c 'cat; echo extra >&5' <input >output 5>fifth")
    assert run.status == 0
    assert (box.folder / "output").read_bytes() == data
    assert (box.folder / "fifth").read_text() == "extra\n"
    assert run.stderr.count("\n") <= 1


def test_a_program_that_is_not_python_gets_its_own_variables_and_signal_dispositions(box):
    show = ["sh", "-c", "env | sort; grep -E '^Sig(Ign|Blk)' /proc/self/status; umask; ulimit -a"]
    own = {"PYTHONPATH": "/first:/second", "TORCH_FR_BUFFER_SIZE": "7", "LANG": "C"}
    bare = box.start("nohup", *show, env=own).wait()
    watched = box.start("nohup", WHYHANG, "run", "--", *show, env=own).wait()
    changed = set(bare.stdout.splitlines()) ^ set(watched.stdout.splitlines())
    assert [line for line in changed if not line.startswith(("WHYHANG_", "PYTHONPATH="))] == []
    assert "boot:/first:/second\n" in watched.stdout


def test_tqdm_and_pdb_work_on_a_terminal(box, terminal):
    script = """
        import torch, tqdm
        for _ in tqdm.trange(3, disable=None):
            loss = torch.ones(2, requires_grad=True).sum()
            loss.backward()
        breakpoint()
        print("went on with", int(loss))
    """
    terminal.run(PYTHON, box.write("debug.py", script), options=["--on-hang", "stop", "--patience", "2"])
    terminal.wait_for("(Pdb) ")
    terminal.wait_for("a person")
    terminal.type("loss = loss * 21\ncontinue\n")
    assert terminal.status() == 0
    assert "3/3" in terminal.screen
    assert "went on with 42" in terminal.screen


def test_the_users_sitecustomize_runs_once_and_is_the_one_imported(box):
    box.write("own/sitecustomize.py", "import sys\nsys.runs = getattr(sys, 'runs', 0) + 1\nANSWER = 42\n")
    program = "import sys; print(sys.runs); import sitecustomize; print(sitecustomize.ANSWER, sys.runs)"
    run = box.run(PYTHON, "-c", program, env={"PYTHONPATH": str(box.folder / "own")})
    assert (run.status, run.stdout) == (0, "1\n42 1\n"), run.stderr


def test_modules_on_the_jobs_path_do_not_replace_ours(box):
    for name in ("secrets", "click", "msgspec"):
        box.write(f"own/{name}.py", "OWN = True\n")
    run = box.run(PYTHON, "-c", "import secrets; print(secrets.OWN)", env={"PYTHONPATH": str(box.folder / "own")})
    assert (run.status, run.stdout, run.report["verdict"]) == (0, "True\n", "healthy"), run.stderr


def test_an_error_in_the_users_sitecustomize_is_still_shown(box):
    box.write("own/sitecustomize.py", "import sitecustomize_helpers\n")
    run = box.run("sh", "-c", f'PYTHONPATH="$PYTHONPATH:own" {PYTHON} -c pass')
    assert run.status == 0
    assert "No module named 'sitecustomize_helpers'" in run.stderr


def test_loader_workers_start_in_every_way(box):
    script = """
        import torch
        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                loader = torch.utils.data.DataLoader(range(6), num_workers=1, multiprocessing_context=method)
                print(method, sum(map(int, loader)))
    """
    run = box.run(PYTHON, box.write("load.py", script), options=())
    assert (run.status, run.stdout) == (0, "fork 15\nspawn 15\nforkserver 15\n"), run.stderr
    assert run.stderr.count("\n") <= 1
    assert not box.living()


def test_another_import_hook_for_torch_works_beside_ours(box):
    script = """
        import importlib.util, os, sys

        class Hook:
            busy = False

            def find_spec(self, name, path=None, target=None):
                if name == "torch" and not self.busy:
                    self.busy = True
                    print("hooked")
                    return importlib.util.find_spec(name)

        assert importlib.util.find_spec("torch")
        sys.meta_path.insert(1, Hook())
        import torch
        print(os.path.exists(f"{os.environ['WHYHANG_PROBE_DIR']}/{os.getpid()}.facts"))
    """
    run = box.run(PYTHON, box.write("hooked.py", script), options=())
    assert (run.status, run.stdout) == (0, "hooked\nTrue\n"), run.stderr


def test_a_part_of_the_probe_that_fails_becomes_a_gap(box):
    script = """
        import threading, torch

        class Unspeakable(RuntimeError):
            def __str__(self):
                raise ValueError

        class Model(torch.nn.Module):
            def forward(self):
                raise Unspeakable

        try:
            Model()()
        except Unspeakable:
            print("the job got its own error")
        torch._C._distributed_c10d._dump_fr_trace = lambda *_: 1 / 0
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        torch.distributed.barrier()
        print("and went on")
        threading.Event().wait()
    """
    run = box.run(PYTHON, box.write("odd.py", script))
    assert (run.status, run.stdout) == (124, "the job got its own error\nand went on\n"), run.stderr
    assert [gap["why"][:17] for gap in run.report["gaps"] if "part of the probe" in gap["what"]] == [
        "ZeroDivisionError"
    ]


def test_a_group_written_in_python_can_call_its_base_class(box):
    script = """
        import os, torch, torch.distributed as dist

        class Logging(dist.ProcessGroup):
            def allreduce(self, *arguments):
                print("allreduce")
                return super().allreduce(*arguments)

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group, cpu = Logging(0, 1), torch.device("cpu")
        group._register_backend(cpu, group.BackendType.GLOO, dist.group.WORLD._get_backend(cpu))
        # With no whyhang too, torch 2.13 can deadlock if such a handle is dropped as its call ends.
        reduced = group.allreduce([torch.ones(1)])
        reduced.wait()
        sent = group.broadcast([torch.ones(1)])
        sent.wait()
        os._exit(0)
    """
    run = box.run(PYTHON, box.write("job.py", script))
    assert (run.status, run.stdout) == (0, "allreduce\n"), run.stderr


def test_a_reader_that_goes_away_is_the_jobs_affair(box):
    run = box.run("yes", stdout=subprocess.PIPE)
    assert os.read(run.popen.stdout.fileno(), 2) == b"y\n"
    run.popen.stdout.close()
    assert run.status == 141


def test_time_spent_under_ctrl_z_is_not_a_stall(box, terminal):
    terminal.run(PYTHON, JOBS / "trainer.py", "done", options=["--on-hang", "stop", "--patience", "2"])
    terminal.wait_for("training")
    terminal.type("\x1a")
    terminal.wait_for("Stopped")
    terminal.type("sleep 5; (sleep 2; touch done) & fg %1\n")  # Longer than its patience.
    assert terminal.status(prompts=3) == 0
    assert "finished" in terminal.screen
    assert "HUNG" not in terminal.screen
