"""The jobs in `cuda_jobs`, with their known answers, and how to start them on the stand-in for GPUs."""

from pathlib import Path
from typing import NamedTuple

from harness import ROOT, WHYHANG, free_port, python_of

JOBS = Path(__file__).with_name("cuda_jobs")
MACHINE = (ROOT / "tests" / "standin-gpus" / "standin-gpus", "-n", "3", "--")


class Job(NamedTuple):
    file: str
    ranks: int | None
    """None for a job that starts its own processes, or has only one."""
    cause: str | None = None
    culprits: tuple[int, ...] = ()
    says: str = ""
    """Words that the finding must have."""
    settings: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()

    @property
    def script(self):
        return JOBS / f"{self.file}.py"

    def command(self, version):
        python = python_of(f"cuda-{version}")
        meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", self.ranks, *meeting] if self.ranks else []
        return ["env", *self.settings, python, *launcher, self.script, *self.arguments]


HANGS = {
    "supernet_search": Job("supernet_search", 3, "collective_mismatch", (2,), "same size"),
    "dense_detector": Job("dense_detector", 3, "collective_mismatch", (1,), "skipped an all_reduce"),
    "skipped_scalars": Job("skipped_scalars", 3, "collective_mismatch", (1,), "paired wrongly"),
    "segmenter_dp": Job("segmenter_dp", None, "swallowed_exception", (), "out of memory"),
    "translation_oom": Job("translation_oom", 3, "swallowed_exception", (2,), "out of memory"),
    "retrieval_eval": Job("retrieval_eval", 2, "rank_stuck", (0,), "both use GPU 1", ("STANDIN_NO_PREEMPTION=1",)),
    "checkpoint_fsdp": Job("checkpoint_fsdp", 2, "collective_mismatch", (0,), "save_checkpoint"),
    "vocab_startup": Job("vocab_startup", 3, "blocked_io", (1,), "fetch_vocabulary"),
    "ring_attention": Job("ring_attention", 2, "group_cycle", (0, 1), "send"),
    "crossed_receives": Job("overlapped_work", 2, "group_cycle", (0, 1), "recv", arguments=("hang",)),
    "expert_groups": Job("expert_groups", 3, "group_cycle", (2,), "in one order"),
    "spawned_workers": Job("spawned_workers", None, "rank_died", (1,), "all_reduce"),
    "experts_fsdp": Job("experts_fsdp", 3, "collective_mismatch", (1,), "all_gather"),
    "fused_kernel": Job("fused_kernel", 3, "rank_stuck", (1,), "never began", ("TORCH_NCCL_ENABLE_TIMING=1",)),
    "untimed_kernel": Job("fused_kernel", 3, "transport", (), "stuck in an earlier kernel"),
    "lone_kernel": Job("lone_kernel", None, "rank_stuck", (), "waits for earlier work on its GPU"),
    "blocked_on_its_gpu": Job(
        "image_classifier", 3, "rank_stuck", (1,), "earlier work", ("STANDIN_STUCK_GPU=1", "STANDIN_FAULT_AFTER=20")
    ),
    "dead_link": Job(
        "image_classifier", 3, "transport", (), "whyhang doctor", ("STANDIN_DEAD_LINK=1", "STANDIN_FAULT_AFTER=20")
    ),
}
HEALTHY = {
    "periodic_eval": Job("periodic_eval", 2),
    "preconditioner": Job("preconditioner", 2),
    "retrieval_eval": Job("retrieval_eval", 2),
    "pipeline_prefetch": Job("pipeline_prefetch", 3),
    "overlapped_work": Job("overlapped_work", 2),
    "uneven_gather": Job("uneven_gather", 3),
}


def run(box, job, version, options=("--on-hang", "stop", "--patience", "4"), **variables):
    """`whyhang run` of the job, on a pretend machine of its own."""
    return box.start(*MACHINE, WHYHANG, "run", *options, "--", *job.command(version), env=variables)
