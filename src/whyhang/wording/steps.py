"""Next steps that many findings share. None sends a user to what they have just done."""

TAKE_STACKS = (
    "[{live}|{launched}|While it hangs, take every rank's stack: `whyhang attach` on each node, or "
    "`py-spy dump --pid PID` for each rank.]"
)
RERUN = (
    "[{launched}|Rerun as `whyhang run -- COMMAND`: it keeps each rank's collectives and caught errors, and names the "
    "line.]"
)
LOOK_AGAIN = f"{TAKE_STACKS}\n{RERUN}"
ALL_LOGS = (
    "[{logged}If this is not the whole log of every node, add the rest.|Pass the whole log of every node to "
    "`whyhang explain`.]"
)
NO_P2P = "Test the links with `whyhang doctor`, or rerun with NCCL_P2P_DISABLE=1, then with NCCL_NET=Socket."
GET_INSIDE = (
    '[{all_probed}Rerun with every call on record (see "Not seen")|{launched}Rerun with the probe in every rank '
    '(see "Not seen")|Start the job under `whyhang run`]'
)
TRACK_STARTS = (
    "To tell the two apart, rerun with TORCH_NCCL_ENABLE_TIMING=1: torch then records which GPUs have begun the call."
)
SAME_CALLS = "Every rank must make the same collectives in the same order. Look for a condition that differs by rank."
SAME_JOB = "Check that every node was started, with the same MASTER_ADDR, MASTER_PORT and world size."
NO_WORKERS = "`num_workers=0` shows whether the fault needs a worker process."
