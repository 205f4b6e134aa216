"""A report points at the user's line, names the framework's call, and gives the fix in the framework's terms."""

import pytest
from harness import PYTHON, python_of, torchrun
from stacks.checking import JOBS, check_hang, check_healthy, lines_marked_for, words_of

MISMATCH, UNEVEN = "collective_mismatch", "uneven_work"


@pytest.mark.parametrize(
    ("job", "cause", "culprit", "call", "advice"),
    [
        ("lightning lone_checkpoint ddp", MISMATCH, 0, "save_checkpoint", "Lightning: call `trainer.save_checkpoint`"),
        ("lightning lone_log ddp_fork", MISMATCH, 0, "compute", "rank_zero_only=True"),
        ("lightning short_stream ddp_fork", UNEVEN, 1, "on_epoch_end", "limit_train_batches"),
        ("accelerate lone_gather", MISMATCH, 0, "gather_for_metrics", "Accelerate: gather on every process"),
        ("accelerate early_stop", UNEVEN, 2, "wait_for_everyone", "set_trigger"),
        ("trainer should_evaluate", MISMATCH, 0, "evaluate", "control.should_evaluate"),
        ("trainer should_log", MISMATCH, 0, "nested_gather", "control.should_log"),
        ("trainer should_training_stop", UNEVEN, 0, "training_step", "control.should_training_stop"),
        ("fsdp skipped_head", MISMATCH, 1, "unshard", "every rank must run every sharded module"),
        ("fsdp lone_weights", MISMATCH, 0, "full_tensor", "gathering sharded weights"),
        ("fsdp lone_checkpoint", MISMATCH, 0, "save", "torch.distributed.checkpoint.save"),
    ],
)
def test_the_hang_is_named_in_the_frameworks_terms(box, job, cause, culprit, call, advice):
    framework, name, *rest = job.split()
    script = JOBS / f"with_{framework}.py"
    run = box.run(python_of("frameworks"), script, name, *rest)
    # A process that Lightning has forked has none of the user's lines on its stack, outside their hooks.
    check_hang(box, run, cause, [culprit], None if rest == ["ddp_fork"] else lines_marked_for(script, name))
    assert call in " ".join(run.finding["evidence"]), run.stderr
    assert advice in " ".join(run.finding["next_steps"]), run.stderr


@pytest.mark.parametrize(
    "job", ["lightning lone_log ddp_fork", "accelerate early_stop", "trainer should_evaluate", "fsdp lone_checkpoint"]
)
def test_its_twin_is_left_alone(box, job):
    framework, *rest = job.split()
    check_healthy(box.run(python_of("frameworks"), JOBS / f"with_{framework}.py", *rest, "healthy"))


def under_torchrun(job):
    script, *arguments = job.split()
    python = python_of("frameworks") if script == "deepspeed" else PYTHON
    return python, "-m", "torch.distributed.run", *torchrun(2, JOBS / f"with_{script}.py", *arguments)[1:]


@pytest.mark.parametrize(
    ("job", "cause", "culprit", "doing", "advice"),
    [
        ("deepspeed skipped_module", MISMATCH, 1, "ZeRO-3 gathers each module's weights", "set_z3_leaf_modules"),
        ("deepspeed lone_checkpoint", MISMATCH, 0, "synchronises all ranks", "call `save_checkpoint` on every rank"),
        ("deepspeed skipped_step", MISMATCH, 1, "Rank 1 skipped a barrier", "if not torch.isfinite(loss):"),
        ("stages lone_eval", "group_cycle", 1, "from stage to stage", "`eval` on every stage"),
        ("stages lone_save", MISMATCH, 1, "`async_save` has a thread", "Call `async_save` on every rank"),
    ],
)
def test_the_report_says_what_the_framework_was_doing(box, job, cause, culprit, doing, advice):
    script, name = job.split()
    run = box.run(*under_torchrun(job))
    check_hang(box, run, cause, [culprit], lines_marked_for(JOBS / f"with_{script}.py", name))
    assert doing in run.finding["summary"] and advice in words_of(run), run.stderr


@pytest.mark.parametrize("job", ["deepspeed skipped_module", "stages lone_eval", "stages lone_save"])
def test_the_same_calls_on_every_rank_are_left_alone(box, job):
    check_healthy(box.run(*under_torchrun(job), "healthy"))
