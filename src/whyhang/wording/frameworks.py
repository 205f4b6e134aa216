"""Fixes in a framework's own terms."""

import itertools

from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import name_of
from whyhang.model import Stack

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_TRAINER, _ACCELERATE, _TORCH = ("transformers",), ("accelerate",), ("torch",)
# The packages, functions of which one is on the unmatched call's stack (or any), the kind of mismatch (or any), and
# the advice. The first row that fits is given.
_ADVICE = (
    (_LIGHTNING, "save_checkpoint", "", "Lightning: call `trainer.save_checkpoint` on every rank; only rank 0 writes."),
    (_LIGHTNING, "save", "", "Fabric: call `fabric.save` on every rank; only rank 0 writes."),
    (("torchmetrics",), "sync", "", "TorchMetrics: call `compute` on every rank, or pass `sync_on_compute=False`."),
    (_LIGHTNING, "log compute", "",
     "Lightning: call `self.log(..., sync_dist=True)` on every rank, or on rank 0 with `rank_zero_only=True` instead."),
    (_LIGHTNING, "all_gather", "", "Lightning: call `all_gather` on every rank, and test `is_global_zero` after it."),
    (_LIGHTNING, "", "ran_out", "Lightning: give every rank the same number of batches, or set `limit_train_batches`."),
    (_LIGHTNING, "test validate predict", "added", "Lightning: call it on every rank, or use `devices=1` for it."),
    (_TRAINER, "evaluate predict", "", "Trainer: call `evaluate`, or set `control.should_evaluate`, on every process."),
    (_TRAINER, "save_model", "", "Trainer: call `save_model` on every process; only the main one writes."),
    (_TRAINER, "_save_checkpoint", "", "Trainer: set `control.should_save` on every process; only one writes."),
    (_TRAINER, "_maybe_log_save_evaluate", "", "Trainer: set `control.should_log` on every process, or on none."),
    (_TRAINER, "", "ran_out", "Trainer: set `control.should_training_stop` on every process, or give `max_steps`."),
    (_ACCELERATE, "save_state", "", "Accelerate: call `save_state` on every process, not under `is_main_process`."),
    (_ACCELERATE, "main_process_first local_main_process_first", "", "Accelerate: all processes enter this `with`."),
    (_ACCELERATE, "wait_for_everyone", "", "Accelerate: `wait_for_everyone` must run on every process."),
    (_ACCELERATE, "gather gather_object reduce pad_across_processes", "",
     "Accelerate: gather on every process, and keep only the printing under `is_main_process`."),
    (_ACCELERATE, "synchronize_rng_states", "added",
     "Accelerate: a prepared loader must be read on every process. For one alone, use a loader that is not prepared."),
    (_ACCELERATE, "", "ran_out", "Accelerate: use `join_uneven_inputs`, or `set_trigger` and `check_trigger` to stop."),
    (_TORCH, "full_tensor state_dict get_model_state_dict get_state_dict", "",
     "FSDP: gathering sharded weights is a collective. Do it on every rank, and only write the file on rank 0."),
    (_TORCH, "_save_state_dict", "", "Call `torch.distributed.checkpoint.save` on every rank; each writes its shard."),
    (_TORCH, "unshard _unshard", "added", "FSDP: a forward pass gathers the weights, so every rank must evaluate."),
    (_TORCH, "unshard _unshard", "",
     "FSDP: every rank must run every sharded module. Feed a dummy input, weighted by zero."),
    (_TORCH, "_sync_buffers _sync_params", "added",
     "DDP's forward broadcasts buffers: on one rank alone, call `model.module`."),
)  # fmt: skip


def framework_advice(stack: Stack, how: str) -> str:
    called = {(package_of(frame.file), name) for frame in stack for name in (name_of(frame), "")}
    for packages, functions, kind, advice in _ADVICE:
        if kind in ("", how) and called.intersection(itertools.product(packages, functions.split() or [""])):
            return advice
    return ""
