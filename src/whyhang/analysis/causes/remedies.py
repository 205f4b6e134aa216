"""Fixes in a framework's own terms."""

from whyhang.analysis.stacks import name_of
from whyhang.model.code import Stack

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
# The packages, a function on the stack of the unmatched call (or any), the kind of mismatch (or any), the advice.
_ADVICE = (
    (_LIGHTNING, "save_checkpoint", "", "Lightning: call `trainer.save_checkpoint` on every rank; only rank 0 writes."),
    (_LIGHTNING, "log", "", "Lightning: call `self.log(..., sync_dist=True)` on every rank, or pass `rank_zero_only=True`."),
    (_LIGHTNING, "", "ran_out", "Lightning: give every rank the same number of batches, or set `limit_train_batches`."),
    (("transformers",), "evaluate", "", "Trainer: call `evaluate`, or set `control.should_evaluate`, on every process."),
    (("transformers",), "save_model", "", "Trainer: call `save_model` on every process; only the main one writes."),
    (("accelerate",), "save_state", "", "Accelerate: call `save_state` on every process, not under `is_main_process`."),
    (("accelerate",), "wait_for_everyone", "", "Accelerate: `wait_for_everyone` must run on every process."),
    (("accelerate",), "gather", "", "Accelerate: gather on every process, and keep only the printing under `is_main_process`."),
    (("accelerate",), "", "ran_out", "Accelerate: use `join_uneven_inputs`, or `set_trigger` and `check_trigger` to stop."),
    (("torchmetrics",), "compute", "", "TorchMetrics: call `compute` on every rank, or pass `sync_on_compute=False`."),
    (("torch",), "unshard", "", "FSDP: every rank must run every sharded module. Feed a dummy input, weighted by zero."),
    (("torch",), "_sync_buffers", "added", "DDP's forward broadcasts buffers: on one rank alone, call `model.module`."),
)  # fmt: skip


def framework_advice(stack: Stack, how: str) -> list[str]:
    called = {(frame.package, name) for frame in stack for name in (name_of(frame), "")}
    matching = (
        advice
        for packages, function, kind, advice in _ADVICE
        if kind in ("", how) and any((package, function) in called for package in packages)
    )
    return [*matching][:1]
