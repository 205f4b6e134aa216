"""What is left to see once a wait is over: endings, errors, faults, and what logs and drivers report.

A sign follows from any that stands above it here, so the highest one that is there is the origin.
"""

from typing import Literal, NamedTuple

from whyhang.model import Cause


class Meaning(NamedTuple):
    cause: Cause
    shows: Literal["wait", "end", "nothing"]
    """That the job waited in vain, or that it ended."""
    counts: Literal["always", "before_time_outs", "if_derived"] = "if_derived"
    """When events of the same kind are this sign. The other signs are worked out in `analysis/states`."""
    firm: bool = True


_DEATH = Meaning("rank_died", "end")
_OF_NCCL = Meaning("transport", "end", "before_time_outs")
EXPLANATIONS = {
    "gpu_fault": Meaning("gpu_fault", "end"),
    "iommu_fault": Meaning("transport", "wait", "always"),
    "fingerprint": Meaning("collective_mismatch", "end"),
    "model_differs": Meaning("collective_mismatch", "end", "before_time_outs"),
    "size_mismatch": Meaning("collective_mismatch", "end", "before_time_outs"),
    "nccl_mismatch": Meaning("collective_mismatch", "end", "before_time_outs"),
    "loader_died": Meaning("dataloader", "end"),
    "loader_timeout": Meaning("dataloader", "wait"),
    "cuda_error": Meaning("gpu_fault", "end"),
    **dict.fromkeys(("cuda_bug", "out_of_memory", "unused_parameters", "died"), _DEATH),
    "caught": Meaning("swallowed_exception", "end"),
    "caught_last": Meaning("swallowed_exception", "nothing", firm=False),
    **dict.fromkeys(("killed", "exited", "host_oom", "crash", "node_lost"), _DEATH),
    "node_failed": _DEATH._replace(counts="always"),
    "gpu_reset": Meaning("gpu_fault", "end", "always", firm=False),
    "mount_silent": Meaning("blocked_io", "wait", firm=False),
    # One fault often prints several of NCCL's warnings: the most specific comes first.
    "ib_event": _OF_NCCL._replace(counts="if_derived"),
    "nccl_duplicate": _OF_NCCL._replace(cause="rendezvous"),
    "nccl_rank_twice": _OF_NCCL._replace(cause="rendezvous"),
    **dict.fromkeys(("nccl_shm", "nccl_shm_missing", "nccl_nvls", "ib_queue", "nccl_memlock"), _OF_NCCL),
    **dict.fromkeys(("nccl_interface", "nccl_verbs", "nccl_fabric", "nccl_ipc", "nccl_peer"), _OF_NCCL),
    **dict.fromkeys(("ib_timeout", "ib_completion", "nccl_connect"), Meaning("transport", "end")),
    "nccl_cuda": Meaning("gpu_fault", "end", firm=False),
    "nccl_cuda_bug": _DEATH,
    "port_taken": Meaning("rendezvous", "end", "always"),
    "store_timeout": Meaning("rendezvous", "wait"),
    "connect_timeout": Meaning("rendezvous", "wait"),
    "connect_failed": Meaning("rendezvous", "end"),
    "mesh_failed": Meaning("rendezvous", "end", "always"),
    "key_timeout": Meaning("rendezvous", "wait"),
    "agents_timeout": Meaning("rendezvous", "wait"),
    "agents_lost": Meaning("rendezvous", "end"),
    "aborted": _DEATH,
    "finished_early": Meaning("uneven_work", "end"),
    "blocked": Meaning("rank_stuck", "wait"),
    **dict.fromkeys(("desync_late", "barrier_late", "horovod_late"), Meaning("rank_stuck", "wait")),
    "horovod_differs": Meaning("collective_mismatch", "wait", firm=False),
    "horovod_stalled": Meaning("unknown", "wait", firm=False),
    "counters_clash": Meaning("collective_mismatch", "wait"),
    "counters_lag": Meaning("rank_stuck", "nothing"),
    "calls_differ": Meaning("collective_mismatch", "wait"),
    "calls_lag": Meaning("rank_stuck", "nothing", firm=False),
    "ras_dead": Meaning("rank_died", "wait"),
    "ras_missing": Meaning("rank_stopped", "wait"),
    "ras_behind": Meaning("rank_stuck", "wait"),
    # A running job has some ranks one call behind at any moment.
    "ras_several_behind": Meaning("rank_stuck", "nothing", firm=False),
}
"""Each may have been the first thing to go wrong."""

_WAIT, _END, _HINT = (Meaning("unknown", shows, firm=False) for shows in ("wait", "end", "nothing"))
SYMPTOMS = {
    "timed_out": _WAIT,
    "watchdog_stuck": _WAIT._replace(counts="always"),
    "gil_held": _WAIT._replace(counts="always"),
    "engine_stuck": _WAIT._replace(counts="always"),
    "preempted": Meaning("unknown", "end"),
    "join_failed": Meaning("rendezvous", "end"),
    "store_wait": Meaning("rendezvous", "wait"),
    "nccl_retry": Meaning("transport", "wait", "always", firm=False),
    "connect_retry": Meaning("rendezvous", "wait"),
    "member_started": Meaning("rendezvous", "wait"),
    "stacks_wait": _WAIT,
    "stacks_work": _HINT,
    "remote_error": _END,
    **dict.fromkeys(("worker_lost", "lost_peer"), _END._replace(cause="rank_died")),
    "never_ended": _WAIT._replace(cause="exit_hang"),
    "suspended": Meaning("rank_stopped", "wait"),
    "blocked_task": _WAIT._replace(cause="blocked_io"),
    **{"in_kernel": _HINT._replace(cause="blocked_io"), "defunct": _HINT._replace(cause="rank_died")},
    **{"idle_gpu": _HINT._replace(cause="rank_stuck"), "spinning_gpus": _HINT},  # A healthy job can read the same.
    **dict.fromkeys(("cancelled_at_work", "hung_up"), Meaning("unknown", "end")),
    "cancelled_when_quiet": _WAIT,
    **dict.fromkeys(("cancelled", "terminated", "interrupted"), _HINT),
    "nccl_error": _END._replace(cause="transport"),
    **dict.fromkeys(("nccl_misused", "exit_status"), _END._replace(cause="rank_died")),
    "exit_signal": _END,
    "relayed": _END._replace(cause="rank_died"),
    "store_gone": _END._replace(cause="rank_died", counts="always"),
    "cut_off": _END._replace(cause="rank_died"),
    "task_failed": _END._replace(cause="rank_died"),
    "job_failed": _END,
    "unplaced": _WAIT._replace(cause="rendezvous", counts="always"),
    "engine_waits": _WAIT._replace(counts="always"),
    "gpu_trouble": _HINT._replace(cause="gpu_fault"),
    "ras_error": _HINT._replace(cause="transport", counts="always"),
    "ras_uneven": _HINT._replace(cause="collective_mismatch"),
    **dict.fromkeys(("ras_mismatch", "rccl_setting", "memlock_low"), _HINT),
    # How far a log gets that shows nothing wrong.
    "ends_out_of_memory": _HINT._replace(cause="swallowed_exception"),
    "ends_building": _HINT._replace(cause="blocked_io"),
    **dict.fromkeys(("ends_training", "ends_in_init", "ends_warned", "ends_torn_down", "ends_initialised"), _HINT),
    **dict.fromkeys(("ends_met", "ends_starting", "ends_exiting", "ends_blank"), _HINT),
}
"""What is said only where nothing explains it."""

SIGNS = EXPLANATIONS | SYMPTOMS
DEPTH = {kind: depth for depth, kind in enumerate(SIGNS)}
OF_THE_MACHINE = frozenset(kind for kind in SIGNS if kind.startswith(("gpu_", "iommu_", "ras_")))
"""They hold beside any other finding. None of them says that a job failed which is seen to have ended well."""
