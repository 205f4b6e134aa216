"""The CUDA build of torch, with its own NCCL process group, under `whyhang run` on the stand-in for GPUs."""

import pytest
from harness import lines_of, marked_lines
from nccl.standin import HANGS, HEALTHY, Job, run

VERSIONS = ("2.14", "2.16")
"""The last with the old NCCL backend, and the latest with nccl2."""
NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0"}
CORE = {("dense_detector", "2.14"), ("fused_kernel", "2.14"), ("periodic_eval", "2.14")}
"""Part of `make test`, which builds only the Makefile's STANDIN_ENV."""


def on_each_version(jobs, *also):
    pairs = [*((name, version) for name in jobs for version in VERSIONS), *also]
    cases = [pytest.param(*pair, marks=[pytest.mark.core] if pair in CORE else []) for pair in pairs]
    return pytest.mark.parametrize(("name", "version"), cases)


def text_of(finding):
    return " ".join([finding["summary"], *finding["evidence"], *finding["next_steps"]])


@on_each_version(HANGS, ("dense_detector", "2.15"), ("ring_attention", "2.15"), ("fused_kernel", "2.15"))
def test_a_hang_is_explained(box, name, version):
    job = HANGS[name]
    started = run(box, job, version)
    assert started.status == 124, started.stderr
    finding = started.finding
    marked = marked_lines(job.script)
    assert (finding["cause"], finding["culprit_ranks"]) == (job.cause, list(job.culprits)), started.stderr
    assert not marked or set(marked) & set(lines_of(finding)), started.stderr
    assert job.says in text_of(finding), started.stderr
    if name == "experts_fsdp":  # Its hosts run on for several steps.
        assert started.report["step"] == 12, started.stderr


@on_each_version(HEALTHY)
def test_a_healthy_job_is_left_alone(box, name, version):
    needs_lazy = (name, version) == ("pipeline_prefetch", "2.16")  # See the next test.
    started = run(box, HEALTHY[name], version, DIST_BACKEND="nccl-lazy" if needs_lazy else "nccl")
    assert (started.status, started.report["verdict"]) == (0, "healthy"), started.stderr
    assert "HUNG" not in started.stderr


def test_on_nccl2_a_receive_that_is_posted_early_holds_back_a_send(box):
    """The job hangs there without whyhang too."""
    started = run(box, HEALTHY["pipeline_prefetch"], "2.16")
    assert (started.status, started.finding["cause"]) == (124, "group_cycle"), started.stderr
    assert "Rank 0 has issued the send that a peer waits for" in text_of(started.finding), started.stderr
    assert "nccl-lazy" in started.finding["next_steps"][0]


@pytest.mark.parametrize("name", ["supernet_search", "skipped_scalars", "translation_oom", "retrieval_eval"])
def test_without_a_recorder_the_culprit_is_still_named(box, name):
    job = HANGS[name]
    started = run(box, job, "2.14", **NO_RECORDER)
    assert started.status == 124, started.stderr
    assert (started.finding["cause"], started.finding["culprit_ranks"]) == (job.cause, list(job.culprits))
    assert set(marked_lines(job.script)) & set(lines_of(started.finding)), started.stderr


def test_without_a_recorder_a_rank_that_computes_is_only_slow(box):
    started = run(box, HEALTHY["periodic_eval"], "2.14", **NO_RECORDER)
    assert (started.status, started.report["verdict"]) == (0, "healthy"), started.stderr


@pytest.mark.parametrize("version", VERSIONS)
def test_a_job_that_dies_of_its_watchdog_was_hung(box, version):
    settings = {"DIST_TIMEOUT_S": "20", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000"}
    started = run(box, HANGS["dense_detector"], version, options=(), **settings)
    assert started.status not in (0, 124), started.stderr
    assert (started.report["verdict"], started.finding["culprit_ranks"]) == ("hung", [1]), started.stderr
    (dumps,) = box.runs.glob("*/dumps")
    assert box.whyhang("explain", dumps).wait().finding["culprit_ranks"] == [1]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_host_that_lets_its_queue_run_dry_is_a_straggler(box, version):
    job = Job("late_host", 2)
    started = run(box, job, version, options=())
    started.wait_for_text("holds the others up")
    (box.folder / "stop").touch()
    assert started.status == 0, started.stderr
    (straggler,) = started.report["stragglers"]
    assert (straggler["ranks"], [straggler["at"]["line"]]) == ([1], marked_lines(job.script))


@pytest.mark.parametrize(("version", "settings"), [("2.14", {}), ("2.14", NO_RECORDER), ("2.16", {})])
def test_a_host_that_is_late_behind_its_gpus_work_is_none(box, version, settings):
    """The GPUs' utilisation shows that, with a recorder or without."""
    started = run(box, Job("late_host", 2, arguments=("hidden",)), version, options=(), **settings)
    assert (started.status, started.report["stragglers"]) == (0, []), started.stderr
    assert started.report["gaps"] == [], started.stderr
