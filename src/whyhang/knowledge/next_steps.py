"""Next steps that many findings share, as templates for `Words`. None sends a user to what they have just done."""

TAKE_STACKS = (
    "{% if not is_live and not is_launched %}While it hangs, take "
    "{% if has_ranks %}every rank's stack: `whyhang attach` on each node, or `py-spy dump --pid PID` for each rank."
    "{% else %}the stack of each of its processes: `whyhang attach`, or `py-spy dump --pid PID`.{% endif %}{% endif %}"
)
RERUN = (
    "{% if not is_launched %}Rerun as `whyhang run -- COMMAND`: it keeps "
    "{% if has_ranks %}each rank's collectives and {% endif %}caught errors, and names the line.{% endif %}"
)
LOOK_AGAIN = [TAKE_STACKS, RERUN]
ALL_LOGS = (
    "{% if from_logs %}If this is not the whole log of every node, add the rest."
    "{% else %}Pass the whole log of every node to `whyhang explain`.{% endif %}"
)
NO_P2P = "Test the links with `whyhang doctor`, or rerun with NCCL_P2P_DISABLE=1, then with NCCL_NET=Socket."
GET_INSIDE = (
    '{% if all_probed %}Rerun with every call on record (see "Not seen")'
    '{% elif is_launched %}Rerun with the probe in every rank (see "Not seen")'
    "{% else %}Start the job under `whyhang run`{% endif %}"
)
TRACK_STARTS = (
    "To tell the two apart, rerun with TORCH_NCCL_ENABLE_TIMING=1: torch then records which GPUs have begun the call."
)
SAME_CALLS = "Every rank must make the same collectives in the same order. Look for a condition that differs by rank."
SAME_JOB = "Check that every node was started, with the same MASTER_ADDR, MASTER_PORT and world size."
NO_WORKERS = "`num_workers=0` shows whether the fault needs a worker process."
STUCK_GPU = "Its own GPU work does not finish: look for Xid lines in `dmesg`, and rerun with CUDA_LAUNCH_BLOCKING=1."
SKIP_TOGETHER = (
    "Let the error end the job, or "
    "{% if has_ranks or from_logs %}have all ranks agree to skip the step with an all_reduce of a flag."
    "{% else %}pass it on to whatever waits for that work.{% endif %}"
)
SET_DEVICE = (
    "{% if has_ranks or from_logs %}If they are this job's ranks, call torch.cuda.set_device(local_rank) first, and "
    "load with map_location.{% endif %}"
)
PAIR_TRANSFERS = (
    "Pair each send with a recv: let every other rank make the two in reverse order, or use `batch_isend_irecv`."
)
