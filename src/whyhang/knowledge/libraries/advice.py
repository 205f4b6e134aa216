"""The advice of each library's row: what it does inside the user's call, and the fix in its own terms.

The first piece that fits counts, of those whose premise was seen. One that changes results says so.
From Lightning 2.6, Accelerate 1.16, Transformers 5.27, DeepSpeed 0.20.3 and
torch 2.13.
"""

from whyhang.knowledge.libraries.schema import Advice, Precedence

LIGHTNING = (
    # `ProgressBar.setup` disables the bar on the other ranks, and its hook runs before the module's.
    Advice(
        functions=("on_train_epoch_end",),
        path="callbacks/progress/",
        runs_on_rank_zero=True,
        others_in=("on_train_epoch_end",),
        precedence=Precedence.EARLY,
        doing="Lightning's progress bar, which only rank 0 has, reduces the values logged with `sync_dist=True`",
        advice=(
            "Lightning: the other ranks reduce those values only after your `on_train_epoch_end`. Read "
            "`self.trainer.callback_metrics` at the top of that hook, on every rank, or train without a progress bar."
        ),
    ),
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
            "instead, which logs that rank's value alone."
        ),
    ),
    Advice(
        functions=("all_gather",),
        needs="rank_test",
        advice="Lightning: call `all_gather` on every rank, and test `is_global_zero` after it.",
    ),
    Advice(
        needs="fewer_batches",
        advice=(
            "Lightning: `limit_train_batches` or `limit_val_batches` ends every rank's loop at one count, and leaves "
            "the rest of the data out."
        ),
    ),
    Advice(
        functions=("test", "validate", "predict"),
        needs="called_alone",
        advice="Lightning: call it on every rank, or use `devices=1` for it.",
    ),
)

TORCHMETRICS = (
    # Lightning computes a metric inside its own `compute`, whose advice is about `self.log`.
    Advice(
        functions=("sync",),
        precedence=Precedence.EARLY,
        advice=(
            "TorchMetrics: call `compute` on every rank. With `sync_on_compute=False` one rank can call it alone, but "
            "its result then covers only that rank's data."
        ),
    ),
)

TRANSFORMERS = (
    # Lightning's loops and Trainer call `generate`, but their advice would not mend it.
    Advice(
        functions=("generate",),
        needs=None,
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
        needs="fewer_batches",
        advice=(
            "Trainer: if a callback sets `control.should_training_stop`, set it on every process. If a process's data "
            "ends sooner, give a `max_steps` that all can reach."
        ),
    ),
)

ACCELERATE = (
    Advice(
        functions=("save_state",),
        advice="Accelerate: call `save_state` on every process; it knows which of them write.",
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
        needs="rank_test",
        advice="Accelerate: gather on every process, and keep only the printing under `is_main_process`.",
    ),
    Advice(
        functions=("synchronize_rng_states",),
        needs="called_alone",
        advice=(
            "Accelerate: a prepared loader must be read on every process. For one alone, use a loader that is not "
            "prepared."
        ),
    ),
    Advice(
        needs="fewer_batches",
        advice="Accelerate: under DDP, `join_uneven_inputs` lets the processes train on unequal numbers of batches.",
    ),
    Advice(
        needs="broke_out",
        advice="Accelerate: `set_trigger` and `check_trigger` let all processes leave the loop together.",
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
        needs=None,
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
            "it a loss of zero, which still counts in the mean of the gradients."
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
        needs=None,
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
        needs="rank_test",
        doing="FSDP gathers each module's weights from all ranks before it runs",
        advice="FSDP: a forward pass gathers the weights, so every rank must evaluate.",
    ),
    Advice(
        functions=("unshard", "_unshard"),
        needs=None,
        doing="FSDP gathers each module's weights from all ranks before it runs",
        advice="FSDP: every rank must run every sharded module. Feed a dummy input, weighted by zero.",
    ),
    Advice(
        functions=("_sync_buffers", "_sync_params"),
        needs="called_alone",
        advice="DDP's forward broadcasts buffers: on one rank alone, call `model.module`.",
    ),
)
