"""The known answer for each job in this folder. The tests and benchmarks/time_to_report.py both run them."""

from typing import NamedTuple

from harness import JOBS, PYTHON, free_port, torchrun


class Hang(NamedTuple):
    name: str
    cause: str
    culprits: list
    proof: bool = False
    """It is reported at once, whatever the patience."""
    launcher: str = "python"
    ranks: int = 0
    quick: bool = False
    """Part of `make test`, which has one job for each cause."""
    advice: str = ""

    @property
    def script(self):
        return JOBS / f"{self.name}.py"

    def command(self, *arguments):
        if self.launcher == "torchrun":
            return torchrun(self.ranks, self.script, *arguments)
        if self.launcher == "shell":
            meeting = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} WORLD_SIZE={self.ranks}"
            loop = f'for rank in $(seq 0 {self.ranks - 1}); do RANK=$rank {meeting} "$@" & done; wait'
            return ["sh", "-c", loop, "sh", PYTHON, str(self.script), *arguments]
        return [PYTHON, str(self.script), *arguments]

    @property
    def limits(self):
        return ["--patience", "4", *["--max-quiet", "20"] * (self.cause == "busy_loop")]


HANGS = [
    Hang("extra_sum", "collective_mismatch", [2], proof=True, quick=True),
    Hang("skipped_sum", "collective_mismatch", [0], proof=True),
    Hang("lone_evaluation", "collective_mismatch", [0], proof=True, launcher="torchrun", ranks=2),
    Hang("short_shard", "uneven_work", [3], proof=True, quick=True),
    Hang("early_stop", "uneven_work", [1], proof=True, advice="(rank == 1 or HEALTHY): # <-` at line 11"),
    Hang("caught_allocation", "swallowed_exception", [1], proof=True),
    Hang("parked_future", "swallowed_exception", [], proof=True, quick=True),
    Hang("killed_rank", "rank_died", [2], proof=True, launcher="shell", ranks=3, quick=True),
    Hang("stopped_rank", "rank_stopped", [0], quick=True),
    Hang("members_only_group", "rendezvous", [2]),
    Hang("missing_rank", "rendezvous", [2], quick=True),
    Hang("receive_ring", "group_cycle", [0, 1, 2], proof=True, quick=True),
    Hang("crossed_groups", "group_cycle", [3], proof=True),
    Hang("skipped_in_group", "collective_mismatch", [3], proof=True),
    Hang("crossed_locks", "lock_deadlock", [1], proof=True, quick=True),
    Hang("starved_pool", "lock_deadlock", [], proof=True),
    Hang("forked_lock", "dataloader", [1], proof=True, quick=True),
    Hang("silent_stream", "dataloader", []),
    Hang("full_pipe", "blocked_io", [0], proof=True, quick=True),
    Hang("mute_server", "blocked_io", [1]),
    Hang("lock_into_barrier", "blocked_io", [0], proof=True),
    Hang("stale_lock_file", "blocked_io", [1]),
    Hang("forgotten_prompt", "blocked_io", [1]),
    Hang("endless_regex", "busy_loop", [1]),
    Hang("lingering_thread", "exit_hang", [], proof=True, quick=True),
    Hang("unread_results", "exit_hang", []),
    Hang("unset_event", "lock_deadlock", [2]),
    Hang("endless_sleep", "rank_stuck", [1], quick=True),
    Hang("wrong_port", "rendezvous", [2]),
    Hang("skipped_send", "group_cycle", [1], proof=True),
    Hang("dead_producer", "swallowed_exception", [], proof=True),
    Hang("exit_handler", "exit_hang", [], proof=True),
    Hang("wrong_tag", "transport", []),
]
