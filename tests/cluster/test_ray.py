"""A real Ray cluster, in a network namespace that has only a loopback."""

import secrets
from pathlib import Path

from cluster.beds import Lan, Machine
from cluster.nodes import TRAINING, answer
from harness import marked_lines, python_of

JOB = TRAINING.with_name("ray_training.py")


def test_the_tests_ray_cannot_be_imported_where_a_route_leads_elsewhere(box):
    refused = Lan(box).head.start(python_of("frameworks"), "-c", "import ray")
    assert refused.status == 1
    assert "nothing but loopback" in refused.stderr


def test_attach_names_the_worker_that_holds_up_a_ray_train_job(box):
    python = Path(python_of("frameworks"))
    ray, whyhang = python.with_name("ray"), python.with_name("whyhang")
    box.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/dev/shm", "RAY_memory_monitor_refresh_ms": "0"}
    box.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    head = Machine(box, "localhost")
    head.ask("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")  # The paths of Ray's sockets must be short.
    alone = head.start(whyhang, "attach", "--ray")
    assert alone.status == 2
    assert "no running Ray cluster" in alone.stderr
    options = ("--num-cpus=2", "--object-store-memory=100000000", "--include-dashboard=false", "--block")
    head.start(ray, "start", "--head", "--node-ip-address=127.0.0.1", *options).wait_for_text("Ray runtime started")
    job = head.start(python, JOB, box.folder)
    job.wait_until((box.folder / "stuck").exists, "the hang")
    attached = head.start(whyhang, "attach", "--ray", "--patience", "4")
    assert attached.status == 1, attached.stdout + attached.stderr
    assert answer(attached.report)[2:] == ([1], marked_lines(JOB)[0])
    assert attached.finding["waiting_ranks"] == [0]
    box.write("go", "")
    assert job.status == 0


def test_an_actors_error_is_read_from_the_drivers_log(box):
    python = python_of("frameworks")
    box.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/dev/shm", "RAY_memory_monitor_refresh_ms": "0"}
    box.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    head = Machine(box, "localhost")
    head.ask("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
    script = JOB.with_name("ray_failing_actor.py")
    job = head.start(python, script)
    assert job.status == 1
    explained = box.whyhang("explain", box.write("job.log", job.stderr))
    explained.wait()
    assert (explained.report["verdict"], explained.finding["cause"]) == ("failed", "rank_died"), job.stderr
    assert "KeyError: 'reward'" in explained.finding["summary"]
    assert explained.finding["went_wrong_at"]["line"] == marked_lines(script)[0]
