"""What a framework does inside the user's call, and the fix in its own terms.

From Lightning 2.6, Accelerate 1.16, Transformers 5.27, DeepSpeed 0.20.3 and torch 2.13.
"""

from typing import NamedTuple

from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import name_of
from whyhang.model import Frame, Stack


class Row(NamedTuple):
    packages: str
    functions: str
    """One of them is on the stack of the call that the other ranks lack. With none, any will do."""
    how: str
    """The kind of mismatch, or any."""
    advice: str
    doing: str = ""
    folder: str = ""


_LIGHTNING = "lightning pytorch_lightning lightning_fabric"
_PIPELINING = "distributed/pipelining/"
# The first row that fits counts, so the outer framework comes before the one that it uses.
_CALLS = (
    Row("transformers", "generate", "", "Under ZeRO-3 or FSDP, call `generate` on every rank, with `synced_gpus=True` "
        "so that a rank whose text has ended keeps running the model.", "`generate` gathers weights for each token"),
    Row(_LIGHTNING, "save_checkpoint", "",
        "Lightning: call `trainer.save_checkpoint` on every rank; only rank 0 writes."),
    Row(_LIGHTNING, "save", "", "Fabric: call `fabric.save` on every rank; only rank 0 writes."),
    Row("torchmetrics", "sync", "", "TorchMetrics: call `compute` on every rank, or pass `sync_on_compute=False`."),
    Row(_LIGHTNING, "log compute", "", "Lightning: call `self.log(..., sync_dist=True)` on every rank, or on rank 0 "
        "with `rank_zero_only=True` instead."),
    Row(_LIGHTNING, "all_gather", "",
        "Lightning: call `all_gather` on every rank, and test `is_global_zero` after it."),
    Row(_LIGHTNING, "", "ran_out",
        "Lightning: give every rank the same number of batches, or set `limit_train_batches`."),
    Row(_LIGHTNING, "test validate predict", "added", "Lightning: call it on every rank, or use `devices=1` for it."),
    Row("transformers", "evaluate predict", "",
        "Trainer: call `evaluate`, or set `control.should_evaluate`, on every process."),
    Row("transformers", "save_model", "", "Trainer: call `save_model` on every process; only the main one writes."),
    Row("transformers", "_save_checkpoint", "",
        "Trainer: set `control.should_save` on every process; only one writes."),
    Row("transformers", "_maybe_log_save_evaluate", "",
        "Trainer: set `control.should_log` on every process, or on none."),
    Row("transformers", "", "ran_out",
        "Trainer: set `control.should_training_stop` on every process, or give `max_steps`."),
    Row("accelerate", "save_state", "",
        "Accelerate: call `save_state` on every process, not under `is_main_process`."),
    Row("accelerate", "main_process_first local_main_process_first", "",
        "Accelerate: all processes enter this `with`."),
    Row("accelerate", "wait_for_everyone", "", "Accelerate: `wait_for_everyone` must run on every process."),
    Row("accelerate", "gather gather_object reduce pad_across_processes", "",
        "Accelerate: gather on every process, and keep only the printing under `is_main_process`."),
    Row("accelerate", "synchronize_rng_states", "added", "Accelerate: a prepared loader must be read on every "
        "process. For one alone, use a loader that is not prepared."),
    Row("accelerate", "", "ran_out",
        "Accelerate: use `join_uneven_inputs`, or `set_trigger` and `check_trigger` to stop."),
    Row("deepspeed", "save_checkpoint", "", "DeepSpeed: call `save_checkpoint` on every rank, with one tag; each "
        "writes its own shard.", "DeepSpeed's `save_checkpoint` synchronises all ranks"),
    Row("deepspeed", "load_checkpoint", "", "DeepSpeed: call `load_checkpoint` on every rank.",
        "DeepSpeed's `load_checkpoint` synchronises all ranks"),
    Row("deepspeed", "save_16bit_model _zero3_consolidated_16bit_state_dict", "", "DeepSpeed: call this on every "
        "rank; only rank 0 gets the weights.", "ZeRO-3 gathers the whole model, layer by layer"),
    Row("deepspeed", "__enter__ __exit__", "", "DeepSpeed: enter `GatheredParameters` on every rank, and test the rank "
        "inside it.", "ZeRO-3 gathers these weights from all ranks", "zero/partition_parameters.py"),
    Row("deepspeed", "fetch_sub_module", "", "ZeRO-3: every rank must run the same modules equally often, in a "
        "decoding loop too. Feed a dummy input, weighted by zero, or use `set_z3_leaf_modules` on the module that "
        "chooses.", "ZeRO-3 gathers each module's weights from all ranks before it runs"),
    Row("deepspeed", "backward step allreduce_gradients", "", "DeepSpeed: every rank must call `backward` and `step` "
        "equally often. To drop a batch on one rank, give it a loss of zero.", "DeepSpeed reduces the gradients"),
    Row("torch", "eval", "", "Pipelining: call the schedule's `eval` on every stage, not only on the one with the "
        "loss.", "the schedule passes activations from stage to stage", _PIPELINING),
    Row("torch", "", "", "Pipelining: give every stage the same schedule and `n_microbatches`, and call `step` on all "
        "of them equally often.", "the schedule passes each microbatch from stage to stage", _PIPELINING),
    Row("torch", "async_save save_wrapper", "",
        "Call `async_save` on every rank, with a `process_group` that nothing else uses.",
        "`async_save` has a thread in which the ranks agree on who writes what", "distributed/checkpoint/"),
    Row("torch", "full_tensor state_dict get_model_state_dict get_state_dict", "",
        "FSDP: gathering sharded weights is a collective. Do it on every rank, and only write the file on rank 0."),
    Row("torch", "_save_state_dict", "", "Call `torch.distributed.checkpoint.save` on every rank; each writes its "
        "shard.", "the ranks agree on who writes which part of the checkpoint"),
    Row("torch", "_load_state_dict", "", "Call `torch.distributed.checkpoint.load` on every rank, or, from torch 2.7, "
        "pass `no_dist=True`.", "the ranks agree on who reads which part of the checkpoint"),
    Row("torch", "unshard _unshard", "added", "FSDP: a forward pass gathers the weights, so every rank must evaluate.",
        "FSDP gathers each module's weights from all ranks before it runs"),
    Row("torch", "unshard _unshard", "", "FSDP: every rank must run every sharded module. Feed a dummy input, "
        "weighted by zero.", "FSDP gathers each module's weights from all ranks before it runs"),
    Row("torch", "_sync_buffers _sync_params", "added",
        "DDP's forward broadcasts buffers: on one rank alone, call `model.module`."),
)  # fmt: skip


def framework_call(stack: Stack, how: str) -> Row | None:
    return next((row for row in _CALLS if row.how in ("", how) and any(_fits(row, frame) for frame in stack)), None)


def _fits(row: Row, frame: Frame) -> bool:
    is_called = not row.functions or name_of(frame) in row.functions.split()
    return is_called and row.folder in frame.file and package_of(frame.file) in row.packages.split()
