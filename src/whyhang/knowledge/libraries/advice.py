"""The advice of each library's row: what it does inside the user's call, and the fix in its own terms.

The first piece that fits counts. From Lightning 2.6, Accelerate 1.16, Transformers 5.27, DeepSpeed 0.20.3 and
torch 2.13.
"""

from whyhang.knowledge.libraries.schema import Advice, Precedence

LIGHTNING = (
    Advice(
        functions=("save_checkpoint",),
        precedence=Precedence.EARLY,
        advice="Lightning: call `trainer.save_checkpoint` on every rank; only rank 0 writes.",
    ),
    Advice(
        functions=("save",),
        precedence=Precedence.EARLY,
        advice="Fabric: call `fabric.save` on every rank; only rank 0 writes.",
    ),
    Advice(
        functions=("log", "compute"),
        advice=(
            "Lightning: call `self.log(..., sync_dist=True)` on every rank, or on rank 0 with `rank_zero_only=True` "
            "instead."
        ),
    ),
    Advice(
        functions=("all_gather",),
        advice="Lightning: call `all_gather` on every rank, and test `is_global_zero` after it.",
    ),
    Advice(
        mismatch="ran_out",
        advice="Lightning: give every rank the same number of batches, or set `limit_train_batches`.",
    ),
    Advice(
        functions=("test", "validate", "predict"),
        mismatch="added",
        advice="Lightning: call it on every rank, or use `devices=1` for it.",
    ),
)

TORCHMETRICS = (
    # Lightning computes a metric inside its own `compute`, whose advice is about `self.log`.
    Advice(
        functions=("sync",),
        precedence=Precedence.EARLY,
        advice="TorchMetrics: call `compute` on every rank, or pass `sync_on_compute=False`.",
    ),
)

TRANSFORMERS = (
    # Lightning's loops and Trainer call `generate`, but their advice would not mend it.
    Advice(
        functions=("generate",),
        precedence=Precedence.FIRST,
        doing="`generate` gathers weights for each token",
        advice=(
            "Under ZeRO-3 or FSDP, call `generate` on every rank, with `synced_gpus=True` so that a rank whose text "
            "has ended keeps running the model."
        ),
    ),
    Advice(
        functions=("evaluate", "predict"),
        advice="Trainer: call `evaluate`, or set `control.should_evaluate`, on every process.",
    ),
    Advice(
        functions=("save_model",),
        advice="Trainer: call `save_model` on every process; only the main one writes.",
    ),
    Advice(
        functions=("_save_checkpoint",),
        advice="Trainer: set `control.should_save` on every process; only one writes.",
    ),
    Advice(
        functions=("_maybe_log_save_evaluate",),
        advice="Trainer: set `control.should_log` on every process, or on none.",
    ),
    Advice(
        mismatch="ran_out",
        advice="Trainer: set `control.should_training_stop` on every process, or give `max_steps`.",
    ),
)

ACCELERATE = (
    Advice(
        functions=("save_state",),
        advice="Accelerate: call `save_state` on every process, not under `is_main_process`.",
    ),
    Advice(
        functions=("main_process_first", "local_main_process_first"),
        advice="Accelerate: all processes enter this `with`.",
    ),
    Advice(
        functions=("wait_for_everyone",),
        advice="Accelerate: `wait_for_everyone` must run on every process.",
    ),
    Advice(
        functions=("gather", "gather_object", "reduce", "pad_across_processes"),
        advice="Accelerate: gather on every process, and keep only the printing under `is_main_process`.",
    ),
    Advice(
        functions=("synchronize_rng_states",),
        mismatch="added",
        advice=(
            "Accelerate: a prepared loader must be read on every process. For one alone, use a loader that is not "
            "prepared."
        ),
    ),
    Advice(
        mismatch="ran_out",
        advice="Accelerate: use `join_uneven_inputs`, or `set_trigger` and `check_trigger` to stop.",
    ),
)

DEEPSPEED = (
    Advice(
        functions=("save_checkpoint",),
        doing="DeepSpeed's `save_checkpoint` synchronises all ranks",
        advice="DeepSpeed: call `save_checkpoint` on every rank, with one tag; each writes its own shard.",
    ),
    Advice(
        functions=("load_checkpoint",),
        doing="DeepSpeed's `load_checkpoint` synchronises all ranks",
        advice="DeepSpeed: call `load_checkpoint` on every rank.",
    ),
    Advice(
        functions=("save_16bit_model", "_zero3_consolidated_16bit_state_dict"),
        doing="ZeRO-3 gathers the whole model, layer by layer",
        advice="DeepSpeed: call this on every rank; only rank 0 gets the weights.",
    ),
    Advice(
        functions=("__enter__", "__exit__"),
        path="zero/partition_parameters.py",
        doing="ZeRO-3 gathers these weights from all ranks",
        advice="DeepSpeed: enter `GatheredParameters` on every rank, and test the rank inside it.",
    ),
    Advice(
        functions=("fetch_sub_module",),
        doing="ZeRO-3 gathers each module's weights from all ranks before it runs",
        advice=(
            "ZeRO-3: every rank must run the same modules equally often, in a decoding loop too. Feed a dummy input, "
            "weighted by zero, or use `set_z3_leaf_modules` on the module that chooses."
        ),
    ),
    Advice(
        functions=("backward", "step", "allreduce_gradients"),
        doing="DeepSpeed reduces the gradients",
        advice=(
            "DeepSpeed: every rank must call `backward` and `step` equally often. To drop a batch on one rank, give "
            "it a loss of zero."
        ),
    ),
)

TORCH = (
    Advice(
        functions=("eval",),
        path="distributed/pipelining/",
        doing="the schedule passes activations from stage to stage",
        advice="Pipelining: call the schedule's `eval` on every stage, not only on the one with the loss.",
    ),
    Advice(
        path="distributed/pipelining/",
        doing="the schedule passes each microbatch from stage to stage",
        advice=(
            "Pipelining: give every stage the same schedule and `n_microbatches`, and call `step` on all of them "
            "equally often."
        ),
    ),
    Advice(
        functions=("async_save", "save_wrapper"),
        path="distributed/checkpoint/",
        doing="`async_save` has a thread in which the ranks agree on who writes what",
        advice="Call `async_save` on every rank, with a `process_group` that nothing else uses.",
    ),
    Advice(
        functions=("full_tensor", "state_dict", "get_model_state_dict", "get_state_dict"),
        advice=(
            "FSDP: gathering sharded weights is a collective. Do it on every rank, and only write the file on rank 0."
        ),
    ),
    Advice(
        functions=("_save_state_dict",),
        doing="the ranks agree on who writes which part of the checkpoint",
        advice="Call `torch.distributed.checkpoint.save` on every rank; each writes its shard.",
    ),
    Advice(
        functions=("_load_state_dict",),
        doing="the ranks agree on who reads which part of the checkpoint",
        advice="Call `torch.distributed.checkpoint.load` on every rank, or, from torch 2.7, pass `no_dist=True`.",
    ),
    Advice(
        functions=("unshard", "_unshard"),
        mismatch="added",
        doing="FSDP gathers each module's weights from all ranks before it runs",
        advice="FSDP: a forward pass gathers the weights, so every rank must evaluate.",
    ),
    Advice(
        functions=("unshard", "_unshard"),
        doing="FSDP gathers each module's weights from all ranks before it runs",
        advice="FSDP: every rank must run every sharded module. Feed a dummy input, weighted by zero.",
    ),
    Advice(
        functions=("_sync_buffers", "_sync_params"),
        mismatch="added",
        advice="DDP's forward broadcasts buffers: on one rank alone, call `model.module`.",
    ),
)
